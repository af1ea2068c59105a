"""Compares the records of two runs. It computes nothing, and needs no data."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import dropwhile, zip_longest

from purestep.config import config
from purestep.runtime import environment
from purestep.store.checkpoints import Checkpoints
from purestep.store.fingerprints import compare, has_same_state, states_differ
from purestep.store.logs import lines_of
from purestep.store.provenance import Provenance, changed_code
from purestep.store.run_folder import FINGERPRINTS, RunFolder
from purestep.store.sources import changed_sources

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
    info_a, info_b = a.info(), b.info()
    settings = config.differences(a.settings(), b.settings())
    code, (made_a, made_b) = [], map(Provenance.read, (a, b))
    if made_a and made_b:
        settings = config.effective_differences(settings, made_a.effective, made_b.effective)
        code = list(
            dict.fromkeys(x for one in made_a.code for other in made_b.code for x in changed_code(one, other))
        )
    data = list(changed_sources(a.sources(), b.sources()).values())
    common = [stage for stage in info_a.stages if stage in info_b.stages]
    first = next(filter(None, (_divergence(a, b, stage) for stage in common)), None)
    same_settings = settings.keys() <= mutable_settings(a, settings) | mutable_settings(b, settings)
    environments = environment.changes(info_a.environments[-1], info_b.environments[-1])
    is_identical = same_settings and not data and first is None
    return Difference(is_identical, settings, data, environments, first, code, common)


def mutable_settings(run: RunFolder, names: Iterable[str]) -> set[str]:
    """Those that leave the bits alone. It imports no module that the folder names."""
    stored = Provenance.read(run)
    built_in = {name for name in names if config.is_mutable_on_resume(name, ["purestep.tasks.catalogue"])}
    return built_in | set(stored.mutable if stored else ())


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
