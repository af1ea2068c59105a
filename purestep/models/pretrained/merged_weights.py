"""Lets a CPU decode from a copy of the weights that has the adapter merged in, and is laid out for speed."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from purestep.core.adapters import find_language_model
from purestep.models.linear import DecodingLinear, can_pack_weight, make_packed_linear
from purestep.models.pretrained.host_overhead import replace_forwards
from purestep.models.pretrained.lora_layers import is_plain_lora

# The copy takes as long as it saves on about 7 tokens, so short answers do without it.
_TOKENS_BEFORE_MERGING = 4
_FEWEST_TOKENS_LEFT = 12
# This limit is fixed, since the bits mustn't depend on how much memory is free.
_MOST_COPIED_WEIGHTS = 10**9


def is_time_to_merge(position: int, length: int) -> bool:
    """Returns whether to enter `use_merged_weights` at this `position` of answers of up to this `length`."""
    return position == _TOKENS_BEFORE_MERGING and length - position >= _FEWEST_TOKENS_LEFT


def use_merged_weights(model: Any, rows: int) -> AbstractContextManager[None]:
    """Returns a block in which the language model's linear layers compute from a copy of their weights.

    It is for decoding: without gradients, in eval mode, and while the weights stay as they are. It changes
    nothing on a GPU, in another precision than float32, or for a large model. Merging rounds differently,
    which the metric "sampler_gap" shows.

    Args:
        model: a model that `prepare_model_` has prepared.
        rows: the number of answers that are written at once.
    """
    modules = dict.fromkeys([*find_language_model(model).modules(), model.get_output_embeddings()])
    adapters: dict[nn.Module, Any] = {layer.base_layer: layer for layer in modules if is_plain_lora(layer)}
    layers = [layer for layer in modules if type(layer) is DecodingLinear and can_pack_weight(layer.weight)]
    if sum(layer.weight.numel() for layer in layers) > _MOST_COPIED_WEIGHTS:
        layers = []

    forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
    for layer in layers:
        adapter = adapters.get(layer)
        if adapter is None or layer._forward_hooks:  # A hook, such as a bottleneck's, must still be called.
            forwards[layer] = make_packed_linear(layer.weight, layer.bias, rows)
        else:
            up, down = adapter.lora_B["default"].weight, adapter.lora_A["default"].weight
            merged = layer.weight.addmm(up, down, alpha=adapter.scaling["default"])
            forwards[adapter] = make_packed_linear(merged, layer.bias, rows)
    return replace_forwards(forwards)
