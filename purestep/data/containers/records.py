"""What every container is read into: parts, whose rows say where their images lie."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from purestep.utils import archives
from purestep.utils.errors import UserError

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
CONTAINER_SUFFIXES = (".parquet", ".arrow", *TAR_SUFFIXES)

Rows = Iterator[tuple[str, dict[str, Any]]]  # where each row is, for messages, and its values by column


@dataclass(frozen=True, slots=True)
class EmbeddedImage:
    """An image inside a container.

    Attributes:
        name: the name that is stored with the image, if any. It need not be unique.
        location: where its bytes lie. See `images/locations.py`.
    """

    name: str | None
    location: str


@dataclass(frozen=True)
class Part:
    """One file of a container.

    Attributes:
        path: the file.
        name: its path from the data's folder.
        rows: gives its rows. The file isn't opened until they are iterated.
    """

    path: Path
    name: str
    rows: Callable[[], Rows]


@dataclass(frozen=True)
class Container:
    """A data set whose files hold both its rows and its images.

    Attributes:
        format: "parquet", "datasets" or "webdataset".
        parts: its files.
    """

    format: str
    parts: list[Part]


def may_hold_container(path: Path) -> bool:
    """Returns whether `path` is a folder, or is named like a container's file."""
    return path.name.lower().endswith(CONTAINER_SUFFIXES) or archives.is_dir(path)


def damaged_index_error(index: Path) -> UserError:
    """Returns the error for a part's `index` in the cache that turns out to be damaged while it is read."""
    return UserError(f"The index {index} is damaged. Delete it, and it is made again.")
