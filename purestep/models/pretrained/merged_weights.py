"""Lets a CPU decode from a copy of the weights that has the adapter merged in, and is laid out for speed."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor, nn

from purestep.core.adapters import find_language_model
from purestep.core.lazy_tensors import is_lazy, materialize
from purestep.models.linear import DecodingLinear, can_pack_weight, make_packed_linear
from purestep.models.pretrained.host_overhead import replace_forwards
from purestep.models.pretrained.lora_layers import is_plain_lora

# The copy takes as long as it saves on about 7 tokens, so short answers do without it.
_TOKENS_BEFORE_MERGING = 4
_FEWEST_TOKENS_LEFT = 12
# This limit is fixed, since the bits mustn't depend on how much memory is free.
_MOST_COPIED_WEIGHTS = 10**9


def choose_merging_position(model: Any, length: int) -> int | None:
    """Returns the position from which the `model` decodes answers of up to this `length` from merged weights.

    It is None for short answers, for a large model, on a GPU, and in another precision than float32.
    """
    if length < _TOKENS_BEFORE_MERGING + _FEWEST_TOKENS_LEFT:
        return None
    params = list(find_language_model(model).parameters())
    if not all(map(can_pack_weight, params)) or sum(map(Tensor.numel, params)) > _MOST_COPIED_WEIGHTS:
        return None
    return _TOKENS_BEFORE_MERGING


def can_merge(layer: Any) -> bool:
    """Returns whether `merge_weight` stands for all that the `layer` computes."""
    base = layer.base_layer if is_plain_lora(layer) else layer
    return type(base) is DecodingLinear and not base._forward_hooks  # A bottleneck adapter is such a hook.


def merge_weight(layer: Any) -> Tensor:
    """Returns a linear `layer`'s weight, float32 [outputs, inputs], with any LoRA adapter added.

    That rounds differently than the layer does, which the metric "sampler_gap" shows.
    """
    if not is_plain_lora(layer):
        return materialize(layer.weight)
    up, down = layer.lora_B["default"].weight, layer.lora_A["default"].weight
    return layer.weight.addmm(up, down, alpha=layer.scaling["default"])


def pack_layer(layer: Any, rows: int) -> Callable[[Tensor], Tensor]:
    """Returns the product of a linear `layer` for about so many `rows`, from a copy of its `merge_weight`."""
    return make_packed_linear(merge_weight(layer), materialize(layer.bias), rows)


def keep_unless_lazy(layer: nn.Module, build: Callable[[], Callable[..., Tensor]]) -> Callable[..., Tensor]:
    """Returns the function that `build` makes from a copy of the `layer`'s weights.

    With fsdp those copies would add up to the whole model, so it is built anew for each call. That is slow,
    but has the same bits.
    """
    if any(map(is_lazy, layer.parameters())):
        return lambda *arguments: build()(*arguments)
    return build()


def use_merged_weights(modules: Iterable[Any], rows: int) -> AbstractContextManager[None]:
    """Returns a block in which the linear layers among some `modules` compute from a copy of their weights.

    It is for decoding: without gradients, in eval mode, and while the weights stay as they are. About so many
    `rows` are written at once.
    """
    layers = [layer for layer in dict.fromkeys(modules) if can_merge(layer)]
    bases = {layer.base_layer for layer in layers if is_plain_lora(layer)}
    forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {
        layer: keep_unless_lazy(layer, partial(pack_layer, layer, rows))
        for layer in layers
        if layer not in bases
    }
    return replace_forwards(forwards)
