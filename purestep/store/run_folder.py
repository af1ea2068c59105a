"""The files of a run. None of them depends on the folder's own path, so it can be moved."""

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
from purestep.config.settings import bound_values
from purestep.store import migrations
from purestep.store.checksums import CHECKSUMS, Checksum, Checksums, CorruptFile
from purestep.store.migrations import FORMAT_VERSION
from purestep.utils.errors import UserError, require, some
from purestep.utils.files import read_json, read_text
from purestep.utils.locks import locked
from purestep.utils.tables import csv_text
from purestep.utils.writing import json_bytes

log = logging.getLogger("purestep")

INFO, CONFIG, SOURCES, RESULT = "run.json", "config.gin", "sources.json", "result.json"
METRICS, FINGERPRINTS = "metrics.jsonl", "fingerprints.jsonl"
PROVENANCE, CODE = "provenance.json", "code_copies"
EXPORTED_WEIGHTS, EXPORT_DESCRIPTION = "model.safetensors", "export.json"
READING, TRAINED_ON, NOT_HELD_OUT = "reading.json", "trained_on.json", "not_held_out.json"
FROZEN, SAMPLED, CHECKS, LOGGED = "frozen_weights", "sampled_texts", "checks.json", "logged"
_CONTENTS = (
    CONFIG, SOURCES, RESULT, METRICS, FINGERPRINTS, PROVENANCE, CODE, FROZEN, SAMPLED,
    "assets", "checkpoints", "details", "figures", "predictions", "tensorboard", TRAINED_ON, NOT_HELD_OUT,
    READING, CHECKSUMS, CHECKS, LOGGED,
)  # fmt: skip
_DEFINITION = f"{INFO}: stages, shards, threads and origin"  # This part has a checksum of its own.

# Stands beside a score that isn't held out: a "note" for people, and the counts behind it.
Mark = dict[str, Any]


def without_private_keys(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{key: value for key, value in record.items() if key[:1] != "_"} for record in records]


def predictions_bytes(file: Path, records: list[dict[str, Any]]) -> bytes:
    public = without_private_keys(records)
    return csv_text(public).encode() if file.suffix == ".csv" else json_bytes(public)


def runs_in(folder: Path) -> list[Path]:
    """The run folders directly under `folder`, by name. Numbers in the names sort by their value."""

    def order(path: Path) -> list[str | float]:
        parts = re.split(r"(\d+(?:\.\d+)?(?:e-?\d+)?)", path.name)
        return [float(part) if index % 2 else part for index, part in enumerate(parts)]

    return sorted(sorted(file.parent for file in folder.glob(f"*/{INFO}")), key=order)


@dataclass(frozen=True)
class RunInfo:
    """`run.json`: what belongs to a run besides its gin configuration."""

    stages: list[str]
    shards: int
    threads: int
    data: str | None = None
    import_paths: list[str] = field(default_factory=list)
    origin: dict[str, Any] | None = None  # of a fork: "run", "stage", "step" and that step's "digest"
    environments: list[dict[str, str]] = field(default_factory=list)  # a new one whenever a launch differs
    # Of each launch that trains: its first "stage" and "step", "arithmetic", and "environment" by index.
    launches: list[dict[str, Any]] = field(default_factory=list)
    # The "stage" and "step" after which the bits may differ from an unbroken run's, and the "cause".
    exact_until: dict[str, Any] | None = None

    def first_step(self, stage: str) -> int:
        """Returns the step at which this run took up the stage, which for a fork isn't 0."""
        return self.origin["step"] if self.origin and stage == self.stages[0] else 0

    def position_offset(self, stage: str) -> int:
        """Returns what a fork adds to step times batch size, to get its position in the data."""
        return self.origin.get("position_offset", 0) if self.origin and stage == self.stages[0] else 0

    def environments_of(self, stage: str, step: int) -> list[dict[str, str]]:
        """Returns the environment in which that step was computed, or all of them if that isn't known."""
        position = self.stages.index(stage), step
        for launch in reversed(self.launches):
            if (self.stages.index(launch["stage"]), launch["step"]) < position:
                return self.environments[launch["environment"] :][:1]
        first = self.launches[0]["environment"] if self.launches else len(self.environments)
        return self.environments[: max(1, first)]

    def definition(self) -> Checksum:
        """Of the fields that no launch changes."""
        return Checksum.of(json_bytes([self.stages, self.shards, self.threads, self.origin]))

    def with_data(self, data: Path | None) -> "RunInfo":
        """With `data` in place of the stored path, if it is given."""
        if data is None:
            return self
        require(data.expanduser().exists(), f"--data: {data} doesn't exist.")
        return replace(self, data=os.path.abspath(data.expanduser()))


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @staticmethod
    def existing(path: str | Path) -> "RunFolder":
        folder = RunFolder(Path(path).expanduser())
        require(folder.path.exists(), f"The run folder {path} doesn't exist.")
        require(folder.is_run(), f"{path} is not a run folder: it has no run.json.")
        folder.info()
        return folder

    def is_run(self) -> bool:
        return (self.path / INFO).exists()

    @property
    def checksums(self) -> Checksums:
        return Checksums(self.path)

    def is_reserved(self, name: str) -> bool:
        """Whether the run writes, or may yet write, a file of this name."""
        top, is_exported = name.partition("/")[0], name in (EXPORT_DESCRIPTION, EXPORTED_WEIGHTS)
        return (
            is_exported
            or name in (INFO, ".lock", ".lock.lease", *_CONTENTS)
            or top in ("assets", "checkpoints", FROZEN, CODE)
        )

    def has_trained(self) -> bool:
        """False for a run that failed or was killed before its first checkpoint."""
        saved = (path for path in self.path.glob("checkpoints/*/*") if not path.name.startswith("."))
        return (self.path / RESULT).exists() or any(saved)

    def info(self) -> RunInfo:
        """People may edit the data's path or an environment, so that is only warned of."""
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
        require(
            info.definition() in (self.checksums.entries(_DEFINITION) or [info.definition()]),
            f"The stages, shards, threads or origin in {file} don't match their checksum in {CHECKSUMS}. "
            f"Restore a copy or, if they are right, delete {CHECKSUMS}.",
        )
        self._warn_if_edited(INFO)
        return info

    def write_info(self, info: RunInfo) -> None:
        self.write_json(INFO, {"format_version": FORMAT_VERSION, **asdict(info)})
        if info.definition() not in self.checksums.entries(_DEFINITION):
            self.checksums.record(_DEFINITION, info.definition())

    def config(self) -> gin_syntax.Config:
        self._warn_if_edited(CONFIG)
        stored = gin_syntax.parse(read_text(self.path / CONFIG), str(self.path / CONFIG))
        return migrations.migrate_config(stored, self.path)

    def _warn_if_edited(self, name: str) -> None:
        if (self.path / name).exists() and (fault := self.checksums.fault(name)):
            log.warning(f"{fault}, so it may not be what the run was trained with.")

    def settings(self) -> dict[str, str]:
        """Returns each bound parameter's value, as it may be shown."""
        info = self.info()
        return bound_values(self.config(), info.shards, info.threads)

    def write_config(self, config: gin_syntax.Config) -> None:
        self.checksums.write(CONFIG, config.text().encode())

    def read_json(self, name: str) -> Any:
        self.checksums.require_intact(name)
        return read_json(self.path / name)

    def write_json(self, name: str, value: object, indent: int | None = 1) -> None:
        self.checksums.write(name, json_bytes(value, indent))

    def name_of(self, file: Path) -> str:
        return file.relative_to(self.path).as_posix()

    def sources(self) -> dict[str, dict[str, str]]:
        self.checksums.require_intact(SOURCES)
        return self._read_object(self.path / SOURCES)

    def write_sources(self, sources: object) -> None:
        self.write_json(SOURCES, sources, indent=None)

    def write_readings(self, plans: list[dict[str, Any]]) -> None:
        if plans:
            self.write_json(READING, plans)

    def results(self) -> dict[str, dict[str, Any]]:
        """Each stage's entry in result.json."""
        if fault := self.result_fault():
            raise CorruptFile(f"{fault}. {self.checksums.remedy()}")
        return self.stored_results()

    def result_fault(self) -> str | None:
        file = self.path / RESULT
        # Only a kill just after the first save leaves a checkpoint without it.
        if not file.exists() and len(list(self.path.glob("checkpoints/*/[0-9]*"))) > 1:
            return f"{file} is missing"
        try:
            self.stored_results()
        except UserError as error:
            return str(error).rstrip(".")
        return self.checksums.fault(RESULT)

    def stored_results(self) -> dict[str, dict[str, Any]]:
        """Unlike `results`, it doesn't check them."""
        file = self.path / RESULT
        return self._read_object(file).get("stages", {}) if file.exists() else {}

    def is_finished(self) -> bool:
        """Returns whether the last stage has its final result. A run that can't be read has none."""
        with suppress(UserError):
            return bool(self.stored_results().get(self.info().stages[-1], {}).get("finished"))
        return False

    def marks(self) -> dict[str, dict[str, Mark]]:
        """For each stage, those of its "val", "test" and "untuned" scores."""
        self.checksums.require_intact(NOT_HELD_OUT)
        file = self.path / NOT_HELD_OUT
        return self._read_object(file) if file.exists() else {}

    def write_result(self, stage: str, result: dict[str, Any]) -> None:
        """Later stages lose their entries, which can only stem from corrupt checkpoints."""
        self.checksums.require_intact(RESULT)
        info, results = self.info(), self.stored_results()
        order = info.stages
        earlier = {name: results[name] for name in order[: order.index(stage)] if name in results}
        stages, marks = earlier | {stage: result}, self.marks()
        for name, own in stages.items():
            found = marks.get(name, {}).items()
            if shown := {split: x for split, x in found if own.get("best" if split == "val" else split)}:
                stages[name] = own | {"not_held_out": shown}
        if info.exact_until:
            for name in stages.keys() & order[order.index(info.exact_until["stage"]) :]:
                stages[name] = stages[name] | {"exact_until": info.exact_until}
        self.write_json(RESULT, {"stages": stages})

    def write_predictions(self, file: Path, records: list[dict[str, Any]]) -> None:
        """`file` is a `predictions_file`."""
        self.checksums.write(self.name_of(file), predictions_bytes(file, records))

    def predictions_file(self, stage: str, step: int, split: str, file_format: str) -> Path:
        return self.path / "predictions" / f"{stage}_{step}_{split}.{file_format}"

    def details_file(self, stage: str) -> Path:
        return self.path / "details" / f"{stage}.json"

    def read_details(self, file: Path) -> dict[str, Any]:
        """Returns the content of a `details_file`."""
        return migrations.migrate_details(self._read_object(file), self.config(), self.path)

    def untuned_details_file(self) -> Path:
        return self.details_file("untuned.model")  # No stage's name has a dot.

    def sampled_file(self, stage: str, step: int) -> Path:
        return self.path / SAMPLED / stage / f"{step}.json"

    def start(self, info: RunInfo, config: gin_syntax.Config) -> None:
        """It removes what a launch left behind that never reached a checkpoint."""
        (self.path / CHECKSUMS).unlink(missing_ok=True)
        self.write_info(info)
        for path in (self.path / name for name in _CONTENTS if name not in (CONFIG, CHECKSUMS)):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        self.write_config(config)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the folder for one launch."""
        in_the_way = [name for name in _CONTENTS if os.path.lexists(self.path / name)]
        require(
            self.is_run() or not in_the_way,
            f"{self.path} is not a run folder, and a run would overwrite its {some(in_the_way)}. "
            "Choose another --workdir.",
        )
        refusal = f"Another run is using {self.path}. Stop it, or choose another --workdir."
        with locked(self.path / ".lock", refusal):
            yield

    def _read_object(self, file: Path) -> dict[str, Any]:
        content = read_json(file)
        require(isinstance(content, dict), f"{file} is corrupt: it should hold a JSON object.")
        return content
