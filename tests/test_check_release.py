"""The logic by which `make check-release` passes or fails."""

import json

import pytest

from scripts.release.comparisons import find_other_bits, is_same_up_to_rounding, judge_bits
from scripts.release.upgrades import UPGRADE_STEPS, find_missing_phrases


def write_run(folder, loss="0x1p0", best_step=3, digest="ab", **further_entries):
    folder.mkdir()
    result = {"step": 6, "state_digest": digest, "best": {"step": best_step}, **further_entries}
    (folder / "result.json").write_text(json.dumps({"stages": {"xe": result}}))
    line = {"stage": "xe", "step": 1, "loss": loss, **further_entries}
    (folder / "fingerprints.jsonl").write_text(json.dumps(line))
    return folder


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({}, None),
        ({"new_entry": 1}, None),
        ({"loss": "0x1p1", "digest": "cd"}, "step 1 of xe has another loss"),
        ({"best_step": 6}, "the best step of xe is 6, not 3"),
        ({"digest": "cd"}, "the result of xe has another state_digest"),
    ],
)
def test_the_first_difference_is_named(changes, difference, tmp_path):
    assert find_other_bits(write_run(tmp_path / "then"), write_run(tmp_path / "now", **changes)) == difference


def test_other_bits_fail_only_while_the_arithmetic_is_the_same():
    moved = {"resume": "another loss", "replay": None, "new run": "another loss"}
    assert judge_bits({"resume": None}, 1, 1) == "same bits"
    assert judge_bits(moved, 1, 2) == "other bits: another loss (resume, new run)"
    with pytest.raises(AssertionError, match="ARITHMETIC_VERSION is still 1"):
        judge_bits(moved, 1, 1)


def test_predictions_may_differ_by_rounding_alone():
    released = [{"label": "cat", "score": 0.5}]
    assert is_same_up_to_rounding(released, [{"label": "cat", "score": 0.500001}])
    for today in (
        [{"label": "dog", "score": 0.5}],
        [{"label": "cat", "score": 0.51}],
        [{"label": "cat"}],
        [],
    ):
        assert not is_same_up_to_rounding(released, today)


def test_an_upgrade_step_needs_its_phrase_in_the_changelog():
    phrases = [step.phrase for step in UPGRADE_STEPS]
    assert find_missing_phrases("") == phrases
    assert not find_missing_phrases(" ".join(phrases).replace(" ", "\n  "))
