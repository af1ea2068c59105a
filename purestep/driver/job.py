"""A stage built into a model, a step and its batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from torch import nn

from purestep.core.keys import fold_in, key
from purestep.core.lengths import completes, is_due
from purestep.core.memory import explaining_lack_of_memory
from purestep.core.state import TrainState
from purestep.core.step import Metrics
from purestep.driver.batches import Batch, build_probes, training_batches
from purestep.driver.controls import controlled
from purestep.driver.evaluation import Evaluated
from purestep.driver.held_out import build_evaluation
from purestep.driver.run import Run
from purestep.stage import ResolvedStage, resolve_stage
from purestep.tasks.interface import Evaluation, Scores, Stage, Training
from purestep.utils.errors import require

_STEPS_PER_EVALUATION, _FEWEST_EVALUATIONS, _MOST_EVALUATIONS = 25, 4, 20
_SMALLER_STEPS = (
    "Raise SHARDS or lower BATCH_SIZE (for fit, shards and batch_size), so that fewer examples are held at "
    "once. Stage.recompute and Stage.precision='bf16' save memory too. But each doubling of a process's "
    "shards holds one more gradient, so if the trained weights take most of it, lower SHARDS or train fewer."
)


@dataclass(frozen=True)
class Job:
    """One stage, ready to step. Its length is in steps by now."""

    stage: ResolvedStage
    model: nn.Module
    training: Training
    validation: Evaluation | None
    batches: Callable[[range], Iterator[Batch]]  # this process's shards for steps that count from 1
    evaluate: Callable[..., Evaluated]  # `Run.evaluate` for this stage

    def validates_at(self, step: int) -> bool:
        return self.validation is not None and is_due(step, self.stage.eval_every, self.stage.steps)

    def take_step(self, state: TrainState, batch: Batch, donate: bool) -> tuple[TrainState, Metrics]:
        """Returns the next state and the metrics. With `donate`, it may overwrite `state`."""
        train_step = self.training.train_step
        if donate:
            train_step = getattr(train_step, "donating", train_step)
        with explaining_lack_of_memory(f"a step of stage {self.stage.name}", _SMALLER_STEPS):
            return train_step(state, batch.shards)

    def feed_back(self, state: TrainState, scores: Scores) -> TrainState:
        """Returns the state after its validation. One that only ends the stage leaves it as it is.

        So the last state is also that of a longer run, and training can go on from it.
        """
        stage, after_eval = self.stage, self.training.after_eval
        is_regular = completes(int(state.step), stage.eval_every, stage.steps)
        return after_eval(state, scores) if after_eval and is_regular else state


def build_job(run: Run, stage: Stage) -> Job:
    stage = with_lengths_in_steps(run, stage)
    setup, model = run.setup(stage), run.model(stage)
    if stage.adapters:
        stage.adapters.require_called(model)
    training = controlled(stage.task.training(setup, model), stage)
    validation = build_evaluation(run, stage, model, "val") if stage.validates() else None
    require(
        validation or not (stage.plateau or stage.early_stopping),
        f"Stage {stage.name} has no validation data for its Plateau or EarlyStopping to follow.",
    )
    rng = fold_in(key(run.experiment.seed), "batch", stage.name)
    batches = partial(
        training_batches,
        run.prefetcher(),
        training.batch,
        rng if training.seeds_batch else None,
        run.local_shards(),
    )
    setup.checks.probes = partial(
        build_probes, setup.checks, training.batch, rng, stage.batch_size, run.info.shards, run.group.device
    )
    return Job(stage, model, training, validation, batches, partial(run.evaluate, stage))


def with_lengths_in_steps(run: Run, stage: Stage) -> ResolvedStage:
    """Returns the stage with its length in steps, and with an interval for its evaluations if it has none."""
    return resolve_stage(stage, stage.task.examples(run.setup(stage)), run.info.position_offset(stage.name))
