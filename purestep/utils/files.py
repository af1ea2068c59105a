"""Reads text and JSON files as people save them, and tells when a file has changed."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from purestep.utils import archives
from purestep.utils.errors import UserError, require

MAX_LINE = 1_000_000  # characters, in a table


class JsonError(UserError):
    """JSON that can't be parsed. The message names the file and the line.

    Attributes:
        cause: what is wrong, without the file and the line.
    """

    cause: str


def decode_text(raw: bytes, name: object, encoding: str | None = None) -> tuple[str, str]:
    r"""Decodes the content of a text file.

    Args:
        raw: the file's bytes.
        name: what messages call the file.
        encoding: the one that the user has stated. By default it is UTF-8, UTF-16 or UTF-32.

    Returns:
        The text, with line feeds between its lines and without byte order marks, and its encoding.

    Example:
        >>> decode_text("a\r\nb".encode("utf-16"), "notes.txt")
        ('a\nb', 'utf-16')
    """
    encoding = encoding or json.detect_encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{name}, line {line}: this isn't valid {encoding}. Save it as UTF-8 or, for a data set, state "
            "its encoding (Data.encoding). --encoding=cp1252 is Excel's usual one for Western languages, and "
            "others are cp1250, cp1251, gbk and shift_jis."
        ) from None
    require("\0" not in text, f"{name} is not a text file.")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Files that were joined keep their byte order marks, each at the start of a line.
    text = text.replace("\n\ufeff", "\n").removeprefix("\ufeff")
    return text, encoding.removesuffix("-sig")


def read_text(path: Path, encoding: str | None = None) -> str:
    """Reads a text file.

    Args:
        path: the file. It may be gzipped, or lie in a zip file.
        encoding: as for `decode_text`.
    """
    return decode_text(archives.read_bytes(path), path, encoding)[0]


def require_encoding(name: str) -> None:
    """Raises a `UserError` unless Python knows a text encoding called `name`."""
    try:
        b" ".decode(name, "ignore")
    except (LookupError, UnicodeError):
        raise UserError(f"--encoding (Data.encoding): Python knows no text encoding {name!r}.") from None


def require_short_lines(text: str, path: Path) -> None:
    """Raises a `UserError` if `text`, which is from the file at `path`, has a line longer than `MAX_LINE`."""
    for number, line in enumerate(text.split("\n"), 1):
        if len(line) > MAX_LINE:
            raise UserError(f"{path}, line {number} is longer than the limit of {MAX_LINE:,} characters.")


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    """Parses JSON, and raises a `JsonError` that names the line if it is invalid.

    Args:
        text: the JSON.
        path: the file that it is from.
        first_line: the line of that file on which `text` starts.
    """
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise _json_error(path, first_line + error.lineno - 1, f"invalid JSON ({error.msg}).") from None
    except RecursionError:
        raise _json_error(path, first_line, "the JSON is nested too deeply.") from None
    except ValueError as error:  # A number has thousands of digits.
        raise _json_error(path, first_line, f"invalid JSON ({error}).") from None


def _json_error(path: Path, line: int, cause: str) -> JsonError:
    error = JsonError(f"{path}, line {line}: {cause}")
    error.cause = cause  # With another constructor, the error couldn't be pickled.
    return error


def read_json(path: Path) -> Any:
    """Reads and parses the JSON file at `path`, which may be gzipped, or lie in a zip file."""
    return parse_json(read_text(path), path)


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yields each line of `text` that isn't blank, after its number, which counts from 1.

    Only a line feed ends a line. `str.splitlines` would also cut a caption at a form feed or U+2028.
    """
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def file_stamp(path: str) -> str:
    """Returns the size and time stamps of the file at `path` as a text, which changes with every write."""
    stat = os.stat(path)  # noqa: PTH116 (a Path for each image would double the time)
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
