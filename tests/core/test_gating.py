"""The step as a GPU runs it: gated on the device, without host reads and without a copy of the state."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import nn

import purestep as ps
from purestep.core.averaging import Ema, averaging, new_average
from purestep.core.gating import assign_if_
from purestep.core.trees import clone
from purestep.testing import assert_trees_equal
from tests.fake_gpu import Operators, as_on_a_gpu, tensors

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
    with ps.seeded(ps.key(0)), torch.device(device):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(layers)))
    step, state = ps.make_train_step(model, loss, optimizer, **options), ps.init_state(model, optimizer)
    if average:
        return averaging(step, Ema(0.9), 10), state.replace(controls={"average": new_average(state)})
    return step, state


def on_meta(optimizer, **options):
    """The state, and the calls of a donating step that touch the device."""
    step, state = build(optimizer, device="meta", **options)
    batch = torch.zeros(8, 4, device="meta")
    with Operators() as operators:
        step.donating(state, batch)  # A tensor on the meta device has no values, so a host read would raise.
    return state, [call for call in operators.calls if any(x.is_meta for x in tensors(call[1:]))]


def copies_of_state(optimizer, **options):
    state, calls = on_meta(optimizer, **options)
    own = {x.untyped_storage() for x in tensors((state.params, state.opt_state, state.controls))}
    sources = {"clone": 0, "_to_copy": 0, "cat": 0, "copy_": 1, "_foreach_copy_": 1, "where": slice(None)}
    copied = [
        args[sources[name]] for op, args, *_ in calls if (name := op.overloadpacket.__name__) in sources
    ]
    return sum(x.untyped_storage() in own for x in tensors(copied) if x.ndim)


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("options", [{}, {"shards": 4, "average": True}], ids=["plain", "shards and EMA"])
def test_a_donating_step_copies_no_weight_and_no_moment(name, options):
    assert copies_of_state(FUSED[name], **options) == 0


def test_an_optimizer_without_a_fused_kernel_copies_each_leaf_once():
    assert copies_of_state(OTHERS["adamax"]) == 3 * 8  # the weights and two moments


@pytest.mark.parametrize("name", [*FUSED, "adamax"])
@pytest.mark.parametrize("shards", [1, 4])
def test_the_kernels_around_the_model_do_not_grow_with_its_layers(name, shards):
    def kernels(layers):
        _, calls = on_meta((FUSED | OTHERS)[name], layers=layers, shards=shards)
        names = (op.overloadpacket.__name__ for op, *_ in calls if not op.is_view)
        of_the_model = ("addmm", "mm", "sum", "add_", "native_batch_norm", "native_batch_norm_backward")
        return Counter(name for name in names if name not in of_the_model and not name.startswith("empty"))

    assert kernels(2) == kernels(5)


@pytest.mark.parametrize("name", [*FUSED, *OTHERS])
def test_the_gate_on_the_device_gives_the_bits_of_a_branch_on_the_host(name):
    step, state = build((FUSED | OTHERS)[name], shards=2, average=True, skip_nonfinite=True)
    batches = torch.randn(7, 8, 4, generator=torch.Generator().manual_seed(0))
    batches[[0, 3, 4], 0, 0] = torch.tensor([torch.nan, torch.inf, torch.nan])
    own = clone(state)
    for batch in batches:
        state, metrics = step(state, batch)
        with as_on_a_gpu():
            own, own_metrics = step.donating(own, batch)
        assert_trees_equal((own, own_metrics["skipped"]), (state, metrics["skipped"]))
    assert state.controls["average"]["count"] == 4


@pytest.mark.parametrize("condition", [True, False])
def test_assigning_on_the_device_keeps_every_bit(condition, fake_gpu):
    odd = torch.tensor([-0.0, torch.nan, torch.inf, 1e-42, 1.5])
    dtypes = (torch.float32, torch.float64, torch.bfloat16, torch.complex128, torch.bool)
    targets = [*(odd.to(dtype, copy=True) for dtype in dtypes), torch.tensor(-(2**63))]
    sources = [*(odd.flip(0).to(dtype) for dtype in dtypes), torch.tensor(7)]
    expected = clone((sources if condition else targets, sources))
    assign_if_(torch.tensor(condition), targets, sources)
    assert_trees_equal((targets, sources), expected)


def test_the_backward_pass_stays_on_the_calling_thread():
    def noting(model, x):
        seen.append(torch.autograd.is_multithreading_enabled())
        return loss(model, x)

    seen, model, optimizer = [], nn.Linear(4, 1), ps.sgd(0.1, 0.9)
    ps.make_train_step(model, noting, optimizer)(ps.init_state(model, optimizer), torch.ones(2, 4))
    assert (set(seen), torch.autograd.is_multithreading_enabled()) == ({False}, True)
