"""Tells which kind of annotation a data set holds. A run needn't, since its task says so."""

import re
from contextlib import suppress
from itertools import islice
from pathlib import Path

from purestep.data import kinds
from purestep.data.formats.annotation_files import annotation_files
from purestep.data.formats.conversation_entries import has_images_beside
from purestep.data.formats.entries import Annotations, stem
from purestep.data.formats.question_formats import find_question_columns
from purestep.data.formats.readers import read_annotations
from purestep.data.tables.columns import plain_name
from purestep.data.tables.plan import Plan
from purestep.data.tables.reading_settings import ReadingSettings
from purestep.utils import archives
from purestep.utils.errors import UserError
from purestep.utils.files import numbered_lines

# In the order in which they are tried: the more a format asks for, the earlier.
KINDS = {
    kind.name: kind
    for kind in (
        kinds.QUESTIONS._replace(as_written=True), kinds.RELATIONS, kinds.MEMES, kinds.CAPTIONS, kinds.LABELS,
        kinds.IMAGES,
    )
}  # fmt: skip
# The fields that only this kind has.
_TELLING = {
    "questions": ("question", "answers", "conversation", "completion", "options", "question_id", "type"),
    "memes": ("text", "tags"),
    "captions": ("caption",),
    "labels": ("label",),
}


def recognised(path: Path, stated: ReadingSettings) -> tuple[kinds.Kind, Annotations]:
    """Returns the first kind that reads most rows. Its plan has a doubt if another is as plausible."""
    try:
        kind, source = _recognised_with_images(path, stated)
    except UserError as error:
        try:
            kind, source = kinds.CONVERSATIONS, kinds.CONVERSATIONS.read(path, stated)
        except UserError:
            raise error from None
        fields = source.plan.columns.keys()
        if not fields & {"conversation", "completion"} and (
            not source.entries or fields & {"caption", "file"}
        ):
            raise
    is_named_by_id = kind.name == "questions" and source.plan.columns.get("file") == ["id"]
    if is_named_by_id and stated.columns_of("file") is None and not has_images_beside(source.plan.path):
        kind, source = kinds.CONVERSATIONS, kinds.CONVERSATIONS.read(path, stated)
    is_chat = kind.name == "questions" and any(x.get("is_chat") for e in source.entries for x in e.items)
    return kinds.CONVERSATIONS if is_chat else kind, source


def _recognised_with_images(path: Path, stated: ReadingSettings) -> tuple[kinds.Kind, Annotations]:
    for name, fields in _TELLING.items():
        if any(map(stated.columns_of, fields)):
            return KINDS[name], KINDS[name].read(path, stated)
    errors, prompts = {}, None
    for kind in KINDS.values():
        plan = kind.plan(stated)
        try:
            source = read_annotations(kind.name, path, plan)
        except UserError as error:
            errors[kind.name] = (error, plan)
            continue
        if kind.name == "questions" and _are_prompts(source):
            prompts = source
        elif _is_plausible(kind, source):
            if kind is kinds.IMAGES and prompts:
                break
            _doubt_kind(kind, source, path)
            return kind, source
    if prompts:
        column = prompts.plan.columns["question"][0]
        if not _other_columns(prompts.plan):  # Or they are for reward functions, such as a solution.
            prompts.plan.doubt(
                f"The column {column!r} of {path} could hold questions without answers, or captions.",
                ["--kind=questions", f"--columns=caption={column}"],
            )
        return KINDS["questions"], prompts
    for name in ("questions", "captions", "labels"):
        if name in errors and errors[name][1].columns.keys() & set(_TELLING[name]):
            raise errors[name][0]
    if "captions" not in errors:  # Most rows are broken, and they are listed.
        return kinds.CAPTIONS, kinds.CAPTIONS.read(path, stated)
    cause, plan = errors["captions"]
    is_table = plan.columns or not plan.files  # Otherwise the file couldn't be parsed at all.
    raise UserError(f"{cause}" + " If it holds something else, say what with --kind." * bool(is_table))


def _are_prompts(source: Annotations) -> bool:
    """Without answers, they may well be what an image was generated from."""
    is_named_so = list(map(plain_name, source.plan.columns.get("question", ()))) in (["prompt"], ["query"])
    items = (item for entry in source.entries for item in entry.items)
    return is_named_so and not any(item["answers"] or item.get("is_chat") for item in items)


def _is_plausible(kind: kinds.Kind, source: Annotations) -> bool:
    items, plan = [item for entry in source.entries for item in entry.items], source.plan
    if kind is kinds.MEMES and all(item["label"] is None for item in items):
        return False  # Without labels, they are as good as captions.
    if source.format == "class folders" and len({name for name, _ in items}) < 2:
        return False
    if source.format in ("class folders", "images") and not plan.stated.format:
        names = (file.name.lower() for file in annotation_files(plan.path, plan))
        if not archives.is_dir(plan.path) or any(re.search(r"caption|token|(?<!\.txt)$", x) for x in names):
            return False
    return len(items or source.entries) > len(source.broken)


def _other_columns(plan: Plan) -> list[str]:
    return [match[1] for each in plan.passed_over if (match := re.fullmatch("the column '(.*)'", each))]


def _doubt_kind(kind: kinds.Kind, source: Annotations, path: Path) -> None:
    plan, columns = source.plan, _other_columns(source.plan)
    if kind is kinds.IMAGES and columns:
        plan.doubt(
            f"No column of {path} has a usual name for captions, labels or questions.",
            [*(f"--columns=caption={name}" for name in dict.fromkeys(columns[:3])), "--kind=images"],
        )
    if kind is kinds.IMAGES:
        _doubt_headerless_tables(source)
    readings = {f"--kind={kind.name}": kind.name}
    captions = plan.columns.get("caption", ["caption"])[0]
    if kind is kinds.CAPTIONS and columns and not plain_name(captions).startswith("caption"):
        with suppress(UserError):
            if labels := kinds.LABELS.read(path, plan.stated).plan.columns.get("label"):
                readings = {
                    "--kind=labels": f"labels, in {labels[0]!r}",
                    "--kind=captions": f"captions, in {captions!r}",
                }
    if kind.name in ("captions", "labels", "memes") and (flag := find_question_columns(plan)):
        readings[flag] = "questions with answers"
    if len(readings) > 1:
        plan.doubt(f"{path} could hold {', or '.join(readings.values())}.", readings)


def _doubt_headerless_tables(source: Annotations) -> None:
    """A text file beside bare images is no note if its lines name them."""
    plan, images = source.plan, {stem(entry.file).rpartition("/")[2] for entry in source.entries}
    for file in annotation_files(plan.path, plan) if archives.is_dir(plan.path) else ():
        lines = []
        with suppress(UserError):
            lines = [line for _, line in islice(numbered_lines(plan.trial().text(file)), 1)]
        for cells in (line.split(delimiter) for line in lines for delimiter in "\t|;,"):
            numbers = [
                n for n, cell in enumerate(cells, 1) if stem(cell.strip()).rpartition("/")[2] in images
            ]
            if not numbers or len(cells) < 2:
                continue
            last = len(cells) if numbers[0] < len(cells) else len(cells) - 1
            asking = [n for n, cell in enumerate(cells[:-1], 1) if cell.rstrip('" ').endswith("?")]
            fields = [f"question={n},answer={n + 1}" for n in asking] + [f"caption={last}", f"label={last}"]
            plan.doubt(
                f"{file} names the images, but has no header to say what its other columns are.",
                [*(f"--columns=image={numbers[0]},{field}" for field in fields), "--kind=images"],
            )
            return
