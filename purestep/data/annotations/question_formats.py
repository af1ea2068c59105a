"""Reads questions about images: VQA v2, tables of image, question and answer, and conversations.

An item has "question", "answers" (none in a split without labels), and perhaps "id" and "type".
"""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from purestep.base import archives
from purestep.base.errors import UserError, require, some
from purestep.data.annotations.choices import resolve_choices
from purestep.data.annotations.choosing import annotation_files, joined, read_by_split
from purestep.data.annotations.conversations import exchanges, images_in, without_placeholder
from purestep.data.annotations.entries import IMAGE_COLUMNS, SPLITS, Annotations, as_list, grouped, text_of
from purestep.data.annotations.formats import read_annotations
from purestep.data.reading.columns import OTHER, Row, object_rows
from purestep.data.reading.plan import Plan
from purestep.data.reading.tables import Table, json_items

_ANSWER_COLUMNS = {
    "question_id": ("question_id",),
    "answers": ("answers", "answer"),
    "type": ("answer_type",),
}
_FILE = (*IMAGE_COLUMNS["file"][:-2], "images", "image_id")
_COLUMNS = {
    **IMAGE_COLUMNS, "file": (*_FILE, "id"), **_ANSWER_COLUMNS, "question": ("question", "query", "prompt"),
}  # fmt: skip
_CONVERSATION = {"conversation": ("conversations", "conversation", "messages", "texts")}


def read_questions(path: Path, plan: Plan) -> Annotations:
    """Of VQA v2, `path` is the folder or either file of a pair. The other is found by its name."""
    files = annotation_files(path, plan) if archives.is_dir(path) and not plan.stated.files else []
    official = [
        f for f in files if re.search(r"questions.*\.json(\.gz)?$", f.name) and "test-dev" not in f.name
    ]
    if len(official) > 1:
        splits = [plan.stated.split_in_name(file.name) for file in official]
        annotations = joined([_read_table(Table.read(file, plan)) for file in official], splits, plan)
    else:
        annotations = read_by_split(official[0] if official else path, _read_table, "question|qa|data", plan)
    resolve_choices(annotations, plan)
    if plan.stated.split_by == "row":
        _number_across_splits(annotations)
    return annotations


def read_answers(path: Path, plan: Plan) -> list[dict[str, Any]]:
    """The items of any file of questions, or of VQA v2 annotations alone."""
    is_json = archives.is_file(path) and ".json" in path.suffixes
    document = Table.read(path, plan.trial()).document if is_json else None
    if isinstance(document, dict) and "annotations" in document:
        items = json_items(document["annotations"], f"{path}: annotations")
        rows = object_rows(items, {**_ANSWER_COLUMNS, "file": ("question_id",)}, ("question_id", "answers"))
        annotations = grouped("vqa v2", rows, lambda row: _question({"question": "?"} | row))
    else:
        annotations = read_annotations("questions", path, plan)
    return [
        {"id": question_id(entry.id, index, item), "split": entry.split} | item
        for entry in annotations.all_entries()
        for index, item in enumerate(entry.items)
    ]


def question_id(image_id: int | str, index: int, item: dict[str, Any]) -> int | str:
    """Without an id of its own, a question is known by its index among those about its image."""
    return item.get("id", f"{image_id}#{index}")


def _question(row: dict[str, Any]) -> list[Any]:
    given = [] if row.get("answers") in (None, "") else as_list(row["answers"])
    answers = (answer.get("answer") if isinstance(answer, dict) else answer for answer in given)
    item: dict[str, Any] = {
        "question": text_of(row["question"], "question"),
        "answers": [text_of(answer, "answer", numbers=True) for answer in answers],
    }
    require(item["question"], "the question is blank.")
    if row.get("question_id") not in (None, ""):
        require(type(row["question_id"]) in (str, int), "the question_id should be a number or text.")
        item["id"] = row["question_id"]
    if row.get("type"):
        item["type"] = text_of(row["type"], "answer_type")
    return [item]


def _number_across_splits(annotations: Annotations) -> None:
    """Or an image's first question in train and its first in test would have one id."""
    counts: Counter[int | str] = Counter()
    for entry in sorted(annotations.entries, key=lambda entry: (*SPLITS, None).index(entry.split)):
        for item in entry.items:
            item["id"] = question_id(entry.id, counts[entry.id], item)
            counts[entry.id] += 1


def _read_table(table: Table) -> Annotations:
    document, plan = table.document, table.plan
    if isinstance(document, dict) and document.keys() & {"questions", "annotations"}:
        return grouped("vqa v2", _official_rows(table.path, document, plan), _question, plan)
    if plan.stated.columns_of("conversation") or (
        table.has(_CONVERSATION) and not table.has({"question": _COLUMNS["question"]})
    ):
        return _read_conversations(table)

    def question(row: dict[str, Any]) -> list[Any]:
        if isinstance(row["question"], list):  # TRL's prompts are conversations of one turn.
            row["question"] = exchanges(row["question"])[-1][0]
        elif isinstance(row["question"], str) and "<" in row["question"]:
            row["question"] = without_placeholder(row["question"])
        return _question(row)

    return grouped(table.format, table.rows(_COLUMNS | {OTHER: ()}, ("file", "question")), question, plan)


def _read_conversations(table: Table) -> Annotations:
    def questions(row: dict[str, Any]) -> list[Any]:
        pairs = exchanges(row["conversation"])
        row["file"] = row.get("file") or images_in(row["conversation"])
        return [item for text, answers in pairs for item in _question({"question": text, "answers": answers})]

    columns = {**IMAGE_COLUMNS, "file": _FILE, **_CONVERSATION, OTHER: ()}
    table.plan.note(
        "Each of the user's turns is a question by itself, without earlier turns or a system prompt."
    )
    return grouped(table.format, table.rows(columns, ["conversation"]), questions, table.plan)


def _official_rows(path: Path, document: dict[str, Any], plan: Plan) -> Iterator[Row]:
    own, other = ("questions", "annotations") if "questions" in document else ("annotations", "questions")
    if other not in document and (partner := _partner(path, other, plan)):
        content = Table.read(partner, plan).document
        require(isinstance(content, dict) and other in content, f"{partner} has no {other!r}.")
        document = document | {other: content[other]}
    require("questions" in document, f"{path} has {own}, but no file of their questions lies beside it.")
    if "test-dev" in path.name:
        plan.warnings.append(
            "VQA's server wants an answer to every test question, also for test-dev. For a submission, "
            f"evaluate on the file of test2015, and not on {path.name}."
        )
    answers = {}
    items = json_items(document.get("annotations", []), f"{path}: annotations")
    for where, row in object_rows(items, _ANSWER_COLUMNS, ("question_id", "answers")):
        if isinstance(row, UserError):
            yield where, row
        else:
            answers[str(row["question_id"])] = row
    # Some copies of VQA v2 give each question a "split", which would part those about one image.
    columns = {name: known for name, known in _COLUMNS.items() if name != "split" or not answers}
    items = json_items(document["questions"], f"{path}: questions")
    for where, row in object_rows(items, columns, ("file", "question", "question_id"), plan, path):
        if isinstance(row, dict) and answers:
            found = answers.get(str(row["question_id"]))
            row = found | row if found else UserError(f"question {row['question_id']} has no annotation.")
        yield where, row


def _partner(path: Path, kind: str, plan: Plan) -> Path | None:
    split_in_name = plan.stated.split_in_name
    found = [
        file
        for file in annotation_files(path.parent, plan)
        if kind in file.name and split_in_name(file.name) == split_in_name(path.name)
    ]
    require(len(found) < 2, f"Several files could hold the {kind} for {path}: {some(found)}.")
    return found[0] if found else None
