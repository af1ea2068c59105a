"""Before a run resumes, rebuilds those of its files that are missing or corrupt."""

import logging
from dataclasses import replace
from functools import partial

from purestep.core.state import TrainState
from purestep.core.trees import named_leaves, tree_digest
from purestep.driver.job import Job, build_job
from purestep.driver.job_states import initial_state
from purestep.driver.recompute import repeat_steps, starting_state, state_at
from purestep.driver.run import Run
from purestep.store import checkpoint_format
from purestep.store.checkpoint_format import Manifest
from purestep.store.checkpoints import Checkpoints
from purestep.store.checksums import CHECKSUMS, Checksum, renamed_as_corrupt
from purestep.store.run_folder import NOT_HELD_OUT, READING, RESULT, SOURCES, TRAINED_ON, RunFolder
from purestep.tasks.interface import Sources, Stage
from purestep.utils.errors import require
from purestep.utils.writing import json_bytes

log = logging.getLogger("purestep")


def rebuild_sources(folder: RunFolder, current: Sources) -> None:
    """Their checksum still tells whether the data is the same."""
    if fault := folder.checksums.fault(SOURCES):
        require(
            Checksum.of(json_bytes(current, indent=None)) in folder.checksums.entries(SOURCES),
            f"{fault}, and the data doesn't give it again. Restore a copy, or the run's own data. If both "
            f"are right, delete {CHECKSUMS}.",
        )
        log.warning(f"{fault}. Rebuilding it.")
        folder.write_sources(current)


def set_aside_corrupt_files(folder: RunFolder) -> None:
    """The launch then writes them as it would the first time. Call it on rank 0 only."""
    faults = {name: folder.checksums.fault(name) for name in (TRAINED_ON, NOT_HELD_OUT, READING)}
    for name, fault in (faults | {RESULT: folder.result_fault()}).items():
        if fault:
            log.warning(f"{fault}. Rebuilding it.")
            folder.checksums.set_aside(name)
    if faults[TRAINED_ON] or faults[NOT_HELD_OUT]:
        log.warning("If a run that this one started from is gone, its training images are no longer known.")


def reopen_if_corrupt(folder: RunFolder, stage: str) -> None:
    """Takes back a stage's "finished" if its last evaluation's files are corrupt. On rank 0 only."""
    result = folder.stored_results().get(stage, {})
    if not result.get("finished"):
        return
    step = result["best"]["step"] if result["best"] else result["step"]
    files = [folder.details_file(stage), *[folder.untuned_details_file()] * ("untuned" in result)]
    split = "test" if "test" in result else "val"
    files += [folder.predictions_file(stage, step, split, ending) for ending in ("json", "csv")]
    faults = {name: fault for name in map(folder.name_of, files) if (fault := folder.checksums.fault(name))}
    if faults:
        folder.write_result(stage, Checkpoints(folder, stage).result())
    for name, fault in faults.items():
        log.warning(f"{fault}. Rebuilding it.")
        folder.checksums.set_aside(name)


def rebuild_frozen_weights(run: Run) -> None:
    """All checkpoints of a stage share them, so if they are corrupt there is none to fall back on."""
    for stage in run.stages():
        checkpoints = run.checkpoints(stage)
        if lost := run.group.from_rank_0(checkpoints.lost_frozen):
            log.warning(f"The frozen weights in {lost} are missing or corrupt. Rebuilding them.")
            frozen = starting_state(run, build_job(run, stage)).frozen
            run.group.from_rank_0(partial(checkpoints.store_frozen, frozen))
            require(
                not run.group.from_rank_0(checkpoints.lost_frozen),
                f"Stage {stage.name} now starts from other weights than it did. Restore a copy of {lost}.",
            )


def rebuild_checkpoints(run: Run, stage: Stage) -> None:
    """Recomputes the stage's best and its latest, which other commands read, if they are corrupt."""
    checkpoints = run.checkpoints(stage)
    for manifest in run.group.from_rank_0(partial(_corrupt_manifests, checkpoints)):
        job = build_job(run, stage)
        state = state_at(run, job, initial_state(run, job), manifest.step)
        folder = checkpoints.path(manifest.step)
        require(
            _is_as_recorded(run, job, state, manifest),
            f"The checkpoint {folder} is corrupt, and recomputing it here doesn't give its recorded digest. "
            "Restore a copy, or resume with the version and on the kind of machine that wrote it.",
        )
        if run.group.is_rank_0:
            log.warning(
                f"The checkpoint {folder} is rebuilt. The corrupt one is {renamed_as_corrupt(folder)}."
            )
            checkpoints.write(state, manifest, checkpoints.store_frozen(state.frozen))
        run.group.barrier()


def _is_as_recorded(run: Run, job: Job, state: TrainState, manifest: Manifest) -> bool:
    """Without its manifest, a state is known by result.json, or by the next checkpoint that it leads to."""
    checkpoints = run.checkpoints(job.stage)
    result = run.group.from_rank_0(lambda: run.folder.stored_results().get(job.stage.name, {}))
    if not manifest.leaves and result.get("step") == manifest.step:
        return tree_digest(state) == result["state_digest"]
    if not manifest.leaves:
        manifests = run.group.from_rank_0(checkpoints.manifests)
        later = [x for x in manifests if x.step > manifest.step and not x.evaluation_due]
        if not later:
            return False
        manifest = later[-1]
        for event in repeat_steps(job, state, manifest.step, donate=False):
            state = event.state
    return checkpoint_format.described(named_leaves(state)) == manifest.leaves


def _corrupt_manifests(checkpoints: Checkpoints) -> list[Manifest]:
    """A manifest that is lost itself is made anew, without the digests of its leaves."""
    if not checkpoints.steps():
        return []
    steps = filter(checkpoints.is_corrupt, sorted({checkpoints.best_step(), checkpoints.steps()[-1]}))
    known = {each.step: each for each in checkpoints.manifests() if not each.evaluation_due}
    bare = Manifest(0, best=checkpoints.result()["best"])
    return [known.get(step) or replace(bare, step=step) for step in steps]
