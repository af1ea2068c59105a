"""Checks that a split state has the bits of a whole one: on one GPU that two processes share, and on several.

The stand-in can't run FSDP2, so a rehearsal takes plain CPU processes.
"""

import json
import subprocess
from functools import cache, partial
from pathlib import Path

import torch

from scripts.gpu_checks import Checks
from tests import shrunken
from tests.commands import bind, command
from tests.fake_gpu import is_pretending
from tests.support import assert_same_run

_PROGRAMS = (
    "fsdp/language_model", "fsdp/lora_in_bf16", "fsdp/cross_attention", "fsdp/uneven_calls",
    "fsdp/vision_transformer", "fsdp/several_threads", "replicated/cross_attention",
)  # fmt: skip
_EXPERIMENTS = ("vlm_bf16", "chat_7b", "dpo")


def check_one_gpu(folder: Path) -> Checks:
    """NCCL refuses processes that share a GPU, so these exchange its tensors through gloo."""
    return _check_processes(folder, 2, "shared")


def check_several_gpus(folder: Path) -> Checks:
    """A wrong order of addition shows only on 4."""
    gpus = 4 if is_pretending() else torch.cuda.device_count()
    if gpus < 2:
        print("skipped  fsdp_several_gpus: it needs two GPUs, or better four")
        return iter(())
    return _check_processes(folder, 4 if gpus >= 4 else 2, "cuda")


def _check_processes(folder: Path, processes: int, device: str) -> Checks:
    single_device = "cpu" if is_pretending() else "cuda"
    flags = {name: [*shrunken.arguments(name, folder / name), *bind("SHARDS=4")] for name in _EXPERIMENTS}

    @cache
    def train() -> None:
        """Runs everything on one process and on several, at the same time."""
        launches = []
        for count, kind in ((1, single_device), (processes, "cpu" if is_pretending() else device)):
            commands = [
                json.dumps(
                    [*flags[name], *bind(f"Stage.fsdp={count > 1}"), f"--workdir={folder}/{count}/{name}"]
                )
                for name in _EXPERIMENTS
            ]
            arguments = [folder / str(count), kind, *_PROGRAMS, *commands]
            line = command(*arguments, processes=count, program=["-m", "tests.fsdp.programs"])
            with (folder / f"{count}.log").open("w") as log:
                launches.append(subprocess.Popen(line, stdout=log, stderr=log))
        for launch in launches:
            launch.wait()

    def compare(name: str) -> None:
        train()
        runs = [folder / str(count) / name for count in (1, processes)]
        for count, run in zip((1, processes), runs, strict=True):
            assert (run / "result.json").exists(), (folder / f"{count}.log").read_text()[-6000:]
        assert_same_run(*runs)

    for name in (*_PROGRAMS, *_EXPERIMENTS):
        yield f"{name} has the bits of one process", partial(compare, name)
