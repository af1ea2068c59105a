"""Runs the commands and the code of the README and the manual, on shrunken experiments."""

import importlib
import json
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from purestep.config import gin_syntax
from purestep.config.build import build_experiment
from scripts import write_reference
from tests import conversations, formats, shrunken, tiny_vlms
from tests.commands import results
from tests.support import ROOT, cli, write_csv_data, write_images

PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page):
    matches = re.findall(r"```(sh|python|gin)\n(.*?)```", page.read_text().replace("420", "4"), re.DOTALL)
    return [(language, textwrap.dedent(code)) for language, code in matches]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """What the pages call by name, and the run of `make run`."""
    folder = tmp_path_factory.mktemp("manual")
    write_csv_data(folder / "my_photos")
    write_images(folder / "new_photos", 2)
    conversations.write_data(folder / "my_chats")
    formats.class_folders(folder / "my_classes")
    formats.prose(folder / "book.txt")
    (folder / "passage.txt").write_text("a red circle <gap> a blue square")
    (folder / "predictions.json").write_text(
        json.dumps([{"image": f"val0{n}.png", "caption": "a circle"} for n in range(3)])
    )
    cli(*shrunken.arguments("scst", folder), f"--workdir={folder / 'runs/scst'}")
    return folder


def run_command(line, scratch):
    """A launcher's program runs on one process. What isn't purestep, such as make, is left out."""
    program = re.sub(r"^(torchrun|srun) .*-m purestep.main", "purestep", line)
    name, *flags = shlex.split(program, comments=True)
    if name != "purestep":
        assert name == "make"
        return
    subcommand = [flags.pop(0)] if flags[0] == "sweep" else []
    if match := re.match(r"--gin_file=experiments/(\w+)\.gin", flags[0]):
        small = [
            x for x in shrunken.arguments(match[1], scratch / match[1]) if x.startswith("--gin_bindings")
        ]
        if any(re.search("--gin_file|rewards", flag) for flag in flags[1:]):
            # The page has its own rewards, by which a random model's longer texts differ.
            small = [flag for flag in small if not re.search("rewards=|regex_match", flag)]
            small = [flag.replace("max_new_tokens=6", "max_new_tokens=120") for flag in small]
        flags = [flags[0], *small, *(re.sub("STEPS=(150|200)", "STEPS=2", flag) for flag in flags[1:])]
    elif flags[0].startswith("--from"):
        flags.append("--stop_after=1")
    if subcommand:  # Its members train in this process, which saves starting one for each.
        alone = [flag for flag in flags if not flag.startswith("--parallel")]
        for member in cli("sweep", *alone, "--list", "--json").json["runs"]:
            cli("sweep", *alone, f"--index={member['index']}")
    cli(*subcommand, *flags)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_a_pages_commands_and_code_run(page, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    weights, names = [], {}
    for number, (language, code) in enumerate(blocks(page)):
        if saved_as := re.match(r"# (\w+\.(py|gin))\n", code):
            Path(saved_as[1]).write_text(code)
            importlib.invalidate_caches()
        elif language == "python":
            exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_vlms.shared("llama"))), names)
            weights += [names["weights"]] if "weights" in names else []
        elif language == "gin":
            Path("variant.gin").write_text(code)
            build_experiment(gin_syntax.read(["variant.gin"]))
        else:
            for place, line in enumerate(code.replace("\\\n", "").splitlines()):
                run_command(line, tmp_path / f"{number}_{place}")
    if page.name == "from-pytorch.md":
        torch.testing.assert_close(dict(weights[0]), weights[1])
    elif page.name == "a-week.md":
        assert names["first"].step == 200 < names["stopped"].step < names["patient"].step < 5000
        assert names["test_f1"] > 0.85 and names["culprit"] == "777"
    elif page.name == "new-task.md":
        cli("--gin_file=two_spirals.gin", "--workdir=runs/unbroken")
        assert results(Path("runs/two_spirals")) == results(Path("runs/unbroken"))
        assert results(Path("runs/unbroken"))["fit"]["test"]["scores"]["accuracy"] > 0.95


def test_the_generated_pages_are_up_to_date():
    stale = [file.name for file, text in write_reference.pages().items() if file.read_text() != text]
    assert not stale, "Run `make docs`."


def test_the_site_builds_without_a_warning(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", f"--site-dir={tmp_path}"], cwd=ROOT, check=True)
    assert (tmp_path / "reference/api/index.html").exists()


def test_the_architecture_names_each_package_once():
    packages = sorted(file.parent.name for file in ROOT.glob("purestep/*/__init__.py"))
    assert sorted(re.findall(r"\*\*`(\w+)`\*\*", (ROOT / "docs/architecture.md").read_text())) == packages


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], (
                target,
                anchor,
            )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_and_tests_that_a_page_names_exist(page):
    for path, test in re.findall(r"`((?:\w+/)+\w+\.py)(?:::(\w+))?`", page.read_text()):
        file = ROOT / path if (ROOT / path).exists() else ROOT / "purestep" / path
        assert file.exists() and test in file.read_text(), (path, test)


def test_the_table_of_tasks_names_every_experiment():
    table = (ROOT / "docs/reference/tasks.md").read_text()
    assert [name for name in shrunken.EXPERIMENTS if not re.search(f"`{name}[` ]", table)] == []
