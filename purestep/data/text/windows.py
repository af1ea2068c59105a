"""Cuts a question's context into overlapping windows that fit an encoder."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from purestep.data.text.spans import Question
from purestep.data.text.vocabulary import Piece, Vocabulary


class Window(NamedTuple):
    """A question and a stretch of its context, as one input of an encoder.

    Attributes:
        tokens: the question's and the stretch's, with the special ones.
        offsets: each token's first character in the context and the one after its last, or (0, 0) if no
            answer can start or end with it.
        target: the positions of the answer's first and last token, or (0, 0) if the window doesn't hold all
            of it.
    """

    tokens: list[int]
    offsets: list[tuple[int, int]]
    target: tuple[int, int]


@dataclass(frozen=True)
class Windows:
    """The settings by which contexts are cut into windows. Lengths are in tokens.

    Attributes:
        vocabulary: the encoder's tokens.
        max_length: the length of a full window.
        overlap: how many tokens of the context each window repeats from the one before.
        max_question_length: where a question is cut. With None, a long question makes its windows longer
            than `max_length`, so that they keep `least_room` for the context.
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

    def cover(self, question: Question) -> Iterator[Window]:
        """Yields windows that cover the context of `question`. The answer doesn't move them."""
        head, pieces, answer, room = self._lay_out(question)
        for first in range(0, max(1, len(pieces) - self.overlap), room - self.overlap):
            yield self._make_window(head, pieces[first : first + room], [index - first for index in answer])

    def around_answer(self, question: Question) -> Window | None:
        """Returns a window centred on the answer to `question`, or None if that has no tokens or too many."""
        head, pieces, answer, room = self._lay_out(question)
        if not answer:
            return None
        spare = room - (answer[-1] - answer[0] + 1)
        if spare < 0:
            return None
        first = max(0, min(answer[0] - spare // 2, len(pieces) - room))
        return self._make_window(head, pieces[first : first + room], [index - first for index in answer])

    def length_for_answer(self, question: Question) -> int | None:
        """Returns the `max_length` that holds the answer to `question`, or None if that has no tokens."""
        head, _, answer, _ = self._lay_out(question)
        return len(head) + answer[-1] - answer[0] + 2 if answer else None

    def _lay_out(self, question: Question) -> tuple[list[int], list[Piece], list[int], int]:
        """Returns the tokens before the context, its pieces, the answer's indices in those, and the room."""
        vocabulary = self.vocabulary
        asked = vocabulary.pieces(question.question)[: self.max_question_length]
        head = [vocabulary.cls, *asked, *[vocabulary.sep] * vocabulary.separators]
        pieces = vocabulary.locate_pieces(question.context)
        answer = _indices_in_span(pieces, *question.span) if question.span else []
        return head, pieces, answer, max(self.max_length - len(head) - 1, self.least_room())

    def _make_window(self, head: list[int], pieces: list[Piece], answer: list[int]) -> Window:
        """Builds a window. The indices in `answer` count from the first piece, and may lie outside."""
        is_inside = answer and answer[0] >= 0 and answer[-1] < len(pieces)
        return Window(
            [*head, *(piece.token for piece in pieces), self.vocabulary.sep],
            [*[(0, 0)] * len(head), *((piece.start, piece.end) for piece in pieces), (0, 0)],
            (len(head) + answer[0], len(head) + answer[-1]) if is_inside else (0, 0),
        )


def _indices_in_span(pieces: list[Piece], start: int, end: int) -> list[int]:
    return [index for index, piece in enumerate(pieces) if piece.start < end and start < piece.end]
