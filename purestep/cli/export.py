"""`purestep export` writes a checkpoint as a model folder."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from purestep.cli import flags
from purestep.cli.output import Output


def add_flags(parser: ArgumentParser) -> None:
    """Adds the command's flags to `parser`."""
    flags.add_checkpoint(parser)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument(
        "--merge", action="store_true", help="add a pretrained model's LoRA adapter into its weights"
    )
    parser.add_argument("--trained_on", action="store_true", help="include a digest of each training image")
    flags.add_bindings(parser)
    flags.add_device(parser)
    flags.add_trust_code(parser)
    flags.add_json(parser)


def run(arguments: Namespace) -> Output | None:
    """Exports the checkpoint that `arguments` name. Of several processes, rank 0 does that alone."""
    from purestep.inference.export_writer import write_export
    from purestep.inference.open_model import open_checkpoint
    from purestep.runtime.process_group import join_processes, single_process_group

    out = arguments.out.expanduser()
    with join_processes("cpu") as group:
        if not group.is_rank_0:
            return None
    trained = open_checkpoint(
        arguments.run,
        single_process_group(arguments.device),
        arguments.stage,
        arguments.step,
        arguments.gin_bindings,
        arguments.trust_code,
        only_exports=True,
    )
    description = write_export(trained, out, arguments.merge, arguments.trained_on)
    text = (
        f"Exported step {description['step']} of stage {description['stage']} to {out}. "
        f"{shlex.quote(str(out / 'README.md'))} says how to use it."
    )
    if description["untrained"]:
        text += " These are the weights from before that stage trained."
    return Output({"export": str(out), **description}, text)
