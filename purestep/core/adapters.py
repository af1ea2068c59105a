"""Small trainable layers inside a frozen model: bottlenecks (Houlsby and others, 2019), and LoRA."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from purestep.core.patterns import match_any
from purestep.utils.errors import require, require_int, some

ADAPTER = "adapter"
# peft names an adapted layer's tensors LAYER.base_layer.weight and LAYER.lora_A.default.weight.
# It wraps a module that an adapter replaces, in whole or in some rows, in the same way.
_WRAPPED = re.compile(r"(\.(base_layer|original_module|token_adapter))+\.")
_OF_THE_ADAPTER = re.compile(r"\.(lora_|modules_to_save\.|trainable_tokens_)")


@dataclass(frozen=True)
class Adapters:
    """Small trainable layers inside a frozen model.

    Each linear layer whose name matches a pattern in `after` gives y + up(GELU(down(y))) in place of y.

    `up` starts at 0, so the model starts as it was. No `frozen` pattern freezes an adapter.
    """

    after: Sequence[str]
    width: int = 64

    def __post_init__(self) -> None:
        require_int("Adapters.width", self.width)

    def add_to(self, model: nn.Module) -> None:
        layers = _called_layers(model, (nn.Linear,))
        for name in match_any(self.after, layers, "adapter"):
            layers[name].add_module(ADAPTER, Adapter(layers[name].out_features, self.width))
            layers[name].register_forward_hook(_adapted)

    def require_called(self, model: nn.Module) -> None:
        """Raises if one of the adapters that `add_to` has added would never run, and so couldn't learn."""
        uncalled = [
            name
            for name, layer in model.named_modules()
            if hasattr(layer, ADAPTER) and not getattr(layer, "is_called", True)
        ]
        require(
            not uncalled,
            f"The adapters after {some(uncalled)} would never run, since the model reads these layers' "
            "weights without calling them. Leave them out of Adapters.after, or use Stage.lora.",
        )


class Adapter(nn.Module):
    def __init__(self, outer: int, width: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(outer, width), nn.Linear(width, outer)
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.up.bias)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.up(F.gelu(self.down(x)))


def _adapted(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return layer.get_submodule(ADAPTER)(output)


@dataclass(frozen=True)
class Lora:
    """Low-rank adaptation (Hu and others, 2021), with peft's layers.

    Each linear or convolutional layer whose name matches a pattern in `modules` gives
    Wx + (alpha / rank) · B(A(dropout(x))). B starts at 0, so the model starts as it was.
    All other parameters are frozen, except those that match a pattern in `also_train`.
    Without `modules`, it takes the linear layers of a transformers model's language model.
    """

    modules: Sequence[str] | None = None
    rank: int = 16
    alpha: float = 32
    dropout: float = 0.0
    also_train: Sequence[str] = ()

    def __post_init__(self) -> None:
        require_int("Lora.rank", self.rank)
        require(self.alpha > 0, "Lora.alpha must be above 0.")
        require(0 <= self.dropout < 1, "Lora.dropout must be at least 0 and below 1.")

    def peft_config(self, targets: str | list[str], **fields: Any) -> Any:
        from peft import LoraConfig

        return LoraConfig(
            r=self.rank, lora_alpha=self.alpha, lora_dropout=self.dropout, target_modules=targets, **fields
        )

    def add_to(self, model: nn.Module) -> None:
        from peft import inject_adapter_in_model
        from transformers.pytorch_utils import Conv1D  # GPT-2's linear layer

        layers = _called_layers(model, (nn.Linear, nn.Conv2d, Conv1D))
        if self.modules is None:
            names = _language_layers(model, layers)
        else:
            names = match_any(self.modules, layers, "LoRA")
        require(names, "Lora.modules names no layer.")
        params = dict(model.named_parameters(remove_duplicate=False))
        further = {id(params[name]) for name in match_any(self.also_train, params, "Lora.also_train")}
        # peft takes each name for a suffix, and would widen a regular expression to a mixture's experts.
        suffixes = tuple(f".{name}" for name in names)
        namesakes = [
            name for name, _ in model.named_modules() if name.endswith(suffixes) and name not in names
        ]
        is_transposed = all(isinstance(layers[name], Conv1D) for name in names)
        config = self.peft_config(names, exclude_modules=namesakes or None, fan_in_fan_out=is_transposed)
        inject_adapter_in_model(config, model)
        for name in names:
            # Without a hook, nn.TransformerEncoderLayer evaluates by a fused kernel on the base weights.
            model.get_submodule(name).register_forward_hook(_unchanged)
        for name, param in model.named_parameters():
            if is_lora(name) or id(param) in further:
                param.requires_grad_().data = param.data.float()  # Updates would be lost in bf16.


def language_model(model: Any) -> Any:
    """Returns the decoder of a transformers model, without its vision tower and its output layer."""
    while hasattr(model, "get_decoder") and (inner := model.get_decoder()) is not model:
        model = inner
    return model


def _language_layers(model: Any, layers: dict[str, Any]) -> list[str]:
    require(hasattr(model, "get_decoder"), "Give Lora.modules: only a transformers model has a default.")
    inside = set(language_model(model).modules()) - {model.get_output_embeddings()}
    # peft can't adapt a grouped layer, or those of a Mamba mixer that are never called. A mixture's routers
    # and experts stay as they are.
    return [
        name
        for name, layer in layers.items()
        if layer in inside
        and not isinstance(layer, nn.Conv2d)
        and not hasattr(layer, "n_groups")
        and not re.search(r"(mixer|mamba)\.(out|dt)_proj$|expert|\.(gate|router)(\.\w+)?$", name)
    ]


def _unchanged(layer: nn.Module, inputs: Any, output: Tensor) -> None:
    return None


def weight_with_lora(layer: Any) -> Tensor:
    """For code that reads a linear layer's weight instead of calling it. LoRA's dropout is left out."""
    return layer.weight + layer.get_delta_weight("default") if hasattr(layer, "lora_A") else layer.weight


def is_lora(name: str) -> bool:
    return bool(_OF_THE_ADAPTER.search(name))


def without_lora(name: str) -> str:
    """The name that a layer's own tensor had before LoRA was added."""
    return _WRAPPED.sub(".", name)


def _called_layers(model: nn.Module, kinds: tuple[type[nn.Module], ...]) -> dict[str, Any]:
    """nn.MultiheadAttention reads its out_proj's weights and never calls it, so an adapter wouldn't run."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, kinds) and not isinstance(module, NonDynamicallyQuantizableLinear)
    }
