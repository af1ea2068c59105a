import json
import shutil

import pytest

from purestep import past_step, tree_digest
from purestep.testing import assert_trees_equal
from tests.commands import bind, log_lines, results
from tests.support import TOY, cli, refused


@pytest.mark.parametrize(("flags", "steps"), [([], 2), (["--step=3"], 3), (["--step=5"], 1), (["--all"], 8)])
def test_replay_starts_from_the_nearest_checkpoint(unbroken, flags, steps):
    assert f"Identical. Recomputed {steps} step" in cli("replay", unbroken, *flags).out


def test_a_step_that_never_ran_is_refused(unbroken):
    assert "steps 1 to 8" in refused("replay", unbroken, "--step=9")


def test_other_arithmetic_names_the_step_and_the_leaves(unbroken, run, monkeypatch):
    monkeypatch.setenv("TOY_DRIFT", "1e-3")
    mismatch = cli("replay", unbroken, "--json", status=1).json["mismatch"]
    assert (mismatch["step"], mismatch["cause"]) == (7, "computation")
    assert "params/4.bias" in mismatch["leaves"]
    assert "rng" not in mismatch["leaves"]

    info = json.loads((shutil.copytree(unbroken, run) / "run.json").read_text())
    info["environments"][0]["torch"] = "2.9.0"
    (run / "run.json").write_text(json.dumps(info))
    out = cli("replay", run, status=1).out
    assert "The environment first differs at step 7" in out
    assert "torch: 2.9.0 ->" in out


@pytest.mark.parametrize("device", ["cpu", "cuda"], ids=["noticed at once", "noticed at the next log"])
def test_a_nan_stops_the_run_before_it_and_replay_finds_the_cause(device, gpu, tmp_path, run):
    cli(TOY, f"--workdir={(unbroken := tmp_path / 'unbroken')}", f"--device={device}")
    for _ in range(2):  # Resuming meets the same step, and loses nothing.
        stopped = cli(
            TOY, f"--workdir={run}", *bind("Regression.nan_input_at=7"), f"--device={device}", status=1
        )
        assert f"purestep replay {run} --stage=fit --step=7" in stopped.err
        assert results(run)["fit"]["state_digest"] == tree_digest(past_step(unbroken, 7).state)
        assert [line["step"] for line in log_lines(run, "fingerprints.jsonl")] == list(range(1, 8))
    diagnosis = cli("replay", run, "--stage=fit", "--step=7", "--json").json["nonfinite"]
    assert diagnosis["module"] == "0 (Linear)"
    assert diagnosis["examples"] == [f"row {log_lines(run, 'fingerprints.jsonl')[6]['examples'][2]}"]


def test_a_skipped_step_leaves_the_weights_alone(run):
    ran = cli(TOY, f"--workdir={run}", *bind("Regression.overflow_at=2", "Stage.on_nonfinite='skip'"))
    assert "--step=2" in ran.err
    assert_trees_equal(past_step(run, 2).state.weights(), past_step(run, 3).state.weights())
    assert log_lines(run)[0]["skipped"] == pytest.approx(1 / 3)
    assert "Step 2 is NaN or infinite" in cli("replay", run, "--step=2").out
