"""`purestep predict` runs an export or a checkpoint on new inputs."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from purestep.cli import flags
from purestep.cli.output import Output


def add_flags(parser: ArgumentParser) -> None:
    """Adds the command's flags to `parser`."""
    flags.add_checkpoint(parser, run_help="a run folder or an export")
    parser.add_argument(
        "inputs",
        type=Path,
        nargs="*",
        metavar="PATH",
        help="images, folders or files of conversations; for a GAN, where to draw",
    )
    parser.add_argument(
        "--text", action="append", default=[], help="a question, a meme's words or a class; repeatable"
    )
    parser.add_argument(
        "--count", type=flags.parse_count, metavar="N", help="how many samples a GAN draws (default: 25)"
    )
    flags.add_bindings(parser)
    flags.add_device(parser)
    flags.add_trust_code(parser)
    flags.add_json(parser)


def run(arguments: Namespace) -> Output:
    """Predicts for the inputs that `arguments` name. The status is 2 if one of them was skipped."""
    from purestep.inference.open_model import open_model
    from purestep.runtime.environment import explain_torch_errors
    from purestep.runtime.process_group import single_process_group
    from purestep.task import Query

    with explain_torch_errors():
        trained = open_model(
            arguments.run.expanduser(),
            single_process_group(arguments.device),
            arguments.stage,
            arguments.step,
            arguments.gin_bindings,
            arguments.trust_code,
        )
        records = trained.predict(Query(arguments.inputs, arguments.text, arguments.count))
    lines = ["\t".join(map(_format_cell, record.values())) for record in records]
    skipped = [{"path": path, "error": cause} for path, cause in records.skipped.items()]
    fields = {"predictions": records, "skipped": skipped, "idle_bindings": records.idle_bindings}
    return Output(fields, "\n".join(lines), status=2 if skipped else 0)


def _format_cell(value: object) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
