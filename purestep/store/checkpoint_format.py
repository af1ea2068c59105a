"""Writes and reads one checkpoint: an Orbax tree of each leaf's bytes, and a manifest with their digests.

Bytes are stored, not typed arrays, because numpy lacks some of torch's dtypes. Nothing is pickled.
The frozen leaves lie in another such folder, which the checkpoints of a run share.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from purestep.core.digests import combined_digest, leaf_digest
from purestep.core.tensor_bytes import raw_bytes
from purestep.store.checksums import checksum_file, read_sealed, seal
from purestep.store.migrations import FORMAT_VERSION
from purestep.store.orbax_arrays import read_arrays, write_arrays
from purestep.utils.errors import UserError, require
from purestep.utils.writing import explain_write_errors, replace_atomically, sync, write_json

_MANIFEST = "manifest.json"
_TRIAL = "trial.json"


class CorruptCheckpoint(UserError):
    """The error for a checkpoint that doesn't hold what was written."""


@dataclass(frozen=True)
class Manifest:
    """A checkpoint's `manifest.json`: what the driver needs besides the state in order to resume.

    Attributes:
        step: the number of steps that the state has taken.
        evaluation_due: whether a signal cut this step's evaluation short.
        best: the best validation so far, with its "step", "examples" and "scores".
        log_sizes: the size of each log in bytes, by the file's name.
        averages: the sums behind the metrics since the last log line.
        settings: the latest learning rates, and the like.
        ranking: the best steps with their signed scores.
        leaves: each leaf's "dtype", "shape" and "sha256", by its name.
        files: the CRC-32 of each file that Orbax wrote.
        shared: the folder of the frozen weights, relative to the checkpoint's.
        evaluation: the first "outputs" of this step's evaluation, and checksums of its "batches".
        calls: calls of the model with their outputs. By these and by `evaluation`, a later command tells
            whether edited code still is the same model.
        has_learned: False until a step of the stage has applied a gradient that its loss gave.
    """

    step: int
    evaluation_due: bool = False
    best: dict[str, Any] | None = None
    log_sizes: dict[str, int] = field(default_factory=dict)
    averages: dict[str, list[float]] = field(default_factory=dict)
    settings: dict[str, float] = field(default_factory=dict)
    ranking: list[tuple[int, float]] = field(default_factory=list)
    leaves: dict[str, dict[str, Any]] = field(default_factory=dict)
    files: dict[str, int] = field(default_factory=dict)
    shared: str | None = None
    evaluation: dict[str, Any] | None = None
    calls: list[dict[str, Any]] = field(default_factory=list)
    has_learned: bool = True

    def digests(self) -> dict[str, str]:
        """Returns each leaf's digest, by its name."""
        return {name: leaf["sha256"] for name, leaf in self.leaves.items()}

    def result(self) -> dict[str, Any]:
        """Returns the stage's entry in `result.json` as of this checkpoint."""
        return {"step": self.step, "state_digest": combined_digest(self.digests()), "best": self.best}


def describe_leaves(leaves: Mapping[str, Tensor]) -> dict[str, dict[str, Any]]:
    """Returns the dtype, the shape and the digest of each of the `leaves`, as `Manifest.leaves` has them."""
    return {
        name: {
            "dtype": str(leaf.dtype).removeprefix("torch."),
            "shape": list(leaf.shape),
            "sha256": leaf_digest(leaf),
        }
        for name, leaf in leaves.items()
    }


def write_checkpoint(
    folder: Path, leaves: Mapping[str, Tensor], manifest: Manifest, frozen_folder: Path | None = None
) -> Manifest:
    """Writes a checkpoint atomically.

    Args:
        folder: the checkpoint's new folder.
        leaves: tensors of any shape, dtype and device, by their names.
        manifest: what is stored with them.
        frozen_folder: a folder like this one, with the state's other leaves.

    Returns:
        The manifest, with `leaves`, `files` and `shared` filled in.
    """
    leaves = {name: leaf.cpu() for name, leaf in leaves.items()}
    descriptions = describe_leaves(leaves)
    if frozen_folder:
        descriptions |= read_manifest(frozen_folder).leaves
    with replace_atomically(folder, "the checkpoint ", is_only_writer=True) as partial:
        partial.mkdir()
        # Orbax refuses empty arrays. The manifest alone restores those.
        write_arrays(partial, {name: raw_bytes(leaf) for name, leaf in leaves.items() if leaf.numel()})
        relative = os.path.relpath(frozen_folder, folder) if frozen_folder else None
        manifest = replace(manifest, leaves=descriptions, files=_checksum_files(partial), shared=relative)
        fields = {"format_version": FORMAT_VERSION, **asdict(manifest)}
        write_json(partial / _MANIFEST, seal(fields), indent=None)
    with explain_write_errors(folder):
        sync(folder.parent)
    return manifest


def _checksum_files(folder: Path) -> dict[str, int]:
    files = sorted(path for path in (folder / "state").rglob("*") if path.is_file())
    return {file.relative_to(folder).as_posix(): checksum_file(file).crc32 for file in files}


def read_manifest(folder: Path) -> Manifest:
    """Reads the manifest of the checkpoint in `folder`, and none of its tensors."""
    fields = read_sealed(folder / _MANIFEST)
    if fields is None:
        raise CorruptCheckpoint(f"The checkpoint {folder} is corrupt: its {_MANIFEST} is missing or changed.")
    version = fields.pop("format_version")
    require(version <= FORMAT_VERSION, f"{folder} has format version {version}. Upgrade purestep to read it.")
    return Manifest(**fields)


def verify_checkpoint(folder: Path) -> Manifest:
    """Checks the files in a checkpoint's own `folder` against their checksums, and returns its manifest."""
    manifest = read_manifest(folder)
    checksums = _checksum_files(folder)
    for name, checksum in manifest.files.items():
        if checksums.get(name) != checksum:
            raise CorruptCheckpoint(f"The checkpoint {folder} is corrupt: {name} is missing or changed.")
    return manifest


def read_checkpoint(folder: Path) -> tuple[dict[str, Tensor], Manifest]:
    """Returns every leaf of the checkpoint in `folder`, on the CPU, and its manifest.

    Raises:
        CorruptCheckpoint: if a file or a leaf doesn't match what the manifest lists.
    """
    manifest = verify_checkpoint(folder)
    arrays = read_arrays(folder, manifest.leaves)
    leaves, frozen_digests = _read_frozen(folder, manifest)
    for name, description in manifest.leaves.items():
        if name in leaves:
            digest = frozen_digests[name]
        else:
            leaves[name] = _to_tensor(arrays.pop(name, None), description)
            digest = leaf_digest(leaves[name])
        if digest != description["sha256"]:
            raise CorruptCheckpoint(f"The checkpoint {folder} is corrupt: {name} doesn't match its checksum.")
    return leaves, manifest


def write_trial(folder: Path, trial: Mapping[str, Any]) -> None:
    """Adds to the checkpoint in `folder` a `trial`: the fingerprint of a step that was tried from it."""
    write_json(folder / _TRIAL, seal(trial), indent=None)


def read_trial(folder: Path) -> dict[str, Any] | None:
    """Returns what `write_trial` has added to `folder`, if that is intact. A run can do without it."""
    with suppress(OSError):
        return read_sealed(folder / _TRIAL)
    return None


def find_frozen_folder(folder: Path, manifest: Manifest) -> Path | None:
    """Returns where the frozen weights of the checkpoint in `folder` lie, if its `manifest` names any."""
    if not manifest.shared:
        return None
    # A run's checkpoints may be linked to another disk, and a user's link may lead to one checkpoint.
    by_name = Path(os.path.normpath(folder.absolute() / manifest.shared))
    by_link = Path(os.path.normpath(folder.resolve() / manifest.shared))
    return by_link if by_link.exists() and not by_name.exists() else by_name


def _read_frozen(folder: Path, manifest: Manifest) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns a checkpoint's frozen leaves, and their digests."""
    frozen_folder = find_frozen_folder(folder, manifest)
    if not frozen_folder:
        return {}, {}
    try:
        leaves, frozen_manifest = read_checkpoint(frozen_folder)
    except CorruptCheckpoint:
        # The fault isn't this checkpoint's, and no other one would do better.
        raise UserError(
            f"The frozen weights of the checkpoint {folder} lie in {frozen_folder}, which is missing or "
            "corrupt. Restore a copy, or resume the run (purestep --workdir=RUN), which rebuilds them."
        ) from None
    return leaves, frozen_manifest.digests()


def _to_tensor(raw: np.ndarray | None, description: Mapping[str, Any]) -> Tensor:
    dtype = getattr(torch, description["dtype"])
    flat = torch.empty(0, dtype=dtype) if raw is None else torch.from_numpy(raw).view(dtype)
    return flat.reshape(description["shape"])
