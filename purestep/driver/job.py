"""A stage built into a model, a step and its batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from torch import nn

from purestep.core.keys import fold_in, key
from purestep.core.memory import explain_lack_of_memory
from purestep.core.run_lengths import completes_interval, is_due
from purestep.core.state import TrainState
from purestep.core.step import Metrics, StepFn, TrainStep, choose_step
from purestep.core.trees import Tree
from purestep.driver.batches import Batch, build_probes, iterate_batches
from purestep.driver.controls import add_controls
from purestep.driver.evaluation import EvaluationResult
from purestep.driver.example_names import leave_out_examples_
from purestep.driver.leaked_examples import build_evaluation
from purestep.driver.run import Run
from purestep.stage import ResolvedStage, Stage
from purestep.task import Evaluation, Scores, Training
from purestep.utils.errors import require

_SMALLER_STEPS = (
    "Raise SHARDS or lower BATCH_SIZE (for fit, shards and batch_size), so that fewer examples are held at "
    "once. Stage.recompute and Stage.precision='bf16' save memory too. But each doubling of a process's "
    "shards holds one more gradient, so if the trained weights take most of it, lower SHARDS or train fewer."
)


@dataclass(frozen=True)
class Job:
    """One stage, ready to step.

    Attributes:
        stage: the stage, with its length in steps.
        model: the task's module, on the device.
        training: the task's training, with the stage's plateau, early stopping and weight average around it.
        validation: how to score the validation split, if the stage validates.
        batches: `batches(steps)` yields this process's shards for a range of steps, which count from 1.
        evaluate: `evaluate(evaluation, state, should_stop)` is `Run.evaluate` for this stage.
    """

    stage: ResolvedStage
    model: nn.Module
    training: Training
    validation: Evaluation | None
    batches: Callable[[range], Iterator[Batch]]
    evaluate: Callable[..., EvaluationResult]

    def build_batch(self, step: int) -> Batch:
        """Returns this process's shards for one `step`, counted from 1."""
        (batch,) = self.batches(range(step, step + 1))
        return batch

    def take_step(self, state: TrainState, batch: Batch, donate: bool) -> tuple[TrainState, Metrics]:
        """Returns the next state and the step's metrics.

        Args:
            state: the state to start from.
            batch: this process's shards.
            donate: whether the step may overwrite `state`.
        """
        train_step = choose_step(self.training.train_step, donate=donate)
        with explain_lack_of_memory(f"a step of stage {self.stage.name}", _SMALLER_STEPS):
            return train_step(state, batch.shards)

    def validates_at(self, step: int) -> bool:
        """Returns whether a validation is due after `step`."""
        return self.validation is not None and is_due(step, self.stage.eval_every, self.stage.steps)

    def feed_back(self, state: TrainState, scores: Scores) -> TrainState:
        """Returns `state` with the `scores` of its validation fed back.

        A validation that is due only because the stage ends leaves the state as it is. So the last state is
        also that of a longer run, and training can go on from it.
        """
        after_eval = self.training.after_eval
        if after_eval and completes_interval(int(state.step), self.stage.eval_every, self.stage.steps):
            return after_eval(state, scores)
        return state


def build_job(run: Run, stage: Stage, model: nn.Module | None = None) -> Job:
    """Builds the model, the step, the batches and the validation of one `stage` of `run`.

    Given the `model` of another job of that stage, it shares that.
    """
    stage = run.resolve(stage)
    setup = run.setup(stage)
    if model is None:
        model = run.build_model(stage)
    if stage.adapters:
        stage.adapters.require_called(model)
    training = add_controls(stage.task.training(setup, model), stage)
    if run.is_sharded(stage):
        training = replace(training, train_step=_keep_in_lockstep(run, training.train_step))
    if stage.leave_out:
        leave_out_examples_(setup, training)
    validation = build_evaluation(run, stage, model, "val") if stage.validates() else None
    require(
        validation or not (stage.plateau or stage.early_stopping),
        f"Stage {stage.name} has no validation data for its Plateau or EarlyStopping to follow.",
    )

    rng = fold_in(key(run.experiment.seed), "batch", stage.name)
    batch_rng = rng if training.seeds_batch else None
    batches = partial(iterate_batches, run.prefetcher(), training.batch, batch_rng, run.local_shards(stage))
    checks = setup.internals.checks
    checks.probes = partial(
        build_probes, checks, training.batch, rng, stage.batch_size, run.info.shards, run.group.device
    )
    return Job(stage, model, training, validation, batches, partial(run.evaluate, stage))


def _keep_in_lockstep(run: Run, train_step: StepFn) -> TrainStep:
    """Returns a step in which each process may run the model as often as it needs, as sampling does."""

    def step(state: TrainState, batch: Tree, donate: bool) -> tuple[TrainState, Metrics]:
        with run.group.serve(state):
            return choose_step(train_step, donate=donate)(state, batch)

    return TrainStep(step, getattr(train_step, "is_checked", False))
