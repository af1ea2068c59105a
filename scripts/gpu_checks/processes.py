"""The checks that start processes of their own."""

import os
import subprocess
from pathlib import Path

import torch

from purestep.testing import assert_trees_equal
from scripts.gpu_checks import Checks
from scripts.gpu_checks.experiments import GRAPHS
from tests import shrunken
from tests.commands import bind, command, results
from tests.fake_gpu import is_pretending
from tests.support import assert_same_run


def check_compilation(folder: Path) -> Checks:
    """Inductor must choose the same kernels in processes that share no cache."""
    device = "cpu" if is_pretending() else "cuda"  # The stand-in can't be compiled.
    model = ["Vision.backbone=@Torchvision()", "Vision.image_size=224", "Stage.precision='bf16'"]
    small = ["SmallCnn.widths=(4,)", "Decoder.layers=1"]
    flags = [
        "--gin_file=experiments/scst.gin", f"--device={device}", "--stop_after=3",
        *bind("Stage.compile=True", "Data.scenes=(64, 4, 4)", "THREADS=1", "WORKERS=0"),
        *bind(*(model if device == "cuda" else small)),
    ]  # fmt: skip
    variants = {"first": [], "second": [], **({"graphs": GRAPHS} if device == "cuda" else {})}
    processes = {}
    for name, further in variants.items():
        caches = {f"{tool}_CACHE_DIR": str(folder / f"{name}_{tool}") for tool in ("TORCHINDUCTOR", "TRITON")}
        with (folder / f"{name}.log").open("w") as log:
            line = command(*flags, *further, f"--workdir={folder / name}")
            processes[name] = subprocess.Popen(line, env=os.environ | caches, stdout=log, stderr=log)

    def digest(name: str) -> str:
        status, output = processes[name].wait(), (folder / f"{name}.log").read_text()
        assert status == 0 and "without CUDA graphs" not in output, output
        return results(folder / name)["xe"]["state_digest"]

    yield "gives the same bits twice", lambda: assert_trees_equal(digest("first"), digest("second"))
    if "graphs" in variants:
        yield "has the same bits with graphs", lambda: assert_trees_equal(digest("first"), digest("graphs"))


def check_two_processes(folder: Path) -> Checks:
    flags = [*shrunken.arguments("scst", folder), "--device=cuda"]
    program = ("-m", "tests.fake_gpu" if is_pretending() else "purestep.main")

    def same_bits() -> None:
        for count, further in ((1, []), (2, GRAPHS)):
            line = command(
                *flags, *further, f"--workdir={folder / str(count)}", processes=count, program=program
            )
            done = subprocess.run(line, capture_output=True, text=True, check=False)
            assert done.returncode == 0 and "without CUDA graphs" not in done.stderr, done.stderr
        assert_same_run(folder / "1", folder / "2")

    if torch.cuda.device_count() < 2 and not is_pretending():
        print("skipped  two_processes: it needs two GPUs")
    else:
        yield "with graphs have the bits of one without", same_bits
