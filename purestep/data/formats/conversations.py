"""Reads a table whose rows are conversations or questions, with any number of images.

Each row gives an item with the last "question" and its "answers". Unless it is a plain question below one
image, the item also has all its "turns". "row" says where it stands, and "template" holds further arguments
of the chat template. For a model that takes one short question, each exchange is an item by itself instead.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

from purestep.data.formats.conversation_entries import Place
from purestep.data.formats.entries import IMAGE_COLUMNS, Annotations, as_list, grouped, text_of
from purestep.data.formats.multiple_choice import list_pictured_options
from purestep.data.formats.turns import (
    Turn,
    count_images,
    decode_cell,
    holds_turns,
    is_trained,
    make_turn,
    parse_turns,
    place_images,
    text_of_turn,
)
from purestep.data.tables.columns import OTHER, Columns, Row, RowError
from purestep.data.tables.csv_rows import parsed
from purestep.data.tables.plan import Plan
from purestep.data.tables.table import Table
from purestep.utils import archives
from purestep.utils.errors import UserError, require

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
                yield where, RowError(error, row) if isinstance(row, dict) else row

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
        names = {"file": _FILE, "question_id": _CHAT_COLUMNS["question_id"], "system": ()}
        return {**QUESTION_COLUMNS, **names}, ["question"]
    return {**QUESTION_COLUMNS, "system": ()}, ["file", "question"]


def _read_row(where: str, row: dict[str, Any], plan: Plan) -> list[dict[str, Any]]:
    """Returns a row for each image, or one for a conversation without any."""
    turns, is_chat = _read_turns(row)
    cell = parsed("options", row["file"]) if isinstance(row.get("file"), str) else row.get("file")
    images = [image for image in as_list(cell) if image not in (None, "")]
    if len(images) > 1 and not is_chat:
        turns[-1]["content"][-1]["text"] += list_pictured_options(row.get(OTHER, {}), plan)
    is_text_alone = plan.stated.columns_of("file") == []
    if not is_text_alone or count_images(turns):
        images = place_images(turns, images)
        _require_no_other_media(row.get(OTHER, {}), turns, bool(images))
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
        row | {"file": image, "id": "", "items": [Place(item, index, len(images))]}
        for index, image in enumerate(images or [f"{where} {id(item)}"])
    ]


def _require_no_other_media(columns: dict[str, Any], turns: list[Turn], has_images: bool) -> None:
    """Beside an image, such a column may only say where a frame is from."""
    for name, value in columns.items():
        medium = name.lower().removesuffix("s")
        if medium in ("video", "audio") and value not in (None, "", []):
            require(
                has_images and not any(f"<{medium}>" in text_of_turn(turn) for turn in turns),
                f"it has a {name!r}, and only text and images are read. For its text alone, give "
                "--columns=image=.",
            )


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
    elif plan.kind == "conversations" and any(map(_is_structure, given)):
        given = [json.dumps(row["answers"], ensure_ascii=False)]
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


def _is_structure(answer: Any) -> bool:
    return isinstance(answer, list) or (isinstance(answer, dict) and "answer" not in answer)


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
