"""Computes a state from a stage's start or from the nearest checkpoint. It writes nothing.

A device may have room for one state only. So a function that takes a `template` overwrites it, and a caller
that still needs that state gives one from `borrowing`.
"""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from purestep.core.state import TrainState
from purestep.core.trees import Params, clone, leaf_digest, named_leaves
from purestep.driver.controls import with_candidate
from purestep.driver.job import Job, build_job
from purestep.driver.job_states import initial_state, restore_checkpoint_, restore_state_
from purestep.driver.loop import Completed, Updated, run_steps
from purestep.driver.run import Run
from purestep.store import weights
from purestep.store.checkpoint_format import CorruptCheckpoint, Manifest, described, read
from purestep.store.checkpoints import Checkpoints, state_in
from purestep.store.run_folder import RunFolder
from purestep.tasks.interface import Scores, Stage, Weights
from purestep.utils.errors import UserError, require

log = logging.getLogger("purestep")


def nearest_state(run: Run, job: Job, template: TrainState, step: int) -> tuple[TrainState, Manifest]:
    """The latest valid checkpoint at or before `step`, shaped like `template`, or else the first state."""
    checkpoints = run.checkpoints(job.stage)
    loaded = checkpoints.read_latest(up_to=step) if run.group.is_rank_0 else None
    if run.group.from_rank_0(lambda: loaded is not None):
        return restore_checkpoint_(run, job, template, loaded)
    problem = f"{checkpoints.folder} holds no valid checkpoint at or before step {step}"
    own = build_job(run, run.experiment.stage(job.stage.name))  # A job gives only one initial state.
    state = starting_state(run, own)
    require(int(state.step) <= step, f"{problem}.")
    log.warning(f"{problem}. Rebuilding the stage's first state.")
    if own.stage.early_stopping and is_evaluated_first(run, own):
        state = with_candidate(own.stage, state, validator(own)(state))
    manifest = run.group.from_rank_0(partial(_manifest_of, checkpoints, state))
    return state, manifest


def read_state(run: Run, job: Job, template: TrainState, checkpoint: Manifest) -> TrainState | None:
    """Returns the state in that very checkpoint, shaped like `template`, or None if it is corrupt."""
    loaded = None
    if run.group.is_rank_0:
        with suppress(CorruptCheckpoint):
            loaded = read(run.checkpoints(job.stage).path(checkpoint.step, checkpoint.evaluation_due))
    if run.group.from_rank_0(lambda: loaded is None):
        return None
    return restore_checkpoint_(run, job, template, loaded)[0]


def _manifest_of(checkpoints: Checkpoints, first: TrainState) -> Manifest:
    for manifest in checkpoints.manifests():
        if manifest.step == int(first.step) and not manifest.evaluation_due:
            require(
                described(named_leaves(first)) == manifest.leaves,
                f"The checkpoint {checkpoints.path(manifest.step)} is corrupt, and stage {checkpoints.stage} "
                "now starts from another state than it did. Restore a copy.",
            )
            return manifest
    return Manifest(int(first.step))


def state_at(run: Run, job: Job, template: TrainState, step: int) -> TrainState:
    """The state after `step`."""
    state, _ = nearest_state(run, job, template, step)
    for event in repeat_steps(job, state, step, donate=True):
        state = event.state
    return state


def repeat_steps(
    job: Job, state: TrainState, last_step: int, *, donate: bool
) -> Iterator[Updated | Completed]:
    """Runs the steps after `state` again, and validates them only if their scores feed back."""
    validate = validator(job) if job.training.after_eval else None
    return run_steps(job, state, last_step, donate=donate, validate=validate)


def validator(job: Job) -> Callable[[TrainState], Scores]:
    return lambda state: job.evaluate(job.validation, state).scores


def starting_state(run: Run, job: Job) -> TrainState:
    """From the seed, a fork's origin, or the weights of another stage. Call it once for each job."""
    stage, wanted = job.stage, job.stage.start_from
    if (origin := run.info.origin) and stage.name == run.info.stages[0]:
        checkpoints = Checkpoints(RunFolder.existing(origin["run"]), stage.name)
        fresh = initial_state(run, job)
        must_keep_frozen = run.request and run.request.built and not wanted
        own_digests = _digest_untrained(fresh) if must_keep_frozen else {}
        state = _forked(run, job, fresh, checkpoints, origin["step"])
        if stage.plateau and origin.get("has_new_rates"):  # They count as given, and not times its cuts.
            state = state.replace(controls=state.controls | {"plateau": stage.plateau.init()})
        require(
            not must_keep_frozen or all(leaf_digest(x) == own_digests[n] for n, x in state.frozen.items()),
            f"The model has other frozen weights than {origin['run']}, and a fork would keep those.",
        )
        return state
    return initial_state(run, job, partial(_load_weights_, run, stage, wanted) if wanted else None)


def _digest_untrained(state: TrainState) -> dict[str, str]:
    return {name: leaf_digest(tensor) for name, tensor in (state.buffers | state.frozen).items()}


def is_evaluated_first(run: Run, job: Job) -> bool:
    """A stage that starts from trained weights is validated before its first step."""
    is_fork = run.info.origin and job.stage.name == run.info.stages[0]
    is_trained = is_fork or job.stage.start_from or starts_untuned(run, job.stage)
    return bool(is_trained) and job.validation is not None


def starts_untuned(run: Run, stage: Stage) -> bool:
    """Whether the stage's step 0 is a published model as it stands."""
    is_first = stage.name == run.info.stages[0] and not run.info.origin
    return is_first and stage.task.starts_pretrained and not stage.start_from


def _forked(run: Run, job: Job, fresh: TrainState, checkpoints: Checkpoints, step: int) -> TrainState:
    stage = job.stage
    new_rng, new_scaler, new_flag = clone((fresh.rng, fresh.scaler, fresh.first_nonfinite))
    require(step <= stage.steps, f"The fork starts at step {step}, past the {stage.steps} of its stage.")
    leaves = checkpoints.read(step)[0] if run.group.is_rank_0 else None
    # A control that the origin lacks starts anew, and one that only it has is dropped.
    if leaves is not None:
        leaves = _with_places_in_chain(leaves, named_leaves(fresh))
        controls = {name: leaf for name, leaf in named_leaves(fresh).items() if name.startswith("controls/")}
        leaves = controls | {
            name: leaf
            for name, leaf in leaves.items()
            if name in controls or not name.startswith("controls/")
        }
    try:
        state = restore_state_(run, job, fresh, leaves, f"The state in {checkpoints.path(step)}")
    except UserError as error:
        raise UserError(
            f"{error} Or don't fork: start afresh, or from the weights alone with Stage.start_from."
        ) from None
    # What the new configuration says about the seed and the loss scale's limits counts.
    scale = state.scaler.scale.clamp(new_scaler.minimum, new_scaler.maximum)
    scaler = new_scaler._replace(scale=scale, good_steps=state.scaler.good_steps)
    if stage.early_stopping:  # A fork picks its own best, and its patience starts anew.
        stopping = stage.early_stopping.init(step)
        state = state.replace(controls=state.controls | {"early_stopping": stopping})
    return state.replace(rng=new_rng, scaler=scaler, first_nonfinite=new_flag)


def _with_places_in_chain(leaves: Params, wanted: Params) -> Params:
    """Renames an optimizer's leaves, since a fork may add or drop a stateless transform, such as a clip."""

    def find_place(name: str) -> str:
        match = re.match(r"opt_state/(\d+/)*", name)
        return match[0] if match else ""

    old, new = (sorted(set(filter(None, map(find_place, names)))) for names in (leaves, wanted))
    places = dict(zip(old, new, strict=True)) if len(old) == len(new) else {}
    renamed = {}
    for name, leaf in leaves.items():
        place = find_place(name)
        renamed[places.get(place, place) + name.removeprefix(place)] = leaf
    return renamed


def _load_weights_(run: Run, stage: Stage, wanted: Weights, tensors: Params) -> None:
    """Overwrites `tensors` on every process with those of an earlier stage, another run or a file."""
    if wanted.path is None:
        names = [stage.name for stage in run.experiment.stages]
        name = wanted.stage or names[names.index(stage.name) - 1]
        if name in run.info.stages:
            source = run.experiment.stage(name)
            step = run.group.from_rank_0(run.checkpoints(source).best_step)
            if note := run.group.from_rank_0(run.checkpoints(source).untrained_note):
                log.warning(f"Stage {stage.name} starts from the best of stage {name}. {note}")
            stored = _read_weights(run, source, step)
            if run.group.is_rank_0:
                weights.load_into_(tensors, stored, f"stage {name}, step {step}", wanted)
        else:  # A fork skips that stage.
            wanted = replace(wanted, path=(run.info.origin or {})["run"], stage=name)
    if wanted.path is not None and run.group.is_rank_0:
        vocabularies = run.assets.other_vocabularies(Path(wanted.path).expanduser())
        stored, source_name = weights.read_weights(wanted)
        weights.load_into_(tensors, stored, source_name, wanted, stage.task.layouts, vocabularies)
    run.group.broadcast_(list(tensors.values()))


def _read_weights(run: Run, stage: Stage, step: int) -> Params:
    """Returns an earlier stage's weights on rank 0. They stay on the host, unless they must be recomputed."""
    stored: Params = {}
    if run.group.is_rank_0:
        with suppress(CorruptCheckpoint):
            stored = state_in(read(run.checkpoints(stage).path(step))[0]).averaged().weights()
    if run.group.from_rank_0(lambda: bool(stored)):
        return stored
    job = build_job(run, stage)
    return state_at(run, job, initial_state(run, job), step).averaged().weights()
