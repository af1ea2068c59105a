"""Checks that a short run of scst.gin ends on the same bits however its processes are arranged.

python scripts/process_test.py
"""

import json
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

BINDINGS = ("SHARDS=4", "THREADS=1", "STEPS=24")


def start(run: Path, launcher: list[str], *flags: str) -> subprocess.Popen[str]:
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--local_addr=127.0.0.1",
        *launcher,
        "-m",
        "purestep.main",
    ]
    settings = [
        "--gin_file=experiments/scst.gin",
        f"--workdir={run}",
        *(f"--gin_bindings={binding}" for binding in BINDINGS),
    ]
    return subprocess.Popen(
        [*command, *settings, *flags], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def wait(*processes: subprocess.Popen[str]) -> None:
    for process in processes:
        output, _ = process.communicate()
        if process.returncode:
            sys.exit(output)


def launcher_flags(processes: int) -> list[str]:
    return ["--standalone", f"--nproc_per_node={processes}"]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for processes in (1, 2, 4):
            wait(start(Path(scratch, f"on {processes}"), launcher_flags(processes)))

        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            agent = ["--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={probe.getsockname()[1]}"]
        wait(*(start(Path(scratch, "two agents"), [*agent, f"--node_rank={rank}"]) for rank in (0, 1)))

        for processes, steps in ((2, 11), (1, 20), (4, 17)):
            wait(
                start(
                    Path(scratch, "on 2, then 1, then 4"), launcher_flags(processes), f"--stop_after={steps}"
                )
            )

        results = {
            run.name: json.loads((run / "result.json").read_text()) for run in sorted(Path(scratch).iterdir())
        }
    for name, result in results.items():
        last = result["stages"]["scst"]
        print(f"{name:22} {last['state_digest'][:16]}  test CIDEr {last['test']['scores']['cider']!r}")
    if any(result != results["on 1"] for result in results.values()):
        sys.exit("The runs differ.")


if __name__ == "__main__":
    main()
