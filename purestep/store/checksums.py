"""Verifies stored files. What purestep stores is protected in one of two ways.

A *sealed* JSON object has a digest of its other fields under "checksum". It is for a folder that is written
once: a checkpoint's manifest and an export's description are sealed, and list the folder's other files.

A run's other files are replaced or grow, so `checksums.jsonl` lists the size and the CRC-32 of each. A file
and its checksum can't be replaced in one atomic step. So the list only grows, and a file is intact if it
matches any of its entries. A file without entries counts as intact.
"""

import json
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from purestep.utils.errors import UserError
from purestep.utils.hashing import crc32, hash_json
from purestep.utils.writing import append, explain_write_errors, sync, write_atomically

CHECKSUMS = "checksums.jsonl"
_BLOCK_BYTES = 1 << 20


class CorruptFile(UserError):
    """The error for a file of a run that is missing, or doesn't hold what was written."""


def seal(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `fields` of a JSON object, with their digest under "checksum".

    Example:
        >>> sealed = seal({"step": 3})
        >>> unseal(sealed), unseal(sealed | {"step": 4})
        ({'step': 3}, None)
    """
    return {**fields, "checksum": hash_json(fields)}


def unseal(sealed: object) -> dict[str, Any] | None:
    """Returns the fields that `seal` was given, or None if `sealed` has changed since."""
    if not isinstance(sealed, dict):
        return None
    fields = {name: value for name, value in sealed.items() if name != "checksum"}
    return fields if sealed.get("checksum") == hash_json(fields) else None


def read_sealed(file: Path) -> dict[str, Any] | None:
    """Returns the fields of a sealed JSON file, or None if the file is missing or has changed."""
    try:
        return unseal(json.loads(file.read_bytes()))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return None


class Checksum(NamedTuple):
    """The size and the CRC-32 of some bytes.

    Attributes:
        size: the number of bytes.
        crc32: their CRC-32.
    """

    size: int
    crc32: int


EMPTY_CHECKSUM = Checksum(0, 0)


def checksum_bytes(content: bytes) -> Checksum:
    """Returns the checksum of `content`."""
    return Checksum(len(content), crc32(content))


def checksum_file(file: Path, size: int | None = None, prefix: Checksum = EMPTY_CHECKSUM) -> Checksum:
    """Reads a file block by block, and returns its checksum.

    Args:
        file: the file. It needn't exist if `size` leaves nothing to read.
        size: the number of bytes at its start that count. By default all do.
        prefix: the known checksum of its first bytes, which aren't read again.
    """
    position, crc = prefix
    if size is not None and size <= position:
        return prefix
    with file.open("rb") as stream:
        stream.seek(position)
        while block := stream.read(_BLOCK_BYTES if size is None else min(_BLOCK_BYTES, size - position)):
            position += len(block)
            crc = crc32(block, crc)
    return Checksum(position, crc)


@dataclass(frozen=True)
class Checksums:
    """A run's `checksums.jsonl`. Each method's `name` is a file's path relative to the run folder.

    Attributes:
        run: the run folder.
    """

    run: Path

    def entries(self, name: str) -> list[Checksum]:
        """Returns the checksums that are listed for `name`, oldest first. It passes over corrupt lines."""
        entries: list[Checksum] = []
        start = json.dumps({"file": name}).encode()[:-1]
        for line in self._read().splitlines():
            if line.startswith(start):
                with suppress(ValueError, KeyError, TypeError):
                    entry = json.loads(line)
                    if entry["size"] is None:  # The file was set aside.
                        entries.clear()
                    else:
                        entries.append(Checksum(int(entry["size"]), int(entry["crc32"])))
        return entries

    def record(self, name: str, checksum: Checksum | None) -> None:
        """Lists a `checksum` for `name`, or with None withdraws the earlier ones.

        Outside a run, as in an export, it does nothing.
        """
        if not (self.run / "run.json").exists():
            return
        fields = {"size": None} if checksum is None else checksum._asdict()
        line = json.dumps({"file": name, **fields}) + "\n"
        if self._read()[-1:] not in (b"", b"\n"):  # A kill has cut the last line off.
            line = "\n" + line
        append(self.run / CHECKSUMS, line.encode())
        with explain_write_errors(self.run / CHECKSUMS):
            sync(self.run / CHECKSUMS)

    def write(self, name: str, content: bytes) -> None:
        """Writes the file `name` and lists its checksum, so that a kill at any moment leaves it intact."""
        entries = self.entries(name)
        checksum = checksum_bytes(content)
        if entries and checksum not in entries:
            self.record(name, checksum)
        write_atomically(self.run / name, content)
        if not entries:
            self.record(name, checksum)

    def should_exist(self, name: str) -> bool:
        """Returns whether the run has written the file `name`, even if it is lost by now."""
        return (self.run / name).exists() or bool(self.entries(name))

    def find_fault(self, name: str) -> str | None:
        """Returns a sentence, without its full stop, if the file `name` is missing or changed."""
        file = self.run / name
        while True:  # A live run may replace the file between the two reads.
            entries = self.entries(name)
            if not entries or (file.is_file() and checksum_file(file) in entries):
                return None
            if self.entries(name) == entries:
                break
        if file.exists():
            return f"{file} doesn't match its checksum in {CHECKSUMS}"
        return f"{file} is missing, though {CHECKSUMS} lists it"

    def require_intact(self, name: str) -> None:
        """Raises `CorruptFile` if the file `name` is missing or changed."""
        if fault := self.find_fault(name):
            raise CorruptFile(f"{fault}. {self.remedy()}")

    def remedy(self) -> str:
        """Returns the sentence that tells how to get a corrupt file back."""
        command = f"purestep --workdir={shlex.quote(str(self.run))}"
        return f"Restore a copy, or resume the run, which rebuilds it: {command}"

    def set_aside(self, name: str) -> None:
        """Renames the corrupt file `name`. Afterwards it is as if the run had never written it."""
        if (self.run / name).exists():
            rename_as_corrupt(self.run / name)
        self.record(name, None)

    def _read(self) -> bytes:
        file = self.run / CHECKSUMS
        return file.read_bytes() if file.exists() else b""


def rename_as_corrupt(path: Path) -> Path:
    """Adds ".damaged", and a number if that is taken, to the name of `path`. Returns the new path."""
    candidates = (path.with_name(f"{path.name}.damaged{number or ''}") for number in count())
    with explain_write_errors(path):
        return path.rename(next(candidate for candidate in candidates if not candidate.exists()))
