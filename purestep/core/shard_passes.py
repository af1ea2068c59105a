"""Sets a model up for the passes over one shard that a step and its checks are made of."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.autograd import set_multithreading_enabled

from purestep.core.attributes import set_attributes_aside
from purestep.core.backward import make_autograd_pass, make_func_pass
from purestep.core.functional import autocast, use_mode
from purestep.core.keys import seed_all_generators
from purestep.core.recomputation import find_recomputed_modules, recompute_activations
from purestep.core.shard_loss import ShardLoss
from purestep.core.state import TrainState
from purestep.core.trees import Params, clone
from purestep.core.weight_lending import WeightLender


class ShardPasses:
    """A model with its loss, and the ways to run them on one shard.

    Attributes:
        model: the user's module.
        shard_loss: computes the loss.
        precision: "fp32", "bf16" or "fp16".
        may_write: whether the forward pass may write to a trained weight.
        lender: lends a state's tensors to the model.
        differentiate: the forward and backward pass, for each of "autograd" and "func".
    """

    def __init__(
        self,
        model: nn.Module,
        shard_loss: ShardLoss,
        precision: str,
        recompute: Sequence[str],
        may_write: bool,
    ) -> None:
        self.model = model
        self.shard_loss = shard_loss
        self.precision = precision
        self.may_write = may_write
        self.lender = WeightLender(model)
        self._modules = list(model.modules())
        self._recomputed_modules = find_recomputed_modules(model, recompute)
        self.differentiate = {
            "autograd": make_autograd_pass(model, shard_loss, precision, may_write),
            "func": make_func_pass(model, shard_loss, precision),
        }

    @contextmanager
    def set_up_training(
        self, frozen: Params, backward: str = "autograd", recomputes: bool = True
    ) -> Iterator[None]:
        """Makes the model compute as it does in a step, for the length of the block.

        Args:
            frozen: the frozen weights. A layer whose statistics are among them stays in eval mode.
            backward: how the block differentiates, "autograd" or "func".
            recomputes: False keeps all activations, whatever the step's `recompute` says.
        """
        with (
            set_attributes_aside(self.model, self._modules),
            use_mode(self.model, True, frozen),
            recompute_activations(self._recomputed_modules if recomputes else [], backward),
            # On CUDA the backward pass has a thread of its own, which numbers the nodes that it creates by
            # its own counter. With a gradient penalty, the order of sums would depend on what ran earlier.
            set_multithreading_enabled(False),
        ):
            yield

    @contextmanager
    def set_up_forward(
        self, state: TrainState, rng: Tensor, with_grad: bool, precision: str | None = None
    ) -> Iterator[Params]:
        """Makes the model ready for a forward pass whose changes to the buffers don't reach the state.

        Args:
            state: gives the weights.
            rng: the key that seeds the global generators.
            with_grad: whether autograd records the pass.
            precision: takes the place of the step's.

        Yields:
            The weights. The buffers among them are copies, which end up as the pass has left them.
        """
        weights = {**state.params, **state.frozen, **clone(state.buffers)}
        with (
            self.set_up_training(state.frozen),
            self.lender.lend(weights, state.params),
            seed_all_generators(rng, state.device()),
            torch.set_grad_enabled(with_grad),
            autocast(state.device(), precision or self.precision),
        ):
            yield weights
