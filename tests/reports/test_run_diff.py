import pytest

from tests.commands import bind
from tests.support import TOY, cli


def first_difference(unbroken, run, *bindings):
    cli(TOY, f"--workdir={run}", *bind(*bindings, "Stage.on_nonfinite='skip'"))
    first = cli("diff", unbroken, run, "--json", status=1).json["first"]
    return first["step"], first["cause"]


@pytest.mark.parametrize(
    ("bindings", "expected"),
    [
        (["SEED=1"], (0, "state")),
        (["Regression.nan_input_at=3"], (3, "batch")),
        (["Regression.overflow_at=3"], (3, "code")),
        (["adam.learning_rate=0.06"], (1, "code")),
        (["adam.learning_rate=0.06", "Experiment.state_checksums=False"], (1, "code")),
        (["SHARDS=2"], (1, "code")),
        (["EVAL_EVERY=3"], (3, "code")),  # Only the feedback differs, which no loss shows before step 4.
    ],
)
def test_diff_names_the_first_step_and_what_differed_first(bindings, expected, unbroken, run):
    assert first_difference(unbroken, run, *bindings) == expected


def test_diff_names_the_setting_and_the_leaves(unbroken, run):
    cli(TOY, f"--workdir={run}", *bind("adam.learning_rate=0.06"))
    result = cli("diff", unbroken, run, "--json", status=1).json
    assert result["config"] == {"adam.learning_rate": ["0.05", "0.06"]}
    assert result["first"]["leaves_step"] == 4 and "params/0.weight" in result["first"]["leaves"]


def test_diff_says_when_it_has_compared_no_step(unbroken, run):
    cli(TOY, f"--workdir={run}", *bind("Stage.name='other'"))
    assert "no step was compared" in cli("diff", unbroken, run, status=1).out


def test_diff_tells_a_shorter_run_from_an_identical_one(unbroken, run):
    cli(TOY, f"--workdir={run}", "--stop_after=5")
    assert f"step 6 of fit: only {unbroken} has" in cli("diff", unbroken, run, status=1).out
    cli(f"--workdir={run}")
    assert "Identical" in cli("diff", unbroken, run).out
