"""Which checkpoint is kept, and that a run, its rewards and `purestep score` give one accuracy."""

import json
from pathlib import Path

import pytest

from purestep.scoring.answers import answer_accuracy
from purestep.tasks.common.text_rewards import vqa_accuracy
from tests import tiny_vlms
from tests.commands import bind, log_lines, results
from tests.conversations import noise, turn, write_rows
from tests.support import cli
from tests.tasks.generative import rewards

SPLITS = ["train"] * 8 + ["val"] * 2 + ["test"] * 2
SHAPES = ["ring", "star", "cube"]


def tune(folder, rows, *bindings, kind="questions", steps=40):
    """Tunes the tiny random model on 12 rows, and returns its result and the file of its test predictions."""
    numbered = enumerate(zip(rows, SPLITS, strict=True))
    write_rows(
        folder / "data",
        [row | {"images": [noise(index)], "split": split} for index, (row, split) in numbered],
    )
    if kind == "captions":
        file = folder / "data/rows.jsonl"
        file.write_text(file.read_text().replace('"images"', '"image"'))
    settings = bind(
        "Experiment.stages=[@xe/Stage()]", f"Vlm.kind='{kind}'", "Vlm.max_new_tokens=None", f"STEPS={steps}",
        "BATCH_SIZE=4", "THREADS=1", "xe/adamw.learning_rate=1e-2", "RandomVlm.width=32", *bindings,
    )  # fmt: skip
    cli(
        "--gin_file=experiments/vlm.gin",
        f"--data={folder / 'data'}",
        f"--workdir={folder / 'run'}",
        *settings,
    )
    result = list(results(folder / "run").values())[-1]
    return result, next((folder / "run/predictions").glob(f"*_{result['test']['step']}_test.json"))


def score(predictions, references):
    return cli("score", predictions, references, "--json").json["scores"]["accuracy"]


def test_the_validation_loss_picks_the_checkpoint_and_the_sign_counts(tmp_path):
    rows = [{"question": "What is the change?", "answer": "7" if x == "train" else "-7"} for x in SPLITS]
    result, _ = tune(tmp_path, rows)
    losses = {line["step"]: line["val/loss"] for line in log_lines(tmp_path / "run") if "val/loss" in line}
    assert result["best"]["step"] == min(losses, key=losses.get) < 40
    last = cli("evaluate", tmp_path / "run", "--step=40", "--json").json
    assert [record["answer"] for record in json.loads(Path(last["predictions"]).read_text())] == ["7", "7"]
    assert last["scores"]["accuracy"] == score(last["predictions"], tmp_path / "data") == 0


def test_lines_are_learned_and_scored_as_they_are_written(tmp_path):
    bill = "Bill:\n  - tea 2\n  - bun 1"
    messages = [turn("user", "<image>Copy the bill.\nKeep its lines."), turn("assistant", bill)]
    result, predictions = tune(tmp_path, [{"messages": messages, "question_id": 0}] * 12)
    assert [record["answer"] for record in json.loads(predictions.read_text())] == [bill] * 2
    assert result["test"]["scores"]["accuracy"] == score(predictions, tmp_path / "data") == 1


def test_the_limit_fits_the_references_or_says_what_it_cuts(tmp_path):
    text = " ".join(f"w{index}" for index in range(40))
    (fitted, predictions), (limited, _) = (
        tune(tmp_path / name, [{"caption": text}] * 12, *bindings, kind="captions", steps=60)
        for name, bindings in {"unset": [], "bound": ["Vlm.max_new_tokens=8"]}.items()
    )
    assert json.loads(predictions.read_text())[0]["caption"] == text
    for split in ("best", "test"):
        assert [x[split]["scores"]["cut_by_max_new_tokens"] for x in (fitted, limited)] == [0, 1]


def test_a_letter_is_scored_against_its_option_by_all_three(tmp_path):
    rows = [
        {"question": "Which?", "options": SHAPES, "answer": "B" if split == "train" else text, "level": 3}
        for split, text in zip(SPLITS, ["star", "cube"] * 6, strict=True)
    ]
    both = ["Experiment.stages=[@xe/Stage(), @rl/Stage()]", "rl/Stage.steps=1", "xe/Stage.metric='accuracy'"]
    both += [
        "import tests.tasks.generative.rewards",
        "VlmPolicyGradient.rewards=[@vqa_accuracy, @exact_match, @recording]",
        "VlmPolicyGradient.temperature=3.0",  # Or all its samples would be right, and teach nothing.
    ]
    result, predictions = tune(tmp_path, rows, *both)
    scores = result["test"]["scores"]
    assert scores["accuracy"] == scores["reward/vqa_accuracy"] == scores["reward/exact_match"] == 0.5
    assert score(predictions, tmp_path / "data") == 0.5
    arguments = {name: values[0] for name, values in rewards.calls[-1].items() if isinstance(values, list)}
    assert arguments.items() >= (rows[10] | {"split": "test", "images": ["10_0.png"]}).items()
    assert arguments["prompts"][0]["content"][1]["text"] == "Which?\nA. ring\nB. star\nC. cube"


def test_options_that_are_letters_are_scored_by_their_own_letters():
    answers = ["A", "A. B", "B", "B. A"]
    assert [answer_accuracy(answer, ["(A)"], ["B", "A"]) for answer in answers] == [1, 1, 0, 0]


def test_a_column_id_names_questions_of_text_for_the_run_and_for_score(tmp_path):
    rows = [{"id": 100 + i, "question": f"{i}?", "answer": "7", "split": x} for i, x in enumerate(SPLITS)]
    (data := tmp_path / "rows.json").write_text(json.dumps(rows))
    assert cli("inspect", data, "--json").json["kind"] == "conversations"
    settings = bind(f"Pretrained.name='{tiny_vlms.shared('llama')}'", "STEPS=1", "Vlm.max_new_tokens=2")
    cli("--gin_file=experiments/chat.gin", f"--data={data}", f"--workdir={tmp_path / 'run'}", *settings)
    step = results(tmp_path / "run")["xe"]["test"]["step"]
    predictions = next((tmp_path / "run/predictions").glob(f"*_{step}_test.json"))
    assert sorted(record["question_id"] for record in json.loads(predictions.read_text())) == [110, 111]
    assert score(predictions, data) == results(tmp_path / "run")["xe"]["test"]["scores"]["accuracy"]
    records = cli("predict", tmp_path / "run", data, "--json").json["predictions"]
    assert [record["question_id"] for record in records] == list(range(100, 112))


@pytest.mark.parametrize(
    ("answer", "references", "accuracy"),
    [
        *(
            (a, [b], 0)
            for a, b in [("7", "-7"), ("x+1", "x-1"), ("x < 3", "x > 3"), ("B+", "B-"), ("12", "1,2")]
        ),
        *((a, [b, "other"], 0) for a, b in [("5", "-5"), ("15", "1.5"), ("a b", "a\nb"), ("a\nb", "a\n  b")]),
        *(
            (a, [b], 1)
            for a, b in [("Ten.", "10"), ("Red", "red"), ("x  < 3 ", "x < 3"), ("B", "star"), ("star", "B")]
        ),
        *((a, ["star"], x) for a, x in [("(b)", 1), ("B. star", 1), ("B. ring", 0), ("A", 0), ("E", 0)]),
        ("90 kcal", ["90 kcal", "377 kJ", "90kcal", "377kJ"], 1),
        ("<think>ring?</think>\nstar", ["<think>No.</think> star"], 1),
        ("Yes.", ["yes"] * 10, 1),
        ("the dog", ["dog"] * 2 + ["cat"] * 8, 0.6),
    ],
)
def test_exact_match_and_vqas_rule(answer, references, accuracy, tmp_path):
    completions = [[{"role": "assistant", "content": answer}]]
    assert vqa_accuracy(completions, [references], [SHAPES]) == [pytest.approx(accuracy)]
    if len(references) < 10:
        assert answer_accuracy(answer, references, SHAPES) == accuracy
        row = {"question_id": 1, "question": "?", "answers": references, "options": [*SHAPES, "10"]}
        (tmp_path / "references.jsonl").write_text(json.dumps(row))
        (tmp_path / "predictions.json").write_text(json.dumps([{"question_id": 1, "answer": answer}]))
        assert score(tmp_path / "predictions.json", tmp_path / "references.jsonl") == accuracy
