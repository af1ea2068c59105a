"""The gradient of one global loss, computed shard by shard."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import optree
import torch
from torch import Tensor, nn

from purestep.base.errors import UserError, require, require_choice
from purestep.core import buffers as buffering
from purestep.core.backward import (
    LATE_WRITE,
    SHARED_WRITE,
    Sums,
    divides_afterwards,
    float64,
    naming_autograd,
)
from purestep.core.cutting import cut, shard_sizes
from purestep.core.findings import Checks
from purestep.core.functional import DTYPES, refusing_writes
from purestep.core.gathering import gather
from purestep.core.graphs.graphed import Graphed
from purestep.core.hooks import call_hooks_
from purestep.core.keys import fold_in, seeded_with_python_and_numpy
from purestep.core.losses import Mean, reciprocal
from purestep.core.objective import PART_OF_SCALAR, LossFn, Objective, Shard, takes_step
from purestep.core.passes import Passes
from purestep.core.rehearsal import compare_with_backward, rehearse
from purestep.core.shard_check import check_shards
from purestep.core.shards import Reduce, local_shards, pairwise_sum
from purestep.core.snapshots import trying_out
from purestep.core.state import TrainState
from purestep.core.trees import Params, Tree, clone, has_list_kernels, host_can_read, map_tensors
from purestep.core.vmapping import is_transformed, is_vmapped
from purestep.core.writes import known_writes

CountFn = Callable[[Tree], Mapping[str, Tensor | int]]
_COUNT_TOLERANCE = 1e-5  # A count may be a sum of weights, in float32.


class Gradients(NamedTuple):
    """The result over all shards and processes. The caller owns every tensor in it."""

    loss: Tensor  # float64 []
    grads: Params  # of the parameters that any shard has reached
    buffers: Params
    means: dict[str, Mean]  # the terms and metrics, in float64


class _Totals(NamedTuple):
    sums: Sums
    reached: set[str]
    one_shards_buffers: Params
    squared_counts: Params


class GradientFn:
    """`gradient_fn(state, batch)` gives the `Gradients`. See `make_train_step` for the arguments."""

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        *,
        counts: CountFn | None,
        shards: int,
        reduce: Reduce,
        precision: str,
        compile: bool,
        recompute: Sequence[str],
        cuda_graphs: bool,
        backward: str | None,
        loss_per_shard: bool,
        buffer_rules: Mapping[str, str],
        checks: Checks,
    ) -> None:
        require_choice("precision", precision, DTYPES)
        require_choice("backward", backward or "func", ("func", "autograd"))
        self._counts, self._shards, self._reduce, self._checks = counts, shards, reduce, checks
        self._local = local_shards(shards, reduce.rank, reduce.processes)
        self._backward, self._is_compiled = backward or ("func" if compile else "autograd"), compile
        self._takes_step, self._rules = takes_step(loss_fn), buffering.buffer_rules_of(model, buffer_rules)
        objective = Objective(loss_fn, shards, loss_per_shard, checks.findings)
        # A write is part of the update, unless another shard, process or replay would miss it.
        self._passes = Passes(
            model, objective, precision, recompute, may_write=shards == 1 and not cuda_graphs
        )
        self._differentiate = dict(self._passes.differentiate)
        if compile:
            require(not recompute, "Choose either compile or recompute: they don't work together.")
            require(self._backward == "func", "compile needs backward='func'.")
            self._differentiate["func"] = torch.compile(
                self._differentiate["func"], fullgraph=True, dynamic=False
            )
        self._cuda_graphs = cuda_graphs
        self._graphed = Graphed(self._shard_sums) if cuda_graphs else None
        self._has_unequal_counts = False  # It only saves time: the bits are the same either way.
        known_writes(model).update(checks.findings.written)

    def prepare(self, state: TrainState, batch: Tree) -> TrainState:
        """Checks the loss if this is its first step, and returns the state to take the step from.

        In that state, a frozen weight which the forward pass writes, as a moving average does, is a buffer.
        """
        findings = self._checks.findings
        if findings.backward is None and not is_transformed() and state.device().type != "meta":
            shard, passes = self._cut(state, batch)[0], self._passes
            rng = fold_in(state.rng, int(state.step), self._local[0])
            with trying_out(passes.model):
                rehearse(passes, state, shard, rng, self._checks, self._backward)
                state = state.with_buffers(findings.written)
                if self._shards > 1:
                    check_shards(passes, state, batch, shard, self._checks, self._rules)
                if self._backward == "func":
                    shard = self._with_gathered(state, self._cut(state, batch))[0]
                    findings.unreached = compare_with_backward(passes, state, shard, rng)
            passes.objective.new_signatures.clear()
            findings.backward = self._backward
            known_writes(passes.model).update(findings.written)
        return state.with_buffers(findings.written)

    def __call__(self, state: TrainState, batch: Tree) -> Gradients:
        passes, device = self._passes, state.device()
        scale = state.scaler.scale if passes.precision == "fp16" else torch.ones((), device=device)
        shards = self._with_gathered(state, self._cut(state, batch))
        totals, counts = self._add_up_exactly(state, shards, scale)
        if passes.objective.new_signatures and self._checks.findings.backward:
            # The loss has taken another branch, such as a term that is switched on after a while.
            with trying_out(passes.model):
                check_shards(passes, state, batch, shards[0], self._checks, self._rules)
            passes.objective.new_signatures.clear()
            del totals
            self._graphed = Graphed(self._shard_sums) if self._cuda_graphs else None
            totals, counts = self._add_up_exactly(state, shards, scale)
            require(not passes.objective.new_signatures, _OTHER_TERMS)

        sums = totals.sums
        grads = {name: grad for name, grad in sums.grads.items() if name in totals.reached}
        reciprocals = {name: reciprocal(term.count) for name, term in sums.terms.items()}
        is_undivided = divides_afterwards(sums.terms, counts, self._shards)
        if grads and (is_undivided or passes.precision == "fp16"):
            factor = next(iter(reciprocals.values())) if is_undivided else 1.0
            torch._foreach_mul_(list(grads.values()), (factor / scale).float())
        if self._is_compiled:  # A compiled pass gives zeros for a parameter that it doesn't use.
            for name in [x for x in self._checks.findings.unreached if x in grads and not grads[x].any()]:
                del grads[name]
        call_hooks_(passes.holder, state, grads)

        means = [sums.weighted[name] * reciprocals[name] for name in sorted(reciprocals)]
        loss = torch.stack(means).sum() if len(means) > 1 else means[0] + 0.0  # A sum turns -0.0 into 0.0.
        buffers = sums.buffers
        if self._shards > 1:
            buffers = buffering.combine_buffers(
                buffers, totals.one_shards_buffers, state.buffers, self._rules, self._shards
            )
        terms = {name: term for name, term in sums.terms.items() if not name.startswith(PART_OF_SCALAR)}
        return Gradients(loss, grads, buffers, terms | sums.metrics)

    def _cut(self, state: TrainState, batch: Tree) -> list[Shard]:
        step: Tensor | int | None = None
        if self._takes_step:
            step = int(state.step)
            if self._is_compiled or self._cuda_graphs:  # A number would be frozen into a graph.
                step = torch.full((), step, device=state.device())
        parts, sizes = cut(batch, self._local, self._shards), shard_sizes(batch, self._local, self._shards)
        return [Shard(part, size, step) for part, size in zip(parts, sizes, strict=True)]

    def _survey(
        self,
        state: TrainState,
        shards: list[Shard],
        compute: Callable[[Shard], Tree],
        with_grad: bool = False,
    ) -> list[Tree]:
        """Returns what `compute` gives for each shard, in a forward pass with the step's own random numbers."""
        results = []
        for index, shard in zip(self._local, shards, strict=True):
            with self._passes.forward(state, fold_in(state.rng, int(state.step), index), with_grad):
                results.append(map_tensors(Tensor.detach, compute(shard)))
        return results

    def _with_gathered(self, state: TrainState, shards: list[Shard]) -> list[Shard]:
        if self._shards == 1 or not self._checks.findings.is_whole_batch:
            return shards
        passes = self._passes
        outputs = self._survey(
            state, shards, lambda shard: passes.objective.call(passes.model, shard).outputs
        )
        gathered = gather(outputs, self._local, self._shards, self._reduce)
        return [shard._replace(gathered=own) for shard, own in zip(shards, gathered, strict=True)]

    def _add_up_exactly(
        self, state: TrainState, shards: list[Shard], scale: Tensor
    ) -> tuple[_Totals, Params | None]:
        """Returns the totals, and the global counts that went into their gradients, if any did.

        Several terms need those counts before the backward pass. If the user doesn't give them, the shards are
        first taken to have equal counts. Once that has proved wrong, each step counts in a pass of its own.
        """
        passes, counts = self._passes, None
        if self._counts and not self._checks.findings.is_whole_batch:
            counts = self._add_counts([self._counts(shard.batch) for shard in shards], state.device())
        elif self._has_unequal_counts:
            terms = self._survey(
                state, shards, lambda shard: passes.objective(passes.model, shard).terms, True
            )
            counts = self._add_counts(
                [{x: term.count for x, term in own.items()} for own in terms], state.device()
            )
            counts = counts if len(counts) > 1 else None
        totals = self._add_up(state, shards, counts, scale)
        if self._counts and counts:
            _require_counts(counts, totals.sums.terms)
        elif totals.squared_counts and not self._are_counts_equal(totals):
            self._has_unequal_counts = True
            counts = {name: term.count for name, term in totals.sums.terms.items()}  # type: ignore[misc]
            del totals
            totals = self._add_up(state, shards, counts, scale)
        return totals, counts

    def _are_counts_equal(self, totals: _Totals) -> bool:
        if self._checks.findings.is_whole_batch:
            return True
        require(
            not is_transformed(), "Under vmap, a loss of several terms needs `counts` to be cut into shards."
        )
        # Numbers are all equal just if the mean of their squares is the square of their mean.
        spreads = [
            self._shards * x - totals.sums.terms[name].count ** 2 for name, x in totals.squared_counts.items()
        ]
        return not torch.stack(spreads).any()

    def _add_counts(self, counts: list[Mapping[str, Tensor | int]], device: torch.device) -> Params:
        require(len({tuple(sorted(own)) for own in counts}) == 1, _OTHER_TERMS)
        sums = pairwise_sum({name: float64(count, device) for name, count in own.items()} for own in counts)
        self._reduce.sum_(optree.tree_leaves(sums))
        return sums

    def _add_up(
        self, state: TrainState, shards: list[Shard], counts: Params | None, scale: Tensor
    ) -> _Totals:
        device, reached, names = state.device(), set[str](), set[tuple[str, ...]]()
        one_shards_buffers: Params = {}

        def run_shard(index: int, shard: Shard) -> tuple[Sums, Params]:
            rng = fold_in(state.rng, int(state.step), index)
            arguments = (state.params, state.frozen), (state.buffers, shard, counts, scale)
            if self._graphed:
                sums = self._graphed(rng, device, *arguments)
            else:
                with seeded_with_python_and_numpy(rng, device):
                    sums = self._shard_sums(*arguments)
            reached.update(sums.grads)
            if self._shards == 1:
                return sums, {}
            names.add((*sorted(sums.terms), *sorted(sums.metrics)))
            require(len(names) == 1, _OTHER_TERMS)
            if index == self._local[0]:
                one_shards_buffers.update(buffering.keep_unruled(sums.buffers))
            grads = {
                x: sums.grads[x] if x in sums.grads else torch.zeros_like(p) for x, p in state.params.items()
            }
            is_guess = counts is None and len(sums.terms) > 1
            squares = {name: term.count**2 for name, term in sums.terms.items()} if is_guess else {}
            buffers = buffering.make_addable(sums.buffers, index, self._shards)
            return sums._replace(grads=grads, buffers=buffers), squares

        sums, squares = pairwise_sum(map(run_shard, self._local, shards))
        if self._reduce.processes > 1:
            reached = self._reduce_(
                optree.tree_leaves((sums, squares)), sorted(state.params), reached, device
            )  # type: ignore[arg-type]
        return _Totals(sums, reached, one_shards_buffers, squares)

    def _reduce_(
        self, sums: list[Tensor], names: list[str], reached: set[str], device: torch.device
    ) -> set[str]:
        """Adds the `sums` across the processes, and returns the parameters that any of them has reached."""
        if len(reached) == len(names):  # The usual case needs nothing from the device.
            self._reduce.sum_([*sums, torch.ones(len(names), dtype=torch.float64, device=device)])
            return reached
        flags = torch.tensor([name in reached for name in names], dtype=torch.float64, device=device)
        self._reduce.sum_([*sums, flags])
        return {name for name, flag in zip(names, flags.tolist(), strict=True) if flag}

    def _shard_sums(
        self, weights: tuple[Params, Params], inputs: tuple[Params, Shard, Params | None, Tensor]
    ) -> Sums:
        (params, frozen), (buffers, shard, counts, scale) = weights, inputs
        backward = "func" if is_transformed() else self._backward
        with (
            refusing_writes(frozen, LATE_WRITE),
            refusing_writes({} if self._passes.may_write else params, SHARED_WRITE),
            naming_autograd() if backward == "func" else nullcontext(),
            self._passes.training(frozen, backward),
        ):
            sums = self._differentiate[backward](params, buffers, frozen, shard, counts, scale)
        if self._shards > 1:
            sums = sums._replace(buffers=buffering.flatten_buffers(sums.buffers, buffers, self._rules))
        return sums._replace(grads=_owned(sums.grads))


_OTHER_TERMS = (
    "The loss has other terms in one shard than in another. Return a Loss that has each term in every shard, "
    "with a count of 0 where it doesn't apply. Or say loss_per_shard=True (in gin, Stage.loss_per_shard)."
)


def _require_counts(given: Params, terms: dict[str, Mean]) -> None:
    """On a GPU this is an assertion on the device, which ends the process without making the host wait."""
    for name, term in terms.items() if has_list_kernels() else ():
        count = torch.as_tensor(term.count)
        agree = (given[name] - count).abs() <= _COUNT_TOLERANCE * count.abs()
        problem = f"`counts` disagrees with the loss about the count of the term {name!r}"
        if not host_can_read(agree):
            torch._assert_async(agree | count.isnan(), problem)
        elif not (agree or count.isnan()):
            raise UserError(f"{problem}: {given[name]:g} against {count:g}.")


def _owned(grads: Params) -> Params:
    """Autograd may return views, or one tensor for two parameters. Updating in place needs neither."""
    if is_vmapped():  # Its tensors don't show their storage.
        return clone(grads)
    seen, owned = set(), {}
    for name, grad in grads.items():
        grad = (grad.to_dense() if grad.is_sparse else grad).contiguous()
        storage = grad.untyped_storage()
        owned[name] = grad.clone() if storage in seen else grad
        seen.add(storage)
    return owned
