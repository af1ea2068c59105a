"""The driver's main function: open, restore, loop, finish."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from purestep.core.keys import restore_generators_once
from purestep.core.state import TrainState
from purestep.driver.checkpoint_reading import read_latest_checkpoint
from purestep.driver.controls import has_ended
from purestep.driver.finish import finish_stage
from purestep.driver.loop import run_steps
from purestep.driver.recording.overview import announce_stage
from purestep.driver.recording.recorder import StageRecorder
from purestep.driver.resume.repair import rebuild_frozen_weights, repair_stages
from purestep.driver.resume.resume import resume_run
from purestep.driver.run import Run
from purestep.driver.start import start_run, start_stage
from purestep.runtime.signals import Signals


@dataclass(frozen=True)
class Outcome:
    """How far a launch has brought its run.

    Attributes:
        workdir: the run's folder.
        finished: whether the last stage has ended.
        stages: each stage's entry in result.json.
    """

    workdir: str
    finished: bool
    stages: dict[str, dict[str, Any]] = field(default_factory=dict)


def train(
    run: Run, signals: Signals, stop_after: int | None = None, after_stage: Callable[[], object] | None = None
) -> tuple[Outcome, TrainState]:
    """Trains a run's stages one after another, from where the run stands. Every process must call it.

    Args:
        run: the run that `launch` has opened.
        signals: a signal stops the run after the current step, with a checkpoint.
        stop_after: the most steps to take in this launch, over all stages.
        after_stage: is called whenever a stage's result has been written.

    Returns:
        How far the run has come, and its latest state.

    Example:
        >>> import pathlib, tempfile
        >>> from purestep.driver.launch import launch
        >>> from purestep.driver.request import Request
        >>> from purestep.runtime.process_group import single_process_group
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     bindings = ["Data.scenes=(64, 4, 4)", "THREADS=1"]
        ...     request = Request(["experiments/probe.gin"], bindings, workdir=pathlib.Path(folder, "run"))
        ...     with launch(request, single_process_group()) as run:
        ...         outcome, state = train(run, Signals(), stop_after=2)
        >>> outcome.finished, int(state.step)
        (False, 2)
    """
    # Open: `launch` has locked the folder. Find its latest checkpoint that is intact.
    rebuild_frozen_weights(run)
    checkpoint = read_latest_checkpoint(run)

    # Restore: go on from that checkpoint, if this is still the same run. Without one, start.
    if checkpoint is None:
        job, state, start = start_run(run)
    else:
        job, state, start = resume_run(run, checkpoint)
        del checkpoint  # The state has its values now.
        repair_stages(run, job, state, start.manifest, signals)

    steps_left = math.inf if stop_after is None else stop_after
    while True:
        # Loop: take the stage's steps, and log and save them.
        last_step = int(min(job.stage.steps, start.step + steps_left))
        announce_stage(run, job, state, last_step)
        with StageRecorder(run, job, start, last_step, signals) as recorder, restore_generators_once():
            state = recorder.begin(state)
            for result in run_steps(
                job, state, last_step, signals=signals, before_validation=recorder.write_fingerprints
            ):
                state = result.state
                recorder.record(result)  # This logs, and saves the checkpoints.
                del result  # Or its batch and its validation would stay in memory.
                if recorder.is_stopped:
                    break
        steps_left -= int(state.step) - start.step

        # Finish: score the stage's best checkpoint, and go on to the next stage.
        has_stage_ended = has_ended(job.stage, state)
        if has_stage_ended:
            finish_stage(run, job, state, signals)
            if after_stage:
                after_stage()
        later_stages = run.stages_after(job.stage)
        if not has_stage_ended or not later_stages or steps_left == 0 or recorder.is_stopped:
            results = run.group.from_rank_0(run.folder.results)
            return Outcome(str(run.folder.path), has_stage_ended and not later_stages, results), state
        del job, state, recorder  # The next stage needs their memory.
        job, state, start = start_stage(run, later_stages[0])
