"""Holds every shipped experiment to the invariants in docs/reproducibility.md."""

import json
import shutil
import subprocess
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from purestep import Mean, init_state, load, past_step
from purestep.config import gin_syntax
from purestep.config.build import build_experiment
from purestep.core.shards import Sharded
from purestep.core.step import choose_step
from purestep.core.transforms import apply_if_
from purestep.core.trees import clone, map_tensors
from purestep.driver.job import build_job
from purestep.driver.run import open_run
from purestep.driver.stage_state import restore_state
from purestep.replay.tracing.culprit import find_unrepeatable_operator
from purestep.replay.tracing.operators import record_operators
from purestep.store.assets import AssetStore
from purestep.testing import assert_pure, assert_trees_equal
from tests import shrunken
from tests.commands import bind, command, log_lines, results
from tests.support import ROOT, assert_same_run, cli, contents, job_at, refused


class Trained(NamedTuple):
    arguments: list
    run: object


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    @cache
    def trained_once(name):
        folder = tmp_path_factory.mktemp(name)
        arguments = shrunken.arguments(name, folder)
        cli(*arguments, f"--workdir={folder / 'run'}")
        return Trained(arguments, folder / "run")

    return trained_once


@pytest.fixture(scope="module", params=list(shrunken.EXPERIMENTS))
def trained_experiment(request, train):
    return train(request.param)


@pytest.fixture(scope="module")
def jobs(trained_experiment):
    """Each stage's job, with its state at step 2."""
    run = open_run(trained_experiment.run)
    return [job_at(run, stage, 2) for stage in run.stages()]


def held_out(job):
    return job.validation or job.evaluation("test")


def test_the_suite_covers_every_experiment():
    assert {file.stem for file in (ROOT / "experiments").glob("*.gin")} == set(shrunken.EXPERIMENTS)


def test_steps_are_pure_and_donating_keeps_the_bits(jobs):
    for job, state in jobs:
        (batch,) = job.batches(range(3, 4))
        step, late = job.training.train_step, state.replace(step=torch.tensor(4))  # past every threshold
        assert_pure(step, late, batch.shards, job.model)
        assert_pure(held_out(job).eval_step, state, held_out(job).batch(range(2)), job.model)
        after, metrics = step(late, batch.shards)
        assert_trees_equal(choose_step(step, donate=True)(clone(late), batch.shards), (after, metrics))
        assert_trees_equal(after.frozen, state.frozen)
        assert any(step(state, batch.shards)[1]["grad_norm"] > 0 for batch in job.batches(range(3, 7)))


TASKS_WITHOUT_IMAGES = ("GappedText", "ExtractiveQa")
IMAGE_INPUTS = ("pixels", "features", "second_features", "prompts")
# These are defined on text alone: VL-BERT's plain passages, and CLIP-Lite's textual term and text prior.
TERMS_OF_TEXT_ALONE = ("loss_text_only", "loss_textual_positive", "loss_textual_negative", "loss_text_prior")


def terms_that_ignore_images(job, state):
    """Each term counts by itself, since one that sees the image would hide another that doesn't."""

    def terms(shards):
        metrics = job.training.train_step(state, Sharded(shards))[1]
        return {
            name: float(x.value() if isinstance(x, Mean) else x)
            for name, x in metrics.items()
            if "loss" in name and name not in TERMS_OF_TEXT_ALONE
        }

    def negative(x):
        if x.dtype == torch.uint8:
            return 255 - x
        return -x if x.is_floating_point() else x

    unmoved = None
    # One batch may give a term nothing to count, or all of its samples the same reward.
    for batch in job.batches(range(3, 7)):
        shards = batch.shards.shards
        before, inputs = terms(shards), [name for name in IMAGE_INPUTS if name in shards[0]]
        assert inputs, f"None of {list(shards[0])} is known as an image."
        same = set()
        for name in inputs:
            after = terms([shard | {name: map_tensors(negative, shard[name])} for shard in shards])
            same |= {(term, name) for term in before if after[term] == before[term]}
        unmoved = same if unmoved is None else unmoved & same
        if not unmoved:
            break
    return unmoved


def test_changing_the_images_changes_every_term_of_the_loss(jobs):
    for job, state in jobs:
        if type(job.stage.task).__name__ not in TASKS_WITHOUT_IMAGES:
            assert terms_that_ignore_images(job, state) == set()


def test_frozen_zero_gains_break_that_law(tmp_path):
    """Its mask attention sees the image, so its whole loss does change."""
    flags = shrunken.arguments("spatial_spatialsense", tmp_path)
    with mock.patch("purestep.tasks.vlbert.model_settings.refuse_frozen_zero_gains"):
        cli(*flags, *bind(shrunken.FROZEN_GAINS), f"--workdir={tmp_path / 'run'}")
        run = open_run(tmp_path / "run")
        assert terms_that_ignore_images(*job_at(run, run.stages()[0], 2)) == {("loss_relation", "pixels")}


# The gradients of these are mathematically zero, so only rounding decides whether they come out as 0.
CANCELLED = (
    # A softmax ignores what is added to all of its scores: over keys, words, regions or gaps.
    "*.key.bias", "*.k_proj.bias", "word_attention.2.bias", "attentions.?.score.bias", "gap_score.bias",
    # Scaling a mask from its least to its greatest value takes any shift out, and so does a BatchNorm.
    "mask_attention.to_mask.bias", "mask_attention.reduce.0.bias", "spatial_branch.*.0.bias",
    # The critic's last bias, strided or not: its loss is the difference between two means of its output.
    "critic.10.bias", "critic.12.bias",
)  # fmt: skip


def test_every_trained_tensor_gets_a_gradient(jobs, monkeypatch):
    """Within the stage's steps, since LoRA's B and VL-BERT's gains start at 0 and hold others back."""
    waiting = set()

    def recording(applied, optimizer, params, grads, *rest):
        waiting.difference_update(name for name, grad in grads.items() if applied and grad.any())
        apply_if_(applied, optimizer, params, grads, *rest)

    monkeypatch.setattr("purestep.core.step.apply_if_", recording)
    for job, template in jobs:
        state = restore_state(job.run, job, 0, template)
        waiting.update(name for name in state.params if not any(fnmatchcase(name, x) for x in CANCELLED))
        assert waiting
        for batch in job.batches(range(1, 7)):
            state, _ = job.training.train_step(state, batch.shards)
            if not waiting:
                break
        assert waiting == set()


@pytest.mark.long
def test_a_trace_keeps_the_bits_and_blames_no_operator(jobs):
    for job, state in jobs:
        (batch,) = job.batches(range(3, 4))
        step = partial(job.training.train_step, state, batch.shards)
        assert_trees_equal(record_operators(step)[0], step())
        assert find_unrepeatable_operator(step, 2) is None


def test_a_run_that_stops_in_each_stage_ends_like_an_unbroken_one(trained_experiment, tmp_path):
    cli(*trained_experiment.arguments, f"--workdir={tmp_path / 'a'}", "--stop_after=2")
    assert [stage["step"] for stage in results(tmp_path / "a").values()] == [2]
    moved, stages = (tmp_path / "a").rename(tmp_path / "b"), len(results(trained_experiment.run))
    cli(f"--workdir={moved}", f"--stop_after={6 * stages - 4}", *bind("WORKERS=2"))
    assert [stage["step"] for stage in results(moved).values()] == [*[6] * (stages - 1), 4]
    cli(*trained_experiment.arguments, f"--workdir={moved}")
    assert_same_run(moved, trained_experiment.run)


def test_the_short_runs_cross_their_thresholds(train):
    rates = [line["lr"] for line in log_lines(train("vqa").run)]
    assert rates[-1] < rates[1]
    before, after = (past_step(train("memes").run, step) for step in (3, 6))
    assert (before.state.controls["average"]["count"], after.state.controls["average"]["count"]) == (0, 2)
    for (train_step, state, batch), is_bce_alone in ((before, True), (after, False)):
        metrics = train_step(state, batch)[1]
        assert (metrics["loss"] == metrics["loss_bce"].value()) == is_bce_alone

    run = open_run(train("clip_lite").run)
    job = build_job(run, run.stages()[0])
    for step in range(6):
        paired = [job.training.batch(step, shard)["example"].tolist() for shard in (0, 1)]
        usual = [
            [visit.example for visit in run.setup(job.stage).sample_examples(step, shard, 10)]
            for shard in (0, 1)
        ]
        assert (paired == usual) == (step < 3)


def test_a_batch_depends_only_on_seed_step_and_position(jobs):
    for job, _ in jobs:
        in_order = [batch.shards for batch in job.batches(range(1, 6))]
        assert_trees_equal(Sharded([job.training.batch(4, shard) for shard in (0, 1)]), in_order[4])
        whole = build_job(replace(job.run, info=replace(job.run.info, shards=1)), job.stage)
        joined = whole.training.batch(4, 0)
        for name in {"example", "pixels", "features"} & joined.keys():
            rows = [row for shard in in_order[4].shards for row in shard[name]]
            for row, padded in zip(rows, joined[name], strict=True):
                assert torch.equal(row, padded[: len(row)] if row.ndim else padded)
        # A policy gradient may keep a batch for several updates, and follow each example with spares.
        task = job.stage.task
        updates = getattr(task, "updates", 1)
        tries = 1 + task.count_replacements() if hasattr(task, "count_replacements") else 1
        batches = (in_order[0], in_order[updates])
        first = torch.cat([shard["example"][::tries] for batch in batches for shard in batch.shards])[:8]
        assert len(set(first.tolist())) == 8


def test_each_example_is_scored_once_at_any_batch_size(jobs):
    job, state = jobs[-1]
    stage = replace(job.stage, precision="fp32")  # Rounding to bf16 would depend on the batch's shape.
    evaluation = replace(job, stage=stage).evaluation("val")
    first, *others = (
        job.run.evaluate(replace(stage, eval_batch_size=size), evaluation, state) for size in (1, 2, 100)
    )
    identities = [next(iter(record.values())) for record in first.records]
    assert len(set(identities)) == len(identities) == evaluation.size > 1
    assert first.scores
    for other in others:
        assert other.scores == pytest.approx(first.scores, abs=1e-6, rel=1e-6)


def test_padding_for_a_gpu_changes_scores_only_by_rounding(jobs):
    job, state = jobs[0]
    scores = []
    for multiple in (None, 8):
        stage = replace(job.stage, precision="fp32", pad_to_multiple=multiple)
        padded = build_job(job.run, stage)
        scores.append(
            job.run.evaluate(
                stage, stage.task.evaluation(job.run.setup(stage), padded.model, "val"), state
            ).scores
        )
    assert scores[1] == pytest.approx(scores[0], abs=1e-6, rel=1e-6)


def test_the_run_folder_alone_replays_every_step(trained_experiment, tmp_path, monkeypatch):
    copy, stages = (
        shutil.copytree(trained_experiment.run, tmp_path / "copy"),
        list(results(trained_experiment.run)),
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("purestep.config.gin_syntax.CONFIG_ROOT", tmp_path / "gone")
    monkeypatch.setenv("PURESTEP_CACHE", str(tmp_path / "empty_cache"))
    replayed = cli("replay", copy, "--all", "--json").json
    assert (replayed["identical"], replayed["steps_recomputed"]) == (True, 6 * len(stages))

    train_step, state, batch = past_step(copy, 5, stage=stages[0])
    assert (
        float(train_step(state, batch)[1]["loss"]).hex() == log_lines(copy, "fingerprints.jsonl")[4]["loss"]
    )
    assert contents(copy) == contents(trained_experiment.run)


def test_a_moved_export_predicts_like_its_run_without_the_data(trained_experiment, jobs, tmp_path):
    task, folder = jobs[-1][0].stage.task, trained_experiment.run.parent
    query = {name: value for name, value in task.example_query if name != "path"}
    inputs = shrunken.new_inputs(task, folder, tmp_path)
    cli("export", trained_experiment.run, tmp_path / "export")
    moved = (tmp_path / "export").rename(tmp_path / "moved")
    if inputs is None:
        assert "only pretrains" in refused("predict", moved, tmp_path)
        return
    expected = load(trained_experiment.run).predict(inputs, **query)
    if "count" in query:
        drawn = contents(inputs)
        shutil.rmtree(inputs)
    hidden = folder.rename(folder.with_name("hidden"))
    try:
        assert load(moved).predict(inputs, **query) == expected != []
    finally:
        hidden.rename(folder)
    assert "count" not in query or contents(inputs) == drawn


def test_two_processes_give_the_same_bits(train, tmp_path, monkeypatch):
    all_trained = {name: train(name) for name in shrunken.EXPERIMENTS}
    monkeypatch.setenv("PURESTEP_CACHE", str(tmp_path / "empty_cache"))
    launches = [
        json.dumps([*experiment.arguments, f"--workdir={tmp_path / name}"])
        for name, experiment in all_trained.items()
    ]
    subprocess.run(
        command(*launches, processes=2, program=[ROOT / "tests/several_commands.py"]), check=True, timeout=400
    )
    for name, experiment in all_trained.items():
        assert_same_run(tmp_path / name, experiment.run)


RESNET_50, RESNET_101 = 23_508_032, 42_500_160  # without their heads


@pytest.mark.parametrize(
    ("name", "part", "parameters"),
    [
        *((name, "backbone", RESNET_50) for name in ("scst_coco", "virtex_coco", "clip_lite_coco")),
        *((name, "backbone", RESNET_50) for name in ("probe_imagenet", "finetune_inaturalist")),
        ("spatial_spatialsense", "backbone", RESNET_101),
        *(
            (name, "bert.encoder", 85_054_464)
            for name in ("vlbert_captions", "vlbert_vqa_v2", "memes_hateful")
        ),
        ("gapped_text_roberta", "encoder.encoder", 85_054_464),
        ("vqa_v2", "lstm", 4 * 1024 * (300 + 1024 + 2)),
        ("wgan_images", "generator.0", 257 * 256 * 12 * 12),
    ],
)
def test_a_recipe_builds_at_full_size(name, part, parameters, train, tmp_path):
    """A new BERT of the base size stands in for each published text encoder."""
    small = open_run(train(name).run)
    recipe = gin_syntax.read([f"experiments/{name}.gin"])
    unnamed = []
    if "Text.name" in recipe.text():
        unnamed.append("Text.name=None")
    if name == "vlbert_vqa_v2":
        unnamed.append("Precomputed.path='regions'")
    experiment, _ = build_experiment(recipe.with_bindings(unnamed))
    assets = AssetStore(tmp_path, small.group, writable=False)
    run = replace(small, experiment=experiment, assets=assets, new_weights=False)
    for stage in experiment.stages:
        with torch.device("meta"):
            model = stage.task.model(run.setup(stage))
        assert run.setup(stage).init_state(model).params
        assert sum(param.numel() for param in model.get_submodule(part).parameters()) == parameters


def test_the_recipe_for_qwen_builds_at_full_size():
    """With the sizes of the published model's language model."""
    from transformers import AutoModelForImageTextToText, Qwen2_5_VLConfig

    sizes = {"hidden_size": 2048, "intermediate_size": 11008, "num_attention_heads": 16}
    published = Qwen2_5_VLConfig(text_config=sizes | {"num_hidden_layers": 36, "num_key_value_heads": 2})
    for stage in build_experiment(gin_syntax.read(["experiments/vlm_coco.gin"]))[0].stages:
        with torch.device("meta"):
            model = AutoModelForImageTextToText.from_config(published, dtype=torch.bfloat16)
            stage.lora.add_to(model)
        params = init_state(model, stage.optimizer, share_frozen=True).params.values()
        assert {param.dtype for param in params} == {torch.float32}
        assert sum(param.numel() for param in params) == 36 * 32 * (2 * 4096 + 2 * 2304 + 3 * 13056)
