"""Times `fit` and a plain loop with a `DataLoader`, each in a process of its own.

    python -m benchmarks.fitting SIDE MODEL STEPS FOLDER

It prints the clock at the end of the first two steps, or of a longer run the median and the mean time of a
step.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from itertools import chain, islice, pairwise, repeat
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

Rows = list[tuple[torch.Tensor, torch.Tensor]]
_WARM_UP = 5


def mlp() -> tuple[nn.Module, Rows, int]:
    """Returns a model of 0.1M parameters, its examples and its batch size."""
    model = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    return model, list(zip(torch.randn(6400, 128), torch.randint(10, (6400,)), strict=True)), 64


def transformer() -> tuple[nn.Module, Rows, int]:
    """Returns a model of 10M parameters, its examples of 16 tokens and its batch size."""
    layers = [nn.TransformerEncoderLayer(384, 6, 1536, batch_first=True) for _ in range(5)]
    model = nn.Sequential(nn.Embedding(3000, 384), *layers, nn.Flatten(), nn.Linear(16 * 384, 10))
    return model, list(zip(torch.randint(3000, (6400, 16)), torch.randint(10, (6400,)), strict=True)), 64


def train_plainly(
    model: nn.Module, loss_fn: Callable[..., Any], rows: Rows, size: int, steps: int, ends: list[float]
) -> None:
    optimizer, loader = torch.optim.AdamW(model.parameters(), 1e-4), DataLoader(rows, size, shuffle=True)
    for batch in islice(chain.from_iterable(repeat(loader)), steps):
        optimizer.zero_grad()
        loss_fn(model, batch).backward()
        optimizer.step()
        ends.append(time.time())


def main(side: str, name: str, steps: int, folder: str) -> dict[str, float]:
    torch.set_num_threads(2)
    torch.manual_seed(0)
    model, rows, batch_size = {"mlp": mlp, "transformer": transformer}[name]()
    starts: list[float] = []
    ends: list[float] = []

    def loss_fn(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        starts.append(time.time())
        return F.cross_entropy(model(batch[0]), batch[1])

    if side == "plain":
        train_plainly(model, loss_fn, rows, batch_size, steps, ends)
    else:
        import purestep as ps

        # A callback costs a copy of the state, so only a run that is too short to time its steps has one.
        callback = (lambda state, metrics: ends.append(time.time())) if steps <= _WARM_UP else None
        options = {"workdir": folder, "steps": steps, "batch_size": batch_size, "callback": callback}
        ps.fit(model, loss_fn, ps.adamw(1e-4), rows, **options)
        starts = starts[-steps - 1 : -1]  # The other calls check the first step, and record a last one.
    if steps <= _WARM_UP:
        return {"first": ends[0], "second": ends[1]}
    gaps = [later - earlier for earlier, later in pairwise(starts[_WARM_UP:])]
    return {"median": statistics.median(gaps), "mean": statistics.fmean(gaps)}


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4])))
