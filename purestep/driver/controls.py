"""Puts a stage's plateau, early stopping and weight average around the training of any task."""

from dataclasses import replace
from typing import Any

from purestep.core.averaging import averaging, new_average
from purestep.core.state import TrainState
from purestep.stage import ResolvedStage
from purestep.task import Scores, Training


def add_controls(training: Training, stage: ResolvedStage) -> Training:
    """Returns a task's `training` with the controls of the `stage`, whose values lie in `state.controls`."""
    plateau, stopping, average = stage.plateau, stage.early_stopping, stage.average
    if not (plateau or stopping or average):
        return training

    def init() -> TrainState:
        state = training.init()
        controls: dict[str, Any] = {}
        if average:
            controls["average"] = new_average(state)
        if plateau:
            controls["plateau"] = plateau.init()
        if stopping:
            controls["early_stopping"] = stopping.init()
        return state.replace(controls=controls)

    def after_eval(state: TrainState, scores: Scores) -> TrainState:
        if training.after_eval:
            state = training.after_eval(state, scores)
        controls = dict(observe_candidate(stage, state, scores).controls)
        if plateau:
            score = stage.signed_score(scores, plateau.metric)
            controls["plateau"] = plateau.observe(controls["plateau"], score)
        return state.replace(controls=controls)

    controlled = replace(training, init=init)
    if average:
        controlled = replace(controlled, train_step=averaging(training.train_step, average, stage.steps))
    if plateau or stopping:
        controlled = replace(controlled, after_eval=after_eval)
    return controlled


def observe_candidate(stage: ResolvedStage, state: TrainState, scores: Scores) -> TrainState:
    """Returns the state with early stopping told of a candidate for the best.

    Args:
        stage: the stage that is training.
        state: the candidate. The state that a stage starts from is one too.
        scores: the candidate's validation scores.
    """
    if stage.early_stopping is None:
        return state
    counters = stage.early_stopping.observe(
        state.controls["early_stopping"], stage.signed_score(scores), int(state.step)
    )
    return state.replace(controls=state.controls | {"early_stopping": counters})


def has_ended(stage: ResolvedStage, state: TrainState) -> bool:
    """Returns whether the `stage` has taken all its steps by `state`, or its patience has run out.

    Every process gets the same scores, and so the same answer.
    """
    if int(state.step) >= stage.steps:
        return True
    if stage.early_stopping is None:
        return False
    return stage.early_stopping.has_stopped(state.controls["early_stopping"], stage.steps, stage.eval_every)
