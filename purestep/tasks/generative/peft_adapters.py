"""Starts a run from a LoRA adapter in peft's format, and names a model's adapter weights as peft does."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import safetensors.torch

from purestep.core.adapters import Lora
from purestep.tasks.generative.base_model import BaseModel, unzip_temporarily, zip_folder
from purestep.tasks.interface import Setup
from purestep.utils.errors import UserError, require

log = logging.getLogger("purestep")

ADAPTER_WEIGHTS = "adapter_model.safetensors"


def add_first_adapter_(setup: Setup, base: BaseModel, model: Any, lora: Lora) -> None:
    """Gives a model the layers of the adapter that the run starts from, and a new model their weights too.

    Args:
        setup: the stage's. The run keeps the adapter's weights as an asset.
        base: has the adapter's config.
        model: what `base.build` has returned. It is changed in place.
        lora: the stage's settings, which must not contradict the adapter's.
    """
    from peft import LoraConfig, get_peft_model

    assert base.adapter is not None
    config = LoraConfig.from_peft_type(**base.adapter)
    _require_no_contradiction(lora, config)
    setup.memoize(
        "first adapter",
        lambda: log.info(
            f"LoRA has the adapter's own modules, rank {config.r} and alpha {config.lora_alpha}."
        ),
    )
    if setup.new_weights:
        _load_adapter_(setup, base, model, config)
    else:
        config.init_lora_weights = True  # Another way would change the base's weights, which are yet to come.
        get_peft_model(model, config)
    for param in model.parameters():
        if param.requires_grad:
            param.data = param.data.float()  # Updates would be lost in bf16.
    for module in model.modules():
        if hasattr(module, "_activate_lora"):
            module._activate_lora = partial(_add_delta_temporarily, module)


def _require_no_contradiction(lora: Lora, config: Any) -> None:
    """Raises if the stage's LoRA settings are neither their defaults nor those of peft's `config`."""
    in_adapter = {"rank": config.r, "alpha": config.lora_alpha, "dropout": config.lora_dropout}
    for name, value in in_adapter.items():
        require(
            getattr(lora, name) in (value, getattr(Lora(), name)),
            f"Lora.{name} is {getattr(lora, name)}, but the adapter that Pretrained.name gives has {value}. "
            "Remove that binding.",
        )
    require(
        not lora.also_train,
        "An adapter that Pretrained.name gives says what is trained. Remove Lora.also_train.",
    )


def _load_adapter_(setup: Setup, base: BaseModel, model: Any, config: Any) -> None:
    from peft import PeftModel

    files = setup.assets.get("first_adapter.zip", lambda: _zip_adapter_weights(base), "*.lora_*")
    with unzip_temporarily(files) as folder:
        try:
            PeftModel.from_pretrained(
                model,
                str(folder),
                is_trainable=True,
                config=config,
                torch_device="cpu",
                strict_adapter_check="error",
            )
        except (RuntimeError, ValueError, KeyError, safetensors.SafetensorError) as error:
            raise UserError(
                f"The adapter doesn't fit its base model {base.origin.location}: {error}"
            ) from error


def _zip_adapter_weights(base: BaseModel) -> bytes:
    folder = base.spec.find_adapter_folder()
    files = sorted(folder.glob("adapter_model.*")) if folder else []
    require(files, f"The adapter in Pretrained.name has no {ADAPTER_WEIGHTS}.")
    return zip_folder(files[0].parent, files)


@contextmanager
def _add_delta_temporarily(wrapper: Any, adapters: list[str]) -> Iterator[None]:
    """Adapts a bare parameter, such as a mixture's experts, within the block.

    It replaces peft's own method, which would write to the state's tensor.
    """
    params = wrapper.get_base_layer()._parameters
    name = wrapper.parameter_name
    weight = params[name]
    params[name] = sum((wrapper.get_delta_weight(adapter).to(weight.dtype) for adapter in adapters), weight)
    try:
        yield
    finally:
        params[name] = weight


def get_peft_names(model: Any) -> dict[str, str]:
    """Returns, for each parameter of the `model` that an adapter's file holds, its name in that file."""
    from peft import get_peft_model_state_dict

    tensors = dict(model.named_parameters())
    names = {id(tensor): name for name, tensor in tensors.items()}
    saved = get_peft_model_state_dict(model, tensors, save_embedding_layers=False)
    return {names[id(tensor)]: f"base_model.model.{name}" for name, tensor in saved.items()}
