"""Reads questions whose answers are spans of a context, from rows with SQuAD's fields."""

import json
import math
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, repeat
from typing import Any, NamedTuple

import regex

from purestep.data.tables.columns import Columns, Objects, Row, object_rows
from purestep.data.tables.json_rows import json_items
from purestep.data.tables.table import Table
from purestep.utils.errors import UserError, require

_COLUMNS = {
    "context": ("context", "passage", "paragraph"),
    "question": ("question",),
    "answers": ("answers", "answer", "answer_text", "answers.text"),
    "answer_start": ("answer_start", "answer_starts", "answers.answer_start"),
    "question_id": ("id", "question_id", "qid"),
    "impossible": ("is_impossible",),
    "split": ("split",),
}
_REQUIRED = ("context", "question")
_LEVELS = ("data", "paragraphs", "qas")  # of SQuAD's own files
_NOT_WITHIN_A_WORD = r"(?!(?<=[\p{Cased}\d])[\p{Cased}\d])"


class Question(NamedTuple):
    """A question about a context.

    Attributes:
        question: its text.
        context: the passage that may hold the answer.
        answers: all that count as right. It is empty if the context holds none, and None if the data doesn't
            say.
        span: the first character of the answer to train on, and the one after its last.
        id: the question's id in the data, if it has one.
    """

    question: str
    context: str
    answers: list[str] | None = None
    span: tuple[int, int] | None = None
    id: int | str | None = None

    @staticmethod
    def from_texts(question: str, context: str) -> "Question":
        """Returns `question` about `context`, without answers, in the form that tokenizers read."""
        return Question(" ".join(_compose_accents(question).split()), _compose_accents(context))

    def pack(self) -> str:
        """Returns the question as one string, for `PackedStrings`."""
        return json.dumps(self, ensure_ascii=False)

    @staticmethod
    def unpack(text: str) -> "Question":
        """Returns the question for which `pack` has given `text`."""
        question, context, answers, span, id = json.loads(text)
        return Question(question, context, answers, tuple(span) if span else None, id)


def question_rows(table: Table, further: Columns | None = None) -> Iterator[Row]:
    """Yields a row for each question.

    Args:
        table: has a row for each question, or is JSON that nests them in articles and paragraphs.
        further: columns to read besides SQuAD's.
    """
    columns = {**_COLUMNS, **(further or {})}
    if table.format != "json" or table.objects:
        return table.rows(columns, _REQUIRED)
    document = table.document
    where = str(table.path)
    outermost = json_items(document, where) if isinstance(document, list) else [(where, document)]
    return object_rows(_flatten_questions(outermost, {}), columns, _REQUIRED, table.plan, table.path)


def _flatten_questions(objects: Objects, above: dict[str, Any]) -> Objects:
    """Yields each question, with the fields of its paragraph, which are those `above` it."""
    for where, item in objects:
        if not isinstance(item, dict):
            yield where, item
            continue
        level = next((name for name in _LEVELS if isinstance(item.get(name), list)), None)
        if level is None:
            yield where, above | item
            continue
        paragraph = {}
        if level == "qas":
            paragraph = {name: value for name, value in item.items() if name not in (level, "id")}
        children = ((f"{where}, {level}[{index}]", child) for index, child in enumerate(item[level]))
        yield from _flatten_questions(children, paragraph)


def question_of(row: dict[str, Any]) -> tuple[Question, bool]:
    """Returns the question in `row`, and whether its answer stands elsewhere than the row says.

    Raises:
        UserError: if a field is malformed, or none of the answers is in the context.

    Example:
        >>> row = {"context": "A red cat", "question": "Which colour?", "answers": "red"}
        >>> question, is_misplaced = question_of(row)
        >>> question.span, is_misplaced
        ((2, 5), False)
    """
    for name in _REQUIRED:
        require(isinstance(row[name], str), f"the {name} should be text, not {row[name]!r:.80}.")
        require(row[name].strip(), f"the {name} is blank.")
    id = row.get("question_id")
    require(isinstance(id, int | str | None), f"the id should be text or a whole number, not {id!r:.80}.")
    question = Question.from_texts(row["question"], row["context"])._replace(id=None if id == "" else id)
    if str(row.get("impossible")).lower() in ("true", "1"):
        return question._replace(answers=[]), False
    if "answers" not in row:
        return question, False
    answers = _parse_answers(row["answers"], row.get("answer_start"))
    question = question._replace(answers=[text for text, _ in answers])
    for text, stated in answers:
        # Composing accents shortens the text before the answer.
        start = None if stated is None else len(_compose_accents(row["context"][:stated]))
        if span := _find_answer(text, question.context, start):
            return question._replace(span=span), start not in (None, span[0])
    if answers:
        raise UserError(f"the answer {answers[0][0]!r:.80} is not in the context.")
    return question, False


def _parse_answers(value: Any, starts: Any) -> list[tuple[str, int | None]]:
    """Returns each answer that isn't blank, with the character at which it is said to start."""
    if isinstance(value, dict):
        require("text" in value, f"the answers should have a 'text', unlike {value!r:.80}.")
        return _parse_answers(value["text"], value.get("answer_start"))
    if not isinstance(value, list):
        return _parse_answers([value], starts)
    answers: list[tuple[str, int | None]] = []
    for text, start in zip(value, chain(_parse_starts(starts), repeat(None)), strict=False):
        if isinstance(text, dict):
            answers += _parse_answers(text, None)
        elif text is not None and text == text:  # pandas writes NaN for a blank.
            require(type(text) in (str, int, float), f"an answer should be text, not {text!r:.80}.")
            text = _compose_accents(str(text))
            indent = len(text) - len(text.lstrip())
            if text.strip():
                answers.append((text.strip(), None if start is None else start + indent))
    return answers


def _parse_starts(value: Any) -> list[int | None]:
    """Reads a number, a list of them, or a cell in which either is written out."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        value = value[1:-1].replace(",", " ").split()
    return list(map(_parse_start, value if isinstance(value, list) else [value]))


def _parse_start(value: Any) -> int | None:
    """Returns None for a blank or a negative number, which say nothing."""
    with suppress(ValueError):
        number = float("nan" if value in (None, "") else str(value))
        if math.isnan(number) or number.is_integer():
            return int(number) if number >= 0 else None
    raise UserError(f"answer_start should be a whole number, not {value!r:.80}.")


def _find_answer(answer: str, context: str, start: int | None) -> tuple[int, int] | None:
    """Returns the answer's span: at `start` if it stands there, or else the nearest as whole words."""
    if start is not None and context.startswith(answer, start):
        return start, start + len(answer)
    words = r"\s+".join(map(regex.escape, answer.split()))
    for flags in (0, regex.IGNORECASE):
        matches = regex.finditer(f"{_NOT_WITHIN_A_WORD}{words}{_NOT_WITHIN_A_WORD}", context, flags)
        if spans := [match.span() for match in matches]:
            return min(spans, key=lambda span: abs(span[0] - (start or 0)))
    return None


def _compose_accents(text: str) -> str:
    """Returns `text` as tokenizers need it: with composed accents, and without half of a surrogate pair."""
    return unicodedata.normalize("NFC", text.encode(errors="replace").decode())
