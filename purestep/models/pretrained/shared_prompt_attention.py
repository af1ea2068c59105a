"""Attention in which K answers read one copy of their prompt.

transformers calls `attend` in each layer, with all tokens of the batch as one sequence. A `layout` says
which token is which. Prompts are padded on the right, and positions are given explicitly.

Shapes: B prompts, K answers to each, P prompt tokens, T answer tokens, N packed tokens, A query heads,
G key/value heads, D width of a head.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from purestep.models.layers import Packing
from purestep.models.pretrained.key_value_cache import KeysAndValues, KeyValueCache
from purestep.utils.errors import require

_NAME = "purestep_shared_prompt"


class WholeAnswers(NamedTuple):
    """Each row of `packing`, [B, 1, P + K · T], is a prompt followed by its answers."""

    packing: Packing
    visible: Tensor  # bool [B, P]: False for the prompt's padding
    answers: int
    prompt_entries: dict[int, KeysAndValues] | None = None  # receives those of the prompt, by layer

    def mix(self, layer: int, attention: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Queries [B, A, P + K · T, D], and keys and values [B, G, P + K · T, D], to outputs like queries."""
        prompt, count = self.visible.shape[1], self.answers
        queries, keys, values = (x[:, :, :prompt] for x in tensors)
        if self.prompt_entries is not None:
            self.prompt_entries[layer] = keys, values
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
        mask = mask.repeat_interleave(count, 0).repeat(1, queries.shape[1] // keys.shape[1], 1)
        answered = _grouped(attention, own_queries.flatten(0, 1), keys, values, mask)
        return torch.cat([mixed, answered.unflatten(0, (-1, count)).transpose(1, 2).flatten(2, 3)], 2)


@dataclass(frozen=True)
class NextTokens:
    """`packing` is [B, 1, K]: the latest token of each answer."""

    packing: Packing
    visible: Tensor  # bool [B, K, S]: which of the cache's first S entries belong to each answer
    cache: KeyValueCache
    _masks: dict[tuple[int, torch.dtype], Tensor] = field(default_factory=dict)

    def mix(self, layer: int, attention: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Decoding is bound by memory, so all K queries read the cache in one pass, under a mask."""
        queries, keys, values = tensors
        keys, values = self.cache.write_latest(layer, keys, values, self.visible.shape[2])
        mask = self._additive_mask(queries.shape[1] // keys.shape[1], values.dtype)
        return _grouped(attention, queries, keys, values, mask)

    def _additive_mask(self, repeats: int, dtype: torch.dtype) -> Tensor:
        """Returns [B, repeats · K, S]. Given a boolean mask, torch would make this anew in each layer."""
        if (repeats, dtype) not in self._masks:
            mask = torch.full_like(self.visible, -math.inf, dtype=dtype).masked_fill_(self.visible, 0)
            self._masks[repeats, dtype] = mask.repeat(1, repeats, 1)
        return self._masks[repeats, dtype]


Layout = WholeAnswers | NextTokens


def _grouped(
    attention: Callable[..., Tensor], queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor
) -> Tensor:
    """The query heads of one key/value head count as further queries, so that no key is copied for them.

    So `mask` is [B, A / G · queries, keys].
    """
    folded = queries.reshape(len(queries), keys.shape[1], -1, queries.shape[3])
    return attention(folded, keys, values, mask[:, None]).reshape(*queries.shape[:3], -1)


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
