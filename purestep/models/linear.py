"""`F.linear`, on the faster of torch's two CPU libraries.

torch multiplies float32 matrices with MKL, which leaves AVX-512 unused on AMD processors. oneDNN,
which torch uses for convolutions, doesn't, and is about twice as fast there. On Intel's, MKL is faster,
except for the few rows of a decoding step.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from purestep.core.trees import host_can_read


def _is_amd() -> bool:
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        return "AuthenticAMD" in file.read(1000)
    return False


_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_PREFERS_ONEDNN = _HAS_ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512" and _is_amd()
# Below this many multiplications, the cost of the call outweighs the gain.
_WORTHWHILE = 1 << 23
# For these numbers of rows MKL takes up to twice as long. With a small weight, the call costs more than that.
_FEW_ROWS, _SMALL_WEIGHT = range(4, 64), 1 << 16


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x [..., I] times weight [O, I], plus bias [O]."""
    if not (_PREFERS_ONEDNN and _suits_onednn(x, weight) and x.numel() * len(weight) >= _WORTHWHILE):
        return F.linear(x, weight, bias)
    if not torch.is_grad_enabled():
        return _OneDnnLinear.forward(x, weight, bias)
    return _OneDnnLinear.apply(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class DecodingLinear(nn.Linear):
    """For a large model that generates text a token at a time."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if (
            not torch.is_grad_enabled()
            and weight.numel() > _SMALL_WEIGHT
            and _suits_onednn(input, weight)
            and input.numel() // self.in_features in _FEW_ROWS
        ):
            return _OneDnnLinear.forward(input, weight, self.bias)
        return F.linear(input, weight, self.bias)


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        _HAS_ONEDNN
        and host_can_read(x)
        and x.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    )


class _OneDnnLinear(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (needs_x, needs_weight, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
        rows, inputs = grad.reshape(-1, len(weight)), x.reshape(-1, x.shape[-1]).contiguous()
        return (
            linear(grad, weight.T) if needs_x else None,
            linear(rows.T, inputs.T) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )
