"""Adds up the metrics of the steps between two log lines.

This is a module of its own because clu imports jax, which takes long enough to be put off.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import clu.metrics
from torch import Tensor

from purestep.core.losses import Mean
from purestep.core.step import Metrics


@dataclass(frozen=True)
class Average(clu.metrics.Metric):  # type: ignore[misc]
    """A running average. clu's own sums in float32 and counts in int32, which a long run outgrows.

    Attributes:
        total: the sum of the values.
        count: their number, or the sum of their weights.
    """

    total: float = 0.0
    count: float = 0.0

    @classmethod
    def from_model_output(cls, value: Mean | Tensor) -> "Average":
        """Returns the average of one step's `value`, which is empty if that isn't finite."""
        if isinstance(value, Mean):
            average = cls(float(value.total), float(value.count))
        else:
            average = cls(float(value), 1.0)
        return average if math.isfinite(average.total) else cls()

    def merge(self, other: "Average") -> "Average":
        """Returns the average of the values of this one and of the `other`."""
        return Average(self.total + other.total, self.count + other.count)


def add_to_sums(sums: Mapping[str, list[float]], steps: Iterable[Metrics]) -> dict[str, list[float]]:
    """Returns each metric's total and count, with those of some more steps added.

    Args:
        sums: the total and the count so far, by the metric's name.
        steps: the metrics of each step. Only a `Mean` or a scalar tensor is added.
    """
    averages = {name: Average(total, count) for name, (total, count) in sums.items()}
    for metrics in steps:
        for name, value in metrics.items():
            if isinstance(value, Mean | Tensor):
                averages[name] = averages.get(name, Average()).merge(Average.from_model_output(value))
    return {name: [average.total, average.count] for name, average in averages.items()}
