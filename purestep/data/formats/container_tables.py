"""Reads a container's parts as one table, and gives each of its images a name."""

from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from purestep.data.containers.records import Container, Embedded, Part
from purestep.data.formats.conversations import CONVERSATION_COLUMNS
from purestep.data.formats.entries import FILE_COLUMNS, Annotations, Entry, as_list, repeated_names
from purestep.data.images.checking import UNREADABLE, checksums
from purestep.data.images.locations import name_of
from purestep.data.tables.columns import Columns, RowError
from purestep.data.tables.plan import Plan
from purestep.data.tables.table import Objects, Table
from purestep.utils.errors import UserError
from purestep.utils.files import cache_dir, decode_text, numbered_lines

_FIRST_ROWS = 100


def read_container(
    container: Container, read_table: Callable[[Table], Annotations], plan: Plan
) -> Annotations:
    parts = _with_splits(container.parts, plan)
    plan.files |= dict.fromkeys((part.path for part, _ in parts), "")
    plan.format = container.format
    has_split_column = plan.stated.columns_of("split")

    def objects() -> Objects:
        for part, split in parts:
            for where, row in part.rows():
                if split and not has_split_column and not row.get("split"):
                    row["split"] = split
                is_sample = container.format == "webdataset"
                yield where, _with_text(_with_image_list(row), plan) if is_sample else row

    rows = [row for _, row in islice(objects(), _FIRST_ROWS) if isinstance(row, dict)]
    first = next(filter(_holds_image, rows), {})  # A conversation may have none.
    renamed = _image_columns(first, plan)
    annotations = read_table(Table(plan.path, container.format, plan, objects=objects, renamed=renamed))
    if any(split for _, split in parts) and "split" not in next(parts[0][0].rows(), ("", {}))[1]:
        plan.splits_from.append("the names of the files")
        if not has_split_column:
            plan.columns.pop("split", None)
    for entry in (entry for entry in annotations.entries if entry.columns):
        entry.columns = [{name: x for name, x in row.items() if not _holds_image(x)} for row in entry.columns]
    annotations.entries = _named(annotations.entries)
    return annotations


def _with_splits(parts: list[Part], plan: Plan) -> list[tuple[Part, str | None]]:
    """Parts that are all of one split count as a whole data set, as a single train.csv does."""
    stated = plan.stated
    # The innermost name counts, so that testbed/train-0.parquet is train.
    splits = [
        next(filter(None, map(stated.split_in_name, part.name.split("/")[::-1])), None) for part in parts
    ]
    folders = {str(PurePosixPath(part.name).parent) for part in parts}
    sets = sorted(
        {folder.partition("/")[0] for folder in folders if not stated.split_in_name(folder.partition("/")[0])}
    )
    if len(sets) > 1 and not stated.files:
        plan.doubt(
            f"{plan.path} has parts in several folders, which could be different data sets.",
            [*(f"--files={folder}/*" for folder in sets[:5] if folder != "."), "--files=*"],
        )
    if len(set(splits) - {None}) < 2 and not stated.split_names:
        return [(part, None) for part in parts]
    pairs = list(zip(parts, splits, strict=True))
    if odd := [part.name for part, split in pairs if split is None]:
        word = PurePosixPath(odd[0]).name.partition("-")[0].partition(".")[0]
        plan.doubt(
            f"The name of {odd[0]} gives no split, unlike those of the other files.",
            [f"--split_names=train={word}", "--files=PATTERN,PATTERN"],
        )
    return pairs


def _with_image_list(row: dict[str, Any]) -> dict[str, Any]:
    """Gives a conversation's sample the column "images": in the order that it lists, or else by name."""
    if not row.keys() & {*CONVERSATION_COLUMNS, "prompt"}:
        return row
    members = [row.pop(name) for name, value in list(row.items()) if isinstance(value, Embedded)]
    members.sort(key=lambda image: (len(image.name), image.name))
    listed = as_list(row.pop("images", None) or row.pop("json.image", None) or [])
    named = [image for name in listed for image in members if f".{image.name}".endswith(f".{name}")]
    return row | {"images": named if len(named) == len(listed) >= len(members) else members or listed}


def _with_text(row: dict[str, Any], plan: Plan) -> dict[str, Any] | UserError:
    """As in a text file beside an image, each line is a caption."""
    for name, value in row.items():
        if isinstance(value, bytes):
            try:
                text, _ = decode_text(value, f"its {name}", plan.stated.encoding)
            except UserError as error:
                return RowError(error, {"split": row.get("split")})
            lines = [line for _, line in numbered_lines(text)]
            row[name] = lines[0] if len(lines) == 1 else lines
    return row


def _image_columns(row: dict[str, Any], plan: Plan) -> Columns:
    """A column of images comes before one of file names, which then gives the ids."""
    held = [name for name, value in row.items() if any(isinstance(each, Embedded) for each in as_list(value))]
    usual = [name for name in held if name.lower() in (*FILE_COLUMNS, "images")]
    if len(usual or held) > 1 and not plan.stated.columns_of("file"):
        plan.doubt(
            f"{plan.path} has several columns of images.", (f"--columns=image={x}" for x in usual or held)
        )
    if not held:
        return {}
    return {
        "file": [(usual or held)[0].lower()],
        "id": [x for x in ("image_id", *FILE_COLUMNS) if x not in held],
    }


def _holds_image(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_image, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Embedded)


def _named(entries: list[Entry]) -> list[Entry]:
    """Each row holds its own copy of its image. Copies with one name and content become one entry.

    An image without a name is known by its checksum, so that the order of the rows doesn't matter.
    """
    repeated = set(repeated_names(entries))
    unclear = [entry for entry in entries if entry.location and (not entry.file or entry.file in repeated)]
    digests = checksums([str(entry.location) for entry in unclear], cache_dir())
    groups: dict[str, dict[tuple[str, str | None], Entry]] = defaultdict(dict)
    for entry, digest in zip(unclear, digests, strict=True):
        digest = name_of(str(entry.location)) if digest.startswith(UNREADABLE) else digest
        if (known := groups[entry.file].setdefault((digest, entry.split), entry)) is not entry:
            known.extend(entry.items, entry.columns)
    for name, own in groups.items():
        contents, splits = Counter(digest for digest, _ in own), Counter(split for _, split in own)
        for (digest, split), entry in own.items():
            if not name or splits[split] > 1:
                entry.file = f"{digest}-{Path(name).name}" if name else digest
            if contents[digest] > 1 or (name and len(splits) > 1):
                entry.file = f"{split}/{entry.file}"
    merged = set(map(id, unclear)) - {id(entry) for own in groups.values() for entry in own.values()}
    entries = [entry for entry in entries if id(entry) not in merged]
    for entry in entries:
        entry.id = entry.file if entry.id == "" else entry.id
    return entries
