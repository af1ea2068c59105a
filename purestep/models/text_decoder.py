"""VirTex's text decoder. Its layers hold the same parameters as `nn.TransformerDecoderLayer`.

Shapes: B images, K captions per image, T tokens, R regions, D feature width, H width, A heads,
V vocabulary, N packed tokens. Every mask is True for what counts, and False for padding. Token 0 is padding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from purestep.core.foreach_kernels import host_can_read
from purestep.models.layers import Packing, attend, attend_row_by_row, dropout, split_heads
from purestep.models.linear import Linear, linear
from purestep.utils.errors import require, require_int

# Past this many tokens, one long caption would make a CPU hold its square for each caption in the batch.
_LONGEST_PADDED_ATTENTION = 256


@dataclass(frozen=True)
class Decoder:
    """The sizes of the Transformer that writes captions.

    Attributes:
        layers: the number of Transformer layers.
        width: the width of the embeddings and of each layer.
        heads: the number of attention heads, which must divide `width`.
        mlp_width: the hidden width of each layer's MLP. None means 4 · `width`.
        dropout: the rate on the embeddings, and within the layers.
        feature_dropout: the rate on the image's features, before they are projected.
        pre_norm: whether each LayerNorm stands before its block, and not after the residual sum.
        init_std: the standard deviation of the first matrices. A narrow decoder learns sooner with more.

    Example:
        >>> from purestep.tasks.catalogue import Decoder
        >>> sizes = Decoder(layers=2, width=256, heads=4, pre_norm=True)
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
    """The images as one layer attends to them. All of an image's captions share its entries.

    Attributes:
        keys: float [B, A, R, H / A].
        values: like `keys`.
        visible: bool [B, R], or None if there is no padding.
    """

    keys: Tensor
    values: Tensor
    visible: Tensor | None


class Cache:
    """One layer's keys and values for the tokens decoded so far, with room for `capacity` tokens.

    Attributes:
        length: the number of tokens that it holds.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self._tensors: list[Tensor] = []  # for the keys and for the values

    def extend(self, keys: Tensor, values: Tensor) -> list[Tensor]:
        """Appends one token's `keys` and `values`, and returns those of all tokens so far.

        It takes float [B · K, A, 1, H / A] each, and returns float [B · K, A, T, H / A] each.
        """
        latest = (keys, values)
        if not self._tensors:
            self._tensors = [x.new_empty(*x.shape[:2], self.capacity, x.shape[3]) for x in latest]
        for tensor, entries in zip(self._tensors, latest, strict=True):
            tensor[:, :, self.length] = entries[:, :, 0]
        self.length += 1
        return [tensor[:, :, : self.length] for tensor in self._tensors]

    def reorder(self, rows: Tensor) -> None:
        """Gives each caption the entries of the caption that `rows`, int64 [B · K], names for it."""
        for tensor in self._tensors:
            tensor[:, :, : self.length] = tensor[:, :, : self.length].index_select(0, rows)


class _Attention(nn.Module):
    """The weights of an `nn.MultiheadAttention`, under its names."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.in_proj_weight = nn.Parameter(torch.empty(3 * width, width))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = Linear(width, width)

    def project(self, x: Tensor, rows: slice) -> Tensor:
        """Multiplies `x` [..., H] by some `rows` of the matrix that stacks queries, keys and values."""
        return linear(x, self.in_proj_weight[rows], self.in_proj_bias[rows])


class _Layer(nn.Module):
    """A Transformer layer: attention to the caption's words, attention to the image, and an MLP."""

    def __init__(self, config: Decoder) -> None:
        super().__init__()
        self.config = config
        width = config.width
        mlp_width = config.mlp_width or 4 * width
        self.self_attn = _Attention(width)
        self.multihead_attn = _Attention(width)
        self.linear1 = Linear(width, mlp_width)
        self.linear2 = Linear(mlp_width, width)
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.norm3 = nn.LayerNorm(width)

    def precompute_cross_attention(self, regions: Tensor, visible: Tensor | None) -> Memory:
        """Returns the keys and values of `regions`, float [B, R, H], with their mask `visible` [B, R]."""
        projected = self.multihead_attn.project(regions, slice(self.config.width, None))
        keys, values = split_heads(projected, 2, self.config.heads)
        return Memory(keys, values, visible)

    def forward(
        self,
        x: Tensor,
        packing: Packing,
        memory: Memory,
        cache: Cache | None,
        visible_words: Tensor | None,
        lengths: list[int] | None,
    ) -> Tensor:
        """Returns the layer's outputs, float [N, H].

        Args:
            x: float [N, H].
            packing: where those N tokens lie in [B, K, T].
            memory: this layer's view of the images.
            cache: the earlier tokens while decoding, when T is 1.
            visible_words: bool [B · K, T], the words that every token sees. With None it sees earlier ones.
            lengths: the length of each of the B · K captions, if each is to attend on its own.
        """
        heads = self.config.heads
        rate = self.config.dropout if self.training else 0.0

        def attend_to_words(x: Tensor) -> Tensor:
            projected = linear(x, self.self_attn.in_proj_weight, self.self_attn.in_proj_bias)
            queries, keys, values = split_heads(packing.unpack(projected).flatten(0, 1), 3, heads)
            if cache is not None:
                keys, values = cache.extend(keys, values)
            causal = cache is None and visible_words is None
            if lengths:
                mixed = attend_row_by_row(queries, keys, values, lengths, causal=causal, rate=rate)
            else:
                mixed = attend(queries, keys, values, causal=causal, visible=visible_words, rate=rate)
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

        def add_residual(x: Tensor, norm: nn.Module, block: Callable[[Tensor], Tensor]) -> Tensor:
            if self.config.pre_norm:
                return x + dropout(block(norm(x)), rate)
            return norm(x + dropout(block(x), rate))

        x = add_residual(x, self.norm1, attend_to_words)
        x = add_residual(x, self.norm2, attend_to_image)
        return add_residual(x, self.norm3, feed_forward)


class TextDecoder(nn.Module):
    """A Transformer that reads image features, and predicts each next token of their captions.

    Its output matrix is its table of word embeddings.

    Args:
        config: its sizes.
        feature_width: D.
        vocabulary: V.
        positions: the most tokens that a caption may have.

    Example:
        >>> import torch
        >>> decoder = TextDecoder(Decoder(width=16, heads=2), feature_width=5, vocabulary=10, positions=8)
        >>> memories = decoder.precompute_cross_attention(torch.randn(1, 4, 5))
        >>> inputs, targets = torch.tensor([[[1, 7, 0]]]), torch.tensor([[[7, 2, 0]]])
        >>> decoder.negative_log_likelihood(memories, inputs, targets, targets != 0) > 0
        tensor([[[ True,  True, False]]])
    """

    def __init__(self, config: Decoder, feature_width: int, vocabulary: int, positions: int) -> None:
        super().__init__()
        self.config = config
        self.max_length = positions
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
        """Returns each layer's view of the `features`, float [B, R, D], whose mask is `visible` [B, R]."""
        rate = self.config.feature_dropout if self.training else 0.0
        regions = self.visual_projection(dropout(features, rate))
        return [layer.precompute_cross_attention(regions, visible) for layer in self.layers]  # type: ignore[operator]

    def forward(
        self,
        tokens: Tensor,
        packing: Packing,
        memories: list[Memory],
        caches: list[Cache] | None = None,
        both_ways: bool = False,
    ) -> Tensor:
        """Returns the last layer's outputs, float [N, H].

        Args:
            tokens: int64 [B, K, T].
            packing: chooses the N positions that are computed.
            memories: what `precompute_cross_attention` has returned for the images.
            caches: one for each layer, while decoding. T is then 1, and follows the cached tokens.
            both_ways: whether a token sees its whole caption, and not only the tokens up to itself.
        """
        visible_words = tokens.flatten(0, 1) != 0 if both_ways else None
        lengths = None
        if tokens.shape[2] > _LONGEST_PADDED_ATTENTION and host_can_read(tokens):
            lengths = [int(count) for count in (tokens != 0).sum(2).flatten()]
        first = caches[0].length if caches else 0
        positions = torch.arange(first, first + tokens.shape[2], device=tokens.device).expand_as(tokens)
        x = self.embedding_norm(self.words(packing.pack(tokens)) + self.positions(packing.pack(positions)))
        x = dropout(x, self.config.dropout if self.training else 0.0)
        for index, layer in enumerate(self.layers):
            x = layer(x, packing, memories[index], caches[index] if caches else None, visible_words, lengths)
        return self.final_norm(x)

    def logits(self, outputs: Tensor, offsets: Tensor | None = None) -> Tensor:
        """Returns the logits of the next tokens, float [N, V].

        Args:
            outputs: those of `forward`, float [N, H].
            offsets: float [V], which is added to the logits. So -inf forbids a token.
        """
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
        """Returns -ln p(target | the inputs up to there), float32 [B, K, T], and 0 where not `scored`.

        Args:
            memories: what `precompute_cross_attention` has returned for the images.
            inputs: int64 [B, K, T].
            targets: int64 [B, K, T].
            scored: bool [B, K, T]. In each caption, the scored positions must come first.
            offsets: as for `logits`.
            temperature: divides the logits.
        """
        packing = Packing.of(scored)
        logits = self.logits(self(inputs, packing, memories), offsets).float()
        if temperature != 1:
            logits = logits / temperature
        targets = packing.pack(targets.masked_fill(~scored, -1))
        return packing.unpack(F.cross_entropy(logits, targets, reduction="none", ignore_index=-1))
