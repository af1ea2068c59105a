"""Trades time for memory: chosen modules keep only their inputs, and run again in the backward pass.

With autograd that is `torch.utils.checkpoint`. It relies on hooks that `torch.func` forbids, so for that
there is an `autograd.Function`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from itertools import count
from typing import Any, NoReturn

import numpy as np
import optree
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from purestep.core.attributes import derives_weights
from purestep.core.contents import contents
from purestep.core.functional import Caller
from purestep.core.keys import generators_of
from purestep.core.trees import clone
from purestep.utils.errors import UserError, require, some


def outermost_modules(model: nn.Module, patterns: Sequence[str]) -> list[nn.Module]:
    """The modules whose names match, without those that lie inside another of them."""
    modules = dict(model.named_modules())
    del modules[""]
    chosen: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = {name for name in modules if fnmatchcase(name, pattern)}
        outline = [name for name in modules if name.count(".") < 3]
        require(
            found, f"The recompute pattern {pattern!r} matches no module. There are: {some(outline, 20)}."
        )
        chosen |= found
    inside = tuple(f"{name}." for name in chosen)
    outermost = {
        name: module for name, module in modules.items() if name in chosen and not name.startswith(inside)
    }
    derived = [name for name, module in outermost.items() if derives_weights(module)]
    require(not derived, f"A hook computes the weights of {some(derived)}. Recompute a module around it.")
    return list(outermost.values())


@contextmanager
def recomputing(modules: Sequence[nn.Module], backward: str) -> Iterator[None]:
    for module in modules:
        module.forward = partial(_forward, module, backward)
    try:
        yield
    finally:
        for module in modules:
            del module.forward


def call_recomputed(module: nn.Module, *args: Any) -> Any:
    """Returns `module(*args)`, and keeps only the arguments for the backward pass. Both kinds of it work."""
    return _forward(module, "func", *args)


def _forward(module: nn.Module, backward: str, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return type(module).forward(module, *args, **kwargs)
    params, buffers = dict(module.named_parameters(remove_duplicate=False)), dict(module.named_buffers())
    # The second run starts from the buffers that the first one found, and its writes are dropped.
    leaves, structure = optree.tree_flatten((params, buffers, clone(buffers), args, kwargs))  # type: ignore[arg-type,var-annotated]
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    constants = {index: leaf for index, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}
    conditions = _conditions_now(module, tensors[0].device)

    def call(again: bool, *tensors: Tensor) -> Any:
        given = iter(tensors)
        filled = [constants[i] if i in constants else next(given) for i in range(structure.num_leaves)]
        rebuilt: Any = structure.unflatten(filled)
        params, buffers, earlier_buffers, args, kwargs = rebuilt
        weights = params | (clone(earlier_buffers) if again else buffers)
        # The module's own hooks have run around this function, so it is `forward` alone that is called.
        run = partial(type(module).forward, module, *args, **kwargs)
        with conditions() if again else _repeatable(module, args, kwargs):
            swapped = {f"model.{name}": tensor for name, tensor in weights.items()}
            return torch.func.functional_call(Caller(module), swapped, (run,), tie_weights=False)

    if backward == "func":
        return _Recomputed.apply(call, *tensors)
    # checkpoint checks that its arguments aren't overwritten before the second run, as the buffers will be.
    runs, watched = count(), [x for x in tensors if not any(x is buffer for buffer in buffers.values())]
    return checkpoint(
        lambda *_: call(next(runs) > 0, *tensors), *watched, use_reentrant=False, preserve_rng_state=False
    )


@contextmanager
def _repeatable(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
    """Refuses arguments with which a second run would compute something else, or lose a gradient."""
    arguments = {f"number {index + 1}": value for index, value in enumerate(args)} | kwargs

    def refuse(name: str, problem: str) -> NoReturn:
        raise UserError(
            f"{type(module).__name__} can't be recomputed, because its argument {name} "
            f"({type(arguments[name]).__name__}) {problem}. For a key/value cache, pass use_cache=False."
        )

    def snapshot(value: object) -> dict[str, object]:
        found = contents(value).items()
        return {path: (id(x), x._version) if isinstance(x, Tensor) else _identity(x) for path, x in found}

    for name, value in arguments.items():
        others = (leaf for leaf in optree.tree_leaves(value) if not isinstance(leaf, Tensor))
        if any(isinstance(x, Tensor) and x.requires_grad for leaf in others for x in contents(leaf).values()):
            refuse(name, "hides tensors that need a gradient")
    before = {name: snapshot(value) for name, value in arguments.items()}
    yield
    for name, value in arguments.items():
        if snapshot(value) != before[name]:
            refuse(name, "is changed by the call")


def _identity(value: object) -> object:
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return repr(value) if isinstance(value, int | float | str | set) else id(value)


def _conditions_now(module: nn.Module, device: torch.device) -> Callable[[], Any]:
    """A context that brings back the present random state, autocast and train or eval modes."""
    generators, parts = generators_of(device), list(module.modules())
    autocast = {
        "dtype": torch.get_autocast_dtype(device.type),
        "enabled": torch.is_autocast_enabled(device.type),
    }

    def read() -> tuple[list[Tensor], list[bool]]:
        return [generator.get_state() for generator in generators], [part.training for part in parts]

    def write(states: list[Tensor], modes: list[bool]) -> None:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        for part, training in zip(parts, modes, strict=True):
            part.training = training

    with torch._C._DisableFuncTorch():  # Or the states would come wrapped, and couldn't be set again.
        then = read()

    @contextmanager
    def conditions() -> Iterator[None]:
        with torch._C._DisableFuncTorch():
            now = read()
        write(*then)
        try:
            with torch.autocast(device.type, cache_enabled=False, **autocast):  # type: ignore[arg-type]
                yield
        finally:
            write(*now)

    return conditions


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(call: Callable[..., Any], *tensors: Tensor) -> Any:
        return call(False, *tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        wanted = {index: tensor for index, tensor in enumerate(tensors) if ctx.needs_input_grad[1 + index]}

        def again(wanted: dict[int, Tensor]) -> tuple[Tensor, ...]:
            outputs = ctx.call(True, *(wanted.get(index, tensor) for index, tensor in enumerate(tensors)))
            return outputs if isinstance(outputs, tuple) else (outputs,)

        (found,) = torch.func.vjp(again, wanted)[1](grads, retain_graph=False, create_graph=False)
        return None, *(found.get(index) for index in range(len(tensors)))
