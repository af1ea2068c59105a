"""What the releases have stored opens, whole. Never write the files in tests/stored/ again."""

import importlib.util
import json
import re
import shutil
from unittest import mock

import pytest

import purestep as ps
from purestep.config import gin_syntax
from purestep.config.gin_syntax import Config
from purestep.models.pretrained.fast_paths import PATH_DESCRIPTIONS, FastPaths
from purestep.store import migrations
from purestep.store.checkpoint_format import read_checkpoint
from purestep.store.run_folder import RunFolder
from tests.commands import bind, results
from tests.own_project import as_another_user, cli_with_fresh_imports, edit
from tests.support import ROOT, cli, contents, refused, write_images

STORED = ROOT / "tests/stored"


def copy(name, folder):
    return shutil.copytree(STORED / name, folder / name.partition("/")[2])


def format_of(run):
    return json.loads((run / "run.json").read_text())["format_version"]


@pytest.mark.parametrize("name", ["1/", "2/", "2/captioner_"])
def test_a_stored_run_and_its_export_still_work(name, tmp_path):
    run, export, photos = copy(f"{name}run", tmp_path), STORED / f"{name}export", tmp_path / "photos"
    then = json.loads((export / "export.json").read_text())
    at_its_step = (f"--stage={then['stage']}", f"--step={then['step']}", "--json")
    scores = cli("evaluate", run, "--split=val", *at_its_step).json["scores"]
    recorded = then["scores"]["val"]
    assert {name: scores[name] for name in recorded} == pytest.approx(recorded, abs=1e-4)
    write_images(photos, 2)
    expected = ps.load(export).predict(photos)
    assert cli("predict", run, photos, *at_its_step).json["predictions"] == expected
    cli("export", run, tmp_path / "again", *at_its_step)
    assert ps.load(tmp_path / "again").predict(photos) == expected
    cli("report", run, f"--out={tmp_path / 'report.html'}")
    assert cli(f"--from={run}", f"--workdir={tmp_path / 'fork'}", "--json").json["finished"]
    assert format_of(run) == 1  # Reading migrates in memory.

    stage, stopped = list(results(run).items())[-1]
    assert cli(f"--workdir={run}", "--json").json["finished"]
    limit = results(run)[stage]["exact_until"]
    assert (limit["step"], "arithmetic: 1 ->" in limit["cause"]) == (stopped["step"], True)
    assert format_of(run) == 3 and "data_version" not in (run / "config.gin").read_text()
    assert "Nothing was trained" in cli(f"--workdir={run}").err


def test_an_old_vocabulary_keeps_its_text_rules(tmp_path):
    run, data = copy("1/hindi_run", tmp_path), STORED / "1/hindi_data"
    expected = json.loads((STORED / "1/hindi_predictions.json").read_text())
    assert len({record["answer"] for record in expected}) == 4

    def assert_answers(path):
        records = ps.load(path).predict(data / "12.png", text=[record["text"] for record in expected])
        assert [record["answer"] for record in records] == [record["answer"] for record in expected]

    assert_answers(STORED / "1/hindi_export")
    assert_answers(run)
    cli(f"--from={run}", f"--data={data}", f"--workdir={tmp_path / 'fork'}")
    cli(f"--workdir={run}", f"--data={data}")
    cli("export", run, tmp_path / "export")
    for name in ("hindi_run", "fork", "export"):
        assert_answers(tmp_path / name)


@pytest.mark.parametrize(("name", "rules"), [("2/captioner_run", "unicode"), ("1/hindi_run", "spaces")])
def test_a_migration_that_is_killed_before_its_last_file_is_done_again(name, rules, tmp_path):
    run = copy(name, tmp_path)
    flags = [f"--workdir={run}", *([f"--data={STORED / '1/hindi_data'}"] if "hindi" in name else [])]
    with mock.patch.object(RunFolder, "write_info", side_effect=KeyboardInterrupt):
        cli(*flags, status=130)
    assert format_of(run) == 1
    cli(*flags)
    index = json.loads((run / "assets/index.json").read_text())
    assert {entry["text_rules"] for entry in index.values() if entry["is_vocabulary"]} == {rules}


def test_an_old_run_whose_data_reads_otherwise_now_opens_but_does_not_go_on(tmp_path):
    run, data = copy("1/hindi_run", tmp_path), f"--data={STORED / '1/hindi_data'}"
    sources = json.loads((run / "sources.json").read_text())
    sources["train/0.png"]["questions"] = "as it was misread"
    (run / "sources.json").write_text(json.dumps(sources))
    before = contents(run)
    assert "--from" in refused(f"--workdir={run}", data)
    assert contents(run).items() - before.items() <= {(".lock", b"")}
    cli("export", run, tmp_path / "export")


@pytest.mark.parametrize("name", ["fit_run", "bracket_run"])
def test_an_old_run_of_fit_resumes_also_from_under_square_brackets(name, tmp_path):
    spec = importlib.util.spec_from_file_location("fit_script", STORED / "2/fit_script.py")
    with mock.patch("sys.dont_write_bytecode", True):
        spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    run = copy(f"2/{name}", tmp_path / "lr[0.1]")
    stopped = script.train(run, stop_after=0)
    assert ps.tree_digest(stopped) == results(STORED / "2/fit_run")["fit"]["state_digest"]
    assert script.train(run).step == 8
    assert not list(run.glob("checkpoints/*/*.damaged"))
    assert read_checkpoint(run / "checkpoints/fit/0")[1].step == 0


def test_an_old_runs_keys_are_not_shown_and_leave_its_provenance(tmp_path, monkeypatch):
    run = copy("2/judged_run", tmp_path)
    ran = cli("report", run, f"--out={tmp_path / 'report.html'}", "--json")
    assert "not-a-real" not in (tmp_path / "report.html").read_text() + ran.out
    monkeypatch.chdir(tmp_path)
    shutil.copy(STORED / "2/judges.py", tmp_path)
    monkeypatch.setenv("JUDGE_KEY", "a-rotated-key")
    cli_with_fresh_imports(f"--workdir={run}", "--trust_code")
    assert [name for name, content in contents(run).items() if b"not-a-real" in content] == ["config.gin"]


def test_an_old_run_needs_no_flag_where_it_was_trained(tmp_path):
    run, project = copy("2/judged_run", tmp_path), tmp_path / "project"
    project.mkdir()
    shutil.copy(STORED / "2/judges.py", project)
    (run / "checksums.jsonl").unlink()
    edit(run / "provenance.json", "/tmp/stored", str(project))
    with as_another_user(tmp_path / "home"):
        cli_with_fresh_imports("evaluate", run)


def test_old_names_and_settings_are_rewritten(tmp_path):
    run = copy("1/run", tmp_path)
    config = (run / "config.gin").read_text().replace("tasks.catalogue", "tasks.vision")
    config = re.sub(r"^Vision\.", "purestep.tasks.vision.Vision.", config, flags=re.MULTILINE)
    (run / "config.gin").write_text(config.replace("@Stage()", "@stage.Stage()"))
    cli(f"--workdir={run}")
    assert "purestep.Vision.backbone" in (run / "config.gin").read_text()
    assert '"state"' not in (run / "fingerprints.jsonl").read_text()  # It keeps the default that it had.


def test_an_old_run_whose_clipping_had_no_effect_still_opens(tmp_path):
    run = copy("1/run", tmp_path)
    expected = cli("evaluate", run, "--json").json["scores"]
    config, count = re.subn(r"\[(@clip_by_norm\(\)), (.*)\]", r"[\2, \1]", (run / "config.gin").read_text())
    (run / "config.gin").write_text(config)
    assert count == 1 and cli("evaluate", run, "--json").json["scores"] == expected
    late = bind("chain.transforms=[@adamw(), @clip_by_norm()]")
    assert "clipping comes after" in refused(
        "--gin_file=experiments/scst.gin", *late, f"--workdir={tmp_path / 'new'}"
    )


def test_a_replay_that_differs_names_the_version(tmp_path):
    run = copy("2/captioner_run", tmp_path)
    with mock.patch(
        "purestep.core.step.global_norm", lambda grads: sum(x.abs().sum() for x in grads.values())
    ):
        ran = cli("replay", run, status=1)
    assert "arithmetic: 1 ->" in ran.out and "purestep 0.1.0" in ran.out


def test_only_the_migrations_know_an_earlier_release():
    past = re.compile(
        r"d4ec304|ac4c443|data_version|0\.1\.0|(earlier|older|first) release|released (name|module)"
    )
    files = [*ROOT.glob("purestep/**/*.py"), *ROOT.glob("gin/**/*.gin"), *ROOT.glob("experiments/*.gin")]
    folders = {file.parent for file in files if past.search(file.read_text())}
    assert folders == {ROOT / "purestep/store/migrations"}


def test_a_released_pretrained_run_exports_with_every_fast_path(tmp_path):
    cli("export", copy("2/run", tmp_path), tmp_path / "export")
    stored = (tmp_path / "export/assets/fast_paths.json").read_bytes()
    assert FastPaths.from_json(stored) == FastPaths(**dict.fromkeys(PATH_DESCRIPTIONS, True))


@pytest.mark.parametrize(
    ("experiment", "expected"),
    [
        ("scst_coco", {"Captioner.max_length": 30, "Augmentation.flip": 0.5}),
        ("vqa_v2", {"Pythia.max_length": 14, "Precomputed.image_size": "extent"}),
        ("clip_lite_photos", {"Text.max_length": 30}),
        ("extractive_qa", {"ExtractiveQa.max_question_length": 64, "ExtractiveQa.answer_windows": False}),
    ],
)
def test_an_old_run_keeps_cutting_and_flipping_as_it_did(experiment, expected, tmp_path):
    former = gin_syntax.read([ROOT / f"experiments/{experiment}.gin"])
    migrated = migrations.migrate_config(former, copy("2/run", tmp_path)).values()
    assert {str(key): value for key, value in migrated.items()}.items() >= expected.items()


def test_an_old_runs_command_still_resumes_it_though_the_shipped_files_have_changed(tmp_path):
    run = copy("2/captioner_run", tmp_path)
    recipe = gin_syntax.read([ROOT / "experiments/scst.gin"])
    stored = RunFolder(run).config().values()
    # Its command is the shipped file, and the bindings that it added to that.
    added = [
        f"{key}={gin_syntax.render(value)}"
        for key, value in stored.items()
        if recipe.values().get(key, "unset") != value and key.parameter not in ("max_length", "flip")
    ]
    flags = ["--gin_file=experiments/scst.gin", *bind(*added), f"--workdir={run}"]
    assert "Captioner.max_length: 6 -> 7" in refused(*flags, *bind("Captioner.max_length=7"))
    assert cli(*flags, "--json").json["finished"]
    assert "Nothing was trained" in cli(*flags).err


def test_a_pretrained_models_run_keeps_its_former_limit_and_metric(tmp_path):
    run = copy("2/run", tmp_path)
    recipe = gin_syntax.read([ROOT / "experiments/vlm.gin"]).with_bindings(["Vlm.kind='questions'"])
    former = Config(recipe.imports, [x for x in recipe.bindings if x.key.parameter != "max_new_tokens"])
    migrated = migrations.migrate_config(former, run)
    added = {str(key): value for key, value in migrated.values().items() if key not in former.values()}
    assert added.items() >= {"Vlm.max_new_tokens": 32, "xe/Stage.metric": "accuracy"}.items()
