"""Writes a model that was trained with `Lora` in the formats of peft and transformers."""

import os
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from purestep.core.adapters import Lora, is_lora, without_lora
from purestep.core.snapshots import copy_structure
from purestep.core.state import TrainState, weights_of
from purestep.utils.errors import require, some
from purestep.utils.writing import atomic


def save_lora(
    model: nn.Module, state: TrainState, lora: Lora, path: str | Path, *, merge: bool = False
) -> None:
    """Writes a state's LoRA adapter into a new folder, which `PeftModel.from_pretrained` loads.

    Args:
        model: the one that was trained, with or without the layers of `lora`. It is left as it is.
        lora: the one that it was trained with. A state doesn't hold its `alpha`.
        merge: writes the whole model instead, with the adapter added into its weights. A transformers model
            then loads with its own `from_pretrained`. Any other gets its `state_dict` as `model.safetensors`.
    """
    folder, adapted = Path(path).expanduser(), copy_structure(model)
    require(not os.path.lexists(folder), f"{folder} exists already. Choose another folder.")
    if not any(is_lora(name) for name, _ in adapted.named_parameters()):
        lora.add_to(adapted)
    state = state.averaged()
    weights, tensors = state.weights(), weights_of(adapted)
    odd = [name for name in weights | tensors if name not in weights or name not in tensors]
    odd = odd or [name for name, tensor in tensors.items() if tensor.shape != weights[name].shape]
    require(not odd, f"The state isn't one of this model with this Lora: they differ in {some(odd)}.")
    for name, tensor in tensors.items():
        tensor.data = weights[name].cpu()
    with atomic(folder.resolve(), "the model ") as partial:
        partial.mkdir()
        if merge:
            _write_merged(adapted, partial)
        else:
            _write_adapter(adapted, [name for name in state.params if not is_lora(name)], partial)


def _list_adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def _write_adapter(model: Any, also_trained: list[str], folder: Path) -> None:
    from peft import get_peft_model_state_dict

    layers, config = _list_adapted_layers(model), model.peft_config["default"]
    # peft knows further trained weights only as whole modules, which take the place of the model's own.
    owners = sorted({without_lora(name).rpartition(".")[0] for name in also_trained})
    unfit = [name for name in owners if not name or any(f"{x}.".startswith(f"{name}.") for x in layers)]
    require(
        not unfit,
        f"An adapter can't hold the trained weights of {some([x or 'the model' for x in unfit])} beside its "
        "LoRA layers. Say merge=True.",
    )
    tensors = get_peft_model_state_dict(model, save_embedding_layers=False)
    for owner in owners:
        tensors |= model.get_submodule(owner).state_dict(prefix=f"{owner}.")
    saved = {f"base_model.model.{name}": tensor.contiguous().clone() for name, tensor in tensors.items()}
    safetensors.torch.save_file(saved, folder / "adapter_model.safetensors", {"format": "pt"})
    config.target_modules, config.modules_to_save, config.inference_mode = list(layers), owners or None, True
    config.base_model_name_or_path = getattr(model, "name_or_path", None) or None
    config.save_pretrained(str(folder))


def _write_merged(model: Any, folder: Path) -> None:
    for name, layer in _list_adapted_layers(model).items():
        base = layer.get_base_layer()
        merged = base.weight.float() + layer.get_delta_weight("default").float()
        is_tied = sum(x is base.weight for _, x in model.named_parameters(remove_duplicate=False)) > 1
        require(not is_tied, f"{name} is shared with another layer, so its adapter can't be merged.")
        base.weight.data = merged.detach().to(base.weight.dtype)
        model.set_submodule(name, base)
    del model.peft_config
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(folder)
    else:
        safetensors.torch.save_model(model, str(folder / "model.safetensors"))
