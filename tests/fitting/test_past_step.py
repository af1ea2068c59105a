"""A past step can be looked into, also the one that has met a NaN."""

import pytest
import torch

import purestep as ps
from purestep.testing import assert_pure, assert_trees_equal
from tests.commands import log_lines
from tests.fitting.points import TRAIN, examples_of, fit, loss_fn, network
from tests.plain_loop import weights_of


def test_past_step_gives_the_step_as_it_was_and_leaves_the_model_alone(run):
    model, before = network(), fit(run.with_name("short"), steps=6)
    fit(run, model, shards=1)
    past = fit(run, model, past_step=7)
    train_step, state, batch = past
    assert_trees_equal(state, before)
    assert past.examples == list(map(str, examples_of(run)[6]))
    assert float(train_step(state, batch)[1]["loss"]).hex() == log_lines(run, "fingerprints.jsonl")[6]["loss"]
    assert_pure(train_step, state, batch, model)

    assert_trees_equal(weights_of(past.model), state.weights())
    shapes = []
    past.model[0].register_forward_hook(lambda module, inputs, output: shapes.append(output.shape))
    train_step(state, batch)
    assert shapes == [(6, 8)] and not model[0]._forward_hooks
    assert_trees_equal(weights_of(model), weights_of(network()))
    with pytest.raises(ps.UserError, match="not the step 7"):
        fit(run, loss=lambda *x: 2 * loss_fn(*x), past_step=7)


def test_a_nan_names_its_step_and_examples(run, tmp_path):
    rows = [(x * (torch.nan if index == 15 else 1), y) for index, (x, y) in enumerate(TRAIN)]
    with pytest.raises(FloatingPointError, match=r"step 3 .*example\(s\) 15\."):
        fit(run, dataset=rows, shuffle=False, shards=2)
    assert fit(run, dataset=rows, shuffle=False, shards=2, past_step=3).examples[3] == "15"
    with pytest.raises(FloatingPointError, match=r"step 2 .*examples are 6, 7, 8, 9, 10, 11\."):
        fit(tmp_path / "b", shuffle=False, loss=lambda *x, step: loss_fn(*x) / (step - 1))
