"""Cuts a question's context into overlapping windows that fit an encoder."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from purestep.data.text.spans import Question
from purestep.data.text.vocabulary import Piece, Vocabulary


class Window(NamedTuple):
    """The question and a stretch of its context, as one row of `tokens`.

    `offsets` has each token's first character in the context and the one after its last, or (0, 0) if no
    answer can start or end with it. `target` has the positions of the answer's first and last token, or
    (0, 0) if the window doesn't hold all of it.
    """

    tokens: list[int]
    offsets: list[tuple[int, int]]
    target: tuple[int, int]


@dataclass(frozen=True)
class Windows:
    """Lengths are in tokens. Each window repeats the last `overlap` of the one before."""

    vocabulary: Vocabulary
    max_length: int
    overlap: int
    max_question_length: int

    def least_room(self) -> int:
        """For the context, beside the longest question."""
        return self.max_length - self.max_question_length - self.vocabulary.separators - 2

    def of(self, question: Question) -> Iterator[Window]:
        vocabulary = self.vocabulary
        asked = vocabulary.pieces(question.question)[: self.max_question_length]
        head = [vocabulary.cls, *asked, *[vocabulary.sep] * vocabulary.separators]
        pieces, room = vocabulary.located(question.context), self.max_length - len(head) - 1
        answer = _covering(pieces, *question.span) if question.span else []
        for first in range(0, max(1, len(pieces) - self.overlap), room - self.overlap):
            own, shift = pieces[first : first + room], len(head) - first
            is_inside = answer and first <= answer[0] and answer[-1] < first + room
            yield Window(
                [*head, *(piece.token for piece in own), vocabulary.sep],
                [*[(0, 0)] * len(head), *((piece.start, piece.end) for piece in own), (0, 0)],
                (answer[0] + shift, answer[-1] + shift) if is_inside else (0, 0),
            )


def _covering(pieces: list[Piece], start: int, end: int) -> list[int]:
    return [index for index, piece in enumerate(pieces) if piece.start < end and start < piece.end]
