"""`fit` marks a validation score whose examples it also trains on."""

import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, Subset, TensorDataset

import purestep as ps
from tests.commands import results

INPUTS = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))


class Noisy(Dataset):
    def __len__(self):
        return len(INPUTS)

    def __getitem__(self, index):
        return (INPUTS[index] + torch.randn(3),)


class Lazy(Noisy):
    def __getitem__(self, index):
        return (INPUTS[index],)


NOISY = Noisy()


@pytest.mark.parametrize(
    ("training", "validation", "shared"),
    [
        (TensorDataset(INPUTS[:16]), TensorDataset(INPUTS[13:].clone()), 3),
        (Lazy(), [(row,) for row in INPUTS[:5]], 5),
        (Subset(NOISY, range(16)), Subset(NOISY, range(14, 24)), 2),
        (Subset(NOISY, range(16)), Subset(NOISY, range(16, 24)), None),
        (TensorDataset(INPUTS[:16]), TensorDataset(INPUTS[16:]), None),
    ],
)
def test_shared_examples_are_counted(training, validation, shared, run):
    def loss(model, batch):
        return model(batch[0]).square().mean()

    options = {"validation": validation, "steps": 2, "batch_size": 4, "workdir": run}
    ps.fit(nn.Linear(3, 1), loss, ps.adamw(0.1), training, **options)
    result = results(run)["fit"]
    assert result.get("not_held_out", {}).get("val", {}).get("images") == shared
    assert result["best"]["examples"] == len(validation)
