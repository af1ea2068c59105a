"""A step's trace as a file, and how two of them differ."""

import re
from dataclasses import dataclass
from pathlib import Path

from purestep.replay.tracing.culprit import Culprit, first_difference
from purestep.replay.tracing.recorder import Operator
from purestep.utils.errors import UserError, require, some
from purestep.utils.files import read_json
from purestep.utils.writing import json_bytes

FORMAT_VERSION = 1
START_OF_A_TRACE = re.compile(rb'\{"purestep_trace": ')


@dataclass(frozen=True)
class Trace:
    stage: str
    step: int
    environment: dict[str, str]
    batch: str  # as in fingerprints.jsonl
    before: dict[str, str]  # a hash of each leaf of the state
    after: dict[str, str]
    operators: list[Operator]

    def as_bytes(self) -> bytes:
        return json_bytes({"purestep_trace": FORMAT_VERSION, **vars(self)}, indent=None)

    @staticmethod
    def read(file: Path) -> "Trace":
        fields = read_json(file)
        version = fields.pop("purestep_trace", None) if isinstance(fields, dict) else None
        require(
            type(version) is int, f"{file} is not a trace. Write one with purestep replay RUN --trace=FILE."
        )
        require(
            version == FORMAT_VERSION, f"{file} has format version {version}. Upgrade purestep to read it."
        )
        try:
            return Trace(**fields | {"operators": [Operator(*each) for each in fields["operators"]]})
        except (KeyError, TypeError) as error:
            raise UserError(f"The trace {file} is corrupt: {error}.") from None


@dataclass(frozen=True)
class TraceDifference:
    """`cause` is what differed first: the "state", the "batch" or the "code". None if nothing does."""

    cause: str | None
    text: str
    operator: Culprit | None = None


def compare_traces(a: Trace, b: Trace) -> TraceDifference:
    require(
        (a.stage, a.step) == (b.stage, b.step),
        f"The traces are of step {a.step} of {a.stage} and of step {b.step} of {b.stage}. Trace one step.",
    )
    if leaves := _differing(a.before, b.before):
        return TraceDifference(
            "state",
            f"The states differ before the step, in {some(leaves, 8)}. Trace the first step that replay or "
            "diff names.",
        )
    if a.batch != b.batch:
        return TraceDifference("batch", "The batches differ, so the cause lies in the data or its loading.")
    culprit, leaves = first_difference(a.operators, b.operators), _differing(a.after, b.after)
    if culprit and (leaves or culprit.kind == "outputs"):
        outcome = (
            f"Leaves that differ after it: {some(leaves, 8)}." if leaves else "The new states are equal."
        )
        return TraceDifference("code", f"{culprit.text}\n{outcome}", culprit)
    if leaves:
        return TraceDifference("code", f"No operator differs, but these leaves do: {some(leaves, 8)}.")
    how = "by other operators" if culprit else f"in each of its {len(a.operators):,} operators"
    return TraceDifference(None, f"Identical: step {a.step} of {a.stage} gives the same bits {how}.")


def _differing(ours: dict[str, str], theirs: dict[str, str]) -> list[str]:
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
