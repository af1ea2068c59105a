"""Attention in which K answers read one copy of their prompt.

transformers calls `attend` in each layer, with all tokens of the batch as one sequence. A `layout` says
which token is which. Prompts are padded on the right, and positions are given explicitly.

Shapes: B prompts, K answers to each, P prompt tokens, T answer tokens, N packed tokens, A query heads,
G key/value heads, D width of a head.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from purestep.base.errors import require
from purestep.models.layers import Packing

_NAME = "purestep_shared_prompt"


@dataclass
class KeyValueCache:
    """For each layer, keys and values [B, G, P + T · K, D]: the prompt, then each position's K tokens."""

    size: int
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def extended(self, layer: int, start: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Writes keys and values [B, G, new, D] at `start`, and returns all up to their end."""
        if layer not in self.layers:
            shape = (*keys.shape[:2], self.size)
            self.layers[layer] = (
                values.new_empty(*shape, keys.shape[3]),
                values.new_empty(*shape, values.shape[3]),
            )
        all_keys, all_values = (x[:, :, : start + keys.shape[2]] for x in self.layers[layer])
        all_keys[:, :, start:], all_values[:, :, start:] = keys, values
        return all_keys, all_values


class WholeAnswers(NamedTuple):
    """Each row of `packing`, [B, 1, P + K · T], is a prompt followed by its answers."""

    packing: Packing
    visible: Tensor  # bool [B, P]: False for the prompt's padding
    answers: int
    cache: KeyValueCache | None = None  # receives the prompt

    def mix(self, layer: int, attention: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Queries [B, A, P + K · T, D], and keys and values [B, G, P + K · T, D], to outputs like queries."""
        prompt, count = self.visible.shape[1], self.answers
        queries, keys, values = (x[:, :, :prompt] for x in tensors)
        if self.cache:
            self.cache.extended(layer, 0, keys, values)
        repeated = (x.repeat_interleave(queries.shape[1] // x.shape[1], 1) for x in (keys, values))
        mixed = attention(queries, *repeated, is_causal=True)
        if not (length := (self.packing.shape[2] - prompt) // count):
            return mixed

        own_queries, *own = (x[:, :, prompt:].unflatten(2, (count, length)).transpose(1, 2) for x in tensors)
        keys, values = (
            torch.cat([shared[:, None].expand(-1, count, -1, -1, -1), x], 3).flatten(0, 1)
            for shared, x in zip((keys, values), own, strict=True)
        )
        causal = self.visible.new_ones(length, length).tril().expand(len(self.visible), -1, -1)
        mask = torch.cat([self.visible[:, None].expand(-1, length, -1), causal], 2)
        answered = _grouped(
            attention, own_queries.flatten(0, 1), keys, values, mask.repeat_interleave(count, 0)
        )
        return torch.cat([mixed, answered.unflatten(0, (-1, count)).transpose(1, 2).flatten(2, 3)], 2)


class NextTokens(NamedTuple):
    """`packing` is [B, 1, K]: the token at one `position` of each answer."""

    packing: Packing
    visible: Tensor  # bool [B, K, P + T · K]: the entries of the cache that belong to each answer
    prompt: int
    position: int
    cache: KeyValueCache

    def mix(self, layer: int, attention: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Decoding is bound by memory, so all K queries read the cache in one pass, under a mask."""
        queries, keys, values = tensors
        keys, values = self.cache.extended(
            layer, self.prompt + self.position * queries.shape[2], keys, values
        )
        return _grouped(attention, queries, keys, values, self.visible[:, :, : keys.shape[2]])


Layout = WholeAnswers | NextTokens


def _grouped(
    attention: Callable[..., Tensor], queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor
) -> Tensor:
    """The query heads of one key/value head count as further queries, so that no key is copied for them."""
    repeats = queries.shape[1] // keys.shape[1]
    folded = queries.reshape(len(queries), keys.shape[1], -1, queries.shape[3])
    return attention(folded, keys, values, mask.repeat(1, repeats, 1)[:, None]).reshape(
        *queries.shape[:3], -1
    )


def switch_on_(config: Any) -> None:
    """Makes a language model call `attend`. Calls without a layout get the attention that it had."""
    from transformers import AttentionInterface, AttentionMaskInterface

    require(config._attn_implementation in ("sdpa", _NAME), "the model doesn't use torch's attention")
    AttentionInterface.register(_NAME, attend)
    AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])
    config._attn_implementation = _NAME


def attend(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Queries [1, A, N, D], and keys and values [1, G, N, D], to outputs [1, N, A, D]."""
    layout: Layout | None = options.get("layout")
    if layout is None:
        from transformers import AttentionInterface

        return AttentionInterface()["sdpa"](module, queries, keys, values, attention_mask, **options)
    attention = partial(
        F.scaled_dot_product_attention, dropout_p=options.get("dropout", 0.0), scale=options.get("scaling")
    )
    packing = layout.packing
    padded = (packing.unpack(x[0].transpose(0, 1))[:, 0].transpose(1, 2) for x in (queries, keys, values))
    mixed = layout.mix(module.layer_idx, attention, *padded)
    return packing.pack(mixed.transpose(1, 2)[:, None])[None], None
