"""Lists the cases, and runs one."""

import os
import tempfile
import traceback
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

from scripts.gpu_checks import decoding, experiments, fitting, memory, processes, sharding
from tests import shrunken
from tests.fake_gpu import pretend_gpu

_EXPERIMENTS = {
    name: partial(experiments.check_experiment, name) for name in (*shrunken.EXPERIMENTS, *shrunken.VARIANTS)
}
# A failure in one of these would reach the most users, and the others mostly repeat their code.
_FIRST = {
    "scst_bf16": _EXPERIMENTS["scst_bf16"],
    "fit": fitting.check_fit,
    "chat": _EXPERIMENTS["chat"],
    "decoding": decoding.check_decoding,
    "vlm_bf16": _EXPERIMENTS["vlm_bf16"],
    "memory": memory.check_memory,
    "fallback": fitting.check_fallback,
    "two_processes": processes.check_two_processes,
    "fsdp_one_gpu": sharding.check_one_gpu,
    "fsdp_several_gpus": sharding.check_several_gpus,
    "compilation": processes.check_compilation,
    "scst": _EXPERIMENTS["scst"],
    "vlm_coco": _EXPERIMENTS["vlm_coco"],
    "wgan": _EXPERIMENTS["wgan"],
}
MOST_VALUABLE = tuple(_FIRST)
CASES = _FIRST | _EXPERIMENTS


def run_case(name: str, is_rehearsal: bool) -> int:
    """Prints a line for each check, goes on after a failure, and returns how many there were."""
    failures = 0
    with tempfile.TemporaryDirectory() as scratch, pretend_gpu() if is_rehearsal else nullcontext():
        folder = Path(scratch)
        with mock.patch.dict(os.environ, PURESTEP_CACHE=str(folder / "cache")):
            for title, check in CASES[name](folder):
                try:
                    check()
                except Exception:
                    failures += 1
                    print(f"FAILED   {name} {title}\n{traceback.format_exc()[-1500:]}", flush=True)
                else:
                    print(f"ok       {name} {title}", flush=True)
    return failures
