"""What VL-BERT's tasks with a yes or a no for each item share: the loss, accuracy, AUROC and the records."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from purestep.core.losses import Mean
from purestep.data.text.vocabulary import Vocabulary
from purestep.models.layouts import VLBERT_LAYOUTS
from purestep.scoring.ranking import auroc
from purestep.tasks.common.dataset import Examples
from purestep.tasks.common.supervised import Supervised
from purestep.tasks.common.terms import IGNORED, each, mean_scores
from purestep.tasks.common.text_limits import TextLimit
from purestep.tasks.interface import Record, Sample, Scores, Setup, Training
from purestep.tasks.vlbert.settings import VlBert
from purestep.utils.errors import require, some


def labels_of(items: list[Any]) -> Tensor:
    return torch.tensor([IGNORED if item["label"] is None else item["label"] for item in items])


def binary_terms(logits: Tensor, labels: Tensor) -> tuple[Mean, Mean]:
    """The binary cross-entropy and the accuracy at 0.5, for logits and labels [B]."""
    losses = F.binary_cross_entropy_with_logits(logits, (labels > 0).float(), reduction="none")
    return each(losses, labels != IGNORED), each((logits > 0) == (labels > 0), labels != IGNORED)


@dataclass(frozen=True)
class BinaryClassification(Supervised):
    """Its `forward` gives the output "logit"."""

    vlbert: VlBert

    maximize = True
    layouts = VLBERT_LAYOUTS

    @abstractmethod
    def statement(self, item: Any) -> str: ...

    def vocabulary(self, setup: Setup) -> Vocabulary:
        return self.vlbert.text.vocabulary(
            setup, lambda: map(self.statement, self.dataset(setup).train().all_items())
        )

    def text_limit(self, setup: Setup) -> TextLimit:
        return self.vlbert.text_limit(setup, partial(self.measure, setup))

    def training(self, setup: Setup, model: Any) -> Training:
        split = self.dataset(setup).train()
        indices = (index for index, item in enumerate(split.all_items()) if item["label"] is None)
        unlabelled = [split.names[split.image_of(index)] for index in indices]
        require(not unlabelled, f"These training examples have no label: {some(unlabelled)}.")
        return super().training(setup, model)

    def identity(self, examples: Examples, example: int) -> Record:
        return {"id": examples.content(example).get("id", example)}

    def recorder(self, setup: Setup) -> Callable[[Any, dict[str, Any]], Record]:
        def record(item: Any, outputs: dict[str, Any]) -> Record:
            logit = float(outputs["logit"])
            probability = math.exp(-np.logaddexp(0, -logit))
            return {"proba": probability, "label": int(logit > 0), "_logit": logit, "_label": item["label"]}

        return record

    def score(self, records: list[Record]) -> Scores:
        labelled = [
            (record["_logit"], record["_label"]) for record in records if record["_label"] is not None
        ]
        if not labelled:
            return {}
        logits, labels = np.array(labelled).T  # Probabilities would round to 1 and tie.
        return {"auroc": auroc(logits, labels > 0), **mean_scores(records)}

    def shown(self, content: Any, record: Record) -> Sample:
        references = [] if content["label"] is None else [str(content["label"])]
        return Sample(
            f"{record['label']} ({record['proba']:.2f})",
            references=references,
            prompt=self.statement(content),
        )
