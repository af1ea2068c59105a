"""Calling `fit` again resumes the run that it describes, and never returns another's weights."""

import logging
import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import purestep as ps
from purestep.testing import assert_trees_equal
from tests.commands import results
from tests.own_project import on_another_machine
from tests.support import contents

# As in a notebook, these cells have no file.
NOTEBOOK = """
import torch
import torch.nn.functional as F
from argparse import Namespace
from torch import nn

args = Namespace(alpha=0.1)
weight = torch.tensor([1.0])
criterion = nn.MSELoss()
TOKEN = "hf_not_a_real_token"

def penalty(outputs):
    return outputs.abs().mean()

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(3, 8), nn.Linear(8, 1)

    def forward(self, x):
        hidden = self.first(x).tanh()
        return self.last(hidden)

def loss_fn(model, batch):
    assert TOKEN
    outputs = model(batch[0])
    return criterion(outputs * weight, batch[1]) + args.alpha * penalty(outputs)

def metric_fn(model, batch):
    return {"error": (model(batch[0]) - batch[1]).abs().mean()}
"""


def rows(count=40, seed=0):
    return [
        (x, x.sum(0, keepdim=True))
        for x in torch.randn(count, 3, generator=torch.Generator().manual_seed(seed))
    ]


def notebook(old="", new=""):
    assert old in NOTEBOOK
    cells = {"__name__": "notebook"}
    exec(NOTEBOOK.replace(old, new) if old else NOTEBOOK, cells)
    return SimpleNamespace(**cells)


def fit(workdir, cells=None, model=None, dataset=None, model_seed=0, **options):
    cells = cells or notebook()
    torch.manual_seed(model_seed)
    options = {
        "validation": rows(12, 1),
        "metric_fn": cells.metric_fn,
        "maximize": False,
        "steps": 12,
    } | options
    model, dataset = model or cells.Net(), dataset or rows()
    return ps.fit(model, cells.loss_fn, ps.adamw(0.01), dataset, workdir=workdir, batch_size=8, **options)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """A folder with a run for each `stop_after`, and the finished run's state."""
    folder = tmp_path_factory.mktemp("originals")
    for stop_after in (0, 7):
        fit(folder / str(stop_after), stop_after=stop_after)
    return folder, fit(folder / "None")


@pytest.fixture
def straight(originals):
    return originals[1]


@pytest.fixture
def copy_run(originals, run):
    """Gives `run` what `fit(run, stop_after=...)` would leave there."""
    return lambda stop_after=None: shutil.copytree(originals[0] / str(stop_after), run)


@pytest.fixture
def log_messages(monkeypatch):
    """The messages of purestep's log, with their levels."""
    messages = []
    logger = logging.getLogger("purestep")
    monkeypatch.setattr(logger, "info", lambda text: messages.append(("info", text)))
    monkeypatch.setattr(logger, "warning", lambda text: messages.append(("warning", text)))
    return messages


@pytest.mark.parametrize("stop_after", [7, None])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("+ args.alpha", "- args.alpha"),
        (".tanh()", ".relu()"),
        ("outputs.abs()", "outputs.square()"),
        ("nn.MSELoss", "nn.L1Loss"),
        ("alpha=0.1", "alpha=0.100001"),
        ("tensor([1.0])", "tensor([2.0])"),
        ("batch[1]).abs()", "batch[1]).square()"),
    ],
)
def test_edited_code_is_refused(old, new, stop_after, run, copy_run):
    copy_run(stop_after)
    before = contents(run)
    with pytest.raises(ps.UserError, match="no longer repeats"):
        fit(run, notebook(old, new))
    assert contents(run) == before


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("def loss_fn", "# A comment.\ndef loss_fn"),
        ("hidden", "activations"),
        ("class Net(nn.Module):", "def Net():\n    return Renamed()\nclass Renamed(nn.Module):"),
        ("    assert TOKEN", "    print(len(batch))"),
        ("hf_not_a_real_token", "hf_a_rotated_token"),
        (
            "def loss_fn(model, batch):",
            "def loss_fn(*x):\n    return objective(*x)\ndef objective(model, batch):",
        ),
    ],
)
def test_an_edit_without_effect_resumes_without_a_word(old, new, run, straight, log_messages, copy_run):
    copy_run(7)
    assert_trees_equal(fit(run, notebook(old, new), workers=2), straight)
    assert not [text for level, text in log_messages if level == "warning"]
    assert "exact_until" not in results(run)["fit"]


def test_an_edit_to_a_branch_that_the_latest_step_does_not_take_is_refused(run):
    rare = rows()[0][1].item()

    def with_weight(weight):
        return notebook("args.alpha *", f"(batch[1] == {rare}).sum() * {weight} *")

    for steps in (1, 2, 3, 4, 5):  # The row is in one of an epoch's five batches.
        fit(run / str(steps), with_weight(1), steps=5 + steps, validation=None, metric_fn=None)
        with pytest.raises(ps.UserError, match="no longer repeats step"):
            fit(run / str(steps), with_weight(2), steps=5 + steps, validation=None, metric_fn=None)


def test_a_small_edit_is_refused_also_without_deterministic_algorithms(run):
    fit(run, deterministic=False, stop_after=7)
    with pytest.raises(ps.UserError, match="no longer repeats"):
        fit(run, notebook("alpha=0.1", "alpha=0.10001"), deterministic=False)
    assert fit(run, notebook("hidden", "activations"), deterministic=False).step == 12


def test_a_finished_runs_refusal_gives_the_call_that_starts_afresh(run, tmp_path):
    edited = notebook("nn.MSELoss", "nn.L1Loss")
    fit(run)
    with pytest.raises(ps.UserError) as refusal:
        fit(run, edited)
    call = eval(str(refusal.value).splitlines()[-1].strip(), {"fit": lambda _, **options: options})
    assert_trees_equal(fit(cells=edited, **call), fit(tmp_path / "fresh", edited))


def test_a_refusal_gives_the_call_that_forks(run):
    stopped, edited = fit(run, stop_after=7), notebook("nn.MSELoss", "nn.L1Loss")
    with pytest.raises(ps.UserError) as refusal:
        fit(run, edited)
    call = eval(str(refusal.value).splitlines()[-1].strip(), {"fit": lambda _, **options: options})
    assert_trees_equal(fit(cells=edited, stop_after=0, **call).params, stopped.params)
    assert fit(cells=edited, **call).step == 12


@pytest.mark.parametrize("stop_after", [7, None])
@pytest.mark.parametrize("index", [None, 0, 17, 39])
def test_another_dataset_of_the_same_length_is_refused(index, stop_after, run, copy_run):
    copy_run(stop_after)
    other = rows(seed=5) if index is None else [(x, y + (i == index)) for i, (x, y) in enumerate(rows())]
    with pytest.raises(ps.UserError, match="other content"):
        fit(run, dataset=other)


def test_other_validation_data_is_refused(run, copy_run):
    copy_run()
    with pytest.raises(ps.UserError, match="validated on other data"):
        fit(run, validation=rows(12, 2))


def test_data_in_a_mapping_of_a_library_is_compared_whole(run):
    from transformers import BatchEncoding

    def collate(examples):
        x, y = torch.utils.data.default_collate(examples)
        return BatchEncoding({"x": x.repeat(200, 1), "y": y.repeat(200, 1)})

    cells = notebook()
    cells.loss_fn = lambda model, batch: F.mse_loss(model(batch["x"]), batch["y"])
    options = {"collate_fn": collate, "validation": None, "metric_fn": None}
    fit(run, cells, **options)
    for index in (3, 17):
        with pytest.raises(ps.UserError, match="other content"):
            fit(
                run,
                cells,
                dataset=[(x, y + (1e-6 if i == index else 0.0)) for i, (x, y) in enumerate(rows())],
                **options,
            )


def test_a_dataset_with_a_generator_of_its_own_resumes_once_exactness_is_given_up(run):
    class Jittered(list):
        def __getitem__(self, index):
            (generator := torch.Generator()).seed()
            x, y = super().__getitem__(index)
            return x + torch.randn(3, generator=generator), y

    with pytest.raises(ps.UserError, match=r"otherwise each time.*deterministic=False"):
        fit(run, dataset=Jittered(rows()))
    fit(run, dataset=Jittered(rows()), stop_after=7, deterministic=False)
    assert fit(run, dataset=Jittered(rows()), deterministic=False).step == 12
    assert results(run)["fit"]["exact_until"]["step"] == 7


@pytest.mark.parametrize("stop_after", [0, 7, None])
def test_other_first_weights_are_refused_unless_the_call_says_resume(stop_after, run, straight, copy_run):
    copy_run(stop_after)
    with pytest.raises(ps.UserError, match=r"other weights.*manual_seed.*resume=True"):
        fit(run, model_seed=2**40 + 1)  # like the seed that torch draws for a script that sets none
    assert_trees_equal(fit(run, model_seed=1, resume=True), straight)


def test_statistics_that_a_call_of_the_model_has_moved_are_named(run):
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))
    fit(run, model=model, stop_after=2)
    model(torch.randn(4, 3))
    with pytest.raises(ps.UserError, match=r"running_mean.*training mode"):
        fit(run, model=model)


def test_a_model_that_holds_the_latest_weights_resumes(run, straight):
    model = notebook().Net()
    fit(run, stop_after=7).load_into(model)
    assert_trees_equal(fit(run, model=model), straight)


def test_first_weights_that_another_machine_rounds_otherwise_resume(run):
    fit(run, stop_after=7)
    torch.manual_seed(0)
    model = notebook().Net()
    model.first.weight.data *= 1 + 2e-7
    with on_another_machine():
        assert fit(run, model=model).step == 12


@pytest.mark.parametrize("options", [{}, {"resume": True}])
def test_other_frozen_weights_are_refused(options, run, tmp_path):
    def model(shift):
        torch.manual_seed(0)
        network = notebook().Net()
        network.first.requires_grad_(False).weight.add_(shift)
        return network

    fit(run, model=model(0), stop_after=7)
    with pytest.raises(ps.UserError, match=r"other (frozen )?weights"):
        fit(run, model=model(1), **options)
    with pytest.raises(ps.UserError, match="other frozen weights"):
        fit(tmp_path / "fork", model=model(1), fork_from=run)


def test_a_finished_run_says_that_nothing_was_trained(run, straight, log_messages):
    fit(run)
    assert_trees_equal(fit(run), straight)
    assert any("Nothing was trained" in text for _, text in log_messages)


def test_a_text_that_the_loss_refers_to_is_not_stored(run):
    fit(run)
    assert not [name for name, content in contents(run).items() if b"not_a_real_token" in content]


def test_of_equal_scores_the_latest_wins(run):
    def constant(model, batch):
        return {"accuracy": torch.tensor(0.0)}

    model = nn.Linear(3, 1)
    ps.fit(
        model, lambda model, batch: F.mse_loss(model(batch[0]), batch[1]), ps.sgd(0.1, 0.9), rows(),
        validation=rows(), metric_fn=constant, maximize=True, workdir=run, steps=8, batch_size=4,
    )  # fmt: skip
    assert results(run)["fit"]["best"]["step"] == 8
