"""Records the operators that a function runs, forward and backward, with a hash of each tensor's bits."""

import inspect
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import optree
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from purestep.core.trees import raw_bytes
from purestep.replay.tracing.call_sites import Places

T = TypeVar("T")

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_LARGE = 1 << 18  # elements


class Operator(NamedTuple):
    """One call. `outputs` include the arguments that it has overwritten.

    `extras` are a forward operator's results after the first. Some are workspaces with arbitrary content.
    """

    name: str
    module: str | None
    line: str | None
    backward: bool
    inputs: list[str]
    outputs: list[str]
    extras: list[str]


def record(function: Callable[[], T]) -> tuple[T, list[Operator]]:
    """Calls `function`. Compiled code runs eagerly meanwhile, since it would hide its operators."""
    recorder = _Recorder(Places(inspect.currentframe()))
    with torch.compiler.set_stance("force_eager"), recorder:
        return function(), recorder.operators


class _Recorder(TorchDispatchMode):
    def __init__(self, places: Places) -> None:
        super().__init__()
        self.operators: list[Operator] = []
        self._places = places
        # By storage, the hashes of large tensors that the step only reads, as it does frozen weights. None
        # for those that it has made or written, which its code might also change through NumPy.
        self._known: WeakKeyDictionary[Any, dict[object, str] | None] = WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        place, kwargs, name = self._places.now(), kwargs or {}, func.overloadpacket.__name__
        # Whether autograd copies a gradient into `.grad`, or takes it, depends on who else still holds it.
        is_accumulating = type(torch._C._current_autograd_node()).__name__ == "AccumulateGrad"
        if func.is_view or func.namespace == "profiler" or is_accumulating:
            return func(*args, **kwargs)
        if name in _UNINITIALISED:  # Whatever lay in that memory would pass for a difference.
            return self._forgotten(func(*args, **kwargs).zero_())
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        inputs = self._hashes(list(given.values()))
        result = func(*args, **kwargs)

        writable = (each for each in func._schema.arguments if each.alias_info and each.alias_info.is_write)
        written: Any = [given.get(each.name) for each in writable]
        self._forgotten([written, result])
        has_extras = isinstance(result, tuple) and "backward" not in name and not written
        main, extras = (result[0], result[1:]) if has_extras else (written or result, ())
        self.operators.append(Operator(str(func), *place, inputs, self._hashes(main), self._hashes(extras)))
        return result

    def _forgotten(self, tree: Any) -> Any:
        for tensor in optree.tree_leaves(tree):
            if isinstance(tensor, Tensor) and _is_large(tensor):
                self._known[tensor.untyped_storage()] = None
        return tree

    def _hashes(self, tree: Any) -> list[str]:
        """Devices and generators are left out, so that traces of different machines can be compared."""
        with torch._C._DisableFuncTorch():
            return [
                self._hash(leaf) if isinstance(leaf, Tensor) else repr(leaf)
                for leaf in optree.tree_leaves(tree)
                if isinstance(leaf, Tensor | int | float | complex | str | torch.dtype)
            ]

    def _hash(self, tensor: Tensor) -> str:
        known = self._known.setdefault(tensor.untyped_storage(), {}) if _is_large(tensor) else None
        if known is None:
            return tensor_hash(tensor)
        view = (tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())
        if view not in known:
            known[view] = tensor_hash(tensor)
        return known[view]


def _is_large(tensor: Tensor) -> bool:
    """Whether its storage is. A small view may write to a large tensor."""
    is_plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor._is_zerotensor())
    return is_plain and tensor.untyped_storage().nbytes() >= _LARGE * tensor.element_size()


def tensor_hash(tensor: Tensor) -> str:
    """A CRC-32 of the elements in their logical order. It notices signs, permutations and single bits."""
    if tensor.is_meta or tensor.is_nested or tensor._is_zerotensor():
        return ""
    return f"{zlib.crc32(raw_bytes(tensor.to_dense().resolve_conj().resolve_neg()).data):08x}"
