"""Ordinary code that could train wrongly without a word either works or is refused."""

import copy
import random
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from transformers import BatchEncoding

import purestep as ps
from purestep.testing import assert_pure, assert_trees_equal
from tests.core.small_models import X, squares, take_step


@dataclass(frozen=True)
class Example:
    x: torch.Tensor
    names: list


def test_a_scalar_loss_on_ragged_examples_counts_examples_and_not_their_lengths():
    def loss_fn(model, batch):
        return torch.stack([model(x).mean() for x in batch["rows"]]).mean()

    model, batch = nn.Linear(3, 2), {"rows": [X[:1], X[1:]]}
    torch.testing.assert_close(*(take_step(loss_fn, None, batch, model, shards=n)[0].params for n in (1, 2)))
    by_hand = ps.Sharded([{"rows": [x]} for x in batch["rows"]])
    with pytest.raises(ps.UserError, match="Return Mean"):
        take_step(lambda *x: loss_fn(*x).abs(), None, by_hand, model, shards=2)


def test_a_loss_may_draw_from_python_and_numpy():
    model, optimizer = nn.Linear(3, 2), ps.sgd(0.1, 0.9)
    step = ps.make_train_step(
        model, lambda m, x: squares(m, x * np.random.rand() * random.random()), optimizer
    )
    state = ps.init_state(model, optimizer)
    assert_pure(step, state, X)
    assert step(state, X)[1]["loss"] != step(state.replace(step=state.step + 1), X)[1]["loss"]


def test_a_scalar_loss_counts_as_a_mean_over_unequal_shards():
    model = nn.Linear(3, 2)
    results = [take_step(lambda model, x: model(x).square().mean(), model=model, shards=n) for n in (1, 3)]
    torch.testing.assert_close(*((state.params, metrics["loss"].float()) for state, metrics in results))


def two_terms(model, x):
    return ps.Loss({"first": squares(model, x), "second": ps.Mean(model(x).square().sum(), 2 * len(x))})


@pytest.mark.parametrize("shards", [1, 2])
def test_counts_that_disagree_with_the_loss_name_the_term(shards):
    take_step(two_terms, shards=shards, counts=lambda x: {"first": len(x), "second": 2 * len(x)})
    with pytest.raises(ps.UserError, match="term 'second'"):
        take_step(two_terms, shards=shards, counts=lambda x: {"first": len(x), "second": len(x)})


def test_on_a_gpu_wrong_counts_fail_without_a_host_wait(gpu):
    options = {"shards": 2, "counts": lambda x: {"first": len(x), "second": len(x)}}
    with pytest.raises(RuntimeError, match="term 'second'"):
        take_step(two_terms, batch=X.cuda(), model=nn.Linear(3, 2).cuda(), **options)
    assert gpu.steps[-1].kernels["_assert_async"] == 1  # that of the first term, which has passed
    assert not [wait for wait in gpu.steps[-1].waits if "core/gradients.py" in wait]


def test_a_weight_that_names_no_term_is_refused():
    with pytest.raises(ps.UserError, match="Did you mean second"):
        take_step(lambda model, x: two_terms(model, x)._replace(weights={"secnod": 2.0}))


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: ps.chain([ps.clip_by_norm(1.0), x])])
def test_a_transform_that_returns_new_values_is_refused(wrap):
    def update(params, grads, state, lr_scale):
        return {name: param - grads[name] for name, param in params.items()}, state

    with pytest.raises(ps.UserError, match="in place"):
        take_step(optimizer=wrap(ps.Transform(lambda params: (), update)))


@pytest.mark.parametrize("is_finite", [True, False])
def test_a_transform_may_put_new_tensors_into_its_dictionaries(is_finite, gpu):
    def update_(params, grads, state, lr_scale):
        params.update({name: param - grads[name] for name, param in params.items()})

    model, batch = nn.Linear(3, 2).cuda(), (X if is_finite else X * torch.nan).cuda()
    optimizers = ps.Transform(lambda params: (), update_), ps.sgd(1.0, momentum=0.0)
    assert_trees_equal(*(take_step(squares, optimizer, batch, model)[0].params for optimizer in optimizers))


@pytest.mark.parametrize("after", [[], [ps.lookahead()], [ps.clip_weights(1.0)]])
@pytest.mark.parametrize(
    "optimizer", [ps.sgd(0.1, 0.9), ps.chain([ps.rmsprop(0.1)]), ps.from_torch(torch.optim.Adam)]
)
def test_clipping_after_the_optimizer_is_refused(optimizer, after):
    ps.chain([ps.clip_by_norm(1.0), optimizer, *after])
    with pytest.raises(ps.UserError, match="clipping comes after"):
        ps.chain([optimizer, ps.clip_by_norm(1.0), *after])


@pytest.mark.parametrize(
    ("batch", "mutate"),
    [
        ({"a": np.zeros(2000)}, lambda batch: batch["a"].put(1000, 1)),
        ({"a": np.array(["x", "y"])}, lambda batch: batch["a"].put(0, "z")),
        (Example(torch.zeros(2000), []), lambda batch: batch.x[1000].add_(1)),
        (SimpleNamespace(inner=[torch.zeros(2)]), lambda batch: batch.inner[0].add_(1)),
        (BatchEncoding({"a": torch.zeros(2)}), lambda batch: batch.pop("a")),
    ],
)
def test_assert_pure_sees_inside_arrays_and_objects(batch, mutate):
    assert_pure(lambda state, batch: state, X, batch)
    with pytest.raises(AssertionError, match="changed its arguments"):
        assert_pure(lambda state, batch: (mutate(batch), state)[1], X, batch)


@pytest.mark.parametrize("backward", ["func", "autograd"])
def test_an_embedding_with_a_max_norm_is_pure_and_trains_as_in_pytorch(backward):
    model, optimizer, ids = nn.Embedding(5, 8, max_norm=0.5), ps.sgd(0.1, momentum=0.0), torch.tensor([1, 3])
    step, state = (
        ps.make_train_step(model, squares, optimizer, backward=backward),
        ps.init_state(model, optimizer),
    )
    assert_pure(step, state, ids, model)
    assert_pure(ps.make_eval_step(model, squares), state, ids, model)
    oracle = copy.deepcopy(model)
    squares(oracle, ids).value().backward()
    torch.testing.assert_close(step(state, ids)[0].params["weight"], oracle.weight - 0.1 * oracle.weight.grad)
    with pytest.raises(ps.UserError, match="overwrites the weight weight"):
        take_step(batch=ids, model=model, shards=2, backward=backward)
