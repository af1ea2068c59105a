"""`purestep replay` computes past steps of a run again, and compares them with the run's record."""

import json
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from purestep.cli import flags
from purestep.cli.data_flags import add_data_flags
from purestep.cli.output import Output
from purestep.utils.errors import require

_SHOWN_SHARES = 20
_SHARES_TOLERANCE = 0.02  # for their sum, in bf16


def add_flags(parser: ArgumentParser) -> None:
    """Adds the command's flags to `parser`."""
    flags.add_checkpoint(parser, default_step="the last")
    parser.add_argument(
        "--all", action="store_true", help="recompute every step, not only those since the last checkpoint"
    )
    parser.add_argument("--data", type=Path, metavar="PATH", help="where the run's data lies now")
    parser.add_argument(
        "--trace", type=Path, metavar="FILE", help="write the step's operator hashes, for diff"
    )
    parser.add_argument(
        "--shares",
        action="store_true",
        help="rank the step's examples or texts by their share of the gradient",
    )
    flags.add_bindings(parser)
    flags.add_device(parser, default_text="the run's own, if it is there")
    flags.add_trust_code(parser)
    flags.add_json(parser)
    add_data_flags(parser)


def run(arguments: Namespace) -> Output | None:
    """Replays the steps that `arguments` name. Rank 0 returns the result, with status 1 if one differs."""
    from purestep.replay.past_step import rank_step, trace_step
    from purestep.replay.replay import replay
    from purestep.replay.stored_run import choose_replay_device, open_for_replay
    from purestep.replay.tracing.traces import START_OF_A_TRACE
    from purestep.runtime.environment import explain_torch_errors
    from purestep.runtime.process_group import join_processes
    from purestep.store.output_files import require_free, write_output

    trace_file, trace = None, None
    shares: list[dict[str, Any]] = []
    if arguments.trace:
        trace_file = arguments.trace.expanduser()
        require_free(trace_file, flag="--trace")
    device = choose_replay_device(arguments.run, arguments.device)
    with join_processes(device) as group, explain_torch_errors():
        require(
            group.size == 1 or not (trace_file or arguments.shares), "--trace and --shares need one process."
        )
        opened_run = open_for_replay(
            arguments.run, arguments.data, group, arguments.gin_bindings, arguments.trust_code
        )
        result = replay(opened_run, arguments.stage, arguments.step, arguments.all)
        if arguments.shares and not result.mismatch:
            shares = rank_step(opened_run, result.stage, result.step)
        if trace_file:
            trace = trace_step(opened_run, arguments.stage, arguments.step)
            write_output(trace_file, trace.as_bytes(), "replay", START_OF_A_TRACE.match, flag="--trace")
    if not group.is_rank_0:
        return None

    count = f"Recomputed {result.steps_recomputed} step(s)"
    if result.mismatch:
        lines = [result.mismatch.text(), f"{count}."]
    else:
        lines = [f"Identical. {count}, up to step {result.step} of {result.stage}."]
    if shares:
        stage = opened_run.experiment.stage(result.stage)
        left_out = [*stage.leave_out, shares[0]["example"]]
        lines += _format_shares(shares)
        lines.append(_suggest_fork(arguments.run, result.stage, result.from_step, left_out))
    elif arguments.step:
        lines += _format_samples(result.samples)
    if result.nonfinite:
        lines += result.nonfinite.lines(result.step)
    if trace:
        operators = f"{len(trace.operators):,} operators"
        lines.append(f"The {operators} of step {trace.step} of {trace.stage} lie in {trace_file}")
    fields = {
        "identical": not result.mismatch,
        **asdict(result),
        "shares": shares,
        "trace": str(trace_file) if trace_file else None,
    }
    return Output(fields, "\n".join(lines), status=1 if result.mismatch else 0)


def _format_samples(groups: Iterable[dict[str, Any]]) -> list[str]:
    """Returns a line for each prompt, and below it one for each sampled text with its reward."""
    lines = []
    for group in groups:
        lines.append(f"{group['example']}  {group['prompt']}".rstrip())
        for completion in group["completions"]:
            reward = "none" if completion["reward"] is None else f"{completion['reward']:.4f}"
            lines.append(f"  {reward:>8}  {completion['text']!r}")
    return lines


def _format_shares(shares: list[dict[str, Any]]) -> list[str]:
    """Returns a table of the largest shares."""
    lines = [f"{'share':>8}  {'norm':>9}  example"]
    for record in shares[:_SHOWN_SHARES]:
        share = "" if record["share"] is None else f"{record['share']:.1%}"
        norm = "NaN" if record["norm"] is None else f"{record['norm']:.3g}"
        line = f"{share:>8}  {norm:>9}  {record['example']}"
        if "text" in record:
            reward = "none" if record["reward"] is None else f"{record['reward']:.4f}"
            line += f"  reward {reward}  {record['text']!r}"
        lines.append(line)
    if len(shares) > _SHOWN_SHARES:
        lines.append(f"--json lists the other {len(shares) - _SHOWN_SHARES:,} too.")
    total = sum(record["share"] or 0 for record in shares)
    if total and abs(total - 1) > _SHARES_TOLERANCE:
        lines.append(
            f"These are estimates, which add up to {total:.0%}: alone, an example gets other dropout, and "
            "BatchNorm's running statistics."
        )
    return lines


def _suggest_fork(run: Path, stage: str, checkpoint: int, left_out: list[object]) -> str:
    """Returns the command that trains on from a checkpoint without some examples."""
    words = [
        "purestep", f"--from={run}", f"--stage={stage}", f"--step={checkpoint}", f"--workdir={run}_fork",
        f"--gin_bindings=Stage.leave_out={json.dumps(left_out, ensure_ascii=False)}",
    ]  # fmt: skip
    return f"To go on without the first: {shlex.join(words)}"
