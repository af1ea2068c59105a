import copy
import random
import re
import subprocess
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import purestep as ps
from purestep.testing import assert_trees_equal
from tests.commands import command, log_lines, results
from tests.support import ROOT, assert_same_run, cli, refused


class Noisy(torch.utils.data.Dataset):
    """It draws from all three global generators."""

    def __len__(self):
        return 23

    def __getitem__(self, index):
        x = torch.tensor([index / 23, random.random(), np.random.rand(), torch.rand(()).item()])
        return {"x": x.float(), "y": torch.tensor([index / 23]), "name": str(index)}


def loss_fn(model, batch):
    assert batch["name"] == [str(round(float(y) * 23)) for y in batch["y"]]
    return F.mse_loss(model(batch["x"]), batch["y"])


def network():
    with ps.seeded(ps.key(0)):
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def fit(workdir, model=None, optimizer=None, dataset=None, **options):
    options = {"steps": 8, "batch_size": 5, "shards": 2, "checkpoint_every": 3} | options
    optimizer = optimizer or ps.adamw(0.01)
    return ps.fit(model or network(), loss_fn, optimizer, dataset or Noisy(), workdir=workdir, **options)


def test_the_same_call_resumes_and_replays_and_leaves_the_program_alone(tmp_path):
    model, a, b = network(), tmp_path / "a", tmp_path / "b"
    torch.use_deterministic_algorithms(False)
    state = fit(a, model, validation=Noisy(), threads=2)
    assert_trees_equal(model.state_dict(), network().state_dict())
    assert (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()) == (1, False)

    assert fit(b, validation=Noisy(), threads=2, stop_after=4).step == 4
    assert_trees_equal(fit(b, validation=Noisy(), workers=2), state)
    assert_same_run(a, b)
    assert results(a)["fit"]["state_digest"] == ps.tree_digest(state)
    assert_trees_equal(fit(b, validation=Noisy(), replay=True), state)
    cli("diff", a, b)
    cli("report", a, b, f"--out={tmp_path / 'report.html'}")
    assert "replay=True" in refused("replay", a)


def test_it_trains_as_an_ordinary_loop_does_on_the_same_examples(run):
    with ps.seeded(ps.key(1)):
        rows = [Noisy()[index] for index in range(23)]
    state, oracle = fit(run, dataset=rows), network()
    optimizer = torch.optim.AdamW(oracle.parameters(), 0.01)
    for line in log_lines(run, "fingerprints.jsonl"):
        optimizer.zero_grad()
        loss_fn(oracle, torch.utils.data.default_collate([rows[i] for i in line["examples"]])).backward()
        optimizer.step()
    torch.testing.assert_close(state.params, dict(oracle.named_parameters()))

    changed = copy.deepcopy(rows)
    changed[7]["x"] += 1
    with pytest.raises(ps.UserError, match="data first differs"):
        fit(run, dataset=changed, replay=True)


def test_augmentation_does_not_depend_on_the_sharding(tmp_path):
    torch.testing.assert_close(*(fit(tmp_path / str(shards), shards=shards).params for shards in (1, 2)))


def test_validation_scores_are_means_over_all_examples(run):
    def metric_fn(model, batch):
        errors = (model(batch["x"]) - batch["y"]).abs()
        return {"error": errors.mean(), "large": ps.Mean((errors > 0.2).sum(), len(errors))}

    rows, model = [Noisy()[index] for index in range(23)], network()
    fit(run, validation=rows, metric_fn=metric_fn, maximize=False, eval_batch_size=10).load_into(model)
    expected, lines = metric_fn(model, torch.utils.data.default_collate(rows)), log_lines(run)
    assert lines[-1]["val/error"] == pytest.approx(expected["error"].item())
    assert lines[-1]["val/large"] == expected["large"].total.item() / 23
    assert results(run)["fit"]["best"]["scores"]["error"] == min(line["val/error"] for line in lines)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"optimizer": ps.adamw(0.02)}, r"adamw.learning_rate: 0.01 -> 0.02\)"),
        ({"optimizer": ps.adamw(0.01, betas=(0.9, 0.99))}, r"adamw.betas: \(0.9, 0.999\) -> \(0.9, 0.99\)\)"),
        (
            {"optimizer": ps.chain([ps.clip_by_norm(1.0), ps.adamw(0.01)])},
            r"adamw -> clip_by_norm \+ adamw\)",
        ),
        ({"schedule": ps.cosine()}, "schedule"),
        ({"model": nn.Linear(4, 1)}, "parameters have other names or shapes"),
        ({"dataset": torch.utils.data.Subset(Noisy(), range(9))}, "examples: 23 -> 9"),
        ({"seed": 1}, "seed"),
        ({"batch_size": 6}, "batch_size: 5 -> 6"),
        ({"preciison": "bf16"}, "Did you mean precision"),
        ({"validation": Noisy(), "metric_fn": loss_fn}, "maximize"),
    ],
)
def test_a_call_with_other_arguments_is_refused(change, named, run):
    fit(run, stop_after=1)
    with pytest.raises(ps.UserError, match=named):
        fit(run, **change)


def test_a_checkpoint_with_controls_restores_into_a_new_state(run):
    state = fit(run, validation=Noisy(), average=ps.Ema(0.5), early_stopping=ps.EarlyStopping(100))
    assert_trees_equal(ps.restore(ps.init_state(network(), ps.adamw(0.01)), run / "checkpoints/fit/8"), state)


def test_a_nan_raises_and_the_state_before_it_is_kept(run):
    rows = [Noisy()[index] | {"x": torch.full((4,), torch.nan)} for index in range(23)]
    with pytest.raises(FloatingPointError, match=r"step 1 .*replay=True"):
        fit(run, dataset=rows)
    assert fit(run, dataset=rows, replay=True).first_nonfinite == 1


@pytest.mark.long
def test_the_readmes_example_ends_on_one_digest_when_killed_and_on_two_processes(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert "ps.fit" in code and len([line for line in code.splitlines() if line]) <= 12
    (tmp_path / "train.py").write_text(code)

    def start(name, processes=1):
        (tmp_path / name).mkdir(exist_ok=True)
        return subprocess.Popen(
            command(processes=processes, program=[tmp_path / "train.py"]), cwd=tmp_path / name
        )

    killed, run = start("killed"), tmp_path / "killed/runs/mine"
    while killed.poll() is None and not (run / "checkpoints/fit/100").exists():
        time.sleep(0.01)
    killed.kill()
    assert killed.wait() == -9 and not (run / "checkpoints/fit/400").exists()
    for name, processes in (("killed", 1), ("straight", 1), ("two", 2)):
        assert start(name, processes).wait(240) == 0
    assert len({results(folder)["fit"]["state_digest"] for folder in tmp_path.glob("*/runs/mine")}) == 1
