"""SpatialSense with VL-BERT: does "subject predicate object" hold for two boxes?

Shapes: B statements, T tokens, H width.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from purestep.core.losses import Loss
from purestep.data import kinds
from purestep.data.formats.binary_formats import PREDICATES
from purestep.models.regions import coverage, grid_of
from purestep.models.spatial import MaskAttention, SpatialBranch
from purestep.models.vlbert import VlBertModel
from purestep.tasks.common.dataset import Dataset, Examples
from purestep.tasks.common.supervised import Encode
from purestep.tasks.common.terms import IGNORED, each, gathered, padded
from purestep.tasks.common.vision import Inputs
from purestep.tasks.interface import Query, Setup, Training
from purestep.tasks.vlbert.binary_classification import BinaryClassification, binary_terms, labels_of
from purestep.tasks.vlbert.settings import at_the_mask
from purestep.utils.errors import UserError, require

# The phrases, their regions and their masks all stand in this order. The predicate's box is the union.
_PHRASES = ("subject", "predicate", "object")
_SPECIAL_TOKENS = 4  # the start, the mask and two ends
_EXAMPLE = (
    '{"subject": "cat", "predicate": "on", "object": "mat", "boxes": [[0.2, 0.1, 0.6, 0.5], [0, 0.4, 1, 1]]}'
)


@dataclass(frozen=True)
class SpatialRelations(BinaryClassification):
    """Tells whether a statement such as "the cup is on the table" holds for two boxes in an image.

    `spatial_branch` adds the boxes' coordinates, and `mask_attention` learns where each phrase lies.
    `one_more_layer` gives the spatial branch's fusion a third linear layer.
    """

    spatial_branch: bool = True
    mask_attention: bool = True
    one_more_layer: bool = False

    metric = "accuracy"
    example_query = (("path", "photo.jpg"), ("text", _EXAMPLE))

    def __post_init__(self) -> None:
        require(
            self.spatial_branch or not self.one_more_layer,
            "SpatialRelations.one_more_layer is part of the spatial branch: unbind it, or bind "
            "SpatialRelations.spatial_branch=True.",
        )
        self.vlbert.vision.require_no_boxes("SpatialRelations")
        if not self.vlbert.vision.precomputed():
            self.vlbert.vision.require_whole_image("SpatialRelations")

    def dataset(self, setup: Setup) -> Dataset:
        return self.vlbert.dataset(setup, kinds.RELATIONS)

    def statement(self, item: Any) -> str:
        return " ".join(item[phrase] for phrase in _PHRASES)

    def token_counter(self, setup: Setup) -> Callable[[Any], int]:
        vocabulary = self.vocabulary(setup)

        def count(item: Any) -> int:
            lengths = [len(vocabulary.pieces(item[phrase])) for phrase in _PHRASES]
            if self.vlbert.text.max_length:  # It gives each phrase a third.
                return _SPECIAL_TOKENS + 3 * max(lengths)
            return _SPECIAL_TOKENS + sum(lengths)

        return count

    def model(self, setup: Setup) -> VlBertModel:
        model = self.vlbert.with_head(
            self.dataset(setup), self.vocabulary(setup), self.text_limit(setup), "predicates", len(PREDICATES)
        )
        if self.spatial_branch:
            branch = SpatialBranch(model.width, self.vlbert.head_dropout, self.one_more_layer)
            model.add_module("spatial_branch", branch)
        if self.mask_attention:
            model.add_module("mask_attention", MaskAttention(len(model.hidden_appearance), model.width))
        return model

    def training(self, setup: Setup, model: VlBertModel) -> Training:
        require(
            not self.spatial_branch or setup.stage.batch_size >= 2 * setup.shards,
            "The spatial branch normalises over a shard: make BATCH_SIZE at least twice SHARDS.",
        )
        init = self.vlbert.make_init(setup, model, "predicates", self.vocabulary(setup), PREDICATES)
        training = replace(super().training(setup, model), init=init)
        return self.vlbert.checked(training, self.dataset(setup), model)

    def encoder(self, setup: Setup, examples: Examples) -> Encode:
        vocabulary, limit = self.vocabulary(setup), self.text_limit(setup)
        most = (limit.most - _SPECIAL_TOKENS) // 3 if limit.cuts else None

        def encode(inputs: Inputs, items: list[Any], rngs: object) -> Inputs:
            """`phrase` [B, T] is 1, 2 or 3 for the tokens of a phrase, and 0 for the others."""
            phrases = [[vocabulary.pieces(item[phrase])[:most] for phrase in _PHRASES] for item in items]
            rows = [
                [vocabulary.cls, *first, *second, *third, vocabulary.sep] for first, second, third in phrases
            ]
            numbers = [[0, *(n for n, pieces in enumerate(own, 1) for _ in pieces)] for own in phrases]
            text = self.vlbert.tensors(setup, vocabulary, limit, rows, asks=True)
            return (
                inputs
                | text
                | {
                    "phrase": padded(numbers, 0, text["tokens"].shape[1]),
                    "rois": torch.from_numpy(np.stack([_three_boxes(item) for item in items])),
                    "predicate": torch.tensor([PREDICATES.index(item["predicate"]) for item in items]),
                    "label": labels_of(items),
                }
            )

        return encode

    def forward(self, model: VlBertModel, batch: Inputs) -> tuple[Loss, Inputs]:
        features, boxes, terms, beside_words = model.features(batch), batch["rois"], {}, None
        regions = model.regions(features, batch)
        if self.mask_attention:
            grid, words = grid_of(features), F.embedding(batch["tokens"], model.word_table())
            members = (batch["phrase"][:, None] == torch.arange(1, 4, device=boxes.device)[:, None]).to(
                words.dtype
            )
            seen, masks = model.get_submodule("mask_attention")(grid, members @ words)
            beside_words = gathered(torch.cat([regions.appearance[:, :1], seen], 1), batch["phrase"])
            errors = (masks - coverage(boxes, grid.shape[1])).square().mean((1, 2))
            terms["loss_mask"] = each(errors, batch["label"] != IGNORED)
        output = at_the_mask(model(batch, regions, beside_words)[0], batch)
        if self.spatial_branch:
            output = model.get_submodule("spatial_branch")(output, boxes[:, 0], boxes[:, 2])
        logit = self.vlbert.classify(model, "predicates", output).gather(1, batch["predicate"][:, None])[:, 0]
        terms["loss_relation"], accuracy = binary_terms(logit, batch["label"])
        return Loss(terms, {"accuracy": accuracy}), {"logit": logit}

    def counts(self, batch: Inputs) -> dict[str, Tensor]:
        return dict.fromkeys(
            ["loss_relation", *["loss_mask"] * self.mask_attention], (batch["label"] != IGNORED).sum()
        )

    def new_items(self, query: Query) -> list[Any]:
        try:
            items = [json.loads(text) | {"label": None} for text in query.texts]
            if items and all(
                item["predicate"] in PREDICATES
                and self.statement(item)
                and _three_boxes(item).shape == (3, 4)
                for item in items
            ):
                return items
        except (ValueError, KeyError, TypeError):
            pass
        raise UserError(
            f"Give the statement as --text='{_EXAMPLE}', with boxes as x0, y0, x1, y1 in fractions of "
            f"the image's sides. The predicates: {', '.join(PREDICATES)}."
        )


def _three_boxes(item: Any) -> np.ndarray:
    (subject, other), margin = np.array(item["boxes"], float), np.array(item.get("margin", 0))
    union = [*np.minimum(subject, other)[:2] - margin, *np.maximum(subject, other)[2:] + margin]
    return np.array([subject, union, other], np.float32).clip(0, 1)
