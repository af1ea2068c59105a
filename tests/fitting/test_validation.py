"""Validation in chunks gives the scores of all examples at once, or is refused."""

import pytest
import torch
from torch.utils.data import default_collate

import purestep as ps
from tests.commands import log_lines, results
from tests.fitting.points import BY_F1, SORTED_BY_CLASS, f1, fit, network, outputs_fn


def test_score_fn_scores_all_outputs_once_and_the_best_state_is_one_call_away(run):
    fit(run, steps=40, **BY_F1)
    model, scores = network().eval(), [line["val/f1"] for line in log_lines(run)]
    ps.best_state(run).load_into(model)
    assert f1(**outputs_fn(model, default_collate(SORTED_BY_CLASS))) == max(scores) > 0.8


def test_outputs_may_be_texts_padded_tensors_and_means(run):
    def metric_fn(model, batch):
        size = len(batch[1])
        return {"names": ["a"] * size, "rows": torch.ones(size, size), "share": batch[1].float().mean()}

    def score_fn(outputs):
        return {"widths": sum(map(len, outputs["rows"])), "names": len(outputs["names"])}

    fit(run, steps=1, **BY_F1 | {"metric_fn": metric_fn, "score_fn": score_fn, "eval_batch_size": 16})
    share = default_collate(SORTED_BY_CLASS)[1].float().mean().item()
    assert results(run)["fit"]["best"]["scores"] == pytest.approx(
        {"widths": 576, "names": 40, "share": share}
    )


@pytest.mark.parametrize(
    "score",
    [
        lambda model, batch: f1(**outputs_fn(model, batch)),
        lambda model, batch: f1(batch[1], batch[1]),
        lambda model, batch: model(batch[0]).max(),
    ],
    ids=["F1", "F1 of a perfect model", "a maximum"],
)
def test_a_scalar_that_is_no_mean_is_never_averaged(score, run):
    with pytest.raises(ps.UserError, match=r"score 'f1' depends on how .*score_fn"):
        fit(run, steps=40, **BY_F1 | {"metric_fn": lambda *x: {"f1": score(*x)}, "score_fn": None})
    assert not [line for line in log_lines(run) if "val/f1" in line]


def test_scalars_that_are_means_or_sums_give_the_whole_sets_value(run):
    def metric_fn(model, batch):
        is_right, is_positive = model(batch[0]).argmax(1) == batch[1], batch[0][:, 1] > -0.5
        return {
            "accuracy": is_right.sum().item() / len(is_right),
            "of_some": is_right[is_positive].float().mean().item(),
            "errors": (~is_right).sum(),
        }

    model = network().eval()
    fit(run, steps=3, **BY_F1 | {"metric_fn": metric_fn, "score_fn": None}).load_into(model)
    for name, expected in metric_fn(model, default_collate(SORTED_BY_CLASS)).items():
        assert log_lines(run)[-1][f"val/{name}"] == pytest.approx(float(expected))


def test_a_long_run_validates_twenty_times(run):
    fit(run, steps=600, validation=SORTED_BY_CLASS)
    assert [line["step"] for line in log_lines(run) if "val/loss" in line] == list(range(30, 601, 30))


def test_another_score_may_not_pick_the_best_after_a_resume(run):
    fit(run, **BY_F1)
    with pytest.raises(ps.UserError, match="the score that picks the best"):
        fit(run, steps=20, **BY_F1 | {"score_fn": lambda outputs: {"other": 2.0, "f1": f1(**outputs)}})


def test_a_ratio_that_is_guarded_against_a_count_of_0_is_no_nan(run):
    def metric_fn(model, batch):
        predicted = model(batch[0])[:, 0] > 100
        return {"precision": (predicted * batch[1]).sum() / predicted.sum().clamp(min=1)}

    fit(run, **BY_F1 | {"metric_fn": metric_fn, "score_fn": None})
    assert results(run)["fit"]["best"]["scores"] == {"precision": 0.0}
