"""Callbacks, Ctrl-C and loggers watch a run and change no bit of it."""

import os
import signal

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import purestep as ps
from purestep.testing import assert_trees_equal
from tests.commands import log_lines, results
from tests.fitting.points import POINTS, SORTED_BY_CLASS, fit, network


def test_a_callback_logs_and_stops_and_changes_no_bit(run, tmp_path):
    model, seen = network(), {}

    def callback(state, metrics, run):
        seen[int(state.step)] = state, metrics, model(POINTS)
        if state.step == 5:
            run.log({"mine": torch.rand(()) * 0 + 2, "a/<b>": "čaj <i>", "picture": torch.ones(3, 5, 7) / 2})
            run.stop()

    options = {"validation": SORTED_BY_CLASS, "eval_every": 4}
    assert fit(run, model, callback=callback, **options).step == 5
    assert_trees_equal(fit(run, model, callback=callback, **options), fit(tmp_path / "plain", **options))
    assert list(seen) == list(range(1, 13))
    state, metrics, outputs = seen[4]
    assert_trees_equal(state, fit(tmp_path / "four", steps=4, **options))
    assert metrics["val/loss"] == log_lines(run)[0]["val/loss"] and isinstance(metrics["loss"], float)
    state.load_into(model)
    assert torch.equal(outputs, model.eval()(POINTS))

    assert [(line["step"], line["mine"]) for line in log_lines(run) if "mine" in line] == [(5, 2.0)]
    assert (run / "logged/fit/5/a%2F%3Cb%3E.txt").read_text() == "čaj <i>"
    assert Image.open(run / "logged/fit/5/picture.png").getcolors() == [(35, (128, 128, 128))]
    tags = EventAccumulator(str(run / "tensorboard/fit")).Reload().Tags()
    assert "train/mine" in tags["scalars"] and tags["images"] == ["picture"]


def test_a_callback_that_changes_the_weights_is_refused(run):
    model = network()
    with pytest.raises(ps.UserError, match=r"changed the weight 0\.weight"):
        fit(run, model, callback=lambda state, metrics: model[0].weight.data.clamp_(-0.1, 0.1))


def test_ctrl_c_saves_and_raises_keyboard_interrupt(run, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fit(run, callback=lambda state, metrics: state.step == 4 and os.kill(os.getpid(), signal.SIGINT))
    assert results(run)["fit"]["step"] == 5
    assert_trees_equal(fit(run), fit(tmp_path / "straight"))


def test_weights_and_biases_is_one_keyword(run, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    fit(run, steps=2, wandb="my_project", callback=lambda state, metrics, run: run.log({"note": "hello"}))
    (record,) = run.glob("wandb/offline-run-*/*.wandb")
    assert all(word in record.read_bytes() for word in (b"my_project", b"train/loss", b"fit/note"))
