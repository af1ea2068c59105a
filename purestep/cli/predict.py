"""Runs an export or a checkpoint on new inputs."""

from argparse import Namespace

from purestep.cli.output import Output
from purestep.inference.load import open_model
from purestep.runtime.environment import explaining_torch_errors
from purestep.runtime.process_group import alone
from purestep.tasks.interface import Query


@explaining_torch_errors()
def run(arguments: Namespace) -> Output:
    model = open_model(
        arguments.run.expanduser(),
        alone(arguments.device),
        arguments.stage,
        arguments.step,
        arguments.gin_bindings,
        arguments.trust_code,
    )
    records = model.predict(Query(arguments.inputs, arguments.text, arguments.count))
    rows = (
        (", ".join(map(str, x)) if isinstance(x, list) else str(x) for x in record.values())
        for record in records
    )
    skipped = [{"path": path, "error": cause} for path, cause in records.skipped.items()]
    fields = {"predictions": records, "skipped": skipped, "idle_bindings": records.idle_bindings}
    return Output(fields, "\n".join("\t".join(row) for row in rows), status=2 if skipped else 0)
