"""Computes the norms of split tensors with the bits that the whole tensors would give.

A sum over pieces would round otherwise, so each tensor is gathered on one process, which takes its norm.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from purestep.core.fsdp.owners import choose_owners, gather_on_owners
from purestep.core.fsdp.pieces import is_split

# From some pieces by name, to the L2 norm of each whole tensor in the order of the sorted names.
MeasureNorms = Callable[[Mapping[str, Tensor]], list[Tensor]]

# An optimizer gets plain pieces, in dictionaries that a transform may have made anew. So a piece itself must
# lead to the way in which its whole is measured.
_MEASURES = WeakIdKeyDictionary()


def measure_by(grads: Mapping[str, Tensor], measure: MeasureNorms) -> None:
    """Makes `compute_norms` leave any dictionary with one of these `grads` to the function `measure`."""
    for grad in grads.values():
        _MEASURES[grad] = measure


def distrust_kept_norms(grads: Mapping[str, Tensor]) -> None:
    """Makes each later norm of these `grads` be computed anew, since code may write to them unseen."""
    if len(_MEASURES):
        for grad in grads.values():
            if isinstance(measure := _MEASURES.get(grad), GradientNorms):
                measure.may_keep = False
                return


def compute_norms(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    """Returns the L2 norm of each of the `tensors`, float [], in the order of their sorted names.

    If some are split, or are pieces that `measure_by` knows, every process must make the call.
    """
    if len(_MEASURES):
        for tensor in tensors.values():
            if tensor in _MEASURES:
                return _MEASURES[tensor](tensors)
    return compute_whole_norms(tensors)


def compute_whole_norms(
    tensors: Mapping[str, Any],
    pieces: Mapping[str, Tensor] | None = None,
    order: int = 2,
    dtype: torch.dtype | None = None,
) -> list[Tensor]:
    """Returns the norm of each tensor, float [], in the order of the sorted names.

    Args:
        tensors: split or ordinary tensors, by name.
        pieces: takes the place of their values, as their gradients do. `tensors` then gives only the layout.
        order: 1 or 2, for the L1 or the L2 norm.
        dtype: in which the norms are computed, if not the tensors' own.
    """
    names = sorted(tensors)
    values = pieces or tensors
    whole_names = [name for name in names if not is_split(tensors[name])]
    norms = (
        list(torch._foreach_norm([values[name] for name in whole_names], order, dtype)) if whole_names else []
    )
    if len(whole_names) == len(names):
        return norms

    split = {name: tensors[name] for name in names if is_split(tensors[name])}
    places = {name: place for place, name in enumerate(split)}
    any_tensor = next(iter(split.values()))
    table = torch.zeros(len(split), dtype=torch.float64, device=any_tensor.device)
    for name, whole in gather_on_owners(split, choose_owners(split), pieces):
        table[places[name]] = torch._foreach_norm([whole], order, dtype)[0]
    dist.all_reduce(table, group=any_tensor.device_mesh.get_group())  # All but one of the addends are 0.
    by_name = dict(zip(whole_names, norms, strict=True))
    by_name |= {name: table[places[name]].to(dtype or tensor.dtype) for name, tensor in split.items()}
    return [by_name[name] for name in names]


class GradientNorms:
    """The `MeasureNorms` of one step's gradients, which are pieces where the `params` are split.

    The step and its clipping both ask, so the answer is kept for as long as no gradient changes.

    Attributes:
        may_keep: False once a user's code has had the gradients. A write to `.data` leaves no trace.
    """

    def __init__(self, params: Mapping[str, Tensor]) -> None:
        self._params = params
        self._versions: dict[str, int] = {}
        self._norms: list[Tensor] = []
        self.may_keep = True

    def __call__(self, grads: Mapping[str, Tensor]) -> list[Tensor]:
        versions = {name: grad._version for name, grad in grads.items()}
        if versions != self._versions or not self.may_keep:
            self._norms = compute_whole_norms({name: self._params[name] for name in grads}, grads)
            self._versions = versions
        return self._norms
