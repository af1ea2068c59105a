"""A step that the user has written."""

import pytest
import torch
from torch import nn

import purestep as ps
from purestep.testing import assert_pure, assert_trees_equal
from tests.fitting.points import TRAIN, fit, loss_fn, network
from tests.plain_loop import in_order, weights_of


def test_a_step_of_the_library_serves_as_the_users_own(run, tmp_path):
    model, optimizer = network().eval(), ps.adamw(0.05)
    model[1].p = 0.0
    custom_state = ps.fit(
        model, None, optimizer, TRAIN, train_step=ps.make_train_step(model, loss_fn, optimizer),
        workdir=run, steps=12, batch_size=6,
    )  # fmt: skip
    assert_trees_equal(custom_state, fit(tmp_path / "usual", model))


def test_within_an_own_step_the_model_holds_the_latest_weights(run):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))

    def around_update(model, batch, update):
        update((batch[0], model(batch[0].flip(1)).argmax(1)))
        model[0].weight.data.clamp_(-0.3, 0.3)
        model[2].weight.data = model[2].weight.data * 0.9

    def train_step(state, batch, update):
        states = []
        around_update(model, batch, lambda labelled: states.append(update(state, labelled, loss_fn)[0]))
        return states[0], {}

    model, oracle = build(), build()
    options = {"loss": None, "train_step": train_step, "optimizer": ps.sgd(0.1, 0.0), "shuffle": False}
    state, optimizer = fit(run, model, steps=4, **options), torch.optim.SGD(oracle.parameters(), 0.1)
    for batch in in_order(TRAIN, 6, 4):
        optimizer.zero_grad()
        around_update(
            oracle, batch, lambda labelled: (loss_fn(oracle, labelled).backward(), optimizer.step())
        )
    torch.testing.assert_close(state.weights(), weights_of(oracle))
    assert_pure(*fit(run, model, steps=4, past_step=3, **options), model)


def test_an_own_step_with_a_counter_is_refused(run):
    calls = []

    def train_step(state, batch, update):
        calls.append(1)
        return update(state, (batch[0] * len(calls), batch[1]), loss_fn)

    with pytest.raises(ps.UserError, match=r"Step 1 gives another result.*it changes calls"):
        fit(run, loss=None, train_step=train_step)
