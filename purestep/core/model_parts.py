"""Parts of one model that have an optimizer each, and take turns at ordinary steps, as a GAN's networks do.

A part is a submodule, given by its name. `opt_state` has an entry for each.
"""

from collections.abc import Callable, Mapping

from torch import Tensor

from purestep.core.keys import fold_in
from purestep.core.patterns import outline
from purestep.core.state import TrainState
from purestep.core.step import Metrics
from purestep.core.transforms import Gated, Transform, apply_if_, init_on_device, require_transform
from purestep.core.trees import Params, Tree
from purestep.utils.errors import require, some


def params_of(params: Params, part: str) -> Params:
    """Returns the entries that belong to the submodule `part`."""
    return {name: tensor for name, tensor in params.items() if f"{name}.".startswith(f"{part}.")}


def by_part(optimizers: Mapping[str, Transform]) -> Transform:
    """Returns the optimizer that has one of `optimizers` for each part."""
    for optimizer in optimizers.values():
        require_transform(optimizer)

    def init(params: Params) -> Tree:
        for part in optimizers:
            require(
                params_of(params, part),
                f"The model has no part {part!r} with a parameter that isn't frozen. It trains "
                f"{outline(params)}.",
            )
        odd = [
            name for name in params if sum(bool(params_of({name: params[name]}, x)) for x in optimizers) != 1
        ]
        require(not odd, f"Each trained parameter needs exactly one optimizer, unlike {some(odd)}.")
        return {part: init_on_device(x, params_of(params, part)) for part, x in optimizers.items()}

    def update_(params: Params, grads: Params, state: Tree, lr_scale: float, applied: Tensor | None) -> None:
        for part, optimizer in optimizers.items():
            if part_grads := params_of(grads, part):
                part_params = params_of(params, part)
                apply_if_(applied, optimizer, part_params, part_grads, state[part], lr_scale)
                params.update(part_params)

    rates = {
        f"{part}.{x}": rate for part, own in optimizers.items() for x, rate in own.learning_rates.items()
    }
    settings = {f"{part}/{x}": text for part, own in optimizers.items() for x, text in own.settings.items()}
    return Transform(init, Gated(update_), rates, settings)


def update_part(
    part: str,
    step: Callable[[TrainState, Tree], tuple[TrainState, Metrics]],
    state: TrainState,
    batch: Tree,
    turn: int,
) -> tuple[TrainState, Metrics]:
    """Takes a step on a view of the state in which the other parts are frozen. It leaves the step count.

    Each `turn` of a part within a step draws other random numbers.
    """
    trained = params_of(state.params, part)
    view = state.replace(
        params=trained,
        frozen=state.frozen | {name: param for name, param in state.params.items() if name not in trained},
        opt_state=state.opt_state[part],
        rng=fold_in(state.rng, part, turn),
    )
    view, metrics = step(view, batch)
    weights = view.weights()
    return view.replace(
        step=state.step,
        params={name: weights[name] for name in state.params},
        buffers={name: buffer for name, buffer in view.buffers.items() if name not in state.params},
        frozen={name: weight for name, weight in view.frozen.items() if name not in state.params},
        opt_state=state.opt_state | {part: view.opt_state},
        rng=state.rng,
    ), metrics
