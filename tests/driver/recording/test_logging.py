import json
import time
from unittest import mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import purestep as ps
from purestep.driver.run import open_run
from tests import shrunken
from tests.commands import bind, log_lines, results
from tests.support import TOY, cli, job_at, refused


def test_tensorboard_holds_the_configuration_as_text(run):
    cli(TOY, f"--workdir={run}", *bind("Stage.name='a_b_'", "Stage.frozen=['0.*', '1.*']"), "--stop_after=3")
    (event,) = EventAccumulator(str(run / "tensorboard/a_b_")).Reload().Tensors("config/text_summary")
    text = event.tensor_proto.string_val[0].decode()
    assert text.startswith("<pre>") and text.endswith("</pre>")
    assert "\nStage.frozen = [&#x27;0.*&#x27;, &#x27;1.*&#x27;]\n" in text
    assert "\nExperiment.seed = 0\n" in text


@pytest.mark.parametrize("name", ["vqa", "scst"])
def test_a_validation_batch_at_each_log_line_changes_nothing_else(name, tmp_path):
    flags = [*shrunken.arguments(name, tmp_path), *bind("LOG_EVERY=1", "Stage.eval_batch_size=2")]
    cli(*flags, f"--workdir={tmp_path / 'plain'}")
    cli(*flags, *bind("Stage.log_val_batch=True"), f"--workdir={tmp_path / 'run'}")
    assert results(tmp_path / "run") == results(tmp_path / "plain")
    lines = log_lines(tmp_path / "run")
    assert all("val_batch/loss" in line for line in lines)
    others = [{key: x for key, x in line.items() if not key.startswith("val_batch/")} for line in lines]
    assert others == log_lines(tmp_path / "plain")

    run = open_run(tmp_path / "run")
    job, state = job_at(run, run.stages()[0], 1)
    records, stride = job.evaluate(job.validation, state).records, -(-job.validation.size // 2)
    losses = [job.validation.score(records[start::stride])["loss"] for start in range(stride)]
    assert len(set(losses)) > 1 and pytest.approx(lines[0]["val_batch/loss"], rel=1e-5) in losses


def test_a_task_that_scores_only_whole_splits_refuses_a_validation_batch(run):
    assert "scores whole splits" in refused(TOY, f"--workdir={run}", *bind("Stage.log_val_batch=True"))


def test_logged_values_average_the_steps_since_the_last_line(unbroken):
    losses = [float.fromhex(line["loss"]) for line in log_lines(unbroken, "fingerprints.jsonl")]
    expected = {3: sum(losses[:3]) / 3, 4: losses[3], 6: sum(losses[4:6]) / 2, 8: sum(losses[6:]) / 2}
    assert {line["step"]: line["loss"] for line in log_lines(unbroken)} == pytest.approx(expected)


def test_a_validation_does_not_count_in_the_speed(run):
    def score_fn(outputs):
        clock_offsets.append(1000.0)
        return {"loss": 0.0}

    clock_offsets = []
    clock = time.perf_counter
    rows = list(torch.ones(4, 2))
    with mock.patch("time.perf_counter", lambda: clock() + sum(clock_offsets)):
        ps.fit(
            torch.nn.Linear(2, 1), lambda model, x: model(x).mean(), ps.adam(0.1), rows, workdir=run,
            steps=2, batch_size=2, validation=rows, eval_every=1,
            metric_fn=lambda model, x: {"y": model(x)}, score_fn=score_fn, maximize=False,
        )  # fmt: skip
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert len(lines) == 2 and all(line["examples_per_second"] > 2 / 1000 for line in lines)
