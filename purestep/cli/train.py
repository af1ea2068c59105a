"""`purestep`, without a command, trains, resumes or forks a run."""

from __future__ import annotations

import shlex
import tempfile
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from purestep import __version__
from purestep.cli import flags
from purestep.cli.data_flags import add_data_flags
from purestep.cli.output import Output
from purestep.utils.errors import require

if TYPE_CHECKING:
    from purestep.driver.dry_run import Estimate
    from purestep.driver.memory_estimate import MemoryEstimate
    from purestep.driver.train import Outcome


def add_flags(parser: ArgumentParser) -> None:
    """Adds the command's flags to `parser`."""
    flags.add_experiment(parser, needs_gin_file=False)
    parser.add_argument(
        "--workdir", type=Path, metavar="DIR", help="the run folder (default: runs/ and the gin file's name)"
    )
    parser.add_argument(
        "--stop_after", type=flags.parse_count, metavar="N", help="save and exit after N more steps"
    )
    parser.add_argument(
        "--dry_run", action="store_true", help="try every stage briefly, and estimate time and memory"
    )
    parser.add_argument(
        "--processes",
        type=flags.parse_count,
        metavar="N",
        help="with --dry_run: only estimate the memory of each of N processes, without loading the weights",
    )
    parser.add_argument(
        "--from", type=Path, dest="fork_from", metavar="RUN", help="fork a new run from a saved state of RUN"
    )
    parser.add_argument("--stage", help="with --from (default: the last that has trained)")
    parser.add_argument(
        "--step", type=flags.parse_count, metavar="N", help="with --from (default: the latest checkpoint)"
    )
    parser.add_argument("--version", action="version", version=__version__)
    flags.add_device(parser)
    flags.add_trust_code(parser)
    flags.add_json(parser)
    add_data_flags(parser)


def run(arguments: Namespace) -> Output | None:
    """Trains the run that `arguments` describe, or tries it briefly. Only rank 0 returns the result."""
    from purestep.driver.dry_run import dry_run
    from purestep.driver.launch import launch
    from purestep.driver.memory_estimate import estimate_memory
    from purestep.driver.request import Request
    from purestep.driver.train import train
    from purestep.runtime.environment import explain_torch_errors
    from purestep.runtime.process_group import join_processes
    from purestep.runtime.signals import Signals

    request = Request(
        gin_files=arguments.gin_file,
        bindings=arguments.gin_bindings,
        data=arguments.data,
        workdir=arguments.workdir,
        fork_from=arguments.fork_from,
        stage=arguments.stage,
        step=arguments.step,
        trust_code=arguments.trust_code,
    )
    if arguments.processes is not None:
        require(
            arguments.dry_run, "--processes goes with --dry_run. To train on several, launch with torchrun."
        )
        require(arguments.processes > 0, "--processes must be at least 1.")
        return _describe_memory(estimate_memory(request, arguments.processes), arguments.processes)
    with Signals().install() as signals, join_processes(arguments.device) as group, explain_torch_errors():
        if arguments.dry_run:
            with tempfile.TemporaryDirectory() as scratch:
                with launch(request, group, Path(group.from_rank_0(lambda: scratch))) as trial_run:
                    output = _describe_estimates(dry_run(trial_run, signals))
                group.barrier()  # The others may still be reading rank 0's folder.
        else:
            with launch(request, group) as opened_run:
                outcome = train(opened_run, signals, arguments.stop_after)[0]
                output = describe_outcome(outcome, arguments.device)
    return output if group.is_rank_0 else None


def describe_outcome(outcome: Outcome, device: str | None) -> Output:
    """Returns what is printed after training: each stage's scores, some samples, and how to resume.

    Args:
        outcome: what the driver's `train` has returned.
        device: the value of `--device`, which the command that resumes repeats.
    """
    lines, samples = [], []
    for stage, result in outcome.stages.items():
        lines += _describe_stage(stage, result)
        samples += [(index, f"  {stage}: {text}") for index, text in enumerate(result.get("samples", []))]
    for result in outcome.stages.values():
        limit = result.get("exact_until")
        if limit:
            place = f"step {limit['step']} of {limit['stage']}"
            lines.append(f"The run is exact up to {place}: {limit['cause']}.")
            break
    if samples:
        samples.sort(key=lambda sample: sample[0])  # One example's texts from all stages stand together.
        lines += ["Samples:", *(text for _, text in samples)]
    lines.append(f"The run lies in {outcome.workdir}")
    if not outcome.finished:
        command = f"purestep --workdir={shlex.quote(outcome.workdir)}"
        if device:
            command += f" --device={device}"
        lines.append(f"It is unfinished. To resume: {command}")
    return Output(asdict(outcome), "\n".join(lines))


def _describe_stage(stage: str, result: dict[str, Any]) -> list[str]:
    marks = result.get("not_held_out", {})
    lines = []
    untuned = result.get("untuned")
    if untuned:
        lines += ["untuned:", _describe_scores(untuned["split"], 0, untuned, marks.get("untuned"))]
    lines.append(f"{stage}: {result['step']} steps, state {result['state_digest'][:16]}")
    for split, evaluation in (("val", result["best"]), ("test", result.get("test"))):
        if evaluation:
            lines.append(_describe_scores(split, evaluation["step"], evaluation, marks.get(split)))
    return lines


def _describe_scores(split: str, step: int, evaluation: dict[str, Any], mark: dict[str, Any] | None) -> str:
    """Returns the line of one evaluation, and below it the `mark`'s note if the scores aren't held out."""
    from purestep.driver.evaluation import format_scores

    text = f"  {split:4} at step {step}: {format_scores(evaluation['scores']) or 'no scores'}"
    if "examples" in evaluation:
        text += f"  on {evaluation['examples']:,} examples"
    if mark:
        text += f"\n       {mark['note']}"
    return text


def _describe_estimates(estimates: dict[str, Estimate]) -> Output:
    lines = [f"{stage}: {estimate.example}" for stage, estimate in estimates.items() if estimate.example]
    for stage, estimate in estimates.items():
        lines.append(
            f"{stage}: {estimate.steps} steps of {estimate.seconds_per_step:.3g} s, evaluations of "
            f"{estimate.seconds_per_evaluation:.3g} s, checkpoints of {estimate.checkpoint_mb:.0f} MB"
        )
    seconds = sum(estimate.seconds for estimate in estimates.values())
    memory = max(estimate.peak_memory_mb for estimate in estimates.values())
    lines.append(
        f"Every stage stepped, saved and restored. "
        f"The run should take about {timedelta(seconds=round(seconds))} "
        f"and {memory:.0f} MB per process."
    )
    stages = {stage: asdict(estimate) for stage, estimate in estimates.items()}
    return Output({"stages": stages, "seconds": seconds, "peak_memory_mb": memory}, "\n".join(lines))


def _describe_memory(estimates: dict[str, MemoryEstimate], processes: int) -> Output:
    lines = []
    for stage, estimate in estimates.items():
        parts = {
            "weights": estimate.weights,
            "the optimizer's state": estimate.optimizer,
            "gradients": estimate.gradients,
            "gathered layers and their buffers": estimate.gathered,
            "weights in half precision, for the backward pass": estimate.casts,
        }
        lines.append(
            f"{stage}: {estimate.parameters:,} parameters. Each of {processes} process(es) would hold about "
            f"{estimate.total:,.0f} MB:"
        )
        lines += [f"{size:10,.0f} MB of {part}" for part, size in parts.items() if size]
        lines.append(
            f"  While a checkpoint is saved, a process holds up to {estimate.saving:,.0f} MB on the host."
        )
    lines.append("These are estimates from the shapes alone. The activations of one shard come on top.")
    stages = {stage: asdict(estimate) for stage, estimate in estimates.items()}
    return Output({"processes": processes, "stages": stages}, "\n".join(lines))
