"""Compares the working tree's results with a release's, and says whether other bits are a failure."""

import json
import math
from pathlib import Path
from typing import Any

_ROUNDING = 1e-4


def read_results(run: Path) -> dict[str, dict[str, Any]]:
    """Returns each stage's entry in result.json."""
    return json.loads((run / "result.json").read_text())["stages"]


def read_fingerprints(run: Path, stage: str) -> list[dict[str, Any]]:
    lines = map(json.loads, (run / "fingerprints.jsonl").read_text().splitlines())
    return [line for line in lines if line["stage"] == stage]


def find_other_bits(released: Path, today: Path) -> str | None:
    """Returns where the run `today` first parts from the `released` one, or None if it never does.

    Only what the release wrote down is compared, since a later version may write down more.
    """
    results = read_results(today)
    for stage, released_result in read_results(released).items():
        if stage not in results:
            return f"stage {stage} is missing"
        lines = {line["step"]: line for line in read_fingerprints(today, stage)}
        for released_line in read_fingerprints(released, stage):
            step = released_line["step"]
            if name := _find_other_entry(released_line, lines.get(step, {})):
                return f"step {step} of {stage} has another {name}"
        released_best, best = released_result["best"], results[stage]["best"]
        if released_best and best and best["step"] != released_best["step"]:
            return f"the best step of {stage} is {best['step']}, not {released_best['step']}"
        if name := _find_other_entry(released_result, results[stage]):
            return f"the result of {stage} has another {name}"
    return None


def _find_other_entry(released: dict[str, Any], today: dict[str, Any]) -> str | None:
    for name, value in released.items():
        if isinstance(value, dict) and isinstance(today.get(name), dict):
            if _find_other_entry(value, today[name]):
                return name
        elif name not in today or today[name] != value:
            return name
    return None


def is_same_up_to_rounding(released: Any, today: Any) -> bool:
    """Returns whether two JSON values are equal, apart from the last digits of their floats."""
    if isinstance(released, float) and isinstance(today, float):
        return math.isclose(released, today, rel_tol=_ROUNDING, abs_tol=_ROUNDING)
    if isinstance(released, dict) and isinstance(today, dict):
        if released.keys() != today.keys():
            return False
        return all(is_same_up_to_rounding(released[name], today[name]) for name in released)
    if isinstance(released, list) and isinstance(today, list):
        return len(released) == len(today) and all(map(is_same_up_to_rounding, released, today))
    return released == today


def judge_bits(differences: dict[str, str | None], released_arithmetic: int, arithmetic: int) -> str:
    """Returns a remark on the bits. It raises if they have moved and the arithmetic's version hasn't.

    Args:
        differences: for each thing that was tried, such as "resume", how its bits differ, or None.
    """
    trials_by_difference: dict[str, list[str]] = {}
    for trial, difference in differences.items():
        if difference:
            trials_by_difference.setdefault(difference, []).append(trial)
    if not trials_by_difference:
        return "same bits"
    summary = "; ".join(f"{text} ({', '.join(trials)})" for text, trials in trials_by_difference.items())
    assert arithmetic != released_arithmetic, (
        f"The bits have moved, but purestep.ARITHMETIC_VERSION is still {arithmetic}: {summary}. "
        "Undo the change, or raise the version and say so in CHANGELOG.md."
    )
    return f"other bits: {summary}"
