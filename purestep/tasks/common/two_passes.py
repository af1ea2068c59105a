"""What the steps share that run the model without a gradient first, and keep some of the results.

The *reference* is the model with the stage's first weights.

Shapes: B examples in the global batch.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from purestep.core.batch_splitting import split_batch
from purestep.core.functional import make_functional, use_mode
from purestep.core.keys import seed_all_generators
from purestep.core.shards import shard_rows
from purestep.core.state import TRANSIENT, TrainState
from purestep.core.step import Metrics
from purestep.core.trees import Params, Tree, clone
from purestep.tasks.interface import Setup, Training

REFERENCE = "reference"  # the entry of `TrainState.extras` with a copy of the weights that train


@dataclass(frozen=True)
class ForwardPass:
    """A `function(model, inputs)` that runs on a state's weights, in train mode and without a gradient.

    What it writes to the buffers is dropped.
    """

    model: nn.Module
    apply: Callable[[Params, Tree], Tree]

    @staticmethod
    def of(setup: Setup, model: nn.Module, function: Callable[[Any, Tree], Tree]) -> "ForwardPass":
        """Returns the pass of this `function` of the `model`, in the precision of the `setup`'s stage."""
        return ForwardPass(model, make_functional(model, function, setup.stage.precision))

    def __call__(self, state: TrainState, rng: Tensor, inputs: Tree) -> Tree:
        """Returns the function's result for the `state` and the `inputs`, with the random key `rng`."""
        with (
            torch.no_grad(),
            use_mode(self.model, True, state.frozen),
            seed_all_generators(rng, state.device()),
        ):
            return self.apply({**state.params, **state.frozen, **clone(state.buffers)}, inputs)


def enumerate_shards(setup: Setup, batch: Tree) -> list[tuple[int, Tree]]:
    """Returns this process's shards of a step's `batch`, each after its index among all the `setup`'s."""
    indices = setup.reduce.local_shards(setup.shards)
    return list(zip(indices, split_batch(batch, indices, setup.shards), strict=True))


def add_extras(training: Training, make_extras: Callable[[TrainState], dict[str, Tree]]) -> Training:
    """Returns the `training` with a first state that also has the extras which `make_extras` gives for it."""

    def init() -> TrainState:
        state = training.init()
        return state.replace(extras=(state.extras or {}) | make_extras(state))

    return replace(training, init=init)


def copy_as_reference(state: TrainState) -> dict[str, Tree]:
    """Returns the extras that keep the weights of `state` as the reference."""
    return {REFERENCE: clone({"params": state.params, "buffers": state.buffers})}


def with_reference_weights(state: TrainState) -> TrainState:
    """Returns the `state` with the reference's weights in place of the trained ones."""
    reference = state.extras[REFERENCE]
    # A checkpoint that is read without a template has no empty dictionaries.
    return state.replace(params=reference["params"], buffers=state.buffers | reference.get("buffers", {}))


def gather_rows(setup: Setup, tensors_by_shard: dict[int, Params]) -> Params:
    """Returns the rows of all shards and processes as tensors [B, ...], since all must hold the same state.

    Args:
        setup: has the batch's size, the number of shards, and the way to the other processes.
        tensors_by_shard: for each of this process's shards, by its index, tensors with a row for each of its
            examples.
    """
    batch_size = setup.stage.batch_size
    gathered: Params = {}
    for shard, tensors in tensors_by_shard.items():
        rows = shard_rows(batch_size, shard, setup.shards)
        for name, tensor in tensors.items():
            if name not in gathered:
                gathered[name] = tensor.new_zeros(batch_size, *tensor.shape[1:])
            # Adding turns -0.0 into 0.0, as the sum over several processes does.
            gathered[name][rows.start : rows.stop] += tensor
    setup.reduce.sum_(list(gathered.values()))
    return gathered


def keep_as_transient(state: TrainState, metrics: Metrics, tensors: Params) -> TrainState:
    """Returns the `state` after a step with these `tensors` as its transient extras.

    A step whose `metrics` say that it was skipped changes nothing, so that a run can go back to before a NaN.
    """
    is_skipped: Any = metrics["skipped"]
    kept = {
        name: torch.where(is_skipped, old, tensors[name]) for name, old in state.extras[TRANSIENT].items()
    }
    return state.replace(extras=state.extras | {TRANSIENT: kept})
