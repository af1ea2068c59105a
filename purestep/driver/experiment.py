"""The root of every gin file."""

from collections.abc import Sequence
from dataclasses import dataclass

from purestep.core.errors import UserError, require, require_whole
from purestep.core.schedules import in_steps
from purestep.tasks.interface import Stage


@dataclass(frozen=True)
class Experiment:
    """Stages that run one after another.

    `shards` and `threads` default to the process and thread counts of the first launch.
    An interval is a number of steps (an int) or a share of each stage (a float).
    """

    stages: Sequence[Stage]
    seed: int = 0
    shards: int | None = None
    threads: int | None = None
    deterministic: bool = True
    needs_data: bool = False
    workers: int = 0
    log_every: float = 50
    checkpoint_every: float = 0.25
    keep_checkpoints: int = 3

    # A run may change these when it resumes, since they leave the bits alone.
    HARMLESS = ("workers", "log_every", "checkpoint_every", "keep_checkpoints")

    def __post_init__(self) -> None:
        require(
            isinstance(self.stages, list | tuple) and {type(stage) for stage in self.stages} == {Stage},
            "Experiment.stages must be a list of stages, such as [@xe/Stage()].",
        )
        names = [stage.name for stage in self.stages]
        require(len(set(names)) == len(names), f"Each stage needs a name of its own, not {names}.")
        require_whole("SEED", self.seed, minimum=0)
        require_whole("SHARDS", 1 if self.shards is None else self.shards)
        require_whole("THREADS", 1 if self.threads is None else self.threads)
        require_whole("WORKERS", self.workers, minimum=0)
        require_whole("Experiment.keep_checkpoints", self.keep_checkpoints)
        _check_interval("LOG_EVERY", self.log_every)
        _check_interval("CHECKPOINT_EVERY", self.checkpoint_every)
        for place, stage in enumerate(self.stages):
            _check_interval("EVAL_EVERY", stage.eval_every)
            if stage.start_from and stage.start_from.run is None:
                require(
                    place and stage.start_from.stage in (None, *names[:place]),
                    f"Stage {stage.name} starts from a stage that doesn't come before it. "
                    "To take the weights of another run, bind Weights.run to its folder.",
                )

    def stage(self, name: str) -> Stage:
        for stage in self.stages:
            if stage.name == name:
                return stage
        raise UserError(f"There is no stage {name!r}. The stages: {', '.join(s.name for s in self.stages)}.")


def is_due(step: int, interval: float, stage: Stage) -> bool:
    """Whatever comes at an interval also comes after the last step."""
    return step == stage.steps or step % max(1, in_steps(interval, stage.steps)) == 0


def _check_interval(name: str, value: float) -> None:
    require(
        (type(value) is int and value > 0) or (type(value) is float and 0 < value <= 1),
        f"{name} must be a number of steps (an int above 0) or a share of the stage (a float up to 1), "
        f"not {value!r}.",
    )
