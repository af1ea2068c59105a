"""Attention, dropout, and the packing that keeps padding out of the matrix products.

Shapes: B images, K captions per image, T tokens, R regions, H width, A heads, N packed tokens.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from purestep.core.trees import host_can_read


class Packing(NamedTuple):
    """Moves between [B, K, T, ...] and [N, ...], where N leaves out most of the padding.

    On an accelerator every position is kept, because counting them would make the host wait.
    """

    shape: torch.Size
    positions: Tensor | None

    @staticmethod
    def of(keep: Tensor) -> "Packing":
        """`keep` is bool [B, K, T]. What is computed for the other positions must be ignored."""
        if not host_can_read(keep):
            return Packing(keep.shape, None)
        # A few more positions are kept than needed, since oneDNN compiles a kernel for each new N.
        needed = int(keep.sum())
        size = needed + -needed % max(4, 1 << needed.bit_length() >> 5)
        if size >= keep.numel():
            return Packing(keep.shape, None)
        return Packing(keep.shape, keep.flatten().argsort(descending=True, stable=True)[:size])

    def pack(self, padded: Tensor) -> Tensor:
        flat = padded.flatten(0, 2)
        return flat if self.positions is None else flat.index_select(0, self.positions)

    def unpack(self, packed: Tensor) -> Tensor:
        """The positions that were left out are filled with 0."""
        if self.positions is not None:
            blank = packed.new_zeros(self.shape.numel(), *packed.shape[1:])
            packed = blank.index_copy_(0, self.positions, packed)
        return packed.unflatten(0, self.shape)


def dropout(x: Tensor, rate: float) -> Tensor:
    """Dropout. On a CPU one 64-bit draw serves four elements, which rounds `rate` to 1/65536."""
    if not rate:
        return x
    if not host_can_read(x):
        return F.dropout(x, rate)
    dropped = round(rate * 65536)
    bits = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    draws = bits.view(torch.int16)[: x.numel()].view(x.shape)
    return x * draws.ge_(dropped - 32768).to(x.dtype).mul_(65536 / (65536 - dropped))


def split_heads(x: Tensor, parts: int, heads: int) -> tuple[Tensor, ...]:
    """[rows, T, parts · H] to `parts` tensors [rows, A, T, H / A]."""
    return tuple(part.transpose(1, 2) for part in x.unflatten(-1, (parts, heads, -1)).unbind(2))


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, *, causal: bool, visible: Tensor | None, rate: float
) -> Tensor:
    """[rows, A, T, H / A] each, to [rows, T, H]. `visible` is bool [rows, keys], True where seen."""
    mask = None if visible is None else visible[:, None, None]
    if rate and host_can_read(queries):
        # With dropout torch has no fused CPU kernel either, and its fallback uses the slow dropout.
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
    """Attends within the first `lengths` tokens of each row, which spares the memory for the padding."""
    rows = []
    for length, *row in zip(lengths, queries.split(1), keys.split(1), values.split(1), strict=True):
        mixed = attend(*(x[:, :, :length] for x in row), causal=causal, visible=None, rate=rate)
        rows.append(F.pad(mixed, (0, 0, 0, queries.shape[2] - length)))
    return torch.cat(rows)
