"""The cache's entries: their names, who is using them, and how they are removed.

An entry is a file or a folder at KIND/KEY. A process that uses one holds a shared lock on one byte of the
cache's lock file, so any number of entries costs one open file, and the system frees them when it ends.
"""

import fcntl
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from purestep import __version__
from purestep.utils import files
from purestep.utils.locks import IS_TAKEN

_LOCK_FILE = ".purestep.lock"
_KEY = "[0-9a-f]{16,64}"
# The paths of each kind's files. Nothing else is ever deleted, since the folder may hold a user's files too.
KINDS = {
    "containers": re.compile(rf"{_KEY}/{_KEY}\.(arrow|jsonl|rows)"),
    "digests": re.compile(rf"{_KEY}\.(json|npz)"),
    "features": re.compile(rf"{_KEY}/({_KEY}\.npy|[0-9a-f]{{2}}/{_KEY}\.(features|tokens|safetensors))"),
    "indexes": re.compile(rf"{_KEY}\.(json|npz)"),
}
_PARTIAL = re.compile(r"\.(.+)\.[0-9a-f]{16}\.partial")  # how `atomic` names a file until it is whole

# The system lets a process take its own locks again, so this process's are noted: descriptor and offset.
_held: set[tuple[int, int]] = set()


def entry_path(cache_dir: Path, kind: str, key: object, suffix: str = "") -> Path:
    """Returns an entry's place. The `repr` of `key` must cover all that its content depends on."""
    name = hashlib.sha256(ascii((__version__, key)).encode()).hexdigest()[:32]
    return cache_dir.absolute() / kind / f"{name}{suffix}"


def hold(entry: Path) -> Path:
    """Keeps an entry, which needn't exist yet, from being removed until this process ends, and returns it.

    The first process to hold a folder clears what killed writers have left in it.
    """
    if not _is_in_the_cache(entry):
        return entry
    # A cache that is read-only or has no locks can't be pruned either. A write that fails explains itself.
    with suppress(OSError):
        descriptor, offset = _lock_of(entry)
        with suppress(OSError), reserved(entry) as is_unused:
            if is_unused and entry.is_dir():
                partials = entry.rglob("*.partial")
                _delete(entry, [file for file in partials if _is_purestep_file(file, entry.parent)])
        fcntl.lockf(descriptor, fcntl.LOCK_SH, 1, offset)
        _held.add((descriptor, offset))
    return entry


@contextmanager
def reserved(entry: Path) -> Iterator[bool]:
    """Yields whether no live process uses the entry. If so, none can begin to until the block ends.

    It raises an OSError if the cache is read-only, or its file system has no locks.
    """
    descriptor, offset = _lock_of(entry)
    if (descriptor, offset) in _held or not _try_exclusive_lock(descriptor, offset):
        yield False
        return
    try:
        yield True
    finally:
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, offset)


def remove_if_unused(entry: Path) -> bool:
    """Deletes an entry unless a live process uses it, and returns whether it did."""
    if not _is_in_the_cache(entry):
        return False
    with reserved(entry) as is_unused:
        if is_unused:
            _delete(entry, list(files_of(entry)))
        return is_unused


def list_entries(kind: str) -> list[Path]:
    """Returns the cache's entries of one kind, also those of which only a killed writer's file is there."""
    folder = files.cache_dir().absolute() / kind
    return sorted(path for path in folder.glob("*") if any(files_of(path)))


def files_of(entry: Path) -> Iterator[Path]:
    """Yields the files that purestep has written for an entry, finished or not."""
    is_our_folder = re.fullmatch(_KEY, entry.name) and entry.is_dir() and not entry.is_symlink()
    for file in entry.rglob("*") if is_our_folder else [entry]:
        if _is_purestep_file(file, entry.parent):
            yield file


def _is_purestep_file(file: Path, kind_folder: Path) -> bool:
    name = _finished_path(file).relative_to(kind_folder).as_posix()
    return bool(KINDS[kind_folder.name].fullmatch(name)) and file.is_file() and not file.is_symlink()


def _finished_path(path: Path) -> Path:
    match = _PARTIAL.fullmatch(path.name)
    return path.with_name(match[1]) if match else path


def _delete(entry: Path, doomed: list[Path]) -> None:
    """Deletes files of an entry, and then those of its folders that this has emptied."""
    for file in doomed:
        file.unlink(missing_ok=True)
    parents = {folder for file in doomed for folder in file.parents[:2]}
    for folder in sorted(parents, reverse=True):
        if folder.is_relative_to(entry) and not any(folder.iterdir()):
            folder.rmdir()


def _is_in_the_cache(entry: Path) -> bool:
    """Returns False for one in a temporary cache, such as a prediction's, which no other process sees."""
    return entry.parent.parent == files.cache_dir().absolute()


def _try_exclusive_lock(descriptor: int, offset: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
    except OSError as error:
        if error.errno in IS_TAKEN:
            return False
        raise
    return True


def _lock_of(entry: Path) -> tuple[int, int]:
    """Returns the lock file's descriptor, and the entry's byte. Entries that share one only live longer."""
    lock_file = entry.parent.parent / _LOCK_FILE
    if not lock_file.exists():
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock_file.touch()
    offset = int(hashlib.sha256(_finished_path(entry).name.encode()).hexdigest()[:7], 16)
    return _descriptor(lock_file, lock_file.stat().st_ino), offset


@cache
def _descriptor(lock_file: Path, inode: int) -> int:
    """Opens the file for good: closing it would free all locks. `inode` tells a cache that was made anew."""
    return os.open(lock_file, os.O_RDWR if os.access(lock_file, os.W_OK) else os.O_RDONLY)
