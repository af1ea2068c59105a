import runpy
import sys

import pytest

from tests.commands import bind, results
from tests.support import ROOT, assert_same_run, cli, finish, spawn

SPIRALS = f"--gin_file={ROOT}/examples/spirals.gin"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(ROOT / "examples" / name))

    return run


def test_the_library_alone_learns(example):
    assert example("library_alone.py")["accuracy"] > 0.9


def test_a_task_from_outside_gets_processes_resume_and_replay(tmp_path):
    cli(SPIRALS, f"--workdir={tmp_path / 'a'}")
    assert results(tmp_path / "a")["fit"]["test"]["scores"]["accuracy"] > 0.95
    assert finish(spawn(SPIRALS, f"--workdir={tmp_path / 'b'}", "--stop_after=70", processes=2)).status == 0
    cli(f"--workdir={tmp_path / 'b'}")
    assert_same_run(tmp_path / "a", tmp_path / "b")
    cli("replay", tmp_path / "b", "--all")


def test_the_mislabelled_example_is_found(example, tmp_path, capsys):
    cli(SPIRALS, *bind("Spirals.mislabelled=123"), f"--workdir={tmp_path}")
    example("find_mislabelled.py", tmp_path)
    assert capsys.readouterr().out.endswith("example 123\n")


def test_many_seeds_agree_with_single_runs(example):
    names = example("many_seeds.py")
    state = names["first_state"](3)
    for _ in range(60):
        state, loss = names["step_and_loss"](state)
    assert names["losses"][3].item() == pytest.approx(loss.item(), rel=1e-2)
    assert len(set(names["losses"].tolist())) == 8
