"""Questions whose answers are spans of a context, from rows with SQuAD's fields."""

import json
import math
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import regex

from purestep.data.tables.columns import Columns, Row, object_rows
from purestep.data.tables.tables import Objects, Table, json_items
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
    """`answers` is empty if the context holds none, and None if the data doesn't say.

    `span` has the first character of the answer to train on, and the one after its last.
    """

    question: str
    context: str
    answers: list[str] | None = None
    span: tuple[int, int] | None = None
    id: int | str | None = None

    @staticmethod
    def of(question: str, context: str) -> "Question":
        return Question(" ".join(_composed(question).split()), _composed(context))

    def packed(self) -> str:
        return json.dumps(self, ensure_ascii=False)

    @staticmethod
    def unpacked(text: str) -> "Question":
        question, context, answers, span, id = json.loads(text)
        return Question(question, context, answers, span and tuple(span), id)


def question_rows(table: Table, further: Columns | None = None) -> Iterator[Row]:
    """Of a table with a row for each question, or of JSON that nests them in articles and paragraphs."""
    columns = {**_COLUMNS, **(further or {})}
    if table.format != "json" or table.objects:
        return table.rows(columns, _REQUIRED)
    document, where = table.document, str(table.path)
    outermost = json_items(document, where) if isinstance(document, list) else [(where, document)]
    return object_rows(_flattened(outermost, {}), columns, _REQUIRED, table.plan, table.path)


def _flattened(objects: Objects, above: dict[str, Any]) -> Objects:
    """Each question, with the fields of its paragraph."""
    for where, item in objects:
        if not isinstance(item, dict):
            yield where, item
        elif level := next((name for name in _LEVELS if isinstance(item.get(name), list)), None):
            shared = {
                name: value for name, value in item.items() if level == "qas" and name not in (level, "id")
            }
            inner = ((f"{where}, {level}[{index}]", each) for index, each in enumerate(item[level]))
            yield from _flattened(inner, shared)
        else:
            yield where, above | item


def question_of(row: dict[str, Any]) -> tuple[Question, bool]:
    """A row's question, and whether its answer stands elsewhere than the row says."""
    for name in _REQUIRED:
        require(isinstance(row[name], str), f"the {name} should be text, not {row[name]!r:.80}.")
        require(row[name].strip(), f"the {name} is blank.")
    id = row.get("question_id")
    require(isinstance(id, int | str | None), f"the id should be text or a whole number, not {id!r:.80}.")
    question = Question.of(row["question"], row["context"])._replace(id=None if id == "" else id)
    if str(row.get("impossible")).lower() in ("true", "1"):
        return question._replace(answers=[]), False
    if "answers" not in row:
        return question, False
    answers = _answers(row["answers"], row.get("answer_start"))
    question = question._replace(answers=[text for text, _ in answers])
    for text, stated in answers:
        # Composing accents shortens the text before the answer.
        start = None if stated is None else len(_composed(row["context"][:stated]))
        if span := _found(text, question.context, start):
            return question._replace(span=span), start not in (None, span[0])
    require(not answers, f"the answer {next(iter(question.answers or ['']))!r:.80} is not in the context.")
    return question, False


def _answers(value: Any, starts: Any) -> list[tuple[str, int | None]]:
    """Each answer that isn't blank, with the character at which it is said to start."""
    if isinstance(value, dict):
        require("text" in value, f"the answers should have a 'text', unlike {value!r:.80}.")
        return _answers(value["text"], value.get("answer_start"))
    if not isinstance(value, list):
        return _answers([value], starts)
    answers: list[tuple[str, int | None]] = []
    for text, start in zip(value, [*_starts(starts), *[None] * len(value)], strict=False):
        if isinstance(text, dict):
            answers += _answers(text, None)
        elif text is not None and text == text:  # pandas writes NaN for a blank.
            require(type(text) in (str, int, float), f"an answer should be text, not {text!r:.80}.")
            text = _composed(str(text))
            indent = len(text) - len(text.lstrip())
            answers += [(text.strip(), None if start is None else start + indent)] * bool(text.strip())
    return answers


def _starts(value: Any) -> list[int | None]:
    """A number, a list of them, or a cell in which either is written out. A negative one says nothing."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        value = value[1:-1].replace(",", " ").split()
    return list(map(_start, value if isinstance(value, list) else [value]))


def _start(value: Any) -> int | None:
    with suppress(ValueError):
        number = float("nan" if value in (None, "") else str(value))
        if math.isnan(number) or number.is_integer():
            return int(number) if number >= 0 else None
    raise UserError(f"answer_start should be a whole number, not {value!r:.80}.")


def _found(answer: str, context: str, start: int | None) -> tuple[int, int] | None:
    """At `start` if it stands there. Otherwise the nearest place where it stands as whole words."""
    if start is not None and context.startswith(answer, start):
        return start, start + len(answer)
    words = r"\s+".join(map(regex.escape, answer.split()))
    for flags in (0, regex.IGNORECASE):
        matches = regex.finditer(f"{_NOT_WITHIN_A_WORD}{words}{_NOT_WITHIN_A_WORD}", context, flags)
        if spans := [match.span() for match in matches]:
            return min(spans, key=lambda span: abs(span[0] - (start or 0)))
    return None


def _composed(text: str) -> str:
    """Tokenizers read accents in this form, and refuse half of a surrogate pair."""
    return unicodedata.normalize("NFC", text.encode(errors="replace").decode())
