"""Notes how a model is called, and repeats those calls on noise, to tell whether its code has changed.

A call is a JSON object: the "module" and the "method", the form of its "arguments", and a sample of its
"outputs". It holds none of the data, so it can go into an export, and be repeated where there is no data.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from purestep.core.state import TrainState
from purestep.core.step import make_eval_step
from purestep.core.trees import Tree, tensors_in

Call = dict[str, Any]
Sampled = list[dict[str, Any]]  # for each tensor its "shape", some "values", and whether it "is_float"

_MOST_CALLS, _MOST_TENSORS, _MOST_VALUES = 4, 8, 64


class _NotPlain(Exception):
    """An argument is an object that can't be made again from its description."""


@contextmanager
def noting_calls(model: nn.Module) -> Iterator[list[Call]]:
    """Lists the outermost calls of the model's methods and modules that take plain data and give floats."""
    calls: list[Call] = []

    def watch(path: str, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def watched(*args: Any, **kwargs: Any) -> Any:
            first_inner = len(calls)
            try:
                arguments = _describe([list(args), kwargs])
            except _NotPlain:
                return method(*args, **kwargs)
            outputs = method(*args, **kwargs)
            if any(tensor.is_floating_point() for tensor in _tensors_in(outputs)):
                calls[first_inner:] = [{"module": path, "method": name, "arguments": arguments}]
            return outputs

        return watched

    methods = [("", model, name) for name in _added_methods(model)]
    methods += [(path, module, "forward") for path, module in model.named_modules()]
    methods = [(path, module, name) for path, module, name in methods if name not in vars(module)]
    for path, module, name in methods:
        vars(module)[name] = watch(path, name, getattr(module, name))
    try:
        yield calls
    finally:
        for _, module, name in methods:
            del vars(module)[name]
    # A model that decodes calls the same few methods over and over.
    calls[:] = list({(call["module"], call["method"]): call for call in calls}.values())[-_MOST_CALLS:]


def _added_methods(model: nn.Module) -> list[str]:
    """Returns the public methods that the model's class adds to those of its libraries, such as `encode`."""
    classes = [x for x in type(model).__mro__ if x.__module__.split(".")[0] not in ("torch", "transformers")]
    names = {name for x in classes for name, member in vars(x).items() if inspect.isfunction(member)}
    return sorted(name for name in names if not name.startswith("_") and not hasattr(nn.Module, name))


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor) and value.layout == torch.strided:
        form = {"dtype": str(value.dtype).removeprefix("torch."), "shape": list(value.shape)}
        if value.numel() and not (value.is_floating_point() or value.is_complex()):
            # Other integers might be no valid ids. Those in between say next to nothing of the data.
            form["range"] = [int(value.min()), int(value.max())]
        return {"tensor": form}
    if type(value) in (list, tuple):
        return {type(value).__name__: list(map(_describe, value))}
    if type(value) is dict and all(isinstance(name, str) for name in value):
        return {"dict": {name: _describe(item) for name, item in value.items()}}
    if value is None or type(value) in (bool, int, float):
        return value
    raise _NotPlain


def _make_noise(description: Any, rng: np.random.RandomState, device: torch.device) -> Any:
    """`RandomState` draws the same numbers in every version of NumPy."""
    if not isinstance(description, dict):
        return description
    ((kind, content),) = description.items()
    if kind == "dict":
        return {name: _make_noise(item, rng, device) for name, item in content.items()}
    if kind != "tensor":
        items = [_make_noise(item, rng, device) for item in content]
        return items if kind == "list" else tuple(items)
    if "range" in content:
        values = rng.randint(content["range"][0], content["range"][1] + 1, content["shape"])
    else:
        values = rng.standard_normal(content["shape"])
    return torch.as_tensor(values).to(device, getattr(torch, content["dtype"]))


def repeat_calls(model: nn.Module, state: TrainState, precision: str, calls: Sequence[Call]) -> list[Call]:
    """Returns the calls with the "outputs" that the state's weights give on noise, in eval mode.

    It leaves out a call that fails, since noise needn't be a valid input, and a method may have been renamed.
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
        repeated.append(call | {"outputs": [x for x in sample_outputs(outputs) if x["is_float"]]})
    return repeated


def keep_repeatable_calls(
    model: nn.Module, state: TrainState, precision: str, calls: Sequence[Call]
) -> list[Call]:
    """Returns the calls that draw no random numbers, which would differ on another device."""
    other_key = state.replace(rng=state.rng ^ 1)
    first, second = (repeat_calls(model, start, precision, calls) for start in (state, other_key))
    return [call for call in first if call in second]


def sample_outputs(outputs: Tree) -> Sampled:
    """Returns evenly spaced values of the first few tensors, with 0 for any that isn't finite."""
    samples = []
    for tensor in _tensors_in(outputs)[:_MOST_TENSORS]:
        flat = tensor.detach().reshape(-1)
        places = np.linspace(0, len(flat) - 1, min(len(flat), _MOST_VALUES)).astype(np.int64)
        values = flat[torch.from_numpy(places).to(flat.device)].cpu().double().nan_to_num(0, 0, 0)
        samples.append(
            {"shape": list(tensor.shape), "values": values.tolist(), "is_float": tensor.is_floating_point()}
        )
    return samples


def _tensors_in(outputs: Tree) -> list[Tensor]:
    return [x for x in tensors_in(outputs) if x.layout == torch.strided and not x.is_complex()]


def has_same_outputs(recorded: Sampled, now: Sampled, tolerance: float) -> bool:
    """Returns whether each recorded tensor is still among the outputs, its floats within a relative error."""

    def matches(old: dict[str, Any], new: dict[str, Any]) -> bool:
        if old["shape"] != new["shape"]:
            return False
        error = np.linalg.norm(np.subtract(old["values"], new["values"]))
        return bool(error <= (tolerance * np.linalg.norm(old["values"]) if old["is_float"] else 0))

    return all(any(matches(old, new) for new in now) for old in recorded)
