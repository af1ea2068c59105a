"""What VL-BERT's tasks share: the model's settings, checks of those, and texts as tensors.

Shapes: B examples, T tokens, H width, C classes.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from purestep.core.fsdp.sharded_model import overwrite_first_weight_
from purestep.core.lazy_tensors import materialize
from purestep.core.state import TrainState
from purestep.data.dataset import Data
from purestep.data.images.regions import read_regions
from purestep.data.kinds import Kind
from purestep.data.text.vocabulary import Vocabulary
from purestep.models.vlbert import VlBertModel
from purestep.tasks.common.image_dataset import Dataset
from purestep.tasks.common.image_inputs import Inputs, region_files
from purestep.tasks.common.sequences import gather_positions, pad_rows
from purestep.tasks.common.text_encoder import Text
from purestep.tasks.common.text_limits import Lengths, TextLimit
from purestep.tasks.common.vision import Vision
from purestep.tasks.interface import Setup, Stage, Training
from purestep.utils.errors import UserError, require, require_int

log = logging.getLogger("purestep")

# All that the model sees of an image is multiplied by one of these.
_GAINS = ("text_norm.weight", "region_norm.weight")


class PretrainingHeads(NamedTuple):
    """The parts of BERT that only pretraining uses. Shapes: V tokens in the vocabulary.

    Attributes:
        relationship: BERT's head for whether two sentences belong together, from [B, T, H] to [B, 2].
        word_bias: [V], added to the logits of a masked word.
    """

    relationship: nn.Module
    word_bias: nn.Parameter


@dataclass(frozen=True)
class VlBert:
    """The VL-BERT model and its data, which its tasks share.

    Attributes:
        vision: the image encoder, or precomputed regions.
        text: the BERT that the model is built on, and its tokenizer.
        data: how the data is read and split.
        frequencies: the number of sines for each measure of a box.
        visual_gain: the first weight of the image in every input. With 0 the model starts as the pretrained
            BERT. One from scratch learns sooner with 1.
        head_dropout: the dropout before the last layer, in fine-tuning.
        rows_from_words: whether each row of that layer starts as the mean embedding of its class's name.
        flip_regions: the probability that a training example with precomputed regions is flipped: its boxes
            are mirrored, its features stay, and its texts exchange "left" and "right". Unset, it is 0.5 for
            the data that `Vision.flip_names` matches, and otherwise 0.

    Example:
        >>> from purestep.tasks.catalogue import Precomputed, Text, Vision, VlBert
        >>> vlbert = VlBert(Vision(Precomputed("regions")), Text("bert-base-uncased"))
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
        """Returns the data as this `kind`. An example is one item of an image, such as a question."""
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
        """Returns how many tokens a text may have. `measure` returns the texts' lengths in all splits."""
        return self.text.text_limit(setup, measure, has_regions=True)

    def build_model(
        self, dataset: Dataset, vocabulary: Vocabulary, limit: TextLimit
    ) -> tuple[VlBertModel, PretrainingHeads]:
        """Returns a new model without heads, and the parts of its BERT that only pretraining uses.

        Args:
            dataset: supplies the backbone.
            vocabulary: the run's tokenizer.
            limit: how many tokens a text may have.
        """
        bert = self.text.build_network(dataset.setup, vocabulary, "AutoModelForPreTraining", limit.longest)
        require(
            bert.config.model_type == "bert", f"VL-BERT is built on a BERT, which {self.text.name} isn't."
        )
        # They are taken first, since the model removes the pooler from its BERT.
        heads = PretrainingHeads(
            nn.Sequential(bert.bert.pooler, bert.cls.seq_relationship), bert.cls.predictions.bias
        )
        backbone, feature_width = dataset.backbone()
        from_backbone = not self.vision.precomputed_features()
        model = VlBertModel(backbone, feature_width, from_backbone, bert, self.frequencies, self.visual_gain)
        return model, heads

    def build_classifier(
        self, dataset: Dataset, vocabulary: Vocabulary, limit: TextLimit, head: str, class_count: int
    ) -> VlBertModel:
        """Returns a new model with one linear head.

        Args:
            dataset: supplies the backbone.
            vocabulary: the run's tokenizer.
            limit: how many tokens a text may have.
            head: the name of the head's module.
            class_count: the head's number of outputs.
        """
        model, _ = self.build_model(dataset, vocabulary, limit)
        model.add_module(head, model.new_linear(class_count))
        return model

    def classify(self, model: VlBertModel, head: str, output: Tensor) -> Tensor:
        """Returns logits, float32 [B, C].

        Args:
            model: one from `build_classifier`.
            head: the name of its head.
            output: [B, H]. Before the head, it passes the first layer of BERT's head for masked words.
        """
        transformed = nn.functional.dropout(model.transform(output), self.head_dropout, model.training)
        return model.get_submodule(head)(transformed).float()

    def make_init(
        self, setup: Setup, model: VlBertModel, head: str, vocabulary: Vocabulary, names: Sequence[str]
    ) -> Callable[[], TrainState]:
        """Returns a `Training.init` that applies `rows_from_words`, unless loaded weights bring a head.

        Args:
            setup: what the driver gives the task.
            model: one from `build_classifier`, before any weights are loaded into it.
            head: the name of its head.
            vocabulary: the run's tokenizer.
            names: the name of each class.
        """
        weight = model.get_parameter(f"{head}.weight")
        weight_as_built = weight.detach().clone()

        @torch.no_grad()
        def init() -> TrainState:
            if self.rows_from_words and torch.equal(weight, weight_as_built):
                rows, words = weight.clone(), materialize(model.word_table())
                for row, name in enumerate(names):
                    if pieces := vocabulary.pieces(name):
                        rows[row] = words[pieces].mean(0)
                overwrite_first_weight_(model, f"{head}.weight", rows)
            return setup.init_state(model)

        return init


def pad_sentences(
    setup: Setup,
    vocabulary: Vocabulary,
    limit: TextLimit,
    rows: Sequence[Sequence[int]],
    with_answer_mask: bool = False,
) -> Inputs:
    """Returns "tokens" and "segments", int64 [B, T], and "is_token", bool [B, T], which is False for padding.

    Args:
        setup: what the driver gives the task. Its stage says how far to pad.
        vocabulary: has the special tokens.
        limit: how many tokens a text may have.
        rows: the tokens of each sentence, with its start and its end.
        with_answer_mask: whether a second segment follows, of a mask at which the answer is read.
    """
    tail = [vocabulary.mask, vocabulary.sep] if with_answer_mask else []
    length = limit.padded_length(setup.stage, max(map(len, rows)) + len(tail))
    return {
        "tokens": pad_rows([[*row, *tail] for row in rows], vocabulary.pad, length),
        "segments": pad_rows([[0] * len(row) + [1] * len(tail) for row in rows], 0, length),
        "is_token": pad_rows([[1] * (len(row) + len(tail)) for row in rows], 0, length).bool(),
    }


def gather_answer_mask(outputs: Tensor, batch: Inputs) -> Tensor:
    """Returns the `outputs` [B, T, H] at the answer's mask in each sentence of a `batch`, as [B, H]."""
    last_but_one = batch["is_token"].sum(1, keepdim=True) - 2
    return gather_positions(outputs, last_but_one)[:, 0]


def add_checks(training: Training, dataset: Dataset) -> Training:
    """Catches the settings with which VL-BERT would train without an error, but not as it was asked to.

    Args:
        training: is returned with a check of its first state, since loaded weights decide about the gains.
        dataset: the task's data, with its setup.
    """
    _warn_if_nothing_flips(dataset)
    return replace(training, check_first_state=partial(refuse_frozen_zero_gains, dataset.setup.stage))


def refuse_frozen_zero_gains(stage: Stage, state: TrainState) -> None:
    """Refuses a `stage` that could never see an image: its first `state` has both gains frozen at 0."""
    if not all(name in state.frozen and not state.frozen[name].any() for name in _GAINS):
        return
    if stage.start_from:
        why_zero = "Stage.start_from leaves them at 0"
    else:
        why_zero = "VlBert.visual_gain starts them at 0"
    if stage.lora:
        why_frozen = "Stage.lora keeps them there. Add them to Lora.also_train"
    else:
        why_frozen = "Stage.frozen keeps them there. Take them out of Stage.frozen"
    raise UserError(
        f"Stage {stage.name} ignores the images. They reach VL-BERT only through the gains "
        f"{' and '.join(_GAINS)}, but {why_zero} and {why_frozen}, or bind "
        "Stage.start_from to a VL-BERT that has trained them."
    )


def _warn_if_nothing_flips(dataset: Dataset) -> None:
    """Only warns, since a recipe that flips may be given a backbone, or features without boxes."""
    if not dataset.flip_regions:
        return
    if not dataset.vision.precomputed_features():
        log.warning("VlBert.flip_regions has no effect with a backbone. Vision.augmentation flips pixels.")
    elif read_regions(region_files(dataset.train_split().images)[0]).boxes is None:
        log.warning("VlBert.flip_regions has no effect, since these regions have no boxes to mirror.")
