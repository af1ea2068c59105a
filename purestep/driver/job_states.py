"""Gives a job its first state or a stored one, while its weights lie in memory only once."""

import math
from collections.abc import Callable, Collection

from torch import Tensor, nn

from purestep.core.keys import fold_in, key, seeded
from purestep.core.memory import explaining_lack_of_memory, replace_memory_
from purestep.core.state import TrainState, weights_of
from purestep.core.trees import Params, named_leaves
from purestep.driver.job import Job
from purestep.driver.run import FEWER_WEIGHTS, Run
from purestep.store.checkpoint_format import Manifest
from purestep.store.checkpoints import Loaded
from purestep.store.restoring import restore_into_
from purestep.utils.errors import require, some


def initial_state(run: Run, job: Job, load_weights_: Callable[[Params], None] | None = None) -> TrainState:
    """Moves the model's weights into the state at step 0, so call it once for each job.

    `load_weights_` overwrites them first, since `init` may copy them, as Lookahead does.
    """
    with explaining_lack_of_memory(f"the weights and the optimizer of stage {job.stage.name}", FEWER_WEIGHTS):
        if load_weights_:
            tensors = weights_of(job.model)
            for tensor in tensors.values():  # Their memory may be a user's, or mapped from a file.
                replace_memory_(tensor, tensor.detach().cpu().contiguous())
            load_weights_({name: tensor.detach() for name, tensor in tensors.items()})
        with seeded(fold_in(key(run.experiment.seed), "state", job.stage.name), run.group.device):
            state = job.training.init()
    if job.training.check_first_state and (load_weights_ or not job.stage.start_from):
        job.training.check_first_state(state)
    odd = [name for name, leaf in named_leaves(state).items() if not isinstance(leaf, Tensor)]
    require(not odd, f"Every leaf of a TrainState must be a tensor, unlike {some(odd)}.")
    params = weights_of(job.model)
    copied = [x for x in params.keys() & state.params if params[x].data_ptr() != state.params[x].data_ptr()]
    _release_weights_(job.model, set(copied))
    _share_weights_(job.model, state.frozen)
    return state


def restore_state_(
    run: Run, job: Job, template: TrainState, leaves: Params | None, source: str
) -> TrainState:
    """Returns the state with the `leaves` that rank 0 has read, in the memory of `template`.

    Args:
        source: what an error calls the leaves, such as "The checkpoint of step 3".
    """
    _release_weights_(job.model, template.frozen)  # Or the model would keep those that are replaced.
    try:
        return restore_into_(template, leaves, run.group, source)
    finally:
        _share_weights_(job.model, template.frozen)


def restore_checkpoint_(
    run: Run, job: Job, template: TrainState, loaded: Loaded | None
) -> tuple[TrainState, Manifest]:
    """Returns the checkpoint that rank 0 has `loaded`, on every process, in the memory of `template`."""
    manifest = run.group.from_rank_0(lambda: loaded and loaded[1])
    assert manifest is not None
    source = f"The checkpoint of step {manifest.step}"
    return restore_state_(run, job, template, loaded[0] if loaded else None, source), manifest


def _share_weights_(model: nn.Module, weights: Params) -> None:
    """Gives those of the model's tensors that are in `weights` their memory, so that it isn't held twice."""
    for name, tensor in weights_of(model).items():
        if name in weights:
            tensor.data = weights[name]


def _release_weights_(model: nn.Module, names: Collection[str]) -> None:
    """The state has these parameters. With NaN in their place, reading them outside a step fails loudly."""
    for name, param in model.named_parameters():
        if name in names and param.is_floating_point():
            param.data = param.new_full((), math.nan).expand(param.shape)
