"""`purestep cache` shows what the cache holds, and prunes it."""

import os
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from tqdm import tqdm

from purestep.cli import flags
from purestep.cli.output import Output
from purestep.utils.cache import KINDS, cache_dir, files_of, list_entries, remove_if_unused, reserve
from purestep.utils.errors import UserError


@dataclass(frozen=True)
class Entry:
    """One entry of the cache.

    Attributes:
        kind: the folder of the cache that it lies in.
        path: its file or folder.
        bytes: its size.
        in_use: whether a live process holds it. None in a cache that is read-only, or has no locks.
    """

    kind: str
    path: str
    bytes: int
    in_use: bool | None


def add_flags(parser: ArgumentParser) -> None:
    """Adds the command's flags to `parser`."""
    parser.add_argument(
        "--prune", action="store_true", help="delete the entries that no live process is using"
    )
    flags.add_json(parser)


def run(arguments: Namespace) -> Output:
    """Lists the cache's entries, and deletes the unused ones if `arguments` say so."""

    kept, removed = [], []
    for kind in KINDS:
        for path in list_entries(kind):
            entry = Entry(kind, str(path), _count_bytes(path), _is_in_use(path))
            if arguments.prune and _prune(path):
                removed.append(entry)
            else:
                kept.append(entry)
    fields = {
        "cache": str(cache_dir()),
        "bytes": sum(entry.bytes for entry in kept),
        "entries": [asdict(entry) for entry in kept],
        "removed": [asdict(entry) for entry in removed],
    }
    lines = [f"{cache_dir()} holds {_describe_entries(kept)}.", *_describe_each_kind(kept)]
    unused = [entry for entry in kept if entry.in_use is False]
    if arguments.prune:
        lines.insert(0, f"Removed {_describe_entries(removed)}.")
    elif unused:
        lines.append(f"purestep cache --prune would remove {_describe_entries(unused)}.")
    return Output(fields, "\n".join(lines))


def _count_bytes(entry: Path) -> int:

    size = 0
    for file in files_of(entry):
        with suppress(FileNotFoundError):  # A live writer has renamed the file.
            size += file.stat().st_size
    return size


def _is_in_use(entry: Path) -> bool | None:

    try:
        with reserve(entry) as is_unused:
            return not is_unused
    except OSError:
        return None


def _prune(entry: Path) -> bool:
    """Deletes the entry unless it is in use, and returns whether it has."""

    try:
        return remove_if_unused(entry)
    except OSError as error:
        raise UserError(
            f"Can't prune {entry}: {os.strerror(error.errno or 0)}. Pruning needs the right to write to the "
            "cache, and a file system with locks, which tell what is in use. Without locks, delete the "
            f"folders {', '.join(KINDS)} yourself while no run is using them."
        ) from None


def _describe_entries(entries: list[Entry]) -> str:
    """Returns a phrase such as "2 entries (1.50MB)"."""

    if not entries:
        return "nothing"
    noun = "entry" if len(entries) == 1 else "entries"
    size = tqdm.format_sizeof(sum(entry.bytes for entry in entries), "B")
    return f"{len(entries)} {noun} ({size})"


def _describe_each_kind(entries: list[Entry]) -> list[str]:
    lines = []
    for kind in dict.fromkeys(entry.kind for entry in entries):
        of_kind = [entry for entry in entries if entry.kind == kind]
        in_use = [entry for entry in of_kind if entry.in_use]
        line = f"  {kind:12}{_describe_entries(of_kind)}"
        if in_use:
            line += f", in use: {_describe_entries(in_use)}"
        lines.append(line)
    return lines
