"""A finished run trains on to the bits of a longer one, or is refused with the setting's name."""

import pytest
import torch

import purestep as ps
from purestep.testing import assert_trees_equal
from tests.commands import log_lines, results
from tests.fitting.points import BY_F1, SORTED_BY_CLASS, TRAIN, fit, network
from tests.support import contents


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"validation": SORTED_BY_CLASS, "schedule": ps.multistep([4], warmup=2), "average": ps.Ema(0.5)},
        {"validation": SORTED_BY_CLASS, "eval_every": 4, "plateau": ps.Plateau(0.5, 0, threshold=0.3)},
        {**BY_F1, "batch_size": 30, "early_stopping": ps.EarlyStopping("20 evaluations")},
    ],
    ids=["plain", "a schedule", "a plateau", "early stopping"],
)
def test_more_steps_train_on_to_the_bits_of_the_longer_run(options, run, tmp_path):
    fit(run, steps=9, **options)
    state = fit(run, steps=20, **options)
    assert_trees_equal(state, fit(tmp_path / "longer", steps=20, **options))
    assert log_lines(run, "fingerprints.jsonl") == log_lines(tmp_path / "longer", "fingerprints.jsonl")
    assert results(run)["fit"]["finished"] and "exact_until" not in results(run)["fit"]
    assert_trees_equal(fit(run, steps=20, replay=True, **options), state)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"schedule": ps.cosine()}, "schedule depends on its length"),
        ({"average": ps.Ema(start=0.1)}, "passed a point that is set at 0.1"),
        ({"validation": SORTED_BY_CLASS, "eval_every": 0.5, "plateau": ps.Plateau()}, "evaluations steer it"),
    ],
)
def test_it_is_refused_where_the_longer_run_has_another_past(options, reason, run):
    fit(run, steps=10, **options)
    before = contents(run)
    with pytest.raises(ps.UserError, match=rf"(?s)Stage.steps: 10 -> 20.*{reason}.*fork_from"):
        fit(run, steps=20, **options)
    assert contents(run) == before


def test_more_steps_hide_no_other_schedule_and_fewer_are_refused(run):
    fit(run, schedule=lambda step, total: 1 / (1 + step))
    with pytest.raises(ps.UserError, match="the schedule gives other learning rates"):
        fit(run, steps=20, schedule=lambda step, total: 1 / (1 + step + (step == 8)))
    with pytest.raises(ps.UserError, match="only be made longer"):
        fit(run, steps=11, schedule=lambda step, total: 1 / (1 + step))


def worsening(model, batch, step):
    return {"score": ps.Mean(torch.tensor(-abs(step - 4.0)), 1)}


def test_patience_counts_evaluations_and_more_of_it_trains_on(run, tmp_path):
    options = {"validation": TRAIN, "metric_fn": worsening, "maximize": True, "eval_every": 2, "steps": 30}
    with pytest.raises(ps.UserError, match=r"patience is 1 steps.*every 2.*'3 evaluations'"):
        fit(run, early_stopping=ps.EarlyStopping(1), **options)
    assert fit(run, early_stopping=ps.EarlyStopping("3 evaluations"), **options).step == 10
    with pytest.raises(ps.UserError, match="less patience"):
        fit(run, early_stopping=ps.EarlyStopping("2 evaluations"), **options)
    longer = [
        fit(x, early_stopping=ps.EarlyStopping("5 evaluations"), **options) for x in (run, tmp_path / "b")
    ]
    assert_trees_equal(*longer)
    assert (longer[0].step, ps.best_state(run).step) == (14, 4)


def test_a_model_that_holds_a_checkpoint_which_is_gone_by_now_trains_on(run):
    fit(run, model := network()).load_into(model)
    assert [int(fit(run, model, steps=steps).step) for steps in (40, 50)] == [40, 50]


def test_a_changed_setting_is_named(run):
    def adam(**settings):
        return ps.from_torch(lambda params: torch.optim.Adam(params, **settings))

    fit(run, optimizer=adam(), schedule=ps.cosine(2), stop_after=1)
    with pytest.raises(
        ps.UserError, match=r"\(optimizer/Adam.eps: 1e-08 -> 0.1, schedule/cosine.warmup: 2 -> 3\)"
    ):
        fit(run, optimizer=adam(eps=0.1), schedule=ps.cosine(3))
