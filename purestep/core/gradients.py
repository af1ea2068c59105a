"""The gradient of one global loss, computed shard by shard."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from purestep.core.adding import OTHER_TERMS, ShardAdder, Totals
from purestep.core.attributes import assignments_of
from purestep.core.backward import LATE_WRITE, divides_afterwards
from purestep.core.buffers import buffer_rules_of, combine_buffers
from purestep.core.checks.findings import Checks
from purestep.core.checks.first_step import compare_with_backward, rehearse, require_no_use_of_attributes
from purestep.core.checks.mode_switches import Switches, requiring_reset
from purestep.core.checks.shard_equivalence import check_shards
from purestep.core.checks.weight_writes import FrozenWatch, known_writes
from purestep.core.cutting import cut, shard_sizes
from purestep.core.functional import DTYPES
from purestep.core.gathering import gather
from purestep.core.hooks import call_hooks_
from purestep.core.keys import fold_in
from purestep.core.losses import Mean, reciprocal
from purestep.core.objective import PART_OF_SCALAR, LossFn, Objective, Shard, takes_step
from purestep.core.passes import Passes
from purestep.core.shards import Reduce
from purestep.core.snapshots import trying_out
from purestep.core.state import TrainState
from purestep.core.trees import Params, Tree, has_list_kernels, host_can_read
from purestep.core.vmapping import is_transformed
from purestep.utils.errors import UserError, require, require_choice

CountFn = Callable[[Tree], Mapping[str, Tensor | int]]
_HIDDEN_TERMS = (
    "Under compile, it can't be seen what this scalar loss is a mean or a sum of, which shards need. That "
    "happens if a criterion such as nn.CrossEntropyLoss() is built inside the loss. Build it outside, or "
    "return Mean(total, count), or leave out compile."
)
_CHECKED_AGAIN = (1, 2, 4, 8)  # steps taken
_COUNT_TOLERANCE = 1e-5  # A count may be a sum of weights, in float32.


class Gradients(NamedTuple):
    """The result over all shards and processes. The caller owns every tensor in it."""

    loss: Tensor  # float64 []
    grads: Params  # of the parameters that any shard has reached
    buffers: Params
    means: dict[str, Mean]  # the terms and metrics, in float64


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
        self._backward = backward or ("func" if compile else "autograd")
        if compile:
            require(not recompute, "Choose either compile or recompute: they don't work together.")
            require(self._backward == "func", "compile needs backward='func'.")
        self._counts, self._shards, self._reduce, self._checks = counts, shards, reduce, checks
        self._is_compiled, self._cuda_graphs = compile, cuda_graphs
        self._takes_step, self._rules = takes_step(loss_fn), buffer_rules_of(model, buffer_rules)
        objective = Objective(loss_fn, shards, loss_per_shard, checks.findings)
        # A write is part of the update, unless another shard, process or replay would miss it.
        may_write = shards == 1 and not cuda_graphs
        self._passes = Passes(model, objective, precision, recompute, may_write)
        self._adder = ShardAdder(self._passes, reduce, self._rules, self._backward, compile, cuda_graphs)
        self._local = self._adder.local
        self._has_unequal_counts = False  # It only saves time: the bits are the same either way.
        self._switched: tuple[int, Switches] = (0, {})  # the latest step, and the flags that it has left
        self._reset_switches: list[Switches] = []  # those that the loss has been seen to set back
        self._frozen_watch = FrozenWatch()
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
        elif int(state.step) in _CHECKED_AGAIN and not is_transformed() and findings.backward:
            self._check_again(state.with_buffers(findings.written), batch)
        return state.with_buffers(findings.written)

    def _check_again(self, state: TrainState, batch: Tree) -> None:
        """The first step may pass by chance, as with a head that starts at 0, or equally long texts."""
        passes = self._passes
        if self._checks.must_repeat and assignments_of(passes.model):
            require_no_use_of_attributes(passes, state, self._cut(state, batch)[0])
        if self._checks.findings.readings:
            with trying_out(passes.model):
                shard = self._cut(state, batch)[0]
                check_shards(passes, state, batch, shard, self._checks, self._rules, only_verifies=True)

    def _require_switches_set(self, state: TrainState, shard: Shard) -> None:
        """Call it after a step's passes. It raises if the step before has left a flag that this one needs."""
        passes, step = self._passes, int(state.step)
        (earlier_step, earlier), left = self._switched, dict(passes.objective.switches)
        self._switched = step, left
        dropped = {flag: value for flag, value in earlier.items() if flag not in left}
        if dropped and step == earlier_step + 1 and dropped not in self._reset_switches:
            with (
                trying_out(passes.model),
                passes.forward(state, state.rng, with_grad=True),
                requiring_reset(passes.model, dropped),
            ):
                passes.objective.call(passes.model, shard)
            self._reset_switches.append(dropped)

    def __call__(self, state: TrainState, batch: Tree) -> Gradients:
        passes, device = self._passes, state.device()
        scale = state.scaler.scale if passes.precision == "fp16" else torch.ones((), device=device)
        shards = self._with_gathered(state, self._cut(state, batch))
        passes.objective.switches.clear()
        with self._frozen_watch.refusing_changes(state.frozen, LATE_WRITE):
            totals, counts = self._add_up_exactly(state, shards, scale)
        if self._takes_step:
            self._require_switches_set(state, shards[0])
        if passes.objective.new_signatures and self._checks.findings.backward:
            # The loss has taken another branch, such as a term that is switched on after a while.
            with trying_out(passes.model):
                check_shards(passes, state, batch, shards[0], self._checks, self._rules)
            passes.objective.new_signatures.clear()
            del totals
            self._adder.forget_graphs()
            totals, counts = self._add_up_exactly(state, shards, scale)
            require(not passes.objective.new_signatures, _HIDDEN_TERMS if self._is_compiled else OTHER_TERMS)

        sums = totals.sums
        grads = {name: grad for name, grad in sums.grads.items() if name in totals.reached}
        reciprocals = {name: reciprocal(torch.as_tensor(term.count)) for name, term in sums.terms.items()}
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
            buffers = combine_buffers(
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

    def _with_gathered(self, state: TrainState, shards: list[Shard]) -> list[Shard]:
        if self._shards == 1 or not self._checks.findings.is_whole_batch:
            return shards
        passes = self._passes
        outputs = self._adder.survey(
            state, shards, lambda shard: passes.objective.call(passes.model, shard).outputs
        )
        gathered = gather(outputs, self._local, self._shards, self._reduce)
        return [shard._replace(gathered=own) for shard, own in zip(shards, gathered, strict=True)]

    def _add_up_exactly(
        self, state: TrainState, shards: list[Shard], scale: Tensor
    ) -> tuple[Totals, Params | None]:
        """Returns the totals, and the global counts that went into their gradients, if any did.

        Several terms need those counts before the backward pass. If the user doesn't give them, the shards
        are first taken to have equal counts. Once that has proved wrong, each step counts in a pass of its
        own.
        """
        passes, findings, counts = self._passes, self._checks.findings, None
        # A scalar's counts come from its reductions, and a whole batch's are the same in every shard.
        count_fn = None if findings.readings or findings.is_whole_batch else self._counts
        if count_fn:
            counts = self._adder.add_counts([count_fn(shard.batch) for shard in shards], state.device())
        elif self._has_unequal_counts:
            terms = self._adder.survey(
                state, shards, lambda shard: passes.objective(passes.model, shard).terms, True
            )
            counts = self._adder.add_counts(
                [{x: term.count for x, term in own.items()} for own in terms], state.device()
            )
            counts = counts if len(counts) > 1 else None
        totals = self._adder.add_up(state, shards, counts, scale)
        if count_fn and counts:
            _require_counts(counts, totals.sums.terms)
        elif totals.squared_counts and not self._are_counts_equal(totals):
            self._has_unequal_counts = True
            counts = {name: term.count for name, term in totals.sums.terms.items()}  # type: ignore[misc]
            del totals
            totals = self._adder.add_up(state, shards, counts, scale)
        return totals, counts

    def _are_counts_equal(self, totals: Totals) -> bool:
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
