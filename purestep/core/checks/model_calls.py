"""Records how a model is called, and repeats those calls on noise, to tell whether its code has changed.

A call is a JSON object: the "module" and the "method", the form of its "arguments", and a sample of its
"outputs". It holds none of the data, so it can go into an export, and be repeated where there is no data.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from purestep.core.state import TrainState
from purestep.core.step import make_eval_step
from purestep.core.trees import Tree, list_tensors
from purestep.core.weight_places import list_added_methods

Call = dict[str, Any]
OutputSamples = list[dict[str, Any]]  # for each tensor its "shape", some "values", and whether it "is_float"

_MOST_CALLS = 4
_MOST_TENSORS = 8
_MOST_VALUES = 64


class _NotPlainError(Exception):
    """An argument is an object that can't be made again from its description."""


@contextmanager
def record_calls(model: nn.Module) -> Iterator[list[Call]]:
    """Records the block's outermost calls of the methods and submodules of `model`.

    Only a call that takes plain data and returns floats counts.

    Yields:
        A list that holds the last few of those calls when the block has ended, without their outputs.

    Example:
        >>> import torch
        >>> model = torch.nn.Linear(2, 1)
        >>> with record_calls(model) as calls:
        ...     outputs = model(torch.ones(4, 2))
        >>> [call["method"] for call in calls]
        ['forward']
    """
    calls: list[Call] = []

    def wrap(path: str, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call_and_record(*args: Any, **kwargs: Any) -> Any:
            first_inner = len(calls)
            try:
                arguments = _describe_argument([list(args), kwargs])
            except _NotPlainError:
                return method(*args, **kwargs)
            outputs = method(*args, **kwargs)
            if any(tensor.is_floating_point() for tensor in _list_dense_real_tensors(outputs)):
                calls[first_inner:] = [{"module": path, "method": name, "arguments": arguments}]
            return outputs

        return call_and_record

    methods = [("", model, name) for name in list_added_methods(model)]
    methods += [(path, module, "forward") for path, module in model.named_modules()]
    methods = [(path, module, name) for path, module, name in methods if name not in vars(module)]
    for path, module, name in methods:
        vars(module)[name] = wrap(path, name, getattr(module, name))
    try:
        yield calls
    finally:
        for _, module, name in methods:
            del vars(module)[name]
    # A model that decodes calls the same few methods over and over.
    latest_calls = {(call["module"], call["method"]): call for call in calls}
    calls[:] = list(latest_calls.values())[-_MOST_CALLS:]


def _describe_argument(value: Any) -> Any:
    """Returns the form of an argument as JSON, without a tensor's values."""
    if isinstance(value, Tensor) and value.layout == torch.strided:
        form = {"dtype": str(value.dtype).removeprefix("torch."), "shape": list(value.shape)}
        if value.numel() and not (value.is_floating_point() or value.is_complex()):
            # Other integers might be no valid ids. Those in between say next to nothing of the data.
            form["range"] = [int(value.min()), int(value.max())]
        return {"tensor": form}
    if type(value) in (list, tuple):
        return {type(value).__name__: list(map(_describe_argument, value))}
    if type(value) is dict and all(isinstance(name, str) for name in value):
        return {"dict": {name: _describe_argument(item) for name, item in value.items()}}
    if value is None or type(value) in (bool, int, float):
        return value
    raise _NotPlainError


def _make_noise(description: Any, rng: np.random.RandomState, device: torch.device) -> Any:
    """Returns an argument of the described form. `RandomState` draws alike in every version of NumPy."""
    if not isinstance(description, dict):
        return description
    ((kind, content),) = description.items()
    if kind == "dict":
        return {name: _make_noise(item, rng, device) for name, item in content.items()}
    if kind != "tensor":
        items = [_make_noise(item, rng, device) for item in content]
        return items if kind == "list" else tuple(items)
    if "range" in content:
        lowest, highest = content["range"]
        values = rng.randint(lowest, highest + 1, content["shape"])
    else:
        values = rng.standard_normal(content["shape"])
    return torch.as_tensor(values).to(device, getattr(torch, content["dtype"]))


def repeat_calls(model: nn.Module, state: TrainState, precision: str, calls: Sequence[Call]) -> list[Call]:
    """Returns the calls with the "outputs" that they give on noise, in eval mode.

    A call that fails is left out, since noise needn't be a valid input, and a method may have been renamed.

    Args:
        model: the model to call.
        state: gives its weights.
        precision: "fp32", "bf16" or "fp16".
        calls: the result of `record_calls`, or of an earlier `repeat_calls`.
    """

    def call_method(call: Call, model: nn.Module, arguments: Tree) -> Tree:
        args, kwargs = arguments
        return getattr(model.get_submodule(call["module"]), call["method"])(*args, **kwargs)

    repeated = []
    for call in calls:
        eval_step = make_eval_step(model, partial(call_method, call), precision=precision)
        try:
            outputs = eval_step(
                state, _make_noise(call["arguments"], np.random.RandomState(0), state.device())
            )
        except Exception:
            continue
        samples = [sample for sample in sample_outputs(outputs) if sample["is_float"]]
        repeated.append(call | {"outputs": samples})
    return repeated


def keep_repeatable_calls(
    model: nn.Module, state: TrainState, precision: str, calls: Sequence[Call]
) -> list[Call]:
    """Returns those of `repeat_calls(model, state, precision, calls)` that draw no random numbers.

    Random numbers would differ on another device.
    """
    repeated = repeat_calls(model, state, precision, calls)
    with_other_key = repeat_calls(model, state.replace(rng=state.rng ^ 1), precision, calls)
    return [call for call in repeated if call in with_other_key]


def sample_outputs(outputs: Tree) -> OutputSamples:
    """Returns evenly spaced values of the first few tensors in `outputs`, with 0 for NaN and infinity."""
    samples = []
    for tensor in _list_dense_real_tensors(outputs)[:_MOST_TENSORS]:
        flat = tensor.detach().reshape(-1)
        places = np.linspace(0, len(flat) - 1, min(len(flat), _MOST_VALUES)).astype(np.int64)
        values = flat[torch.from_numpy(places).to(flat.device)].cpu().double().nan_to_num(0, 0, 0)
        samples.append(
            {"shape": list(tensor.shape), "values": values.tolist(), "is_float": tensor.is_floating_point()}
        )
    return samples


def _list_dense_real_tensors(outputs: Tree) -> list[Tensor]:
    return [x for x in list_tensors(outputs) if x.layout == torch.strided and not x.is_complex()]


def has_same_outputs(recorded: OutputSamples, now: OutputSamples, tolerance: float) -> bool:
    """Returns whether each `recorded` tensor is among those `now`, floats within a relative `tolerance`."""

    def matches(old: dict[str, Any], new: dict[str, Any]) -> bool:
        if old["shape"] != new["shape"]:
            return False
        allowed_error = tolerance * np.linalg.norm(old["values"]) if old["is_float"] else 0
        return bool(np.linalg.norm(np.subtract(old["values"], new["values"])) <= allowed_error)

    return all(any(matches(old, new) for new in now) for old in recorded)
