"""The script that started fit_run."""

import torch

import purestep as ps


def loss_fn(model, batch):
    return torch.nn.functional.mse_loss(model(batch[0]), batch[1])


def train(workdir, **options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    rows = [(x, x.sum(0, keepdim=True)) for x in torch.arange(160.0).view(40, 4) % 7 / 4]
    return ps.fit(
        model, loss_fn, ps.adamw(0.01), rows[:32],
        validation=rows[32:], workdir=workdir, steps=8, batch_size=4, threads=1, **options,
    )  # fmt: skip
