import shutil

import pytest

import purestep as ps
from purestep import past_step
from purestep.core.trees import clone
from purestep.testing import assert_trees_equal
from tests.commands import bind, log_lines
from tests.own_project import HARMLESS_EDITS, OTHER_LOSS, Project

INEXACT = bind("Experiment.deterministic=False")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


def test_a_past_step_gives_its_model_and_its_examples(unbroken):
    past = past_step(unbroken, 3)
    train_step, state, batch = past
    assert past.examples == [f"row {row}" for row in log_lines(unbroken, "fingerprints.jsonl")[2]["examples"]]
    assert past.samples == []
    state = clone(state)
    train_step.donating(past.state, batch)
    assert_trees_equal(dict(past.model.state_dict()), state.weights())
    seen = []
    past.model[0].register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    loss = train_step(state, batch)[1]["loss"]
    assert seen == [2] * 4 and float(loss).hex() == log_lines(unbroken, "fingerprints.jsonl")[2]["loss"]


def test_past_step_recomputes_across_an_evaluation(unbroken, run):
    shutil.copytree(unbroken, run)
    for step in (4, 6):
        shutil.rmtree(run / f"checkpoints/fit/{step}")
    assert_trees_equal(past_step(run, 7).state, past_step(unbroken, 7).state)


@pytest.mark.parametrize(
    "edit", [OTHER_LOSS, ("data/train.csv", ",1\n", ",0\n"), HARMLESS_EDITS["a comment"]]
)
def test_past_step_gives_only_the_step_that_the_run_took(edit, project, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    project.train()
    project.edit(*edit)
    if edit in HARMLESS_EDITS.values():
        train_step, state, batch = past_step(project.run, 6)
        recorded = log_lines(project.run, "fingerprints.jsonl")[5]["loss"]
        assert float(train_step(state, batch)[1]["loss"]).hex() == recorded
    else:
        with pytest.raises(
            ps.UserError, match=f"not the step 6 .*{edit[0].split('/')[-1].removesuffix('.py')}"
        ):
            past_step(project.run, 6)


def test_past_step_of_a_noisy_run_gives_only_a_state_that_a_checkpoint_holds(project, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    project.edit("point_task.py", "def loss(", "CALLS = iter(range(1000))\n\n\ndef loss(")
    project.edit("point_task.py", "+ penalty(model)", "+ next(CALLS) * (1 + penalty(model))")
    project.train(*bind("CHECKPOINT_EVERY=4"), *INEXACT)
    with pytest.raises(ps.UserError, match=r"state before step 7 .* follows a checkpoint"):
        past_step(project.run, 7)
    assert past_step(project.run, 5).state.step == 4


def test_past_step_gives_no_batch_that_the_run_never_saw(project, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    project.edit("point_task.py", '"x": x[rows],', '"x": x[rows] + int.from_bytes(os.urandom(4)) / 2**32,')
    project.train(*INEXACT)
    with pytest.raises(ps.UserError, match="step 1 of stage fit"):
        past_step(project.run, 1)
