"""The module that FSDP2 wraps in place of a unit, so that the user's model needn't change its classes.

It owns the unit's split weights, and its `forward` calls any function while they are gathered.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from purestep.core.fsdp.lockstep import Lockstep, gather_into
from purestep.core.fsdp.pieces import get_piece
from purestep.core.shards import pairwise_sum


class WeightGroup(nn.Module):
    """Weights that are gathered together, and whose gradients are added up together.

    Args:
        title: what a message calls the group, such as "layers.3".
        weights: gives each weight's shape and dtype, by its name in the model.
        inner: for the root, the groups of all units.

    Attributes:
        lent: the split tensors that the group holds now, by name.
    """

    def __init__(self, title: str, weights: Mapping[str, Tensor], inner: Sequence[nn.Module] = ()) -> None:
        super().__init__()
        self.title = title
        self.keys = {name: f"weight_{index}" for index, name in enumerate(weights)}
        for name, weight in weights.items():
            empty = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
            self.register_parameter(self.keys[name], nn.Parameter(empty, requires_grad=False))
        self.inner = nn.ModuleList(inner)
        self.lent: dict[str, Any] = {}
        self.split_params: dict[str, Any] = {}

    def forward(self, function: Callable[[Tensor | None], Tensor | None], token: Tensor | None) -> Any:
        """Returns `function(token)`. FSDP2 hangs its hooks for the backward pass on these two tensors."""
        return function(token)

    def get_params(self) -> dict[str, Any]:
        """Returns the parameters by their names in the model: whole while gathered, and otherwise split."""
        return {name: self._parameters[key] for name, key in self.keys.items()}

    def take_weights(self, weights: Mapping[str, Any]) -> bool:
        """Makes aliases of the split `weights` its parameters, and returns whether any is new."""
        has_changed = False
        for name, key in self.keys.items():
            weight, alias = weights[name], self.split_params.get(name)
            piece = get_piece(weight)
            # FSDP2 keeps a padded copy of a short piece, which an update wouldn't reach.
            is_short = len(piece) * weight.device_mesh.size() < weight.shape[0]
            if alias is None or is_short or get_piece(alias).data_ptr() != piece.data_ptr():
                self.split_params[name] = self._parameters[key] = nn.Parameter(weight.detach(), False)
                has_changed = True
            self.lent[name] = weight
        return has_changed


def apply_fsdp_(group: Any, place: int, lockstep: Lockstep, is_root: bool) -> None:
    """Hands a group to FSDP2, with collectives that keep the lockstep and the order of the sums.

    Args:
        group: a `WeightGroup`. The root comes last.
        place: its index among the model's groups.
        lockstep: the processes' agreement.
        is_root: whether the group stays gathered until it is told otherwise.
    """
    from torch.distributed.fsdp import fully_shard

    fully_shard(group, mesh=lockstep.mesh, reshard_after_forward=not is_root)
    group.set_reshard_after_backward(not is_root, recurse=False)
    group.set_custom_all_gather(_Gather(group, place, lockstep))
    group.set_custom_reduce_scatter(_AddInOrder(group, place, lockstep))
    group.set_gradient_divide_factor(1.0)  # The step divides by the loss's own count.
    group.set_force_sum_reduction_for_comms(True)


class _Collective:
    """What FSDP2 needs of any custom collective."""

    def __init__(self, weights: WeightGroup, place: int, lockstep: Lockstep) -> None:
        self._weights = weights
        self._place = place
        self._lockstep = lockstep

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _Gather(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> None:
        self._lockstep.wait_to_gather(self._place, list(self._weights.lent.values()))
        gather_into(output_tensor.view(torch.uint8), input_tensor.view(torch.uint8), group)


class _AddInOrder(_Collective):
    """A reduce-scatter that adds as `pairwise_sum` does. The library's own adds in an order of its choice."""

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        self._lockstep.meet(f"add up the gradient of {self._weights.title}")
        received = torch.empty_like(input_tensor)
        dist.all_to_all_single(received, input_tensor, group=group)
        addends = received.view(group.size(), -1).unbind()
        half = len(addends) // 2
        torch.add(pairwise_sum(addends[:half]), pairwise_sum(addends[half:]), out=output_tensor)
