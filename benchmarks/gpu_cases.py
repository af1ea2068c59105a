"""The steps that the GPU benchmark times: in bf16, with a cosine schedule, on batches on the device."""

import gc
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F

from benchmarks.ours import built_job
from benchmarks.peer_model import Captioner, Captions
from benchmarks.peers import classic_scst_loss
from benchmarks.workloads import Workload
from purestep.core.graphs import graphed as graphs
from purestep.data.text.tokenizer import PAD

_BATCHES, _SPANS = 3, 3
Step = Callable[[], object]


def make_our_step(work: Workload, data: Path, scratch: Path, device: str, stage: str, *bindings: str) -> Step:
    if stage == "scst":  # On a GPU every caption takes all of its decoding steps, as the classic one's do.
        work = replace(work, max_length=work.sampled_length)
    common = ["Stage.precision='bf16'", "Stage.schedule=@cosine()", f"Stage.cuda_graphs={device == 'cuda'}"]
    job, state = built_job(work, data, scratch, stage, *common, *bindings, device=device)
    batches = cycle([batch.shards for batch in job.batches(range(1, _BATCHES + 1))])

    def step() -> None:
        nonlocal state
        state, _ = job.training.train_step.donating(state, next(batches))

    return step


def make_peer_step(work: Workload, data: Path, scratch: Path, device: str, kind: str) -> Step:
    """Returns a tuned loop's step: fused AdamW, channels-last, cuDNN's autotuner, and no determinism."""
    torch.use_deterministic_algorithms(False)
    torch.backends.cudnn.benchmark = True
    dataset = Captions(work, data)
    layout = torch.channels_last if work.backbone else torch.contiguous_format
    model = Captioner(work, len(dataset.tokenizer)).to(device, memory_format=layout)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
    forward = torch.compile(model, mode="reduce-overhead") if kind == "reduce-overhead" else model

    def on_device(inputs: torch.Tensor, tokens: torch.Tensor, references: Any) -> Any:
        if kind == "reduce-overhead":  # One length, and so one graph, as with Stage.compile.
            tokens = F.pad(tokens, (0, work.max_length + 1 - tokens.shape[1]), value=PAD)
        return inputs.to(device, memory_format=layout), tokens.to(device), references

    batches = cycle([on_device(*batch) for batch in islice(dataset.loader(), _BATCHES)])

    def step() -> None:
        batch = next(batches)
        optimizer.zero_grad()
        torch.compiler.cudagraph_mark_step_begin()
        # The classic step decodes without gradients, and autocast's cache would keep those weights.
        with torch.autocast(device, torch.bfloat16, cache_enabled=kind != "classic"):
            loss = classic_scst_loss(model, dataset, batch) if kind == "classic" else forward(*batch[:2])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10.0)
        optimizer.step()
        schedule.step()

    return step


CASES: dict[str, tuple[Callable[..., Step], tuple[str, ...]]] = {
    "graphs": (make_our_step, ("xe",)),
    "8 shards": (make_our_step, ("xe", "SHARDS=8")),
    "compiled": (make_our_step, ("xe", "Stage.compile=True")),
    "scst": (make_our_step, ("scst",)),
    "tuned eager": (make_peer_step, ("eager",)),
    "reduce-overhead": (make_peer_step, ("reduce-overhead",)),
    "classic SCST": (make_peer_step, ("classic",)),
}


def seconds_per_step(step: Step, steps: int, device: str) -> float:
    """Times a span of steps and not a single one, since the host runs ahead of the device."""
    started = time.perf_counter()
    for _ in range(steps):
        step()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / steps


def fresh_peak_mb() -> float:
    """Returns the most reserved memory since the last call. A graph's pool wouldn't count as allocated."""
    peak = torch.cuda.max_memory_reserved() / 1e6
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return peak


def measure_step(build: Callable[[], Step], steps: int, device: str) -> dict[str, float]:
    if device != "cuda":
        return {"seconds": seconds_per_step(build(), steps, device)}
    torch.compiler.reset()
    fresh_peak_mb()
    left_over, step = torch.cuda.memory_reserved() / 1e6, build()
    seconds_per_step(step, 2 * _BATCHES, device)  # It compiles, captures, and lets cuDNN try its algorithms.
    at_start = fresh_peak_mb() - left_over
    seconds = statistics.median(seconds_per_step(step, steps, device) for _ in range(_SPANS))
    return {"seconds": seconds, "peak memory": fresh_peak_mb() - left_over, "peak while capturing": at_start}


def measure_all(work: Workload, data: Path, scratch: Path, device: str, *names: str) -> dict[str, Any]:
    """Returns each case's figures, or its error. All share a process, since imports are slow."""
    results = {}
    for name in names:
        make, arguments = CASES[name]
        build = partial(make, work, data, Path(tempfile.mkdtemp(dir=scratch)), device, *arguments)
        try:
            # A step that fell back to eager must not pass for one with graphs.
            with mock.patch.object(graphs, "log") as log:
                results[name] = measure_step(build, work.steps, device)
            assert not log.warning.called, log.warning.call_args
        except Exception:
            results[name] = {"error": traceback.format_exc()}
    return results
