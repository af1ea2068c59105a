"""Writes and reads one checkpoint: an Orbax tree of each leaf's bytes, and a manifest with their digests.

Bytes are stored, not typed arrays, because numpy lacks some of torch's dtypes. Nothing is pickled.
The frozen leaves lie in another such folder, which the checkpoints of a run share. A stage with
`fsdp` deals its leaves into several trees, which `checkpoint_parts.py` writes.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from purestep.core.digests import combined_digest, digest_tensors, leaf_digest
from purestep.core.lazy_tensors import make_lazy, materialize
from purestep.core.tensor_bytes import raw_bytes
from purestep.runtime.process_group import ProcessGroup
from purestep.store.checksums import checksum_file, read_sealed, seal
from purestep.store.migrations import FORMAT_VERSION
from purestep.store.orbax_arrays import read_array, read_arrays, write_arrays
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
        parts: if the leaves lie in several trees, the names of those in each, by that tree's subfolder.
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
    parts: dict[str, list[str]] = field(default_factory=dict)

    def digests(self) -> dict[str, str]:
        """Returns each leaf's digest, by its name."""
        return {name: leaf["sha256"] for name, leaf in self.leaves.items()}

    def result(self) -> dict[str, Any]:
        """Returns the stage's entry in `result.json` as of this checkpoint."""
        return {"step": self.step, "state_digest": combined_digest(self.digests()), "best": self.best}


def describe_leaves(leaves: Mapping[str, Tensor]) -> dict[str, dict[str, Any]]:
    """Returns the dtype, the shape and the digest of each of the `leaves`, as `Manifest.leaves` has them."""
    digests = digest_tensors(leaves)
    return {
        name: {
            "dtype": str(leaf.dtype).removeprefix("torch."),
            "shape": list(leaf.shape),
            "sha256": digests[name],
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
    leaves = {name: materialize(leaf).cpu() for name, leaf in leaves.items()}
    manifest = replace(manifest, leaves=describe_leaves(leaves), parts={})
    with create_checkpoint_folder(folder) as unfinished:
        files = write_tree(unfinished, "", leaves)
        return write_manifest(unfinished, folder, replace(manifest, files=files), frozen_folder)


@contextmanager
def create_checkpoint_folder(folder: Path) -> Iterator[Path]:
    """Gives a block a new folder to fill, which then becomes the checkpoint `folder`, atomically."""
    with replace_atomically(folder, "the checkpoint ", is_only_writer=True) as unfinished:
        unfinished.mkdir()
        yield unfinished
    with explain_write_errors(folder):
        sync(folder.parent)


def write_tree(folder: Path, part: str, leaves: Mapping[str, Tensor]) -> dict[str, int]:
    """Writes `leaves` into a checkpoint's `folder` or its subfolder `part`, and returns the files' CRCs."""
    # Orbax refuses empty arrays. The manifest alone restores those.
    arrays = {name: raw_bytes(leaf) for name, leaf in leaves.items() if leaf.numel()}
    if arrays or not part:
        (folder / part).mkdir(exist_ok=True)
        write_arrays(folder / part, arrays)
    files = sorted(path for path in (folder / part / "state").rglob("*") if path.is_file())
    return {file.relative_to(folder).as_posix(): checksum_file(file).crc32 for file in files}


def write_manifest(
    unfinished: Path, folder: Path, manifest: Manifest, frozen_folder: Path | None
) -> Manifest:
    """Completes a manifest with the frozen weights, writes it, and returns it.

    Args:
        unfinished: what `create_checkpoint_folder` has given.
        folder: where the checkpoint will lie.
        manifest: with the leaves and the files that lie in `unfinished`.
        frozen_folder: the folder of the state's other leaves, if it has one.
    """
    manifest = replace(manifest, shared=None)
    if frozen_folder:
        leaves = manifest.leaves | read_manifest(frozen_folder).leaves
        manifest = replace(manifest, leaves=leaves, shared=os.path.relpath(frozen_folder, folder))
    fields = {"format_version": FORMAT_VERSION, **asdict(manifest)}
    write_json(unfinished / _MANIFEST, seal(fields), indent=None)
    return manifest


def read_manifest(folder: Path) -> Manifest:
    """Reads the manifest of the checkpoint in `folder`, and none of its tensors."""
    fields = read_sealed(folder / _MANIFEST)
    if fields is None:
        raise CorruptCheckpoint(f"The checkpoint {folder} is corrupt: its {_MANIFEST} is missing or changed.")
    version = fields.pop("format_version")
    require(version <= FORMAT_VERSION, f"{folder} has format version {version}. Upgrade purestep to read it.")
    return Manifest(**fields)


def verify_checkpoint(folder: Path, readers: ProcessGroup | None = None) -> Manifest:
    """Checks the files in a checkpoint's own `folder` against their checksums, and returns its manifest.

    If there are `readers`, all of them must make the call, and each checks some of the files.
    """
    manifest = read_manifest(folder)
    names = sorted(manifest.files)
    if readers:
        names = names[readers.rank :: readers.size]
    changed = [
        name
        for name in names
        if not (folder / name).is_file() or checksum_file(folder / name).crc32 != manifest.files[name]
    ]
    if readers:
        changed = sorted(name for names in readers.gather(changed) for name in names)
    if changed:
        raise CorruptCheckpoint(f"The checkpoint {folder} is corrupt: {changed[0]} is missing or changed.")
    return manifest


def read_checkpoint(folder: Path, readers: ProcessGroup | None = None) -> tuple[dict[str, Tensor], Manifest]:
    """Returns every leaf of a checkpoint, on the CPU, and its manifest.

    Args:
        folder: the checkpoint's.
        readers: processes that all make this call. With them, and for a checkpoint in parts, the leaves are
            lazy, since no process may have room for all.

    Raises:
        CorruptCheckpoint: if a file or a leaf doesn't match what the manifest lists.
    """
    manifest = verify_checkpoint(folder, readers)
    leaves, frozen_digests = _read_frozen(folder, manifest, readers)
    for name, digest in frozen_digests.items():
        _require_digest(folder, name, digest, manifest)
    own_names = [name for name in manifest.leaves if name not in leaves]
    if readers or manifest.parts:
        lazy = open_leaves(folder, manifest, own_names)
        # The step, the key and the counters are read as numbers all over.
        return leaves | {
            name: leaf if leaf.ndim else materialize(leaf) for name, leaf in lazy.items()
        }, manifest
    arrays = read_arrays(folder, manifest.leaves)
    for name in own_names:
        leaves[name] = _to_tensor(arrays.pop(name, None), manifest.leaves[name])
        _require_digest(folder, name, leaf_digest(leaves[name]), manifest)
    return leaves, manifest


def open_leaves(folder: Path, manifest: Manifest, names: Iterable[str]) -> dict[str, Tensor]:
    """Returns lazy tensors for the leaves with these `names` in a checkpoint's `folder` and `manifest`."""
    parts = {name: part for part, names_in_part in manifest.parts.items() for name in names_in_part}
    folder = folder.absolute()

    def read(name: str) -> Tensor:
        description = manifest.leaves[name]
        require(folder.is_dir(), f"The checkpoint {folder} is gone, and with it the values of {name}.")
        raw = None if 0 in description["shape"] else read_array(folder / parts.get(name, ""), name)
        leaf = _to_tensor(raw, description)
        _require_digest(folder, name, leaf_digest(leaf), manifest)
        return leaf

    return {
        name: make_lazy(
            partial(read, name), manifest.leaves[name]["shape"], _get_dtype(manifest.leaves[name])
        )
        for name in names
    }


def _require_digest(folder: Path, name: str, digest: str, manifest: Manifest) -> None:
    if name in manifest.leaves and digest != manifest.leaves[name]["sha256"]:
        raise CorruptCheckpoint(f"The checkpoint {folder} is corrupt: {name} doesn't match its checksum.")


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


def _read_frozen(
    folder: Path, manifest: Manifest, readers: ProcessGroup | None
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns a checkpoint's frozen leaves, and their digests."""
    frozen_folder = find_frozen_folder(folder, manifest)
    if not frozen_folder:
        return {}, {}
    try:
        leaves, frozen_manifest = read_checkpoint(frozen_folder, readers)
    except CorruptCheckpoint:
        # The fault isn't this checkpoint's, and no other one would do better.
        raise UserError(
            f"The frozen weights of the checkpoint {folder} lie in {frozen_folder}, which is missing or "
            "corrupt. Restore a copy, or resume the run (purestep --workdir=RUN), which rebuilds them."
        ) from None
    return leaves, frozen_manifest.digests()


def _get_dtype(description: Mapping[str, Any]) -> torch.dtype:
    return getattr(torch, description["dtype"])


def _to_tensor(raw: np.ndarray | None, description: Mapping[str, Any]) -> Tensor:
    dtype = _get_dtype(description)
    flat = torch.empty(0, dtype=dtype) if raw is None else torch.from_numpy(raw).view(dtype)
    return flat.reshape(description["shape"])
