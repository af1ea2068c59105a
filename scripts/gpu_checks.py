"""The checks of `check_gpu`. Each call runs one case, and prints a line for each of its checks.

    python -m scripts.gpu_checks DEVICE CASE...

On the CPU they take a GPU's branches, with a recorder in place of CUDA graphs.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch

import purestep as ps
from purestep.config.gin_syntax import CONFIG_ROOT
from purestep.core.graphs import graphed as graphs
from purestep.core.graphs.capture import host_waits
from purestep.driver.job import build_job, initial_state
from purestep.driver.run import open_run
from purestep.runtime import environment
from purestep.runtime.process_group import alone
from purestep.testing import assert_trees_equal
from tests import shrunken
from tests.commands import bind, command, results
from tests.fake_gpu import Operators, as_on_a_gpu
from tests.support import assert_same_run, cli

Checks = Iterator[tuple[str, Callable[[], object]]]
_GRAPHS = bind("Stage.cuda_graphs=True")
# transformers' own forward pass reads its inputs on the host.
_PRETRAINED = ("chat", "vlm", "vlm_bf16", "vlm_coco", "vlm_photos")


def device_flags(name: str, folder: Path, device: str) -> list[str]:
    flags = [*shrunken.arguments(name, folder), f"--device={device}"]
    if device == "cuda":
        return flags
    # torch can't differentiate fused attention with dropout under autocast on a CPU.
    if any("Text." in flag for flag in flags):
        flags += bind("Stage.precision='fp32'")
    elif any("Decoder." in flag for flag in flags):
        flags += bind("Decoder.dropout=0.0", "Decoder.feature_dropout=0.1")
    return [f"--gin_file={CONFIG_ROOT}/gin/gpu.gin", *flags]


def experiment(name: str, folder: Path, device: str) -> Checks:
    flags, straight = device_flags(name, folder, device), folder / "straight"

    def resumed() -> None:
        cli(*flags, f"--workdir={folder / 'stopped'}", "--stop_after=2")
        shutil.copytree(folder / "stopped", folder / "resumed")
        cli(*flags, f"--workdir={folder / 'resumed'}", *bind("WORKERS=2"))
        assert_same_run(folder / "resumed", straight)

    def with_graphs() -> None:
        """They are switched on in the middle of a stage, and meet saves, evaluations and the next stage."""
        ran = cli(*flags, f"--workdir={folder / 'stopped'}", *_GRAPHS, *bind("CHECKPOINT_EVERY=2"))
        assert name in _PRETRAINED or "without CUDA graphs" not in ran.err, ran.err
        assert_same_run(folder / "stopped", straight)

    yield "trains", lambda: cli(*flags, f"--workdir={straight}")
    yield "resumes with the same bits", resumed
    yield "replays with the same bits", lambda: cli("replay", straight, "--all", f"--device={device}")
    yield "has the same bits with graphs", with_graphs
    if name not in _PRETRAINED:
        yield "has no host wait in a step", lambda: assert_no_host_wait(straight, device)


def assert_no_host_wait(path: Path, device: str) -> None:
    run = open_run(path, group=alone(device))
    for stage in run.stages():
        if getattr(stage.task, "rewards", ()):  # Those are Python functions.
            continue
        job = build_job(run, stage)
        state = initial_state(run, job)
        train_step = job.training.train_step.donating
        batches = [batch.shards for batch in job.batches(range(1, 7))]
        state, _ = train_step(state, batches[0])  # Libraries may wait while they set themselves up.
        on_host = (state.step, state.rng, (state.controls or {}).get("plateau"))
        with host_waits() if device == "cuda" else Operators(on_host) as watch:
            for batch in batches[1:]:
                state, _ = train_step(state, batch)
        waits = watch if device == "cuda" else watch.waits
        assert not waits, f"Stage {stage.name} waits at {sorted(set(waits))}."


def fallback(folder: Path, device: str) -> Checks:
    """Steps that can't be graphs must say so, keep their bits, and leave the device usable."""
    environment.prepare(threads=1, deterministic=True)

    def falls_back(disturb: Callable[[torch.Tensor], object] | None, **options: object) -> None:
        def loss(model: torch.nn.Module, x: torch.Tensor) -> ps.Mean:
            if disturb:
                disturb(x)
            return ps.Mean(model(x).square().sum(), len(x))

        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout()).to(device)
        optimizer, batch, ends = ps.adam(0.1), torch.randn(4, 8).to(device), []
        with mock.patch.object(graphs, "log") as log:
            for on in (False, True):
                step = ps.make_train_step(model, loss, optimizer, cuda_graphs=on, **options)
                state = ps.init_state(model, optimizer)
                for _ in range(3):
                    state, _ = step.donating(state, batch)
                ends.append(state)
        assert_trees_equal(*ends)
        assert options or log.warning.call_count == bool(disturb), log.warning.call_args_list

    yield "of a loss that reads on the host", lambda: falls_back(lambda x: x.sum().item())
    if device == "cuda":
        yield "of a loss that draws on the CPU", lambda: falls_back(lambda x: torch.rand(()))
        yield "or the same bits with recomputation", lambda: falls_back(None, recompute=["1"])
        # The warm-up doesn't notice this wait, so it aborts the capture.
        yield "after an aborted capture", lambda: falls_back(lambda x: torch.cuda.synchronize())
    yield "leaves later graphs working", lambda: falls_back(None)


def compilation(folder: Path, device: str) -> Checks:
    """Inductor must choose the same kernels in processes that share no cache."""
    model = ["Vision.backbone=@Torchvision()", "Vision.image_size=224", "Stage.precision='bf16'"]
    small = ["SmallCnn.widths=(4,)", "Decoder.layers=1"]
    flags = [
        "--gin_file=experiments/scst.gin", f"--device={device}", "--stop_after=3",
        *bind("Stage.compile=True", "Data.scenes=(64, 4, 4)", "THREADS=1", "WORKERS=0"),
        *bind(*(model if device == "cuda" else small)),
    ]  # fmt: skip
    variants = {"first": [], "second": [], **({"graphs": _GRAPHS} if device == "cuda" else {})}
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


def two_processes(folder: Path, device: str) -> Checks:
    flags = device_flags("scst", folder, device)
    program = ("-m", "purestep.main" if device == "cuda" else "tests.fake_gpu")

    def same_bits() -> None:
        for count, further in ((1, []), (2, _GRAPHS)):
            line = command(
                *flags, *further, f"--workdir={folder / str(count)}", processes=count, program=program
            )
            done = subprocess.run(line, capture_output=True, text=True, check=False)
            assert done.returncode == 0 and "without CUDA graphs" not in done.stderr, done.stderr
        assert_same_run(folder / "1", folder / "2")

    if device == "cuda" and torch.cuda.device_count() < 2:
        print("skipped  two_processes: it needs two GPUs")
    else:
        yield "with graphs have the bits of one without", same_bits


def run_case(name: str, device: str) -> int:
    """Goes on after a failure, and returns how many there were."""
    failures, special = 0, {each.__name__: each for each in (fallback, compilation, two_processes)}
    with tempfile.TemporaryDirectory() as scratch, as_on_a_gpu() if device == "cpu" else nullcontext():
        folder = Path(scratch)
        checks = special[name](folder, device) if name in special else experiment(name, folder, device)
        with mock.patch.dict(os.environ, PURESTEP_CACHE=str(folder / "cache")):
            for title, check in checks:
                try:
                    check()
                except Exception:
                    failures += 1
                    print(f"FAILED   {name} {title}\n{traceback.format_exc()[-1500:]}", flush=True)
                else:
                    print(f"ok       {name} {title}", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(bool(sum(run_case(name, sys.argv[1]) for name in sys.argv[2:])))
