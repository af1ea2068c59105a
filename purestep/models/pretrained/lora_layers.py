"""Makes peft's LoRA layers in a language model compute the same with less work."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from purestep.core.adapters import find_language_model


def speed_up_lora_(model: Any) -> None:
    """Changes the LoRA layers of the `model`'s language part in place. Their weights keep their names."""
    from peft.tuners.lora import Linear

    for layer in find_language_model(model).modules():
        if hasattr(layer, "lora_A"):
            # peft would cast each input to float32, only for autocast to cast it back.
            layer.cast_input_dtype_enabled = _OutsideAutocast()
        if type(layer) is Linear:
            layer.__class__ = _define_in_place_lora()


class _OutsideAutocast:
    """A switch that is on just while autocast is off, as it is when a user calls the model."""

    def __bool__(self) -> bool:
        return not (torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"))


@cache
def _define_in_place_lora() -> type:
    """Returns a subclass of peft's linear layer. It is defined here, since peft is slow to import."""
    from peft.tuners.lora import Linear

    class InPlaceLora(Linear):  # type: ignore[misc]
        """A LoRA layer that adds BAx to Wx in place, where peft makes three more tensors of that size."""

        def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if args or kwargs or not is_plain_lora(self):
                return super().forward(x, *args, **kwargs)
            rows = x.reshape(-1, x.shape[-1])
            result = self.base_layer(rows)
            reduced = self.lora_A["default"](self.lora_dropout["default"](rows))
            up = self.lora_B["default"].weight.to(result.dtype)
            result.addmm_(reduced, up.T, alpha=self.scaling["default"])
            return result.view(*x.shape[:-1], result.shape[1])

    return InPlaceLora


def is_plain_lora(layer: Any) -> bool:
    """Returns whether peft computes Wx + scale · BA dropout(x) for the `layer`, as it doesn't for DoRA."""
    if not hasattr(layer, "lora_A"):
        return False
    from peft.tuners.lora import Linear

    return (
        type(layer) in (Linear, _define_in_place_lora())
        and list(layer.lora_A) == layer.active_adapters == ["default"]
        and not (layer.merged or layer.disable_adapters or layer.lora_variant)
        and layer.lora_B["default"].bias is None
        and get_compute_dtype(layer.lora_A["default"].weight) == get_compute_dtype(layer.weight)
    )


def get_compute_dtype(weight: Tensor) -> torch.dtype:
    """Returns the dtype in which a product with this `weight` is computed."""
    device_type = weight.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else weight.dtype
