import json

import numpy as np
import pytest
import torch
from torch import nn

from purestep import init_state, make_train_step, past_step, sgd
from purestep.replay.tracing.culprit import find_first_difference, find_unrepeatable_operator
from purestep.replay.tracing.operators import record_operators
from purestep.testing import assert_deterministic
from tests.support import TOY, cli, refused

PLANTED = pytest.mark.parametrize(
    ("fault", "operator", "backward"),
    [("unseeded", "aten.rand.generator", False), ("one bit", "toy.racy_copy.default", True)],
)


def train_with_fault(fault, run, monkeypatch):
    """A first step that doesn't repeat is refused, unless the run gives up exactness."""
    monkeypatch.setenv("TOY_OPERATOR", fault)
    cli(TOY, f"--workdir={run}", "--gin_bindings=Experiment.deterministic=False")


@PLANTED
def test_a_failed_replay_names_the_operator_and_its_module(fault, operator, backward, run, monkeypatch):
    train_with_fault(fault, run, monkeypatch)
    culprit = cli("replay", run, "--json", status=1).json["mismatch"]["operator"]
    assert (culprit["kind"], culprit["operator"], culprit["backward"]) == ("outputs", operator, backward)
    assert culprit["module"] == "3 (Tanh)" and culprit["line"].startswith("toy_task.py:")


@PLANTED
def test_assert_deterministic_names_them_too(fault, operator, backward, unbroken, monkeypatch):
    step = past_step(unbroken, 2)
    monkeypatch.setenv("TOY_OPERATOR", fault)
    where = "in the backward pass of" if backward else "in"
    with pytest.raises(AssertionError, match=rf"differ on equal inputs is {operator} {where} 3 \(Tanh\)"):
        assert_deterministic(*step)


def test_two_traces_name_the_operator_that_differs_between_machines(unbroken, tmp_path):
    def write_trace(name, step=3, status=0):
        cli("replay", unbroken, f"--step={step}", f"--trace={tmp_path / name}", status=status)
        return tmp_path / name

    here = write_trace("here")
    assert "Identical: step 3 of fit" in cli("diff", here, write_trace("again")).out
    assert "step 3 of fit and of step 5" in refused("diff", here, write_trace("again", step=5))

    # Another machine's kernel for the backward pass of tanh, which is off by one bit in one element.
    def tanh_backward(grad, output):
        result = torch.ops.aten.tanh_backward.grad_input(grad, output, grad_input=torch.empty_like(grad))
        result.view(-1).view(torch.int32)[0] ^= 1
        return result

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("tanh_backward", tanh_backward, "CPU")
        there = write_trace("there", step=1, status=1)
        assert "--step=1 --trace=FILE" in cli("replay", unbroken, "--all", status=1).out
        later = write_trace("later", status=1)
    culprit = cli("diff", write_trace("first", step=1), there, "--json", status=1).json["operator"]
    assert (culprit["operator"], culprit["module"]) == ("aten.tanh_backward.default", "3 (Tanh)")
    assert cli("diff", here, later, "--json", status=1).json["cause"] == "state"

    assert "not one of each" in refused("diff", here, unbroken)
    assert "is not a trace" in refused("diff", here, unbroken / "run.json")
    assert "--trace: " in refused("replay", unbroken, f"--trace={unbroken / 'run.json'}")
    there.write_text(json.dumps({"purestep_trace": 1, "operators": [[1]]}))
    assert "is corrupt" in refused("diff", here, there)


class Jitter(nn.Module):
    rng = np.random.default_rng()

    def shift(self, x):
        return x + self.rng.random()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.jitter, self.head = nn.LSTM(4, 4), Jitter(), nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.jitter.shift(nn.functional.dropout(self.lstm(x)[0], 0.5)))


@pytest.mark.parametrize("backward", ["func", "autograd"])
def test_a_value_from_numpy_is_traced_past_workspaces_to_the_method_that_reads_it(backward, monkeypatch):
    model, optimizer = Net(), sgd(0.1, 0.9)
    step = make_train_step(model, lambda model, x: model(x).square().mean(), optimizer, backward=backward)
    state = init_state(model, optimizer)
    with monkeypatch.context() as patch:  # The fault is one that the first step doesn't show.
        patch.setattr(Jitter, "shift", lambda self, x: x)
        step(state, torch.ones(3, 2, 4))
    culprit = find_unrepeatable_operator(lambda: step(state, torch.ones(3, 2, 4)))
    assert (culprit.kind, culprit.operator, culprit.module) == (
        "inputs",
        "aten.add.Tensor",
        "jitter (Jitter)",
    )


def test_signs_permutations_and_writes_into_large_tensors_count():
    def hashes(change):
        x = torch.arange(1 << 19).float()
        return record_operators(lambda: (x + 0, change(x), x.abs().sum(), x + 0))[1][-1].inputs

    changes = (lambda x: None, lambda x: x[5].neg_(), lambda x: x[:2].copy_(x[:2].flip(0)))
    assert len({tuple(hashes(change)) for change in changes}) == 3


def test_other_operators_on_the_way_dont_hide_a_later_culprit():
    x = torch.ones(3)
    _, ours = record_operators(lambda: (x * 2).bernoulli_(0.5).sum() + torch.rand(1))
    _, theirs = record_operators(lambda: (x + x).sum() + torch.rand(1))
    assert find_first_difference(ours, theirs).operator == "aten.rand.default"
    assert find_first_difference(ours[:1], theirs[:1]).kind == "sequence"


def test_a_write_through_numpy_into_a_large_tensor_convicts_no_operator():
    def step():
        x = torch.ones(1 << 18)
        x.numpy()[:] = Jitter.rng.random()
        return x.mean()

    assert find_unrepeatable_operator(step).kind == "inputs"


def test_a_fault_that_a_trace_hides_isnt_called_repeatable(run, monkeypatch):
    train_with_fault("unseeded", run, monkeypatch)
    monkeypatch.setattr("purestep.replay.tracing.culprit.find_first_difference", lambda ours, theirs: None)
    assert "other bits each time. No operator differed" in cli("replay", run, status=1).out
