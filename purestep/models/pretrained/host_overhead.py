"""Spares the host what it would repeat in every layer: launching small kernels, and waiting for the GPU."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from purestep.core.adapters import find_language_model
from purestep.core.lazy_tensors import materialize
from purestep.models.pretrained.lora_layers import get_compute_dtype, is_plain_lora


@contextmanager
def use_fewer_kernels(model: Any, fuses_norms: bool) -> Iterator[None]:
    """Makes the language model's LoRA layers and RMS norms launch fewer kernels, within the block.

    It is for decoding: without gradients, in eval mode, and while the weights stay as they are. The adapter
    isn't merged, since a GPU may have no room for a second copy of the weights.

    Args:
        model: a model of transformers.
        fuses_norms: whether the norms are replaced too. A probe must have shown that they compute the same.
    """
    forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
    for parent in find_language_model(model).modules():
        siblings = defaultdict(list)
        children: Iterator[Any] = parent.children()
        for layer in children:
            if "forward" in vars(layer):  # Somebody else has replaced it.
                continue
            if is_plain_lora(layer) and not layer.training:
                siblings[layer.in_features, get_compute_dtype(layer.weight)].append(layer)
            elif fuses_norms and is_rms_norm(layer):
                forwards[layer] = partial(_apply_fused_norm, layer)
        for (_, dtype), layers in siblings.items():
            adapters = _SiblingAdapters(layers, dtype)
            forwards |= {layer: partial(adapters.forward, index) for index, layer in enumerate(layers)}
    with replace_forwards(forwards):
        yield


@contextmanager
def replace_forwards(forwards: Mapping[nn.Module, Callable[[Tensor], Tensor]]) -> Iterator[None]:
    """Gives each of some layers another `forward` within the block. Such blocks may be nested."""
    earlier = {layer: vars(layer).get("forward") for layer in forwards}
    for layer, forward in forwards.items():
        layer.forward = forward
    try:
        yield
    finally:
        for layer, earlier_forward in earlier.items():
            if earlier_forward is None:
                del layer.forward
            else:
                layer.forward = earlier_forward


class _SiblingAdapters:
    """LoRA layers of one module and one input width. Most get the same input, as an attention's three do."""

    def __init__(self, layers: list[Any], dtype: torch.dtype) -> None:
        self._layers = layers
        self._dtype = dtype
        # Autocast would cast these for every token.
        downs = [layer.lora_A["default"].weight for layer in layers]
        self._down = torch.cat(downs).to(dtype).T
        self._ranks = [len(down) for down in downs]
        self._ups = [materialize(layer.lora_B["default"].weight).to(dtype).T for layer in layers]
        self._latest_input: Tensor | None = None
        self._reduced: tuple[Tensor, ...] = ()  # Ax of each layer, for that input

    def forward(self, index: int, x: Tensor) -> Tensor:
        """Returns Wx + scale · BAx of layer `index`, float [..., outputs], for `x`, float [..., inputs].

        One product gives all the layers their Ax.
        """
        if x is not self._latest_input:  # No model writes to it in between, since autograd would need it.
            self._latest_input = x
            self._reduced = (x.reshape(-1, x.shape[-1]).to(self._dtype) @ self._down).split(self._ranks, 1)
        layer = self._layers[index]
        result = layer.base_layer(x)
        result.view(-1, result.shape[-1]).addmm_(
            self._reduced[index], self._ups[index], alpha=layer.scaling["default"]
        )
        return result


def is_rms_norm(layer: nn.Module) -> bool:
    """Returns whether the `layer` looks like Llama's norm. Only a comparison tells whether it is one."""
    return "RMSNorm" in type(layer).__name__ and hasattr(layer, "variance_epsilon")


def _apply_fused_norm(layer: Any, x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):  # The kernel works in float32 by itself.
        return layer.weight * F.rms_norm(x, x.shape[-1:], eps=layer.variance_epsilon)


def read_window_lengths_once_(model: Any) -> int:
    """Makes the attention layers of the `model`'s vision tower get their windows' bounds on the host.

    Without FlashAttention, towers like Qwen's cut their patches by these bounds, and each layer would wait
    for the GPU to read them.

    Returns:
        The number of such layers.
    """
    language_modules = set(find_language_model(model).modules())
    layers = [
        layer
        for layer in model.modules()
        if layer not in language_modules
        and "Attention" in type(layer).__name__
        and "cu_seqlens" in inspect.signature(layer.forward).parameters
    ]
    for layer in layers:
        layer.register_forward_pre_hook(_move_bounds_to_host, with_kwargs=True)
    return len(layers)


def _move_bounds_to_host(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    bounds = kwargs.get("cu_seqlens")
    if bounds is None or bounds.is_cpu:
        return args, kwargs
    if not hasattr(bounds, "on_host"):  # All layers get the same tensor, and the copy goes with it.
        bounds.on_host = bounds.cpu()
    return args, kwargs | {"cu_seqlens": bounds.on_host}
