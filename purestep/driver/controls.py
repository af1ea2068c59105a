"""Puts a stage's plateau, early stopping and weight average around the training of any task."""

from dataclasses import replace

from purestep.core.averaging import averaging, new_average
from purestep.core.state import TrainState
from purestep.tasks.interface import Scores, Stage, Training


def controlled(training: Training, stage: Stage) -> Training:
    plateau, stopping = stage.plateau, stage.early_stopping
    if not (plateau or stopping or stage.average):
        return training

    def init() -> TrainState:
        state = training.init()
        controls = {"average": new_average(state)} if stage.average else {}
        controls |= {"plateau": plateau.init()} if plateau else {}
        controls |= {"early_stopping": stopping.init()} if stopping else {}
        return state.replace(controls=controls)

    def after_eval(state: TrainState, scores: Scores) -> TrainState:
        state = training.after_eval(state, scores) if training.after_eval else state
        controls = dict(with_candidate(stage, state, scores).controls)
        if plateau:
            controls["plateau"] = plateau.observe(
                controls["plateau"], stage.signed_score(scores, plateau.metric)
            )
        return state.replace(controls=controls)

    step = training.train_step
    return replace(
        training,
        init=init,
        train_step=averaging(step, stage.average, stage.steps) if stage.average else step,
        after_eval=after_eval if plateau or stopping else training.after_eval,
    )


def with_candidate(stage: Stage, state: TrainState, scores: Scores) -> TrainState:
    """Tells early stopping of a candidate for the best. The weights that a stage starts from are one too."""
    if stage.early_stopping is None:
        return state
    counters = stage.early_stopping.observe(
        state.controls["early_stopping"], stage.signed_score(scores), int(state.step)
    )
    return state.replace(controls=state.controls | {"early_stopping": counters})


def has_ended(stage: Stage, state: TrainState) -> bool:
    """Every process gets the same scores, and so the same answer."""
    return int(state.step) >= stage.steps or has_stopped_early(stage, state)


def has_stopped_early(stage: Stage, state: TrainState) -> bool:
    """Returns whether the stage's patience has run out."""
    if stage.early_stopping is None:
        return False
    return stage.early_stopping.has_stopped(state.controls["early_stopping"], stage.steps, stage.eval_every)
