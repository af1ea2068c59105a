"""Loads a published model whole, and marks the encoders that a checkpoint mustn't fill only in part."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from purestep.utils.errors import UserError, require, some

# A checkpoint with a head usually lacks these, and no feature is computed with them.
_OPTIONAL = {"pooler", "mask_token", "num_batches_tracked"}


@contextmanager
def fetching(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"Can't load the model {name!r}. Check its name and the network. {error}") from error


def load_published(auto_class: Any, name: str, remedy: str, **options: Any) -> Any:
    """Returns a Hugging Face model in float32. Its heads may be new, but no tensor of its encoder."""
    import transformers

    transformers.logging.set_verbosity_error()  # It would list the heads that it leaves out.
    with fetching(name):
        model, report = auto_class.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, **options
        )
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    missing = [
        tensor
        for tensor in sorted(report["missing_keys"])
        if tensor.startswith(prefix) and _OPTIONAL.isdisjoint(tensor.split("."))
    ]
    unused = sorted(report["unexpected_keys"])
    hint = f" It has others that fit nowhere: {some(unused, 3)}." if unused else ""
    require(
        not missing,
        f"{name} lacks {len(missing)} of the encoder's tensors, which would stay random: {some(missing, 3)}."
        f"{hint} {remedy}",
    )
    return model


def mark_as_encoder_(module: nn.Module, is_pretrained: bool) -> None:
    """Makes `Stage.start_from` load all of the module or, if it `is_pretrained`, either all or nothing."""
    module.is_pretrained_encoder = is_pretrained  # type: ignore[assignment]
