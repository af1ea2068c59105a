"""One checkpoint: an Orbax tree of each leaf's bytes, and a manifest with a digest for each.

Bytes are stored, not typed arrays, because numpy lacks some of torch's dtypes. Nothing is pickled.
The frozen leaves lie in another such folder, which the checkpoints of a run share.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from purestep.core.trees import combined_digest, leaf_digest, raw_bytes
from purestep.store.migrations import FORMAT_VERSION
from purestep.store.orbax_arrays import read_arrays, write_arrays
from purestep.utils.errors import UserError, require
from purestep.utils.writing import atomic, sync, write_json, writing

_TRIAL = "trial.json"


class CorruptCheckpoint(UserError):
    """A checkpoint doesn't hold what was written."""


@dataclass(frozen=True)
class Manifest:
    """What the driver needs besides the state in order to resume from it."""

    step: int
    evaluation_due: bool = False  # A signal cut this step's evaluation short.
    best: dict[str, Any] | None = None  # "step", "examples" and "scores"
    log_sizes: dict[str, int] = field(default_factory=dict)  # in bytes, by file name
    averages: dict[str, list[float]] = field(default_factory=dict)  # the metrics since the last log line
    settings: dict[str, float] = field(default_factory=dict)  # the latest learning rates, and the like
    ranking: list[tuple[int, float]] = field(default_factory=list)  # the best steps and their signed scores
    leaves: dict[str, dict[str, Any]] = field(default_factory=dict)  # "dtype", "shape" and "sha256"
    files: dict[str, int] = field(default_factory=dict)  # the CRC-32 of each file that Orbax wrote
    shared: str | None = None  # the folder of the frozen weights, relative to this one
    # By these two, a later command tells whether edited code still is the same model.
    evaluation: dict[str, Any] | None = None  # this step's first "outputs" and checksums of its "batches"
    calls: list[dict[str, Any]] = field(default_factory=list)  # as in `purestep.core.checks.model_calls`
    has_learned: bool = True  # False until a step of the stage has applied a gradient that its loss gave

    def digests(self) -> dict[str, str]:
        return {name: leaf["sha256"] for name, leaf in self.leaves.items()}

    def result(self) -> dict[str, Any]:
        """The stage's entry in result.json."""
        return {"step": self.step, "state_digest": combined_digest(self.digests()), "best": self.best}


def fields_checksum(fields: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def described(leaves: Mapping[str, Tensor]) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "dtype": str(leaf.dtype).removeprefix("torch."),
            "shape": list(leaf.shape),
            "sha256": leaf_digest(leaf),
        }
        for name, leaf in leaves.items()
    }


def write(
    folder: Path, leaves: Mapping[str, Tensor], manifest: Manifest, shared: Path | None = None
) -> Manifest:
    """It writes the folder atomically. Returns the manifest with `leaves`, `files` and `shared` filled in.

    `shared` is a folder like this one with the state's other leaves.
    """
    leaves = {name: leaf.cpu() for name, leaf in leaves.items()}
    all_leaves = described(leaves) | (read_manifest(shared).leaves if shared else {})
    with atomic(folder, "the checkpoint ", is_only_writer=True) as partial:
        partial.mkdir()
        # Orbax refuses empty arrays. The manifest alone restores those.
        write_arrays(partial, {name: raw_bytes(x) for name, x in leaves.items() if x.numel()})
        relative = os.path.relpath(shared, folder) if shared else None
        manifest = replace(manifest, leaves=all_leaves, files=_file_checksums(partial), shared=relative)
        fields = {"format_version": FORMAT_VERSION, **asdict(manifest)}
        write_json(partial / "manifest.json", fields | {"checksum": fields_checksum(fields)}, indent=None)
    with writing(folder):
        sync(folder.parent)
    return manifest


def _file_checksums(folder: Path) -> dict[str, int]:
    checksums = {}
    for path in sorted(path for path in (folder / "state").rglob("*") if path.is_file()):
        checksum = 0
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                checksum = zlib.crc32(block, checksum)
        checksums[path.relative_to(folder).as_posix()] = checksum
    return checksums


def read_manifest(folder: Path) -> Manifest:
    try:
        fields = json.loads((folder / "manifest.json").read_bytes())
        intact = fields.pop("checksum") == fields_checksum(fields)
    except (
        FileNotFoundError,
        NotADirectoryError,
        IsADirectoryError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
    ):
        intact = False
    if not intact:
        raise CorruptCheckpoint(
            f"The checkpoint {folder} is corrupt: its manifest.json is missing or changed."
        )
    version = fields.pop("format_version")
    require(version <= FORMAT_VERSION, f"{folder} has format version {version}. Upgrade purestep to read it.")
    return Manifest(**fields)


def verified_manifest(folder: Path) -> Manifest:
    """It checks the folder's own files against their checksums."""
    manifest, found = read_manifest(folder), _file_checksums(folder)
    for name, checksum in manifest.files.items():
        if found.get(name) != checksum:
            raise CorruptCheckpoint(f"The checkpoint {folder} is corrupt: {name} is missing or changed.")
    return manifest


def read(folder: Path) -> tuple[dict[str, Tensor], Manifest]:
    """Every leaf, on the CPU and checked against its digest."""
    manifest = verified_manifest(folder)
    arrays = read_arrays(folder, manifest.leaves)
    leaves, checked = _read_shared(folder, manifest)
    for name, leaf in manifest.leaves.items():
        if name not in leaves:
            leaves[name] = _typed(arrays.pop(name, None), leaf)
        if (checked.get(name) or leaf_digest(leaves[name])) != leaf["sha256"]:
            raise CorruptCheckpoint(f"The checkpoint {folder} is corrupt: {name} doesn't match its checksum.")
    return leaves, manifest


def write_trial(folder: Path, trial: Mapping[str, Any]) -> None:
    """Adds to a checkpoint the fingerprint of a step that was tried from it."""
    write_json(folder / _TRIAL, {**trial, "checksum": fields_checksum(trial)}, indent=None)


def read_trial(folder: Path) -> dict[str, Any] | None:
    """Returns what `write_trial` has added, if that is intact. A run can do without it."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        trial = json.loads((folder / _TRIAL).read_bytes())
        if trial.pop("checksum") == fields_checksum(trial):
            return trial
    return None


def shared_folder(folder: Path, manifest: Manifest) -> Path | None:
    if not manifest.shared:
        return None
    # A run's checkpoints may be linked to another disk, and a user's link may lead to one checkpoint.
    by_name, by_link = (
        Path(os.path.normpath(x / manifest.shared)) for x in (folder.absolute(), folder.resolve())
    )
    return by_link if by_link.exists() and not by_name.exists() else by_name


def _read_shared(folder: Path, manifest: Manifest) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The leaves and their digests. A fault here isn't the checkpoint's, and no other one would do better."""
    if not (shared := shared_folder(folder, manifest)):
        return {}, {}
    try:
        leaves, own = read(shared)
    except CorruptCheckpoint:
        raise UserError(
            f"The frozen weights of the checkpoint {folder} lie in {shared}, which is missing or corrupt. "
            "Restore a copy, or resume the run (purestep --workdir=RUN), which rebuilds them."
        ) from None
    return leaves, own.digests()


def _typed(raw: np.ndarray | None, leaf: Mapping[str, Any]) -> Tensor:
    dtype = getattr(torch, leaf["dtype"])
    flat = torch.empty(0, dtype=dtype) if raw is None else torch.from_numpy(raw).view(dtype)
    return flat.reshape(leaf["shape"])
