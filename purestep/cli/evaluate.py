"""Scores a checkpoint."""

from argparse import Namespace
from dataclasses import asdict

from purestep.cli.output import Output, score_lines
from purestep.driver.run import open_run
from purestep.inference.evaluating import score_checkpoint
from purestep.runtime.environment import explaining_torch_errors
from purestep.runtime.process_group import join


def run(arguments: Namespace) -> Output | None:
    with join(arguments.device) as group, explaining_torch_errors():
        opened = open_run(arguments.run, arguments.data, group, arguments.gin_bindings)
        is_variant = opened.info.data != opened.folder.info().data or arguments.gin_bindings
        variant = repr((opened.info.data, arguments.gin_bindings)) if is_variant else None
        out = arguments.out and arguments.out.expanduser()
        result = score_checkpoint(opened, arguments.stage, arguments.step, arguments.split, out, variant)
    heading = f"Stage {result.stage}, step {result.step}, split {result.split}, {result.examples} examples:"
    lines = [heading, score_lines(result.scores)]
    lines += [f"These scores are {result.not_held_out['note']}."] if result.not_held_out else []
    lines += [f"The predictions lie in {result.predictions}"] if result.predictions else []
    return Output(asdict(result), "\n".join(lines)) if group.is_rank_0 else None
