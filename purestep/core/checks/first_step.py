"""Tries the loss on one shard before the first step, and refuses what a state can't carry over."""

import math
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from purestep.core.attributes import get_assignments, name_attribute
from purestep.core.backward import DETACHED, suggest_autograd_on_error
from purestep.core.checks.batch_independence import BatchIndependentMode
from purestep.core.checks.findings import Checks
from purestep.core.checks.hidden_state import find_changes
from purestep.core.checks.term_combination import rounding_tolerance
from purestep.core.checks.weight_writes import SHARED_WRITE, WriteWatch, describe_write
from purestep.core.fsdp.pieces import is_split
from purestep.core.keys import seed_all_generators
from purestep.core.losses import WholeBatch
from purestep.core.shard_loss import Shard, as_loss
from purestep.core.shard_passes import ShardPasses
from purestep.core.snapshots import restore_afterwards
from purestep.core.state import TrainState
from purestep.core.trees import Params, clone, list_tensors, map_tensors
from purestep.utils.errors import UserError, join_some, require

_MANY_STEPS = 1_000_003
_Numbers = dict[tuple[str, str], float]  # plain attributes, by their module's path and their name


class _Trial(NamedTuple):
    """What one forward pass has shown."""

    values: Tensor  # float64 [terms]
    leaves: list[Tensor]  # the tensors that `backward()` would give a gradient
    written: list[str]  # the weights and buffers that the pass has written
    assigns_data: bool  # whether it has assigned to a tensor's `.data`
    is_whole_batch: bool


def check_forward_pass(
    passes: ShardPasses, state: TrainState, shard: Shard, rng: Tensor, checks: Checks, backward: str
) -> None:
    """Runs the forward pass twice, and notes in `checks.findings` what it writes and what it returns.

    Call it within `isolate_trial`, so that the second pass finds what the first has left in the model.

    Args:
        passes: the model and its loss.
        state: the state before the first step. It stays as it is.
        shard: the shard to try.
        rng: that shard's random key.
        checks: says how strict to be, and gets the findings.
        backward: how the step will differentiate, "autograd" or "func".

    Raises:
        UserError: if the step would compute something else than a plain loop, or wouldn't repeat.
    """
    numbers_before = _list_numbers(passes.model)
    first = _run_trial(passes, state, shard, rng)
    numbers_after_first = _list_numbers(passes.model)
    second = _run_trial(passes, state, shard, rng)
    _require_parameters_in_model(passes, state, shard, first, second)
    if checks.must_repeat:
        changed = [
            name_attribute(*place)
            for place, value in numbers_after_first.items()
            if numbers_before.get(place) != value
        ]
        _require_no_hidden_state(passes, state, shard, rng, (first, second), changed)
        _require_no_counter(passes, state, shard, rng, second, numbers_after_first)
    written_params = [name for name in first.written if name in state.params]
    if written_params and not passes.may_write:
        raise UserError(describe_write(written_params, SHARED_WRITE))
    require(
        backward == "autograd" or not first.assigns_data,
        "The loss assigns to a tensor's .data, which torch.func can't run. Leave out `backward` and "
        "`compile`.",
    )
    checks.findings.written = first.written
    checks.findings.is_whole_batch = first.is_whole_batch


def _run_trial(passes: ShardPasses, state: TrainState, shard: Shard, rng: Tensor) -> _Trial:
    """Runs one forward pass, and takes back what that has written to the weights."""
    watch = None
    try:
        with passes.set_up_forward(state, rng, with_grad=True) as weights:
            originals = dict(weights)
            versions = {name: tensor._version for name, tensor in weights.items()}
            whole_names = [name for name, tensor in weights.items() if not is_split(tensor)]
            watch = WriteWatch(originals, {id(passes.lender.get_tensor(name)) for name in whole_names})
            with watch:
                result = passes.shard_loss.call_loss_fn(passes.model, shard)
                is_whole_batch = isinstance(result, WholeBatch)
                if is_whole_batch:  # Copies of this shard's outputs stand in for those of the others.
                    shards = passes.shard_loss.shards
                    result = result.loss(map_tensors(lambda x: torch.cat([x] * shards), result.outputs))
            totals = [term.total for term in as_loss(result).terms.values()]
            leaves = _find_leaves(totals)
    finally:
        if watch:
            watch.undo_()
    written = [
        name
        for name, tensor in originals.items()
        if name in watch.backups or weights[name] is not tensor or tensor._version != versions[name]
    ]
    values = torch.stack([total.detach().double().cpu() for total in totals])
    return _Trial(values, leaves, written, watch.assigns_data, is_whole_batch)


def _find_leaves(totals: list[Tensor]) -> list[Tensor]:
    """Returns the tensors that a backward pass from the `totals` would give a gradient."""
    leaves = [total for total in totals if total.requires_grad and total.is_leaf]
    waiting = [total.grad_fn for total in totals]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if type(node).__name__ == "AccumulateGrad":
            leaves.append(node.variable)  # type: ignore[attr-defined]
        waiting += [following for following, _ in node.next_functions]
    return leaves


def _require_parameters_in_model(
    passes: ShardPasses, state: TrainState, shard: Shard, first: _Trial, second: _Trial
) -> None:
    """Refuses a loss that depends on a parameter outside the model, or on none at all."""
    known_ids = {id(passes.lender.get_tensor(name)) for name in state.weights()}
    known_ids.update(map(id, list_tensors(shard.batch)))
    if passes.lender.sharded:
        known_ids.update(map(id, passes.lender.sharded.list_gathered()))
    # A leaf that the loss makes anew each time, as for a gradient penalty, is no parameter.
    lasting_ids = set(map(id, second.leaves))
    foreign = [leaf for leaf in first.leaves if id(leaf) in lasting_ids and id(leaf) not in known_ids]
    require(
        not foreign,
        f"The loss depends on {len(foreign)} parameter(s) outside the model that it is given, of shape "
        f"{join_some([list(leaf.shape) for leaf in foreign], 3)}, which would never be trained. Make their "
        "module, such as a criterion, a part of the model. If they should stay as they are, call "
        "requires_grad_(False).",
    )
    require(first.leaves, DETACHED)


def _require_no_hidden_state(
    passes: ShardPasses,
    state: TrainState,
    shard: Shard,
    rng: Tensor,
    trials: tuple[_Trial, _Trial],
    changed_by_first: list[str],
) -> None:
    """Refuses a loss whose two `trials` differ.

    If a third trial changes nothing, the message blames the attributes that were `changed_by_first`, as by a
    layer that initialises itself.
    """
    first, second = trials
    if _are_close(first, second, 0):
        return
    objects = {"model": passes.model, "loss_fn": passes.shard_loss.loss_fn}
    changed = find_changes(objects, lambda: _run_trial(passes, state, shard, rng))
    if changed:
        raise UserError(_describe_hidden_state(changed))
    # Without deterministic algorithms, rounding alone may differ.
    if not _are_close(first, second, rounding_tolerance(state, passes.precision) / 10):
        raise UserError(_describe_hidden_state(changed_by_first))


def _require_no_counter(
    passes: ShardPasses, state: TrainState, shard: Shard, rng: Tensor, second: _Trial, after_first: _Numbers
) -> None:
    """Refuses a loss that depends on a counter in an attribute.

    That may show only after many steps, as with a warm-up. So each counter is moved far ahead.
    """
    counters = []
    for (path, name), value in _list_numbers(passes.model).items():
        change = value - after_first.get((path, name), value)
        if change and not isinstance(value, bool):
            setattr(passes.model.get_submodule(path), name, value + _MANY_STEPS * change)
            counters.append(name_attribute(path, name))
    if counters and not _are_close(second, _run_trial(passes, state, shard, rng), 1e-6):
        raise UserError(_describe_hidden_state(counters))


def require_no_use_of_attributes(passes: ShardPasses, state: TrainState, shard: Shard) -> None:
    """Refuses a loss whose result depends on the tensors that earlier steps have left in attributes.

    Args:
        passes: the model and its loss.
        state: the state after some steps.
        shard: the shard to try.
    """
    model = passes.model
    names = []
    for path, module in model.named_modules():
        for assignment in get_assignments(model):
            if assignment.table is vars(module) or assignment.table is module._buffers:
                names.append(name_attribute(path, assignment.key))
    with restore_afterwards(model):
        continued = _run_trial(passes, state, shard, state.rng)
    with restore_afterwards(model):
        get_assignments(model).clear()
        resumed = _run_trial(passes, state, shard, state.rng)
    if not _are_close(continued, resumed, rounding_tolerance(state, passes.precision) / 10):
        raise UserError(_describe_hidden_state(names))


def _list_numbers(model: nn.Module) -> _Numbers:
    numbers = {}
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if type(value) in (int, float, bool) and math.isfinite(value):
                numbers[path, name] = value
    return numbers


def _are_close(first: _Trial, second: _Trial, tolerance: float) -> bool:
    has_same_terms = first.values.shape == second.values.shape
    return has_same_terms and torch.allclose(first.values, second.values, tolerance, 0, equal_nan=True)


def _describe_hidden_state(names: list[str]) -> str:
    cause = (
        f"it changes {join_some(names, 3)}"
        if names
        else "it draws from a generator that isn't torch's global one"
    )
    return (
        f"The loss gives another result each time for the same state and batch, because {cause}. No "
        "checkpoint holds that, so a resumed run would differ. Keep it in a buffer of the model, give the "
        "loss an argument `step`, or draw from the global generators. In a run, deterministic=False allows "
        "it."
    )


def compare_with_backward(passes: ShardPasses, state: TrainState, shard: Shard, rng: Tensor) -> list[str]:
    """Refuses a loss unless `torch.func` gives it the gradient of `backward()`.

    Args:
        passes: the model and its loss.
        state: the state before the first step.
        shard: the shard to try.
        rng: that shard's random key.

    Returns:
        The names of the parameters that get no gradient.
    """
    device = state.device()
    tolerance = 10 * rounding_tolerance(state, passes.precision)

    def differentiate(backward: str, without_noise: bool) -> Params:
        with (
            suggest_autograd_on_error() if backward == "func" else nullcontext(),
            # Autograd would recompute outside of `BatchIndependentMode`.
            passes.set_up_training(
                state.frozen, backward, recomputes=backward == "func" or not without_noise
            ),
            seed_all_generators(rng, device),
            BatchIndependentMode() if without_noise else nullcontext(),
        ):
            params = clone(state.params)
            scale = torch.ones((), device=device)
            sums = passes.differentiate[backward](params, state.buffers, state.frozen, shard, None, scale)
        return {name: grad.to_dense() for name, grad in sums.grads.items()}

    for without_noise in (False, True):  # The two may lay out their random numbers in other orders.
        expected = differentiate("autograd", without_noise)
        actual = differentiate("func", without_noise)
        floor = 1e-3 * max((float(grad.norm()) for grad in expected.values()), default=0.0)
        differing = [
            name
            for name, grad in expected.items()
            if (actual.get(name, 0) - grad).norm() > tolerance * (grad.norm() + floor)
        ]
        if not differing:
            return [name for name in state.params if name not in expected]
    raise UserError(
        f"Under torch.func the gradient of {join_some(differing)} isn't that of backward(). The loss may "
        "hold a reference to a parameter, or read a tensor that a recomputed module keeps in an attribute. "
        "Leave out `backward` and `compile`."
    )
