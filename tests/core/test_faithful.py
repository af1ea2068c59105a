"""What an ordinary loop obeys, the step and `fit` obey too. Where they can't, they refuse."""

import copy
import io
from functools import partial

import numpy as np
import pytest
import timm
import timm.data
import timm.optim
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import purestep as ps
from purestep.testing import assert_pure, assert_trees_equal
from tests.fake_gpu import pretend_gpu
from tests.plain_loop import SGD, in_order, plain_sgd, train_by_steps, train_plainly, weights_of

ROWS = list(torch.randn(24, 3, generator=torch.Generator().manual_seed(0)))
BATCHES = in_order(ROWS, 4, 6)


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 2))


def squares(model, x):
    return model(x).square().mean()


@pytest.fixture(params=["make_train_step", "fit"])
def train(request, run):
    """Trains on BATCHES. `fit` is stopped and resumed on the way."""

    def by_fit(model, loss_fn, optimizer, **options):
        options |= {"workdir": run, "steps": 6, "batch_size": 4, "shuffle": False}
        ps.fit(model, loss_fn, optimizer, ROWS, stop_after=3, **options)
        return ps.fit(model, loss_fn, optimizer, ROWS, **options)

    return by_fit if request.param == "fit" else partial(train_by_steps, batches=BATCHES)


def for_both_ways(name, values, usual_in_fit):
    """Parametrises a test by `name`. With `fit`, which is slow, only `usual_in_fit` aren't marked long."""
    cases = []
    for value in values:
        marks = () if value in usual_in_fit else pytest.mark.long
        cases += [pytest.param("make_train_step", value), pytest.param("fit", value, marks=marks)]
    return pytest.mark.parametrize(("train", name), cases, indirect=["train"])


def assert_as_in_pytorch(train, build, optimizers=(SGD, plain_sgd), **options):
    """`build` gives a new model and its loss."""
    model, loss_fn = build()
    before = copy.deepcopy(weights_of(model))
    state = train(model, loss_fn, optimizers[0], **options)
    assert_trees_equal(weights_of(model), before)
    oracle = train_plainly(*build(), optimizers[1], BATCHES, state.rng)
    torch.testing.assert_close(state.weights(), weights_of(oracle))
    return state


def with_penalty():
    model = network()
    params = list(model.parameters())
    return model, lambda model, x: squares(model, x) + sum(param.square().sum() for param in params)


@for_both_ways("shards", [1, 2], usual_in_fit=[2])
def test_parameters_that_the_loss_took_beforehand_get_their_gradient(train, shards):
    assert_as_in_pytorch(train, with_penalty, shards=shards)


def test_such_a_reference_is_no_nan_in_validation_and_torch_func_refuses_it(run):
    model, loss_fn = with_penalty()
    state = ps.fit(model, loss_fn, SGD, ROWS, validation=ROWS, workdir=run, steps=2, batch_size=4)
    with pytest.raises(ps.UserError, match=r"gradient of 0.weight.* isn't that of backward"):
        train_by_steps(model, loss_fn, SGD, BATCHES, backward="func")
    state.load_into(model)
    line = (run / "metrics.jsonl").read_text().splitlines()[-1]
    assert f'"val/loss":{loss_fn(model, torch.stack(ROWS)).item():.4f}'[:-1] in line


def test_each_module_keeps_its_mode(train):
    def build():
        model = network(nn.BatchNorm1d(4), timm.layers.DropPath(0.5), nn.Dropout(0.5))
        model[1:3].eval()
        return model, squares

    assert_as_in_pytorch(train, build)


def test_a_model_that_is_wholly_in_eval_mode_trains_in_training_mode(train):
    state = train(network(nn.BatchNorm1d(4), nn.Dropout()).eval(), squares, SGD)
    oracle = train_plainly(network(nn.BatchNorm1d(4), nn.Dropout()), squares, plain_sgd, BATCHES, state.rng)
    torch.testing.assert_close(state.weights(), weights_of(oracle))


def test_a_models_own_train_method_counts():
    class KeepsStatistics(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[1].eval()
            return self

    state = train_by_steps(KeepsStatistics(*network(nn.BatchNorm1d(4))), squares, SGD, BATCHES)
    assert state.buffers["1.num_batches_tracked"] == 0


def test_batchnorm_without_a_gradient_uses_the_batchs_statistics(train):
    state = assert_as_in_pytorch(train, lambda: (network(nn.BatchNorm1d(4).requires_grad_(False)), squares))
    assert state.buffers["1.num_batches_tracked"] == 6


def with_heads():
    """One head is never used, one in some batches, and one only in the later steps."""
    torch.manual_seed(0)
    model = nn.ModuleDict({name: nn.Linear(3, 2) for name in ("main", "spare", "rare", "late")})

    def loss_fn(model, x):
        errors = model.main(x).square().sum(1)
        for name, rows in (("rare", x[:, 0] > 0.5), ("late", (x == ROWS[17].to(x.device)).all(1))):
            if rows.any():
                errors = errors + rows * model[name](x).square().sum(1)
        return errors.mean()

    return model, loss_fn


def by_hand(params, grads, state, lr_scale):
    for name, param in params.items():
        param.sub_(0.1 * state[name].mul_(0.5).add_(grads[name] + 0.01 * param))


OPTIMIZERS = {
    "sgd": (SGD, plain_sgd),
    "a user's own": (ps.Transform(lambda params: {x: 0 * params[x] for x in params}, by_hand), plain_sgd),
    **{
        ours.__name__: (ours(0.05, weight_decay=0.1), partial(theirs, lr=0.05, weight_decay=0.1))
        for ours, theirs in (
            (ps.adam, torch.optim.Adam),
            (ps.adamw, torch.optim.AdamW),
            (ps.adamax, torch.optim.Adamax),
            (ps.rmsprop, torch.optim.RMSprop),
        )
    },
    "from_torch": (ps.from_torch(nadam := partial(torch.optim.NAdam, lr=0.05, weight_decay=0.1)), nadam),
}


@for_both_ways("name", OPTIMIZERS, usual_in_fit=["a user's own", "adam", "from_torch"])
def test_a_parameter_that_no_shard_reaches_is_left_alone_with_its_state(train, name):
    state = assert_as_in_pytorch(train, with_heads, OPTIMIZERS[name], shards=2)
    assert torch.equal(state.params["spare.weight"], with_heads()[0].spare.weight)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_so_it_is_under_torch_func_and_as_on_a_gpu(name):
    train = partial(train_by_steps, batches=BATCHES)
    assert_as_in_pytorch(train, with_heads, OPTIMIZERS[name], backward="func")
    with pretend_gpu():
        assert_as_in_pytorch(train, with_heads, OPTIMIZERS[name], device="cuda")


@for_both_ways("options", [{}, {"shards": 2}, {"backward": "func"}], usual_in_fit=[{"shards": 2}])
def test_gradient_hooks_get_the_summed_gradient(train, options):
    def build():
        model = network()
        model[0].weight.register_hook(lambda grad: grad / grad.norm())  # It isn't linear in the shards.
        model[2].weight.register_post_accumulate_grad_hook(
            lambda x: x.grad.mul_(x.sign()).clamp_(0) is None or None
        )
        return model, squares

    assert_as_in_pytorch(train, build, **options)


def assign_data(key, query):
    key.data = 0.9 * key.data + 0.1 * query.data


def lerp_without_grad(key, query):
    with torch.no_grad():
        key.lerp_(query, 0.1)


def with_key_encoder(write):
    model = nn.ModuleDict({"query": network(), "key": network().requires_grad_(False)})

    def loss_fn(model, x):
        for key, query in zip(model.key.parameters(), model.query.parameters(), strict=True):
            write(key, query)
        return (model.query(x) - 2 * model.key(x)).square().mean()

    return model, loss_fn


WRITES = [assign_data, lambda key, query: key.data.lerp_(query.data, 0.1), lerp_without_grad]


@pytest.mark.parametrize("shards", [1, 2])
@for_both_ways("write", WRITES, usual_in_fit=[assign_data])
def test_a_write_to_a_frozen_weight_is_part_of_the_update(train, write, shards):
    state = assert_as_in_pytorch(train, partial(with_key_encoder, write), shards=shards)
    assert not torch.equal(state.weights()["key.0.weight"], network()[0].weight)


@pytest.mark.parametrize("write", WRITES)
def test_such_a_step_is_pure_and_its_state_is_restored(write, tmp_path):
    model, loss_fn = with_key_encoder(write)
    model.key[0].weight.data += 1
    step, state = ps.make_train_step(model, loss_fn, SGD), ps.init_state(model, SGD)
    assert_pure(step, state, BATCHES[0], model)
    assert_pure(ps.make_eval_step(model, loss_fn), state, BATCHES[0], model)
    ps.save(after := step(state, BATCHES[0])[0], tmp_path / "state")
    assert_trees_equal(ps.restore(state, tmp_path / "state"), after)


def test_torchs_averaged_model_serves_as_a_teacher(train):
    def build():
        teacher = AveragedModel(network(), multi_avg_fn=get_ema_multi_avg_fn(0.9))
        model = nn.ModuleDict({"student": network(), "teacher": teacher.requires_grad_(False).eval()})

        def loss_fn(model, x):
            model.teacher.update_parameters(model.student)
            return (model.student(x) - 2 * model.teacher(x)).square().mean()

        return model, loss_fn

    assert_as_in_pytorch(train, build, shards=2)


def test_a_trained_weight_may_be_clipped_through_data_with_one_shard(train):
    def loss_fn(model, x):
        model[0].weight.data = model[0].weight.data.clamp(-0.2, 0.2)
        model[2].weight.data.clamp_(-0.2, 0.2)
        return squares(model, x)

    with pytest.raises(ps.UserError, match=r"overwrites the weight 0.weight, 2.weight.*one shard"):
        train(network(), loss_fn, SGD, shards=2)
    assert_as_in_pytorch(train, lambda: (network(), loss_fn))


def test_torch_func_refuses_the_assignment_that_would_crash_it():
    with pytest.raises(ps.UserError, match=r"assigns to a tensor's \.data"):
        train_by_steps(*with_key_encoder(assign_data), SGD, BATCHES, backward="func")


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_teacher_outside_the_model_is_refused(write):
    model, loss_fn = with_key_encoder(write)
    with pytest.raises(ps.UserError, match="isn't in the model"):
        train_by_steps(model.query, lambda _, x: loss_fn(model, x), SGD, BATCHES)


class Router(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        self.auxiliary_loss = hidden.abs().mean()
        return hidden


def with_router():
    return network(Router(4, 4)), lambda model, x: squares(model, x) + model[1].auxiliary_loss


@for_both_ways("shards", [1, 2], usual_in_fit=[2])
def test_a_recomputed_module_may_keep_a_loss_in_an_attribute(train, shards):
    with pytest.raises(ps.UserError, match="keeps in an attribute"):
        train(*with_router(), SGD, recompute=["1"], backward="func")
    assert_as_in_pytorch(train, with_router, recompute=["1"], shards=shards)


class Cached(nn.Module):
    table, length, fills = None, 0, []

    def forward(self, x):
        if self.length < x.shape[1]:
            self.table, self.length = torch.arange(x.shape[1]).float(), x.shape[1]
            Cached.fills.append(1)
        return x + self.table


@for_both_ways("backward", ["autograd", "func"], usual_in_fit=["autograd"])
def test_a_model_that_caches_tensors_is_left_as_it_was(train, backward):
    model = network(Router(4, 4), Cached())
    before = [dict(vars(module)) for module in model.modules()]
    train(model, squares, SGD, backward=backward)
    assert [vars(module) for module in model.modules()] == before
    torch.save(copy.deepcopy(model), io.BytesIO())


def test_its_cache_is_filled_only_once():
    model = network(Cached())
    step, state = ps.make_train_step(model, squares, SGD), ps.init_state(model, SGD)
    step(state, BATCHES[0])
    Cached.fills.clear()
    step(state, BATCHES[1])
    assert not Cached.fills


class Counting(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.calls, self.use = 0, use

    def forward(self, x):
        self.calls += 1
        return self.use(x, self.calls)


@pytest.mark.parametrize("use", [lambda x, calls: x * calls, lambda x, calls: x * (1 + (calls > 500))])
def test_a_counter_in_an_attribute_is_refused_by_name_even_if_it_shows_only_later(train, use):
    with pytest.raises(ps.UserError, match=r"it changes model\.1\.calls\."):
        train(network(Counting(use)), squares, SGD)


def test_a_counter_or_a_history_without_an_effect_is_let_through(train):
    history = []

    def loss_fn(model, x):
        history.append((loss := squares(model, x)).item())
        return loss

    assert_as_in_pytorch(train, lambda: (network(Counting(lambda x, calls: x)), loss_fn))


def test_a_generator_of_the_loss_is_refused_by_name(train):
    noise = np.random.default_rng(0)
    with pytest.raises(ps.UserError, match="it changes noise"):
        train(network(), lambda model, x: squares(model, x + noise.random()), SGD)


def test_a_generator_of_the_collator_is_refused_by_name(run):
    class Collator:
        def __init__(self):
            self.jitter = torch.Generator().manual_seed(0)

        def __call__(self, rows):
            return torch.stack(rows) + torch.rand((), generator=self.jitter)

    with pytest.raises(ps.UserError, match=r"batch of step 1 .* it changes \S*collate_fn\.jitter"):
        ps.fit(network(), squares, SGD, ROWS, collate_fn=Collator(), workdir=run, steps=2, batch_size=4)


@pytest.mark.parametrize("backward", [None, "func"])
def test_a_detached_loss_and_a_criterion_with_parameters_are_refused(train, backward):
    with pytest.raises(ps.UserError, match="doesn't depend on any trained parameter"):
        train(network(), lambda model, x: squares(model, x).detach(), SGD, backward=backward)
    criterion, temperature = nn.Linear(2, 1), torch.ones((), requires_grad=True)
    for loss_fn in (lambda m, x: criterion(m(x)).mean(), lambda m, x: squares(m, x) * temperature):
        with pytest.raises(ps.UserError, match="outside the model"):
            train(network(), loss_fn, SGD, backward=backward)
    assert criterion.weight.grad is None


@for_both_ways("shards", [1, 2], usual_in_fit=[2])
def test_a_frozen_criterion_and_a_gradient_penalty_are_let_through(train, shards):
    criterion = nn.Linear(2, 1).requires_grad_(False)

    def loss_fn(model, x):
        (slopes,) = torch.autograd.grad(criterion(model(x.requires_grad_())).sum(), x, create_graph=True)
        return (slopes.norm(dim=1) - 1).square().mean()

    assert_as_in_pytorch(train, lambda: (network(), loss_fn), shards=shards)


def test_a_loss_may_overwrite_its_batch_as_timms_mixup_does(train):
    mixup = timm.data.Mixup(num_classes=2)

    def loss_fn(model, x):
        mixed, targets = mixup(x, (x[:, 0] > 0).long())
        return F.cross_entropy(model(mixed), targets)

    assert_as_in_pytorch(train, lambda: (network(), loss_fn))
    assert_trees_equal(BATCHES, in_order(ROWS, 4, 6))


def test_a_loss_can_know_its_step(train):
    steps = iter(range(6))

    def loss_fn(model, x, step):
        loss = squares(model, x)
        return loss + step * model(x).abs().sum() if step > 1 else loss

    state = train(network(), loss_fn, SGD, shards=2)
    oracle = train_plainly(network(), lambda *x: loss_fn(*x, next(steps)), plain_sgd, BATCHES)
    torch.testing.assert_close(state.weights(), weights_of(oracle))


def test_an_optimizer_that_wraps_another_is_refused_with_the_way_out():
    optimizer = ps.from_torch(lambda params: timm.optim.Lookahead(torch.optim.Adam(params)))
    with pytest.raises(ps.UserError, match=r"keeps _base_optimizer\.state outside.*lookahead\(\)"):
        ps.init_state(network(), optimizer)


def test_sgd_needs_its_momentum():
    with pytest.raises(ps.UserError, match="Give sgd its momentum"):
        ps.sgd(0.1)


def test_torchs_seed_is_that_of_a_new_state():
    model, keys = network(), []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        keys.append(int(ps.init_state(model, SGD).rng))
    assert keys[0] == keys[2] != keys[1]


def nan_gradient(model, x):
    return (model(x) * 0).sqrt().mean()


def test_a_nan_gradient_raises_unless_skipping_is_asked_for():
    with pytest.raises(FloatingPointError, match=r"step 1 .*skip_nonfinite=True"):
        train_by_steps(network(), nan_gradient, SGD, BATCHES[:1])
    state = train_by_steps(network(), nan_gradient, SGD, BATCHES, skip_nonfinite=True)
    assert_trees_equal(state.params, weights_of(network()))


def test_on_a_gpu_it_raises_at_the_next_step(gpu):
    model, batches = network().cuda(), [batch.cuda() for batch in BATCHES]
    step, first = ps.make_train_step(model, squares, SGD), ps.init_state(model, SGD)
    step(first, batches[0])
    failed, _ = step(first, batches[0] * torch.nan)
    assert not gpu.steps[-1].waits
    with pytest.raises(FloatingPointError, match="step 1 "):
        step(failed, batches[1])
    assert not step(step(first, batches[0])[0], batches[1])[1]["skipped"]


def test_a_flag_that_the_loss_sets_in_every_step_counts(train):
    steps = iter(range(6))

    def loss_fn(model, x, step):
        model[0].requires_grad_(step % 3 == 2)
        model[1].train(step < 4)
        return squares(model, x)

    state = train(network(nn.BatchNorm1d(4)), loss_fn, SGD)
    oracle = train_plainly(
        network(nn.BatchNorm1d(4)), lambda *x: loss_fn(*x, next(steps)), plain_sgd, BATCHES
    )
    torch.testing.assert_close(state.weights(), weights_of(oracle))


@pytest.mark.parametrize(
    ("switch", "message"),
    [
        (lambda model, step: step == 2 and model[1].eval(), r"changed model\.1\.training in the step before"),
        (
            lambda model, step: step == 0 and model[1].requires_grad_(False),
            r"model\.1\.weight\.requires_grad",
        ),
        (lambda model, step: step >= 2 and model[0].requires_grad_(True), r"unfreezes 0\.weight"),
        (
            lambda model, step: step >= 2 and model[0].weight.data.mul_(0.9),
            r"overwrites the weight 0\.weight",
        ),
    ],
)
def test_a_later_change_to_the_model_that_no_state_would_hold_is_refused(train, switch, message):
    model = network(nn.BatchNorm1d(4))
    model[0].requires_grad_(False)
    with pytest.raises(ps.UserError, match=message):
        train(model, lambda model, x, step: (switch(model, step), squares(model, x))[1], SGD)


def test_a_running_mean_or_a_first_batch_in_an_attribute_is_refused(train):
    def loss_with_running_mean(model, x):
        model.centre = x.mean(0) if model.centre is None else model.centre.lerp(x.mean(0), 0.3)
        return squares(model, x - model.centre)

    def loss_with_first_batch_flag(model, x):
        scale, model.is_ready = 1 + model.is_ready, True
        return squares(model, x * scale)

    model = network()
    model.register_buffer("centre", None)
    model.is_ready = False
    for loss_fn, name in ((loss_with_first_batch_flag, "is_ready"), (loss_with_running_mean, "centre")):
        with pytest.raises(ps.UserError, match=rf"it changes model\.{name}\."):
            train(model, loss_fn, SGD)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_and_a_loss_of_one_element_are_let_through(train):
    assert_as_in_pytorch(train, lambda: (torch.jit.script(network()), lambda *x: squares(*x)[None]), shards=2)
