"""Lets a release store its runs and exports. It runs with that release's purestep and test helpers.

The working tree never imports those helpers. All that it needs of them is in each case's folder.
"""

import json
import re
import shutil
from functools import cache
from pathlib import Path
from typing import Any

from scripts.release.cases import FIT, MANUAL, OWN_TASK, VARIANTS, Workspace
from scripts.release.fit import fit_regression
from scripts.release.worker import predict, run_command, work_through_cases
from tests import formats, shrunken, support

Record = dict[str, Any]


def record_case(workspace: Workspace, case: str) -> None:
    """Fills the case's folder anew."""
    folder = workspace.case_folder(case)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    keep_tiny_vlms_in(folder)
    if case == MANUAL:
        record = record_manual(workspace.tree, folder)
    elif case == FIT:
        record = record_fit(folder)
    elif case == OWN_TASK:
        record = record_own_task(workspace.tree, folder)
    else:
        record = record_experiment(case, folder)
    workspace.record_file(case).write_text(json.dumps(record))


def keep_tiny_vlms_in(folder: Path) -> None:
    """Moves the helpers' pretrained models out of the temporary folders, which end with this process."""
    if tiny_vlms := getattr(shrunken, "tiny_vlms", None):
        tiny_vlms.shared = cache(lambda family: tiny_vlms.write(folder / family, family))


def store_runs(flags: list[str], folder: Path) -> None:
    """Leaves a run that has `stopped`, the same run `finished`, and its `export`."""
    run_command(*flags, f"--workdir={folder / 'finished'}", "--stop_after=2")
    shutil.copytree(folder / "finished", folder / "stopped")
    run_command(f"--workdir={folder / 'finished'}")
    run_command("export", folder / "finished", folder / "export")


def record_experiment(case: str, folder: Path) -> Record:
    """Stores a shrunken experiment, and returns its flags and what it predicts for new inputs."""
    from purestep.driver.run import open_run

    experiment, bindings = VARIANTS.get(case, (case, []))
    flags = [*shrunken.arguments(experiment, folder), *(f"--gin_bindings={binding}" for binding in bindings)]
    store_runs(flags, folder)
    task = open_run(folder / "finished").stages()[-1].task
    inputs = shrunken.new_inputs(task, folder, folder)
    if not inputs:
        return {"flags": flags}
    query = {name: value for name, value in task.example_query if name != "path"}
    predictions = predict(folder / "export", str(inputs), query)
    return {"flags": flags, "inputs": str(inputs), "query": query, "predictions": predictions}


def record_own_task(tree: Path, folder: Path) -> Record:
    """Stores the release's example of a task, from a folder that stands for the user's project."""
    project = folder / "project"
    project.mkdir()
    for name in ("spirals.py", "spirals.gin"):
        shutil.copy(tree / "examples" / name, project)
    flags = [f"--gin_file={project / 'spirals.gin'}", "--gin_bindings=STEPS=8", "--gin_bindings=EVAL_EVERY=4"]
    store_runs(flags, folder)
    return {"flags": flags}


def record_fit(folder: Path) -> Record:
    fit_regression(folder / "finished", stop_after=2)
    shutil.copytree(folder / "finished", folder / "stopped")
    fit_regression(folder / "finished")
    return {}


def record_manual(tree: Path, folder: Path) -> Record:
    """Writes the files that the manual names, and returns the bindings that shrink its experiments."""
    files = folder / "files"
    support.write_csv_data(files / "my_photos")
    support.write_images(files / "new_photos", 2)
    formats.class_folders(files / "my_classes")
    formats.prose(files / "book.txt")
    (files / "passage.txt").write_text("a red circle <gap> a blue square")
    captions = [{"image": f"val0{number}.png", "caption": "a circle"} for number in range(3)]
    (files / "predictions.json").write_text(json.dumps(captions))

    text = "".join(page.read_text() for page in [tree / "README.md", *tree.glob("docs/**/*.md")])
    named = set(re.findall(r"--gin_file=experiments/(\w+)\.gin", text)) & shrunken.EXPERIMENTS.keys()
    bindings = {}
    for experiment in sorted(named):
        flags = shrunken.arguments(experiment, folder / experiment)
        # The pages choose their own data and rewards.
        bindings[experiment] = [
            flag
            for flag in flags
            if flag.startswith("--gin_bindings") and not re.search("rewards=|regex_match", flag)
        ]
    return {"bindings": bindings}


if __name__ == "__main__":
    work_through_cases(record_case)
