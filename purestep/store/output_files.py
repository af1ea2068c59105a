"""Keeps `--out` from overwriting anything but an earlier output of the same command."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from purestep.store.run_folder import EXPORT_DESCRIPTION, RunFolder
from purestep.utils.errors import require
from purestep.utils.files import cache_dir
from purestep.utils.writing import WriteError, write_atomically


def require_free(out: Path, inputs: Iterable[Path] = (), flag: str = "--out") -> None:
    """What the path alone tells, so that a command can ask before its work."""
    target = out.resolve()
    require(
        target.is_file() or not target.exists(), f"{flag}: {out} is not a regular file. Give a file's name."
    )
    require(
        not (target.exists() and any(each.exists() and target.samefile(each) for each in inputs)),
        f"{flag}: {out} is one of this command's inputs. Choose another name.",
    )
    for folder in map(RunFolder, target.parents):
        if folder.is_run() or (folder.path / EXPORT_DESCRIPTION).exists():
            require(
                not folder.is_reserved(folder.name_of(target)),
                f"{flag}: {out} is a file of {folder.path}. Choose another name.",
            )


def write_output(
    out: Path, content: bytes, command: str, is_like: Callable[[bytes], object], flag: str = "--out"
) -> None:
    """An earlier output is one that the cache has noted, or one that `is_like` the new one."""
    require_free(out, flag=flag)
    earlier = out.read_bytes() if out.exists() else b""
    require(
        not earlier or _note(command, earlier).exists() or is_like(earlier),
        f"{flag}: {out} exists, and is not an earlier output of purestep {command}. Choose another name, or "
        "delete it first.",
    )
    write_atomically(out.resolve() if out.is_symlink() else out, content)
    with suppress(WriteError):
        write_atomically(_note(command, content), b"")


def _note(command: str, content: bytes) -> Path:
    return cache_dir() / "outputs" / f"{command}.{hashlib.sha256(content).hexdigest()[:32]}"
