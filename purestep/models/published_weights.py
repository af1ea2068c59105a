"""Loads a published model whole, and marks the encoders that a checkpoint mustn't fill only in part."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from purestep.utils.errors import UserError, join_some, require

# A checkpoint with a head usually lacks these, and no feature is computed with them.
_OPTIONAL_TENSORS = {"pooler", "mask_token", "num_batches_tracked"}


@contextmanager
def explain_loading_errors(name: str) -> Iterator[None]:
    """Turns a library's failure to load the model `name`, within the block, into a `UserError`."""
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"Can't load the model {name!r}. Check its name and the network. {error}") from error


def load_published(auto_class: Any, name: str, remedy: str, **options: Any) -> Any:
    """Returns a Hugging Face model in float32. Its heads may be new, but no tensor of its encoder.

    Args:
        auto_class: the class of transformers that loads it, such as `AutoModel`.
        name: its name on the Hub, or its folder.
        remedy: what the error advises if tensors are missing.
        **options: further arguments of `from_pretrained`.

    Raises:
        UserError: if it can't be loaded, or if a part of its encoder would stay random.
    """
    import transformers

    transformers.logging.set_verbosity_error()  # It would list the heads that it leaves out.
    with explain_loading_errors(name):
        model, report = auto_class.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, **options
        )
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    missing = [
        tensor_name
        for tensor_name in sorted(report["missing_keys"])
        if tensor_name.startswith(prefix) and _OPTIONAL_TENSORS.isdisjoint(tensor_name.split("."))
    ]
    unused = sorted(report["unexpected_keys"])
    hint = f" It has others that fit nowhere: {join_some(unused, 3)}." if unused else ""
    require(
        not missing,
        f"{name} lacks {len(missing)} of the encoder's tensors, which would stay random: "
        f"{join_some(missing, 3)}.{hint} {remedy}",
    )
    return model


def mark_as_encoder_(module: nn.Module, is_pretrained: bool) -> None:
    """Makes `Stage.start_from` load all of the `module` or, if it `is_pretrained`, either all or nothing."""
    module.is_pretrained_encoder = is_pretrained  # type: ignore[assignment]
