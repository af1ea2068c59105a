"""Runs a checkpoint on new inputs."""

from argparse import Namespace

from purestep.cli.output import Output
from purestep.driver.inference import predict
from purestep.driver.run import open_run


def run(arguments: Namespace) -> Output:
    opened = open_run(arguments.run, bindings=arguments.gin_bindings)
    records = predict(opened, arguments.stage, arguments.step, arguments.inputs)
    return Output(
        {"predictions": records}, "\n".join("\t".join(map(str, record.values())) for record in records)
    )
