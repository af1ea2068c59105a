"""Memory is planned: a lack of it shows at launch and names the setting, and nothing is held twice."""

import gc
import json
import shutil

import pytest
import torch
import torch.nn.functional as F

import purestep as ps
from purestep.driver.run import open_run
from purestep.store.run_folder import RunFolder
from purestep.testing import assert_trees_equal
from scripts.gpu_checks import memory
from tests import conversations, shrunken, tiny_vlms
from tests.commands import bind, results
from tests.fake_gpu import pretend_gpu
from tests.plain_loop import weights_of
from tests.support import cli, refused

WIDTH = 256
WEIGHTS = memory.body_bytes(WIDTH)


def refusal_at_launch(capacity, flags, run):
    with pretend_gpu(capacity):
        message = refused(*flags, f"--workdir={run}")
    assert not RunFolder(run).has_trained()
    return message


def test_weights_that_do_not_fit_are_named(tmp_path, run):
    message = refusal_at_launch(WEIGHTS // 2, memory.write_gin(tmp_path, WIDTH), run)
    assert "the weights of stage second" in message and "Stage.lora" in message


@pytest.mark.parametrize("stage", ["first", "second"])
def test_an_optimizer_that_does_not_fit_is_named_before_any_stage_trains(stage, tmp_path, run):
    flags = [*memory.write_gin(tmp_path, WIDTH), *bind(f"{stage}/Stage.frozen=[]")]
    assert f"the optimizer of stage {stage}" in refusal_at_launch(2 * WEIGHTS, flags, run)


SCST = bind("Data.scenes=(64, 64, 3)", "BATCH_SIZE=4", "SHARDS=1", "STEPS=3", "EVAL_EVERY=3")


@pytest.mark.parametrize(
    ("too_large", "named", "remedy"),
    [
        ("xe/Stage.batch_size=64", "a step of stage xe. Raise SHARDS", "xe/Stage.batch_size=4"),
        ("scst/Stage.batch_size=64", "a step of stage scst. Raise SHARDS", "scst/Stage.batch_size=4"),
        ("xe/Stage.eval_batch_size=64", "64 examples at once. Lower Stage.eval_batch_size", None),
        ("scst/Stage.eval_batch_size=64", "64 examples at once. Lower Stage.eval_batch_size", None),
    ],
)
def test_each_stage_tries_a_step_and_an_evaluation_batch_at_launch(too_large, named, remedy, tmp_path, run):
    flags = [*shrunken.arguments("scst", tmp_path), *SCST]
    assert named in refusal_at_launch(2_500_000, [*flags, *bind(too_large)], run)
    if remedy:  # The folder takes the mended setting.
        with pretend_gpu(2_500_000):
            cli(*flags, *bind(remedy), f"--workdir={run}", "--stop_after=1")


def test_cached_features_name_their_own_setting(tmp_path, run, monkeypatch):
    monkeypatch.setenv("PURESTEP_CACHE", str(tmp_path / "cache"))
    flags = [*shrunken.arguments("probe", tmp_path), *bind("Data.scenes=(128, 3, 3)")]
    assert "Lower Stage.cache_batch_size" in refusal_at_launch(1_000_000, flags, run)


def test_trying_a_later_stage_leaves_no_findings_of_its_untrained_weights(gpu, tmp_path, run):
    cli(*memory.write_gin(tmp_path, 8), f"--workdir={run}", "--stop_after=1")
    findings = open_run(run).findings
    assert findings["first"].steps and not (findings.get("second") and findings["second"].steps)


@pytest.mark.parametrize(("batch_size", "shards", "expected"), [(6, 2, 12), (100, 1, 256)])
def test_on_a_gpu_evaluation_is_sized_from_training(batch_size, shards, expected, gpu, tmp_path, run):
    sizes = bind(f"BATCH_SIZE={batch_size}", f"SHARDS={shards}")
    flags = [*memory.write_gin(tmp_path, 8), *sizes, f"--workdir={run}"]
    cli(*flags, "--stop_after=1")
    cli(*flags, "--stop_after=1", "--device=cpu")
    assert [stage.eval_batch_size for stage in open_run(run).stages()] == [expected] * 2

    seen, rows = set(), list(torch.randn(300, 8))

    def metric_fn(model, x):
        seen.add(len(x))
        return {"size": ps.Mean(x.sum(), len(x))}

    options = {
        "workdir": tmp_path / "fit",
        "steps": 2,
        "batch_size": batch_size,
        "shards": shards,
        "workers": 0,
    }
    options |= {"validation": rows, "metric_fn": metric_fn, "maximize": True, "eval_every": 1}
    model = memory.build_tall_model(8)
    for device in ("cuda", "cpu"):  # A resume keeps it.
        ps.fit(model, memory.loss, ps.adam(0.1), rows, device=device, stop_after=1, **options)
        assert expected in seen and 100 not in seen


def test_a_whole_state_that_trains_also_resumes_replays_and_is_tested_in_that_memory(tmp_path, run):
    flags = [*memory.write_gin(tmp_path, WIDTH), *bind("Stage.frozen=[]", "CHECKPOINT_EVERY=1")]
    with pretend_gpu() as gpu:
        cli(*flags, f"--workdir={tmp_path / 'straight'}", "--stop_after=1")
        assert 4 * WEIGHTS < gpu.memory.peak < 4.3 * WEIGHTS  # with a gradient and two moments
        cli(*flags, f"--workdir={tmp_path / 'straight'}")
    with pretend_gpu(capacity=4.3 * WEIGHTS):
        cli(*flags, f"--workdir={run}", "--stop_after=3")
        cli(*flags, f"--workdir={run}", "--stop_after=3")
        cli(*flags, f"--workdir={run}")
        assert cli("replay", run, "--all", "--json").json["identical"]
        cli(f"--from={run}", "--stage=second", f"--workdir={tmp_path / 'fork'}", *bind("STEPS=5"))
    assert results(run) == results(tmp_path / "straight")
    assert any(stage["best"]["step"] < stage["step"] for stage in results(run).values())


def test_a_resume_never_writes_into_the_users_model(gpu, run):
    """The run has other frozen weights than the model, which it took from a file."""
    model, other = memory.build_tall_model(8).cuda(), memory.build_tall_model(8)
    torch.save(other.state_dict(), file := run.with_name("other.pt"))
    before = {name: tensor.clone() for name, tensor in weights_of(model).items()}
    options = {"workdir": run, "steps": 3, "batch_size": 2, "frozen": ["body.*"], "workers": 0}
    for further in ({"stop_after": 1}, {}, {"replay": True}):
        rows = list(torch.ones(4, 8))
        state = ps.fit(model, memory.loss, ps.adam(0.1), rows, start_from=str(file), **options, **further)
        assert_trees_equal(state.frozen["body.0.weight"].cpu(), other.body[0].weight.detach())
        assert_trees_equal(weights_of(model), before)


def write_large_vlm(parent):
    """Returns its folder, the model, and its bytes."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    folder = shutil.copytree(tiny_vlms.shared("smolvlm"), parent / "model")
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"] |= {"num_hidden_layers": 8, "hidden_size": 256, "intermediate_size": 1024}
    (folder / "config.json").write_text(json.dumps(config))
    model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))
    model.save_pretrained(folder)
    return folder, model, sum(param.nbytes for param in model.parameters())


@pytest.mark.parametrize("cache_features", [False, True])
def test_a_pretrained_model_is_on_the_device_once(cache_features, tmp_path, run, monkeypatch):
    folder, _, size = write_large_vlm(tmp_path)
    flags = [
        *shrunken.arguments("vlm_photos", tmp_path),
        *bind(
            f"Pretrained.name='{folder}'", "STEPS=2", "BATCH_SIZE=2", f"Vlm.cache_features={cache_features}"
        ),
    ]
    with pretend_gpu():
        memory.assert_weights_once(lambda: cli(*flags, f"--workdir={run}", "--stop_after=3"), size)
        monkeypatch.setenv("PURESTEP_CACHE", str(tmp_path / "empty_cache"))
        memory.assert_weights_once(lambda: cli("evaluate", run), size)


def test_a_loss_that_depends_on_the_shards_is_refused_also_where_two_of_them_do_not_fit():
    def contrastive(model, x):
        features = (model(x)[:, None] * x.new_ones(10_000, 1)).tanh().mean(1)
        return F.cross_entropy(features @ features.T, torch.arange(len(x), device=x.device))

    def take_step(**options):
        model, optimizer = torch.nn.Linear(3, 4).cuda(), ps.sgd(0.1, 0.9)
        step = ps.make_train_step(model, contrastive, optimizer, shards=2, **options)
        step(ps.init_state(model, optimizer), torch.randn(16, 3).cuda())

    with pretend_gpu() as gpu:
        take_step(loss_per_shard=True)
    with (
        pretend_gpu(capacity=1.2 * gpu.memory.peak),
        pytest.raises(ps.UserError, match="how the batch is cut"),
    ):
        take_step()


@pytest.mark.parametrize("writes_in", ["a late step", "validation"])
def test_a_refused_write_to_a_frozen_weight_leaves_the_users_model_as_it_was(writes_in, gpu, run):
    def loss_fn(model, x):
        if (model.training and x.max() > 4) if writes_in == "a late step" else not model.training:
            model.body[0].weight.data.mul_(0.9)
        return memory.loss(model, x)

    model, rows = memory.build_tall_model(8).cuda(), [torch.full((8,), float(row)) for row in range(8)]
    before = {name: tensor.clone() for name, tensor in weights_of(model).items()}
    options = {"steps": 4, "batch_size": 2, "shuffle": False, "frozen": ["body.*"], "workers": 0}
    with pytest.raises(RuntimeError, match="overwrites a weight"):
        ps.fit(model, loss_fn, ps.adam(0.1), rows, validation=rows[:2], workdir=run, **options)
    assert_trees_equal(weights_of(model), before)


def test_a_transposed_frozen_weight_resumes_with_the_same_bits(gpu, tmp_path):
    def fit(name, **options):
        torch.manual_seed(0)
        model, rows = memory.build_tall_model(64), list(torch.randn(8, 64))
        model.body[0].weight.data = torch.linalg.qr(torch.randn(64, 64))[0]
        options |= {"steps": 4, "batch_size": 2, "frozen": ["body.*"], "workers": 0}
        return ps.fit(model.cuda(), memory.loss, ps.adam(0.1), rows, workdir=tmp_path / name, **options)

    straight = fit("straight")
    assert straight.frozen["body.0.weight"].is_contiguous()
    fit("resumed", stop_after=2)
    assert_trees_equal(fit("resumed"), straight)


def count_copies(model, run, optimizer=None, **options):
    """Returns the peak of `fit` with a stop, a resume and an early best, in units of the model's bytes."""
    rows, size = list(torch.randn(8, WIDTH)), sum(param.nbytes for param in model.parameters())
    options |= {"steps": 4, "batch_size": 2, "workers": 0, "eval_every": 2, "validation": rows, "seed": 0}
    with pretend_gpu() as gpu:
        for stop_after in (1, None):
            ps.fit(
                model,
                memory.loss,
                optimizer or ps.adam(1e-3),
                rows,
                workdir=run,
                stop_after=stop_after,
                **options,
            )
    return gpu.memory.peak / size


@pytest.mark.parametrize(
    ("optimizer", "options", "copies"),
    [
        (None, {"average": ps.Ema(start=3)}, 5),
        (None, {"average": ps.Swa(start=2, every=1, refresh_batches=2)}, 5),
        (ps.chain([ps.adam(1e-3), ps.lookahead(2)]), {}, 5),
        (ps.from_torch(torch.optim.AdamW), {}, 7),  # In its first step torch makes moments of its own.
    ],
    ids=["EMA", "SWA", "Lookahead", "from_torch"],
)
def test_a_copy_of_the_weights_costs_no_more_than_that(optimizer, options, copies, run):
    """Adam alone has the weights, a gradient and two moments."""
    model = memory.build_tall_model(WIDTH)
    model.body.append(torch.nn.BatchNorm1d(WIDTH))
    assert count_copies(model, run, optimizer, **options) < copies + 0.4


def test_one_large_frozen_tensor_is_not_held_twice_on_a_resume(run):
    model = torch.nn.ModuleDict({"body": torch.nn.Linear(WIDTH, 4096), "head": torch.nn.Linear(4096, 1)})
    assert count_copies(model, run, frozen=["body.*"]) < 1.3


def test_a_short_validation_split_does_not_hide_a_test_batch_that_is_too_large(tmp_path, run):
    sizes = bind("Data.scenes=(64, 2, 64)", "Stage.eval_batch_size=64")
    assert "64 examples at once" in refusal_at_launch(
        2_500_000, [*shrunken.arguments("scst", tmp_path), *SCST, *sizes], run
    )


def test_a_dropped_step_frees_its_graphs_without_the_garbage_collector(gpu):
    model, optimizer = memory.build_tall_model(8).cuda(), ps.sgd(0.1, 0.9)
    state, before = ps.init_state(model, optimizer), gpu.memory.alive
    gc.disable()
    try:
        step = ps.make_train_step(model, memory.loss, optimizer, cuda_graphs=True)
        step.donating(state, torch.ones(2, 8).cuda())
        with_graph = gpu.memory.alive
        del step
        assert gpu.graphs and gpu.memory.alive - before < (with_graph - before) / 4
    finally:
        gc.enable()


def test_tune_fits_where_the_users_model_in_bf16_does(tmp_path, run):
    folder, model, size = write_large_vlm(tmp_path)
    rows = conversations.write_data(tmp_path / "data")
    with pretend_gpu(capacity=0.8 * size):
        model = type(model).from_pretrained(folder, dtype=torch.bfloat16).cuda()
        digest = ps.tree_digest(weights_of(model))
        settings = [
            "Pretrained.dtype='bf16'",
            "Stage.precision='bf16'",
            "Stage.eval_batch_size=2",
            "Vlm.max_new_tokens=2",
            "WORKERS=0",
        ]
        with pytest.raises(ps.UserError, match=r"bind Pretrained\.dtype"):
            ps.tune(model, rows, workdir=tmp_path / "in_float32", steps=1, batch_size=2)
        assert all(param.is_cuda for param in model.parameters())
        ps.tune(model, rows, workdir=run, steps=1, batch_size=2, bindings=settings)
        assert model.device.type == "cuda" and ps.tree_digest(weights_of(model)) == digest
