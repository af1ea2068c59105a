"""Notices which weights a forward pass writes, and refuses the writes that a step can't carry over.

Three tools do that, at different costs. `WriteWatch` sees every call of torch, and is for the first step.
In every step, `refuse_writes` reads torch's version counters. Those miss a write through `.data`, so
`FrozenWatch` also compares a few elements of each weight.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import is_
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from purestep.core.foreach_kernels import has_list_kernels, host_can_read
from purestep.core.fsdp.pieces import is_split
from purestep.core.lazy_tensors import is_lazy
from purestep.core.trees import Params
from purestep.utils.errors import UserError, join_some, require

# The reasons for which a write is refused.
SHARED_WRITE = "A trained weight may only be written with one shard and without CUDA graphs."
LATE_WRITE = (
    "It isn't trained, and the first step didn't write it. Write it in every step, if need be with the value "
    "that it has."
)

_IN_PLACE_OPERATORS = {
    "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__", "__setitem__",
}  # fmt: skip
_METHODS_THAT_KEEP_VALUES = ("requires_grad_", "detach_", "share_memory_")
_SAMPLED_ELEMENTS = 8

_KNOWN_WRITES: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


def get_known_writes(model: nn.Module) -> set[str]:
    """Returns the weights that the model's training steps have been seen to write. They add to this set.

    Validation often calls the same loss, and then needs copies of these.
    """
    return _KNOWN_WRITES.setdefault(model, set())


def describe_write(names: Sequence[str], why: str) -> str:
    """Returns the message that refuses a write to the weights `names`. The sentence `why` ends it."""
    return f"The forward pass overwrites the weight {join_some(names)}. {why}"


@contextmanager
def refuse_writes(weights: Params, why: str) -> Iterator[None]:
    """Raises if the block overwrites one of the `weights`, as `Embedding(max_norm=...)` does.

    Args:
        weights: the tensors to watch. Under vmap and `torch.compile`, none is watched.
        why: the sentence that ends the message.
    """
    watched = weights if has_list_kernels() else {}
    versions = [tensor._version for tensor in watched.values()]
    yield
    written = [
        name
        for (name, tensor), version in zip(watched.items(), versions, strict=True)
        if tensor._version != version
    ]
    if written:
        raise UserError(describe_write(written, why))


class FrozenWatch:
    """A watch for writes through `.data`, which compares a few elements of each frozen weight."""

    def __init__(self) -> None:
        self._weights: list[Tensor] = []
        self._samples: dict[torch.dtype, Params] = {}  # views of those weights

    @contextmanager
    def refuse_changes(self, frozen: Params, why: str) -> Iterator[None]:
        """Raises if the block changes a sampled element of the `frozen` weights. `why` ends the message.

        On a GPU this is an assertion on the device, which ends the process without making the host wait.
        """
        if not frozen or not has_list_kernels():
            yield
            return
        before = self._read_samples(frozen)
        yield
        for dtype, after in self._read_samples(frozen).items():
            samples = self._samples[dtype]
            differs = (after != before[dtype]) & (after == after)  # A NaN may stay one.
            if not host_can_read(differs):
                torch._assert_async(~differs.any(), f"The forward pass overwrites a weight. {why}")
            elif differs.any():
                parts = differs.split([len(sample) for sample in samples.values()])
                names = [name for name, part in zip(samples, parts, strict=True) if part.any()]
                raise UserError(describe_write(names, why))

    def _read_samples(self, frozen: Params) -> dict[torch.dtype, Tensor]:
        """Returns a copy of the sampled elements, as one vector for each dtype."""
        if len(frozen) != len(self._weights) or not all(map(is_, frozen.values(), self._weights)):
            self._weights = list(frozen.values())
            self._samples = {}
            for name, weight in frozen.items():
                if weight.is_contiguous() and not (is_split(weight) or is_lazy(weight)):
                    sample = weight.view(-1)[:: max(1, weight.numel() // _SAMPLED_ELEMENTS)]
                    self._samples.setdefault(weight.dtype, {})[name] = sample
        return {dtype: torch.cat(list(samples.values())) for dtype, samples in self._samples.items()}


class WriteWatch(TorchFunctionMode):
    """A mode that copies each weight just before its first write, so that `undo_` can take that back.

    Args:
        weights: the state's tensors that the model computes with, by name.
        module_ids: the ids of the model's parameters and buffers. A write to another parameter is refused.
            With fsdp, a gathered weight is such another one.

    Attributes:
        backups: the values that each written weight had before.
        assigns_data: whether any tensor's `.data` was assigned to.
    """

    def __init__(self, weights: Params, module_ids: set[int]) -> None:
        super().__init__()
        self._weights = weights
        self._module_ids = module_ids
        self._names_by_memory: dict[int, list[str]] = {}
        for name, tensor in weights.items():
            self._names_by_memory.setdefault(_identify_memory(tensor), []).append(name)
        self._has_split_weights = any(map(is_split, weights.values()))
        self._foreign_by_memory: dict[int, Tensor] = {}  # the parameters seen that aren't in the model
        self.backups: Params = {}
        self.assigns_data = False

    def undo_(self) -> None:
        """Gives the weights the values that they had."""
        for name, backup in self.backups.items():
            self._weights[name].detach().copy_(backup)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if args and self._is_foreign(args[0]):
            self._foreign_by_memory[_identify_memory(args[0])] = args[0]
        # `tensor.data = ...` arrives as a call of the attribute's `__set__`.
        attribute = getattr(getattr(func, "__self__", None), "__name__", "")
        if attribute == "data" and name == "__set__":
            self.assigns_data = True
            if self._is_foreign(args[0]):
                self._note_write(args[0])
        for target in _list_write_targets(name, args, kwargs):
            self._note_write(target)
        return func(*args, **kwargs)

    def _is_foreign(self, value: Any) -> bool:
        return isinstance(value, nn.Parameter) and id(value) not in self._module_ids

    def _note_write(self, target: Tensor) -> None:
        """Backs up the weights that share memory with `target`, or refuses a parameter outside the model."""
        memory = _identify_memory(target)
        names = self._names_by_memory.get(memory, [])
        if not names and (self._is_foreign(target) or memory in self._foreign_by_memory):
            require(
                not self._has_split_weights,
                f"The loss writes to a parameter of shape {list(target.shape)}. With fsdp that is a gathered "
                "copy, or lies outside the model, so no checkpoint would hold the change.",
            )
            raise UserError(
                f"The loss writes to a parameter of shape {list(target.shape)} that isn't in the model, so "
                "no checkpoint would hold it. Make its module a part of the model, as in "
                "nn.ModuleDict({'student': ..., 'teacher': ...})."
            )
        for name in names:
            if name not in self.backups:
                self.backups[name] = self._weights[name].clone()


def _list_write_targets(name: str, args: Sequence[Any], kwargs: Any) -> list[Tensor]:
    """Returns the tensors that a call of torch's function `name` writes to."""
    is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    if is_in_place and name not in _METHODS_THAT_KEEP_VALUES:
        targets = args[0] if args else kwargs.get("tensor")  # `torch.nn.init` passes it by name.
    elif kwargs.get("max_norm") is not None and name.startswith("embedding"):
        targets = args[1]
    else:
        targets = kwargs.get("out")
    if not isinstance(targets, list | tuple):
        targets = [targets]
    return [target for target in targets if isinstance(target, Tensor)]


def _identify_memory(tensor: Tensor) -> int:
    """Returns a number that a tensor shares with its views, or its id if it has no plain memory."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)
