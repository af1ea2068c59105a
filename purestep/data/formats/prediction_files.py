"""Pairs a file of predictions with a file of references. Nothing is scored unless they cover the same ids."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from purestep.data.formats.entries import Entry, stem, text_of
from purestep.data.formats.question_formats import read_answers
from purestep.data.formats.readers import read_annotations
from purestep.data.images.finding import trailing_number
from purestep.data.tables.plan import Plan
from purestep.data.tables.reading_settings import ReadingSettings
from purestep.data.tables.table import Table
from purestep.utils import archives
from purestep.utils.errors import UserError, listed, require, some
from purestep.utils.tables import unguarded

_ANSWER_COLUMNS = {"question_id": ("question_id",), "answer": ("answer",)}


def holds_answers(predictions: Path, stated: ReadingSettings) -> bool:
    return archives.is_file(predictions) and Table.read(predictions, _of_predictions(stated)).has(
        _ANSWER_COLUMNS
    )


def _of_predictions(stated: ReadingSettings) -> Plan:
    """What is stated describes the references. Only the encoding counts for both files."""
    return Plan(ReadingSettings(encoding=stated.encoding))


def paired_captions(
    predictions: Path, references: Path, subset: bool, stated: ReadingSettings
) -> tuple[list[str], list[Entry]]:
    """Each image's caption, and its entry among the references. An image is known by its id or its name."""
    given = read_annotations("captions", predictions, _of_predictions(stated))
    source = read_annotations("captions", references, Plan(stated))
    for plan in (given.plan, source.plan):
        _settle(plan)
    predicted, known = given.all_entries() + given.unlisted, source.all_entries()
    for entry in predicted if given.format == "csv" else ():
        entry.id = unguarded(entry.id) if isinstance(entry.id, str) else entry.id
        entry.file, entry.items = unguarded(entry.file), list(map(unguarded, entry.items))
    for entry in known:
        entry.items = list(filter(None, entry.items))
    bases = [stem(entry.file.rpartition("/")[2]) for entry in known]
    by_id = _unique_places([str(entry.id) for entry in known])
    by_file = _unique_places([stem(entry.file) for entry in known])
    by_base, by_number = _unique_places(bases), _unique_places(list(map(trailing_number, bases)))

    def index_of(name: str) -> int | None:
        base = stem(name.rpartition("/")[2])
        found = (by_id.get(name), by_file.get(stem(name)), by_base.get(base), by_number.get(name))
        index = next((index for index in found if index is not None), None)
        if index is None or name in by_id or "/" not in name or "/" not in known[index].file:
            return index
        # A file of the same name in another folder is another image.
        return index if name.split("/")[-2] == known[index].file.split("/")[-2] else None

    rows = [(entry, caption) for entry in predicted for caption in entry.items]
    indices = [index_of(str(entry.id)) for entry, _ in rows]
    indices = [
        index_of(e.file) if index is None else index for (e, _), index in zip(rows, indices, strict=True)
    ]
    # An image without references needs no prediction.
    expected = [(entry.id, entry.split if entry.items else "none") for entry in known]
    blank = [known[index].id for index in indices if index is not None and not known[index].items]
    require(not blank, f"{references} has only blank captions for {some(blank)}.")
    matched = _one_each([entry.id for entry, _ in rows], indices, expected, predictions, subset)
    return [caption for _, caption in rows], [known[index] for index in matched]


def paired_answers(
    predictions: Path, references: Path, subset: bool, stated: ReadingSettings
) -> tuple[list[str], list[dict[str, Any]]]:
    """Each question's answer, and its item among the references."""
    table, ids, answers = Table.read(predictions, _of_predictions(stated)), [], []
    as_given = unguarded if table.format == "csv" else str
    for where, row in table.rows(_ANSWER_COLUMNS, list(_ANSWER_COLUMNS)):
        try:
            if isinstance(row, UserError):
                raise row
            ids.append(as_given(text_of(row["question_id"], "question_id", numbers=True)))
            answers.append(as_given(text_of(row["answer"], "answer", numbers=True, as_written=True)))
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
    plan = Plan(stated, as_written=True)
    known = [item for item in read_answers(references, plan, next(iter(ids), None)) if item["answers"]]
    for each in (table.plan, plan):
        _settle(each)
    require(known, f"{references} holds no answers to score against.")
    by_id = _unique_places([str(item["id"]) for item in known])
    matched = _one_each(
        ids, list(map(by_id.get, ids)), [(x["id"], x["split"]) for x in known], predictions, subset
    )
    return answers, [known[index] for index in matched]


def _settle(plan: Plan) -> None:
    for note in plan.notes:
        logging.getLogger("purestep").info(note)
    plan.require_settled()


def _unique_places(names: Sequence[str | None]) -> dict[str | None, int]:
    times = Counter(names)
    return {name: index for index, name in enumerate(names) if times[name] == 1}


def _one_each(
    ids: Sequence[object],
    indices: Sequence[int | None],
    known: Sequence[tuple[object, str | None]],
    predictions: Path,
    subset: bool,
) -> list[int]:
    """Each prediction's index among the `known` ids and splits.

    Every reference needs a prediction, unless a `subset` is allowed or the predictions are for other splits.
    """
    times = Counter(index for index in indices if index is not None)
    splits = {known[index][1] for index in times}
    problems = {
        "missing": []
        if subset
        else [name for index, (name, split) in enumerate(known) if split in splits and index not in times],
        "extra, with no reference": [name for name, index in zip(ids, indices, strict=True) if index is None],
        "repeated": [known[index][0] for index, count in times.items() if count > 1],
    }
    lines = [f"{len(names)} {what}: {some(names, 10)}" for what, names in problems.items() if names]
    advice = "\nTo score without the missing ones, give --subset." * bool(problems["missing"])
    require(not lines, f"The ids of {predictions} aren't those of the references:{listed(lines)}{advice}")
    require(ids, f"{predictions} holds no predictions.")
    return [index for index in indices if index is not None]
