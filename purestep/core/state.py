"""`TrainState`: everything that changes during training."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from purestep.core.errors import require
from purestep.core.keys import key
from purestep.core.patterns import matching
from purestep.core.scaler import LossScaler, loss_scaler
from purestep.core.transforms import Transform
from purestep.core.trees import Params, Tree, map_tensors


class TrainState(NamedTuple):
    """A pytree of tensors, for optree and `torch.func` alike. `step` and `rng` stay on the CPU."""

    step: Tensor  # int64 []: steps taken
    params: Params  # what the optimizer trains
    buffers: Params  # what the forward pass updates, such as BatchNorm statistics
    frozen: Params  # parameters and buffers that never change
    opt_state: Tree
    scaler: LossScaler  # used only with fp16
    rng: Tensor  # int64 []: each step folds its own number into this key
    first_nonfinite: Tensor  # int64 []: the first step whose loss or gradient wasn't finite, or 0
    extras: Tree = None  # whatever else a method carries from step to step

    def replace(self, **changes: Any) -> "TrainState":
        return self._replace(**changes)

    def weights(self) -> Params:
        """Every tensor of the model. A tied weight appears once, under its first name."""
        return {**self.params, **self.buffers, **self.frozen}

    def device(self) -> torch.device:
        return self.first_nonfinite.device


def init_state(
    model: nn.Module,
    optimizer: Transform,
    *,
    seed: int = 0,
    frozen: Sequence[str] = (),
    scaler: LossScaler | None = None,
) -> TrainState:
    """The state at step 0, with a copy of the model's weights, on the model's device.

    Parameters that match a `frozen` pattern, or that don't require a gradient, are never updated.
    Nor are the statistics of a normalisation layer that is frozen: it runs as in evaluation.
    """
    params, buffers = dict(model.named_parameters()), dict(model.named_buffers())
    fixed = _frozen_names(model, [frozen] if isinstance(frozen, str) else frozen)
    require(params.keys() - fixed, "There is nothing to train: the model has no parameter that isn't frozen.")

    def copies(tensors: dict[str, Any], are_frozen: bool) -> Params:
        # The fused optimizers need each parameter, its gradient and its moments in one layout.
        return {
            name: tensor.detach().clone(memory_format=torch.contiguous_format)
            for name, tensor in tensors.items()
            if (name in fixed) == are_frozen
        }

    trained = copies(params, False)
    device = next(iter(trained.values())).device
    return TrainState(
        step=torch.tensor(0, device="cpu"),
        params=trained,
        buffers=copies(buffers, False),
        frozen=copies(params | buffers, True),
        opt_state=optimizer.init(trained),
        scaler=map_tensors(lambda leaf: leaf.to(device), scaler or loss_scaler()),
        rng=key(seed),
        first_nonfinite=torch.tensor(0, device=device),
    )


def _frozen_names(model: nn.Module, patterns: Sequence[str]) -> set[str]:
    # Tensors are compared by identity, so that a pattern finds a tied weight under any of its names.
    aliases = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
    fixed = {id(aliases[name]) for pattern in patterns for name in matching(pattern, aliases, "frozen")}
    fixed |= {id(param) for param in model.parameters() if not param.requires_grad}
    for module in model.modules():
        own = [id(param) for param in module.parameters(recurse=False)]
        if own and fixed.issuperset(own):
            fixed |= {id(buffer) for buffer in module.buffers(recurse=False)}
    return {name for name, tensor in aliases.items() if id(tensor) in fixed}
