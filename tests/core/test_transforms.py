"""The built-in optimizers and clippings match `torch.optim`."""

import pytest
import torch

import purestep as ps
from purestep.testing import assert_pure


def problem():
    generator = torch.Generator().manual_seed(0)
    shapes = {"a.weight": (5, 3), "a.bias": (5,), "b.weight": (37,)}
    params, *grads = (
        {n: torch.randn(shape, generator=generator) for n, shape in shapes.items()} for _ in range(13)
    )
    return params, grads


def ours(transform, params, grads):
    state = transform.init(params)
    for step_grads in grads:
        params, state = transform.update(params, step_grads, state)
    return params


def theirs(make, params, grads, before_step=lambda params: None):
    params = {name: torch.nn.Parameter(param.clone()) for name, param in params.items()}
    optimizer = make(params)
    for step_grads in grads:
        for name, param in params.items():
            param.grad = step_grads[name].clone()
        before_step(list(params.values()))
        optimizer.step()
    return {name: param.detach() for name, param in params.items()}


@pytest.mark.parametrize(
    ("transform", "oracle", "options"),
    [
        (ps.sgd, torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
        (ps.sgd, torch.optim.SGD, {"momentum": 0.0}),
        (ps.sgd, torch.optim.SGD, {"momentum": 0.5, "nesterov": True}),
        (ps.adam, torch.optim.Adam, {"weight_decay": 0.1, "betas": (0.8, 0.9)}),
        (ps.adamw, torch.optim.AdamW, {"weight_decay": 0.1, "eps": 1e-3}),
        (ps.adamax, torch.optim.Adamax, {"weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-3}),
        (ps.rmsprop, torch.optim.RMSprop, {"weight_decay": 0.1, "alpha": 0.9, "eps": 1e-3}),
    ],
)
def test_optimizers_match_torch(transform, oracle, options):
    params, grads = problem()
    expected = theirs(lambda p: oracle(p.values(), lr=0.05, foreach=False, **options), params, grads)
    optimizer = transform(0.05, **options)
    torch.testing.assert_close(ours(optimizer, params, grads), expected)
    assert_pure(
        lambda state, g: optimizer.update(state[0], g, state[1]), (params, optimizer.init(params)), grads[0]
    )


def test_patterns_match_parameter_groups():
    params, grads = problem()
    settings = {"a.weight": (0.1, 0.2), "a.bias": (0.1, 0.0), "b.weight": (0.01, 0.2)}

    def adamw_with_groups(p):
        return torch.optim.AdamW(
            [{"params": [p[n]], "lr": lr, "weight_decay": wd} for n, (lr, wd) in settings.items()]
        )

    optimizer = ps.adamw([("a.*", 0.1), ("*", 0.01)], weight_decay=[("*.bias", 0.0), ("*", 0.2)])
    torch.testing.assert_close(ours(optimizer, params, grads), theirs(adamw_with_groups, params, grads))


@pytest.mark.parametrize(
    ("clip", "oracle", "limit"),
    [
        (ps.clip_by_norm, torch.nn.utils.clip_grad_norm_, 7.5),
        (ps.clip_by_value, torch.nn.utils.clip_grad_value_, 0.3),
    ],
)
def test_clipping_matches_torch(clip, oracle, limit):
    params, grads = problem()
    expected = theirs(lambda p: torch.optim.SGD(p.values(), 0.1), params, grads, lambda p: oracle(p, limit))
    torch.testing.assert_close(ours(ps.chain([clip(limit), ps.sgd(0.1, 0.0)]), params, grads), expected)


def test_lookahead_follows_its_formula():
    params, grads = problem()
    fast = slow = params["b.weight"]
    for count, step_grads in enumerate(grads, 1):
        fast = fast - 0.1 * step_grads["b.weight"]
        if count % 5 == 0:
            fast = slow = slow + 0.5 * (fast - slow)
    torch.testing.assert_close(
        ours(ps.chain([ps.sgd(0.1, 0.0), ps.lookahead()]), params, grads)["b.weight"], fast
    )


@pytest.mark.parametrize(
    ("rates", "message"),
    [
        ([("c.*", 1), ("*", 1)], "'c.*' matches no parameter"),
        ([("a.*", 1)], "No learning_rate pattern matches b.weight"),
        ([("*", 1), ("a.*", 1)], "has no effect"),
    ],
)
def test_a_pattern_that_does_nothing_is_an_error(rates, message):
    with pytest.raises(ps.UserError, match=message):
        ps.sgd(rates, 0.9).init(problem()[0])
