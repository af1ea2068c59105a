"""Shows what the cache holds, and prunes it."""

import os
from argparse import Namespace
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from tqdm import tqdm

from purestep.cli.output import Output
from purestep.utils.cache import KINDS, files_of, list_entries, remove_if_unused, reserved
from purestep.utils.errors import UserError
from purestep.utils.files import cache_dir


@dataclass(frozen=True)
class Entry:
    """`in_use` is None where it can't be told: in a cache that is read-only, or has no locks."""

    kind: str
    path: str
    bytes: int
    in_use: bool | None


def run(arguments: Namespace) -> Output:
    kept, removed = [], []
    for kind in KINDS:
        for path in list_entries(kind):
            entry = Entry(kind, str(path), _size(path), _is_in_use(path))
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
    lines = [f"{cache_dir()} holds {_summary(kept)}.", *_lines_by_kind(kept)]
    if arguments.prune:
        lines.insert(0, f"Removed {_summary(removed)}.")
    elif unused := [entry for entry in kept if entry.in_use is False]:
        lines.append(f"purestep cache --prune would remove {_summary(unused)}.")
    return Output(fields, "\n".join(lines))


def _size(entry: Path) -> int:
    size = 0
    for file in files_of(entry):
        with suppress(FileNotFoundError):  # A live writer has renamed it.
            size += file.stat().st_size
    return size


def _is_in_use(entry: Path) -> bool | None:
    try:
        with reserved(entry) as is_unused:
            return not is_unused
    except OSError:
        return None


def _prune(entry: Path) -> bool:
    try:
        return remove_if_unused(entry)
    except OSError as error:
        raise UserError(
            f"Can't prune {entry}: {os.strerror(error.errno or 0)}. Pruning needs the right to write to the "
            "cache, and a file system with locks, which tell what is in use. Without locks, delete the "
            f"folders {', '.join(KINDS)} yourself while no run is using them."
        ) from None


def _summary(entries: list[Entry]) -> str:
    size = tqdm.format_sizeof(sum(entry.bytes for entry in entries), "B")
    return f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'} ({size})" if entries else "nothing"


def _lines_by_kind(entries: list[Entry]) -> list[str]:
    lines = []
    for kind in dict.fromkeys(entry.kind for entry in entries):
        of_kind = [entry for entry in entries if entry.kind == kind]
        in_use = [entry for entry in of_kind if entry.in_use]
        lines.append(f"  {kind:12}{_summary(of_kind)}" + (f", in use: {_summary(in_use)}" if in_use else ""))
    return lines
