"""Finds where a NaN or an infinity first appears in a step."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import optree
import torch
from torch import Tensor, nn

from purestep.core.losses import Mean
from purestep.core.state import TrainState
from purestep.core.step import Metrics
from purestep.core.trees import Tree
from purestep.driver.batches import Batch, find_bad_inputs, has_nonfinite_values
from purestep.driver.job import Job
from purestep.utils.errors import join_some


@dataclass(frozen=True)
class Diagnosis:
    """Where a step's NaN or infinity comes from.

    Attributes:
        examples: the names of the examples whose inputs aren't finite or, if all are, of the whole batch.
        bad_inputs: the names of the batch's tensors that aren't finite.
        module: the first module whose output, or whose output's gradient, isn't finite, if there is one.
        backward: whether it is that module's gradient, and not its output.
    """

    examples: list[str]
    bad_inputs: list[str]
    module: str | None
    backward: bool

    def lines(self, step: int) -> list[str]:
        """Returns the diagnosis of `step` as lines of text."""
        lines = [f"Step {step} is NaN or infinite."]
        if self.bad_inputs:
            lines.append(f"The batch is already bad in: {', '.join(self.bad_inputs)}.")
        if self.module is None:
            lines.append(
                "Every module's output and its gradient are finite. "
                "Look at the loss, or at a weight's gradient."
            )
        elif self.backward:
            lines.append(
                f"Every module's output is finite. The first bad gradient is that of the output of "
                f"{self.module}: look at what reads it."
            )
        else:
            lines.append(f"The first module whose output is bad: {self.module}.")
        return [*lines, f"Examples: {join_some(self.examples, 64)}."]


def is_nonfinite(metrics: Metrics) -> bool:
    """Returns whether the loss or the gradient norm among a step's `metrics` is NaN or infinite."""
    values: list[Any] = [metrics[name] for name in ("loss", "grad_norm") if name in metrics]
    return not all(math.isfinite(value.total if isinstance(value, Mean) else value) for value in values)


def diagnose(job: Job, state: TrainState, batch: Batch) -> Diagnosis:
    """Takes a step while it watches every module, and returns where the step went wrong.

    Args:
        job: the stage of the step.
        state: the state from before the step, which is overwritten.
        batch: the step's batch.
    """
    bad_inputs, examples = find_bad_inputs(batch)
    if not examples:
        examples = [example for shard in batch.fingerprints for example in shard.examples]
    with _watch_modules(job.model) as bad_modules, torch.compiler.set_stance("force_eager"):
        job.take_step(state, batch, donate=True)
    module, backward = bad_modules[0] if bad_modules else (None, False)
    names = [job.training.example_name(example) for example in dict.fromkeys(examples)]
    return Diagnosis(names, bad_inputs, module, backward)


@contextmanager
def _watch_modules(model: nn.Module) -> Iterator[list[tuple[str, bool]]]:
    """Gives a list that fills with each module that goes bad, and whether it does so in the backward pass."""
    names = {}
    for name, module in model.named_modules():
        names[module] = f"{name or 'the model'} ({type(module).__name__})"
    bad_modules: list[tuple[str, bool]] = []

    def check_outputs(module: nn.Module, inputs: Tree, outputs: Tree) -> None:
        def check_gradient(gradient: Tensor) -> None:
            if has_nonfinite_values(gradient):
                bad_modules.append((names[module], True))

        for leaf in optree.tree_leaves(outputs):
            if has_nonfinite_values(leaf):
                bad_modules.append((names[module], False))
            elif isinstance(leaf, Tensor) and leaf.requires_grad:
                leaf.register_hook(check_gradient)

    handles = [module.register_forward_hook(check_outputs) for module in names]
    try:
        yield bad_modules
    finally:
        for handle in handles:
            handle.remove()
