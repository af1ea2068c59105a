"""A run's two logs. They only grow, and each checkpoint records the checksum of what they hold by then."""

import json
import logging
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from purestep.store.checkpoint_format import Manifest
from purestep.store.checksums import CHECKSUMS, Checksum, Checksums
from purestep.store.fingerprints import Line, read_lines
from purestep.store.run_folder import FINGERPRINTS, METRICS, RunFolder
from purestep.utils.writing import append, atomic, sync, writing

log = logging.getLogger("purestep")

_TAIL_BYTES = 1 << 20
_EMPTY = Checksum(0, 0)
_LOST = Checksum(-1, 0)  # Stands for good, since lost lines don't come back.


def lines_of(run: Path, name: str, stage: str, since: Manifest | None = None) -> Iterator[Line]:
    """A stage's lines, or those after a checkpoint. Of a corrupt log it warns, and gives what is left."""
    lines: Iterator[Line]
    if found := fault(run, name):
        log.warning(f"{found}, so figures from it may be missing or wrong.")
        lines = (line for line, _ in _valid_lines(run / name) if line["stage"] == stage)
    else:
        offset = since.log_sizes.get(name, 0) if since else 0
        lines = read_lines(run / name, stage, offset if _ends_a_line(run / name, offset) else 0)
    return (line for line in lines if since is None or line["step"] > since.step)


def latest_fingerprints(run: Path, stage: str, checkpoint: Manifest) -> list[Line]:
    """Returns the stage's last lines up to a checkpoint, newest first. It reads only the end of the log."""
    file, end = run / FINGERPRINTS, checkpoint.log_sizes.get(FINGERPRINTS, 0)
    if fault(run, FINGERPRINTS, end) or not file.exists():
        return []
    start = max(0, end - _TAIL_BYTES)
    with file.open("rb") as stream:
        stream.seek(start)
        texts = stream.read(end - start).splitlines()[1 if start else 0 :]
    with suppress(ValueError, KeyError):
        return [line for line in map(json.loads, reversed(texts)) if line["stage"] == stage]
    return []


def fault(run: Path, name: str, size: int | None = None) -> str | None:
    """Of the first `size` bytes, or of all that have a checksum. None if they are intact."""
    file, entries = run / name, Checksums(run).entries(name)
    if _LOST in entries:
        return f"{file} has lost lines"
    wanted = ([each for each in entries if each.size == size] or entries or [_EMPTY])[-1]
    if (file.stat().st_size if file.exists() else 0) < wanted.size:
        return f"{file} has lost lines that {CHECKSUMS} lists"
    if _continued(file, _EMPTY, wanted.size) != wanted:
        return f"{file} doesn't match its checksum in {CHECKSUMS}"
    return None


def record_checksums(run: Path, sizes: Mapping[str, int]) -> None:
    """It also syncs the logs, since a checkpoint must never be ahead of them."""
    checksums = Checksums(run)
    for name, size in sizes.items():
        with writing(run / name):
            sync(run / name)
        entries = checksums.entries(name)
        latest = entries[-1] if entries else _EMPTY
        if _LOST not in entries and latest.size != size:
            checksums.record(name, _continued(run / name, latest if latest.size < size else _EMPTY, size))


def rewind(run: Path, stage: str, start: Manifest) -> None:
    """Drops what was written after a checkpoint, which is about to be written again."""
    for name in (METRICS, FINGERPRINTS):
        file, size = run / name, start.log_sizes.get(name)
        found = fault(run, name, size)
        if size and not (found or _ends_a_line(file, size)):
            found = f"{file} has lost lines since the checkpoint"
        if found:
            log.warning(f"{found}. It continues from what is left.")
            Checksums(run).record(name, _LOST)
        append(file, b"")
        if found or size is None:
            size = _keep_lines(file, stage, start)
        record_checksums(run, {name: size})
        with writing(file):
            os.truncate(file, size)


def _keep_lines(file: Path, stage: str, start: Manifest) -> int:
    """Leaves the valid lines up to a checkpoint at the start of the file, and returns their size."""
    stages = RunFolder(file.parent).info().stages
    earlier = stages[: stages.index(stage)]
    last = start.step - (start.evaluation_due and file.name == METRICS)
    kept = b"".join(
        text
        for line, text in _valid_lines(file)
        if line["stage"] in earlier or (line["stage"] == stage and line["step"] <= last)
    )
    if not file.read_bytes().startswith(kept):
        with atomic(file) as partial:
            partial.write_bytes(kept)
    return len(kept)


def _valid_lines(file: Path) -> Iterator[tuple[Line, bytes]]:
    if not file.exists():
        return
    with file.open("rb") as lines:
        for text in lines:
            line: Any = {}
            with suppress(ValueError):
                line = json.loads(text)
            is_line = isinstance(line, dict) and "stage" in line and type(line.get("step")) is int
            if is_line and text.endswith(b"\n"):
                yield line, text


def _ends_a_line(file: Path, size: int) -> bool:
    with suppress(FileNotFoundError), file.open("rb") as stream:
        stream.seek(max(0, size - 1))
        return stream.read(1) == b"\n"
    return False


def _continued(file: Path, earlier: Checksum, size: int) -> Checksum:
    """The checksum of the first `size` bytes, given that of fewer."""
    done, crc = earlier
    if done < size:
        with file.open("rb") as stream:
            stream.seek(done)
            while block := stream.read(min(1 << 20, size - done)):
                done, crc = done + len(block), zlib.crc32(block, crc)
    return Checksum(done, crc)
