"""Notices which weights a forward pass writes, also through `.data`, which torch's version counters miss."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import is_
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from purestep.core.trees import Params, has_list_kernels, host_can_read
from purestep.utils.errors import UserError, some

_IN_PLACE_OPERATORS = {
    "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__", "__setitem__",
}  # fmt: skip
_SAMPLED_ELEMENTS = 8
_KEEPING_VALUES = ("requires_grad_", "detach_", "share_memory_")

_WRITTEN: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


def known_writes(model: nn.Module) -> set[str]:
    """Returns the weights that the model's training steps have been seen to write. They add to this set.

    Validation often calls the same loss, and then needs copies of these.
    """
    return _WRITTEN.setdefault(model, set())


class WriteWatch(TorchFunctionMode):
    """Copies each of `weights` just before its first write, so that `undo_` can take that back.

    `own_tensors` are the ids of the module's parameters and buffers. It refuses a write to another parameter.
    """

    def __init__(self, weights: Params, own_tensors: set[int]) -> None:
        super().__init__()
        self._weights, self._own_tensors = weights, own_tensors
        self._names: dict[int, list[str]] = {}
        for name, tensor in weights.items():
            self._names.setdefault(_memory_of(tensor), []).append(name)
        self._foreign: dict[int, Tensor] = {}
        self.originals: Params = {}
        self.assigns_data = False

    def undo_(self) -> None:
        """Gives the weights the values that they had."""
        for name, original in self.originals.items():
            self._weights[name].detach().copy_(original)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_data = getattr(getattr(func, "__self__", None), "__name__", "") == "data"
        if args and self._is_foreign(args[0]):
            self._foreign[_memory_of(args[0])] = args[0]
        if is_data and name == "__set__":
            self.assigns_data = True
            if self._is_foreign(args[0]):
                self._before_write(args[0])
        for target in _write_targets(name, args, kwargs):
            self._before_write(target)
        return func(*args, **kwargs)

    def _is_foreign(self, value: Any) -> bool:
        return isinstance(value, nn.Parameter) and id(value) not in self._own_tensors

    def _before_write(self, target: Tensor) -> None:
        names = self._names.get(_memory_of(target), [])
        if not names and (self._is_foreign(target) or _memory_of(target) in self._foreign):
            raise UserError(
                f"The loss writes to a parameter of shape {list(target.shape)} that isn't in the model, so "
                "no checkpoint would hold it. Make its module a part of the model, as in "
                "nn.ModuleDict({'student': ..., 'teacher': ...})."
            )
        for name in names:
            if name not in self.originals:
                self.originals[name] = self._weights[name].clone()


class FrozenWatch:
    """Notices a later step's write through `.data`, by comparing a few elements of each frozen weight."""

    def __init__(self) -> None:
        self._weights: list[Tensor] = []
        self._samples: dict[torch.dtype, Params] = {}  # views of those

    @contextmanager
    def refusing_changes(self, frozen: Params, why: str) -> Iterator[None]:
        """On a GPU it is an assertion on the device, which ends the process without making the host wait."""
        if not frozen or not has_list_kernels():
            yield
            return
        before = self._read(frozen)
        yield
        for dtype, now in self._read(frozen).items():
            samples = self._samples[dtype]
            differs = (now != before[dtype]) & (now == now)  # A NaN may stay one.
            if not host_can_read(differs):
                torch._assert_async(~differs.any(), f"The forward pass overwrites a weight. {why}")
            elif differs.any():
                parts = zip(samples, differs.split([len(x) for x in samples.values()]), strict=True)
                names = [name for name, part in parts if part.any()]
                raise UserError(f"The forward pass overwrites the weight {some(names)}. {why}")

    def _read(self, frozen: Params) -> dict[torch.dtype, Tensor]:
        if len(frozen) != len(self._weights) or not all(map(is_, frozen.values(), self._weights)):
            self._weights, self._samples = list(frozen.values()), {}
            for name, weight in frozen.items():
                if weight.is_contiguous():
                    sample = weight.view(-1)[:: max(1, weight.numel() // _SAMPLED_ELEMENTS)]
                    self._samples.setdefault(weight.dtype, {})[name] = sample
        return {dtype: torch.cat(list(samples.values())) for dtype, samples in self._samples.items()}


def _write_targets(name: str, args: Sequence[Any], kwargs: Any) -> list[Tensor]:
    is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    if is_in_place and name not in _KEEPING_VALUES:
        targets = args[0] if args else kwargs.get("tensor")  # `torch.nn.init` passes it by name.
    elif kwargs.get("max_norm") is not None and name.startswith("embedding"):
        targets = args[1]
    else:
        targets = kwargs.get("out")
    return [x for x in (targets if isinstance(targets, list | tuple) else [targets]) if isinstance(x, Tensor)]


def _memory_of(tensor: Tensor) -> int:
    """Returns a number that a tensor shares with its views, or its own id if it has no plain memory."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)
