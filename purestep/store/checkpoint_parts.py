"""Writes a checkpoint in parts, each by one process, so that none has to hold the whole state.

Whole leaves are dealt into the parts by their sizes alone. So the parts, the manifest and the digests are the
same for any number of processes. Rank 0 writes the manifest once all parts are there, and only then does the
checkpoint get its name.
"""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from purestep.core.fsdp.owners import gather_on_owners
from purestep.core.fsdp.pieces import is_split
from purestep.core.state import TrainState
from purestep.core.trees import Params, named_leaves
from purestep.runtime.process_group import ProcessGroup
from purestep.store.checkpoint_format import (
    Manifest,
    create_checkpoint_folder,
    describe_leaves,
    write_manifest,
    write_tree,
)
from purestep.store.checkpoints import Checkpoints
from purestep.utils.writing import explain_write_errors

_FEWEST_PARTS = 4
_MOST_BYTES_OF_A_PART = 1 << 28  # on average. A large leaf makes its part larger.


class Parts(NamedTuple):
    """Leaves that are ready to be written, as one process has them.

    Attributes:
        names: the names of each part's leaves, by the part's subfolder.
        leaves: whole copies on the host, of the leaves in this process's own parts.
    """

    names: dict[str, list[str]]
    leaves: Params


def deal_into_parts(leaves: Params) -> dict[str, list[str]]:
    """Returns the names of the `leaves` by their part. The parts are about equally large.

    Their number is a power of two, as that of the processes is, unless there are too few leaves.
    """
    sizes = {name: leaf.numel() * leaf.dtype.itemsize for name, leaf in leaves.items()}
    count = _FEWEST_PARTS
    while count * _MOST_BYTES_OF_A_PART < sum(sizes.values()):
        count *= 2
    part_sizes = {f"part_{index}": 0 for index in range(min(count, len(leaves)))}
    names: dict[str, list[str]] = {part: [] for part in part_sizes}
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        smallest = min(part_sizes, key=part_sizes.__getitem__)
        part_sizes[smallest] += sizes[name]
        names[smallest].append(name)
    return names


def gather_parts(leaves: Params, group: ProcessGroup) -> Parts:
    """Copies each part of split or whole `leaves` to one process of the `group`. All must make the call."""
    names = deal_into_parts(leaves)
    owners = {name: index % group.size for index, part in enumerate(names.values()) for name in part}
    split = {name: leaf for name, leaf in leaves.items() if is_split(leaf)}
    own_leaves = {name: whole.cpu() for name, whole in gather_on_owners(split, owners)}
    for name, leaf in leaves.items():
        if name not in split and owners[name] == group.rank:
            own_leaves[name] = leaf.detach().to("cpu", copy=True)
    return Parts(names, own_leaves)


def gather_frozen_parts(frozen: Params, group: ProcessGroup) -> Parts | None:
    """Returns `gather_parts` of a state's `frozen` weights for the `group`, or None if they are empty."""
    if not any(weight.numel() for weight in frozen.values()):
        return None
    return gather_parts({f"frozen/{name}": weight for name, weight in frozen.items()}, group)


def gather_changing_parts(state: TrainState, group: ProcessGroup) -> Parts:
    """Returns `gather_parts` for the `group` of what `gather_frozen_parts` leaves of a `state`."""
    has_frozen_parts = any(weight.numel() for weight in state.frozen.values())
    return gather_parts(named_leaves(state.replace(frozen={}) if has_frozen_parts else state), group)


def store_frozen_parts(checkpoints: Checkpoints, parts: Parts | None, group: ProcessGroup) -> Path | None:
    """Does what `Checkpoints.store_frozen` does.

    Args:
        checkpoints: those of the stage.
        parts: what `gather_frozen_parts` has returned. Its leaves are used up.
        group: the processes, all of which must make the call.
    """
    if parts is None:
        return None
    manifest = replace(Manifest(0), leaves=_describe_all_leaves(parts, group))
    folder, is_stored = group.from_rank_0(lambda: checkpoints.prepare_frozen_folder(manifest.digests()))
    if not is_stored:
        _write_described_parts(folder, parts, manifest, None, group)
    parts.leaves.clear()
    return folder


def write_parts(
    checkpoints: Checkpoints,
    parts: Parts,
    manifest: Manifest,
    frozen_folder: Path | None,
    group: ProcessGroup,
) -> Manifest:
    """Does what `Checkpoints.write` does, and returns the complete manifest on rank 0.

    Args:
        checkpoints: those of the stage.
        parts: what `gather_changing_parts` has returned. Its leaves are used up.
        manifest: what is stored with them. Only rank 0's counts.
        frozen_folder: what `store_frozen_parts` has returned.
        group: the processes, all of which must make the call.
    """
    folder = checkpoints.path(manifest.step, manifest.evaluation_due)
    manifest = replace(manifest, leaves=_describe_all_leaves(parts, group))
    return _write_described_parts(folder, parts, manifest, frozen_folder, group)


def _describe_all_leaves(parts: Parts, group: ProcessGroup) -> dict[str, dict[str, Any]]:
    by_process = group.gather(describe_leaves(parts.leaves))
    return dict(sorted(item for descriptions in by_process for item in descriptions.items()))


def _write_described_parts(
    folder: Path, parts: Parts, manifest: Manifest, frozen_folder: Path | None, group: ProcessGroup
) -> Manifest:
    with ExitStack() as on_rank_0:
        unfinished = group.from_rank_0(lambda: on_rank_0.enter_context(create_checkpoint_folder(folder)))
        own_files: dict[str, int] = {}
        with explain_write_errors(folder, "the checkpoint "):
            for part in list(parts.names)[group.rank :: group.size]:
                leaves = {name: parts.leaves.pop(name) for name in parts.names[part]}
                own_files |= write_tree(unfinished, part, leaves)
        files = dict(sorted(item for of_process in group.gather(own_files) for item in of_process.items()))
        if group.is_rank_0:
            manifest = replace(manifest, files=files, parts=parts.names)
            manifest = write_manifest(unfinished, folder, manifest, frozen_folder)
    group.barrier()
    return manifest
