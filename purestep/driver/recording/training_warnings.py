"""Warns of training that goes on, but goes badly: it waits for its data, or its rewards teach nothing."""

import logging
from collections.abc import Mapping

from purestep.driver.failures import advise_on_equal_rewards
from purestep.stage import ResolvedStage

log = logging.getLogger("purestep")

GROUPS_BEFORE_JUDGING = 100
_SECONDS_BEFORE_WARNING = 20
_NO_SIGNAL_FRACTION = 0.9  # of the groups. A rare lucky sample doesn't make a reward useful.
_ZERO_REWARD = 1e-6


class DataWatch:
    """A watch that warns once if a stage mostly waits for its batches.

    Args:
        workers: the number of workers that build the batches, for the message.
    """

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._spans = 0
        self._seconds = 0.0
        self._seconds_waited = 0.0
        self._has_warned = False

    def observe(self, seconds: float, waited: float) -> None:
        """Notes the `seconds` between two log lines, and for how many of them training has `waited`."""
        self._spans += 1
        if self._has_warned or self._spans == 1:  # The first span includes starting the workers.
            return
        self._seconds += seconds
        self._seconds_waited += waited
        if self._seconds >= _SECONDS_BEFORE_WARNING and self._seconds_waited > self._seconds / 2:
            self._has_warned = True
            log.warning(
                f"Training waits for data {self._seconds_waited / self._seconds:.0%} of the time. If there "
                f"are cores to spare, raise WORKERS, which is {self._workers}, and for very large batches "
                "Experiment.prefetch_mb. That leaves the bits alone."
            )


class RewardWatch:
    """A watch that warns if a policy gradient has had nothing to learn from, for many groups or all steps.

    It looks for equal rewards within groups, and for a reward or one of its functions that stays at 0.

    Args:
        stage: the stage that is training.
        step: the step that the watch starts at.
    """

    def __init__(self, stage: ResolvedStage, step: int) -> None:
        self._stage = stage
        self._previous_step = step
        self._idle_since: dict[str, int] = {}  # the step since which a metric has shown nothing to learn from
        self._warned_names: set[str] = set()

    def observe(self, step: int, values: Mapping[str, float]) -> None:
        """Notes the `values` of the log line of `step`."""
        if "no_signal" not in values:
            return
        idle_names = _find_idle_metrics(values)
        self._idle_since = {name: self._idle_since.get(name, self._previous_step) for name in idle_names}
        self._previous_step = step

        for name, since in self._idle_since.items():
            steps = step - since
            is_long = steps * self._stage.batch_size >= GROUPS_BEFORE_JUDGING or steps == self._stage.steps
            if not is_long or name in self._warned_names:
                continue
            if name == "no_signal":  # That says it for the rewards at 0 too.
                self._warned_names.update(idle_names)
            else:
                self._warned_names.add(name)
            log.warning(
                f"For {steps} steps of stage {self._stage.name}, {_describe_idle_metric(name, values)}"
            )


def _find_idle_metrics(values: Mapping[str, float]) -> list[str]:
    """Returns the names of a log line's metrics that show nothing to learn from."""
    idle_names = []
    if values["no_signal"] >= _NO_SIGNAL_FRACTION:
        idle_names.append("no_signal")
    reward_names = [name for name in values if name.startswith("reward/")] or ["reward"]
    for name in reward_names:
        if name in values and abs(values[name]) < _ZERO_REWARD:
            idle_names.append(name)
    return idle_names


def _describe_idle_metric(name: str, values: Mapping[str, float]) -> str:
    if name != "no_signal":
        return f"{name} has stayed at 0. Check that it suits the data, and that the model can earn it."
    groups = "each group" if values[name] == 1 else "nearly every group"
    advice = advise_on_equal_rewards(values)
    return f"the samples of {groups} have had equal rewards, which teach nothing. {advice}"
