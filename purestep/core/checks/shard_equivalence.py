"""Compares a loss on two shards with the loss on both at once, before a step relies on that.

The examples for such a comparison, once together and once in parts, are a *probe*.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import optree
import torch
from torch import Tensor

from purestep.core.batch_splitting import shard_sizes, split_batch
from purestep.core.buffers import describe_missing_rules
from purestep.core.checks.batch_independence import BatchIndependentMode
from purestep.core.checks.findings import Checks, Findings, Probe
from purestep.core.checks.scalar_losses import Term, signature_of
from purestep.core.checks.term_combination import (
    Combination,
    as_floats,
    find_readings,
    likeliest_readings,
    list_stated_terms,
    rounding_tolerance,
    sum_terms,
)
from purestep.core.keys import fold_in
from purestep.core.losses import WholeBatch
from purestep.core.shard_loss import Shard, as_loss
from purestep.core.shard_passes import ShardPasses
from purestep.core.shards import Sharded
from purestep.core.state import TrainState
from purestep.core.trees import Params, Tree, list_tensors, map_tensors
from purestep.utils.errors import UserError, require


class _Measurement(NamedTuple):
    """What one forward pass has given."""

    terms: list[Term]  # as floats. A `WholeBatch` has none here.
    buffers: Params


class _ProbeResult(NamedTuple):
    """What the forward passes over one probe have given."""

    whole: _Measurement
    parts: list[_Measurement]
    combination: Combination | None  # None if only the buffers are checked


def check_shards(
    passes: ShardPasses,
    state: TrainState,
    batch: Tree,
    shard: Shard,
    checks: Checks,
    rules: Mapping[str, str],
    only_verifies: bool = False,
) -> None:
    """Refuses a loss or a buffer that depends on how the batch is cut, and notes how to combine a scalar.

    Args:
        passes: the model and its loss.
        state: the state before the step.
        batch: the step's batch.
        shard: this process's first shard of that batch.
        checks: may give probes, and gets the readings in its findings.
        rules: the rule of each buffer that has one.
        only_verifies: keeps to the readings that have been noted, so that a replay has the same ones.
    """
    shard_loss = passes.shard_loss
    findings = checks.findings
    list_probes = partial(_list_probes, batch, shard, checks, int(state.step), shard_loss.shards)
    if findings.is_whole_batch and not shard_loss.loss_per_shard:
        probe, _ = next(list_probes(), (None, False))
        if probe:
            _check_whole_batch(passes, state, shard, probe)
    checks_loss = not (shard_loss.loss_per_shard or findings.is_whole_batch)
    without_rule = [name for name in findings.written if name in state.buffers and name not in rules]
    if not (checks_loss or without_rule):
        return
    failure: Combination | None = None

    def list_probes_and_fallback() -> Iterator[tuple[Probe, bool]]:
        yield from list_probes()
        if failure is None:
            # No probe could be run. Two shards at once may not fit the memory, but one does.
            halves = halve_batch(shard.batch)
            if halves:
                yield (shard.batch, halves), isinstance(batch, Sharded)

    chosen = findings.readings if only_verifies else {}
    for probe, is_users_shard in list_probes_and_fallback():
        result = _run_probe(passes, state, shard, probe, checks_loss, chosen)
        if result is None:
            continue
        _require_same_buffers(result, without_rule)
        if result.combination is None:
            return
        # With `Sharded` and `Mean`, the user has said what a shard is, and how its loss counts.
        if is_users_shard and result.whole.terms[0].origin == "stated":
            return
        if result.combination.combines:
            if not only_verifies:
                _note_readings(findings, result.whole.terms, result.combination)
            return
        if failure is None:
            failure = result.combination
    if failure:
        raise UserError(
            f"The loss depends on how the batch is cut into {shard_loss.shards} shards: it is "
            f"{failure.whole:.6g} on some examples together, and {failure.combined:.6g} from their parts. "
            "If it is a mean over something else than examples, return Mean(total, count). If it compares "
            "examples with each other, as a contrastive loss does, return WholeBatch(outputs, loss). If "
            "the batch holds a list that isn't about its examples, pass Sharded([...]). To take each "
            "shard's loss as it is, say loss_per_shard=True (in gin, Stage.loss_per_shard)."
        )
    if checks_loss and not only_verifies:  # No probe could be run, so the last reductions have to be trusted.
        with passes.set_up_forward(state, state.rng, with_grad=True):
            terms = shard_loss.trace_loss_fn(passes.model, shard)[1]
        if terms:
            findings.readings[signature_of(terms)] = likeliest_readings(terms)


def halve_batch(batch: Tree) -> list[tuple[Tree, int]]:
    """Returns a batch's two halves with their numbers of examples, or none if it can't be cut for certain."""
    try:
        return _take_first_two_shards(batch, 2)
    except UserError:
        return []


def _take_first_two_shards(batch: Tree, shards: int) -> list[tuple[Tree, int]]:
    parts = split_batch(batch, range(2), shards)
    sizes = shard_sizes(batch, range(2), shards)
    return [(part, size or 0) for part, size in zip(parts, sizes, strict=True)]


def _list_probes(
    batch: Tree, shard: Shard, checks: Checks, step: int, shards: int
) -> Iterator[tuple[Probe, bool]]:
    """Yields the probes to try in turn, each with whether it is only one shard that the user has cut."""
    if not isinstance(batch, Sharded):
        (first_two,) = split_batch(batch, range(2), shards, joined=True)
        yield (first_two, _take_first_two_shards(batch, shards)), False
        return
    has_probe = False
    for whole, parts in checks.probes(step):
        # A task's step may hand its loss something else than the task's batch.
        if _outline_batch(whole) != _outline_batch(shard.batch):
            continue
        has_probe = True
        # Halves share a collator's padding and random masks, which shards that are built apart don't.
        for pieces in (halve_batch(whole), parts):
            if pieces:
                yield (whole, pieces), False
    if not has_probe:
        halves = halve_batch(shard.batch)
        if halves:
            yield (shard.batch, halves), True


def _outline_batch(batch: Tree) -> object:
    """Returns the type of a batch, and of a dictionary its keys. Lists may be as long as the batch."""
    if isinstance(batch, dict):
        return type(batch), sorted(batch)
    return type(batch), optree.tree_is_leaf(batch)


def _run_probe(
    passes: ShardPasses,
    state: TrainState,
    shard: Shard,
    probe: Probe,
    checks_loss: bool,
    chosen: Mapping[str, list[str]],
) -> _ProbeResult | None:
    """Runs the loss on a probe. Returns None if that fails, as for a loss written for one batch size."""
    whole, parts = probe
    # Without autocast the comparison is sharper, and without a gradient two shards take less memory than one.
    # But only with a gradient does an `autograd.Function` leave the terms that a step has met.
    attempts = [("fp32", bool(passes.shard_loss.new_signatures)), (passes.precision, True)]
    for precision, with_grad in attempts:
        measure = partial(_measure, passes, state, shard, precision, with_grad)
        with suppress(Exception):  # The step itself will show an error that isn't due to the probe.
            on_whole = measure(whole)
            on_parts = [measure(part) for part, _ in parts]
            if not checks_loss:
                return _ProbeResult(on_whole, on_parts, None)
            combination = find_readings(
                on_whole.terms,
                [(on_part.terms, size) for on_part, (_, size) in zip(on_parts, parts, strict=True)],
                rounding_tolerance(state, precision),
                measure_again=lambda seed: measure(whole, seed).terms,  # noqa: B023
                weights_vary=shard.step is not None,
                chosen=chosen,
            )
            return _ProbeResult(on_whole, on_parts, combination)
    return None


def _measure(
    passes: ShardPasses,
    state: TrainState,
    shard: Shard,
    precision: str,
    with_grad: bool,
    batch: Tree,
    seed: int = 0,
) -> _Measurement:
    """Runs a forward pass on `batch`, in place of the shard's examples."""
    rng = fold_in(state.rng, "probe", seed)
    with passes.set_up_forward(state, rng, with_grad, precision) as weights, BatchIndependentMode():
        result, terms = passes.shard_loss.trace_loss_fn(passes.model, shard._replace(batch=batch))
    if not terms and not isinstance(result, WholeBatch):
        terms = list_stated_terms(as_loss(result))
    return _Measurement(as_floats(terms), {name: weights[name] for name in state.buffers})


def _check_whole_batch(passes: ShardPasses, state: TrainState, shard: Shard, probe: Probe) -> None:
    """Refuses a `WholeBatch` unless each part's loss on the parts' joined outputs is that of the whole."""
    whole, parts = probe

    def compute_losses(batches: list[Tree], seed: int) -> list[float]:
        rng = fold_in(state.rng, "probe", seed)
        with passes.set_up_forward(state, rng, False, "fp32"), BatchIndependentMode():
            results = [passes.shard_loss.call_loss_fn(passes.model, shard._replace(batch=x)) for x in batches]
            pieces_by_output = zip(*(list_tensors(result.outputs) for result in results), strict=True)
            outputs = map_tensors(lambda _: torch.cat(next(pieces_by_output)), results[0].outputs)
            return [_read_loss(result.loss(outputs)) for result in results]

    try:
        (on_whole,) = compute_losses([whole], 0)
        (with_other_seed,) = compute_losses([whole], 1)
        on_parts = compute_losses([part for part, _ in parts], 0)
    except Exception:  # The step itself will show an error that isn't due to the probe.
        return
    if on_whole != with_other_seed:  # The loss draws random numbers that can't be made constant.
        return
    for value in on_parts:
        require(
            not abs(value - on_whole) > rounding_tolerance(state, "fp32") * abs(on_whole),
            f"The loss of a WholeBatch is {on_whole:.6g} on some examples together, but {value:.6g} on the "
            "joined outputs of their parts. Outputs are joined shard by shard, so return two views as two "
            "tensors, and not one after the other. And the loss may read the batch only through the outputs.",
        )


def _read_loss(result: object) -> float:
    """Returns the value of a scalar, a `Mean` or a `Loss`."""
    return sum_terms(as_floats(list_stated_terms(as_loss(result))))


def _require_same_buffers(result: _ProbeResult, names: list[str]) -> None:
    """Refuses those of the named buffers that a part leaves with other values than the whole does."""

    def are_close(first: Tensor, second: Tensor) -> bool:
        return first.shape == second.shape and torch.allclose(first.double(), second.double(), equal_nan=True)

    differing = [
        name
        for name in names
        if not all(are_close(result.whole.buffers[name], part.buffers[name]) for part in result.parts)
    ]
    if differing:
        raise UserError(describe_missing_rules(differing))


def _note_readings(findings: Findings, terms: list[Term], combination: Combination) -> None:
    if terms[0].origin == "stated":
        return
    if combination.has_fixed_terms:
        findings.readings[signature_of(terms)] = combination.readings
    else:
        findings.has_fixed_terms = False
        findings.readings = {"other": combination.readings}
