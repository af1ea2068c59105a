"""Rebuilds those of a resumed run's files that are missing or corrupt.

A checkpoint, the frozen weights or the data's digests are written anew only if their recorded digest comes
out again.
"""

import logging
from functools import partial
from pathlib import Path

from purestep.core.digests import tree_digest
from purestep.core.state import TrainState
from purestep.core.trees import Params, named_leaves
from purestep.driver.checkpoint_reading import find_manifest
from purestep.driver.controls import has_ended
from purestep.driver.finish import finish_stage
from purestep.driver.job import Job, build_job
from purestep.driver.loop import replay_steps
from purestep.driver.run import Run
from purestep.driver.stage_state import build_first_state, restore_state
from purestep.runtime.signals import Signals
from purestep.stage import Stage
from purestep.store import checkpoint_format, checkpoint_parts
from purestep.store.checkpoint_format import Manifest
from purestep.store.checkpoints import Checkpoints
from purestep.store.checksums import CHECKSUMS, checksum_bytes, rename_as_corrupt
from purestep.store.run_folder import NOT_HELD_OUT, READING, RESULT, SOURCES, TRAINED_ON, RunFolder
from purestep.task import Sources
from purestep.utils.errors import require
from purestep.utils.writing import json_bytes

log = logging.getLogger("purestep")


def rebuild_sources(folder: RunFolder, sources: Sources) -> None:
    """Writes today's `sources` into `folder` if the stored ones are corrupt. Call it on rank 0 only.

    The stored checksum still tells whether the data is the same.
    """
    if fault := folder.checksums.find_fault(SOURCES):
        require(
            checksum_bytes(json_bytes(sources, indent=None)) in folder.checksums.entries(SOURCES),
            f"{fault}, and the data doesn't give it again. Restore a copy, or the run's own data. If both "
            f"are right, delete {CHECKSUMS}.",
        )
        log.warning(f"{fault}. Rebuilding it.")
        folder.write_sources(sources)


def set_aside_corrupt_files(folder: RunFolder) -> None:
    """Renames the corrupt files in `folder` that a launch writes if they are missing. On rank 0 only."""
    faults = {name: folder.checksums.find_fault(name) for name in (TRAINED_ON, NOT_HELD_OUT, READING)}
    faults[RESULT] = folder.result_fault()
    for name, fault in faults.items():
        if fault:
            log.warning(f"{fault}. Rebuilding it.")
            folder.checksums.set_aside(name)
    if faults[TRAINED_ON] or faults[NOT_HELD_OUT]:
        log.warning("If a run that this one started from is gone, its training images are no longer known.")


def rebuild_frozen_weights(run: Run) -> None:
    """Writes the frozen weights of each stage of `run` again, if they are missing or corrupt.

    All checkpoints of a stage share them, so without them there is no checkpoint to fall back on.
    """
    for stage in run.stages():
        checkpoints = run.checkpoints(stage)
        if folder := run.group.from_rank_0(checkpoints.lost_frozen):
            log.warning(f"The frozen weights in {folder} are missing or corrupt. Rebuilding them.")
            frozen = build_first_state(run, build_job(run, stage)).frozen
            _store_frozen(run, stage, frozen)
            require(
                not run.group.from_rank_0(checkpoints.lost_frozen),
                f"Stage {stage.name} now starts from other weights than it did. Restore a copy of {folder}.",
            )


def _store_frozen(run: Run, stage: Stage, frozen: Params) -> Path | None:
    if stage.fsdp:
        parts = checkpoint_parts.gather_frozen_parts(frozen, run.group)
        return checkpoint_parts.store_frozen_parts(run.checkpoints(stage), parts, run.group)
    return run.group.from_rank_0(partial(run.checkpoints(stage).store_frozen, frozen))


def repair_stages(run: Run, job: Job, state: TrainState, manifest: Manifest, signals: Signals) -> None:
    """Rebuilds the corrupt checkpoints, predictions and results of the stages that have trained.

    Args:
        run: a run that has resumed.
        job: the stage that it has resumed.
        state: the state that it has resumed from.
        manifest: the manifest of that state's checkpoint.
        signals: a signal stops the run while an earlier stage is scored again.
    """
    for stage in run.stages_before(job.stage):
        _repair_stage(run, stage)
        _finish_again(run, stage, signals)
    _repair_stage(run, run.experiment.stage(job.stage.name))
    has_stage_ended = has_ended(job.stage, state)
    run.group.from_rank_0(lambda: _align_result(run.folder, job.stage.name, manifest, has_stage_ended))


def _repair_stage(run: Run, stage: Stage) -> None:
    for manifest in run.group.from_rank_0(lambda: _find_corrupt_checkpoints(run.checkpoints(stage))):
        _rebuild_checkpoint(run, stage, manifest)
    run.group.from_rank_0(lambda: _reopen_if_corrupt(run.folder, stage.name))


def _find_corrupt_checkpoints(checkpoints: Checkpoints) -> list[Manifest]:
    """Returns the manifests of the best and the latest checkpoint, which other commands read, if corrupt.

    A manifest that is lost itself is made anew, without the digests of its leaves.
    """
    if not checkpoints.steps():
        return []
    manifests = []
    for step in sorted({checkpoints.best_step(), checkpoints.steps()[-1]}):
        if checkpoints.is_corrupt(step):
            manifests.append(
                find_manifest(checkpoints, step) or Manifest(step, best=checkpoints.result()["best"])
            )
    return manifests


def _rebuild_checkpoint(run: Run, stage: Stage, manifest: Manifest) -> None:
    checkpoints = run.checkpoints(stage)
    job = build_job(run, stage)
    state = restore_state(run, job, manifest.step)
    folder = checkpoints.path(manifest.step)
    require(
        _is_as_recorded(run, job, state, manifest),
        f"The checkpoint {folder} is corrupt, and recomputing it here doesn't give its recorded digest. "
        "Restore a copy, or resume with the version and on the kind of machine that wrote it.",
    )
    if run.group.is_rank_0:
        corrupt_folder = rename_as_corrupt(folder)
        log.warning(f"The checkpoint {folder} is rebuilt. The corrupt one is {corrupt_folder}.")
    frozen_folder = _store_frozen(run, stage, state.frozen)
    if stage.fsdp:
        parts = checkpoint_parts.gather_changing_parts(state, run.group)
        checkpoint_parts.write_parts(checkpoints, parts, manifest, frozen_folder, run.group)
    elif run.group.is_rank_0:
        checkpoints.write(state, manifest, frozen_folder)
    run.group.barrier()


def _is_as_recorded(run: Run, job: Job, state: TrainState, manifest: Manifest) -> bool:
    """Returns whether a rebuilt state has the digests of its manifest.

    If those are lost, the state is known by result.json, or by the next checkpoint that it leads to.
    """
    if manifest.leaves:
        return checkpoint_format.describe_leaves(named_leaves(state)) == manifest.leaves
    result = run.group.from_rank_0(lambda: run.folder.stored_results().get(job.stage.name, {}))
    if result.get("step") == manifest.step:
        return tree_digest(state) == result["state_digest"]

    newest_first = run.group.from_rank_0(run.checkpoints(job.stage).manifests)
    later = [other for other in newest_first if other.step > manifest.step and not other.evaluation_due]
    if not later:
        return False
    next_manifest = later[-1]
    for step_result in replay_steps(job, state, next_manifest.step, donate=False):
        state = step_result.state
    return checkpoint_format.describe_leaves(named_leaves(state)) == next_manifest.leaves


def _reopen_if_corrupt(folder: RunFolder, stage: str) -> None:
    """Takes back a stage's "finished" if the files of its last evaluation are corrupt."""
    result = folder.stored_results().get(stage, {})
    if not result.get("finished"):
        return
    step = result["best"]["step"] if result["best"] else result["step"]
    split = "test" if "test" in result else "val"
    files = [folder.details_file(stage)]
    if "untuned" in result:
        files.append(folder.untuned_details_file())
    files += [folder.predictions_file(stage, step, split, ending) for ending in ("json", "csv")]

    faults = {}
    for name in map(folder.name_of, files):
        if fault := folder.checksums.find_fault(name):
            faults[name] = fault
    if faults:
        folder.write_result(stage, Checkpoints(folder, stage).result())
    for name, fault in faults.items():
        log.warning(f"{fault}. Rebuilding it.")
        folder.checksums.set_aside(name)


def _finish_again(run: Run, stage: Stage, signals: Signals) -> None:
    """Finishes an earlier stage once more, if result.json doesn't have it as finished."""
    folder, checkpoints = run.folder, run.checkpoints(stage)
    if run.group.from_rank_0(lambda: folder.stored_results().get(stage.name, {}).get("finished")):
        return
    steps = run.group.from_rank_0(checkpoints.steps)
    job = build_job(run, stage)
    require(steps, f"The checkpoints of stage {stage.name} are gone from {folder.path}. Restore them.")
    run.group.from_rank_0(lambda: folder.write_result(stage.name, checkpoints.result()))
    finish_stage(run, job, restore_state(run, job, steps[-1]), signals)


def _align_result(folder: RunFolder, stage: str, manifest: Manifest, has_stage_ended: bool) -> None:
    """Brings result.json in line with the checkpoint that a stage resumes from."""
    stored, current = folder.stored_results().get(stage, {}), manifest.result()
    is_still_valid = has_stage_ended and current.items() <= stored.items()
    folder.write_result(stage, stored if is_still_valid else current)
