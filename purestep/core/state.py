"""`TrainState`: everything that changes during training."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from purestep.core.adapters import is_lora
from purestep.core.freezing import find_frozen_names
from purestep.core.fsdp.pieces import get_piece, wrap_like_params
from purestep.core.fsdp.sharded_model import find_sharded_model
from purestep.core.keys import get_manual_seed, key
from purestep.core.scaler import LossScaler, loss_scaler
from purestep.core.transforms import Transform, init_on_device
from purestep.core.trees import Params, Tree, clone, map_tensors
from purestep.core.weight_places import get_weights
from purestep.utils.errors import join_some, require

# The entry of `TrainState.extras` for what a step can compute again. A fork that it doesn't fit drops it.
TRANSIENT = "transient"


class TrainState(NamedTuple):
    """Everything that changes during training, as a named tuple of tensors and dictionaries of tensors.

    `init_state` makes one.

    Attributes:
        step: int64 [] on the CPU, the number of steps taken.
        params: the parameters that the optimizer trains, by name.
        buffers: what the forward pass updates, such as BatchNorm's statistics.
        frozen: the parameters and buffers that never change.
        opt_state: the optimizer's state, such as Adam's moments.
        scaler: the loss scale, which only fp16 uses.
        rng: int64 [] on the CPU, the random key. Each step folds its number into it.
        first_nonfinite: int64 [], the first step whose loss or gradient was NaN or infinite, or 0.
        extras: any further tensors that a task carries from step to step.
        controls: the counters of a plateau and of early stopping, and a weight average.

    Example:
        >>> import torch, purestep
        >>> model = torch.nn.Linear(2, 1)
        >>> state = purestep.init_state(model, purestep.adam(1e-3))
        >>> state = state.replace(params=state.params | {"bias": torch.tensor([3.0])})
        >>> state.load_into(model)
        >>> model.bias.item()
        3.0
    """

    step: Tensor
    params: Params
    buffers: Params
    frozen: Params
    opt_state: Tree
    scaler: LossScaler
    rng: Tensor
    first_nonfinite: Tensor
    extras: Tree = None
    controls: Tree = None

    def replace(self, **changes: Any) -> "TrainState":
        """Returns a state with these `changes` to its fields. It shares its other tensors with this one."""
        return self._replace(**changes)

    def weights(self) -> Params:
        """Returns every tensor of the model, by name. A tied weight appears once, under its first name."""
        return {**self.params, **self.buffers, **self.frozen}

    def with_buffers(self, names: Collection[str]) -> "TrainState":
        """Returns the state in which the frozen weights that have these `names` are buffers."""
        moved = {name: self.frozen[name] for name in names if name in self.frozen}
        if not moved:
            return self
        frozen = {name: tensor for name, tensor in self.frozen.items() if name not in moved}
        return self.replace(buffers=self.buffers | moved, frozen=frozen)

    def load_into(self, model: nn.Module) -> None:
        """Copies the weights into `model`. Unlike `load_state_dict`, it needs a tied weight only once."""
        weights = self.weights()
        targets = get_weights(model)
        unmatched = sorted(weights.keys() ^ targets.keys())
        hint = " Call the Lora's add_to(model) first." if any(map(is_lora, weights)) else ""
        require(
            not unmatched,
            f"The state and the model differ: only one of them has {join_some(unmatched)}.{hint}",
        )
        misfits = [name for name, target in targets.items() if target.shape != weights[name].shape]
        require(not misfits, f"The state and the model differ in the shape of {join_some(misfits)}.")
        require(
            not any(target.is_meta and not weights[name].is_meta for name, target in targets.items()),
            "A model on `meta` has no memory for the weights. Call model.to_empty(device='cpu') first.",
        )
        with torch.no_grad():
            for name, target in targets.items():
                target.copy_(weights[name])

    def averaged(self) -> "TrainState":
        """Returns the state to evaluate: with the weight average in place of the weights, if there is one."""
        average = (self.controls or {}).get("average")
        if average is None or not average["count"]:
            return self
        return self.replace(params=average["params"], buffers=self.buffers | average.get("buffers", {}))

    def device(self) -> torch.device:
        """Returns the device of the weights."""
        return self.first_nonfinite.device


def clone_sharing_frozen(state: TrainState) -> TrainState:
    """Returns a copy of the state that shares only the frozen weights with it."""
    return clone(state.replace(frozen={})).replace(frozen=state.frozen)


def init_state(
    model: nn.Module,
    optimizer: Transform,
    *,
    seed: int | None = None,
    frozen: Sequence[str] = (),
    train_last: tuple[str, int] | None = None,
    scaler: LossScaler | None = None,
    share_frozen: bool = False,
    freeze_untrained_statistics: bool = False,
) -> TrainState:
    """Returns the state at step 0, with a copy of the model's weights, on the model's device.

    Args:
        model: gives the first weights. A parameter that doesn't require a gradient is frozen.
        optimizer: gives the first `opt_state`.
        seed: the seed of dropout and other random draws. By default it is that of `torch.manual_seed`, or 0.
        frozen: patterns of weights that are never updated, such as "backbone.*". A normalisation layer that a
            pattern freezes also keeps its statistics, and runs as in evaluation.
        train_last: a module's name and a number, such as ("encoder.layers", 2). That module's layers are
            frozen except for the last two, which train whatever `frozen` says.
        scaler: the loss scale for fp16. By default it is `loss_scaler()`.
        share_frozen: takes the model's tensors as the frozen weights, which saves a large model's memory.
        freeze_untrained_statistics: also freezes the statistics of a normalisation layer whose parameters
            don't require a gradient. Set it with LoRA, whose files hold no statistics.

    Example:
        >>> import torch, purestep
        >>> model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 1))
        >>> state = purestep.init_state(model, purestep.adam(1e-3), frozen=["0.*"])
        >>> list(state.params), list(state.frozen)
        (['1.weight', '1.bias'], ['0.weight', '0.bias'])
    """
    frozen_names = find_frozen_names(model, frozen, train_last, freeze_untrained_statistics)
    sharded = find_sharded_model(model)
    split = sharded.split_weights(sharded.first_weights) if sharded else {}
    params = {
        name: split[name] if name in split else _copy(param)
        for name, param in model.named_parameters()
        if name not in frozen_names
    }
    require(params, "There is nothing to train: the model has no parameter that isn't frozen.")
    buffers = {name: _copy(x) for name, x in model.named_buffers() if name not in frozen_names}
    frozen_weights = {}
    for name, tensor in get_weights(model).items():
        if name in frozen_names and name in split:
            frozen_weights[name] = split[name]
        elif name in frozen_names:
            is_shared = share_frozen and _is_like_a_copy(tensor)
            frozen_weights[name] = _copy(tensor, may_share=is_shared)
    if seed is None:
        seed = get_manual_seed() or 0
    device = next(iter(params.values())).device
    if split:
        pieces = {name: get_piece(param) for name, param in params.items()}
        opt_state = wrap_like_params(init_on_device(optimizer, pieces), params)
    else:
        opt_state = init_on_device(optimizer, params)
    return TrainState(
        step=torch.tensor(0, device="cpu"),
        params=params,
        buffers=buffers,
        frozen=frozen_weights,
        opt_state=opt_state,
        scaler=map_tensors(lambda leaf: leaf.to(device), scaler or loss_scaler()),
        rng=key(seed),
        first_nonfinite=torch.tensor(0, device=device),
    )


def _copy(tensor: Tensor, may_share: bool = False) -> Tensor:
    # The fused optimizers need each parameter, its gradient and its moments in one layout.
    return tensor.detach().to(memory_format=torch.contiguous_format, copy=not may_share)


def _is_like_a_copy(tensor: Tensor) -> bool:
    """Returns whether a tensor is laid out as after a resume. Another layout may round otherwise."""
    return tensor.is_contiguous() and not tensor.storage_offset() and tensor.untyped_storage().resizable()
