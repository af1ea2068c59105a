"""The step as a GPU runs it: gated on the device, without host reads and without a copy of the state."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import purestep as ps
from purestep.core.averaging import Ema, averaging, new_average
from purestep.core.conditional_updates import assign_if_
from purestep.core.trees import clone, list_tensors, map_tensors
from purestep.testing import assert_trees_equal
from tests.fake_gpu import pretend_gpu

FUSED = {
    "adamw": ps.chain([ps.clip_by_norm(1.0), ps.adamw(0.1)]),
    "adam": ps.chain([ps.clip_by_value(0.1), ps.adam(0.1, weight_decay=0.1)]),
    "sgd and lookahead": ps.chain([ps.clip_by_norm(1.0), ps.sgd(0.1, 0.9), ps.lookahead(2)]),
}
OTHERS = {
    "adamax": ps.adamax(0.1),
    "rmsprop and clipping": ps.chain([ps.rmsprop(0.1), ps.clip_weights(0.2)]),
    "a user's own": replace(
        ps.adam(0.1), update_=lambda params, grads, state, _: [params[n].sub_(grads[n]) for n in params]
    ),
}


def loss(model, x):
    return ps.Mean(model(x).square().sum(), len(x))


def build(optimizer, layers=2, device="cpu", average=False, **options):
    with ps.seeded(ps.key(0)):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(layers)))
    model.to(device)
    step, state = ps.make_train_step(model, loss, optimizer, **options), ps.init_state(model, optimizer)
    if average:
        return averaging(step, Ema(0.9), 10), state.replace(controls={"average": new_average(state)})
    return step, state


def ready_to_step(optimizer, **options):
    """A function that takes a donating step on the GPU, after the one with the checks, and its state."""
    step, state = build(optimizer, device="cuda", **options)
    batch = torch.randn(8, 4, device="cuda")
    state = step.donating(state, batch)[0].replace(step=torch.tensor(20))
    return lambda: step.donating(state, batch), state


def copies_of_state(optimizer, **options):
    take_step, state = ready_to_step(optimizer, **options)
    state_storages = {
        x.untyped_storage() for x in list_tensors((state.params, state.opt_state, state.controls))
    }
    sources = {"clone": 0, "_to_copy": 0, "cat": 0, "copy_": 1, "_foreach_copy_": 1, "where": slice(None)}
    copied = []

    class NotingCopies(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if (name := op.overloadpacket.__name__) in sources:
                copied.extend(list_tensors(args[sources[name]]))
            return op(*args, **kwargs or {})

    with NotingCopies():
        take_step()
    return sum(x.untyped_storage() in state_storages for x in copied if x.ndim)


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("options", [{}, {"shards": 4, "average": True}], ids=["plain", "shards and EMA"])
def test_a_donating_step_copies_no_weight_and_no_moment(name, options, gpu):
    assert copies_of_state(FUSED[name], **options) == 0


def test_an_optimizer_without_a_fused_kernel_copies_each_leaf_once(gpu):
    assert copies_of_state(OTHERS["adamax"]) == 3 * 8  # the weights and two moments


@pytest.mark.parametrize("name", [*FUSED, "adamax"])
@pytest.mark.parametrize("shards", [1, 4])
def test_the_kernels_around_the_model_do_not_grow_with_its_layers(name, shards, gpu):
    def kernels(layers):
        ready_to_step((FUSED | OTHERS)[name], layers=layers, shards=shards)[0]()
        assert not gpu.steps[-1].waits
        of_the_model = ("addmm", "mm", "sum", "add_", "native_batch_norm", "native_batch_norm_backward")
        return {name: count for name, count in gpu.steps[-1].kernels.items() if name not in of_the_model}

    assert kernels(2) == kernels(5)


@pytest.mark.parametrize("name", [*FUSED, *OTHERS])
def test_the_gate_on_the_device_gives_the_bits_of_a_branch_on_the_host(name):
    options = {"shards": 2, "average": True, "skip_nonfinite": True}
    step, state = build((FUSED | OTHERS)[name], **options)
    batches = torch.randn(7, 8, 4, generator=torch.Generator().manual_seed(0))
    batches[[0, 3, 4], 0, 0] = torch.tensor([torch.nan, torch.inf, torch.nan])
    with pretend_gpu():
        gpu_step, gpu_state = build((FUSED | OTHERS)[name], device="cuda", **options)
        for batch in batches:
            state, metrics = step(state, batch)
            gpu_state, gpu_metrics = gpu_step.donating(gpu_state, batch.cuda())
            on_host = map_tensors(torch.Tensor.cpu, (gpu_state, gpu_metrics["skipped"]))
            assert_trees_equal(on_host, (state, metrics["skipped"]))
    assert state.controls["average"]["count"] == 4


@pytest.mark.parametrize("condition", [True, False])
def test_assigning_on_the_device_keeps_every_bit(condition, gpu):
    odd = torch.tensor([-0.0, torch.nan, torch.inf, 1e-42, 1.5])
    dtypes = (torch.float32, torch.float64, torch.bfloat16, torch.complex128, torch.bool)
    targets = [*(odd.to(dtype, copy=True) for dtype in dtypes), torch.tensor(-(2**63))]
    sources = [*(odd.flip(0).to(dtype) for dtype in dtypes), torch.tensor(7)]
    targets, sources = map_tensors(torch.Tensor.cuda, (targets, sources))
    expected = clone((sources if condition else targets, sources))
    assign_if_(torch.tensor(condition).cuda(), targets, sources)
    assert_trees_equal((targets, sources), expected)


def test_the_backward_pass_stays_on_the_calling_thread():
    def noting(model, x):
        seen.append(torch.autograd.is_multithreading_enabled())
        return loss(model, x)

    seen, model, optimizer = [], nn.Linear(4, 1), ps.sgd(0.1, 0.9)
    ps.make_train_step(model, noting, optimizer)(ps.init_state(model, optimizer), torch.ones(2, 4))
    assert (set(seen), torch.autograd.is_multithreading_enabled()) == ({False}, True)
