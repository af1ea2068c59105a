"""Computes parts of a stage's record again, and refuses to go on if they have other results now."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NoReturn, TypeVar

from purestep.core.memory import borrowing
from purestep.core.state import TrainState
from purestep.driver.evaluation import build_chunk, cut_into_chunks, find_other_score
from purestep.driver.job import Job
from purestep.driver.judging import Verdict, judge_step
from purestep.driver.loop import Updated
from purestep.driver.recompute import read_state, repeat_steps, state_at, validator
from purestep.driver.request import refuse
from purestep.driver.run import Run
from purestep.driver.trials import (
    LEAVES,
    build_batch,
    find_recorded_steps,
    fingerprint_batch,
    fingerprint_step,
    is_finite,
    read_steps_after,
)
from purestep.runtime import environment
from purestep.store import logs
from purestep.store.checkpoint_format import Manifest
from purestep.store.definition import list_pairs
from purestep.store.fingerprints import Line, batch_checksum, compare
from purestep.tasks.interface import Scores

T = TypeVar("T")
_SECONDS_FOR_BATCHES, _SECONDS_FOR_STEPS = 1.0, 5.0
_MOST_BATCHES = 200
_PICKING = "the score that picks the best"


def has_edits(run: Run) -> bool:
    """Returns whether the user's code or a length has changed since the last launch, or may have."""
    return bool(run.changes.edits or run.changes.settings) or not run.changes.is_code_known


def _refuse(run: Run, problem: str) -> NoReturn:
    assert run.request is not None
    changes = [*list_pairs(run.changes.settings), *run.changes.edits, *run.changes.environment]
    refuse(
        run.request,
        problem + (f". Since then, {'; '.join(changes)}" if changes else ""),
        is_longer=bool(run.changes.settings),
    )


def check_stage(run: Run, job: Job, state: TrainState, manifest: Manifest) -> str | None:
    """Refuses unless the stage's record repeats. Returns why it doesn't bit for bit, if so."""
    if manifest.step == run.info.first_step(job.stage.name):
        return None  # Nothing that it has trained is kept.
    verdict = _repeat_latest_step(run, job, state, manifest)
    if verdict.has_same_batch and not run.has_sources:
        _require_same_batches(run, job, manifest)
    if has_edits(run) and not verdict.inexact:
        with borrowing(state) as template:
            _require_same_first_steps(run, job, template, manifest)
        _require_same_validation(run, job, state, manifest)
    return verdict.inexact


@contextmanager
def _visiting(run: Run, job: Job, state: TrainState, checkpoint: Manifest) -> Iterator[TrainState | None]:
    """Gives that checkpoint in the memory of `state`, or None if it is corrupt. Then `state` comes back."""
    with borrowing(state) as template:
        yield read_state(run, job, template, checkpoint)


def _repeat_latest_step(run: Run, job: Job, state: TrainState, manifest: Manifest) -> Verdict:
    name, steps, problem = job.stage.name, find_recorded_steps(run, job), None
    while recorded := run.group.from_rank_0(lambda: next(steps, None)):
        checkpoint = recorded.checkpoint
        is_loaded = (checkpoint.step, checkpoint.evaluation_due) == (manifest.step, manifest.evaluation_due)
        with nullcontext(state) if is_loaded else _visiting(run, job, state, checkpoint) as start:
            if start is None:
                continue
            verdict = judge_step(run, job, start, recorded.line, has_edits(run))
        if not verdict.difference:
            return verdict._replace(inexact=verdict.inexact or (problem and "its steps round otherwise"))
        step = recorded.line["step"]
        if not recorded.is_kept and not (has_edits(run) and verdict.has_same_batch):
            continue  # That step is about to be trained anew, perhaps on the example that was mended.
        # On another machine, rounding may have tipped one sampled token. So a second step gets to decide.
        is_last_word = problem or has_edits(run) or not run.changes.environment
        problem = problem or f"no longer repeats step {step} of stage {name}: {verdict.difference}"
        if is_last_word:
            break
    if problem:
        _refuse(run, problem)
    if run.changes.edits:
        _refuse(run, f"has no record left of a step of stage {name}, by which an edit could be judged")
    return Verdict()


def _require_same_first_steps(run: Run, job: Job, template: TrainState, latest: Manifest) -> None:
    """Replays the stage for a while, since an edit to a rare branch may not show in a single step."""
    if environment.has_other_machine(run.info.environments, run.environment()):
        return  # Rounding errors would add up from step to step.
    first = run.group.from_rank_0(lambda: run.checkpoints(job.stage).manifests()[-1])
    recorded = _find_other_step(run, job, template, first, latest.step)
    if recorded is None:
        return
    start = state_at(run, job, template, recorded["step"] - 1)
    if difference := judge_step(run, job, start, recorded | {LEAVES: {}}, is_edited=True).difference:
        _refuse(run, f"no longer repeats step {recorded['step']} of stage {job.stage.name}: {difference}")


def _find_other_step(
    run: Run, job: Job, template: TrainState, first: Manifest, last_step: int
) -> Line | None:
    """Returns the logged fingerprint of the first step after that checkpoint which has other bits now."""
    state = read_state(run, job, template, first)
    if state is None:
        return None
    lines = read_steps_after(run, job, first, first.step)
    events = repeat_steps(job, state, last_step, donate=True)
    updates = (event for event in events if isinstance(event, Updated))
    for update in _for_a_while(run, updates, _SECONDS_FOR_STEPS):
        recorded = run.group.from_rank_0(lambda: next(lines, None))
        if not recorded or recorded["step"] != update.batch.step or not is_finite(recorded):
            return None
        if compare(recorded, fingerprint_step(run, job, update.batch, update.metrics)):
            return recorded
    return None


def _require_same_batches(run: Run, job: Job, manifest: Manifest) -> None:
    """Compares recent batches with their checksums, for data that gives no digests.

    The order is shuffled by the seed, so the latest steps are a random sample of the examples.
    """
    name, examples = job.stage.name, job.stage.task.examples(run.setup(job.stage))
    count = min(_MOST_BATCHES, 2 * (1 + examples // job.stage.batch_size)) if examples else _MOST_BATCHES
    lines = run.group.from_rank_0(lambda: logs.latest_fingerprints(run.folder.path, name, manifest)[:count])
    for recorded in _for_a_while(run, lines, _SECONDS_FOR_BATCHES):
        step = recorded["step"]
        if environment.has_other_machine(run.info.environments_of(name, step), run.environment()):
            break  # An augmentation may round otherwise there.
        first = fingerprint_batch(run, job, build_batch(job, step))
        if difference := compare({key: recorded[key] for key in first}, first):
            if first != fingerprint_batch(run, job, build_batch(job, step)):
                return  # These batches never repeat.
            _refuse(run, f"was trained on other data: at step {step} of stage {name}, {difference[1]}")

    best = run.group.from_rank_0(lambda: _best_manifest(run, job, manifest))
    if not (job.validation and best and best.evaluation):
        return
    if environment.has_other_machine(run.info.environments_of(name, best.step), run.environment()):
        return
    chunks = cut_into_chunks(job.validation, job.stage.eval_batch_size)
    pairs = zip(chunks, best.evaluation["batches"], strict=False)
    for chunk, checksum in _for_a_while(run, pairs, _SECONDS_FOR_BATCHES):
        now = batch_checksum(build_chunk(job.validation, chunk))
        if now != checksum and now == batch_checksum(build_chunk(job.validation, chunk)):
            _refuse(run, f"was validated on other data: examples {chunk.start} to {chunk[-1]} differ")


def _for_a_while(run: Run, items: Iterable[T], seconds: float) -> Iterator[T]:
    """Yields the first item, and further ones until the time is up."""
    deadline = time.monotonic() + seconds
    for item in items:
        yield item
        if run.group.from_rank_0(lambda: time.monotonic() > deadline):
            return


def _best_manifest(run: Run, job: Job, latest: Manifest) -> Manifest | None:
    best_step = latest.best["step"] if latest.best else None
    manifests = run.checkpoints(job.stage).manifests()
    return next((x for x in manifests if x.step == best_step and not x.evaluation_due), None)


def _require_same_validation(run: Run, job: Job, state: TrainState, manifest: Manifest) -> None:
    """Scores pick the best checkpoint, so an edit mustn't change what they mean."""
    best = run.group.from_rank_0(lambda: _best_manifest(run, job, manifest))
    if not (job.validation and manifest.best and best):
        return
    with nullcontext(state) if best.step == manifest.step else _visiting(run, job, state, best) as best_state:
        if best_state is not None:
            _require_same_scores(run, job, best_state, best, manifest)


def _require_same_scores(
    run: Run, job: Job, best_state: TrainState, best: Manifest, manifest: Manifest
) -> None:
    assert manifest.best is not None
    olds = run.info.environments_of(job.stage.name, best.step)
    is_elsewhere = environment.has_other_machine(olds, run.environment()) or not run.experiment.deterministic
    recorded = dict(manifest.best["scores"])
    if manifest.ranking:
        _, recorded[_PICKING] = manifest.ranking[0]

    def validate() -> Scores:
        scores = validator(job)(best_state)
        return scores | {_PICKING: job.stage.signed_score(scores)}

    if difference := find_other_score(recorded, validate, is_elsewhere):
        _refuse(
            run, f"no longer repeats the validation of step {best.step} of {job.stage.name}: {difference}"
        )
