"""A stage that has learned nothing, or has had no finite score, fails."""

import pytest
import torch

import purestep as ps
from tests import shrunken
from tests.commands import bind, results
from tests.support import refused

INPUTS = torch.linspace(-2, 2, 80 * 3).view(80, 3).sin()
ROWS = list(zip(INPUTS, (INPUTS.sum(1) > 0).long(), strict=True))
TRAIN, VALIDATION = ROWS[:60], ROWS[60:]


def loss_fn(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])


def fit(run, loss=loss_fn, **options):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2)
    return ps.fit(model, loss, ps.adamw(0.05), TRAIN, workdir=run, steps=12, batch_size=6, **options)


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
    rows = [(x * (torch.nan if index == 13 else 1), y) for index, (x, y) in enumerate(VALIDATION)]
    with pytest.raises(ps.UserError, match=r"At step 3 .*every validation score .*example\(s\) 13, "):
        fit(run, validation=rows, eval_batch_size=8)
    assert results(run)["fit"]["step"] == 3
    assert fit(run, validation=VALIDATION, eval_batch_size=8).step == 12  # once the data is mended


def test_a_picking_score_that_is_never_finite_fails_at_the_end(run):
    def metric_fn(model, batch):
        return {"first": torch.tensor(torch.nan), "second": loss_fn(model, batch)}

    with pytest.raises(ps.UserError, match="NaN or infinite at every validation"):
        fit(run, validation=VALIDATION, metric_fn=metric_fn, maximize=True)


def test_rewards_that_have_all_been_equal_stop_the_stage_with_its_state_saved(run, tmp_path):
    flags = [*shrunken.arguments("scst", tmp_path), *bind("scst/Stage.steps=200", "EVAL_EVERY=100")]
    flags += bind("Scst.rewards=[@regex_match]", "regex_match.pattern='(?!)'", "Scst.samples=2")
    assert "equal rewards. Their mean is 0." in refused(*flags, f"--workdir={run}")
    assert results(run)["scst"]["step"] == 27  # the first log line after 100 groups
