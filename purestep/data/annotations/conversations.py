"""Reads a table whose rows are conversations or questions, with any number of images.

Each row gives an item with the last "question" and its "answers". Unless it is a plain question below one
image, the item also has all its "turns". "row" says where it stands, and "template" holds further arguments
of the chat template. For a model that takes one short question, each exchange is an item by itself instead.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from purestep.base import archives
from purestep.base.errors import UserError, require
from purestep.data.annotations.entries import IMAGE_COLUMNS, Annotations, Entry, as_list, grouped, text_of
from purestep.data.annotations.turns import (
    Turn,
    decode_cell,
    holds_turns,
    is_trained,
    make_turn,
    parse_turns,
    place_images,
    text_of_turn,
)
from purestep.data.images.finding import IMAGE_SUFFIXES, SEARCH_DEPTH, files_below
from purestep.data.reading.columns import OTHER, Columns, Row
from purestep.data.reading.delimited import parsed
from purestep.data.reading.plan import Plan
from purestep.data.reading.tables import Table

ANSWER_COLUMNS = {
    "question_id": ("question_id",),
    "answers": ("answers", "answer"),
    "type": ("answer_type",),
}
CONVERSATION_COLUMNS = ("conversations", "conversation", "messages", "texts")
_FILE = (*IMAGE_COLUMNS["file"][:-2], "images", "image_id")
QUESTION_COLUMNS = {
    **IMAGE_COLUMNS, "file": (*_FILE, "id"), **ANSWER_COLUMNS, "question": ("question", "query", "prompt"),
}  # fmt: skip
_CHAT_COLUMNS = {
    **IMAGE_COLUMNS, "file": _FILE, **ANSWER_COLUMNS, "question_id": ("question_id", "id"),
    "system": ("system",), "tools": ("tools",), "template": ("chat_template_kwargs",),
}  # fmt: skip
_PROMPT_COLUMNS = {"question": ("prompt", "question", "query"), "completion": ("completion",)}
_ANNOTATORS = 10
_BLANK = "the question is blank."


@dataclass(frozen=True)
class _Place:
    """Stands among an image's items until the files are joined, since only then has each image its name."""

    item: dict[str, Any]
    index: int
    images: int  # of the whole conversation


def read_rows(table: Table) -> Annotations:
    """Reads each image as an entry. `join_images` then gives each conversation one entry."""
    plan = table.plan
    columns, required = _choose_columns(table)
    if "conversation" in columns and not plan.as_written:
        plan.note(
            "Each of the user's turns is a question by itself, without earlier turns or a system prompt."
        )

    def rows_of_images() -> Iterator[Row]:
        for where, row in table.rows({**columns, OTHER: ()}, required):
            try:
                if isinstance(row, UserError):
                    raise row
                yield from ((where, image_row) for image_row in _read_row(where, row, plan))
            except UserError as error:
                yield where, error

    return grouped(table.format, rows_of_images(), lambda row: row["items"], plan)


def _choose_columns(table: Table) -> tuple[Columns, list[str]]:
    """Returns the columns of the table's layout, and the fields that each row needs."""

    def first_row(columns: Columns, content: str) -> dict[str, Any]:
        with suppress(UserError):
            _, row = next(table.trial().rows(columns, [content]), ("", None))
            return row if isinstance(row, dict) else {}
        return {}

    stated = table.plan.stated.columns_of
    whole = {**_CHAT_COLUMNS, "conversation": CONVERSATION_COLUMNS}
    in_two_parts = {**_CHAT_COLUMNS, **_PROMPT_COLUMNS}
    asked = first_row(in_two_parts, "question")
    is_answered = "answers" in asked or "completion" in asked
    if stated("conversation") or (
        not (stated("question") or is_answered) and first_row(whole, "conversation")
    ):
        return whole, ["conversation"]
    if "completion" in asked or holds_turns(decode_cell(asked.get("question"))):
        return in_two_parts, ["question"]
    if table.plan.kind == "conversations":
        return {**QUESTION_COLUMNS, "file": _FILE, "system": ()}, ["question"]
    return {**QUESTION_COLUMNS, "system": ()}, ["file", "question"]


def _read_row(where: str, row: dict[str, Any], plan: Plan) -> list[dict[str, Any]]:
    """Returns a row for each image, or one for a conversation without any."""
    turns, is_chat = _read_turns(row)
    cell = parsed("options", row["file"]) if isinstance(row.get("file"), str) else row.get("file")
    images = place_images(turns, [image for image in as_list(cell) if image not in (None, "")])
    last = turns[-1]
    if last["role"] == "assistant":
        row["answers"] = [text_of_turn(last)] if is_trained(last) and "tool_calls" not in last else []
    question = text_of_turn(next(turn for turn in reversed(turns) if turn["role"] == "user"))
    require(question.strip() or is_chat or turns != [make_turn("user", question, len(images))], _BLANK)
    item = read_question(row | {"question": question}, plan, may_be_blank=True)

    if not plan.as_written:
        return [row | {"file": images, "items": _separate_questions(turns, item)}]
    item["row"] = where.replace(f"{plan.path if archives.is_dir(plan.path) else plan.path.parent}/", "", 1)
    if is_chat or turns != [make_turn("user", question, 1)]:
        item |= {"turns": turns, "is_chat": is_chat}
    if template := _template_arguments(row):
        item["template"] = template
    if len(images) == 1:
        return [row | {"file": images[0], "items": [item]}]
    return [
        row | {"file": image, "id": "", "items": [_Place(item, index, len(images))]}
        for index, image in enumerate(images or [f"{where} {id(item)}"])
    ]


def _read_turns(row: dict[str, Any]) -> tuple[list[Turn], bool]:
    """Returns the row's turns, and whether it is stored as a conversation and not as a question."""
    stored = decode_cell(row.get("conversation", row.get("question")))
    is_chat = "conversation" in row or isinstance(stored, list | dict)
    turns = (
        parse_turns(stored) if is_chat else [make_turn("user", text_of(stored, "question", as_written=True))]
    )
    require(any(turn["role"] == "user" for turn in turns), "the user has no turn.")
    if row.get("system") and turns[0]["role"] != "system":
        turns.insert(0, make_turn("system", text_of(row["system"], "system prompt", as_written=True)))
    if "conversation" in row:
        return turns, True

    require(turns[-1]["role"] != "assistant", "the prompt ends with a turn of the assistant.")
    for turn in turns:
        if turn["role"] == "assistant":
            turn["loss"] = False  # As in TRL, a prompt is only context.
    completion = decode_cell(row.get("answers") if row.get("completion") is None else row["completion"])
    if holds_turns(completion):
        return turns + parse_turns(as_list(completion)), True
    if row.get("completion") not in (None, ""):
        turns.append(make_turn("assistant", text_of(completion, "completion", numbers=True, as_written=True)))
        return turns, True
    return turns, is_chat


def _template_arguments(row: dict[str, Any]) -> dict[str, Any]:
    try:
        tools, arguments = (
            json.loads(value) if value and isinstance(value, str) else value
            for value in (row.get("tools"), row.get("template"))
        )
    except ValueError as error:
        raise UserError(f"its tools or its chat_template_kwargs aren't JSON: {error}.") from None
    require(isinstance(arguments or {}, dict), "its chat_template_kwargs should be an object.")
    given = {"tools": tools or None, **(arguments or {})}
    return {name: value for name, value in given.items() if value is not None}


def read_question(row: dict[str, Any], plan: Plan, may_be_blank: bool = False) -> dict[str, Any]:
    """Returns the item of a row's question: with its "answers", and perhaps its "id" and "type"."""
    given = [] if row.get("answers") in (None, "") else as_list(row["answers"])
    is_one_value = plan.columns.get("answers") == ["answer"] and 1 < len(given) != _ANNOTATORS
    if is_one_value and all(type(answer) in (int, float) for answer in given):
        given = [json.dumps(given)]  # such as a box
    answers = (answer.get("answer") if isinstance(answer, dict) else answer for answer in given)
    item: dict[str, Any] = {
        "question": text_of(row["question"], "question", as_written=plan.as_written),
        "answers": [text_of(x, "answer", numbers=True, as_written=plan.as_written) for x in answers],
    }
    require(may_be_blank or item["question"], _BLANK)
    if row.get("question_id") not in (None, ""):
        require(type(row["question_id"]) in (str, int), "the question_id should be a number or text.")
        item["id"] = row["question_id"]
    if row.get("type"):
        item["type"] = text_of(row["type"], "answer_type")
    return item


def _separate_questions(turns: list[Turn], last: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns an item for each exchange whose answer is trained on, or else `last` alone."""

    def one_line(turn: Turn) -> str:
        return text_of(" ".join(part.get("text", "") for part in turn["content"]), "turn")

    items = [
        {"question": one_line(asking), "answers": [one_line(answering)]}
        for asking, answering in pairwise(turns)
        if asking["role"] == "user" and is_trained(answering)
    ]
    if turns[-1]["role"] == "user":
        items.append(last | {"question": one_line(turns[-1])})
    require(all(item["question"] for item in items), _BLANK)
    return items


def join_images(annotations: Annotations) -> None:
    """Replaces the places that `read_rows` has left by one entry for each list of images, or each text."""
    places: dict[int, list[tuple[_Place, Entry, dict[str, Any]]]] = {}
    plain_entries = []
    for entry in annotations.entries:
        if not any(isinstance(item, _Place) for item in entry.items):
            plain_entries.append(entry)
            continue
        rest = replace(entry, items=[], columns=())
        for item, columns in zip(entry.items, entry.columns or [{}] * len(entry.items), strict=True):
            if isinstance(item, _Place):
                places.setdefault(id(item.item), []).append((item, entry, columns))
            else:
                rest.extend([item], [columns])
        if rest.items:
            plain_entries.append(rest)

    joined: dict[tuple[str, str | None], Entry] = {}
    for members in places.values():
        members.sort(key=lambda member: member[0].index)
        place, first, columns = members[0]
        if len(members) < place.images:
            continue  # One of its images is listed as broken, or as in no split's list.
        pictures = [replace(entry, items=[], columns=()) for _, entry, _ in members[: place.images]]
        name = " + ".join(picture.file for picture in pictures) or _name_of_text(place.item)
        entry = joined.setdefault((name, first.split), Entry(name, name, [], first.split, pictures=pictures))
        entry.extend([place.item], [columns])
    times = Counter(name for name, _ in joined)
    for (name, split), entry in joined.items():
        if times[name] > 1 and not entry.pictures:
            entry.id = entry.file = f"{name}-{split}"
    annotations.entries = [*plain_entries, *joined.values()]


def _name_of_text(item: dict[str, Any]) -> str:
    """Copies get one name, and so one split, wherever they stand in the file."""
    content = json.dumps([item["turns"], item["answers"]], sort_keys=True)
    return f"text-{hashlib.sha256(content.encode()).hexdigest()[:12]}"


def doubt_lost_images(annotations: Annotations, plan: Plan) -> None:
    """Data whose images stand in a column of an unusual name mustn't pass for text alone."""
    entries = annotations.entries
    if plan.stated.columns_of("file") is not None or any(entry.image_entries() for entry in entries):
        return
    rows = [row for entry in entries[:100] for row in entry.columns]
    suspects = [
        name
        for row in rows
        for name, value in row.items()
        if value not in (None, "", [])
        and name not in plan.used_columns
        and (re.search("ima?g|photo|picture", name.lower()) or _names_an_image(value))
    ]
    folder = plan.path if archives.is_dir(plan.path) else plan.path.parent
    has_idle_id = "id" not in plan.used_columns and any("id" in row for row in rows)
    if has_idle_id and any(files_below(folder, IMAGE_SUFFIXES, SEARCH_DEPTH)):
        suspects.append("id")
    if suspects:
        plan.doubt(
            f"No row of {plan.path} has an image, unless its column {suspects[0]!r} names them.",
            [f"--columns=image={suspects[0]}", "--columns=image="],
        )


def _names_an_image(value: Any) -> bool:
    return any(isinstance(name, str) and name.lower().endswith(IMAGE_SUFFIXES) for name in as_list(value))
