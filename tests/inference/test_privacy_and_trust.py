"""What is shared carries nothing private, and runs no code that its reader hasn't asked for."""

import io
import json
import shutil
import subprocess
import zipfile

import pytest

import purestep as ps
from tests import shrunken, tiny_vlms
from tests.commands import bind, results
from tests.own_project import HARMLESS_EDITS, Project, as_another_user, cli_with_fresh_imports
from tests.support import TOY, cli, contents, refused, write_images

JUDGES = """
import os
import random

import judge_keys


def by_default(completions, key=os.environ.get("JUDGE_KEY", "")):
    return by_binding(completions, key)


def by_binding(completions, key):
    scale = 2 if key.endswith("other-model") else 1
    return [scale * len(completion[0]["content"]) % 7 for completion in completions]


class Judge:
    def __init__(self, key):
        self.key = key

    def __call__(self, completions):
        return by_binding(completions, self.key)


def service(completions):
    return [random.SystemRandom().random() for _ in completions]


def drifting(completions):
    return [float(os.environ["JUDGE_MOOD"]) * x for x in by_binding(completions, "")]
"""
WAYS = {
    "a default": ["Scst.rewards=[@by_default]"],
    "the environment": ["Scst.rewards=[@by_binding]", "by_binding.key=%env/JUDGE_KEY"],
    "a binding": ["Scst.rewards=[@by_binding]", "by_binding.key='{key}'"],
    "a macro for a class": ["Scst.rewards=[@Judge()]", "Judge.key=%KEY", "KEY='{key}'"],
}


def holding(text, folder):
    """The files below `folder` that hold the text, also inside an archive."""
    files = contents(folder)
    for name in [name for name in files if name.endswith(".zip")]:
        archive = zipfile.ZipFile(io.BytesIO(files[name]))
        files |= {f"{name}/{member}": archive.read(member) for member in archive.namelist()}
    return sorted(name for name, content in files.items() if str(text).encode() in content)


@pytest.fixture
def judge_trainer(tmp_path, monkeypatch):
    """Trains a captioner by the rewards that the bindings name, with a key."""
    (tmp_path / "judges.py").write_text(JUDGES)
    (tmp_path / "judge_keys.py").write_text("KEY = 'secret-in-a-module'\n")
    (tmp_path / "judged.gin").write_text("include 'experiments/scst.gin'\nimport judges\n")
    flags = [f"--gin_file={tmp_path / 'judged.gin'}", *shrunken.arguments("scst", tmp_path)[1:]]
    flags += bind("Experiment.stages=[@scst/Stage()]", "scst/Stage.start_from=None", "STEPS=3")

    def train(bindings, key, *arguments, name="run", status=0):
        monkeypatch.setenv("JUDGE_KEY", key)
        binding_flags = bind(*(binding.format(key=key) for binding in bindings))
        return cli_with_fresh_imports(
            *flags, *binding_flags, f"--workdir={tmp_path / name}", *arguments, status=status
        )

    return train


@pytest.mark.parametrize("way", WAYS)
def test_a_key_is_never_shown_and_may_be_rotated(way, judge_trainer, tmp_path):
    run, shown = tmp_path / "run", tmp_path / "shown"
    judge_trainer(WAYS[way], "secret-1", "--stop_after=1")
    refusal = judge_trainer(WAYS[way], "secret-other-model", status=2).err
    assert "no longer repeats step 1" in refusal and "secret" not in refusal.rpartition("\n  purestep")[0]
    judge_trainer(WAYS[way], "secret-2")
    judge_trainer(WAYS[way], "secret-3", name="straight")
    assert results(run) == results(tmp_path / "straight")

    printed = [
        cli_with_fresh_imports("diff", run, tmp_path / "straight"),
        cli_with_fresh_imports("export", run, shown / "export"),
    ]
    for ending in ("html", "md", "csv", "tex"):
        printed.append(
            cli_with_fresh_imports(
                "report",
                run,
                tmp_path / "straight",
                "--metric=reward",
                f"--out={shown}/report.{ending}",
                "--json",
            )
        )
    assert not [ran for ran in printed if "secret" in ran.out + ran.err]
    assert holding("secret-", shown) == []
    assert holding("secret-", run) == (["config.gin"] if "{key}" in str(WAYS[way]) else [])


@pytest.mark.parametrize("reward", ["service", "drifting"])
def test_a_reward_that_asks_a_service_resumes(reward, judge_trainer, tmp_path, monkeypatch):
    for mood in ("1", "3"):
        monkeypatch.setenv("JUDGE_MOOD", mood)
        judge_trainer([f"Scst.rewards=[@{reward}]"], "", "--stop_after=2")
    result = results(tmp_path / "run")["scst"]
    assert result["finished"] and result["exact_until"]["cause"] == "a reward isn't repeatable"


def test_a_variable_must_be_set_and_goes_only_to_the_users_own_code(run, monkeypatch):
    monkeypatch.setenv("NAME", "secret")
    assert "only for your own functions" in refused(TOY, f"--workdir={run}", *bind("Stage.name=%env/NAME"))
    assert "Set the environment variable UNSET" in refused(
        TOY, f"--workdir={run}", *bind("Regression.overflow_at=%env/UNSET")
    )


@pytest.mark.parametrize(
    ("git", "copied"),
    [
        (None, ["point_task"]),
        ({"ignored": "point_helpers.py"}, ["point_task"]),
        ({"ignored": "point_*.py"}, []),
        ({"ignored": ""}, ["point_helpers", "point_task"]),
    ],
)
def test_only_code_that_is_meant_to_be_shared_is_copied(git, copied, tmp_path):
    project = Project(tmp_path / "project")
    if git:
        (project.folder / ".gitignore").write_text(git["ignored"])
        for command in (["init", "-q"], ["add", "."]):
            subprocess.run(["git", *command], cwd=project.folder, check=True)
    project.train("--stop_after=1")
    assert sorted(file.name.partition(".")[0] for file in project.run.glob("code_copies/*")) == copied


# Exports


def test_an_export_holds_no_path_of_this_machine(tmp_path):
    flags = shrunken.arguments("clip_lite_photos", tmp_path)
    cli(*flags, f"--workdir={tmp_path / 'parent'}", *bind("STEPS=1", "Vision.cache_features=False"))
    flags += bind("STEPS=1", f"SOURCE='{tmp_path / 'parent'}'", "Vision.weights=%SOURCE")
    cli(*flags, f"--workdir={tmp_path / 'run'}")
    cli("export", tmp_path / "run", tmp_path / "export")
    assert holding(tmp_path, tmp_path / "export") == []

    write_images(tmp_path / "new", 2)
    expected = ps.load(tmp_path / "run").predict(tmp_path / "new", text=["a circle", "a cross"])
    cli(*flags, f"--workdir={tmp_path / 'child'}", *bind(f"Stage.start_from='{tmp_path / 'export'}'"))
    for name in ("parent", "dino", "bert"):
        shutil.rmtree(tmp_path / name)
    assert ps.load(tmp_path / "export").predict(tmp_path / "new", text=["a circle", "a cross"]) == expected


@pytest.mark.parametrize("base", ["as published", "tuned", "merged"])
def test_an_adapter_finds_its_base_without_an_absolute_path(base, tmp_path):
    from peft import PeftConfig

    model, export = (
        shutil.copytree(tiny_vlms.shared("smolvlm"), tmp_path / "models/smol"),
        tmp_path / "export",
    )
    flags = [*shrunken.arguments("vlm_photos", tmp_path), *bind("STEPS=1", f"Pretrained.name='{model}'")]
    flags += bind("Lora.also_train=['*text_model.norm.*']") if base == "tuned" else []
    cli(*flags, f"--workdir={tmp_path / 'run'}")
    cli("export", tmp_path / "run", export, *(["--merge"] if base == "merged" else []))
    assert holding(tmp_path, export) == []
    if base != "merged":
        relative = PeftConfig.from_pretrained(export).base_model_name_or_path
        assert relative == ("base" if base == "tuned" else "../models/smol")

    photos = tmp_path / "data/images/test00.png"
    expected = ps.load(tmp_path / "run").predict(photos)
    (tmp_path / "a/b").mkdir(parents=True)
    moved = export.rename(tmp_path / "a/b/export")
    assert ps.load(moved).predict(photos) == expected
    if base == "as published":
        model = model.rename(tmp_path / "elsewhere")
        assert "Bind Pretrained.name" in refused("predict", moved, photos)
        assert ps.load(moved, bindings=f"Pretrained.name='{model}'").predict(photos) == expected


def test_an_export_tells_its_training_images_only_on_request(tmp_path):
    flags = [*shrunken.arguments("probe_imagenet", tmp_path), *bind("STEPS=1")]
    cli(*flags, f"--workdir={tmp_path / 'run'}")
    digest = json.loads((tmp_path / "run/trained_on.json").read_text())["images"][0][0]
    cli("export", tmp_path / "run", tmp_path / "plain")
    cli("export", tmp_path / "run", tmp_path / "told", "--trained_on")
    assert holding(digest, tmp_path / "plain") == holding("trained_on", tmp_path / "plain") == []
    assert holding(digest, tmp_path / "told") == ["trained_on.json"]

    def knows_parent(export, name):
        cli(*flags, *bind(f"Stage.start_from='{tmp_path / export}'"), f"--workdir={tmp_path / name}")
        stored = json.loads((tmp_path / name / "trained_on.json").read_text())
        _, parent = stored["stages"]["classify"].values()
        return digest in stored["images"][parent]

    assert knows_parent("plain", "mine")
    with as_another_user(tmp_path / "home"):
        assert (knows_parent("plain", "theirs"), knows_parent("told", "theirs_too")) == (False, True)


# Foreign code


@pytest.fixture
def shared_project(tmp_path, monkeypatch):
    """Somebody's project with its run and export, unpacked in the current folder."""
    project = Project(tmp_path / "theirs")
    project.train("--stop_after=5")
    cli_with_fresh_imports("export", project.run, project.folder / "export")
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    return project


COMMANDS = [
    ("evaluate", "run"),
    ("predict", "run", "data/test.csv"),
    ("predict", "export", "data/test.csv"),
    ("export", "run", "again"),
    ("replay", "run"),
    ("--from=run", "--workdir=fork"),
    ("--workdir=run",),
]


def test_a_strangers_code_runs_only_with_the_flag(shared_project, tmp_path):
    with as_another_user(tmp_path / "home") as marker:
        for command in COMMANDS:
            message = cli_with_fresh_imports(*command, status=2).err
            assert "point_task.py" in message and "--trust_code" in message
        for call in (lambda: ps.load("export"), lambda: ps.load("run"), lambda: ps.past_step("run", 1)):
            with pytest.raises(ps.UserError, match="trust_code=True"):
                call()
        cli_with_fresh_imports("report", "run")
        cli_with_fresh_imports("diff", "run", "run")
        assert not marker.exists()

        ps.load("export", trust_code=True)
        ps.past_step("run", 1, trust_code=True)
        for command in COMMANDS:
            cli_with_fresh_imports(*command, "--trust_code")
        assert marker.exists()


def test_ones_own_run_needs_no_flag_after_an_edit_or_a_move(shared_project, tmp_path, monkeypatch):
    moved = shutil.copytree(shared_project.folder, tmp_path / "moved")
    shared_project.edit(*HARMLESS_EDITS["a comment"])
    monkeypatch.chdir(tmp_path)
    cli_with_fresh_imports("evaluate", shared_project.run)
    shutil.rmtree(shared_project.folder)
    monkeypatch.chdir(moved)
    cli_with_fresh_imports("predict", "export", "data/test.csv")


def test_a_known_module_does_not_vouch_for_the_files_beside_it(shared_project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(shared_project.folder, tmp_path / "copy"))
    (tmp_path / "copy/point_helpers.py").write_text("raise SystemExit('It ran.')\n")
    assert (
        "copy/point_helpers.py" in cli_with_fresh_imports("predict", "export", "data/test.csv", status=2).err
    )


@pytest.mark.parametrize("module", ["package.task", "subprocess"])
def test_a_stored_import_is_refused_before_any_part_of_it_runs(module, unbroken, run, tmp_path):
    shutil.copytree(unbroken, run)
    folder = tmp_path / "site-packages"
    (folder / "package").mkdir(parents=True)
    (folder / "package/__init__.py").write_text("raise SystemExit('It ran.')\n")
    (folder / "package/task.py").touch()
    (run / "checksums.jsonl").unlink()
    info = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(info | {"import_paths": [*info["import_paths"], str(folder)]}))
    (run / "config.gin").write_text(f"import {module}\n{(run / 'config.gin').read_text()}")
    assert "--trust_code" in cli_with_fresh_imports("evaluate", run, status=2).err


def test_an_installed_package_needs_no_flag(unbroken, run):
    shutil.copytree(unbroken, run)
    (run / "config.gin").write_text(f"import humanize\n{(run / 'config.gin').read_text()}")
    cli_with_fresh_imports("evaluate", run)
