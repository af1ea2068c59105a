"""Starts a run from a LoRA adapter in peft's format, and names a model's adapter weights as peft does."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import safetensors.torch

from purestep.core.adapters import Lora
from purestep.tasks.generative.base_model import BaseModel, unzipped, zip_folder
from purestep.tasks.interface import Setup
from purestep.utils.errors import UserError, require

log = logging.getLogger("purestep")

ADAPTER_WEIGHTS = "adapter_model.safetensors"


def add_first_adapter_(setup: Setup, base: BaseModel, model: Any, lora: Lora) -> None:
    """Gives the model the layers of the adapter that the run starts from, and a new one their weights."""
    from peft import LoraConfig, PeftModel, get_peft_model

    assert base.adapter is not None
    config = LoraConfig.from_peft_type(**base.adapter)
    for name, theirs in (("rank", config.r), ("alpha", config.lora_alpha), ("dropout", config.lora_dropout)):
        require(
            getattr(lora, name) in (theirs, getattr(Lora(), name)),
            f"Lora.{name} is {getattr(lora, name)}, but the adapter that Pretrained.name gives has {theirs}. "
            "Remove that binding.",
        )
    require(
        not lora.also_train,
        "An adapter that Pretrained.name gives says what is trained. Remove Lora.also_train.",
    )
    setup.memoize(
        "first adapter",
        lambda: log.info(
            f"LoRA has the adapter's own modules, rank {config.r} and alpha {config.lora_alpha}."
        ),
    )

    if not setup.new_weights:
        config.init_lora_weights = True  # Another way would change the base's weights, which are yet to come.
        get_peft_model(model, config)
    else:
        files = setup.assets.get("first_adapter.zip", lambda: _zip_weights(base), "*.lora_*")
        with unzipped(files) as folder:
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
    for param in model.parameters():
        if param.requires_grad:
            param.data = param.data.float()  # Updates would be lost in bf16.
    for module in model.modules():
        if hasattr(module, "_activate_lora"):
            module._activate_lora = partial(_adding_delta, module)


@contextmanager
def _adding_delta(wrapper: Any, adapters: list[str]) -> Iterator[None]:
    """Adapts a bare parameter, such as a mixture's experts. peft's way would write to the state."""
    params, name = wrapper.get_base_layer()._parameters, wrapper.parameter_name
    weight = params[name]
    params[name] = sum((wrapper.get_delta_weight(x).to(weight.dtype) for x in adapters), weight)
    try:
        yield
    finally:
        params[name] = weight


def _zip_weights(base: BaseModel) -> bytes:
    folder = base.source.adapter_folder()
    files = sorted(folder.glob("adapter_model.*")) if folder else []
    require(folder and files, f"The adapter in Pretrained.name has no {ADAPTER_WEIGHTS}.")
    return zip_folder(files[0].parent, files)


def peft_names(model: Any) -> dict[str, str]:
    """Returns, for each parameter that an adapter's file holds, its name in that file."""
    from peft import get_peft_model_state_dict

    tensors = dict(model.named_parameters())
    names = {id(tensor): name for name, tensor in tensors.items()}
    saved = get_peft_model_state_dict(model, tensors, save_embedding_layers=False)
    return {names[id(tensor)]: f"base_model.model.{name}" for name, tensor in saved.items()}
