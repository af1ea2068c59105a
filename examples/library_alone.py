"""An ordinary nn.Module, trained with no gin and no driver: python examples/library_alone.py"""

import torch
import torch.nn.functional as F
from torch import nn

import purestep as ps

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))


def batch(step: int) -> dict[str, torch.Tensor]:
    """Points, and whether each lies outside the unit circle."""
    points = torch.randn(128, 2, generator=torch.Generator().manual_seed(step))
    return {"points": points, "label": (points.norm(dim=1) > 1).long()}


def loss_fn(model: nn.Module, batch: dict[str, torch.Tensor]) -> ps.Mean:
    total = F.cross_entropy(model(batch["points"]), batch["label"], reduction="sum")
    return ps.Mean(total, len(batch["label"]))


optimizer = ps.chain([ps.clip_by_norm(1.0), ps.adamw(0.02)])
train_step = ps.make_train_step(model, loss_fn, optimizer, schedule=ps.cosine(warmup=0.1), total_steps=200)
predict = ps.make_eval_step(model, lambda model, batch: model(batch["points"]).argmax(1))

state = ps.init_state(model, optimizer, seed=0)
for step in range(200):
    state, metrics = train_step(state, batch(step))

held_out = batch(1000)
accuracy = (predict(state, held_out) == held_out["label"]).float().mean()
print(f"accuracy {accuracy:.3f}")
