"""Visual question answering with Pythia. Shapes: B questions, T words."""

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
from purestep.data.dataset import Data
from purestep.data.text.glove import read_glove
from purestep.models.pythia import PythiaModel, PythiaSizes
from purestep.tasks.common.image_dataset import Dataset
from purestep.tasks.common.image_inputs import Inputs
from purestep.tasks.common.question_task import QuestionTask
from purestep.tasks.common.sequences import pad_rows
from purestep.tasks.common.text_encoder import vocabulary_rules
from purestep.tasks.common.text_limits import TextLimit, find_limit
from purestep.tasks.common.vision import Vision
from purestep.tasks.interface import Setup
from purestep.utils.errors import require, require_int

_PAD = 0
_UNKNOWN = 1
_SPECIAL_COUNT = 2


@dataclass(frozen=True)
class Pythia(QuestionTask):
    """Visual question answering with Pythia v0.3.

    Attributes:
        vision: the image encoder, or precomputed regions.
        second: another stream of features of the same images.
        sizes: the model's widths.
        data: how the data is read and split.
        max_length: cuts each question to so many words. Unset, questions stay whole.
        glove: a text file of GloVe vectors, from which the words' embeddings start.
        question_only: whether the model is the baseline that sees no image.
        answer_count: how many of the commonest answers in training the model chooses from.
        answer_file: a text file with one answer on each line, which takes the place of those.
        answer_loss: "binary" is a binary cross-entropy for each answer against its soft target. "softmax" is
            a cross-entropy against the one answer that most annotators gave.

    Example:
        >>> from purestep.tasks.catalogue import Precomputed, Pythia, Vision
        >>> task = Pythia(Vision(Precomputed("regions")), max_length=14, answer_count=1000)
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

    def word_ids(self, setup: Setup) -> dict[str, int]:
        """Returns the id of each word in the training questions. The words are an asset of the run."""

        def collect_words() -> bytes:
            rules = vocabulary_rules(setup, "words.json")
            questions = map(rules.question_words, self.training_questions(setup))
            return json.dumps(sorted({word for words in questions for word in words})).encode()

        words = json.loads(setup.assets.get("words.json", collect_words, "words.*", is_vocabulary=True))
        return {word: index for index, word in enumerate(words, _SPECIAL_COUNT)}

    def make_token_counter(self, setup: Setup) -> Callable[[Any], int]:
        rules = vocabulary_rules(setup, "words.json")
        return lambda item: len(rules.question_words(item["question"]))

    def text_limit(self, setup: Setup) -> TextLimit:
        return find_limit(setup, "Pythia.max_length", self.max_length, partial(self.measure_lengths, setup))

    def model(self, setup: Setup) -> PythiaModel:
        dataset = self.dataset(setup)
        word_ids = self.word_ids(setup)
        self.text_limit(setup)  # An export holds the assets that are asked for here.
        streams = [dataset.backbone()]
        if self.second:
            streams.append(dataset.second_backbone())
        model = PythiaModel(
            self.sizes,
            [] if self.question_only else streams,
            _SPECIAL_COUNT + len(word_ids),
            len(self.answers(setup)),
        )
        if self.glove and setup.new_weights:
            self._load_glove_(setup, model, word_ids)
        return model

    def _load_glove_(self, setup: Setup, model: PythiaModel, word_ids: dict[str, int]) -> None:
        """Overwrites the embeddings of the words that GloVe has. The run keeps their vectors as an asset."""

        def read_vectors() -> bytes:
            vectors = read_glove(Path(str(self.glove)).expanduser(), word_ids, self.sizes.embedding_width)
            rows = torch.tensor([word_ids[word] for word in vectors])
            return safetensors.torch.save({"rows": rows, "vectors": torch.tensor(list(vectors.values()))})

        stored = safetensors.torch.load(setup.assets.get("glove.safetensors", read_vectors, "words.*"))
        with torch.no_grad():
            model.words.weight.mul_(stored["vectors"].std())  # The other words start as spread out as these.
            model.words.weight[stored["rows"]] = stored["vectors"]

    def make_question_encoder(self, setup: Setup) -> Callable[[Inputs, list[str]], Inputs]:
        """Returns a function that adds the questions' "words", int64 [B, T], to their images' inputs."""
        word_ids = self.word_ids(setup)
        limit = self.text_limit(setup)
        rules = vocabulary_rules(setup, "words.json")

        def tokenize(question: str) -> list[int]:
            words = rules.question_words(question)[: limit.most]
            if not words:
                return [_UNKNOWN]
            return [word_ids.get(word, _UNKNOWN) for word in words]

        def encode(inputs: Inputs, questions: list[str]) -> Inputs:
            rows = [tokenize(question) for question in questions]
            length = limit.padded_length(setup.stage, max(map(len, rows)))
            return inputs | {"words": pad_rows(rows, _PAD, length)}

        return encode

    def logits(self, model: PythiaModel, batch: Inputs) -> Tensor:
        return model(batch)
