"""Recomputes a run's past steps, and checks them against its record."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, pairwise

from purestep.core.memory import borrowing
from purestep.core.state import TrainState
from purestep.core.step import SAMPLES
from purestep.core.trees import leaf_digest, named_leaves, tree_digest
from purestep.driver.job import Job, build_job
from purestep.driver.job_states import initial_state
from purestep.driver.loop import Completed, Updated, run_steps
from purestep.driver.recompute import nearest_state, state_at, validator
from purestep.driver.run import Run
from purestep.replay.diagnose import Diagnosis, diagnose, is_nonfinite
from purestep.replay.record import (
    changes_since_training,
    list_edits,
    recorded_stage,
    recorded_step,
    recorded_steps,
)
from purestep.replay.tracing.comparing import NO_OPERATOR, Culprit, unrepeatable_operator
from purestep.store.checkpoint_format import Manifest
from purestep.store.definition import Changes
from purestep.store.fingerprints import Line, compare, fingerprint, state_checksum, states_differ
from purestep.store.logs import lines_of
from purestep.store.run_folder import FINGERPRINTS, METRICS
from purestep.tasks.interface import Record, Stage
from purestep.utils.errors import require, some
from purestep.utils.progress import Progress

log = logging.getLogger("purestep")

_REPEATS = 4


@dataclass(frozen=True)
class Mismatch:
    """`cause` is "data", "code", "reward", "environment" or, if none of those has changed, "computation"."""

    stage: str
    step: int | None  # None if no recorded step read the changed data
    cause: str
    detail: str
    leaves: list[str] = field(default_factory=list)
    operator: Culprit | None = None  # if repeating the step here gives other bits
    is_repeatable: bool | None = None  # None if that wasn't tried

    def text(self) -> str:
        if self.step is None:
            return f"The data differs, though no recorded step read it: {self.detail}."
        leaves = f"\nLeaves that differ: {some(self.leaves, 8)}." if self.leaves else ""
        where = f"step {self.step} of {self.stage}"
        operator = f"\n{self.operator.text}" if self.operator else ""
        if self.is_repeatable is False and not self.operator:
            operator = f"\nThe step gives other bits each time. {NO_OPERATOR}"
        elif self.is_repeatable:
            operator = (
                "\nHere the step gives the same bits each time. To find the operator, run replay with "
                f"--stage={self.stage} --step={self.step} --trace=FILE, both here and with the machine and "
                "the code that trained it. Then give the two files to diff."
            )
        return f"The {self.cause} first differs at {where}: {self.detail}.{leaves}{operator}"


@dataclass(frozen=True)
class Replayed:
    stage: str
    from_step: int
    step: int
    steps_recomputed: int
    mismatch: Mismatch | None = None
    nonfinite: Diagnosis | None = None
    samples: list[Record] = field(default_factory=list)  # of the last step, if it samples texts


def replay_to_state(run: Run) -> TrainState:
    """Replays every step of a run with one stage, and returns its last state. It raises if a step differs."""
    (stage,) = run.stages()
    run = replace(run, experiment=replace(run.experiment, stages=[replace(stage, cuda_graphs=False)]))
    result, state = _replay_stage(run, run.stages()[0], None, True, changes_since_training(run))
    require(not result.mismatch, result.mismatch.text() if result.mismatch else "")
    log.info(
        "\n".join(
            [
                f"Identical, up to step {result.step}.",
                *(result.nonfinite.lines(result.step) if result.nonfinite else []),
            ]
        )
    )
    return state


def replay(run: Run, stage_name: str | None, step: int | None, all_steps: bool = False) -> Replayed:
    """Replays up to `step`, by default the last recorded, from the checkpoint before it.

    Without a `step`, any change to the data counts, also where an earlier step read it.
    With `all_steps`, the run is replayed from the first checkpoint of each stage.
    """
    stage = recorded_stage(run, stage_name)
    changes = changes_since_training(run)
    if changes.data and step is None and run.folder.sources():
        mismatch = _first_use(run, changes.data)
        return Replayed(mismatch.stage, 0, mismatch.step or 0, 0, mismatch)
    earlier = run.info.stages[: run.info.stages.index(stage.name)] if all_steps and stage_name is None else []
    steps_before = 0
    for name in earlier:
        result = _replay_stage(run, run.experiment.stage(name), None, all_steps, changes)[0]
        steps_before += result.steps_recomputed
        if result.mismatch:
            return replace(result, steps_recomputed=steps_before)
    result = _replay_stage(run, stage, step, all_steps, changes)[0]
    if changes.data and not result.mismatch:
        edited = some(list(changes.data.values()))
        log.warning(f"These steps don't read it, but the data has changed: {edited}.")
    if not result.mismatch and (edits := list_edits(changes)):
        log.warning(f"These steps have the same bits, but the code has changed: {'; '.join(edits)}.")
    return replace(result, steps_recomputed=steps_before + result.steps_recomputed)


def _replay_stage(
    run: Run, stage: Stage, step: int | None, all_steps: bool, changes: Changes
) -> tuple[Replayed, TrainState]:
    last, job = recorded_step(run, stage, step), build_job(run, stage)
    first = recorded_steps(run, stage).start if all_steps else last
    state, start = nearest_state(run, job, initial_state(run, job), first - 1)
    record = _Record(run, job, start, changes)
    mismatch, diagnosis, done = None, None, 0
    with Progress(f"replaying {stage.name}", last - start.step, "steps") as progress:
        for event in run_steps(job, state, last, donate=True, validate=validator(job)):
            if isinstance(event, Updated):
                update = event
                continue
            done += 1
            progress.advance()
            state = event.state
            mismatch = record.check(update, event, mismatch)
            # After a difference in the numbers, the next checkpoint tells which leaves it reached.
            if mismatch and (mismatch.cause == "data" or mismatch.leaves):
                break
            # An fp16 overflow that the scaler has handled leaves the flag at 0.
            if update.batch.step == last and event.state.first_nonfinite and is_nonfinite(update.metrics):
                with _going_back(run, job, event.state) as before:
                    diagnosis = diagnose(job, before, update.batch)
    samples = update.metrics.get(SAMPLES) if done and not mismatch else None
    samples = samples if isinstance(samples, list) else []
    return Replayed(stage.name, start.step, last, done, mismatch, diagnosis, samples), state


@contextmanager
def _going_back(run: Run, job: Job, state: TrainState) -> Iterator[TrainState]:
    """Gives the state from before the latest step. It is computed again, so a replay needn't hold two."""
    earlier_step = int(state.step) - 1
    with borrowing(state) as template:
        yield state_at(run, job, template, earlier_step)


class _Record:
    """What the run wrote from one checkpoint on."""

    def __init__(self, run: Run, job: Job, start: Manifest, changes: Changes) -> None:
        folder, stage = run.folder.path, job.stage.name
        self._run, self._job, self._changes, self._edits = run, job, changes.data, list_edits(changes)
        self._environment_changes = changes.environment
        # Each with the next, which has a checksum of the state that this step has left.
        self._fingerprints = pairwise(chain(lines_of(folder, FINGERPRINTS, stage, start), [{}]))
        self._metrics = {line["step"]: line for line in lines_of(folder, METRICS, stage, start)}
        manifests = run.checkpoints(job.stage).manifests()
        self._manifests = {manifest.step: manifest for manifest in manifests if not manifest.evaluation_due}

    def check(self, update: Updated, completed: Completed, earlier: Mismatch | None) -> Mismatch | None:
        """The first mismatch so far, with the leaves that differ if this step has a checkpoint."""
        step, leaves = update.batch.step, []
        if step in self._manifests:
            stored = self._manifests[step].digests()
            leaves = [
                name
                for name, x in named_leaves(completed.state).items()
                if leaf_digest(x) != stored.get(name)
            ]
        if earlier:
            return replace(earlier, leaves=leaves)
        recorded, following = next(self._fingerprints, ({}, {}))
        require(recorded.get("step") == step, f"{FINGERPRINTS} lacks step {step} of {self._job.stage.name}.")
        in_step = self._step_difference(update, recorded)
        found = in_step or self._score_difference(step, completed)
        left = following if following.get("step") == step + 1 else {}  # A corrupt log may have a gap.
        if not found and (leaves or states_differ(left, state_checksum(completed.state))):
            found = in_step = "computation", "the state that it leaves differs"
        if not found:
            return None
        cause, detail = found
        operator, is_repeatable = None, None
        if cause != "data":
            with _going_back(self._run, self._job, completed.state) as before:
                again = partial(self._job.training.train_step, before, update.batch.shards)
                operator = unrepeatable_operator(again)
                is_repeatable = False if operator else None
                if in_step and not operator:  # A trace hides some faults.
                    is_repeatable = len({tree_digest(again()[0]) for _ in range(_REPEATS)}) == 1
        if self._edits:
            detail = f"{detail}. The code has changed ({'; '.join(self._edits)})"
            cause = cause if cause == "data" and self._changes else "code"
        if self._environment_changes:
            detail = f"{detail}. The environment has changed ({'; '.join(self._environment_changes)})"
            cause = "environment" if cause == "computation" else cause
        return Mismatch(self._job.stage.name, step, cause, detail, leaves, operator, is_repeatable)

    def _step_difference(self, update: Updated, recorded: Line) -> tuple[str, str] | None:
        batch, stage = update.batch, self._job.stage.name
        own = fingerprint(stage, batch.step, batch.fingerprints, update.metrics)
        if own["examples"] == recorded["examples"] and (edited := _edited(self._job, own, self._changes)):
            return "data", some(edited)
        if difference := compare(recorded, own):
            changes = f" ({some(list(self._changes.values()))})" if self._changes else ""
            return difference[0], difference[1] + changes
        return None

    def _score_difference(self, step: int, completed: Completed) -> tuple[str, str] | None:
        for name, score in (completed.scores or {}).items():
            was = self._metrics.get(step, {}).get(f"val/{name}")
            if was is not None and was != score:
                detail = f"the validation {name} is {was!r} against {score!r}"
                return (
                    ("data", f"{detail} ({some(list(self._changes.values()))})")
                    if self._changes
                    else ("computation", detail)
                )
        return None


def _edited(job: Job, line: Line, changes: Mapping[str, str]) -> list[str]:
    names = []
    for example in line["examples"] if changes else ():
        with suppress(IndexError):  # The data may have fewer examples now.
            names.append(job.training.example_name(example))
    return [changes[name] for name in dict.fromkeys(names) if name in changes]


def _first_use(run: Run, changes: Mapping[str, str]) -> Mismatch:
    """Finds the first step that read changed data, from the fingerprints and without training."""
    everything = some(list(changes.values()))
    for stage in run.stages():
        recorded = recorded_steps(run, stage)
        if not recorded:
            continue
        job = build_job(run, stage)
        lines = lines_of(run.folder.path, FINGERPRINTS, stage.name)
        evaluations = (
            _evaluated_steps(run, stage) if any(name.startswith("val/") for name in changes) else set()
        )
        for line in lines:
            if line["step"] == recorded.start:  # If examples came or went, the whole order is another.
                (batch,) = job.batches(range(recorded.start, recorded.start + 1))
                if (
                    fingerprint(stage.name, batch.step, batch.fingerprints, {})["examples"]
                    != line["examples"]
                ):
                    return Mismatch(stage.name, batch.step, "data", everything)
            if edited := _edited(job, line, changes):
                return Mismatch(stage.name, line["step"], "data", some(edited))
            if line["step"] in evaluations:
                return Mismatch(stage.name, line["step"], "data", f"in its evaluation, {everything}")
    return Mismatch(run.info.stages[-1], None, "data", everything)


def _evaluated_steps(run: Run, stage: Stage) -> set[int]:
    lines: Iterator[Line] = lines_of(run.folder.path, METRICS, stage.name)
    return {line["step"] for line in lines if any(name.startswith("val/") for name in line)}
