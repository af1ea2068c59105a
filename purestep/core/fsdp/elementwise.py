"""Tries whether an optimizer does to a tensor's pieces what it does to the whole, as it must with fsdp."""

from collections.abc import Mapping

import torch
from torch import Tensor

from purestep.core.fsdp.norms import measure_by
from purestep.core.keys import key, seeded
from purestep.core.transforms import Transform, apply_if_, init_on_device
from purestep.core.trees import Params, Tree, clone, named_leaves
from purestep.utils.errors import UserError

# A rule that looks at a whole tensor may act only on large gradients, or only on small ones.
_GRADIENT_SCALES = (1.0, 1e-4, 1e4)
_ROWS = 128
_WIDE_COLUMNS = 128  # Some rules, such as Optax's Adafactor, treat smaller matrices element by element.


def require_elementwise(optimizer: Transform, params: Params) -> None:
    """Refuses an `optimizer` that needs more than each element's own values, or a global norm.

    It takes a few updates on small tensors with the names, dtypes and numbers of axes of the `params`.
    """
    names = list(dict.fromkeys(setting.rpartition(".")[0] for setting in optimizer.settings))
    problem = (
        f"fsdp gives each process some rows of a weight, so it needs an elementwise optimizer. This one"
        f"{' (' + ', '.join(names) + ')' if names else ''}"
    )
    try:
        with seeded(key(0)):
            is_elementwise = _agrees_on_halves(optimizer, params)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{problem} fails on a part of one: {type(error).__name__}: {error}") from error
    if not is_elementwise:
        raise UserError(
            f"{problem} gives other results on the halves of a tensor than on the whole. Take one like adamw "
            "or sgd. To clip by the norm, chain it with purestep's own clip_by_norm."
        )


def draw_small_params(params: Params, scale: float = 1.0) -> Params:
    """Returns random tensors of 128 rows and this `scale`, with the names, dtypes and axes of `params`."""
    widest = max(params, key=lambda name: min(params[name].shape[:2]) if params[name].ndim > 1 else 0)
    shapes = {
        name: (_ROWS, _WIDE_COLUMNS if name == widest else 2, *[1] * param.ndim)[: max(1, param.ndim)]
        for name, param in params.items()
    }
    return {name: (scale * torch.randn(shapes[name])).to(param.dtype) for name, param in params.items()}


def _agrees_on_halves(optimizer: Transform, params: Params) -> bool:
    first_params = draw_small_params(params)
    all_grads = [draw_small_params(params, scale) for scale in _GRADIENT_SCALES]

    def train(rows: slice) -> dict[str, Tree]:
        def take_rows(tensors: Params) -> Params:
            return clone({name: tensor[rows] for name, tensor in tensors.items()})

        trial_params = take_rows(first_params)
        state = init_on_device(optimizer, trial_params)
        for grads in map(take_rows, all_grads):
            measure_by(grads, _give_constant_norms)
            apply_if_(None, optimizer, trial_params, grads, state, 1.0)
        return named_leaves({"params": trial_params, "state": state})

    whole, first, second = train(slice(_ROWS)), train(slice(_ROWS // 2)), train(slice(_ROWS // 2, _ROWS))
    if not whole.keys() == first.keys() == second.keys():
        return False
    for name, leaf in whole.items():
        is_piece = leaf.shape != first[name].shape and not params.keys().isdisjoint(name.split("/"))
        results = [torch.cat([first[name], second[name]])] if is_piece else [first[name], second[name]]
        if not all(_has_same_values(leaf, result) for result in results):
            return False
    return True


def _give_constant_norms(grads: Mapping[str, Tensor]) -> list[Tensor]:
    return [torch.ones(()) for _ in grads]


def _has_same_values(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, 0, 0, equal_nan=True)
