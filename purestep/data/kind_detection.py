"""Tells which kind of annotation a data set holds, for `inspect`. A run needn't, since its task says so."""

import re
from contextlib import suppress
from pathlib import Path

from purestep.data import kinds
from purestep.data.formats.annotation_files import list_annotation_files
from purestep.data.formats.conversation_entries import has_images_beside
from purestep.data.formats.entries import Annotations, bare_image_name
from purestep.data.formats.question_formats import find_flag_for_questions
from purestep.data.formats.readers import read_annotations
from purestep.data.tables.columns import plain_name
from purestep.data.tables.plan import Plan
from purestep.data.tables.reading_settings import ReadingSettings
from purestep.utils import archives
from purestep.utils.errors import UserError
from purestep.utils.files import numbered_lines

# In the order in which they are tried: the more a format asks for, the earlier.
KINDS = {
    "questions": kinds.QUESTIONS._replace(as_written=True),
    "relations": kinds.RELATIONS,
    "memes": kinds.MEMES,
    "captions": kinds.CAPTIONS,
    "labels": kinds.LABELS,
    "images": kinds.IMAGES,
}
# The fields that only this kind has.
_TELLING_FIELDS = {
    "questions": ("question", "answers", "conversation", "completion", "options", "question_id", "type"),
    "memes": ("text", "tags"),
    "captions": ("caption",),
    "labels": ("label",),
}
# The name of an annotation file that is more than a note beside a folder of images.
_NOT_A_NOTE = re.compile(r"caption|token|(?<!\.txt)$")


def detect_kind(path: Path, settings: ReadingSettings) -> tuple[kinds.Kind, Annotations]:
    """Returns the first kind that reads most rows at `path` with these `settings`, and what it has read.

    The annotations' plan has a doubt if another kind is as plausible.
    """
    with suppress(UserError):
        annotations = kinds.PREFERENCES.read(path, settings)
        if "rejected" in annotations.plan.columns:
            return kinds.PREFERENCES, annotations
    try:
        kind, annotations = _detect_kind_with_images(path, settings)
    except UserError:
        conversations = _try_reading_text_alone(path, settings)
        if conversations is None:
            raise
        return kinds.CONVERSATIONS, conversations
    if kind.name != "questions":
        return kind, annotations

    plan = annotations.plan
    is_named_by_id = plan.columns.get("file") == ["id"] and settings.columns_of("file") is None
    if is_named_by_id and not has_images_beside(plan.path):  # Then the ids are those of the questions.
        return kinds.CONVERSATIONS, kinds.CONVERSATIONS.read(path, settings)
    if any(item.get("is_chat") for entry in annotations.entries for item in entry.items):
        return kinds.CONVERSATIONS, annotations
    return kind, annotations


def _try_reading_text_alone(path: Path, settings: ReadingSettings) -> Annotations | None:
    """Returns the data as conversations, if it is stored as such or as questions that need no image."""
    try:
        annotations = kinds.CONVERSATIONS.read(path, settings)
    except UserError:
        return None
    fields = annotations.plan.columns.keys()
    if fields & {"conversation", "completion"}:
        return annotations
    return annotations if annotations.entries and not fields & {"caption", "file"} else None


def _detect_kind_with_images(path: Path, settings: ReadingSettings) -> tuple[kinds.Kind, Annotations]:
    for name, fields in _TELLING_FIELDS.items():
        if any(map(settings.columns_of, fields)):
            return KINDS[name], KINDS[name].read(path, settings)

    failures: dict[str, tuple[UserError, Plan]] = {}
    prompts = None
    for kind in KINDS.values():
        plan = kind.make_plan(settings)
        try:
            annotations = read_annotations(kind.name, path, plan)
        except UserError as error:
            failures[kind.name] = (error, plan)
            continue
        if kind.name == "questions" and _are_bare_prompts(annotations):
            prompts = annotations  # They count only if no other kind has items.
        elif _is_plausible(kind, annotations):
            if kind is kinds.IMAGES and prompts:
                break
            _doubt_kind(kind, annotations, path)
            return kind, annotations
    if prompts:
        _doubt_prompts(prompts.plan, path)
        return KINDS["questions"], prompts

    # The error of a kind whose telling column is there says most.
    for name in ("questions", "captions", "labels"):
        if name in failures:
            cause, plan = failures[name]
            if plan.columns.keys() & set(_TELLING_FIELDS[name]):
                raise cause
    if "captions" not in failures:  # Most rows are broken, and they are listed.
        return kinds.CAPTIONS, kinds.CAPTIONS.read(path, settings)
    cause, plan = failures["captions"]
    is_table = plan.columns or not plan.files  # Otherwise the file couldn't be parsed at all.
    advice = " If it holds something else, say what with --kind." if is_table else ""
    raise UserError(f"{cause}{advice}")


def _are_bare_prompts(annotations: Annotations) -> bool:
    """Returns whether the questions are prompts without answers, as those of generated images are."""
    columns = [plain_name(name) for name in annotations.plan.columns.get("question", ())]
    if columns not in (["prompt"], ["query"]):
        return False
    items = (item for entry in annotations.entries for item in entry.items)
    return not any(item["answers"] or item.get("is_chat") for item in items)


def _is_plausible(kind: kinds.Kind, annotations: Annotations) -> bool:
    plan = annotations.plan
    items = [item for entry in annotations.entries for item in entry.items]
    if kind is kinds.MEMES and all(item["label"] is None for item in items):
        return False  # Without labels, they are as good as captions.
    if annotations.format == "class folders" and len({name for name, _ in items}) < 2:
        return False
    if annotations.format in ("class folders", "images") and not plan.settings.format:
        if not archives.is_dir(plan.path):
            return False
        if any(_NOT_A_NOTE.search(file.name.lower()) for file in list_annotation_files(plan.path, plan)):
            return False
    readable_rows = len(items) if items else len(annotations.entries)
    return readable_rows > len(annotations.broken)


def _doubt_prompts(plan: Plan, path: Path) -> None:
    if plan.passed_over_columns():  # Those are then for reward functions, such as a solution.
        return
    column = plan.columns["question"][0]
    plan.add_doubt(
        f"The column {column!r} of {path} could hold questions without answers, or captions.",
        ["--kind=questions", f"--columns=caption={column}"],
    )


def _doubt_kind(kind: kinds.Kind, annotations: Annotations, path: Path) -> None:
    """Adds a doubt if the data could as well be of another kind."""
    plan = annotations.plan
    unused_columns = plan.passed_over_columns()
    if kind is kinds.IMAGES:
        if unused_columns:
            flags = [f"--columns=caption={name}" for name in dict.fromkeys(unused_columns[:3])]
            plan.add_doubt(
                f"No column of {path} has a usual name for captions, labels or questions.",
                [*flags, "--kind=images"],
            )
        _doubt_headerless_tables(annotations)

    readings_by_flag = {f"--kind={kind.name}": kind.name}
    caption_column = plan.columns.get("caption", ["caption"])[0]
    if kind is kinds.CAPTIONS and unused_columns and not plain_name(caption_column).startswith("caption"):
        with suppress(UserError):
            label_columns = kinds.LABELS.read(path, plan.settings).plan.columns.get("label")
            if label_columns:
                readings_by_flag = {
                    "--kind=labels": f"labels, in {label_columns[0]!r}",
                    "--kind=captions": f"captions, in {caption_column!r}",
                }
    if kind.name in ("captions", "labels", "memes") and (flag := find_flag_for_questions(plan)):
        readings_by_flag[flag] = "questions with answers"
    if len(readings_by_flag) > 1:
        plan.add_doubt(f"{path} could hold {', or '.join(readings_by_flag.values())}.", readings_by_flag)


def _doubt_headerless_tables(annotations: Annotations) -> None:
    """Adds a doubt if a text file beside bare images names one in its first line. Then it is no note."""
    plan = annotations.plan
    if not archives.is_dir(plan.path):
        return
    image_names = {bare_image_name(entry.file) for entry in annotations.entries}
    for file in list_annotation_files(plan.path, plan):
        try:
            _, first_line = next(numbered_lines(plan.make_trial().read_text(file)), (0, ""))
        except UserError:
            continue
        for delimiter in "\t|;,":
            if flags := _suggest_numbered_columns(first_line.split(delimiter), image_names):
                plan.add_doubt(
                    f"{file} names the images, but has no header to say what its other columns are.",
                    [*flags, "--kind=images"],
                )
                return


def _suggest_numbered_columns(cells: list[str], image_names: set[str]) -> list[str]:
    """Returns the flags that would read a row with these cells, if one of several cells names an image."""
    numbers = [number for number, cell in enumerate(cells, 1) if bare_image_name(cell.strip()) in image_names]
    if not numbers or len(cells) < 2:
        return []
    image_number = numbers[0]
    last_number = len(cells) if image_number < len(cells) else len(cells) - 1
    choices = []
    for number, cell in enumerate(cells[:-1], 1):
        if cell.rstrip('" ').endswith("?"):
            choices.append(f"question={number},answer={number + 1}")
    choices += [f"caption={last_number}", f"label={last_number}"]
    return [f"--columns=image={image_number},{choice}" for choice in choices]
