"""Finds where two runs part, from their records alone. It computes no step, and needs no data."""

from dataclasses import dataclass, field
from itertools import dropwhile, zip_longest

from purestep.store import fingerprints
from purestep.store.checkpoints import Checkpoints
from purestep.store.definition import Definition, compare_definitions
from purestep.store.logs import lines_of
from purestep.store.run_folder import FINGERPRINTS, RunFolder

_NO_CHECKSUMS = "one of the runs has no checksums of its states"

_DigestsByStep = dict[int, dict[str, str]]  # for each checkpoint, a digest of each leaf of the state


@dataclass(frozen=True)
class Divergence:
    """The first step at which two runs differ.

    Attributes:
        stage: the stage's name.
        step: the step.
        detail: what differs there, in words.
        leaves_step: the first step from there on of which both runs have a checkpoint.
        leaves: the leaves of the state that differ at `leaves_step`.
        cause: "state", "batch" or "code", since a step is a function of a state and a batch. It is None if
            one run merely has more steps.
    """

    stage: str
    step: int
    detail: str
    leaves_step: int | None = None
    leaves: list[str] = field(default_factory=list)
    cause: str | None = None


@dataclass(frozen=True)
class RunDiff:
    """How two runs differ. These are the fields of `purestep diff --json`.

    Attributes:
        identical: whether the settings, the data and every step are the same. The code, the environment and
            the settings that may change on resume may still differ.
        config: both values of each setting that differs.
        data: a phrase for each example or file that differs.
        environment: a phrase for each difference in the machine or the libraries.
        first: the first step that differs, if one does.
        code: a phrase for each of the user's modules that differs.
        stages: the stages that both runs have, whose steps were compared.
    """

    identical: bool
    config: dict[str, tuple[str, str]]
    data: list[str]
    environment: list[str]
    first: Divergence | None
    code: list[str]
    stages: list[str]


def diff_runs(a: RunFolder, b: RunFolder) -> RunDiff:
    """Returns how the run `b` differs from the run `a`, in its definition and in its recorded steps."""
    changes = compare_definitions(Definition.read(a), Definition.read(b))
    common_stages = [stage for stage in a.info().stages if stage in b.info().stages]
    first = None
    for stage in common_stages:
        first = _find_divergence(a, b, stage)
        if first:
            break
    settings = dict(sorted((changes.settings | changes.opaque | changes.mutable).items()))
    data = [*changes.data.values(), *changes.files]
    is_identical = not changes.settings and not data and first is None
    return RunDiff(is_identical, settings, data, changes.environment, first, changes.code, common_stages)


def _find_divergence(a: RunFolder, b: RunFolder, stage: str) -> Divergence | None:
    """Walks both runs' fingerprints, which tell the step. Their checkpoints tell the leaves."""
    digests_a, digests_b = _read_leaf_digests(a, stage), _read_leaf_digests(b, stage)
    leaves_step, leaves = _find_other_leaves(digests_a, digests_b)
    start = max(min(digests_a, default=0), min(digests_b, default=0))  # A fork starts late.

    def make_divergence(step: int, detail: str, cause: str) -> Divergence:
        return Divergence(stage, step, detail, leaves_step, leaves, cause)

    def blame_state_after(step: int, is_exact: bool = True) -> Divergence:
        if step == start:
            return make_divergence(step, "they start from different states", "state")
        detail = "it leaves different states"
        if not is_exact:
            detail += f", or an earlier step did ({_NO_CHECKSUMS})"
        return make_divergence(step, detail, "code")

    # After each of these steps, the runs' states are known to be equal.
    equal_after = {step for step in digests_a if digests_a[step] == digests_b.get(step)}
    lines_a = dropwhile(lambda line: line["step"] <= start, lines_of(a.path, FINGERPRINTS, stage))
    lines_b = dropwhile(lambda line: line["step"] <= start, lines_of(b.path, FINGERPRINTS, stage))
    for line_a, line_b in zip_longest(lines_a, lines_b):
        step = (line_a or line_b)["step"]
        if leaves_step is not None and leaves_step < step:
            break
        if line_a is None or line_b is None:
            longer_run = b if line_a is None else a
            return Divergence(stage, step, f"only {longer_run.path} has this step")
        if fingerprints.has_same_state(line_a, line_b):
            equal_after.add(step - 1)
        elif step - 1 not in equal_after and fingerprints.states_differ(line_a, line_b):
            return blame_state_after(step - 1)
        difference = fingerprints.compare_fingerprints(line_a, line_b)
        if difference:
            kind, detail = difference
            has_other_loss = line_a.get("loss") != line_b.get("loss")
            if kind == "computation" and step - 1 not in equal_after and has_other_loss:
                # A loss tells of the weights that the step before has left.
                detail = f"at the next step, {detail}. Or else only that step differs ({_NO_CHECKSUMS})"
                return make_divergence(step - 1, detail, "code")
            return make_divergence(step, detail, "batch" if kind == "data" else "code")
    if leaves_step is None:
        return None
    return blame_state_after(leaves_step, is_exact=leaves_step - 1 in equal_after)


def _read_leaf_digests(run: RunFolder, stage: str) -> _DigestsByStep:
    """Reads the checkpoints' digests, but not of one that still lacks its evaluation's feedback."""
    manifests = Checkpoints(run, stage).manifests(warn=True)
    return {manifest.step: manifest.digests() for manifest in manifests if not manifest.evaluation_due}


def _find_other_leaves(digests_a: _DigestsByStep, digests_b: _DigestsByStep) -> tuple[int | None, list[str]]:
    """Returns the first step at which both runs have a checkpoint and those differ, and in which leaves."""
    for step in sorted(digests_a.keys() & digests_b.keys()):
        a, b = digests_a[step], digests_b[step]
        leaves = [name for name in a | b if a.get(name) != b.get(name)]
        if leaves:
            return step, leaves
    return None, []
