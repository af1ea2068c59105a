"""VirTex's objectives on captions, besides forward captioning. Shapes: B images, K captions, T tokens."""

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
from purestep.data.text.masking import masked
from purestep.data.text.tokenizer import END, MASK, PAD, SPECIALS, START
from purestep.models.captioner import BicaptionModel, CaptionModel
from purestep.models.classifier import Classifier
from purestep.models.layers import Packing
from purestep.models.layouts import VIRTEX_LAYOUTS
from purestep.tasks.captioning.captioner import Captioner, negative_log_likelihood
from purestep.tasks.captioning.cross_entropy import Captioning
from purestep.tasks.common.dataset import Dataset, Examples
from purestep.tasks.common.supervised import Encode, Supervised
from purestep.tasks.common.terms import IGNORED, classified, gathered, padded, set_cross_entropy
from purestep.tasks.common.text_limits import TextLimit, find_limit
from purestep.tasks.common.vision import Inputs
from purestep.tasks.interface import Record, Sample, Setup


def reversed_targets(targets: Tensor) -> Tensor:
    """From w₁ … wₙ END to wₙ … w₁ START, with the padding still at the end. Both are [B, K, T]."""
    words = (targets != PAD).sum(-1, keepdim=True) - 1
    source = words - 1 - torch.arange(targets.shape[-1], device=targets.device)
    turned = targets.gather(-1, source.clamp(min=0))
    return turned.masked_fill(source == -1, START).masked_fill(source < -1, PAD)


@dataclass(frozen=True)
class Bicaptioning(Captioning):
    """Predicts each caption from the left and from the right. It captions with the forward decoder."""

    metric = "loss"
    maximize = False

    def model(self, setup: Setup) -> BicaptionModel:
        forward = super().model(setup)
        return BicaptionModel(forward.backbone, forward.decoder)

    def likelihood(self, model: Any, batch: Inputs) -> Loss:
        (features, visible), targets = model.regions(batch), batch["targets"]
        forward = negative_log_likelihood(model.decoder, features, visible, targets, START)
        backward = negative_log_likelihood(model.backward, features, visible, reversed_targets(targets), END)
        return Loss({"loss_forward": forward, "loss_backward": backward})

    def count_fn(self) -> CountFn:
        return lambda batch: dict.fromkeys(("loss_forward", "loss_backward"), (batch["targets"] != PAD).sum())


@dataclass(frozen=True)
class _OnOneCaption(Supervised):
    captioner: Captioner

    layouts = VIRTEX_LAYOUTS
    shown_score = "loss"

    def dataset(self, setup: Setup) -> Dataset:
        return self.captioner.dataset(setup)

    def token_counter(self, setup: Setup) -> Callable[[str], int]:
        return self.captioner.token_counter(setup, with_start=True)

    @abstractmethod
    def text_limit(self, setup: Setup) -> TextLimit: ...

    def pieces(self, setup: Setup, captions: list[str], rng: np.random.Generator) -> list[int]:
        """Those of one of the captions, leaving room for the start and the end."""
        tokenizer = self.captioner.tokenizer(setup)
        text = tokenizer.rules.plain(captions[rng.integers(len(captions))])
        return tokenizer.encode(text, max(2, self.text_limit(setup).most - 1))[:-1]

    def shown(self, content: Any, record: Record) -> Sample:
        return Sample("", references=content)


@dataclass(frozen=True)
class MaskedCaptioning(_OnOneCaption):
    """Masked language modelling on ⌈0.15 n⌉ of a caption's n tokens: 85% masked, 10% random, all scored."""

    def text_limit(self, setup: Setup) -> TextLimit:
        return self.captioner.text_limit(setup, partial(self.measure, setup))

    def model(self, setup: Setup) -> CaptionModel:
        return self.captioner.model(setup, self.text_limit(setup).most)

    def encoder(self, setup: Setup, examples: Examples) -> Encode:
        ordinary, length = range(SPECIALS, len(self.captioner.tokenizer(setup))), self.text_limit(setup).most

        def encode(inputs: Inputs, contents: list[Any], rngs: list[np.random.Generator]) -> Inputs:
            rows = []
            for captions, rng in zip(contents, rngs, strict=True):
                pieces = self.pieces(setup, captions, rng)
                chosen = 1 + rng.permutation(len(pieces))[: math.ceil(0.15 * len(pieces)), None]
                rows.append(
                    masked([START, *pieces, END][:length], chosen.tolist(), MASK, ordinary, rng, 0.85)
                )
            tokens, positions, targets = zip(*rows, strict=True)
            most_chosen = setup.stage.padded_length(max(map(len, positions)), math.ceil(0.15 * length))
            return inputs | {
                "tokens": padded(tokens, PAD, setup.stage.padded_length(max(map(len, tokens)), length)),
                "places": padded(positions, 0, most_chosen),
                "targets": padded(targets, IGNORED, most_chosen),
            }

        return encode

    def forward(self, model: CaptionModel, batch: Inputs) -> tuple[Loss, Inputs]:
        tokens = batch["tokens"][:, None]
        packing = Packing.of(tokens != PAD)
        outputs = model.decoder(tokens, packing, model.encode(batch), both_ways=True)
        logits = model.decoder.logits(gathered(packing.unpack(outputs)[:, 0], batch["places"]))
        cross_entropy, accuracy = classified(logits, batch["targets"])
        return Loss({"loss": cross_entropy}, {"accuracy": accuracy}), {}

    def counts(self, batch: Inputs) -> Mapping[str, Tensor]:
        return {"loss": (batch["targets"] != IGNORED).sum()}


@dataclass(frozen=True)
class TokenClassification(_OnOneCaption):
    """Predicts the set of a caption's tokens from the pooled image."""

    def text_limit(self, setup: Setup) -> TextLimit:
        """This model has no positions, so it also takes captions that are longer than its data's."""
        measure = partial(self.measure, setup)
        return find_limit(setup, "Captioner.max_length", self.captioner.max_length, measure)

    def model(self, setup: Setup) -> Classifier:
        self.captioner.vision.require_no_boxes("TokenClassification")
        backbone, width = self.dataset(setup).backbone()
        from_backbone = not self.captioner.vision.precomputed()
        return Classifier(backbone, from_backbone, width, len(self.captioner.tokenizer(setup)))

    def encoder(self, setup: Setup, examples: Examples) -> Encode:
        size = len(self.captioner.tokenizer(setup))

        def encode(inputs: Inputs, contents: list[Any], rngs: list[np.random.Generator]) -> Inputs:
            tokens = padded([self.pieces(setup, *pair) for pair in zip(contents, rngs, strict=True)], PAD)
            return inputs | {"present": F.one_hot(tokens, size).any(1) & (torch.arange(size) >= SPECIALS)}

        return encode

    def forward(self, model: Classifier, batch: Inputs) -> tuple[Loss, Inputs]:
        return Loss({"loss": set_cross_entropy(model(batch), batch["present"])}), {}

    def counts(self, batch: Inputs) -> Mapping[str, Tensor]:
        return {"loss": batch["present"].any(1).sum()}
