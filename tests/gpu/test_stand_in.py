"""The stand-in for a GPU catches planted faults, and counts what a step does."""

import copy
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import purestep as ps
from purestep.core.transforms import ParameterGroups
from purestep.inference import trained_model
from purestep.runtime import environment
from scripts.gpu_checks import experiments, fitting, memory
from tests import shrunken
from tests.fake_gpu import pretend_gpu
from tests.support import cli


def take_step(loss_fn, model=None, optimizer=None, **options):
    model, optimizer = (model or nn.Linear(3, 2)).cuda(), optimizer or ps.sgd(0.1, 0.9)
    step, batch = ps.make_train_step(model, loss_fn, optimizer, **options), torch.ones(4, 3).cuda()
    state = step(ps.init_state(model, optimizer), batch)[0]
    return step.donating(state.replace(step=torch.tensor(20)), batch)[0]  # past the steps with checks


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        (lambda y: torch.arange(9.0)[y.argmax(1)], "on the host is indexed by one on the device"),
        (lambda y: y.index_select(0, torch.tensor([0, 1])), "index_select gets tensors on two devices"),
        (lambda y: y.gather(1, torch.zeros(4, 1, dtype=torch.int64)), "gather gets tensors on two devices"),
        (lambda y: y * torch.ones(2), "mul gets tensors on two devices"),
        (lambda y: torch.zeros(()).add_(y.detach().sum()), "add_ gets tensors on two devices"),
        (lambda y: F.cross_entropy(y, torch.zeros(4, dtype=torch.int64)), "nll_loss_forward gets tensors"),
        (lambda y: torch.as_tensor(y.detach().numpy()), "can't be converted to NumPy"),
        (lambda y: F.binary_cross_entropy(y.sigmoid(), y.detach().sigmoid()), "unsafe to autocast"),
        (lambda y: F.adaptive_avg_pool2d(y[None].float(), (3, 3)), "does not have a deterministic"),
        (lambda y: y.median(1).values, "median does not have a deterministic"),
        (lambda y: y.long() @ y.long().T, "mm gets integers"),
        (lambda y: y.cpu(), "can't differentiate a copy across"),
        (lambda y: y.to("cuda:1"), "the current device is cuda:0"),
    ],
)
def test_what_cuda_refuses_is_refused(fault, problem):
    def loss(model, x):
        return ps.Mean(model(x).sum() + fault(model(x)).sum(), 1)

    with environment.preserve_torch_settings(), pytest.raises(RuntimeError, match=problem), pretend_gpu():
        environment.prepare(1, deterministic=True)
        take_step(loss, precision="bf16")


def test_a_fault_that_the_code_swallows_still_fails_the_block():
    with pytest.raises(AssertionError, match=f"two devices, at {__file__}"), pretend_gpu():  # noqa: SIM117
        with suppress(RuntimeError):
            torch.ones(2).cuda() + torch.ones(2)


@pytest.mark.parametrize(
    "wait",
    [
        lambda y: y.sum().item(),
        lambda y: bool(y.any()),
        lambda y: y.tolist(),
        lambda y: y.cpu(),
        lambda y: y[y > 0],
        lambda y: y[torch.tensor([0, 1])],
        lambda y: y[[0, 1]],
        lambda y: y.nonzero(),
        lambda y: y.repeat_interleave(y.new_ones(4, dtype=torch.int64), 0),
        lambda y: torch.tensor([1.0], device=y.device),
        lambda y: torch.ones(2).to(y.device),
    ],
)
def test_a_host_wait_is_counted_with_its_line(wait, gpu):
    def loss(model, x):
        wait(model(x).detach())
        return ps.Mean(model(x).sum() * torch.tensor(2.0), 1)  # A number on the host is no wait.

    take_step(loss)
    assert gpu.steps[-1].waits == [f"{__file__}:{wait.__code__.co_firstlineno}"]


def test_a_wait_in_an_experiment_fails_its_check(gpu, tmp_path, monkeypatch):
    cli(*shrunken.arguments("finetune", tmp_path), f"--workdir={tmp_path / 'run'}", "--stop_after=1")
    experiments.assert_no_host_wait(tmp_path / "run")
    monkeypatch.setattr(nn.ReLU, "forward", lambda layer, x: x.relu() if x.any() else x)
    with pytest.raises(AssertionError, match=f"waits at .*{__file__}"):
        experiments.assert_no_host_wait(tmp_path / "run")


def test_mixed_dtypes_in_a_fused_call_are_refused(monkeypatch):
    def in_one_group(groups, *trees):
        yield 0.1, 0.0, [[tree[name] for name in trees[0]] for tree in trees]

    monkeypatch.setattr(ParameterGroups, "of", in_one_group)
    with pytest.raises(RuntimeError, match="_fused_adamw_ gets several dtypes"), pretend_gpu():
        take_step(fitting.squares, fitting.Mixed(), ps.adamw(0.1))


def test_a_second_copy_of_the_weights_is_caught(gpu, tmp_path, run, monkeypatch):
    cli(*memory.write_gin(tmp_path, 256), f"--workdir={run}", "--stop_after=2")
    memory.assert_weights_once(lambda: cli("evaluate", run), memory.body_bytes(256))
    real = trained_model.TrainedModel
    monkeypatch.setattr(
        trained_model, "TrainedModel", lambda *parts: real(*parts[:3], copy.deepcopy(parts[3]))
    )
    with pytest.raises(AssertionError, match=r"held 2\.0\d times the weights"):
        memory.assert_weights_once(lambda: cli("evaluate", run), memory.body_bytes(256))


def test_it_counts_the_operators_and_the_bytes_of_both_passes(gpu):
    x = torch.ones(1000, device="cuda", requires_grad=True)
    with gpu.counting() as counts:
        y = x.view(10, 100).exp()
        torch.ones(5).sin()
        assert gpu.memory.alive == 8000
        y.backward(y)
    assert counts.kernels == {"exp": 1, "mul": 1}
    assert x.grad.is_cuda and gpu.memory.alive == 12000
    del x, y
    assert (gpu.memory.alive, gpu.memory.peak) == (0, 12000)


def test_the_device_has_a_generator_of_its_own(gpu):
    of_host = torch.get_rng_state()
    with ps.seeded(ps.key(0), torch.device("cuda")):
        first = F.dropout(torch.ones(50).cuda())
        assert not torch.equal(first, F.dropout(torch.ones(50).cuda()))
    F.dropout(first)
    assert torch.equal(torch.get_rng_state(), of_host)


def test_a_capture_computes_nothing_and_a_replay_runs_no_python(gpu):
    total, amount, graph = torch.zeros(2).cuda(), torch.tensor(1.0), torch.cuda.CUDAGraph()
    graph.capture_begin()
    total.add_(torch.ones(2, device="cuda") * amount)
    graph.capture_end()
    assert total.tolist() == [0, 0]
    amount.fill_(5.0)
    graph.replay()
    graph.replay()
    assert total.tolist() == [2, 2]


def test_afterwards_torch_is_as_it_was():
    was_available = torch.cuda.is_available()
    with pretend_gpu():
        assert torch.ones(1).cuda().device == torch.device("cuda", 0)
    assert torch.cuda.is_available() == was_available and torch.backends.mkldnn.enabled
