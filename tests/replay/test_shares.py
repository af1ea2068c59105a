"""Ranking a past step's examples by their share of the gradient, and a fork without the worst."""

import json
import shlex

import pytest
import torch
from torch import nn

import purestep as ps
from purestep.data.scenes import scenes
from purestep.utils.errors import UserError
from tests import shrunken
from tests.commands import bind, log_lines
from tests.support import cli, refused


def test_a_planted_example_is_ranked_first_and_the_fork_without_it_has_no_spike(run, tmp_path):
    rows = []
    for index in range(24):
        scene = scenes.make_scene("planted", index)
        scenes.draw(scene).save(tmp_path / f"{index}.png")
        caption = " and ".join(f"a {x.size} {x.colour} {x.shape}" for x in scene.things)
        row = {"image": f"{index}.png", "question": "Describe this image in one short sentence."}
        rows += [row | {"answer": caption, "split": "train" if index < 22 else "val"}] * 2
    rows[15] = rows[15] | {"answer": "ERROR 503 Service Unavailable: " * 3}
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    bindings = ["Pretrained.name='scenes-vlm'", "STEPS=11", "BATCH_SIZE=4", "SHARDS=2", "LOG_EVERY=1"]
    bindings += ["VlmCrossEntropy.generate=False", "THREADS=1", "EVAL_EVERY=1.0", "CHECKPOINT_EVERY=1.0"]
    cli(
        "--gin_file=experiments/chat.gin",
        f"--data={tmp_path}/rows.jsonl",
        f"--workdir={run}",
        *bind(*bindings),
    )

    def read_losses(folder):
        return {line["step"]: line["loss"] for line in log_lines(folder) if "loss" in line}

    losses = read_losses(run)
    spike = max(losses, key=losses.get)
    usual = max(loss for step, loss in losses.items() if step != spike)
    assert losses[spike] > 5 * usual

    shares = ps.past_step(run, spike).shares
    assert shares[0]["example"] == "train/7.png#1" and shares[0]["share"] > 0.9
    assert sum(record["share"] for record in shares) == pytest.approx(1, abs=1e-4)
    printed = cli("replay", run, f"--step={spike}", "--shares").out
    cli(*shlex.split(printed.partition("To go on without the first: purestep")[2]))
    forked = read_losses(run.with_name("run_fork"))
    assert forked.keys() == losses.keys() and max(forked.values()) < 1.5 * usual

    batches = [
        [line["examples"] for line in log_lines(folder, "fingerprints.jsonl")]
        for folder in (run, run.with_name("run_fork"))
    ]
    changed = [x != y for old, new in zip(*batches, strict=True) for x, y in zip(old, new, strict=True)]
    assert sum(changed) == 1
    typo = bind("Stage.leave_out=['train/7.png#2']")
    assert "no training example is named" in refused(f"--from={run}", "--step=0", f"--workdir={run}2", *typo)


def make_points():
    inputs = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))
    targets = inputs.sum(1, keepdim=True)
    targets[5] = 50
    return torch.utils.data.TensorDataset(inputs, targets)


def squared_error(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


@pytest.mark.parametrize("shards", [1, 2])
def test_the_shares_of_fit_are_those_of_backward(shards, run):
    model, points = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), make_points()
    settings = {"workdir": run, "steps": 2, "batch_size": 8, "shards": shards}
    ps.fit(model, squared_error, ps.adam(0.01), points, **settings)
    past = ps.fit(model, squared_error, ps.adam(0.01), points, **settings, past_step=2)

    def differentiate(rows):
        loss = squared_error(past.model, points[rows]) * len(rows) / 8
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(past.model.parameters()))])

    shares, whole = past.shares, differentiate(list(range(8)))
    assert shares[0]["example"] == "5" and len(shares) == 8
    for record in shares:
        part = differentiate([int(record["example"])])
        assert record["share"] == pytest.approx(float(part @ whole / whole.square().sum()), abs=1e-5)
        assert record["norm"] == pytest.approx(float(part.norm()), rel=1e-4)


def test_batch_norm_and_dropout_still_show_the_outlier_and_fit_leaves_it_out(run, tmp_path):
    model = nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Linear(16, 1))
    call = (model, squared_error, ps.adam(0.01), make_points())
    settings = {"steps": 4, "batch_size": 8, "log_every": 1}
    ps.fit(*call, workdir=run, **settings)
    assert ps.fit(*call, workdir=run, **settings, past_step=3).shares[0]["example"] == "5"
    ps.fit(*call, workdir=tmp_path / "fork", **settings, fork_from=run, fork_step=0, leave_out=[5])
    assert max(x["loss"] for x in log_lines(tmp_path / "fork")) < 10 < min(x["loss"] for x in log_lines(run))
    with pytest.raises(UserError, match="leaves no example"):
        ps.fit(*call, workdir=tmp_path / "none", **settings, leave_out=list(range(8)))


@pytest.mark.parametrize(("name", "step", "parts"), [("reasoning", 2, 12), ("dpo", 3, 4), ("scst", 2, 40)])
def test_the_shares_of_texts_and_pairs_add_up_to_the_steps_own_gradient(name, step, parts, run, tmp_path):
    bindings = bind("Scst.samples=10") if name == "scst" else []
    cli(*shrunken.arguments(name, tmp_path), *bindings, f"--workdir={run}")
    result = cli("replay", run, f"--step={step}", "--shares", "--json").json
    shares = [record["share"] for record in result["shares"]]
    assert len(shares) == parts and shares == sorted(shares, reverse=True)
    assert sum(shares) == pytest.approx(1, abs=1e-3)
    if name == "reasoning":  # Equal texts of one group have equal parts, so no label is on another's share.
        by_text = {}
        for record in result["shares"]:
            assert by_text.setdefault((record["example"], record["text"]), record["share"]) == pytest.approx(
                record["share"], abs=1e-4
            )
        assert len(by_text) < parts


def test_a_step_without_one_gradient_and_a_task_with_its_own_order_are_refused(run, tmp_path):
    cli(*shrunken.arguments("wgan", tmp_path), f"--workdir={run}", "--stop_after=1")
    assert "no one gradient to split" in refused("replay", run, "--shares")
    flags = [*shrunken.arguments("extractive_qa", tmp_path), *bind("Stage.leave_out=['train/0']")]
    assert "leave_out doesn't work with ExtractiveQa" in refused(*flags, f"--workdir={tmp_path / 'other'}")
