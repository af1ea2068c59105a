"""`checksums.jsonl`: the size and the CRC-32 of each file that a run has written, besides its checkpoints.

A file and its checksum can't be replaced in one atomic step. So the list only grows, and a file is intact
if it matches any of its entries. One without entries counts as intact.
"""

import json
import shlex
import zlib
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple

from purestep.utils.errors import UserError
from purestep.utils.writing import append, sync, write_atomically, writing

CHECKSUMS = "checksums.jsonl"


class CorruptFile(UserError):
    """A file of a run is missing, or doesn't hold what was written."""


class Checksum(NamedTuple):
    size: int  # in bytes
    crc32: int

    @staticmethod
    def of(content: bytes) -> "Checksum":
        return Checksum(len(content), zlib.crc32(content))


@dataclass(frozen=True)
class Checksums:
    """Each `name` is a path relative to the `run`."""

    run: Path

    def entries(self, name: str) -> list[Checksum]:
        """Oldest first. A line that is corrupt itself is passed over."""
        found: list[Checksum] = []
        start = json.dumps({"file": name}).encode()[:-1]
        for line in self._text().splitlines():
            if line.startswith(start):
                with suppress(ValueError, KeyError, TypeError):
                    entry = json.loads(line)
                    if entry["size"] is None:  # The file was set aside.
                        found.clear()
                    else:
                        found.append(Checksum(int(entry["size"]), int(entry["crc32"])))
        return found

    def record(self, name: str, checksum: Checksum | None) -> None:
        """None withdraws the earlier entries. Outside a run, as in an export, it does nothing."""
        if not (self.run / "run.json").exists():
            return
        line = json.dumps({"file": name, **(checksum._asdict() if checksum else {"size": None})})
        is_cut = self._text()[-1:] not in (b"", b"\n")
        append(self.run / CHECKSUMS, b"\n" * is_cut + f"{line}\n".encode())
        with writing(self.run / CHECKSUMS):
            sync(self.run / CHECKSUMS)

    def write(self, name: str, content: bytes) -> None:
        """In such an order that a kill at any moment leaves the file intact."""
        entries, checksum = self.entries(name), Checksum.of(content)
        if entries and checksum not in entries:
            self.record(name, checksum)
        write_atomically(self.run / name, content)
        if not entries:
            self.record(name, checksum)

    def should_exist(self, name: str) -> bool:
        return (self.run / name).exists() or bool(self.entries(name))

    def fault(self, name: str) -> str | None:
        """A sentence without its full stop, or None if the file is intact."""
        file = self.run / name
        while True:  # A live run may replace the file between the two reads.
            entries = self.entries(name)
            if not entries or (file.is_file() and Checksum.of(file.read_bytes()) in entries):
                return None
            if self.entries(name) == entries:
                return f"{file} {self.mismatch(name)}"

    def mismatch(self, name: str) -> str:
        if (self.run / name).exists():
            return f"doesn't match its checksum in {CHECKSUMS}"
        return f"is missing, though {CHECKSUMS} lists it"

    def require_intact(self, name: str) -> None:
        if fault := self.fault(name):
            raise CorruptFile(f"{fault}. {self.remedy()}")

    def remedy(self) -> str:
        command = f"purestep --workdir={shlex.quote(str(self.run))}"
        return f"Restore a copy, or resume the run, which rebuilds it: {command}"

    def set_aside(self, name: str) -> None:
        """Afterwards it is as if the run had never written the file."""
        if (self.run / name).exists():
            renamed_as_corrupt(self.run / name)
        self.record(name, None)

    def _text(self) -> bytes:
        file = self.run / CHECKSUMS
        return file.read_bytes() if file.exists() else b""


def renamed_as_corrupt(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.damaged{number or ''}") for number in count())
    with writing(path):
        return path.rename(next(name for name in names if not name.exists()))
