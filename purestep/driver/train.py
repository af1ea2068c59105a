"""Trains a run's stages one after another."""

import logging
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from clu import parameter_overview

from purestep.core.state import TrainState
from purestep.data.files import write_json
from purestep.driver import starts
from purestep.driver.controls import has_ended
from purestep.driver.details import details
from purestep.driver.evaluation import CutShort, evaluate, finite
from purestep.driver.loop import Start, train_stage
from purestep.driver.recompute import shared_state, state_at
from purestep.driver.run import Job, Run, build_job
from purestep.driver.signals import Signals, stopped_by

log = logging.getLogger("purestep")


@dataclass(frozen=True)
class Outcome:
    """`stages` are the entries of result.json."""

    workdir: str
    finished: bool
    stages: dict[str, dict[str, Any]] = field(default_factory=dict)


def train(run: Run, signals: Signals, stop_after: int | None = None) -> Outcome:
    group, stages = run.group, run.stages()
    first, loaded = starts.latest_checkpoint(run) if group.is_lead else (0, None)
    first, resuming = group.from_lead(lambda: (first, loaded is not None))
    if not resuming:
        for stage in stages[1:]:  # A mistake in a later stage shouldn't wait for the earlier ones.
            build_job(run, stage)

    budget = math.inf if stop_after is None else stop_after
    for stage in stages[first:]:
        job, state = build_job(run, stage)
        if resuming:
            state, manifest = shared_state(job, state, loaded)
            start = Start(manifest, stored=True)
            log.info(f"Resuming {run.folder.path} at step {start.manifest.step} of stage {stage.name}.")
            if group.is_lead:
                earlier = run.folder.results().get(stage.name, {})
                result = start.manifest.result()
                run.folder.write_result(stage.name, earlier if result.items() <= earlier.items() else result)
            resuming, loaded = False, None
        else:
            state, start = starts.first_state(job, state)
        last_step = int(min(job.stage.steps, start.manifest.step + budget))
        if last_step > start.manifest.step and not has_ended(job.stage, state):
            log.info(overview(job, state))

        states = [state]
        del state
        states.append(train_stage(job, states, start, last_step, signals))
        budget -= int(states[0].step) - start.manifest.step
        if ended := has_ended(job.stage, states[0]):
            _conclude(job, states.pop(), signals)
        if not ended or (budget == 0 and stage is not stages[-1]):
            return Outcome(str(run.folder.path), False, group.from_lead(run.folder.results))
    return Outcome(str(run.folder.path), True, group.from_lead(run.folder.results))


def _conclude(job: Job, state: TrainState, signals: Signals) -> None:
    """Scores the stage's best checkpoint on the test split, and keeps some of its predictions."""
    run, stage, group = job.run, job.stage, job.run.group
    result = group.from_lead(lambda: run.folder.results()[stage.name])
    if not result.get("finished"):
        step = result["best"]["step"] if result["best"] else int(state.step)
        if int(state.step) < stage.steps:
            log.info(f"Stage {stage.name} stopped early at step {int(state.step)}. Its best is step {step}.")
        test = job.evaluation("test")
        split, evaluation = ("test", test) if test else ("val", job.validation)
        if evaluation:
            state = state if step == int(state.step) else state_at(job, state, step)
            try:
                with signals.deferred():
                    evaluated = evaluate(run, stage, evaluation, state, lambda: signals.received)
            except CutShort:
                raise stopped_by(group.maximum(signals.received)) from None
            result["samples"] = [sample.line() for sample in evaluated.samples if sample.text]
            if test:
                result["test"] = {"step": step, "scores": finite(evaluated.scores)}
            if group.is_lead:
                write_json(
                    run.folder.details_file(stage.name),
                    details(evaluation, evaluated.records, split, step),
                    None,
                )
                run.folder.write_predictions(
                    run.folder.predictions_file(stage.name, step, split, evaluation.file_format),
                    evaluated.records,
                )
        if group.is_lead:
            run.folder.write_result(stage.name, result | {"finished": True})
    if signal := group.maximum(signals.received):
        raise stopped_by(signal, f", after stage {stage.name}")


def overview(job: Job, state: TrainState) -> str:
    """The number of parameters in each part of the model."""
    sizes: Counter[tuple[str, str]] = Counter()
    for name, _ in job.model.named_parameters():
        tensor = state.params.get(name, state.frozen.get(name))
        if tensor is not None:
            part = ".".join(name.split(".")[:-1][:2]) or name
            sizes[part, "" if name in state.params else "frozen"] += tensor.numel()
    rows = [_Row(part, f"{size:,}", note) for (part, note), size in sizes.items()]
    info, group = job.run.info, job.run.group
    trained = sum(size for (_, note), size in sizes.items() if not note)
    return (
        f"Stage {job.stage.name}: {job.stage.steps} steps of {job.stage.batch_size} examples in "
        f"{info.shards} shard(s), on {group.size} x {group.device.type} with {info.threads} thread(s). "
        f"It trains {trained:,} of {sizes.total():,} parameters.\n{parameter_overview.make_table(rows)}"
    )


@dataclass(frozen=True)
class _Row:
    part: str
    parameters: str
    note: str
