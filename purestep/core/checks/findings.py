"""What a step learns about a loss by checking it, and what the driver adds to those checks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from purestep.core.trees import Tree

# Examples in one piece, and the same examples in parts, each with its number of examples.
Probe = tuple[Tree, list[tuple[Tree, int]]]


@dataclass
class Findings:
    """A step fills this in at its first call. A run stores it, so that a resume and a replay choose alike."""

    backward: str | None = None  # how the step differentiates. It is None until the checks have passed.
    written: list[str] = field(default_factory=list)  # the weights and buffers that the forward pass writes
    unreached: list[str] = field(default_factory=list)  # the parameters that got no gradient
    is_whole_batch: bool = False  # whether the loss returns a `WholeBatch`
    has_fixed_terms: bool = True  # False if a scalar has more terms in a larger batch
    # For the signature of a scalar's terms, how each is combined over shards. See `splitting.py`.
    readings: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Checks:
    """`probes(step)` yields the first two shards of that step, joined and apart, if it can build them."""

    findings: Findings = field(default_factory=Findings)
    probes: Callable[[int], Iterator[Probe]] = lambda step: iter(())
    must_repeat: bool = True


@dataclass
class StageFindings:
    """All that a run stores of one stage's checks."""

    steps: dict[str, Findings] = field(default_factory=dict)  # one for each step that its task builds
    validation: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # the readings, by score
    backward: str | None = None  # for a stage that doesn't set it. None leaves the choice to the step.
    # Digests of models that a resume has found to hold a checkpoint, which may have been deleted since.
    known_weights: list[str] = field(default_factory=list)

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "StageFindings":
        steps = {name: Findings(**step) for name, step in fields.get("steps", {}).items()}
        return StageFindings(
            steps, fields.get("validation", {}), fields.get("backward"), fields.get("known_weights", [])
        )


@dataclass
class StageChecks:
    """Hands each step that a task builds its `Checks`. The driver sets `probes` once the task has batches."""

    findings: StageFindings = field(default_factory=StageFindings)
    must_repeat: bool = True
    probes: Callable[[int], Iterator[Probe]] = lambda step: iter(())
    joins_shards: bool = False  # While this is set, a shard also gets the examples of the next.
    name: str = "step"  # With a number, it tells the steps' findings apart.
    steps_built: int = 0

    def for_next_step(self) -> Checks:
        self.steps_built += 1
        findings = self.findings.steps.setdefault(f"{self.name} {self.steps_built}", Findings())
        return Checks(findings, lambda step: self.probes(step), self.must_repeat)
