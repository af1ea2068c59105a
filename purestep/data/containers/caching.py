"""Keeps what was derived from a file in the cache, under a key of that file's content."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from purestep.utils.cache import entry_path, hold, remove_if_unused
from purestep.utils.digest_cache import file_digest, last_digest, require_digest
from purestep.utils.errors import UserError
from purestep.utils.writing import atomic


def derived(
    source: Path, suffix: str, cache_dir: Path, write: Callable[[BinaryIO], None], version: str = ""
) -> Path:
    """Returns the file that `write` fills. It is written once for each content that the source has.

    `version` is that of any library which `write` reads the source with.
    """
    earlier_digest = last_digest(source, cache_dir)
    try:
        digest = file_digest(source, cache_dir)
    except OSError as error:
        raise UserError(f"Can't read {source}: {error.strerror}.") from None
    if earlier_digest not in (None, digest):
        with suppress(OSError):  # What can't be removed only takes room.
            remove_if_unused(entry_path(cache_dir, "containers", (earlier_digest, suffix, version)))

    folder = hold(entry_path(cache_dir, "containers", (digest, suffix, version)))
    target = folder / f"{digest[:32]}{suffix}"
    if target.exists():
        return target
    with atomic(target, f"the index of {source} to ") as partial:
        with partial.open("wb") as file:
            write(file)
        require_digest(source, digest, cache_dir)
        if target.exists():  # Another process was quicker, and may be reading its file.
            partial.unlink()
    return target
