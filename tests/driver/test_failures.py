"""A stage that has learned nothing, or has had no finite score, fails. And the command trains on."""

import pytest
import torch

import purestep as ps
from purestep.tasks.common.rewards import _mean_rewards
from tests import shrunken
from tests.commands import bind, log_lines, results
from tests.fitting.test_week import SORTED_BY_CLASS, fit, loss_fn
from tests.support import TOY, cli, refused


@pytest.mark.parametrize(
    ("loss", "options", "cause"),
    [
        (lambda *x: loss_fn(*x) * torch.nan, {"on_nonfinite": "skip"}, "its updates were skipped"),
        (lambda *x: ps.Mean(loss_fn(*x), 0), {}, "every gradient was 0"),
    ],
)
def test_a_stage_without_any_update_fails_also_when_it_is_launched_again(loss, options, cause, run):
    fit(run, loss=loss, stop_after=3, **options)
    for _ in range(2):
        with pytest.raises(ps.UserError, match=f"learned nothing up to step 12: {cause}"):
            fit(run, loss=loss, **options)
    assert "finished" not in results(run)["fit"]


def test_one_early_update_is_enough_across_a_resume(run):
    def loss(model, batch, step):
        return loss_fn(model, batch) * (step == 0)

    fit(run, loss=loss, stop_after=3)
    assert fit(run, loss=loss).step == 12


def test_a_validation_of_only_nan_stops_the_run_and_names_the_example(run):
    rows = [(x * (torch.nan if index == 13 else 1), y) for index, (x, y) in enumerate(SORTED_BY_CLASS)]
    with pytest.raises(ps.UserError, match=r"At step 3 .*every validation score .*example\(s\) 13, "):
        fit(run, validation=rows, eval_batch_size=8)
    assert results(run)["fit"]["step"] == 3
    assert fit(run, validation=SORTED_BY_CLASS, eval_batch_size=8).step == 12  # once the data is mended


def test_a_picking_score_that_is_never_finite_fails_at_the_end(run):
    def metric_fn(model, batch):
        return {"first": torch.tensor(torch.nan), "second": loss_fn(model, batch)}

    with pytest.raises(ps.UserError, match="NaN or infinite at every validation"):
        fit(run, validation=SORTED_BY_CLASS, metric_fn=metric_fn, maximize=True)


def test_rewards_that_have_all_been_equal_stop_the_stage_with_its_state_saved(run, tmp_path):
    flags = [*shrunken.arguments("scst", tmp_path), *bind("scst/Stage.steps=200", "EVAL_EVERY=100")]
    flags += bind("Scst.rewards=[@regex_match]", "regex_match.pattern='(?!)'", "Scst.samples=2")
    assert "equal rewards. Their mean is 0." in refused(*flags, f"--workdir={run}")
    assert results(run)["scst"]["step"] == 27  # the first log line after 100 groups


@pytest.mark.parametrize(("values", "weight"), [([1.0, 0.2], 1), ([-1.0, -1.0], 1), ([0.2, 0.2], -1)])
def test_no_checkpoint_gains_by_a_reward_of_none(values, weight):
    def mean(values):
        return _mean_rewards([{"rewards": {"a": x, "b": 1.0}} for x in values], {"a": weight, "b": 1})[
            "reward"
        ]

    assert mean([values[0], None]) <= mean(values) == pytest.approx(1 + weight * sum(values) / 2)


def test_the_command_with_more_steps_ends_on_the_bits_of_the_longer_run(run, unbroken):
    cli(TOY, f"--workdir={run}", *bind("STEPS=5"))  # Its last evaluation is one that the longer run lacks.
    cli(TOY, f"--workdir={run}")
    assert results(run)["fit"]["state_digest"] == results(unbroken)["fit"]["state_digest"]
    assert log_lines(run, "fingerprints.jsonl") == log_lines(unbroken, "fingerprints.jsonl")
    cli(f"--workdir={run}", *bind("STEPS=10"))
    assert cli("replay", run, "--all", "--json").json["steps_recomputed"] == 10


def test_only_the_stage_that_was_trained_last_can_be_made_longer(run, tmp_path):
    flags = [*shrunken.arguments("scst", tmp_path), *bind("scst/Stage.schedule=None")]
    cli(*flags, f"--workdir={run}")
    assert "stage xe has ended" in refused(*flags, f"--workdir={run}", *bind("STEPS=9"))
    for folder in (run, tmp_path / "longer"):
        cli(*flags, f"--workdir={folder}", *bind("scst/Stage.steps=9"))
    assert results(run) == results(tmp_path / "longer")
