"""Compares the records of two runs. It computes nothing, and needs no data."""

from dataclasses import dataclass, field
from itertools import dropwhile, zip_longest

from purestep.store import definition
from purestep.store.checkpoints import Checkpoints
from purestep.store.definition import Definition
from purestep.store.fingerprints import compare, has_same_state, states_differ
from purestep.store.logs import lines_of
from purestep.store.run_folder import FINGERPRINTS, RunFolder

_NO_CHECKSUMS = "one of the runs has no checksums of its states"


@dataclass(frozen=True)
class Divergence:
    """`leaves` are those that differ at `leaves_step`, the first checkpoint from there on that both have.

    A step is a function of a state and a batch, so the `cause` is the "state", the "batch" or the "code".
    It is None if one run merely has more steps.
    """

    stage: str
    step: int
    detail: str
    leaves_step: int | None = None
    leaves: list[str] = field(default_factory=list)
    cause: str | None = None


@dataclass(frozen=True)
class Difference:
    identical: bool
    config: dict[str, tuple[str, str]]
    data: list[str]
    environment: list[str]
    first: Divergence | None
    code: list[str]
    stages: list[str] = field(default_factory=list)  # those that both have, whose steps were compared


def diff(a: RunFolder, b: RunFolder) -> Difference:
    """Identical runs may differ in their code and environment, and in settings that may change on resume."""
    changes = definition.compare(Definition.read(a), Definition.read(b))
    common = [stage for stage in a.info().stages if stage in b.info().stages]
    first = next(filter(None, (_divergence(a, b, stage) for stage in common)), None)
    settings = dict(sorted((changes.settings | changes.opaque | changes.mutable).items()))
    data = [*changes.data.values(), *changes.files]
    is_identical = not changes.settings and not data and first is None
    return Difference(is_identical, settings, data, changes.environment, first, changes.code, common)


def _divergence(a: RunFolder, b: RunFolder, stage: str) -> Divergence | None:
    digests_a, digests_b = (
        {
            each.step: each.digests()
            for each in Checkpoints(run, stage).manifests(warn=True)
            if not each.evaluation_due
        }
        for run in (a, b)
    )
    leaves_step, leaves = None, []
    for step in sorted(digests_a.keys() & digests_b.keys()):
        own, other = digests_a[step], digests_b[step]
        if leaves := [name for name in {**own, **other} if own.get(name) != other.get(name)]:
            leaves_step = step
            break

    start = max(min(digests, default=0) for digests in (digests_a, digests_b))  # A fork starts late.
    logs = (
        dropwhile(lambda line: line["step"] <= start, lines_of(run.path, FINGERPRINTS, stage))
        for run in (a, b)
    )

    def after(step: int, is_exact: bool = True) -> Divergence:
        """For states that differ once that step is over."""
        if step == start:
            return Divergence(stage, step, "they start from different states", leaves_step, leaves, "state")
        detail = "it leaves different states" + f", or an earlier step did ({_NO_CHECKSUMS})" * (not is_exact)
        return Divergence(stage, step, detail, leaves_step, leaves, "code")

    same = {step for step in digests_a if digests_a[step] == digests_b.get(step)}  # after these, states agree
    for line_a, line_b in zip_longest(*logs):
        step = (line_a or line_b)["step"]
        if leaves_step is not None and leaves_step < step:
            break
        if line_a is None or line_b is None:
            return Divergence(stage, step, f"only {(b if line_a is None else a).path} has this step")
        if has_same_state(line_a, line_b):
            same.add(step - 1)
        elif step - 1 not in same and states_differ(line_a, line_b):
            return after(step - 1)
        if difference := compare(line_a, line_b):
            kind, detail = difference
            if kind == "computation" and step - 1 not in same and line_a.get("loss") != line_b.get("loss"):
                # A loss tells of the weights that the step before has left.
                detail = f"at the next step, {detail}. Or else only that step differs ({_NO_CHECKSUMS})"
                return Divergence(stage, step - 1, detail, leaves_step, leaves, "code")
            return Divergence(stage, step, detail, leaves_step, leaves, "batch" if kind == "data" else "code")
    return None if leaves_step is None else after(leaves_step, is_exact=leaves_step - 1 in same)
