"""The readers of each kind of annotation. To add a format, write its reader and list it here."""

import importlib
from pathlib import Path

from purestep.data.formats.annotation_files import annotation_files, unwrapped
from purestep.data.formats.entries import Annotations, Fault
from purestep.data.formats.label_tables import settle_label_case
from purestep.data.tables.columns import plain_name
from purestep.data.tables.joins import joined_file
from purestep.data.tables.numbered_files import require_whole_sets
from purestep.data.tables.plan import Plan
from purestep.data.tables.reading_settings import FIELDS, list_placeholders
from purestep.utils import archives
from purestep.utils.errors import UserError, require

# Each reader is a `module.function` of this package, from a path and a `Plan` to `Annotations`. They are
# tried in order. One returns None if the path isn't in its format. The last takes any path, or says why not.
READERS = {
    "captions": [
        "caption_formats.read_text_files",
        "caption_formats.read_caption_files",
    ],
    "labels": [
        "label_formats.read_voc",
        "image_folders.read_class_folders",
        "label_formats.read_label_files",
    ],
    "questions": [
        "question_formats.read_questions",
    ],
    "conversations": [
        "question_formats.read_conversations",
    ],
    "memes": [
        "statement_formats.read_memes",
    ],
    "relations": [
        "statement_formats.read_relations",
    ],
    "images": [
        "image_folders.read_images",
    ],
}


def read_annotations(kind: str, path: Path, plan: Plan | None = None) -> Annotations:
    """The result's `plan` says how it was read, and may hold doubts."""
    require(archives.exists(path), f"{path} doesn't exist.")
    plan = plan or Plan()
    plan.kind, plan.path = kind, unwrapped(path)
    for reader in READERS[kind]:
        module, _, function = reader.partition(".")
        annotations = getattr(importlib.import_module(f"{__package__}.{module}"), function)(plan.path, plan)
        if annotations is not None:
            _complete(plan, annotations)
            return annotations
    raise UserError(f"{path} is in no known format of {kind}.")


def _doubt_split_column(plan: Plan) -> None:
    """Splits in a column of an unusual name mustn't be replaced by our own."""
    for name in plan.first_rows[0].keys() - plan.used_columns if plan.first_rows else ():
        values = {str(row.get(name)).lower() for row in plan.first_rows}
        flags = f"--columns=split={name}"
        if plain_name(name) in ("is_train", "is_training") and values <= {"0", "1", "true", "false"}:
            flags += " --split_names=" + (
                "train=1,test=0" if values & {"0", "1"} else "train=true,test=false"
            )
        elif not all(map(plan.stated.split_for_name, values)):
            continue
        plan.doubts.append(
            f"The column {name!r} of {plan.path} could name the splits. Give {flags} or --columns=split=."
        )


def _complete(plan: Plan, annotations: Annotations) -> None:
    """Refuses whatever was stated in vain."""
    stated, what = plan.stated, f"{plan.path} was read as {plan.kind} in the format {annotations.format!r}"
    require(
        plan.allows(annotations.format) or stated.has_format(plan.format),
        f"--format (Data.format) is {stated.format!r}, but {what}. See docs/reference/data.md.",
    )
    require(
        stated.sheet is None or plan.format == "xlsx", f"--sheet (Data.sheet) is for workbooks, but {what}."
    )
    for name, field in FIELDS.items():
        require(
            field in plan.columns or not stated.columns_of(field) or annotations.broken,
            f"--columns (Data.columns) names the {name}, but {what}, which has no such column.",
        )
    require(joined_file(plan) in (None, *plan.files), f"--join (Data.join) is for plain tables, but {what}.")
    require(
        plan.image_path or set(list_placeholders(stated.image_path or "")) <= {"image"},
        f"--image_path (Data.image_path) can only hold {{image}} here, since {what}.",
    )
    require_whole_sets(plan)
    for key, name in (plan.unjoined or {}).items():
        if (split := stated.split_for_name(name)) in ("val", "test"):
            annotations.broken.append(Fault(f"{joined_file(plan)}: no row has the key {key!r}.", split))
    if not any(entry.split for entry in annotations.entries) and stated.columns_of("split") is None:
        _doubt_split_column(plan)
    if plan.kind == "labels":
        settle_label_case(annotations, plan)
    plan.format, annotations.plan = annotations.format, plan
    if "split" in plan.columns and any(entry.split for entry in annotations.entries):
        plan.splits_from.insert(0, f"the column {plan.columns['split'][0]!r}")
    if archives.is_dir(plan.path):
        plan.pass_over(annotation_files(plan.path, plan))
