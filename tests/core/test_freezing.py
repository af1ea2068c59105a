"""Patterns, `train_last`, adapters and `requires_grad` decide together what trains."""

import pytest
import torch
from torch import nn

import purestep as ps
from purestep.core.adapters import Adapters
from purestep.core.freezing import find_frozen_names
from tests.core.small_models import batch, loss_fn, network


def test_only_the_last_layers_and_the_adapters_train():
    model = nn.Sequential(network(), nn.Linear(1, 1))
    before = model.eval()(batch(0))
    Adapters(["0.0"], width=2).add_to(model)
    assert torch.equal(model(batch(0)), before)
    state = ps.init_state(model, optimizer := ps.sgd(0.1, 0.9), frozen=["0.*"], train_last=("0", 2))
    assert {name.rpartition(".")[0] for name in state.params} == {
        "0.0.adapter.down",
        "0.0.adapter.up",
        "0.4",
        "0.5",
        "1",
    }
    assert {name.rpartition(".")[0] for name in state.buffers} == {"0.4"}
    after, metrics = ps.make_train_step(model, loss_fn, optimizer, layer_statistics=True)(state, batch(0))
    moved = torch.cat(
        [(after.params[name] - state.params[name]).flatten() for name in state.params if ".up." in name]
    )
    assert metrics["grad_norm/0.0.adapter.up"].item() == pytest.approx(moved.norm().item() / 0.1)
    assert moved.any()
    assert metrics["weight_norm/0.4"].item() == pytest.approx(8**0.5)


def test_untrained_statistics_are_frozen_only_if_that_is_asked_for():
    model = nn.Sequential(nn.BatchNorm1d(2).requires_grad_(False), nn.BatchNorm1d(2))
    assert find_frozen_names(model) == {"0.weight", "0.bias"}
    assert find_frozen_names(model, freeze_untrained_statistics=True) == set(model[:1].state_dict())


def test_a_pattern_freezes_a_tied_weight_under_any_of_its_names():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    assert list(ps.init_state(model, ps.adam(0.1), frozen="1.weight").frozen) == ["0.weight"]


def test_train_last_overrules_a_pattern_but_not_requires_grad():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].bias.requires_grad_(False)
    assert find_frozen_names(model, ["*"], train_last=("", 1)) == {"0.weight", "0.bias", "1.bias"}
