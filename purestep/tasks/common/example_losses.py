"""Losses that are written once, per example, and serve both training and exact validation scores.

Here the total and the count of each `Mean` are vectors [B].
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from purestep.core.losses import Loss, Mean
from purestep.tasks.interface import Record, Scores

IGNORED = -1  # a target that isn't scored


def each(values: Tensor, counted: Tensor | None = None) -> Mean:
    """Values [B, ...], of which those count that are `counted`."""
    counted = torch.ones_like(values, dtype=torch.bool) if counted is None else counted
    kept = values.float().masked_fill(~counted, 0)
    return Mean(kept.reshape(len(values), -1).sum(1), counted.reshape(len(values), -1).sum(1))


def classified(logits: Tensor, targets: Tensor) -> tuple[Mean, Mean]:
    """The cross-entropy and the accuracy of logits [B, ..., C] for targets [B, ...]."""
    losses = F.cross_entropy(
        logits.flatten(0, -2).float(), targets.flatten(), reduction="none", ignore_index=IGNORED
    )
    scored = targets != IGNORED
    return each(losses.view_as(targets), scored), each(logits.argmax(-1) == targets, scored)


def set_cross_entropy(logits: Tensor, present: Tensor) -> Mean:
    """VirTex's loss for a set of labels: minus the mean log-softmax over those `present`, bool [B, C]."""
    losses = -(logits.log_softmax(1) * present).sum(1) / present.sum(1).clamp(min=1)
    return each(losses, present.any(1))


def summed(loss: Loss) -> Loss:
    def totals(means: Mapping[str, Mean]) -> dict[str, Mean]:
        return {
            name: Mean(mean.total.sum(), torch.as_tensor(mean.count).sum()) for name, mean in means.items()
        }

    return Loss(totals(loss.terms), totals(loss.metrics), loss.weights)


def sums_per_example(loss: Loss) -> list[Record]:
    """For the key "_sums" of each record: every mean's total, count, and weight in the loss."""
    columns = {
        name: (
            mean.total.tolist(),
            torch.as_tensor(mean.count).tolist(),
            loss.weights.get(name, 1.0) * (name in loss.terms),
        )
        for name, mean in {**loss.metrics, **loss.terms}.items()
    }
    return [
        {name: (totals[row], counts[row], weight) for name, (totals, counts, weight) in columns.items()}
        for row in range(len(next(iter(loss.terms.values())).total))
    ]


def mean_scores(records: list[Record]) -> Scores:
    """Each metric and term that counted anything, and the `loss` that the terms add up to."""
    scores, weighted = {}, []
    for name, (_, _, weight) in records[0]["_sums"].items():
        totals, counts, _ = zip(*(record["_sums"][name] for record in records), strict=True)
        if sum(counts):
            scores[name] = math.fsum(totals) / sum(counts)
            weighted += [weight * scores[name]] if weight else []
    return scores | ({"loss": math.fsum(weighted)} if weighted else {})


def example_means(name: str, records: list[Record]) -> tuple[str, list[float]]:
    sums = (record["_sums"][name] for record in records)
    return name, [total / count if count else math.nan for total, count, _ in sums]


def padded(rows: Sequence[Sequence[int]], fill: int, length: int = 1) -> Tensor:
    """int64 [B, T], with T at least `length`."""
    table = np.full((len(rows), max(length, *map(len, rows))), fill)
    for index, row in enumerate(rows):
        table[index, : len(row)] = row
    return torch.from_numpy(table)


def gathered(outputs: Tensor, positions: Tensor) -> Tensor:
    """Outputs [B, T, H] at positions [B, M], as [B, M, H]."""
    return outputs.gather(1, positions[..., None].expand(-1, -1, outputs.shape[2]))
