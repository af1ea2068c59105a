"""Decodes a model like Llama on a CPU with a quarter of the operators that transformers' layers take.

Each layer's projections of one input are joined into one product, which also has the norm's gain and any LoRA
adapter in it. A probe must have shown that the model computes just this.

Shapes: N answers that are still being written, H width, A query heads, G key/value heads, D width of a head.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from purestep.models.linear import make_packed_linear
from purestep.models.pretrained.host_overhead import is_rms_norm
from purestep.models.pretrained.merged_weights import can_merge, keep_unless_lazy, merge_weight, pack_layer
from purestep.models.pretrained.shared_prompt_attention import Layout, attend_packed

_ATTENTION_PARTS = ("q_proj", "k_proj", "v_proj", "o_proj")
_MLP_PARTS = ("gate_proj", "up_proj", "down_proj", "act_fn")
_LAYER_PARTS = ("self_attn", "mlp", "input_layernorm", "post_attention_layernorm")
Product = Callable[[Tensor], Tensor]


def can_join_layers(decoder: Any) -> bool:
    """Returns whether a language model, the `decoder`, has the modules of Llama's and no others."""

    def has_only(module: Any, names: tuple[str, ...]) -> bool:
        return {name for name, _ in module.named_children()} == set(names)

    def is_like_llamas(layer: Any) -> bool:
        if not has_only(layer, _LAYER_PARTS):
            return False
        if not (has_only(layer.self_attn, _ATTENTION_PARTS) and has_only(layer.mlp, _MLP_PARTS)):
            return False
        projections = [
            *layer.self_attn.children(),
            layer.mlp.gate_proj,
            layer.mlp.up_proj,
            layer.mlp.down_proj,
        ]
        norms = [layer.input_layernorm, layer.post_attention_layernorm]
        return all(map(can_merge, projections)) and all(map(is_rms_norm, norms))

    has_parts = all(hasattr(decoder, name) for name in ("layers", "rotary_emb", "norm"))
    return has_parts and all(map(is_like_llamas, decoder.layers))


def join_layers(decoder: Any, rows: int) -> Callable[[Tensor, Tensor, Layout], Tensor]:
    """Returns a function that computes what the `decoder` does, from a copy of its present weights.

    Args:
        decoder: a language model for which `can_join_layers` holds.
        rows: about N.

    Returns:
        A function from embeddings, float32 [N, H], the model's `position_ids` and the layout of a decoding
        step, to the last layer, float32 [N, H]. It has no gradient.
    """
    layers = [keep_unless_lazy(layer, partial(_join_layer, layer, rows)) for layer in decoder.layers]

    def run_layers(x: Tensor, position_ids: Tensor, layout: Layout) -> Tensor:
        cos, sin = (table[0, :, None] for table in decoder.rotary_emb(x[None], position_ids))  # [N, 1, D]
        first_half, second_half = sin.chunk(2, -1)
        signed_sin = torch.cat([-first_half, second_half], -1)
        for index, run_layer in enumerate(layers):
            x = run_layer(x, cos, signed_sin, layout, index)
        return decoder.norm(x)

    return run_layers


def _join_layer(layer: Any, rows: int) -> Callable[[Tensor, Tensor, Tensor, Layout, int], Tensor]:
    attention, mlp = layer.self_attn, layer.mlp
    head_width = attention.head_dim
    query_heads = attention.q_proj.out_features // head_width
    key_heads = attention.k_proj.out_features // head_width
    projections = [attention.q_proj, attention.k_proj, attention.v_proj]
    queries_keys_values = _join_after_norm(layer.input_layernorm, projections, rows)
    attend = partial(F.scaled_dot_product_attention, scale=attention.scaling)
    output, down = pack_layer(attention.o_proj, rows), pack_layer(mlp.down_proj, rows)
    gate_and_up = _join_after_norm(layer.post_attention_layernorm, [mlp.gate_proj, mlp.up_proj], rows)
    activate = mlp.act_fn.forward

    def run_layer(x: Tensor, cos: Tensor, signed_sin: Tensor, layout: Layout, index: int) -> Tensor:
        heads = queries_keys_values(x).view(len(x), -1, head_width)  # [N, A + 2 G, D]
        turned, values = heads.split_with_sizes([query_heads + key_heads, key_heads], 1)
        turned = (turned * cos).addcmul_(turned.roll(head_width // 2, -1), signed_sin)
        queries, keys = turned.split_with_sizes([query_heads, key_heads], 1)
        attended = attend_packed(layout, index, attend, queries, keys, values)
        x = output(attended.flatten(1)).add_(x)
        gate, up = gate_and_up(x).chunk(2, -1)
        return down(activate(gate).mul_(up)).add_(x)

    return run_layer


def _join_after_norm(norm: Any, projections: list[Any], rows: int) -> Product:
    """Returns the function that applies an RMS norm, and then gives the projections' outputs side by side."""
    weight = torch.cat([merge_weight(projection) for projection in projections]).mul_(norm.weight)
    bias = None
    if any(projection.bias is not None for projection in projections):
        bias = torch.cat(
            [weight.new_zeros(x.out_features) if x.bias is None else x.bias for x in projections]
        )
    product = make_packed_linear(weight, bias, rows)
    width, epsilon = weight.shape[1], weight.new_tensor(norm.variance_epsilon)

    def normalize_and_project(x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        return product(x * epsilon.addcmul(length, length, value=1 / width).rsqrt_())

    return normalize_and_project
