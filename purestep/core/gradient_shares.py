"""Splits a step's gradient g into the parts gᵢ that come from each example, or from each sampled text.

A part's *share* is gᵢ · g / |g|²: how much of g it supplies. The shares add up to 1, and that of a part which
pulls against the others is negative. g is taken before any clipping. All shards must be in this process.
"""

import math
from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purestep.core.losses import Loss, Mean
from purestep.core.shards import Sharded
from purestep.core.state import TrainState
from purestep.core.step import StepFn, get_gradient_fn
from purestep.core.trees import Params, Tree, clone


class Share(NamedTuple):
    """One part of a gradient.

    Attributes:
        share: gᵢ · g / |g|², or 0 if there is no gradient.
        norm: |gᵢ|.
    """

    share: float
    norm: float


class WholeGradient(NamedTuple):
    """A step's gradient g.

    Attributes:
        grads: g, by the parameters' names.
        square: |g|².
        means: the terms of the loss and its metrics.
    """

    grads: Params
    square: float
    means: dict[str, Mean]

    def measure(self, part: Params) -> Share:
        """Returns the share of a `part`, which may lack the parameters that it doesn't reach."""
        share = _multiply(part, self.grads) / self.square if self.square else 0.0
        return Share(share, math.sqrt(_multiply(part, part)))


def _multiply(first: Params, second: Params) -> float:
    """Returns the dot product. In float32 that of a spike could overflow."""
    names = [name for name in first if name in second]
    return float(sum((first[name].double() * second[name]).sum() for name in names))


def compute_whole_gradient(train_step: StepFn, state: TrainState, batch: Tree) -> WholeGradient:
    """Returns the gradient that a `train_step` from `make_train_step` takes at a `state` for a `batch`."""
    gradient_fn = get_gradient_fn(train_step)
    state = state.replace(params=clone(state.params))  # A forward pass may write to them.
    _, grads, _, means = gradient_fn(gradient_fn.prepare(state, batch), batch)
    return WholeGradient(grads, _multiply(grads, grads), means)


def measure_shard_shares(
    train_step: StepFn, state: TrainState, batch: Sharded, whole: WholeGradient
) -> list[Share]:
    """Returns the share of each shard of a batch. Give each example a shard of its own.

    Args:
        train_step: a step from `make_train_step`, for that number of shards.
        state: the state before the step.
        batch: its batch.
        whole: the gradient that the shares are of.
    """
    gradient_fn = get_gradient_fn(train_step)
    state = gradient_fn.prepare(state.replace(params=clone(state.params)), batch)
    return [whole.measure(part) for part in gradient_fn.split_by_shard(state, batch)]


def measure_row_shares(
    train_step: StepFn,
    state: TrainState,
    batch: Sharded,
    compute_loss: Callable[[Any, Tree], tuple[Loss, Tensor]],
) -> list[Share]:
    """Returns the share of each row of a tensor that the whole gradient passes, shard by shard.

    The forward pass is the step's own, with its dropout and its BatchNorm. Each row takes a backward pass.

    Args:
        train_step: a step from `make_train_step`, whose loss has the one term "loss".
        state: the state before the step.
        batch: its batch.
        compute_loss: returns the step's loss for the model and a shard, and that tensor. A row is all of its
            last dimension.
    """
    whole = compute_whole_gradient(train_step, state, batch)
    count = max(float(whole.means["loss"].count), 1)
    shares = []
    for index, shard in enumerate(batch.shards):
        with get_gradient_fn(train_step).record_forward_pass(state, index) as (model, differentiate):
            loss, values = compute_loss(model, shard)
            (slopes,) = torch.autograd.grad(loss.terms["loss"].total / count, values, retain_graph=True)
            for row in product(*map(range, values.shape[:-1])):
                part = {}
                if slopes[row].any():  # A text without an advantage needs no backward pass.
                    part = differentiate((values[row] * slopes[row]).sum())
                shares.append(whole.measure(part))
    return shares
