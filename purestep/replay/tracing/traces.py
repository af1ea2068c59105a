"""A step's trace as a file, and how two traces differ."""

import re
from dataclasses import dataclass
from pathlib import Path

from purestep.replay.tracing.culprit import Culprit, find_first_difference
from purestep.replay.tracing.operators import Operator
from purestep.utils.errors import UserError, join_some, require
from purestep.utils.files import read_json
from purestep.utils.writing import json_bytes

FORMAT_VERSION = 1
START_OF_A_TRACE = re.compile(rb'\{"purestep_trace": ')


@dataclass(frozen=True)
class Trace:
    """What `purestep replay --trace` writes about one step.

    Attributes:
        stage: the stage's name.
        step: the step.
        environment: the machine and the libraries' versions.
        batch: the batch's checksum, as in fingerprints.jsonl.
        before: a checksum of each leaf of the state before the step.
        after: the same after the step.
        operators: every operator that the step has run.
    """

    stage: str
    step: int
    environment: dict[str, str]
    batch: str
    before: dict[str, str]
    after: dict[str, str]
    operators: list[Operator]

    def as_bytes(self) -> bytes:
        """Returns the content of the trace's file."""
        return json_bytes({"purestep_trace": FORMAT_VERSION, **vars(self)}, indent=None)

    @staticmethod
    def read(file: Path) -> "Trace":
        """Reads the trace in `file`, and raises a `UserError` if that holds none."""
        fields = read_json(file)
        version = fields.pop("purestep_trace", None) if isinstance(fields, dict) else None
        require(
            type(version) is int, f"{file} is not a trace. Write one with purestep replay RUN --trace=FILE."
        )
        require(
            version == FORMAT_VERSION, f"{file} has format version {version}. Upgrade purestep to read it."
        )
        try:
            fields["operators"] = [Operator(*values) for values in fields["operators"]]
            return Trace(**fields)
        except (KeyError, TypeError) as error:
            raise UserError(f"The trace {file} is corrupt: {error}.") from None


@dataclass(frozen=True)
class TraceDifference:
    """How two traces of one step differ.

    Attributes:
        cause: what differed first: the "state", the "batch" or the "code". None if nothing does.
        text: the same in words.
        operator: the operator at which the code parts, if one was found.
    """

    cause: str | None
    text: str
    operator: Culprit | None = None


def compare_traces(a: Trace, b: Trace) -> TraceDifference:
    """Returns what differs first between the traces `a` and `b`, which must be of the same step."""
    require(
        (a.stage, a.step) == (b.stage, b.step),
        f"The traces are of step {a.step} of {a.stage} and of step {b.step} of {b.stage}. Trace one step.",
    )
    leaves = _list_other_leaves(a.before, b.before)
    if leaves:
        return TraceDifference(
            "state",
            f"The states differ before the step, in {join_some(leaves, 8)}. Trace the first step that replay "
            "or diff names.",
        )
    if a.batch != b.batch:
        return TraceDifference("batch", "The batches differ, so the cause lies in the data or its loading.")

    culprit = find_first_difference(a.operators, b.operators)
    leaves = _list_other_leaves(a.after, b.after)
    if culprit and leaves:
        text = f"{culprit.text}\nLeaves that differ after it: {join_some(leaves, 8)}."
        return TraceDifference("code", text, culprit)
    if culprit and culprit.kind == "outputs":
        return TraceDifference("code", f"{culprit.text}\nThe new states are equal.", culprit)
    if leaves:
        return TraceDifference("code", f"No operator differs, but these leaves do: {join_some(leaves, 8)}.")
    how = "by other operators" if culprit else f"in each of its {len(a.operators):,} operators"
    return TraceDifference(None, f"Identical: step {a.step} of {a.stage} gives the same bits {how}.")


def _list_other_leaves(ours: dict[str, str], theirs: dict[str, str]) -> list[str]:
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
