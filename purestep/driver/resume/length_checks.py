"""Lets a run go on with more steps or more patience, if the longer run would have had the same past."""

import ast
from dataclasses import replace
from functools import partial
from typing import NamedTuple, NoReturn

from purestep.config.outline import outline
from purestep.core.averaging import Swa
from purestep.core.feedback import EarlyStopping
from purestep.core.lengths import Length, list_due_steps
from purestep.core.state import TrainState
from purestep.driver.job import Job, with_lengths_in_steps
from purestep.driver.request import refuse
from purestep.driver.run import Run
from purestep.store.definition import list_pairs
from purestep.store.run_folder import RunFolder
from purestep.tasks.interface import Stage

LENGTHS = {"Stage.steps", "Stage.max_steps", "EarlyStopping.patience"}


class StoredStage(NamedTuple):
    """Some settings of a stage, as its run has them."""

    steps: Length
    max_steps: int | None
    batch_size: int
    patience: Length


def read_stored_stage(folder: RunFolder, name: str) -> StoredStage:
    """Reads them from the run's configuration, without building it."""
    config = folder.config()
    for stage in getattr(outline(config), "stages", ()):
        if getattr(stage, "name", None) == name:
            patience = getattr(getattr(stage, "early_stopping", None), "patience", None)
            return StoredStage(stage.steps, getattr(stage, "max_steps", None), stage.batch_size, patience)
    # A run of `fit` describes its only stage, and gives an object as a text such as "Name({'field': 1})".
    fields = {key.parameter: value for key, value in config.values().items() if key.selector == "Stage"}
    stopping = fields.get("early_stopping")
    patience = ast.literal_eval(stopping.removeprefix("EarlyStopping"))["patience"] if stopping else None
    return StoredStage(fields["steps"], fields.get("max_steps"), fields["batch_size"], patience)


def _refuse(run: Run, reason: str) -> NoReturn:
    assert run.request is not None
    changes = ", ".join(list_pairs(run.changes.settings))
    refuse(
        run.request,
        f"holds a different experiment ({changes}). It can't go on, since {reason}",
        is_longer=True,
    )


def require_same_earlier_stages(run: Run, earlier: list[Stage]) -> None:
    """Refuses other lengths for a stage that has ended."""
    if not run.changes.settings:
        return
    for stage in earlier:
        old, new = _read_former_stage(run, stage.name), with_lengths_in_steps(run, stage)
        if (old.steps, old.early_stopping) != (new.steps, new.early_stopping):
            _refuse(run, f"stage {stage.name} has ended, and a later one has started from it")


def require_same_past(run: Run, job: Job, state: TrainState) -> None:
    """Refuses other lengths, unless the steps that have led to `state` are also those of the new ones."""
    if not run.changes.settings:
        return
    new, step = job.stage, int(state.step)
    old = _read_former_stage(run, new.name)
    if new.steps < old.steps:
        _refuse(run, "a run can only be made longer")
    if new.early_stopping and old.early_stopping:
        before = old.early_stopping.steps(old.eval_every, old.steps)
        if new.early_stopping.steps(new.eval_every, new.steps) < before:
            _refuse(run, "with less patience it might have stopped before")
    schedule = new.whole_schedule()
    for earlier in range(run.info.first_step(new.name), step) if new.steps != old.steps else ():
        if schedule(earlier, old.steps) != schedule(earlier, new.steps):
            _refuse(
                run, f"its schedule depends on its length, and gives step {earlier + 1} another learning rate"
            )

    has_average = isinstance(new.average, Swa) and bool(state.controls["average"]["count"])
    if job.training.after_eval or has_average:
        first = run.info.first_step(new.name)
        evaluations = [list_due_steps(x.eval_every, x.steps, first, step) for x in (old, new)]
        is_extra = has_average and step == old.steps and step not in evaluations[1]
        if evaluations[0] != evaluations[1] or is_extra:
            _refuse(
                run,
                "its evaluations steer it, and a longer run has them at other steps. An eval_every in "
                "steps or epochs keeps them in place",
            )


def require_same_points(run: Run, job: Job, step: int) -> None:
    """Refuses another length if a point that is given as a fraction of it lies in the past.

    Call it once a step has been computed, by when the task has measured its points.
    """
    if not run.changes.settings:
        return
    old, new = _read_former_stage(run, job.stage.name).steps, job.stage.steps
    for fraction in sorted(new.fractions):
        if round(fraction * old) <= step and round(fraction * old) != round(fraction * new):
            _refuse(run, f"it has passed a point that is set at {fraction} of its length")


def _read_former_stage(run: Run, name: str) -> Stage:
    stage = run.experiment.stage(name)
    stored = run.group.from_rank_0(partial(read_stored_stage, run.folder, name))
    stopping = None if stored.patience is None else EarlyStopping(stored.patience)
    stage = replace(stage, steps=stored.steps, max_steps=stored.max_steps, early_stopping=stopping)
    return with_lengths_in_steps(run, stage)
