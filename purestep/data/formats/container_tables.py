"""Reads a container's parts, such as Parquet or tar files, as one table, and names each of its images."""

from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from purestep.data.containers.records import Container, EmbeddedImage, Part
from purestep.data.formats.conversations import CONVERSATION_COLUMNS
from purestep.data.formats.entries import FILE_COLUMNS, Annotations, Entry, as_list, repeated_names
from purestep.data.tables.columns import Columns, Objects, RowError
from purestep.data.tables.plan import Plan
from purestep.data.tables.table import FIRST_ROWS, Table
from purestep.utils.cache import cache_dir
from purestep.utils.errors import UserError
from purestep.utils.files import decode_text, numbered_lines


def read_container(
    container: Container, read_table: Callable[[Table], Annotations], plan: Plan
) -> Annotations:
    """Returns the annotations in a container. Each entry has the `location` of its image there.

    Args:
        container: the parts to read.
        read_table: turns the table of all their rows into annotations.
        plan: has the user's settings, and gets each choice.
    """
    parts = container.parts
    splits = _find_splits(parts, plan)
    plan.files |= dict.fromkeys((part.path for part in parts), "")
    plan.format = container.format
    is_split_column_stated = bool(plan.settings.columns_of("split"))

    def read_objects() -> Objects:
        for part, split in zip(parts, splits, strict=True):
            for where, row in part.rows():
                if split and not is_split_column_stated and not row.get("split"):
                    row["split"] = split
                if container.format == "webdataset":
                    yield where, _decode_texts(_gather_images(row), plan)
                else:
                    yield where, row

    first_rows = [row for _, row in islice(read_objects(), FIRST_ROWS) if isinstance(row, dict)]
    row_with_image = next(filter(_holds_image, first_rows), {})  # A conversation may have none.
    overrides = _choose_image_columns(row_with_image, plan)
    table = Table(plan.path, container.format, plan, objects=read_objects, column_overrides=overrides)
    annotations = read_table(table)

    if any(splits):
        _, first_stored_row = next(parts[0].rows(), ("", {}))
        if "split" not in first_stored_row:
            plan.splits_from.append("the names of the files")
            if not is_split_column_stated:
                plan.columns.pop("split", None)
    for entry in annotations.entries:
        if entry.columns:
            entry.columns = [_drop_images(row) for row in entry.columns]
    annotations.entries = _name_images(annotations.entries)
    return annotations


def _find_splits(parts: list[Part], plan: Plan) -> list[str | None]:
    """Returns each part's split. Parts of one split alone are a whole data set, as a single train.csv is."""
    settings = plan.settings
    top_folders = {str(PurePosixPath(part.name).parent).partition("/")[0] for part in parts}
    data_sets = sorted(folder for folder in top_folders if not settings.split_in_name(folder))
    if len(data_sets) > 1 and not settings.files:
        flags = [f"--files={folder}/*" for folder in data_sets[:5] if folder != "."]
        plan.add_doubt(
            f"{plan.path} has parts in several folders, which could be different data sets.",
            [*flags, "--files=*"],
        )

    splits = [_find_innermost_split(part.name, plan) for part in parts]
    if len(set(splits) - {None}) < 2 and not settings.split_names:
        return [None] * len(parts)
    if None in splits:
        name = parts[splits.index(None)].name
        word = PurePosixPath(name).name.partition("-")[0].partition(".")[0]
        plan.add_doubt(
            f"The name of {name} gives no split, unlike those of the other files.",
            [f"--split_names=train={word}", "--files=PATTERN,PATTERN"],
        )
    return splits


def _find_innermost_split(path: str, plan: Plan) -> str | None:
    """Returns the split that a path mentions last, so that test_bed/train-0.parquet is train."""
    for name in reversed(path.split("/")):
        if split := plan.settings.split_in_name(name):
            return split
    return None


def _gather_images(row: dict[str, Any]) -> dict[str, Any]:
    """Gives a conversation from a tar file the column "images": in the order that it lists, or by name."""
    if not row.keys() & {*CONVERSATION_COLUMNS, "prompt"}:
        return row
    members = [row.pop(name) for name, value in list(row.items()) if isinstance(value, EmbeddedImage)]
    members.sort(key=lambda image: (len(image.name), image.name))
    listed_names = as_list(row.pop("images", None) or row.pop("json.image", None) or [])
    in_listed_order = []
    for name in listed_names:
        in_listed_order += [image for image in members if f".{image.name}".endswith(f".{name}")]
    if len(in_listed_order) == len(listed_names) >= len(members):
        return row | {"images": in_listed_order}
    return row | {"images": members if members else listed_names}


def _decode_texts(row: dict[str, Any], plan: Plan) -> dict[str, Any] | UserError:
    """Decodes the row's text members. As in a text file beside an image, each line is a caption."""
    for name, value in row.items():
        if isinstance(value, bytes):
            try:
                text, _ = decode_text(value, f"its {name}", plan.settings.encoding)
            except UserError as error:
                return RowError(error, {"split": row.get("split")})
            lines = [line for _, line in numbered_lines(text)]
            row[name] = lines[0] if len(lines) == 1 else lines
    return row


def _choose_image_columns(row: dict[str, Any], plan: Plan) -> Columns:
    """Returns the columns of "file" and "id". A column of images wins over one of names, which gives ids."""
    image_columns = [
        name for name, value in row.items() if any(isinstance(part, EmbeddedImage) for part in as_list(value))
    ]
    if not image_columns:
        return {}
    usual_columns = [name for name in image_columns if name.lower() in (*FILE_COLUMNS, "images")]
    candidates = usual_columns if usual_columns else image_columns
    if len(candidates) > 1 and not plan.settings.columns_of("file"):
        flags = [f"--columns=image={name}" for name in candidates]
        plan.add_doubt(f"{plan.path} has several columns of images.", flags)
    id_columns = [name for name in ("image_id", *FILE_COLUMNS) if name not in image_columns]
    return {"file": [candidates[0].lower()], "id": id_columns}


def _holds_image(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_image, value.values()))
    if isinstance(value, list):
        return any(map(_holds_image, value))
    return isinstance(value, EmbeddedImage)


def _drop_images(row: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if not _holds_image(value)}


def _name_images(entries: list[Entry]) -> list[Entry]:
    """Returns the entries with distinct names. Copies with one name and content become one entry.

    Each row of a container holds its own copy of its image. An image without a name is known by its checksum,
    so that the order of the rows doesn't matter.
    """
    # Their imports would slow `score` down.
    from purestep.data.images.image_checks import UNREADABLE, digests_or_causes
    from purestep.data.images.locations import name_of

    repeated = set(repeated_names(entries))
    unclear = [entry for entry in entries if entry.location and (not entry.file or entry.file in repeated)]
    digests = digests_or_causes([str(entry.location) for entry in unclear], cache_dir())
    # For each name, the entries that have it, by their content's digest and their split.
    namesakes_by_name: dict[str, dict[tuple[str, str | None], Entry]] = defaultdict(dict)
    merged_ids = set()
    for entry, digest in zip(unclear, digests, strict=True):
        if digest.startswith(UNREADABLE):
            digest = name_of(str(entry.location))
        first_copy = namesakes_by_name[entry.file].setdefault((digest, entry.split), entry)
        if first_copy is not entry:
            first_copy.extend(entry.items, entry.columns)
            merged_ids.add(id(entry))

    for name, namesakes in namesakes_by_name.items():
        digest_counts = Counter(digest for digest, _ in namesakes)
        split_counts = Counter(split for _, split in namesakes)
        for (digest, split), entry in namesakes.items():
            if not name:
                entry.file = digest
            elif split_counts[split] > 1:
                entry.file = f"{digest}-{Path(name).name}"
            if digest_counts[digest] > 1 or (name and len(split_counts) > 1):
                entry.file = f"{split}/{entry.file}"
    entries = [entry for entry in entries if id(entry) not in merged_ids]
    for entry in entries:
        if entry.id == "":
            entry.id = entry.file
    return entries
