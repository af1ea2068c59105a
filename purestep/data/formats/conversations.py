"""Reads a table whose rows are conversations or questions, with any number of images.

Each row gives an item with the last "question" and its "answers". Unless it is a plain question below one
image, the item also has all its "turns". "row" says where it stands, and "template" holds further arguments
of the chat template. For a model that takes one short question, each exchange is an item by itself instead.
An item of preferences has the chosen answer as its only one, and what `preferences.py` adds.
"""

import json
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from purestep.data.formats.conversation_entries import ImageSlot
from purestep.data.formats.entries import (
    FILE_COLUMNS,
    IMAGE_COLUMNS,
    Annotations,
    as_list,
    group_rows,
    text_of,
)
from purestep.data.formats.multiple_choice import format_pictured_options
from purestep.data.formats.preferences import PAIR_COLUMNS, separate_pair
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
from purestep.data.tables.csv_rows import parse_cell
from purestep.data.tables.plan import Plan
from purestep.data.tables.table import Table
from purestep.utils.errors import UserError, require

ANSWER_COLUMNS = {
    "question_id": ("question_id",),
    "answers": ("answers", "answer"),
    "type": ("answer_type",),
}
CONVERSATION_COLUMNS = ("conversations", "conversation", "messages", "texts")
_FILE_COLUMNS = (*FILE_COLUMNS, "images", "image_id")
QUESTION_COLUMNS = {
    **IMAGE_COLUMNS,
    "file": (*_FILE_COLUMNS, "id"),
    **ANSWER_COLUMNS,
    "question": ("question", "query", "prompt"),
}
# A conversation needs no image, so its column "id" names the question.
_CHAT_COLUMNS = {
    **IMAGE_COLUMNS,
    "file": _FILE_COLUMNS,
    **ANSWER_COLUMNS,
    "question_id": ("question_id", "id"),
    "system": ("system",),
    "tools": ("tools",),
    "template": ("chat_template_kwargs",),
}
_PROMPT_COLUMNS = {"question": ("prompt", "question", "query"), "completion": ("completion",)}
_VQA_ANNOTATORS = 10
_BLANK = "the question is blank."


def read_conversation_table(table: Table) -> Annotations:
    """Reads a `table` into an entry for each image. `join_images` then gives each conversation one entry."""
    plan = table.plan
    columns, required = _choose_columns(table)
    if "conversation" in columns and not plan.as_written:
        plan.add_note(
            "Each of the user's turns is a question by itself, without earlier turns or a system prompt."
        )

    def read_image_rows() -> Iterator[Row]:
        for where, row in table.rows({**columns, OTHER: ()}, required):
            if isinstance(row, UserError):
                yield where, row
                continue
            try:
                image_rows = _read_row(where, row, plan)
            except UserError as error:
                yield where, RowError(error, row)
                continue
            for image_row in image_rows:
                yield where, image_row

    return group_rows(table.format, read_image_rows(), lambda row: row["items"], plan)


def _choose_columns(table: Table) -> tuple[Columns, list[str]]:
    """Returns the columns of the table's layout, and the fields that each row needs."""
    settings = table.plan.settings
    if table.plan.reads_pairs:
        prompt_columns = (*_PROMPT_COLUMNS["question"], *CONVERSATION_COLUMNS[:2], "instruction")
        columns = {**_CHAT_COLUMNS, **PAIR_COLUMNS, "question": prompt_columns}
        return {name: names for name, names in columns.items() if name != "answers"}, list(PAIR_COLUMNS)
    in_one_column = {**_CHAT_COLUMNS, "conversation": CONVERSATION_COLUMNS}
    in_two_columns = {**_CHAT_COLUMNS, **_PROMPT_COLUMNS}
    if settings.columns_of("conversation"):
        return in_one_column, ["conversation"]
    prompt_row = _read_first_row(table, in_two_columns, "question")
    has_question = settings.columns_of("question") or "answers" in prompt_row or "completion" in prompt_row
    if not has_question and _read_first_row(table, in_one_column, "conversation"):
        return in_one_column, ["conversation"]
    if "completion" in prompt_row or holds_turns(decode_cell(prompt_row.get("question"))):
        return in_two_columns, ["question"]
    if table.plan.kind == "conversations":
        overrides = {"file": _FILE_COLUMNS, "question_id": _CHAT_COLUMNS["question_id"], "system": ()}
        return {**QUESTION_COLUMNS, **overrides}, ["question"]
    return {**QUESTION_COLUMNS, "system": ()}, ["file", "question"]


def _read_first_row(table: Table, columns: Columns, required_field: str) -> dict[str, Any]:
    """Returns the first row's fields, or none if it can't be read with these columns."""
    try:
        _, row = next(table.make_trial().rows(columns, [required_field]), ("", None))
    except UserError:
        return {}
    return row if isinstance(row, dict) else {}


def _read_row(where: str, row: dict[str, Any], plan: Plan) -> list[dict[str, Any]]:
    """Returns a row with "items" for each image, or a single one for a conversation without any."""
    rest_of_pair: dict[str, Any] = {}
    if plan.reads_pairs:
        row, rest_of_pair = separate_pair(row, plan)
    turns, is_chat = _read_turns(row)
    cell = row.get("file")
    if isinstance(cell, str):
        cell = parse_cell("options", cell)  # Like options, images may be written out as a list.
    images = [image for image in as_list(cell) if image not in (None, "")]
    if len(images) > 1 and not is_chat:
        turns[-1]["content"][-1]["text"] += format_pictured_options(row.get(OTHER, {}), plan)
    is_text_alone = plan.settings.columns_of("file") == []
    if not is_text_alone or count_images(turns):
        images = place_images(turns, images)
        _require_no_other_media(row.get(OTHER, {}), turns, bool(images))
    last_turn = turns[-1]
    if last_turn["role"] == "assistant":
        is_answer = is_trained(last_turn) and "tool_calls" not in last_turn
        row["answers"] = [text_of_turn(last_turn)] if is_answer else []
    question = text_of_turn(next(turn for turn in reversed(turns) if turn["role"] == "user"))
    require(question.strip() or is_chat or turns != [make_turn("user", question, len(images))], _BLANK)
    item = read_question(row | {"question": question}, plan, may_be_blank=True) | rest_of_pair

    if not plan.as_written:
        return [row | {"file": images, "items": _separate_questions(turns, item)}]
    item["row"] = where.replace(f"{plan.base_folder()}/", "", 1)
    if is_chat or turns != [make_turn("user", question, 1)]:
        item |= {"turns": turns, "is_chat": is_chat}
    if template := _read_template_arguments(row):
        item["template"] = template
    if len(images) == 1:
        return [row | {"file": images[0], "items": [item]}]
    names = images if images else [f"{where} {id(item)}"]  # A unique name keeps a text apart from all others.
    return [
        row | {"file": name, "id": "", "items": [ImageSlot(item, index, len(images))]}
        for index, name in enumerate(names)
    ]


def _require_no_other_media(columns: dict[str, Any], turns: list[Turn], has_images: bool) -> None:
    """Refuses a row with video or audio. Beside an image, such a column may say where a frame is from."""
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
    if is_chat:
        turns = parse_turns(stored)
    else:
        turns = [make_turn("user", text_of(stored, "question", as_written=True))]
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


def _read_template_arguments(row: dict[str, Any]) -> dict[str, Any]:
    tools = _parse_if_text(row.get("tools"))
    arguments = _parse_if_text(row.get("template"))
    require(not arguments or isinstance(arguments, dict), "its chat_template_kwargs should be an object.")
    all_arguments = {"tools": tools or None, **(arguments or {})}
    return {name: value for name, value in all_arguments.items() if value is not None}


def _parse_if_text(value: Any) -> Any:
    try:
        return json.loads(value) if value and isinstance(value, str) else value
    except ValueError as error:
        raise UserError(f"its tools or its chat_template_kwargs aren't JSON: {error}.") from None


def read_question(row: dict[str, Any], plan: Plan, may_be_blank: bool = False) -> dict[str, Any]:
    """Returns the item of a row's question: its "question" and "answers", and perhaps its "id" and "type".

    Args:
        row: the fields of `QUESTION_COLUMNS`.
        plan: says whether text keeps its white space.
        may_be_blank: whether the question may be blank, as where an image alone asks it.

    Raises:
        UserError: if the row is broken.
    """
    values = [] if row.get("answers") in (None, "") else as_list(row["answers"])
    is_one_value = plan.columns.get("answers") == ["answer"] and len(values) not in (0, 1, _VQA_ANNOTATORS)
    if is_one_value and all(type(value) in (int, float) for value in values):
        values = [json.dumps(values)]  # such as a box
    elif plan.kind == "conversations" and any(map(_is_structure, values)):
        values = [json.dumps(row["answers"], ensure_ascii=False)]
    answers = [value.get("answer") if isinstance(value, dict) else value for value in values]
    item: dict[str, Any] = {
        "question": text_of(row["question"], "question", as_written=plan.as_written),
        "answers": [
            text_of(answer, "answer", numbers=True, as_written=plan.as_written) for answer in answers
        ],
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


def _separate_questions(turns: list[Turn], last_item: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns an item for each exchange whose answer is trained on, and `last_item` if the user ends."""

    def put_on_one_line(turn: Turn) -> str:
        return text_of(" ".join(part.get("text", "") for part in turn["content"]), "turn")

    items = [
        {"question": put_on_one_line(turn), "answers": [put_on_one_line(reply)]}
        for turn, reply in pairwise(turns)
        if turn["role"] == "user" and is_trained(reply)
    ]
    if turns[-1]["role"] == "user":
        items.append(last_item | {"question": put_on_one_line(turns[-1])})
    require(all(item["question"] for item in items), _BLANK)
    return items
