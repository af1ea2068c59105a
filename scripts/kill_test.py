"""Kills a short run with SIGKILL at seeded random moments, and checks that it ends as if unbroken.

    python -m scripts.kill_test

Each trial starts a new run of scst.gin on 1 or 2 processes, kills it once, and repeats the command.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tests.commands import bind, command, log_lines, results

BINDINGS = (
    "STEPS=24", "SHARDS=4", "THREADS=1", "BATCH_SIZE=8", "Data.scenes=(100, 40, 40)",
    "LOG_EVERY=2", "EVAL_EVERY=12", "CHECKPOINT_EVERY=8", "Stage.eval_batch_size=4",
)  # fmt: skip


def start(run: Path, processes: int, *bindings: str) -> subprocess.Popen[bytes]:
    line = command(
        "--gin_file=experiments/scst.gin",
        f"--workdir={run}",
        *bind(*BINDINGS, *bindings),
        processes=processes,
    )
    with run.with_suffix(".log").open("a") as log:
        return subprocess.Popen(line, stdout=log, stderr=log, start_new_session=True)


def complete(run: Path, process: subprocess.Popen[bytes]) -> None:
    if process.wait(timeout=600):
        sys.exit(f"The run failed:\n{run.with_suffix('.log').read_text()}")


def wait_for(path: Path, process: subprocess.Popen[bytes]) -> float:
    while not path.exists() and process.poll() is None:
        time.sleep(0.005)
    return time.time()


def read_outcome(run: Path) -> list[object]:
    """Returns the digests, the scores, and every logged value that doesn't depend on the clock."""
    return [results(run), log_lines(run), log_lines(run, "fingerprints.jsonl")]


def find_phase(run: Path) -> str:
    """Returns what the killed run was doing, as far as its folder tells."""
    if any(run.glob("checkpoints/*/.*.partial")):
        return "save"
    if not (run / "result.json").exists():
        return "start-up"
    stages = json.loads((run / "result.json").read_text())["stages"]
    if [*stages.values()][-1].get("finished"):
        return "exit" if "scst" in stages else "change of stage"
    steps, lines = ((run / name).read_text().count("\n") for name in ("fingerprints.jsonl", "metrics.jsonl"))
    awaits_scores = steps % 12 == 0 and lines < steps // 2 + (steps > 24)
    return "evaluation" if awaits_scores or [*stages.values()][-1]["step"] == 24 else "step"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--kills", type=int, default=50, help="spread from the run folder's creation to the end"
    )
    parser.add_argument("--early_kills", type=int, default=8, help="more, before the first checkpoint")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, phases = random.Random(arguments.seed), Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, run = Path(scratch, "unbroken"), Path(scratch, "killed")
        launched, process = time.time(), start(unbroken, 1)
        created = wait_for(unbroken, process)
        set_up = wait_for(unbroken / "checkpoints", process)
        complete(unbroken, process)
        ended = (unbroken / "result.json").stat().st_mtime

        # Each moment is a path to wait for, and a delay. The imports take far longer than the set-up.
        early = [(Path(scratch), created - launched), (run, set_up - created)]
        spans = [early[trial // 2 % 2] for trial in range(arguments.early_kills)]
        moments = [(path, seconds * rng.random()) for path, seconds in spans]
        # One from each of as many equal spans, so that no part of the run is missed.
        share = (ended - created) / max(1, arguments.kills)
        moments += [(run, share * (trial + rng.random())) for trial in range(arguments.kills)]

        for trial, (path, delay) in enumerate(moments):
            processes = 1 + trial % 2
            process = start(run, processes)
            wait_for(path, process)
            time.sleep(delay)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            time.sleep(0.2)  # torchrun's workers follow it.
            phases[doing := find_phase(run)] += 1
            complete(run, start(run, processes))
            if read_outcome(run) != read_outcome(unbroken):
                sys.exit(
                    f"Kill {trial + 1} ({doing}) left another result:\n{run.with_suffix('.log').read_text()}"
                )
            print(f"kill {trial + 1}: {processes} process(es), {doing}: identical", flush=True)
            shutil.rmtree(run)
    print(f"All {len(moments)} runs ended on the unbroken digest and logs. Killed during: {dict(phases)}")


if __name__ == "__main__":
    main()
