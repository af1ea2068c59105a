"""Visual question answering with VL-BERT: the answer is read off a mask after the question."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from purestep.data import kinds
from purestep.data.text.vocabulary import Vocabulary
from purestep.models.layouts import VLBERT_LAYOUTS
from purestep.models.vlbert import VlBertModel
from purestep.tasks.common.dataset import Dataset
from purestep.tasks.common.questions import QuestionTask
from purestep.tasks.common.text_limits import TextLimit
from purestep.tasks.common.vision import Inputs
from purestep.tasks.interface import Setup, Training
from purestep.tasks.vlbert.settings import VlBert, at_the_mask


@dataclass(frozen=True)
class VlBertVqa(QuestionTask):
    """Answers a question about an image with VL-BERT, from the `answer_count` commonest answers."""

    vlbert: VlBert

    layouts = VLBERT_LAYOUTS

    def dataset(self, setup: Setup) -> Dataset:
        return self.vlbert.dataset(setup, kinds.QUESTIONS)

    def _vocabulary(self, setup: Setup) -> Vocabulary:
        return self.vlbert.text.vocabulary(setup, lambda: self.questions(setup))

    def token_counter(self, setup: Setup) -> Callable[[Any], int]:
        vocabulary = self._vocabulary(setup)
        return lambda item: len(vocabulary.pieces(item["question"])) + 4  # the start, the mask and two ends

    def text_limit(self, setup: Setup) -> TextLimit:
        return self.vlbert.text_limit(setup, partial(self.measure, setup))

    def model(self, setup: Setup) -> VlBertModel:
        count = len(self.answers(setup))
        model = self.vlbert.with_head(
            self.dataset(setup), self._vocabulary(setup), self.text_limit(setup), "answers", count
        )
        # At 0 each answer would start at one half, and the first updates would flatten the encoder.
        nn.init.constant_(model.get_parameter("answers.bias"), -math.log(count))
        return model

    def training(self, setup: Setup, model: VlBertModel) -> Training:
        init = self.vlbert.make_init(setup, model, "answers", self._vocabulary(setup), self.answers(setup))
        training = replace(super().training(setup, model), init=init)
        return self.vlbert.checked(training, self.dataset(setup), model)

    def question_encoder(self, setup: Setup) -> Callable[[Inputs, list[str]], Inputs]:
        vocabulary, limit = self._vocabulary(setup), self.text_limit(setup)

        def encode(inputs: Inputs, questions: list[str]) -> Inputs:
            rows = [vocabulary.sentence(text, limit.most - 2) for text in questions]
            return inputs | self.vlbert.tensors(setup, vocabulary, limit, rows, asks=True)

        return encode

    def logits(self, model: VlBertModel, batch: Inputs) -> Tensor:
        words, _ = model(batch, model.regions(model.features(batch), batch))
        return self.vlbert.classify(model, "answers", at_the_mask(words, batch))
