"""Compares a loss on two shards with the loss on both at once, before a step relies on that."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import optree
import torch

from purestep.core.buffers import describe_unruled
from purestep.core.checks.findings import Checks, Probe
from purestep.core.checks.parts_and_whole import (
    HeldStill,
    Verdict,
    as_floats,
    judge,
    likeliest_readings,
    rounding_tolerance,
    stated_terms,
    value_of,
)
from purestep.core.checks.scalar_losses import Term, signature_of
from purestep.core.cutting import cut, shard_sizes
from purestep.core.keys import fold_in
from purestep.core.losses import WholeBatch
from purestep.core.objective import Shard, as_loss
from purestep.core.passes import Passes
from purestep.core.shards import Sharded
from purestep.core.state import TrainState
from purestep.core.trees import Params, Tree, map_tensors, tensors_in
from purestep.utils.errors import UserError, require


class _Measured(NamedTuple):
    terms: list[Term]  # None are needed of a `WholeBatch`.
    buffers: Params


def check_shards(
    passes: Passes,
    state: TrainState,
    batch: Tree,
    shard: Shard,
    checks: Checks,
    rules: Mapping[str, str],
    only_verifies: bool = False,
) -> None:
    """Refuses a loss or a buffer that depends on how the batch is cut, and notes how to combine a scalar.

    Args:
        shard: the first of this process.
        rules: those of the buffers that have one.
        only_verifies: keeps to the readings that have been noted, so that a replay has the same ones.
    """
    objective, findings = passes.objective, checks.findings
    unruled = [name for name in findings.written if name in state.buffers and name not in rules]
    checks_loss = not (objective.loss_per_shard or findings.is_whole_batch)
    if findings.is_whole_batch and not objective.loss_per_shard:
        probe = next(_list_probes(batch, shard, checks, int(state.step), objective.shards), None)
        if probe:
            _check_whole_batch(passes, state, shard, *probe[0])
    if not (checks_loss or unruled):
        return
    failure = None

    def list_probes() -> Iterator[tuple[Probe, bool]]:
        yield from _list_probes(batch, shard, checks, int(state.step), objective.shards)
        # None could be run. Two shards at once may not fit the memory, but one does.
        if failure is None and (halves := halve(shard.batch)):
            yield (shard.batch, halves), isinstance(batch, Sharded)

    for (whole, parts), is_users_cut in list_probes():
        outcome = _try_probe(
            passes, state, shard, whole, parts, checks_loss, findings.readings if only_verifies else {}
        )
        if outcome is None:
            continue
        (on_whole, *on_parts), verdict = outcome
        if differing := [x for x in unruled if not all(_is_close(on_whole, own, x) for own in on_parts)]:
            raise UserError(describe_unruled(differing))
        # With `Sharded` and `Mean`, the user has said what a shard is, and how its loss counts.
        if verdict is None or (is_users_cut and on_whole.terms[0].origin == "stated"):
            return
        if verdict.combines:
            if not only_verifies:
                _note_readings(checks, on_whole.terms, verdict)
            return
        failure = failure or verdict
    if failure:
        raise UserError(
            f"The loss depends on how the batch is cut into {objective.shards} shards: it is "
            f"{failure.whole:.6g} on some examples together, and {failure.combined:.6g} from their parts. "
            "If it is a mean over something else than examples, return Mean(total, count). If it compares "
            "examples with each other, as a contrastive loss does, return WholeBatch(outputs, loss). If "
            "the batch holds a list that isn't about its examples, pass Sharded([...]). To take each "
            "shard's loss as it is, say loss_per_shard=True (in gin, Stage.loss_per_shard)."
        )
    if checks_loss and not only_verifies:  # No probe could be run, so the last reductions have to be trusted.
        with passes.forward(state, state.rng, with_grad=True):
            terms = objective.trace(passes.model, shard)[1]
        if terms:
            findings.readings[signature_of(terms)] = likeliest_readings(terms)


def halve(whole: Tree) -> list[tuple[Tree, int]]:
    """Returns a batch's two halves with their sizes, or none if it can't be cut for certain."""
    with suppress(UserError):
        return _first_two(whole, 2)
    return []


def _first_two(batch: Tree, shards: int) -> list[tuple[Tree, int]]:
    parts, sizes = cut(batch, range(2), shards), shard_sizes(batch, range(2), shards)
    return [(part, size or 0) for part, size in zip(parts, sizes, strict=True)]


def _list_probes(
    batch: Tree, shard: Shard, checks: Checks, step: int, shards: int
) -> Iterator[tuple[Probe, bool]]:
    """Yields probes until one passes, each with whether it is only a shard that the user has cut."""
    if not isinstance(batch, Sharded):
        yield (cut(batch, range(2), shards, joined=True)[0], _first_two(batch, shards)), False
        return
    has_probe = False
    for whole, parts in checks.probes(step):
        # A task's step may hand its loss something else than the task's batch.
        if _outline(whole) == _outline(shard.batch):
            has_probe = True
            # Halves share a collator's padding and random masks, which shards that are built apart don't.
            yield from (((whole, pieces), False) for pieces in (halve(whole), parts) if pieces)
    if not has_probe and (halves := halve(shard.batch)):
        yield (shard.batch, halves), True


def _outline(batch: Tree) -> object:
    """Returns the type of a batch, and of a dictionary its keys. Lists may be as long as the batch."""
    return type(batch), sorted(batch) if isinstance(batch, dict) else optree.tree_is_leaf(batch)


def _try_probe(
    passes: Passes,
    state: TrainState,
    shard: Shard,
    whole: Tree,
    parts: list[tuple[Tree, int]],
    checks_loss: bool,
    chosen: Mapping[str, list[str]],
) -> tuple[list[_Measured], Verdict | None] | None:
    """Returns None if the loss can't run on the probe, as one that is written for one batch size can't."""
    # Without autocast the comparison is sharper, and without a gradient two shards take less memory than one.
    # But only with a gradient does an `autograd.Function` leave the terms that a step has met.
    ways = [("fp32", bool(passes.objective.new_signatures)), (passes.precision, True)]
    for precision, with_grad in ways:

        def measure(
            batch: Tree, seed: int = 0, precision: str = precision, grad: bool = with_grad
        ) -> _Measured:
            with (
                passes.forward(state, fold_in(state.rng, "probe", seed), grad, precision) as weights,
                HeldStill(),
            ):
                result, terms = passes.objective.trace(passes.model, shard._replace(batch=batch))
            if not terms and not isinstance(result, WholeBatch):
                terms = stated_terms(as_loss(result))
            return _Measured(as_floats(terms), {name: weights[name] for name in state.buffers})

        with suppress(Exception):  # The step itself will show an error that isn't due to the probe.
            on_whole, on_parts = measure(whole), [measure(part) for part, _ in parts]
            if not checks_loss:
                return [on_whole, *on_parts], None
            sized = [(measured.terms, size) for measured, (_, size) in zip(on_parts, parts, strict=True)]
            tolerance = rounding_tolerance(state, precision)
            return [on_whole, *on_parts], judge(
                on_whole.terms,
                sized,
                tolerance,
                lambda seed: measure(whole, seed).terms,
                shard.step is not None,
                chosen,
            )
    return None


def _check_whole_batch(
    passes: Passes, state: TrainState, shard: Shard, whole: Tree, parts: list[tuple[Tree, int]]
) -> None:
    """Refuses a `WholeBatch` unless each part's loss on the parts' joined outputs is that of the whole."""

    def measure(batches: list[Tree], seed: int) -> list[float]:
        with passes.forward(state, fold_in(state.rng, "probe", seed), False, "fp32"), HeldStill():
            results = [passes.objective.call(passes.model, shard._replace(batch=x)) for x in batches]
            columns = zip(*(tensors_in(result.outputs) for result in results), strict=True)
            outputs = map_tensors(lambda _: torch.cat(next(columns)), results[0].outputs)
            return [value_of(as_floats(stated_terms(as_loss(result.loss(outputs))))) for result in results]

    values, samples = [], []
    with suppress(Exception):  # The step itself will show an error that isn't due to the probe.
        samples = [measure([whole], seed)[0] for seed in range(2)]
        values = measure([part for part, _ in parts], 0)
    if not values or samples[0] != samples[1]:  # It draws random numbers that can't be held still.
        return
    for value in values:
        require(
            not abs(value - samples[0]) > rounding_tolerance(state, "fp32") * abs(samples[0]),
            f"The loss of a WholeBatch is {samples[0]:.6g} on some examples together, but {value:.6g} on the "
            "joined outputs of their parts. Outputs are joined shard by shard, so return two views as two "
            "tensors, and not one after the other. And the loss may read the batch only through the outputs.",
        )


def _is_close(first: _Measured, second: _Measured, name: str) -> bool:
    one, other = first.buffers[name], second.buffers[name]
    return one.shape == other.shape and torch.allclose(one.double(), other.double(), equal_nan=True)


def _note_readings(checks: Checks, terms: list[Term], verdict: Verdict) -> None:
    if terms[0].origin == "stated":
        return
    if verdict.has_fixed_terms:
        checks.findings.readings[signature_of(terms)] = verdict.readings
    else:
        checks.findings.has_fixed_terms, checks.findings.readings = False, {"other": verdict.readings}
