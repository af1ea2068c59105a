"""Runs the programs of a release's manual and examples on the working tree, after the upgrade steps.

They are shrunken as in that release's tests/test_docs.py.
"""

import importlib
import io
import json
import re
import runpy
import shlex
import shutil
import sys
import tempfile
import textwrap
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any

import pytest
import torch

from purestep.config import gin_syntax
from purestep.config.build import build_experiment
from scripts.release.cases import Workspace
from scripts.release.comparisons import read_results
from scripts.release.upgrades import upgrade_folder, upgrade_text
from scripts.release.worker import run_command, run_for_json, work_through_cases

Bindings = dict[str, list[str]]  # for each experiment, the flags that shrink it


def verify_manual(workspace: Workspace, case: str) -> str:
    """Runs every page, and then the examples. It goes on after a failure, and raises all of them at last."""
    tree, bindings = workspace.tree, json.loads(workspace.record_file(case).read_text())["bindings"]
    pages = [page for page in [tree / "README.md", *sorted(tree.glob("docs/**/*.md"))] if read_blocks(page)]
    failures = []
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        shutil.copytree(workspace.case_folder(case) / "files", scratch, dirs_exist_ok=True)
        run_command("--gin_file=experiments/scst.gin", *bindings["scst"])  # The pages assume `make run`.
        for page in pages:
            try:
                run_page(page, bindings)
            except Exception as error:
                error.add_note(f"This program is in the release's {page.relative_to(tree)}.")
                failures.append(error)
        try:
            run_examples(shutil.copytree(tree / "examples", Path(scratch, "examples")))
        except Exception as error:
            failures.append(error)
    if failures:
        raise ExceptionGroup("Programs of the release no longer run.", failures)
    return f"the programs of {len(pages)} pages and the examples run"


def read_blocks(page: Path) -> list[tuple[str, str]]:
    """Returns the language and the upgraded code of each program on the page."""
    text = page.read_text().replace("420", "4")  # A shrunken run has no step 420.
    blocks = re.findall(r"```(sh|python|gin)\n(.*?)```", text, re.DOTALL)
    return [(language, upgrade_text(textwrap.dedent(code))) for language, code in blocks]


def run_page(page: Path, bindings: Bindings) -> None:
    """Runs the page's programs in turn. A block that starts with a file's name is saved as that file."""
    variables: dict[str, Any] = {}
    weights = []
    for language, code in read_blocks(page):
        if saved_as := re.match(r"# (\w+\.(py|gin))\n", code):
            Path(saved_as[1]).write_text(code)
            importlib.invalidate_caches()
        elif language == "python":
            exec(code, variables)
            weights.append(variables.get("weights"))
        elif language == "gin":
            Path("variant.gin").write_text(code)
            build_experiment(gin_syntax.read(["variant.gin"]))
        else:
            for line in code.replace("\\\n", "").splitlines():
                run_shell_line(line, bindings)
    if page.name == "from-pytorch.md":  # It says that both loops give the same weights.
        torch.testing.assert_close(dict(weights[0]), weights[1])
    elif page.name == "new-task.md":
        assert read_results(Path("runs/two_spirals"))["fit"]["test"]["scores"]["accuracy"] > 0.95


def run_shell_line(line: str, bindings: Bindings) -> None:
    """Runs a `purestep` command in this process, also one that a launcher starts. It leaves out `make`."""
    line = re.sub(r"^(torchrun|srun) .*-m purestep.main", "purestep", line)
    program, *flags = shlex.split(line, comments=True)
    if program == "make":
        return
    assert program == "purestep", f"Can't run `{line}`."
    if flags[0] != "sweep":
        run_command(*shrink(flags, bindings))
        return
    flags = shrink(flags[1:], bindings)
    # Its members train here first, which saves starting a process for each.
    serial_flags = [flag for flag in flags if not flag.startswith("--parallel")]
    for member in run_for_json("sweep", *serial_flags, "--list")["runs"]:
        run_command("sweep", *serial_flags, f"--index={member['index']}")
    run_command("sweep", *flags)


def shrink(flags: list[str], bindings: Bindings) -> list[str]:
    """Returns the flags of the same command on a tiny model, and for a few steps."""
    if experiment := re.match(r"--gin_file=experiments/(\w+)\.gin", flags[0]):
        further_flags = [re.sub("STEPS=(150|200)", "STEPS=2", flag) for flag in flags[1:]]
        # A stage fails if all its rewards are equal, as they are for a random model's few tokens.
        small = [flag.replace("max_new_tokens=6", "max_new_tokens=120") for flag in bindings[experiment[1]]]
        return [flags[0], *small, *further_flags]
    if flags[0].startswith("--from"):
        return [*flags, "--stop_after=1"]
    return flags


def run_examples(examples: Path) -> None:
    """Runs all but the Slurm script, and checks what they claim to find."""
    upgrade_folder(examples)
    sys.path.insert(0, str(examples))
    assert runpy.run_path(str(examples / "library_alone.py"), run_name="__main__")["accuracy"] > 0.9
    runpy.run_path(str(examples / "many_seeds.py"), run_name="__main__")

    flags = [f"--gin_file={examples / 'spirals.gin'}", "--gin_bindings=Spirals.mislabelled=123"]
    run_command(*flags, "--workdir=runs/mislabelled")
    sys.argv = ["find_mislabelled.py", "runs/mislabelled"]
    with redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(examples / "find_mislabelled.py"), run_name="__main__")
    assert printed.getvalue().endswith("example 123\n"), printed.getvalue()

    status = pytest.main(["-q", "-p", "no:cacheprovider", str(examples / "test_step.py")])
    assert status == 0, "examples/test_step.py fails."


if __name__ == "__main__":
    work_through_cases(verify_manual)
