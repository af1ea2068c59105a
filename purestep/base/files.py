"""Reads text as people save it."""

import json
import logging
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer

from purestep.base import archives
from purestep.base.errors import UserError, require

MAX_LINE = 1_000_000  # characters, in a table
# By charset_normalizer's measure, Western text stays below this, and most Chinese or Cyrillic above.
_GARBLED = 0.5
_REMEDY = (
    "Save it as UTF-8 or, for a data set, state its encoding with --encoding (Data.encoding), such as "
    "cp1250, cp1251, gbk or shift_jis."
)


class Decoded(NamedTuple):
    text: str
    encoding: str
    warning: str | None  # for text that was only taken for Windows-1252
    is_garbled: bool


def decoded(path: Path, encoding: str | None = None) -> Decoded:
    """Unless the `encoding` is given, it is UTF-8, UTF-16 or Windows-1252. Lines end with a line feed."""
    raw = archives.read_bytes(path)
    # Nearly any bytes are valid UTF-16, so without a BOM it is offered only for a start that looks like it.
    usual = ["utf_16_le", "utf_16_be"] if 0 in raw[:2] else ["utf_8", "utf_16", "cp1252"]
    try:
        if encoding:
            text, chaos = raw.decode(encoding), 0.0
        else:
            matches = charset_normalizer.from_bytes(raw, cp_isolation=usual, threshold=math.inf)
            # By its own ranking, the library would take some valid UTF-8 for Windows-1252.
            best = min(matches, key=lambda match: match.encoding == "cp1252", default=None)
            text, chaos = (str(best), best.chaos) if best is not None else (raw.decode(), 0.0)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this isn't valid {encoding or 'UTF-8'}. {_REMEDY}") from None
    require("\0" not in text, f"{path} is not a text file.")
    # Files that were joined keep their marks.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n").removeprefix("\ufeff")
    name, warning = encoding or (best.encoding if best else "utf_8").replace("_", "-"), None
    if not encoding and name == "cp1252" and (sample := re.search(r"[ -~]{0,20}[^\0-\x7f].{0,40}", text)):
        line = text.count("\n", 0, sample.start()) + 1
        warning = (
            f"{path} isn't UTF-8. Taken for Windows-1252, its line {line} reads {sample[0]!r}. If that is "
            f"right, --encoding=cp1252 says so. {_REMEDY}"
        )
    return Decoded(text, name, warning, chaos > _GARBLED)


def read_text(path: Path, encoding: str | None = None) -> str:
    found = decoded(path, encoding)
    if found.warning:
        logging.getLogger("purestep").warning(found.warning)
    return found.text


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
    stat = os.stat(path)  # noqa: PTH116 (a Path per image would double the time)
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
