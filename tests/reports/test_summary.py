import csv
import shutil
import statistics

import pytest

from purestep.store.run_folder import RunFolder
from tests.commands import bind, results
from tests.support import TOY, cli, refused

RATES = (0.0001, 0.05)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    for index in range(4):
        varied = (f"--vary=adam.learning_rate={list(RATES)}", "--vary=SEED=[0, 1]")
        cli("sweep", TOY, *varied, f"--workdir={folder}", f"--index={index}")
    return folder


@pytest.fixture
def sweep_copy(sweep, tmp_path):
    return shutil.copytree(sweep, tmp_path / "own")


def summary_of(folder, *flags):
    return cli("report", folder, f"--out={folder / 'page.html'}", "--json", *flags).json["summary"]


def set_scores(run, val, test):
    result = results(run)["fit"]
    scored = {
        name: result[name] | {"scores": x} for name, x in (("best", val), ("test", test)) if name in result
    }
    RunFolder(run).write_result("fit", result | scored)


def test_a_folder_gives_mean_spread_and_n_for_each_setting(sweep, tmp_path):
    for _ in range(2):
        out = cli("report", sweep, f"--out={tmp_path / 'table.csv'}").out
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert [(row["adam.learning_rate"], row["n"], row["notes"]) for row in rows] == [
        ("0.0001", "2", ""),
        ("0.05", "2", "chosen"),
    ]
    for row, rate in zip(rows, RATES, strict=True):
        for split, entry in (("val", "best"), ("test", "test")):
            losses = [results(run)["fit"][entry]["scores"]["loss"] for run in sweep.glob(f"*={rate}")]
            assert float(row[f"{split}_loss"]) == pytest.approx(statistics.mean(losses))
            assert float(row[f"{split}_loss_std"]) == pytest.approx(statistics.stdev(losses))
    assert "Chosen by the lowest mean val loss of fit: adam.learning_rate=0.05." in out


def test_the_choice_follows_validation_and_never_test(sweep_copy):
    for run in sweep_copy.glob("SEED*"):
        is_slow = run.name.endswith("0.0001")
        set_scores(
            run, {"loss": 1 + is_slow, "recall": 1 + is_slow}, {"loss": 2 - is_slow, "recall": 2 - is_slow}
        )
    assert summary_of(sweep_copy)["chosen"] == {"adam.learning_rate": "0.05"}
    assert summary_of(sweep_copy, "--metric=recall")["chosen"] == {"adam.learning_rate": "0.0001"}
    assert "are loss, recall, not cider" in refused("report", sweep_copy, "--metric=cider")


def test_runs_that_choose_by_other_rules_get_no_choice(sweep_copy):
    cli(TOY, *bind("Stage.maximize=True"), f"--workdir={sweep_copy / 'odd'}")
    summary = summary_of(sweep_copy)
    assert summary["chosen"] is None and "Give --metric" in summary["notes"][0]


def test_unfinished_unstarted_and_incomparable_runs_are_marked_and_not_chosen(sweep_copy):
    cli(TOY, *bind("adam.learning_rate=0.1"), f"--workdir={sweep_copy / 'half'}", "--stop_after=4")
    cli(TOY, *bind("SEED=2"), f"--workdir={sweep_copy / 'third seed'}", "--stop_after=4")
    cli(TOY, *bind("adam.learning_rate=0.2"), f"--workdir={sweep_copy / 'other'}")
    RunFolder(sweep_copy / "other").write_sources({"val/1": {"image": "1"}})
    for name in ("half", "other"):
        set_scores(sweep_copy / name, {"loss": 0.0}, {"loss": 0.0})
    (sweep_copy / "unstarted").mkdir()
    shutil.copy(sweep_copy / "half/run.json", sweep_copy / "unstarted")

    summary = summary_of(sweep_copy)
    rows = {row["settings"]["adam.learning_rate"]: row for row in summary["rows"]}
    assert rows["0.1"]["notes"] == ["unfinished: half at step 4"]
    assert rows["0.2"]["notes"] == ["incomparable: other val data"]
    assert (rows["0.05"]["n"], rows["0.05"]["notes"]) == (2, ["unfinished: third seed at step 4, left out"])
    assert summary["chosen"] == {"adam.learning_rate": "0.05"}
    assert "among 2 of the 4 settings" in summary["notes"][0] and "may change" in summary["notes"][0]
    assert "unstarted has not started" in summary["notes"][1]


def test_a_fork_is_no_seed_of_a_run_that_began_with_its_settings(sweep_copy):
    origin = f"--from={sweep_copy / 'SEED=0,adam.learning_rate=0.05'}"
    cli(origin, "--step=6", *bind("adam.learning_rate=0.0001", "SEED=2"), f"--workdir={sweep_copy / 'fork'}")
    rows = {row["settings"]["forked at"]: row["runs"] for row in summary_of(sweep_copy)["rows"]}
    assert rows["fit 6"] == ["fork"]


def test_an_edit_to_the_code_between_settings_is_marked(sweep_copy):
    folder = RunFolder(sweep_copy / "SEED=1,adam.learning_rate=0.05")
    folder.write_json("provenance.json", folder.read_json("provenance.json") | {"code": [{"toy_task": "0"}]})
    summary = summary_of(sweep_copy)
    assert [row["notes"] for row in summary["rows"]] == [[], [f"other code: {folder.path.name}"]]
    assert "code was edited" in summary["notes"][-1]


def test_weights_that_changed_at_their_path_are_marked(sweep, tmp_path):
    for seed, source in enumerate(("0.05", "0.05", "0.0001")):
        shutil.rmtree(tmp_path / "start", ignore_errors=True)
        shutil.copytree(sweep / f"SEED=0,adam.learning_rate={source}", tmp_path / "start")
        bindings = bind(f"Stage.start_from='{tmp_path / 'start'}'", f"SEED={seed}")
        cli(TOY, *bindings, f"--workdir={tmp_path / 'runs' / str(seed)}")
    assert summary_of(tmp_path / "runs")["rows"][0]["notes"] == ["other starting weights: 2"]
