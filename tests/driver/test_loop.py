import signal
from dataclasses import replace
from unittest import mock

import pytest
import torch

from purestep import past_step, tree_digest
from purestep.driver.job import build_job
from purestep.driver.loop import run_steps
from purestep.driver.run import open_run
from purestep.driver.stage_state import build_first_state
from purestep.runtime.signals import Signals
from tests.commands import bind, log_lines, results
from tests.support import TOY, cli


@pytest.fixture
def toy(unbroken):
    """The toy's run, and a new job for its stage."""
    run = open_run(unbroken)
    return run, build_job(run, run.stages()[0])


def test_each_step_gives_one_result_with_its_scores_fed_back(toy, unbroken):
    run, job = toy
    steps = list(run_steps(job, build_first_state(run, job), 8, donate=False))
    assert [step.batch.step for step in steps] == list(range(1, 9))
    assert [step.batch.step for step in steps if step.validation] == [4, 8]
    assert steps[3].state.extras["last_loss"] == steps[3].validation.scores["loss"]
    assert tree_digest(steps[-1].state) == results(unbroken)["fit"]["state_digest"]


@pytest.mark.parametrize("fault", ["a signal", "no finite score"])
def test_a_failed_validation_is_not_fed_back_and_ends_the_loop(fault, toy):
    run, job = toy
    signals = Signals()
    if fault == "a signal":
        signals.received = signal.SIGTERM
    else:
        job = replace(job, validation=replace(job.validation, score=lambda records: {"loss": torch.nan}))
    *_, last = run_steps(job, build_first_state(run, job), 8, signals=signals)
    assert (last.batch.step, last.validation.has_failed, last.state.extras["last_loss"]) == (4, True, 0)


def test_a_step_whose_validation_has_crashed_can_be_taken_again(run, unbroken):
    crash_at_step_4 = mock.patch("purestep.driver.loop.validate", side_effect=MemoryError)
    with crash_at_step_4, pytest.raises(MemoryError):
        cli(TOY, *bind("LOG_EVERY=100"), f"--workdir={run}")
    assert log_lines(run, "fingerprints.jsonl") == log_lines(unbroken, "fingerprints.jsonl")[:4]
    assert past_step(run, 4).state.step == 3
