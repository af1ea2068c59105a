"""The state that a stage takes up from: a checkpoint, a fork's origin, or the weights of another stage."""

import logging
from collections.abc import Mapping

from torch import Tensor

from purestep.core.errors import UserError, require
from purestep.core.state import TrainState
from purestep.driver.checkpoint_format import Manifest
from purestep.driver.checkpoints import Checkpoints, Loaded, last_trained_stage
from purestep.driver.loop import Start
from purestep.driver.recompute import state_at
from purestep.driver.run import Job, Run, build_job, initial_state, require_fit, restored, weights_in
from purestep.driver.run_folder import FINGERPRINTS, METRICS, RunFolder

log = logging.getLogger("purestep")


def latest_checkpoint(run: Run) -> tuple[int, Loaded | None]:
    """The newest whole checkpoint and its stage's place. Damaged ones are set aside. For the lead alone."""
    for place, stage in reversed(list(enumerate(run.stages()))):
        if loaded := run.checkpoints(stage).read_latest(repair=True):
            return place, loaded
    return 0, None


def resumed(job: Job, fresh: TrainState, loaded: Loaded | None) -> tuple[TrainState, Start]:
    """Only the lead has `loaded`."""
    group = job.run.group
    manifest = group.from_lead(lambda: loaded and loaded[1])
    assert manifest is not None
    state = restored(fresh, loaded and loaded[0], group, f"The checkpoint of step {manifest.step}")
    return state, Start(manifest, stored=True)


def first_state(job: Job, fresh: TrainState) -> tuple[TrainState, Start]:
    """For a stage that has no checkpoint."""
    run, stage = job.run, job.stage
    is_first = stage.name == run.info.stages[0]
    origin = run.info.origin if is_first else None
    state = fresh
    if origin:
        state = _forked(
            job, fresh, Checkpoints(RunFolder.existing(origin["run"]), stage.name), origin["step"]
        )
    elif stage.start_from:
        state = _with_weights(job, fresh, *_best_weights(job))
    sizes = {} if is_first else run.group.from_lead(lambda: _log_sizes_before(job))
    inherits = bool(origin or stage.start_from)
    return state, Start(
        Manifest(int(state.step), inherits and job.validation is not None, None, sizes), stored=False
    )


def _log_sizes_before(job: Job) -> dict[str, int]:
    """Where the logs stood when the stage before ended."""
    stages = job.run.info.stages
    before = Checkpoints(job.run.folder, stages[stages.index(job.stage.name) - 1])
    return {name: before.manifests()[0].log_sizes[name] for name in (METRICS, FINGERPRINTS)}


def _forked(job: Job, fresh: TrainState, checkpoints: Checkpoints, step: int) -> TrainState:
    require(
        step <= job.stage.steps, f"The fork starts at step {step}, past the {job.stage.steps} of its stage."
    )
    leaves = checkpoints.read(step)[0] if job.run.group.is_lead else None
    try:
        state = restored(fresh, leaves, job.run.group, f"The state in {checkpoints.path(step)}")
    except UserError as error:
        raise UserError(f"{error} To take only the weights, bind Weights.run instead of --from.") from None
    # What the new configuration says about the seed and the loss scale's limits counts.
    scale = state.scaler.scale.clamp(fresh.scaler.minimum, fresh.scaler.maximum)
    scaler = fresh.scaler._replace(scale=scale, good_steps=state.scaler.good_steps)
    return state.replace(rng=fresh.rng, scaler=scaler, first_nonfinite=fresh.first_nonfinite)


def _with_weights(
    job: Job, fresh: TrainState, weights: Mapping[str, Tensor] | None, source: str
) -> TrainState:
    """A new state with the lead's `weights`. It is made by `init`, since Lookahead, for one, copies them."""
    own = fresh.weights()
    if weights is not None:
        require_fit(own, weights, source)
        for name, tensor in own.items():
            tensor.copy_(weights[name])
    job.run.group.broadcast_(list(own.values()))
    for name, tensor in [*job.model.named_parameters(), *job.model.named_buffers()]:
        if name in own:
            tensor.data = own[name]
    return initial_state(job)


def _best_weights(job: Job) -> tuple[Mapping[str, Tensor] | None, str]:
    run, wanted, group = job.run, job.stage.start_from, job.run.group
    assert wanted is not None
    names = [stage.name for stage in run.experiment.stages]
    name = wanted.stage or (None if wanted.run else names[names.index(job.stage.name) - 1])
    if wanted.run is None and name in run.info.stages:
        source = run.experiment.stage(name)
        step = group.from_lead(run.checkpoints(source).best_step)
        # If that checkpoint is damaged, this recomputes it from an earlier one.
        return state_at(*build_job(run, source), step).weights(), f"Stage {name}"
    folder = wanted.run or (run.info.origin or {})["run"]

    def read() -> Mapping[str, Tensor]:
        checkpoints = last_trained_stage(RunFolder.existing(folder), name)
        step = checkpoints.best_step()
        log.info(f"{job.stage.name} starts from {folder}, stage {checkpoints.stage}, step {step}.")
        return weights_in(checkpoints.read(step)[0])

    return read() if group.is_lead else None, f"The run {folder}"
