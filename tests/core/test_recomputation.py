"""A recomputed module gives the same bits, or is refused."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import purestep as ps
from purestep.testing import assert_trees_equal
from tests.core.small_models import X, take_step


@pytest.mark.parametrize("backward", ["func", "autograd"])
def test_recomputing_runs_hooks_once_and_takes_hidden_constants(backward):
    def loss_fn(model, x):
        return model[0](x, extra=SimpleNamespace(x=X)).square().sum()

    model = nn.ModuleList([Inner(lambda extra: extra.x)])
    model[0].register_forward_hook(lambda module, inputs, output: 2 * output)
    assert_trees_equal(
        *(take_step(loss_fn, model=model, recompute=patterns, backward=backward) for patterns in ([], ["0"]))
    )


class Inner(nn.Linear):
    def __init__(self, use):
        super().__init__(3, 3)
        self.use = use

    def forward(self, x, extra):
        return super().forward(x) + self.use(extra)


@pytest.mark.parametrize("backward", ["func", "autograd"])
@pytest.mark.parametrize(
    ("make", "use", "problem"),
    [
        (lambda x: SimpleNamespace(x=x), lambda extra: extra.x, "hides tensors"),
        (lambda x: lambda: x, lambda extra: extra(), "hides tensors"),
        (lambda x: [], lambda extra: extra.append(1) or len(extra), "is changed"),
        (lambda x: SimpleNamespace(n=0), lambda extra: setattr(extra, "n", 1) or 0, "is changed"),
        (lambda x: torch.ones(3), lambda extra: extra.mul_(2), "is changed"),
    ],
)
def test_recomputing_refuses_an_argument_that_hides_tensors_or_is_mutated(make, use, problem, backward):
    def loss_fn(model, x):
        return model[1](x, extra=make(model[0](x))).sum()

    model = nn.ModuleList([nn.Linear(3, 3), Inner(use)])
    with pytest.raises(ps.UserError, match=f"argument extra .* {problem}"):
        take_step(loss_fn, model=model, recompute=["1"], backward=backward)
