"""Reads text as people save it."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from purestep.utils import archives
from purestep.utils.errors import UserError, require

MAX_LINE = 1_000_000  # characters, in a table


def decode_text(raw: bytes, name: object, encoding: str | None = None) -> tuple[str, str]:
    """Returns the text, whose lines end with a line feed, and its encoding. By default that is Unicode's.

    `name` is for messages.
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
    # Files that were joined keep their marks.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n").removeprefix("\ufeff")
    return text, encoding.removesuffix("-sig")


def read_text(path: Path, encoding: str | None = None) -> str:
    return decode_text(archives.read_bytes(path), path, encoding)[0]


def require_encoding(name: str) -> None:
    try:
        b" ".decode(name, "ignore")
    except (LookupError, UnicodeError):
        raise UserError(f"--encoding (Data.encoding): Python knows no text encoding {name!r}.") from None


def require_short_lines(text: str, path: Path) -> None:
    for number, line in enumerate(text.split("\n"), 1):
        if len(line) > MAX_LINE:
            raise UserError(f"{path}, line {number} is longer than the limit of {MAX_LINE:,} characters.")


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {first_line + error.lineno - 1}: invalid JSON ({error.msg})."
        ) from None
    except RecursionError:
        raise UserError(f"{path}, line {first_line}: the JSON is nested too deeply.") from None
    except ValueError as error:  # A number of thousands of digits.
        raise UserError(f"{path}, line {first_line}: invalid JSON ({error}).") from None


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that aren't blank. Unlike `splitlines`, a form feed or U+2028 in a caption ends none."""
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "purestep"
    return Path(os.environ.get("PURESTEP_CACHE") or default).expanduser()


def file_stamp(path: str) -> str:
    """Changes whenever the file is written."""
    stat = os.stat(path)
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
