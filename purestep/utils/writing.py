"""Writes files so that each is whole or absent, and so that a failure names its cause.

Every write of purestep goes through here.
"""

import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from purestep.utils.errors import UserError
from purestep.utils.os_errors import cause_and_remedy, error_number


class WriteError(UserError):
    """A write that the operating system has refused, as on a full disk."""


@contextmanager
def explain_write_errors(path: Path, what: str = "") -> Iterator[None]:
    """Turns the operating system's errors in the block into a `WriteError` with the cause and the remedy.

    Args:
        path: the file or folder that the block writes.
        what: the words before the path in the message, such as "the checkpoint ".
    """
    try:
        yield
    except Exception as error:
        is_explained = isinstance(error, UserError) and not isinstance(error, WriteError)
        number = error_number(error)
        if is_explained or number is None:
            raise
        raise WriteError(f"Can't write {what}{path}: {cause_and_remedy(number, path)}") from error


@contextmanager
def replace_atomically(path: Path, what: str = "", is_only_writer: bool = False) -> Iterator[Path]:
    """Yields a temporary path. The file or folder that the block writes there then replaces `path`.

    If the block fails or writes nothing, `path` stays as it was.

    Args:
        path: where the result belongs. Missing folders above it are created.
        what: as for `explain_write_errors`.
        is_only_writer: whether no other process can be writing `path`. Then the temporary name is always
            the same, so that what a killed predecessor has left is removed.

    Example:
        >>> import tempfile
        >>> from pathlib import Path
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with replace_atomically(Path(folder, "scores.txt")) as partial:
        ...         _ = partial.write_text("0.9")
        ...     Path(folder, "scores.txt").read_text()
        '0.9'
    """
    target = path.parent.resolve() / path.name
    tag = "" if is_only_writer else f".{os.urandom(8).hex()}"
    partial = target.with_name(f".{target.name[:100]}{tag}.partial")
    with explain_write_errors(path, what):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            _remove(partial)
            yield partial
            if partial.exists():
                sync(partial)
                partial.replace(target)
        finally:
            _remove(partial)


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def sync(path: Path) -> None:
    """Waits until the file at `path`, or a folder's list of names, has reached the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Replaces the file at `path` with `content`. A reader sees the old file or the new one, never a part."""
    with replace_atomically(path) as partial:
        partial.write_bytes(content)


def json_bytes(value: object, indent: int | None = 1) -> bytes:
    """Returns `value` as JSON in UTF-8, indented by `indent` or else on one line, with a final line feed."""
    text = json.dumps(value, indent=indent, ensure_ascii=False) + "\n"
    return text.encode(errors="backslashreplace")  # A lone surrogate becomes its escape.


def write_json(path: Path, value: object, indent: int | None = 1) -> None:
    """Replaces the file at `path` with `value` as JSON, indented by `indent` or else on one line."""
    write_atomically(path, json_bytes(value, indent))


def append(path: Path, content: bytes) -> None:
    """Adds `content` to the file at `path`. If not all of it fits, the file is cut back to where it was."""
    with explain_write_errors(path), path.open("ab", buffering=0) as file:
        size = file.tell()
        rest = memoryview(content)
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            file.truncate(size)
            raise


@contextmanager
def warn_if_write_fails() -> Iterator[None]:
    """Turns a `WriteError` into a warning, for a write to the cache that only saves time later."""
    try:
        yield
    except WriteError as error:
        logging.getLogger("purestep").warning(f"{error} Until then, each launch repeats this work.")
