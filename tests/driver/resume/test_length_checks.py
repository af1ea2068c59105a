"""A run goes on with more steps, if the longer run would have had the same past."""

from tests.commands import bind, log_lines, results
from tests.support import ROOT, TOY, cli, refused


def test_the_command_with_more_steps_ends_on_the_bits_of_the_longer_run(run, unbroken):
    cli(TOY, f"--workdir={run}", *bind("STEPS=5"))  # Its last evaluation is one that the longer run lacks.
    cli(TOY, f"--workdir={run}")
    assert results(run)["fit"]["state_digest"] == results(unbroken)["fit"]["state_digest"]
    assert log_lines(run, "fingerprints.jsonl") == log_lines(unbroken, "fingerprints.jsonl")
    cli(f"--workdir={run}", *bind("STEPS=10"))
    assert cli("replay", run, "--all", "--json").json["steps_recomputed"] == 10


def test_only_the_stage_that_was_trained_last_can_be_made_longer(run, tmp_path):
    flags = [f"--gin_file={ROOT}/tests/toy/two_stages.gin", *bind("STEPS=4", "CHECKPOINT_EVERY=4")]
    cli(*flags, f"--workdir={run}")
    assert "stage first has ended" in refused(*flags, f"--workdir={run}", *bind("STEPS=5"))
    for folder in (run, tmp_path / "longer"):
        cli(*flags, f"--workdir={folder}", *bind("second/Stage.steps=5"))
    assert results(run) == results(tmp_path / "longer")
