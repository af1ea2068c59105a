"""What the captioning objectives share: the data, the model, decoding and scores.

Shapes: B images, K captions per image, T tokens.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from purestep.core.keys import derive_seed
from purestep.core.losses import Loss, Mean
from purestep.data import kinds
from purestep.data.formats.entries import SPLITS
from purestep.data.order import Visit
from purestep.data.splits import Data
from purestep.data.text.tokenizer import END, PAD, SPECIALS, START, Tokenizer, train_tokenizer
from purestep.models.backbones import image_features
from purestep.models.captioner import CaptionModel
from purestep.models.decoder import Decoder, TextDecoder
from purestep.models.decoding import Alphabet, Decoding
from purestep.models.layouts import VIRTEX_LAYOUTS
from purestep.scoring.captions import caption_statistics, score_captions
from purestep.scoring.java import JAVA_SCORES, Unavailable, java_score
from purestep.tasks.common.dataset import Dataset, Examples, ImageTask
from purestep.tasks.common.terms import mean_scores, sums_per_example
from purestep.tasks.common.text import vocabulary_rules
from purestep.tasks.common.text_limits import Lengths, TextLimit, find_limit, measure_splits
from purestep.tasks.common.vision import Inputs, Vision
from purestep.tasks.interface import Evaluation, Query, Record, Sample, Scores, Setup
from purestep.utils.errors import require, require_choice, require_int

log = logging.getLogger("purestep")

ALPHABET = Alphabet(pad=PAD, start=START, end=END, specials=SPECIALS)


@dataclass(frozen=True)
class Captioner:
    """The captioning model and its data, which the captioning tasks share.

    The decoder has a position for each token of the data's longest caption with its end token, and at least
    `min_positions`. With `max_length` it has so many, and longer captions are cut.

    `decoding` is for evaluation.

    `java_scores` adds "meteor" or "spice" to each evaluation, where they can be computed.
    """

    vision: Vision
    decoder: Decoder = field(default_factory=Decoder)
    vocabulary_size: int = 10_000
    max_length: int | None = None
    decoding: Decoding = field(default_factory=Decoding)
    data: Data = field(default_factory=Data)
    java_scores: Sequence[str] = ()
    min_positions: int = 30

    def __post_init__(self) -> None:
        require_int("Captioner.vocabulary_size", self.vocabulary_size)
        require_int("Captioner.min_positions", self.min_positions, minimum=2)
        if self.max_length is not None:
            require_int("Captioner.max_length", self.max_length, minimum=2)
        for name in self.java_scores:
            require_choice("Each of Captioner.java_scores", name, JAVA_SCORES)

    def dataset(self, setup: Setup) -> Dataset:
        return Dataset(setup, kinds.CAPTIONS, self.data, self.vision)

    def tokenizer(self, setup: Setup) -> Tokenizer:
        def train() -> bytes:
            rules = vocabulary_rules(setup, "tokenizer.model")
            texts = map(rules.plain, self.dataset(setup).train().all_items())
            return train_tokenizer(texts, self.vocabulary_size)

        numbered, settings = (
            "decoder.words.* decoder.output_bias head.*",
            f"vocabulary_size={self.vocabulary_size}",
        )
        model = setup.assets.get("tokenizer.model", train, numbered, settings, is_vocabulary=True)
        return setup.memoize(
            "tokenizer", lambda: Tokenizer(model, vocabulary_rules(setup, "tokenizer.model"))
        )

    def token_counter(self, setup: Setup, with_start: bool = False) -> Callable[[str], int]:
        """Returns a function that counts a caption's tokens with its end token, and perhaps its start."""
        tokenizer = self.tokenizer(setup)
        return lambda caption: len(tokenizer.encode(tokenizer.rules.plain(caption))) + with_start

    def text_limit(self, setup: Setup, measure: Callable[[], list[Lengths]]) -> TextLimit:
        """Returns the limit, whose `most` is the number of the decoder's positions."""
        limit = find_limit(setup, "Captioner.max_length", self.max_length, measure)
        if limit.cuts:
            return limit
        positions = max(limit.longest, self.min_positions)
        return replace(limit, longest=positions, most=positions)

    def model(self, setup: Setup, positions: int) -> CaptionModel:
        vocabulary, (backbone, width) = len(self.tokenizer(setup)), self.dataset(setup).backbone()
        return CaptionModel(backbone, TextDecoder(self.decoder, width, vocabulary, positions))


def previous_tokens(targets: Tensor, first: int = START) -> Tensor:
    """The decoder's input for `targets` [B, K, T]: the `first` token, then all but the last of them."""
    return F.pad(targets[..., :-1], (1, 0), value=first)


def negative_log_likelihood(
    decoder: TextDecoder, features: Tensor, visible: Tensor | None, targets: Tensor, first: int
) -> Mean:
    """For each image: the cross-entropy of its `targets` [B, K, T], summed, and their number."""
    scored, memories = targets != PAD, decoder.precompute_cross_attention(features, visible)
    losses = decoder.negative_log_likelihood(memories, previous_tokens(targets, first), targets, scored)
    return Mean(losses.sum((1, 2)), scored.sum((1, 2)))


def padded_tokens(captions: Sequence[Sequence[list[int]]], shape: tuple[int, int] = (0, 0)) -> Tensor:
    """Each image's captions as int64 [B, K, T], with K and T at least `shape`."""
    most, longest = max(map(len, captions)), max(len(tokens) for group in captions for tokens in group)
    padded = np.full((len(captions), max(most, shape[0]), max(longest, shape[1])), PAD)
    for image, group in enumerate(captions):
        for row, tokens in enumerate(group):
            padded[image, row, : len(tokens)] = tokens
    return torch.from_numpy(padded)


@dataclass(frozen=True)
class CaptionTask(ImageTask):
    captioner: Captioner

    metric = "cider"
    maximize = True
    example_query = (("path", "photo.jpg"),)
    layouts = VIRTEX_LAYOUTS
    scores_batches = True

    def dataset(self, setup: Setup) -> Dataset:
        return self.captioner.dataset(setup)

    def measure(self, setup: Setup, splits: Sequence[str] = SPLITS) -> list[Lengths]:
        """Returns the lengths of the captions in these splits."""
        return measure_splits(self.dataset(setup), self.captioner.token_counter(setup), splits)

    def text_limit(self, setup: Setup) -> TextLimit:
        return self.captioner.text_limit(setup, partial(self.measure, setup))

    def model(self, setup: Setup) -> CaptionModel:
        return self.captioner.model(setup, self.text_limit(setup).most)

    def likelihood(self, model: CaptionModel, batch: Inputs) -> Loss:
        """The loss for each image, of its captions in `targets`."""
        return Loss(
            {"loss": negative_log_likelihood(model.decoder, *model.regions(batch), batch["targets"], START)}
        )

    def make_loader(self, setup: Setup) -> Callable[[list[Visit]], tuple[Inputs, list[list[str]]]]:
        """A function that gives training images, and their captions as the model is to learn them."""
        examples, rules = self.dataset(setup).training_examples(), self.captioner.tokenizer(setup).rules

        def load(visits: list[Visit]) -> tuple[Inputs, list[list[str]]]:
            inputs, captions = examples.drawn(visits)
            return inputs, [[rules.plain(text) for text in texts] for texts in captions]

        return load

    def evaluation(self, setup: Setup, model: CaptionModel, split: str) -> Evaluation | None:
        examples, tokenizer = self.dataset(setup).examples(split), self.captioner.tokenizer(setup)
        if examples is None:
            return None
        data, limit = examples.split, self.text_limit(setup)
        limit.check(*self.measure(setup, [split]))
        if not data.item_count():
            return self._captioning(setup, model, examples, lambda index: {"image_id": data.id(index)})

        def batch(indices: range) -> Inputs:
            targets = [
                [tokenizer.encode(tokenizer.rules.plain(text), limit.most) for text in data.items(i)]
                for i in indices
            ]
            noise = self._noise(setup, [data.names[index] for index in indices])
            return examples.plain(indices) | {"targets": padded_tokens(targets), "noise": noise}

        def records(indices: range, outputs: tuple[Tensor, Loss]) -> list[Record]:
            return [
                {
                    "image_id": data.id(i),
                    "caption": tokenizer.caption(tokens),
                    "_references": data.items(i),
                    "_sums": sums,
                    "_tokens": tokens,
                }
                for i, tokens, sums in zip(
                    indices, outputs[0].tolist(), sums_per_example(outputs[1]), strict=True
                )
            ]

        def sample(index: int, record: Record) -> Sample:
            return Sample(record["caption"], examples.picture(index), record["_references"])

        def describe(model: CaptionModel, batch: Inputs) -> tuple[Tensor, Loss]:
            batch = batch | {"features": image_features(model.backbone, batch)}
            return self._decode(model, batch), self.likelihood(model, batch)

        step = setup.make_eval_step(model, describe)
        return Evaluation(len(data), batch, step, records, self._score, sample, _cider_of_each)

    def prediction(self, setup: Setup, model: CaptionModel, query: Query) -> Evaluation:
        require(not query.texts, "A captioner takes no --text.")
        examples = self.dataset(setup).new_examples(query, [])
        return self._captioning(setup, model, examples, lambda index: {"image": examples.split.names[index]})

    def _captioning(
        self, setup: Setup, model: CaptionModel, examples: Examples, named: Callable[[int], Record]
    ) -> Evaluation:
        """For images without references."""
        tokenizer, paths = self.captioner.tokenizer(setup), examples.split.names

        def batch(indices: range) -> Inputs:
            return examples.plain(indices) | {
                "noise": self._noise(setup, [Path(paths[i]).name for i in indices])
            }

        def records(indices: range, tokens: Tensor) -> list[Record]:
            captions = map(tokenizer.caption, tokens.tolist())
            return [named(i) | {"caption": text} for i, text in zip(indices, captions, strict=True)]

        return Evaluation(len(examples), batch, setup.make_eval_step(model, self._decode), records)

    def _noise(self, setup: Setup, names: Sequence[str]) -> Tensor:
        """[B, T]. It depends on the image's name, so that a sampled caption doesn't depend on its batch."""
        generators = (np.random.default_rng(derive_seed(setup.seed, "decoding", name)) for name in names)
        length = self.text_limit(setup).most
        return torch.from_numpy(np.stack([rng.random(length, np.float32) for rng in generators]))

    def _decode(self, model: CaptionModel, batch: Inputs) -> Tensor:
        """Tokens [B, T]."""
        return self.captioner.decoding(model.decoder, model.encode(batch), ALPHABET, batch["noise"])

    def _score(self, records: list[Record]) -> Scores:
        scores = score_captions(*_pairs(records))
        for name in self.captioner.java_scores:
            try:
                scores[name] = java_score(name, *_pairs(records))
            except Unavailable as reason:
                log.warning(f"{name} is unavailable: {reason}.")
        return scores | mean_scores(records)


def _pairs(records: list[Record]) -> tuple[list[str], list[list[str]]]:
    return [record["caption"] for record in records], [record["_references"] for record in records]


def _cider_of_each(records: list[Record]) -> tuple[str, list[float]]:
    return "cider", caption_statistics(*_pairs(records))[:, 0].tolist()
