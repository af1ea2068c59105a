"""Runs one measurement. Its argument is JSON, and so is the file that it writes."""

import importlib
import json
import os
import sys
from pathlib import Path

from benchmarks.workloads import Workload


def measure(case: str) -> None:
    import torch

    function, work, data, scratch, arguments = json.loads(case)
    module, _, name = function.partition(".")
    torch.set_num_threads(2)
    benchmark = getattr(importlib.import_module(f"benchmarks.{module}"), name)
    result = benchmark(Workload(**work), Path(data), Path(scratch), *arguments)
    if os.environ.get("RANK", "0") == "0":
        Path(scratch, "measured.json").write_text(json.dumps(result))


if __name__ == "__main__":
    measure(sys.argv[1])
