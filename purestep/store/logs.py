"""Reads, verifies and rewinds a run's two logs, `metrics.jsonl` and `fingerprints.jsonl`.

The logs only grow. With each checkpoint, the run records the checksum of what they hold by then.
"""

import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from purestep.store.checkpoint_format import Manifest
from purestep.store.checksums import CHECKSUMS, EMPTY_CHECKSUM, Checksum, Checksums, checksum_file
from purestep.store.run_folder import FINGERPRINTS, METRICS, RunFolder
from purestep.utils.errors import UserError
from purestep.utils.writing import append, explain_write_errors, sync, write_atomically

log = logging.getLogger("purestep")

Line = dict[str, Any]  # the JSON object on one line of a log, which has at least a "stage" and a "step"

_TAIL_BYTES = 1 << 20
_LOST = Checksum(-1, 0)  # This entry stands for good, since lost lines don't come back.


def lines_of(run: Path, name: str, stage: str, since: Manifest | None = None) -> Iterator[Line]:
    """Yields a stage's lines of a log. If the log is corrupt, it warns and yields what is left.

    Args:
        run: the run folder.
        name: the log's file name.
        stage: the stage's name.
        since: a checkpoint's manifest, to get only the lines after it.
    """
    file = run / name
    lines: Iterator[Line]
    if fault := find_log_fault(run, name):
        log.warning(f"{fault}, so figures from it may be missing or wrong.")
        lines = (line for line, _ in _read_valid_lines(file) if line["stage"] == stage)
    else:
        offset = since.log_sizes.get(name, 0) if since else 0
        lines = read_lines(file, stage, offset if _ends_a_line(file, offset) else 0)
    return (line for line in lines if since is None or line["step"] > since.step)


def read_lines(file: Path, stage: str, offset: int = 0) -> Iterator[Line]:
    """Yields the lines of `stage` in a log's `file`, from a byte `offset` on, and raises at a corrupt one.

    A last line that was cut off is left out. Unlike `lines_of`, it doesn't verify the log's checksum.
    """
    if not file.exists():
        return
    with file.open("rb") as stream:
        stream.seek(offset)
        for text in stream:
            if not text.endswith(b"\n"):
                return
            try:
                line = json.loads(text)
                is_wanted = line["stage"] == stage and type(line["step"]) is int
            except (ValueError, KeyError, TypeError):
                raise UserError(
                    f"{file} is corrupt at byte {offset}: {text[:60]!r} is not a log line."
                ) from None
            offset += len(text)
            if is_wanted:
                yield line


def latest_fingerprints(run: Path, stage: str, checkpoint: Manifest) -> list[Line]:
    """Returns the last fingerprints of a run's `stage` up to a `checkpoint`, newest first.

    It parses only the end of the log, and returns none if the log is corrupt.
    """
    file = run / FINGERPRINTS
    end = checkpoint.log_sizes.get(FINGERPRINTS, 0)
    if find_log_fault(run, FINGERPRINTS, end) or not file.exists():
        return []
    start = max(0, end - _TAIL_BYTES)
    with file.open("rb") as stream:
        stream.seek(start)
        texts = stream.read(end - start).splitlines()
    if start > 0:  # The first line is then only a part of one.
        texts = texts[1:]
    with suppress(ValueError, KeyError):
        return [line for line in map(json.loads, reversed(texts)) if line["stage"] == stage]
    return []


def find_log_fault(run: Path, name: str, size: int | None = None) -> str | None:
    """Returns a sentence, without its full stop, if a log has lost lines or was changed.

    Args:
        run: the run folder.
        name: the log's file name.
        size: how many bytes at its start to check. Without a checksum of just so many, it checks all that
            have one.
    """
    file = run / name
    entries = Checksums(run).entries(name)
    if _LOST in entries:
        return f"{file} has lost lines"
    if not entries:
        return None
    expected = next((entry for entry in reversed(entries) if entry.size == size), entries[-1])
    if (file.stat().st_size if file.exists() else 0) < expected.size:
        return f"{file} has lost lines that {CHECKSUMS} lists"
    if checksum_file(file, expected.size) != expected:
        return f"{file} doesn't match its checksum in {CHECKSUMS}"
    return None


def record_checksums(run: Path, sizes: Mapping[str, int]) -> None:
    """Records the checksums of a run's logs up to `sizes`, which are in bytes by the file's name.

    It also syncs the logs, since a checkpoint must never be ahead of them.
    """
    checksums = Checksums(run)
    for name, size in sizes.items():
        with explain_write_errors(run / name):
            sync(run / name)
        entries = checksums.entries(name)
        latest = entries[-1] if entries else EMPTY_CHECKSUM
        if _LOST not in entries and latest.size != size:
            prefix = latest if latest.size < size else EMPTY_CHECKSUM
            checksums.record(name, checksum_file(run / name, size, prefix))


def rewind(run: Path, stage: str, start: Manifest) -> None:
    """Drops from a run's logs what follows the checkpoint `start` of `stage`, which is written again."""
    for name in (METRICS, FINGERPRINTS):
        file = run / name
        size = start.log_sizes.get(name)
        fault = find_log_fault(run, name, size)
        if size and not fault and not _ends_a_line(file, size):
            fault = f"{file} has lost lines since the checkpoint"
        if fault:
            log.warning(f"{fault}. It continues from what is left.")
            Checksums(run).record(name, _LOST)
        append(file, b"")  # This creates a missing log.
        if fault or size is None:
            size = _keep_valid_lines(file, stage, start)
        record_checksums(run, {name: size})
        with explain_write_errors(file):
            os.truncate(file, size)


def _keep_valid_lines(file: Path, stage: str, start: Manifest) -> int:
    """Leaves the valid lines up to a checkpoint at the start of the file, and returns their size."""
    stages = RunFolder(file.parent).info().stages
    earlier_stages = stages[: stages.index(stage)]
    last_step = start.step
    if start.evaluation_due and file.name == METRICS:  # That step's line comes after its evaluation.
        last_step -= 1
    kept = b"".join(
        text
        for line, text in _read_valid_lines(file)
        if line["stage"] in earlier_stages or (line["stage"] == stage and line["step"] <= last_step)
    )
    if not file.read_bytes().startswith(kept):
        write_atomically(file, kept)
    return len(kept)


def _read_valid_lines(file: Path) -> Iterator[tuple[Line, bytes]]:
    """Yields each whole line of a log with its text, and passes over anything else."""
    if not file.exists():
        return
    with file.open("rb") as stream:
        for text in stream:
            try:
                line = json.loads(text)
            except ValueError:
                continue
            is_line = isinstance(line, dict) and "stage" in line and type(line.get("step")) is int
            if is_line and text.endswith(b"\n"):
                yield line, text


def _ends_a_line(file: Path, size: int) -> bool:
    """Returns whether the file's first `size` bytes end with a line feed."""
    with suppress(FileNotFoundError), file.open("rb") as stream:
        stream.seek(max(0, size - 1))
        return stream.read(1) == b"\n"
    return False
