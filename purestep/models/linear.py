"""`F.linear`, on the faster of torch's two CPU libraries.

torch multiplies float32 matrices with MKL, which leaves AVX-512 unused on AMD processors. oneDNN,
which torch uses for convolutions, doesn't, and is about twice as fast there. On Intel's, MKL is faster,
except for the few rows of a decoding step.

Shapes: I input width, O output width.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from purestep.core.foreach_kernels import host_can_read


def _is_amd() -> bool:
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        return "AuthenticAMD" in file.read(1000)
    return False


_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_PREFERS_ONEDNN = _HAS_ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512" and _is_amd()
# Below this many multiplications, the cost of the call outweighs the gain.
_FEWEST_MULTIPLICATIONS = 1 << 23
# For these numbers of rows MKL takes up to twice as long.
_FEW_ROWS = range(4, 64)
# With a weight of at most so many elements, the call to oneDNN costs more than that.
_SMALL_WEIGHT = 1 << 16


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `x` [..., I] times `weight` [O, I], plus `bias` [O], as float [..., O]."""
    if not (
        _PREFERS_ONEDNN and _suits_onednn(x, weight) and x.numel() * len(weight) >= _FEWEST_MULTIPLICATIONS
    ):
        return F.linear(x, weight, bias)
    if not torch.is_grad_enabled():
        return _OneDnnLinear.forward(x, weight, bias)
    return _OneDnnLinear.apply(x, weight, bias)


class Linear(nn.Linear):
    """An `nn.Linear` that computes with `linear`."""

    def forward(self, input: Tensor) -> Tensor:
        """Returns float [..., O] for the `input`, float [..., I]."""
        return linear(input, self.weight, self.bias)


class DecodingLinear(nn.Linear):
    """An `nn.Linear` for a large model, which has only a few rows while it generates text."""

    def forward(self, input: Tensor) -> Tensor:
        """Returns float [..., O] for the `input`, float [..., I]."""
        weight = self.weight
        if (
            not torch.is_grad_enabled()
            and weight.numel() > _SMALL_WEIGHT
            and _suits_onednn(input, weight)
            and input.numel() // self.in_features in _FEW_ROWS
        ):
            return _OneDnnLinear.forward(input, weight, self.bias)
        return linear(input, weight, self.bias)


def can_pack_weight(weight: Tensor) -> bool:
    """Returns whether `make_packed_linear` takes this `weight`, which is so for float32 on a CPU."""
    return _suits_onednn(weight, weight)


def make_packed_linear(weight: Tensor, bias: Tensor | None, rows: int) -> Callable[[Tensor], Tensor]:
    """Returns `linear` for one weight, which it copies into oneDNN's own layout. There is no gradient.

    Otherwise each call makes that copy, which for a few rows takes as long as the product.

    Args:
        weight: float32 [O, I].
        bias: float32 [O], or None.
        rows: about how many rows each call will have.
    """
    if weight.numel() <= _SMALL_WEIGHT:
        return partial(F.linear, weight=weight, bias=bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: product(x, packed, bias, "none", [], "")


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        _HAS_ONEDNN
        and host_can_read(x)
        and x.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    )


class _OneDnnLinear(torch.autograd.Function):
    """oneDNN's product, which has no gradient of its own, with the shapes of `linear`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        grad_rows = grad.reshape(-1, len(weight))
        input_rows = x.reshape(-1, x.shape[-1]).contiguous()
        return (
            linear(grad, weight.T) if needs_x else None,
            linear(grad_rows.T, input_rows.T) if needs_weight else None,
            grad_rows.sum(0) if needs_bias else None,
        )
