"""Runs each of a step's shards, and adds up their gradients, terms and buffers over all processes."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from purestep.core.backward import (
    GradientSink,
    ShardSums,
    divides_afterwards,
    suggest_autograd_on_error,
    to_float64,
)
from purestep.core.buffers import copy_vectors_without_rule, flatten_buffers, make_addable
from purestep.core.checks.scalar_losses import let_tracer_compile
from purestep.core.checks.weight_writes import LATE_WRITE, SHARED_WRITE, refuse_writes
from purestep.core.fsdp.pieces import get_piece, is_split
from purestep.core.gradient_buckets import BucketedSum
from purestep.core.graphs.graphed import Graphed
from purestep.core.keys import fold_in, seed_all_generators
from purestep.core.shard_loss import Shard
from purestep.core.shard_passes import ShardPasses
from purestep.core.shards import Reduce, add_subtrees, pairwise_sum, sum_subtrees
from purestep.core.state import TrainState
from purestep.core.trees import Params, Tree, clone, list_tensors, map_tensors
from purestep.core.vmap_support import is_transformed, is_vmapped
from purestep.utils.errors import require

OTHER_TERMS = (
    "The loss has other terms in one shard than in another. Return a Loss that has each term in every shard, "
    "with a count of 0 where it doesn't apply. Or say loss_per_shard=True (in gin, Stage.loss_per_shard)."
)


class Totals(NamedTuple):
    """The sums over all shards and processes.

    Attributes:
        sums: the gradients, buffers, terms and metrics.
        reached: the names of the parameters that any shard has given a gradient.
        one_shards_buffers: one shard's buffers that have no rule, for `combine_buffers` to compare.
        squared_counts: the sum of each term's squared counts, if the gradients rest on the guess that all
            shards have equal counts. Otherwise it is empty.
    """

    sums: ShardSums
    reached: set[str]
    one_shards_buffers: Params
    squared_counts: Params


@dataclass
class _Notes:
    """What `add_up` learns of this process's shards beside their sums. `Totals` describes the last two."""

    term_names: set[tuple[str, ...]] = field(default_factory=set)
    reached: set[str] = field(default_factory=set)
    one_shards_buffers: Params = field(default_factory=dict)


_Addend = tuple[ShardSums, Params]  # a shard's sums, and its terms' squared counts


class ShardAdder:
    """The part of a step that runs this process's shards, and adds their results to the other processes'.

    Args:
        passes: the passes over one shard.
        reduce: adds tensors across processes.
        buffer_rules: the rule of each buffer that has one, by name.
        backward: "autograd" or "func".
        compile: runs each shard under `torch.compile`.
        cuda_graphs: replays each shard as a CUDA graph.

    Attributes:
        local: the indices of this process's shards in the global batch.
    """

    def __init__(
        self,
        passes: ShardPasses,
        reduce: Reduce,
        buffer_rules: Mapping[str, str],
        backward: str,
        compile: bool,
        cuda_graphs: bool,
    ) -> None:
        self._passes = passes
        self._reduce = reduce
        self._buffer_rules = buffer_rules
        self._backward = backward
        self._shards = passes.shard_loss.shards
        self.local = reduce.local_shards(self._shards)
        self._differentiate = dict(passes.differentiate)
        if compile:
            let_tracer_compile()
            self._differentiate["func"] = torch.compile(
                passes.differentiate["func"], fullgraph=True, dynamic=False
            )
        self._graphed = self._make_graphs() if cuda_graphs else None
        # In fp16 a shard's gradient is scaled after its pass, and so isn't ready to leave during it.
        is_plain_backward = backward == "autograd" and not cuda_graphs and passes.precision != "fp16"
        self._overlaps = reduce.peers is not None and reduce.lockstep is None and is_plain_backward
        self._arrival_order: list[str] = []  # of the gradients in rank 0's first backward pass
        self._large_vectors: dict[int, Tensor] = {}

    def forget_graphs(self) -> None:
        """Drops the CUDA graphs. Call it when the loss computes something new for the same batch."""
        if self._graphed:
            self._graphed = self._make_graphs()

    def _make_graphs(self) -> Graphed:
        # Without a cycle, the graphs' memory is freed as soon as the step is dropped.
        return Graphed(partial(ShardAdder._differentiate_shard, weakref.proxy(self)))

    def run_forward_passes(
        self,
        state: TrainState,
        shards: list[Shard],
        compute: Callable[[Shard], Tree],
        with_grad: bool = False,
    ) -> list[Tree]:
        """Returns a detached result for each shard, from a forward pass with the step's random numbers.

        Args:
            state: gives the weights and the random key.
            shards: this process's shards.
            compute: runs the model on a shard.
            with_grad: whether autograd records the pass, as a loss with a gradient penalty needs.
        """
        results = []
        for index, shard in zip(self.local, shards, strict=True):
            with self._passes.set_up_forward(state, fold_in(state.rng, int(state.step), index), with_grad):
                results.append(map_tensors(Tensor.detach, compute(shard)))
        return results

    def add_counts(self, counts: list[Mapping[str, Tensor | int]], device: torch.device) -> Params:
        """Returns each term's global count, float64 [] on `device`, from the `counts` of the local shards."""
        require(len({tuple(sorted(by_term)) for by_term in counts}) == 1, OTHER_TERMS)

        def convert(by_term: Mapping[str, Tensor | int]) -> Params:
            return {name: to_float64(count, device) for name, count in by_term.items()}

        def add_processes(sums: Params) -> Params:
            self._reduce.sum_(list_tensors(sums))
            return sums

        if self._reduce.lockstep:
            return pairwise_sum(add_processes(convert(by_term)) for by_term in counts)
        return add_processes(pairwise_sum(map(convert, counts)))

    def add_up(self, state: TrainState, shards: list[Shard], counts: Params | None, scale: Tensor) -> Totals:
        """Differentiates this process's shards, and returns the sums over all processes.

        Args:
            state: gives the weights and the random key.
            shards: this process's shards.
            counts: each term's global count, if those are known.
            scale: float32 [], the loss scale.
        """
        notes = _Notes()
        run_shard = partial(self._run_shard, state, counts, scale, notes)
        if self._reduce.lockstep:
            total = pairwise_sum(map(partial(self._run_round, state, run_shard, notes), self.local, shards))
            unsent: list[Tensor] = []
        elif self._overlaps and not is_transformed():
            total = self._add_up_during_backward(state, shards, run_shard, notes)
            if total is None:
                self._overlaps = False
                return self.add_up(state, shards, counts, scale)
            unsent = list_tensors((total[0]._replace(grads={}), total[1]))
        else:
            total = pairwise_sum(map(run_shard, self.local, shards))
            unsent = optree.tree_leaves(total)
        reached = notes.reached
        if self._reduce.processes > 1:
            reached = self._add_processes_(unsent, sorted(state.params), reached, state.device())
        sums, squared_counts = total
        return Totals(sums, reached, notes.one_shards_buffers, squared_counts)

    def _run_shard(
        self,
        state: TrainState,
        counts: Params | None,
        scale: Tensor,
        notes: _Notes,
        index: int,
        shard: Shard,
        sink: GradientSink | None = None,
    ) -> _Addend:
        """Returns a shard's results with the same leaves as any other's, so that they can be added.

        They have no gradient of a split parameter, and none at all if a `sink` takes them.
        """
        sums = self.differentiate(state, index, shard, counts, scale, sink)
        notes.reached.update(sums.grads)
        if self._shards == 1:
            return sums, {}

        notes.term_names.add((*sorted(sums.terms), *sorted(sums.metrics)))
        require(len(notes.term_names) == 1, OTHER_TERMS)
        if index == self.local[0]:
            notes.one_shards_buffers.update(copy_vectors_without_rule(sums.buffers))
        zeros = {
            name: torch.zeros_like(param)
            for name, param in state.params.items()
            if not (name in sums.grads or sink or is_split(param))
        }
        squared_counts: dict[str, Any] = {}
        if counts is None and len(sums.terms) > 1:
            squared_counts = {name: term.count**2 for name, term in sums.terms.items()}
        buffers = make_addable(sums.buffers, index, self._shards)
        return sums._replace(grads=sums.grads | zeros, buffers=buffers), squared_counts

    def _run_round(
        self, state: TrainState, run_shard: Callable[..., _Addend], notes: _Notes, index: int, shard: Shard
    ) -> _Addend:
        """With fsdp, returns the sum of one shard of each process. A split gradient is this one's piece."""
        sums, squared_counts = run_shard(index, shard)
        self._reduce.sum_(list_tensors((sums, squared_counts)))
        sharded = self._passes.lender.sharded
        if sharded is None:
            return sums, squared_counts
        pieces, reached = sharded.pop_gradients()  # FSDP2 has added these during the backward pass.
        notes.reached.update(reached)
        for name, param in state.params.items():
            if is_split(param) and name not in pieces:
                pieces[name] = torch.zeros_like(get_piece(param))
        return sums._replace(grads=sums.grads | pieces), squared_counts

    def _add_up_during_backward(
        self, state: TrainState, shards: list[Shard], run_shard: Callable[..., _Addend], notes: _Notes
    ) -> _Addend | None:
        """Returns this process's sums with all processes' gradients, or None if those left too early."""
        peers = self._reduce.peers
        assert peers is not None
        subtrees = sum_subtrees(map(run_shard, self.local[:-1], shards))
        order = _order_names(state.params, self._arrival_order)
        earlier = [sums.grads for sums, _ in subtrees]
        exchange = BucketedSum(
            state.params, order, earlier, peers, self._reduce.processes, self._large_vectors
        )
        subtrees.append(run_shard(self.local[-1], shards[-1], exchange.take))
        grads = exchange.finish()
        if grads is None:
            return None
        notes.reached.update(exchange.arrivals)
        if not self._arrival_order:
            self._arrival_order = peers.gather(exchange.arrivals)[0]
        sums, squared_counts = add_subtrees(subtrees)
        return sums._replace(grads=grads), squared_counts

    def differentiate(
        self,
        state: TrainState,
        index: int,
        shard: Shard,
        counts: Params | None,
        scale: Tensor,
        sink: GradientSink | None = None,
    ) -> ShardSums:
        """Returns the sums of one shard.

        Args:
            state: gives the weights and the random key.
            index: the shard's number in the global batch.
            shard: its examples.
            counts: each term's global count, if those are known.
            scale: float32 [], the loss scale.
            sink: takes each gradient as soon as it is there. It needs `backward()` without graphs.
        """
        rng = fold_in(state.rng, int(state.step), index)
        weights = (state.params, state.frozen)
        inputs = (state.buffers, shard, counts, scale)
        if self._graphed:
            return self._graphed(rng, state.device(), weights, inputs)
        with seed_all_generators(rng, state.device()):
            return self._differentiate_shard(weights, inputs, sink)

    def _add_processes_(
        self, sums: list[Tensor], names: list[str], reached: set[str], device: torch.device
    ) -> set[str]:
        """Adds the `sums` across the processes, and returns the parameters that any process has reached."""
        if len(reached) == len(names):  # The usual case needs nothing from the device.
            self._reduce.sum_([*sums, torch.ones(len(names), dtype=torch.float64, device=device)])
            return reached
        flags = torch.tensor([name in reached for name in names], dtype=torch.float64, device=device)
        self._reduce.sum_([*sums, flags])
        return {name for name, flag in zip(names, flags.tolist(), strict=True) if flag}

    def _differentiate_shard(
        self,
        weights: tuple[Params, Params],
        inputs: tuple[Params, Shard, Params | None, Tensor],
        sink: GradientSink | None = None,
    ) -> ShardSums:
        """Returns one shard's sums. Its arguments are grouped as `Graphed` needs them."""
        params, frozen = weights
        buffers, shard, counts, scale = inputs
        backward = "func" if is_transformed() else self._backward
        with (
            refuse_writes(frozen, LATE_WRITE),
            refuse_writes({} if self._passes.may_write else params, SHARED_WRITE),
            suggest_autograd_on_error() if backward == "func" else nullcontext(),
            self._passes.set_up_training(frozen, backward),
        ):
            options = {"sink": sink} if sink else {}
            sums = self._differentiate[backward](params, buffers, frozen, shard, counts, scale, **options)
        sums = sums._replace(grads=_separate_gradients(sums.grads))
        is_fp16 = self._passes.precision == "fp16"
        if is_fp16 and sums.grads and divides_afterwards(sums.terms, counts, self._shards):
            # In fp16 the pass has differentiated a mean, since the total's gradient would overflow.
            (term,) = sums.terms.values()
            torch._foreach_mul_(list(sums.grads.values()), torch.as_tensor(term.count * self._shards).float())
        if self._shards > 1:
            sums = sums._replace(buffers=flatten_buffers(sums.buffers, buffers, self._buffer_rules))
        return sums


def _order_names(params: Params, arrivals: Iterable[str]) -> list[str]:
    """Returns the parameters' names in the order of their `arrivals`, and then the others, the last first."""
    known = [name for name in arrivals if name in params]
    return [*known, *sorted(params.keys() - known, reverse=True)]


def _separate_gradients(grads: Params) -> Params:
    """Returns dense, contiguous gradients that share no memory, so that each can be changed in place.

    Autograd may return views, or one tensor for two parameters.
    """
    if is_vmapped():  # vmap's tensors don't show their storage.
        return clone(grads)
    storages = set()
    separate = {}
    for name, grad in grads.items():
        if grad.is_sparse:
            grad = grad.to_dense()
        grad = grad.contiguous()
        storage = grad.untyped_storage()
        separate[name] = grad.clone() if storage in storages else grad
        storages.add(storage)
    return separate
