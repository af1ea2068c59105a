"""ROC-star: a smooth stand-in for AUROC, which pairs each example with those of recent steps.

Shapes: B examples in a shard, M remembered examples. A label is 0, 1, or IGNORED for an empty slot.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from purestep.core.losses import Loss, Mean
from purestep.core.run_lengths import Length, check_length, is_due, to_steps
from purestep.core.shards import Sharded, shard_rows
from purestep.core.state import TrainState
from purestep.core.step import Metrics, TrainStep, choose_step
from purestep.core.trees import Params
from purestep.tasks.common.example_losses import IGNORED
from purestep.tasks.interface import Setup
from purestep.utils.errors import require, require_int

_FIRST_MARGIN = 0.2
_MISORDERED_FACTOR = 2
_SHARDS_PER_MARGIN = 512


@dataclass(frozen=True)
class RocStar:
    """A smooth loss that stands in for AUROC.

    It wants each positive example's probability to be above each negative one's by a margin.

    Attributes:
        start: until then the loss is the binary cross-entropy alone, while the history fills.
        bce_weight: the weight that the binary cross-entropy keeps after `start`.
        history: each example is paired with so many of the latest ones. The margin is set from twice as many.
        margin_every: the margin is set at `start`, and then at this interval. By default that is as many
            steps as make 512 shards.

    Example:
        >>> from purestep.tasks.catalogue import RocStar
        >>> roc_star = RocStar(start="1 epochs", bce_weight=0.1)
    """

    start: Length = "2 epochs"
    bce_weight: float = 0.0
    history: int = 512
    margin_every: Length = None

    def __post_init__(self) -> None:
        check_length("RocStar.start", self.start)
        check_length("RocStar.margin_every", self.margin_every or 1, zero=False)
        require_int("RocStar.history", self.history)
        require(0 <= self.bce_weight < 1, "RocStar.bce_weight must be from 0 to below 1.")

    def init(self, device: torch.device) -> Params:
        """Returns the first `state.extras` on a `device`: an empty history, and the first margin."""
        return {
            "values": torch.zeros(2 * self.history, device=device),
            "labels": torch.full((2 * self.history,), IGNORED, device=device),
            "margin": torch.tensor(_FIRST_MARGIN, device=device),
        }

    def loss(self, bce: Loss, logits: Tensor, batch: dict[str, Any]) -> Loss:
        """Adds the mean of max(0, s₋ + margin - s₊)² to a loss, where s is the sigmoid.

        One term pairs the shard's positives with past negatives, and one its negatives with past positives.

        Args:
            bce: the shard's binary cross-entropy, as the term "loss".
            logits: [B].
            batch: a shard with its "label" [B], and with the "roc_star" that `add_history` gives it.
        """
        context = batch["roc_star"]
        values = logits.sigmoid()
        past_values = context["values"][-self.history :]
        gaps = {
            "loss_positives": values[:, None] - past_values,
            "loss_negatives": past_values - values[:, None],
        }
        terms = {}
        for name, is_pair in self._find_pairs(batch).items():
            shortfalls = (context["margin"] - gaps[name]).relu()
            terms[name] = Mean((shortfalls.square() * is_pair).sum(), is_pair.sum())
        weight = (1 - self.bce_weight) * context["has_started"]

        # Each shard fills its own rows, so that the sum over all shards is the whole batch, in order.
        padding = (context["first_row"], context["batch_size"] - context["first_row"] - len(values))
        for_history = {
            "_values": Mean(F.pad(values.detach(), padding), 0),
            "_labels": Mean(F.pad(batch["label"], padding), 0),
        }
        return Loss(
            {"loss_bce": bce.terms["loss"], **terms},
            {**bce.metrics, **for_history},
            {"loss_bce": 1 - weight, **dict.fromkeys(terms, weight)},
        )

    def count_terms(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        """Returns the count that each term of `loss` will have for a `batch`."""
        pair_counts = {name: is_pair.sum() for name, is_pair in self._find_pairs(batch).items()}
        return {"loss_bce": (batch["label"] != IGNORED).sum(), **pair_counts}

    def _find_pairs(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        """Returns for each term bool [B, M], True where a new and a past example make one of its pairs."""
        labels = batch["label"][:, None]
        past_labels = batch["roc_star"]["labels"][-self.history :]
        return {
            "loss_positives": (labels == 1) & (past_labels == 0),
            "loss_negatives": (labels == 0) & (past_labels == 1),
        }

    def add_history(self, train_step: TrainStep, setup: Setup) -> TrainStep:
        """Returns a step that hands each shard the history in `state.extras`, and then appends the batch.

        Args:
            train_step: a step whose loss comes from `loss`.
            setup: what the driver gives the task.
        """
        total_steps = setup.count_steps()
        batch_size = setup.stage.batch_size
        start = to_steps(self.start, total_steps)
        margin_every = self.margin_every or max(1, _SHARDS_PER_MARGIN // setup.shards)
        shard_indices = setup.reduce.local_shards(setup.shards)
        first_rows = [shard_rows(batch_size, shard, setup.shards).start for shard in shard_indices]

        def step(state: TrainState, batch: Sharded, donate: bool) -> tuple[TrainState, Metrics]:
            old = state.extras
            context = old | {"has_started": int(state.step) >= start, "batch_size": batch_size}
            shards = [
                shard | {"roc_star": context | {"first_row": first_row}}
                for shard, first_row in zip(batch.shards, first_rows, strict=True)
            ]
            take_step = choose_step(train_step, donate=donate)
            state, metrics = take_step(state, Sharded(shards))

            new = {"margin": old["margin"]}
            for name in ("values", "labels"):
                newest: Any = metrics.pop(f"_{name}")
                new[name] = torch.cat([old[name], newest.total.to(old[name].dtype)])[-2 * self.history :]
            if int(state.step) == start or is_due(int(state.step), margin_every, total_steps):
                new["margin"] = estimate_margin(new["values"], new["labels"], old["margin"])
            skipped: Any = metrics["skipped"]
            extras = {name: torch.where(skipped, old[name], new[name]) for name in old}
            return state.replace(extras=extras), metrics | {"margin": old["margin"]}

        return TrainStep(step)


def estimate_margin(values: Tensor, labels: Tensor, fallback: Tensor) -> Tensor:
    """Returns the gap s₊ - s₋ below which lie twice as many well-ordered pairs as there are misordered ones.

    Args:
        values: [M], the remembered probabilities s.
        labels: int64 [M].
        fallback: the scalar to return if no pair is well ordered.
    """
    gaps = values[:, None] - values
    is_pair = (labels[:, None] == 1) & (labels == 0)
    is_ordered = is_pair & (gaps > 0)
    misordered_count = (is_pair & (gaps < 0)).sum()
    ascending = gaps.masked_fill(~is_ordered, torch.inf).flatten().sort().values
    index = torch.minimum(_MISORDERED_FACTOR * misordered_count, is_ordered.sum() - 1).clamp(min=0)
    return torch.where(is_ordered.any(), ascending.gather(0, index[None])[0], fallback)
