"""Reward functions: what they are given, what they may return, and what replay says of them."""

import csv
import json
import re
import shutil
import sys

import pytest
import torch
from PIL import Image

import purestep
from purestep.core.trees import named_leaves
from purestep.data.scenes import scenes
from purestep.data.text.tokenizer import END, plain_words
from purestep.scoring.cider_reward import Frequencies, Spelling
from purestep.tasks.common import text_rewards
from purestep.tasks.common.policy_gradient import PolicyGradient, RewardedSamples
from tests import shrunken
from tests.commands import bind, log_lines, results
from tests.scoring.plain_cider import PlainCider
from tests.support import cli, first_job, refused, sharded_batch, write_images
from tests.tasks.generative import rewards

OWN = "import tests.tasks.generative.rewards"
TASKS = {"vlm": ("VlmPolicyGradient", "rl"), "scst": ("Scst", "scst")}


def flags(experiment, folder, functions, *bindings, data=None):
    """The stage of rewards alone."""
    task, stage = TASKS[experiment]
    usual = [flag for flag in shrunken.arguments(experiment, folder, data) if "regex_match" not in flag]
    alone = [f"Experiment.stages=[@{stage}/Stage()]", f"{stage}/Stage.start_from=None", "STEPS=2"]
    return [*usual, *bind(OWN, *alone, f"{task}.rewards=[{functions}]", *bindings)]


def table(folder):
    names = list(write_images(folder, 6))
    with (folder / "captions.csv").open("w", newline="") as file:
        rows = [
            (
                name,
                f"caption {row} of {name}",
                ["train", "val"][index > 3],
                index,
                f"00{index}",
                row,
                "x" * row,
            )
            for index, name in enumerate(names)
            for row in range(2)
        ]
        csv.writer(file).writerows([("image", "caption", "split", "limit", "code", "rater", "note"), *rows])
    return folder


@pytest.mark.parametrize("experiment", TASKS)
def test_a_reward_gets_trls_arguments_and_the_datas_other_columns(experiment, tmp_path):
    task, stage = TASKS[experiment]
    functions = "@recording, @half/brightness, @exact_match"
    bindings = [f"{task}.reward_weights=[2, -1, 1]", f"{task}.samples=2", "half/brightness.scale=0.5"]
    job, state = first_job(flags(experiment, tmp_path, functions, *bindings, data=table), tmp_path / "run")
    rewards.calls.clear()
    _, metrics = job.training.train_step(state, sharded_batch(job, 0))
    groups, call = metrics["samples"], rewards.calls[0]

    index = int(re.search(r"\d+", groups[0]["example"])[0])
    assert call["references"][:2] == [[f"caption {row} of files{index:02}.png" for row in range(2)]] * 2
    columns = {name: call[name][0] for name in ("limit", "code", "rater", "note")}
    assert columns == {"limit": index, "code": f"00{index}", "rater": [0, 1], "note": [None, "x"]}
    assert call["prompts"][0][0]["content"][0] == {"type": "image"}
    first = groups[0]["completions"][0]
    assert call["completions"][0] == [{"role": "assistant", "content": first["text"]}]
    assert (len(call["completion_ids"]), call["trainer_state"].global_step) == (4, 0)
    grey = scenes.make_scene("files", index).background
    assert first["rewards"] == {
        "recording": len(first["text"]),
        "half/brightness": grey / 2,
        "exact_match": 0,
    }
    assert first["reward"] == 2 * len(first["text"]) - grey / 2
    every = [sample["reward"] for group in groups for sample in group["completions"]]
    assert float(metrics["reward"].value()) == pytest.approx(sum(every) / 8)

    cli(f"--workdir={tmp_path / 'run'}")
    wanted = {"reward/recording", "no_signal", "entropy", "tokens", "unfinished", "val/reward", "val/cider"}
    assert wanted <= log_lines(tmp_path / "run")[-1].keys()
    assert next(iter(results(tmp_path / "run")[stage]["best"]["scores"])) == "reward"
    edited = (tmp_path / "data/captions.csv").read_text().replace(",000,", ",009,")
    (tmp_path / "data/captions.csv").write_text(edited)
    assert "other columns of train/files00.png changed" in cli("replay", tmp_path / "run", status=1).out


def test_a_step_does_not_look_into_gin(tmp_path):
    bindings = ["rl/regex_match.pattern='^[^e]*$'"]
    cli(*flags("vlm", tmp_path, "@regex_match", *bindings), f"--workdir={tmp_path / 'run'}")
    train_step, state, batch = purestep.past_step(tmp_path / "run", 1)
    cli(*shrunken.arguments("wgan", tmp_path), "--stop_after=0", f"--workdir={tmp_path / 'other'}")
    samples = [sample for group in train_step(state, batch)[1]["samples"] for sample in group["completions"]]
    assert [sample["reward"] for sample in samples] == [
        float("e" not in sample["text"]) for sample in samples
    ]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raises", r"faulty failed on train/files02.png, with the texts .* KeyError: 'colour'"),
        ("nan", r"faulty returned nan for the text .* of train/files02.png"),
        ("text", r"faulty returned '1.0' for the text .* of train/files02.png"),
        ("short", r"faulty must return a list of 8 numbers, .*train/files02.png.* It returned 1 of them"),
    ],
)
def test_a_faulty_reward_stops_the_run_with_its_name_and_the_example(fault, message, tmp_path):
    bindings = [f"faulty.fault='{fault}'", "faulty.on='caption 0 of files02.png'"]
    error = refused(
        *flags("vlm", tmp_path, "@faulty", *bindings, data=table), f"--workdir={tmp_path / 'run'}"
    )
    assert re.search(message, error)


@pytest.mark.parametrize(
    ("functions", "bindings", "message"),
    [
        ("@regex_match", [], "regex_match needs pattern, which is neither bound in gin nor a column"),
        ("@regex_match", ["regex_match.pattern='('"], "regex_match.pattern is not a regular expression"),
        ("'cider_d'", [], "must be a list of functions"),
        ("@cider_d", ["VlmPolicyGradient.reward_weights=[1, 2]"], "a number for each of the 1 rewards"),
        ("@cider_d", ["VlmPolicyGradient.baseline='greedy'"], "needs VlmPolicyGradient.estimator='scst'"),
    ],
)
def test_a_reward_that_cannot_work_is_refused(functions, bindings, message, tmp_path):
    assert message in refused(*flags("vlm", tmp_path, functions, *bindings), f"--workdir={tmp_path / 'run'}")


def test_replay_shows_the_samples_and_names_a_reward_that_is_not_repeatable(tmp_path):
    cli(*flags("vlm", tmp_path, "@noisy"), f"--workdir={tmp_path / 'seeded'}")
    replayed = cli("replay", tmp_path / "seeded", "--step=2", "--json").json
    assert replayed["samples"] == json.loads((tmp_path / "seeded/sampled_texts/rl/2.json").read_text())
    first = replayed["samples"][0]["completions"][0]
    assert f"{first['reward']:.4f}  {first['text']!r}" in cli("replay", tmp_path / "seeded", "--step=2").out

    cli(*flags("vlm", tmp_path, "@noisy, @counting"), f"--workdir={tmp_path / 'counted'}")
    mismatch = cli("replay", tmp_path / "counted", "--json", status=1).json["mismatch"]
    assert (mismatch["cause"], mismatch["step"]) == ("reward", 1)
    assert mismatch["detail"].startswith("counting isn't repeatable")


@pytest.mark.parametrize("baseline", ["leave_one_out", "greedy"])
def test_the_captioners_two_passes_give_the_step_of_its_single_pass(baseline, tmp_path):
    """With dropout on the features, which both passes must draw alike."""
    usual = [*shrunken.arguments("scst", tmp_path), *bind(f"Scst.baseline='{baseline}'", "Scst.samples=20")]
    usual += bind("Experiment.stages=[@scst/Stage()]", "scst/Stage.start_from=None", "Decoder.dropout=0.3")
    outcomes = []
    for name, further in (("fused", []), ("apart", bind(OWN, "Scst.rewards=[@spelled_cider]"))):
        job, state = first_job([*usual, *further], tmp_path / name)
        tokenizer = job.stage.task.captioner.tokenizer(job.run.setup(job.stage))
        rewards.spellings[:] = [Spelling.of(tokenizer.spellings, END, 8)]
        after, metrics = job.training.train_step(state, sharded_batch(job, 0))
        outcomes.append([named_leaves(after.opt_state), after.buffers, metrics["loss"], metrics["reward"]])
    assert outcomes[0][-1].total > 0
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-7)


def test_scst_subtracts_the_kl_term_from_the_reward_and_needs_a_greedy_reward():
    nll = torch.tensor([[[1.0, 2.0], [3.0, 0.0]]] * 2, requires_grad=True)
    rewards, rewarded = torch.tensor([[4.0, 1.0, 2.0], [4.0, 1.0, 0.0]]), torch.tensor([[1, 1, 1], [1, 1, 0]])
    group = RewardedSamples(
        nll > 0, torch.ones(2, 2, dtype=torch.bool), rewards, rewarded.bool(), 2 * nll.detach()
    )
    loss = PolicyGradient(2, "greedy", kl_weight=0.5).policy_loss(nll, group, 2).terms["loss"]
    # Both texts are e³ times as likely as under the reference, which costs them 1.5.
    assert torch.autograd.grad(loss.total, nll)[0][..., 0].tolist() == [[0.5, -2.5], [0, 0]]
    assert loss.count == 6


def test_the_kl_term_is_against_the_stages_first_weights_and_holds_the_captioner_back(tmp_path):
    moved = []
    for weight in (1e-6, 1e3):
        bindings = [f"Scst.kl_weight={weight}", "Scst.estimator='dapo'", "STEPS=12", "LOG_EVERY=1"]
        bindings += ["EVAL_EVERY=12", "scst/adamw.learning_rate=3e-3"]
        cli(*flags("scst", tmp_path, "@recording", *bindings), f"--workdir={tmp_path / 'run'}")
        divergences = [line["kl"] for line in log_lines(tmp_path / "run")]
        assert divergences[0] == pytest.approx(0, abs=1e-7)
        moved.append(sum(divergences[-4:]))
        shutil.rmtree(tmp_path / "run")
    assert moved[0] > 2 * moved[1] > 0


@pytest.mark.parametrize("experiment", TASKS)
def test_other_data_is_scored_whole_and_needs_no_train_split(experiment, tmp_path):
    run, names = tmp_path / "run", write_images(tmp_path / "other", 5)
    cli(*flags(experiment, tmp_path, "@cider_d", "Data.max_images=(4, 2, 2)"), f"--workdir={run}")
    rows = ["image,caption,split", *(f"{name},a red circle,test" for name in names)]
    (tmp_path / "other/captions.csv").write_text("\n".join(rows))
    scored = cli("evaluate", run, f"--data={tmp_path / 'other'}", "--json").json
    assert (scored["examples"], "reward" in scored["scores"]) == (5, True)


def test_a_reward_sees_the_image_mirrored_wherever_the_references_are(tmp_path):
    def sides(folder):
        folder.mkdir()
        for index in range(6):
            image = Image.new("RGB", (32, 32), (index, 0, 0))
            image.paste("white", (0, 0, 16, 32))
            image.save(folder / f"{index}.png")
        rows = (f"{index}.png,white on the left" for index in range(6))
        (folder / "captions.csv").write_text("\n".join(["image,caption", *rows]))
        return folder

    job, _ = first_job(
        [*flags("scst", tmp_path, "@brightness", data=sides), *bind("Augmentation.flip=0.5")],
        tmp_path / "run",
    )
    examples = [
        example
        for step in range(4)
        for shard in sharded_batch(job, step).shards
        for example in shard["for_rewards"]
    ]
    seen = {
        (example["columns"]["references"][0].split()[-1], int(example["pixels"][0][0, 0, 1]))
        for example in examples
    }
    assert seen == {("left", 255), ("right", 0)}


@pytest.mark.parametrize("experiment", TASKS)
def test_an_export_predicts_without_the_module_of_its_rewards(experiment, tmp_path, monkeypatch):
    run, export, weights = (
        tmp_path / "run",
        tmp_path / "export",
        f"{TASKS[experiment][0]}.reward_weights=[2, 1]",
    )
    cli(
        *flags(experiment, tmp_path, "@brightness, @recording", "brightness.scale=2", weights),
        f"--workdir={run}",
    )
    cli("export", run, export)
    write_images(photos := tmp_path / "photos", 2)
    expected = purestep.load(run).predict(photos)
    monkeypatch.setitem(sys.modules, rewards.__name__, None)
    assert cli("predict", export, photos, "--json").json["predictions"] == expected


def test_different_rewards_are_not_compared_and_equal_values_fail(tmp_path):
    def run(name, pattern, *bindings, status=0):
        usual = flags("vlm", tmp_path, "@regex_match", f"regex_match.pattern='{pattern}'", *bindings)
        return cli(*usual, f"--workdir={tmp_path / name}", status=status).err

    def comparison_score(*names):
        runs = (tmp_path / name for name in names)
        return cli("report", *runs, f"--out={tmp_path / 'report.html'}", "--json").json["test"]["score"]

    assert "equal rewards. Their mean is 0." in run("never", "(?!)", status=2)
    run("other", "e")
    assert "teach nothing" not in run("first", "^[^e]*$") + run("second", "^[^e]*$", "SEED=1")
    assert comparison_score("first", "second") == "the reward regex_match(pattern='^[^e]*$')"
    assert comparison_score("first", "other") == "cider"


def as_completions(*texts):
    return [[{"role": "assistant", "content": text}] for text in texts]


def test_the_shipped_rewards():
    texts = as_completions("Two.", "cafe\u0301  noir", "a dog")
    references = [["2"] * 2 + ["3"] * 8, ["caf\u00e9 noir"], []]
    assert text_rewards.vqa_accuracy(texts[::2], references[::2]) == [pytest.approx(0.6), None]
    assert text_rewards.exact_match(texts, references) == [0, 1, None]
    assert text_rewards.exact_match(as_completions("RED"), [["red"]], ignore_case=True) == [1]
    assert text_rewards.regex_match(texts, r"\bdog|^T") == [1, 0, 1]

    groups = [list(map(plain_words, scenes.describe(scenes.make_scene("train", i)))) for i in range(30)]
    captions = [groups[0][0], groups[2][1]]
    written = as_completions(*(f"{text.capitalize()}." for text in captions))
    values = text_rewards.cider_d(written, groups[:2], [True, False], Frequencies.of(groups))
    ended = [[[*text.split(), "END"] for text in group] for group in groups]
    plain = PlainCider(ended)
    expected = plain.rewards([ended[0][0]], ended[0]) + plain.rewards([captions[1].split()], ended[1])
    assert values == pytest.approx(expected, rel=1e-4)
