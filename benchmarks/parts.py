"""Benchmarks of single parts: the reward, saving, resuming, and a large data set."""

import itertools
import multiprocessing
import random
import statistics
import subprocess
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import purestep.driver.train  # noqa: F401 (imports are not what is timed)
from benchmarks.measure import add_clock, median_seconds, memory_mb
from benchmarks.ours import XE_ALONE
from benchmarks.workloads import SAMPLES, Workload, make_captions, workload
from purestep import TrainStep, adamw, init_state, make_train_step
from purestep.data.text.tokenizer import END, Tokenizer, plain_words, train_tokenizer
from purestep.driver import launch
from purestep.driver.batches import Batch
from purestep.driver.recording import recorder
from purestep.driver.recording.metrics_log import MetricsLogger
from purestep.driver.resume import resume
from purestep.main import main
from purestep.scoring.cider_reward import Frequencies, Spelling, cider_reward, hash_references
from purestep.store import checkpoint_format, logs
from purestep.store.checkpoints import Checkpoints
from purestep.store.run_folder import FINGERPRINTS, RunFolder, RunInfo
from purestep.store.saver import Saver
from purestep.tasks.captioning.captioner import pad_captions
from purestep.utils import allocator
from tests.commands import command
from tests.scoring.plain_cider import PlainCider

_STEPS_BESIDE_A_SAVE = 25  # They outlast the writer.


def reward(work: Workload, data: Path, scratch: Path) -> dict[str, float]:
    """From sampled tokens to rewards. Each side has its frequency table, and its references as words."""
    rng = random.Random(0)
    corpus = [[plain_words(text) for text in group] for group in make_captions(work.vocabulary // 2)]
    tokenizer = Tokenizer(train_tokenizer((text for group in corpus for text in group), work.vocabulary))

    def like_a_sample(references: list[str]) -> list[int]:
        words = rng.choice(references).split()[:5] + rng.choice(rng.choice(corpus)).split()[5:]
        return tokenizer.encode(" ".join(words), work.sampled_length)

    samples = [[like_a_sample(group) for _ in range(SAMPLES)] for group in corpus[:50]]
    tokens, references = pad_captions(samples), hash_references(corpus[:50])
    spelling, frequencies = (
        Spelling.of(tokenizer.spellings, END, work.sampled_length),
        Frequencies.of(corpus),
    )
    as_words = [[[*text.split(), "<end>"] for text in group] for group in corpus]
    plain = PlainCider(as_words)

    def ours() -> torch.Tensor:
        return cider_reward(spelling.words(tokens), references, frequencies)

    def dictionaries() -> list[list[float]]:
        words = ([[*tokenizer.decode(ids).split(), "<end>"] for ids in group] for group in samples)
        return [plain.rewards(drawn, truths) for drawn, truths in zip(words, as_words, strict=False)]

    torch.testing.assert_close(ours().float(), torch.tensor(dictionaries()), atol=1e-5, rtol=0)
    return {
        "ours": median_seconds(ours, 5 * work.steps, 5),
        "dictionaries": median_seconds(dictionaries, work.steps),
    }


def saving(work: Workload, data: Path, scratch: Path) -> dict[str, float]:
    """Times saving 400 MB in 500 leaves, by what that adds to the steps that run beside it."""
    model = torch.nn.Sequential(*(torch.nn.Linear(work.width, 784, bias=False) for _ in range(166)))
    state, folder = init_state(model, adamw(1e-3)), RunFolder(scratch)
    step = make_train_step(model, lambda model, x: sum(layer(x).mean() for layer in model), adamw(1e-3))
    folder.write_info(RunInfo(["stage"], 1, 1))
    allocator.keep_freed_memory()
    batch, numbers, measured, calls = torch.ones(8, work.width), itertools.count(), {}, []

    def seconds(saver: Saver | None) -> float:
        started = time.perf_counter()
        if saver:
            saver.save(state, checkpoint_format.Manifest(next(numbers)), copy=True)
            calls.append(time.perf_counter() - started)
        for _ in range(_STEPS_BESIDE_A_SAVE if work.steps > 2 else 1):
            step.donating(state, batch)
        if saver:
            saver.wait()
        return time.perf_counter() - started

    with Saver(Checkpoints(folder, "stage"), keep=1) as saver:
        seconds(saver)
        for threads in (1, 2):
            torch.set_num_threads(threads)
            measured[f"threads_{threads}"] = statistics.median(
                seconds(saver) - seconds(None) for _ in range(5)
            )
    plain = median_seconds(lambda: torch.save(state._asdict(), scratch / "state.pt"), 5)
    return measured | {"call": statistics.median(calls), "torch_save": plain}


def resuming(work: Workload, data: Path, scratch: Path) -> dict[str, float]:
    """Resumes, takes a step and saves. The far run is the near one with its counter and its log advanced."""
    far, seconds = 1_000_000 if work.steps > 2 else 1000, {}
    for name in ("near", "far"):
        assert (
            main(
                [
                    *work.flags(data, XE_ALONE, "STEPS=2000000"),
                    f"--workdir={scratch / name}",
                    "--stop_after=10",
                ]
            )
            == 0
        )
    leaves, manifest = Checkpoints(RunFolder(scratch / "far"), "xe").read(10)
    log = scratch / "far" / FINGERPRINTS
    log.write_bytes(log.read_bytes() * (far // 10))
    manifest = replace(manifest, step=far, log_sizes=manifest.log_sizes | {FINGERPRINTS: log.stat().st_size})
    checkpoint_format.write_checkpoint(
        scratch / f"far/checkpoints/xe/{far}", leaves | {"step": torch.tensor(far)}, manifest
    )
    logs.record_checksums(scratch / "far", manifest.log_sizes)
    for name in ("near", "far"):
        seconds[name] = median_seconds(
            lambda name=name: main([f"--workdir={scratch / name}", "--stop_after=1"]), 3
        )
    assert RunFolder(scratch / "far").results()["xe"]["step"] == far + 4
    return seconds


def resume_checks(work: Workload, data: Path, scratch: Path) -> dict[str, float]:
    """Resumes once, as a new process does, and times its checks, its steps and its closing trial."""
    parts = {
        "checks": [
            (launch, "require_resumable"),
            (launch, "compare_data_and_code"),
            (resume, "require_same_results"),
        ],
        "trial": [(recorder, "record_trial")],
        "steps": [(TrainStep, "donating")],
    }
    spans: dict[str, list[tuple[float, float]]] = {name: [] for name in parts}
    flags = [*work.flags(data, XE_ALONE, "STEPS=1000"), f"--workdir={scratch / 'run'}"]
    subprocess.run(command(*flags, "--stop_after=2"), check=True, capture_output=True)
    with ExitStack() as stack:
        for name, functions in parts.items():
            for owner, function in functions:
                stack.enter_context(
                    mock.patch.object(owner, function, add_clock(getattr(owner, function), spans[name]))
                )
        assert main([*flags, f"--stop_after={max(3, work.steps)}"]) == 0
    seconds = {name: [end - start for start, end in calls] for name, calls in spans.items()}
    return {
        "checks": sum(seconds["checks"]),
        "trial": sum(seconds["trial"]),
        "step": statistics.median(seconds["steps"][1:-1]),
    }


def large_data(work: Workload, data: Path, scratch: Path, steps: int) -> dict[str, float]:
    """Times a tiny model's first launch with two workers, and reads its memory early and near the end."""
    tiny = replace(workload("features", quick=True), images=8, vocabulary=work.vocabulary, captions=1)
    imports, started, measured, add = memory_mb("VmRSS"), time.perf_counter(), {}, MetricsLogger.add

    def add_and_measure(logger: MetricsLogger, batch: Batch, *rest: Any) -> None:
        add(logger, batch, *rest)
        if batch.step == 1:
            measured["start_up"] = time.perf_counter() - started
        elif batch.step == steps // 5:
            measured["early"] = memory_mb("VmRSS") - imports
        elif batch.step == steps - 1:
            measured["late"] = memory_mb("VmRSS") - imports
            workers = multiprocessing.active_children()
            measured["worker"] = max(
                memory_mb("Private_Dirty", worker.pid, "smaps_rollup") for worker in workers
            )

    flags = tiny.flags(data, XE_ALONE, f"STEPS={steps}", "WORKERS=2", "THREADS=1")
    with mock.patch.object(MetricsLogger, "add", add_and_measure):
        assert main([*flags, f"--workdir={scratch / 'run'}"]) == 0
    return measured | {"peak": memory_mb("VmHWM") - imports}
