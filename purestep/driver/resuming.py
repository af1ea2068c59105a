"""Takes up a stored run, once it has checked that going on continues that run and no other."""

import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NoReturn, TypeVar

import torch

from purestep import ARITHMETIC_VERSION
from purestep.base.errors import UserError
from purestep.core.state import TrainState
from purestep.core.trees import leaf_digest, named_leaves
from purestep.driver.controls import has_ended
from purestep.driver.evaluation import build_chunk, cut_into_chunks, find_other_score
from purestep.driver.job import Job, build_job, initial_state
from purestep.driver.judging import Verdict, judge_step
from purestep.driver.recompute import read_state, starting_state, validator
from purestep.driver.request import refuse
from purestep.driver.run import Run
from purestep.driver.trials import build_batch, find_recorded_steps, fingerprint_batch
from purestep.runtime import environment
from purestep.store import logs, migrations
from purestep.store.checkpoint_format import Manifest
from purestep.store.checkpoints import Loaded
from purestep.store.fingerprints import batch_checksum, compare
from purestep.store.restoring import restored_checkpoint
from purestep.tasks.interface import Stage

log = logging.getLogger("purestep")

T = TypeVar("T")
_SECONDS_FOR_BATCHES = 1.0
_MOST_BATCHES = 200


def resume(run: Run, stage: Stage, loaded: Loaded | None) -> tuple[Job, TrainState, Manifest]:
    """Returns the stage's job and its state, from the checkpoint that rank 0 has `loaded`.

    It computes the latest recorded step again. After an edit it does so for each stage, and also repeats the
    best validation. If these have another result it refuses, and otherwise it records the launch.
    """
    step = run.group.from_rank_0(lambda: loaded[1].step if loaded else 0)
    earlier = run.stages()[: run.info.stages.index(stage.name)]
    if not _is_edited(run):  # An edit that left no trace still shows in the latest stage that has trained.
        earlier = earlier[-1:] if step == first_step(run, stage) else []
    causes = [_check_earlier_stage(run, other) for other in earlier]

    job = build_job(run, stage)
    state, manifest = restored_checkpoint(_checked_template(run, job), loaded, run.group)
    causes.append(_check_stage(run, job, state, manifest))
    is_finished = stage.name == run.info.stages[-1] and has_ended(job.stage, state)
    if run.group.is_rank_0:
        record_launch(run, stage.name, None if is_finished else step, next(filter(None, causes), None))
    if is_finished:
        log.info(f"Nothing was trained: {run.folder.path} has taken all its steps, and is unchanged.")
    else:
        log.info(f"Resuming {run.folder.path} at step {step} of stage {stage.name}.")
    return job, state, manifest


def _is_edited(run: Run) -> bool:
    return bool(run.changes.edits) or not run.changes.is_code_known


def first_step(run: Run, stage: Stage) -> int:
    """Returns the step at which this run took up the stage, which for a fork isn't 0."""
    return run.info.origin["step"] if run.info.origin and stage.name == run.info.stages[0] else 0


def _refuse(run: Run, problem: str) -> NoReturn:
    assert run.request is not None
    changes = [*run.changes.edits, *run.changes.environment]
    refuse(run.request, problem + (f". Since then, {'; '.join(changes)}" if changes else ""))


def _check_earlier_stage(run: Run, stage: Stage) -> str | None:
    loaded = run.checkpoints(stage).read_latest() if run.group.is_rank_0 else None
    if run.group.from_rank_0(lambda: loaded is None):
        return None
    job = build_job(run, stage)
    return _check_stage(run, job, *restored_checkpoint(_checked_template(run, job), loaded, run.group))


def _check_stage(run: Run, job: Job, state: TrainState, manifest: Manifest) -> str | None:
    """Refuses unless the stage's record repeats. Returns why it doesn't bit for bit, if so."""
    if manifest.step == first_step(run, job.stage):
        return None  # Nothing that it has trained is kept.
    verdict = _repeat_latest_step(run, job, state, manifest)
    if verdict.has_same_batch and not run.has_sources:
        _require_same_batches(run, job, manifest)
    if _is_edited(run) and not verdict.inexact:
        _require_same_validation(run, job, state, manifest)
    return verdict.inexact


def _repeat_latest_step(run: Run, job: Job, state: TrainState, manifest: Manifest) -> Verdict:
    name, steps, problem = job.stage.name, find_recorded_steps(run, job), None
    while recorded := run.group.from_rank_0(lambda: next(steps, None)):
        checkpoint = recorded.checkpoint
        is_loaded = (checkpoint.step, checkpoint.evaluation_due) == (manifest.step, manifest.evaluation_due)
        start = state if is_loaded else read_state(run, job, state, checkpoint)
        if start is None:
            continue
        verdict = judge_step(run, job, start, recorded.line, _is_edited(run))
        if not verdict.difference:
            return verdict._replace(inexact=verdict.inexact or (problem and "its steps round otherwise"))
        step = recorded.line["step"]
        if not recorded.is_kept and not (_is_edited(run) and verdict.has_same_batch):
            continue  # That step is about to be trained anew, perhaps on the example that was mended.
        # On another machine, rounding may have tipped one sampled token. So a second step gets to decide.
        is_last_word = problem or _is_edited(run) or not run.changes.environment
        problem = problem or f"no longer repeats step {step} of stage {name}: {verdict.difference}"
        if is_last_word:
            break
    if problem:
        _refuse(run, problem)
    if run.changes.edits:
        _refuse(run, f"has no record left of a step of stage {name}, by which an edit could be judged")
    return Verdict()


def _require_same_batches(run: Run, job: Job, manifest: Manifest) -> None:
    """Compares recent batches with their checksums, for data that gives no digests.

    The order is shuffled by the seed, so the latest steps are a random sample of the examples.
    """
    name, examples = job.stage.name, job.stage.task.examples(run.setup(job.stage))
    count = min(_MOST_BATCHES, 2 * (1 + examples // job.stage.batch_size)) if examples else _MOST_BATCHES
    lines = run.group.from_rank_0(lambda: logs.latest_fingerprints(run.folder.path, name, manifest)[:count])
    for recorded in _for_a_while(run, lines):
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
    for chunk, checksum in _for_a_while(run, zip(chunks, best.evaluation["batches"], strict=False)):
        now = batch_checksum(build_chunk(job.validation, chunk))
        if now != checksum and now == batch_checksum(build_chunk(job.validation, chunk)):
            _refuse(run, f"was validated on other data: examples {chunk.start} to {chunk[-1]} differ")


def _for_a_while(run: Run, items: Iterable[T]) -> Iterator[T]:
    """Yields the first item, and further ones until the time is up."""
    deadline = time.monotonic() + _SECONDS_FOR_BATCHES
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
    best_state = state if best.step == manifest.step else read_state(run, job, state, best)
    if best_state is None:
        return
    olds = run.info.environments_of(job.stage.name, best.step)
    is_elsewhere = environment.has_other_machine(olds, run.environment()) or not run.experiment.deterministic
    validate = validator(job)
    if difference := find_other_score(manifest.best["scores"], lambda: validate(best_state), is_elsewhere):
        _refuse(
            run, f"no longer repeats the validation of step {best.step} of {job.stage.name}: {difference}"
        )


def _checked_template(run: Run, job: Job) -> TrainState:
    """Returns a state to restore into, once it has checked that the run would still start from the same.

    A gin run's first weights follow from its seed, its files and its code. Those of `fit` are the user's.
    """
    assert run.request is not None
    stage, built = job.stage, run.request.built
    has_source = not stage.start_from or Path(stage.start_from.path or "").expanduser().exists()
    is_start = stage.name == run.info.stages[0] and not run.info.origin and has_source
    is_elsewhere = environment.has_other_machine(run.info.environments[:1], run.environment())
    if not built and not (is_start and run.changes.code and not is_elsewhere):
        return initial_state(run, job)

    template = starting_state(run, job) if is_start else initial_state(run, job)
    if is_start and not (built and built.ignores_start):
        if not run.group.from_rank_0(lambda: _has_stored_weights(run, job, template, is_elsewhere)):
            hint = ". If the model starts at random, seed it with torch.manual_seed, or say resume=True"
            refuse(run.request, "started from other weights" + (hint if built else ""), has_other_start=True)
    elif is_start or not stage.start_from:
        frozen = template.replace(params={}, buffers={})
        if not run.group.from_rank_0(lambda: _has_stored_weights(run, job, frozen, is_elsewhere)):
            refuse(run.request, "was trained with other frozen weights", has_other_start=True)
    return template


def _has_stored_weights(run: Run, job: Job, state: TrainState, is_elsewhere: bool) -> bool:
    """Returns whether a checkpoint has these weights: the first, or one that the user has loaded since."""
    weights = named_leaves({"params": state.params, "buffers": state.buffers, "frozen": state.frozen})
    digests = {name: leaf_digest(tensor) for name, tensor in weights.items()}
    checkpoints = run.checkpoints(job.stage)
    manifests = checkpoints.manifests()
    for stored in (manifest.digests() for manifest in manifests):
        averaged = {name: stored.get(f"controls/average/{name}", digest) for name, digest in stored.items()}
        if digests.items() <= stored.items() or digests.items() <= averaged.items():
            return True
    first = manifests[-1]
    if first.step != first_step(run, job.stage):
        return True  # Its checkpoint is lost. The step that is computed again still uses the model.
    if not is_elsewhere:
        return False
    try:  # The same seed may give weights that are rounded otherwise.
        leaves = checkpoints.read(first.step)[0]
        torch.testing.assert_close({name: leaves[name] for name in weights}, weights, check_device=False)
    except (AssertionError, KeyError, UserError):
        return False
    return True


def record_launch(run: Run, stage: str, step: int | None, inexact: str | None) -> None:
    """Writes the run's definition as it is now, in today's format. `step` is None if nothing is to train."""
    folder, info, machine = run.folder, run.info, run.environment()
    if step is not None:
        start = {"stage": stage, "step": step}
        if changed := environment.changes(info.environments[-1], machine):
            inexact = f"its environment changed ({'; '.join(changed)})"
        if inexact and not info.exact_until:
            info = replace(info, exact_until=start | {"cause": inexact})
        if machine != info.environments[-1]:
            info = replace(info, environments=[*info.environments, machine])
        launch = start | {"arithmetic": ARITHMETIC_VERSION, "environment": len(info.environments) - 1}
        info = replace(info, launches=[*info.launches, launch])

    # These two are migrated by the stored configuration, so they come before it.
    if migrations.is_outdated(folder.path):
        run.assets.rewrite_index()
        for file in folder.path.glob("details/*.json"):
            if not folder.checksums.fault(folder.name_of(file)):
                folder.write_json(folder.name_of(file), folder.read_details(file), indent=None)
    folder.write_config(run.config)
    run.definition.provenance.copy_code(folder, run.config.imports)
    run.definition.provenance.write(folder)
    folder.write_readings(run.readings)
    folder.write_info(info)
