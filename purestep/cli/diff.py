"""Shows where two runs, or two traces of a step, part."""

from argparse import Namespace
from dataclasses import asdict

from purestep.cli.output import Output
from purestep.replay.tracing.traces import Trace, compare_traces
from purestep.reports.run_diff import Difference, diff
from purestep.runtime import environment
from purestep.store.run_folder import RunFolder
from purestep.utils.errors import require, some

_FIRST = {
    "batch": "The batch differed first",
    "state": "The state differed first",
    "code": "On the same batch and state, the code differed first, or else a setting or the machine",
}


def run(arguments: Namespace) -> Output:
    a, b = arguments.run_a.expanduser(), arguments.run_b.expanduser()
    if a.is_file() or b.is_file():
        require(not (a.is_dir() or b.is_dir()), "Give two run folders or two trace files, not one of each.")
        return _of_traces(Trace.read(a), Trace.read(b))
    return _of_runs(diff(RunFolder.existing(arguments.run_a), RunFolder.existing(arguments.run_b)))


def _of_runs(result: Difference) -> Output:
    lines = [f"config: {name}: {a} -> {b}" for name, (a, b) in result.config.items()]
    lines += [f"data: {some(result.data)}"] if result.data else []
    lines += [f"code: {change}" for change in result.code]
    lines += [f"environment: {change}" for change in result.environment]
    if first := result.first:
        lines.append(f"The runs first differ at step {first.step} of {first.stage}: {first.detail}.")
        lines += [f"{_FIRST[first.cause]}."] if first.cause else []
        if first.leaves:
            lines.append(f"Leaves that differ at step {first.leaves_step}: {some(first.leaves, 8)}.")
    elif not result.stages:
        lines.append("The runs have no stage of the same name, so no step was compared.")
    else:
        lines.append(
            "Identical."
            if result.identical
            else "The steps and checkpoints that both runs have are the same."
        )
    return Output(asdict(result), "\n".join(lines), int(not result.identical))


def _of_traces(a: Trace, b: Trace) -> Output:
    result, changes = compare_traces(a, b), environment.changes(a.environment, b.environment)
    lines = [*(f"environment: {change}" for change in changes), result.text]
    fields = {"identical": not result.cause, "environment": changes, **asdict(result)}
    return Output(fields, "\n".join(lines), int(bool(result.cause)))
