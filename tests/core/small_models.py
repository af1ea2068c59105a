"""The models, batches and losses that several tests of the core share."""

import torch
from torch import nn

import purestep as ps

X = torch.arange(12.0).view(4, 3) / 10


def squares(model, x):
    return ps.Mean(model(x).square().sum(), len(x))


def take_step(loss_fn=squares, optimizer=None, batch=X, model=None, **options):
    model, optimizer = model or nn.Linear(3, 2), optimizer or ps.sgd(0.1, 0.9)
    return ps.make_train_step(model, loss_fn, optimizer, **options)(ps.init_state(model, optimizer), batch)


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)
    )


def batch(step):
    return torch.randn(16, 3, generator=torch.Generator().manual_seed(step))


def loss_fn(model, x):
    return ps.Mean((model(x)[:, 0] - x.sum(1).sin()).square().sum(), len(x))
