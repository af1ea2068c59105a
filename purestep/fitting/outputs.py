"""Collects what `metric_fn` gives for each example, and has `score_fn` score all of it at once."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from purestep.core.trees import Tree, map_tensors
from purestep.tasks.interface import Scores
from purestep.utils.errors import UserError, require


def on_host(outputs: Tree) -> Tree:
    """Returns copies on the CPU. Half precision becomes float32, which NumPy and scikit-learn can read."""

    def move(tensor: Tensor) -> Tensor:
        is_half = tensor.dtype in (torch.bfloat16, torch.float16)
        return tensor.to("cpu", torch.float32 if is_half else tensor.dtype, copy=True)

    return map_tensors(move, outputs)


def join_outputs(chunks: Sequence[Any]) -> Any:
    """Joins the chunks' tensors, arrays or lists, which may lie in a dictionary or a tuple.

    Tensors whose other dimensions differ, as padded ones do, become a list of rows.
    """
    first = chunks[0]
    if isinstance(first, Mapping):
        return {name: join_outputs([chunk[name] for chunk in chunks]) for name in first}
    if isinstance(first, tuple) and all(isinstance(x, Tensor | np.ndarray | list | Mapping) for x in first):
        return tuple(join_outputs(column) for column in zip(*chunks, strict=True))
    if isinstance(first, Tensor | np.ndarray):
        require(
            all(chunk.ndim for chunk in chunks),
            "metric_fn has returned a scalar in place of each example's outputs. A squeeze() does that to a "
            "chunk of one example: give it a dimension.",
        )
        if len({chunk.shape[1:] for chunk in chunks}) == 1:
            return torch.cat(list(chunks)) if isinstance(first, Tensor) else np.concatenate(chunks)
    elif not isinstance(first, list | tuple):
        raise UserError(
            "For score_fn, metric_fn must return tensors or lists with an entry for each example, alone or "
            f"in a dictionary or a tuple, not a {type(first).__name__}."
        )
    return [row for chunk in chunks for row in chunk]


def score_outputs(score_fn: Callable[[Any], Any], outputs: Any) -> Scores:
    """Returns the user's scores as floats. A number alone is called "score"."""
    result = score_fn(outputs)
    scores = result if isinstance(result, Mapping) else {"score": result}
    try:
        return {name: float(value) for name, value in scores.items()}
    except (TypeError, ValueError, RuntimeError):
        raise UserError(
            f"score_fn must return a number or a dictionary of numbers, not {result!r:.200}."
        ) from None
