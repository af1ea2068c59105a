import io
import re

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from purestep.driver.run import open_run
from purestep.utils.progress import Progress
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


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_at_80_columns_the_bar_stays_and_no_number_is_cut(monkeypatch, caplog):
    caplog.set_level("INFO", "purestep")
    monkeypatch.setattr("sys.stderr", Terminal())
    monkeypatch.setattr("tqdm.std._screen_shape_wrapper", lambda: lambda file: (79, 24))
    with Progress("scst", 600, "steps") as progress:
        progress.advance(300)
        progress.report("  ".join(f"{name} 0.1234" for name in ("reward", "loss", "entropy", "baseline")))
        line = str(progress._bar)
    assert len(line) < 80
    assert re.fullmatch(r"scst 300/600 \|\S{4} {4}\| .* left(, \w+ 0\.1234)+ *", line) and "reward" in line
