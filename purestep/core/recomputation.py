"""Trades time for memory: chosen modules keep only their inputs, and run again in the backward pass.

With autograd that is `torch.utils.checkpoint`. It relies on hooks that `torch.func` forbids, so for that
there is an `autograd.Function`.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NoReturn

import numpy as np
import optree
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from purestep.core.attributes import derives_weights
from purestep.core.functional import Caller
from purestep.core.keys import list_generators
from purestep.core.object_contents import find_contents
from purestep.core.patterns import list_patterns
from purestep.core.trees import clone
from purestep.utils.errors import UserError, join_some, require


def find_recomputed_modules(model: nn.Module, patterns: Sequence[str]) -> list[nn.Module]:
    """Returns the modules of `model` that match the `patterns`, without those inside another of them."""
    modules = dict(model.named_modules())
    del modules[""]
    chosen: set[str] = set()
    for pattern in list_patterns(patterns):
        matches = {name for name in modules if fnmatchcase(name, pattern)}
        if not matches:
            upper_names = [name for name in modules if name.count(".") < 3]
            raise UserError(
                f"The recompute pattern {pattern!r} matches no module. There are: "
                f"{join_some(upper_names, 20)}."
            )
        chosen |= matches
    prefixes = tuple(f"{name}." for name in chosen)
    outermost = {
        name: module for name, module in modules.items() if name in chosen and not name.startswith(prefixes)
    }
    derived = [name for name, module in outermost.items() if derives_weights(module)]
    require(
        not derived, f"A hook computes the weights of {join_some(derived)}. Recompute a module around it."
    )
    return list(outermost.values())


@contextmanager
def recompute_activations(modules: Sequence[nn.Module], backward: str) -> Iterator[None]:
    """Makes the `modules` keep only their inputs within the block. `backward` is "autograd" or "func"."""
    for module in modules:
        module.forward = partial(_run_forward, module, backward)
    try:
        yield
    finally:
        for module in modules:
            del module.forward


def call_recomputed(module: nn.Module, *args: Any) -> Any:
    """Returns `module(*args)`, and keeps only the arguments for the backward pass, whichever kind it is."""
    return _run_forward(module, "func", *args)


def _run_forward(module: nn.Module, backward: str, /, *args: Any, **kwargs: Any) -> Any:
    """Returns `module.forward(*args, **kwargs)`, and arranges for the backward pass to run that again."""
    if not torch.is_grad_enabled():
        return type(module).forward(module, *args, **kwargs)
    params = dict(module.named_parameters(remove_duplicate=False))
    buffers = dict(module.named_buffers())
    # The second run starts from the buffers that the first one found, and its writes are dropped.
    leaves, structure = optree.tree_flatten((params, buffers, clone(buffers), args, kwargs))  # type: ignore[arg-type,var-annotated]
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    constants = {index: leaf for index, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}
    restore_conditions = _capture_conditions(module, tensors[0].device)

    def call(is_second_run: bool, *tensors: Tensor) -> Any:
        remaining = iter(tensors)
        filled = [constants[i] if i in constants else next(remaining) for i in range(structure.num_leaves)]
        rebuilt: Any = structure.unflatten(filled)
        params, buffers, earlier_buffers, args, kwargs = rebuilt
        weights = params | (clone(earlier_buffers) if is_second_run else buffers)
        # The module's hooks have run around this function, so only `forward` is called.
        run = partial(type(module).forward, module, *args, **kwargs)
        with restore_conditions() if is_second_run else _require_repeatable(module, args, kwargs):
            swapped = {f"model.{name}": tensor for name, tensor in weights.items()}
            return torch.func.functional_call(Caller(module), swapped, (run,), tie_weights=False)

    if backward == "func":
        return _RecomputedFunction.apply(call, *tensors)
    runs = itertools.count()
    # checkpoint checks that its arguments aren't overwritten before the second run, as the buffers will be.
    buffer_ids = set(map(id, buffers.values()))
    watched = [tensor for tensor in tensors if id(tensor) not in buffer_ids]
    return checkpoint(
        lambda *_: call(next(runs) > 0, *tensors), *watched, use_reentrant=False, preserve_rng_state=False
    )


@contextmanager
def _require_repeatable(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
    """Refuses arguments with which a second run of the block would compute otherwise, or lose a gradient."""
    arguments = {f"number {index + 1}": value for index, value in enumerate(args)} | kwargs

    def refuse(name: str, problem: str) -> NoReturn:
        raise UserError(
            f"{type(module).__name__} can't be recomputed, because its argument {name} "
            f"({type(arguments[name]).__name__}) {problem}. For a key/value cache, pass use_cache=False."
        )

    for name, value in arguments.items():
        if _hides_gradient(value):
            refuse(name, "hides tensors that need a gradient")
    before = {name: _summarise_contents(value) for name, value in arguments.items()}
    yield
    for name, value in arguments.items():
        if _summarise_contents(value) != before[name]:
            refuse(name, "is changed by the call")


def _hides_gradient(argument: Any) -> bool:
    """Returns whether a tensor that needs a gradient lies inside an object that optree doesn't open."""
    for leaf in optree.tree_leaves(argument):
        if isinstance(leaf, Tensor):
            continue
        if any(isinstance(x, Tensor) and x.requires_grad for x in find_contents(leaf).values()):
            return True
    return False


def _summarise_contents(argument: object) -> dict[str, object]:
    """Returns a dictionary that changes whenever something inside the argument does."""
    summaries: dict[str, object] = {}
    for path, value in find_contents(argument).items():
        if isinstance(value, Tensor):
            summaries[path] = (id(value), value._version)
        elif isinstance(value, np.ndarray):
            summaries[path] = value.tobytes()
        elif isinstance(value, int | float | str | set):
            summaries[path] = repr(value)
        else:
            summaries[path] = id(value)
    return summaries


def _capture_conditions(
    module: nn.Module, device: torch.device
) -> Callable[[], AbstractContextManager[None]]:
    """Returns a context manager that brings back the present random state, autocast and module modes."""
    generators = list_generators(device)
    submodules = list(module.modules())
    autocast_dtype = torch.get_autocast_dtype(device.type)
    is_autocast_on = torch.is_autocast_enabled(device.type)

    def read() -> tuple[list[Tensor], list[bool]]:
        with torch._C._DisableFuncTorch():  # Otherwise the states would come wrapped, and couldn't be set.
            states = [generator.get_state() for generator in generators]
        return states, [submodule.training for submodule in submodules]

    def write(states: list[Tensor], modes: list[bool]) -> None:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        for submodule, training in zip(submodules, modes, strict=True):
            submodule.training = training

    at_first_run = read()

    @contextmanager
    def restore_conditions() -> Iterator[None]:
        before_second_run = read()
        write(*at_first_run)
        try:
            with torch.autocast(device.type, autocast_dtype, enabled=is_autocast_on, cache_enabled=False):
                yield
        finally:
            write(*before_second_run)

    return restore_conditions


class _RecomputedFunction(torch.autograd.Function):
    """A function that saves only its inputs, and differentiates a second run of `call` with `torch.func`."""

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

        def run_again(wanted: dict[int, Tensor]) -> tuple[Tensor, ...]:
            outputs = ctx.call(True, *(wanted.get(index, tensor) for index, tensor in enumerate(tensors)))
            return outputs if isinstance(outputs, tuple) else (outputs,)

        pullback = torch.func.vjp(run_again, wanted)[1]
        (input_grads,) = pullback(grads, retain_graph=False, create_graph=False)
        return None, *(input_grads.get(index) for index in range(len(tensors)))
