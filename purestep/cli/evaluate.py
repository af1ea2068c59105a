"""`purestep evaluate` scores a checkpoint, and writes its predictions."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from purestep.cli import flags
from purestep.cli.data_flags import add_data_flags
from purestep.cli.output import Output
from purestep.utils.errors import join_some


def add_flags(parser: ArgumentParser) -> None:
    """Adds the command's flags to `parser`."""
    flags.add_checkpoint(parser)
    parser.add_argument(
        "--split",
        choices=("train", "val", "test", "all"),
        help="default: all of other --data; else test, or val",
    )
    parser.add_argument("--data", type=Path, metavar="PATH", help="other data than the run's")
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="for the predictions (default: in the run folder)"
    )
    flags.add_bindings(parser)
    flags.add_device(parser)
    flags.add_trust_code(parser)
    flags.add_json(parser)
    add_data_flags(parser)


def run(arguments: Namespace) -> Output | None:
    """Scores the checkpoint that `arguments` name. Only rank 0 returns the result."""
    from purestep.inference.checkpoint_scores import score_checkpoint
    from purestep.inference.open_model import open_checkpoint
    from purestep.runtime.environment import explain_torch_errors
    from purestep.runtime.process_group import join_processes

    out = arguments.out.expanduser() if arguments.out else None
    with join_processes(arguments.device) as group, explain_torch_errors():
        trained = open_checkpoint(
            arguments.run,
            group,
            arguments.stage,
            arguments.step,
            arguments.gin_bindings,
            arguments.trust_code,
            arguments.data,
        )
        result = score_checkpoint(trained, arguments.split, out)
    if not group.is_rank_0:
        return None
    lines = [
        f"Stage {result.stage}, step {result.step}, split {result.split}, {result.examples} examples:",
        _format_scores(result.scores),
    ]
    if result.changes:
        lines.append(f"These are not the run's own scores: {join_some(result.changes)}.")
    if result.not_held_out:
        lines.append(f"These scores are {result.not_held_out['note']}.")
    if result.predictions:
        lines.append(f"The predictions lie in {result.predictions}")
    return Output(asdict(result), "\n".join(lines))


def _format_scores(scores: Mapping[str, float]) -> str:
    if not scores:
        return "No labels, no scores."
    width = 2 + max(map(len, scores))
    return "\n".join(f"{name:{width}}{value:.6f}" for name, value in scores.items())
