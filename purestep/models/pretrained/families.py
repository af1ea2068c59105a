"""All that differs between the families of models. To support another, add its line to `FAMILIES`.

Shapes: P prompt tokens.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purestep.base.errors import require


def _consecutive(model: Any, tokens: Tensor, grid: Tensor | None) -> Tensor:
    return torch.arange(len(tokens))[:, None]


def _time_height_width(model: Any, tokens: Tensor, grid: Tensor | None) -> Tensor:
    is_image = (tokens == model.config.image_token_id).int()
    return model.model.get_rope_index(tokens[None], is_image[None], image_grid_thw=grid)[0][:, 0].T


class Family(NamedTuple):
    """`positions(model, tokens [P], grid)` gives int64 [P, axes] for the rotary embedding."""

    language_model: str  # The rest of the model, apart from `lm_head`, is the vision tower.
    pixel_inputs: tuple[str, ...]  # the processor's outputs that `get_image_features` takes
    positions: Callable[[Any, Tensor, Tensor | None], Tensor] = _consecutive


FAMILIES = {
    "idefics3": Family("model.text_model", ("pixel_values", "pixel_attention_mask")),
    "smolvlm": Family("model.text_model", ("pixel_values", "pixel_attention_mask")),
    "llava": Family("model.language_model", ("pixel_values",)),
    "qwen2_5_vl": Family("model.language_model", ("pixel_values", "image_grid_thw"), _time_height_width),
}
# Their attention is plain and causal, and their logits are `lm_head`'s output as it stands.
_LANGUAGE_MODELS = ("llama", "mistral", "qwen2", "qwen2_5_vl_text")
# These rescale their frequencies by the longest sequence that they have seen, which isn't pure.
_STATEFUL_ROPE = ("dynamic", "longrope")


def require_supported(name: str, config: Any) -> None:
    require(
        config.model_type in FAMILIES,
        f"{name} is a model of the type {config.model_type!r}, which purestep can't fine-tune. "
        f"The supported types are: {', '.join(FAMILIES)}.",
    )
    text = config.text_config
    require(
        text.model_type in _LANGUAGE_MODELS,
        f"{name} has a language model of the type {text.model_type!r}, which purestep can't fine-tune. "
        f"The supported types are: {', '.join(_LANGUAGE_MODELS)}.",
    )
    rope = text.rope_parameters["rope_type"]
    require(rope not in _STATEFUL_ROPE, f"{name} has {rope!r} rotary scaling, which isn't supported.")
    require(
        not getattr(config, "quantization_config", None),
        f"{name} is quantized, which isn't supported. Use the model that it was made from.",
    )


def family_of(model: Any) -> Family:
    return FAMILIES[model.config.model_type]


def language_model(model: Any) -> Any:
    return model.get_submodule(family_of(model).language_model)


def in_vision_tower(model: Any, name: str) -> bool:
    """Whether the tensor of this name is needed to turn pixels into features, as the projector's are."""
    return not name.startswith((f"{family_of(model).language_model}.", "lm_head."))
