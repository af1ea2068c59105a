"""The root of every gin file."""

from collections.abc import Sequence
from dataclasses import dataclass

from purestep.config.sizes import require_sensible_sizes
from purestep.core.lengths import Length, check_length, in_steps, intervals, is_due
from purestep.tasks.interface import Stage
from purestep.utils.errors import UserError, require, require_choice, require_int


@dataclass(frozen=True)
class Wandb:
    """Logs to one Weights & Biases run, whose id the run folder keeps. `mode` defaults to WANDB_MODE."""

    project: str = "purestep"
    entity: str | None = None
    name: str | None = None
    mode: str | None = None

    MUTABLE_ON_RESUME = ("project", "entity", "name", "mode")

    def __post_init__(self) -> None:
        require_choice("Wandb.mode", self.mode or "online", ("online", "offline", "disabled"))


@dataclass(frozen=True)
class Experiment:
    """Stages that run one after another.

    `shards` and `threads` default to the process and thread counts of the first launch. `workers`
    defaults to none on a CPU, and on a GPU to the cores that are to spare. They build as many batches ahead
    as fit into `prefetch_mb` for each process, and at least one.
    From `late_from` on, a checkpoint also comes at each `late_every`, and all of those are kept.
    `state_checksums` adds a checksum of the state to each step's fingerprint.
    """

    stages: Sequence[Stage]
    seed: int = 0
    shards: int | None = None
    threads: int | None = None
    deterministic: bool = True
    needs_data: bool = False
    workers: int | None = None
    log_every: Length = 50
    checkpoint_every: Length = 0.25
    keep_checkpoints: int = 3
    keep_best: int = 1
    late_from: Length = 0.8
    late_every: Length = None
    wandb: Wandb | None = None
    state_checksums: bool = True
    prefetch_mb: int = 2000

    # A run may change these when it resumes, since they leave the bits alone.
    MUTABLE_ON_RESUME = (
        "workers", "log_every", "checkpoint_every", "keep_checkpoints", "keep_best", "late_from",
        "late_every", "wandb", "state_checksums", "prefetch_mb",
    )  # fmt: skip

    def __post_init__(self) -> None:
        require(
            isinstance(self.stages, list | tuple) and {type(stage) for stage in self.stages} == {Stage},
            "Experiment.stages must be a list of stages, such as [@xe/Stage()].",
        )
        names = [stage.name for stage in self.stages]
        require(len(set(names)) == len(names), f"Each stage needs a name of its own, not {names}.")
        require(isinstance(self.wandb, Wandb | None), "Experiment.wandb must be @Wandb() or None.")
        require_int("SEED", self.seed, minimum=0)
        require_int("SHARDS", 1 if self.shards is None else self.shards)
        require_int("THREADS", 1 if self.threads is None else self.threads)
        require_int("WORKERS", 0 if self.workers is None else self.workers, minimum=0)
        require_int("Experiment.prefetch_mb", self.prefetch_mb)
        require_sensible_sizes(self, *self.stages)
        require_int("Experiment.keep_checkpoints", self.keep_checkpoints)
        require_int("Experiment.keep_best", self.keep_best)
        check_length("Experiment.late_from", self.late_from)
        for name, setting in (
            ("LOG_EVERY", self.log_every),
            ("CHECKPOINT_EVERY", self.checkpoint_every),
            ("Experiment.late_every", 1 if self.late_every is None else self.late_every),
        ):
            for interval in intervals(setting):
                check_length(name, interval, zero=False)
        for index, stage in enumerate(self.stages):
            if stage.start_from and stage.start_from.path is None:
                require(
                    index and stage.start_from.stage in (None, *names[:index]),
                    f"Stage {stage.name} starts from a stage that doesn't come before it. "
                    "To take the weights of another run or of a file, bind Weights.path.",
                )

    def saves_at(self, step: int, stage: Stage) -> bool:
        return is_due(step, self.checkpoint_every, stage.steps) or self.is_late_checkpoint(step, stage)

    def is_late_checkpoint(self, step: int, stage: Stage) -> bool:
        is_late = self.late_every is not None and step > in_steps(self.late_from, stage.steps)
        return is_late and is_due(step, self.late_every, stage.steps)

    def stage(self, name: str) -> Stage:
        for stage in self.stages:
            if stage.name == name:
                return stage
        raise UserError(f"There is no stage {name!r}. The stages: {', '.join(s.name for s in self.stages)}.")
