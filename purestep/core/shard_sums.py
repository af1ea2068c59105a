"""Runs each of a step's shards, and adds up their gradients, terms and buffers over all processes."""

import weakref
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from purestep.core.backward import (
    LATE_WRITE,
    SHARED_WRITE,
    Sums,
    divides_afterwards,
    float64,
    naming_autograd,
)
from purestep.core.buffers import flatten_buffers, keep_unruled, make_addable
from purestep.core.checks.scalar_losses import let_tracer_compile
from purestep.core.functional import refusing_writes
from purestep.core.graphs.graphed import Graphed
from purestep.core.keys import fold_in, seeded_with_python_and_numpy
from purestep.core.objective import Shard
from purestep.core.passes import Passes
from purestep.core.shards import Reduce, local_shards, pairwise_sum
from purestep.core.state import TrainState
from purestep.core.trees import Params, Tree, clone, map_tensors
from purestep.core.vmapping import is_transformed, is_vmapped
from purestep.utils.errors import require

OTHER_TERMS = (
    "The loss has other terms in one shard than in another. Return a Loss that has each term in every shard, "
    "with a count of 0 where it doesn't apply. Or say loss_per_shard=True (in gin, Stage.loss_per_shard)."
)


class Totals(NamedTuple):
    """The sums over all shards."""

    sums: Sums
    reached: set[str]  # the parameters that any shard has given a gradient
    one_shards_buffers: Params  # for `combine_buffers`
    squared_counts: Params  # by term, if the gradients rest on the guess that all shards have equal counts


class ShardAdder:
    """`rules` are those of the buffers. See `make_train_step` for the other arguments."""

    def __init__(
        self, passes: Passes, reduce: Reduce, rules: Mapping[str, str], backward: str, compile: bool,
        cuda_graphs: bool,
    ) -> None:  # fmt: skip
        self._passes, self._reduce, self._rules, self._backward = passes, reduce, rules, backward
        self._shards = passes.objective.shards
        self.local = local_shards(self._shards, reduce.rank, reduce.processes)
        self._differentiate = dict(passes.differentiate)
        if compile:
            let_tracer_compile()
            self._differentiate["func"] = torch.compile(
                passes.differentiate["func"], fullgraph=True, dynamic=False
            )
        self._graphed = self._make_graphs() if cuda_graphs else None

    def forget_graphs(self) -> None:
        """Call it when the loss computes something else than it did for the same batch."""
        if self._graphed:
            self._graphed = self._make_graphs()

    def _make_graphs(self) -> Graphed:
        # Without a cycle, the graphs' memory is freed as soon as the step is dropped.
        return Graphed(partial(ShardAdder._shard_sums, weakref.proxy(self)))

    def survey(
        self,
        state: TrainState,
        shards: list[Shard],
        compute: Callable[[Shard], Tree],
        with_grad: bool = False,
    ) -> list[Tree]:
        """Returns what `compute` gives for each shard, in a forward pass with the step's random numbers."""
        results = []
        for index, shard in zip(self.local, shards, strict=True):
            with self._passes.forward(state, fold_in(state.rng, int(state.step), index), with_grad):
                results.append(map_tensors(Tensor.detach, compute(shard)))
        return results

    def add_counts(self, counts: list[Mapping[str, Tensor | int]], device: torch.device) -> Params:
        """Returns each term's count over all processes, given those of this one's shards."""
        require(len({tuple(sorted(by_term)) for by_term in counts}) == 1, OTHER_TERMS)
        sums = pairwise_sum({name: float64(x, device) for name, x in by_term.items()} for by_term in counts)
        self._reduce.sum_(optree.tree_leaves(sums))
        return sums

    def add_up(self, state: TrainState, shards: list[Shard], counts: Params | None, scale: Tensor) -> Totals:
        """Differentiates this process's `shards`, with the terms' global `counts` if they are known."""
        device, reached, term_names = state.device(), set[str](), set[tuple[str, ...]]()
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
            term_names.add((*sorted(sums.terms), *sorted(sums.metrics)))
            require(len(term_names) == 1, OTHER_TERMS)
            if index == self.local[0]:
                one_shards_buffers.update(keep_unruled(sums.buffers))
            zeros = {name: torch.zeros_like(x) for name, x in state.params.items() if name not in sums.grads}
            is_guess = counts is None and len(sums.terms) > 1
            squares = {name: term.count**2 for name, term in sums.terms.items()} if is_guess else {}
            buffers = make_addable(sums.buffers, index, self._shards)
            return sums._replace(grads=sums.grads | zeros, buffers=buffers), squares

        total: Any = pairwise_sum(map(run_shard, self.local, shards))
        if self._reduce.processes > 1:
            reached = self._reduce_(optree.tree_leaves(total), sorted(state.params), reached, device)
        return Totals(total[0], reached, one_shards_buffers, total[1])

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
        sums = sums._replace(grads=_owned(sums.grads))
        if (
            self._passes.precision == "fp16"
            and sums.grads
            and divides_afterwards(sums.terms, counts, self._shards)
        ):
            (term,) = sums.terms.values()
            torch._foreach_mul_(list(sums.grads.values()), torch.as_tensor(term.count * self._shards).float())
        if self._shards > 1:
            sums = sums._replace(buffers=flatten_buffers(sums.buffers, buffers, self._rules))
        return sums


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
