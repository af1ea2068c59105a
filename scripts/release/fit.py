"""A user's script that calls `purestep.fit`. The release starts its run, and the working tree goes on."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import purestep


def loss_fn(model: nn.Module, batch: list[Tensor]) -> Tensor:
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def fit_regression(workdir: Path, **options: Any) -> purestep.TrainState:
    """Trains a small network with dropout for 8 steps. `options` are further arguments of `fit`."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 1))
    rows = [(point, point.sum(0, keepdim=True)) for point in torch.randn(40, 4)]
    return purestep.fit(
        model,
        loss_fn,
        purestep.adamw(0.01),
        rows[:32],
        validation=rows[32:],
        workdir=workdir,
        steps=8,
        batch_size=4,
        shards=2,
        threads=1,
        eval_every=4,
        **options,
    )
