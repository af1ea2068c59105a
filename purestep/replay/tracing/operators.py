"""Records the operators that a function runs, forward and backward, with a checksum of each tensor."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import optree
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from purestep.core.tensor_bytes import raw_bytes
from purestep.replay.tracing.call_sites import CallSiteFinder
from purestep.utils.hashing import crc32

T = TypeVar("T")

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_LARGE = 1 << 18  # elements


class Operator(NamedTuple):
    """One call of one of torch's operators. A tensor stands as its checksum, and a number as its text.

    Attributes:
        name: such as "aten.mm.default".
        module: the innermost `nn.Module` that runs it, such as "decoder.layers.0 (Layer)".
        line: the innermost line outside of torch, such as "decoder.py:81".
        backward: whether it runs in the backward pass.
        inputs: its arguments.
        outputs: its result, or the arguments that it has overwritten.
        extras: a forward operator's results after the first. Some are workspaces with arbitrary content.
    """

    name: str
    module: str | None
    line: str | None
    backward: bool
    inputs: list[str]
    outputs: list[str]
    extras: list[str]


def record_operators(function: Callable[[], T]) -> tuple[T, list[Operator]]:
    """Calls `function`, and returns its result and the operators that it has run.

    Compiled code runs eagerly meanwhile, since it would hide its operators.

    Example:
        >>> import torch
        >>> from purestep.replay.tracing.operators import record_operators
        >>> _, operators = record_operators(lambda: torch.ones(2).exp())
        >>> [operator.name for operator in operators]
        ['aten.ones.default', 'aten.exp.default']
    """
    recorder = _Recorder(CallSiteFinder(inspect.currentframe()))
    with torch.compiler.set_stance("force_eager"), recorder:
        return function(), recorder.operators


def checksum_tensor(tensor: Tensor) -> str:
    """Returns a CRC-32 of the `tensor`'s elements in their logical order, in hex.

    It notices signs, permutations and single bits. A tensor without plain values gets an empty text.
    """
    if tensor.is_meta or tensor.is_nested or tensor._is_zerotensor():
        return ""
    return f"{crc32(raw_bytes(tensor.to_dense().resolve_conj().resolve_neg()).data):08x}"


class _Recorder(TorchDispatchMode):
    def __init__(self, call_sites: CallSiteFinder) -> None:
        super().__init__()
        self.operators: list[Operator] = []
        self._call_sites = call_sites
        # By storage, the checksums of large tensors that the step only reads, as it does frozen weights. None
        # for those that it has made or written, which its code might also change through NumPy.
        self._cache: WeakKeyDictionary[Any, dict[object, str] | None] = WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        site = self._call_sites.find_current()
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        # Whether autograd copies a gradient into `.grad`, or takes it, depends on who else still holds it.
        is_accumulating = type(torch._C._current_autograd_node()).__name__ == "AccumulateGrad"
        if func.is_view or func.namespace == "profiler" or is_accumulating:
            return func(*args, **kwargs)
        if name in _UNINITIALISED:  # Whatever lay in that memory would pass for a difference.
            result = func(*args, **kwargs).zero_()
            self._never_cache(result)
            return result

        parameters = func._schema.arguments
        arguments = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        inputs = self._describe_values(list(arguments.values()))
        result = func(*args, **kwargs)
        overwritten = [
            arguments.get(parameter.name)
            for parameter in parameters
            if parameter.alias_info and parameter.alias_info.is_write
        ]
        self._never_cache([overwritten, result])
        if overwritten:
            outputs, extras = overwritten, ()
        elif isinstance(result, tuple) and "backward" not in name:
            outputs, extras = result[0], result[1:]
        else:
            outputs, extras = result, ()
        self.operators.append(
            Operator(str(func), *site, inputs, self._describe_values(outputs), self._describe_values(extras))
        )
        return result

    def _never_cache(self, tree: Any) -> None:
        for tensor in optree.tree_leaves(tree):
            if isinstance(tensor, Tensor) and _has_large_storage(tensor):
                self._cache[tensor.untyped_storage()] = None

    def _describe_values(self, tree: Any) -> list[str]:
        """Returns a text for each value but devices and generators, so that machines can be compared."""
        with torch._C._DisableFuncTorch():
            return [
                self._checksum(leaf) if isinstance(leaf, Tensor) else repr(leaf)
                for leaf in optree.tree_leaves(tree)
                if isinstance(leaf, Tensor | int | float | complex | str | torch.dtype)
            ]

    def _checksum(self, tensor: Tensor) -> str:
        by_view = self._cache.setdefault(tensor.untyped_storage(), {}) if _has_large_storage(tensor) else None
        if by_view is None:
            return checksum_tensor(tensor)
        view = (tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())
        if view not in by_view:
            by_view[view] = checksum_tensor(tensor)
        return by_view[view]


def _has_large_storage(tensor: Tensor) -> bool:
    """Returns whether the storage is large. A small view may write to a large tensor."""
    is_plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor._is_zerotensor())
    return is_plain and tensor.untyped_storage().nbytes() >= _LARGE * tensor.element_size()
