"""Visual question answering with Pythia."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from purestep.data import kinds
from purestep.data.splits import Data
from purestep.data.text.glove import read_glove
from purestep.models.pythia import PythiaModel, PythiaSizes
from purestep.tasks.common.dataset import Dataset
from purestep.tasks.common.questions import QuestionTask
from purestep.tasks.common.terms import padded
from purestep.tasks.common.text import vocabulary_rules
from purestep.tasks.common.text_limits import TextLimit, find_limit
from purestep.tasks.common.vision import Inputs, Vision
from purestep.tasks.interface import Setup
from purestep.utils.errors import require, require_int

_PAD, _UNKNOWN, _SPECIALS = 0, 1, 2


@dataclass(frozen=True)
class Pythia(QuestionTask):
    """Visual question answering with Pythia v0.3.

    `second` is another stream of features. `glove` is a text file of vectors to start the words from.

    A model that is `question_only` is the baseline that sees no image. `max_length` cuts each question to so
    many words. Unset, questions stay whole.
    """

    vision: Vision
    second: Vision | None = None
    sizes: PythiaSizes = field(default_factory=PythiaSizes)
    data: Data = field(default_factory=Data)
    max_length: int | None = None
    glove: str | None = None
    question_only: bool = False

    def __post_init__(self) -> None:
        if self.max_length is not None:
            require_int("Pythia.max_length", self.max_length)
        self.vision.require_no_boxes("Pythia")
        require(
            not self.second or not (self.vision.augmentation or self.second.augmentation),
            "Two streams must show the same image, so neither can have an augmentation.",
        )

    def dataset(self, setup: Setup) -> Dataset:
        second = replace(self.second, role="second_backbone") if self.second else None
        return Dataset(setup, kinds.QUESTIONS, self.data, self.vision, per_item=True, second=second)

    def words(self, setup: Setup) -> dict[str, int]:
        def build() -> bytes:
            rules = vocabulary_rules(setup, "words.json")
            questions = map(rules.question_words, self.questions(setup))
            return json.dumps(sorted({word for words in questions for word in words})).encode()

        stored = json.loads(setup.assets.get("words.json", build, "words.*", is_vocabulary=True))
        return {word: number for number, word in enumerate(stored, _SPECIALS)}

    def token_counter(self, setup: Setup) -> Callable[[Any], int]:
        rules = vocabulary_rules(setup, "words.json")
        return lambda item: len(rules.question_words(item["question"]))

    def text_limit(self, setup: Setup) -> TextLimit:
        return find_limit(setup, "Pythia.max_length", self.max_length, partial(self.measure, setup))

    def model(self, setup: Setup) -> PythiaModel:
        dataset, words = self.dataset(setup), self.words(setup)
        self.text_limit(setup)  # An export holds the assets that are asked for here.
        streams = [dataset.backbone(), *([dataset.second_backbone()] if self.second else [])]
        model = PythiaModel(
            self.sizes,
            [] if self.question_only else streams,
            _SPECIALS + len(words),
            len(self.answers(setup)),
        )
        if self.glove and setup.new_weights:

            def build() -> bytes:
                found = read_glove(Path(str(self.glove)).expanduser(), words, self.sizes.embedding_width)
                rows = torch.tensor([words[word] for word in found])
                return safetensors.torch.save({"rows": rows, "vectors": torch.tensor(list(found.values()))})

            stored = safetensors.torch.load(setup.assets.get("glove.safetensors", build, "words.*"))
            with torch.no_grad():  # The other words start as spread out as these.
                model.words.weight.mul_(stored["vectors"].std())[stored["rows"]] = stored["vectors"]
        return model

    def question_encoder(self, setup: Setup) -> Callable[[Inputs, list[str]], Inputs]:
        words, limit, rules = self.words(setup), self.text_limit(setup), vocabulary_rules(setup, "words.json")

        def encode(inputs: Inputs, questions: list[str]) -> Inputs:
            rows = [
                [words.get(word, _UNKNOWN) for word in rules.question_words(text)[: limit.most]] or [_UNKNOWN]
                for text in questions
            ]
            return inputs | {
                "words": padded(rows, _PAD, limit.padded_length(setup.stage, max(map(len, rows))))
            }

        return encode

    def logits(self, model: PythiaModel, batch: Inputs) -> Tensor:
        return model(batch)
