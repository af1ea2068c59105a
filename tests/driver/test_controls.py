import json
import subprocess

import pytest
import safetensors.torch
import torch

from purestep import past_step
from purestep.store.checkpoints import Checkpoints
from purestep.store.run_folder import RunFolder
from tests import shrunken
from tests.commands import bind, command, log_lines, results
from tests.support import TOY, assert_same_run, cli, refused

# So large a rate makes the validation loss jump about.
STOPPING = [
    TOY,
    *bind(
        "STEPS=60",
        "EVAL_EVERY=2",
        "adam.learning_rate=1.0",
        "Stage.early_stopping=@EarlyStopping()",
        "EarlyStopping.patience=4",
    ),
]


def validation_losses(run):
    return {line["step"]: line["val/loss"] for line in log_lines(run) if "val/loss" in line}


def test_early_stopping_stops_all_processes_and_leaves_the_best_weights(tmp_path):
    assert cli(*STOPPING, f"--workdir={tmp_path / 'a'}", "--json").json["finished"]
    result, losses = results(tmp_path / "a")["fit"], validation_losses(tmp_path / "a")
    best = min(losses, key=losses.get)
    assert result["step"] == max(losses) == best + 6 < 60
    assert result["test"] == {
        "step": best,
        "examples": 10,
        "scores": {"loss": losses[best]},
    }  # The toy's splits are the same.

    cli(*STOPPING, f"--workdir={tmp_path / 'b'}", f"--stop_after={best + 3}")
    subprocess.run(command(f"--workdir={tmp_path / 'b'}", processes=2), check=True, timeout=200)
    cli(f"--workdir={tmp_path / 'b'}")
    assert_same_run(tmp_path / "a", tmp_path / "b")
    cli("replay", tmp_path / "b", "--all")


def test_the_best_few_checkpoints_are_kept_by_any_score(tmp_path):
    kept = (
        "STEPS=16",
        "EVAL_EVERY=2",
        "Experiment.keep_checkpoints=1",
        "Experiment.keep_best=3",
        "Stage.maximize=True",
    )
    cli(TOY, *bind(*kept), f"--workdir={tmp_path}", "--stop_after=7")
    cli(f"--workdir={tmp_path}")
    losses = validation_losses(tmp_path)
    highest = sorted(losses, key=losses.get)[-3:]
    assert set(Checkpoints(RunFolder(tmp_path), "fit").steps()) == {0, 16, *highest}
    assert results(tmp_path)["fit"]["best"]["step"] == highest[-1]


def test_epochs_a_cap_and_a_rate_per_example(tmp_path):
    lengths = (
        "STEPS='9 epochs'",
        "Stage.max_steps=7",
        "EVAL_EVERY=['1 epoch', '16 examples']",
        "LOG_EVERY=100",
    )
    rate = (
        "Stage.lr_batch_size=1",
        "adamw.learning_rate=0.001",
        "Stage.schedule=@constant()",
        "Stage.layer_statistics=True",
    )
    cli(*shrunken.arguments("finetune", tmp_path), *bind(*lengths, *rate), f"--workdir={tmp_path / 'run'}")
    lines = log_lines(tmp_path / "run")
    assert [(line["step"], line["lr"]) for line in lines] == [(step, 0.004) for step in (3, 4, 5, 7)]
    assert lines[0].keys() >= {"grad_norm/head", "weight_norm/backbone.net.0"}


def test_selecting_on_data_that_is_trained_on_needs_an_opt_in(tmp_path):
    flags = [*shrunken.arguments("finetune", tmp_path), *bind("Stage.train_on=['train', 'val']")]
    cli(*flags, f"--workdir={tmp_path / 'a'}")
    result = results(tmp_path / "a")["classify"]
    assert (result["best"], result["test"]["step"]) == (None, 6)
    assert {
        example for line in log_lines(tmp_path / "a", "fingerprints.jsonl") for example in line["examples"]
    } == set(range(13))
    flags += [*bind("Stage.plateau=@Plateau()"), f"--workdir={tmp_path / 'b'}"]
    assert "select_on_trained=True" in refused(*flags)
    cli(*flags, *bind("Stage.select_on_trained=True"))
    assert results(tmp_path / "b")["classify"]["best"]


def test_evaluation_and_export_use_the_average_and_adapters_replay(tmp_path):
    settings = (
        "Stage.average=@Swa()",
        "Swa.start=2",
        "Swa.every=2",
        "Swa.refresh_batches=2",
        "Stage.adapters=@Adapters()",
        "Adapters.after=['head']",
    )
    cli(*shrunken.arguments("finetune", tmp_path), *bind(*settings), f"--workdir={tmp_path / 'run'}")
    cli("replay", tmp_path / "run", "--all")
    snapshots = [
        step(state, batch)[0].params
        for step, state, batch in (past_step(tmp_path / "run", n) for n in (2, 4, 6))
    ]
    cli("export", tmp_path / "run", tmp_path / "out", "--step=6")
    name, weights = "head.adapter.up.weight", safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close(weights[name], torch.stack([params[name] for params in snapshots]).mean(0))
    scores = cli("evaluate", tmp_path / "run", "--step=6", "--split=val", "--json").json["scores"]
    assert scores == json.loads((tmp_path / "out/export.json").read_text())["scores"]["val"]


def test_an_adapter_that_would_never_run_is_refused(tmp_path):
    flags = [*shrunken.arguments("clip_lite", tmp_path), f"--workdir={tmp_path / 'run'}"]
    flags += bind("ClipLite.critic='mlp'", "Stage.adapters=@Adapters()", "Adapters.after=['critics.cross.*']")
    problem = "after critics.cross.hidden, critics.cross.output would never run"
    assert problem in refused(*flags)


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("STEPS='3 ages'", "such as '3 epochs'"),
        ("STEPS='3 epochs'", "Task.examples"),
        ("Stage.metric='f1'", "not among"),
    ],
)
def test_a_wrong_control_is_named(binding, message, tmp_path):
    assert message in refused(TOY, *bind(binding), f"--workdir={tmp_path}")


def test_a_fork_may_change_its_controls_and_its_first_state_may_stay_the_best(tmp_path):
    cli(TOY, *bind("Stage.plateau=@Plateau()", "STEPS=30"), f"--workdir={tmp_path / 'a'}")
    others = bind(
        "Stage.average=@Ema()",
        "Ema.decay=0.5",
        "adam.learning_rate=5.0",
        "EarlyStopping.patience='1 evaluation'",
    )
    cli(*STOPPING, *others, f"--from={tmp_path / 'a'}", f"--workdir={tmp_path / 'b'}")
    result = results(tmp_path / "b")["fit"]
    assert (result["best"]["step"], result["step"]) == (30, 32)
    cli("replay", tmp_path / "b", "--all")
