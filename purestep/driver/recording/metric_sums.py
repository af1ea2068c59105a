"""Adds up the metrics of the steps between two log lines."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import clu.metrics
from torch import Tensor

from purestep.core.losses import Mean
from purestep.core.step import Metrics


@dataclass(frozen=True)
class Average(clu.metrics.Metric):  # type: ignore[misc]
    """clu's own Average sums in float32 and counts in int32, which a long run outgrows."""

    total: float = 0.0
    count: float = 0.0

    @classmethod
    def from_model_output(cls, value: Mean | Tensor) -> "Average":
        total, count = map(float, value if isinstance(value, Mean) else (value, 1))
        return cls(total, count) if math.isfinite(total) else cls()

    def merge(self, other: "Average") -> "Average":
        return Average(self.total + other.total, self.count + other.count)


def add_to_sums(sums: Mapping[str, list[float]], steps: Iterable[Metrics]) -> dict[str, list[float]]:
    """Returns each metric's total and count, with the means and tensors of these steps added."""
    averages = {name: Average(*pair) for name, pair in sums.items()}
    for metrics in steps:
        for name, value in metrics.items():
            if isinstance(value, Mean | Tensor):
                averages[name] = averages.get(name, Average()).merge(Average.from_model_output(value))
    return {name: [average.total, average.count] for name, average in averages.items()}
