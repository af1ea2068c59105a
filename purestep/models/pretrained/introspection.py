"""Learns about any transformers model from outside: its limits from its config, its inputs from a call."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor, nn

from purestep.models.pretrained.prompts import Inputs

# Past such a length a model attends or rotates otherwise, which no short probe can see.
_LENGTH_SETTING = re.compile(
    r"(window|chunk)(_size|_length)?$|^original_max_position|^(index_topk|floor_scale)$"
)


def get_position_limit(config: Any) -> int | None:
    """Returns how many tokens the model with this `config` takes, or None if it has no limit."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    return limit if limit and limit > 0 else None


def get_plain_attention_limit(config: Any) -> float:
    """Returns the number of tokens up to which no window or rescaling in the `config` comes into play."""
    settings = vars(config.get_text_config())
    settings = settings | (settings.get("rope_parameters") or {})
    lengths = [
        value
        for name, value in settings.items()
        if type(value) is int and value > 0 and _LENGTH_SETTING.search(name)
    ]
    return min(lengths, default=math.inf)


def get_rescaling_length(config: Any) -> float:
    """Returns the length from which, by the `config`, one long sequence changes how its whole batch rotates.

    Phi-3 has such a length. For most models it is infinite.
    """
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf


@contextmanager
def preserve_attributes(model: Any) -> Iterator[None]:
    """Takes back what the block leaves on the `model`, as Qwen's `rope_deltas`, so no later call reads it."""
    before = [(module, dict(vars(module))) for module in (model, model.base_model)]
    try:
        yield
    finally:
        for module, attributes in before:
            vars(module).clear()
            vars(module).update(attributes)


def cast_pixels(model: Any, inputs: Inputs) -> Inputs:
    """Returns the `inputs` with their floating-point tensors in the dtype of the `model`'s weights."""
    pixels = {name: x for name, x in inputs.items() if isinstance(x, Tensor) and x.is_floating_point()}
    return inputs | {name: x.to(model.dtype) for name, x in pixels.items()}


def call_forward(model: Any, inputs: Inputs) -> Any:
    """Returns the outputs of the `model`'s own `forward` for the `inputs`, and leaves the model as it was."""
    with preserve_attributes(model):
        return model(**cast_pixels(model, inputs), use_cache=False)


class _StopForward(Exception):
    """A signal that ends a forward pass early."""


def capture_arguments(part: nn.Module, model: Any, inputs: Inputs) -> tuple[tuple[Any, ...], Inputs]:
    """Runs the `model` on the `inputs` until it calls its `part`, and returns that call's args and kwargs."""
    calls = []

    def stop(module: nn.Module, args: tuple[Any, ...], kwargs: Inputs) -> None:
        calls.append((args, kwargs))
        raise _StopForward

    with part.register_forward_pre_hook(stop, with_kwargs=True), suppress(_StopForward):
        call_forward(model, inputs)
    return calls[0]
