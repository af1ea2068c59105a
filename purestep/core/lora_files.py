"""Writes a model that was trained with `Lora` in the formats of peft and transformers."""

import os
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from purestep.core.adapters import Lora, is_lora, name_without_lora
from purestep.core.snapshots import copy_structure
from purestep.core.state import TrainState
from purestep.core.weight_places import get_weights
from purestep.utils.errors import join_some, require
from purestep.utils.writing import replace_atomically


def save_lora(
    model: nn.Module, state: TrainState, lora: Lora, path: str | Path, *, merge: bool = False
) -> None:
    """Writes a state's LoRA adapter into a new folder, which `PeftModel.from_pretrained` loads.

    Args:
        model: the model that was trained, with or without the layers of `lora`. It is left as it is.
        state: has the weights. If it holds a weight average, that is written.
        lora: the settings that the model was trained with. A state doesn't hold their `alpha`.
        path: the folder, which must not exist yet.
        merge: writes the whole model instead, with the adapter added into its weights. A transformers model
            then loads with its own `from_pretrained`. Any other gets its `state_dict` as `model.safetensors`.

    Example:
        >>> import os, tempfile, torch, purestep
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 2))
        >>> lora = purestep.Lora(modules=["0"], rank=2)
        >>> lora.add_to(model)
        >>> state = purestep.init_state(model, purestep.adam(1e-3))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     purestep.save_lora(model, state, lora, f"{folder}/adapter")
        ...     sorted(os.listdir(f"{folder}/adapter"))
        ['adapter_config.json', 'adapter_model.safetensors']
    """
    folder = Path(path).expanduser()
    adapted_model = copy_structure(model)
    require(not os.path.lexists(folder), f"{folder} exists already. Choose another folder.")
    if not any(is_lora(name) for name, _ in adapted_model.named_parameters()):
        lora.add_to(adapted_model)
    state = state.averaged()
    weights = state.weights()
    targets = get_weights(adapted_model)
    misfits = [name for name in weights | targets if name not in weights or name not in targets]
    if not misfits:
        misfits = [name for name, target in targets.items() if target.shape != weights[name].shape]
    require(
        not misfits, f"The state isn't one of this model with this Lora: they differ in {join_some(misfits)}."
    )
    for name, target in targets.items():
        target.data = weights[name].cpu()
    with replace_atomically(folder.resolve(), "the model ") as partial:
        partial.mkdir()
        if merge:
            _write_merged(adapted_model, partial)
        else:
            also_trained = [name for name in state.params if not is_lora(name)]
            # A BatchNorm that isn't frozen moves its statistics, also if its parameters don't train.
            also_trained += [name for name in state.buffers if name.endswith("running_mean")]
            _write_adapter(adapted_model, also_trained, partial)


def _list_adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def _write_adapter(model: Any, also_trained: list[str], folder: Path) -> None:
    from peft import get_peft_model_state_dict

    layers = _list_adapted_layers(model)
    # peft knows further trained weights only as whole modules, which take the place of the base model's.
    owners = sorted({name_without_lora(name).rpartition(".")[0] for name in also_trained})
    unfit = []
    for owner in owners:
        if not owner:
            unfit.append("the model")
        elif any(f"{layer}.".startswith(f"{owner}.") for layer in layers):
            unfit.append(owner)
    require(
        not unfit,
        f"An adapter can't hold the trained weights of {join_some(unfit)} beside its LoRA layers. Say "
        "merge=True.",
    )
    tensors = get_peft_model_state_dict(model, save_embedding_layers=False)
    for owner in owners:
        tensors |= model.get_submodule(owner).state_dict(prefix=f"{owner}.")
    tensors = {f"base_model.model.{name}": tensor.contiguous().clone() for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    config = model.peft_config["default"]
    config.target_modules = list(layers)
    config.modules_to_save = owners or None
    config.inference_mode = True
    config.base_model_name_or_path = getattr(model, "name_or_path", None) or None
    config.save_pretrained(str(folder))


def _write_merged(model: Any, folder: Path) -> None:
    for name, layer in _list_adapted_layers(model).items():
        base = layer.get_base_layer()
        merged = base.weight.float() + layer.get_delta_weight("default").float()
        uses = [path for path, x in model.named_parameters(remove_duplicate=False) if x is base.weight]
        require(len(uses) <= 1, f"{name} is shared with another layer, so its adapter can't be merged.")
        base.weight.data = merged.detach().to(base.weight.dtype)
        model.set_submodule(name, base)
    del model.peft_config
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(folder)
    else:
        safetensors.torch.save_model(model, str(folder / "model.safetensors"))
