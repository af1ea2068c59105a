"""What the processes of `check_release` share. Releases run it too, so it uses only public names."""

import gc
import hashlib
import io
import json
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

import purestep
from purestep.main import main
from scripts.release.cases import RELEASES, Workspace


class Finished(NamedTuple):
    """A command that has ended."""

    status: int
    stdout: str
    stderr: str


def run_command(*arguments: object, statuses: tuple[int, ...] = (0,)) -> Finished:
    """Runs `purestep` in this process, and raises unless it exits with one of the `statuses`."""
    words, stdout, stderr = [str(argument) for argument in arguments], io.StringIO(), io.StringIO()
    with redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            status = main(words)
        except SystemExit as error:  # argparse exits on a flag that it doesn't know.
            status = int(error.code or 0)
    finished = Finished(status, stdout.getvalue(), stderr.getvalue())
    assert status in statuses, (
        f"`purestep {' '.join(words)}` exited with {status}:\n{finished.stdout}{finished.stderr}"
    )
    return finished


def run_for_json(*arguments: object, statuses: tuple[int, ...] = (0,)) -> Any:
    """Runs `purestep` with --json, and returns what it prints."""
    return json.loads(run_command(*arguments, "--json", statuses=statuses).stdout)


def predict(model: Path, inputs: str, query: dict[str, Any]) -> list[Any]:
    """Returns the predictions of a run or an export, in the form that they have after a trip through JSON."""
    if "count" not in query:
        return json.loads(json.dumps(purestep.load(model).predict(inputs, **query)))
    with tempfile.TemporaryDirectory() as folder:  # A GAN draws its predictions.
        purestep.load(model).predict(folder, **query)
        files = sorted(Path(folder).iterdir())
        return [hashlib.sha256(Image.open(file).tobytes()).hexdigest() for file in files]


def work_through_cases(handle_case: Callable[[Workspace, str], str | None]) -> None:
    """Handles the cases that the command line names, and exits with 1 if one has failed.

    The command line is `TREE WORKSPACE CASE...`, where `TREE` holds the purestep that this process must use.

    Args:
        handle_case: raises if the case fails. It returns a remark for the case's line, or None for no line.
    """
    tree, folder, *cases = sys.argv[1:]
    assert Path(purestep.__file__).parent.parent == Path(tree), f"{purestep.__file__} is not in {tree}."
    (release,) = [release for release in RELEASES if release.commit == Path(folder).name]
    workspace, has_failed = Workspace(release, Path(folder)), False
    gc.set_threshold(100_000)  # By default, a tenth of the time goes into collecting garbage.
    for case in cases:
        started, output = time.monotonic(), io.StringIO()
        try:
            with redirect_stdout(output), redirect_stderr(output):
                remark = handle_case(workspace, case)
        except (Exception, SystemExit):
            has_failed = True
            print(f"FAILED {release.commit} {case}\n{output.getvalue()}{traceback.format_exc()}", flush=True)
        else:
            if remark is not None:
                seconds = time.monotonic() - started
                print(f"ok     {release.commit} {case:24} {seconds:3.0f} s  {remark}", flush=True)
    sys.exit(1 if has_failed else 0)
