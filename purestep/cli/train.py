"""Trains, resumes or forks a run."""

import shlex
import tempfile
from argparse import Namespace
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

from purestep.cli.output import Output
from purestep.driver.dry_run import Estimate, dry_run
from purestep.driver.evaluation import format_scores
from purestep.driver.launch import launch
from purestep.driver.request import Request
from purestep.driver.train import Outcome, train
from purestep.runtime.environment import explaining_torch_errors
from purestep.runtime.process_group import join
from purestep.runtime.signals import Signals


def run(arguments: Namespace) -> Output | None:
    request = Request(
        arguments.gin_file, arguments.gin_bindings, arguments.data, arguments.workdir,
        arguments.fork_from, arguments.stage, arguments.step, arguments.trust_code,
    )  # fmt: skip
    with Signals().installed() as signals, join(arguments.device) as group, explaining_torch_errors():
        if arguments.dry_run:
            with tempfile.TemporaryDirectory() as scratch, launch(request, group, Path(scratch)) as opened:
                output = _estimated(dry_run(opened, signals))
        else:
            with launch(request, group) as opened:
                output = summary_of(train(opened, signals, arguments.stop_after)[0], arguments.device)
    return output if group.is_rank_0 else None


def summary_of(outcome: Outcome, device: str | None) -> Output:
    lines, samples = [], []
    for name, result in outcome.stages.items():
        notes = {score: f"\n       {x['note']}" for score, x in result.get("not_held_out", {}).items()}
        if untuned := result.get("untuned"):
            scores = _describe_scores(untuned) + notes.get("untuned", "")
            lines.append(f"untuned:\n  {untuned['split']:4} at step 0: {scores}")
        lines.append(f"{name}: {result['step']} steps, state {result['state_digest'][:16]}")
        for split, scored in (("val", result["best"]), ("test", result.get("test"))):
            if scored:
                scores = _describe_scores(scored) + notes.get(split, "")
                lines.append(f"  {split:4} at step {scored['step']}: {scores}")
        samples += [(index, f"  {name}: {text}") for index, text in enumerate(result.get("samples", []))]
    if limit := next((x["exact_until"] for x in outcome.stages.values() if "exact_until" in x), None):
        lines.append(f"The run is exact up to step {limit['step']} of {limit['stage']}: {limit['cause']}.")
    if samples:
        lines += ["Samples:", *(text for _, text in sorted(samples, key=lambda sample: sample[0]))]
    resume = f"It is unfinished. To resume: purestep --workdir={shlex.quote(outcome.workdir)}"
    resume += f" --device={device}" if device else ""
    lines.append(f"The run lies in {outcome.workdir}" + ("" if outcome.finished else f"\n{resume}"))
    return Output(asdict(outcome), "\n".join(lines))


def _describe_scores(scored: dict[str, Any]) -> str:
    count = f"  on {scored['examples']:,} examples" if "examples" in scored else ""
    return (format_scores(scored["scores"]) or "no scores") + count


def _estimated(estimates: dict[str, Estimate]) -> Output:
    lines = [f"{name}: {each.example}" for name, each in estimates.items() if each.example]
    lines += [
        f"{name}: {each.steps} steps of {each.seconds_per_step:.3g} s, evaluations of "
        f"{each.seconds_per_evaluation:.3g} s, checkpoints of {each.checkpoint_mb:.0f} MB"
        for name, each in estimates.items()
    ]
    seconds = sum(each.seconds for each in estimates.values())
    memory = max(each.peak_memory_mb for each in estimates.values())
    lines.append(
        f"Every stage stepped, saved and restored. "
        f"The run should take about {timedelta(seconds=round(seconds))} "
        f"and {memory:.0f} MB per process."
    )
    stages = {name: asdict(each) for name, each in estimates.items()}
    return Output({"stages": stages, "seconds": seconds, "peak_memory_mb": memory}, "\n".join(lines))
