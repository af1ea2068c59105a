"""Pairs a file of predictions with a file of references. Nothing is scored unless they cover the same ids."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from purestep.data.formats.conversations import ANSWER_COLUMNS, read_question
from purestep.data.formats.entries import (
    Annotations,
    Entry,
    bare_image_name,
    group_rows,
    strip_image_suffix,
    text_of,
)
from purestep.data.formats.question_formats import question_id
from purestep.data.formats.readers import read_annotations
from purestep.data.images.file_search import trailing_number
from purestep.data.tables.columns import object_rows
from purestep.data.tables.json_rows import json_items
from purestep.data.tables.plan import Plan
from purestep.data.tables.reading_settings import ReadingSettings
from purestep.data.tables.table import Table
from purestep.utils import archives
from purestep.utils.errors import UserError, join_some, list_some, require
from purestep.utils.tables import unescape_csv_cell

_PREDICTED_ANSWER_COLUMNS = {"question_id": ("question_id",), "answer": ("answer",)}


def holds_answers(predictions: Path, settings: ReadingSettings) -> bool:
    """Returns whether the file of `predictions`, in the `settings`' encoding, has answers to questions."""
    if not archives.is_file(predictions):
        return False
    return Table.read(predictions, _make_prediction_plan(settings)).has_fields(_PREDICTED_ANSWER_COLUMNS)


def pair_captions(
    predictions: Path, references: Path, subset: bool, settings: ReadingSettings
) -> tuple[list[str], list[Entry]]:
    """Returns the predicted captions, and for each the entry of its image among the references.

    Args:
        predictions: a file with one caption for each image, which it knows by its id or its name.
        references: a file or a folder of captions.
        subset: whether some images may lack a prediction.
        settings: how the references are read.

    Raises:
        UserError: if a prediction is missing, repeated or has no reference.
    """
    predicted = read_annotations("captions", predictions, _make_prediction_plan(settings))
    annotations = read_annotations("captions", references, Plan(settings))
    _require_settled(predicted.plan)
    _require_settled(annotations.plan)
    predicted_entries = predicted.all_entries() + predicted.unlisted
    reference_entries = annotations.all_entries()
    if predicted.format == "csv":
        for entry in predicted_entries:
            if isinstance(entry.id, str):
                entry.id = unescape_csv_cell(entry.id)
            entry.file = unescape_csv_cell(entry.file)
            entry.items = [unescape_csv_cell(caption) for caption in entry.items]
    for entry in reference_entries:
        entry.items = [caption for caption in entry.items if caption]

    find_reference = _make_reference_finder(reference_entries)
    ids, captions, indices = [], [], []
    for entry in predicted_entries:
        index = find_reference(str(entry.id))
        if index is None:
            index = find_reference(entry.file)
        for caption in entry.items:
            ids.append(entry.id)
            captions.append(caption)
            indices.append(index)
    matches = [reference_entries[index] for index in indices if index is not None]
    blank = [entry.id for entry in matches if not entry.items]
    require(not blank, f"{references} has only blank captions for {join_some(blank)}.")
    # An image without references needs no prediction, so it gets a split in which nothing is predicted.
    expected = [(entry.id, entry.split if entry.items else "none") for entry in reference_entries]
    _require_one_prediction_each(ids, indices, expected, predictions, subset)
    return captions, matches


def _make_reference_finder(entries: list[Entry]) -> Callable[[str], int | None]:
    """Returns a function that gives the index of the entry with some id, name or number, if there is one."""
    bare_names = [bare_image_name(entry.file) for entry in entries]
    by_id = _index_unique_names([str(entry.id) for entry in entries])
    by_path = _index_unique_names([strip_image_suffix(entry.file) for entry in entries])
    by_bare_name = _index_unique_names(bare_names)
    by_number = _index_unique_names([trailing_number(name) for name in bare_names])

    def find_reference(name: str) -> int | None:
        if name in by_id:
            return by_id[name]
        index = by_path.get(strip_image_suffix(name))
        if index is None:
            index = by_bare_name.get(bare_image_name(name))
        if index is None:
            index = by_number.get(name)
        if index is None or "/" not in name or "/" not in entries[index].file:
            return index
        # A file of the same name in another folder is another image.
        return index if name.split("/")[-2] == entries[index].file.split("/")[-2] else None

    return find_reference


def pair_answers(
    predictions: Path, references: Path, subset: bool, settings: ReadingSettings
) -> tuple[list[str], list[dict[str, Any]]]:
    """Returns the predicted answers, and for each the item of its question among the references.

    Args:
        predictions: a file with a question_id and an answer in each row.
        references: questions or conversations with their answers, or VQA v2's annotations alone.
        subset: whether some questions may lack a prediction.
        settings: how the references are read.

    Raises:
        UserError: if a prediction is missing, repeated or has no reference.
    """
    table = Table.read(predictions, _make_prediction_plan(settings))
    ids, answers = [], []
    for where, row in table.rows(_PREDICTED_ANSWER_COLUMNS, list(_PREDICTED_ANSWER_COLUMNS)):
        try:
            if isinstance(row, UserError):
                raise row
            ids.append(text_of(row["question_id"], "question_id", numbers=True))
            answers.append(text_of(row["answer"], "answer", numbers=True, as_written=True))
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
    if table.format == "csv":
        ids = [unescape_csv_cell(name) for name in ids]
        answers = [unescape_csv_cell(answer) for answer in answers]

    plan = Plan(settings, as_written=True)
    items = [item for item in _read_references(references, plan, ids[0] if ids else None) if item["answers"]]
    _require_settled(table.plan)
    _require_settled(plan)
    require(items, f"{references} holds no answers to score against.")
    by_id = _index_unique_names([str(item["id"]) for item in items])
    expected = [(item["id"], item["split"]) for item in items]
    _require_one_prediction_each(ids, [by_id.get(name) for name in ids], expected, predictions, subset)
    return answers, [items[by_id[name]] for name in ids]


def _read_references(path: Path, plan: Plan, predicted_id: str | None) -> list[dict[str, Any]]:
    """Returns the items of any file of questions or conversations, or of VQA v2's annotations alone.

    A column "id" may name the image or the question. The id of any prediction tells which.
    """
    is_json = archives.is_file(path) and ".json" in path.suffixes
    document = Table.read(path, plan.make_trial()).document if is_json else None
    if isinstance(document, dict) and "annotations" in document:
        objects = json_items(document["annotations"], f"{path}: annotations")
        rows = object_rows(objects, {**ANSWER_COLUMNS, "file": ("question_id",)}, ("question_id", "answers"))
        annotations = group_rows("vqa v2", rows, lambda row: [read_question({"question": "?"} | row, plan)])
        return _list_items(annotations)

    readings, errors = [], []
    for kind in ("questions", "conversations"):
        trial = plan.make_trial()
        try:
            items = _list_items(read_annotations(kind, path, trial))
        except UserError as error:
            errors.append(error)
            continue
        if any(str(item["id"]) == predicted_id for item in items):
            plan.adopt(trial)
            return items
        readings.append((trial, items))
    if not readings:
        raise errors[-1]
    trial, items = readings[0]
    plan.adopt(trial)
    return items


def _list_items(annotations: Annotations) -> list[dict[str, Any]]:
    return [
        {"id": question_id(entry.id, index, item), "split": entry.split} | item
        for entry in annotations.all_entries()
        for index, item in enumerate(entry.items)
    ]


def _make_prediction_plan(settings: ReadingSettings) -> Plan:
    """Returns a plan with the encoding alone, since all other settings describe the references."""
    return Plan(ReadingSettings(encoding=settings.encoding))


def _require_settled(plan: Plan) -> None:
    for note in plan.notes:
        logging.getLogger("purestep").info(note)
    plan.require_settled()


def _index_unique_names(names: Sequence[str | None]) -> dict[str | None, int]:
    counts = Counter(names)
    return {name: index for index, name in enumerate(names) if counts[name] == 1}


def _require_one_prediction_each(
    ids: Sequence[object],
    indices: Sequence[int | None],
    references: Sequence[tuple[object, str | None]],
    predictions: Path,
    subset: bool,
) -> None:
    """Raises a `UserError` unless the predictions match the references one to one.

    Args:
        ids: each prediction's id.
        indices: the index of each prediction's reference, or None if it has none.
        references: each reference's id and split. Only splits that have some prediction need them all.
        predictions: their file, for the message.
        subset: whether references may lack a prediction.
    """
    counts = Counter(index for index in indices if index is not None)
    predicted_splits = {references[index][1] for index in counts}
    missing = []
    if not subset:
        for index, (name, split) in enumerate(references):
            if split in predicted_splits and index not in counts:
                missing.append(name)
    problems = {
        "missing": missing,
        "extra, with no reference": [name for name, index in zip(ids, indices, strict=True) if index is None],
        "repeated": [references[index][0] for index, count in counts.items() if count > 1],
    }
    lines = [f"{len(names)} {what}: {join_some(names, 10)}" for what, names in problems.items() if names]
    advice = "\nTo score without the missing ones, give --subset." if missing else ""
    require(not lines, f"The ids of {predictions} aren't those of the references:{list_some(lines)}{advice}")
    require(ids, f"{predictions} holds no predictions.")
