"""The passes over one shard that a step and its checks are made of."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.autograd import set_multithreading_enabled

from purestep.core.attributes import setting_attributes_aside
from purestep.core.backward import by_autograd, by_func
from purestep.core.functional import autocast, mode
from purestep.core.holding import Holder
from purestep.core.keys import seeded_with_python_and_numpy
from purestep.core.objective import Objective
from purestep.core.recomputation import outermost_modules, recomputing
from purestep.core.state import TrainState
from purestep.core.trees import Params, clone


class Passes:
    """`differentiate` has a shard's forward and backward pass for each kind of `backward`."""

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        precision: str,
        recompute: Sequence[str],
        may_write: bool,
    ) -> None:
        self.model, self.objective, self.precision, self.may_write = model, objective, precision, may_write
        self.holder, self.modules = Holder(model), list(model.modules())
        self.recomputed = outermost_modules(model, recompute)
        self.differentiate = {
            "autograd": by_autograd(model, objective, precision, may_write),
            "func": by_func(model, objective, precision),
        }

    @contextmanager
    def training(self, frozen: Params, backward: str = "autograd", recomputes: bool = True) -> Iterator[None]:
        """The block in which the model computes as it does in a step."""
        with (
            setting_attributes_aside(self.model, self.modules),
            mode(self.model, True, frozen),
            recomputing(self.recomputed if recomputes else [], backward),
            # On CUDA the backward pass has a thread of its own, which numbers the nodes that it creates by
            # its own counter. With a gradient penalty, the order of sums would depend on what ran earlier.
            set_multithreading_enabled(False),
        ):
            yield

    @contextmanager
    def forward(
        self, state: TrainState, rng: Tensor, with_grad: bool, precision: str | None = None
    ) -> Iterator[Params]:
        """The block for a forward pass whose effects are dropped.

        It gives the weights, among which the buffers are copies that end up as the pass has left them.
        """
        weights = {**state.params, **state.frozen, **clone(state.buffers)}
        with (
            self.training(state.frozen),
            self.holder.holding(weights, state.params),
            seeded_with_python_and_numpy(rng, state.device()),
            torch.set_grad_enabled(with_grad),
            autocast(state.device(), precision or self.precision),
        ):
            yield weights
