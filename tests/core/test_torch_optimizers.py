import copy

import pytest
import torch
from torch import nn

import purestep as ps
from purestep.testing import assert_pure, assert_trees_equal


class Counting(torch.optim.Optimizer):
    """Like Prodigy, it keeps Python numbers in its groups, and changes one only after a few steps."""

    def __init__(self, params, lr, gain=1.0):
        super().__init__(params, {"lr": lr, "k": 0, "d": 1.0, "gain": gain})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["k"] += 1
            group["d"] *= 1.5 if group["k"] > 2 else 1.0
            for param in group["params"]:
                seen = self.state[param]["seen"] = self.state[param].get("seen", 0) + 1
                param.sub_(group["lr"] * group["d"] * group["gain"] / seen * param.grad)


def two_groups(params, lr):
    return torch.optim.SGD([{"params": params[:1], "lr": 2 * lr}, {"params": params[1:]}], lr, momentum=0.9)


NAMES = "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax Muon NAdam RAdam RMSprop Rprop SGD".split()  # noqa: SIM905


def loss_fn(model, x):
    return model(x).square().mean()


def network():
    return nn.Sequential(nn.Linear(3, 4, bias=False), nn.Tanh(), nn.Linear(4, 2, bias=False))


@pytest.mark.parametrize("kind", [*(getattr(torch.optim, name) for name in NAMES), Counting, two_groups])
def test_it_has_the_bits_of_torchs_own_loop_across_a_save_and_a_skipped_step(kind, tmp_path):
    torch.manual_seed(0)
    model, batches = network(), torch.randn(7, 5, 3)
    optimizer = ps.from_torch(lambda params: kind(params, 0.01))
    step = ps.make_train_step(
        model, loss_fn, optimizer, schedule=lambda step, total: 0.5 ** max(0, step - 1), skip_nonfinite=True
    )
    state, _ = step(ps.init_state(model, optimizer), batches[0] * torch.nan)

    oracle = copy.deepcopy(model)
    theirs = kind(list(oracle.parameters()), 0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(theirs, lambda step: 0.5**step)
    for number, batch in enumerate(batches):
        theirs.zero_grad()
        loss_fn(oracle, batch).backward()
        theirs.step()
        schedule.step()
        state, _ = step.donating(state, batch)
        if number == 3:
            ps.save(state, tmp_path / "state")
            state = ps.restore(ps.init_state(model, optimizer), tmp_path / "state")
    assert_trees_equal(state.params, dict(oracle.named_parameters()))
    assert_pure(step, state, batches[0], model)


def test_a_new_setting_counts_with_an_old_state():
    params = {"w": torch.ones(2)}
    first, second = (
        ps.from_torch(lambda params, gain=gain: Counting(params, 1.0, gain)) for gain in (1.0, 0.0)
    )
    moved, state = first.update(params, params, first.init(params))
    for _ in range(2):
        after, state = second.update(moved, params, state)
        assert_trees_equal(after, moved)


def test_groups_are_made_by_name_and_never_of_the_models_own_parameters():
    model = network()
    with pytest.raises(ps.UserError, match="named=True"):
        ps.init_state(model, ps.from_torch(lambda params: torch.optim.SGD(model.parameters(), 0.1)))
    optimizer = ps.from_torch(lambda params: torch.optim.SGD([params["2.weight"]], 1.0), named=True)
    params = ps.init_state(model, optimizer).params
    moved, _ = optimizer.update(params, params, optimizer.init(params))
    assert_trees_equal(moved, params | {"2.weight": params["2.weight"] - params["2.weight"]})


def test_an_optimizer_that_needs_a_closure_is_refused():
    with pytest.raises(ps.UserError, match="closure"):
        ps.init_state(network(), ps.from_torch(torch.optim.LBFGS))


def test_load_into_fills_tied_weights_and_names_a_misfit(tmp_path):
    def make_tied_model():
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
        model[2].weight = model[0].weight
        return model

    source, target, optimizer = make_tied_model(), make_tied_model(), ps.sgd(0.1, 0.9)
    state, _ = ps.make_train_step(source, loss_fn, optimizer)(
        ps.init_state(source, optimizer), torch.randn(5, 3)
    )
    state.load_into(target)
    assert_trees_equal(dict(target.state_dict()), state.weights() | {"2.weight": state.params["0.weight"]})
    with pytest.raises(ps.UserError, match="only one of them has"):
        state.load_into(network())
    ps.save(state, tmp_path / "state")
    with pytest.raises(ps.UserError, match="exists already"):
        ps.save(state, tmp_path / "state")
    with pytest.raises(ps.UserError, match="doesn't fit"):
        ps.restore(ps.init_state(network(), optimizer), tmp_path / "state")
