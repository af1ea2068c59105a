import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import purestep as ps
from purestep.core.shards import fitting_process_counts, local_shards, pairwise_sum
from purestep.testing import assert_pure, assert_trees_equal


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8, bias=False), *middle, nn.Tanh(), nn.Linear(8, 3))


def batch(step=0):
    generator = torch.Generator().manual_seed(step)
    return {"x": torch.randn(12, 4, generator=generator), "y": torch.randint(3, (12,), generator=generator)}


def cross_entropy(model, batch):
    return ps.Mean(F.cross_entropy(model(batch["x"]), batch["y"], reduction="sum"), (batch["y"] >= 0).sum())


def build(model, optimizer=None, loss=cross_entropy, frozen=(), scaler=None, **options):
    optimizer = optimizer or ps.sgd(1.0, momentum=0.0)
    state = ps.init_state(model, optimizer, frozen=frozen, scaler=scaler)
    return ps.make_train_step(model, loss, optimizer, **options), state


def test_twenty_steps_with_batchnorm_match_a_plain_loop():
    model = network(nn.BatchNorm1d(8))
    plain = copy.deepcopy(model)
    step, state = build(
        model, ps.chain([ps.clip_by_norm(0.5), ps.adamw(0.01)]), schedule=ps.cosine(), total_steps=20
    )
    optimizer = torch.optim.AdamW(plain.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    for number in range(20):
        state, metrics = step(state, batch(number))
        optimizer.zero_grad()
        loss = F.cross_entropy(plain(batch(number)["x"]), batch(number)["y"])
        loss.backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        assert (metrics["loss"].item(), metrics["grad_norm"].item()) == pytest.approx(
            (loss.item(), norm.item()), rel=1e-5
        )
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(state.weights(), dict(plain.state_dict()))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_step_is_pure_in_each_precision(precision):
    model = network(nn.BatchNorm1d(8), nn.Dropout(0.5))
    step, state = build(model, ps.adam(0.1), scaler=ps.loss_scaler(128.0), precision=precision, shards=2)
    assert_pure(step, state, batch(), model)
    exact = build(model, shards=2)[0](build(model)[1], batch())[1]
    assert step(state, batch())[1]["grad_norm"].item() == pytest.approx(exact["grad_norm"].item(), rel=0.03)


def test_dropout_differs_by_step_and_by_shard():
    masks = []

    def loss(model, x):
        masks.append(tuple(F.dropout(torch.ones(64), 0.5).tolist()))
        return ps.Mean(model(x).sum(), len(x))

    step, state = build(network(), loss=loss, shards=2)
    step(state, batch()["x"])
    masks.clear()  # The first call has also checked the loss.
    step(step(state, batch()["x"])[0], batch()["x"])
    assert len(set(masks)) == 4


@pytest.mark.parametrize("shards", [1, 2, 3, 4])
def test_each_term_is_a_global_sum_over_a_global_count(shards):
    data, model = batch(), network()
    data["y"][:7] = -100  # The first shards count nothing.

    def counts(part):
        return {"words": (part["y"] >= 0).sum(), "size": len(part["x"]), "empty": 0}

    def terms(model, part):
        output = model(part["x"])
        size, empty = ps.Mean(output.square().sum(), len(output)), ps.Mean(output[:0].sum(), 0)
        return ps.Loss(
            {"words": cross_entropy(model, part), "size": size, "empty": empty}, weights={"size": 0.3}
        )

    single = F.cross_entropy(model(data["x"]), data["y"])
    several = single + 0.3 * model(data["x"]).square().sum(1).mean()
    for expected, options in ((single, {}), (several, {"loss": terms, "counts": counts})):
        step, state = build(model, shards=shards, **options)
        new, metrics = step(state, data)
        assert metrics["loss"].item() == pytest.approx(expected.item())
        grads = torch.autograd.grad(expected, list(model.parameters()), retain_graph=True)
        for (name, param), grad in zip(model.named_parameters(), grads, strict=True):
            torch.testing.assert_close(param - new.params[name], grad)


def test_running_statistics_are_the_mean_of_the_shards():
    model = network(nn.BatchNorm1d(8, momentum=1.0))
    step, state = build(model, shards=2)
    buffers, hidden = step(state, batch())[0].buffers, model[0](batch()["x"])
    torch.testing.assert_close(buffers["1.running_var"], (hidden[:6].var(0) + hidden[6:].var(0)) / 2)
    assert buffers["1.num_batches_tracked"] == 1


def test_freezing_covers_batchnorm_statistics():
    model = network(nn.BatchNorm1d(8))
    step, state = build(model, frozen=["0.*", "1.*"])
    new, metrics = step(state, batch())
    assert_trees_equal(new.frozen, {name: x for name, x in model.state_dict().items() if name[0] in "01"})
    assert metrics["loss"].item() == pytest.approx(
        F.cross_entropy(model.eval()(batch()["x"]), batch()["y"]).item()
    )
    with pytest.raises(ps.UserError, match="matches no parameter"):
        build(model, frozen=["backbone.*"])


def test_tied_weights_stay_tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    step, state = build(model)
    F.cross_entropy(model(batch()["x"]), batch()["y"]).backward()
    torch.testing.assert_close(
        step(state, batch())[0].params["0.weight"], model[0].weight - model[0].weight.grad
    )
    assert "2.weight" not in state.weights()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("halt", [True, False])
def test_a_nonfinite_step_never_reaches_the_state(halt, device, gpu):
    good = {name: tensor.to(device) for name, tensor in batch().items()}
    optimizer = ps.chain([ps.clip_by_norm(1.0), ps.adam(0.1), ps.lookahead(2)])
    step, state = build(
        network(nn.BatchNorm1d(8)).to(device), optimizer, halt_on_nonfinite=halt, skip_nonfinite=not halt
    )
    state, _ = step(state, good)
    after, metrics = step(state, good | {"x": good["x"] * torch.nan})
    assert metrics["skipped"]
    assert_trees_equal(after, state.replace(step=torch.tensor(2), first_nonfinite=torch.tensor(2)))
    later, _ = step(after, good)
    assert (ps.tree_digest(later.params) == ps.tree_digest(state.params)) == halt


def test_an_fp16_overflow_skips_and_halves_and_then_the_scale_grows():
    scaler = ps.loss_scaler(2.0**21, maximum=2.0**21, growth_interval=2)
    step, state = build(network(), ps.sgd(1e-3, 0.9), scaler=scaler, precision="fp16", halt_on_nonfinite=True)
    scale, good, seen = 2.0**21, 0, set()
    for _ in range(12):
        new, metrics = step(state, batch())
        assert metrics["loss_scale"] == scale
        assert (ps.tree_digest(new.params) == ps.tree_digest(state.params)) == metrics["skipped"]
        if metrics["skipped"]:
            event = "overflow"
        elif good == 1:
            event = "growth"
        else:
            event = "good"
        scale, good = {"overflow": (scale / 2, 0), "growth": (scale * 2, 0), "good": (scale, 1)}[event]
        state, seen = new, seen | {event}
    assert (len(seen), state.first_nonfinite) == (3, 0)


@pytest.mark.parametrize(
    ("scaler", "flagged"),
    [
        (ps.loss_scaler(2.0**24, fixed=True), 0),
        (ps.loss_scaler(2.0**24, minimum=2.0**24, maximum=2.0**25), 1),
    ],
)
def test_an_overflow_that_cannot_lower_the_scale(scaler, flagged):
    step, state = build(network(), scaler=scaler, precision="fp16", skip_nonfinite=True)
    state, metrics = step(state, batch())
    assert (metrics["skipped"], state.scaler.scale, state.first_nonfinite) == (True, 2.0**24, flagged)


@pytest.mark.parametrize("shards", [6, 8, 12])
def test_the_sum_has_the_same_bits_for_each_process_count_that_fits(shards):
    values = torch.randn(shards, 1000, generator=torch.Generator().manual_seed(0))
    for processes in fitting_process_counts(shards):
        process_sums = (
            pairwise_sum(values[i].clone() for i in local_shards(shards, rank, processes))
            for rank in range(processes)
        )
        assert torch.equal(pairwise_sum(process_sums), pairwise_sum(row.clone() for row in values))
    with pytest.raises(ps.UserError, match="Process counts that fit: 1, "):
        local_shards(shards, 0, 5)


def test_keys_split_into_different_ones():
    keys = [ps.key(0), ps.key(1), *ps.split(ps.key(0), 3), *ps.split(ps.key(1), 3), ps.fold_in(ps.key(0), 1)]
    assert len({int(key) for key in keys}) == len(keys)
