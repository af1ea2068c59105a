"""Takes up a stored run, once it has checked that going on continues that run and no other.

A resume compares these things. It refuses at the first difference that it finds, before it has recorded the
launch, and gives the command that forks the run or starts afresh.

`launch` makes two calls, which compare the run's stored definition with today's (`store/definition.py`):

    require_resumable       1. The settings, but for lengths and for those that leave the bits alone.
                            2. The files that settings name, such as the starting weights.
                            3. For a fork, its origin (`forks.py`).
    compare_data_and_code   4. The data's digests.
                               It also notes what has changed in the code and the machine. That refuses
                               nothing yet: only a result can tell whether such a change matters.

`train` then calls `resume_run`, which compares what the run computes:

    length_checks.py        5. Other lengths, which must have given the same past.
    weight_checks.py        6. The first weights, if they are a user's or the code was edited.
    result_checks.py        7. The latest recorded step, computed again.
                            8. Recent batches, if the task gives no digests of its data.
                            9. After an edit, also the stage's first steps and its best validation.

Another length counts as an edit. After an edit, 6 to 9 are first made for every earlier stage. A step that
differs only by rounding or by its own noise is accepted, and the run records up to which step it is exact.
Corrupt files are no reason to refuse if they can be rebuilt: see `repair.py`.
"""

import logging

from purestep.config.setting_values import parameter_name
from purestep.core.state import TrainState
from purestep.driver.checkpoint_reading import LoadedCheckpoint, read_last_checkpoint_of
from purestep.driver.controls import has_ended
from purestep.driver.forks import require_same_origin
from purestep.driver.job import Job, build_job
from purestep.driver.launch_record import record_later_launch
from purestep.driver.leaked_examples import record_history
from purestep.driver.refusal import refuse
from purestep.driver.request import Request
from purestep.driver.resume.length_checks import (
    LENGTHS,
    require_same_earlier_stages,
    require_same_past,
    require_same_points,
)
from purestep.driver.resume.repair import rebuild_sources, set_aside_corrupt_files
from purestep.driver.resume.result_checks import has_edits, require_same_results
from purestep.driver.resume.weight_checks import build_checked_template
from purestep.driver.run import Run
from purestep.driver.stage_state import restore_state
from purestep.driver.start import Start
from purestep.driver.startup_checks import try_stages
from purestep.runtime import environment
from purestep.stage import Stage
from purestep.store.checkpoints import Checkpoints
from purestep.store.definition import Changes, Definition, compare_definitions, describe_settings
from purestep.store.provenance import Provenance
from purestep.store.run_folder import RunFolder
from purestep.task import Sources
from purestep.utils.errors import join_some, require

log = logging.getLogger("purestep")

# A fork takes its origin's state, so these would have no effect on it, or make the state unfit.
_SETTINGS_OF_THE_START = {
    "Experiment.seed",
    "Stage.start_from",
    "Weights.path",
    "Vision.weights",
    "Stage.optimizer",
    "Stage.frozen",
    "fit.model",
}


def require_resumable(request: Request, folder: RunFolder, definition: Definition) -> None:
    """Makes the comparisons 1 to 3, on rank 0. They come before the data, which settings may read otherwise.

    Args:
        request: what the user has asked for.
        folder: the folder of a run that has trained.
        definition: the request's definition, without the data.
    """
    _require_checkpoints(folder)
    require_same_settings(request, definition, may_be_longer=True)
    if request.fork_from:
        require_same_origin(request, folder)


def _require_checkpoints(folder: RunFolder) -> None:
    if folder.result_fault():
        return
    for stage, result in folder.results().items():
        require(
            any(Checkpoints(folder, stage).folder.glob("[0-9]*")) or not result["step"],
            f"The checkpoints of stage {stage} are gone from {folder.path}, and training again would "
            "overwrite its logs. Restore them, or choose another --workdir.",
        )


def require_same_settings(request: Request, definition: Definition, may_be_longer: bool) -> None:
    """Refuses if a request's settings, or the files that they name, differ from its stored run's.

    Args:
        request: what the user has asked for.
        definition: the request's definition, without the data.
        may_be_longer: whether lengths may differ, since `resume_run` is going to judge those.
    """
    changes = compare_definitions(
        Definition.read(request.folder(), with_sources=False, is_tolerant=True), definition
    )
    changed_names = {parameter_name(name) for name in changes.settings}
    lengths = LENGTHS | request.built.lengths if request.built else LENGTHS
    is_sweep_member = bool(request.config)
    allowed_names = lengths if may_be_longer and not is_sweep_member else set()
    if changed_names - allowed_names:
        problem = f"holds a different experiment ({join_some(describe_settings(changes.settings), 8)})"
        if request.built and "Experiment.seed" in changed_names:
            problem += ". Unless it is given, the seed is that of torch.manual_seed"
            if request.built.function == "fit":
                problem += ". To keep the run's, say resume=True"
        refuse(
            request,
            problem,
            has_other_start=bool(changed_names & _SETTINGS_OF_THE_START),
            is_longer=bool(changed_names & {*lengths, "Experiment.stages"}),
        )
    if changes.files:
        refuse(request, f"was started from other files: {join_some(changes.files)}", has_other_start=True)


def compare_data_and_code(run: Run, sources: Sources) -> tuple[Provenance, Changes]:
    """Makes comparison 4, on rank 0.

    Args:
        run: a stored run that is being launched.
        sources: the digests of its data as that is now.

    Returns:
        The provenance that the run will have if it goes on, and what has changed since its last launch.
    """
    rebuild_sources(run.folder, sources)
    stored = Definition.read(run.folder, is_tolerant=True)
    current = run.define_with(sources)
    changes = compare_definitions(stored.with_latest_code(), current)
    if changes.data:
        run.refuse(f"was trained on other data: {join_some(list(changes.data.values()))}")
    set_aside_corrupt_files(run.folder)
    return stored.provenance.continue_with(current.provenance), changes


def resume_run(run: Run, checkpoint: LoadedCheckpoint) -> tuple[Job, TrainState, Start]:
    """Restores a checkpoint, makes the comparisons 5 to 9, and records the launch.

    Args:
        run: a stored run that `launch` has opened.
        checkpoint: its latest intact checkpoint.

    Returns:
        The job of the checkpoint's stage, its state, and the point that it goes on from.
    """
    stage, manifest = run.experiment.stage(checkpoint.stage), checkpoint.manifest
    if environment.differs_in(run.info.environments[-1:], run.environment(), "device"):
        try_stages(run, run.stages_after(stage))  # They may not fit this device's memory.
    require_same_earlier_stages(run, run.stages_before(stage))
    causes = [
        _check_earlier_stage(run, earlier) for earlier in _choose_earlier_stages(run, stage, manifest.step)
    ]

    job = build_job(run, stage)
    state = restore_state(run, job, checkpoint, template=build_checked_template(run, job))
    require_same_past(run, job, state)
    causes.append(require_same_results(run, job, state, manifest))
    require_same_points(run, job, manifest.step)

    is_finished = not run.stages_after(stage) and has_ended(job.stage, state)
    if run.group.is_rank_0:
        inexact = next((cause for cause in causes if cause), None)
        record_later_launch(run, stage.name, None if is_finished else manifest.step, inexact)
    if not is_finished:
        log.info(f"Resuming {run.folder.path} at step {manifest.step} of stage {stage.name}.")
    elif manifest.step < job.stage.steps:
        log.info(f"Nothing was trained: {run.folder.path} has stopped early. To go on, raise the patience.")
    else:
        log.info(f"Nothing was trained: {run.folder.path} has taken all its steps.")
    record_history(run)
    return job, state, Start(manifest, is_saved=True)


def _choose_earlier_stages(run: Run, stage: Stage, step: int) -> list[Stage]:
    """Returns the stages before the one that resumes at `step` whose results are compared too."""
    if has_edits(run):
        return run.stages_before(stage)
    # An edit that has left no trace still shows in the latest stage that has trained.
    if step == run.info.first_step(stage.name):
        return run.stages_before(stage)[-1:]
    return []


def _check_earlier_stage(run: Run, stage: Stage) -> str | None:
    """Calls `require_same_results` for a stage that has ended."""
    checkpoint = read_last_checkpoint_of(run, stage)
    if checkpoint is None:
        return None
    job = build_job(run, stage)
    state = restore_state(run, job, checkpoint, template=build_checked_template(run, job))
    return require_same_results(run, job, state, checkpoint.manifest)
