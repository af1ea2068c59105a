"""Starts a run, or one of its stages, that has no checkpoint yet."""

from dataclasses import dataclass
from pathlib import Path

from purestep.core.state import TrainState
from purestep.driver.job import Job, build_job
from purestep.driver.launch_record import record_later_launch
from purestep.driver.leaked_examples import record_history
from purestep.driver.run import Run
from purestep.driver.stage_state import build_first_state, is_validated_first
from purestep.driver.startup_checks import try_stages
from purestep.stage import Stage
from purestep.store import weights
from purestep.store.checkpoint_format import Manifest, read_manifest
from purestep.store.checkpoints import Checkpoints
from purestep.store.run_folder import FINGERPRINTS, METRICS, RunFolder


@dataclass(frozen=True)
class Start:
    """The point at which a launch takes up a stage.

    Attributes:
        manifest: the step, the best validation so far, and where the logs stand.
        is_saved: whether a checkpoint holds this point. None holds the first state of a stage or a fork yet.
    """

    manifest: Manifest
    is_saved: bool

    @property
    def step(self) -> int:
        """The number of steps that the stage has taken by then."""
        return self.manifest.step


def start_run(run: Run) -> tuple[Job, TrainState, Start]:
    """Starts the first stage of `run` with `start_stage`, once it has tried the later stages."""
    first_stage, *later_stages = run.stages()
    record_history(run)
    if run.group.is_rank_0 and not run.is_new:  # Every checkpoint is corrupt, so the run starts over.
        record_later_launch(run, first_stage.name, run.info.first_step(first_stage.name))
    try_stages(run, later_stages)
    return start_stage(run, first_stage)


def start_stage(run: Run, stage: Stage) -> tuple[Job, TrainState, Start]:
    """Builds a stage that has no checkpoint.

    Args:
        run: the run that is training.
        stage: one of its stages. Those before it must have ended.

    Returns:
        The stage's job, its first state, and the point that it starts at.
    """
    job = build_job(run, stage)
    state = build_first_state(run, job)
    log_sizes = run.group.from_rank_0(lambda: _read_log_sizes_before(run, stage))
    run.group.from_rank_0(lambda: _require_whole_encoders(run, job))
    manifest = Manifest(
        int(state.step),
        evaluation_due=is_validated_first(run, job),
        log_sizes=log_sizes,
        has_learned=run.group.from_rank_0(lambda: _has_origin_learned(run, stage)),
    )
    return job, state, Start(manifest, is_saved=False)


def _read_log_sizes_before(run: Run, stage: Stage) -> dict[str, int]:
    """Returns the size of each log at the end of the stage before."""
    earlier_stages = run.stages_before(stage)
    if not earlier_stages:
        return {METRICS: 0, FINGERPRINTS: 0}
    return run.checkpoints(earlier_stages[-1]).manifests()[0].log_sizes


def _require_whole_encoders(run: Run, job: Job) -> None:
    start_from = job.stage.start_from
    if start_from and start_from.path and not run.origin_of(job.stage):
        weights.require_whole_encoders(job.model, start_from, job.stage.task.layouts)


def _has_origin_learned(run: Run, stage: Stage) -> bool:
    """Returns whether this is a fork whose stage had learned something before."""
    origin = run.origin_of(stage)
    if not origin or origin["step"] == 0:
        return False
    checkpoints = Checkpoints(RunFolder(Path(origin["run"])), stage.name)
    return read_manifest(checkpoints.path(origin["step"])).has_learned
