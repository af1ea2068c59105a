"""Frozen weights are stored once for a run, and LoRA works for any model."""

import json
import shutil

import pytest
import torch

import purestep as ps
from purestep.driver.run import open_run
from purestep.store.checkpoint_format import read_checkpoint
from purestep.testing import assert_pure, assert_trees_equal
from tests import shrunken
from tests.commands import bind, results
from tests.support import TOY, assert_same_run, cli, job_at, refused

LORA = bind("Stage.lora=@Lora()", "Lora.modules=['0']", "Lora.rank=2", "Lora.also_train=['4.*']")


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("adapted") / "run"
    cli(TOY, *LORA, f"--workdir={run}")
    return run


def test_checkpoints_share_the_frozen_weights_and_the_digest_covers_them(lora_run):
    (shared,) = (lora_run / "frozen_weights").iterdir()
    run = open_run(lora_run)
    _, state = job_at(run, run.stages()[0], 8)
    assert {name.split(".")[1] for name in state.params} == {"lora_A", "lora_B", "weight", "bias"}
    assert read_checkpoint(shared)[0].keys() == {f"frozen/{name}" for name in state.frozen}
    stored = [file.read_text() for file in lora_run.glob("checkpoints/fit/*/state/_METADATA")]
    assert len(stored) > 2 and all("params/" in text and "frozen/" not in text for text in stored)
    assert results(lora_run)["fit"]["state_digest"] == ps.tree_digest(state)
    assert_trees_equal(ps.restore(state, lora_run / "checkpoints/fit/8"), state)


def test_a_link_to_a_checkpoint_finds_the_frozen_weights(lora_run, tmp_path):
    run = open_run(lora_run)
    _, state = job_at(run, run.stages()[0], 8)
    (tmp_path / "best").symlink_to(lora_run / "checkpoints/fit/8")
    assert_trees_equal(ps.restore(state, tmp_path / "best"), state)


def test_a_run_without_frozen_weights_stores_none(unbroken):
    manifest = json.loads((unbroken / "checkpoints/fit/8/manifest.json").read_text())
    assert not manifest.get("shared")
    assert not (unbroken / "frozen_weights").exists()


def flip_a_byte(folder):
    file = max((file for file in folder.rglob("d/*") if file.is_file()), key=lambda file: file.stat().st_size)
    file.write_bytes(bytes([file.read_bytes()[0] ^ 1]) + file.read_bytes()[1:])


@pytest.mark.parametrize("damage", [flip_a_byte, shutil.rmtree])
def test_corrupt_frozen_weights_are_named_and_a_resume_rebuilds_them(damage, lora_run, run):
    cli(TOY, *LORA, f"--workdir={run}", "--stop_after=5")
    damage(run / "frozen_weights")
    for command in ("evaluate", "replay"):
        assert "frozen_weights" in refused(command, run)
    assert "Rebuilding them" in cli(f"--workdir={run}").err
    assert not list(run.rglob("*.damaged"))
    assert_same_run(run, lora_run)


def test_frozen_weights_that_cannot_be_rebuilt_cost_no_checkpoint(unbroken, run, tmp_path):
    source = shutil.copytree(unbroken, tmp_path / "source")
    cli(TOY, *LORA, *bind(f"Stage.start_from='{source}'"), f"--workdir={run}", "--stop_after=3")
    kept = (run / "frozen_weights").rename(tmp_path / "kept")
    shutil.rmtree(source)
    cli(TOY, *bind("SEED=1"), f"--workdir={source}")
    assert "was started from other files" in refused(f"--workdir={run}")
    shutil.rmtree(source)
    assert str(source) in refused(f"--workdir={run}")
    shutil.copytree(kept, run / "frozen_weights", dirs_exist_ok=True)
    assert "at step 3" in cli(f"--workdir={run}").err


def test_a_stage_with_lora_starts_as_the_stage_before_has_ended(run, tmp_path):
    lora = bind("scst/Stage.lora=@Lora()", "Lora.modules=['decoder.*.linear?']", "Scst.samples=20")
    cli(*shrunken.arguments("scst", tmp_path), *lora, f"--workdir={run}")
    first = cli("evaluate", run, "--split=val", "--stage=scst", "--step=0", "--json").json["scores"]
    assert first == pytest.approx(results(run)["xe"]["best"]["scores"], rel=1e-6)
    assert "--merge is for pretrained models" in refused("export", run, tmp_path / "export", "--merge")


def test_lora_in_the_library_has_the_gradient_of_pefts_own_model():
    from peft import LoraConfig, get_peft_model

    def model():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.Flatten(), torch.nn.Linear(8, 3))

    ours, x = model(), torch.randn(4, 1, 4, 4)
    ps.Lora(["0", "2"], rank=2, alpha=6).add_to(ours)
    theirs = get_peft_model(model(), LoraConfig(r=2, lora_alpha=6, target_modules=["0", "2"]))
    theirs.base_model.model.load_state_dict(ours.state_dict())
    optimizer, reference = ps.sgd(0.1, momentum=0), torch.optim.SGD(theirs.parameters(), 0.1)
    step = ps.make_train_step(ours, lambda model, x: model(x).square().mean(), optimizer)
    state = ps.init_state(ours, optimizer, share_frozen=True)
    assert state.frozen["2.base_layer.weight"].data_ptr() == ours[2].base_layer.weight.data_ptr()
    for _ in range(3):
        state, _ = step(state, x)
        reference.zero_grad()
        theirs(x).square().mean().backward()
        reference.step()
    trained = {
        name: param for name, param in theirs.base_model.model.named_parameters() if param.requires_grad
    }
    torch.testing.assert_close(state.params, trained)
    assert_pure(step, state, x, ours)
