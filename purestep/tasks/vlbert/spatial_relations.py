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
from purestep.data.formats.statement_formats import PREDICATES
from purestep.models.region_features import compute_cell_coverage, extract_grid
from purestep.models.vlbert import MaskAttention, SpatialBranch, VlBertModel
from purestep.tasks.common.example_losses import IGNORED, per_example_mean
from purestep.tasks.common.image_dataset import Dataset
from purestep.tasks.common.image_examples import Examples
from purestep.tasks.common.image_inputs import Inputs
from purestep.tasks.common.sequences import gather_positions, pad_rows
from purestep.tasks.common.supervised import BatchEncoder
from purestep.tasks.interface import Query, Setup, Training
from purestep.tasks.vlbert.binary_classification import (
    BinaryClassification,
    binary_cross_entropy_and_accuracy,
    stack_labels,
)
from purestep.tasks.vlbert.model_settings import gather_answer_mask, pad_sentences
from purestep.utils.errors import UserError, require

# The phrases, their regions and their masks all stand in this order. The predicate's box is the union.
_PHRASES = ("subject", "predicate", "object")
_SPECIAL_TOKENS = 4  # the start, the mask and two ends
_EXAMPLE = (
    '{"subject": "cat", "predicate": "on", "object": "mat", "boxes": [[0.2, 0.1, 0.6, 0.5], [0, 0.4, 1, 1]]}'
)


@dataclass(frozen=True)
class SpatialRelations(BinaryClassification):
    """The task of telling whether a statement such as "the cup is on the table" holds for two boxes.

    Attributes:
        vlbert: the model and its data.
        spatial_branch: adds a branch that reads the boxes' coordinates.
        mask_attention: adds a module that learns where in the image each phrase lies.
        one_more_layer: gives the spatial branch's fusion a third linear layer.

    Example:
        >>> from purestep.tasks.catalogue import SmallCnn, SpatialRelations, Vision, VlBert
        >>> task = SpatialRelations(VlBert(Vision(SmallCnn(), crop=None)), mask_attention=False)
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
        if not self.vlbert.vision.precomputed_features():
            self.vlbert.vision.require_whole_image("SpatialRelations")

    def dataset(self, setup: Setup) -> Dataset:
        return self.vlbert.dataset(setup, kinds.RELATIONS)

    def item_text(self, item: Any) -> str:
        return " ".join(item[phrase] for phrase in _PHRASES)

    def make_token_counter(self, setup: Setup) -> Callable[[Any], int]:
        vocabulary = self.vocabulary(setup)

        def count_tokens(item: Any) -> int:
            lengths = [len(vocabulary.pieces(item[phrase])) for phrase in _PHRASES]
            if self.vlbert.text.max_length:  # Cutting gives each phrase a third.
                return _SPECIAL_TOKENS + 3 * max(lengths)
            return _SPECIAL_TOKENS + sum(lengths)

        return count_tokens

    def model(self, setup: Setup) -> VlBertModel:
        model = self.vlbert.build_classifier(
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
        return replace(super().training(setup, model), init=init)

    def make_batch_encoder(self, setup: Setup, examples: Examples) -> BatchEncoder:
        """Returns a function that adds the statements' tokens, and four more tensors.

        "phrase" [B, T] is 1, 2 or 3 for the tokens of a phrase, and 0 for the others. "rois" [B, 3, 4] has
        each phrase's box. "predicate" [B] is an index into PREDICATES, and "label" [B] the right answer.
        """
        vocabulary = self.vocabulary(setup)
        limit = self.text_limit(setup)
        phrase_limit = (limit.most - _SPECIAL_TOKENS) // 3 if limit.cuts else None

        def encode(inputs: Inputs, items: list[Any], rngs: object) -> Inputs:
            rows = []
            phrase_rows = []
            for item in items:
                tokens = [vocabulary.cls]
                phrase_numbers = [0]
                for number, phrase in enumerate(_PHRASES, 1):
                    pieces = vocabulary.pieces(item[phrase])[:phrase_limit]
                    tokens += pieces
                    phrase_numbers += [number] * len(pieces)
                rows.append([*tokens, vocabulary.sep])
                phrase_rows.append(phrase_numbers)
            text = pad_sentences(setup, vocabulary, limit, rows, with_answer_mask=True)
            return {
                **inputs,
                **text,
                "phrase": pad_rows(phrase_rows, 0, text["tokens"].shape[1]),
                "rois": torch.from_numpy(np.stack([_phrase_boxes(item) for item in items])),
                "predicate": torch.tensor([PREDICATES.index(item["predicate"]) for item in items]),
                "label": stack_labels(items),
            }

        return encode

    def forward(self, model: VlBertModel, batch: Inputs) -> tuple[Loss, Inputs]:
        features = model.features(batch)
        regions = model.regions(features, batch)
        boxes = batch["rois"]
        terms = {}
        beside_words = None  # [B, T, ...]: the part of the image that goes with each token
        if self.mask_attention:
            grid = extract_grid(features)
            words = F.embedding(batch["tokens"], model.word_table())
            in_phrase = batch["phrase"][:, None] == torch.arange(1, 4, device=boxes.device)[:, None]
            phrase_vectors = in_phrase.to(words.dtype) @ words  # [B, 3, H]
            attended, masks = model.get_submodule("mask_attention")(grid, phrase_vectors)
            whole_image = regions.appearance[:, :1]
            beside_words = gather_positions(torch.cat([whole_image, attended], 1), batch["phrase"])
            errors = (masks - compute_cell_coverage(boxes, grid.shape[1])).square().mean((1, 2))
            terms["loss_mask"] = per_example_mean(errors, batch["label"] != IGNORED)

        outputs, _ = model(batch, regions, beside_words)
        output = gather_answer_mask(outputs, batch)
        if self.spatial_branch:
            output = model.get_submodule("spatial_branch")(output, boxes[:, 0], boxes[:, 2])
        logits = self.vlbert.classify(model, "predicates", output)
        logit = logits.gather(1, batch["predicate"][:, None])[:, 0]
        terms["loss_relation"], accuracy = binary_cross_entropy_and_accuracy(logit, batch["label"])
        return Loss(terms, {"accuracy": accuracy}), {"logit": logit}

    def count_terms(self, batch: Inputs) -> dict[str, Tensor]:
        labelled_count = (batch["label"] != IGNORED).sum()
        counts = {"loss_relation": labelled_count}
        if self.mask_attention:
            counts["loss_mask"] = labelled_count
        return counts

    def query_items(self, query: Query) -> list[Any]:
        try:
            items = [json.loads(text) | {"label": None} for text in query.texts]
            if items and all(map(self._is_valid_statement, items)):
                return items
        except (ValueError, KeyError, TypeError):
            pass
        raise UserError(
            f"Give the statement as --text='{_EXAMPLE}', with boxes as x0, y0, x1, y1 in fractions of "
            f"the image's sides. The predicates: {', '.join(PREDICATES)}."
        )

    def _is_valid_statement(self, item: Any) -> bool:
        """Returns whether an item has a known predicate, words and boxes. A malformed one may also raise."""
        return (
            item["predicate"] in PREDICATES
            and bool(self.item_text(item))
            and _phrase_boxes(item).shape == (3, 4)
        )


def _phrase_boxes(item: Any) -> np.ndarray:
    """Returns float32 [3, 4]: the subject's box, the union of both with its margin, and the object's box."""
    subject_box, object_box = np.array(item["boxes"], float)
    margin = np.array(item.get("margin", 0))
    top_left = np.minimum(subject_box, object_box)[:2] - margin
    bottom_right = np.maximum(subject_box, object_box)[2:] + margin
    return np.array([subject_box, [*top_left, *bottom_right], object_box], np.float32).clip(0, 1)
