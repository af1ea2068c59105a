"""What the captioning objectives share: the data, the model, decoding and scores.

Shapes: B images, K captions per image, T tokens.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from purestep.core.errors import UserError, require, require_whole
from purestep.core.keys import derive_seed
from purestep.data.augmentation import mirror_text
from purestep.data.captions import CaptionData, CaptionSplit
from purestep.data.order import Visit
from purestep.data.tokenizer import END, PAD, SPECIALS, START, Tokenizer, plain_words, train_tokenizer
from purestep.models.captioner import CaptionModel
from purestep.models.decoder import Decoder, TextDecoder
from purestep.models.decoding import Alphabet, Decoding
from purestep.scoring.captions import score_captions
from purestep.tasks.interface import Evaluation, Record, Sample, Scores, Setup, Sources, Task
from purestep.tasks.vision import Inputs, Vision

ALPHABET = Alphabet(pad=PAD, start=START, end=END, specials=SPECIALS)


@dataclass(frozen=True)
class Captioner:
    """`max_length` counts a caption's tokens with its end token. `decoding` is for evaluation."""

    vision: Vision
    decoder: Decoder = field(default_factory=Decoder)
    vocabulary_size: int = 10_000
    max_length: int = 30
    decoding: Decoding = field(default_factory=Decoding)
    data: CaptionData = field(default_factory=CaptionData)

    def __post_init__(self) -> None:
        require_whole("Captioner.vocabulary_size", self.vocabulary_size)
        require_whole("Captioner.max_length", self.max_length, minimum=2)


def previous_tokens(targets: Tensor) -> Tensor:
    """The decoder's input for `targets` [B, K, T]: the start token, then all but the last of them."""
    return F.pad(targets[..., :-1], (1, 0), value=START)


def padded_tokens(captions: Sequence[Sequence[list[int]]], shape: tuple[int, int] = (0, 0)) -> Tensor:
    """Each image's captions as int64 [B, K, T], with K and T at least `shape`."""
    most, longest = max(map(len, captions)), max(len(tokens) for group in captions for tokens in group)
    padded = np.full((len(captions), max(most, shape[0]), max(longest, shape[1])), PAD)
    for image, group in enumerate(captions):
        for row, tokens in enumerate(group):
            padded[image, row, : len(tokens)] = tokens
    return torch.from_numpy(padded)


@dataclass(frozen=True)
class CaptionTask(Task):
    captioner: Captioner

    metric = "cider"
    maximize = True

    def splits(self, setup: Setup) -> dict[str, CaptionSplit]:
        data, feature_dir = self.captioner.data, self.captioner.vision.feature_dir()
        return setup.once((data, feature_dir), lambda: data.load(setup.data, feature_dir))

    def train_split(self, setup: Setup) -> CaptionSplit:
        splits = self.splits(setup)
        if "train" not in splits:
            sizes = ", ".join(f"{len(split)} in {name}" for name, split in splits.items()) or "none"
            raise UserError(f"The train split of {setup.data or 'the scenes'} is empty. Its images: {sizes}.")
        return splits["train"]

    def tokenizer(self, setup: Setup) -> Tokenizer:
        def train() -> bytes:
            texts = map(plain_words, self.train_split(setup).all_captions)
            return train_tokenizer(texts, self.captioner.vocabulary_size)

        settings = f"vocabulary_size={self.captioner.vocabulary_size}"
        model = setup.assets.get("tokenizer.model", train, with_weights=True, settings=settings)
        return setup.once("tokenizer", lambda: Tokenizer(model))

    def sources(self, setup: Setup) -> Sources:
        self.train_split(setup)
        return setup.once((self.captioner.data, "sources"), lambda: self._digests(setup))

    def _digests(self, setup: Setup) -> Sources:
        return {
            f"{name}/{split.names[index]}": {
                "image": image,
                "captions": hashlib.sha256(ascii(split.captions(index)).encode()).hexdigest()[:16],
            }
            for name, split in self.splits(setup).items()
            for index, image in enumerate(split.images.digests(setup.cache_dir))
        }

    def model(self, setup: Setup) -> CaptionModel:
        config, vocabulary = self.captioner, len(self.tokenizer(setup))
        backbone, width = config.vision.build(setup, lambda: self.train_split(setup).images)
        return CaptionModel(backbone, TextDecoder(config.decoder, width, vocabulary, config.max_length))

    def example_name(self, setup: Setup) -> Callable[[int], str]:
        names = self.train_split(setup).names
        return lambda index: f"train/{names[index]}"

    def make_loader(self, setup: Setup) -> Callable[[list[Visit]], tuple[Inputs, list[list[str]]]]:
        """A function that gives training images, and their captions as the model is to learn them."""
        split, vision = self.train_split(setup), self.captioner.vision
        reader = setup.once(
            (vision, self.captioner.data, "train"), lambda: vision.reader(setup, split.images, "train")
        )

        def load(visits: list[Visit]) -> tuple[Inputs, list[list[str]]]:
            inputs, mirrored = reader.for_training(visits)
            captions = [
                [plain_words(mirror_text(text) if flip else text) for text in split.captions(visit.example)]
                for visit, flip in zip(visits, mirrored, strict=True)
            ]
            return inputs | {"example": torch.tensor([visit.example for visit in visits])}, captions

        return load

    def evaluation(self, setup: Setup, model: CaptionModel, split: str) -> Evaluation | None:
        config, tokenizer = self.captioner, self.tokenizer(setup)
        if split == "all":
            require(setup.data, "The split 'all' needs --data.")
            data: CaptionSplit | None = config.data.load(setup.data, config.vision.feature_dir(), whole=True)[
                "all"
            ]
        else:
            data = self.splits(setup).get(split)
        if data is None:
            return None
        reader = setup.once(
            (config.vision, config.data, split), lambda: config.vision.reader(setup, data.images, split)
        )

        def batch(indices: range) -> Inputs:
            texts = [[plain_words(text) for text in data.captions(index)] for index in indices]
            targets = padded_tokens(
                [[tokenizer.encode(t, config.max_length) for t in group] for group in texts]
            )
            noise = self._noise(setup, [data.names[index] for index in indices])
            return reader.plain(indices) | {"targets": targets, "noise": noise}

        def records(indices: range, outputs: dict[str, Tensor]) -> list[Record]:
            columns = (outputs[name].tolist() for name in ("tokens", "surprisal", "scored"))
            return [
                {
                    "image_id": data.id(index),
                    "caption": tokenizer.decode(tokens),
                    "_references": data.captions(index),
                    "_loss": [surprisal, scored],
                }
                for index, tokens, surprisal, scored in zip(indices, *columns, strict=True)
            ]

        def sample(index: int, record: Record) -> Sample:
            text = f"{record['caption']}  (a reference: {record['_references'][0]})"
            return Sample(text, config.vision.picture(data.images, index))

        return Evaluation(
            len(data), batch, setup.make_eval_step(model, self._describe), records, _score, sample
        )

    def prediction(self, setup: Setup, model: CaptionModel, inputs: Sequence[Path]) -> Evaluation:
        images, tokenizer = self.captioner.vision.new_inputs(inputs), self.tokenizer(setup)
        reader = self.captioner.vision.reader(setup, images, "image")

        def batch(indices: range) -> Inputs:
            return reader.plain(indices) | {
                "noise": self._noise(setup, [Path(images.paths[i]).name for i in indices])
            }

        def records(indices: range, outputs: dict[str, Tensor]) -> list[Record]:
            captions = map(tokenizer.decode, outputs["tokens"].tolist())
            return [
                {"image": images.paths[i], "caption": text} for i, text in zip(indices, captions, strict=True)
            ]

        return Evaluation(len(images), batch, setup.make_eval_step(model, self._describe), records)

    def _noise(self, setup: Setup, names: Sequence[str]) -> Tensor:
        """[B, T]. It hangs on the image's name, so that a sampled caption doesn't depend on its batch."""
        generators = (np.random.default_rng(derive_seed(setup.seed, "decoding", name)) for name in names)
        return torch.from_numpy(
            np.stack([rng.random(self.captioner.max_length, np.float32) for rng in generators])
        )

    def _describe(self, model: CaptionModel, batch: Inputs) -> dict[str, Tensor]:
        """`tokens` [B, T] and, given references, their summed `surprisal` over `scored` tokens, both [B]."""
        memories = model.encode(batch)
        outputs = {"tokens": self.captioner.decoding(model.decoder, memories, ALPHABET, batch["noise"])}
        if "targets" in batch:
            targets, scored = batch["targets"], batch["targets"] != PAD
            surprisal = model.decoder.surprisal(memories, previous_tokens(targets), targets, scored)
            outputs |= {"surprisal": surprisal.sum((1, 2)), "scored": scored.sum((1, 2))}
        return outputs


def _score(records: list[Record]) -> Scores:
    scores = score_captions(
        [record["caption"] for record in records], [record["_references"] for record in records]
    )
    surprisals, counts = zip(*(record["_loss"] for record in records), strict=True)
    return scores | {"loss": math.fsum(surprisals) / sum(counts)}
