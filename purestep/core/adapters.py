"""Adds small trainable layers to a frozen model: bottlenecks (Houlsby and others, 2019), and LoRA."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from purestep.core.patterns import match_any
from purestep.utils.errors import join_some, require, require_int

ADAPTER = "adapter"  # the attribute under which a linear layer holds its `Adapter`
# peft names an adapted layer's tensors LAYER.base_layer.weight and LAYER.lora_A.default.weight.
# It wraps a module that an adapter replaces, in whole or in some rows, in the same way.
_WRAPPER_IN_NAME = re.compile(r"(\.(base_layer|original_module|token_adapter))+\.")
_LORA_IN_NAME = re.compile(r"\.(lora_|modules_to_save\.|trainable_tokens_)")


@dataclass(frozen=True)
class Adapters:
    """Small trainable bottleneck layers inside a frozen model.

    Each chosen linear layer gives `y + up(GELU(down(y)))` in place of its output `y`. `up` starts at 0, so
    the model starts as it was. No `frozen` pattern freezes an adapter.

    Attributes:
        after: patterns of the names of the linear layers that get an adapter.
        width: the number of features between `down` and `up`.

    Example:
        >>> from torch import nn
        >>> from purestep.core.adapters import Adapters
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
        >>> Adapters(after=["0"], width=3).add_to(model)
        >>> model[0].adapter.down
        Linear(in_features=8, out_features=3, bias=True)
    """

    after: Sequence[str]
    width: int = 64

    def __post_init__(self) -> None:
        require_int("Adapters.width", self.width)

    def add_to(self, model: nn.Module) -> None:
        """Adds the adapters to `model`, in place."""
        layers = _find_called_layers(model, (nn.Linear,))
        for name in match_any(self.after, layers, "adapter"):
            layers[name].add_module(ADAPTER, Adapter(layers[name].out_features, self.width))
            layers[name].register_forward_hook(_apply_adapter)

    def require_called(self, model: nn.Module) -> None:
        """Raises if an adapter that `add_to` has added to `model` would never run, and so couldn't learn."""
        uncalled = [
            name
            for name, layer in model.named_modules()
            if hasattr(layer, ADAPTER) and not getattr(layer, "is_called", True)
        ]
        require(
            not uncalled,
            f"The adapters after {join_some(uncalled)} would never run, since the model reads these layers' "
            "weights without calling them. Leave them out of Adapters.after, or use Stage.lora.",
        )


class Adapter(nn.Module):
    """A residual bottleneck from `features` to `width` and back, which starts as the identity."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.down = nn.Linear(features, width)
        self.up = nn.Linear(width, features)
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.up.bias)

    def forward(self, x: Tensor) -> Tensor:
        """Returns `x`, float [..., features], plus the bottleneck's output."""
        return x + self.up(F.gelu(self.down(x)))


def _apply_adapter(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return layer.get_submodule(ADAPTER)(output)


@dataclass(frozen=True)
class Lora:
    """Low-rank adaptation (Hu and others, 2021), with peft's layers.

    Each chosen layer gives `Wx + (alpha / rank) · B(A(dropout(x)))`, with A [rank, in] and B [out, rank].
    B starts at 0, so the model starts as it was. All other parameters are frozen, except `also_train`.

    Attributes:
        modules: patterns of the names of the linear or convolutional layers to adapt. None takes the linear
            layers of a transformers model's language model.
        rank: the rank of the change to each weight.
        alpha: scales that change, by `alpha / rank`.
        dropout: the rate of dropout on the input of A.
        also_train: patterns of further parameters that train in full, such as a new head.

    Example:
        >>> from torch import nn
        >>> import purestep
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
        >>> purestep.Lora(modules=["0"], rank=2).add_to(model)
        >>> [name for name, param in model.named_parameters() if param.requires_grad]
        ['0.lora_A.default.weight', '0.lora_B.default.weight']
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
        """Returns these settings as peft's `LoraConfig` for the layers `targets`, with further `fields`."""
        from peft import LoraConfig

        return LoraConfig(
            r=self.rank, lora_alpha=self.alpha, lora_dropout=self.dropout, target_modules=targets, **fields
        )

    def add_to(self, model: nn.Module) -> None:
        """Adds the LoRA layers to `model` in place, and leaves `requires_grad` set only on what trains."""
        from peft import inject_adapter_in_model
        from transformers.pytorch_utils import Conv1D  # GPT-2's linear layer

        layers = _find_called_layers(model, (nn.Linear, nn.Conv2d, Conv1D))
        if self.modules is None:
            names = _find_language_layers(model, layers)
        else:
            names = match_any(self.modules, layers, "LoRA")
        require(names, "Lora.modules names no layer.")
        params = dict(model.named_parameters(remove_duplicate=False))
        also_trained = {id(params[name]) for name in match_any(self.also_train, params, "Lora.also_train")}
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
            model.get_submodule(name).register_forward_hook(_keep_output)
        for name, param in model.named_parameters():
            if is_lora(name) or id(param) in also_trained:
                param.requires_grad_()
                param.data = param.data.float()  # Updates would be lost in bf16.


def find_language_model(model: Any) -> Any:
    """Returns the decoder of a transformers model, without its vision tower and its output layer."""
    while hasattr(model, "get_decoder"):
        decoder = model.get_decoder()
        if decoder is model:
            break
        model = decoder
    return model


def _find_language_layers(model: Any, layers: dict[str, Any]) -> list[str]:
    """Returns the names of those of the `layers` that LoRA adapts by default."""
    require(hasattr(model, "get_decoder"), "Give Lora.modules: only a transformers model has a default.")
    language_modules = set(find_language_model(model).modules()) - {model.get_output_embeddings()}
    # peft can't adapt a grouped layer, or those of a Mamba mixer that are never called. A mixture's routers
    # and experts stay as they are.
    return [
        name
        for name, layer in layers.items()
        if layer in language_modules
        and not isinstance(layer, nn.Conv2d)
        and not hasattr(layer, "n_groups")
        and not re.search(r"(mixer|mamba)\.(out|dt)_proj$|expert|\.(gate|router)(\.\w+)?$", name)
    ]


def _keep_output(layer: nn.Module, inputs: Any, output: Tensor) -> None:
    return None


def weight_with_lora(layer: Any) -> Tensor:
    """Returns a linear layer's weight, float [out, in], with its LoRA adapter added if it has one.

    Use it in code that reads the weight instead of calling the layer. LoRA's dropout is left out.
    """
    if hasattr(layer, "lora_A"):
        return layer.weight + layer.get_delta_weight("default")
    return layer.weight


def is_lora(name: str) -> bool:
    """Returns whether the tensor of this name belongs to a LoRA adapter, and not to the base model."""
    return bool(_LORA_IN_NAME.search(name))


def name_without_lora(name: str) -> str:
    """Returns the name that a base model's tensor had before LoRA was added."""
    return _WRAPPER_IN_NAME.sub(".", name)


def _find_called_layers(model: nn.Module, kinds: tuple[type[nn.Module], ...]) -> dict[str, Any]:
    """Returns the layers of these kinds by name, except the `out_proj` of an `nn.MultiheadAttention`.

    That module reads its `out_proj`'s weights and never calls it, so an adapter there wouldn't run.
    """
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, kinds) and not isinstance(module, NonDynamicallyQuantizableLinear)
    }
