"""Writes a checkpoint as a model folder."""

import shlex
from argparse import Namespace

from purestep.cli.output import Output
from purestep.driver.run import open_run
from purestep.inference.exports import export
from purestep.inference.trained import load_checkpoint
from purestep.runtime.process_group import alone


def run(arguments: Namespace) -> Output:
    out = arguments.out.expanduser()
    opened = open_run(
        arguments.run, group=alone(arguments.device), bindings=getattr(arguments, "gin_bindings", ())
    )
    description = export(load_checkpoint(opened, arguments.stage, arguments.step), out, arguments.merge)
    text = (
        f"Exported step {description['step']} of stage {description['stage']} to {out}. "
        f"{shlex.quote(str(out / 'README.md'))} says how to use it."
    )
    return Output({"export": str(out), **description}, text)
