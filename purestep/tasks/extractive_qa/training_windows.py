"""Cuts questions into the windows that training reads, and refuses those that it can't learn from."""

import logging
from dataclasses import dataclass

import numpy as np

from purestep.data.text.spans import Question
from purestep.data.text.windows import Window, Windows
from purestep.tasks.common.text_limits import CEILING, Lengths, TextLimit
from purestep.utils.errors import join_some, list_some, require
from purestep.utils.packed_strings import PackedStrings
from purestep.utils.progress import Progress

log = logging.getLogger("purestep")


@dataclass(frozen=True)
class TrainingWindows:
    """The rules by which a question becomes training examples.

    Attributes:
        windows: cuts a question's context into overlapping windows.
        positions: the most tokens that the encoder takes.
        answer_windows: whether a window is added around an answer that no regular window holds whole.
            Otherwise such a question is left out.
        unanswerable: whether a question may have no answer.
    """

    windows: Windows
    positions: int
    answer_windows: bool
    unanswerable: bool

    def cut(self, question: Question) -> list[Window]:
        """Returns the windows of a `question`, or none if all would say wrongly that it has no answer."""
        regular = list(self.windows.cover(question))
        if has_right_targets(question, regular):
            return regular
        added = self.windows.around_answer(question) if self.answer_windows else None
        return [*regular, added] if added else []

    def find_starts(self, questions: PackedStrings) -> np.ndarray:
        """Returns how many windows come before each of a file's packed `questions`, and then their total."""
        counts = []
        lost = []
        with Progress("cutting windows", len(questions), "questions") as progress:
            for question in map(Question.unpack, questions):
                self.require_answer(question, "train")
                count = len(self.cut(question))
                counts.append(count)
                if count == 0:
                    lost.append(question)
                progress.advance()
        if lost:
            problem = f"No window holds the whole answer to {len(lost)} training question(s)"
            require(
                any(counts) and not self.answer_windows,
                f"{problem}:{list_some([self._explain_why_lost(question) for question in lost])}\nCorrect "
                f"them, raise Text.max_length up to the encoder's {self.positions} positions, or leave "
                "them out with ExtractiveQa.answer_windows=False.",
            )
            log.warning(f"{problem}: {join_some(list(map(_name_question, lost)), 3)}. They are left out.")
        log.info(f"{len(questions):,} training questions are read in {sum(counts):,} windows.")
        return np.cumsum([0, *counts])

    def require_answer(self, question: Question, split: str) -> None:
        """Refuses a `question` of this `split` whose answer is unknown, or absent though it mustn't be."""
        require(
            question.answers is not None,
            f"The {split} question {_name_question(question)} has no field for answers. If the data calls it "
            "something else, give --columns=answer=NAME.",
        )
        require(
            question.answers or self.unanswerable,
            f"The {split} question {_name_question(question)} has no answer. If some contexts hold none, as "
            "in SQuAD 2.0, bind ExtractiveQa.unanswerable=True.",
        )

    def _explain_why_lost(self, question: Question) -> str:
        """Returns a sentence on why no window holds a question's answer."""
        length = self.windows.length_for_answer(question)
        if length is None:
            return f"{_name_question(question)} has an answer without any token."
        if length <= self.windows.max_length:
            return f"{_name_question(question)} has an answer that lies across two windows."
        return f"{_name_question(question)} needs Text.max_length={length}."


def check_question_lengths(windows: Windows, positions: int, title: str, questions: PackedStrings) -> None:
    """Refuses questions that leave the encoder too little room for a context, or logs how many are cut.

    Args:
        windows: has the tokenizer and the lengths.
        positions: the most tokens that the encoder takes.
        title: what a message calls the questions, such as "val questions".
        questions: the packed questions.
    """
    beside_question = windows.least_room() + windows.vocabulary.separators + 2
    most = windows.max_question_length or min(positions, CEILING) - beside_question
    limit = TextLimit(
        "ExtractiveQa.max_question_length",
        longest=most,
        most=most,
        cuts=windows.max_question_length is not None,
        advised=max(1, windows.max_length - beside_question),  # A question cut to this lengthens no window.
    )
    tokens = [len(windows.vocabulary.pieces(Question.unpack(packed).question)) for packed in questions]
    limit.check(Lengths(title, tokens, lambda index: _name_question(Question.unpack(questions[index]))))


def has_right_targets(question: Question, windows: list[Window]) -> bool:
    """Returns False if a `question` has an answer, and yet each of its `windows` says that it has none."""
    return question.span is None or any(window.target != (0, 0) for window in windows)


def _name_question(question: Question) -> str:
    quote = f"{question.question!r:.80}"
    return quote if question.id is None else f"{quote} (id {question.id})"
