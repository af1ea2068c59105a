"""Writes a checkpoint as a model folder."""

import shlex
from argparse import Namespace

from purestep.cli.output import Output
from purestep.inference.export_writer import export
from purestep.inference.load import open_checkpoint
from purestep.runtime.process_group import alone


def run(arguments: Namespace) -> Output:
    out = arguments.out.expanduser()
    source = open_checkpoint(
        arguments.run, alone(arguments.device), arguments.stage, arguments.step,
        arguments.gin_bindings, arguments.trust_code,
    )  # fmt: skip
    description = export(source, out, arguments.merge, arguments.trained_on)
    text = (
        f"Exported step {description['step']} of stage {description['stage']} to {out}. "
        f"{shlex.quote(str(out / 'README.md'))} says how to use it."
    )
    if description["untrained"]:
        text += " These are the weights from before that stage trained."
    return Output({"export": str(out), **description}, text)
