"""Calls the user's loss function on a shard, and makes a `Loss` of whatever it returns."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from purestep.core.batch_splitting import count_examples
from purestep.core.checks.findings import Findings
from purestep.core.checks.mode_switches import Switches, record_switches
from purestep.core.checks.scalar_losses import Term, TermTracer, as_one_term, signature_of
from purestep.core.checks.term_combination import likeliest_readings
from purestep.core.losses import Loss, Mean, WholeBatch
from purestep.core.trees import Tree, clone
from purestep.core.vmap_support import is_transformed
from purestep.core.whole_batch import GatheredOutputs, insert_shard_outputs
from purestep.utils.errors import UserError, did_you_mean

LossFn = Callable[..., Mean | Loss | WholeBatch | Tensor]
SCALAR_TERM_PREFIX = "loss "  # It starts the names of a scalar's terms, which aren't logged.


class Shard(NamedTuple):
    """One logical part of a batch, with all that its loss needs.

    Attributes:
        batch: the shard's examples, as the loss function takes them.
        examples: their number, if the step has split the batch itself.
        step: the number of steps taken, if the loss function takes it. In a graph it is int64 [].
        gathered: the outputs of all shards, if the loss is a `WholeBatch`.
    """

    batch: Tree
    examples: int | None
    step: Tensor | int | None
    gathered: GatheredOutputs | None = None


def takes_step(function: Callable[..., Any]) -> bool:
    """Returns whether the function has a parameter called `step`."""
    try:
        return "step" in inspect.signature(function).parameters
    except (TypeError, ValueError):  # Some built-in callables have no signature.
        return False


@dataclass(frozen=True)
class ShardLoss:
    """The user's loss function, in a form whose terms add up over the shards to those of the whole batch.

    Attributes:
        loss_fn: the user's function.
        shards: the number of shards in the global batch.
        loss_per_shard: whether a scalar counts as a mean over its shard's examples, without a check.
        findings: what the checks have learnt about the function.
        new_signatures: the signatures of scalars that have come up, and whose readings aren't checked yet.
        switches: the flags of the model that a loss with a `step` has left changed.
    """

    loss_fn: LossFn
    shards: int
    loss_per_shard: bool
    findings: Findings
    new_signatures: set[str] = field(default_factory=set)
    switches: Switches = field(default_factory=dict)

    def __call__(self, model: nn.Module, shard: Shard) -> Loss:
        """Returns the `Loss` of `model` on `shard`."""
        # Tracing slows every operator a little, so a loss that is known to state its counts is spared.
        may_be_scalar = self.findings.readings or self.findings.backward is None
        terms: list[Term] = []
        if self.shards > 1 and not self.loss_per_shard and may_be_scalar:
            result, terms = self.trace_loss_fn(model, shard)
        else:
            result = self.call_loss_fn(model, shard)
        if isinstance(result, WholeBatch):
            outputs = result.outputs
            if self.shards > 1:
                outputs = insert_shard_outputs(outputs, shard.gathered, self.shards)
            return as_loss(result.loss(outputs))
        if self.shards == 1 or not is_scalar(result):
            return as_loss(result)
        return self._convert_terms(terms or as_one_term(result), shard)

    def call_loss_fn(self, model: nn.Module, shard: Shard) -> Any:
        """Returns what the user's function gives for `model` and `shard`."""
        batch = clone(shard.batch)  # The function may overwrite it, as Mixup does.
        if shard.step is None:
            return squeeze_to_scalar(self.loss_fn(model, batch))
        with nullcontext() if is_transformed() else record_switches(model, self.switches):
            return squeeze_to_scalar(self.loss_fn(model, batch, step=shard.step))

    def trace_loss_fn(self, model: nn.Module, shard: Shard) -> tuple[Any, list[Term]]:
        """Returns what the user's function gives for `model` and `shard` and, for a scalar, its terms."""
        tracer = TermTracer()
        with tracer:
            result = self.call_loss_fn(model, shard)
        if not is_scalar(result):
            return result, []
        if not self.findings.has_fixed_terms:
            return result, as_one_term(result)
        return result, tracer.terms_of(result)

    def _convert_terms(self, terms: list[Term], shard: Shard) -> Loss:
        """Returns a scalar's terms as means, each with the count that its reading calls for."""
        signature = signature_of(terms)
        readings = ["examples"] if self.loss_per_shard else self.findings.readings.get(signature)
        if readings is None:
            self.new_signatures.add(signature)
            readings = likeliest_readings(terms)
        means: dict[str, Mean] = {}
        for index, (term, reading) in enumerate(zip(terms, readings, strict=True)):
            total: Any = term.weight * term.total
            if reading == "own":
                means[f"{SCALAR_TERM_PREFIX}{index}"] = Mean(total, term.count)  # type: ignore[arg-type]
                continue
            if reading == "examples":
                count = _require_example_count(shard)
                total = total / term.count * count
            else:
                # Each shard counts 1 for a sum, so the division by the number of shards must be undone.
                count = 1
                total = total / term.count * self.shards
            name = SCALAR_TERM_PREFIX + reading
            if name in means:
                total = means[name].total + total
            means[name] = Mean(total, count)
        device = next(mean.total.device for mean in means.values() if isinstance(mean.total, Tensor))
        return Loss({name: _make_total_a_tensor(mean, device) for name, mean in means.items()})


def _make_total_a_tensor(mean: Mean, device: torch.device) -> Mean:
    """Returns the mean with a tensor as its total. A term may be a plain number that the loss adds."""
    if isinstance(mean.total, Tensor):
        return mean
    return Mean(torch.full((), mean.total, dtype=torch.float64, device=device), mean.count)


def _require_example_count(shard: Shard) -> int:
    if shard.examples:
        return shard.examples
    count = count_examples(shard.batch)
    if count is None:
        raise UserError(
            "This scalar loss counts as a mean over its shard's examples, but the shard's tensors don't "
            "show how many those are. Return Mean(total, count)."
        )
    return count


def squeeze_to_scalar(result: Any) -> Any:
    """Returns a `result` that is a tensor of one element as a scalar, since `backward()` takes that too."""
    if isinstance(result, Tensor) and result.ndim and result.numel() == 1:
        return result.reshape(())
    return result


def is_scalar(result: object) -> TypeGuard[Tensor]:
    """Returns whether `result` is a tensor without dimensions."""
    return isinstance(result, Tensor) and result.ndim == 0


def as_loss(result: Any) -> Loss:
    """Returns a loss function's `result` as a `Loss`, in which a scalar is a mean of one value.

    Raises:
        UserError: if the result is no scalar, `Mean` or valid `Loss`.
    """
    if is_scalar(result):
        result = Mean(result, 1)
    if isinstance(result, Mean):
        result = Loss({"loss": result})
    if not (
        isinstance(result, Loss)
        and result.terms
        and all(isinstance(term, Mean) and is_scalar(term.total) for term in result.terms.values())
        and all(isinstance(metric, tuple | list) for metric in result.metrics.values())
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
