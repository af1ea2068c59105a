"""Runs one measurement in a process of its own. Its argument is JSON, and so is the file that it writes."""

import importlib
import json
import os
import sys
from pathlib import Path

import torch

from benchmarks.workloads import Workload

if __name__ == "__main__":
    function, work, data, scratch, arguments = json.loads(sys.argv[1])
    module, _, name = function.partition(".")
    torch.set_num_threads(2)
    result = getattr(importlib.import_module(f"benchmarks.{module}"), name)(
        Workload(**work), Path(data), Path(scratch), *arguments
    )
    if os.environ.get("RANK", "0") == "0":
        Path(scratch, "measured.json").write_text(json.dumps(result))
