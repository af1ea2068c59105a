"""A task from outside the package. It has feedback from evaluation, and faults that a test can switch on."""

import os
import signal
import time
from dataclasses import dataclass
from itertools import count

import torch
from torch import nn

from purestep import Mean, TrainStep, UserError
from purestep.store.checkpoints import Checkpoints
from purestep.tasks.interface import Evaluation, Task, Training

_INPUTS = torch.linspace(-2, 2, 30 * 3).view(30, 3).sin()
_TARGETS = _INPUTS.square().sum(1)


def _slow_down_saves():
    """Makes each save take a while, as that of a large state does."""
    write = Checkpoints.write

    def write_slowly(*arguments):
        time.sleep(1)
        return write(*arguments)

    Checkpoints.write = write_slowly


def _raise_fault(place, setup):
    """Acts on TOY_FAULT, such as "batch 5:0:SIGTERM": where, on which process or on any (*), and what."""
    where, rank, action = os.environ.get("TOY_FAULT", "::").split(":")
    if where != place:
        return
    if action.startswith("SIG") and setup.reduce.processes > 1:
        _slow_down_saves()
    if rank not in ("*", str(setup.reduce.rank)):
        return
    if action == "error":
        raise UserError("The toy's file is on fire.")
    if action == "hang":
        print("hanging", flush=True)
        time.sleep(200)
    os.kill(os.getpid(), signal.Signals[action])


class _FlipsABit(torch.autograd.Function):
    """Each backward pass flips the last bit of another element, as a race in a kernel might."""

    calls = count()

    @staticmethod
    def forward(x):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return _racy_copy(grad)


@torch.library.custom_op("toy::racy_copy", mutates_args=())
def _racy_copy(x: torch.Tensor) -> torch.Tensor:
    copy = x.clone(memory_format=torch.contiguous_format)
    copy.view(-1).view(torch.int32)[next(_FlipsABit.calls) % 7 % copy.numel()] ^= 1
    return copy


class Tanh(nn.Tanh):
    """TOY_OPERATOR plants a fault in it."""

    def forward(self, x):
        if (fault := os.environ.get("TOY_OPERATOR")) == "unseeded":
            (generator := torch.Generator()).seed()
            x = x + torch.rand(x.shape, generator=generator) / 1000
        return super().forward(_FlipsABit.apply(x) if fault == "one bit" else x)


def _squared_error(model, batch):
    error = (model(batch["x"])[:, 0] - batch["y"]).square()
    return Mean(error.sum(), len(error))


@dataclass(frozen=True)
class Regression(Task):
    nan_input_at: int | None = None
    overflow_at: int | None = None
    nondeterministic: bool = False

    def model(self, setup):
        return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), Tanh(), nn.Linear(8, 1))

    def training(self, setup, model):
        inner = setup.make_train_step(model, _squared_error)

        def batch(step, shard):
            if shard == setup.reduce.rank * setup.shards // setup.reduce.processes:
                _raise_fault(f"batch {step + 1}", setup)
            examples = torch.tensor([visit.example for visit in setup.sample_examples(step, shard, 20)])
            x = _INPUTS[examples]
            if step + 1 == self.nan_input_at and shard == 1:
                x[0, 0] = torch.nan
            if self.nondeterministic:
                x.put_(torch.tensor([0]), torch.tensor([1.0]))
            return {"x": x, "y": _TARGETS[examples], "example": examples}

        def train_step(state, batch, donate):
            # The targets move with the last validation loss, so a lost evaluation changes the bits.
            shift = state.extras["last_loss"] / 100 + float(os.environ.get("TOY_DRIFT", "0"))
            shift = shift + (1e30 if int(state.step) + 1 == self.overflow_at else 0)
            shifted = type(batch)([shard | {"y": shard["y"] + shift} for shard in batch.shards])
            return (inner.donating if donate else inner)(state, shifted)

        return Training(
            init=lambda: setup.init_state(model).replace(extras={"last_loss": torch.tensor(0.0)}),
            batch=batch,
            train_step=TrainStep(train_step),
            example_name=lambda index: f"row {index}",
            after_eval=lambda state, scores: state.replace(
                extras={"last_loss": torch.tensor(scores["loss"])}
            ),
        )

    def evaluation(self, setup, model, split):
        def batch(indices):
            _raise_fault(f"{split} {indices.start}", setup)
            return _INPUTS[20:][indices]

        def score(records):
            return {
                "loss": (torch.tensor([record["y"] for record in records]) - _TARGETS[20:]).square().mean()
            }

        step = setup.make_eval_step(model, lambda model, x: model(x)[:, 0])
        return Evaluation(
            10, batch, step, lambda indices, outputs: [{"y": y} for y in outputs.tolist()], score
        )
