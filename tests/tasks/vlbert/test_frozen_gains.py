"""With both visual gains frozen at 0, VL-BERT can't see an image."""

import pytest
import safetensors.torch
import torch

from tests import shrunken
from tests.commands import bind, results
from tests.support import cli, first_job, refused

FROZEN = "Stage.frozen=['text_norm.*', 'region_norm.*']"


@pytest.mark.parametrize(
    "name", ["vlbert_captions", "vlbert_vqa_v2", "spatial_spatialsense", "memes_hateful"]
)
def test_every_task_refuses_them_and_the_mended_command_runs(name, tmp_path):
    flags = [*shrunken.arguments(name, tmp_path), f"--workdir={tmp_path / 'run'}", "--stop_after=1"]
    for _ in range(2):  # What the first attempt leaves behind is no stored run.
        message = refused(*flags, *bind(FROZEN))
        assert "ignores the images" in message and "Take them out of Stage.frozen" in message
    cli(*flags)


def test_lora_is_named_where_it_froze_them(tmp_path):
    lora = bind("Stage.lora=@Lora()", "Lora.modules=['*.query']")
    flags = [*shrunken.arguments("memes_hateful", tmp_path), f"--workdir={tmp_path / 'run'}"]
    assert "Add them to Lora.also_train" in refused(*flags, *lora)
    cli(*flags, *lora, *bind("Lora.also_train=['text_norm.weight', 'region_norm.weight']"), "--stop_after=1")


@pytest.mark.parametrize(
    "bindings", [(FROZEN, "VlBert.visual_gain=0.5"), ("Stage.frozen=['text_norm.*']",)], ids=["open", "one"]
)
def test_one_way_in_is_enough(bindings, tmp_path):
    _, state = first_job([*shrunken.arguments("memes_hateful", tmp_path), *bind(*bindings)], tmp_path / "run")
    assert "text_norm.weight" in state.frozen


def test_it_is_the_loaded_gains_that_count(tmp_path):
    flags = [*shrunken.arguments("memes_hateful", tmp_path), *bind(FROZEN)]

    def starting_from(name, tensors):
        safetensors.torch.save_file(tensors, file := tmp_path / f"{name}.safetensors")
        return [*flags, *bind(f"Stage.start_from='{file}'"), f"--workdir={tmp_path / name}"]

    zeros = {f"{norm}.weight": torch.zeros(16) for norm in ("text_norm", "region_norm")}
    cause = "Stage.start_from leaves them at 0"
    assert cause in refused(*starting_from("zeros", zeros), *bind("VlBert.visual_gain=1.0"))
    assert cause in refused(*starting_from("absent", {"transform.dense.bias": torch.ones(16)}))
    trained = starting_from("trained", {name: gain + 0.1 for name, gain in zeros.items()})
    for ran in (cli(*trained, "--stop_after=2"), cli(*trained)):
        assert "ignores the images" not in ran.err
    assert results(tmp_path / "trained")["memes"]["step"] == 6
