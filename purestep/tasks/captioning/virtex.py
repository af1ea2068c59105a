"""VirTex's objectives on captions, besides forward captioning.

Shapes: B images, K captions per image, T tokens, M chosen tokens, V tokens in the vocabulary.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from purestep.core.gradients import CountFn
from purestep.core.losses import Loss
from purestep.data.text.masking import mask_tokens
from purestep.data.text.tokenizer import END, MASK, PAD, SPECIALS, START
from purestep.models.caption_model import BicaptionModel, CaptionModel
from purestep.models.checkpoint_layouts import VIRTEX_LAYOUTS
from purestep.models.classifier import Classifier
from purestep.models.layers import Packing
from purestep.tasks.captioning.captioner import Captioner, caption_cross_entropy
from purestep.tasks.captioning.cross_entropy import Captioning
from purestep.tasks.common.example_losses import IGNORED, cross_entropy_and_accuracy, label_set_cross_entropy
from purestep.tasks.common.image_dataset import Dataset
from purestep.tasks.common.image_examples import Examples
from purestep.tasks.common.image_inputs import Inputs
from purestep.tasks.common.sequences import gather_positions, pad_rows
from purestep.tasks.common.supervised import BatchEncoder, Supervised
from purestep.tasks.common.text_limits import TextLimit, find_limit
from purestep.tasks.interface import Record, Sample, Setup

_CHOSEN_FRACTION = 0.15  # of a caption's tokens
_MASKED_FRACTION = 0.85  # of the chosen tokens


def reverse_targets(targets: Tensor) -> Tensor:
    """Turns `targets` [B, K, T] from w₁ … wₙ END into wₙ … w₁ START, with the padding still at the end."""
    word_counts = (targets != PAD).sum(-1, keepdim=True) - 1
    origins = word_counts - 1 - torch.arange(targets.shape[-1], device=targets.device)
    backwards = targets.gather(-1, origins.clamp(min=0))
    return backwards.masked_fill(origins == -1, START).masked_fill(origins < -1, PAD)


@dataclass(frozen=True)
class Bicaptioning(Captioning):
    """VirTex's pretraining, in which two decoders predict each caption from the left and from the right.

    The forward decoder writes the captions of an evaluation.

    Attributes:
        captioner: the model and its data.
        captions_per_image: each use of an image trains on up to so many of its captions.

    Example:
        >>> from purestep.tasks.catalogue import Bicaptioning, Captioner, SmallCnn, Vision
        >>> task = Bicaptioning(Captioner(Vision(SmallCnn())), captions_per_image=1)
    """

    metric = "loss"
    maximize = False

    def model(self, setup: Setup) -> BicaptionModel:
        forward_model = super().model(setup)
        return BicaptionModel(forward_model.backbone, forward_model.decoder)

    def loss_per_image(self, model: Any, batch: Inputs) -> Loss:
        features, visible = model.regions(batch)
        targets = batch["targets"]
        forward = caption_cross_entropy(model.decoder, features, visible, targets, START)
        backward = caption_cross_entropy(model.backward, features, visible, reverse_targets(targets), END)
        return Loss({"loss_forward": forward, "loss_backward": backward})

    def make_count_fn(self) -> CountFn:
        """Returns a function that counts a batch's tokens for both directions."""
        return lambda batch: dict.fromkeys(("loss_forward", "loss_backward"), (batch["targets"] != PAD).sum())


@dataclass(frozen=True)
class _OneCaptionTask(Supervised):
    """A pretraining task in which each use of an image takes one of its captions."""

    captioner: Captioner

    layouts = VIRTEX_LAYOUTS
    shown_score = "loss"

    def dataset(self, setup: Setup) -> Dataset:
        return self.captioner.dataset(setup)

    def make_token_counter(self, setup: Setup) -> Callable[[str], int]:
        return self.captioner.make_token_counter(setup, with_start=True)

    @abstractmethod
    def text_limit(self, setup: Setup) -> TextLimit: ...

    def _draw_caption(self, setup: Setup, captions: list[str], rng: np.random.Generator) -> list[int]:
        """Returns the tokens of one of the captions, cut to leave room for a start and an end."""
        tokenizer = self.captioner.tokenizer(setup)
        text = tokenizer.rules.plain_words(captions[rng.integers(len(captions))])
        with_end = tokenizer.encode(text, max(2, self.text_limit(setup).most - 1))
        return with_end[:-1]

    def make_display_sample(self, content: Any, record: Record) -> Sample:
        return Sample("", references=content)


@dataclass(frozen=True)
class MaskedCaptioning(_OneCaptionTask):
    """Masked language modelling on ⌈0.15 n⌉ of a caption's n tokens: 85% masked, 10% random, all scored.

    Attributes:
        captioner: the model and its data. Here the decoder attends in both directions.

    Example:
        >>> from purestep.tasks.catalogue import Captioner, MaskedCaptioning, SmallCnn, Vision
        >>> task = MaskedCaptioning(Captioner(Vision(SmallCnn())))
    """

    def text_limit(self, setup: Setup) -> TextLimit:
        return self.captioner.text_limit(setup, partial(self.measure_lengths, setup))

    def model(self, setup: Setup) -> CaptionModel:
        return self.captioner.build_model(setup, self.text_limit(setup).most)

    def make_batch_encoder(self, setup: Setup, examples: Examples) -> BatchEncoder:
        """Returns a function that adds "tokens" [B, T], and the chosen "places" and "targets" [B, M]."""
        ordinary_tokens = range(SPECIALS, len(self.captioner.tokenizer(setup)))
        max_length = self.text_limit(setup).most
        most_chosen = math.ceil(_CHOSEN_FRACTION * max_length)

        def encode(inputs: Inputs, contents: list[Any], rngs: list[np.random.Generator]) -> Inputs:
            rows = []
            for captions, rng in zip(contents, rngs, strict=True):
                pieces = self._draw_caption(setup, captions, rng)
                chosen = rng.permutation(len(pieces))[: math.ceil(_CHOSEN_FRACTION * len(pieces))]
                groups = [[1 + index] for index in chosen.tolist()]  # START comes first.
                sentence = [START, *pieces, END][:max_length]
                rows.append(mask_tokens(sentence, groups, MASK, ordinary_tokens, rng, _MASKED_FRACTION))
            tokens, positions, targets = zip(*rows, strict=True)
            chosen_count = setup.stage.padded_length(max(map(len, positions)), most_chosen)
            length = setup.stage.padded_length(max(map(len, tokens)), max_length)
            return inputs | {
                "tokens": pad_rows(tokens, PAD, length),
                "places": pad_rows(positions, 0, chosen_count),
                "targets": pad_rows(targets, IGNORED, chosen_count),
            }

        return encode

    def forward(self, model: CaptionModel, batch: Inputs) -> tuple[Loss, Inputs]:
        tokens = batch["tokens"][:, None]
        packing = Packing.of(tokens != PAD)
        outputs = model.decoder(tokens, packing, model.encode(batch), both_ways=True)
        logits = model.decoder.logits(gather_positions(packing.unpack(outputs)[:, 0], batch["places"]))
        cross_entropy, accuracy = cross_entropy_and_accuracy(logits, batch["targets"])
        return Loss({"loss": cross_entropy}, {"accuracy": accuracy}), {}

    def count_terms(self, batch: Inputs) -> Mapping[str, Tensor]:
        return {"loss": (batch["targets"] != IGNORED).sum()}


@dataclass(frozen=True)
class TokenClassification(_OneCaptionTask):
    """A pretraining task that predicts the set of a caption's tokens from the pooled image.

    Attributes:
        captioner: the image encoder, the tokenizer and the data. Its decoder isn't built.

    Example:
        >>> from purestep.tasks.catalogue import Captioner, SmallCnn, TokenClassification, Vision
        >>> task = TokenClassification(Captioner(Vision(SmallCnn())))
    """

    def text_limit(self, setup: Setup) -> TextLimit:
        """Returns a limit that also takes captions longer than the data's: this model has no positions."""
        measure = partial(self.measure_lengths, setup)
        return find_limit(setup, "Captioner.max_length", self.captioner.max_length, measure)

    def model(self, setup: Setup) -> Classifier:
        self.captioner.vision.require_no_boxes("TokenClassification")
        backbone, width = self.dataset(setup).backbone()
        from_backbone = not self.captioner.vision.precomputed_features()
        return Classifier(backbone, from_backbone, width, len(self.captioner.tokenizer(setup)))

    def make_batch_encoder(self, setup: Setup, examples: Examples) -> BatchEncoder:
        """Returns a function that adds "present", bool [B, V], for the ordinary tokens of a caption."""
        token_count = len(self.captioner.tokenizer(setup))

        def encode(inputs: Inputs, contents: list[Any], rngs: list[np.random.Generator]) -> Inputs:
            rows = [
                self._draw_caption(setup, captions, rng) for captions, rng in zip(contents, rngs, strict=True)
            ]
            occurs = F.one_hot(pad_rows(rows, PAD), token_count).any(1)
            return inputs | {"present": occurs & (torch.arange(token_count) >= SPECIALS)}

        return encode

    def forward(self, model: Classifier, batch: Inputs) -> tuple[Loss, Inputs]:
        return Loss({"loss": label_set_cross_entropy(model(batch), batch["present"])}), {}

    def count_terms(self, batch: Inputs) -> Mapping[str, Tensor]:
        return {"loss": batch["present"].any(1).sum()}
