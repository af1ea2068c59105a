"""VL-BERT's pretraining: masked words, masked regions, whether the caption fits, and masked words alone.

Shapes: B examples, T tokens, M chosen tokens, R regions, C detector classes.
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
from purestep.data.formats.entries import SPLITS
from purestep.data.formats.image_paths import data_folder
from purestep.data.images.augmentation import mirror_text
from purestep.data.packed import Split
from purestep.data.text.masking import Masked, chosen_words, masked
from purestep.data.text.vocabulary import Vocabulary
from purestep.models.layouts import VLBERT_LAYOUTS
from purestep.models.vlbert import VlBertModel
from purestep.tasks.common.dataset import Dataset, Examples, text_digest
from purestep.tasks.common.supervised import Encode, Supervised
from purestep.tasks.common.terms import IGNORED, classified, each, gathered, padded
from purestep.tasks.common.text_limits import Lengths, TextLimit, measure_texts
from purestep.tasks.common.vision import Inputs
from purestep.tasks.interface import Record, Sample, Setup, Sources, Training
from purestep.tasks.vlbert.settings import VlBert
from purestep.utils.errors import require, require_int
from purestep.utils.strings import Strings

_CHOSEN_FRACTION, _HIDDEN_FRACTION = 0.15, 0.9


@dataclass(frozen=True)
class VlBertPretraining(Supervised):
    """VL-BERT's pretraining on masked words and masked regions.

    Masked regions need a detector's classes. Without them, bind `masked_regions` to False.

    With `relationship`, half of the captions are another image's, and those pairs mask nothing.
    With `text_only`, each step also reads `text_batch_size` passages, by default BATCH_SIZE, of the plain
    text `corpus`. A passage has `passage_words`.

    `Text.max_length`, if it is bound, takes the place of `passage_words`, and cuts a text and its regions
    together, from the longer of the two.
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

    def _passages(self, setup: Setup) -> dict[str, Strings]:
        require(self.corpus or not setup.data, "text_only needs a text file: bind VlBertPretraining.corpus.")
        path = Path(self.corpus).expanduser() if self.corpus else None
        if path and setup.data and (data_folder(setup.data) / path).exists():
            path = data_folder(setup.data) / path
        how = (path, self.vlbert.text.max_length or self.passage_words, self.vlbert.data)
        return setup.memoize(how, lambda: read_corpus(*how))

    def sources(self, setup: Setup) -> Sources:
        passages = self._passages(setup).items() if self.text_only else ()
        return {
            **super().sources(setup),
            **{f"{name}/corpus": {"text": text_digest(list(x))} for name, x in passages},
        }

    def _vocabulary(self, setup: Setup) -> Vocabulary:
        def texts() -> Iterable[str]:
            passages = self._passages(setup)["train"] if self.text_only else ()
            return chain(self.dataset(setup).train().all_items(), passages)

        return self.vlbert.text.vocabulary(setup, texts)

    def token_counter(self, setup: Setup) -> Callable[[str], int]:
        vocabulary = self._vocabulary(setup)
        return lambda text: len(vocabulary.pieces(text)) + 2

    def measure(self, setup: Setup, splits: Sequence[str] = SPLITS) -> list[Lengths]:
        def measure_passages() -> list[Lengths]:
            return [
                measure_texts(passages, self.token_counter(setup))._replace(title=f"{name} passages")
                for name, passages in self._passages(setup).items()
            ]

        captions = super().measure(setup, splits)
        if not self.corpus:
            return captions
        return captions + setup.memoize(("passage lengths", setup.stage.name), measure_passages)

    def text_limit(self, setup: Setup) -> TextLimit:
        return self.vlbert.text_limit(setup, partial(self.measure, setup))

    def model(self, setup: Setup) -> VlBertModel:
        model, (relationship, word_bias) = self.vlbert.model(
            self.dataset(setup), self._vocabulary(setup), self.text_limit(setup)
        )
        model.word_bias = word_bias
        if self.relationship:
            model.add_module("relationship", relationship)

        def count_classes() -> bytes:
            classes = self.dataset(setup).detector_classes()
            require(
                classes is not None,
                "Masked regions need a detector's boxes and classes, which these regions lack, as "
                "bottom-up TSV files do. Give VL-BERT's JSON files or .npz with both, or bind "
                "VlBertPretraining.masked_regions=False.",
            )
            return str(classes).encode()

        if self.masked_regions:
            classes = int(setup.assets.get("region_classes.txt", count_classes, "region_classes.*"))
            model.add_module(
                "region_classes",
                nn.Sequential(model.new_linear(model.width), nn.GELU(), model.new_linear(classes)),
            )
        return model

    def _words(self, setup: Setup, vocabulary: Vocabulary, rows: list[Masked]) -> Inputs:
        tokens, positions, targets = zip(*rows, strict=True)
        limit = self.text_limit(setup)
        length = limit.padded_length(setup.stage, max(map(len, positions)))
        chosen = {"places": padded(positions, 0, length), "targets": padded(targets, IGNORED, length)}
        return self.vlbert.tensors(setup, vocabulary, limit, tokens) | chosen

    def _text_only(self, setup: Setup, texts: Iterable[str], rngs: Iterable[np.random.Generator]) -> Any:
        vocabulary, most = self._vocabulary(setup), self.text_limit(setup).most
        if not self.corpus:  # The built-in stories are generated to fill a passage, and end where it does.
            most = self.vlbert.text.max_length or min(most, self.passage_words)
        rows = [
            _masked_text(vocabulary, vocabulary.words(text), most, rng)
            for text, rng in zip(texts, rngs, strict=True)
        ]
        return self._words(setup, vocabulary, rows)

    def encoder(self, setup: Setup, examples: Examples) -> Encode:
        vocabulary, limit = self._vocabulary(setup), self.text_limit(setup)

        def encode(inputs: Inputs, captions: list[str], rngs: list[np.random.Generator]) -> Inputs:
            inputs = _most_confident_first(inputs)
            mask_name = "rois_visible" if "rois" in inputs else "visible"
            boxes = inputs.get("rois", inputs.get("boxes"))
            # The cells of a grid are all kept, and only the model knows their number.
            slots = 0 if boxes is None else boxes.shape[1]
            visible = inputs.get(mask_name, torch.ones(len(captions), slots, dtype=torch.bool)).clone()
            draws, rows, fits = torch.ones(len(captions), slots), [], []
            for row, (caption, rng) in enumerate(zip(captions, rngs, strict=True)):
                other = (
                    _other_caption(examples.split, caption, rng)
                    if self.relationship and rng.random() < 0.5
                    else None
                )
                words = vocabulary.words(other or caption)
                regions, length = 1 + int(visible[row, :slots].sum()), limit.most  # The whole image is one.
                if limit.cuts:
                    regions = min(regions, max(length // 2, length - 2 - sum(map(len, words))))
                    length -= regions
                if slots:
                    visible[row, regions - 1 :] = False
                rows.append(_masked_text(vocabulary, words, length, rng, 0 if other else _CHOSEN_FRACTION))
                if not other:
                    draws[row, : regions - 1] = torch.from_numpy(rng.random(regions - 1))
                fits.append(other is None)
            batch = inputs | self._words(setup, vocabulary, rows) | ({mask_name: visible} if slots else {})
            if self.relationship:
                batch["fits"] = torch.tensor(fits).long()
            if self.masked_regions:
                batch |= {
                    "chosen": draws < _CHOSEN_FRACTION,
                    "hidden": draws < _CHOSEN_FRACTION * _HIDDEN_FRACTION,
                }
                if "pixels" in batch:
                    batch["pixels"] = _blacked_out(batch["pixels"], batch["rois"], batch["hidden"])
            # An evaluation: one held-out passage with each pair.
            if self.text_only and "example" not in inputs:
                passages = self._passages(setup).get("val") or self._passages(setup)["train"]
                batch["text_only"] = self._text_only(
                    setup, (passages[int(rng.integers(len(passages)))] for rng in rngs), rngs
                )
            return batch

        return encode

    def make_batch(self, setup: Setup) -> Callable[[int, int], Inputs]:
        with_images = super().make_batch(setup)
        if not self.text_only:
            return with_images
        passages = self._passages(setup)["train"]
        require(
            (self.text_batch_size or setup.shards) >= setup.shards, "text_batch_size must be at least SHARDS."
        )

        def batch(step: int, shard: int) -> Inputs:
            chosen, rngs = zip(
                *setup.sample_examples(step, shard, len(passages), "text", self.text_batch_size), strict=True
            )
            return with_images(step, shard) | {
                "text_only": self._text_only(setup, (passages[i] for i in chosen), rngs)
            }

        return batch

    def training(self, setup: Setup, model: VlBertModel) -> Training:
        return self.vlbert.checked(super().training(setup, model), self.dataset(setup), model)

    def forward(self, model: VlBertModel, batch: dict[str, Any]) -> tuple[Loss, Inputs]:
        words, regions = model(batch, model.regions(model.features(batch), batch))
        results = {"words": classified(model.word_logits(gathered(words, batch["places"])), batch["targets"])}
        if self.masked_regions:
            logits, classes = model.get_submodule("region_classes")(regions).float(), batch["classes"]
            losses, hits = -(classes * logits.log_softmax(2)).sum(2), logits.argmax(2) == classes.argmax(2)
            results["regions"] = (each(losses, batch["chosen"]), each(hits, batch["chosen"]))
        if self.relationship:
            results["relationship"] = classified(model.get_submodule("relationship")(words), batch["fits"])
        if self.text_only:
            text = batch["text_only"]
            logits = model.word_logits(gathered(model(text, None)[0], text["places"]))
            results["text_only"] = classified(logits, text["targets"])
        terms, metrics = (
            {f"{kind}_{name}": pair[index] for name, pair in results.items()}
            for index, kind in enumerate(("loss", "accuracy"))
        )
        return Loss(terms, metrics), {}

    def counts(self, batch: dict[str, Any]) -> dict[str, Tensor | int]:
        counts = {"loss_words": (batch["targets"] != IGNORED).sum()}
        if self.masked_regions:
            counts["loss_regions"] = batch["chosen"].sum()
        if self.relationship:
            counts["loss_relationship"] = len(batch["fits"])
        if self.text_only:
            counts["loss_text_only"] = (batch["text_only"]["targets"] != IGNORED).sum()
        return counts

    def identity(self, examples: Examples, example: int) -> Record:
        return {"caption": example, **super().identity(examples, example)}

    def shown(self, content: Any, record: Record) -> Sample:
        return Sample("", references=[content])


def _masked_text(
    vocabulary: Vocabulary,
    words: list[list[int]],
    length: int,
    rng: np.random.Generator,
    fraction: float = _CHOSEN_FRACTION,
) -> Masked:
    tokens = [vocabulary.cls, *list(chain(*words))[: length - 2], vocabulary.sep]
    chosen = chosen_words(words, 1, len(tokens) - 1, rng, fraction)
    return masked(tokens, chosen, vocabulary.mask, vocabulary.ordinary, rng)


def _other_caption(split: Split, own: str, rng: np.random.Generator) -> str | None:
    """One of another image. None if a few tries find none."""
    for index in rng.integers(split.item_count(), size=10).tolist():
        if not {own, mirror_text(own)} & set(split.items(split.image_of(index))):
            return split.item(index)
    return None


def _most_confident_first(inputs: Inputs) -> Inputs:
    """So that it is the least confident regions that are cut. Padding has no class, and stays last."""
    if "classes" not in inputs:
        return inputs
    order = inputs["classes"].amax(2).argsort(dim=1, descending=True, stable=True)
    names = ("rois", "classes") if "rois" in inputs else ("features", "boxes", "classes")
    return inputs | {name: gathered(inputs[name], order) for name in names if name in inputs}


def _blacked_out(pixels: Tensor, boxes: Tensor, hidden: Tensor) -> Tensor:
    pixels, size = pixels.clone(), pixels.shape[1]
    for row, region in hidden.nonzero().tolist():
        x0, y0, x1, y1 = (boxes[row, region] * size).clamp(min=0).tolist()
        pixels[row, math.floor(y0) : math.ceil(y1), math.floor(x0) : math.ceil(x1)] = 0
    return pixels
