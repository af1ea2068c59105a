"""Opens what a release has stored with the working tree, and trains on from it."""

import json
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any

import torch

import purestep
from purestep.utils.errors import UserError
from scripts.release.cases import FIT, LATEST, OWN_TASK, Release, Workspace
from scripts.release.comparisons import find_other_bits, is_same_up_to_rounding, judge_bits, read_results
from scripts.release.fit import fit_regression
from scripts.release.upgrades import upgrade_folder, upgrade_gin_files
from scripts.release.worker import predict, run_command, run_for_json, work_through_cases

Record = dict[str, Any]
Differences = dict[str, str | None]  # for each thing that was tried, how its bits differ from the release's

# A report's page takes as long to draw as a run takes to train. These cases, which differ in what their page
# shows, get one. The others get a table.
_CASES_WITH_PAGE = ("scst_photos", "vlm", "clip_lite", "probe", "vqa", "gapped_text", "wgan", OWN_TASK, FIT)


def verify_case(workspace: Workspace, case: str) -> str:
    """Raises if the case breaks a promise, and otherwise returns a remark on its bits."""
    release, stored = workspace.release, workspace.case_folder(case)
    record = json.loads(workspace.record_file(case).read_text())
    # The commands work on copies in here, so that --keep keeps the runs as the release left them.
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        if case == OWN_TASK:
            upgrade_folder(stored / "project")
            assert "spirals" not in sys.modules, "A module that is imported already would need no trust."
        if case == FIT:
            differences = verify_fit(release, stored)
        else:
            differences = verify_reading(stored, record)
            if cause := release.known_bugs.get(case):
                verify_refusals(workspace, stored, record, cause)
                remark = judge_bits(differences, release.arithmetic, purestep.ARITHMETIC_VERSION)
                return f"opens with {remark}, and trains no further: {cause}"
            differences |= verify_training(workspace, stored, record)
    return judge_bits(differences, release.arithmetic, purestep.ARITHMETIC_VERSION)


def copy_run(run: Path, name: str) -> Path:
    return shutil.copytree(run, Path.cwd() / name)


def verify_reading(stored: Path, record: Record) -> Differences:
    """Evaluates, reports, exports and predicts. Scores and predictions must be the release's."""
    run = copy_run(stored / "finished", "finished")
    differences = {"evaluate": verify_scores(run)}
    verify_report(run, stored.name)
    run_command("export", run, "export")
    for name, model in {"run": run, "export": stored / "export", "new export": Path("export")}.items():
        if "predictions" in record:
            predictions = predict(model, record["inputs"], record["query"])
            differences[f"predict from {name}"] = compare("predictions", record["predictions"], predictions)
        else:
            purestep.load(model)
    return differences


def compare(what: str, released: Any, today: Any) -> str | None:
    """Raises if the values differ by more than rounding, and returns a remark if they differ at all."""
    assert is_same_up_to_rounding(released, today), f"The {what} were\n{released}\nand are now\n{today}"
    return None if today == released else f"the {what} round otherwise"


def verify_scores(run: Path) -> str | None:
    """Evaluates the checkpoint that the release found best, and compares with the scores that it stored."""
    result = list(read_results(run).values())[-1]
    released = result.get("test") or result["best"]
    evaluated = run_for_json("evaluate", run)
    assert evaluated["step"] == released["step"], f"Step {evaluated['step']} isn't the one that was best."
    scores = {name: evaluated["scores"].get(name) for name in released["scores"]}
    return compare("scores", released["scores"], scores)


def verify_report(run: Path, case: str) -> None:
    report = Path("report.html" if case in _CASES_WITH_PAGE else "report.md")
    run_command("report", run, f"--out={report}")
    assert report.stat().st_size, "The report is empty."


def verify_refusals(workspace: Workspace, stored: Path, record: Record, cause: str) -> None:
    """Checks that a resume, a fork and a new run are all refused, with a message that holds `cause`."""
    run, new_run = copy_run(stored / "stopped", "stopped"), Path.cwd() / "new"
    refusals = [
        run_command(f"--workdir={run}", statuses=(2,)),
        run_command(f"--from={run}", "--workdir=fork", statuses=(2,)),
    ]
    with chdir(upgrade_gin_files(workspace.tree, Path.cwd() / "upgraded")):
        refusals.append(run_command(*record["flags"], f"--workdir={new_run}", statuses=(2,)))
    for refusal in refusals:
        assert cause in refusal.stderr, f"A refusal doesn't say {cause!r}:\n{refusal.stderr}"


def verify_training(workspace: Workspace, stored: Path, record: Record) -> Differences:
    """Forks, resumes and replays the release's run, and trains a new one from the release's gin files."""
    release, released = workspace.release, stored / "finished"
    stopped = copy_run(stored / "stopped", "stopped")
    run_command(f"--from={stopped}", "--workdir=fork", "--stop_after=1")
    require_one_step_since(stopped, Path("fork"))

    run_command(f"--workdir={stopped}")
    differences = {"resume": verify_resumed(release, stored, stopped)}
    if release is LATEST:  # Its command finds today's gin files, as it would after an upgrade.
        resumed = copy_run(stored / "stopped", "resumed_by_command")
        run_command(*record["flags"], f"--workdir={resumed}", "--stop_after=1")
        require_one_step_since(stored / "stopped", resumed)
        require_exact_until(release, stored / "stopped", resumed)

    replayed = run_for_json("replay", copy_run(released, "replayed"), "--all", statuses=(0, 1))
    differences["replay"] = None if replayed["identical"] else "a recorded step doesn't repeat"

    # A new run on a GPU gets the defaults in gin/gpu.gin, so it can't equal one that went without them.
    if not torch.cuda.is_available() or (workspace.tree / "gin/gpu.gin").exists():
        new_run = Path.cwd() / "new"
        with chdir(upgrade_gin_files(workspace.tree, Path.cwd() / "upgraded")):
            run_command(*record["flags"], f"--workdir={new_run}")
        differences["new run"] = find_other_bits(released, new_run)
    return differences


def verify_fit(release: Release, stored: Path) -> Differences:
    """Reports, forks, resumes and replays a run of `fit`. Only its script can build its model."""
    released, stopped = stored / "finished", copy_run(stored / "stopped", "stopped")
    finished = copy_run(released, "finished")
    verify_report(finished, FIT)
    fit_regression(Path("fork"), fork_from=stopped, stop_after=1)
    require_one_step_since(stopped, Path("fork"))

    fit_regression(stopped)
    differences = {"resume": verify_resumed(release, stored, stopped)}
    try:
        fit_regression(finished, replay=True)
    except UserError as error:
        differences["replay"] = str(error)
    fit_regression(Path("new"))
    return differences | {"new run": find_other_bits(released, Path("new"))}


def verify_resumed(release: Release, stored: Path, resumed: Path) -> str | None:
    """Checks that the resumed run has finished every stage, and returns how its bits differ."""
    finished_stages = [stage for stage, result in read_results(resumed).items() if result.get("finished")]
    assert finished_stages == list(read_results(stored / "finished")), "The resumed run hasn't finished."
    require_exact_until(release, stored / "stopped", resumed)
    return find_other_bits(stored / "finished", resumed)


def require_one_step_since(stopped: Path, continued: Path) -> None:
    ((stage, result),) = read_results(stopped).items()
    step = read_results(continued)[stage]["step"]
    assert step == result["step"] + 1, f"One step after {result['step']}, {continued} is at step {step}."


def require_exact_until(release: Release, stopped: Path, resumed: Path) -> None:
    """Checks that result.json names the step of the resume if the arithmetic has changed, and only then."""
    ((stopped_stage, stopped_result),) = read_results(stopped).items()
    for stage, result in read_results(resumed).items():
        limit = result.get("exact_until")
        if release.arithmetic == purestep.ARITHMETIC_VERSION:
            assert not limit, f"The arithmetic is the same, but stage {stage} has exact_until={limit}."
        else:
            assert limit and (limit["stage"], limit["step"]) == (stopped_stage, stopped_result["step"]), (
                f"The run was resumed with other arithmetic, but stage {stage} has exact_until={limit}."
            )


if __name__ == "__main__":
    work_through_cases(verify_case)
