"""Visual question answering with Pythia."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from purestep.base.errors import require, require_int
from purestep.data import kinds
from purestep.data.splits import Data
from purestep.data.text.glove import read_glove
from purestep.models.pythia import PythiaModel, PythiaSizes
from purestep.tasks.common.dataset import Dataset
from purestep.tasks.common.questions import QuestionTask
from purestep.tasks.common.terms import padded
from purestep.tasks.common.text import vocabulary_rules
from purestep.tasks.common.vision import Inputs, Vision
from purestep.tasks.interface import Setup

log = logging.getLogger("purestep")

_PAD, _UNKNOWN, _SPECIALS = 0, 1, 2
_CUT_FRACTION_TO_WARN = 0.1


@dataclass(frozen=True)
class Pythia(QuestionTask):
    """Visual question answering with Pythia v0.3.

    `second` is another stream of features. `glove` is a text file of vectors to start the words from.

    A model that is `question_only` is the baseline that sees no image.
    """

    vision: Vision
    second: Vision | None = None
    sizes: PythiaSizes = field(default_factory=PythiaSizes)
    data: Data = field(default_factory=Data)
    max_length: int = 14
    glove: str | None = None
    question_only: bool = False

    def __post_init__(self) -> None:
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
            questions = list(map(rules.question_words, self.questions(setup)))
            cut = sum(len(words) > self.max_length for words in questions)
            if cut > _CUT_FRACTION_TO_WARN * len(questions):
                log.warning(
                    f"{cut} of {len(questions)} training questions lose their ends. The longest has "
                    f"{max(map(len, questions))} words, or characters in a script without spaces. Raise "
                    f"Pythia.max_length, which is {self.max_length}."
                )
            return json.dumps(sorted({word for words in questions for word in words})).encode()

        stored = json.loads(setup.assets.get("words.json", build, "words.*", is_vocabulary=True))
        return {word: number for number, word in enumerate(stored, _SPECIALS)}

    def model(self, setup: Setup) -> PythiaModel:
        dataset, words = self.dataset(setup), self.words(setup)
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
        words, most, rules = self.words(setup), self.max_length, vocabulary_rules(setup, "words.json")

        def encode(inputs: Inputs, questions: list[str]) -> Inputs:
            rows = [
                [words.get(word, _UNKNOWN) for word in rules.question_words(text)[:most]] or [_UNKNOWN]
                for text in questions
            ]
            return inputs | {
                "words": padded(rows, _PAD, setup.stage.padded_length(max(map(len, rows)), most))
            }

        return encode

    def logits(self, model: PythiaModel, batch: Inputs) -> Tensor:
        return model(batch)
