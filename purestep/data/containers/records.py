"""What every container is read into: parts, whose rows say where their images lie."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from purestep.utils import archives

TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
SUFFIXES = (".parquet", ".arrow", *TARS)

Rows = Iterator[tuple[str, dict[str, Any]]]  # where each row is, for messages, and its values by column


@dataclass(frozen=True, slots=True)
class Embedded:
    """An image inside a container. `name` is the one stored with it, which need not be unique."""

    name: str | None
    location: str


@dataclass(frozen=True)
class Part:
    """One file. `name` counts from the data's folder. The file isn't opened until `rows()` is iterated."""

    path: Path
    name: str
    rows: Callable[[], Rows]


@dataclass(frozen=True)
class Container:
    format: str  # "parquet", "datasets" or "webdataset"
    parts: list[Part]


def may_hold_container(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES) or archives.is_dir(path)
