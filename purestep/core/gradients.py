"""Computes the gradient of one global loss shard by shard, and checks the loss before relying on that."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from purestep.core.attributes import get_assignments
from purestep.core.backward import divides_afterwards
from purestep.core.batch_splitting import shard_sizes, split_batch
from purestep.core.buffers import combine_buffers, resolve_buffer_rules
from purestep.core.checks.findings import Checks
from purestep.core.checks.first_step import (
    check_forward_pass,
    compare_with_backward,
    require_no_use_of_attributes,
)
from purestep.core.checks.mode_switches import Switches, require_reset
from purestep.core.checks.shard_equivalence import check_shards
from purestep.core.checks.weight_writes import LATE_WRITE, FrozenWatch, describe_write, get_known_writes
from purestep.core.foreach_kernels import has_list_kernels, host_can_read
from purestep.core.fsdp.norms import GradientNorms, measure_by
from purestep.core.functional import DTYPES
from purestep.core.gradient_hooks import call_hooks_
from purestep.core.keys import fold_in
from purestep.core.losses import Mean, reciprocal
from purestep.core.shard_loss import SCALAR_TERM_PREFIX, LossFn, Shard, ShardLoss, takes_step
from purestep.core.shard_passes import ShardPasses
from purestep.core.shard_sums import OTHER_TERMS, ShardAdder, Totals
from purestep.core.shards import Reduce
from purestep.core.snapshots import isolate_trial
from purestep.core.state import TrainState
from purestep.core.trees import Params, Tree
from purestep.core.vmap_support import is_transformed
from purestep.core.whole_batch import gather_outputs
from purestep.utils import allocator
from purestep.utils.errors import UserError, require, require_choice

CountFn = Callable[[Tree], Mapping[str, Tensor | int]]
_HIDDEN_TERMS = (
    "Under compile, it can't be seen what this scalar loss is a mean or a sum of, which shards need. That "
    "happens if a criterion such as nn.CrossEntropyLoss() is built inside the loss. Build it outside, or "
    "return Mean(total, count), or leave out compile."
)
_STEPS_CHECKED_AGAIN = (1, 2, 4, 8)  # by the number of steps taken before
_COUNT_TOLERANCE = 1e-5  # A count may be a sum of weights, in float32.


class Gradients(NamedTuple):
    """The result of the passes over all shards and processes. The caller may overwrite every tensor in it.

    Attributes:
        loss: float64 [].
        grads: the gradients of the parameters that any shard has reached. Of a split parameter, it is this
            process's piece.
        buffers: the buffers after the step.
        means: the terms and the metrics to log, in float64.
    """

    loss: Tensor
    grads: Params
    buffers: Params
    means: dict[str, Mean]


class GradientFn:
    """The first half of a step, up to the gradients. `make_train_step` describes the arguments.

    A step calls `state = gradient_fn.prepare(state, batch)`, and then `gradient_fn(state, batch)`.
    """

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
        if not backward:
            backward = "func" if compile else "autograd"
        require_choice("backward", backward, ("func", "autograd"))
        if compile:
            require(not recompute, "Choose either compile or recompute: they don't work together.")
            require(backward == "func", "compile needs backward='func'.")
        self._backward = backward
        self._count_fn = counts
        self._shards = shards
        self._reduce = reduce
        self._checks = checks
        self._is_compiled = compile
        self._cuda_graphs = cuda_graphs
        self._takes_step = takes_step(loss_fn)
        self._buffer_rules = resolve_buffer_rules(model, buffer_rules)
        self._model = model
        self._shard_loss = ShardLoss(loss_fn, shards, loss_per_shard, checks.findings)
        # A write is part of the update, unless another shard, process or replay would miss it.
        may_write = shards == 1 and not cuda_graphs
        self._passes = ShardPasses(model, self._shard_loss, precision, recompute, may_write)
        self._adder = ShardAdder(self._passes, reduce, self._buffer_rules, backward, compile, cuda_graphs)
        self._local = self._adder.local
        self._has_unequal_counts = False  # Knowing this only saves time: the bits are the same either way.
        self._latest_step = 0
        self._latest_switches: Switches = {}  # the flags that the latest step has left changed
        self._reset_switches: list[Switches] = []  # flags that the loss has been seen to set back
        self._frozen_watch = FrozenWatch()
        get_known_writes(model).update(checks.findings.written)
        if self._passes.lender.sharded:  # A launch without fsdp may have found these.
            written = sorted(self._passes.lender.sharded.names.intersection(checks.findings.written))
            require(not written, describe_write(written, "With fsdp, that would be only a gathered copy."))

    def prepare(self, state: TrainState, batch: Tree) -> TrainState:
        """Checks the loss on `batch` if that is due, and returns the `state` to take the step from.

        In that state, a frozen weight which the forward pass writes, as a moving average does, is a buffer.
        """
        findings = self._checks.findings
        if findings.backward is None:
            if not is_transformed() and state.device().type != "meta":
                self._check_first_step(state, batch)
        elif int(state.step) in _STEPS_CHECKED_AGAIN and not is_transformed():
            self._check_again(state.with_buffers(findings.written), batch)
        return state.with_buffers(findings.written)

    def __call__(self, state: TrainState, batch: Tree) -> Gradients:
        """Returns the gradients of the loss on `batch`, at a `state` that `prepare` has returned."""
        scale = self._get_scale(state)
        shards = self._attach_gathered_outputs(state, self._make_shards(state, batch))
        self._shard_loss.switches.clear()
        with self._frozen_watch.refuse_changes(state.frozen, LATE_WRITE):
            totals, counts = self._add_up_exactly(state, shards, scale)
        if self._takes_step:
            self._require_switches_set(state, shards[0])

        new_signatures = self._shard_loss.new_signatures
        if new_signatures and self._checks.findings.backward:
            # The loss has taken another branch, such as a term that is switched on after a while.
            with isolate_trial(self._model):
                check_shards(self._passes, state, batch, shards[0], self._checks, self._buffer_rules)
            new_signatures.clear()
            del totals
            self._adder.forget_graphs()
            totals, counts = self._add_up_exactly(state, shards, scale)
            require(not new_signatures, _HIDDEN_TERMS if self._is_compiled else OTHER_TERMS)
        return self._finish(state, totals, counts, scale)

    def split_by_shard(self, state: TrainState, batch: Tree) -> Iterator[Params]:
        """Yields each shard's part of what calling this object with `state` and `batch` adds up."""
        scale = self._get_scale(state)
        shards = self._attach_gathered_outputs(state, self._make_shards(state, batch))
        counts = self._count_terms(state, shards)
        for index, shard in zip(self._local, shards, strict=True):
            grads = self._adder.differentiate(state, index, shard, counts, scale).grads
            yield {name: grad / scale for name, grad in grads.items()}

    @contextmanager
    def record_forward_pass(
        self, state: TrainState, shard: int
    ) -> Iterator[tuple[nn.Module, Callable[[Tensor], Params]]]:
        """Gives a block in which the model computes as the step from `state` does for that `shard`.

        Yields:
            The model, and a function that returns the gradient of a scalar. It may be called many times.
        """
        scale = self._get_scale(state)

        def differentiate(scalar: Tensor) -> Params:
            leaves = [self._passes.lender.get_tensor(name) for name in state.params]
            with torch.autocast(scale.device.type, enabled=False):
                grads = torch.autograd.grad(scalar * scale, leaves, retain_graph=True, materialize_grads=True)
            return {name: grad.to_dense() / scale for name, grad in zip(state.params, grads, strict=True)}

        with self._passes.set_up_forward(state, fold_in(state.rng, int(state.step), shard), with_grad=True):
            yield self._model, differentiate

    def _get_scale(self, state: TrainState) -> Tensor:
        if self._passes.precision == "fp16":
            return state.scaler.scale
        return torch.ones((), device=state.device())

    def _make_shards(self, state: TrainState, batch: Tree) -> list[Shard]:
        step: Tensor | int | None = None
        if self._takes_step:
            step = int(state.step)
            if self._is_compiled or self._cuda_graphs:  # A number would be frozen into a graph.
                step = torch.full((), step, device=state.device())
        parts = split_batch(batch, self._local, self._shards)
        sizes = shard_sizes(batch, self._local, self._shards)
        return [Shard(part, size, step) for part, size in zip(parts, sizes, strict=True)]

    def _attach_gathered_outputs(self, state: TrainState, shards: list[Shard]) -> list[Shard]:
        """Returns the shards, each with the outputs of all if the loss is a `WholeBatch`."""
        if self._shards == 1 or not self._checks.findings.is_whole_batch:
            return shards
        outputs = self._adder.run_forward_passes(
            state, shards, lambda shard: self._shard_loss.call_loss_fn(self._model, shard).outputs
        )
        by_shard = gather_outputs(outputs, self._local, self._shards, self._reduce)
        return [shard._replace(gathered=gathered) for shard, gathered in zip(shards, by_shard, strict=True)]

    def _add_up_exactly(
        self, state: TrainState, shards: list[Shard], scale: Tensor
    ) -> tuple[Totals, Params | None]:
        """Returns the totals, and the global counts that went into their gradients, if any did.

        Several terms need those counts before the backward pass. If the user doesn't give them, the shards
        are first taken to have equal counts. Once that has proved wrong, each step counts in an extra pass.
        """
        findings = self._checks.findings
        # A scalar's counts come from its reductions, and a whole batch's are the same in every shard.
        count_fn = None if findings.readings or findings.is_whole_batch else self._count_fn
        counts = None
        if count_fn:
            counts = self._adder.add_counts([count_fn(shard.batch) for shard in shards], state.device())
        elif self._has_unequal_counts:
            counts = self._count_in_extra_pass(state, shards)
        totals = self._adder.add_up(state, shards, counts, scale)
        if count_fn and counts:
            _require_counts(counts, totals.sums.terms)
        elif totals.squared_counts and not self._are_counts_equal(totals):
            self._has_unequal_counts = True
            counts = _get_counts(totals.sums.terms)
            del totals
            totals = self._adder.add_up(state, shards, counts, scale)
        return totals, counts

    def _count_in_extra_pass(self, state: TrainState, shards: list[Shard]) -> Params | None:
        """Returns each term's global count, or None for a single term, which is divided afterwards."""
        counts = self._count_terms(state, shards)
        return counts if len(counts) > 1 else None

    def _count_terms(self, state: TrainState, shards: list[Shard]) -> Params:
        terms_by_shard = self._adder.run_forward_passes(
            state, shards, lambda shard: self._shard_loss(self._model, shard).terms, with_grad=True
        )
        return self._adder.add_counts([_get_counts(terms) for terms in terms_by_shard], state.device())

    def _are_counts_equal(self, totals: Totals) -> bool:
        if self._checks.findings.is_whole_batch:
            return True
        require(
            not is_transformed(), "Under vmap, a loss of several terms needs `counts` to be cut into shards."
        )
        # Numbers are all equal just if the mean of their squares is the square of their mean.
        spreads = [
            self._shards * squares - totals.sums.terms[name].count ** 2
            for name, squares in totals.squared_counts.items()
        ]
        return not torch.stack(spreads).any()

    def _finish(self, state: TrainState, totals: Totals, counts: Params | None, scale: Tensor) -> Gradients:
        """Divides the sums by the counts and the loss scale, calls the hooks, and combines the buffers."""
        sums = totals.sums
        grads = {name: grad for name, grad in sums.grads.items() if name in totals.reached}
        reciprocals = {name: reciprocal(torch.as_tensor(term.count)) for name, term in sums.terms.items()}
        is_undivided = divides_afterwards(sums.terms, counts, self._shards)
        if grads and (is_undivided or self._passes.precision == "fp16"):
            factor = next(iter(reciprocals.values())) if is_undivided else 1.0
            torch._foreach_mul_(list(grads.values()), (factor / scale).float())
        if self._is_compiled:  # A compiled pass gives zeros for a parameter that it doesn't use.
            for name in self._checks.findings.unreached:
                if name in grads and not grads[name].any():
                    del grads[name]
        call_hooks_(self._passes.lender, state, grads)
        if self._reduce.lockstep or (self._reduce.peers and not is_transformed()):
            measure_by(grads, GradientNorms(state.params))

        means = [sums.weighted[name] * reciprocals[name] for name in sorted(reciprocals)]
        loss = torch.stack(means).sum() if len(means) > 1 else means[0] + 0.0  # A sum turns -0.0 into 0.0.
        buffers = sums.buffers
        if self._shards > 1:
            buffers = combine_buffers(
                buffers, totals.one_shards_buffers, state.buffers, self._buffer_rules, self._shards
            )
        terms = {name: term for name, term in sums.terms.items() if not name.startswith(SCALAR_TERM_PREFIX)}
        return Gradients(loss, grads, buffers, terms | sums.metrics)

    def _check_first_step(self, state: TrainState, batch: Tree) -> None:
        """Runs all checks of the loss, and fills in the findings."""
        findings = self._checks.findings
        shard = self._make_shards(state, batch)[0]
        rng = fold_in(state.rng, int(state.step), self._local[0])
        with isolate_trial(self._model):
            check_forward_pass(self._passes, state, shard, rng, self._checks, self._backward)
            state = state.with_buffers(findings.written)
            if self._shards > 1:
                check_shards(self._passes, state, batch, shard, self._checks, self._buffer_rules)
            if self._backward == "func":
                shard = self._attach_gathered_outputs(state, self._make_shards(state, batch))[0]
                findings.unreached = compare_with_backward(self._passes, state, shard, rng)
        self._shard_loss.new_signatures.clear()
        if (
            self._reduce.lockstep
        ):  # The checks' gathered weights have left holes in which a gradient won't fit.
            allocator.release_freed_memory()
        findings.backward = self._backward
        get_known_writes(self._model).update(findings.written)

    def _check_again(self, state: TrainState, batch: Tree) -> None:
        """Repeats the checks that a first step may pass by chance, as with a head that starts at 0."""
        if self._checks.must_repeat and get_assignments(self._model):
            require_no_use_of_attributes(self._passes, state, self._make_shards(state, batch)[0])
        if self._checks.findings.readings:
            with isolate_trial(self._model):
                shard = self._make_shards(state, batch)[0]
                check_shards(
                    self._passes, state, batch, shard, self._checks, self._buffer_rules, only_verifies=True
                )

    def _require_switches_set(self, state: TrainState, shard: Shard) -> None:
        """Raises if this step relies on a flag that the step before has set. Call it after the passes."""
        step = int(state.step)
        follows_latest = step == self._latest_step + 1
        switches = dict(self._shard_loss.switches)
        dropped = {flag: value for flag, value in self._latest_switches.items() if flag not in switches}
        self._latest_step = step
        self._latest_switches = switches
        if dropped and follows_latest and dropped not in self._reset_switches:
            with (
                isolate_trial(self._model),
                self._passes.set_up_forward(state, state.rng, with_grad=True),
                require_reset(self._model, dropped),
            ):
                self._shard_loss.call_loss_fn(self._model, shard)
            self._reset_switches.append(dropped)


def _get_counts(terms: Mapping[str, Mean]) -> dict[str, Any]:
    return {name: term.count for name, term in terms.items()}


def _require_counts(users_counts: Params, terms: dict[str, Mean]) -> None:
    """Raises unless the user's `counts` function agrees with the loss.

    On a GPU this is an assertion on the device, which ends the process without making the host wait.
    """
    if not has_list_kernels():
        return
    for name, term in terms.items():
        count = torch.as_tensor(term.count)
        agree = (users_counts[name] - count).abs() <= _COUNT_TOLERANCE * count.abs()
        problem = f"`counts` disagrees with the loss about the count of the term {name!r}"
        if not host_can_read(agree):
            torch._assert_async(agree | count.isnan(), problem)
        elif not (agree or count.isnan()):
            raise UserError(f"{problem}: {users_counts[name]:g} against {count:g}.")
