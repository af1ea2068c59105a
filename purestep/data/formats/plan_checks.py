"""Completes the plan after a reader has run, and refuses any setting that the reader had no use for."""

from purestep.data.formats.annotation_files import list_annotation_files
from purestep.data.formats.entries import Annotations, Fault
from purestep.data.tables.columns import plain_name
from purestep.data.tables.joins import find_joined_file
from purestep.data.tables.numbered_files import require_whole_sets
from purestep.data.tables.plan import Plan
from purestep.data.tables.reading_settings import FIELDS, list_placeholders
from purestep.utils import archives
from purestep.utils.errors import require


def complete_plan(plan: Plan, annotations: Annotations) -> None:
    """Checks the `plan` by which the `annotations` were read, and records what no single reader knows.

    Raises:
        UserError: if a setting was stated in vain, or a numbered set of files has gaps.
    """
    _refuse_unused_settings(plan, annotations)
    require_whole_sets(plan)
    for key, split_name in (plan.unjoined or {}).items():
        split = plan.settings.split_for_name(split_name)
        if split in ("val", "test"):
            annotations.broken.append(Fault(f"{find_joined_file(plan)}: no row has the key {key!r}.", split))

    plan.format = annotations.format
    if any(entry.split for entry in annotations.entries):
        if "split" in plan.columns:
            plan.splits_from.insert(0, f"the column {plan.columns['split'][0]!r}")
    elif plan.settings.columns_of("split") is None:
        _doubt_split_column(plan)
    if archives.is_dir(plan.path):
        plan.pass_over_files(list_annotation_files(plan.path, plan))


def _refuse_unused_settings(plan: Plan, annotations: Annotations) -> None:
    settings = plan.settings
    reading = f"{plan.path} was read as {plan.kind} in the format {annotations.format!r}"
    require(
        plan.allows_format(annotations.format) or settings.has_format(plan.format),
        f"--format (Data.format) is {settings.format!r}, but {reading}. See docs/reference/data.md.",
    )
    require(
        settings.sheet is None or plan.format == "xlsx",
        f"--sheet (Data.sheet) is for workbooks, but {reading}.",
    )
    for name, field in FIELDS.items():
        require(
            field in plan.columns or not settings.columns_of(field) or annotations.broken,
            f"--columns (Data.columns) names the {name}, but {reading}, which has no such column.",
        )
    require(
        find_joined_file(plan) in (None, *plan.files),
        f"--join (Data.join) is for plain tables, but {reading}.",
    )
    require(
        plan.image_path or set(list_placeholders(settings.image_path or "")) <= {"image"},
        f"--image_path (Data.image_path) can only hold {{image}} here, since {reading}.",
    )


def _doubt_split_column(plan: Plan) -> None:
    """Adds a doubt if a column of an unusual name seems to hold splits, which ours mustn't replace."""
    if not plan.first_rows:
        return
    for name in plan.first_rows[0]:
        if name in plan.used_columns:
            continue
        values = {str(row.get(name)).lower() for row in plan.first_rows}
        flags = f"--columns=split={name}"
        if plain_name(name) in ("is_train", "is_training") and values <= {"0", "1", "true", "false"}:
            split_names = "train=1,test=0" if values & {"0", "1"} else "train=true,test=false"
            flags += f" --split_names={split_names}"
        elif not all(map(plan.settings.split_for_name, values)):
            continue
        plan.doubts.append(
            f"The column {name!r} of {plan.path} could name the splits. Give {flags} or --columns=split=."
        )
