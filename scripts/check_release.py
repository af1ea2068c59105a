"""Holds the working tree to the two promises that every release makes.

    python -m scripts.check_release [--only=CASE]... [--keep=DIR] [--device=cuda]

What a release has stored must open. So each release is unpacked from git and trains its shrunken
experiments, and the working tree evaluates, predicts, reports, exports, forks and resumes them.
Other bits are a failure only while purestep.ARITHMETIC_VERSION is still the release's.

The programs in the latest release's manual must run, after the upgrade steps in CHANGELOG.md.
"""

import argparse
import io
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from scripts.release.cases import LATEST, MANUAL, RELEASES, ROOT, Workspace
from scripts.release.upgrades import find_missing_phrases

_PROCESSES = 2


class Job(NamedTuple):
    """Cases that one process of the release records, and that the module `verifier` then checks."""

    workspace: Workspace
    cases: list[str]
    verifier: str


def unpack(workspace: Workspace) -> None:
    """Extracts the release from git, without its scripts/, which would hide the modules of this check."""
    commit = workspace.release.commit
    command = ["git", "archive", commit, "--", ".", ":!scripts"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        sys.exit(f"Can't read commit {commit}. A shallow clone needs `git fetch --unshallow` first.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(workspace.tree, filter="data")


def plan_jobs(folder: Path, only: list[str], device: str) -> list[Job]:
    """Unpacks the releases into `folder`, and returns their jobs with the longest first."""
    jobs = []
    for release in reversed(RELEASES):
        workspace = Workspace(release, folder / device / release.commit)
        if not workspace.tree.exists():
            unpack(workspace)
        jobs.append(Job(workspace, workspace.list_runs(device), "scripts.release.verify"))
    if device == "cpu":  # The manual's programs are written for any machine, and its tests ran them here.
        jobs.append(Job(Workspace(LATEST, jobs[0].workspace.path), [MANUAL], "scripts.release.manual"))
    if not only:
        return jobs
    cases = {case for job in jobs for case in job.cases}
    if unknown := set(only) - cases:
        sys.exit(f"There is no case {', '.join(sorted(unknown))}. There are: {', '.join(sorted(cases))}.")
    return [job._replace(cases=[case for case in job.cases if case in only]) for job in jobs]


def run_worker(module: str, tree: Path, workspace: Workspace, cases: list[str], device: str) -> bool:
    """Runs the module on the cases with the purestep in `tree`, and returns whether all have passed."""
    if not cases:
        return True
    # An empty cache holds neither features of another version, nor notes that a module is trusted.
    with tempfile.TemporaryDirectory() as cache:
        search_path = os.pathsep.join([str(tree), str(ROOT)])
        environment = os.environ | {"PYTHONPATH": search_path, "PURESTEP_CACHE": cache}
        if device == "cpu":  # The first release has no --device.
            environment["CUDA_VISIBLE_DEVICES"] = ""
        command = [sys.executable, "-m", module, str(tree), str(workspace.path), *cases]
        return subprocess.call(command, cwd=tree, env=environment) == 0


def run_job(job: Job, device: str) -> bool:
    """Records the cases that --keep hasn't kept, verifies them all, and returns whether they have passed."""
    workspace = job.workspace
    missing = [case for case in job.cases if not workspace.record_file(case).exists()]
    has_recorded = run_worker("scripts.release.record", workspace.tree, workspace, missing, device)
    recorded = [case for case in job.cases if workspace.record_file(case).exists()]
    has_verified = run_worker(job.verifier, ROOT, workspace, recorded, device)
    return has_recorded and has_verified


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="CASE",
        help="an experiment, a variant, own_task, fit or manual; repeatable",
    )
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="keeps the releases and their runs for the next time"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    arguments = parser.parse_args()

    if phrases := find_missing_phrases((ROOT / "CHANGELOG.md").read_text()):
        sys.exit(f"The check relies on upgrade steps that CHANGELOG.md doesn't give: {'; '.join(phrases)}")
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(_PROCESSES) as pool:
        jobs = plan_jobs((arguments.keep or Path(scratch)).resolve(), arguments.only, arguments.device)
        passes = list(pool.map(lambda job: run_job(job, arguments.device), jobs))
    if not all(passes):
        sys.exit("The working tree breaks a promise of a release. See the cases above that have FAILED.")
    count, seconds = sum(len(job.cases) for job in jobs), time.monotonic() - started
    print(f"The working tree keeps the releases' promises in {count} cases, which took {seconds:.0f} s.")


if __name__ == "__main__":
    main()
