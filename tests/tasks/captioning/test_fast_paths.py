"""Compiling, padding and recomputing keep the invariants, and the results."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from purestep import UserError, past_step
from purestep.driver.job import build_job
from purestep.driver.launch import launch
from purestep.driver.request import Request
from purestep.driver.stage_state import build_first_state
from purestep.runtime.process_group import single_process_group
from purestep.testing import assert_pure, assert_trees_equal
from tests import shrunken
from tests.commands import bind, log_lines
from tests.support import cli


def build(folder, stage, *bindings):
    shrinking = [flag.removeprefix("--gin_bindings=") for flag in shrunken.arguments("scst", folder)[1:]]
    with launch(
        Request(["experiments/scst.gin"], [*shrinking, *bindings], workdir=folder), single_process_group()
    ) as run:
        job = build_job(run, run.experiment.stage(stage))
        state = build_first_state(run, job, as_template=True)
    return job, state, [batch.shards for batch in job.batches(range(1, 5))]


@pytest.mark.parametrize(("stage", "precision"), [("xe", "fp32"), ("scst", "fp32"), ("xe", "bf16")])
def test_recomputing_keeps_the_bits(stage, precision, tmp_path):
    common = f"Stage.precision='{precision}'", "Decoder.dropout=0.3", "Captioner.vocabulary_size=300"
    plain, state, batches = build(tmp_path, stage, *common)
    job, _, _ = build(tmp_path, stage, *common, "Stage.recompute=['backbone.net', 'decoder.layers.*']")
    calls = []
    job.training.train_step(state, batches[0])  # The first step also checks the loss.
    job.model.backbone.net[0].register_forward_hook(lambda *_: calls.append(1))
    assert_trees_equal(
        job.training.train_step(state, batches[0]), plain.training.train_step(state, batches[0])
    )
    assert len(calls) == 4  # twice for each of two shards
    assert_pure(job.training.train_step, state, batches[0], job.model)


@pytest.mark.parametrize(("stage", "name"), [("xe", "targets"), ("scst", "references")])
def test_captions_are_padded_to_a_few_lengths_with_the_same_gradient(stage, name, tmp_path):
    common = "Decoder.dropout=0.0", "Captioner.max_length=30"
    plain, state, plain_batches = build(tmp_path, stage, *common)
    job, _, batches = build(tmp_path, stage, *common, "Stage.pad_to_multiple=8")
    lengths = [
        {x[name].shape[2] for batch in batch_list for x in batch.shards}
        for batch_list in (batches, plain_batches)
    ]
    assert lengths[0] == {min(30, length + -length % 8) for length in lengths[1]} != lengths[1]
    torch.testing.assert_close(
        job.training.train_step(state, batches[0])[1], plain.training.train_step(state, plain_batches[0])[1]
    )


def test_a_recompute_pattern_must_match(tmp_path):
    with pytest.raises(UserError, match="matches no module"):
        build(tmp_path, "xe", "Stage.recompute=['encoder']")


@pytest.mark.parametrize("stage", ["xe", "scst"])
def test_the_step_compiles_once_and_stays_pure(stage, tmp_path, monkeypatch):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")  # The whole trace, without a minute of C++.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    common = "Decoder.dropout=0.0", "Captioner.max_length=3"
    plain, state, plain_batches = build(tmp_path, stage, *common)
    job, _, batches = build(tmp_path, stage, *common, "Stage.compile=True")
    for batch, plain_batch in zip(batches, plain_batches, strict=True):
        expected = plain.training.train_step(state, plain_batch)[1]
        state, metrics = job.training.train_step(state, batch)
        torch.testing.assert_close(metrics, expected, rtol=1e-4, atol=1e-6)
    assert_pure(job.training.train_step, state, batches[0], job.model)
    assert counter.frame_count == 1


def test_a_step_with_dropout_compiles_in_bf16(tmp_path, monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    bindings = "Decoder.dropout=0.1", "Captioner.max_length=3", "Stage.precision='bf16'", "Stage.compile=True"
    job, state, batches = build(tmp_path, "xe", *bindings)
    assert_pure(job.training.train_step, state, batches[0], job.model)


@pytest.fixture(scope="module")
def captioner_run(tmp_path_factory):
    """A captioner that has learned enough for its samples to get rewards."""
    folder = tmp_path_factory.mktemp("captioner")
    learning = bind(
        "Experiment.stages=[@xe/Stage()]", "xe/adamw.learning_rate=0.05", "STEPS=20", "EVAL_EVERY=1.0"
    )
    cli(*shrunken.arguments("scst", folder), *learning, f"--workdir={folder / 'run'}")
    return folder / "run"


@pytest.mark.parametrize("bindings", [[], ["Scst.rewards=[@cider_d]"]], ids=["one pass", "two passes"])
def test_a_past_step_gives_the_sampled_texts_whose_rewards_it_logged(bindings, captioner_run, tmp_path):
    scst_alone = (
        "Experiment.stages=[@scst/Stage()]",
        f"Weights.path='{captioner_run}'",
        "Weights.stage='xe'",
    )
    settings = bind(*scst_alone, "STEPS=2", "LOG_EVERY=1", *bindings)
    cli(*shrunken.arguments("scst", tmp_path), *settings, f"--workdir={tmp_path / 'run'}")
    past = past_step(tmp_path / "run", 2)
    assert [group["example"] for group in past.samples] == past.examples
    drawn = [completion for group in past.samples for completion in group["completions"]]
    (logged,) = (line for line in log_lines(tmp_path / "run") if (line["stage"], line["step"]) == ("scst", 2))
    assert logged["reward"] > 0 and len({completion["text"] for completion in drawn}) > 1
    assert sum(completion["reward"] for completion in drawn) / len(drawn) == pytest.approx(logged["reward"])
