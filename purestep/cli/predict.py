"""Runs a checkpoint on new inputs."""

from argparse import Namespace

from purestep.cli.output import Output
from purestep.driver.inference import load_checkpoint
from purestep.driver.run import open_run
from purestep.tasks.interface import Query


def run(arguments: Namespace) -> Output:
    opened = open_run(arguments.run, bindings=arguments.gin_bindings)
    records = load_checkpoint(opened, arguments.stage, arguments.step).predict(
        Query(arguments.inputs, arguments.text, arguments.count)
    )
    return Output(
        {"predictions": records}, "\n".join("\t".join(map(str, record.values())) for record in records)
    )
