"""Holds every shipped experiment to the laws in docs/reproducibility.md."""

import json
import shutil
import subprocess
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from purestep import past_step
from purestep.core.shards import Sharded
from purestep.core.trees import clone
from purestep.driver.batches import training_batches
from purestep.driver.evaluation import evaluate
from purestep.driver.recompute import state_at
from purestep.driver.run import build_job, open_run
from purestep.testing import assert_pure, assert_trees_equal
from tests import shrunken
from tests.support import ROOT, assert_same_run, bind, cli, command, contents, log_lines, results


class Trained(NamedTuple):
    arguments: list
    run: object


@pytest.fixture(scope="module")
def all_trained(tmp_path_factory):
    trained = {}
    for name in shrunken.EXPERIMENTS:
        folder = tmp_path_factory.mktemp(name)
        trained[name] = Trained(shrunken.arguments(name, folder), folder / "run")
        cli(*trained[name].arguments, f"--workdir={folder / 'run'}")
    return trained


@pytest.fixture(params=list(shrunken.EXPERIMENTS))
def trained(request, all_trained):
    return all_trained[request.param]


def jobs(trained):
    run = open_run(trained.run)
    return [build_job(run, stage) for stage in run.stages()]


def test_the_suite_covers_every_experiment():
    assert {file.stem for file in (ROOT / "experiments").glob("*.gin")} == set(shrunken.EXPERIMENTS)


def test_steps_are_pure_and_donating_keeps_the_bits(trained):
    for job, template in jobs(trained):
        state = state_at(job, template, 2)
        (batch,) = training_batches(job, range(3, 4))
        step = job.training.train_step
        assert_pure(step, state, batch.shards, job.model)
        assert_pure(job.validation.eval_step, state, job.validation.batch(range(2)), job.model)
        assert_trees_equal(step.donating(clone(state), batch.shards), step(state, batch.shards))
        assert step(state, batch.shards)[1]["grad_norm"] > 0


def test_a_run_that_stops_in_each_stage_ends_like_an_unbroken_one(trained, tmp_path):
    cli(*trained.arguments, f"--workdir={tmp_path / 'a'}", "--stop_after=2")
    assert [stage["step"] for stage in results(tmp_path / "a").values()] == [2]
    moved = (tmp_path / "a").rename(tmp_path / "b")
    cli(f"--workdir={moved}", "--stop_after=8", *bind("WORKERS=2"))
    assert [stage["step"] for stage in results(moved).values()] == [6, 4]
    cli(*trained.arguments, f"--workdir={moved}")
    assert_same_run(moved, trained.run)


def test_a_batch_depends_only_on_seed_step_and_position(trained):
    for job, _ in jobs(trained):
        in_order = [batch.shards for batch in training_batches(job, range(1, 6))]
        assert_trees_equal(Sharded([job.training.batch(4, shard) for shard in (0, 1)]), in_order[4])
        whole, _ = build_job(replace(job.run, info=replace(job.run.info, shards=1)), job.stage)
        for name in {"example", "pixels", "features"} & in_order[4].shards[0].keys():
            assert torch.equal(
                whole.training.batch(4, 0)[name], torch.cat([shard[name] for shard in in_order[4].shards])
            )
        epoch = torch.cat([shard["example"] for batch in in_order for shard in batch.shards])[:10]
        assert sorted(epoch.tolist()) == list(range(10))


def test_each_example_is_scored_once_at_any_batch_size(trained):
    job, template = jobs(trained)[-1]
    stage = replace(job.stage, precision="fp32")  # Rounding to bf16 would depend on the batch's shape.
    evaluation, state = replace(job, stage=stage).evaluation("val"), state_at(job, template, 6)
    first, *others = (
        evaluate(job.run, replace(stage, eval_batch_size=size), evaluation, state) for size in (1, 2, 100)
    )
    assert len({record["image_id"] for record in first.records}) == len(first.records) == 3
    for other in others:
        assert other.scores == pytest.approx(first.scores, abs=1e-6)


def test_the_run_folder_alone_replays_every_step(trained, tmp_path, monkeypatch):
    copy = shutil.copytree(trained.run, tmp_path / "copy")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("purestep.driver.gin_syntax.CONFIG_ROOT", tmp_path / "gone")
    monkeypatch.setenv("PURESTEP_CACHE", str(tmp_path / "empty_cache"))
    replayed = cli("replay", copy, "--all", "--json").json
    assert (replayed["identical"], replayed["steps_recomputed"]) == (True, 12)

    train_step, state, batch = past_step(copy, 5, stage="xe")
    assert (
        float(train_step(state, batch)[1]["loss"]).hex() == log_lines(copy, "fingerprints.jsonl")[4]["loss"]
    )
    assert contents(copy) == contents(trained.run)


def test_two_processes_give_the_same_bits(all_trained, tmp_path, monkeypatch):
    monkeypatch.setenv("PURESTEP_CACHE", str(tmp_path / "empty_cache"))
    launches = [
        json.dumps([*each.arguments, f"--workdir={tmp_path / name}"]) for name, each in all_trained.items()
    ]
    subprocess.run(
        command(*launches, processes=2, program=[ROOT / "tests/several_commands.py"]), check=True, timeout=400
    )
    for name, each in all_trained.items():
        assert_same_run(tmp_path / name, each.run)


@pytest.mark.parametrize("name", ["scst_coco"])
def test_a_recipe_builds_at_full_size(name):
    from purestep.driver import config, gin_syntax
    from purestep.models.decoder import TextDecoder

    experiment, _ = config.build(gin_syntax.read([f"experiments/{name}.gin"]))
    for stage in experiment.stages:
        captioner = stage.task.captioner
        with torch.device("meta"):
            backbone = captioner.vision.backbone.build(captioner.vision.backbone.describe(), 224)
            decoder = TextDecoder(
                captioner.decoder, backbone.feature_width(224), captioner.vocabulary_size, 30
            )
        params = dict(torch.nn.ModuleDict({"backbone": backbone, "decoder": decoder}).named_parameters())
        stage.optimizer.init(params)
        assert (
            sum(param.numel() for param in backbone.parameters()) == 23_508_032
        )  # ResNet-50 without its head
