"""`purestep sweep` trains or resumes a grid of runs, and prints the table of their scores."""

from __future__ import annotations

import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from purestep.cli import flags
from purestep.cli.data_flags import add_data_flags
from purestep.cli.output import Output
from purestep.cli.train import describe_outcome
from purestep.utils.errors import require
from purestep.utils.tables import plain_table

if TYPE_CHECKING:
    from purestep.sweeps.member_processes import Failure
    from purestep.sweeps.members import Member


def add_flags(parser: ArgumentParser) -> None:
    """Adds the command's flags to `parser`."""
    flags.add_experiment(parser, needs_gin_file=True)
    parser.add_argument(
        "--workdir", type=Path, required=True, metavar="DIR", help="gets a run folder for each member"
    )
    parser.add_argument(
        "--vary",
        action="append",
        required=True,
        metavar="NAME=LIST",
        help="such as 'SEED=[0, 1, 2]'; repeatable",
    )
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument(
        "--parallel",
        type=flags.parse_positive_count,
        default=1,
        metavar="N",
        help="runs at a time, spread over the GPUs",
    )
    modes.add_argument(
        "--index", type=flags.parse_count, metavar="K", help="train only this member, counted from 0"
    )
    modes.add_argument(
        "--list", action="store_true", help="list the members and their status, and train nothing"
    )
    flags.add_device(parser)
    flags.add_json(parser)
    add_data_flags(parser)


def run(arguments: Namespace) -> Output | None:
    """Trains or lists the members of the sweep that `arguments` describe, or trains the one of `--index`."""
    from purestep.config import gin_syntax
    from purestep.driver.request import Request
    from purestep.runtime.signals import Signals
    from purestep.sweeps.grid import MAX_MEMBERS, expand_grid
    from purestep.sweeps.member_processes import (
        list_failures,
        read_sweeps_config,
        reporting_failure_to_sweep,
        train_members,
    )
    from purestep.sweeps.members import find_members, train_member

    require(
        arguments.parallel <= MAX_MEMBERS,
        f"--parallel={arguments.parallel} is above the limit of {MAX_MEMBERS:,} members.",
    )
    config = read_sweeps_config() or gin_syntax.read(arguments.gin_file)
    request = Request(
        arguments.gin_file, arguments.gin_bindings, arguments.data, arguments.workdir, config=config
    )
    grid = expand_grid(arguments.vary, arguments.gin_bindings)
    with Signals().install() as signals:
        if arguments.index is not None:
            with reporting_failure_to_sweep():
                outcome = train_member(request, grid, arguments.index, arguments.device, signals)
            return describe_outcome(outcome, arguments.device) if outcome else None
        members, device = find_members(request, grid, arguments.device)
        if arguments.list:
            return _list_members(members, list_failures(members))
        failures = train_members(
            members, config, _repeat_flags(arguments), arguments.parallel, device, signals
        )
    return _describe_results(request.folder().path, members, failures)


def _repeat_flags(arguments: Namespace) -> list[str]:
    """Returns the flags with which a member's process sees the same sweep."""
    words = []
    for name in ("gin_file", "gin_bindings", "vary"):
        words += [f"--{name}={value}" for value in getattr(arguments, name)]
    for name in ("workdir", "data", "device"):
        value = getattr(arguments, name)
        if value:
            words.append(f"--{name}={value}")
    return words


def _list_members(members: Sequence[Member], failures: Mapping[int, Failure]) -> Output:
    runs, rows = [], []
    for member in members:
        if member.error:
            status = "failed"
        elif member.is_finished:
            status = "finished"
        elif member.folder.has_trained():
            status = "unfinished"
        else:
            status = "not started"
        runs.append(_describe_member(member, status, failures))
        rows.append([str(member.index), member.folder.path.name, status])
    lines = [plain_table(["index", "run", "status"], rows), *_describe_failures(runs)]
    return Output({"runs": runs}, "\n".join(lines))


def _describe_results(root: Path, members: Sequence[Member], failures: Mapping[int, Failure]) -> Output:
    from purestep.reports.comparison import compare_runs
    from purestep.reports.score_table import tabulate_summary
    from purestep.reports.summary import summarize

    runs = [
        _describe_member(member, "failed" if member.index in failures else "finished", failures)
        for member in members
    ]
    finished = [member.folder.path for member in members if member.index not in failures]
    lines, summary = [], None
    if finished:
        summary = summarize(compare_runs(_list_reported_runs(members, finished), are_members=True))
        lines.append(tabulate_summary(summary, with_every_score=False).as_text())
    lines += [*_describe_failures(runs), f"{len(finished)} of {len(members)} runs are finished."]
    if finished:
        lines.append(f"For a page: purestep report {shlex.quote(str(root))}")

    if not failures:
        status = 0
    elif not finished and all(failure.status == 2 for failure in failures.values()):
        status = 2  # Every member was refused, so the mistake is in the command.
    else:
        status = 1
    fields = {
        "workdir": str(root),
        "finished": not failures,
        "runs": runs,
        "summary": summary.as_json() if summary else None,
    }
    return Output(fields, "\n".join(lines), status)


def _list_reported_runs(members: Sequence[Member], finished: Sequence[Path]) -> list[Path]:
    """Returns the run folders that the table shows.

    A member that has failed midway is among them, since the table would otherwise show only the seeds that
    survived. A finished run whose launch was refused is not: it answers another question.
    """
    paths = []
    for member in members:
        folder = member.folder
        if folder.is_run() and (folder.path in finished or not folder.is_finished()):
            paths.append(folder.path)
    return list(dict.fromkeys(paths))


def _describe_member(member: Member, status: str, failures: Mapping[int, Failure]) -> dict[str, Any]:
    error = failures[member.index].message if member.index in failures else None
    return {"index": member.index, "workdir": str(member.folder.path), "status": status, "error": error}


def _describe_failures(runs: Sequence[dict[str, Any]]) -> list[str]:
    return [f"{run['workdir']} failed: {run['error']}" for run in runs if run["status"] == "failed"]
