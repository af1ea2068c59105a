"""Runs one shard's forward and backward pass, by autograd or by `torch.func`."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from purestep.core.checks.weight_writes import LATE_WRITE, SHARED_WRITE, describe_write
from purestep.core.fsdp.pieces import is_split
from purestep.core.functional import autocast, make_functional
from purestep.core.gradient_hooks import suspend_hooks
from purestep.core.losses import Loss, Mean, reciprocal
from purestep.core.shard_loss import Shard, ShardLoss
from purestep.core.trees import Params, clone
from purestep.core.weight_lending import WeightLender
from purestep.utils.errors import UserError, join_some, require

_vjp: Callable[..., Any] = torch.func.vjp  # torch's annotation leaves out the auxiliary result.

# torch raises plain RuntimeErrors for what its transforms don't support.
_FUNC_LIMITS = re.compile(
    r"functorch|torch\.func|data pointer|[Ii]nference|requires_grad|expected scalar type|storage"
)
DETACHED = (
    "The loss doesn't depend on any trained parameter of the model that it is given. Look for a detach(), "
    "an item() or a torch.no_grad() on the way."
)


class ShardSums(NamedTuple):
    """What the passes over one shard give, or the sum of that over several shards.

    Attributes:
        grads: the gradients of the parameters that the loss has reached.
        buffers: the buffers as the forward pass has left them.
        terms: the loss's terms, each float64 [].
        metrics: the further means to log, each float64 [].
        weighted: each term's total times its weight, float64 [].
    """

    grads: Params
    buffers: Params
    terms: dict[str, Mean]
    metrics: dict[str, Mean]
    weighted: Params


# Its arguments are the params, the buffers, the frozen weights, the shard, the terms' global counts if they
# are known, and the loss scale. That of autograd also takes a `sink`.
Differentiate = Callable[..., ShardSums]
GradientSink = Callable[[str, Tensor], None]  # It gets a parameter's name and gradient.


def divides_afterwards(terms: dict[str, Mean], counts: Params | None, shards: int) -> bool:
    """Returns whether the gradients are those of a total, which are yet to be divided by the global count.

    Args:
        terms: the loss's terms.
        counts: their global counts, if those were known before the backward pass.
        shards: the number of shards in the global batch.
    """
    return counts is None and shards > 1 and len(terms) == 1


def _compute_cotangents(
    terms: dict[str, Mean], counts: Params | None, scale: Tensor, shards: int, precision: str
) -> Params:
    """Returns the factor of each term's total in the backward pass: the loss scale over the global count.

    Without `counts`, several terms take all shards to have this shard's counts. The caller must verify that.
    """
    # In fp16 a total's gradient would overflow. So it is that of a mean, which the caller multiplies again.
    if divides_afterwards(terms, counts, shards) and precision != "fp16":
        return {name: scale.double() for name in terms}
    if counts is None:
        counts = {name: term.count if shards == 1 else term.count * shards for name, term in terms.items()}  # type: ignore[misc]
    require(counts.keys() == terms.keys(), f"`counts` must give exactly these terms: {list(terms)}.")
    return {name: scale * reciprocal(counts[name]) for name in terms}


def make_autograd_pass(
    model: nn.Module, shard_loss: ShardLoss, precision: str, may_write: bool
) -> Differentiate:
    """Returns the pass that calls `backward()` on the user's module, while that holds the state's tensors.

    Args:
        model: the user's module.
        shard_loss: computes the loss.
        precision: "fp32", "bf16" or "fp16".
        may_write: whether the forward pass may write to a trained weight. The pass then changes its `params`.
    """
    lender = WeightLender(model)
    sharded = lender.sharded

    def differentiate(
        params: Params,
        buffers: Params,
        frozen: Params,
        shard: Shard,
        counts: Params | None,
        scale: Tensor,
        sink: GradientSink | None = None,
    ) -> ShardSums:
        weights = {**params, **frozen, **clone(buffers)}
        with lender.lend(weights, params), torch.enable_grad():
            leaves = {name: lender.get_tensor(name) for name, param in params.items() if not is_split(param)}
            with suspend_hooks(leaves.values()):
                with autocast(scale.device, precision):
                    compute_loss = partial(shard_loss, model, shard)
                    loss = sharded.run_forward(compute_loss) if sharded else compute_loss()
                weighted, terms, metrics = _convert_loss(loss, scale.device)
                # They are read now, since recomputation would move the running statistics a second time.
                new_buffers = clone({name: lender.get_tensor(name).detach() for name in buffers})
                if shard_loss.shards > 1 or precision == "fp16":
                    require(
                        all(leaf.grad is None for leaf in leaves.values()),
                        "A loss that calls backward() itself needs one shard, and another precision than "
                        "fp16.",
                    )
                factors = _compute_cotangents(terms, counts, scale, shard_loss.shards, precision)
                names = [name for name, total in weighted.items() if total.requires_grad]
                require(names, DETACHED)
                run_backward = sharded.run_backward if sharded else torch.autograd.backward
                with _pass_gradients_on(leaves, sink) if sink else nullcontext():
                    run_backward([weighted[name] for name in names], [factors[name] for name in names])
            if shard.step is not None:
                _require_still_frozen(lender, frozen)
            grads = {name: leaf.grad.detach() for name, leaf in leaves.items() if leaf.grad is not None}

        replaced = [name for name, tensor in frozen.items() if weights[name] is not tensor]
        if replaced:
            raise UserError(describe_write(replaced, LATE_WRITE))
        for name, param in params.items():
            if weights[name] is not param:
                require(may_write, describe_write([name], SHARED_WRITE))
                param.copy_(weights[name])
        return ShardSums(grads, new_buffers, terms, metrics, _detach_all(weighted))

    return differentiate


@contextmanager
def _pass_gradients_on(leaves: Params, sink: GradientSink) -> Iterator[None]:
    """Gives the sink each gradient that the block makes, which then doesn't stay with its leaf."""

    def pass_on(name: str, leaf: Any) -> None:
        sink(name, leaf.grad)
        leaf.grad = None

    with ExitStack() as hooks:
        for name, leaf in leaves.items():
            if leaf.requires_grad:
                hooks.enter_context(leaf.register_post_accumulate_grad_hook(partial(pass_on, name)))
        yield


def _require_still_frozen(lender: WeightLender, frozen: Params) -> None:
    unfrozen = [name for name in frozen if lender.get_tensor(name).grad is not None]
    require(
        not unfrozen,
        f"The loss unfreezes {join_some(unfrozen)}, but no optimizer has it. Leave it trainable at the "
        "start, and call requires_grad_(step >= N) in each step.",
    )


def make_func_pass(model: nn.Module, shard_loss: ShardLoss, precision: str) -> Differentiate:
    """Returns the pass that uses `torch.func.vjp`, which can be compiled and vmapped.

    Args:
        model: the user's module.
        shard_loss: computes the loss.
        precision: "fp32", "bf16" or "fp16".
    """
    apply = make_functional(model, shard_loss, precision)

    def differentiate(
        params: Params, buffers: Params, frozen: Params, shard: Shard, counts: Params | None, scale: Tensor
    ) -> ShardSums:
        # `vjp` gives zeros for a parameter that the loss doesn't use. A compiled pass can't have hooks.
        unreached = set() if torch.compiler.is_compiling() else set(params)

        def forward(params: Params) -> Any:
            for name in unreached:
                params[name].register_hook(lambda grad, name=name: unreached.discard(name))
            # BatchNorm may only write to tensors that were made inside the transform.
            weights = {**params, **frozen, **clone(buffers)}
            weighted, terms, metrics = _convert_loss(apply(weights, shard), scale.device)
            return weighted, ({name: weights[name].detach() for name in buffers}, terms, metrics)

        weighted, pullback, (new_buffers, terms, metrics) = _vjp(forward, params, has_aux=True)
        factors = _compute_cotangents(terms, counts, scale, shard_loss.shards, precision)
        # By default the pullback keeps the graph and builds another, which nearly doubles the memory.
        (grads,) = pullback(factors, retain_graph=False, create_graph=False)
        grads = {name: grad for name, grad in grads.items() if name not in unreached}
        return ShardSums(grads, new_buffers, terms, metrics, _detach_all(weighted))

    return differentiate


@contextmanager
def suggest_autograd_on_error() -> Iterator[None]:
    """Adds the way out to an error of the block that comes from a limit of `torch.func`."""
    try:
        yield
    except RuntimeError as error:
        if _FUNC_LIMITS.search(str(error)):
            hint = "torch.func may not support this code. Try backward='autograd' (in gin, Stage.backward)."
            error.args = (f"{error}\n{hint}",)
        raise


def to_float64(value: Tensor | float, device: torch.device) -> Tensor:
    """Returns a detached float64 copy of `value` on `device`."""
    if isinstance(value, Tensor):
        return value.detach().to(device, torch.float64, copy=True)
    return torch.full((), value, dtype=torch.float64, device=device)


def _convert_loss(loss: Loss, device: torch.device) -> tuple[Params, dict[str, Mean], dict[str, Mean]]:
    """Returns in float64 the weighted totals to differentiate, and detached copies of terms and metrics."""
    terms = _convert_means(loss.terms, device)
    metrics = _convert_means(loss.metrics, device)
    weighted = {name: term.total.to(torch.float64, copy=True) for name, term in loss.terms.items()}
    for name, weight in loss.weights.items():
        weighted[name] = weighted[name] * weight
    return weighted, terms, metrics


def _convert_means(means: Mapping[str, Mean], device: torch.device) -> dict[str, Mean]:
    return {
        name: Mean(to_float64(total, device), to_float64(count, device))
        for name, (total, count) in means.items()
    }


def _detach_all(tensors: Params) -> Params:
    return {name: tensor.detach() for name, tensor in tensors.items()}
