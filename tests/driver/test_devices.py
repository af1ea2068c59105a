"""What the driver does for a GPU, as far as a CPU can show it."""

import gc
import os
import subprocess
import sys
import time
import weakref
from functools import partial
from importlib.metadata import version

import pytest
import torch

from purestep import adam, fit, past_step
from purestep.config import gin_syntax
from purestep.driver.gpu_defaults import add_gpu_defaults
from purestep.driver.recording import recorder
from purestep.driver.run import open_run
from purestep.runtime import environment
from purestep.store.checkpoints import Checkpoints
from purestep.store.run_folder import RunFolder
from tests.commands import bind
from tests.fake_gpu import pretend_gpu
from tests.support import ROOT, TOY, assert_same_run, cli, refused

CUDA = torch.device("cuda", 0)


def test_saves_and_evaluations_need_no_new_graph_and_replay_uses_none(gpu, run):
    cli(TOY, f"--workdir={run}", *bind("Stage.cuda_graphs=True", "Stage.metric='loss'"))
    assert [graph.replays for graph in gpu.graphs] == [4 * (2 + 8 + 1)]  # with the first and the last trials
    cli("replay", run, "--all")
    assert len(gpu.graphs) == 1


def test_a_slow_save_holds_the_state_of_its_own_step(run, monkeypatch):
    write = Checkpoints.write

    def write_slowly(*arguments):
        time.sleep(0.2)
        return write(*arguments)

    monkeypatch.setattr(Checkpoints, "write", write_slowly)
    cli(f"--gin_file={ROOT}/examples/spirals.gin", f"--workdir={run}", *bind("STEPS=4", "CHECKPOINT_EVERY=2"))
    cli("replay", run, "--all")


def test_the_savers_copy_is_freed_before_the_last_trial_makes_its_own(run, monkeypatch):
    write, record_trial = Checkpoints.write, recorder.record_trial
    written, alive_at_trial = {}, {}

    def write_and_watch(checkpoints, state, *arguments):
        written[int(state.step)] = weakref.ref(next(iter(state.params.values())))
        return write(checkpoints, state, *arguments)

    def look_and_record(*arguments):
        gc.collect()
        alive_at_trial.update({step: tensor() is not None for step, tensor in written.items()})
        record_trial(*arguments)

    monkeypatch.setattr(Checkpoints, "write", write_and_watch)
    monkeypatch.setattr(recorder, "record_trial", look_and_record)
    cli(f"--gin_file={ROOT}/examples/spirals.gin", f"--workdir={run}", *bind("STEPS=4", "CHECKPOINT_EVERY=2"))
    assert alive_at_trial.pop(4)  # The last checkpoint is written from the state itself.
    assert 2 in alive_at_trial and not any(alive_at_trial.values())


def test_only_a_new_run_on_a_gpu_gets_its_defaults(unbroken, run):
    def settings(base, device, *bindings):
        requested = gin_syntax.read([ROOT / "tests/toy/toy.gin"])
        config = add_gpu_defaults(requested, base and RunFolder(base), device).with_bindings(bindings)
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
    if subcommand == "train":
        arguments = [TOY, f"--workdir={tmp_path / 'new'}"]
    elif subcommand in ("predict", "export"):
        arguments = [subcommand, unbroken, tmp_path / "out"]
    else:
        arguments = [subcommand, unbroken]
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


def test_fit_takes_the_current_gpu(run):
    with pretend_gpu(count=2):
        torch.cuda.set_device(1)
        model, rows = torch.nn.Linear(2, 1), list(torch.ones(4, 2))
        state = fit(
            model, lambda model, x: model(x).mean(), adam(0.1), rows, workdir=run, steps=1, batch_size=2
        )
        assert state.device() == torch.device("cuda", 1)


def test_a_run_records_the_switches_that_round_products_and_a_replay_names_them(
    gpu, tmp_path, run, monkeypatch, request
):
    """The run's own module sets one, as it is imported."""
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    (tmp_path / "with_tf32.py").write_text(
        "import torch\ntorch.backends.cuda.matmul.fp32_precision = 'tf32'\n"
    )
    (tmp_path / "with_tf32.gin").write_text("import with_tf32\n")
    cli(TOY, f"--gin_file={tmp_path / 'with_tf32.gin'}", f"--workdir={run}", "--stop_after=2")
    (recorded,) = RunFolder(run).info().environments
    assert recorded["float32 matmul"] == "tf32"
    assert recorded["CUBLAS_WORKSPACE_CONFIG"] == os.environ["CUBLAS_WORKSPACE_CONFIG"]
    assert (recorded["peft"], recorded["tokenizers"]) == (version("peft"), version("tokenizers"))

    key = environment.cache_key(CUDA)
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    monkeypatch.setenv("TOY_DRIFT", "1e-3")
    assert environment.cache_key(CUDA) != key
    assert "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE: unset -> 1" in cli("replay", run, status=1).out


def test_what_an_earlier_version_did_not_record_is_no_change():
    now = environment.describe(torch.device("cpu"))
    earlier = {name: value for name, value in now.items() if name not in ("peft", "float32 matmul")}
    assert not environment.list_differences(earlier, now) and not environment.has_other_machine(
        [earlier], now
    )


@pytest.mark.parametrize(
    ("before", "value"), [("", ":4096:8"), ("torch.cuda.is_initialized = lambda: 1", "None")]
)
def test_importing_sets_the_workspace_of_cublas_unless_it_is_too_late(before, value, monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG")
    code = f"import os, torch\n{before}\nimport purestep\n"
    code += "print(os.environ.get('CUBLAS_WORKSPACE_CONFIG'))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == value
