"""`purestep evaluate` scores a checkpoint, an export or an untuned model, and writes its predictions."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from purestep.cli import flags
from purestep.cli.data_flags import add_data_flags
from purestep.cli.output import Output
from purestep.cli.scoring_flags import add_scoring_flags, make_scoring_bindings
from purestep.utils.errors import join_some, require


def add_flags(parser: ArgumentParser) -> None:
    """Adds the command's flags to `parser`."""
    flags.add_checkpoint(parser, "a run folder or an export", needs_run=False)
    parser.add_argument("--model", metavar="NAME", help="an untuned Hugging Face model, in place of a run")
    parser.add_argument(
        "--split",
        choices=("train", "val", "test", "all"),
        help="default: all of other --data; else test, or val",
    )
    parser.add_argument("--data", type=Path, metavar="PATH", help="other data than the run's")
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="for the predictions (default: in the run folder, if any)"
    )
    flags.add_bindings(parser)
    flags.add_device(parser)
    flags.add_trust_code(parser)
    flags.add_json(parser)
    add_scoring_flags(parser)
    add_data_flags(parser)


def run(arguments: Namespace) -> Output | None:
    """Scores the model that `arguments` name. Only rank 0 returns the result."""
    from purestep.inference.checkpoint_scores import score_checkpoint
    from purestep.inference.model_scores import open_untuned, score_model
    from purestep.inference.open_model import open_model
    from purestep.runtime.environment import explain_torch_errors
    from purestep.runtime.process_group import join_processes

    require(bool(arguments.run) != bool(arguments.model), "Give either a run or an export, or --model=NAME.")
    out = arguments.out.expanduser() if arguments.out else None
    bindings = [*make_scoring_bindings(arguments), *arguments.gin_bindings]
    with join_processes(arguments.device) as group, explain_torch_errors():
        if arguments.model:
            require(arguments.stage is None and arguments.step is None, "--stage and --step are for a run.")
            with open_untuned(arguments.model, group, bindings) as untuned:
                result = score_model(untuned, arguments.data, arguments.split, out, is_export=False)
        else:
            trained = open_model(
                arguments.run,
                group,
                arguments.stage,
                arguments.step,
                bindings,
                arguments.trust_code,
                arguments.data,
            )
            if trained.run.folder.is_run():
                result = score_checkpoint(trained, arguments.split, out)
            else:
                result = score_model(trained, arguments.data, arguments.split, out, is_export=True)
    if not group.is_rank_0:
        return None
    lines = [
        f"Stage {result.stage}, step {result.step}, split {result.split}, {result.examples} examples:",
        _format_scores(result.scores, result.intervals),
    ]
    if result.changes:
        lines.append(f"These are not the run's own scores: {join_some(result.changes)}.")
    if result.not_held_out:
        lines.append(f"These scores are {result.not_held_out['note']}.")
    if result.predictions:
        lines.append(f"The predictions lie in {result.predictions}")
    return Output(asdict(result), "\n".join(lines))


def _format_scores(scores: Mapping[str, float], intervals: Mapping[str, list[float]]) -> str:
    if not scores:
        return "No labels, no scores."
    width = 2 + max(map(len, scores))
    lines = []
    for name, value in scores.items():
        line = f"{name:{width}}{value:.6f}"
        if name in intervals:
            low, high = intervals[name]
            line += f"  95%: {low:.4f} to {high:.4f}"
        lines.append(line)
    return "\n".join(lines)
