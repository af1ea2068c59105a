"""The commands on a run with `Stage.fsdp`, on any number of processes, against a run without it on one."""

import json
import shutil
import subprocess
from typing import NamedTuple

import pytest
import safetensors.torch
import torch
import transformers

from purestep.models.pretrained import lazy_models
from purestep.testing import assert_trees_equal
from tests import conversations, shrunken, tiny_vlms
from tests.commands import bind, command, results
from tests.support import ROOT, assert_same_run, cli, contents, refused

FSDP = bind("Stage.fsdp=True")
_FOUR_SHARDS = bind("SHARDS=4", "BATCH_SIZE=4", "STEPS=4", "EVAL_EVERY=2")


def launch(processes, *commands):
    """Runs the commands one after another on so many processes, and returns what they have printed."""
    lines = [json.dumps(list(map(str, flags))) for flags in commands]
    line = command(*lines, processes=processes, program=[ROOT / "tests/several_commands.py"])
    done = subprocess.run(line, capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout + done.stderr


def write_mixed_data(folder):
    """Conversations with 0, 1 and 2 images, so that some shards have none."""
    rows = conversations.chat_rows()
    splits = [row | {"split": split} for split, count in (("train", 2), ("val", 1)) for row in rows * count]
    for index, row in enumerate(splits):
        row["messages"] = [
            *row["messages"],
            conversations.turn("user", "?"),
            conversations.turn("assistant", str(index)),
        ]
        row["images"] = [conversations.noise(10 * index + i) for i in range(len(row["images"]))]
    return conversations.write_rows(folder, splits).parent


def write_in_bf16(folder):
    """Published weights are stored so, and a full tuning casts each as it is read."""
    shutil.copytree(tiny_vlms.shared("qwen2_5_vl"), folder)
    transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(
        folder
    )
    return folder


class Runs(NamedTuple):
    folder: object
    flags: dict
    printed: str


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each experiment as NAME/plain on one process, and as NAME/moved on 4, then 2, then 1."""
    folder = tmp_path_factory.mktemp("fsdp")
    flags = {
        "vlm": shrunken.arguments("vlm", folder / "vlm"),
        "chat": shrunken.arguments("chat", folder / "chat"),
        "whole": [
            *shrunken.arguments("chat_7b", folder / "whole", write_mixed_data),
            *bind(f"Pretrained.name='{write_in_bf16(folder / 'in_bf16')}'", "VlmCrossEntropy.generate=True"),
        ],
    }
    flags = {name: [*arguments, *_FOUR_SHARDS] for name, arguments in flags.items()}
    for name, arguments in flags.items():
        cli(*arguments, *bind("Stage.fsdp=False"), f"--workdir={folder / name / 'plain'}")

    def train(name, steps):
        return [*flags[name], *FSDP, f"--workdir={folder / name / 'moved'}", f"--stop_after={steps}"]

    launch(4, train("vlm", 5), train("chat", 2), train("whole", 2))
    shutil.copytree(folder / "chat/moved", folder / "chat/flipped")
    (part,) = sorted((folder / "chat/flipped/checkpoints/xe/2/part_1").rglob("d/*"), key=_get_size)[-1:]
    content = bytearray(part.read_bytes())
    content[len(content) // 2] ^= 1
    part.write_bytes(content)
    fork = [f"--from={folder / 'chat/plain'}", "--step=0", *FSDP, f"--workdir={folder / 'chat/fork'}"]
    printed = launch(
        2,
        *(train(name, 1) for name in flags),
        ["replay", folder / "vlm/moved", "--all"],
        ["evaluate", folder / "whole/moved", "--step=2", f"--out={folder / 'on_two.json'}"],
        [f"--workdir={folder / 'chat/flipped'}"],
        fork,
    )
    for name in flags:
        cli(*train(name, 100))
    return Runs(folder, flags, printed)


def _get_size(file):
    return file.stat().st_size


@pytest.mark.parametrize("name", ["vlm", "chat", "whole"])
def test_a_run_goes_from_four_processes_to_two_to_one_and_ends_like_an_unsharded_one(runs, name):
    assert_same_run(runs.folder / name / "moved", runs.folder / name / "plain")


def test_the_logged_samples_are_in_the_batchs_order(runs):
    moved, plain = (contents(runs.folder / "vlm" / run / "sampled_texts") for run in ("moved", "plain"))
    assert moved == plain != {}


def test_two_processes_replay_the_steps_of_four_and_one_replays_all(runs):
    assert "Identical. Recomputed 6 step(s)" in runs.printed
    assert cli("replay", runs.folder / "whole/moved", "--all", "--json").json["identical"]


def test_two_processes_evaluate_like_one(runs, tmp_path):
    cli("evaluate", runs.folder / "whole/moved", "--step=2", f"--out={tmp_path / 'on_one.json'}")
    assert (tmp_path / "on_one.json").read_bytes() == (runs.folder / "on_two.json").read_bytes()


def test_a_flipped_bit_in_one_part_is_caught_and_the_run_goes_on_from_before(runs):
    assert "checkpoints/xe/2 is corrupt: part_1/" in runs.printed
    assert_same_run(runs.folder / "chat/flipped", runs.folder / "chat/plain")


def test_an_unsharded_run_forks_into_a_sharded_one(runs):
    fork, plain = (results(runs.folder / "chat" / run)["xe"] for run in ("fork", "plain"))
    assert fork["state_digest"] == plain["state_digest"]


def read_tensors(export):
    return {
        f"{file.parent.relative_to(export)}/{name}": tensor
        for file in export.rglob("*.safetensors")
        for name, tensor in safetensors.torch.load_file(file).items()
    }


@pytest.mark.parametrize(("name", "flags"), [("whole", []), ("chat", []), ("chat", ["--merge"]), ("vlm", [])])
def test_an_export_is_written_file_by_file_with_the_same_tensors(runs, name, flags, tmp_path, monkeypatch):
    monkeypatch.setattr(lazy_models, "_MOST_BYTES_OF_A_FILE", 20_000)
    for run in ("moved", "plain"):
        cli("export", runs.folder / name / run, tmp_path / run, "--step=4", *flags)
    assert_trees_equal(read_tensors(tmp_path / "moved"), read_tensors(tmp_path / "plain"))
    if name == "whole" or flags:
        assert len(list((tmp_path / "moved").glob("model-*.safetensors"))) > 1
        moved, plain = (
            transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / run)
            for run in ("moved", "plain")
        )
        assert_trees_equal(dict(moved.state_dict()), dict(plain.state_dict()))
        for file in ("config.json", "generation_config.json"):
            assert (tmp_path / "moved" / file).read_text() == (tmp_path / "plain" / file).read_text()


@pytest.mark.parametrize(
    ("binding", "cause"),
    [
        ("Stage.compile=True", "Stage.compile"),
        ("Stage.backward='func'", "Stage.backward='func'"),
        ("Stage.cuda_graphs=True", "Stage.cuda_graphs"),
        ("Stage.precision='fp16'", "Stage.precision='fp16'"),
    ],
)
def test_a_setting_that_fsdp_excludes_is_refused_by_name(binding, cause, tmp_path):
    message = refused("--gin_file=experiments/probe.gin", *FSDP, *bind(binding), f"--workdir={tmp_path}")
    assert f"Stage.fsdp doesn't work with {cause}" in message


_SPECIAL = {
    "wgan": bind("Stage.fsdp_units=['generator.*']"),  # The critic has a gradient penalty.
    "wgan_images": bind("Stage.fsdp_units=['generator.*']"),
    "vlm_photos": bind("Vlm.max_new_tokens=24"),  # so that it decodes from merged weights
    "dpo": bind("Data.scenes=(3, 2, 2)"),  # Some shards then have their reference's results, and others not.
}


@pytest.mark.long
@pytest.mark.parametrize("processes", [2, 4])
def test_every_experiment_has_the_bits_of_an_unsharded_run(processes, tmp_path):
    flags = {
        name: [
            *shrunken.arguments(name, tmp_path / name),
            *bind("SHARDS=4", "BATCH_SIZE=8"),
            *_SPECIAL.get(name, []),
        ]
        for name in (
            [*shrunken.EXPERIMENTS, "vlm_bf16"] if processes == 2 else ["scst", *shrunken.PRETRAINED]
        )
    }
    launch(processes, *([*flags[name], *FSDP, f"--workdir={tmp_path / name / 'fsdp'}"] for name in flags))
    for name in flags:
        cli(*flags[name], *bind("Stage.fsdp=False"), f"--workdir={tmp_path / name / 'plain'}")
        assert_same_run(tmp_path / name / "fsdp", tmp_path / name / "plain")


@pytest.mark.long
def test_a_run_that_is_killed_on_four_processes_and_on_two_ends_like_an_unbroken_one():
    line = command("--trials=2", program=["-m", "scripts.kill_sharded_test"])
    assert "All 2 runs ended on the unsharded digest" in subprocess.check_output(line, cwd=ROOT, text=True)
