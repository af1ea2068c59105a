"""Scores a checkpoint."""

from argparse import Namespace
from dataclasses import asdict

from purestep.cli.output import Output, score_lines
from purestep.inference.checkpoint_scores import score_checkpoint
from purestep.inference.load import open_checkpoint
from purestep.runtime.environment import explaining_torch_errors
from purestep.runtime.process_group import join
from purestep.utils.errors import some


def run(arguments: Namespace) -> Output | None:
    with join(arguments.device) as group, explaining_torch_errors():
        source = open_checkpoint(
            arguments.run, group, arguments.stage, arguments.step,
            arguments.gin_bindings, arguments.trust_code, arguments.data,
        )  # fmt: skip
        result = score_checkpoint(source, arguments.split, arguments.out and arguments.out.expanduser())
    heading = f"Stage {result.stage}, step {result.step}, split {result.split}, {result.examples} examples:"
    lines = [heading, score_lines(result.scores)]
    if result.changes:
        lines.append(f"These are not the run's own scores: {some(result.changes)}.")
    lines += [f"These scores are {result.not_held_out['note']}."] if result.not_held_out else []
    lines += [f"The predictions lie in {result.predictions}"] if result.predictions else []
    return Output(asdict(result), "\n".join(lines)) if group.is_rank_0 else None
