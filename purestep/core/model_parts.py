"""Trains parts of one model that have an optimizer each and take turns, as a GAN's networks do.

A part is a submodule, given by its name. `opt_state` has an entry for each part.
"""

from collections.abc import Mapping

from torch import Tensor

from purestep.core.keys import fold_in
from purestep.core.patterns import outline_names
from purestep.core.state import TrainState
from purestep.core.step import Metrics, StepFn
from purestep.core.transforms import SkippableUpdate, Transform, apply_if_, init_on_device, require_transform
from purestep.core.trees import Params, Tree
from purestep.utils.errors import join_some, require


def _belongs_to(name: str, part: str) -> bool:
    return f"{name}.".startswith(f"{part}.")


def _select_part(params: Params, part: str) -> Params:
    return {name: tensor for name, tensor in params.items() if _belongs_to(name, part)}


def combine_part_optimizers(optimizers: Mapping[str, Transform]) -> Transform:
    """Returns one optimizer for the whole model, from `optimizers` by the name of their part.

    Example:
        >>> import torch, purestep
        >>> model = torch.nn.ModuleDict({"generator": torch.nn.Linear(2, 2), "critic": torch.nn.Linear(2, 1)})
        >>> optimizers = {"generator": purestep.adam(1e-4), "critic": purestep.adam(4e-4)}
        >>> list(purestep.init_state(model, combine_part_optimizers(optimizers)).opt_state)
        ['generator', 'critic']
    """
    for optimizer in optimizers.values():
        require_transform(optimizer)

    def init(params: Params) -> Tree:
        for part in optimizers:
            require(
                _select_part(params, part),
                f"The model has no part {part!r} with a parameter that isn't frozen. It trains "
                f"{outline_names(params)}.",
            )
        misassigned = []
        for name in params:
            owners = [part for part in optimizers if _belongs_to(name, part)]
            if len(owners) != 1:
                misassigned.append(name)
        require(
            not misassigned,
            f"Each trained parameter needs exactly one optimizer, unlike {join_some(misassigned)}.",
        )
        return {
            part: init_on_device(optimizer, _select_part(params, part))
            for part, optimizer in optimizers.items()
        }

    def update_(params: Params, grads: Params, state: Tree, lr_scale: float, applied: Tensor | None) -> None:
        for part, optimizer in optimizers.items():
            part_grads = _select_part(grads, part)
            if part_grads:
                part_params = _select_part(params, part)
                apply_if_(applied, optimizer, part_params, part_grads, state[part], lr_scale)
                params.update(part_params)

    learning_rates, settings = {}, {}
    for part, optimizer in optimizers.items():
        for pattern, rate in optimizer.learning_rates.items():
            learning_rates[f"{part}.{pattern}"] = rate
        for name, text in optimizer.settings.items():
            settings[f"{part}/{name}"] = text
    return Transform(init, SkippableUpdate(update_), learning_rates, settings)


def update_part(
    part: str, step: StepFn, state: TrainState, batch: Tree, turn: int
) -> tuple[TrainState, Metrics]:
    """Takes a step on a view of the state in which the other parts are frozen.

    Args:
        part: the name of the submodule to update.
        step: a step that was built with that part's optimizer.
        state: the whole model's state, whose `opt_state` is that of `combine_part_optimizers`.
        batch: the batch for `step`.
        turn: numbers the part's updates within one step of the run, so that each draws other random numbers.

    Returns:
        The whole model's new state, in which the count of steps is unchanged, and the step's metrics.
    """
    trained = _select_part(state.params, part)
    view = state.replace(
        params=trained,
        frozen=state.frozen | {name: param for name, param in state.params.items() if name not in trained},
        opt_state=state.opt_state[part],
        rng=fold_in(state.rng, part, turn),
    )
    view, metrics = step(view, batch)
    weights = view.weights()
    new_state = view.replace(
        step=state.step,
        params={name: weights[name] for name in state.params},
        buffers={name: buffer for name, buffer in view.buffers.items() if name not in state.params},
        frozen={name: weight for name, weight in view.frozen.items() if name not in state.params},
        opt_state=state.opt_state | {part: view.opt_state},
        rng=state.rng,
    )
    return new_state, metrics
