"""One shard's forward and backward pass, by autograd or by `torch.func`."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from purestep.core.functional import autocast, functional
from purestep.core.holding import Holder
from purestep.core.hooks import suspending_hooks
from purestep.core.losses import Loss, Mean, reciprocal
from purestep.core.objective import Objective, Shard
from purestep.core.trees import Params, clone
from purestep.utils.errors import UserError, require, some

_vjp: Callable[..., Any] = torch.func.vjp  # Its own annotation leaves out the auxiliary result.

# torch raises plain RuntimeErrors for what its transforms don't support.
_FUNC_LIMITS = re.compile(
    r"functorch|torch\.func|data pointer|[Ii]nference|requires_grad|expected scalar type|storage"
)
DETACHED = (
    "The loss doesn't depend on any trained parameter of the model that it is given. Look for a detach(), "
    "an item() or a torch.no_grad() on the way."
)
SHARED_WRITE = "A trained weight may only be written with one shard and without CUDA graphs."
_TO_THAW = "Leave it trainable at the start, and call requires_grad_(step >= N) in each step."
LATE_WRITE = (
    "It isn't trained, and the first step didn't write it. Write it in every step, if need be with the value "
    "that it has."
)


class Sums(NamedTuple):
    grads: Params  # of the parameters that the loss has reached
    buffers: Params
    terms: dict[str, Mean]
    metrics: dict[str, Mean]
    weighted: Params  # each term's total, times its weight


# From the params, buffers, frozen weights, shard, global counts if they are known, and loss scale.
Differentiate = Callable[[Params, Params, Params, Shard, Params | None, Tensor], Sums]


def divides_afterwards(terms: dict[str, Mean], counts: Params | None, shards: int) -> bool:
    """Returns whether the gradients are those of a total, which are yet to be divided by the global count."""
    return counts is None and shards > 1 and len(terms) == 1


def _cotangents(
    terms: dict[str, Mean], counts: Params | None, scale: Tensor, shards: int, precision: str
) -> Params:
    """Without `counts`, several terms take all shards to have this one's. The caller must verify that."""
    # In fp16 a total's gradient would overflow. So it is that of a mean, which the caller multiplies again.
    if divides_afterwards(terms, counts, shards) and precision != "fp16":
        return {name: scale.double() for name in terms}
    if counts is None:
        counts = {name: term.count if shards == 1 else term.count * shards for name, term in terms.items()}  # type: ignore[misc]
    require(counts.keys() == terms.keys(), f"`counts` must give exactly these terms: {list(terms)}.")
    return {name: scale * reciprocal(counts[name]) for name in terms}


def by_autograd(model: nn.Module, objective: Objective, precision: str, may_write: bool) -> Differentiate:
    """Returns the pass that calls `backward()` on the user's own module, while that holds the state.

    If it `may_write`, what the forward pass writes to a trained weight goes into `params`.
    """
    holder = Holder(model)

    def differentiate(
        params: Params, buffers: Params, frozen: Params, shard: Shard, counts: Params | None, scale: Tensor
    ) -> Sums:
        weights = {**params, **frozen, **clone(buffers)}
        with holder.holding(weights, params), torch.enable_grad():
            leaves = {name: holder.tensor(name) for name in params}
            with suspending_hooks(leaves.values()):
                with autocast(scale.device, precision):
                    loss = objective(model, shard)
                weighted, terms, metrics = _in_float64(loss, scale.device)
                # Checkpointing would move the running statistics a second time.
                latest = clone({name: holder.tensor(name).detach() for name in buffers})
                if objective.shards > 1 or precision == "fp16":
                    require(
                        all(leaf.grad is None for leaf in leaves.values()),
                        "A loss that calls backward() itself needs one shard, and another precision than "
                        "fp16.",
                    )
                factors = _cotangents(terms, counts, scale, objective.shards, precision)
                names = [name for name, total in weighted.items() if total.requires_grad]
                require(names, DETACHED)
                torch.autograd.backward([weighted[name] for name in names], [factors[name] for name in names])
            thawed = (
                [name for name in frozen if holder.tensor(name).grad is not None]
                if shard.step is not None
                else []
            )
            require(not thawed, f"The loss unfreezes {some(thawed)}, but no optimizer has it. {_TO_THAW}")
            grads = {name: leaf.grad.detach() for name, leaf in leaves.items() if leaf.grad is not None}

        if replaced := [name for name, tensor in frozen.items() if weights[name] is not tensor]:
            raise UserError(f"The forward pass overwrites the weight {some(replaced)}. {LATE_WRITE}")
        for name in [name for name, param in params.items() if weights[name] is not param]:
            require(may_write, f"The forward pass overwrites the weight {name}. {SHARED_WRITE}")
            params[name].copy_(weights[name])
        return Sums(grads, latest, terms, metrics, {name: x.detach() for name, x in weighted.items()})

    return differentiate


def by_func(model: nn.Module, objective: Objective, precision: str) -> Differentiate:
    """Returns the pass that uses `torch.func.vjp`, which can be compiled and vmapped."""
    apply = functional(model, objective, precision)

    def differentiate(
        params: Params, buffers: Params, frozen: Params, shard: Shard, counts: Params | None, scale: Tensor
    ) -> Sums:
        # `vjp` gives zeros for a parameter that the loss doesn't use. A compiled pass can't have hooks.
        unreached = set() if torch.compiler.is_compiling() else set(params)

        def forward(params: Params) -> Any:
            for name in unreached:
                params[name].register_hook(lambda grad, name=name: unreached.discard(name))
            # BatchNorm may only write to tensors that were made inside the transform.
            weights = {**params, **frozen, **clone(buffers)}
            weighted, terms, metrics = _in_float64(apply(weights, shard), scale.device)
            return weighted, ({name: weights[name].detach() for name in buffers}, terms, metrics)

        weighted, pullback, (buffers, terms, metrics) = _vjp(forward, params, has_aux=True)
        # By default the pullback keeps the graph and builds another, which nearly doubles the memory.
        factors = _cotangents(terms, counts, scale, objective.shards, precision)
        (grads,) = pullback(factors, retain_graph=False, create_graph=False)
        grads = {name: grad for name, grad in grads.items() if name not in unreached}
        return Sums(grads, buffers, terms, metrics, {name: x.detach() for name, x in weighted.items()})

    return differentiate


@contextmanager
def naming_autograd() -> Iterator[None]:
    """Adds the way out to an error that comes from a limit of `torch.func`."""
    try:
        yield
    except RuntimeError as error:
        if _FUNC_LIMITS.search(str(error)):
            hint = "torch.func may not support this code. Try backward='autograd' (in gin, Stage.backward)."
            error.args = (f"{error}\n{hint}",)
        raise


def float64(value: Tensor | float, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().to(device, torch.float64, copy=True)
    return torch.full((), value, dtype=torch.float64, device=device)


def _in_float64(loss: Loss, device: torch.device) -> tuple[Params, dict[str, Mean], dict[str, Mean]]:
    """The weighted totals, which are differentiated, and detached copies of the terms and the metrics."""
    terms, metrics = (
        {name: Mean(*(float64(x, device) for x in mean)) for name, mean in means.items()}
        for means in (loss.terms, loss.metrics)
    )
    weighted = {name: term.total.to(torch.float64, copy=True) for name, term in loss.terms.items()}
    weighted |= {name: weighted[name] * weight for name, weight in loss.weights.items()}
    return weighted, terms, metrics
