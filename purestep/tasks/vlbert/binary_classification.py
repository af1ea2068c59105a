"""What VL-BERT's tasks with a yes or a no for each item share: the loss, accuracy, AUROC and the records.

Shapes: B items.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from purestep.core.losses import Mean
from purestep.data.text.vocabulary import Vocabulary
from purestep.models.checkpoint_layouts import VLBERT_LAYOUTS
from purestep.scoring.ranking import auroc
from purestep.tasks.common.example_losses import IGNORED, mean_scores, per_example_mean
from purestep.tasks.common.image_examples import Examples
from purestep.tasks.common.supervised import Recorder, Supervised
from purestep.tasks.common.text_limits import TextLimit
from purestep.tasks.interface import Record, Sample, Scores, Setup, Training
from purestep.tasks.vlbert.model_settings import VlBert, add_checks
from purestep.utils.errors import join_some, require


def stack_labels(items: list[Any]) -> Tensor:
    """Returns the labels of the `items` as [B]: 1, 0, or IGNORED for an item that has none."""
    return torch.tensor([IGNORED if item["label"] is None else item["label"] for item in items])


def binary_cross_entropy_and_accuracy(logits: Tensor, labels: Tensor) -> tuple[Mean, Mean]:
    """Returns the per-example loss and accuracy for `logits` [B] and `labels` from `stack_labels`."""
    losses = F.binary_cross_entropy_with_logits(logits, (labels > 0).float(), reduction="none")
    has_label = labels != IGNORED
    return per_example_mean(losses, has_label), per_example_mean((logits > 0) == (labels > 0), has_label)


@dataclass(frozen=True)
class BinaryClassification(Supervised):
    """A task in which VL-BERT says yes or no to an image with a text.

    A subclass's `forward` must give the output "logit" [B].

    Attributes:
        vlbert: the model and its data.
    """

    vlbert: VlBert

    maximize = True
    layouts = VLBERT_LAYOUTS

    @abstractmethod
    def item_text(self, item: Any) -> str:
        """Returns all the words of an `item` as one text."""

    def vocabulary(self, setup: Setup) -> Vocabulary:
        """Returns the run's tokenizer."""
        return self.vlbert.text.vocabulary(
            setup, lambda: map(self.item_text, self.dataset(setup).train_split().all_items())
        )

    def text_limit(self, setup: Setup) -> TextLimit:
        return self.vlbert.text_limit(setup, partial(self.measure_lengths, setup))

    def training(self, setup: Setup, model: Any) -> Training:
        """Returns the usual supervised training, and refuses training examples that have no label."""
        dataset = self.dataset(setup)
        split = dataset.train_split()
        indices = (index for index, item in enumerate(split.all_items()) if item["label"] is None)
        unlabelled = [split.names[split.image_of(index)] for index in indices]
        require(not unlabelled, f"These training examples have no label: {join_some(unlabelled)}.")
        return add_checks(super().training(setup, model), dataset)

    def identify_example(self, examples: Examples, example: int) -> Record:
        return {"id": examples.content(example).get("id", example)}

    def make_recorder(self, setup: Setup) -> Recorder:
        def record_outputs(item: Any, outputs: dict[str, Any]) -> Record:
            logit = float(outputs["logit"])
            probability = math.exp(-np.logaddexp(0, -logit))  # a sigmoid that can't overflow
            return {"proba": probability, "label": int(logit > 0), "_logit": logit, "_label": item["label"]}

        return record_outputs

    def score(self, records: list[Record]) -> Scores:
        labelled = [
            (record["_logit"], record["_label"]) for record in records if record["_label"] is not None
        ]
        if not labelled:
            return {}
        logits, labels = np.array(labelled).T  # Probabilities would round to 1 and tie.
        return {"auroc": auroc(logits, labels > 0), **mean_scores(records)}

    def make_display_sample(self, content: Any, record: Record) -> Sample:
        references = [] if content["label"] is None else [str(content["label"])]
        verdict = f"{record['label']} ({record['proba']:.2f})"
        return Sample(verdict, references=references, prompt=self.item_text(content))
