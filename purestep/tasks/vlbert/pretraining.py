"""VL-BERT's pretraining: masked words, masked regions, whether the caption fits, and masked words alone.

Shapes: B examples, T tokens, M chosen tokens, R regions, S image size.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from purestep.core.losses import Loss
from purestep.data import kinds
from purestep.data.corpus import read_corpus
from purestep.data.formats.image_paths import data_folder
from purestep.data.images.augmentation import mirror_text
from purestep.data.packed_split import Split
from purestep.data.tables.reading_settings import SPLITS
from purestep.data.text.masking import Masked, choose_words, mask_tokens
from purestep.data.text.vocabulary import Vocabulary
from purestep.models.checkpoint_layouts import VLBERT_LAYOUTS
from purestep.models.vlbert import VlBertModel
from purestep.tasks.common.example_losses import IGNORED, cross_entropy_and_accuracy, per_example_mean
from purestep.tasks.common.image_dataset import Dataset
from purestep.tasks.common.image_examples import Examples
from purestep.tasks.common.image_inputs import Inputs
from purestep.tasks.common.sequences import gather_positions, pad_rows
from purestep.tasks.common.supervised import BatchEncoder, Supervised
from purestep.tasks.common.task_splits import text_digest
from purestep.tasks.common.text_limits import Lengths, TextLimit, measure_texts
from purestep.tasks.interface import Record, Sample, Setup, Sources, Training
from purestep.tasks.vlbert.model_settings import VlBert, add_checks, pad_sentences
from purestep.utils.errors import require, require_int
from purestep.utils.packed_strings import PackedStrings

_CHOSEN_FRACTION = 0.15  # of the words, and of the regions
_HIDDEN_FRACTION = 0.9  # of the chosen regions
_SPECIAL_TOKENS = 2  # the start and the end


@dataclass(frozen=True)
class VlBertPretraining(Supervised):
    """VL-BERT's pretraining on masked words and masked regions.

    If `Text.max_length` is bound, it takes the place of `passage_words`, and cuts a text and its regions
    together, from the longer of the two.

    Attributes:
        vlbert: the model and its data.
        masked_regions: whether the classes of masked regions are predicted. This needs a detector's classes.
        relationship: whether the model also predicts if the caption fits. Half of the captions are then
            another image's, and those pairs mask nothing.
        text_only: whether each step also predicts masked words in passages without an image.
        corpus: the plain text that those passages come from.
        text_batch_size: the number of passages in each step, by default BATCH_SIZE.
        passage_words: the number of words in a passage.

    Example:
        >>> from purestep.tasks.catalogue import Precomputed, Vision, VlBert, VlBertPretraining
        >>> vlbert = VlBert(Vision(Precomputed("regions")))
        >>> task = VlBertPretraining(vlbert, text_only=True, corpus="books.txt")
    """

    vlbert: VlBert
    masked_regions: bool = True
    relationship: bool = False
    text_only: bool = False
    corpus: str | None = None
    text_batch_size: int | None = None
    passage_words: int = 64

    metric = "accuracy_words"
    maximize = True
    shown_score = "accuracy_words"
    layouts = VLBERT_LAYOUTS

    def __post_init__(self) -> None:
        require_int("VlBertPretraining.text_batch_size", self.text_batch_size or 1)
        require_int("VlBertPretraining.passage_words", self.passage_words, minimum=6)
        require(
            self.text_only or not self.corpus, "A corpus is only read with VlBertPretraining.text_only=True."
        )
        if self.masked_regions and self.vlbert.vision.reads_pixels():
            self.vlbert.vision.require_whole_image("Masked regions")

    def dataset(self, setup: Setup) -> Dataset:
        return replace(self.vlbert.dataset(setup, kinds.CAPTIONS), scene_boxes=True)

    def _read_passages(self, setup: Setup) -> dict[str, PackedStrings]:
        """Returns each split's passages of the corpus, which may lie in the data's folder."""
        require(self.corpus or not setup.data, "text_only needs a text file: bind VlBertPretraining.corpus.")
        path = Path(self.corpus).expanduser() if self.corpus else None
        if path and setup.data and (data_folder(setup.data) / path).exists():
            path = data_folder(setup.data) / path
        arguments = (path, self.vlbert.text.max_length or self.passage_words, self.vlbert.data)
        return setup.memoize(arguments, lambda: read_corpus(*arguments))

    def sources(self, setup: Setup) -> Sources:
        """Returns digests of the examples, by which a resume notices other data."""
        corpus_sources = {}
        if self.text_only:
            for name, passages in self._read_passages(setup).items():
                corpus_sources[f"{name}/corpus"] = {"text": text_digest(list(passages))}
        return {**super().sources(setup), **corpus_sources}

    def _vocabulary(self, setup: Setup) -> Vocabulary:
        def read_training_texts() -> Iterable[str]:
            passages = self._read_passages(setup)["train"] if self.text_only else ()
            return chain(self.dataset(setup).train_split().all_items(), passages)

        return self.vlbert.text.vocabulary(setup, read_training_texts)

    def make_token_counter(self, setup: Setup) -> Callable[[str], int]:
        vocabulary = self._vocabulary(setup)
        return lambda text: len(vocabulary.pieces(text)) + _SPECIAL_TOKENS

    def measure_lengths(self, setup: Setup, splits: Sequence[str] = SPLITS) -> list[Lengths]:
        def measure_passages() -> list[Lengths]:
            return [
                measure_texts(passages, self.make_token_counter(setup))._replace(title=f"{name} passages")
                for name, passages in self._read_passages(setup).items()
            ]

        captions = super().measure_lengths(setup, splits)
        if not self.corpus:
            return captions
        return captions + setup.memoize(("passage lengths", setup.stage.name), measure_passages)

    def text_limit(self, setup: Setup) -> TextLimit:
        return self.vlbert.text_limit(setup, partial(self.measure_lengths, setup))

    def model(self, setup: Setup) -> VlBertModel:
        dataset = self.dataset(setup)
        model, heads = self.vlbert.build_model(dataset, self._vocabulary(setup), self.text_limit(setup))
        model.word_bias = heads.word_bias
        if self.relationship:
            model.add_module("relationship", heads.relationship)

        def count_classes() -> bytes:
            class_count = dataset.detector_classes()
            require(
                class_count is not None,
                "Masked regions need a detector's boxes and classes, which these regions lack, as "
                "bottom-up TSV files do. Give VL-BERT's JSON files or .npz with both, or bind "
                "VlBertPretraining.masked_regions=False.",
            )
            return str(class_count).encode()

        if self.masked_regions:
            class_count = int(setup.assets.get("region_classes.txt", count_classes, "region_classes.*"))
            head = nn.Sequential(model.new_linear(model.width), nn.GELU(), model.new_linear(class_count))
            model.add_module("region_classes", head)
        return model

    def _pad_masked_texts(self, setup: Setup, vocabulary: Vocabulary, rows: list[Masked]) -> Inputs:
        """Returns the tensors of `pad_sentences`, and the chosen tokens' "places" and "targets" [B, M]."""
        tokens, positions, targets = zip(*rows, strict=True)
        limit = self.text_limit(setup)
        chosen_count = limit.padded_length(setup.stage, max(map(len, positions)))
        return pad_sentences(setup, vocabulary, limit, tokens) | {
            "places": pad_rows(positions, 0, chosen_count),
            "targets": pad_rows(targets, IGNORED, chosen_count),
        }

    def _encode_passages(
        self, setup: Setup, texts: Sequence[str], rngs: Sequence[np.random.Generator]
    ) -> Any:
        """Returns passages without images as tensors, with some words masked."""
        vocabulary = self._vocabulary(setup)
        max_length = self.text_limit(setup).most
        if not self.corpus:  # The built-in stories are generated to fill a passage, and end where it does.
            max_length = self.vlbert.text.max_length or min(max_length, self.passage_words)
        rows = [
            _mask_words(vocabulary, vocabulary.words(text), max_length, rng)
            for text, rng in zip(texts, rngs, strict=True)
        ]
        return self._pad_masked_texts(setup, vocabulary, rows)

    def make_batch_encoder(self, setup: Setup, examples: Examples) -> BatchEncoder:
        """Returns a function that adds the masked captions, and what the other losses need.

        "fits" [B] is 0 for another image's caption. "chosen", bool [B, R], marks the regions whose class is
        predicted, and "hidden" those of them that the model doesn't see.
        """
        vocabulary = self._vocabulary(setup)
        limit = self.text_limit(setup)

        def encode(inputs: Inputs, captions: list[str], rngs: list[np.random.Generator]) -> Inputs:
            inputs = _sort_regions_by_confidence(inputs)
            visible_key = "rois_visible" if "rois" in inputs else "visible"
            boxes = inputs.get("rois", inputs.get("boxes"))
            # The cells of a grid are all kept, and only the model knows their number.
            slots = 0 if boxes is None else boxes.shape[1]
            visible = inputs.get(visible_key, torch.ones(len(captions), slots, dtype=torch.bool)).clone()
            region_draws = torch.ones(len(captions), slots)  # A region with a small draw is chosen.

            rows = []
            fits = []
            for row, (caption, rng) in enumerate(zip(captions, rngs, strict=True)):
                wrong_caption = None
                if self.relationship and rng.random() < 0.5:
                    wrong_caption = _draw_wrong_caption(examples.split, caption, rng)
                words = vocabulary.words(wrong_caption or caption)
                max_length, box_count = _share_length(limit, words, int(visible[row, :slots].sum()))
                if slots:
                    visible[row, box_count:] = False
                if wrong_caption:
                    rows.append(_mask_words(vocabulary, words, max_length, rng, fraction=0))
                else:
                    rows.append(_mask_words(vocabulary, words, max_length, rng))
                    region_draws[row, :box_count] = torch.from_numpy(rng.random(box_count))
                fits.append(wrong_caption is None)

            batch = inputs | self._pad_masked_texts(setup, vocabulary, rows)
            if slots:
                batch[visible_key] = visible
            if self.relationship:
                batch["fits"] = torch.tensor(fits).long()
            if self.masked_regions:
                batch["chosen"] = region_draws < _CHOSEN_FRACTION
                batch["hidden"] = region_draws < _CHOSEN_FRACTION * _HIDDEN_FRACTION
                if "pixels" in batch:
                    batch["pixels"] = _black_out(batch["pixels"], batch["rois"], batch["hidden"])
            is_evaluation = "example" not in inputs
            if self.text_only and is_evaluation:  # Each pair gets one held-out passage.
                passages = self._read_passages(setup).get("val") or self._read_passages(setup)["train"]
                texts = [passages[int(rng.integers(len(passages)))] for rng in rngs]
                batch["text_only"] = self._encode_passages(setup, texts, rngs)
            return batch

        return encode

    def make_batch_fn(self, setup: Setup) -> Callable[[int, int], Inputs]:
        batch_of_pairs = super().make_batch_fn(setup)
        if not self.text_only:
            return batch_of_pairs
        passages = self._read_passages(setup)["train"]
        require(
            (self.text_batch_size or setup.shards) >= setup.shards, "text_batch_size must be at least SHARDS."
        )

        def batch(step: int, shard: int) -> Inputs:
            visits = setup.sample_examples(step, shard, len(passages), "text", self.text_batch_size)
            texts = [passages[visit.example] for visit in visits]
            rngs = [visit.rng for visit in visits]
            return batch_of_pairs(step, shard) | {"text_only": self._encode_passages(setup, texts, rngs)}

        return batch

    def training(self, setup: Setup, model: VlBertModel) -> Training:
        return add_checks(super().training(setup, model), self.dataset(setup))

    def forward(self, model: VlBertModel, batch: dict[str, Any]) -> tuple[Loss, Inputs]:
        words, regions = model(batch, model.regions(model.features(batch), batch))
        masked_words = gather_positions(words, batch["places"])
        results = {"words": cross_entropy_and_accuracy(model.word_logits(masked_words), batch["targets"])}
        if self.masked_regions:
            logits = model.get_submodule("region_classes")(regions).float()
            losses = -(batch["classes"] * logits.log_softmax(2)).sum(2)
            hits = logits.argmax(2) == batch["classes"].argmax(2)
            results["regions"] = (
                per_example_mean(losses, batch["chosen"]),
                per_example_mean(hits, batch["chosen"]),
            )
        if self.relationship:
            logits = model.get_submodule("relationship")(words)
            results["relationship"] = cross_entropy_and_accuracy(logits, batch["fits"])
        if self.text_only:
            passages = batch["text_only"]
            passage_words, _ = model(passages, None)
            logits = model.word_logits(gather_positions(passage_words, passages["places"]))
            results["text_only"] = cross_entropy_and_accuracy(logits, passages["targets"])
        terms = {f"loss_{name}": loss for name, (loss, _) in results.items()}
        metrics = {f"accuracy_{name}": accuracy for name, (_, accuracy) in results.items()}
        return Loss(terms, metrics), {}

    def count_terms(self, batch: dict[str, Any]) -> dict[str, Tensor | int]:
        counts = {"loss_words": (batch["targets"] != IGNORED).sum()}
        if self.masked_regions:
            counts["loss_regions"] = batch["chosen"].sum()
        if self.relationship:
            counts["loss_relationship"] = len(batch["fits"])
        if self.text_only:
            counts["loss_text_only"] = (batch["text_only"]["targets"] != IGNORED).sum()
        return counts

    def identify_example(self, examples: Examples, example: int) -> Record:
        return {"caption": example, **super().identify_example(examples, example)}

    def make_display_sample(self, content: Any, record: Record) -> Sample:
        return Sample("", references=[content])


def _share_length(limit: TextLimit, words: list[list[int]], box_count: int) -> tuple[int, int]:
    """Returns the most tokens of a text and how many of its boxes stay, if a limit cuts them together."""
    if not limit.cuts:
        return limit.most, box_count
    room_beside_text = limit.most - _SPECIAL_TOKENS - sum(map(len, words))
    # The whole image is one more region.
    region_count = min(1 + box_count, max(limit.most // 2, room_beside_text))
    return limit.most - region_count, region_count - 1


def _mask_words(
    vocabulary: Vocabulary,
    words: list[list[int]],
    max_length: int,
    rng: np.random.Generator,
    fraction: float = _CHOSEN_FRACTION,
) -> Masked:
    """Makes a sentence of the words' pieces, and chooses a `fraction` of the whole words to predict."""
    pieces = list(chain(*words))[: max_length - _SPECIAL_TOKENS]
    tokens = [vocabulary.cls, *pieces, vocabulary.sep]
    chosen = choose_words(words, 1, len(tokens) - 1, rng, fraction)
    return mask_tokens(tokens, chosen, vocabulary.mask, vocabulary.ordinary, rng)


def _draw_wrong_caption(split: Split, caption: str, rng: np.random.Generator) -> str | None:
    """Returns a caption of an image that doesn't have `caption`, or None if ten tries find none."""
    for index in rng.integers(split.item_count(), size=10).tolist():
        if {caption, mirror_text(caption)}.isdisjoint(split.items(split.image_of(index))):
            return split.item(index)
    return None


def _sort_regions_by_confidence(inputs: Inputs) -> Inputs:
    """Puts the detector's most confident regions first, so that a cut spares them. Padding stays last."""
    if "classes" not in inputs:
        return inputs
    order = inputs["classes"].amax(2).argsort(dim=1, descending=True, stable=True)
    names = ("rois", "classes") if "rois" in inputs else ("features", "boxes", "classes")
    return inputs | {name: gather_positions(inputs[name], order) for name in names if name in inputs}


def _black_out(pixels: Tensor, boxes: Tensor, hidden: Tensor) -> Tensor:
    """Returns a copy of `pixels` [B, S, S, 3] that is black in the `boxes` [B, R, 4] which are `hidden`."""
    pixels = pixels.clone()
    size = pixels.shape[1]
    for row, region in hidden.nonzero().tolist():
        x0, y0, x1, y1 = (boxes[row, region] * size).clamp(min=0).tolist()
        pixels[row, math.floor(y0) : math.ceil(y1), math.floor(x0) : math.ceil(x1)] = 0
    return pixels
