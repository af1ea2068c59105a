"""Tries the loss on one shard before the first step, and refuses what a state can't carry over."""

import math
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from purestep.core.attributes import assignments_of, name_attribute
from purestep.core.backward import DETACHED, SHARED_WRITE, naming_autograd
from purestep.core.checks.findings import Checks
from purestep.core.checks.hidden_state import find_changes
from purestep.core.checks.parts_and_whole import HeldStill, rounding_tolerance
from purestep.core.checks.weight_writes import WriteWatch
from purestep.core.keys import seeded_with_python_and_numpy
from purestep.core.losses import WholeBatch
from purestep.core.objective import Shard, as_loss
from purestep.core.passes import Passes
from purestep.core.snapshots import leaving_unchanged
from purestep.core.state import TrainState
from purestep.core.trees import Params, clone, map_tensors, tensors_in
from purestep.utils.errors import UserError, require, some

_MANY_STEPS = 1_000_003
_Numbers = dict[tuple[str, str], float]  # plain attributes, by their module's path and their name


class _Trial(NamedTuple):
    values: Tensor  # float64 [terms]
    leaves: list[Tensor]  # the tensors that `backward()` would give a gradient
    written: list[str]
    assigns_data: bool
    is_whole_batch: bool


def rehearse(
    passes: Passes, state: TrainState, shard: Shard, rng: Tensor, checks: Checks, backward: str
) -> None:
    """Runs the forward pass twice, and notes in `checks.findings` what it writes and what it returns.

    Call it within `trying_out`, so that the second pass finds what the first has left in the model.
    """
    before = _list_numbers(passes.model)
    first = _try(passes, state, shard, rng)
    after_first = _list_numbers(passes.model)
    second = _try(passes, state, shard, rng)
    _require_own_parameters(passes, state, shard, first, second)
    if checks.must_repeat:
        changed = [
            name_attribute(*place) for place, value in after_first.items() if before.get(place) != value
        ]
        _require_no_hidden_state(passes, state, shard, rng, (first, second), changed)
        _require_no_counter(passes, state, shard, rng, second, after_first)
    if trained := [name for name in first.written if name in state.params]:
        require(passes.may_write, f"The forward pass overwrites the weight {some(trained)}. {SHARED_WRITE}")
    require(
        backward == "autograd" or not first.assigns_data,
        "The loss assigns to a tensor's .data, which torch.func can't run. Leave out `backward` and "
        "`compile`.",
    )
    checks.findings.written, checks.findings.is_whole_batch = first.written, first.is_whole_batch


def _try(passes: Passes, state: TrainState, shard: Shard, rng: Tensor) -> _Trial:
    model, watch = passes.model, None
    try:
        with passes.forward(state, rng, with_grad=True) as weights:
            given, versions = dict(weights), {name: x._version for name, x in weights.items()}
            watch = WriteWatch(given, {id(passes.holder.tensor(name)) for name in weights})
            with watch:
                result = passes.objective.call(model, shard)
                if is_whole_batch := isinstance(result, WholeBatch):
                    shards = passes.objective.shards
                    result = result.loss(map_tensors(lambda x: torch.cat([x] * shards), result.outputs))
            totals = [term.total for term in as_loss(result).terms.values()]
            leaves = _find_leaves(totals)
    finally:
        if watch:
            watch.undo_()
    written = [
        name
        for name, tensor in given.items()
        if name in watch.originals or weights[name] is not tensor or tensor._version != versions[name]
    ]
    values = torch.stack([total.detach().double().cpu() for total in totals])
    return _Trial(values, leaves, written, watch.assigns_data, is_whole_batch)


def _find_leaves(totals: list[Tensor]) -> list[Tensor]:
    waiting, seen, leaves = (
        [x.grad_fn for x in totals],
        set(),
        [x for x in totals if x.requires_grad and x.is_leaf],
    )
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if type(node).__name__ == "AccumulateGrad":
            leaves.append(node.variable)  # type: ignore[attr-defined]
        waiting += [following for following, _ in node.next_functions]
    return leaves


def _require_own_parameters(
    passes: Passes, state: TrainState, shard: Shard, first: _Trial, second: _Trial
) -> None:
    """A leaf that the loss makes anew each time, as for a gradient penalty, is no parameter."""
    known = {id(passes.holder.tensor(name)) for name in state.weights()} | set(
        map(id, tensors_in(shard.batch))
    )
    lasting = set(map(id, second.leaves))
    foreign = [leaf for leaf in first.leaves if id(leaf) in lasting and id(leaf) not in known]
    require(
        not foreign,
        f"The loss depends on {len(foreign)} parameter(s) outside the model that it is given, of shape "
        f"{some([list(leaf.shape) for leaf in foreign], 3)}, which would never be trained. Make their "
        "module, such as a criterion, a part of the model. If they should stay as they are, call "
        "requires_grad_(False).",
    )
    require(first.leaves, DETACHED)


def _require_no_hidden_state(
    passes: Passes,
    state: TrainState,
    shard: Shard,
    rng: Tensor,
    trials: tuple[_Trial, _Trial],
    changed: list[str],
) -> None:
    """`changed` are the attributes that the first of the `trials` has set, as one that initialises does."""
    first, second = trials
    if _is_close(first, second, 0):
        return
    objects = {"model": passes.model, "loss_fn": passes.objective.loss_fn}
    names = find_changes(objects, lambda: _try(passes, state, shard, rng))
    # Without deterministic algorithms, rounding alone may differ.
    tolerance = rounding_tolerance(state, passes.precision)
    if names or not _is_close(first, second, tolerance / 10):
        raise UserError(_describe_hidden_state(names or changed))


def _require_no_counter(
    passes: Passes, state: TrainState, shard: Shard, rng: Tensor, second: _Trial, after_first: _Numbers
) -> None:
    """A counter may show only after many steps, as with a warm-up. So each is moved far ahead."""
    names = []
    for (path, name), value in _list_numbers(passes.model).items():
        if (change := value - after_first.get((path, name), value)) and not isinstance(value, bool):
            setattr(passes.model.get_submodule(path), name, value + _MANY_STEPS * change)
            names.append(name_attribute(path, name))
    if names and not _is_close(second, _try(passes, state, shard, rng), 1e-6):
        raise UserError(_describe_hidden_state(names))


def require_no_use_of_attributes(passes: Passes, state: TrainState, shard: Shard) -> None:
    """Refuses a loss whose result depends on the tensors that earlier steps have left in attributes."""
    model, trials = passes.model, []
    names = [
        name_attribute(path, assignment.key)
        for path, module in model.named_modules()
        for assignment in assignments_of(model)
        if assignment.table is vars(module) or assignment.table is module._buffers
    ]
    for is_resumed in (False, True):
        with leaving_unchanged(model):
            if is_resumed:
                assignments_of(model).clear()
            trials.append(_try(passes, state, shard, state.rng))
    if not _is_close(trials[0], trials[1], rounding_tolerance(state, passes.precision) / 10):
        raise UserError(_describe_hidden_state(names))


def _list_numbers(model: nn.Module) -> _Numbers:
    return {
        (path, name): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if type(value) in (int, float, bool) and math.isfinite(value)
    }


def _is_close(first: _Trial, second: _Trial, tolerance: float) -> bool:
    same_terms = first.values.shape == second.values.shape
    return same_terms and torch.allclose(first.values, second.values, tolerance, 0, equal_nan=True)


def _describe_hidden_state(names: list[str]) -> str:
    cause = (
        f"it changes {some(names, 3)}" if names else "it draws from a generator that isn't torch's global one"
    )
    return (
        f"The loss gives another result each time for the same state and batch, because {cause}. No "
        "checkpoint holds that, so a resumed run would differ. Keep it in a buffer of the model, give the "
        "loss an argument `step`, or draw from the global generators. In a run, deterministic=False allows "
        "it."
    )


def compare_with_backward(passes: Passes, state: TrainState, shard: Shard, rng: Tensor) -> list[str]:
    """Refuses unless `torch.func` gives the gradient of `backward()`. Returns the parameters without one."""
    device, tolerance = state.device(), 10 * rounding_tolerance(state, passes.precision)

    def differentiate(backward: str, is_held_still: bool) -> Params:
        with (
            naming_autograd() if backward == "func" else nullcontext(),
            # Autograd would recompute outside of `HeldStill`.
            passes.training(state.frozen, backward, recomputes=backward == "func" or not is_held_still),
            seeded_with_python_and_numpy(rng, device),
            HeldStill() if is_held_still else nullcontext(),
        ):
            params, scale = clone(state.params), torch.ones((), device=device)
            sums = passes.differentiate[backward](params, state.buffers, state.frozen, shard, None, scale)
        return {name: grad.to_dense() for name, grad in sums.grads.items()}

    for is_held_still in (False, True):  # The two may lay out their random numbers in other orders.
        expected, actual = differentiate("autograd", is_held_still), differentiate("func", is_held_still)
        floor = 1e-3 * max((float(grad.norm()) for grad in expected.values()), default=0.0)
        differing = [
            name
            for name, grad in expected.items()
            if (actual.get(name, 0) - grad).norm() > tolerance * (grad.norm() + floor)
        ]
        if not differing:
            break
    require(
        not differing,
        f"Under torch.func the gradient of {some(differing)} isn't that of backward(). The loss may hold a "
        "reference to a parameter, or read a tensor that a recomputed module keeps in an attribute. Leave "
        "out `backward` and `compile`.",
    )
    return [name for name in state.params if name not in expected]
