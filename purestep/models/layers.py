"""Attention, dropout, and the packing that keeps padding out of the matrix products.

Shapes: B images, K captions per image, T tokens, S keys, H width, A heads, N packed tokens.
Every mask is True for what counts, and False for padding.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from purestep.core.foreach_kernels import host_can_read


class Packing(NamedTuple):
    """A way to move between padded tensors [B, K, T, ...] and packed ones [N, ...], with little padding.

    On an accelerator every position is kept, because counting them would make the host wait.

    Attributes:
        shape: (B, K, T).
        positions: int64 [N], the indices of the kept positions in B · K · T. None keeps all.

    Example:
        >>> import torch
        >>> tokens = torch.tensor([[[5, 6, 7, 0], [8, 0, 0, 0]]])
        >>> packing = Packing.of(tokens != 0)
        >>> packing.pack(tokens)
        tensor([5, 6, 7, 8])
        >>> torch.equal(packing.unpack(packing.pack(tokens)), tokens)
        True
    """

    shape: torch.Size
    positions: Tensor | None

    @staticmethod
    def of(keep: Tensor) -> "Packing":
        """Returns a packing that has at least the positions where `keep`, bool [B, K, T], is True.

        The caller must ignore what is computed for the other positions.
        """
        if not host_can_read(keep):
            return Packing(keep.shape, None)
        # N is rounded up by at most about 6%, since oneDNN compiles a kernel for each new N.
        needed = int(keep.sum())
        multiple = max(4, (1 << needed.bit_length()) // 32)
        size = needed + -needed % multiple
        if size >= keep.numel():
            return Packing(keep.shape, None)
        return Packing(keep.shape, keep.flatten().argsort(descending=True, stable=True)[:size])

    def pack(self, padded: Tensor) -> Tensor:
        """Returns [N, ...] for `padded` [B, K, T, ...]."""
        flat = padded.flatten(0, 2)
        return flat if self.positions is None else flat.index_select(0, self.positions)

    def unpack(self, packed: Tensor) -> Tensor:
        """Returns [B, K, T, ...] for `packed` [N, ...], with 0 at the positions that were left out."""
        if self.positions is not None:
            blank = packed.new_zeros(self.shape.numel(), *packed.shape[1:])
            packed = blank.index_copy_(0, self.positions, packed)
        return packed.unflatten(0, self.shape)


def dropout(x: Tensor, rate: float) -> Tensor:
    """Returns `x` with a share `rate` of its elements set to 0, and the others scaled to keep the mean.

    On a CPU one 64-bit draw serves four elements, which rounds the rate to a multiple of 1/65536.
    """
    if not rate:
        return x
    if not host_can_read(x):
        return F.dropout(x, rate)
    dropped = round(rate * 65536)  # of the values that an int16 has
    bits = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    draws = bits.view(torch.int16)[: x.numel()].view(x.shape)
    return x * draws.ge_(dropped - 32768).to(x.dtype).mul_(65536 / (65536 - dropped))


def split_heads(x: Tensor, parts: int, heads: int) -> tuple[Tensor, ...]:
    """Cuts `x` [rows, T, `parts` · H] into `parts` tensors [rows, A, T, H / A], where A is `heads`."""
    return tuple(part.transpose(1, 2) for part in x.unflatten(-1, (parts, heads, -1)).unbind(2))


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, *, causal: bool, visible: Tensor | None, rate: float
) -> Tensor:
    """Returns scaled dot-product attention with the heads joined again, float [rows, T, H].

    Args:
        queries: float [rows, A, T, H / A].
        keys: float [rows, A, S, H / A].
        values: like `keys`.
        causal: whether a query sees only the keys up to its own position.
        visible: bool [rows, S], the keys that are seen. With None, all are.
        rate: the dropout on the attention's weights.
    """
    mask = None if visible is None else visible[:, None, None]
    is_cpu_autocast = queries.is_cpu and torch.is_autocast_enabled("cpu")
    if rate and (host_can_read(queries) or is_cpu_autocast):
        # With dropout torch has no fused CPU kernel either, and its fallback uses the slow dropout.
        # Under autocast, torch.func can't differentiate that fallback.
        scores = (queries / math.sqrt(queries.shape[-1])) @ keys.transpose(2, 3)
        if causal:
            scores = scores + scores.new_full(scores.shape[2:], -math.inf).triu(1)
        if mask is not None:
            scores = scores.masked_fill(~mask, -math.inf)
        mixed = dropout(scores.softmax(-1), rate) @ values
    else:
        mixed = F.scaled_dot_product_attention(queries, keys, values, mask, rate, is_causal=causal)
    return mixed.transpose(1, 2).flatten(2)


def attend_row_by_row(
    queries: Tensor, keys: Tensor, values: Tensor, lengths: list[int], *, causal: bool, rate: float
) -> Tensor:
    """Returns what `attend` does, but computes each row alone, which spares the memory for the padding.

    Args:
        queries: float [rows, A, T, H / A].
        keys: like `queries`.
        values: like `queries`.
        lengths: each row's number of tokens. The outputs after those are 0.
        causal: whether a query sees only the keys up to its own position.
        rate: the dropout on the attention's weights.
    """
    rows = []
    for length, *tensors in zip(lengths, queries.split(1), keys.split(1), values.split(1), strict=True):
        mixed = attend(*(x[:, :, :length] for x in tensors), causal=causal, visible=None, rate=rate)
        rows.append(F.pad(mixed, (0, 0, 0, queries.shape[2] - length)))
    return torch.cat(rows)
