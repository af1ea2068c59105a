"""The plan: how a data set is read. The readers record each choice in it, so that it can be shown."""

import logging
import shlex
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from purestep.data.tables.reading_settings import FIELD_NAMES_IN_FLAG, ReadingSettings
from purestep.utils import archives
from purestep.utils.errors import join_some, require
from purestep.utils.files import decode_text

_STORED_FILES = 100
_SHOWN_FILES = 5


class PassedOver(NamedTuple):
    """A part of the data that wasn't read.

    Attributes:
        description: what it is, for people.
        column: its name, if it is a column.
    """

    description: str
    column: str | None = None


@dataclass
class Plan:
    """How a data set is read. It starts with the user's settings, and the readers fill in the rest.

    Attributes:
        settings: what the user has stated.
        kind: the kind of annotation, such as "captions".
        path: the file or folder that is read.
        as_written: whether text keeps its white space. Otherwise it is put on one line.
        keeps_all_columns: whether a row keeps all its columns under `OTHER`, and not only the unused ones.
        reads_pairs: whether each conversation has a chosen and a rejected answer.
        used_columns: the columns that hold a field.
        format: the format's name, such as "csv" or "coco".
        files: the files that were read, each with its encoding, or with "" if it isn't text.
        columns: the columns of each of the readers' fields.
        first_rows: the first rows of the first table, with all columns.
        unjoined: the split of each key in the table of `--join` that no row has had yet.
        has_label_lists: whether a row says by itself that its image may have several labels.
        image_folder: the folder that the images' names count from.
        image_path: the pattern by which the rows have got their images' whole paths, if any.
        splits_from: what gave the splits, such as "the names of the files".
        passed_over: the files, columns, sheets and keys that weren't read.
        notes: how values were converted.
        warnings: what may be wrong.
        doubts: questions to the user, each of which names several plausible readings. The first reading was
            taken so that `inspect` can show it, but a run refuses a plan with doubts.
    """

    settings: ReadingSettings = field(default_factory=ReadingSettings)
    kind: str = ""
    path: Path = Path()
    as_written: bool = False
    keeps_all_columns: bool = False
    reads_pairs: bool = False
    used_columns: set[str] = field(default_factory=set)
    format: str = ""
    files: dict[Path, str] = field(default_factory=dict)
    columns: dict[str, list[str]] = field(default_factory=dict)
    first_rows: list[dict[str, Any]] = field(default_factory=list)
    unjoined: dict[str, str] | None = None
    has_label_lists: bool = False
    image_folder: str = ""
    image_path: str = ""
    splits_from: list[str] = field(default_factory=list)
    passed_over: list[PassedOver] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)

    def make_trial(self) -> "Plan":
        """Returns an empty plan for the same data, for a look that is to leave no trace in this plan."""
        return Plan(
            self.settings, self.kind, self.path, self.as_written, self.keeps_all_columns, self.reads_pairs
        )

    def adopt(self, trial: "Plan") -> None:
        """Replaces all that this plan holds by what a `trial` has recorded."""
        vars(self).update(vars(trial))

    def allows_format(self, format: str) -> bool:
        """Returns whether the settings state this `format`, or none."""
        return self.settings.format is None or self.settings.has_format(format)

    def base_folder(self) -> Path:
        """Returns the folder that is read, or the one that holds the file that is read."""
        return self.path if archives.is_dir(self.path) else self.path.parent

    def relative_name(self, file: Path) -> str:
        """Returns a `file`'s path from the `base_folder`, or its whole path if it lies elsewhere."""
        folder = self.base_folder()
        return file.relative_to(folder).as_posix() if file.is_relative_to(folder) else str(file)

    def read_text(self, file: Path) -> str:
        """Returns a `file`'s decoded text, and records the file with its encoding."""
        text, encoding = decode_text(archives.read_bytes(file), file, self.settings.encoding)
        self.files[file] = encoding
        return text

    def add_doubt(self, question: str, flags: Iterable[str]) -> None:
        """Records a `question` about the reading, with the `flags` of which each would answer it."""
        self.doubts.append(f"{question} Give {join_flags(flags)}.")

    def add_note(self, note: str) -> None:
        """Records a `note`, unless it is there already."""
        if note not in self.notes:
            self.notes.append(note)

    def pass_over(self, description: str) -> None:
        """Records that what the `description` names, such as "the sheet 'Notes'", wasn't read."""
        self.passed_over.append(PassedOver(description))

    def pass_over_files(self, files: Iterable[Path]) -> None:
        """Records those of the `files` that weren't read."""
        for file in files:
            if file not in self.files:
                self.pass_over(self.relative_name(file))

    def pass_over_columns(self, names: Iterable[str]) -> None:
        """Records that the columns with these `names` hold no field."""
        self.passed_over += [PassedOver(f"the column {name!r}", name) for name in names]

    def take_up_columns(self, field: str, names: Collection[str]) -> None:
        """Records that a `field` is in the columns with these `names`, which were passed over at first."""
        self.columns[field] = list(names)
        self.passed_over = [part for part in self.passed_over if part.column not in names]

    def passed_over_columns(self) -> list[str]:
        """Returns the names of the columns that hold no field."""
        return [part.column for part in self.passed_over if part.column is not None]

    def require_settled(self) -> None:
        """Logs the warnings, and raises a `UserError` if there are doubts."""
        for warning in dict.fromkeys(self.warnings):
            logging.getLogger("purestep").warning(warning)
        self.refuse_doubts()

    def refuse_doubts(self) -> None:
        """Raises a `UserError` if there are doubts."""
        require(not self.doubts, "\n".join(dict.fromkeys(self.doubts)))

    def summarize(self) -> dict[str, Any]:
        """Returns the plan as JSON, as a run stores it."""
        columns = {}
        for reader_field, names in self.columns.items():
            if reader_field in FIELD_NAMES_IN_FLAG:
                columns[FIELD_NAMES_IN_FLAG[reader_field]] = names
        return {
            "kind": self.kind,
            "path": str(self.path),
            "format": self.format,
            "files": [self.relative_name(file) for file in list(self.files)[:_STORED_FILES]],
            "file_count": len(self.files),
            "encodings": _drop_repeats(encoding for encoding in self.files.values() if encoding),
            "columns": columns,
            "image_folder": self.image_folder,
            "image_path": self.image_path or self.settings.image_path or "",
            "splits_from": _drop_repeats(self.splits_from),
            "passed_over": _drop_repeats(part.description for part in self.passed_over),
            "notes": _drop_repeats(self.notes),
            "warnings": _drop_repeats(self.warnings),
            "doubts": _drop_repeats(self.doubts),
        }


def _drop_repeats(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))


def join_flags(flags: Iterable[str]) -> str:
    """Returns the `flags` as alternatives, each as it is typed in a shell.

    Example:
        >>> print(join_flags(["--sheet=Photos", "--sheet=Old photos"]))
        --sheet=Photos or --sheet='Old photos'
    """
    typed = []
    for flag in flags:
        name, _, value = flag.partition("=")
        typed.append(f"{name}={shlex.quote(value)}")
    return " or ".join(typed)


def describe_plan(summary: dict[str, Any]) -> str:
    """Returns a plan's `summary` as indented lines, without its warnings and doubts."""
    files = ", ".join(summary["files"][:_SHOWN_FILES])
    if summary["file_count"] > _SHOWN_FILES:
        files += f" and {summary['file_count'] - _SHOWN_FILES:,} more"
    columns = ",".join(f"{field}={name}" for field, names in summary["columns"].items() for name in names)
    values = {
        "files": files,
        "format": summary["format"],
        "encoding": ", ".join(summary["encodings"]),
        "columns": columns,
        "image folder": summary["image_folder"],
        "image path": summary["image_path"],
        "splits": "; ".join(summary["splits_from"]),
        "passed over": join_some(summary["passed_over"], 12),
    }
    lines = [f"The {summary['kind']} in {summary['path']} are read like this:"]
    lines += [f"  {name + ':':14}{value}" for name, value in values.items() if value]
    lines += [f"  {note}" for note in summary["notes"]]
    return "\n".join(lines)
