"""The cache's entries: where they lie, who is using them, and how they are removed.

An entry is a file or a folder at KIND/KEY. A process that uses one holds a shared lock on one byte of the
cache's lock file, so any number of entries costs one open file, and the system frees them when it ends.
`derived_files.py` reads and writes most entries.
"""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from purestep import __version__
from purestep.utils.errors import LOCK_IS_TAKEN
from purestep.utils.hashing import hash_text

_LOCK_FILE = ".purestep.lock"
_KEY = "[0-9a-f]{16,64}"
# The paths of each kind's files. Nothing else is ever deleted, since the folder may hold a user's files too.
KINDS = {
    "containers": re.compile(rf"{_KEY}/{_KEY}\.(arrow|jsonl|rows)"),
    "digests": re.compile(rf"{_KEY}\.(json|npz)"),
    "features": re.compile(rf"{_KEY}/({_KEY}\.npy|[0-9a-f]{{2}}/{_KEY}\.(features|tokens|safetensors))"),
    "indexes": re.compile(rf"({_KEY}/)?{_KEY}\.(json|npz)"),
}
_PARTIAL = re.compile(r"\.(.+)\.[0-9a-f]{16}\.partial")  # how `replace_atomically` names an unfinished file

# The system lets a process take its own locks again, so this process's are noted: descriptor and offset.
_held_locks: set[tuple[int, int]] = set()


def cache_dir() -> Path:
    """Returns the cache's folder: $PURESTEP_CACHE, or else `purestep` in $XDG_CACHE_HOME or ~/.cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "purestep"
    return Path(os.environ.get("PURESTEP_CACHE") or default).expanduser()


def entry_path(cache_dir: Path, kind: str, key: object, suffix: str = "") -> Path:
    """Returns the path of an entry, which needn't exist.

    Args:
        cache_dir: the cache's folder.
        kind: one of `KINDS`.
        key: a value whose `repr` covers all that the entry's content depends on.
        suffix: that of a file, such as ".json". A folder has none.
    """
    name = hash_text(ascii((__version__, key)), digits=32)
    return cache_dir.absolute() / kind / f"{name}{suffix}"


def hold(entry: Path) -> Path:
    """Keeps `entry`, which needn't exist yet, from being removed until this process ends, and returns it.

    The first process to hold a folder clears what killed writers have left in it.
    """
    if not _is_in_the_cache(entry):
        return entry
    # A cache that is read-only or has no locks can't be pruned either. A write that fails explains itself.
    with suppress(OSError):
        descriptor, offset = _find_lock(entry)
        with suppress(OSError), reserve(entry) as is_unused:
            if is_unused and entry.is_dir():
                partials = entry.rglob("*.partial")
                _delete_files(entry, [file for file in partials if _is_purestep_file(file, entry.parent)])
        fcntl.lockf(descriptor, fcntl.LOCK_SH, 1, offset)
        _held_locks.add((descriptor, offset))
    return entry


@contextmanager
def reserve(entry: Path) -> Iterator[bool]:
    """Yields whether no live process uses `entry`. If so, none can begin to until the block ends.

    Raises:
        OSError: if the cache is read-only, or its file system has no locks.
    """
    descriptor, offset = _find_lock(entry)
    if (descriptor, offset) in _held_locks or not _try_exclusive_lock(descriptor, offset):
        yield False
        return
    try:
        yield True
    finally:
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, offset)


def remove_if_unused(entry: Path) -> bool:
    """Deletes `entry` unless a live process uses it, and returns whether it did."""
    if not _is_in_the_cache(entry):
        return False
    with reserve(entry) as is_unused:
        if is_unused:
            _delete_files(entry, list(files_of(entry)))
        return is_unused


def list_entries(kind: str) -> list[Path]:
    """Returns the cache's entries of one `kind`, also those of which only a killed writer's file is there."""
    folder = cache_dir().absolute() / kind
    return sorted(path for path in folder.glob("*") if any(files_of(path)))


def files_of(entry: Path) -> Iterator[Path]:
    """Yields the files that purestep has written for `entry`, finished or not."""
    is_our_folder = re.fullmatch(_KEY, entry.name) and entry.is_dir() and not entry.is_symlink()
    candidates = entry.rglob("*") if is_our_folder else [entry]
    for file in candidates:
        if _is_purestep_file(file, entry.parent):
            yield file


def _is_purestep_file(file: Path, kind_folder: Path) -> bool:
    name = _finished_path(file).relative_to(kind_folder).as_posix()
    return bool(KINDS[kind_folder.name].fullmatch(name)) and file.is_file() and not file.is_symlink()


def _finished_path(path: Path) -> Path:
    match = _PARTIAL.fullmatch(path.name)
    return path.with_name(match[1]) if match else path


def _delete_files(entry: Path, files: list[Path]) -> None:
    """Deletes files of an entry, and then those of its folders that this has emptied."""
    for file in files:
        file.unlink(missing_ok=True)
    parents = {folder for file in files for folder in file.parents[:2]}
    for folder in sorted(parents, reverse=True):
        if folder.is_relative_to(entry) and not any(folder.iterdir()):
            folder.rmdir()


def _is_in_the_cache(entry: Path) -> bool:
    """Returns False for an entry in a private cache, such as a prediction's, which no other process sees."""
    return entry.parent.parent == cache_dir().absolute()


def _try_exclusive_lock(descriptor: int, offset: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
    except OSError as error:
        if error.errno in LOCK_IS_TAKEN:
            return False
        raise
    return True


def _find_lock(entry: Path) -> tuple[int, int]:
    """Returns the lock file's descriptor, and the entry's byte. Entries that share one only live longer."""
    lock_file = entry.parent.parent / _LOCK_FILE
    if not lock_file.exists():
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock_file.touch()
    offset = int(hash_text(_finished_path(entry).name, digits=7), 16)
    return _open_lock_file(lock_file, lock_file.stat().st_ino), offset


@cache
def _open_lock_file(lock_file: Path, inode: int) -> int:
    """Opens the file for good: closing it would free all locks. `inode` tells a cache that was made anew."""
    return os.open(lock_file, os.O_RDWR if os.access(lock_file, os.W_OK) else os.O_RDONLY)
