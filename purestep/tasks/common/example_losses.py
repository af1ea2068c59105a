"""Losses that are written once, per example, and serve both training and exact validation scores.

In a *per-example* `Mean` or `Loss`, each total and each count is a vector [B] instead of a scalar. Training
adds the examples up with `sum_over_examples`. Validation keeps each example's numbers in its record with
`sums_per_example`, and `mean_scores` adds all records up at the end, so the batch size doesn't matter.

Shapes: B examples, C classes.
"""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from purestep.core.losses import Loss, Mean
from purestep.tasks.interface import Record, Scores

IGNORED = -1  # a target that isn't scored


def per_example_mean(values: Tensor, counted: Tensor | None = None) -> Mean:
    """Returns the sum [B] and the number [B] of each example's values.

    Args:
        values: [B, ...], of any dtype.
        counted: bool, shaped like `values`, and True where a value counts. By default all do.

    Example:
        >>> import torch
        >>> from purestep.tasks.common.example_losses import per_example_mean
        >>> values = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
        >>> per_example_mean(values, counted=values < 4)
        Mean(total=tensor([3., 3.]), count=tensor([2, 1]))
    """
    if counted is None:
        counted = torch.ones_like(values, dtype=torch.bool)
    kept = values.float().masked_fill(~counted, 0)
    return Mean(kept.reshape(len(values), -1).sum(1), counted.reshape(len(values), -1).sum(1))


def cross_entropy_and_accuracy(logits: Tensor, targets: Tensor) -> tuple[Mean, Mean]:
    """Returns the per-example cross-entropy and accuracy.

    Args:
        logits: [B, ..., C].
        targets: int64 [B, ...], each a class or IGNORED.
    """
    losses = F.cross_entropy(
        logits.flatten(0, -2).float(), targets.flatten(), reduction="none", ignore_index=IGNORED
    )
    scored = targets != IGNORED
    cross_entropy = per_example_mean(losses.view_as(targets), scored)
    accuracy = per_example_mean(logits.argmax(-1) == targets, scored)
    return cross_entropy, accuracy


def label_set_cross_entropy(logits: Tensor, present: Tensor) -> Mean:
    """Returns VirTex's per-example loss for a set of labels: minus their mean log-softmax.

    Args:
        logits: [B, C].
        present: bool [B, C], True for the labels in the set. An example with an empty set doesn't count.
    """
    losses = -(logits.log_softmax(1) * present).sum(1) / present.sum(1).clamp(min=1)
    return per_example_mean(losses, present.any(1))


def sum_over_examples(loss: Loss) -> Loss:
    """Returns a per-example `loss` with scalar totals and counts, as a training step takes it."""

    def add_up(means: Mapping[str, Mean]) -> dict[str, Mean]:
        return {
            name: Mean(mean.total.sum(), torch.as_tensor(mean.count).sum()) for name, mean in means.items()
        }

    return Loss(add_up(loss.terms), add_up(loss.metrics), loss.weights)


def sums_per_example(loss: Loss) -> list[Record]:
    """Splits a per-example `loss` into the values for the key "_sums" of each example's record.

    Returns:
        For each example, `{name: (total, count, weight)}` of every term and metric. A metric's weight is 0.
    """
    columns = {}
    for name, mean in {**loss.metrics, **loss.terms}.items():
        weight = loss.weights.get(name, 1.0) if name in loss.terms else 0.0
        columns[name] = (mean.total.tolist(), torch.as_tensor(mean.count).tolist(), weight)
    first_term = next(iter(loss.terms.values()))
    return [
        {name: (totals[row], counts[row], weight) for name, (totals, counts, weight) in columns.items()}
        for row in range(len(first_term.total))
    ]


def mean_scores(records: list[Record]) -> Scores:
    """Returns the mean over `records` of each metric and term, and the "loss" that the terms add up to.

    A metric or term that has counted nothing is left out.
    """
    scores = {}
    weighted_terms = []
    for name, (_, _, weight) in records[0]["_sums"].items():
        totals, counts, _ = zip(*(record["_sums"][name] for record in records), strict=True)
        if sum(counts):
            scores[name] = math.fsum(totals) / sum(counts)
            if weight:
                weighted_terms.append(weight * scores[name])
    if weighted_terms:
        scores["loss"] = math.fsum(weighted_terms)
    return scores


def example_means(name: str, records: list[Record]) -> tuple[str, list[float]]:
    """Returns `name`, and that mean in each of the `records`. It is NaN where nothing was counted."""
    sums = (record["_sums"][name] for record in records)
    return name, [total / count if count else math.nan for total, count, _ in sums]
