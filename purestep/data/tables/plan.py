"""The plan of a reading. The readers enter each choice as they make it, so that it can be shown."""

import logging
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from purestep.data.tables.reading_settings import FIELDS, ReadingSettings
from purestep.utils import archives
from purestep.utils.errors import require, some
from purestep.utils.files import decode_text

_STORED_FILES = 100


@dataclass
class Plan:
    """`notes` say how values were converted, and `warnings` what may be wrong.

    Each of the `doubts` names several plausible readings. The first was taken, so that it can be shown.

    Text is put on one line, unless it is read `as_written`. A row's other columns are those that aren't among
    the `used_columns`, or with `keeps_all_columns` all.
    """

    stated: ReadingSettings = field(default_factory=ReadingSettings)
    kind: str = ""
    path: Path = Path()
    as_written: bool = False
    keeps_all_columns: bool = False
    used_columns: set[str] = field(default_factory=set)
    format: str = ""
    files: dict[Path, str] = field(default_factory=dict)  # each with its encoding, if it is text
    columns: dict[str, list[str]] = field(default_factory=dict)  # by the readers' fields
    first_rows: list[dict[str, Any]] = field(default_factory=list)  # of its first table, with all columns
    unjoined: dict[str, str] | None = None  # the split of each key in the joined table that no row has had
    has_label_lists: bool = False  # A row says by itself that its image may have several labels.
    image_folder: str = ""
    image_path: str = ""  # the pattern by which the rows have got their images' whole paths, if any
    splits_from: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)

    def trial(self) -> "Plan":
        """For a look at a file, which is to leave no trace in this plan."""
        return Plan(self.stated, self.kind, self.path, self.as_written, self.keeps_all_columns)

    def allows(self, format: str) -> bool:
        return self.stated.format is None or self.stated.has_format(format)

    def pass_over(self, files: Iterable[Path]) -> None:
        self.passed_over += [self.name(file) for file in files if file not in self.files]

    def text(self, path: Path) -> str:
        text, self.files[path] = decode_text(archives.read_bytes(path), path, self.stated.encoding)
        return text

    def doubt(self, question: str, flags: Iterable[str]) -> None:
        self.doubts.append(f"{question} Give {either(flags)}.")

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def require_settled(self) -> None:
        """Logs the warnings, and raises a UserError if there are doubts."""
        for warning in dict.fromkeys(self.warnings):
            logging.getLogger("purestep").warning(warning)
        self.refuse_doubts()

    def refuse_doubts(self) -> None:
        require(not self.doubts, "\n".join(dict.fromkeys(self.doubts)))

    def name(self, path: Path) -> str:
        folder = self.path if archives.is_dir(self.path) else self.path.parent
        return path.relative_to(folder).as_posix() if path.is_relative_to(folder) else str(path)

    def summary(self) -> dict[str, Any]:
        names = {field: name for name, field in FIELDS.items()}
        return {
            "kind": self.kind,
            "path": str(self.path),
            "format": self.format,
            "files": [self.name(file) for file in list(self.files)[:_STORED_FILES]],
            "file_count": len(self.files),
            "encodings": list(dict.fromkeys(filter(None, self.files.values()))),
            "columns": {names[field]: own for field, own in self.columns.items() if field in names},
            "image_folder": self.image_folder,
            "image_path": self.image_path or self.stated.image_path or "",
            **{
                name: list(dict.fromkeys(getattr(self, name)))
                for name in ("splits_from", "passed_over", "notes", "warnings", "doubts")
            },
        }


def either(flags: Iterable[str]) -> str:
    """Each as it is typed in a shell."""
    return " or ".join(
        f"{name}={shlex.quote(value)}" for name, _, value in (flag.partition("=") for flag in flags)
    )


def describe(summary: dict[str, Any]) -> str:
    """A plan's `summary` as indented lines, without its warnings and doubts."""
    rest = summary["file_count"] - 5
    columns = ",".join(f"{field}={name}" for field, names in summary["columns"].items() for name in names)
    lines = {
        "files": ", ".join(summary["files"][:5]) + f" and {rest:,} more" * (rest > 0),
        "format": summary["format"],
        "encoding": ", ".join(summary["encodings"]),
        "columns": columns,
        "image folder": summary["image_folder"],
        "image path": summary["image_path"],
        "splits": "; ".join(summary["splits_from"]),
        "passed over": some(summary["passed_over"], 12),
    }
    shown = [f"  {name + ':':14}{value}" for name, value in lines.items() if value]
    notes = [f"  {note}" for note in summary["notes"]]
    return "\n".join([f"The {summary['kind']} in {summary['path']} are read like this:", *shown, *notes])
