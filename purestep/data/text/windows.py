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
    """Lengths are in tokens. Each window repeats the last `overlap` of the one before.

    A question is cut to `max_question_length` if that is given. Otherwise a long one makes its windows
    longer than `max_length`, so that they keep `least_room` for the context.
    """

    vocabulary: Vocabulary
    max_length: int
    overlap: int
    max_question_length: int | None

    def least_room(self) -> int:
        """Returns the tokens that a window has for the context, beside the longest question."""
        if self.max_question_length is None:
            return self.overlap + max(1, (self.max_length - self.overlap) // 4)
        return self.max_length - self.max_question_length - self.vocabulary.separators - 2

    def of(self, question: Question) -> Iterator[Window]:
        """Yields windows that cover the context. Where they lie doesn't depend on the answer."""
        head, pieces, answer, room = self._lay_out(question)
        for first in range(0, max(1, len(pieces) - self.overlap), room - self.overlap):
            yield self._window(head, pieces[first : first + room], [index - first for index in answer])

    def around_answer(self, question: Question) -> Window | None:
        """Returns a window with the answer in its middle, or None if the answer has no tokens or too many."""
        head, pieces, answer, room = self._lay_out(question)
        spare = room - (answer[-1] - answer[0] + 1) if answer else -1
        if spare < 0:
            return None
        first = max(0, min(answer[0] - spare // 2, len(pieces) - room))
        return self._window(head, pieces[first : first + room], [index - first for index in answer])

    def length_for_answer(self, question: Question) -> int | None:
        """Returns the `max_length` whose windows can hold the answer, or None if the answer has no tokens."""
        head, _, answer, _ = self._lay_out(question)
        return len(head) + answer[-1] - answer[0] + 2 if answer else None

    def _lay_out(self, question: Question) -> tuple[list[int], list[Piece], list[int], int]:
        """Returns the tokens before the context, its pieces, the answer's indices in those, and the room."""
        vocabulary = self.vocabulary
        asked = vocabulary.pieces(question.question)[: self.max_question_length]
        head = [vocabulary.cls, *asked, *[vocabulary.sep] * vocabulary.separators]
        pieces = vocabulary.located(question.context)
        answer = _covering(pieces, *question.span) if question.span else []
        return head, pieces, answer, max(self.max_length - len(head) - 1, self.least_room())

    def _window(self, head: list[int], pieces: list[Piece], answer: list[int]) -> Window:
        """`answer` has indices that count from the first of the `pieces`, and may lie outside them."""
        is_inside = answer and answer[0] >= 0 and answer[-1] < len(pieces)
        return Window(
            [*head, *(piece.token for piece in pieces), self.vocabulary.sep],
            [*[(0, 0)] * len(head), *((piece.start, piece.end) for piece in pieces), (0, 0)],
            (len(head) + answer[0], len(head) + answer[-1]) if is_inside else (0, 0),
        )


def _covering(pieces: list[Piece], start: int, end: int) -> list[int]:
    return [index for index, piece in enumerate(pieces) if piece.start < end and start < piece.end]
