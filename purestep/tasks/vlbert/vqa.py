"""Visual question answering with VL-BERT: the answer is read off a mask after the question."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from purestep.data import kinds
from purestep.data.text.vocabulary import Vocabulary
from purestep.models.checkpoint_layouts import VLBERT_LAYOUTS
from purestep.models.vlbert import VlBertModel
from purestep.tasks.common.image_dataset import Dataset
from purestep.tasks.common.image_inputs import Inputs
from purestep.tasks.common.question_task import QuestionTask
from purestep.tasks.common.text_limits import TextLimit
from purestep.tasks.interface import Setup, Training
from purestep.tasks.vlbert.model_settings import VlBert, add_checks, gather_answer_mask, pad_sentences


@dataclass(frozen=True)
class VlBertVqa(QuestionTask):
    """Visual question answering with VL-BERT.

    Attributes:
        vlbert: the model and its data.
        answer_count: how many of the commonest answers in training the model chooses from.
        answer_file: a text file with one answer on each line, which takes the place of those.
        answer_loss: "binary" is a binary cross-entropy for each answer against its soft target. "softmax" is
            a cross-entropy against the one answer that most annotators gave.

    Example:
        >>> from purestep.tasks.catalogue import Precomputed, Vision, VlBert, VlBertVqa
        >>> task = VlBertVqa(VlBert(Vision(Precomputed("regions"))), answer_count=1000)
    """

    vlbert: VlBert

    layouts = VLBERT_LAYOUTS

    def dataset(self, setup: Setup) -> Dataset:
        return self.vlbert.dataset(setup, kinds.QUESTIONS)

    def _vocabulary(self, setup: Setup) -> Vocabulary:
        return self.vlbert.text.vocabulary(setup, lambda: self.training_questions(setup))

    def make_token_counter(self, setup: Setup) -> Callable[[Any], int]:
        vocabulary = self._vocabulary(setup)
        return lambda item: len(vocabulary.pieces(item["question"])) + 4  # the start, the mask and two ends

    def text_limit(self, setup: Setup) -> TextLimit:
        return self.vlbert.text_limit(setup, partial(self.measure_lengths, setup))

    def model(self, setup: Setup) -> VlBertModel:
        answer_count = len(self.answers(setup))
        model = self.vlbert.build_classifier(
            self.dataset(setup), self._vocabulary(setup), self.text_limit(setup), "answers", answer_count
        )
        # At 0 each answer would start at one half, and the first updates would flatten the encoder.
        nn.init.constant_(model.get_parameter("answers.bias"), -math.log(answer_count))
        return model

    def training(self, setup: Setup, model: VlBertModel) -> Training:
        init = self.vlbert.make_init(setup, model, "answers", self._vocabulary(setup), self.answers(setup))
        training = replace(super().training(setup, model), init=init)
        return add_checks(training, self.dataset(setup))

    def make_question_encoder(self, setup: Setup) -> Callable[[Inputs, list[str]], Inputs]:
        vocabulary = self._vocabulary(setup)
        limit = self.text_limit(setup)
        question_limit = limit.most - 2  # The mask and its end follow.

        def encode(inputs: Inputs, questions: list[str]) -> Inputs:
            rows = [vocabulary.sentence(question, question_limit) for question in questions]
            return inputs | pad_sentences(setup, vocabulary, limit, rows, with_answer_mask=True)

        return encode

    def logits(self, model: VlBertModel, batch: Inputs) -> Tensor:
        words, _ = model(batch, model.regions(model.features(batch), batch))
        return self.vlbert.classify(model, "answers", gather_answer_mask(words, batch))
