"""Computes parts of a stage's record again, and refuses to go on if they have other results now."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn, TypeVar

from purestep.core.memory import borrow_state
from purestep.core.state import TrainState
from purestep.driver.checkpoint_reading import find_manifest, read_exact_checkpoint
from purestep.driver.evaluation import build_chunk, cut_into_chunks, find_other_score
from purestep.driver.job import Job
from purestep.driver.loop import replay_steps, validate
from purestep.driver.recorded_steps import find_recorded_steps, read_steps_after
from purestep.driver.run import Run
from purestep.driver.stage_state import restore_state
from purestep.driver.step_comparison import ROUNDS_OTHERWISE, Verdict, compare_step
from purestep.driver.trial_steps import LEAVES, fingerprint_batch, fingerprint_step, has_finite_results
from purestep.runtime import environment
from purestep.store import logs
from purestep.store.checkpoint_format import Manifest
from purestep.store.fingerprints import batch_checksum, compare_fingerprints
from purestep.store.logs import Line
from purestep.task import Scores

T = TypeVar("T")
_SECONDS_FOR_BATCHES = 1.0
_SECONDS_FOR_STEPS = 5.0
_MOST_BATCHES = 200
_PICKING_SCORE = "the score that picks the best"


def has_edits(run: Run) -> bool:
    """Returns whether the code or a length of `run` has changed since its last launch, or may have."""
    return bool(run.changes.edits or run.changes.settings) or not run.changes.is_code_known


def require_same_results(run: Run, job: Job, state: TrainState, manifest: Manifest) -> str | None:
    """Refuses unless a stage's record repeats.

    Args:
        run: a stored run that is being launched.
        job: one of its stages.
        state: the state of that stage's latest checkpoint, which is the same afterwards.
        manifest: that checkpoint's manifest.

    Returns:
        Why the record doesn't repeat bit for bit, or None if it does.
    """
    if manifest.step == run.info.first_step(job.stage.name):
        return None  # Nothing that the stage has trained is kept.
    verdict = _require_same_latest_step(run, job, state, manifest)
    if verdict.has_same_batch and not run.has_sources:
        _require_same_batches(run, job, manifest)
    if has_edits(run) and not verdict.inexact:
        with borrow_state(state) as template:
            _require_same_first_steps(run, job, template, manifest)
        _require_same_validation(run, job, state, manifest)
    return verdict.inexact


def _require_same_latest_step(run: Run, job: Job, state: TrainState, latest: Manifest) -> Verdict:
    """Computes the latest recorded step again or, if that can't decide, an earlier one."""
    is_edited = has_edits(run)
    recorded_steps = find_recorded_steps(run, job)
    problem = None
    while recorded := run.group.from_rank_0(lambda: next(recorded_steps, None)):
        checkpoint = recorded.checkpoint
        is_latest = (checkpoint.step, checkpoint.evaluation_due) == (latest.step, latest.evaluation_due)
        with _visit_checkpoint(run, job, state, None if is_latest else checkpoint) as start:
            if start is None:
                continue
            verdict = compare_step(run, job, start, recorded.line, is_edited)

        if not verdict.difference:
            if problem and not verdict.inexact:  # A later step did differ.
                return verdict._replace(inexact=ROUNDS_OTHERWISE)
            return verdict
        if not recorded.is_kept and not (is_edited and verdict.has_same_batch):
            continue  # That step is about to be trained anew, perhaps on the example that was mended.
        if problem:
            break
        problem = _describe_other_step(job, recorded.line, verdict.difference)
        # On another machine, rounding may have tipped one sampled token. Only there a second step decides.
        if is_edited or not run.changes.environment:
            break
    if problem:
        _refuse(run, problem)
    if run.changes.edits:
        _refuse(
            run, f"has no record left of a step of stage {job.stage.name}, by which an edit could be judged"
        )
    return Verdict()


def _require_same_first_steps(run: Run, job: Job, template: TrainState, latest: Manifest) -> None:
    """Replays the stage for a while, since an edit to a rare branch may not show in a single step."""
    if environment.has_other_machine(run.info.environments, run.environment()):
        return  # Rounding errors would add up from step to step.
    first = run.group.from_rank_0(lambda: run.checkpoints(job.stage).manifests()[-1])
    recorded = _find_other_step(run, job, template, first, latest.step)
    if recorded is None:
        return
    start = restore_state(run, job, recorded["step"] - 1, template)
    verdict = compare_step(run, job, start, recorded | {LEAVES: {}}, is_edited=True)
    if verdict.difference:
        _refuse(run, _describe_other_step(job, recorded, verdict.difference))


def _find_other_step(
    run: Run, job: Job, template: TrainState, first: Manifest, last_step: int
) -> Line | None:
    """Returns the logged fingerprint of the first step after that checkpoint which has other bits now."""
    state = _read_state(run, job, first, template)
    if state is None:
        return None
    lines = read_steps_after(run, job, first, first.step)
    for result in _take_for_a_while(run, replay_steps(job, state, last_step), _SECONDS_FOR_STEPS):
        recorded = run.group.from_rank_0(lambda: next(lines, None))
        if not recorded or recorded["step"] != result.batch.step or not has_finite_results(recorded):
            return None
        if compare_fingerprints(recorded, fingerprint_step(run, job, result.batch, result.metrics)):
            return recorded
    return None


def _describe_other_step(job: Job, recorded: Line, difference: str) -> str:
    return f"no longer repeats step {recorded['step']} of stage {job.stage.name}: {difference}"


def _require_same_batches(run: Run, job: Job, latest: Manifest) -> None:
    """Compares recent batches with their checksums, for data that gives no digests.

    The order is shuffled by the seed, so the latest steps are a random sample of the examples.
    """
    name = job.stage.name
    count = _MOST_BATCHES
    if examples := job.stage.task.examples(run.setup(job.stage)):
        count = min(count, 2 * (1 + examples // job.stage.batch_size))
    lines = run.group.from_rank_0(lambda: logs.latest_fingerprints(run.folder.path, name, latest)[:count])
    for recorded in _take_for_a_while(run, lines, _SECONDS_FOR_BATCHES):
        step = recorded["step"]
        if _ran_on_other_machine(run, job, step):
            break  # An augmentation may round otherwise there.
        current = fingerprint_batch(run, job, job.build_batch(step))
        if difference := compare_fingerprints({key: recorded[key] for key in current}, current):
            if current != fingerprint_batch(run, job, job.build_batch(step)):
                return  # These batches never repeat.
            _refuse(run, f"was trained on other data: at step {step} of stage {name}, {difference[1]}")
    _require_same_validation_batches(run, job, latest)


def _require_same_validation_batches(run: Run, job: Job, latest: Manifest) -> None:
    best = _find_best_manifest(run, job, latest)
    if not (job.validation and best and best.evaluation) or _ran_on_other_machine(run, job, best.step):
        return
    chunks = cut_into_chunks(job.validation, job.stage.eval_batch_size)
    pairs = zip(chunks, best.evaluation["batches"], strict=False)
    for chunk, recorded in _take_for_a_while(run, pairs, _SECONDS_FOR_BATCHES):
        current = batch_checksum(build_chunk(job.validation, chunk))
        # A batch that differs from one build to the next never was repeatable, and doesn't count.
        if current != recorded and current == batch_checksum(build_chunk(job.validation, chunk)):
            _refuse(run, f"was validated on other data: examples {chunk.start} to {chunk[-1]} differ")


def _require_same_validation(run: Run, job: Job, state: TrainState, latest: Manifest) -> None:
    """Validates the best checkpoint again, since an edit mustn't change what the scores mean."""
    best = _find_best_manifest(run, job, latest)
    if not (job.validation and latest.best and best):
        return
    recorded = dict(latest.best["scores"])
    if latest.ranking:
        _, best_score = latest.ranking[0]
        recorded[_PICKING_SCORE] = best_score
    may_round_otherwise = _ran_on_other_machine(run, job, best.step) or not run.experiment.deterministic

    with _visit_checkpoint(run, job, state, None if best.step == latest.step else best) as best_state:
        if best_state is None:
            return

        def compute_scores() -> Scores:
            scores = validate(job, best_state).scores
            return scores | {_PICKING_SCORE: job.stage.signed_score(scores)}

        difference = find_other_score(recorded, compute_scores, may_round_otherwise)
    if difference:
        _refuse(
            run, f"no longer repeats the validation of step {best.step} of {job.stage.name}: {difference}"
        )


def _find_best_manifest(run: Run, job: Job, latest: Manifest) -> Manifest | None:
    if not latest.best:
        return None
    best_step = latest.best["step"]
    return run.group.from_rank_0(lambda: find_manifest(run.checkpoints(job.stage), best_step))


def _ran_on_other_machine(run: Run, job: Job, step: int) -> bool:
    return environment.has_other_machine(run.info.environments_of(job.stage.name, step), run.environment())


@contextmanager
def _visit_checkpoint(
    run: Run, job: Job, state: TrainState, manifest: Manifest | None
) -> Iterator[TrainState | None]:
    """Gives a checkpoint in the memory of `state`, or None if it is corrupt. Afterwards `state` is as it was.

    Without a `manifest` it gives `state` itself.
    """
    if manifest is None:
        yield state
        return
    with borrow_state(state) as template:
        yield _read_state(run, job, manifest, template)


def _read_state(run: Run, job: Job, manifest: Manifest, template: TrainState) -> TrainState | None:
    checkpoint = read_exact_checkpoint(run, job.stage, manifest)
    return restore_state(run, job, checkpoint, template) if checkpoint else None


def _take_for_a_while(run: Run, items: Iterable[T], seconds: float) -> Iterator[T]:
    """Yields the first item, and further ones until the time is up."""
    deadline = time.monotonic() + seconds
    for item in items:
        yield item
        if run.group.from_rank_0(lambda: time.monotonic() > deadline):
            return


def _refuse(run: Run, problem: str) -> NoReturn:
    changes = [*run.changes.describe_edits(), *run.changes.environment]
    if changes:
        problem += f". Since then, {'; '.join(changes)}"
    run.refuse(problem, is_longer=bool(run.changes.settings))
