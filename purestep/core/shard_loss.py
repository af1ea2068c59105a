"""Calls the user's loss function on a shard, and makes a `Loss` of whatever it returns."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from purestep.core.checks.findings import Findings
from purestep.core.checks.mode_switches import Switches, noting_switches
from purestep.core.checks.parts_and_whole import likeliest_readings
from purestep.core.checks.scalar_losses import Term, TermTracer, as_one_term, signature_of
from purestep.core.cutting import example_count
from purestep.core.gathering import Gathered, with_live_rows
from purestep.core.losses import Loss, Mean, WholeBatch
from purestep.core.trees import Tree, clone
from purestep.core.vmapping import is_transformed
from purestep.utils.errors import UserError, did_you_mean

LossFn = Callable[..., Mean | Loss | WholeBatch | Tensor]
PART_OF_SCALAR = "loss "  # It starts the names of a scalar's terms, which aren't logged.


class Shard(NamedTuple):
    batch: Tree
    examples: int | None  # if the step has cut the batch
    step: Tensor | int | None  # if the loss takes it
    gathered: Gathered | None = None  # if the loss is over the whole batch


def takes_step(function: Callable[..., Any]) -> bool:
    """Returns whether the function has a parameter called `step`."""
    try:
        return "step" in inspect.signature(function).parameters
    except (TypeError, ValueError):  # Some built-in callables have no signature.
        return False


@dataclass(frozen=True)
class Objective:
    """`objective(model, shard)` gives the shard's `Loss`, whose terms add up to those of the whole batch."""

    loss_fn: LossFn
    shards: int
    loss_per_shard: bool
    findings: Findings
    new_signatures: set[str] = field(default_factory=set)  # of scalars whose readings weren't checked yet
    switches: Switches = field(default_factory=dict)  # the flags that a loss with a `step` has left changed

    def call(self, model: nn.Module, shard: Shard) -> Any:
        """Returns what the user's function does. It gets a copy of the batch, which Mixup overwrites."""
        batch = clone(shard.batch)
        if shard.step is None:
            return squeezed(self.loss_fn(model, batch))
        with nullcontext() if is_transformed() else noting_switches(model, self.switches):
            return squeezed(self.loss_fn(model, batch, step=shard.step))

    def trace(self, model: nn.Module, shard: Shard) -> tuple[Any, list[Term]]:
        """Returns that result and, if it is a scalar, its terms."""
        tracer = TermTracer()
        with tracer:
            result = self.call(model, shard)
        if not is_scalar(result):
            return result, []
        return result, tracer.terms_of(result) if self.findings.has_fixed_terms else as_one_term(result)

    def __call__(self, model: nn.Module, shard: Shard) -> Loss:
        # Tracing slows every operator a little, so a loss that states its counts is spared.
        is_unknown = self.findings.backward is None
        if self.shards > 1 and not self.loss_per_shard and (self.findings.readings or is_unknown):
            result, terms = self.trace(model, shard)
        else:
            result, terms = self.call(model, shard), []
        if isinstance(result, WholeBatch):
            outputs = result.outputs
            if self.shards > 1:
                outputs = with_live_rows(outputs, shard.gathered, self.shards)
            return as_loss(result.loss(outputs))
        if self.shards == 1 or not is_scalar(result):
            return as_loss(result)
        return self._combinable(terms or as_one_term(result), shard)

    def _combinable(self, terms: list[Term], shard: Shard) -> Loss:
        signature = signature_of(terms)
        readings = ["examples"] if self.loss_per_shard else self.findings.readings.get(signature)
        if readings is None:
            self.new_signatures.add(signature)
            readings = likeliest_readings(terms)
        means: dict[str, Mean] = {}
        for index, (term, reading) in enumerate(zip(terms, readings, strict=True)):
            total: Any = term.weight * term.total
            if reading == "own":
                means[f"{PART_OF_SCALAR}{index}"] = Mean(total, term.count)  # type: ignore[arg-type]
                continue
            # Each shard counts 1 for a sum, so the division by the number of shards must be undone.
            count = _count_examples(shard) if reading == "examples" else 1
            total = total / term.count * (count if reading == "examples" else self.shards)
            name = PART_OF_SCALAR + reading
            means[name] = Mean(means[name].total + total if name in means else total, count)
        device = next(x.total.device for x in means.values() if isinstance(x.total, Tensor))
        return Loss({name: _on_device(mean, device) for name, mean in means.items()})


def _on_device(mean: Mean, device: torch.device) -> Mean:
    """A term may be a plain number that the loss adds."""
    if isinstance(mean.total, Tensor):
        return mean
    return Mean(torch.full((), mean.total, dtype=torch.float64, device=device), mean.count)


def _count_examples(shard: Shard) -> int:
    count = shard.examples or example_count(shard.batch)
    if count is None:
        raise UserError(
            "This scalar loss counts as a mean over its shard's examples, but the shard's tensors don't "
            "show how many those are. Return Mean(total, count)."
        )
    return count


def squeezed(result: Any) -> Any:
    """Returns a tensor of one element as a scalar, since `backward()` takes that too."""
    return (
        result.reshape(()) if isinstance(result, Tensor) and result.ndim and result.numel() == 1 else result
    )


def is_scalar(result: object) -> TypeGuard[Tensor]:
    return isinstance(result, Tensor) and result.ndim == 0


def as_loss(result: Any) -> Loss:
    """Returns a loss function's result as a `Loss`, in which a scalar is a mean of one value."""
    if is_scalar(result):
        result = Mean(result, 1)
    if isinstance(result, Mean):
        result = Loss({"loss": result})
    if not (
        isinstance(result, Loss)
        and result.terms
        and all(isinstance(x, Mean) and is_scalar(x.total) for x in result.terms.values())
        and all(isinstance(x, tuple | list) for x in result.metrics.values())
    ):
        raise UserError(
            "A loss function must return a scalar, a Mean(total, count) of scalars, a Loss of such Means, "
            "or a WholeBatch."
        )
    for name in result.weights:
        if name not in result.terms:
            raise UserError(
                f"Loss.weights has {name!r}, but the terms are {list(result.terms)}."
                f"{did_you_mean(name, result.terms)}"
            )
    return result
