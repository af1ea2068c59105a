"""`purestep diff` shows where two runs, or two traces of a step, part."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from purestep.cli import flags
from purestep.cli.output import Output
from purestep.utils.errors import join_some, require

_SENTENCE_BY_CAUSE = {
    "batch": "The batch differed first.",
    "state": "The state differed first.",
    "code": "On the same batch and state, the code differed first, or else a setting or the machine.",
}


def add_flags(parser: ArgumentParser) -> None:
    """Adds the command's flags to `parser`."""
    parser.add_argument("run_a", type=Path, help="a run folder, or a file from replay --trace")
    parser.add_argument("run_b", type=Path, help="another of the same kind")
    flags.add_json(parser)


def run(arguments: Namespace) -> Output:
    """Compares the two runs or traces that `arguments` name. The status is 1 if they differ."""
    a, b = arguments.run_a.expanduser(), arguments.run_b.expanduser()
    if a.is_file() or b.is_file():
        require(not (a.is_dir() or b.is_dir()), "Give two run folders or two trace files, not one of each.")
        return _show_diff_of_traces(a, b)
    return _show_diff_of_runs(arguments.run_a, arguments.run_b)


def _show_diff_of_runs(a: Path, b: Path) -> Output:
    from purestep.reports.run_diff import diff_runs
    from purestep.store.run_folder import RunFolder

    diff = diff_runs(RunFolder.open(a), RunFolder.open(b))
    lines = [f"config: {name}: {old} -> {new}" for name, (old, new) in diff.config.items()]
    if diff.data:
        lines.append(f"data: {join_some(diff.data)}")
    lines += [f"code: {change}" for change in diff.code]
    lines += [f"environment: {change}" for change in diff.environment]
    first = diff.first
    if first:
        lines.append(f"The runs first differ at step {first.step} of {first.stage}: {first.detail}.")
        if first.cause:
            lines.append(_SENTENCE_BY_CAUSE[first.cause])
        if first.leaves:
            lines.append(f"Leaves that differ at step {first.leaves_step}: {join_some(first.leaves, 8)}.")
    elif not diff.stages:
        lines.append("The runs have no stage of the same name, so no step was compared.")
    elif diff.identical:
        lines.append("Identical.")
    else:
        lines.append("The steps and checkpoints that both runs have are the same.")
    return Output(asdict(diff), "\n".join(lines), status=0 if diff.identical else 1)


def _show_diff_of_traces(a: Path, b: Path) -> Output:
    from purestep.replay.tracing.traces import Trace, compare_traces
    from purestep.runtime import environment

    trace_a, trace_b = Trace.read(a), Trace.read(b)
    difference = compare_traces(trace_a, trace_b)
    changes = environment.list_differences(trace_a.environment, trace_b.environment)
    lines = [f"environment: {change}" for change in changes]
    lines.append(difference.text)
    fields = {"identical": not difference.cause, "environment": changes, **asdict(difference)}
    return Output(fields, "\n".join(lines), status=1 if difference.cause else 0)
