"""Schedules follow their formulas, and match torch's."""

import math
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler

import purestep as ps


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (ps.constant(10, warmup_from=0.2), [0.2, 0.6, 1, 1, 1]),
        (ps.linear(0.1), [0, 0.5, 1, 2 / 3, 0]),
        (ps.cosine(10), [0, 0.5, 1, math.cos(math.pi / 6) ** 2, 0]),
        (ps.multistep([40, 0.9], warmup=10), [0, 0.5, 1, 0.1, 0.01]),
    ],
)
def test_schedules(schedule, expected):
    assert [schedule(step, 100) for step in (0, 5, 10, 40, 100)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ps.constant, lambda optimizer: lr_scheduler.ConstantLR(optimizer, 1.0)),
        (ps.linear, lambda optimizer: lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 15)),
        (ps.cosine, lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 15)),
        (partial(ps.multistep, [8, 12]), lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [3, 7])),
    ],
)
def test_a_constant_warm_up_is_torchs(ours, theirs):
    schedule = ours(warmup=0.25, warmup_from=1 / 3, warmup_method="constant")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    held = lr_scheduler.ConstantLR(optimizer, 1 / 3, total_iters=5)
    scheduler = lr_scheduler.SequentialLR(optimizer, [held, theirs(optimizer)], [5])
    for step in range(20):
        assert schedule(step, 20) == pytest.approx(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(
    ("method", "message"), [("constant", "warmup_from above 0"), ("flat", "one of 'linear', 'constant'")]
)
def test_a_warm_up_that_cannot_work_is_an_error(method, message):
    with pytest.raises(ps.UserError, match=message):
        ps.cosine(10, warmup_method=method)
