"""Kills a run with fsdp on 4 processes and again on 2, ends it on 1, and checks that it is as if unbroken.

    python -m scripts.kill_sharded_test

One kill of each trial comes at a seeded random moment, and the other at a random moment of a save.
"""

import argparse
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from scripts.kill_test import complete, read_outcome, start, wait_for

FLAGS = (
    "Stage.fsdp=True", "Stage.average=@Ema()", "Decoder.layers=2", "CHECKPOINT_EVERY=4",
)  # fmt: skip
_MOST_SECONDS = 12.0  # from a launch's first write to its kill
_MOST_SECONDS_INTO_A_SAVE = 0.3


def is_saving(run: Path) -> bool:
    return any(run.glob("checkpoints/*/.*.partial"))


def kill_once(run: Path, processes: int, rng: random.Random, in_a_save: bool) -> str:
    """Launches the run, kills it, and returns what it was doing."""
    launched, process = time.time(), start(run, processes, *FLAGS)
    wait_for(run / "run.json", process)
    while (run / "run.json").stat().st_mtime < launched and process.poll() is None:
        time.sleep(0.01)
    time.sleep(rng.uniform(0, _MOST_SECONDS) / (2 if processes == 2 else 1))
    if in_a_save:
        left_over = {path.stat().st_ino for path in run.glob("checkpoints/*/.*.partial")}
        while process.poll() is None and not _has_new_partial(run, left_over):
            time.sleep(0.002)
        time.sleep(rng.uniform(0, _MOST_SECONDS_INTO_A_SAVE))
    if process.poll() is not None:
        complete(run, process)
        return "nothing, since it had ended"
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    time.sleep(0.5)  # torchrun's workers follow it.
    return "a save" if is_saving(run) else "other work"


def _has_new_partial(run: Path, left_over: set[int]) -> bool:
    try:
        return any(path.stat().st_ino not in left_over for path in run.glob("checkpoints/*/.*.partial"))
    except FileNotFoundError:  # That save has just ended.
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, phases = random.Random(arguments.seed), Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, run = Path(scratch, "unbroken"), Path(scratch, "killed")
        complete(unbroken, start(unbroken, 1, *FLAGS, "Stage.fsdp=False"))
        for trial in range(arguments.trials):
            doing = [kill_once(run, 4, rng, trial % 2 == 0), kill_once(run, 2, rng, trial % 2 == 1)]
            phases.update(doing)
            complete(run, start(run, 1, *FLAGS))
            if read_outcome(run) != read_outcome(unbroken):
                sys.exit(f"Trial {trial + 1} left another result:\n{run.with_suffix('.log').read_text()}")
            print(f"trial {trial + 1}: killed during {' and '.join(doing)}: identical", flush=True)
            shutil.rmtree(run)
    print(
        f"All {arguments.trials} runs ended on the unsharded digest and logs. Killed during: {dict(phases)}"
    )


if __name__ == "__main__":
    main()
