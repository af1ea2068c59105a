"""CUDA graphs, on the stand-in. The eager step is the oracle for every bit."""

import logging
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import purestep as ps
from purestep.core.graphs import graphed as graphs
from purestep.core.trees import clone
from purestep.testing import assert_pure, assert_trees_equal

CUDA = torch.device("cuda", 0)
OPTIMIZER = ps.chain([ps.clip_by_norm(1.0), ps.adamw(0.05), ps.lookahead(2)])


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("purestep"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("purestep"), "handlers", [])
    return lambda: [record.getMessage() for record in caplog.records if record.name == "purestep"]


def loss(model, batch):
    logits = model(batch["x"].mean(1)) * batch.get("gain", 1.0)
    return ps.Mean(F.cross_entropy(logits.float(), batch["y"], reduction="sum"), len(batch["y"]))


def batch(seed, length=3, rows=6, device=CUDA):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, length, 5, generator=generator)
    return {"x": x.to(device), "y": torch.randint(4, (rows,), generator=generator).to(device)}


def build(loss_fn=loss, scaler=None, device=CUDA, **options):
    """The eager step, the one with graphs, and a state."""
    with ps.seeded(ps.key(0)):
        model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 4))
    model.to(device)
    eager, graphed = (
        ps.make_train_step(
            model, loss_fn, OPTIMIZER, schedule=ps.cosine(2), total_steps=20, cuda_graphs=on, **options
        )
        for on in (False, True)
    )
    return eager, graphed, ps.init_state(model, OPTIMIZER, frozen=["0.bias"], scaler=scaler)


def assert_same_steps(eager, graphed, state, batches):
    """The results are compared only at the end, so that a later replay can't have overwritten one."""
    graphed_state, expected, actual = clone(state), [], []
    for step_batch in batches:
        state, metrics = eager(state, step_batch)
        expected.append((state, metrics))
        graphed_state, metrics = graphed.donating(graphed_state, step_batch)
        actual.append((clone(graphed_state), metrics))
    assert_trees_equal(actual, expected)
    return [metrics for _, metrics in actual]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_one_graph_follows_the_seed_the_batch_and_the_schedule(precision, gpu, warnings):
    assert_same_steps(*build(precision=precision), map(batch, range(6)))
    assert ([graph.replays for graph in gpu.graphs], warnings()) == ([6], [])


def test_shards_share_a_graph_and_are_copied_out_before_they_are_added(gpu):
    batches = [ps.Sharded([batch(4 * step + shard) for shard in range(4)]) for step in range(3)]
    assert_same_steps(*build(shards=4), batches)
    assert [graph.replays for graph in gpu.graphs] == [12]


def test_each_length_has_a_graph_and_they_replay_in_any_order(gpu):
    eager, graphed, state = build()
    assert_same_steps(
        eager, graphed, state, [batch(n, length) for n, length in enumerate([2, 4, 2, 6, 4, 2])]
    )
    assert [graph.replays for graph in gpu.graphs] == [3, 2, 1]


def test_graphs_share_their_buffers_and_read_the_weights_in_place(gpu):
    weights, seen = {"w": torch.ones(3, device=CUDA)}, []

    def function(weights, x):
        seen.append(weights["w"].data_ptr())
        return {"y": weights["w"] * x.sum()}

    graphed = graphs.Graphed(function)
    for length in (1, 2, 3):
        assert (
            graphed(ps.key(0), CUDA, weights, torch.ones(length, device=CUDA))["y"].tolist() == [length] * 3
        )
    assert set(seen) == {weights["w"].data_ptr()}
    assert [role for role, *_ in graphed._buffers].count("output") == 1


def test_weights_that_move_are_followed_and_the_old_ones_stay_intact(gpu):
    eager, graphed, state = build()
    states, expected = [clone(state)], [state]
    for seed in range(5):
        states.append(graphed(states[-1], batch(seed, 2 + seed % 2))[0])
        expected.append(eager(expected[-1], batch(seed, 2 + seed % 2))[0])
    assert_trees_equal(states, expected)
    assert [graph.replays for graph in gpu.graphs] == [1, 2, 2]
    assert_pure(graphed, states[2], batch(9))


def test_an_fp16_overflow_is_skipped_and_the_graph_follows_the_scale(gpu):
    steps = build(scaler=ps.loss_scaler(2.0**21, growth_interval=2), precision="fp16")
    metrics = assert_same_steps(*steps, map(batch, range(12)))
    assert {bool(step_metrics["skipped"]) for step_metrics in metrics} == {False, True}
    assert len(gpu.graphs) == 1


def test_a_plain_value_in_the_batch_is_never_frozen(gpu):
    assert_same_steps(*build(), [batch(n) | {"gain": gain} for n, gain in enumerate([1.0, 2.0, 1.0])])
    assert len(gpu.graphs) == 2


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :1].expand(-1, 3, -1),
        lambda x: x[:, ::2],
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: F.pad(x.flatten(), (1, 0))[1:].view(x.shape),
    ],
    ids=["expanded", "with gaps", "transposed", "misaligned"],
)
def test_a_graph_sees_the_layout_that_the_eager_step_sees(view, gpu, warnings):
    layouts = set()

    def noting(model, batch):
        layouts.add((batch["x"].stride(), batch["x"].storage_offset()))
        return loss(model, batch)

    assert_same_steps(*build(noting), [batch(n) | {"x": view(batch(n)["x"])} for n in range(3)])
    assert (len(layouts), len(gpu.graphs), warnings()) == (1, 1, [])


def test_shapes_beyond_the_limit_run_eagerly(gpu, warnings, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 2)
    assert_same_steps(*build(), [batch(n, length) for n, length in enumerate([1, 2, 3, 4, 1])])
    assert [graph.replays for graph in gpu.graphs] == [2, 1]
    (warning,) = warnings()
    assert "more than 2 shapes" in warning


def reading_on_the_host(model, batch):
    return loss(model, batch | {"gain": 1 + batch["x"].max().item()})


def freezing_the_seed(model, batch):
    return loss(model, batch | {"gain": 1 + torch.initial_seed() % 1000 / 1000})


def synchronizing(model, batch):
    torch.cuda.synchronize()  # The warm-up doesn't notice this wait, so it aborts the capture.
    return loss(model, batch)


def drawing(draw):
    return lambda model, batch: loss(model, batch | {"gain": 1 + 0 * draw()})


@pytest.mark.parametrize(
    ("loss_fn", "extra", "reason"),
    [
        (reading_on_the_host, {}, f"the host wait for the GPU at {__file__}:"),
        (freezing_the_seed, {}, "other bits than the eager step in grads/0.weight"),
        (drawing(random.random), {}, "random numbers on the CPU"),
        (drawing(lambda: torch.rand(())), {}, "random numbers on the CPU"),
        (synchronizing, {}, "the capture failed"),
        (drawing(np.random.rand), {}, "random numbers on the CPU"),
        (loss, {"names": np.zeros(6)}, "holds a ndarray"),
        (loss, {"other": torch.zeros(6)}, "isn't a dense one on cuda:0"),
    ],
)
def test_a_step_that_cannot_be_a_graph_says_why_once_and_runs_eagerly(loss_fn, extra, reason, gpu, warnings):
    assert_same_steps(*build(loss_fn), [batch(n, 1 + n) | extra for n in range(3)])
    (warning,) = warnings()
    assert reason in warning


def test_graphs_give_way_when_memory_runs_out(gpu, warnings):
    failures = [torch.OutOfMemoryError()]

    def function(weights, x):
        if len(x) == 2 and failures:
            raise failures.pop()
        return x + 1

    graphed = graphs.Graphed(function)
    for length in (1, 2, 1):
        assert graphed(ps.key(0), CUDA, (), torch.ones(length, device=CUDA)).tolist() == [2] * length
    assert ([graph.replays for graph in gpu.graphs], graphed._buffers) == ([1], {})
    assert "memory" in warnings()[0]


def test_an_error_of_the_loss_is_not_taken_for_a_failed_capture(gpu, warnings):
    _, graphed, state = build()
    with pytest.raises(KeyError):
        graphed(state, {})
    assert warnings() == []


def test_without_a_gpu_the_step_runs_eagerly(warnings):
    assert_same_steps(*build(device="cpu"), [batch(seed, device="cpu") for seed in range(2)])
    assert warnings() == ["The step runs without CUDA graphs, because the state is on the device cpu."]
