"""A tensor that holds no memory, and fetches its values whenever an operator needs them.

It stands for a weight that lies in a file, or in pieces on other processes. So code that was written for a
whole model runs while only one of its weights is in memory at a time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor, nn

from purestep.utils.errors import require

Source = Callable[[], Tensor]


class LazyTensor(Tensor):
    """A read-only tensor with a shape, a dtype and a device, whose values come from a function.

    A view or a cast of it is lazy too. Any other operator returns an ordinary tensor. `make_lazy` makes one.

    Attributes:
        source: returns the values, in any dtype and on any device.
        expires: whether the values can be read only for a while. Then a cast or a copy is taken at once.
    """

    source: Source
    expires = False
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for parameter, value in zip(func._schema.arguments, args, strict=False):
            is_written = parameter.alias_info is not None and parameter.alias_info.is_write
            require(
                not (is_written and any(map(is_lazy, optree.tree_leaves(value)))),
                "This tensor lies in a file or on several processes, so it can't be written to.",
            )
        if func.is_view or (func is torch.ops.aten._to_copy.default and not args[0].expires):
            result = _defer(func, args, kwargs)
            if result is not None:
                return result
        arguments: Any = (args, kwargs)
        args, kwargs = optree.tree_map(materialize, arguments)
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor(shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        values = materialize(self).clone()
        return nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values

    def __reduce_ex__(self, protocol: Any) -> Any:
        return materialize(self).__reduce_ex__(protocol)  # So `torch.save` stores the values.

    def numpy(self, *, force: bool = False) -> Any:
        """Returns the values as an array, as `Tensor.numpy` does with this `force`."""
        return materialize(self).numpy(force=force)

    def tolist(self) -> Any:
        """Returns the values as nested lists."""
        return materialize(self).tolist()


def make_lazy(
    source: Source, shape: Any, dtype: torch.dtype, device: Any = "cpu", strides: Any = None
) -> Any:
    """Returns a `LazyTensor`.

    Args:
        source: returns its values, which are then cast to the `dtype` and moved to the `device`.
        shape: that of the values.
        dtype: the tensor's.
        device: the tensor's.
        strides: those of the values, if they aren't contiguous.

    Example:
        >>> weight = make_lazy(lambda: torch.ones(2, 3), (2, 3), torch.float64)
        >>> weight.T, weight.sum()
        (LazyTensor(shape=[3, 2], dtype=torch.float64, device='cpu'), tensor(6., dtype=torch.float64))
    """
    tensor = Tensor._make_wrapper_subclass(LazyTensor, shape, strides, dtype=dtype, device=device)
    # A module's `to` changes the tensor's dtype in place, and the values must still be rounded to this one.
    tensor.source = lambda: source().to(dtype)
    return tensor


def as_lazy(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Returns a lazy tensor that reads `tensor` in a `dtype`. It suits memory that is mapped from a file."""
    dtype = dtype or tensor.dtype
    if is_lazy(tensor):
        return tensor.to(dtype)
    # A copy is safe to write to. And kernels depend on alignment, which a mapped file's tensors lack.
    copy = partial(tensor.detach().to, dtype, copy=True, memory_format=torch.contiguous_format)
    return make_lazy(copy, tensor.shape, dtype)


def is_lazy(value: object) -> bool:
    """Returns whether `value` is a `LazyTensor`."""
    return isinstance(value, LazyTensor)


def materialize(value: Any) -> Any:
    """Returns the values of a lazy tensor as an ordinary one, and any other `value` as it is."""
    if not isinstance(value, LazyTensor):
        return value
    with torch.no_grad():
        return value.source().to(value.device, value.dtype)


def _defer(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Returns the result of a view or a cast as a lazy tensor, or None if that is a list of tensors."""
    tensor, *others = args
    on_meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    result = func(on_meta, *others, **{name: value for name, value in kwargs.items() if name != "device"})
    if not isinstance(result, Tensor):
        return None
    # A module's `to` may change `tensor` before the result is read, so its present form is kept.
    source, device, dtype = tensor.source, tensor.device, tensor.dtype
    lazy_result = make_lazy(
        lambda: func(source().to(device, dtype), *others, **kwargs),
        result.shape,
        result.dtype,
        kwargs.get("device") or device,
        result.stride(),
    )
    lazy_result.expires = tensor.expires
    return lazy_result
