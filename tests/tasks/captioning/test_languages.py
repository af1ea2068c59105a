"""Runs on text beyond English, and on very long captions."""

import csv
import json
import random

import pytest

from purestep.scoring.cider_reward import Frequencies, cider_reward, hash_references
from purestep.tasks.common import text_rewards
from purestep.utils.words import UNICODE
from tests.commands import log_lines
from tests.scoring.plain_cider import PlainCider
from tests.support import ROOT, cli, write_images

SPLITS = ["train"] * 8 + ["val", "val", "test", "test"]


def train(experiment, folder, header, cells, *bindings, status=0):
    """`cells()` gives the rest of a row. Each image gets four rows."""
    names = write_images(folder / "data/images", len(SPLITS))
    rows = [(name, split, *cells()) for name, split in zip(names, SPLITS, strict=True) for _ in range(4)]
    with (folder / "data/table.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("image", "split", *header), *rows])
    return cli(
        f"--gin_file={ROOT}/experiments/{experiment}.gin", f"--data={folder / 'data'}",
        f"--workdir={folder / 'run'}",
        *(f"--gin_bindings={x}" for x in ("STEPS=2", "BATCH_SIZE=4", "EVAL_EVERY=1.0", *bindings)),
        status=status,
    )  # fmt: skip


def captions(slots, gap):
    rng = random.Random(0)
    return lambda: [gap.join(rng.choice(slot.split()) for slot in slots)]


def test_a_thai_run_has_a_reward_that_tells_samples_apart(tmp_path):
    slots = ["แมว หมา นก ม้า", "ตัวเล็ก ตัวใหญ่ ตัวผอม", "สีแดง สีเขียว สีดำ", "นั่ง นอน ยืน", "บนหญ้า ข้างรถ"]
    train(
        "scst", tmp_path, ["caption"], captions(slots, ""), "STEPS=12", "scst/Stage.steps=4", "LOG_EVERY=1.0"
    )
    last = log_lines(tmp_path / "run")[-1]
    assert last["reward"] > 0.05
    assert last["no_signal"] < 0.2
    assert last["val/bleu1"] > 0


def test_the_reward_on_the_device_folds_case_as_the_reward_function_does(tmp_path):
    slots = ["Weiße Große Süße", "Straße Soße Füße", "σκύλος γάτος ΛΎΚΟΣ", "می\u200cرود 猫"]
    from_the_same_weights = [
        "Experiment.stages=[@scst/Stage()]",
        f"Weights.path='{tmp_path / 'device/run'}'",
        "Weights.stage='xe'",
    ]
    rewards = []
    for name, bindings in (
        ("device", ["xe/Stage.steps=20"]),
        ("function", ["Scst.rewards=[@cider_d]", *from_the_same_weights]),
    ):
        short = ["STEPS=1", "Captioner.max_length=12"]
        train("scst", tmp_path / name, ["caption"], captions(slots, " "), *short, *bindings)
        rewards.append(log_lines(tmp_path / name / "run")[-1]["reward"])
    assert rewards[0] == pytest.approx(rewards[1], rel=1e-4)
    assert rewards[0] > 0.01


def test_cider_of_thai_is_that_of_its_clusters():
    groups = [["แมวสีดำ", "แมวนอน"], ["หมาสีดำ"], ["นกบิน"]]
    by_hand = [["แม ว สี ดำ", "แม ว น อ น"], ["ห มา สี ดำ"], ["น ก บิ น"]]
    ended = [[[*text.split(), "END"] for text in group] for group in by_hand]
    frequencies = Frequencies.of([list(map(UNICODE.words_to_compare, group)) for group in groups])
    rewards = text_rewards.cider_d([[{"content": "แมวสีแดง"}]], groups[:1], [True], frequencies)
    expected = PlainCider(ended).rewards([["แม", "ว", "สี", "แด", "ง", "END"]], ended[0])
    assert rewards == pytest.approx(expected, rel=1e-4)


def test_cutting_off_a_long_reference_leaves_the_reward_alone():
    groups = [["a dog sits", "a dog runs " * 100], ["a cat"]]
    frequencies = Frequencies.of(groups)
    whole = cider_reward(hash_references([["a dog runs"]]), hash_references(groups[:1]), frequencies)
    rewards = text_rewards.cider_d([[{"content": "a dog runs"}]], groups[:1], [True], frequencies)
    assert rewards == pytest.approx(whole[0].tolist())
    assert rewards[0] > 0


def test_very_long_captions_train_and_their_reward_of_0_fails_the_stage(tmp_path):
    long = ["a grey dog sits on " * 900]
    ran = train("scst", tmp_path, ["caption"], lambda: long, "Captioner.max_length=20", status=2)
    assert "equal rewards. Their mean is 0." in ran.err


def test_pythias_words_keep_their_vowel_signs(tmp_path):
    questions = iter(["काला? काला?", "कील", "ปูปู", "ปี"] * 12)
    ran = train(
        "vqa", tmp_path, ["question", "answer"], lambda: [next(questions), "yes"], "Pythia.max_length=1"
    )
    assert set(json.loads((tmp_path / "run/assets/words.json").read_text())) == {"काला", "कील", "ปู", "ปี"}
    assert "Pythia.max_length=1 cuts 16 of the 32 train questions" in ran.err
