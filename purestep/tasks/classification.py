"""Image classification: a linear probe, or fine-tuning. Shapes: B images, C classes."""

import json
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from purestep.core.losses import Loss, Mean
from purestep.data import kinds
from purestep.data.dataset import Data
from purestep.data.formats.label_formats import MULTI_LABEL_FORMATS
from purestep.data.images.augmentation import mirror_text
from purestep.data.packed_split import Split
from purestep.models.checkpoint_layouts import CLASSIFIER_LAYOUTS
from purestep.models.classifier import Classifier
from purestep.scoring.ranking import mean_average_precision
from purestep.tasks.common.example_losses import (
    IGNORED,
    cross_entropy_and_accuracy,
    label_set_cross_entropy,
    mean_scores,
    per_example_mean,
)
from purestep.tasks.common.image_dataset import Dataset, list_class_names
from purestep.tasks.common.image_examples import Examples
from purestep.tasks.common.image_inputs import Inputs
from purestep.tasks.common.supervised import BatchEncoder, Recorder, Supervised
from purestep.tasks.common.vision import Vision
from purestep.tasks.interface import Query, Record, Sample, Scores, Setup, Training
from purestep.utils.errors import join_some, require
from purestep.utils.words import UNICODE

_NEW_HEAD = (
    "A fork keeps the classes, so start a new run without --from. Leave the weights' head out with "
    "Weights.exclude=['head.*'], or take their backbone with Vision.weights."
)


@dataclass(frozen=True)
class Classification(Supervised):
    """Image classification, as a linear probe or by fine-tuning.

    The classes come from the data. So does whether an image may have several, each with its own sigmoid.

    Attributes:
        vision: the image encoder and its preprocessing.
        data: how the data is read and split.
        standardize: whether the features are standardized before the linear layer, which makes one learning
            rate suit any frozen backbone.

    Example:
        >>> from purestep.tasks.catalogue import Classification, SmallCnn, Vision
        >>> probe = Classification(Vision(SmallCnn(), cache_features=True), standardize=True)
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

    def read_classes(self, setup: Setup) -> tuple[list[str], bool]:
        """Returns the class names, and whether an image may have several. They are an asset of the run."""

        def find_classes() -> bytes:
            dataset = self.dataset(setup)
            splits = [dataset.train_split()]
            for name in ("val", "test"):
                if split := dataset.split(name):
                    splits.append(split)
            is_multi_label = splits[0].format in MULTI_LABEL_FORMATS or any(
                _has_several_labels(split, index) for split in splits for index in range(len(split))
            )
            return json.dumps({"classes": list_class_names(splits), "multi_label": is_multi_label}).encode()

        stored = json.loads(setup.assets.get("labels.json", find_classes, "head.*", is_vocabulary=True))
        return stored["classes"], stored["multi_label"]

    def default_metric(self, scores: Scores) -> str:
        return "map" if "map" in scores else self.metric

    def model(self, setup: Setup) -> Classifier:
        backbone, width = self.dataset(setup).backbone()
        names, _ = self.read_classes(setup)
        return Classifier(
            backbone, not self.vision.precomputed_features(), width, len(names), self.standardize
        )

    def training(self, setup: Setup, model: Classifier) -> Training:
        split = self.dataset(setup).train_split()
        names, is_multi_label = self.read_classes(setup)
        unknown = sorted({name for name, _ in split.all_items()} - _class_indices(names).keys())
        require(
            not unknown,
            f"The weights that this run starts from know other classes ({join_some(names)}), and not "
            f"{join_some(unknown)}. {_NEW_HEAD}",
        )
        if not is_multi_label:
            _require_one_label_per_image(split)
        require(
            not self.standardize or setup.stage.batch_size >= 2 * setup.shards,
            "To standardize, a shard needs two images: make BATCH_SIZE at least twice SHARDS.",
        )
        return super().training(setup, model)

    def make_batch_encoder(self, setup: Setup, examples: Examples) -> BatchEncoder:
        """Returns a function that adds "label", int64 [B], or for several classes "labels", int8 [B, C].

        The first holds a class, and the second 1 or 0. Either may hold IGNORED.
        """
        names, is_multi_label = self.read_classes(setup)
        class_indices = _class_indices(names)

        def encode(inputs: Inputs, contents: list[Any], rngs: object) -> Inputs:
            labels = np.zeros((len(contents), len(names)), np.int8)
            for row, items in enumerate(contents):
                # If a class is both counted and ignored for an image, the counted one comes last and wins.
                for name, is_counted in sorted(items, key=lambda item: item[1]):
                    # A mirrored image's "left turn" becomes "right turn", if that is a class.
                    known = name if name in class_indices else mirror_text(name)
                    require(
                        known in class_indices,
                        f"{name!r} is not among the run's classes: {join_some(names)}.",
                    )
                    labels[row, class_indices[known]] = 1 if is_counted else IGNORED
            if is_multi_label:
                return inputs | {"labels": torch.from_numpy(labels)}
            return inputs | {"label": torch.from_numpy(np.where(labels.any(1), labels.argmax(1), IGNORED))}

        return encode

    def multi_label_loss(self, logits: Tensor, labels: Tensor) -> Mean:
        """Returns the per-example loss for `logits` [B, C] and `labels` [B, C] of 1, 0 or IGNORED."""
        losses = F.binary_cross_entropy_with_logits(logits, (labels > 0).float(), reduction="none")
        return per_example_mean((losses * (labels != IGNORED)).sum(1))

    def forward(self, model: Classifier, batch: Inputs) -> tuple[Loss, Inputs]:
        logits = model(batch)
        if "labels" in batch:
            labels = batch["labels"]
            top_is_present = labels.gather(1, logits.argmax(1, keepdim=True)) > 0
            accuracy = per_example_mean(top_is_present, counted=(labels > 0).any(1, keepdim=True))
            loss = Loss({"loss": self.multi_label_loss(logits, labels)}, {"accuracy": accuracy})
            return loss, {"logits": logits, "labels": labels}

        label = batch["label"]
        cross_entropy, accuracy = cross_entropy_and_accuracy(logits, label)
        best_five = logits.topk(min(5, logits.shape[1])).indices
        top5 = per_example_mean((best_five == label[:, None]).any(1), counted=label != IGNORED)
        probability, best = logits.softmax(1).max(1)
        loss = Loss({"loss": cross_entropy}, {"accuracy": accuracy, "top5": top5})
        return loss, {"best": best, "probability": probability}

    def make_recorder(self, setup: Setup) -> Recorder:
        names, _ = self.read_classes(setup)

        def record_outputs(content: Any, outputs: dict[str, Any]) -> Record:
            if "best" in outputs:
                probability = round(float(outputs["probability"]), 6)
                return {"label": names[outputs["best"]], "probability": probability}
            logits = outputs["logits"]
            chosen = [names[index] for index in np.argsort(-logits) if self.is_chosen(logits, index)]
            return {"labels": chosen, "_logits": logits, "_labels": outputs["labels"]}

        return record_outputs

    def is_chosen(self, logits: np.ndarray, index: int) -> bool:
        """Returns whether an image with these `logits` [C] gets the class at `index`, as one of several."""
        return logits[index] > 0

    def score(self, records: list[Record]) -> Scores:
        if "_logits" not in records[0]:
            return mean_scores(records)
        logits = np.stack([record["_logits"] for record in records])
        labels = np.stack([record["_labels"] for record in records])
        if not labels.any():
            return {}
        return {"map": mean_average_precision(logits, labels), **mean_scores(records)}

    def make_display_sample(self, content: Any, record: Record) -> Sample:
        predicted = record.get("label") or ", ".join(record["labels"])
        return Sample(predicted, references=[", ".join(dict(content))] if content else [])

    def query_items(self, query: Query) -> list[Any]:
        require(not query.texts, "A classifier takes no --text.")
        return []


@dataclass(frozen=True)
class InstanceClassification(Classification):
    """VirTex's multi-label pretraining on the categories of COCO's instances, with one softmax for the set.

    Attributes:
        vision: the image encoder and its preprocessing.
        data: how the data is read and split.
        standardize: whether the features are standardized before the linear layer.

    Example:
        >>> from purestep.tasks.catalogue import InstanceClassification, SmallCnn, Vision
        >>> task = InstanceClassification(Vision(SmallCnn()))
    """

    kind = kinds.INSTANCES

    def read_classes(self, setup: Setup) -> tuple[list[str], bool]:
        names, _ = super().read_classes(setup)
        return names, True

    def multi_label_loss(self, logits: Tensor, labels: Tensor) -> Mean:
        return label_set_cross_entropy(logits, labels > 0)

    def count_terms(self, batch: Inputs) -> dict[str, Tensor]:
        return {"loss": (batch["labels"] > 0).any(1).sum()}

    def is_chosen(self, logits: np.ndarray, index: int) -> bool:
        # The labels of a set share the probability evenly, so those near the highest are chosen.
        return logits[index] > logits.max() - np.log(4)


def _class_indices(names: list[str]) -> dict[str, int]:
    """Returns each class's index by its name, also with composed accents, as the readers spell it."""
    indices = {name: index for index, name in enumerate(names)}
    return {UNICODE.compose_accents(name): index for name, index in indices.items()} | indices


def _has_several_labels(split: Split, index: int) -> bool:
    return len({name for name, _ in split.items(index)}) > 1


def _require_one_label_per_image(split: Split) -> None:
    """Refuses a train split that doesn't suit a model which chooses one class."""
    indices = range(len(split))
    with_several = [split.names[index] for index in indices if _has_several_labels(split, index)]
    require(
        not with_several,
        "The weights that this run starts from choose one class for each image, but these images "
        f"have several: {join_some(with_several)}. {_NEW_HEAD}",
    )
    unlabelled = [split.names[index] for index in indices if not split.item_indices(index)]
    require(not unlabelled, f"These training images have no label: {join_some(unlabelled)}.")
