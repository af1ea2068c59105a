"""Chooses one of a run's checkpoints and reads it. Every process must make the call.

Rank 0 reads, except in a stage whose state is split. There each process gets lazy leaves.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from purestep.core.trees import Params
from purestep.driver.run import Run
from purestep.stage import Stage
from purestep.store import checkpoint_format
from purestep.store.checkpoint_format import CorruptCheckpoint, Manifest
from purestep.store.checkpoints import Checkpoint, Checkpoints
from purestep.utils.errors import require

log = logging.getLogger("purestep")


@dataclass(frozen=True)
class LoadedCheckpoint:
    """A checkpoint that rank 0 has read, as each process knows it. `restore_state` turns it into a state.

    Attributes:
        stage: the name of its stage.
        manifest: its step, its digests, and where the logs stood.
        leaves: its tensors by name, on the host. Only the processes that read have them.
        is_lost: whether it stands for the stage's first checkpoint, which is corrupt or gone. Then no process
            has any leaves, and its state has to be built again.
    """

    stage: str
    manifest: Manifest
    leaves: Params | None
    is_lost: bool = False


def read_latest_checkpoint(run: Run) -> LoadedCheckpoint | None:
    """Returns the latest intact checkpoint of `run`, if it has any, and renames the corrupt ones after it."""
    for stage in reversed(run.stages()):
        if checkpoint := read_last_checkpoint_of(run, stage, repair=True):
            return checkpoint
    return None


def read_last_checkpoint_of(run: Run, stage: Stage, repair: bool = False) -> LoadedCheckpoint | None:
    """Returns the latest intact checkpoint of one stage, if it has any.

    Args:
        run: an open run.
        stage: one of its stages.
        repair: whether to rename the corrupt checkpoints after that one.
    """
    return _load(run, stage, lambda checkpoints: checkpoints.read_latest(repair=repair))


def read_nearest_checkpoint(run: Run, stage: Stage, step: int) -> LoadedCheckpoint:
    """Returns the latest intact checkpoint up to a step, or else one that `is_lost`.

    Args:
        run: an open run.
        stage: one of its stages.
        step: the latest step that the checkpoint may be of.
    """
    checkpoints = run.checkpoints(stage)
    if checkpoint := _load(run, stage, lambda checkpoints: checkpoints.read_latest(up_to=step)):
        return checkpoint

    problem = f"{checkpoints.folder} holds no valid checkpoint at or before step {step}"
    first_step = run.info.first_step(stage.name)
    require(first_step <= step, f"{problem}.")
    log.warning(f"{problem}. Rebuilding the stage's first state.")
    manifest = run.group.from_rank_0(lambda: find_manifest(checkpoints, first_step))
    return LoadedCheckpoint(stage.name, manifest or Manifest(first_step), None, is_lost=True)


def read_exact_checkpoint(run: Run, stage: Stage, manifest: Manifest) -> LoadedCheckpoint | None:
    """Returns the checkpoint that a manifest belongs to, or None if it is corrupt.

    Args:
        run: an open run.
        stage: one of its stages.
        manifest: the manifest of one of that stage's checkpoints.
    """

    def read(checkpoints: Checkpoints) -> Checkpoint | None:
        with suppress(CorruptCheckpoint):
            folder = checkpoints.path(manifest.step, manifest.evaluation_due)
            return checkpoint_format.read_checkpoint(folder, checkpoints.readers)
        return None

    return _load(run, stage, read)


def find_manifest(checkpoints: Checkpoints, step: int) -> Manifest | None:
    """Returns the manifest among `checkpoints` of the state after `step` and its validation, if any."""
    for manifest in checkpoints.manifests():
        if manifest.step == step and not manifest.evaluation_due:
            return manifest
    return None


def _load(
    run: Run, stage: Stage, read: Callable[[Checkpoints], Checkpoint | None]
) -> LoadedCheckpoint | None:
    """Calls `read` on the processes that read, and tells every process what rank 0 has found."""
    readers = run.readers(stage)
    loaded = None
    if readers or run.group.is_rank_0:
        loaded = read(Checkpoints(run.folder, stage.name, readers))
    leaves, manifest = loaded or (None, None)
    shared_manifest = run.group.from_rank_0(lambda: manifest)
    if shared_manifest is None:
        return None
    return LoadedCheckpoint(stage.name, shared_manifest, leaves)
