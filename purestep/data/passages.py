"""Questions on passages of text: the files that hold them, divided into splits."""

import hashlib
import logging
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from purestep.base import archives
from purestep.base.errors import UserError, require, some
from purestep.base.files import cache_dir
from purestep.base.strings import Strings
from purestep.data.annotations.choosing import annotation_files, stated_files
from purestep.data.annotations.entries import FILE_COLUMNS
from purestep.data.reading.plan import Plan, describe
from purestep.data.reading.stated import SPLITS, Stated
from purestep.data.reading.tables import Table
from purestep.data.scenes.passages import passage_row
from purestep.data.splits import Data
from purestep.data.text.gaps import generated_files
from purestep.data.text.spans import Question, question_of, question_rows

log = logging.getLogger("purestep")

# A question's split if one is named, and the epoch whose file holds it, counted from 0.
_Place = tuple[str | None, int]
_SUFFIXES = {"json", "jsonl", "csv", "tsv", "xlsx", "parquet"}
_TELLING_ROWS = 100
_IMAGE_COLUMNS = (*FILE_COLUMNS, "images", "image_id")


@dataclass(frozen=True)
class Passages:
    """Each split's packed questions: for train in one part per epoch file, and otherwise in one part."""

    splits: dict[str, list[Strings]]
    plan: dict[str, Any] | None = None


def read_passages(path: Path | None, data: Data, whole: bool = False) -> Passages:
    """The splits that aren't empty, or the `whole` as one named "all". Without a path, the built-in data."""
    if path is None:
        require(not whole, "The split 'all' needs --data.")
        return Passages(
            {
                name: [Strings(question_of(passage_row(name, n))[0].packed() for n in range(size))]
                for name, size in zip(SPLITS, data.scenes, strict=True)
                if size
            }
        )
    require(path.exists(), f"{path} doesn't exist.")
    plan = Plan(data.stated(), "questions", path)
    placed, broken = placed_questions(plan)
    data.skip_or_refuse(broken, f"row(s) of {path}")
    require(placed, f"{path} holds no questions.")
    if not whole:
        placed = with_held_out(placed, plan, data)
    log.info(describe(plan.summary()))
    plan.require_settled()
    parts: dict[str, dict[int, list[str]]] = {}
    for (split, epoch), question in placed:
        name = "all" if whole else str(split)
        parts.setdefault(name, {}).setdefault(epoch * (name == "train"), []).append(question.packed())
    return Passages({name: list(map(Strings, own.values())) for name, own in parts.items()}, plan.summary())


def holds_passages(path: Path, stated: Stated) -> bool:
    """Whether one of the first rows has a question and a context, and none names an image."""
    plan = Plan(stated, path=path)
    with suppress(UserError):
        file = next(iter(_files(path, plan)))
        if _SUFFIXES.intersection(file.name.lower().split(".")[1:]):  # An archive may be huge.
            rows = islice(question_rows(_table(file, plan), {"file": _IMAGE_COLUMNS}), _TELLING_ROWS)
            whole = [row for _, row in rows if isinstance(row, dict)]
            return bool(whole) and not any("file" in row for row in whole)
    return False


def _files(path: Path, plan: Plan) -> dict[Path, _Place]:
    stated = plan.stated
    if not path.is_dir():
        return {path: (None, 0)}
    if not stated.files and (generated := generated_files(path)):
        plan.splits_from.append("the names of the files")
        return {file: (split, n) for split, own in generated.items() for n, file in enumerate(own)}
    tables = [file for file in annotation_files(path, plan) if file.suffix.lower() != ".txt"]
    present = [*tables, *sorted(path.glob("*.parquet")), *sorted(path.glob("*/*.parquet"))]
    files = stated_files(path, plan) if stated.files else present
    require(files, f"{path} holds no JSON, JSONL, CSV, Excel or Parquet file.")
    named = {file: stated.split_in_name(plan.name(file)) if len(files) > 1 else None for file in files}
    if any(named.values()) and not stated.files:
        named = {file: split for file, split in named.items() if split}
    plan.splits_from += ["the names of the files"] * any(named.values())
    plan.pass_over(file for file in present if file not in named)
    return {file: (split, 0) for file, split in named.items()}


def _table(file: Path, plan: Plan) -> Table:
    if file.suffix.lower() != ".parquet" or not archives.is_file(file):
        return Table.read(file, plan)
    from purestep.data.containers.arrow_files import parquet_rows  # pyarrow is slow to import.

    plan.files[file], plan.format = "", "parquet"
    return Table(file, "parquet", plan, objects=partial(parquet_rows, file, file.name, cache_dir()))


def placed_questions(plan: Plan) -> tuple[list[tuple[_Place, Question]], list[str]]:
    """The questions at the plan's path, and what is wrong with each row that can't be read."""
    placed, broken, moved = [], [], []
    for file, (split, epoch) in _files(plan.path, plan).items():
        for where, row in question_rows(_table(file, plan)):
            try:
                if isinstance(row, UserError):
                    raise row
                question, is_moved = question_of(row)
                own = row.get("split") not in (None, "") and plan.stated.split_called(str(row["split"]))
                require(own is not None, f"{row.get('split')!r} is no split. Name it with --split_names.")
            except UserError as error:
                broken.append(f"{where}: {error}")
            else:
                placed.append(((own or split, epoch), question))
                moved += [where] * is_moved
    plan.splits_from += ["a column"] * ("split" in plan.columns)
    if moved:
        plan.warnings.append(
            f"{len(moved)} answer(s) don't stand at their answer_start, so the nearest place that has them "
            f"is taken. The first: {moved[0]}."
        )
    ids = Counter((place, question.id) for place, question in placed if question.id is not None)
    if repeated := [id for (_, id), count in ids.items() if count > 1]:
        plan.warnings.append(f"{plan.path}: several questions of a split have one id: {some(repeated)}.")
    return placed, broken


def with_held_out(
    placed: list[tuple[_Place, Question]], plan: Plan, data: Data
) -> list[tuple[_Place, Question]]:
    """Holds out val if the data names none, and test too if it names no split at all.

    Whole contexts are held out, so that no scored question is about a context that was trained on.
    """
    named = {split for (split, _), _ in placed}
    unnamed = [question.question for (split, _), question in placed if split is None]
    require(
        len(named) == 1 or not unnamed,
        f"{plan.path} gives some questions a split, but not: {some(unnamed, 3)}",
    )
    if "val" in named:
        return placed
    held = ["val", "test"] if unnamed else ["val"]
    plan.splits_from.append(
        f"{data.held_out:.0%} of the contexts held out for {' and as many for '.join(held)}"
    )

    def rank(context: str) -> bytes:
        return hashlib.sha256(f"{data.split_seed} {context}".encode()).digest()

    contexts = sorted({question.context for (split, _), question in placed if split != "test"}, key=rank)
    labels = [name for name in held for _ in range(data.held_out_count(len(contexts)))]
    chosen = dict(zip(contexts, labels, strict=False))
    # Epoch files repeat their questions, and each is to be scored once.
    first_epochs: dict[tuple[str, str], int] = {}
    divided: list[tuple[_Place, Question]] = []
    for (split, epoch), question in placed:
        name = split if split == "test" else chosen.get(question.context, "train")
        is_repeat = (
            name == "val" and first_epochs.setdefault((question.question, question.context), epoch) != epoch
        )
        divided += [] if is_repeat else [((name, epoch), question)]
    return divided
