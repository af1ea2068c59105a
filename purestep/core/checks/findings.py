"""What a step learns about a loss by checking it, and what the driver adds to those checks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from purestep.core.trees import Tree

# Some examples as one batch, and the same examples in parts, each part with its number of examples.
Probe = tuple[Tree, list[tuple[Tree, int]]]


@dataclass
class Findings:
    """What a step has found at its first call. A run stores it, so that a resume and a replay choose alike.

    Attributes:
        backward: how the step differentiates, "autograd" or "func". It is None until the checks have passed.
        written: the names of the weights and buffers that the forward pass writes.
        unreached: the names of the parameters that got no gradient.
        is_whole_batch: whether the loss returns a `WholeBatch`.
        has_fixed_terms: False if a scalar loss has more terms in a larger batch.
        readings: for the signature of a scalar's terms, how each term is combined over shards. See
            `term_combination.py`.
    """

    backward: str | None = None
    written: list[str] = field(default_factory=list)
    unreached: list[str] = field(default_factory=list)
    is_whole_batch: bool = False
    has_fixed_terms: bool = True
    readings: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Checks:
    """What the checks of one step function get from outside.

    Attributes:
        findings: those of an earlier launch, or empty ones for the step to fill in.
        probes: `probes(step)` yields that step's first two shards, joined and apart, if it can build them.
        must_repeat: whether to refuse a loss that gives another result for the same state and batch.
    """

    findings: Findings = field(default_factory=Findings)
    probes: Callable[[int], Iterator[Probe]] = lambda step: iter(())
    must_repeat: bool = True


@dataclass
class StageFindings:
    """All that a run stores of one stage's checks.

    Attributes:
        steps: the findings of each step function that the stage's task builds.
        validation: the readings by signature, for each validation score.
        backward: how a stage that doesn't set it differentiates. None leaves the choice to the step.
        known_weights: digests of models that a resume has found to hold a checkpoint, which may have been
            deleted since.
    """

    steps: dict[str, Findings] = field(default_factory=dict)
    validation: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    backward: str | None = None
    known_weights: list[str] = field(default_factory=list)

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "StageFindings":
        """Returns the findings whose stored `fields` these are."""
        return StageFindings(
            steps={name: Findings(**step) for name, step in fields.get("steps", {}).items()},
            validation=fields.get("validation", {}),
            backward=fields.get("backward"),
            known_weights=fields.get("known_weights", []),
        )


@dataclass
class StageChecks:
    """The origin of the `Checks` for each step function that a stage's task builds.

    Attributes:
        findings: what the run stores for the stage.
        must_repeat: as in `Checks`.
        probes: as in `Checks`. The driver sets it once the task has batches.
        joins_shards: while this is set, a shard also gets the examples of the next one.
        name: with a number, it is the key of a step function's findings.
        steps_built: the number of step functions that have got their checks.
    """

    findings: StageFindings = field(default_factory=StageFindings)
    must_repeat: bool = True
    probes: Callable[[int], Iterator[Probe]] = lambda step: iter(())
    joins_shards: bool = False
    name: str = "step"
    steps_built: int = 0

    def for_next_step(self) -> Checks:
        """Returns the checks for one more step function, with its stored findings if there are any."""
        self.steps_built += 1
        findings = self.findings.steps.setdefault(f"{self.name} {self.steps_built}", Findings())
        # The lambda looks `probes` up at each call, since the driver sets it later.
        return Checks(findings, lambda step: self.probes(step), self.must_repeat)
