"""Cutting a batch into shards gives the whole batch's loss, gradient and buffers, or is refused."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

import purestep as ps
from purestep.testing import assert_pure, assert_trees_equal
from tests.commands import log_lines
from tests.plain_loop import SGD, in_order, plain_sgd, train_by_steps, train_plainly, weights_of


def make_rows():
    """The first batch's rows all have five labels. The others have from none to five."""
    generator, rows = torch.Generator().manual_seed(0), []
    for index in range(28):
        labels = torch.randint(4, (5,), generator=generator)
        if index < 7:
            label_count = 5
        elif index > 9:
            label_count = index * index % 6
        else:
            label_count = 0
        labels[label_count:] = -100
        rows.append({"x": torch.randn(5, 3, generator=generator), "y": labels})
    return rows


ROWS = make_rows()
BATCHES = in_order(ROWS, 7, 4)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 4))


def tokens(model, batch, **options):
    return F.cross_entropy(model(batch["x"]).flatten(0, 1), batch["y"].flatten(), **options)


def masked_errors(model, batch):
    return model(batch["x"]).square().sum(2) * (batch["y"] >= 0), batch["y"] >= 0


def loss_added_in_place(model, batch):
    loss = tokens(model, batch)
    loss += 0.1 * model(batch["x"]).abs().sum()
    loss /= 2
    return loss


LOSSES = {
    "a mean over tokens": tokens,
    "weighted and smoothed": lambda *x: tokens(*x, weight=torch.arange(1.0, 5), label_smoothing=0.1),
    "by a criterion": lambda model, batch: nn.CrossEntropyLoss()(model(batch["x"]).mT, batch["y"]),
    "a sum": lambda *x: 0.1 * tokens(*x, reduction="sum"),
    "a sum over a mask's sum": lambda *x: (parts := masked_errors(*x))[0].sum() / parts[1].sum().clamp(min=1),
    "a sum over a Python count": lambda *x: (parts := masked_errors(*x))[0].sum() / parts[1].sum().item(),
    "a sum over a constant": lambda *x: masked_errors(*x)[0].sum() / 100,
    "a mean of chosen elements": lambda *x: (parts := masked_errors(*x))[0][parts[1]].mean(),
    "a sum of means over the batch": lambda model, batch: model(batch["x"]).square().mean(0).sum() / 10,
    "a mean times the batch's size": lambda model, batch: model(batch["x"]).square().mean() * len(batch["x"]),
    "a loop over the examples": lambda model, batch: sum(model(x).square().mean() for x in batch["x"]) / 7,
    "tokens, examples and weights": lambda model, batch: (
        tokens(model, batch) - F.mse_loss(model(batch["x"]), batch["x"][..., :1].expand(-1, -1, 4)) * 0.3
        + 0.01 * sum(param.square().sum() for param in model.parameters()) + 1
    ),
    "a learned weight": lambda model, x: (-model[2].bias[0]).exp() * tokens(model, x) + model[2].bias[0],
    "a stack of means": lambda *x: torch.stack([tokens(*x), masked_errors(*x)[0].mean()]).sum(),
    "a mean without NaN": lambda *x: (parts := masked_errors(*x))[0].where(parts[1], torch.nan).nanmean(),
    "weighted squares": lambda m, x: F.mse_loss(m(x["x"])[..., 0], x["x"][..., 0], weight=x["y"] >= 0),
    "added up in place": loss_added_in_place,
    "checkpointed": lambda model, batch: checkpoint(tokens, model, batch, use_reentrant=False),
}  # fmt: skip


@pytest.mark.parametrize("name", LOSSES)
def test_a_scalar_gives_the_whole_batchs_gradient(name):
    oracle = train_plainly(network(), LOSSES[name], plain_sgd, BATCHES)
    state = train_by_steps(network(), LOSSES[name], SGD, BATCHES, shards=3)
    torch.testing.assert_close(state.params, weights_of(oracle))


@pytest.mark.parametrize("name", ["a mean over tokens", "a sum", "tokens, examples and weights"])
def test_so_it_does_in_fit_across_a_resume_and_in_validation(name, run):
    options = {"workdir": run, "steps": 4, "batch_size": 7, "shards": 3, "shuffle": False}
    options |= {"validation": ROWS, "eval_batch_size": 3}
    ps.fit(network(), LOSSES[name], SGD, ROWS, stop_after=2, **options)
    state = ps.fit(network(), LOSSES[name], SGD, ROWS, **options)
    assert_trees_equal(ps.fit(network(), LOSSES[name], SGD, ROWS, replay=True, **options), state)
    oracle = train_plainly(network(), LOSSES[name], plain_sgd, BATCHES)
    torch.testing.assert_close(state.params, weights_of(oracle))
    expected = LOSSES[name](oracle, in_order(ROWS, 28, 1)[0]).item()
    assert log_lines(run)[-1]["val/loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("options", [{"backward": "func"}, {"cuda_graphs": True}], ids=str)
def test_so_it_does_under_torch_func_and_with_graphs(options, gpu):
    state = train_by_steps(network(), loss_added_in_place, SGD, BATCHES, "cuda", shards=3, **options)
    torch.testing.assert_close(
        state.params, weights_of(train_plainly(network(), loss_added_in_place, plain_sgd, BATCHES))
    )


@pytest.mark.long
def test_so_it_does_when_compiled():
    state = train_by_steps(network(), tokens, SGD, BATCHES, shards=2, compile=True)
    torch.testing.assert_close(state.params, weights_of(train_plainly(network(), tokens, plain_sgd, BATCHES)))


@pytest.mark.long
def test_a_reduction_that_the_compiler_hides_is_refused():
    with pytest.raises(ps.UserError, match=r"Under compile.* Build it outside"):
        train_by_steps(network(), LOSSES["by a criterion"], SGD, BATCHES, shards=2, compile=True)


def test_the_bits_do_not_depend_on_which_batches_the_step_has_seen():
    model = network()
    fresh, used = (ps.make_train_step(model, loss_added_in_place, SGD, shards=2) for _ in range(2))
    state, even = ps.init_state(model, SGD), in_order(ROWS, 6, 1)[0]
    used(state, BATCHES[2])
    assert_trees_equal(used(state, even), fresh(state, even))
    assert_trees_equal(used(state, BATCHES[3]), fresh(state, BATCHES[3]))


def test_a_loss_of_several_terms_needs_no_counts():
    def terms(model, batch):
        total, mask = masked_errors(model, batch)
        return ps.Loss({"words": ps.Mean(total.sum(), mask.sum()), "rows": ps.Mean(total.sum(), len(mask))})

    states = (train_by_steps(network(), terms, SGD, BATCHES, shards=shards) for shards in (1, 3))
    torch.testing.assert_close(*(state.params for state in states))


def test_a_language_models_own_loss_gives_the_whole_batchs_gradient():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, ids = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, vocab_size=30)), torch.randint(30, (4, 9))
    batch = {
        "input_ids": ids,
        "labels": ids.masked_fill(torch.arange(9) > torch.tensor([[1], [2], [8], [7]]), -100),
    }
    oracle = train_plainly(copy.deepcopy(model), lambda m, x: m(**x).loss, plain_sgd, [batch] * 2)
    state = train_by_steps(model, lambda m, x: m(**x).loss, SGD, [batch] * 2, shards=4)
    torch.testing.assert_close(state.weights(), weights_of(oracle))


def contrastive(left, right, scale=10.0):
    logits = F.normalize(left) @ F.normalize(right).T * scale
    return (
        F.cross_entropy(logits, labels := torch.arange(len(left))) + F.cross_entropy(logits.T, labels)
    ) / 2


def in_batch_negatives(model, batch):
    return contrastive(model(batch["x"][:, 0]), model(batch["x"][:, 1]), model[2].bias[0].exp())


NOT_DECOMPOSABLE = {
    "contrastive": in_batch_negatives,
    "contrastive, as a Mean": lambda m, x: ps.Mean(in_batch_negatives(m, x) * len(x["x"]), len(x["x"])),
    "a root of a mean": lambda model, batch: model(batch["x"]).pow(4).mean().sqrt(),
    "a variance over the batch": lambda model, batch: model(batch["x"]).var(0).mean(),
}


@pytest.mark.parametrize("name", NOT_DECOMPOSABLE)
def test_a_loss_that_depends_on_the_cut_is_refused_unless_that_is_meant(name, run):
    options = {"workdir": run, "steps": 1, "batch_size": 6, "shards": 2}
    with pytest.raises(ps.UserError, match=r"Mean\(total, count\).*WholeBatch.*loss_per_shard=True"):
        train_by_steps(network(), NOT_DECOMPOSABLE[name], SGD, BATCHES, shards=2)
    with pytest.raises(ps.UserError, match="depends on how the batch is cut"):
        ps.fit(network(), NOT_DECOMPOSABLE[name], SGD, ROWS, **options)
    assert ps.fit(network(), NOT_DECOMPOSABLE[name], SGD, ROWS, loss_per_shard=True, **options).step == 1


def test_with_one_example_in_each_shard_it_is_refused_too(run):
    with pytest.raises(ps.UserError, match="WholeBatch"):
        ps.fit(network(), in_batch_negatives, SGD, ROWS, workdir=run, steps=1, batch_size=4, shards=4)


def over_the_whole_batch(model, batch):
    outputs = model(batch["x"][:, 0]), model(batch["x"][:, 1])
    return ps.WholeBatch(outputs, lambda sides: contrastive(*sides, model[2].bias[0].exp()))


@pytest.mark.parametrize(
    "options", [{"shards": 1}, {"shards": 3}, {"shards": 7, "backward": "func"}], ids=str
)
def test_a_whole_batch_has_the_unsharded_gradient_and_sees_one_shard_at_a_time(options):
    model, sizes = network(), []
    # The check of the first step runs two shards at once, but without a gradient.
    model.register_forward_pre_hook(
        lambda module, inputs: sizes.append(len(inputs[0]) * torch.is_grad_enabled())
    )
    state = train_by_steps(model, over_the_whole_batch, SGD, BATCHES, **options)
    assert max(sizes) == -(-7 // options["shards"])
    torch.testing.assert_close(
        state.params, weights_of(train_plainly(network(), in_batch_negatives, plain_sgd, BATCHES))
    )
    assert_pure(ps.make_train_step(model, over_the_whole_batch, SGD, **options), state, BATCHES[0], model)


def test_both_of_its_passes_draw_the_same_dropout():
    model = nn.Sequential(nn.Linear(3, 6), nn.Dropout(), nn.Linear(6, 4))
    state, oracle, sides = ps.init_state(model, SGD), copy.deepcopy(model), []
    batch = in_order(ROWS, 6, 1)[0]

    def loss_fn(model, batch):
        for shard in range(2):
            with ps.seeded(ps.fold_in(state.rng, 0, shard)):
                sides.append(over_the_whole_batch(model, {"x": batch["x"][3 * shard :][:3]}).outputs)
        return contrastive(*map(torch.cat, zip(*sides, strict=True)), model[2].bias[0].exp())

    after, _ = ps.make_train_step(model, over_the_whole_batch, SGD, shards=2)(state, batch)
    torch.testing.assert_close(after.params, weights_of(train_plainly(oracle, loss_fn, plain_sgd, [batch])))


@pytest.mark.parametrize("wrap", [lambda total, count: total / count, ps.Mean])
def test_a_constant_list_as_long_as_the_batch_is_refused(wrap):
    def loss_fn(model, batch):
        return wrap(model(batch["x"]).square().sum() * sum(batch["weights"]), len(batch["x"]))

    batch = {"x": ROWS[0]["x"][:4], "weights": [1, 2, 3, 4]}
    with pytest.raises(ps.UserError, match=r"list that isn't about its examples, pass Sharded"):
        train_by_steps(network(), loss_fn, SGD, [batch], shards=2)


class Tracking(nn.Linear):
    def __init__(self, names):
        super().__init__(3, 2)
        for name in names:
            self.register_buffer(name, torch.zeros(()))

    def forward(self, x):
        updates = {
            "seen": lambda old: old + len(x),
            "peak": lambda old: old.maximum(x.max()),
            "low": lambda old: old.minimum(x.min()),
            "centre": lambda old: old.lerp(x.mean(), 0.1),
            "calls": lambda old: old + 1,
        }
        for name, old in list(self.named_buffers()):
            setattr(self, name, updates[name](old))
        return super().forward(x)


def squares(model, batch):
    return model(batch["x"]).square().mean()


@pytest.mark.parametrize("name", ["seen", "peak", "centre"])
def test_a_buffer_that_differs_between_shards_is_refused_without_a_rule(name, run):
    with pytest.raises(ps.UserError, match=f"buffer {name} .*buffer_rules"):
        train_by_steps(Tracking([name]), squares, SGD, in_order(ROWS, 8, 1), shards=2)
    with pytest.raises(ps.UserError, match=f"buffer {name} .*buffer_rules"):
        ps.fit(Tracking([name]), squares, SGD, ROWS, workdir=run, steps=1, batch_size=8, shards=2)


def test_one_that_differs_only_in_a_later_step_is_refused_then():
    batches = [{"x": -torch.ones(8, 3)}, in_order(ROWS, 8, 1)[0]]
    train_by_steps(Tracking(["peak"]), squares, SGD, batches[:1], shards=2)
    with pytest.raises(ps.UserError, match="buffer peak "):
        train_by_steps(Tracking(["peak"]), squares, SGD, batches, shards=2)


def test_with_rules_the_buffers_are_those_of_the_whole_batch():
    rules, batches = {"seen": "sum", "peak": "max", "low": "min", "centre": "mean"}, in_order(ROWS, 8, 3)
    model = Tracking([*rules, "calls"])
    state = train_by_steps(model, squares, SGD, batches, shards=4, buffer_rules=rules)
    torch.testing.assert_close(state.weights(), weights_of(train_plainly(model, squares, plain_sgd, batches)))
    assert (state.buffers["seen"], state.buffers["calls"]) == (24, 3)


def test_fp16_overflows_no_sooner_with_shards():
    def loss_fn(model, x):
        return F.softplus(model(x).float()).mean()

    batches = [torch.randn(512, 3)] * 2
    state = train_by_steps(network(), loss_fn, SGD, batches, precision="fp16", shards=2)
    oracle = train_plainly(network(), loss_fn, plain_sgd, batches)
    assert state.scaler.good_steps == 2
    torch.testing.assert_close(state.params, weights_of(oracle), atol=1e-4, rtol=0)


@pytest.mark.parametrize("first_weight", [0.0, 1e-7])
def test_a_term_that_is_still_warming_up_is_checked_too(first_weight):
    def loss_fn(model, batch, step):
        return tokens(model, batch) + (first_weight + step) * in_batch_negatives(model, batch)

    with pytest.raises(ps.UserError, match="depends on how the batch is cut"):
        train_by_steps(network(), loss_fn, SGD, BATCHES[:1], shards=2)


def test_a_loss_that_passes_on_the_first_batch_by_chance_is_checked_again():
    def loss_fn(model, batch):
        errors, mask = masked_errors(model, batch)
        return (errors / mask.float().mean()).mean()

    train_by_steps(network(), loss_fn, SGD, BATCHES[:1], shards=2)
    with pytest.raises(ps.UserError, match="depends on how the batch is cut"):
        train_by_steps(network(), loss_fn, SGD, BATCHES, shards=2)


def test_first_shards_that_count_nothing_are_no_nan():
    batches = [{"x": BATCHES[0]["x"][:6], "y": BATCHES[0]["y"][:6].index_fill(0, torch.arange(4), -100)}]
    state = train_by_steps(network(), tokens, SGD, batches, shards=3)
    torch.testing.assert_close(state.params, weights_of(train_plainly(network(), tokens, plain_sgd, batches)))


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda m, x: ps.WholeBatch(
            m(x["x"][:, :2].transpose(0, 1).flatten(0, 1)), lambda z: contrastive(*z.chunk(2))
        ),
        lambda m, x: ps.WholeBatch(m(x["x"][:, 0]), lambda z: contrastive(z, z) + tokens(m, x)),
    ],
    ids=["two views in one tensor", "a term of the shard"],
)
def test_a_whole_batch_whose_outputs_do_not_join_is_refused(loss_fn):
    with pytest.raises(ps.UserError, match="joined outputs of their parts"):
        train_by_steps(network(), loss_fn, SGD, BATCHES, shards=2)
