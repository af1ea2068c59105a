"""What befalls a run folder or an export in use: lost and cut files, moved data, and a mistyped --out."""

import json
import os
import shutil

import pytest

from scripts import damage_test
from tests import shrunken
from tests.commands import bind, log_lines, results
from tests.support import ROOT, TOY, assert_same_run, cli, contents, refused, write_csv_data, write_images


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accidents")
    cli(*shrunken.arguments("scst", folder, write_csv_data), f"--workdir={folder / 'run'}")
    cli("export", folder / "run", folder / "export")
    write_images(folder / "new", 2)
    return folder


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original / "run", tmp_path / "run")


def test_moved_data_keeps_its_splits(original, run, tmp_path):
    moved = shutil.copytree(original / "data", tmp_path / "moved")
    assert cli("evaluate", run, f"--data={moved}", "--json").json == cli("evaluate", run, "--json").json
    table = moved / "captions.csv"
    table.write_text(table.read_text().replace("circle", "disc"))
    edited = cli("evaluate", run, f"--data={moved}", "--json")
    assert (edited.json["split"], edited.json["examples"]) == ("test", 3)
    assert "the captions of" in edited.json["changes"][0]
    shutil.copy(original / "new/files00.png", moved / "images/test00.png")
    other = cli("evaluate", run, f"--data={moved}", "--json").json
    assert (other["split"], other["not_held_out"]["images"]) == ("all", 10)


def test_an_export_names_each_missing_or_changed_file(original, tmp_path):
    files = contents(original / "export")
    assert {"assets/tokenizer.model", "config.gin", "export.json"} < files.keys()
    for number, name in enumerate(files.keys() - {"README.md"}):
        file = shutil.copytree(original / "export", tmp_path / str(number)) / name
        file.write_bytes(files[name].replace(b"1", b"2") + b" ")
        assert name in refused("predict", tmp_path / str(number), original / "new")
        file.unlink()
        assert name in refused("predict", tmp_path / str(number), original / "new")


def test_a_released_export_or_run_misses_its_assets(original, tmp_path):
    for kind in ("export", "run"):
        shutil.rmtree(shutil.copytree(ROOT / "tests/stored/1" / kind, tmp_path / kind) / "assets")
        assert "assets/index.json is missing" in refused("predict", tmp_path / kind, original / "new")


def test_out_overwrites_only_an_earlier_output_of_the_same_command(original, run, tmp_path, monkeypatch):
    data = shutil.copytree(original / "data", tmp_path / "data")
    (tmp_path / "link.csv").symlink_to(data / "captions.csv")
    (tmp_path / "paper.md").write_text("# Results\n\n| runs | stage | split | seeds |\n")
    export = shutil.copytree(original / "export", tmp_path / "export")
    predictions = next((run / "predictions").glob("xe_*"))
    before = contents(tmp_path)
    for out in (data / "captions.csv", tmp_path / "link.csv", tmp_path / "paper.md", export / "README.md"):
        assert "--out" in refused("report", run, f"--out={out}")
        assert "--out" in refused("evaluate", run, f"--data={data}", f"--out={out}")
    for out in (
        run / "result.json",
        run / "details/xe.json",
        predictions,
        run / "checkpoints/x.json",
        run,
        os.devnull,
    ):
        assert "--out" in refused("evaluate", run, f"--out={out}")
    assert contents(tmp_path) == before

    outputs = [("evaluate", f"p.{ending}") for ending in ("json", "csv")]
    for verb, name in outputs + [("report", f"r.{ending}") for ending in ("html", "md", "csv", "tex")]:
        cli(verb, run, f"--out={data / name}")
        monkeypatch.setenv("PURESTEP_CACHE", str(tmp_path / name))  # as if a release had written it
        cli(verb, run, f"--out={data / name}")
    assert "--out" in refused("report", run, f"--out={data / 'p.csv'}")
    assert "--out" in refused("evaluate", run, f"--out={data / 'r.csv'}")


def test_report_and_diff_import_nothing_that_a_folder_names(unbroken, tmp_path):
    runs = [shutil.copytree(unbroken, tmp_path / name) for name in "ab"]
    module, trace = tmp_path / "colleagues_code.py", tmp_path / "imported"
    module.write_text(f"open({str(trace)!r}, 'w').close()\n")
    for run in runs:
        (run / "config.gin").write_text("import colleagues_code\n" + (run / "config.gin").read_text())
        info = json.loads((run / "run.json").read_text())
        info["import_paths"].append(str(tmp_path))
        (run / "run.json").write_text(json.dumps(info))
    cli("report", *runs, f"--out={tmp_path / 'report.html'}")
    cli("diff", *runs)
    refused("inspect", runs[0])
    assert f"would import and run {module}" in refused("evaluate", runs[0])
    assert not trace.exists()
    cli("evaluate", runs[0], "--trust_code")
    assert trace.exists()


@pytest.mark.parametrize("name", ["metrics.jsonl", "fingerprints.jsonl"])
@pytest.mark.parametrize("is_released", [False, True])
def test_a_log_that_was_cut_in_mid_line_has_only_json_after_a_resume(name, is_released, unbroken, tmp_path):
    cli(TOY, f"--workdir={tmp_path}", "--stop_after=6")
    kept = log_lines(tmp_path, name)[:-1]
    os.truncate(tmp_path / name, (tmp_path / name).stat().st_size - 9)
    if is_released:
        (tmp_path / "checksums.jsonl").unlink()
    assert f"{name} has lost lines" in cli(f"--workdir={tmp_path}").err
    assert log_lines(tmp_path, name) == kept + [x for x in log_lines(unbroken, name) if x["step"] > 6]
    assert results(tmp_path) == results(unbroken)
    assert "Identical" in cli("replay", tmp_path).out


@pytest.mark.parametrize("lost", ["result.json", "details/xe.json", "sources.json", "assets/tokenizer.model"])
def test_a_resume_rebuilds_a_lost_file(lost, original, run):
    (run / lost).unlink()
    assert lost in cli(f"--workdir={run}").err
    assert (run / lost).read_bytes() == (original / "run" / lost).read_bytes()
    assert_same_run(run, original / "run")


def test_a_released_run_gets_its_result_back_too(original, run, tmp_path):
    for name in ("result.json", "checksums.jsonl"):
        (run / name).unlink()
    assert "result.json is missing" in refused("report", run, f"--out={tmp_path / 'table.md'}")
    cli(f"--workdir={run}")
    assert_same_run(run, original / "run")


@pytest.mark.parametrize("damage", ["manifest.json", "state/_METADATA"])
def test_a_best_checkpoint_of_step_0_is_rebuilt_from_the_seed(damage, original, tmp_path):
    start = [
        "Stage.start_from=@Weights()",
        f"Weights.path='{original / 'export'}'",
        "Experiment.stages=[@xe/Stage()]",
    ]
    ruinous = [
        "xe/adamw.learning_rate=30.0",
        "Stage.metric='loss'",
        "Stage.early_stopping=@EarlyStopping()",
        "EarlyStopping.patience=100",
    ]
    flags = [*shrunken.arguments("scst", tmp_path), f"--data={original / 'data'}", *bind(*start, *ruinous)]
    whole, run = tmp_path / "whole", tmp_path / "run"
    cli(*flags, f"--workdir={whole}")
    assert results(whole)["xe"]["best"]["step"] == 0
    cli(*flags, f"--workdir={run}", "--stop_after=4")
    (run / "checkpoints/xe/0" / damage).unlink()
    assert "A resume rebuilds" in refused("evaluate", run)
    cli(f"--workdir={run}")
    assert_same_run(run, whole)
    assert cli("diff", run, whole).out.endswith("Identical.\n")
    assert cli("evaluate", run, "--json").json["scores"] == results(whole)["xe"]["test"]["scores"]


def test_a_corrupt_latest_manifest_does_not_change_the_best_step(unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    assert results(run)["fit"]["best"]["step"] == 8
    (run / "checkpoints/fit/8/manifest.json").unlink()
    assert "checkpoints/fit/8 is corrupt" in refused("evaluate", run)


def test_no_damage_to_one_file_changes_a_result_in_silence(tmp_path):
    subject = damage_test.Subject(tmp_path, stop_after=9)
    assert all(damage_test.check(subject, seed).total() for seed in range(4))
