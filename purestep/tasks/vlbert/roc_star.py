"""ROC-star: a smooth stand-in for AUROC, which pairs each example with those of recent steps.

Shapes: B examples in a shard, M remembered examples. A label is 0, 1, or IGNORED for an empty slot.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from purestep.core.lengths import Length, check_length, in_steps, is_due
from purestep.core.losses import Loss, Mean
from purestep.core.shards import Sharded, local_shards, shard_rows
from purestep.core.state import TrainState
from purestep.core.step import Metrics, TrainStep
from purestep.core.trees import Params
from purestep.tasks.common.terms import IGNORED
from purestep.tasks.interface import Setup
from purestep.utils.errors import require, require_int

_FIRST_MARGIN = 0.2
_MISORDERED_FACTOR = 2


@dataclass(frozen=True)
class RocStar:
    """A smooth loss that stands in for AUROC.

    Until `start` the loss is BCE alone, while the history fills. Then BCE keeps the weight `bce_weight`.

    Pairs are made with the last `history` examples. At `start` and at each `margin_every`, by default as
    many steps as make 512 shards, the margin is set from twice as many.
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
        return {
            "values": torch.zeros(2 * self.history, device=device),
            "labels": torch.full((2 * self.history,), IGNORED, device=device),
            "margin": torch.tensor(_FIRST_MARGIN, device=device),
        }

    def loss(self, bce: Loss, logits: Tensor, batch: dict[str, Any]) -> Loss:
        """Adds mean max(0, s₋ + margin - s₊)² over each of the two pairings, with s the sigmoid."""
        given, values, labels = batch["roc_star"], logits.sigmoid(), batch["label"]
        past, margin = given["values"][-self.history :], given["margin"]
        gaps = {"loss_positives": values[:, None] - past, "loss_negatives": past - values[:, None]}
        terms = {
            name: Mean(((margin - gaps[name]).relu().square() * pairs).sum(), pairs.sum())
            for name, pairs in self._pairs(batch).items()
        }
        weight = (1 - self.bce_weight) * given["has_started"]
        # Each shard fills its own rows, so that the sum over all shards is the whole batch, in order.
        rows = (given["first_row"], given["batch_size"] - given["first_row"] - len(values))
        newest = {"_values": values.detach(), "_labels": labels}
        return Loss(
            {"loss_bce": bce.terms["loss"], **terms},
            {
                **bce.metrics,
                **{name: Mean(torch.nn.functional.pad(x, rows), 0) for name, x in newest.items()},
            },
            {"loss_bce": 1 - weight, **dict.fromkeys(terms, weight)},
        )

    def counts(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        pairs = {name: each.sum() for name, each in self._pairs(batch).items()}
        return {"loss_bce": (batch["label"] != IGNORED).sum(), **pairs}

    def _pairs(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        """bool [B, M]."""
        own, past = batch["label"][:, None], batch["roc_star"]["labels"][-self.history :]
        return {"loss_positives": (own == 1) & (past == 0), "loss_negatives": (own == 0) & (past == 1)}

    def remembering(self, train_step: TrainStep, setup: Setup) -> TrainStep:
        """Hands each shard the history in `state.extras`, and afterwards appends the batch to it."""
        total, batch_size = setup.stage.steps, setup.stage.batch_size
        start, margin_every = in_steps(self.start, total), self.margin_every or max(1, 512 // setup.shards)
        own = local_shards(setup.shards, setup.reduce.rank, setup.reduce.processes)
        first_rows = [shard_rows(batch_size, shard, setup.shards).start for shard in own]

        def step(state: TrainState, batch: Sharded, donate: bool) -> tuple[TrainState, Metrics]:
            old = state.extras
            given = old | {
                "has_started": int(state.step) >= start,
                "batch_size": batch_size,
            }
            shards = [
                part | {"roc_star": given | {"first_row": row}}
                for part, row in zip(batch.shards, first_rows, strict=True)
            ]
            state, metrics = (train_step.donating if donate else train_step)(state, Sharded(shards))
            newest: Any = {name: metrics.pop(f"_{name}") for name in ("values", "labels")}
            new = {
                name: torch.cat([old[name], x.total.to(old[name].dtype)])[-2 * self.history :]
                for name, x in newest.items()
            }
            is_margin_due = int(state.step) == start or is_due(int(state.step), margin_every, total)
            new["margin"] = (
                margin(new["values"], new["labels"], old["margin"]) if is_margin_due else old["margin"]
            )
            skipped: Any = metrics["skipped"]
            kept = {name: torch.where(skipped, old[name], new[name]) for name in old}
            return state.replace(extras=kept), metrics | {"margin": old["margin"]}

        return TrainStep(step)


def margin(values: Tensor, labels: Tensor, fallback: Tensor) -> Tensor:
    """Of the ascending gaps of well-ordered pairs, the one at twice the number of misordered pairs."""
    gaps, pairs = values[:, None] - values, (labels[:, None] == 1) & (labels == 0)
    ordered, misordered = pairs & (gaps > 0), (pairs & (gaps < 0)).sum()
    ascending = gaps.masked_fill(~ordered, torch.inf).flatten().sort().values
    index = torch.minimum(_MISORDERED_FACTOR * misordered, ordered.sum() - 1).clamp(min=0)
    return torch.where(ordered.any(), ascending.gather(0, index[None])[0], fallback)
