"""Assertions for your own steps and states. They compare bits, so NaN equals NaN and 0.0 isn't -0.0."""

import copy
import random
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from purestep.core.keys import key, seed_all_generators
from purestep.core.object_contents import find_contents
from purestep.core.tensor_bytes import raw_bytes
from purestep.core.trees import Tree, clone, named_leaves
from purestep.replay.tracing.culprit import NO_OPERATOR, find_unrepeatable_operator
from purestep.utils.errors import join_some

__all__ = ["assert_deterministic", "assert_pure", "assert_trees_equal"]

Step = Callable[[Any, Any], Tree]


def assert_trees_equal(first: Tree, second: Tree) -> None:
    """Asserts that two trees have the same leaves, with the same dtypes, shapes and bits.

    Args:
        first: a state, a dictionary of metrics, or any other tree of tensors, arrays and plain values.
        second: the tree to compare it with.

    Raises:
        AssertionError: naming the leaves that differ, and how.

    Example:
        >>> import torch
        >>> from purestep.testing import assert_trees_equal
        >>> assert_trees_equal({"w": torch.ones(2)}, {"w": torch.ones(2)})
        >>> assert_trees_equal({"w": torch.ones(2)}, {"w": torch.tensor([1.0, 2.0])})
        Traceback (most recent call last):
        AssertionError: The trees differ: w (1 of 2 elements).
    """
    _assert_same(_list_leaves(first), _list_leaves(second), "The trees differ")


def assert_deterministic(step: Step, state: Tree, batch: Tree, repeats: int = 2) -> None:
    """Asserts that `step(state, batch)` gives the same bits each time, however the global RNGs stand.

    Args:
        step: any function of a state and a batch.
        state: its first argument. Each call gets a copy.
        batch: its second argument. Each call gets a copy.
        repeats: the number of calls to compare.

    Raises:
        AssertionError: naming the results that differ, the first operator whose outputs do, and its module.

    Example:
        >>> import torch
        >>> from purestep.testing import assert_deterministic
        >>> assert_deterministic(lambda state, batch: state + batch, torch.zeros(2), torch.ones(2))
    """

    def take_step() -> Tree:
        return step(clone(state), clone(batch))

    results = []
    for seed in range(repeats):
        with _seed_global_rngs(seed):
            results.append(_copy_leaves(take_step()))
        differences = _list_differences(results[0], results[-1])
        if differences:
            culprit = find_unrepeatable_operator(take_step, max(repeats, 3))
            cause = culprit.text if culprit else NO_OPERATOR
            raise AssertionError(
                f"The same arguments gave other results: {join_some(differences, 20)}.\n{cause}"
            )


def assert_pure(step: Step, state: Tree, batch: Tree, *modules: nn.Module) -> None:
    """Asserts that a step is deterministic, and changes no argument, global RNG or module.

    Args:
        step: any function of a state and a batch.
        state: its first argument. The step gets a copy.
        batch: its second argument. The step gets a copy.
        modules: the modules that the step uses, whose tensors and plain attributes must stay as they are.

    Raises:
        AssertionError: naming what the step has changed.

    Example:
        >>> import torch, purestep
        >>> from purestep.testing import assert_pure
        >>> model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Dropout())
        >>> optimizer = purestep.adam(1e-3)
        >>> train_step = purestep.make_train_step(model, lambda model, x: model(x).mean(), optimizer)
        >>> assert_pure(train_step, purestep.init_state(model, optimizer), torch.ones(4, 2), model)
    """
    arguments = clone({"state": state, "batch": batch})
    arguments_before = _copy_leaves(arguments)
    modules_before = _copy_module_contents(modules)
    with _seed_global_rngs(0):
        rngs_before = _read_rng_states()
        step(arguments["state"], arguments["batch"])
        rngs_after = _read_rng_states()
    _assert_same(arguments_before, _copy_leaves(arguments), "The step changed its arguments")
    _assert_same(rngs_before, rngs_after, "The step drew from a global RNG")
    _assert_same(modules_before, _copy_module_contents(modules), "The step changed a module")
    assert_deterministic(step, state, batch)


def _list_leaves(tree: Tree) -> dict[str, Any]:
    """Returns a tree's leaves by name, also those inside dataclasses and other objects."""
    leaves = {}
    for name, leaf in named_leaves(tree).items():
        for path, value in find_contents(leaf).items():
            leaves[_join_names("/", name, path)] = value
    return leaves


def _join_names(separator: str, *names: str) -> str:
    return separator.join(name for name in names if name)


def _copy_leaves(tree: Tree) -> dict[str, Any]:
    return {name: _copy_leaf(leaf) for name, leaf in _list_leaves(tree).items()}


def _copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach().clone()
    return copy.copy(leaf) if isinstance(leaf, np.ndarray | set | bytearray) else leaf


def _assert_same(first: dict[str, Any], second: dict[str, Any], problem: str) -> None:
    differences = _list_differences(first, second)
    if differences:
        raise AssertionError(f"{problem}: {join_some(differences, 20)}.")


def _list_differences(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    """Returns a text such as "params/bias (2 of 3 elements)" for each leaf that differs."""
    differences = []
    for name in first | second:
        is_in_both = name in first and name in second
        difference = _describe_difference(first[name], second[name]) if is_in_both else "only in one"
        if difference:
            differences.append(f"{name or 'the value'} ({difference})")
    return differences


def _describe_difference(first: Any, second: Any) -> str | None:
    """Returns how two leaves differ, or None if they are the same."""
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        numeric_kinds = "biufc"
        if first.dtype.kind in numeric_kinds and second.dtype.kind in numeric_kinds:
            first, second = torch.tensor(first.copy()), torch.tensor(second.copy())
        else:
            first, second = first.tolist(), second.tolist()
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return None if repr(first) == repr(second) else f"{first!r:.40} against {second!r:.40}"
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return f"{first.dtype}{list(first.shape)} against {second.dtype}{list(second.shape)}"
    byte_differs = raw_bytes(first) != raw_bytes(second)
    if not byte_differs.any():
        return None
    return f"{byte_differs.reshape(first.numel(), -1).any(1).sum()} of {first.numel()} elements"


def _copy_module_contents(modules: tuple[nn.Module, ...]) -> dict[str, Any]:
    """Returns copies of every submodule's tensors and plain attributes, also those inside containers."""
    copies = {}
    for number, root in enumerate(modules):
        for path, module in root.named_modules(prefix=f"module{number}" if number else ""):
            for attribute, value in vars(module).items():
                shown_attribute = "" if attribute in ("_parameters", "_buffers") else attribute
                for name, leaf in named_leaves(value).items():
                    if isinstance(leaf, Tensor | np.ndarray | int | float | str):
                        copies[_join_names(".", path, shown_attribute, name)] = _copy_leaf(leaf)
    return copies


def _read_rng_states() -> dict[str, Any]:
    states = {
        "torch": torch.get_rng_state(),
        "numpy": hash(repr(np.random.get_state())),
        "random": hash(random.getstate()),
    }
    if torch.cuda.is_initialized():
        index = torch.cuda.current_device()
        states[f"cuda:{index}"] = torch.cuda.get_rng_state(index)
    return states


def _seed_global_rngs(seed: int) -> AbstractContextManager[None]:
    return seed_all_generators(key(seed), torch.device("cuda") if torch.cuda.is_initialized() else None)
