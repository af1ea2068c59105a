"""Assertions for your own steps and states. They compare bits, so NaN equals NaN and 0.0 isn't -0.0."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from purestep.core.contents import contents
from purestep.core.keys import key, seeded_with_python_and_numpy
from purestep.core.trees import Tree, clone, named_leaves, raw_bytes
from purestep.replay.tracing.comparing import NO_OPERATOR, unrepeatable_operator
from purestep.utils.errors import some

__all__ = ["assert_deterministic", "assert_pure", "assert_trees_equal"]

Step = Callable[[Any, Any], Tree]


def assert_trees_equal(first: Tree, second: Tree) -> None:
    """Fails, naming the leaves, unless both have the same leaves with the same dtype, shape and bits."""
    _assert_same(_leaves(first), _leaves(second), "The trees differ")


def assert_deterministic(step: Step, state: Tree, batch: Tree, repeats: int = 2) -> None:
    """Fails unless `step(state, batch)` gives the same bits each time, however the global RNGs stand.

    A failure also names the first operator whose outputs differ, and its module.
    """
    results = []
    for seed in range(repeats):
        with _global_rngs_seeded(seed):
            results.append(_snapshot(step(clone(state), clone(batch))))
        if differences := _differences(results[0], results[-1]):
            culprit = unrepeatable_operator(lambda: step(clone(state), clone(batch)), max(repeats, 3))
            cause = culprit.text if culprit else NO_OPERATOR
            raise AssertionError(f"The same arguments gave other results: {some(differences, 20)}.\n{cause}")


def assert_pure(step: Step, state: Tree, batch: Tree, *modules: nn.Module) -> None:
    """Fails if the step changes its arguments, a global RNG or one of `modules`, or isn't deterministic."""
    arguments = clone({"state": state, "batch": batch})
    arguments_before = _snapshot(arguments)
    modules_before = _module_contents(modules)
    with _global_rngs_seeded(0):
        rngs_before = _rng_states()
        step(arguments["state"], arguments["batch"])
        rngs_after = _rng_states()
    _assert_same(arguments_before, _snapshot(arguments), "The step changed its arguments")
    _assert_same(rngs_before, rngs_after, "The step drew from a global RNG")
    _assert_same(modules_before, _module_contents(modules), "The step changed a module")
    assert_deterministic(step, state, batch)


def _leaves(tree: Tree) -> dict[str, Any]:
    """Also those inside dataclasses and other objects."""
    return {
        "/".join(filter(None, (name, path))): value
        for name, leaf in named_leaves(tree).items()
        for path, value in contents(leaf).items()
    }


def _snapshot(tree: Tree) -> dict[str, Any]:
    return {name: _copied(leaf) for name, leaf in _leaves(tree).items()}


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach().clone()
    return copy.copy(leaf) if isinstance(leaf, np.ndarray | set | bytearray) else leaf


def _assert_same(first: dict[str, Any], second: dict[str, Any], problem: str) -> None:
    if differences := _differences(first, second):
        raise AssertionError(f"{problem}: {some(differences, 20)}.")


def _differences(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    return [
        f"{name or 'the value'} ({how})"
        for name in {**first, **second}
        if (
            how := _difference(first[name], second[name])
            if name in first and name in second
            else "only in one"
        )
    ]


def _difference(first: Any, second: Any) -> str | None:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        if first.dtype.kind in "biufc" and second.dtype.kind in "biufc":
            first, second = torch.tensor(first.copy()), torch.tensor(second.copy())
        else:
            first, second = first.tolist(), second.tolist()
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return None if repr(first) == repr(second) else f"{first!r:.40} against {second!r:.40}"
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return f"{first.dtype}{list(first.shape)} against {second.dtype}{list(second.shape)}"
    differing = raw_bytes(first) != raw_bytes(second)
    if not differing.any():
        return None
    return f"{differing.reshape(first.numel(), -1).any(1).sum()} of {first.numel()} elements"


def _module_contents(modules: tuple[nn.Module, ...]) -> dict[str, Any]:
    """Copies of the tensors and plain attributes of every submodule, also inside lists and dictionaries."""
    found = {}
    for number, root in enumerate(modules):
        for path, module in root.named_modules(prefix=f"module{number}" if number else ""):
            for attribute, value in vars(module).items():
                for name, leaf in named_leaves(value).items():
                    if isinstance(leaf, Tensor | np.ndarray | int | float | str):
                        is_member = attribute in ("_parameters", "_buffers")
                        found[".".join(filter(None, (path, "" if is_member else attribute, name)))] = _copied(
                            leaf
                        )
    return found


def _rng_states() -> dict[str, Any]:
    states = {
        "torch": torch.get_rng_state(),
        "numpy": hash(repr(np.random.get_state())),
        "random": hash(random.getstate()),
    }
    return states | {f"cuda:{index}": torch.cuda.get_rng_state(index) for index in _cuda_devices()}


def _cuda_devices() -> list[int]:
    return [torch.cuda.current_device()] if torch.cuda.is_initialized() else []


@contextmanager
def _global_rngs_seeded(seed: int) -> Iterator[None]:
    with seeded_with_python_and_numpy(key(seed), torch.device("cuda") if _cuda_devices() else None):
        yield
