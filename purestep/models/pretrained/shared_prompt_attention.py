"""Attention in which K answers read one copy of their prompt.

transformers calls `_attend_in_layer` in each layer, with all tokens of the batch as one sequence. A `Layout`
says which token is which. Prompts are padded on the right, and positions are given explicitly.

Shapes: B prompts, K answers to each, P prompt tokens, T answer tokens, S entries of the cache, N packed
tokens, A query heads, G key/value heads, D width of a head. A boolean mask is True for what is seen.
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

_NAME_IN_TRANSFORMERS = "purestep_shared_prompt"

# `F.scaled_dot_product_attention`, with a layer's dropout and scale.
Attention = Callable[..., Tensor]


class WholeAnswers(NamedTuple):
    """The layout in which each row is a prompt followed by all its answers. T may be 0.

    Attributes:
        packing: of the shape [B, 1, P + K · T].
        visible: bool [B, P], False for the prompts' padding.
        answers: K.
        prompt_entries: if given, it receives the prompts' keys and values by layer, for later decoding.
        mask: what `make_answer_mask` gives. It is needed unless T is 0.
    """

    packing: Packing
    visible: Tensor
    answers: int
    prompt_entries: dict[int, KeysAndValues] | None = None
    mask: Tensor | None = None

    def attend(
        self, layer: int, attention: Attention, queries: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        """Returns outputs in the shape of the queries. An answer sees its prompt and its own earlier tokens.

        Args:
            layer: the layer's index.
            attention: that layer's function.
            queries: float [B, A, P + K · T, D].
            keys: float [B, G, P + K · T, D].
            values: like `keys`.
        """
        prompt_length = self.visible.shape[1]
        count = self.answers
        repeats = queries.shape[1] // keys.shape[1]
        prompt_queries, prompt_keys, prompt_values = (
            x[:, :, :prompt_length] for x in (queries, keys, values)
        )
        if self.prompt_entries is not None:
            self.prompt_entries[layer] = prompt_keys, prompt_values
        prompt_outputs = attention(
            prompt_queries,
            prompt_keys.repeat_interleave(repeats, 1),
            prompt_values.repeat_interleave(repeats, 1),
            is_causal=True,
        )
        length = (self.packing.shape[2] - prompt_length) // count
        if not length:
            return prompt_outputs

        def split_answers(x: Tensor) -> Tensor:
            """[B, heads, P + K · T, D] to [B, K, heads, T, D]."""
            return x[:, :, prompt_length:].unflatten(2, (count, length)).transpose(1, 2)

        def prepend_prompt(of_prompts: Tensor, of_answers: Tensor) -> Tensor:
            """[B, G, P, D] and [B, K, G, T, D] to [B · K, G, P + T, D]."""
            return torch.cat([of_prompts[:, None].expand(-1, count, -1, -1, -1), of_answers], 3).flatten(0, 1)

        answer_queries, answer_keys, answer_values = map(split_answers, (queries, keys, values))
        all_keys = prepend_prompt(prompt_keys, answer_keys)
        all_values = prepend_prompt(prompt_values, answer_values)
        assert self.mask is not None
        mask = self.mask.to(values.dtype)
        if mask.shape[1] != repeats * length:  # This layer groups its heads otherwise than the config says.
            mask = mask[:, :length].repeat(1, repeats, 1)
        outputs = _attend_in_groups(attention, answer_queries.flatten(0, 1), all_keys, all_values, mask)
        return torch.cat([prompt_outputs, outputs.unflatten(0, (-1, count)).transpose(1, 2).flatten(2, 3)], 2)


def make_answer_mask(config: Any, visible: Tensor, answers: int, length: int, dtype: torch.dtype) -> Tensor:
    """Returns float [B · K, A / G · T, P + T]: 0 for what an answer's token sees, and otherwise -inf.

    All layers share it. Given a boolean mask, torch would keep one of these for each layer's backward pass.

    Args:
        config: the language model's, which gives A and G.
        visible: bool [B, P], False for the prompts' padding.
        answers: K.
        length: T.
        dtype: that in which the attention computes.
    """
    key_heads = getattr(config, "num_key_value_heads", None)
    repeats = config.num_attention_heads // key_heads if isinstance(key_heads, int) else 1
    causal = visible.new_ones(length, length).tril().expand(len(visible), -1, -1)
    is_seen = torch.cat([visible[:, None].expand(-1, length, -1), causal], 2)
    mask = torch.full_like(is_seen, -math.inf, dtype=dtype).masked_fill_(is_seen, 0)
    return mask.repeat_interleave(answers, 0).repeat(1, repeats, 1)


@dataclass(frozen=True)
class NextTokens:
    """The layout of one decoding step, which has the latest token of each answer.

    Attributes:
        packing: of the shape [B, 1, K].
        visible: bool [B, K, S], which of the cache's first S entries belong to each answer.
        cache: holds the prompts and the earlier tokens.
    """

    packing: Packing
    visible: Tensor
    cache: KeyValueCache
    _masks: dict[tuple[int, torch.dtype], Tensor] = field(default_factory=dict)

    def attend(
        self, layer: int, attention: Attention, queries: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        """Writes the keys and values to the cache, and returns outputs in the shape of the queries.

        Decoding is bound by memory, so all K queries read the cache in one pass, under a mask.

        Args:
            layer: the layer's index.
            attention: that layer's function.
            queries: float [B, A, K, D].
            keys: float [B, G, K, D].
            values: like `keys`.
        """
        keys, values = self.cache.write_latest(layer, keys, values, self.visible.shape[2])
        mask = self._get_additive_mask(queries.shape[1] // keys.shape[1], values.dtype)
        return _attend_in_groups(attention, queries, keys, values, mask)

    def _get_additive_mask(self, repeats: int, dtype: torch.dtype) -> Tensor:
        """Returns float [B, repeats · K, S]: 0 where an entry is seen, and -inf elsewhere.

        Given a boolean mask, torch would make this anew in each layer.
        """
        if (repeats, dtype) not in self._masks:
            mask = torch.full_like(self.visible, -math.inf, dtype=dtype).masked_fill_(self.visible, 0)
            self._masks[repeats, dtype] = mask.repeat(1, repeats, 1)
        return self._masks[repeats, dtype]


Layout = WholeAnswers | NextTokens


def _attend_in_groups(
    attention: Attention, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor
) -> Tensor:
    """Returns the attention of A query heads to G key/value heads, without copying any key.

    The query heads of one key/value head count as further queries. So the `mask` has the shape
    [rows, A / G · queries, keys].
    """
    folded = queries.reshape(len(queries), keys.shape[1], -1, queries.shape[3])
    return attention(folded, keys, values, mask[:, None]).reshape(*queries.shape[:3], -1)


def use_shared_prompt_attention_(config: Any) -> None:
    """Makes the language model with this `config` take a `layout`. Without one, it attends as before."""
    from transformers import AttentionInterface, AttentionMaskInterface

    require(
        config._attn_implementation in ("sdpa", _NAME_IN_TRANSFORMERS),
        "the model doesn't use torch's attention",
    )
    AttentionInterface.register(_NAME_IN_TRANSFORMERS, _attend_in_layer)
    AttentionMaskInterface.register(_NAME_IN_TRANSFORMERS, AttentionMaskInterface()["sdpa"])
    config._attn_implementation = _NAME_IN_TRANSFORMERS


def _attend_in_layer(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Returns outputs, float [1, N, A, D], for queries [1, A, N, D], and keys and values [1, G, N, D].

    The signature is that of transformers' attention functions, whose second result is the weights.
    """
    layout: Layout | None = options.get("layout")
    if layout is None:
        from transformers import AttentionInterface

        return AttentionInterface()["sdpa"](module, queries, keys, values, attention_mask, **options)
    attention = partial(
        F.scaled_dot_product_attention, dropout_p=options.get("dropout", 0.0), scale=options.get("scaling")
    )
    by_token = (x[0].transpose(0, 1) for x in (queries, keys, values))
    return attend_packed(layout, module.layer_idx, attention, *by_token)[None], None


def attend_packed(layout: Layout, layer: int, attention: Attention, *queries_keys_values: Tensor) -> Tensor:
    """Returns `layout.attend` of the `layer` with its `attention`, for packed tokens, as float [N, A, D].

    The `queries_keys_values` are float [N, A, D], and twice [N, G, D].
    """
    packing = layout.packing
    padded = (packing.unpack(x)[:, 0].transpose(1, 2) for x in queries_keys_values)
    return packing.pack(layout.attend(layer, attention, *padded).transpose(1, 2)[:, None])
