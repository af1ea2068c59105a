"""What VL-BERT's tasks share: the model's settings, and texts as tensors. Shapes: B examples, T tokens."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from purestep.core.state import TrainState
from purestep.data.kinds import Kind
from purestep.data.splits import Data
from purestep.data.text.vocabulary import Vocabulary
from purestep.models.vlbert import VlBertModel
from purestep.tasks.common.dataset import Dataset
from purestep.tasks.common.terms import gathered, padded
from purestep.tasks.common.text import Text
from purestep.tasks.common.text_limits import Lengths, TextLimit
from purestep.tasks.common.vision import Inputs, Vision
from purestep.tasks.interface import Setup, Training
from purestep.tasks.vlbert.checks import refusing_frozen_zero_gains, warn_if_nothing_flips
from purestep.utils.errors import require, require_int


@dataclass(frozen=True)
class VlBert:
    """The VL-BERT model and its data, which its tasks share.

    `frequencies` is the number of sines for each measure of a box.

    `visual_gain` is 0 to start as the pretrained BERT. One from scratch learns sooner with 1.
    In fine-tuning, `head_dropout` comes before the last layer. With `rows_from_words`, each of that
    layer's rows starts as the mean embedding of its class's name.

    `flip_regions` is the probability that a training example with precomputed regions is flipped: its boxes
    are mirrored, its features stay, and its texts exchange "left" and "right". Unset, it is 0.5 for the data
    that `Vision.flip_names` matches, and otherwise 0.
    """

    vision: Vision
    text: Text = field(default_factory=Text)
    data: Data = field(default_factory=Data)
    frequencies: int = 256
    visual_gain: float = 0.0
    head_dropout: float = 0.1
    rows_from_words: bool = False
    flip_regions: float | None = None

    def __post_init__(self) -> None:
        require_int("VlBert.frequencies", self.frequencies)
        require(0 <= self.head_dropout < 1, "VlBert.head_dropout must be from 0 to below 1.")
        require(0 <= (self.flip_regions or 0) <= 1, "VlBert.flip_regions is a probability, from 0 to 1.")

    def dataset(self, setup: Setup, kind: Kind) -> Dataset:
        return Dataset(
            setup,
            kind,
            self.data,
            self.vision,
            per_item=True,
            flip_regions=self.flip_regions,
            reads_boxes=True,
        )

    def text_limit(self, setup: Setup, measure: Callable[[], Iterable[Lengths]]) -> TextLimit:
        return self.text.limit(setup, measure, has_regions=True)

    def model(self, dataset: Dataset, vocabulary: Vocabulary, limit: TextLimit) -> tuple[VlBertModel, Any]:
        """The model without heads, and the parts of BERT that only pretraining uses."""
        network = self.text.network(dataset.setup, vocabulary, "AutoModelForPreTraining", limit.longest)
        require(
            network.config.model_type == "bert", f"VL-BERT is built on a BERT, which {self.text.name} isn't."
        )
        heads = (
            nn.Sequential(network.bert.pooler, network.cls.seq_relationship),
            network.cls.predictions.bias,
        )
        return VlBertModel(
            *dataset.backbone(), not self.vision.precomputed(), network, self.frequencies, self.visual_gain
        ), heads

    def with_head(
        self, dataset: Dataset, vocabulary: Vocabulary, limit: TextLimit, name: str, classes: int
    ) -> VlBertModel:
        model, _ = self.model(dataset, vocabulary, limit)
        model.add_module(name, model.new_linear(classes))
        return model

    def classify(self, model: VlBertModel, head: str, output: Tensor) -> Tensor:
        """[B, H] to logits, through the first layer of BERT's head for masked words."""
        transformed = nn.functional.dropout(model.transform(output), self.head_dropout, model.training)
        return model.get_submodule(head)(transformed).float()

    def make_init(
        self, setup: Setup, model: VlBertModel, head: str, vocabulary: Vocabulary, names: Sequence[str]
    ) -> Callable[[], TrainState]:
        """A `Training.init` that sets the head's rows, unless loaded weights brought their own."""
        weight = model.get_parameter(f"{head}.weight")
        not_loaded = weight.detach().clone()

        @torch.no_grad()
        def init() -> TrainState:
            if self.rows_from_words and torch.equal(weight, not_loaded):
                for row, pieces in enumerate(map(vocabulary.pieces, names)):
                    weight[row] = model.word_table()[pieces].mean(0) if pieces else weight[row]
            return setup.init_state(model)

        return init

    def checked(self, training: Training, dataset: Dataset, model: VlBertModel) -> Training:
        """`training`, which refuses to start if the model could never see an image."""
        warn_if_nothing_flips(dataset)
        init = refusing_frozen_zero_gains(training.init, model, dataset.setup.stage)
        return replace(training, init=init)

    def tensors(
        self,
        setup: Setup,
        vocabulary: Vocabulary,
        limit: TextLimit,
        rows: Sequence[Sequence[int]],
        asks: bool = False,
    ) -> Inputs:
        """Rows that are whole sentences. One that `asks` gets a second segment with a mask."""
        tail = [vocabulary.mask, vocabulary.sep] * asks
        length = limit.padded_length(setup.stage, max(map(len, rows)) + len(tail))
        return {
            "tokens": padded([[*row, *tail] for row in rows], vocabulary.pad, length),
            "segments": padded([[0] * len(row) + [1] * len(tail) for row in rows], 0, length),
            "is_token": padded([[1] * (len(row) + len(tail)) for row in rows], 0, length).bool(),
        }


def at_the_mask(outputs: Tensor, batch: Inputs) -> Tensor:
    """[B, T, H] to [B, H], for texts that ask."""
    return gathered(outputs, batch["is_token"].sum(1, keepdim=True) - 2)[:, 0]
