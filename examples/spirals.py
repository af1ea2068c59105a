"""A task and its data in one file outside the package. spirals.gin trains it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from purestep import Mean
from purestep.tasks.interface import Evaluation, Setup, Task, Training

SIZES = {"train": 512, "val": 128, "test": 128}


def spirals(split: str) -> dict[str, Tensor]:
    """Returns `points` [N, 2] on two arms, and each one's arm as its `label` [N]."""
    rng = torch.Generator().manual_seed(list(SIZES).index(split))
    radius, label = 0.3 + torch.rand(SIZES[split], generator=rng), torch.arange(SIZES[split]) % 2
    angle = 4 * radius + torch.pi * label + 0.15 * torch.randn(SIZES[split], generator=rng)
    return {"points": radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), "label": label}


def network(width: int = 32) -> nn.Module:
    return nn.Sequential(
        nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2)
    )


def loss_fn(model: nn.Module, batch: dict[str, Tensor]) -> Mean:
    return Mean(F.cross_entropy(model(batch["points"]), batch["label"], reduction="sum"), len(batch["label"]))


@dataclass(frozen=True)
class Spirals(Task):
    """The training example `mislabelled` gets the wrong label, for find_mislabelled.py to find."""

    width: int = 32
    mislabelled: int | None = None

    metric = "accuracy"
    maximize = True

    def model(self, setup: Setup) -> nn.Module:
        return network(self.width)

    def examples(self, setup: Setup) -> int:
        return SIZES["train"]

    def training(self, setup: Setup, model: nn.Module) -> Training:
        data = spirals("train") | {"example": torch.arange(SIZES["train"])}
        if self.mislabelled is not None:
            data["label"][self.mislabelled] ^= 1

        def batch(step: int, shard: int) -> dict[str, Tensor]:
            rows = [visit.example for visit in setup.sample_examples(step, shard, SIZES["train"])]
            return {name: column[rows] for name, column in data.items()}

        return Training(lambda: setup.init_state(model), batch, setup.make_train_step(model, loss_fn))

    def evaluation(self, setup: Setup, model: nn.Module, split: str) -> Evaluation | None:
        if split not in SIZES:
            return None
        data = spirals(split)

        def score(records: list[dict[str, int]]) -> dict[str, float]:
            labels = torch.tensor([record["label"] for record in records])
            return {"accuracy": float((labels == data["label"]).double().mean())}

        return Evaluation(
            size=SIZES[split],
            batch=lambda rows: data["points"][rows],
            eval_step=setup.make_eval_step(model, lambda model, points: model(points).argmax(1)),
            records=lambda rows, labels: [{"label": label} for label in labels.tolist()],
            score=score,
        )
