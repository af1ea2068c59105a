"""Formats tables for a terminal, and as Markdown, LaTeX and CSV. In all of them, any text stays text."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

_LATEX_ESCAPES = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{mark: f"{{{mark}}}" for mark in "[]*"},  # After a row's end, these would be its argument.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}
# An underscore inside a word means nothing in Markdown, and so needs no escape.
_MARKDOWN_MARK = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
# It allows for apostrophes that a text has already, so that `unescape_csv_cell` gives back any text.
_FORMULA = re.compile(r"'* *[=+\-@\t\r]")


def plain_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Returns `header` and `rows` in aligned columns, for a terminal.

    Example:
        >>> print(plain_table(["run", "loss"], [["baseline", "0.31"]]))
        run       loss
        baseline  0.31
    """
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in (header, *rows))


def markdown_text(text: str) -> str:
    """Returns `text` on one line, with Markdown's marks escaped."""
    return _MARKDOWN_MARK.sub(r"\\\g<0>", " ".join(text.split()))


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Returns `header` and `rows` as a table in Markdown."""
    first, *others = (f"| {' | '.join(map(markdown_text, cells))} |" for cells in (header, *rows))
    return "\n".join([first, "|" + "---|" * len(header), *others])


def latex_text(text: str) -> str:
    """Returns `text` on one line, with LaTeX's marks escaped."""
    return "".join(_LATEX_ESCAPES.get(character, character) for character in " ".join(text.split()))


def latex_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Returns `header` and `rows` as a `tabular` in LaTeX, which needs no package."""
    first, *others = (" & ".join(map(latex_text, cells)) + r" \\" for cells in (header, *rows))
    begin = rf"\begin{{tabular}}{{{'l' * len(header)}}}"
    return "\n".join([begin, r"\hline", first, r"\hline", *others, r"\hline", r"\end{tabular}"])


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """Returns `rows` as CSV, under a header of all their keys.

    Text that a spreadsheet would run as a formula gets a leading apostrophe.

    Example:
        >>> csv_text([{"caption": "=1+1"}, {"caption": "a cat", "score": -1}]).splitlines()
        ['caption,score', "'=1+1,", 'a cat,-1']
    """
    names = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_escape_csv_cell, names))
    for row in rows:
        writer.writerow(_escape_csv_cell(row.get(name)) for name in names)
    return text.getvalue()


def _escape_csv_cell(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def unescape_csv_cell(cell: str) -> str:
    """Returns the text for which `csv_text` has written `cell`."""
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell
