"""Unit tests of a training step, which hold bit for bit: pytest examples/test_step.py"""

import pytest
import torch
import torch.nn.functional as F

import purestep as ps
from purestep.testing import assert_pure, assert_trees_equal


def loss_fn(model, batch):
    return ps.Mean(F.mse_loss(model(batch["x"]), batch["y"], reduction="sum"), len(batch["x"]))


@pytest.fixture
def parts():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 1))
    optimizer, batch = ps.adam(0.02), {"x": torch.randn(3, 3), "y": torch.randn(3, 1)}
    return ps.make_train_step(model, loss_fn, optimizer), ps.init_state(model, optimizer), batch, model


def test_the_step_is_pure_even_with_dropout(parts):
    assert_pure(*parts)


def test_a_bad_batch_never_reaches_the_weights(parts):
    train_step, state, batch, _ = parts
    before = train_step(state, batch)
    with pytest.raises(FloatingPointError):  # On a GPU, one of the next steps raises it.
        train_step.donating(state, batch | {"y": batch["y"] * torch.nan})
    assert_trees_equal(train_step(state, batch), before)


def test_one_batch_can_be_learned(parts):
    train_step, state, batch, _ = parts
    first = train_step(state, batch)[1]["loss"]
    for _ in range(100):
        state, metrics = train_step(state, batch)
    assert metrics["loss"] < 0.2 * first
