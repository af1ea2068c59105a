"""Reads questions about images: VQA v2, tables of image, question and answer, and conversations.

An item has "question", "answers" (none in a split without labels), and perhaps "id", "type" and "options".
`conversations.py` describes what else it may have.
"""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from purestep.data.formats.annotation_files import list_annotation_files
from purestep.data.formats.bad_answers import leave_out_bad_answers
from purestep.data.formats.conversation_entries import doubt_lost_images, join_images, name_texts
from purestep.data.formats.conversations import (
    ANSWER_COLUMNS,
    QUESTION_COLUMNS,
    read_conversation_table,
    read_question,
)
from purestep.data.formats.entries import Annotations, group_rows
from purestep.data.formats.multiple_choice import resolve_choices
from purestep.data.tables.columns import Row, RowError, object_rows, plain_name
from purestep.data.tables.json_rows import json_items
from purestep.data.tables.plan import Plan
from purestep.data.tables.reading_settings import SPLITS
from purestep.data.tables.table import Table
from purestep.utils import archives
from purestep.utils.errors import UserError, join_some, require

CAPTION_PROMPT = "Describe this image in one short sentence."
# A file with such a name is taken for the questions before any other.
LIKELY_NAMES = "question|qa|data"
_VQA_QUESTIONS_FILE = re.compile(r"questions.*\.json(\.gz)?$")
_POSSIBLE_ANSWER_COLUMNS = (
    "answers", "answer", "label", "labels", "response", "output", "target", "solution",
)  # fmt: skip
_QUESTION_MARKS = ("?", "\N{FULLWIDTH QUESTION MARK}")


def read_question_table(table: Table) -> Annotations:
    """Returns the questions or conversations in a `table`, grouped by image."""
    document = table.document
    plan = table.plan
    if isinstance(document, dict) and document.keys() & {"questions", "annotations"}:
        require(not plan.reads_pairs, f"{table.path} is like VQA's files, which have no rejected answers.")
        rows = _read_vqa_rows(table.path, document, plan)
        return group_rows("vqa v2", rows, lambda row: [read_question(row, plan)], plan)
    return read_conversation_table(table)


def finish_questions(annotations: Annotations, plan: Plan) -> None:
    """Settles, by the `plan`, what only all files' `annotations` together show, such as options and ids."""
    join_images(annotations)
    doubt_lost_images(annotations, plan)
    if not plan.reads_pairs:  # A pair's answers count as they are written.
        leave_out_bad_answers(annotations, plan)
        resolve_choices(annotations, plan)
    name_texts(annotations)
    _drop_repeated_ids(annotations, plan)
    if plan.settings.split_by == "row":
        _number_across_splits(annotations)


def turn_captions_into_answers(annotations: Annotations, plan: Plan) -> None:
    """Makes each image's captions in the `annotations` the answers to one prompt, and tells the `plan`."""
    flag_for_questions = find_flag_for_questions(plan)
    if flag_for_questions and not plan.settings.columns_of("caption"):
        plan.add_doubt(
            f"{plan.path} could hold questions with answers, or captions.",
            [flag_for_questions, f"--columns=caption={plan.columns['caption'][0]}"],
        )
    plan.add_note(f"The captions are the answers to the prompt {CAPTION_PROMPT!r}.")
    for entry in annotations.entries:
        captions = [caption for caption in entry.items if caption]
        has_item = captions or annotations.is_unlabelled
        entry.items = [{"question": CAPTION_PROMPT, "answers": captions}] if has_item else []
        entry.columns = entry.columns[: len(entry.items)]


def find_flag_for_questions(plan: Plan) -> str | None:
    """Returns the flag that reads the `plan`'s table as questions, if a column asks and one may answer."""
    rows = plan.first_rows
    columns = {plain_name(name): name for row in rows for name in row}
    answer_column = next((columns[name] for name in _POSSIBLE_ANSWER_COLUMNS if name in columns), None)
    if answer_column is None:
        return None
    for name, column in columns.items():
        asking_rows = [row for row in rows if str(row.get(column)).rstrip().endswith(_QUESTION_MARKS)]
        holds_questions = name in QUESTION_COLUMNS["question"] or 2 * len(asking_rows) > len(rows)
        if holds_questions and column != answer_column:
            return f"--columns=question={column},answer={answer_column}"
    return None


def question_id(image_id: int | str, index: int, item: dict[str, Any]) -> int | str:
    """Returns the id by which predictions know a question: its own, or else IMAGE#INDEX.

    Args:
        image_id: the id of its image.
        index: its index among the questions about that image.
        item: the question.
    """
    return item.get("id", f"{image_id}#{index}")


def _drop_repeated_ids(annotations: Annotations, plan: Plan) -> None:
    """Drops all ids if two questions of a split share one, since predictions are matched by id."""
    items_with_id = []
    for entry in annotations.entries:
        items_with_id += [(entry.split, item) for item in entry.items if "id" in item]
    counts = Counter((split, str(item["id"])) for split, item in items_with_id)
    if repeated := [name for (_, name), count in counts.items() if count > 1]:
        plan.add_note(
            f"Ids such as {repeated[0]} are repeated, so each question is known as IMAGE#NUMBER instead."
        )
        for _, item in items_with_id:
            del item["id"]


def _number_across_splits(annotations: Annotations) -> None:
    """Gives each question an id, so that an image's first in train and its first in test don't share one."""
    counts: Counter[int | str] = Counter()
    for entry in sorted(annotations.entries, key=lambda entry: (*SPLITS, None).index(entry.split)):
        for item in entry.items:
            item["id"] = question_id(entry.id, counts[entry.id], item)
            counts[entry.id] += 1


def find_vqa_files(path: Path, plan: Plan) -> dict[Path, str | None]:
    """Returns VQA v2's files of questions at `path` with their splits, unless the `plan` states files."""
    if not archives.is_dir(path) or plan.settings.files:
        return {}
    return {
        file: plan.settings.split_in_name(file.name)
        for file in list_annotation_files(path, plan)
        if _VQA_QUESTIONS_FILE.search(file.name) and "test-dev" not in file.name
    }


def _read_vqa_rows(path: Path, document: dict[str, Any], plan: Plan) -> Iterator[Row]:
    """Yields the rows of a VQA v2 file of questions or of annotations, joined with those of its partner."""
    lacking_key = "annotations" if "questions" in document else "questions"
    if lacking_key not in document and (partner := _find_partner(path, lacking_key, plan)):
        content = Table.read(partner, plan).document
        require(isinstance(content, dict) and lacking_key in content, f"{partner} has no {lacking_key!r}.")
        document = document | {lacking_key: content[lacking_key]}
    require(
        "questions" in document, f"{path} has annotations, but no file of their questions lies beside it."
    )
    if "test-dev" in path.name:
        plan.warnings.append(
            "VQA's server wants an answer to every test question, also for test-dev. For a submission, "
            f"evaluate on the file of test2015, and not on {path.name}."
        )

    answers_by_id = {}
    objects = json_items(document.get("annotations", []), f"{path}: annotations")
    for where, row in object_rows(objects, ANSWER_COLUMNS, ("question_id", "answers")):
        if isinstance(row, UserError):
            yield where, row
        else:
            answers_by_id[str(row["question_id"])] = row

    columns = dict(QUESTION_COLUMNS)
    if answers_by_id:  # Some copies give each question a "split", which would part those about one image.
        del columns["split"]
    asked_ids = set()
    objects = json_items(document["questions"], f"{path}: questions")
    for where, row in object_rows(objects, columns, ("file", "question", "question_id"), plan, path):
        if isinstance(row, dict) and answers_by_id:
            key = str(row["question_id"])
            asked_ids.add(key)
            if key in answers_by_id:
                row = answers_by_id[key] | row
            else:
                row = RowError(f"question {key} has no annotation.", row)
        yield where, row

    unasked_ids = sorted(answers_by_id.keys() - asked_ids)
    split = plan.settings.split_in_name(path.name)
    if split in ("val", "test"):
        for key in unasked_ids:
            yield str(path), RowError(f"it lacks question {key}, which has an annotation.", {"split": split})
    elif unasked_ids:
        plan.warnings.append(
            f"{len(unasked_ids):,} annotation(s) have no question in {path}, and aren't used."
        )


def _find_partner(path: Path, word: str, plan: Plan) -> Path | None:
    """Returns the file beside `path` that is of the same split, and has the word in its name."""
    split = plan.settings.split_in_name(path.name)
    partners = [
        file
        for file in list_annotation_files(path.parent, plan)
        if word in file.name and plan.settings.split_in_name(file.name) == split
    ]
    require(len(partners) < 2, f"Several files could hold the {word} for {path}: {join_some(partners)}.")
    return partners[0] if partners else None
