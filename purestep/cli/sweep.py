"""Trains or resumes a grid of runs."""

import logging
import os
import shlex
from argparse import Namespace
from collections.abc import Sequence

import torch

from purestep.cli.output import Output
from purestep.cli.train import summary_of
from purestep.config import gin_syntax
from purestep.driver.launch import launch
from purestep.driver.request import Request
from purestep.driver.train import train
from purestep.reports.comparison import compare
from purestep.reports.score_table import as_text
from purestep.reports.summary import summarize
from purestep.runtime.environment import explaining_torch_errors
from purestep.runtime.process_group import alone, join
from purestep.runtime.rendezvous import slurm_variables
from purestep.runtime.signals import Signals
from purestep.store.run_folder import RunFolder
from purestep.sweeps.grid import MAX_MEMBERS, Member, grid
from purestep.sweeps.handover import handed_over, handing_over
from purestep.sweeps.member_processes import Failure, run_members
from purestep.sweeps.members import Placed, Sweep
from purestep.sweeps.shared_stage import sharing_first_stage
from purestep.utils.errors import UserError, require
from purestep.utils.markup import plain_table

log = logging.getLogger("purestep")


def run(arguments: Namespace) -> Output | None:
    require(
        arguments.parallel <= MAX_MEMBERS,
        f"--parallel={arguments.parallel} is above the limit of {MAX_MEMBERS:,} members.",
    )
    config = handed_over() or gin_syntax.read(arguments.gin_file)
    shared = Request(
        arguments.gin_file, arguments.gin_bindings, arguments.data, arguments.workdir, config=config
    )
    members = grid(arguments.vary, arguments.gin_bindings)
    with Signals().installed() as signals:
        if arguments.index is not None:
            return _run_one(arguments, shared, members, signals)
        require(
            int((dict(os.environ) | slurm_variables(dict(os.environ))).get("WORLD_SIZE", 1)) == 1,
            "Under torchrun or srun, the processes train one member together: choose it with --index.",
        )
        group = alone(arguments.device)
        everyone = list(map(Sweep(shared, members, group).place, range(len(members))))
        if all(each.error for each in everyone):
            raise UserError(everyone[0].error)
        failures = {each.index: Failure(2, each.error) for each in everyone if each.error}
        if arguments.list:
            return _listed(everyone, failures)
        due = [each for each in everyone if not (each.error or each.is_finished)]
        log.info(f"The sweep has {len(everyone)} runs, of which {len(due)} are to train.")
        for index, failure in failures.items():
            log.warning(f"[{index}] {failure.message}")
        _warn_of_crowded_cores(min(arguments.parallel, len(due)), due, group.device)
        with handing_over(config) as variables:
            failures |= run_members(
                due, _flags(arguments), variables, arguments.parallel, group.device, signals
            )
    return _concluded(shared, everyone, failures)


def _run_one(
    arguments: Namespace, shared: Request, members: Sequence[Member], signals: Signals
) -> Output | None:
    require(
        arguments.index < len(members),
        f"--index={arguments.index} is past the sweep's {len(members)} members, 0 to {len(members) - 1}.",
    )
    with join(arguments.device) as group, explaining_torch_errors():
        sweep = Sweep(shared, members, group)
        request = group.from_rank_0(lambda: sweep.place(arguments.index, with_status=False).request)
        with launch(request, group) as opened, sharing_first_stage(opened) as end_turn:
            output = summary_of(train(opened, signals, after_stage=end_turn)[0], arguments.device)
    return output if group.is_rank_0 else None


def _flags(arguments: Namespace) -> list[str]:
    repeated = [
        f"--{name}={x}" for name in ("gin_file", "gin_bindings", "vary") for x in vars(arguments)[name]
    ]
    given = {name: vars(arguments)[name] for name in ("workdir", "data", "device")}
    return repeated + [f"--{name}={value}" for name, value in given.items() if value]


def _warn_of_crowded_cores(at_once: int, members: Sequence[Placed], device: torch.device) -> None:
    cores = torch.get_num_threads()
    if at_once > 1 and device.type == "cpu" and not any(each.threads for each in members):
        log.warning(
            f"Each of the {at_once} runs at a time takes {cores} thread(s), as it would on its own. To "
            "divide the cores among them, bind THREADS in a new sweep: it changes the bits."
        )


def _listed(members: Sequence[Placed], failures: dict[int, Failure]) -> Output:
    def status(member: Placed) -> str:
        begun = "unfinished" if member.folder.has_trained() else "not started"
        return "failed" if member.error else "finished" if member.is_finished else begun

    runs = [_fields(each, status(each), failures) for each in members]
    rows = [[str(each.index), each.folder.path.name, status(each)] for each in members]
    return Output({"runs": runs}, "\n".join([plain_table(["index", "run", "status"], rows), *_causes(runs)]))


def _concluded(shared: Request, members: Sequence[Placed], failures: dict[int, Failure]) -> Output:
    runs = [_fields(each, "failed" if each.index in failures else "finished", failures) for each in members]
    finished = [each.folder.path for each in members if each.index not in failures]
    # A member that has failed is in the table too, which would otherwise show only the seeds that survived.
    begun = list(dict.fromkeys(each.folder.path for each in members if each.folder.is_run()))
    # A finished run whose launch was refused answers another question.
    begun = [path for path in begun if path in finished or not RunFolder(path).is_finished()]
    root, summary = shared.folder().path, summarize(compare(begun, are_members=True)) if finished else None
    lines = [as_text(summary)] if summary else []
    lines += [*_causes(runs), f"{len(finished)} of {len(members)} runs are finished."]
    lines += [f"For a page: purestep report {shlex.quote(str(root))}"] * bool(finished)
    fields = {"workdir": str(root), "finished": not failures, "runs": runs}
    is_mistake = not finished and all(each.status == 2 for each in failures.values())
    return Output(
        fields | {"summary": summary and summary.as_json()}, "\n".join(lines), bool(failures) + is_mistake
    )


def _fields(member: Placed, status: str, failures: dict[int, Failure]) -> dict[str, object]:
    error = failures[member.index].message if member.index in failures else None
    return {"index": member.index, "workdir": str(member.folder.path), "status": status, "error": error}


def _causes(runs: Sequence[dict[str, object]]) -> list[str]:
    return [f"{each['workdir']} failed: {each['error']}" for each in runs if each["status"] == "failed"]
