"""No tensor of a backbone or a text encoder stays new unnoticed."""

import re

import pytest
import safetensors.torch
import torch

from purestep.store.weights import read_weights
from purestep.tasks.interface import Weights
from tests import formats, shrunken
from tests.commands import bind
from tests.support import cli, first_job, refused


@pytest.fixture(scope="module")
def virtex(tmp_path_factory):
    folder = tmp_path_factory.mktemp("virtex")
    cli(*shrunken.arguments("virtex", folder), f"--workdir={folder / 'run'}", "--stop_after=1")
    return folder / "run"


@pytest.fixture(scope="module")
def clip_lite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clip_lite")
    first_job(shrunken.arguments("clip_lite", folder), folder / "run")
    return folder / "run"


def advised_exclusion(message):
    return bind(re.search(r"Weights\.exclude=\[.*\]", message)[0])


@pytest.mark.parametrize(("name", "setting"), [("probe", "Vision.weights"), ("finetune", "Stage.start_from")])
def test_a_backbone_that_is_loaded_in_part_is_refused_unless_the_rest_is_excluded(
    virtex, name, setting, tmp_path
):
    first = "backbone.net.0.weight"
    stored = {n if n == first else f"other.{n}": x for n, x in read_weights(Weights(str(virtex)))[0].items()}
    torch.save(stored, tmp_path / "part.pt")
    flags = shrunken.arguments(name, tmp_path)
    flags += [*bind(f"{setting}=@Weights()", f"Weights.path='{tmp_path / 'part.pt'}'"), "--stop_after=0"]
    message = refused(*flags, f"--workdir={tmp_path / 'run'}")
    assert "part.pt lacks 21 of the 22 tensors" in message
    cli(*flags, *advised_exclusion(message), f"--workdir={tmp_path / 'run'}")
    rule = "other.backbone.net.->" if setting == "Vision.weights" else "other.->"
    cli(*flags, *bind(f"Weights.rename=['{rule}']"), f"--workdir={tmp_path / 'renamed'}")


def test_a_text_encoder_may_be_missing_only_if_it_is_pretrained(virtex, tmp_path):
    start = bind("Stage.start_from=@Weights()", f"Weights.path='{virtex}'")
    flags = [*shrunken.arguments("clip_lite", tmp_path), *start, "--stop_after=0"]
    message = refused(*flags, f"--workdir={tmp_path / 'run'}")
    assert "Weights.exclude=['text.*']" in message
    cli(*flags, *advised_exclusion(message), f"--workdir={tmp_path / 'run'}")
    named = bind(f"Text.name='{formats.tiny_encoder(tmp_path / 'bert')}'")
    cli(*flags, *named, f"--workdir={tmp_path / 'named'}")


@pytest.mark.parametrize(
    "addition",
    [
        ("Stage.adapters=@Adapters()", "Adapters.after=['text.*.output.dense']"),
        ("Stage.lora=@Lora()", "Lora.modules=['text.*.query']"),
        ("ClipLite.pooling='pooler'",),
    ],
)
def test_adapters_and_poolers_may_be_new(addition, clip_lite, tmp_path):
    flags = shrunken.arguments("clip_lite", tmp_path)
    first_job([*flags, *bind(f"Stage.start_from='{clip_lite}'", *addition)], tmp_path / "run")


@pytest.mark.parametrize(
    ("name", "model", "remedy"),
    [("memes_hateful", "bert", "Text.pretrained=False"), ("scst_photos", "dino", "Vision.weights")],
)
def test_a_published_model_with_other_layer_names_is_refused(name, model, remedy, tmp_path):
    flags = [*shrunken.arguments(name, tmp_path), "--stop_after=0"]
    file = tmp_path / model / "model.safetensors"
    stored = safetensors.torch.load_file(file)

    def save(tensors):
        safetensors.torch.save_file({n: x.clone() for n, x in tensors.items()}, file, {"format": "pt"})

    stored = {n: x.clone() for n, x in stored.items() if not re.search(r"pooler|^cls\.", n)}
    save(stored)
    cli(*flags, f"--workdir={tmp_path / 'without_heads'}")
    save({n.replace("encoder.layer.", "encoder.block."): x for n, x in stored.items()})
    message = refused(*flags, f"--workdir={tmp_path / 'run'}")
    assert all(x in message for x in (str(tmp_path / model), "encoder.layer.0", "encoder.block.0", remedy))
