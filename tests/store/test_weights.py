import fractions
from unittest import mock

import pytest
import safetensors.torch
import torch
import torchvision
from torch import nn

from purestep import past_step
from purestep.store.weights import read_weights
from purestep.tasks.interface import Setup, Weights
from purestep.testing import assert_trees_equal
from tests import shrunken
from tests.commands import bind, results
from tests.support import TOY, cli, first_job, refused, with_weights


@pytest.fixture(scope="module")
def virtex(tmp_path_factory):
    """Its flags, its run, and the best weights."""
    folder = tmp_path_factory.mktemp("virtex")
    flags = shrunken.arguments("virtex", folder)
    cli(*flags, f"--workdir={folder / 'run'}")
    cli("export", folder / "run", folder / "export")
    return flags, folder / "run", safetensors.torch.load_file(folder / "export/model.safetensors")


def part(weights, prefix):
    return {name: tensor for name, tensor in weights.items() if name.startswith(prefix)}


@pytest.mark.parametrize("source", ["run", "export", "export/model.safetensors"])
def test_a_frozen_backbone_comes_from_any_source_and_keeps_its_bits(virtex, source, tmp_path):
    settings = (
        f"Vision.weights='{virtex[1].parent / source}'",
        "Stage.frozen=['backbone.*']",
        "adamw.learning_rate=0.1",
    )
    cli(*shrunken.arguments("finetune", tmp_path), *bind(*settings), f"--workdir={tmp_path / 'run'}")
    cli("export", tmp_path / "run", tmp_path / "out", "--step=6")
    weights = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    assert_trees_equal(part(weights, "backbone."), part(virtex[2], "backbone."))
    assert any("running_mean" in name for name in weights)


def test_a_probe_caches_the_features_of_a_runs_backbone(virtex, tmp_path):
    flags = [*shrunken.arguments("probe", tmp_path), *bind(f"Vision.weights='{virtex[1]}'")]
    features = first_job(flags, tmp_path / "a")[0].validation.batch(range(3))["features"]
    job, state = first_job([*flags, *bind("Vision.cache_features=False")], tmp_path / "b")
    assert_trees_equal(part(state.weights(), "backbone."), part(virtex[2], "backbone."))
    torch.testing.assert_close(
        with_weights(job, state).backbone(job.validation.batch(range(3))["pixels"]), features
    )


def test_renames_and_patterns_choose_and_the_report_tells(virtex, tmp_path):
    stored = {
        f"module.{name.replace('decoder.layers', 'old')}": x.double() if x.is_floating_point() else x
        for name, x in virtex[2].items()
    }
    torch.save({"state_dict": stored, "epoch": 3}, tmp_path / "other.pt")
    start = "Stage.start_from=@Weights()", f"Weights.path='{tmp_path / 'other.pt'}'"
    chosen = (
        "Weights.rename=['old->decoder.layers']",
        "Weights.include=['decoder.layers.*']",
        "Weights.exclude=['*.norm1.*']",
    )
    flags = [*virtex[0], *bind(*start, *chosen)]
    report = cli(*flags, f"--workdir={tmp_path / 'run'}", "--stop_after=0").err
    assert all(text in report for text in ("loaded: 16 tensors (decoder.layers.*)", "left new:", "unused:"))
    for name, tensor in first_job(flags, tmp_path / "run")[1].params.items():
        assert torch.equal(tensor, virtex[2][name]) == (
            name.startswith("decoder.layers.") and ".norm1." not in name
        )


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        ((), "may have another vocabulary"),
        (("Weights.same_vocabulary=True", "Decoder.mlp_width=8"), "(stored [16], needed [8])"),
        (("Weights.rename=['->x.']",), "Nothing in"),
        (("Weights.rename=['encoder.->backbone.']",), "renames nothing"),
        (("Weights.exclude=['decodr.*']",), "matches nothing"),
    ],
)
def test_a_load_that_would_be_wrong_says_what_to_do(virtex, bindings, message, tmp_path):
    start = "Stage.start_from=@Weights()", f"Weights.path='{virtex[1].parent / 'export/model.safetensors'}'"
    assert message in refused(*virtex[0], *bind(*start, *bindings), f"--workdir={tmp_path}")


def test_a_file_of_other_objects_is_not_unpickled(virtex, tmp_path):
    torch.save({"model": virtex[2], "rate": fractions.Fraction(1, 3)}, tmp_path / "objects.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "objects.pt").read_bytes()[:500])
    for name, message in (
        ("objects.pt", "not a file of tensors alone"),
        ("cut.pt", "Can't read"),
        ("none", "doesn't exist"),
    ):
        assert message in refused(
            *virtex[0], *bind(f"Stage.start_from='{tmp_path / name}'"), f"--workdir={tmp_path / 'run'}"
        )


def test_a_captioner_starts_from_bicaptioning_with_its_tokenizer(virtex, tmp_path):
    settings = "Stage.task=@Captioning()", f"Stage.start_from='{virtex[1]}'"
    cli(*virtex[0], *bind(*settings), f"--workdir={tmp_path}", "--stop_after=0")
    ours, theirs = (results(run)["pretrain"]["best"]["scores"] for run in (tmp_path, virtex[1]))
    assert ours["loss"] == theirs["loss_forward"]


def test_virtexs_layout_loads_and_a_resnet_exports_for_torchvision(tmp_path):
    flags = [flag for flag in shrunken.arguments("virtex_coco", tmp_path) if "SmallCnn" not in flag]
    flags += bind(
        "Torchvision.name='resnet18'",
        "sgd.momentum=0.0",
        "chain.transforms=[@sgd()]",
        "Stage.precision='fp32'",
    )
    words = len(first_job(flags, tmp_path / "new")[1].params["decoder.words.weight"])
    resnet, textual = torchvision.models.resnet18(), nn.Module()
    textual.visual_projection, textual.output, textual.embedding = (
        nn.Linear(512, 16),
        nn.Linear(16, words),
        nn.Module(),
    )
    textual.embedding.words, textual.embedding.positions = nn.Embedding(words, 16), nn.Embedding(8, 16)
    textual.embedding.layer_norm = nn.LayerNorm(16)
    textual.transformer = nn.TransformerDecoder(nn.TransformerDecoderLayer(16, 2, 16), 1)
    stored = {
        f"visual.cnn.{name}": x for name, x in resnet.state_dict().items() if not name.startswith("fc.")
    }
    stored |= {
        f"{side}.{name}": x + (side != "textual")
        for side in ("textual", "backward_textual")
        for name, x in textual.state_dict().items()
    }
    torch.save({"model": stored, "iteration": 500_000}, tmp_path / "virtex.pth")

    flags += bind(
        "Stage.start_from=@Weights()",
        f"Weights.path='{tmp_path / 'virtex.pth'}'",
        "Weights.same_vocabulary=True",
    )
    assert "left new" not in cli(*flags, f"--workdir={tmp_path / 'run'}", "--stop_after=0").err
    cli("export", tmp_path / "run", tmp_path / "export")
    weights, layer = (
        safetensors.torch.load_file(tmp_path / "export/model.safetensors"),
        textual.transformer.layers[0],
    )
    assert torch.equal(weights["decoder.words.weight"], textual.embedding.words.weight)
    assert torch.equal(weights["backward.layers.0.linear1.weight"], layer.linear1.weight + 1)
    loaded = torchvision.models.resnet18()
    loaded.load_state_dict(torch.load(tmp_path / "export/backbone.pt"), strict=True)
    assert torch.equal(loaded.layer4[1].conv2.weight, resnet.layer4[1].conv2.weight)


def test_a_probe_on_imagenet_weights_sees_timms_features(hub, tmp_path):
    import timm

    flags = [flag for flag in shrunken.arguments("probe", tmp_path) if "SmallCnn" not in flag]
    flags += bind(
        "Vision.backbone=@Timm()", f"Timm.name='{hub('timm/resnet18.a1_in1k')}'", "Timm.pretrained=True"
    )
    job, _ = first_job(flags, tmp_path / "run")
    pixels = torch.tensor(job.validation.sample(0, {"label": "x"}).pixels).permute(2, 0, 1) / 255
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    expected = network(
        torchvision.transforms.functional.normalize(
            pixels, *map(network.pretrained_cfg.get, ("mean", "std"))
        )[None]
    )
    torch.testing.assert_close(
        job.validation.batch(range(1))["features"].mean(1), expected, atol=1e-4, rtol=1e-4
    )


def test_a_trained_backbone_is_not_silently_swapped_for_a_cached_one(virtex, tmp_path):
    flags = [
        *virtex[0],
        *bind(f"Stage.start_from='{virtex[1]}'", "Vision.cache_features=True", "Vision.augmentation=None"),
    ]
    assert "Bind Vision.weights" in refused(*flags, f"--workdir={tmp_path}")
    cli(*flags, *bind(f"Vision.weights='{virtex[1]}'"), f"--workdir={tmp_path}", "--stop_after=0")
    ours, theirs = (results(run)["pretrain"]["best"]["scores"]["loss"] for run in (tmp_path, virtex[1]))
    assert ours == pytest.approx(theirs)


def test_init_runs_once_and_lookahead_copies_the_loaded_weights(unbroken, run):
    optimizer = "Stage.optimizer=@chain()", "chain.transforms=[@adam(), @lookahead()]"
    flags = [TOY, *bind(*optimizer, f"Stage.start_from='{unbroken}'"), f"--workdir={run}"]
    with mock.patch.object(Setup, "init_state", autospec=True, side_effect=Setup.init_state) as init_state:
        cli(*flags, "--stop_after=1")
    assert init_state.call_count == 1
    state, (loaded, _) = past_step(run, 1).state, read_weights(Weights(str(unbroken)))
    assert_trees_equal((state.weights(), state.opt_state[1]["slow"]), (loaded, state.params))
