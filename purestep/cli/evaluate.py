"""Scores a checkpoint."""

from argparse import Namespace
from dataclasses import asdict

from purestep.cli.output import Output, score_lines
from purestep.driver.group import join
from purestep.driver.inference import score_checkpoint
from purestep.driver.run import open_run


def run(arguments: Namespace) -> Output | None:
    with join() as group:
        opened = open_run(arguments.run, arguments.data, group, arguments.gin_bindings)
        is_variant = bool(arguments.gin_bindings) or opened.info.data != opened.folder.info().data
        variant = repr((opened.info.data, arguments.gin_bindings)) if is_variant else None
        result = score_checkpoint(
            opened, arguments.stage, arguments.step, arguments.split, arguments.out, variant
        )
    heading = f"Stage {result.stage}, step {result.step}, on {result.examples} {result.split} examples:"
    text = f"{heading}\n{score_lines(result.scores)}\nThe predictions lie in {result.predictions}"
    return Output(asdict(result), text) if group.is_lead else None
