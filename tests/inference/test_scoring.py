"""`evaluate` with the user's rewards: for a run, an export and an untuned model, greedily and by sampling."""

import json
import statistics
from itertools import combinations

import pytest

from purestep.scoring.conclusions import find_conclusion
from purestep.tasks.catalogue import final_answer
from tests import shrunken
from tests.commands import bind
from tests.support import cli, finish, refused, spawn, write_images

RECORDING = "--reward=tests.tasks.generative.rewards.recording"
SAMPLING = ["--reward=final_answer", RECORDING, "--reward_weights=1,-0.5", "--samples=5", "--top_p=0.95"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With questions, and a run of cross-entropy on them that has no rewards of its own."""
    folder = tmp_path_factory.mktemp("scoring")
    rows = [
        {"image": name, "question": "is there anything red?", "answer": "yes", "split": split}
        for split, count in {"train": 4, "val": 1, "test": 6}.items()
        for name in write_images(folder / "data", count, split)
    ]
    (folder / "data/rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    bindings = ["Pretrained.name='scenes-vlm'", "STEPS=2", "BATCH_SIZE=4", "VlmCrossEntropy.generate=False"]
    bindings += ["Vlm.max_new_tokens=8", "Stage.eval_batch_size=2", "Vlm.cache_features=True", "THREADS=1"]
    cli(
        "--gin_file=experiments/chat.gin",
        f"--data={folder}/data",
        f"--workdir={folder}/run",
        *bind(*bindings),
    )
    return folder


def evaluate(*flags, out):
    result = cli("evaluate", *flags, f"--out={out}", "--json").json
    return result, json.loads(out.read_text())


def test_sampled_scores_follow_from_the_predictions(folder, tmp_path):
    result, predictions = evaluate(folder / "run", *SAMPLING, out=tmp_path / "out.json")
    groups = [[sample["rewards"] for sample in record["samples"]] for record in predictions]
    right = [[sample["text"] == "yes" for sample in record["samples"]] for record in predictions]
    assert [[rewards["final_answer"] for rewards in group] for group in groups] == right
    assert any(0 < sum(group) < 5 for group in right)

    scores = result["scores"]
    for k in (1, 2, 4, 5):
        chances = [statistics.mean(map(any, combinations(group, k))) for group in right]
        assert scores[f"pass@{k}"] == pytest.approx(statistics.mean(chances))
    totals = [statistics.mean(x["final_answer"] - 0.5 * x["recording"] for x in group) for group in groups]
    assert [record["reward"] for record in predictions] == pytest.approx(totals)
    assert scores["reward"] == pytest.approx(statistics.mean(totals))
    assert scores["accuracy"] == pytest.approx(scores["pass@1"])
    for name in ("reward", "pass@1", "accuracy"):
        low, high = result["intervals"][name]
        assert low < scores[name] < high


def test_sampled_scores_are_the_same_on_two_processes_and_in_other_chunks(folder, tmp_path):
    result, predictions = evaluate(folder / "run", *SAMPLING, out=tmp_path / "one.json")
    two = finish(
        spawn("evaluate", folder / "run", *SAMPLING, f"--out={tmp_path}/two.json", "--json", processes=2)
    )
    assert (two.json["scores"], two.json["intervals"]) == (result["scores"], result["intervals"])
    assert (tmp_path / "two.json").read_bytes() == (tmp_path / "one.json").read_bytes()
    chunks = bind("Stage.eval_batch_size=5")
    assert evaluate(folder / "run", *SAMPLING, *chunks, out=tmp_path / "five.json")[1] == predictions


def test_an_export_and_the_untuned_model_are_scored_as_their_checkpoints(folder, tmp_path):
    data, out = [f"--data={folder}/data", "--split=test"], tmp_path / "out.json"
    cli("export", folder / "run", tmp_path / "export", "--step=2")
    sources = {2: [tmp_path / "export"], 0: ["--model=scenes-vlm", "--max_new_tokens=8"]}
    for step, source in sources.items():
        expected, expected_predictions = evaluate(folder / "run", f"--step={step}", *SAMPLING, out=out)
        result, predictions = evaluate(*source, *data, *SAMPLING, out=out)
        assert result["scores"] == pytest.approx(expected["scores"], abs=1e-5)
        assert predictions == expected_predictions

    whole = cli("evaluate", tmp_path / "export", data[0], RECORDING, "--json").json
    assert whole["examples"] == 7 and whole["not_held_out"]["scored"] == 7  # without the 4 that it trained on


def test_greedy_predictions_carry_their_rewards(folder, tmp_path):
    result, predictions = evaluate(folder / "run", RECORDING, out=tmp_path / "out.json")
    assert all(x["rewards"] == {"recording": len(x["answer"])} for x in predictions)
    assert result["scores"]["reward"] == pytest.approx(statistics.mean(x["reward"] for x in predictions))
    assert "95%: " in cli("evaluate", folder / "run", RECORDING).out


def test_a_captioner_of_cross_entropy_is_sampled_and_rewarded(run, tmp_path):
    cli(*shrunken.arguments("scst", tmp_path), *bind("Experiment.stages=[@xe/Stage()]"), f"--workdir={run}")
    greedy = evaluate(run, RECORDING, *bind("Decoding.beams=1"), out=tmp_path / "greedy.json")[1]
    result, predictions = evaluate(run, RECORDING, "--samples=3", "--top_k=1", out=tmp_path / "top.json")
    for record, expected in zip(predictions, greedy, strict=True):
        assert [sample["text"] for sample in record["samples"]] == [expected["caption"]] * 3
    assert not result["changes"] and {"reward", "cider"} <= result["intervals"].keys()
    sampled = evaluate(run, "--samples=3", out=tmp_path / "top.json")[1]
    assert len({sample["text"] for sample in sampled[0]["samples"]}) == 3


def test_flags_that_cannot_work_are_refused(folder, unbroken, tmp_path):
    assert "give --samples" in refused("evaluate", folder / "run", "--temperature=0.5")
    assert "nothing named" in refused("evaluate", folder / "run", "--reward=final_anser")
    assert "imports nowhere, which failed" in refused("evaluate", folder / "run", "--reward=nowhere.reward")
    assert "writes no texts" in refused("evaluate", unbroken, "--samples=2")
    assert "either a run or an export, or --model" in refused("evaluate")


@pytest.mark.parametrize(
    ("text", "conclusion"),
    [
        ("<think>7? <answer>7</answer></think>\n 8 ", "8"),
        ("So 48 + 24 = 72.\n#### 1,072", "1072"),
        ("#### Steps\nAdd them. <answer>\\boxed{a^{2}}</answer>", "a^{2}"),
        ("\\boxed{1} or rather \\boxed{-2.50}", "-2.5"),
        ("100", "100"),
        ("007", "007"),
        ("1,5", "1,5"),
    ],
)
def test_a_conclusion_is_found(text, conclusion):
    assert find_conclusion(text) == conclusion


def test_a_letter_stands_for_its_option_however_the_number_is_written():
    assert final_answer(["B", "A"], [["2.50"]] * 2, [["1.50", "2.50"]] * 2) == [1, 0]
