"""`TrainState`: everything that changes during training."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from purestep.core.adapters import is_lora
from purestep.core.freezing import find_frozen_names
from purestep.core.freezing import untrained_statistics as untrained_statistics  # SHIM
from purestep.core.keys import chosen_seed, key
from purestep.core.scaler import LossScaler, loss_scaler
from purestep.core.transforms import Transform, init_on_device
from purestep.core.trees import Params, Tree, clone, map_tensors
from purestep.utils.errors import require, some


class TrainState(NamedTuple):
    """Everything that changes during training, as a named tuple of tensors and dictionaries of tensors.

    `params` are trained, `buffers` are updated by the forward pass, and `frozen` weights never change.
    `first_nonfinite` is the first step with a NaN or infinity, or 0. A task may keep any further tensors in
    `extras`. `step` and the random key `rng` stay on the CPU.
    """

    step: Tensor  # int64 []: steps taken
    params: Params  # what the optimizer trains
    buffers: Params  # what the forward pass updates, such as BatchNorm statistics
    frozen: Params  # parameters and buffers that never change
    opt_state: Tree
    scaler: LossScaler  # used only with fp16
    rng: Tensor  # int64 []: each step folds its own number into this key
    first_nonfinite: Tensor  # int64 []: the first step whose loss or gradient wasn't finite, or 0
    extras: Tree = None  # whatever else a method carries from step to step
    controls: Tree = None  # the counters of a plateau and of early stopping, and a weight average

    def replace(self, **changes: Any) -> "TrainState":
        """A new state with these fields changed. It shares its other tensors with this one."""
        return self._replace(**changes)

    def weights(self) -> Params:
        """Every tensor of the model. A tied weight appears once, under its first name."""
        return {**self.params, **self.buffers, **self.frozen}

    def with_buffers(self, names: Collection[str]) -> "TrainState":
        """Returns the state in which those of the frozen weights that have these names are buffers."""
        moved = {name: self.frozen[name] for name in names if name in self.frozen}
        if not moved:
            return self
        frozen = {name: tensor for name, tensor in self.frozen.items() if name not in moved}
        return self.replace(buffers=self.buffers | moved, frozen=frozen)

    def load_into(self, model: nn.Module) -> None:
        """Copies the weights into `model`. Unlike `load_state_dict`, it needs a tied weight only once."""
        weights, targets = self.weights(), weights_of(model)
        odd = sorted(weights.keys() ^ targets.keys())
        hint = " Call the Lora's add_to(model) first." if any(map(is_lora, weights)) else ""
        require(not odd, f"The state and the model differ: only one of them has {some(odd)}.{hint}")
        misfits = [name for name, target in targets.items() if target.shape != weights[name].shape]
        require(not misfits, f"The state and the model differ in the shape of {some(misfits)}.")
        with torch.no_grad():
            for name, target in targets.items():
                target.copy_(weights[name])

    def averaged(self) -> "TrainState":
        """The state to evaluate: with the weight average in place of the weights, once there is one."""
        average = (self.controls or {}).get("average")
        if average is None or not average["count"]:
            return self
        return self.replace(params=average["params"], buffers=self.buffers | average.get("buffers", {}))

    def device(self) -> torch.device:
        """The device of the weights."""
        return self.first_nonfinite.device


def weights_of(model: nn.Module) -> Params:
    """Returns the model's own parameters and buffers, under the names that `TrainState.weights` has."""
    return dict([*model.named_parameters(), *model.named_buffers()])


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
    """The state at step 0, with a copy of the model's weights, on the model's device.

    Parameters that match a `frozen` pattern, or that don't require a gradient, are never updated.
    A normalisation layer that a pattern freezes also keeps its statistics, and runs as in evaluation.
    `seed` is that of dropout and other random draws. By default it is the one of `torch.manual_seed`, or 0.
    `train_last`, such as ("encoder.layers", 2), freezes that module's layers except for the last two,
    which train whatever `frozen` says.
    With `share_frozen` the frozen weights are the model's own tensors, which saves a large model's memory.
    """
    params, buffers = dict(model.named_parameters()), dict(model.named_buffers())
    fixed = find_frozen_names(model, frozen, train_last, freeze_untrained_statistics)
    require(params.keys() - fixed, "There is nothing to train: the model has no parameter that isn't frozen.")

    def copies(tensors: dict[str, Any], are_frozen: bool) -> Params:
        # The fused optimizers need each parameter, its gradient and its moments in one layout.
        return {
            name: tensor.detach().to(
                memory_format=torch.contiguous_format,
                copy=not (are_frozen and share_frozen and _is_like_a_copy(tensor)),
            )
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
        opt_state=init_on_device(optimizer, trained),
        scaler=map_tensors(lambda leaf: leaf.to(device), scaler or loss_scaler()),
        rng=key((chosen_seed() or 0) if seed is None else seed),
        first_nonfinite=torch.tensor(0, device=device),
    )


def _is_like_a_copy(tensor: Tensor) -> bool:
    """Returns whether it is laid out as after a resume. A transposed or a mapped one may round otherwise."""
    return tensor.is_contiguous() and not tensor.storage_offset() and tensor.untyped_storage().resizable()


frozen_names = find_frozen_names  # SHIM
