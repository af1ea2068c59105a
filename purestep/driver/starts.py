"""The state that a stage takes up from: a checkpoint, a fork's origin, or the weights of another stage."""

from dataclasses import replace
from pathlib import Path

from purestep.core.errors import UserError, require
from purestep.core.state import TrainState
from purestep.core.trees import named_leaves
from purestep.driver import weights
from purestep.driver.checkpoint_format import Manifest
from purestep.driver.checkpoints import Checkpoints, Loaded
from purestep.driver.experiment import Experiment
from purestep.driver.loop import Start
from purestep.driver.recompute import state_at
from purestep.driver.run import Job, Run, build_job, initial_state, restored
from purestep.driver.run_folder import FINGERPRINTS, METRICS, RunFolder
from purestep.tasks.interface import Weights


def latest_checkpoint(run: Run) -> tuple[int, Loaded | None]:
    """The newest whole checkpoint and its stage's place. Damaged ones are set aside. For the lead alone."""
    for place, stage in reversed(list(enumerate(run.stages()))):
        if loaded := run.checkpoints(stage).read_latest(repair=True):
            return place, loaded
    return 0, None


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
        state = _with_weights(job, fresh, stage.start_from)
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
    # A control that the origin lacks starts anew, and one that only it has is dropped.
    if leaves is not None:
        own = {name: leaf for name, leaf in named_leaves(fresh).items() if name.startswith("controls/")}
        leaves = own | {
            name: leaf for name, leaf in leaves.items() if name in own or not name.startswith("controls/")
        }
    try:
        state = restored(fresh, leaves, job.run.group, f"The state in {checkpoints.path(step)}")
    except UserError as error:
        raise UserError(f"{error} To take only the weights, bind Weights.path instead of --from.") from None
    # What the new configuration says about the seed and the loss scale's limits counts.
    scale = state.scaler.scale.clamp(fresh.scaler.minimum, fresh.scaler.maximum)
    scaler = fresh.scaler._replace(scale=scale, good_steps=state.scaler.good_steps)
    if job.stage.early_stopping:  # A fork picks its own best, and its patience starts anew.
        stopping = job.stage.early_stopping.init(step)
        state = state.replace(controls=state.controls | {"early_stopping": stopping})
    return state.replace(rng=fresh.rng, scaler=scaler, first_nonfinite=fresh.first_nonfinite)


def _with_weights(job: Job, fresh: TrainState, wanted: Weights) -> TrainState:
    """A new state with other weights. It is made by `init`, since Lookahead, for one, copies them."""
    run, own = job.run, fresh.weights()
    if wanted.path is None:
        names = [stage.name for stage in run.experiment.stages]
        name = wanted.stage or names[names.index(job.stage.name) - 1]
        if name in run.info.stages:
            source = run.experiment.stage(name)
            step = run.group.from_lead(run.checkpoints(source).best_step)
            # If that checkpoint is damaged, this recomputes it from an earlier one.
            stored = state_at(*build_job(run, source), step).averaged().weights()
            weights.load_into_(own, stored, f"stage {name}, step {step}", wanted)
        else:  # A fork skips that stage.
            wanted = replace(wanted, path=(run.info.origin or {})["run"], stage=name)
    if wanted.path is not None:
        if run.group.is_lead:
            vocabularies = run.assets.other_vocabularies(Path(wanted.path).expanduser())
            weights.load_into_(
                own, *weights.read_weights(wanted), wanted, job.stage.task.layouts, vocabularies
            )
        run.group.broadcast_(list(own.values()))
    for name, tensor in [*job.model.named_parameters(), *job.model.named_buffers()]:
        if name in own:
            tensor.data = own[name]
    return initial_state(job)


def require_start_weights(experiment: Experiment) -> None:
    """A later stage shouldn't find out only when its turn comes."""
    for stage in experiment.stages:
        if path := stage.start_from and stage.start_from.path:
            require(
                Path(path).expanduser().exists(),
                f"Stage {stage.name} starts from {path}, which doesn't exist. For an earlier stage of this "
                "run, bind Stage.start_from=@Weights() and Weights.stage.",
            )


def adopt_assets(run: Run) -> None:
    """Weights only make sense with the tokenizer, and the like, that they were trained with."""
    stages = run.stages()
    if run.info.origin:  # The fork's state takes the place of its first stage's weights.
        run.assets.adopt(RunFolder.existing(run.info.origin["run"]).path, None)
        del stages[0]
    for wanted in (stage.start_from for stage in stages):
        if wanted and wanted.path and (folder := Path(wanted.path).expanduser()).is_dir():
            run.assets.adopt(folder, weights.new_names(weights.read_weights(wanted)[0], wanted))
