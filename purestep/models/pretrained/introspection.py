"""Finds the parts of any transformers model, and reads what goes into them."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor, nn

from purestep.core.adapters import language_model
from purestep.models.pretrained.prompts import Inputs, Prompt

# Past such a length a model attends or rotates otherwise, which no short probe can see.
_LENGTH_SETTING = re.compile(
    r"(window|chunk)(_size|_length)?$|^original_max_position|^(index_topk|floor_scale)$"
)
# The language model reads the tower's pooled outputs, and these would only fill the memory.
_UNREAD_OUTPUTS = ("last_hidden_state", "hidden_states", "attentions")


def vision_tower_names(model: Any) -> set[str]:
    """Returns the names of the parameters that turn pixels into features, the projector's included."""
    parts = (language_model(model), model.get_output_embeddings() or nn.Module())
    others = {id(param) for part in parts for param in part.parameters()}
    return {name for name, param in model.named_parameters() if id(param) not in others}


def position_limit(config: Any) -> int | None:
    """Returns how many tokens the model takes, if it has a limit."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    return limit if limit and limit > 0 else None


def plain_attention_limit(config: Any) -> float:
    """Returns the number of tokens up to which none of the model's windows or rescalings comes into play."""
    settings = vars(config.get_text_config())
    settings = settings | (settings.get("rope_parameters") or {})
    lengths = [x for name, x in settings.items() if type(x) is int and x > 0 and _LENGTH_SETTING.search(name)]
    return min(lengths, default=float("inf"))


def rescaling_length(config: Any) -> float:
    """Returns the length from which one long sequence changes how its whole batch rotates, as in Phi-3."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else float("inf")


@contextmanager
def keeping_attributes(model: Any) -> Iterator[None]:
    """Takes back what a call leaves on the model, as Qwen's `rope_deltas`, so that no later one reads it."""
    before = [(part, dict(vars(part))) for part in (model, model.base_model)]
    try:
        yield
    finally:
        for part, attributes in before:
            vars(part).clear()
            vars(part).update(attributes)


def in_dtype_of(model: Any, inputs: Inputs) -> Inputs:
    """Returns the inputs with their pixels in the dtype of the model's weights."""
    pixels = {name: x for name, x in inputs.items() if isinstance(x, Tensor) and x.is_floating_point()}
    return inputs | {name: x.to(model.dtype) for name, x in pixels.items()}


def call_forward(model: Any, inputs: Inputs) -> Any:
    """Returns the outputs of the model's own `forward`."""
    with keeping_attributes(model):
        return model(**in_dtype_of(model, inputs), use_cache=False)


class _Reached(Exception):
    """Ends a forward pass early."""


def arguments_of(part: nn.Module, model: Any, inputs: Inputs) -> tuple[tuple[Any, ...], Inputs]:
    """Runs the model's `forward` until it calls `part`, and returns that call's arguments and keywords."""
    calls = []

    def stop(module: nn.Module, args: tuple[Any, ...], kwargs: Inputs) -> None:
        calls.append((args, kwargs))
        raise _Reached

    with part.register_forward_pre_hook(stop, with_kwargs=True), suppress(_Reached):
        call_forward(model, inputs)
    return calls[0]


def _is_pixels(name: str) -> bool:
    return name.startswith("pixel_") or name == "image_patches"


def without_pixels(inputs: Inputs) -> Inputs:
    return {name: value for name, value in inputs.items() if not _is_pixels(name)}


def image_features(model: Any, inputs: Inputs) -> Inputs:
    """Returns the vision tower's outputs for one prompt's images, so that they don't depend on a batch."""
    encode = model.base_model.get_image_features
    taken = {name: inputs[name] for name in inspect.signature(encode).parameters if name in inputs}
    outputs = encode(**in_dtype_of(model, taken), return_dict=True)
    return {name: value for name, value in outputs.items() if name not in _UNREAD_OUTPUTS}


def with_features(model: Any, prompt: Prompt) -> Prompt:
    """Returns the prompt with the vision tower's outputs in the place of any pixels."""
    if not any(map(_is_pixels, prompt.inputs)):
        return prompt
    return prompt._replace(
        inputs=without_pixels(prompt.inputs), features=image_features(model, prompt.inputs)
    )
