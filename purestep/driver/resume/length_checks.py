"""Lets a run go on with more steps or more patience, if the longer run would have had the same past."""

import ast
from dataclasses import replace
from typing import NamedTuple, NoReturn

from purestep.config.preview import preview_experiment
from purestep.core.averaging import Swa
from purestep.core.run_lengths import Length, list_due_steps
from purestep.core.state import TrainState
from purestep.core.validation_controls import EarlyStopping
from purestep.driver.job import Job
from purestep.driver.run import Run
from purestep.stage import ResolvedStage, Stage
from purestep.store.definition import describe_settings
from purestep.store.run_folder import RunFolder

# The only settings that change the bits, and yet may differ when a run resumes.
LENGTHS = {"Stage.steps", "Stage.max_steps", "EarlyStopping.patience"}


class StoredStage(NamedTuple):
    """Some settings of a stage, as its run has them.

    Attributes:
        steps: the stage's length, as the user wrote it.
        max_steps: the cap on that length.
        batch_size: the number of examples in a step.
        patience: that of its early stopping, or None if it has none.
    """

    steps: Length
    max_steps: int | None
    batch_size: int
    patience: Length


def read_stored_stage(folder: RunFolder, name: str) -> StoredStage:
    """Reads the stage with that `name` from the configuration in `folder`, without building it."""
    config = folder.config()
    for stage in getattr(preview_experiment(config), "stages", ()):
        if getattr(stage, "name", None) == name:
            patience = getattr(getattr(stage, "early_stopping", None), "patience", None)
            return StoredStage(stage.steps, getattr(stage, "max_steps", None), stage.batch_size, patience)
    # A run of `fit` describes its only stage, and gives an object as a text such as "Name({'field': 1})".
    fields = {key.parameter: value for key, value in config.values().items() if key.selector == "Stage"}
    stopping = fields.get("early_stopping")
    patience = ast.literal_eval(stopping.removeprefix("EarlyStopping"))["patience"] if stopping else None
    return StoredStage(fields["steps"], fields.get("max_steps"), fields["batch_size"], patience)


def require_same_earlier_stages(run: Run, earlier_stages: list[Stage]) -> None:
    """Refuses `run` if it has other lengths for one of the `earlier_stages`, which have ended."""
    if not run.changes.settings:
        return
    for stage in earlier_stages:
        old, new = _resolve_stored_stage(run, stage.name), run.resolve(stage)
        if old.steps != new.steps or old.early_stopping != new.early_stopping:
            _refuse(run, f"stage {stage.name} has ended, and a later one has started from it")


def require_same_past(run: Run, job: Job, state: TrainState) -> None:
    """Refuses other lengths, unless they would have led to the same state.

    Args:
        run: a stored run that is being launched.
        job: the stage that it resumes, with the new lengths.
        state: the state that it resumes from.
    """
    if not run.changes.settings:
        return
    old, new = _resolve_stored_stage(run, job.stage.name), job.stage
    first_step, step = run.info.first_step(new.name), int(state.step)
    if new.steps < old.steps:
        _refuse(run, "a run can only be made longer")

    if new.early_stopping and old.early_stopping:
        old_patience = old.early_stopping.steps(old.eval_every, old.steps)
        if new.early_stopping.steps(new.eval_every, new.steps) < old_patience:
            _refuse(run, "with less patience it might have stopped before")

    if new.steps != old.steps:
        schedule = new.whole_schedule()
        for past_step in range(first_step, step):
            if schedule(past_step, old.steps) != schedule(past_step, new.steps):
                _refuse(
                    run,
                    f"its schedule depends on its length, and gives step {past_step + 1} "
                    "another learning rate",
                )

    # SWA's statistics are refreshed at each validation, and at the end of the stage.
    has_average = isinstance(new.average, Swa) and bool(state.controls["average"]["count"])
    if job.training.after_eval or has_average:
        old_validations = list_due_steps(old.eval_every, old.steps, first_step, step)
        new_validations = list_due_steps(new.eval_every, new.steps, first_step, step)
        has_extra_refresh = has_average and step == old.steps and step not in new_validations
        if old_validations != new_validations or has_extra_refresh:
            _refuse(
                run,
                "its evaluations steer it, and a longer run has them at other steps. An eval_every in "
                "steps or epochs keeps them in place",
            )


def require_same_points(run: Run, job: Job, step: int) -> None:
    """Refuses another length if a point that is given as a fraction of it lies in the past.

    Call it once a step has been computed, by when the task has measured its points.

    Args:
        run: a stored run that is being launched.
        job: the stage that it resumes, with the new length.
        step: the step that it resumes from.
    """
    if not run.changes.settings:
        return
    old_steps, new_steps = _resolve_stored_stage(run, job.stage.name).steps, job.stage.steps
    for fraction in sorted(new_steps.fractions):
        old_point = round(fraction * old_steps)
        if old_point <= step and old_point != round(fraction * new_steps):
            _refuse(run, f"it has passed a point that is set at {fraction} of its length")


def _resolve_stored_stage(run: Run, name: str) -> ResolvedStage:
    """Returns a stage with the lengths that it had at the last launch."""
    stored = run.group.from_rank_0(lambda: read_stored_stage(run.folder, name))
    stopping = None if stored.patience is None else EarlyStopping(stored.patience)
    stage = run.experiment.stage(name)
    return run.resolve(
        replace(stage, steps=stored.steps, max_steps=stored.max_steps, early_stopping=stopping)
    )


def _refuse(run: Run, reason: str) -> NoReturn:
    changes = ", ".join(describe_settings(run.changes.settings))
    run.refuse(f"holds a different experiment ({changes}). It can't go on, since {reason}", is_longer=True)
