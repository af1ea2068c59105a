"""Image classification: a linear probe, or fine-tuning. Shapes: B images, C classes."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from purestep.core.losses import Loss, Mean
from purestep.data import kinds
from purestep.data.formats.label_formats import MULTI_LABEL_FORMATS
from purestep.data.images.augmentation import mirror_text
from purestep.data.splits import Data
from purestep.models.classifier import Classifier
from purestep.models.layouts import CLASSIFIER_LAYOUTS
from purestep.scoring.ranking import mean_average_precision
from purestep.tasks.common.dataset import Dataset, Examples, class_names
from purestep.tasks.common.supervised import Encode, Supervised
from purestep.tasks.common.terms import IGNORED, classified, each, mean_scores, set_cross_entropy
from purestep.tasks.common.vision import Inputs, Vision
from purestep.tasks.interface import Query, Record, Sample, Scores, Setup, Training
from purestep.utils.errors import require, some
from purestep.utils.words import UNICODE

_NEW_HEAD = (
    "A fork keeps the classes, so start a new run without --from. Leave the weights' head out with "
    "Weights.exclude=['head.*'], or take their backbone with Vision.weights."
)


@dataclass(frozen=True)
class Classification(Supervised):
    """Image classification, as a linear probe or by fine-tuning.

    The classes come from the data. So does whether an image may have several, each with its own sigmoid.

    To `standardize` the features makes one learning rate suit any frozen backbone.
    """

    vision: Vision
    data: Data = field(default_factory=Data)
    standardize: bool = False

    metric = "accuracy"
    maximize = True
    example_query = (("path", "photo.jpg"),)
    layouts = CLASSIFIER_LAYOUTS
    kind: ClassVar[kinds.Kind] = kinds.LABELS

    def __post_init__(self) -> None:
        self.vision.require_no_boxes("Classification")

    def dataset(self, setup: Setup) -> Dataset:
        return Dataset(setup, self.kind, self.data, self.vision)

    def labels(self, setup: Setup) -> tuple[list[str], bool]:
        """The class names, and whether an image may have several."""

        def build() -> bytes:
            dataset = self.dataset(setup)
            splits = [dataset.train(), *filter(None, map(dataset.split, ("val", "test")))]
            several = splits[0].format in MULTI_LABEL_FORMATS or any(
                len(dict(split.items(index))) > 1 for split in splits for index in range(len(split))
            )
            return json.dumps({"classes": class_names(splits), "multi_label": several}).encode()

        stored = json.loads(setup.assets.get("labels.json", build, "head.*", is_vocabulary=True))
        return stored["classes"], stored["multi_label"]

    def default_metric(self, scores: Scores) -> str:
        return "map" if "map" in scores else self.metric

    def model(self, setup: Setup) -> Classifier:
        (backbone, width), (names, _) = self.dataset(setup).backbone(), self.labels(setup)
        return Classifier(backbone, not self.vision.precomputed(), width, len(names), self.standardize)

    def training(self, setup: Setup, model: Classifier) -> Training:
        split, (names, several) = self.dataset(setup).train(), self.labels(setup)
        unknown = sorted({name for name, _ in split.all_items()} - _class_indices(names).keys())
        require(
            not unknown,
            f"The weights that this run starts from know other classes ({some(names)}), and not "
            f"{some(unknown)}. {_NEW_HEAD}",
        )
        if not several:
            with_several = [split.names[i] for i in range(len(split)) if len(dict(split.items(i))) > 1]
            require(
                not with_several,
                "The weights that this run starts from choose one class for each image, but these images "
                f"have several: {some(with_several)}. {_NEW_HEAD}",
            )
        unlabelled = (
            [] if several else [split.names[i] for i in range(len(split)) if not split.item_indices(i)]
        )
        require(not unlabelled, f"These training images have no label: {some(unlabelled)}.")
        require(
            not self.standardize or setup.stage.batch_size >= 2 * setup.shards,
            "To standardize, a shard needs two images: make BATCH_SIZE at least twice SHARDS.",
        )
        return super().training(setup, model)

    def encoder(self, setup: Setup, examples: Examples) -> Encode:
        names, several = self.labels(setup)
        number = _class_indices(names)

        def encode(inputs: Inputs, contents: list[Any], rngs: object) -> Inputs:
            """`label` int64 [B], or `labels` int8 [B, C]. Either may be IGNORED."""
            labels = np.zeros((len(contents), len(names)), np.int8)
            for row, items in enumerate(contents):
                for name, counts in sorted(items, key=lambda item: item[1]):
                    # A mirrored image's "left turn" becomes "right turn", if that is a class.
                    known = name if name in number else mirror_text(name)
                    require(known in number, f"{name!r} is not among the run's classes: {some(names)}.")
                    labels[row, number[known]] = 1 if counts else IGNORED
            if several:
                return inputs | {"labels": torch.from_numpy(labels)}
            return inputs | {"label": torch.from_numpy(np.where(labels.any(1), labels.argmax(1), IGNORED))}

        return encode

    def multi_label_loss(self, logits: Tensor, labels: Tensor) -> Mean:
        losses = F.binary_cross_entropy_with_logits(logits, (labels > 0).float(), reduction="none")
        return each((losses * (labels != IGNORED)).sum(1))

    def forward(self, model: Classifier, batch: Inputs) -> tuple[Loss, Inputs]:
        logits = model(batch)
        if "labels" in batch:
            labels = batch["labels"]
            top_is_present = each(
                labels.gather(1, logits.argmax(1, keepdim=True)) > 0, (labels > 0).any(1, keepdim=True)
            )
            loss = Loss({"loss": self.multi_label_loss(logits, labels)}, {"accuracy": top_is_present})
            return loss, {"logits": logits, "labels": labels}
        label = batch["label"]
        cross_entropy, accuracy = classified(logits, label)
        top5 = each((logits.topk(min(5, logits.shape[1])).indices == label[:, None]).any(1), label != IGNORED)
        probability, best = logits.softmax(1).max(1)
        loss = Loss({"loss": cross_entropy}, {"accuracy": accuracy, "top5": top5})
        return loss, {"best": best, "probability": probability}

    def recorder(self, setup: Setup) -> Callable[[Any, dict[str, Any]], Record]:
        names, _ = self.labels(setup)

        def record(content: Any, outputs: dict[str, Any]) -> Record:
            if "best" in outputs:
                return {
                    "label": names[outputs["best"]],
                    "probability": round(float(outputs["probability"]), 6),
                }
            logits = outputs["logits"]
            chosen = [names[index] for index in np.argsort(-logits) if self.is_chosen(logits, index)]
            return {"labels": chosen, "_logits": logits, "_labels": outputs["labels"]}

        return record

    def is_chosen(self, logits: np.ndarray, index: int) -> bool:
        return logits[index] > 0

    def score(self, records: list[Record]) -> Scores:
        if "_logits" not in records[0]:
            return mean_scores(records)
        logits, labels = (np.stack([record[name] for record in records]) for name in ("_logits", "_labels"))
        return {"map": mean_average_precision(logits, labels), **mean_scores(records)} if labels.any() else {}

    def shown(self, content: Any, record: Record) -> Sample:
        said = record.get("label") or ", ".join(record["labels"])
        return Sample(said, references=[", ".join(dict(content))] if content else [])

    def new_items(self, query: Query) -> list[Any]:
        require(not query.texts, "A classifier takes no --text.")
        return []


@dataclass(frozen=True)
class InstanceClassification(Classification):
    """VirTex's multi-label pretraining, on the categories of COCO's instances: one softmax for the set."""

    kind = kinds.INSTANCES

    def labels(self, setup: Setup) -> tuple[list[str], bool]:
        return super().labels(setup)[0], True

    def multi_label_loss(self, logits: Tensor, labels: Tensor) -> Mean:
        return set_cross_entropy(logits, labels > 0)

    def counts(self, batch: Inputs) -> dict[str, Tensor]:
        return {"loss": (batch["labels"] > 0).any(1).sum()}

    def is_chosen(self, logits: np.ndarray, index: int) -> bool:
        """The labels of a set share the probability evenly, so those near the highest are chosen."""
        return logits[index] > logits.max() - np.log(4)


def _class_indices(names: list[str]) -> dict[str, int]:
    """Returns each class's index by its name, also with composed accents, as the readers spell it."""
    indices = {name: index for index, name in enumerate(names)}
    return {UNICODE.composed(name): index for name, index in indices.items()} | indices
