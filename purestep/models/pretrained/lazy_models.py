"""Builds and saves a model of transformers whose matrices are lazy, so that it is never whole in memory."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from purestep.core.lazy_tensors import as_lazy, make_lazy, materialize
from purestep.core.trees import Params
from purestep.core.weight_places import get_weights, replace_weights_

_MOST_BYTES_OF_A_FILE = 1 << 30


@contextmanager
def put_parameters_on_meta() -> Iterator[None]:
    """Makes the block's new modules have their parameters on `meta`. Their buffers get their usual values."""

    def move(module: nn.Module, name: str, param: nn.Parameter | None) -> Any:
        if param is None or param.is_meta:
            return None
        return nn.Parameter(param.to("meta"), param.requires_grad)

    with register_module_parameter_registration_hook(move):
        yield


def assign_lazily_(model: nn.Module, weights: Params) -> None:
    """Gives a `model` on `meta` these `weights`, in its own dtypes. Only its vectors are read now.

    A parameter that isn't among them reads as zeros.
    """
    tensors = {}
    for name, tensor in get_weights(model).items():
        if name in weights:
            tensors[name] = as_lazy(weights[name], tensor.dtype)
        elif tensor.is_meta:
            tensors[name] = make_lazy(partial(torch.zeros, tensor.shape), tensor.shape, tensor.dtype)
    replace_weights_(model, {name: x if x.ndim > 1 else materialize(x) for name, x in tensors.items()})


def merge_lazily(adapted: Any) -> Any:
    """Returns what peft's `adapted.merge_and_unload()` does, but merges a layer only when it is read."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    def read_merged(layer: Any, name: str) -> Tensor:
        in_memory = copy.deepcopy(layer)
        for wrapper in in_memory.modules():
            if isinstance(wrapper, BaseTunerLayer):
                wrapper.merge()
        return in_memory.get_base_layer().get_parameter(name).detach()

    outermost: dict[nn.Module, Any] = {}  # by the layer that they wrap
    for layer in adapted.modules():
        if isinstance(layer, BaseTunerLayer):
            outermost.setdefault(layer.get_base_layer(), layer)
    merged_by_id = {
        id(param): make_lazy(partial(read_merged, _copy_modules(layer), name), param.shape, param.dtype)
        for base, layer in outermost.items()
        for name, param in base.named_parameters()
    }
    model = adapted.unload()
    merged = {name: merged_by_id[id(x)] for name, x in model.named_parameters() if id(x) in merged_by_id}
    replace_weights_(model, merged)
    return model


def _copy_modules(layer: nn.Module) -> nn.Module:
    """Returns a copy of the layer that has the same parameters, and keeps them whatever the layer gets."""
    return copy.deepcopy(layer, {id(param): param for param in layer.parameters()})


def save_file_by_file(model: Any, weights: Params, folder: Path) -> None:
    """Writes what `save_pretrained` does, with the weights of only one file in memory at a time.

    Args:
        model: gives the configs, and the names that its weights have in published files.
        weights: those to write, with a tied one only once.
        folder: the folder to fill.
    """
    from huggingface_hub import split_state_dict_into_shards_factory
    from transformers.core_model_loading import revert_weight_conversion

    model.config.architectures = [type(model).__name__]
    model.config.dtype = model.dtype
    model.config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    weights = revert_weight_conversion(model, weights)
    files = split_state_dict_into_shards_factory(
        weights,
        get_storage_size=lambda weight: weight.numel() * weight.dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_MOST_BYTES_OF_A_FILE,
    )
    for file, names in files.filename_to_tensors.items():
        tensors = {name: materialize(weights[name]).detach().contiguous() for name in names}
        safetensors.torch.save_file(tensors, folder / file, {"format": "pt"})
        del tensors
    if files.is_sharded:
        index = {"metadata": files.metadata, "weight_map": files.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True))
