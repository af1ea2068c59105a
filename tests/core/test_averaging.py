import copy
import random

import optree
import pytest
import torch
from torch import nn
from torch.optim import swa_utils

import purestep as ps
from purestep.core.adapters import Adapters
from purestep.core.averaging import Ema, Swa, averaging, new_average, refresh_statistics
from purestep.core.lengths import Steps, is_due, to_steps
from purestep.core.validation_controls import Plateau
from purestep.testing import assert_trees_equal


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)
    )


def batch(step):
    return torch.randn(16, 3, generator=torch.Generator().manual_seed(step))


def loss_fn(model, x):
    return ps.Mean((model(x)[:, 0] - x.sum(1).sin()).square().sum(), len(x))


def test_lengths_in_epochs_and_examples():
    total = Steps.of("2.5 epochs", batch_size=8, epoch=100)
    assert (total, to_steps("1 epoch", total), to_steps("40 examples", total)) == (32, 13, 5)
    assert [step for step in range(1, 33) if is_due(step, "1 epoch", total)] == [13, 25, 32]
    assert [step for step in range(1, 33) if is_due(step, ["1 epoch", "120 examples"], total)] == [
        13,
        15,
        25,
        30,
        32,
    ]
    assert Steps.of("9 epochs", 8, 100, cap=20) == 20
    assert ps.constant(warmup="40 examples")(1, total) == 0.2
    with pytest.raises(ps.UserError, match="number of training examples"):
        Steps.of("1 epoch", 8, None)


@pytest.mark.parametrize(("mode", "sign"), [("max", 1), ("min", -1)])
@pytest.mark.parametrize(
    "options", [{"patience": 1, "cooldown": 2}, {"patience": 0, "threshold": 0.05, "factor": 0.5}]
)
def test_plateau_matches_torch(mode, sign, options):
    optimizer, rng, plateau = (
        torch.optim.SGD([torch.zeros(1)], 1.0),
        random.Random(0),
        Plateau(**options, min_factor=1e-3),
    )
    theirs, counters = (
        torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode, min_lr=1e-3, **options),
        plateau.init(),
    )
    for step in range(40):
        score = 2 + sign * (step / 50 + 0.2 * rng.random())
        theirs.step(score)
        counters = plateau.observe(counters, sign * score)
        assert counters["lr_factor"].item() == pytest.approx(optimizer.param_groups[0]["lr"])
    assert counters["lr_factor"] < 0.1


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


@pytest.mark.parametrize(
    "optimizer",
    [
        ps.chain([ps.clip_by_norm(0.5), ps.sgd(0.1, 0.9, weight_decay=0.1, nesterov=True), ps.lookahead(2)]),
        ps.chain([ps.clip_by_value(0.1), ps.sgd(0.1, momentum=0)]),
        *(make(0.01, eps=1e-3, weight_decay=0.1) for make in (ps.adam, ps.adamw, ps.adamax, ps.rmsprop)),
    ],
)
def test_vmap_over_the_step_trains_like_separate_runs(optimizer):
    train_step = ps.make_train_step(network(), loss_fn, optimizer, shards=2, skip_nonfinite=True)
    first = ps.init_state(network(), optimizer)
    each = [
        first.replace(params={name: x * scale for name, x in first.params.items()})
        for scale in (1, 0.5, torch.nan)
    ]

    def stacked(states):
        return optree.tree_map(lambda *x: torch.stack(x), *states).replace(step=states[0].step, rng=first.rng)

    axes, states = optree.tree_map(lambda leaf: 0, first).replace(step=None, rng=None), stacked(each)
    for step in range(3):
        states = torch.func.vmap(lambda state, x: train_step(state, x)[0], (axes, None), axes)(
            states, batch(step)
        )
        each = [train_step(state, batch(step))[0] for state in each]
    torch.testing.assert_close(*(optree.tree_leaves(x) for x in (states, stacked(each))), equal_nan=True)
