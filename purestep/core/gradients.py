"""The gradient of one global loss, computed shard by shard."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor, nn

from purestep.core.errors import require
from purestep.core.functional import functional, mode
from purestep.core.keys import fold_in, seeded
from purestep.core.losses import Loss, Mean, reciprocal
from purestep.core.recomputation import outermost_modules, recomputing
from purestep.core.shards import Reduce, cut, own_shards, pairwise_sum
from purestep.core.state import TrainState
from purestep.core.trees import Params, Tree, clone
from purestep.core.vmapping import is_vmapped

_vjp: Callable[..., Any] = torch.func.vjp  # Its own annotation leaves out the auxiliary result.

LossFn = Callable[[Any, Tree], Mean | Loss]
CountFn = Callable[[Tree], Mapping[str, Tensor | int]]


class Gradients(NamedTuple):
    """The result over all shards and processes. The caller owns every tensor in it."""

    loss: Tensor  # float64 []
    grads: Params
    buffers: Params
    means: dict[str, Mean]  # the terms and metrics, in float64


class _Sums(NamedTuple):
    grads: Params
    buffers: Params
    terms: dict[str, Mean]
    metrics: dict[str, Mean]
    weighted: Params  # each term's total, times its weight


def make_gradient_fn(
    model: nn.Module,
    loss_fn: LossFn,
    *,
    counts: CountFn | None,
    shards: int,
    reduce: Reduce,
    precision: str,
    compile: bool,
    recompute: Sequence[str],
) -> Callable[[TrainState, Tree], Gradients]:
    """See `make_train_step` for the arguments."""
    own = own_shards(shards, reduce.rank, reduce.processes)
    differentiate = _make_differentiate(functional(model, loss_fn, precision), alone=shards == 1)
    recomputed = outermost_modules(model, recompute)
    if compile:
        require(not recomputed, "Choose either compile or recompute: they don't work together.")
        differentiate = torch.compile(differentiate, fullgraph=True, dynamic=False)
    divides_afterwards = counts is None and shards > 1

    def global_counts(parts: list[Tree], device: torch.device) -> Params | None:
        if counts is None:
            return None
        sums = pairwise_sum({name: _float64(n, device) for name, n in counts(part).items()} for part in parts)
        reduce.sum_(optree.tree_leaves(sums))
        return sums

    def gradient_fn(state: TrainState, batch: Tree) -> Gradients:
        device, parts = state.device(), cut(batch, own, shards)
        scale = state.scaler.scale if precision == "fp16" else torch.ones((), device=device)
        known_counts = global_counts(parts, device)

        def run_shard(shard: int, part: Tree) -> _Sums:
            with seeded(fold_in(state.rng, int(state.step), shard), device):
                sums = differentiate(state.params, state.buffers, state.frozen, part, known_counts, scale)
            # In float64, the mean of equal values is that value, so constants and counters stay exact.
            buffers = sums.buffers if shards == 1 else {n: b.double() for n, b in sums.buffers.items()}
            return sums._replace(grads=_owned(sums.grads), buffers=buffers)

        with mode(model, True, state.frozen), recomputing(recomputed):
            sums = pairwise_sum(map(run_shard, own, parts))
        if reduce.processes > 1:
            reduce.sum_(optree.tree_leaves(sums))

        shares = {name: reciprocal(term.count) for name, term in sums.terms.items()}
        if divides_afterwards or precision == "fp16":
            share = next(iter(shares.values())) if divides_afterwards else 1.0
            torch._foreach_mul_(list(sums.grads.values()), (share / scale).float())
        loss = torch.stack([sums.weighted[name] * shares[name] for name in sorted(shares)]).sum()
        buffers = sums.buffers
        if shards > 1:
            buffers = {name: (buffers[name] / shards).to(old.dtype) for name, old in state.buffers.items()}
        return Gradients(loss, sums.grads, buffers, sums.terms | sums.metrics)

    return gradient_fn


def _make_differentiate(apply: Callable[[Params, Tree], Mean | Loss], alone: bool) -> Callable[..., _Sums]:
    """One shard's forward and backward pass. If it is `alone`, its own counts are the global ones."""

    def differentiate(
        params: Params, buffers: Params, frozen: Params, batch: Tree, counts: Params | None, scale: Tensor
    ) -> _Sums:
        def forward(params: Params) -> Any:
            # BatchNorm may only write to tensors that were made inside the transform.
            weights = {**params, **frozen, **clone(buffers)}
            loss = _as_loss(apply(weights, batch))
            terms, metrics = (
                {name: Mean(*(_float64(x, scale.device) for x in mean)) for name, mean in means.items()}
                for means in (loss.terms, loss.metrics)
            )
            weighted = {n: term.total.double() * loss.weights.get(n, 1.0) for n, term in loss.terms.items()}
            return weighted, ({name: weights[name].detach() for name in buffers}, terms, metrics)

        weighted, pullback, (buffers, terms, metrics) = _vjp(forward, params, has_aux=True)
        if counts is None and alone:
            counts = {name: term.count for name, term in terms.items()}
        if counts is None:
            require(len(terms) == 1, "A loss of several terms needs `counts` to be cut into shards.")
            cotangents = {name: scale.double() for name in terms}
        else:
            require(counts.keys() == terms.keys(), f"`counts` must give exactly these terms: {list(terms)}.")
            cotangents = {name: scale * reciprocal(counts[name]) for name in terms}
        # By default the pullback keeps the graph and builds another, which nearly doubles the memory.
        (grads,) = pullback(cotangents, retain_graph=False, create_graph=False)
        return _Sums(grads, buffers, terms, metrics, {n: total.detach() for n, total in weighted.items()})

    return differentiate


def _as_loss(result: object) -> Loss:
    if isinstance(result, Mean):
        result = Loss({"loss": result})
    require(
        isinstance(result, Loss)
        and result.terms
        and all(term.total.ndim == 0 for term in result.terms.values()),
        "A loss function must return Mean(total, count) of two scalars, or a Loss of such terms.",
    )
    assert isinstance(result, Loss)
    return result


def _float64(value: Tensor | float, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().to(device, torch.float64, copy=True)
    return torch.full((), value, dtype=torch.float64, device=device)


def _owned(grads: Params) -> Params:
    """Autograd may return views, or one tensor for two parameters. Updating in place needs neither."""
    if is_vmapped():  # Its tensors don't show their storage.
        return clone(grads)
    seen, owned = set(), {}
    for name, grad in grads.items():
        grad = grad.contiguous()
        storage = grad.untyped_storage().data_ptr()
        owned[name] = grad.clone() if storage in seen else grad
        seen.add(storage)
    return owned
