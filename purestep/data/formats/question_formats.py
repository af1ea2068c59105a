"""Reads questions about images: VQA v2, tables of image, question and answer, and conversations.

An item has "question", "answers" (none in a split without labels), and perhaps "id", "type" and "options".
`conversations` describes what else it may have.
"""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from purestep.data.formats.annotation_files import annotation_files, joined, read_by_split
from purestep.data.formats.bad_answers import leave_out_bad_answers
from purestep.data.formats.caption_formats import read_caption_files, read_text_files
from purestep.data.formats.conversation_entries import doubt_lost_images, join_images, name_texts
from purestep.data.formats.conversations import (
    ANSWER_COLUMNS,
    QUESTION_COLUMNS,
    read_question,
    read_rows,
)
from purestep.data.formats.entries import SPLITS, Annotations, grouped
from purestep.data.formats.image_column import prepare_table
from purestep.data.formats.multiple_choice import resolve_choices
from purestep.data.formats.readers import read_annotations
from purestep.data.tables.columns import Row, RowError, object_rows, plain_name
from purestep.data.tables.plan import Plan
from purestep.data.tables.table import Table, json_items
from purestep.utils import archives
from purestep.utils.errors import UserError, require, some

CAPTION_PROMPT = "Describe this image in one short sentence."
_OTHER_ANSWER_COLUMNS = ("answers", "answer", "label", "labels", "response", "output", "target", "solution")


def read_conversations(path: Path, plan: Plan) -> Annotations:
    """Reads conversations or questions, with or without images. Captions become answers to one prompt."""
    attempt = plan.trial()
    try:
        annotations = read_questions(path, attempt)
    except UserError as error:
        attempt = plan.trial()
        try:
            annotations = read_text_files(path, attempt) or read_caption_files(path, attempt)
        except UserError:
            raise error from None
        if (question := find_question_columns(attempt)) and not plan.stated.columns_of("caption"):
            caption = attempt.columns["caption"][0]
            attempt.doubt(
                f"{path} could hold questions with answers, or captions.",
                [question, f"--columns=caption={caption}"],
            )
        attempt.note(f"The captions are the answers to the prompt {CAPTION_PROMPT!r}.")
        for entry in annotations.entries:
            captions = list(filter(None, entry.items))
            has_item = captions or annotations.is_unlabelled
            entry.items = [{"question": CAPTION_PROMPT, "answers": captions}] if has_item else []
            entry.columns = entry.columns[: len(entry.items)]
    vars(plan).update(vars(attempt))
    return annotations


def find_question_columns(plan: Plan) -> str | None:
    """Returns the flag that reads a table as questions, if a column asks and another could answer."""
    rows = plan.first_rows
    names = {plain_name(name): name for row in rows for name in row}
    answer = next((names[name] for name in _OTHER_ANSWER_COLUMNS if name in names), None)
    for plain, name in names.items():
        asking = sum(
            str(row.get(name)).rstrip().endswith(("?", "\N{FULLWIDTH QUESTION MARK}")) for row in rows
        )
        if answer not in (None, name) and (plain in QUESTION_COLUMNS["question"] or 2 * asking > len(rows)):
            return f"--columns=question={name},answer={answer}"
    return None


def read_questions(path: Path, plan: Plan) -> Annotations:
    """Of VQA v2, `path` is the folder or either file of a pair. The other is found by its name."""
    files = annotation_files(path, plan) if archives.is_dir(path) and not plan.stated.files else []
    official = [
        f for f in files if re.search(r"questions.*\.json(\.gz)?$", f.name) and "test-dev" not in f.name
    ]
    if len(official) > 1:
        splits = [plan.stated.split_in_name(file.name) for file in official]
        annotations = joined(
            [_read_table(prepare_table(Table.read(x, plan))) for x in official], splits, plan
        )
    else:
        annotations = read_by_split(official[0] if official else path, _read_table, "question|qa|data", plan)
    join_images(annotations)
    doubt_lost_images(annotations, plan)
    leave_out_bad_answers(annotations, plan)
    resolve_choices(annotations, plan)
    name_texts(annotations)
    _drop_repeated_ids(annotations, plan)
    if plan.stated.split_by == "row":
        _number_across_splits(annotations)
    return annotations


def read_answers(path: Path, plan: Plan, predicted_id: str | None = None) -> list[dict[str, Any]]:
    """Returns the items of any file of questions or conversations, or of VQA v2 annotations alone.

    A column "id" may name the image or the question. The id of any prediction tells which.
    """
    is_json = archives.is_file(path) and ".json" in path.suffixes
    document = Table.read(path, plan.trial()).document if is_json else None
    if isinstance(document, dict) and "annotations" in document:
        items = json_items(document["annotations"], f"{path}: annotations")
        rows = object_rows(items, {**ANSWER_COLUMNS, "file": ("question_id",)}, ("question_id", "answers"))
        return _list_items(
            grouped("vqa v2", rows, lambda row: [read_question({"question": "?"} | row, plan)])
        )

    chosen, errors = None, []
    for kind in ("questions", "conversations"):
        try:
            known = _list_items(read_annotations(kind, path, attempt := plan.trial()))
        except UserError as error:
            errors.append(error)
            continue
        has_predicted_id = any(str(item["id"]) == predicted_id for item in known)
        if chosen is None or has_predicted_id:
            chosen = attempt, known
        if has_predicted_id:
            break
    if chosen is None:
        raise errors[-1]
    attempt, known = chosen
    vars(plan).update(vars(attempt))
    return known


def _list_items(annotations: Annotations) -> list[dict[str, Any]]:
    return [
        {"id": question_id(entry.id, index, item), "split": entry.split} | item
        for entry in annotations.all_entries()
        for index, item in enumerate(entry.items)
    ]


def question_id(image_id: int | str, index: int, item: dict[str, Any]) -> int | str:
    """Without an id of its own, a question is known by its index among those about its image."""
    return item.get("id", f"{image_id}#{index}")


def _drop_repeated_ids(annotations: Annotations, plan: Plan) -> None:
    """Predictions are matched with their questions by id, so within a split no two may share one."""
    items = [(entry.split, item) for entry in annotations.entries for item in entry.items if "id" in item]
    times = Counter((split, str(item["id"])) for split, item in items)
    if repeated := [name for (_, name), count in times.items() if count > 1]:
        plan.note(
            f"Ids such as {repeated[0]} are repeated, so each question is known as IMAGE#NUMBER instead."
        )
        for _, item in items:
            del item["id"]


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
        return grouped(
            "vqa v2", _official_rows(table.path, document, plan), lambda row: [read_question(row, plan)], plan
        )
    return read_rows(table)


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
    answers, asked = {}, set()
    items = json_items(document.get("annotations", []), f"{path}: annotations")
    for where, row in object_rows(items, ANSWER_COLUMNS, ("question_id", "answers")):
        if isinstance(row, UserError):
            yield where, row
        else:
            answers[str(row["question_id"])] = row
    # Some copies of VQA v2 give each question a "split", which would part those about one image.
    columns = {name: known for name, known in QUESTION_COLUMNS.items() if name != "split" or not answers}
    items = json_items(document["questions"], f"{path}: questions")
    for where, row in object_rows(items, columns, ("file", "question", "question_id"), plan, path):
        if isinstance(row, dict) and answers:
            found = answers.get(str(row["question_id"]))
            asked.add(str(row["question_id"]))
            row = found | row if found else RowError(f"question {row['question_id']} has no annotation.", row)
        yield where, row
    unasked, split = sorted(answers.keys() - asked), plan.stated.split_in_name(path.name)
    if split in ("val", "test"):
        for name in unasked:
            yield str(path), RowError(f"it lacks question {name}, which has an annotation.", {"split": split})
    elif unasked:
        plan.warnings.append(f"{len(unasked):,} annotation(s) have no question in {path}, and aren't used.")


def _partner(path: Path, kind: str, plan: Plan) -> Path | None:
    split_in_name = plan.stated.split_in_name
    found = [
        file
        for file in annotation_files(path.parent, plan)
        if kind in file.name and split_in_name(file.name) == split_in_name(path.name)
    ]
    require(len(found) < 2, f"Several files could hold the {kind} for {path}: {some(found)}.")
    return found[0] if found else None
