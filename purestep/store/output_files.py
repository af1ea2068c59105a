"""Keeps `--out` from overwriting anything but an earlier output of the same command."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from purestep.store.run_folder import EXPORT_DESCRIPTION, RunFolder
from purestep.utils.cache import cache_dir
from purestep.utils.errors import require
from purestep.utils.hashing import hash_bytes
from purestep.utils.writing import WriteError, write_atomically


def require_free(out: Path, inputs: Iterable[Path] = (), flag: str = "--out") -> None:
    """Raises if the path alone shows that a command mustn't write there. A command asks before its work.

    Args:
        out: the path that the user has given.
        inputs: the files that the command reads.
        flag: the flag that gave the path, for the message.
    """
    target = out.resolve()
    require(
        target.is_file() or not target.exists(), f"{flag}: {out} is not a regular file. Give a file's name."
    )
    require(
        not (target.exists() and any(file.exists() and target.samefile(file) for file in inputs)),
        f"{flag}: {out} is one of this command's inputs. Choose another name.",
    )
    for folder in map(RunFolder, target.parents):
        if folder.is_run() or (folder.path / EXPORT_DESCRIPTION).exists():
            require(
                not folder.is_reserved(folder.name_of(target)),
                f"{flag}: {out} is a file of {folder.path}. Choose another name.",
            )


def write_output(
    out: Path, content: bytes, command: str, looks_like_output: Callable[[bytes], object], flag: str = "--out"
) -> None:
    """Writes a command's output, unless that would overwrite anything but an earlier one.

    Args:
        out: the path that the user has given.
        content: what to write.
        command: the command's name. The cache notes each of its outputs by a digest.
        looks_like_output: tells whether a file's content is an earlier output that the cache doesn't know.
        flag: the flag that gave the path, for the message.
    """
    require_free(out, flag=flag)
    earlier = out.read_bytes() if out.exists() else b""
    require(
        not earlier or _note_path(command, earlier).exists() or looks_like_output(earlier),
        f"{flag}: {out} exists, and is not an earlier output of purestep {command}. Choose another name, or "
        "delete it first.",
    )
    write_atomically(out.resolve() if out.is_symlink() else out, content)
    with suppress(WriteError):
        write_atomically(_note_path(command, content), b"")


def _note_path(command: str, content: bytes) -> Path:
    return cache_dir() / "outputs" / f"{command}.{hash_bytes(content, digits=32)}"
