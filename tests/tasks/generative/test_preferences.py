"""DPO's data, its reference and its scores. test_against_trl.py has its loss and its gradient."""

import csv
import json
import math
from unittest import mock

import pytest

import purestep
from purestep.data import kinds
from purestep.data.dataset import Data
from purestep.data.formats.turns import text_of_turn
from purestep.tasks.generative import vlm_preferences
from tests import shrunken, tiny_vlms
from tests.commands import bind, log_lines, results
from tests.conversations import turn, write_rows
from tests.support import cli, first_job, refused, sharded_batch

ASKING, GOOD, BAD = turn("user", "Which?"), turn("assistant", "This  one."), turn("assistant", "No.")
LAYOUTS = {
    "texts": {"prompt": "Which?", "chosen": "This  one.", "rejected": "No."},
    "turns": {"prompt": [ASKING], "chosen": [GOOD], "rejected": [BAD]},
    "implicit": {"chosen": [ASKING, GOOD], "rejected": [ASKING, BAD]},
    "ultrafeedback": {
        "prompt": "Which?", "chosen": [ASKING, GOOD], "rejected": [ASKING, BAD], "messages": [ASKING, GOOD],
    },
    "repeated": {"prompt": [ASKING], "chosen": [ASKING, GOOD], "rejected": [ASKING, BAD]},
    "alpaca": {"instruction": "Which?", "input": "", "chosen": "This  one.", "rejected": "No."},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "Which?"}],
        "chosen": {"from": "gpt", "value": "This  one."},
        "rejected": {"from": "gpt", "value": "No."},
    },
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_pair(layout, tmp_path):
    row, files = LAYOUTS[layout], [tmp_path / "rows.jsonl"]
    files[0].write_text(json.dumps(row))
    if layout != "sharegpt":
        files.append(tmp_path / "rows.csv")
        with files[1].open("w", newline="") as file:
            csv.writer(file).writerows([row, row.values()])
    for file in files:
        ((item,),) = (entry.items for entry in kinds.PREFERENCES.read(file).entries)
        assert list(map(text_of_turn, item["turns"])) == ["Which?"]
        assert (item["answers"], item["rejected"]) == (["This  one."], "No.")
        assert cli("inspect", file, "--json").json["kind"] == "preferences"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"chosen": [ASKING, GOOD], "rejected": [turn("user", "What?"), BAD]},
            "differ before their last turns",
        ),
        ({"chosen": [GOOD], "rejected": [BAD]}, "it has no prompt"),
        ({"chosen": [ASKING, GOOD], "rejected": "No."}, "only one of its two answers"),
        ({"chosen": [GOOD, ASKING], "rejected": [GOOD, ASKING]}, "should end with a turn of the assistant"),
        ({"prompt": "Which?", "chosen": " ", "rejected": "No."}, "the chosen answer is blank"),
        ({"prompt": "Which?", "chosen": "Yes.", "rejected": None}, "rejected"),
    ],
)
def test_a_row_that_is_no_pair_is_named(row, message, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, [LAYOUTS["turns"], row])))
    (fault,) = kinds.PREFERENCES.read(tmp_path / "rows.jsonl").broken
    assert "line 2" in fault.message and message in fault.message


def test_data_that_a_model_would_get_wrongly_is_refused(run, tmp_path):
    def refusal(rows):
        data = write_rows(tmp_path / "data", rows)
        return refused("--gin_file=experiments/dpo.gin", f"--data={data}", f"--workdir={run}")

    assert "chosen" in refusal([{"prompt": f"{n}?", "completion": "Yes."} for n in range(9)])
    assert "template needs" in refusal(
        [{"chosen": f"{n} is so.", "rejected": f"{n} is not."} for n in range(9)]
    )


def test_all_pairs_of_one_prompt_lie_in_one_split(tmp_path):
    rows = [{"prompt": f"Which {n // 3}?", "chosen": f"{n}", "rejected": f"{n + 1}"} for n in range(90)]
    splits = Data().load(kinds.PREFERENCES, write_rows(tmp_path / "data", rows), tmp_path / "cache")
    prompts = [{item["question"] for item in split.all_items()} for split in splits.values()]
    assert len(prompts) == 3 and sum(map(len, prompts)) == 30


def test_a_pair_has_the_name_of_its_chosen_conversation(tmp_path):
    """By that name it gets its split, and is known as trained on after cross-entropy on the same file."""
    earlier = [ASKING, BAD, ASKING]
    row = {"messages": [*earlier, GOOD], "chosen": [*earlier, GOOD], "rejected": [*earlier, BAD]}
    file = write_rows(tmp_path, [row])
    assert kinds.PREFERENCES.read(file).entries[0].file == kinds.CONVERSATIONS.read(file).entries[0].file


@pytest.mark.parametrize(
    ("row", "texts"),
    [
        (
            {"prompt": [turn("system", "Hm.")], "chosen": [ASKING, GOOD], "rejected": [ASKING, BAD]},
            ["Hm.", "Which?"],
        ),
        ({"instruction": "Add.", "input": "1 2", "chosen": "3", "rejected": "4"}, ["Add.\n1 2"]),
    ],
)
def test_no_part_of_a_prompt_is_lost(row, texts, tmp_path):
    (entry,) = kinds.PREFERENCES.read(write_rows(tmp_path, [row])).entries
    assert list(map(text_of_turn, entry.items[0]["turns"])) == texts


def test_the_reference_runs_once_for_a_pair_and_again_for_an_edited_one(run, tmp_path):
    job, state = first_job([*shrunken.arguments("dpo", tmp_path), *bind("BATCH_SIZE=10")], run)

    def count_reference_passes(batch):
        nonlocal state
        with_reference = vlm_preferences.with_reference_weights
        with mock.patch.object(vlm_preferences, "with_reference_weights", wraps=with_reference) as spy:
            state, _ = job.training.train_step(state, batch)
        return spy.call_count

    assert [count_reference_passes(sharded_batch(job, step)) for step in range(3)] == [2, 0, 0]
    pairs = vlm_preferences._Pairs(
        *(sharded_batch(job, 3).shards[0][name] for name in ("prompts", "answers"))
    )
    keys = vlm_preferences._list_keys(pairs)
    pairs.answers.tokens[0, 1, 0] += 1
    pairs.prompts[1].inputs["pixel_values"].add_(1)
    edited = [old != new for old, new in zip(keys, vlm_preferences._list_keys(pairs), strict=True)]
    assert edited == [True, True, False, False, False]


def test_tune_learns_preferences_and_its_export_is_scored(run, tmp_path):
    rows = [{"prompt": f"Number {n}?", "chosen": "a red circle", "rejected": "blue"} for n in range(20)]
    model = tiny_vlms.shared("llama")
    adapter = purestep.tune(model, rows, workdir=run, preferences=True, steps=8, learning_rate=3e-3)
    first = log_lines(run)[0]
    assert (first["val/loss"], first["val/preference_accuracy"]) == (pytest.approx(math.log(2)), 0.5)
    test = results(run)["dpo"]["test"]["scores"]
    assert test["preference_accuracy"] == 1 and test["loss"] < 0.5

    assert cli("evaluate", run, "--json").json["scores"] == test
    (data,) = run.glob("inputs/*/rows.jsonl")
    exported = cli("evaluate", adapter, f"--data={data}", "--split=test", "--samples=2", "--json").json[
        "scores"
    ]
    assert exported["chosen_loss"] == pytest.approx(test["chosen_loss"]) and "pass@2" in exported
