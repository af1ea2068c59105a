"""Runs a model's vision tower alone, so that its features can stand in for a prompt's pixels."""

import inspect
from typing import Any

from torch import nn

from purestep.core.adapters import find_language_model
from purestep.models.pretrained.introspection import cast_pixels
from purestep.models.pretrained.prompts import Inputs, Prompt

# The language model reads the tower's pooled outputs, and these would only fill the memory.
_UNREAD_OUTPUTS = ("last_hidden_state", "hidden_states", "attentions")


def list_tower_parameters(model: Any) -> set[str]:
    """Returns the names of the `model`'s parameters that turn pixels into features, with the projector's."""
    text_parts = (find_language_model(model), model.get_output_embeddings() or nn.Module())
    text_params = {id(param) for part in text_parts for param in part.parameters()}
    return {name for name, param in model.named_parameters() if id(param) not in text_params}


def _is_pixels(name: str) -> bool:
    return name.startswith("pixel_") or name == "image_patches"


def remove_pixels(inputs: Inputs) -> Inputs:
    """Returns a copy of a processor's `inputs` without the images' pixels."""
    return {name: value for name, value in inputs.items() if not _is_pixels(name)}


def run_vision_tower(model: Any, inputs: Inputs) -> Inputs:
    """Returns the outputs of the `model`'s tower for one prompt's `inputs`, and so whatever its batch is."""
    encode = model.base_model.get_image_features
    arguments = {name: inputs[name] for name in inspect.signature(encode).parameters if name in inputs}
    outputs = encode(**cast_pixels(model, arguments), return_dict=True)
    return {name: value for name, value in outputs.items() if name not in _UNREAD_OUTPUTS}


def replace_pixels_by_features(model: Any, prompt: Prompt) -> Prompt:
    """Returns the `prompt` with the outputs of the `model`'s vision tower in the place of any pixels."""
    if not any(map(_is_pixels, prompt.inputs)):
        return prompt
    return prompt._replace(
        inputs=remove_pixels(prompt.inputs), features=run_vision_tower(model, prompt.inputs)
    )
