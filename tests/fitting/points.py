"""A small classifier of points, and a call of `fit` on it, for the tests to vary."""

import torch
import torch.nn.functional as F
from torch import nn

import purestep as ps
from tests.commands import log_lines

POINTS = torch.randn(100, 3, generator=torch.Generator().manual_seed(0))


ROWS = [(x, (x[0] > 0.5).long()) for x in POINTS]


TRAIN, SORTED_BY_CLASS = ROWS[:60], sorted(ROWS[60:], key=lambda row: int(row[1]))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 2))


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def fit(run, model=None, optimizer=None, dataset=TRAIN, loss=loss_fn, **options):
    options = {"steps": 12, "batch_size": 6} | options
    return ps.fit(model or network(), loss, optimizer or ps.adamw(0.05), dataset, workdir=run, **options)


def examples_of(run):
    return [line["examples"] for line in log_lines(run, "fingerprints.jsonl")]


def f1(predicted, labels):
    return float(2 * (predicted * labels).sum() / (predicted.sum() + labels.sum()).clamp(min=1))


def outputs_fn(model, batch):
    return {"predicted": model(batch[0]).argmax(1), "labels": batch[1]}


BY_F1 = {
    "validation": SORTED_BY_CLASS, "eval_batch_size": 8, "maximize": True,
    "metric_fn": outputs_fn, "score_fn": lambda outputs: {"f1": f1(**outputs)},
}  # fmt: skip
