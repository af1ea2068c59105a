"""VirTex's text decoder. Its layers hold the same parameters as `nn.TransformerDecoderLayer`.

Shapes: B images, K captions per image, T tokens, R regions, D feature width, H width, A heads,
V vocabulary, N packed tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from purestep.core.trees import host_can_read
from purestep.models.layers import Packing, attend, attend_row_by_row, dropout, split_heads
from purestep.models.linear import Linear, linear
from purestep.utils.errors import require, require_int

# Past this many tokens, one long caption would make a CPU hold its square for each caption in the batch.
_LONGEST_PADDED_ATTENTION = 256


@dataclass(frozen=True)
class Decoder:
    """The decoder's sizes.

    `mlp_width` defaults to 4 · `width`. A narrow one learns sooner with a larger `init_std`.
    """

    layers: int = 1
    width: int = 1024
    heads: int = 16
    mlp_width: int | None = None
    dropout: float = 0.1
    feature_dropout: float = 0.0
    pre_norm: bool = False
    init_std: float = 0.02

    def __post_init__(self) -> None:
        for name in ("layers", "width", "heads"):
            require_int(f"Decoder.{name}", getattr(self, name))
        require(
            self.width % self.heads == 0,
            f"Decoder.heads ({self.heads}) must divide its width ({self.width}).",
        )
        for name in ("dropout", "feature_dropout"):
            require(0 <= getattr(self, name) < 1, f"Decoder.{name} must be from 0 to below 1.")


class Memory(NamedTuple):
    """An image as one layer attends to it. All of the image's captions share it."""

    keys: Tensor  # [B, A, R, H / A]
    values: Tensor
    visible: Tensor | None  # bool [B, R], False for padding


class Cache:
    """One layer's keys and values [B · K, A, T, H / A] for the tokens decoded so far."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self._stored: list[Tensor] = []

    def extend(self, *latest: Tensor) -> list[Tensor]:
        """Appends one token's keys and values, and returns all of them."""
        if not self._stored:
            self._stored = [new.new_empty(*new.shape[:2], self.capacity, new.shape[3]) for new in latest]
        for stored, new in zip(self._stored, latest, strict=True):
            stored[:, :, self.length] = new[:, :, 0]
        self.length += 1
        return [stored[:, :, : self.length] for stored in self._stored]

    def reorder(self, rows: Tensor) -> None:
        for stored in self._stored:
            stored[:, :, : self.length] = stored[:, :, : self.length].index_select(0, rows)


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.in_proj_weight = nn.Parameter(torch.empty(3 * width, width))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = Linear(width, width)

    def project(self, x: Tensor, rows: slice) -> Tensor:
        return linear(x, self.in_proj_weight[rows], self.in_proj_bias[rows])


class _Layer(nn.Module):
    def __init__(self, config: Decoder) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.self_attn, self.multihead_attn = _Attention(width), _Attention(width)
        self.linear1 = Linear(width, config.mlp_width or 4 * width)
        self.linear2 = Linear(config.mlp_width or 4 * width, width)
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(width) for _ in range(3))

    def precompute_cross_attention(self, regions: Tensor, visible: Tensor | None) -> Memory:
        projected = self.multihead_attn.project(regions, slice(self.config.width, None))
        keys, values = split_heads(projected, 2, self.config.heads)
        return Memory(keys, values, visible)

    def forward(
        self,
        x: Tensor,
        packing: Packing,
        memory: Memory,
        cache: Cache | None,
        words: Tensor | None,
        lengths: list[int] | None,
    ) -> Tensor:
        """[N, H] to [N, H]. With `words`, bool [B · K, T], a token sees those instead of the earlier ones.

        With the captions' `lengths`, each attends on its own.
        """
        heads, rate = self.config.heads, self.config.dropout if self.training else 0.0

        def attend_to_words(x: Tensor) -> Tensor:
            projected = linear(x, self.self_attn.in_proj_weight, self.self_attn.in_proj_bias)
            queries, keys, values = split_heads(packing.unpack(projected).flatten(0, 1), 3, heads)
            if cache is not None:
                keys, values = cache.extend(keys, values)
            causal = cache is None and words is None
            if lengths:
                mixed = attend_row_by_row(queries, keys, values, lengths, causal=causal, rate=rate)
            else:
                mixed = attend(queries, keys, values, causal=causal, visible=words, rate=rate)
            return self.self_attn.out_proj(packing.pack(mixed.unflatten(0, packing.shape[:2])))

        def attend_to_image(x: Tensor) -> Tensor:
            # An image's K captions form one long row of queries, so its keys are never repeated.
            projected = self.multihead_attn.project(x, slice(self.config.width))
            (queries,) = split_heads(packing.unpack(projected).flatten(1, 2), 1, heads)
            mixed = attend(
                queries, memory.keys, memory.values, causal=False, visible=memory.visible, rate=rate
            )
            return self.multihead_attn.out_proj(packing.pack(mixed.unflatten(1, packing.shape[1:])))

        def feed_forward(x: Tensor) -> Tensor:
            return self.linear2(dropout(F.gelu(self.linear1(x)), rate))

        def residual(x: Tensor, norm: nn.Module, block: Callable[[Tensor], Tensor]) -> Tensor:
            if self.config.pre_norm:
                return x + dropout(block(norm(x)), rate)
            return norm(x + dropout(block(x), rate))

        x = residual(x, self.norm1, attend_to_words)
        x = residual(x, self.norm2, attend_to_image)
        return residual(x, self.norm3, feed_forward)


class TextDecoder(nn.Module):
    """Projects image features, and predicts each next token. The output matrix is the word table."""

    def __init__(self, config: Decoder, feature_width: int, vocabulary: int, positions: int) -> None:
        super().__init__()
        self.config, self.max_length = config, positions
        self.visual_projection = Linear(feature_width, config.width)
        self.words = nn.Embedding(vocabulary, config.width)
        self.positions = nn.Embedding(positions, config.width)
        self.embedding_norm = nn.LayerNorm(config.width, eps=1e-8)
        self.layers = nn.ModuleList(_Layer(config) for _ in range(config.layers))
        self.final_norm = nn.LayerNorm(config.width) if config.pre_norm else nn.Identity()
        self.output_bias = nn.Parameter(torch.zeros(vocabulary))
        for name, param in self.named_parameters():
            if param.ndim == 2:
                nn.init.normal_(param, std=config.init_std)
            elif name.endswith("bias"):
                nn.init.zeros_(param)

    def precompute_cross_attention(self, features: Tensor, visible: Tensor | None = None) -> list[Memory]:
        """Each layer's view of features [B, R, D]. `visible` is bool [B, R], False for padding."""
        regions = self.visual_projection(dropout(features, self.config.feature_dropout * self.training))
        return [layer.precompute_cross_attention(regions, visible) for layer in self.layers]  # type: ignore[operator]

    def forward(
        self,
        tokens: Tensor,
        packing: Packing,
        memories: list[Memory],
        caches: list[Cache] | None = None,
        both_ways: bool = False,
    ) -> Tensor:
        """Tokens [B, K, T] to outputs [N, H]. With `caches`, T is 1 and follows the cached tokens.

        To read `both_ways` is to see all tokens that aren't 0, which is padding.
        """
        words = tokens.flatten(0, 1) != 0 if both_ways else None
        lengths = None
        if tokens.shape[2] > _LONGEST_PADDED_ATTENTION and host_can_read(tokens):
            lengths = [int(count) for count in (tokens != 0).sum(2).flatten()]
        first = caches[0].length if caches else 0
        positions = torch.arange(first, first + tokens.shape[2], device=tokens.device).expand_as(tokens)
        x = self.embedding_norm(self.words(packing.pack(tokens)) + self.positions(packing.pack(positions)))
        x = dropout(x, self.config.dropout * self.training)
        for index, layer in enumerate(self.layers):
            x = layer(x, packing, memories[index], caches[index] if caches else None, words, lengths)
        return self.final_norm(x)

    def logits(self, outputs: Tensor, offsets: Tensor | None = None) -> Tensor:
        """[N, H] to [N, V]. `offsets` [V] are added, so that -inf forbids a token."""
        bias = self.output_bias if offsets is None else self.output_bias + offsets
        return linear(outputs, self.words.weight, bias)

    def negative_log_likelihood(
        self,
        memories: list[Memory],
        inputs: Tensor,
        targets: Tensor,
        scored: Tensor,
        offsets: Tensor | None = None,
        temperature: float = 1.0,
    ) -> Tensor:
        """-ln p(target | inputs up to there) where `scored`, else 0. All are [B, K, T].

        In each caption, the scored positions must come first.
        """
        packing = Packing.of(scored)
        logits = self.logits(self(inputs, packing, memories), offsets).float()
        if temperature != 1:
            logits = logits / temperature
        targets = packing.pack(targets.masked_fill(~scored, -1))
        return packing.unpack(F.cross_entropy(logits, targets, reduction="none", ignore_index=-1))
