"""Keeps what was derived from a file in the cache, until that file changes."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from purestep.base.files import file_stamp
from purestep.base.writing import atomic


def derived(source: Path, suffix: str, cache_dir: Path, write: Callable[[BinaryIO], None]) -> Path:
    """The file that `write` fills. It is written once, and replaces those of the source's earlier states."""
    folder = cache_dir.absolute() / "containers" / _hash(str(source.resolve()))
    target = folder / f"{_hash(file_stamp(str(source)))}{suffix}"
    if target.exists():
        return target
    with atomic(target, f"the index of {source} to ") as partial:
        with partial.open("wb") as file:
            write(file)
        if target.exists():  # Another process was quicker, and may be reading its file.
            partial.unlink()
    for outdated in set(folder.glob(f"*{suffix}")) - {target}:
        outdated.unlink(missing_ok=True)
    return target


def _hash(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:16]
