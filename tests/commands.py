"""Command lines and a run's logs, for the tests, the scripts and the benchmarks. It imports no torch."""

import json
import sys

MEASURED = ("examples_per_second", "data_wait_seconds", "peak_memory_mb")


def bind(*bindings):
    return [f"--gin_bindings={binding}" for binding in bindings]


def command(*arguments, processes=1, program=("-m", "purestep.main")):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local_addr=127.0.0.1",
        f"--nproc_per_node={processes}",
    ]
    return [sys.executable, *(launcher if processes > 1 else []), *program, *map(str, arguments)]


def results(run):
    return json.loads((run / "result.json").read_text())["stages"]


def log_lines(run, name="metrics.jsonl"):
    """Without what depends on the clock or the machine."""
    lines = map(json.loads, (run / name).read_text().splitlines())
    return [{key: value for key, value in line.items() if key not in MEASURED} for line in lines]
