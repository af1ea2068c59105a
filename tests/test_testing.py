import random

import numpy as np
import pytest
import torch
from torch import nn

from purestep.testing import assert_deterministic, assert_pure, assert_trees_equal

STATE, BATCH = {"mean": torch.zeros(2)}, torch.tensor([[1.0, 2.0], [3.0, 5.0]])


def test_a_pure_step_passes_and_the_global_rng_is_left_alone():
    before = torch.get_rng_state()
    assert_pure(lambda state, batch: ({"mean": state["mean"] + batch.mean(0)}, {}), STATE, BATCH)
    assert torch.equal(before, torch.get_rng_state())


def test_a_mutated_argument_is_named_and_the_callers_copy_survives():
    with pytest.raises(AssertionError, match="changed its arguments: state/mean"):
        assert_pure(lambda state, batch: state["mean"].add_(1), STATE, BATCH)
    assert not STATE["mean"].any()


def test_a_mutated_buffer_is_named():
    model = nn.Sequential(nn.BatchNorm1d(2))
    with pytest.raises(AssertionError, match=r"changed a module: .*0\.running_mean"):
        assert_pure(lambda state, batch: model(batch).detach(), STATE, BATCH, model)


@pytest.mark.parametrize(
    ("name", "draw"), [("torch", lambda: torch.rand(1)), ("numpy", np.random.rand), ("random", random.random)]
)
def test_a_draw_from_a_global_rng_is_caught(name, draw):
    with pytest.raises(AssertionError, match=f"global RNG: {name}"):
        assert_pure(lambda state, batch: (draw(), state)[1], STATE, BATCH)
    with pytest.raises(AssertionError, match="other results"):
        assert_deterministic(lambda state, batch: draw(), STATE, BATCH)


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def test_a_hidden_counter_is_caught_with_or_without_the_module():
    model = Counting()
    with pytest.raises(AssertionError, match="changed a module: calls"):
        assert_pure(lambda state, batch: model(batch), STATE, BATCH, model)
    with pytest.raises(AssertionError, match="other results"):
        assert_pure(lambda state, batch: model(batch), STATE, BATCH)


def test_trees_are_compared_by_their_bits():
    tree = {
        "nan": torch.tensor(torch.nan),
        "zero": torch.tensor([0.0, 1.0]),
        "kind": torch.tensor(1),
        "gone": 1,
    }
    assert_trees_equal(tree, dict(tree))
    other = {"nan": tree["nan"], "zero": torch.tensor([-0.0, 1.0]), "kind": torch.tensor(1.0)}
    with pytest.raises(
        AssertionError, match=r"gone \(only in one\), kind \(torch.int64.*zero \(1 of 2"
    ) as error:
        assert_trees_equal(tree, other)
    assert "nan" not in str(error.value)
