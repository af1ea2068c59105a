"""What a week with one model needs: scores, training on, forks, orders, callbacks and past steps."""

import copy
import os
import signal
import subprocess
from collections import Counter

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, default_collate

import purestep as ps
from purestep.testing import assert_pure, assert_trees_equal
from tests.commands import command, log_lines, results
from tests.plain_loop import in_order, weights_of
from tests.support import ROOT, contents

POINTS = torch.randn(100, 3, generator=torch.Generator().manual_seed(0))
ROWS = [(x, (x[0] > 0.5).long()) for x in POINTS]
TRAIN, SORTED_BY_CLASS = ROWS[:60], sorted(ROWS[60:], key=lambda row: int(row[1]))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 2))


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def fit(run, model=None, optimizer=None, dataset=TRAIN, loss=loss_fn, **options):
    options = {"steps": 12, "batch_size": 6} | options
    return ps.fit(model or network(), loss, optimizer or ps.adamw(0.05), dataset, workdir=run, **options)


def examples_of(run):
    return [line["examples"] for line in log_lines(run, "fingerprints.jsonl")]


def f1(predicted, labels):
    return float(2 * (predicted * labels).sum() / (predicted.sum() + labels.sum()).clamp(min=1))


def outputs_fn(model, batch):
    return {"predicted": model(batch[0]).argmax(1), "labels": batch[1]}


BY_F1 = {
    "validation": SORTED_BY_CLASS, "eval_batch_size": 8, "maximize": True,
    "metric_fn": outputs_fn, "score_fn": lambda outputs: {"f1": f1(**outputs)},
}  # fmt: skip


def test_score_fn_scores_all_outputs_once_and_the_best_state_is_one_call_away(run):
    fit(run, steps=40, **BY_F1)
    model, scores = network().eval(), [line["val/f1"] for line in log_lines(run)]
    ps.best_state(run).load_into(model)
    assert f1(**outputs_fn(model, default_collate(SORTED_BY_CLASS))) == max(scores) > 0.8


def test_outputs_may_be_texts_padded_tensors_and_means(run):
    def metric_fn(model, batch):
        size = len(batch[1])
        return {"names": ["a"] * size, "rows": torch.ones(size, size), "share": batch[1].float().mean()}

    def score_fn(outputs):
        return {"widths": sum(map(len, outputs["rows"])), "names": len(outputs["names"])}

    fit(run, steps=1, **BY_F1 | {"metric_fn": metric_fn, "score_fn": score_fn, "eval_batch_size": 16})
    share = default_collate(SORTED_BY_CLASS)[1].float().mean().item()
    assert results(run)["fit"]["best"]["scores"] == pytest.approx(
        {"widths": 576, "names": 40, "share": share}
    )


@pytest.mark.parametrize(
    "score",
    [
        lambda model, batch: f1(**outputs_fn(model, batch)),
        lambda model, batch: f1(batch[1], batch[1]),
        lambda model, batch: model(batch[0]).max(),
    ],
    ids=["F1", "F1 of a perfect model", "a maximum"],
)
def test_a_scalar_that_is_no_mean_is_never_averaged(score, run):
    with pytest.raises(ps.UserError, match=r"score 'f1' depends on how .*score_fn"):
        fit(run, steps=40, **BY_F1 | {"metric_fn": lambda *x: {"f1": score(*x)}, "score_fn": None})
    assert not [line for line in log_lines(run) if "val/f1" in line]


def test_scalars_that_are_means_or_sums_give_the_whole_sets_value(run):
    def metric_fn(model, batch):
        is_right, is_positive = model(batch[0]).argmax(1) == batch[1], batch[0][:, 1] > -0.5
        return {
            "accuracy": is_right.sum().item() / len(is_right),
            "of_some": is_right[is_positive].float().mean().item(),
            "errors": (~is_right).sum(),
        }

    model = network().eval()
    fit(run, steps=3, **BY_F1 | {"metric_fn": metric_fn, "score_fn": None}).load_into(model)
    for name, expected in metric_fn(model, default_collate(SORTED_BY_CLASS)).items():
        assert log_lines(run)[-1][f"val/{name}"] == pytest.approx(float(expected))


def test_a_long_run_validates_twenty_times(run):
    fit(run, steps=600, validation=SORTED_BY_CLASS)
    assert [line["step"] for line in log_lines(run) if "val/loss" in line] == list(range(30, 601, 30))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"validation": SORTED_BY_CLASS, "schedule": ps.multistep([4], warmup=2), "average": ps.Ema(0.5)},
        {"validation": SORTED_BY_CLASS, "eval_every": 4, "plateau": ps.Plateau(0.5, 0, threshold=0.3)},
        {**BY_F1, "batch_size": 30, "early_stopping": ps.EarlyStopping("20 evaluations")},
    ],
    ids=["plain", "a schedule", "a plateau", "early stopping"],
)
def test_more_steps_train_on_to_the_bits_of_the_longer_run(options, run, tmp_path):
    fit(run, steps=9, **options)
    state = fit(run, steps=20, **options)
    assert_trees_equal(state, fit(tmp_path / "longer", steps=20, **options))
    assert log_lines(run, "fingerprints.jsonl") == log_lines(tmp_path / "longer", "fingerprints.jsonl")
    assert results(run)["fit"]["finished"] and "exact_until" not in results(run)["fit"]
    assert_trees_equal(fit(run, steps=20, replay=True, **options), state)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"schedule": ps.cosine()}, "schedule depends on its length"),
        ({"average": ps.Ema(start=0.1)}, "passed a point that is set at 0.1"),
        ({"validation": SORTED_BY_CLASS, "eval_every": 0.5, "plateau": ps.Plateau()}, "evaluations steer it"),
    ],
)
def test_it_is_refused_where_the_longer_run_has_another_past(options, reason, run):
    fit(run, steps=10, **options)
    before = contents(run)
    with pytest.raises(ps.UserError, match=rf"(?s)Stage.steps: 10 -> 20.*{reason}.*fork_from"):
        fit(run, steps=20, **options)
    assert contents(run) == before


def test_more_steps_hide_no_other_schedule_and_fewer_are_refused(run):
    fit(run, schedule=lambda step, total: 1 / (1 + step))
    with pytest.raises(ps.UserError, match="the schedule gives other learning rates"):
        fit(run, steps=20, schedule=lambda step, total: 1 / (1 + step + (step == 8)))
    with pytest.raises(ps.UserError, match="only be made longer"):
        fit(run, steps=11, schedule=lambda step, total: 1 / (1 + step))


def worsening(model, batch, step):
    return {"score": ps.Mean(torch.tensor(-abs(step - 4.0)), 1)}


def test_patience_counts_evaluations_and_more_of_it_trains_on(run, tmp_path):
    options = {"validation": TRAIN, "metric_fn": worsening, "maximize": True, "eval_every": 2, "steps": 30}
    with pytest.raises(ps.UserError, match=r"patience is 1 steps.*every 2.*'3 evaluations'"):
        fit(run, early_stopping=ps.EarlyStopping(1), **options)
    assert fit(run, early_stopping=ps.EarlyStopping("3 evaluations"), **options).step == 10
    with pytest.raises(ps.UserError, match="less patience"):
        fit(run, early_stopping=ps.EarlyStopping("2 evaluations"), **options)
    longer = [
        fit(x, early_stopping=ps.EarlyStopping("5 evaluations"), **options) for x in (run, tmp_path / "b")
    ]
    assert_trees_equal(*longer)
    assert (longer[0].step, ps.best_state(run).step) == (14, 4)


def test_a_fork_keeps_the_optimizers_state_and_the_place_in_the_data(run, tmp_path):
    whole, order = fit(run, checkpoint_every=4), [index for batch in examples_of(run) for index in batch]
    origin = {"fork_from": run, "fork_step": 4}
    model = network()
    torch.manual_seed(7)  # A fork has its origin's seed.
    assert_trees_equal(fit(tmp_path / "same", model, **origin), whole)

    start = fit(tmp_path / "other", optimizer=ps.adamw(0.001), batch_size=9, stop_after=0, **origin)
    assert_trees_equal(start.opt_state, ps.restore(whole, run / "checkpoints/fit/4").opt_state)
    fit(tmp_path / "other", optimizer=ps.adamw(0.001), batch_size=9, stop_after=5, **origin)
    assert [index for batch in examples_of(tmp_path / "other") for index in batch] == order[24:69]
    assert log_lines(run)[-1]["lr"] == 0.05
    with pytest.raises(ps.UserError, match=r"no checkpoint .* at step 5. It has: 0, 4, 8, 12"):
        fit(tmp_path / "none", fork_from=run, fork_step=5)


def test_a_forks_epochs_go_on_from_its_place_in_the_data(run, tmp_path):
    fit(run, steps="2 epochs")
    fit(tmp_path / "fork", fork_from=run, steps="5 epochs", batch_size=20)
    assert Counter(np.ravel(examples_of(tmp_path / "fork"))) == dict.fromkeys(range(60), 3)


def test_a_fork_may_add_clipping_and_its_new_rate_counts_as_given(run, tmp_path):
    options = {"validation": SORTED_BY_CLASS, "eval_every": 3, "plateau": ps.Plateau(0.5, 0, threshold=0.9)}
    state = fit(run, **options)
    options |= {"fork_from": run, "steps": 13}
    for rate, expected in ((0.05, 0.05 / 8), (0.02, 0.02)):
        optimizer, fork = ps.chain([ps.clip_by_norm(1.0), ps.adamw(rate)]), tmp_path / str(rate)
        assert_trees_equal(
            fit(fork, optimizer=optimizer, stop_after=0, **options).opt_state[1], state.opt_state
        )
        fit(fork, optimizer=optimizer, **options)
        assert log_lines(fork)[-1]["lr"] == expected


def test_a_model_that_holds_a_checkpoint_which_is_gone_by_now_trains_on(run):
    fit(run, model := network()).load_into(model)
    assert [int(fit(run, model, steps=steps).step) for steps in (40, 50)] == [40, 50]


def test_another_score_may_not_pick_the_best_after_a_resume(run):
    fit(run, **BY_F1)
    with pytest.raises(ps.UserError, match="the score that picks the best"):
        fit(run, steps=20, **BY_F1 | {"score_fn": lambda outputs: {"other": 2.0, "f1": f1(**outputs)}})


def test_a_ratio_that_is_guarded_against_a_count_of_0_is_no_nan(run):
    def metric_fn(model, batch):
        predicted = model(batch[0])[:, 0] > 100
        return {"precision": (predicted * batch[1]).sum() / predicted.sum().clamp(min=1)}

    fit(run, **BY_F1 | {"metric_fn": metric_fn, "score_fn": None})
    assert results(run)["fit"]["best"]["scores"] == {"precision": 0.0}


def test_a_new_run_takes_torchs_seed_and_a_resume_the_runs(tmp_path):
    model, orders = network(), []
    for seed in (1, 2, 3):
        torch.manual_seed(seed)
        fit(tmp_path / str(seed), model, stop_after=2)
        orders.append(str(examples_of(tmp_path / str(seed))))
    assert len(set(orders)) == 3
    with pytest.raises(ps.UserError, match=r"Experiment.seed: 1 -> 3.*manual_seed"):
        fit(tmp_path / "1", model)
    torch.seed()
    assert_trees_equal(fit(tmp_path / "1", model), fit(tmp_path / "given", model, seed=1))


def test_past_step_gives_the_step_as_it_was_and_leaves_the_model_alone(run):
    model, before = network(), fit(run.with_name("short"), steps=6)
    fit(run, model, shards=1)
    past = fit(run, model, past_step=7)
    train_step, state, batch = past
    assert_trees_equal(state, before)
    assert past.examples == list(map(str, examples_of(run)[6]))
    assert float(train_step(state, batch)[1]["loss"]).hex() == log_lines(run, "fingerprints.jsonl")[6]["loss"]
    assert_pure(train_step, state, batch, model)

    assert_trees_equal(weights_of(past.model), state.weights())
    shapes = []
    past.model[0].register_forward_hook(lambda module, inputs, output: shapes.append(output.shape))
    train_step(state, batch)
    assert shapes == [(6, 8)] and not model[0]._forward_hooks
    assert_trees_equal(weights_of(model), weights_of(network()))
    with pytest.raises(ps.UserError, match="not the step 7"):
        fit(run, loss=lambda *x: 2 * loss_fn(*x), past_step=7)


def test_a_nan_names_its_step_and_examples(run, tmp_path):
    rows = [(x * (torch.nan if index == 15 else 1), y) for index, (x, y) in enumerate(TRAIN)]
    with pytest.raises(FloatingPointError, match=r"step 3 .*example\(s\) 15\."):
        fit(run, dataset=rows, shuffle=False, shards=2)
    assert fit(run, dataset=rows, shuffle=False, shards=2, past_step=3).examples[3] == "15"
    with pytest.raises(FloatingPointError, match=r"step 2 .*examples are 6, 7, 8, 9, 10, 11\."):
        fit(tmp_path / "b", shuffle=False, loss=lambda *x, step: loss_fn(*x) / (step - 1))


def test_each_order_is_a_function_of_seed_and_step(tmp_path):
    lengths, orders = np.arange(60) * 7 % 60, {}
    for name, options in {
        "fixed": {"shuffle": False},
        "weighted": {"sample_weights": torch.tensor([0.0] * 20 + [1.0] * 20 + [9.0] * 20)},
        "similar": {"lengths": lengths.tolist()},
        "whole": {"drop_last": True},
    }.items():
        options |= {"steps": 30, "batch_size": 8}
        fit(tmp_path / name, stop_after=11, shards=2, **options)
        fit(tmp_path / name, shards=2, **options)
        fit(tmp_path / f"{name}_straight", **options)
        orders[name] = np.array(examples_of(tmp_path / name))
        assert orders[name].tolist() == examples_of(tmp_path / f"{name}_straight")

    assert orders["fixed"].ravel().tolist() == [*range(60)] * 4
    drawn = Counter((orders["weighted"].ravel() // 20).tolist())
    assert drawn[0] == 0 and 10 < drawn[1] < 45
    epochs = orders["similar"].reshape(4, 60)
    assert (np.sort(epochs) == np.arange(60)).all() and len({tuple(epoch) for epoch in epochs}) == 4
    assert np.median(np.ptp(lengths[orders["similar"]], axis=1)) <= 9
    assert [len(set(epoch)) for epoch in orders["whole"][:28].reshape(4, 56).tolist()] == [56] * 4
    with pytest.raises(ps.UserError, match="sample_weights differ"):
        fit(tmp_path / "weighted", steps=30, batch_size=8, sample_weights=[1] * 60)


def test_a_dataset_that_draws_only_for_some_examples_has_the_same_batches_after_a_resume(run, tmp_path):
    class Rarely(torch.utils.data.Dataset):
        def __len__(self):
            return 60

        def __getitem__(self, index):
            return TRAIN[index][0] + (np.random.rand() if index % 20 == 19 else 0), TRAIN[index][1]

    fit(run, dataset=Rarely(), stop_after=5)
    assert_trees_equal(fit(run, dataset=Rarely()), fit(tmp_path / "straight", dataset=Rarely()))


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


def test_a_step_of_the_library_serves_as_the_users_own(run, tmp_path):
    model, optimizer = network().eval(), ps.adamw(0.05)
    model[1].p = 0.0
    own = ps.fit(
        model, None, optimizer, TRAIN, train_step=ps.make_train_step(model, loss_fn, optimizer),
        workdir=run, steps=12, batch_size=6,
    )  # fmt: skip
    assert_trees_equal(own, fit(tmp_path / "usual", model))


def test_within_an_own_step_the_model_holds_the_latest_weights(run):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))

    def around_update(model, batch, update):
        update((batch[0], model(batch[0].flip(1)).argmax(1)))
        model[0].weight.data.clamp_(-0.3, 0.3)
        model[2].weight.data = model[2].weight.data * 0.9

    def train_step(state, batch, update):
        states = []
        around_update(model, batch, lambda labelled: states.append(update(state, labelled, loss_fn)[0]))
        return states[0], {}

    model, oracle = build(), build()
    options = {"loss": None, "train_step": train_step, "optimizer": ps.sgd(0.1, 0.0), "shuffle": False}
    state, optimizer = fit(run, model, steps=4, **options), torch.optim.SGD(oracle.parameters(), 0.1)
    for batch in in_order(TRAIN, 6, 4):
        optimizer.zero_grad()
        around_update(
            oracle, batch, lambda labelled: (loss_fn(oracle, labelled).backward(), optimizer.step())
        )
    torch.testing.assert_close(state.weights(), weights_of(oracle))
    assert_pure(*fit(run, model, steps=4, past_step=3, **options), model)


def test_an_own_step_with_a_counter_is_refused(run):
    calls = []

    def train_step(state, batch, update):
        calls.append(1)
        return update(state, (batch[0] * len(calls), batch[1]), loss_fn)

    with pytest.raises(ps.UserError, match=r"Step 1 gives another result.*it changes calls"):
        fit(run, loss=None, train_step=train_step)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(TRAIN)


TORCH_SGD = torch.optim.SGD(network().parameters(), 0.1)


@pytest.mark.parametrize(
    ("options", "counterpart"),
    [
        ({"gradient_accumulation_steps": 4}, "shards=N"),
        ({"sampler": range(3)}, "sample_weights=.*lengths=.*shuffle=False"),
        ({"scheduler": torch.optim.lr_scheduler.StepLR(TORCH_SGD, 1)}, "schedule=purestep.cosine"),
        ({"schedule": torch.optim.lr_scheduler.StepLR(TORCH_SGD, 1)}, "schedule=purestep.cosine"),
        ({"schedule": torch.optim.lr_scheduler.ReduceLROnPlateau(TORCH_SGD)}, "purestep.Plateau"),
        ({"schedule": lambda step: 1.0}, r"\(step, total_steps\)"),
        ({"schedule": ps.cosine}, r"Call the schedule"),
        ({"optimizer": TORCH_SGD}, r"from_torch\(lambda params: torch.optim.SGD"),
        ({"epochs": 3, "steps": None}, "steps='3 epochs'"),
        ({"dataset": DataLoader(TRAIN)}, r"loader's \.dataset"),
        ({"loss": nn.CrossEntropyLoss()}, "gets the model and a batch"),
        ({"dataset": (POINTS, POINTS)}, "TensorDataset"),
        ({"dataset": Stream()}, r"read from its start.*build any step's batch.*list\(dataset\)"),
        ({"sample_weights": [1, 2]}, "2 weights for 60 examples"),
    ],
)
def test_the_habits_of_other_trainers_are_told_their_counterpart(options, counterpart, run):
    with pytest.raises(ps.UserError, match=counterpart):
        fit(run, **options)


def test_a_changed_setting_is_named(run):
    def adam(**settings):
        return ps.from_torch(lambda params: torch.optim.Adam(params, **settings))

    fit(run, optimizer=adam(), schedule=ps.cosine(2), stop_after=1)
    with pytest.raises(
        ps.UserError, match=r"\(optimizer/Adam.eps: 1e-08 -> 0.1, schedule/cosine.warmup: 2 -> 3\)"
    ):
        fit(run, optimizer=adam(eps=0.1), schedule=ps.cosine(3))


@pytest.mark.parametrize("also_train", [(), ["model.norm.*"]])
def test_lora_leaves_the_model_alone_and_one_call_saves_it(also_train, run, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, ids = (
        hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, vocab_size=20)).eval(),
        torch.randint(20, (12, 5)),
    )
    original, lora = copy.deepcopy(model), ps.Lora(rank=2, also_train=also_train)
    options = {"dataset": list(ids), "loss": lambda model, x: model(x, labels=x).loss, "lora": lora}
    fit(run, model, stop_after=2, **options)
    state = fit(run, model, **options)
    assert repr(model) == repr(original) and all(param.requires_grad for param in model.parameters())
    assert_trees_equal(weights_of(model), weights_of(original))

    ps.save_lora(model, state, lora, tmp_path / "adapter")
    with pytest.raises(ps.UserError, match=r"add_to\(model\)"):
        state.load_into(model)
    lora.add_to(model)
    state.load_into(model)
    ps.save_lora(model, state, lora, tmp_path / "merged", merge=True)
    merged, report = hf.LlamaForCausalLM.from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not any(report.values())
    expected = model(ids).logits
    assert not torch.allclose(expected, original(ids).logits, atol=0.01)
    for loaded in (merged, peft.PeftModel.from_pretrained(original, tmp_path / "adapter")):
        torch.testing.assert_close(loaded(ids).logits, expected, atol=1e-4, rtol=1e-4)


def test_two_processes_give_the_same_bits_and_scores(tmp_path):
    for processes in (1, 2):
        line = command(
            tmp_path / str(processes), processes=processes, program=["-m", "tests.fitting.programs"]
        )
        subprocess.run(line, cwd=ROOT, check=True, timeout=240)
    runs = sorted(path.name for path in (tmp_path / "1").iterdir())
    assert len(runs) == 4
    for name in runs:
        assert results(tmp_path / "1" / name) == results(tmp_path / "2" / name)
        assert log_lines(tmp_path / "1" / name) == log_lines(tmp_path / "2" / name)
