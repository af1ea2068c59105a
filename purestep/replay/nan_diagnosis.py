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
from purestep.utils.errors import some


@dataclass(frozen=True)
class Diagnosis:
    """`examples` are those whose inputs are bad, if any are, and otherwise the whole batch."""

    examples: list[str]
    bad_inputs: list[str]
    module: str | None  # the first whose output went bad or, in the backward pass, whose output's gradient
    backward: bool

    def lines(self, step: int) -> list[str]:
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
        return [*lines, f"Examples: {some(self.examples, 64)}."]


def is_nonfinite(metrics: Metrics) -> bool:
    values: list[Any] = [metrics[name] for name in ("loss", "grad_norm") if name in metrics]
    return not all(math.isfinite(value.total if isinstance(value, Mean) else value) for value in values)


def diagnose(job: Job, state: TrainState, batch: Batch) -> Diagnosis:
    """Takes the step from `state`, which it overwrites, and watches every module."""
    bad_inputs, culprits = find_bad_inputs(batch)
    examples = culprits or [example for each in batch.fingerprints for example in each.examples]
    with _watched(job.model) as findings, torch.compiler.set_stance("force_eager"):
        job.take_step(state, batch, donate=True)
    module, backward = findings[0] if findings else (None, False)
    return Diagnosis(
        list(map(job.training.example_name, dict.fromkeys(examples))),
        bad_inputs,
        module,
        backward,
    )


@contextmanager
def _watched(model: nn.Module) -> Iterator[list[tuple[str, bool]]]:
    """Notes, in the order in which it happens, each module whose output or its gradient is bad."""
    names = {
        module: f"{name or 'the model'} ({type(module).__name__})" for name, module in model.named_modules()
    }
    findings: list[tuple[str, bool]] = []

    def inspect(module: nn.Module, inputs: Tree, outputs: Tree) -> None:
        for leaf in optree.tree_leaves(outputs):
            if has_nonfinite_values(leaf):
                findings.append((names[module], False))
            elif isinstance(leaf, Tensor) and leaf.requires_grad:
                leaf.register_hook(
                    lambda grad: (
                        findings.append((names[module], True)) if has_nonfinite_values(grad) else None
                    )
                )

    handles = [module.register_forward_hook(inspect) for module in names]
    try:
        yield findings
    finally:
        for handle in handles:
            handle.remove()
