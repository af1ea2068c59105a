"""A user's own task: edits are named, errors keep their traceback, and it stays out of their program."""

import importlib
import sys

import gin
import pytest
import torch

import purestep as ps
from purestep.config.isolation import Isolation
from tests.commands import bind, log_lines
from tests.own_project import cli_with_fresh_imports, edit
from tests.support import TOY, assert_same_run, refused

TASK = """
import random
from dataclasses import dataclass

import gin
import numpy as np
import torch

from purestep.tasks.interface import Evaluation, Task, Training
from own_helpers import offset

gin.constant("own.GAIN", 1.0)


@gin.configurable
def bias(value=0.0):
    return value


@dataclass(frozen=True)
class Own(Task):
    gain: float
    power: int = 2
    file: str | None = None

    def model(self, setup):
        return torch.nn.Linear(3, 1)

    def training(self, setup, model):
        def batch(step, shard):
            if self.file and step == 1:
                open(self.file)
            return torch.tensor([[random.random(), np.random.rand(), offset()]])

        def loss(model, x):
            return (self.gain * model(x) + bias()).pow(self.power).mean()

        return Training(lambda: setup.init_state(model), batch, setup.make_train_step(model, loss))

    def prediction(self, setup, model, query):
        step = setup.make_eval_step(model, lambda model, x: x)
        return Evaluation(1, lambda rows: torch.ones(1), step, lambda rows, x: [{"y": offset() + bias()}])
"""
GIN = """
include 'gin/base.gin'
import own_task
STEPS = 4
BATCH_SIZE = 1
THREADS = 2
Experiment.stages = [@Stage()]
Stage.name = 'fit'
Stage.task = @Own()
Stage.optimizer = @sgd()
sgd.learning_rate = 0.1
sgd.momentum = 0.9
Own.gain = %own.GAIN
bias.value = 0.5
"""


@pytest.fixture(autouse=True)
def _no_stale_bytecode(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


def project(folder, offset=1.0):
    folder.mkdir(exist_ok=True)
    (folder / "own_task.py").write_text(TASK)
    (folder / "own_helpers.py").write_text(f"def offset():\n    return {offset}\n")
    (folder / "own.gin").write_text(GIN)
    return f"--gin_file={folder / 'own.gin'}", f"--workdir={folder / 'run'}"


def test_python_and_numpy_are_seeded_by_step_and_position(tmp_path):
    cli_with_fresh_imports(*project(tmp_path / "a"))
    cli_with_fresh_imports(*project(tmp_path / "b"), "--stop_after=1")
    cli_with_fresh_imports(*project(tmp_path / "b"), *bind("WORKERS=2"))
    assert_same_run(tmp_path / "a/run", tmp_path / "b/run")
    assert len({line["batch"] for line in log_lines(tmp_path / "a/run", "fingerprints.jsonl")}) == 4
    cli_with_fresh_imports("replay", tmp_path / "b/run", "--all")


def test_an_edited_module_is_named_by_resume_replay_and_diff(tmp_path):
    flags, run = project(tmp_path / "b"), tmp_path / "b/run"
    cli_with_fresh_imports(*flags, "--stop_after=2")
    edit(tmp_path / "b/own_helpers.py", "1.0", "2.0")
    assert "module own_helpers was edited" in cli_with_fresh_imports(*flags, status=2).err
    mismatch = cli_with_fresh_imports("replay", run, "--all", "--json", status=1).json["mismatch"]
    assert (mismatch["step"], mismatch["cause"], "own_helpers" in mismatch["detail"]) == (1, "code", True)
    cli_with_fresh_imports(flags[0], f"--workdir={tmp_path / 'edited'}")
    assert (
        "code: the module own_helpers was edited"
        in cli_with_fresh_imports("diff", run, tmp_path / "edited", status=1).out
    )


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [('GAIN", 1.0', 'GAIN", 3.0', "%own.GAIN: 1.0 -> 3.0"), ("int = 2", "int = 4", "Own.power: 2 -> 4")],
)
def test_another_constant_or_default_is_named_and_refused(old, new, named, tmp_path):
    flags, other = project(tmp_path / "a"), project(tmp_path / "b")
    cli_with_fresh_imports(*flags, "--stop_after=2")
    for name in "ab":
        edit(tmp_path / name / "own_task.py", old, new)
    assert named in cli_with_fresh_imports(*flags, status=2).err
    assert named in cli_with_fresh_imports("replay", tmp_path / "a/run", status=1).out
    cli_with_fresh_imports(*other, "--stop_after=2")
    assert named in cli_with_fresh_imports("diff", tmp_path / "a/run", tmp_path / "b/run", status=1).out
    if "power" in named:
        cli_with_fresh_imports(*flags, *bind("Own.power=2"))


def test_two_runs_with_one_module_name_open_side_by_side_and_leave_the_program_alone(tmp_path, monkeypatch):
    for name, offset in (("a", 1.0), ("b", 2.0)):
        cli_with_fresh_imports(*project(tmp_path / name, offset))
    project(tmp_path / "program", 3.0)
    with Isolation([str(tmp_path / "program")]).activate():
        gin.clear_config()
        mine = importlib.import_module("own_task")
        gin.parse_config("bias.value = 7.0")
        gin.finalize()
        torch.use_deterministic_algorithms(False)

        def settings():
            torch_settings = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
            return gin.config_str(), gin.config_is_locked(), list(sys.path), torch_settings

        before = settings()
        models = [ps.load(tmp_path / name / "run") for name in "ab"]
        steps = [ps.past_step(tmp_path / name / "run", 3) for name in "ab"]
        assert [model.predict(tmp_path) for model in models] == [[{"y": 1.5}], [{"y": 2.5}]]
        for name, (train_step, state, batch) in zip("ab", steps, strict=True):
            recorded = log_lines(tmp_path / name / "run", "fingerprints.jsonl")[2]["loss"]
            assert float(train_step(state, batch)[1]["loss"]).hex() == recorded
        assert settings() == before
        assert (sys.modules["own_task"], mine.bias(), mine.offset()) == (mine, 7.0, 3.0)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_in_a_batch_keeps_its_traceback(workers, tmp_path):
    ran = cli_with_fresh_imports(
        *project(tmp_path), *bind("Own.file='absent'", f"WORKERS={workers}"), status=1
    )
    assert 'own_task.py", line 32, in batch' in ran.err


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ("import random", "import no_such_module", "import no_such_module"),
        ("    def model(", "    def __post_init__(self):\n        int('x')\n\n    def model(", "int('x')"),
    ],
)
def test_an_error_while_the_experiment_is_built_keeps_its_traceback(old, new, line, tmp_path):
    flags = project(tmp_path)
    edit(tmp_path / "own_task.py", old, new)
    error = cli_with_fresh_imports(*flags, status=2).err
    assert "own_task.py" in error and line in error


def test_a_mistake_in_the_input_gets_no_traceback(run):
    assert "Traceback" not in refused(TOY, f"--workdir={run}", *bind("adam.betas=(2.0, 2.0)"))
