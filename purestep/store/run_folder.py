"""Reads and writes the files of a run. None of them depends on the folder's own path, so it can be moved."""

import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from purestep.config import gin_syntax
from purestep.config.setting_values import list_bound_values
from purestep.core.checks.findings import StageFindings
from purestep.store import migrations
from purestep.store.checksums import CHECKSUMS, Checksum, Checksums, CorruptFile, checksum_bytes
from purestep.store.migrations import FORMAT_VERSION
from purestep.utils.errors import UserError, join_some, require
from purestep.utils.files import read_json, read_text
from purestep.utils.locks import hold_lock
from purestep.utils.tables import csv_text
from purestep.utils.writing import json_bytes

log = logging.getLogger("purestep")

# The names in a run folder. docs/reference/run-folder.md says what each holds.
INFO = "run.json"
CONFIG = "config.gin"
SOURCES = "sources.json"
PROVENANCE = "provenance.json"
READING = "reading.json"
CHECKS = "checks.json"
RESULT = "result.json"
METRICS = "metrics.jsonl"
FINGERPRINTS = "fingerprints.jsonl"
TRAINED_ON = "trained_on.json"
NOT_HELD_OUT = "not_held_out.json"
CODE = "code_copies"
FROZEN = "frozen_weights"
SAMPLED = "sampled_texts"
LOGGED = "logged"
# The names that only an export has.
EXPORTED_WEIGHTS = "model.safetensors"
EXPORT_DESCRIPTION = "export.json"

_CONTENTS = (
    CONFIG, SOURCES, RESULT, METRICS, FINGERPRINTS, PROVENANCE, CODE, FROZEN, SAMPLED,
    "assets", "checkpoints", "details", "figures", "predictions", "tensorboard", TRAINED_ON, NOT_HELD_OUT,
    READING, CHECKSUMS, CHECKS, LOGGED,
)  # fmt: skip
_FIXED_INFO = f"{INFO}: stages, shards, threads and origin"  # This part has a checksum of its own.

# A mark stands beside a score that isn't held out. `purestep.store.lineage` describes its fields.
Mark = dict[str, Any]


def without_private_keys(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the `records` without their keys that start with an underscore."""
    return [{key: value for key, value in record.items() if key[:1] != "_"} for record in records]


def encode_predictions(file: Path, records: list[dict[str, Any]]) -> bytes:
    """Returns the content of a `file` of predictions: the `records` as CSV or JSON, as its name says."""
    public = without_private_keys(records)
    return csv_text(public).encode() if file.suffix == ".csv" else json_bytes(public)


def list_runs(folder: Path) -> list[Path]:
    """Returns the run folders directly under `folder`, by name. Numbers in the names sort by their value."""

    def sort_key(path: Path) -> list[str | float]:
        parts = re.split(r"(\d+(?:\.\d+)?(?:e-?\d+)?)", path.name)
        return [float(part) if index % 2 else part for index, part in enumerate(parts)]

    return sorted(sorted(file.parent for file in folder.glob(f"*/{INFO}")), key=sort_key)


@dataclass(frozen=True)
class RunInfo:
    """A run's `run.json`: what belongs to the run besides its gin configuration.

    Attributes:
        stages: the names of the stages that it trains. A fork skips those before its origin.
        shards: the number of logical parts of each batch.
        threads: the number of torch's threads.
        data: the absolute path from `--data`, or None for built-in data.
        import_paths: the folders of its gin files, in which the user's modules may lie.
        origin: for a fork, the "run", the "stage" and the "step" that it starts from, and that step's
            "digest".
        environments: descriptions of the machine, with a new one whenever a launch differs.
        launches: for each launch that trains, its first "stage" and "step", its "arithmetic", and the index
            of its "environment".
        exact_until: the "stage" and "step" after which the bits may differ from an unbroken run's, and the
            "cause".
    """

    stages: list[str]
    shards: int
    threads: int
    data: str | None = None
    import_paths: list[str] = field(default_factory=list)
    origin: dict[str, Any] | None = None
    environments: list[dict[str, str]] = field(default_factory=list)
    launches: list[dict[str, Any]] = field(default_factory=list)
    exact_until: dict[str, Any] | None = None

    def first_step(self, stage: str) -> int:
        """Returns the step at which this run took up the stage, which for a fork isn't 0."""
        return self.origin["step"] if self.origin and stage == self.stages[0] else 0

    def position_offset(self, stage: str) -> int:
        """Returns what a fork adds to step times batch size, to get the stage's position in the data."""
        return self.origin.get("position_offset", 0) if self.origin and stage == self.stages[0] else 0

    def environments_of(self, stage: str, step: int) -> list[dict[str, str]]:
        """Returns the environment in which a stage's `step` was computed, or all that it may have been."""
        position = self.stages.index(stage), step
        for launch in reversed(self.launches):
            if (self.stages.index(launch["stage"]), launch["step"]) < position:
                return self.environments[launch["environment"] :][:1]
        first = self.launches[0]["environment"] if self.launches else len(self.environments)
        return self.environments[: max(1, first)]

    def fixed_checksum(self) -> Checksum:
        """Returns the checksum of the fields that no launch changes."""
        return checksum_bytes(json_bytes([self.stages, self.shards, self.threads, self.origin]))

    def with_data(self, data: Path | None) -> "RunInfo":
        """Returns a copy with `data` in place of the stored path, if it is given."""
        if data is None:
            return self
        require(data.expanduser().exists(), f"--data: {data} doesn't exist.")
        return replace(self, data=os.path.abspath(data.expanduser()))  # noqa: PTH100 (links stay links)


@dataclass(frozen=True)
class RunFolder:
    """The folder of a run, which needn't exist yet. An export is read through it too.

    Attributes:
        path: the folder's path.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as path:
        ...     config = gin_syntax.parse("Stage.steps = 5", "own.gin")
        ...     RunFolder(Path(path)).start(RunInfo(stages=["train"], shards=2, threads=1), config)
        ...     RunFolder.open(path).settings()
        {'Stage.steps': '5', 'SHARDS': '2', 'THREADS': '1'}
    """

    path: Path

    @staticmethod
    def open(path: str | Path) -> "RunFolder":
        """Returns the folder of the run at `path`, and raises unless that is a run which can be read."""
        folder = RunFolder(Path(path).expanduser())
        require(folder.path.exists(), f"The run folder {path} doesn't exist.")
        require(folder.is_run(), f"{path} is not a run folder: it has no run.json.")
        folder.info()
        return folder

    def is_run(self) -> bool:
        """Returns whether a run has been started in the folder."""
        return (self.path / INFO).exists()

    @property
    def checksums(self) -> Checksums:
        """The checksums of the run's files."""
        return Checksums(self.path)

    def is_reserved(self, name: str) -> bool:
        """Returns whether a run or an export writes, or may yet write, a file of this `name`."""
        if name in (INFO, EXPORT_DESCRIPTION, EXPORTED_WEIGHTS, ".lock", ".lock.lease", *_CONTENTS):
            return True
        return name.partition("/")[0] in ("assets", "checkpoints", FROZEN, CODE)

    def has_trained(self) -> bool:
        """Returns whether the run has come as far as its first checkpoint."""
        saved = (path for path in self.path.glob("checkpoints/*/*") if not path.name.startswith("."))
        return (self.path / RESULT).exists() or any(saved)

    def info(self) -> RunInfo:
        """Reads `run.json`. People may edit the data's path or an environment, so that is only warned of."""
        file = self.path / INFO
        fields = self._read_object(file)
        version = fields.pop("format_version", None)
        require(type(version) is int, f"{file} was not written by purestep: it has no format_version.")
        require(
            version <= FORMAT_VERSION,
            f"{file} has format version {version}, and this purestep reads up to {FORMAT_VERSION}. "
            f"Upgrade it.",
        )
        try:
            info = RunInfo(**migrations.migrate_info(fields, version))
        except TypeError as error:
            raise UserError(f"{file} is corrupt: {error}.") from None
        checksums = self.checksums.entries(_FIXED_INFO)
        require(
            not checksums or info.fixed_checksum() in checksums,
            f"The stages, shards, threads or origin in {file} don't match their checksum in {CHECKSUMS}. "
            f"Restore a copy or, if they are right, delete {CHECKSUMS}.",
        )
        self._warn_if_edited(INFO)
        return info

    def write_info(self, info: RunInfo) -> None:
        """Writes `info` as `run.json`, in today's format."""
        self.write_json(INFO, {"format_version": FORMAT_VERSION, **asdict(info)})
        if info.fixed_checksum() not in self.checksums.entries(_FIXED_INFO):
            self.checksums.record(_FIXED_INFO, info.fixed_checksum())

    def config(self) -> gin_syntax.Config:
        """Reads `config.gin`, and imports none of its modules."""
        self._warn_if_edited(CONFIG)
        stored = gin_syntax.parse(read_text(self.path / CONFIG), str(self.path / CONFIG))
        return migrations.migrate_config(stored, self.path)

    def _warn_if_edited(self, name: str) -> None:
        if (self.path / name).exists() and (fault := self.checksums.find_fault(name)):
            log.warning(f"{fault}, so it may not be what the run was trained with.")

    def settings(self) -> dict[str, str]:
        """Returns each bound parameter's value, as it may be shown."""
        info = self.info()
        return list_bound_values(self.config(), info.shards, info.threads)

    def write_config(self, config: gin_syntax.Config) -> None:
        """Writes `config` as `config.gin`."""
        self.checksums.write(CONFIG, config.text().encode())

    def read_json(self, name: str) -> Any:
        """Verifies and reads the run's JSON file `name`."""
        self.checksums.require_intact(name)
        return read_json(self.path / name)

    def write_json(self, name: str, value: object, indent: int | None = 1) -> None:
        """Writes `value` as the run's JSON file `name`, with that `indent`, and lists its checksum."""
        self.checksums.write(name, json_bytes(value, indent))

    def name_of(self, file: Path) -> str:
        """Returns the path of `file` relative to the folder, which is its name in `checksums.jsonl`."""
        return file.relative_to(self.path).as_posix()

    def sources(self) -> dict[str, dict[str, str]]:
        """Reads the digests of the run's data, as `Task.sources` gave them."""
        self.checksums.require_intact(SOURCES)
        return self._read_object(self.path / SOURCES)

    def write_sources(self, sources: object) -> None:
        """Writes the digests that the tasks' `sources` have given."""
        self.write_json(SOURCES, sources, indent=None)

    def write_readings(self, plans: list[dict[str, Any]]) -> None:
        """Writes the `plans` by which the data was read, if there are any."""
        if plans:
            self.write_json(READING, plans)

    def results(self) -> dict[str, dict[str, Any]]:
        """Verifies `result.json`, and returns each stage's entry."""
        if fault := self.result_fault():
            raise CorruptFile(f"{fault}. {self.checksums.remedy()}")
        return self.stored_results()

    def result_fault(self) -> str | None:
        """Returns a sentence, without its full stop, if `result.json` is missing or corrupt."""
        file = self.path / RESULT
        # Only a kill just after the first save leaves a checkpoint without it.
        if not file.exists() and len(list(self.path.glob("checkpoints/*/[0-9]*"))) > 1:
            return f"{file} is missing"
        try:
            self.stored_results()
        except UserError as error:
            return str(error).rstrip(".")
        return self.checksums.find_fault(RESULT)

    def stored_results(self) -> dict[str, dict[str, Any]]:
        """Returns each stage's entry in `result.json`. Unlike `results`, it doesn't verify the file."""
        file = self.path / RESULT
        return self._read_object(file).get("stages", {}) if file.exists() else {}

    def is_finished(self) -> bool:
        """Returns whether the last stage has its final result. A run that can't be read has none."""
        with suppress(UserError):
            return bool(self.stored_results().get(self.info().stages[-1], {}).get("finished"))
        return False

    def marks(self) -> dict[str, dict[str, Mark]]:
        """Reads the marks of each stage's "val", "test" and "untuned" scores."""
        self.checksums.require_intact(NOT_HELD_OUT)
        file = self.path / NOT_HELD_OUT
        return self._read_object(file) if file.exists() else {}

    def write_result(self, stage: str, result: dict[str, Any]) -> None:
        """Writes the `result` of a `stage` into `result.json`, with the marks of its scores.

        Later stages lose their entries, which can only stem from corrupt checkpoints.
        """
        self.checksums.require_intact(RESULT)
        info = self.info()
        order = info.stages
        stored = self.stored_results()
        stages = {name: stored[name] for name in order[: order.index(stage)] if name in stored}
        stages[stage] = result
        marks = self.marks()
        for name, entry in stages.items():
            shown_marks = {}
            for split, mark in marks.get(name, {}).items():
                if entry.get("best" if split == "val" else split):
                    shown_marks[split] = mark
            if shown_marks:
                stages[name] = entry | {"not_held_out": shown_marks}
        if info.exact_until:
            for name in stages.keys() & order[order.index(info.exact_until["stage"]) :]:
                stages[name] = stages[name] | {"exact_until": info.exact_until}
        self.write_json(RESULT, {"stages": stages})

    def write_predictions(self, file: Path, records: list[dict[str, Any]]) -> None:
        """Writes an evaluation's `records` into `file`, which is a `predictions_file`."""
        self.checksums.write(self.name_of(file), encode_predictions(file, records))

    def predictions_file(self, stage: str, step: int, split: str, file_format: str) -> Path:
        """Returns the path for the predictions of a `stage` at `step` on a `split`, in `file_format`."""
        return self.path / "predictions" / f"{stage}_{step}_{split}.{file_format}"

    def details_file(self, stage: str) -> Path:
        """Returns the path for what a report shows of the final evaluation of a `stage`."""
        return self.path / "details" / f"{stage}.json"

    def read_details(self, file: Path) -> dict[str, Any]:
        """Returns the content of a `details_file`."""
        return migrations.migrate_details(self._read_object(file), self.config(), self.path)

    def untuned_details_file(self) -> Path:
        """Returns the `details_file` of a pretrained model before any training."""
        return self.details_file("untuned.model")  # No stage's name has a dot.

    def sampled_file(self, stage: str, step: int) -> Path:
        """Returns the path for the texts that a `stage` has sampled at `step`."""
        return self.path / SAMPLED / stage / f"{step}.json"

    def start(self, info: RunInfo, config: gin_syntax.Config) -> None:
        """Starts a run with this `info` and `config`, and removes what an earlier launch has left.

        The caller makes sure that such a launch never reached a checkpoint.
        """
        (self.path / CHECKSUMS).unlink(missing_ok=True)
        self.write_info(info)
        for path in (self.path / name for name in _CONTENTS if name not in (CONFIG, CHECKSUMS)):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        self.write_config(config)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Holds the folder for one launch, and refuses one in which a run would overwrite other files."""
        in_the_way = [name for name in _CONTENTS if os.path.lexists(self.path / name)]
        require(
            self.is_run() or not in_the_way,
            f"{self.path} is not a run folder, and a run would overwrite its {join_some(in_the_way)}. "
            "Choose another --workdir.",
        )
        refusal = f"Another run is using {self.path}. Stop it, or choose another --workdir."
        with hold_lock(self.path / ".lock", refusal):
            yield

    def _read_object(self, file: Path) -> dict[str, Any]:
        content = read_json(file)
        require(isinstance(content, dict), f"{file} is corrupt: it should hold a JSON object.")
        return content


def read_findings(folder: RunFolder, is_edited: bool = False) -> dict[str, StageFindings]:
    """Reads what the checks of each stage's first step have found, and so what later launches choose.

    Args:
        folder: the run. If it has lost the findings, the checks will run again.
        is_edited: whether the user's code has changed, so that the checks must run again too.
    """
    if not (folder.path / CHECKS).exists() or folder.checksums.find_fault(CHECKS):
        stored = migrations.implied_checks(folder.path, folder.info().stages)
    else:
        stored = folder.read_json(CHECKS)
    findings = {stage: StageFindings.from_json(fields) for stage, fields in stored.items()}
    if is_edited:
        return {stage: replace(old, steps={}, validation={}) for stage, old in findings.items()}
    return findings


def write_findings(folder: RunFolder, findings: dict[str, StageFindings]) -> None:
    """Writes the `findings` of each stage's checks into a run's `folder`, unless it has them already."""
    file = folder.path / CHECKS
    content = json_bytes({stage: asdict(stage_findings) for stage, stage_findings in findings.items()})
    if not file.exists() or file.read_bytes() != content:
        folder.checksums.write(CHECKS, content)
