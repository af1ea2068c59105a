"""Every write goes through here. It is whole or absent, and if it fails it names the cause."""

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
    """The operating system has refused a write."""


@contextmanager
def writing(path: Path, what: str = "") -> Iterator[None]:
    """`what` stands before the path in the message, as "the checkpoint " does."""
    try:
        yield
    except Exception as error:
        is_explained = isinstance(error, UserError) and not isinstance(error, WriteError)
        if is_explained or (number := error_number(error)) is None:
            raise
        raise WriteError(f"Can't write {what}{path}: {cause_and_remedy(number, path)}") from error


@contextmanager
def atomic(path: Path, what: str = "", is_only_writer: bool = False) -> Iterator[Path]:
    """Gives a new path for a file or a folder, which takes the place of `path` once it is whole.

    The only writer of a path also removes what a killed predecessor has left.
    """
    target = path.parent.resolve() / path.name
    partial = target.with_name(f".{target.name[:100]}{'' if is_only_writer else _unique()}.partial")
    with writing(path, what):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            _remove(partial)
            yield partial
            if partial.exists():
                sync(partial)
                partial.replace(target)
        finally:
            _remove(partial)


def _unique() -> str:
    return f".{os.urandom(8).hex()}"


def _remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    with atomic(path) as partial:
        partial.write_bytes(content)


def json_bytes(value: object, indent: int | None = 1) -> bytes:
    text = json.dumps(value, indent=indent, ensure_ascii=False) + "\n"
    return text.encode(errors="backslashreplace")  # A lone surrogate becomes its escape.


def write_json(path: Path, value: object, indent: int | None = 1) -> None:
    write_atomically(path, json_bytes(value, indent))


def append(path: Path, content: bytes) -> None:
    """If not all of it fits, the file is cut back to where it was."""
    with writing(path), path.open("ab", buffering=0) as file:
        size, rest = file.tell(), memoryview(content)
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            file.truncate(size)
            raise


@contextmanager
def only_saving_time() -> Iterator[None]:
    """For a write to the cache that the command can do without."""
    try:
        yield
    except WriteError as error:
        logging.getLogger("purestep").warning(f"{error} Until then, each launch repeats this work.")
