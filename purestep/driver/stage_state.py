"""Where a stage's state comes from: `build_first_state` for its start, and `restore_state` for a later step.

Neither writes anything, and every process must make the call. A device may have room for one state only. So a
model's weights move into its first state, and `restore_state` overwrites the state that it is given.
"""

import logging
import math
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from purestep.core.digests import digest_tensors
from purestep.core.fsdp.pieces import is_split
from purestep.core.fsdp.sharded_model import find_sharded_model
from purestep.core.keys import fold_in, key, seeded
from purestep.core.lazy_tensors import as_lazy, is_lazy
from purestep.core.memory import explain_lack_of_memory, replace_memory_
from purestep.core.state import TRANSIENT, TrainState
from purestep.core.trees import Params, clone, named_leaves
from purestep.core.weight_places import get_weights
from purestep.driver.checkpoint_reading import LoadedCheckpoint, read_nearest_checkpoint
from purestep.driver.controls import observe_candidate
from purestep.driver.job import Job, build_job
from purestep.driver.loop import replay_steps, validate
from purestep.driver.run import FEWER_WEIGHTS, Run
from purestep.stage import Stage, Weights
from purestep.store import checkpoint_format, weights
from purestep.store.checkpoint_format import Manifest
from purestep.store.checkpoints import Checkpoints
from purestep.store.run_folder import RunFolder
from purestep.store.state_templates import restore_into_
from purestep.utils.errors import UserError, join_some, require

log = logging.getLogger("purestep")

_TRANSIENT_PREFIX = f"extras/{TRANSIENT}/"


def build_first_state(run: Run, job: Job, as_template: bool = False) -> TrainState:
    """Returns the state that a stage starts from: from the seed, from `start_from`, or from a fork's origin.

    The model's weights move into the state, so call this only once for each job.

    Args:
        run: an open run.
        job: one of its stages.
        as_template: whether only the state's shapes matter. Then nothing is loaded into it.
    """
    if as_template:
        return _init_state(run, job)
    if origin := run.origin_of(job.stage):
        return _build_forked_state(run, job, origin)
    return _init_state(run, job, job.stage.start_from, needs_values=True)


def restore_state(
    run: Run, job: Job, point: int | LoadedCheckpoint, template: TrainState | None = None
) -> TrainState:
    """Returns the state that a stage had at an earlier point.

    Args:
        run: an open run.
        job: one of its stages.
        point: a checkpoint that has been read, or a step. The state after a step comes from the nearest
            checkpoint, from which the remaining steps are replayed.
        template: a state of this job, which is overwritten. To keep that state, give one from `borrow_state`.
            By default it is made by `build_first_state`, which mustn't have been called for this job then.
    """
    if template is None:
        template = build_first_state(run, job, as_template=True)
    if isinstance(point, LoadedCheckpoint):
        return _restore_checkpoint_(run, job, template, point)
    state = _restore_checkpoint_(run, job, template, read_nearest_checkpoint(run, job.stage, point))
    for result in replay_steps(job, state, point):
        state = result.state
    return state


def is_validated_first(run: Run, job: Job) -> bool:
    """Returns whether `job` is validated before its first step in `run`, as one with trained weights is."""
    stage = job.stage
    has_trained_weights = run.origin_of(stage) or stage.start_from or run.starts_untuned(stage)
    return bool(has_trained_weights) and job.validation is not None


def _init_state(
    run: Run, job: Job, start_from: Weights | None = None, needs_values: bool = False
) -> TrainState:
    """Calls the task's `init`, and then lets the model go of the weights that the state has copied."""
    stage, training = job.stage, job.training
    with explain_lack_of_memory(f"the weights and the optimizer of stage {stage.name}", FEWER_WEIGHTS):
        # This comes first, since `init` may copy the weights, as Lookahead does.
        loaded_names = _load_weights_(run, job, start_from) if start_from else set()
        without_values = sorted(run.weights_on_meta[stage.name] - loaded_names)
        require(
            not (needs_values and without_values),
            f"The model's {join_some(without_values, 3)} are on `meta`, and start_from doesn't give their "
            "values. Build what no file holds, such as a new head or a table of positions, on the CPU.",
        )
        with seeded(fold_in(key(run.experiment.seed), "state", stage.name), run.group.device):
            state = training.init()
    has_start_weights = start_from is not None or stage.start_from is None
    if training.check_first_state and has_start_weights:
        training.check_first_state(state)
    non_tensors = [name for name, leaf in named_leaves(state).items() if not isinstance(leaf, Tensor)]
    require(not non_tensors, f"Every leaf of a TrainState must be a tensor, unlike {join_some(non_tensors)}.")

    model_weights = get_weights(job.model)
    copied_names = {
        name
        for name, param in state.params.items()
        if name in model_weights
        and not is_split(param)
        and model_weights[name].data_ptr() != param.data_ptr()
    }
    _release_weights_(job.model, copied_names)
    _share_weights_(job.model, state.frozen)
    if sharded := find_sharded_model(job.model):
        sharded.release_first_weights()
    return state


def _load_weights_(run: Run, job: Job, start_from: Weights) -> set[str]:
    """Overwrites the model's weights on all processes with those of an earlier stage, a run or a file.

    Returns:
        The names of the weights that have been loaded.
    """
    sharded = find_sharded_model(job.model)
    split = {name: as_lazy(weight) for name, weight in sharded.first_weights.items()} if sharded else {}
    model_weights = {name: weight for name, weight in get_weights(job.model).items() if name not in split}
    for tensor in model_weights.values():  # Their memory may be a user's, or mapped from a file.
        replace_memory_(tensor, tensor.detach().cpu().contiguous())
    whole = {name: tensor.detach() for name, tensor in model_weights.items()}

    targets = whole | split
    loaded_names = _read_start_weights_(run, job.stage, start_from, targets)
    run.group.broadcast_(list(whole.values()))
    if sharded:
        sharded.first_weights |= {name: targets[name] for name in split if targets[name] is not split[name]}
    return run.group.from_rank_0(lambda: loaded_names)


def _read_start_weights_(run: Run, stage: Stage, start_from: Weights, targets: Params) -> set[str]:
    """Calls `weights.load_into_` for the `targets` on the processes that read, and returns what that does."""
    readers = run.readers(stage)
    if start_from.path is None:
        names = [other.name for other in run.experiment.stages]
        earlier_name = start_from.stage or names[names.index(stage.name) - 1]
        if earlier_name in run.info.stages:
            stored, step = _read_best_weights(run, stage, run.experiment.stage(earlier_name))
            if not (readers or run.group.is_rank_0):
                return set()
            return weights.load_into_(targets, stored, f"stage {earlier_name}, step {step}", start_from)
        assert run.info.origin is not None  # A fork skips that stage, so its origin has the weights.
        start_from = replace(start_from, path=run.info.origin["run"], stage=earlier_name)
    if not (readers or run.group.is_rank_0):
        return set()
    vocabularies = set()
    if run.group.is_rank_0:
        vocabularies = set(run.assets.other_vocabularies(Path(str(start_from.path)).expanduser()))
    stored, description = weights.read_weights(start_from, readers)
    return weights.load_into_(targets, stored, description, start_from, stage.task.layouts, vocabularies)


def _read_best_weights(run: Run, stage: Stage, earlier: Stage) -> tuple[Params, int]:
    """Returns the best weights of an earlier stage and their step, on the processes that read for `stage`.

    The weights stay on the host, unless steps must be replayed for them.
    """
    checkpoints = Checkpoints(run.folder, earlier.name, run.readers(stage))
    step = run.group.from_rank_0(checkpoints.best_step)
    if note := run.group.from_rank_0(checkpoints.untrained_note):
        log.warning(f"Stage {stage.name} starts from the best of stage {earlier.name}. {note}")
    stored: Params = {}
    if run.group.is_rank_0 or checkpoints.readers:
        with suppress(UserError):  # The checkpoint is corrupt or gone.
            stored = checkpoints.read_model_state(step).weights()
    if run.group.from_rank_0(lambda: bool(stored)):
        return stored, step
    require(
        not run.is_sharded(earlier),
        f"The best checkpoint of stage {earlier.name}, {checkpoints.path(step)}, is corrupt or gone. "
        "Restore a copy, or resume the run, which rebuilds a corrupt one.",
    )
    return restore_state(run, build_job(run, earlier), step).averaged().weights(), step


def _build_forked_state(run: Run, job: Job, origin: dict[str, Any]) -> TrainState:
    """Returns the origin's state, with what the fork's own configuration decides in place of the origin's."""
    stage, step = job.stage, origin["step"]
    checkpoints = Checkpoints(RunFolder.open(origin["run"]), stage.name, run.readers(stage))
    template = _init_state(run, job)
    # The frozen weights of `fit` are those of the user's model, which the origin's mustn't quietly replace.
    must_keep_frozen = bool(run.request and run.request.built and not stage.start_from)
    model_digests = {}
    if must_keep_frozen:
        model_digests = digest_tensors(template.buffers | template.frozen)
    new_rng, new_scaler, new_flag = clone((template.rng, template.scaler, template.first_nonfinite))

    require(step <= stage.steps, f"The fork starts at step {step}, past the {stage.steps} of its stage.")
    state = _restore_origin_(run, job, template, checkpoints, step)
    if must_keep_frozen:
        require(
            digest_tensors(state.frozen).items() <= model_digests.items(),
            f"The model has other frozen weights than {origin['run']}, and a fork would keep those.",
        )

    # What the new configuration says about the seed and the loss scale's limits counts.
    scale = state.scaler.scale.clamp(new_scaler.minimum, new_scaler.maximum)
    scaler = new_scaler._replace(scale=scale, good_steps=state.scaler.good_steps)
    if stage.early_stopping:  # A fork picks its own best, and its patience starts anew.
        state = state.replace(controls=state.controls | {"early_stopping": stage.early_stopping.init(step)})
    if stage.plateau and origin.get("has_new_rates"):  # They count as given, and not times the origin's cuts.
        state = state.replace(controls=state.controls | {"plateau": stage.plateau.init()})
    return state.replace(rng=new_rng, scaler=scaler, first_nonfinite=new_flag)


def _restore_origin_(
    run: Run, job: Job, template: TrainState, checkpoints: Checkpoints, step: int
) -> TrainState:
    """Returns the origin's checkpoint in the memory of `template`."""
    leaves = None
    if run.group.is_rank_0 or checkpoints.readers:
        leaves = _adapt_to_fork(checkpoints.read(step)[0], named_leaves(template))
    try:
        return _restore_leaves_(run, job, template, leaves, f"The state in {checkpoints.path(step)}")
    except UserError as error:
        raise UserError(
            f"{error} Or don't fork: start afresh, or from the weights alone with Stage.start_from."
        ) from None


def _adapt_to_fork(stored: Params, new: Params) -> Params:
    """Returns the origin's `stored` leaves under the names of the fork's `new` ones, as far as those differ.

    A fork may add or drop a transform without a state, such as a clip, which moves the others in the chain.
    A control that the origin lacks starts anew, and one that only the origin has is dropped. The transient
    extras start anew unless they have the same shapes.
    """
    old_places, new_places = _list_places_in_chain(stored), _list_places_in_chain(new)
    moves = dict(zip(old_places, new_places, strict=True)) if len(old_places) == len(new_places) else {}
    leaves = {name: leaf for name, leaf in new.items() if name.startswith("controls/")}
    if _list_transient_shapes(stored) != _list_transient_shapes(new):
        leaves |= {name: new[name] for name in _list_transient_shapes(new)}
        stored = {name: leaf for name, leaf in stored.items() if not name.startswith(_TRANSIENT_PREFIX)}
    for name, leaf in stored.items():
        if name.startswith("controls/") and name not in new:
            continue
        place = _find_place_in_chain(name)
        leaves[moves.get(place, place) + name.removeprefix(place)] = leaf
    return leaves


def _list_transient_shapes(leaves: Params) -> dict[str, tuple[int, ...]]:
    return {name: tuple(leaf.shape) for name, leaf in leaves.items() if name.startswith(_TRANSIENT_PREFIX)}


def _list_places_in_chain(names: Iterable[str]) -> list[str]:
    return sorted({_find_place_in_chain(name) for name in names} - {""})


def _find_place_in_chain(name: str) -> str:
    """Returns the start of an optimizer's leaf's name, such as "opt_state/1/", or "" for another leaf."""
    match = re.match(r"opt_state/(\d+/)*", name)
    return match[0] if match else ""


def _restore_checkpoint_(
    run: Run, job: Job, template: TrainState, checkpoint: LoadedCheckpoint
) -> TrainState:
    if checkpoint.is_lost:
        return _rebuild_first_checkpoint(run, job.stage.name, checkpoint.manifest)
    description = f"The checkpoint of step {checkpoint.manifest.step}"
    return _restore_leaves_(run, job, template, checkpoint.leaves, description)


def _rebuild_first_checkpoint(run: Run, stage_name: str, manifest: Manifest) -> TrainState:
    """Returns the state that a stage's first checkpoint held. It must fit any digests that `manifest` has."""
    job = build_job(run, run.experiment.stage(stage_name))  # Each job gives only one first state.
    state = build_first_state(run, job)
    if job.stage.early_stopping and is_validated_first(run, job):
        state = observe_candidate(job.stage, state, validate(job, state).scores)
    if manifest.leaves:
        require(
            checkpoint_format.describe_leaves(named_leaves(state)) == manifest.leaves,
            f"The checkpoint {run.checkpoints(job.stage).path(manifest.step)} is corrupt, and stage "
            f"{stage_name} now starts from another state than it did. Restore a copy.",
        )
    return state


def _restore_leaves_(
    run: Run, job: Job, template: TrainState, leaves: Params | None, description: str
) -> TrainState:
    """Returns a state with rank 0's `leaves` in the memory of `template`. Errors call them `description`."""
    _release_weights_(job.model, template.frozen)  # Or the model would keep those that are replaced.
    try:
        return restore_into_(template, leaves, run.group, description)
    finally:
        _share_weights_(job.model, template.frozen)


def _share_weights_(model: nn.Module, tensors: Params) -> None:
    """Points the model's tensors at the memory of those of the same name, so that none is held twice."""
    for name, tensor in get_weights(model).items():
        if name in tensors and not is_lazy(tensor):
            tensor.data = tensors[name]


def _release_weights_(model: nn.Module, names: Collection[str]) -> None:
    """Frees parameters that the state has. With NaN in their place, reading them outside a step shows."""
    for name, param in model.named_parameters():
        if name in names and param.is_floating_point() and not is_lazy(param):
            param.data = param.new_full((), math.nan).expand(param.shape)
