"""Pairs a file of predictions with a file of references. Nothing is scored unless they cover the same ids."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from purestep.core.errors import listed, require, some
from purestep.data.caption_formats import read_captions
from purestep.data.entries import grouped, stem, text_of
from purestep.data.images import trailing_number
from purestep.data.question_formats import read_answers
from purestep.data.tables import Table

_ANSWER_COLUMNS = {"file": ("question_id",), "answer": ("answer",)}


def holds_answers(predictions: Path) -> bool:
    return predictions.is_file() and Table.read(predictions).has(_ANSWER_COLUMNS)


def paired_captions(predictions: Path, references: Path, subset: bool) -> tuple[list[str], list[list[str]]]:
    """Each image's caption and its references. An image is known by its id or by its file's name."""
    given, known = read_captions(predictions), read_captions(references).whole()
    predicted = given.whole() + given.unlisted
    bases = [stem(entry.file.rpartition("/")[2]) for entry in known]
    by_id = _unique_places([str(entry.id) for entry in known])
    by_file = _unique_places([stem(entry.file) for entry in known])
    by_base, by_number = _unique_places(bases), _unique_places(list(map(trailing_number, bases)))

    def place_of(name: str) -> int | None:
        base = stem(name.rpartition("/")[2])
        found = (by_id.get(name), by_file.get(stem(name)), by_base.get(base), by_number.get(name))
        place = next((place for place in found if place is not None), None)
        if place is None or name in by_id or "/" not in name or "/" not in known[place].file:
            return place
        # A file of the same name in another folder is another image.
        return place if name.split("/")[-2] == known[place].file.split("/")[-2] else None

    rows = [(entry, caption) for entry in predicted for caption in entry.items]
    places = [place_of(str(e.id)) if place_of(str(e.id)) is not None else place_of(e.file) for e, _ in rows]
    matched = _one_each(
        [e.id for e, _ in rows], places, [(e.id, e.split) for e in known], predictions, subset
    )
    texts = [list(filter(None, known[place].items)) for place in matched]
    blank = [known[place].id for place, own in zip(matched, texts, strict=True) if not own]
    require(not blank, f"{references} has only blank captions for {some(blank)}.")
    return [caption for _, caption in rows], texts


def paired_answers(
    predictions: Path, references: Path, subset: bool
) -> tuple[list[str], list[dict[str, Any]]]:
    """Each question's answer, and its item among the references."""
    table = Table.read(predictions).rows(_ANSWER_COLUMNS, list(_ANSWER_COLUMNS))
    predicted = grouped(
        "answers", table, lambda row: [text_of(row["answer"], "answer", numbers=True)]
    ).whole()
    known = [item for item in read_answers(references) if item["answers"]]
    require(known, f"{references} holds no answers to score against.")
    by_id = _unique_places([str(item["id"]) for item in known])
    rows = [(entry.file, answer) for entry in predicted for answer in entry.items]
    ids = [name for name, _ in rows]
    matched = _one_each(
        ids, list(map(by_id.get, ids)), [(x["id"], x["split"]) for x in known], predictions, subset
    )
    return [answer for _, answer in rows], [known[place] for place in matched]


def _unique_places(names: Sequence[str | None]) -> dict[str | None, int]:
    times = Counter(names)
    return {name: place for place, name in enumerate(names) if times[name] == 1}


def _one_each(
    ids: Sequence[object],
    places: Sequence[int | None],
    known: Sequence[tuple[object, str | None]],
    predictions: Path,
    subset: bool,
) -> list[int]:
    """Each prediction's place among the `known` ids and splits.

    Every reference needs a prediction, unless a `subset` is allowed or the predictions are for other splits.
    """
    times = Counter(place for place in places if place is not None)
    splits = {known[place][1] for place in times}
    problems = {
        "missing": []
        if subset
        else [name for place, (name, split) in enumerate(known) if split in splits and place not in times],
        "extra, with no reference": [name for name, place in zip(ids, places, strict=True) if place is None],
        "repeated": [known[place][0] for place, count in times.items() if count > 1],
    }
    lines = [f"{len(names)} {what}: {some(names, 10)}" for what, names in problems.items() if names]
    advice = "\nTo score without the missing ones, give --subset." * bool(problems["missing"])
    require(not lines, f"The ids of {predictions} aren't those of the references:{listed(lines)}{advice}")
    require(ids, f"{predictions} holds no predictions.")
    return [place for place in places if place is not None]
