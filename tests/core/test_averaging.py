"""Weight averages match torch's."""

import copy

import pytest
import torch
from torch.optim import swa_utils

import purestep as ps
from purestep.core.averaging import Ema, Swa, averaging, new_average, refresh_statistics
from purestep.testing import assert_trees_equal
from tests.core.small_models import batch, loss_fn, network


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize("method", [Swa(start=4, every=3, lr_factor=0.3, anneal=5), Ema(0.8, start=4)])
def test_averages_match_torch(method):
    model, optimizer, is_swa = network(), ps.sgd(0.05, 0.9), isinstance(method, Swa)
    schedule = method.wrap_schedule(ps.constant()) if is_swa else None
    plain = ps.make_train_step(model, loss_fn, optimizer, schedule=schedule, total_steps=12)
    train_step, state = averaging(plain, method, 12), ps.init_state(model, optimizer)
    state = state.replace(controls={"average": new_average(state)})

    theirs = copy.deepcopy(model)
    their_optimizer = torch.optim.SGD(theirs.parameters(), 0.05, momentum=0.9)
    average = swa_utils.AveragedModel(
        theirs, multi_avg_fn=None if is_swa else swa_utils.get_ema_multi_avg_fn(0.8)
    )
    annealing = swa_utils.SWALR(their_optimizer, 0.015, anneal_epochs=5, anneal_strategy="linear")
    for step in range(1, 13):
        state, _ = train_step(state, batch(step))
        their_optimizer.zero_grad()
        loss_fn(theirs, batch(step)).value().backward()
        their_optimizer.step()
        if step > 4 and is_swa:
            annealing.step()
        if step >= 4 and (step % 3 == 1 or not is_swa):
            average.update_parameters(theirs)
        assert (state.averaged() is state) == (step < 4)
    torch.testing.assert_close(state.averaged().params, dict(average.module.named_parameters()))

    swa_utils.update_bn([batch(step) for step in range(5)], average)
    refreshed = refresh_statistics(state, model, train_step, map(batch, range(5))).averaged().buffers
    for name in ("1.running_mean", "4.running_var"):
        torch.testing.assert_close(refreshed[name], average.module.get_buffer(name))


def test_the_refresh_leaves_frozen_statistics_and_a_bad_step_leaves_the_average():
    model, optimizer = network(), ps.sgd(0.05, 0.9)
    model[1].running_mean += 0.5
    train_step = averaging(ps.make_train_step(model, loss_fn, optimizer, skip_nonfinite=True), Ema(0.5), 10)
    state = ps.init_state(model, optimizer, frozen=["1.*"])
    state, _ = train_step(state.replace(controls={"average": new_average(state)}), batch(0))
    refreshed = refresh_statistics(state, model, train_step, [batch(1)]).averaged().weights()
    assert torch.equal(refreshed["1.running_mean"], model[1].running_mean)
    assert not torch.equal(refreshed["4.running_mean"], state.averaged().buffers["4.running_mean"])
    assert_trees_equal(train_step(state, batch(1) * torch.nan)[0].controls, state.controls)


def test_steps_after_a_pure_one_leave_the_earlier_average_alone():
    model, optimizer = network(), ps.sgd(0.05, 0.9)
    train_step, state = (
        averaging(ps.make_train_step(model, loss_fn, optimizer), Ema(start=2), 9),
        ps.init_state(model, optimizer),
    )
    state = state.replace(controls={"average": new_average(state)})
    being_saved = ps.tree_digest(state)
    train_step.donating(train_step(state, batch(0))[0], batch(1))
    assert ps.tree_digest(state) == being_saved
