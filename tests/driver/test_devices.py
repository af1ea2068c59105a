"""What the driver does for a GPU, as far as a CPU can show it."""

import time
from unittest import mock

import pytest
import torch

from purestep import past_step
from purestep.config import gin_syntax
from purestep.driver import metrics_logger
from purestep.driver.gpu_defaults import with_gpu_defaults
from purestep.driver.run import open_run
from purestep.runtime import environment
from purestep.store import checkpoint_format
from purestep.store.run_folder import RunFolder
from scripts import gpu_checks
from tests.commands import bind
from tests.support import ROOT, TOY, assert_same_run, cli, refused

CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize(
    "case",
    ["memes", "wgan", "fallback"]
    + [pytest.param(case, marks=pytest.mark.long) for case in ("scst_lengths", "clip_lite", "two_processes")],
)
def test_the_gpu_checks_pass_with_a_recorder(case, capsys):
    assert gpu_checks.run_case(case, "cpu") == 0
    assert capsys.readouterr().out.startswith("ok")


def test_saves_and_evaluations_need_no_new_graph_and_replay_uses_none(gpu, run):
    cli(TOY, f"--workdir={run}", *bind("Stage.cuda_graphs=True", "Stage.metric='loss'"))
    assert [graph.replays for graph in gpu.graphs] == [4 * (2 + 8 + 1)]  # with the first and the last trials
    cli("replay", run, "--all")
    assert len(gpu.graphs) == 1


def test_a_slow_save_holds_the_state_of_its_own_step(run, monkeypatch):
    write = checkpoint_format.write
    monkeypatch.setattr(checkpoint_format, "write", lambda *arguments: time.sleep(0.2) or write(*arguments))
    cli(f"--gin_file={ROOT}/examples/spirals.gin", f"--workdir={run}", *bind("STEPS=4", "CHECKPOINT_EVERY=2"))
    cli("replay", run, "--all")


def test_only_a_new_run_on_a_gpu_gets_its_defaults(unbroken, run):
    def settings(base, device, *bindings):
        requested = gin_syntax.read([ROOT / "tests/toy/toy.gin"])
        config = with_gpu_defaults(requested, base and RunFolder(base), device).overridden(bindings)
        values = {key.parameter: value for key, value in config.values().items()}
        return values.get("pad_to_multiple"), values["eval_batch_size"]

    assert settings(None, CUDA) == (8, 4)  # The toy binds its own eval_batch_size.
    assert settings(None, CUDA, "Stage.pad_to_multiple=None") == (None, 4)
    assert settings(None, torch.device("cpu")) == settings(unbroken, CUDA) == (None, 4)

    cli("--gin_file=gin/gpu.gin", TOY, f"--workdir={run}", "--stop_after=3")
    cli(TOY, f"--workdir={run}")
    assert open_run(run).stages()[0].pad_to_multiple == 8


@pytest.mark.parametrize("subcommand", ["train", "replay", "evaluate", "predict", "export"])
def test_asking_for_a_gpu_that_is_not_there_is_refused(subcommand, unbroken, tmp_path):
    further = [tmp_path / "out"] * (subcommand in ("predict", "export"))
    arguments = (
        [TOY, f"--workdir={tmp_path / 'new'}"] if subcommand == "train" else [subcommand, unbroken, *further]
    )
    assert "sees no GPU" in refused(*arguments, "--device=cuda")
    assert not list(tmp_path.iterdir())


def test_the_cpu_can_be_chosen_beside_a_gpu_and_replay_follows_the_run(unbroken, run, gpu):
    assert "--device=cpu" in cli(TOY, f"--workdir={run}", "--stop_after=2", "--device=cpu").out
    cli(f"--workdir={run}", "--device=cpu")
    assert_same_run(run, unbroken)
    cli("replay", run)
    assert past_step(run, 2).state.device().type == "cpu"


@pytest.mark.parametrize("deterministic", [False, True])
def test_inductor_is_as_deterministic_as_the_run(deterministic):
    environment.prepare(1, deterministic)
    assert torch._inductor.config.deterministic == deterministic


@pytest.mark.parametrize(("waits", "warnings"), [([9, 1, 1, 1, 1], 0), ([1, 9, 9, 9, 9], 1), ([9, 9], 0)])
def test_a_run_that_mostly_waits_for_data_is_told_once(waits, warnings):
    watch = metrics_logger.DataWatch(workers=3)
    with mock.patch.object(metrics_logger.log, "warning") as warning:
        for waited in waits:
            watch.observe(10, waited)
    assert warning.call_count == warnings
    assert all(
        "90% of the time" in text and "WORKERS, which is 3" in text for (text,), _ in warning.call_args_list
    )
