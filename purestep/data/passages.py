"""Questions on passages of text: the files that hold them, divided into splits."""

import hashlib
import logging
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from purestep.data import faults
from purestep.data.containers.finding import find_container
from purestep.data.dataset import Data
from purestep.data.formats.annotation_files import annotation_files, stated_files, unwrapped
from purestep.data.formats.entries import FILE_COLUMNS, Fault, describe_broken_row
from purestep.data.formats.table_files import open_table
from purestep.data.scenes.passages import passage_row
from purestep.data.tables.joins import join_table
from purestep.data.tables.numbered_files import require_whole_sets
from purestep.data.tables.plan import Plan, describe
from purestep.data.tables.reading_settings import SPLITS, ReadingSettings
from purestep.data.text.gaps import generated_files
from purestep.data.text.spans import Question, question_of, question_rows
from purestep.utils import archives
from purestep.utils.errors import UserError, require, some
from purestep.utils.files import cache_dir
from purestep.utils.strings import Strings

log = logging.getLogger("purestep")

# A question's split if one is named, and the epoch whose file holds it, counted from 0.
_Place = tuple[str | None, int]
_SUFFIXES = {"json", "jsonl", "csv", "tsv", "xlsx", "parquet", "arrow"}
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
    if whole:  # All of it is scored.
        placed = [(("test", epoch), question) for (_, epoch), question in placed]
        broken = [fault._replace(split="test") for fault in broken]
    named, skipped = {split for (split, _), _ in placed}, data.skipped_splits()
    plan.warnings += faults.skip_or_refuse(broken, f"row(s) of {path} can't be read", skipped, named)
    require(placed, f"{path} holds no questions.")
    if not whole:
        placed = _without_copies(with_held_out(placed, plan, data), plan)
    placed = _without_unlabelled(placed, plan, skipped)
    log.info(describe(plan.summary()))
    plan.require_settled()
    parts: dict[str, dict[int, list[str]]] = {}
    for (split, epoch), question in placed:
        name = "all" if whole else str(split)
        parts.setdefault(name, {}).setdefault(epoch * (name == "train"), []).append(question.packed())
    return Passages({name: list(map(Strings, own.values())) for name, own in parts.items()}, plan.summary())


def find_copied_questions(placed: list[tuple[_Place, Question]]) -> list[tuple[_Place, Question]]:
    """Returns the training questions that val or test also asks, about the same context."""
    held_out = {(x.question, x.context) for (split, _), x in placed if split != "train"}
    return [(place, x) for place, x in placed if place[0] == "train" and (x.question, x.context) in held_out]


def _without_copies(placed: list[tuple[_Place, Question]], plan: Plan) -> list[tuple[_Place, Question]]:
    copies = {id(question): question.question for _, question in find_copied_questions(placed)}
    if not copies or plan.stated.split_by == "row":
        return placed
    kept = [(place, question) for place, question in placed if id(question) not in copies]
    examples = some(list(copies.values()), 3)
    problem = f"{plan.path}: val or test also has {len(copies):,} training question(s): {examples}."
    remedy = "If the splits share them on purpose, give --split_by=row."
    require(any(split == "train" for (split, _), _ in kept), f"{problem} No other is left. {remedy}")
    plan.warnings.append(f"{problem} They are left out of training. {remedy}")
    return kept


def _without_unlabelled(
    placed: list[tuple[_Place, Question]], plan: Plan, skipped: list[str]
) -> list[tuple[_Place, Question]]:
    """Refuses a val or test split in which only some questions say what their answer is, unless `skipped`."""
    labelled = {split for (split, _), x in placed if x.answers is not None and split in faults.HELD_OUT}
    kept, unlabelled = [], []
    for place, question in placed:
        if place[0] in labelled and question.answers is None:
            unlabelled.append(Fault(repr(question.question), place[0]))
        else:
            kept.append((place, question))
    what = f"question(s) of {plan.path} have no field for answers, unlike the others"
    plan.warnings += faults.skip_or_refuse(unlabelled, what, skipped, labelled)
    return kept


def holds_passages(path: Path, stated: ReadingSettings) -> bool:
    """Whether one of the first rows has a question and a context, and none names an image."""
    plan = Plan(stated, path=path)
    with suppress(UserError):
        file = next(iter(_files(path, plan)))
        if _SUFFIXES.intersection(file.name.lower().split(".")[1:]):  # An archive may be huge.
            rows = islice(question_rows(open_table(file, plan), {"file": _IMAGE_COLUMNS}), _TELLING_ROWS)
            whole = [row for _, row in rows if isinstance(row, dict)]
            return bool(whole) and not any("file" in row for row in whole)
    return False


def _files(path: Path, plan: Plan) -> dict[Path, _Place]:
    stated = plan.stated
    plan.path = path = unwrapped(path)
    if not archives.is_dir(path):
        return {path: (None, 0)}
    if not stated.files and (generated := generated_files(path)):
        plan.splits_from.append("the names of the files")
        return {file: (split, n) for split, own in generated.items() for n, file in enumerate(own)}
    tables = [file for file in annotation_files(path, plan) if file.suffix.lower() != ".txt"]
    present = [*tables, *sorted(path.glob("*.parquet")), *sorted(path.glob("*/*.parquet"))]
    if (container := find_container(path, cache_dir())) and container.format == "datasets":
        present = [part.path for part in container.parts]
    files = stated_files(path, plan) if stated.files else present
    require(files, f"{path} holds no JSON, JSONL, CSV, Excel or Parquet file.")
    named = {file: stated.split_in_name(plan.name(file)) if len(files) > 1 else None for file in files}
    if any(named.values()) and not stated.files:
        named = {file: split for file, split in named.items() if split}
    plan.splits_from += ["the names of the files"] * any(named.values())
    plan.pass_over(file for file in present if file not in named)
    return {file: (split, 0) for file, split in named.items()}


def placed_questions(plan: Plan) -> tuple[list[tuple[_Place, Question]], list[Fault]]:
    """The questions at the plan's path, and what is wrong with each row that can't be read."""
    placed, broken, moved = [], [], []
    for file, (split, epoch) in _files(plan.path, plan).items():
        for where, row in question_rows(join_table(open_table(file, plan), open_table)):
            try:
                if isinstance(row, UserError):
                    raise row
                question, is_moved = question_of(row)
                own = row.get("split") not in (None, "") and plan.stated.split_for_name(str(row["split"]))
                require(own is not None, f"{row.get('split')!r} is no split. Name it with --split_names.")
            except UserError as error:
                fault = describe_broken_row(where, row, error, plan)
                broken.append(fault._replace(split=fault.split or split))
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
        plan.doubt(
            f"Several questions in a split of {plan.path} have one id, so that their predictions couldn't be "
            f"told apart: {some(repeated)}. Are the ids in another column, or should they be numbered?",
            ["--columns=question_id=NAME", "--columns=question_id="],
        )
    require_whole_sets(plan)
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
