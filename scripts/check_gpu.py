"""Checks that purestep is exact on a GPU, and then times it there. It downloads nothing.

    python -m scripts.check_gpu [--device=cpu] [--only=CASE]... [--minutes=M]

Each case runs in a process of its own, so a failure doesn't hide the others. The most valuable come first,
in case the time runs out. `--device=cpu` rehearses them on a stand-in for a GPU.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import benchmarks.gpu_cases  # noqa: F401 (a missing package shouldn't wait for the last case)
from scripts.gpu_checks import cases as checks

ROOT = Path(__file__).resolve().parent.parent
CASES = (*checks.CASES, "benchmark")
_MOST_PROCESSES = 10
_SHARE_BEFORE_BENCHMARK = 0.5
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "TORCHINDUCTOR_COMPILE_THREADS": "4"}


def run(arguments: list[str], deadline: float) -> tuple[bool, str]:
    """Runs `python -m` with the `arguments`. Returns whether it succeeded in time, and what it printed."""
    if time.monotonic() > deadline:
        return False, "The time was up before it started.\n"
    process = subprocess.Popen(
        [sys.executable, "-m", *arguments], cwd=ROOT, env=os.environ | _ENVIRONMENT,
        stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True,
    )  # fmt: skip
    try:
        out, err = process.communicate(timeout=deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        out, err = process.communicate()
        return False, f"{out}{err[-3000:]}The time is up. Run it alone with --only, or raise --minutes.\n"
    return not process.returncode, out + (err[-3000:] if process.returncode else "")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda")
    parser.add_argument("--only", action="append", choices=CASES, metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--minutes", type=float, help="the time limit (default: 7.8, or 30 on the CPU)")
    arguments = parser.parse_args()
    on_gpu, started, cases = arguments.device == "cuda", time.monotonic(), arguments.only or CASES
    if on_gpu and not torch.cuda.is_available():
        parser.error("torch sees no GPU. To rehearse on the CPU: make check-gpu FLAGS=--device=cpu")
    print(
        f"{torch.cuda.get_device_name() if on_gpu else 'A rehearsal on the CPU'}, torch {torch.__version__}"
    )
    default_minutes = 7.8 if on_gpu else 30
    deadline = started + 60 * (arguments.minutes or default_minutes)
    benchmark = ["benchmarks.gpu", f"--device={arguments.device}"]

    def passes(case: str) -> bool:
        line = benchmark if case == "benchmark" else ["scripts.gpu_checks", arguments.device, case]
        passed, output = run(line, deadline)
        print(output if passed else f"{output}FAILED   {case}\n", end="", flush=True)
        return passed

    def passes_before_benchmark(case: str) -> bool | None:
        """Returns None for a case that must wait, since the benchmark is worth more and needs the time."""
        is_late = time.monotonic() > started + _SHARE_BEFORE_BENCHMARK * (deadline - started)
        return None if is_late and case not in checks.MOST_VALUABLE else passes(case)

    exact = [case for case in cases if case != "benchmark"]
    processes = min(_MOST_PROCESSES, len(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        with ThreadPoolExecutor(processes) as pool:
            if on_gpu and "benchmark" in cases:
                pool.submit(run, [*benchmark, f"--compile_into={cache}"], deadline)
            passed = dict(zip(exact, pool.map(passes_before_benchmark, exact), strict=True))
        if "benchmark" in cases:  # Nothing else may run while it is timed.
            passed["benchmark"] = passes("benchmark")
        with ThreadPoolExecutor(processes) as pool:
            waiting = [case for case in exact if passed[case] is None]
            passed |= zip(waiting, pool.map(passes, waiting), strict=True)
    failed = [case for case in passed if not passed[case]]
    print(f"{len(passed) - len(failed)} of {len(passed)} cases passed in {time.monotonic() - started:.0f} s.")
    sys.exit(f"These failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
