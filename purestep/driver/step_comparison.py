"""Computes a recorded step again, and says whether today's code, data and machine still give that step."""

import statistics
from typing import NamedTuple

from purestep.core.keys import fold_in
from purestep.core.state import TrainState
from purestep.driver.job import Job
from purestep.driver.run import Run
from purestep.driver.trial_steps import LEAVES, fingerprint_batch, try_step
from purestep.runtime import environment
from purestep.store.fingerprints import (
    compare_fingerprints,
    has_other_rewards_alone,
    results_of,
    states_differ,
)
from purestep.store.logs import Line

_UNDESCRIBED_ROUNDING = 1e-5  # Two machines may round otherwise though they call themselves the same.
_LEAST_ROUNDING = 1e-3  # A gradient's norm gathers more error than a model's outputs do.
_NOISY_SAMPLES = 5
_RANGES = 4  # A sixth draw from a normal distribution lies further from the mean once in 1,000 times.

ROUNDS_OTHERWISE = "its steps round otherwise"
_NOT_REPEATABLE = "its steps aren't repeatable"


class Verdict(NamedTuple):
    """How a step compares with its record. With no `difference` and no `inexact`, it repeats bit for bit.

    Attributes:
        difference: what differs by more than rounding or the step's own noise, if anything does.
        inexact: why the bits differ, if nothing else does.
        has_same_batch: whether the batch has the recorded checksum.
        is_within_noise_alone: whether the step's noise explains the result, but rounding doesn't. Then the
            step may also have started from another state.
    """

    difference: str | None = None
    inexact: str | None = None
    has_same_batch: bool = True
    is_within_noise_alone: bool = False


def compare_step(run: Run, job: Job, state: TrainState, recorded: Line, is_edited: bool) -> Verdict:
    """Computes a recorded step again: once if it repeats, and otherwise a few times.

    Args:
        run: an open run.
        job: one of its stages.
        state: the state that the step started from, which is the same afterwards.
        recorded: the step's fingerprint, in the form of a trial's.
        is_edited: whether the user's code is known to have changed. On the same machine, an edit must then
            keep every bit of a step that is repeatable.
    """
    batch = job.build_batch(recorded["step"])
    if fingerprint_batch(run, job, batch)["examples"] != recorded["examples"]:
        return Verdict("the batch holds other examples", has_same_batch=False)
    line = try_step(run, job, state, batch)
    difference = _describe_difference(recorded, line)
    if not difference:
        return Verdict()
    excuse = _find_excuse(run, job, state, recorded, line, is_edited)
    verdict = excuse or Verdict(difference)
    return verdict._replace(has_same_batch=line["batch"] == recorded["batch"])


def _describe_difference(recorded: Line, line: Line) -> str | None:
    if difference := compare_fingerprints(recorded, line):
        return difference[1]
    if states_differ(recorded[LEAVES], line[LEAVES]):
        return "it leaves another state"
    return None


def _find_excuse(
    run: Run, job: Job, state: TrainState, recorded: Line, line: Line, is_edited: bool
) -> Verdict | None:
    """Returns a verdict of `inexact` if rounding or noise explains why `line` isn't the recorded step."""
    step = recorded["step"]

    def try_again(start: TrainState) -> Line:
        return try_step(run, job, start, job.build_batch(step))

    old_environments = run.info.environments_of(job.stage.name, step)
    new_environment = run.environment()
    is_elsewhere = any(environment.list_differences(old, new_environment) for old in old_environments)
    rounding = environment.rounding_error(job.stage.precision, [*old_environments, new_environment])
    rounding = max(_LEAST_ROUNDING, rounding)
    second_line = try_again(state)
    is_repeatable = second_line == line

    # Nothing excuses a batch that comes out the same twice on the same machine, and isn't the recorded one.
    if line["batch"] != recorded["batch"] and second_line["batch"] == line["batch"] and not is_elsewhere:
        return None

    # Without an edit, a step that doesn't even agree with itself needn't agree with its record.
    is_beyond_rounding = not _is_within(recorded, [line], rounding)
    if not is_edited:
        if has_other_rewards_alone(recorded, line, rounding if is_elsewhere else 0):
            return Verdict(inexact="a reward isn't repeatable")
        if not _is_within(line, [second_line], rounding):
            return Verdict(inexact=_NOT_REPEATABLE, is_within_noise_alone=is_beyond_rounding)

    # After an edit, a step that is exact must keep every bit.
    is_exact = is_repeatable and run.experiment.deterministic
    if is_edited and is_repeatable and not is_exact and state.device().type == "cpu":
        # Most steps repeat on a CPU anyway. A GPU may choose other kernels in each process.
        is_exact = all(try_again(state) == line for _ in range(_NOISY_SAMPLES))
    if is_edited and is_exact:
        if not is_elsewhere:
            return None
        # An edit to the optimizer shows in the state alone, and no tolerance applies to a checksum.
        differs_in_state_alone = not compare_fingerprints(recorded, line)
        if differs_in_state_alone and not environment.has_other_machine(old_environments, new_environment):
            return None

    # Rounding may explain the difference.
    cause = ROUNDS_OTHERWISE if is_repeatable else _NOT_REPEATABLE
    if _is_within(recorded, [line], _UNDESCRIBED_ROUNDING if is_exact and not is_elsewhere else rounding):
        return Verdict(inexact=cause)

    # Or else noise may. Another device draws other random numbers, and in half precision rounding alone picks
    # other samples.
    has_other_generator = environment.differs_in(old_environments, new_environment, "device", "cuda", "torch")
    draws_otherwise = has_other_generator or (is_elsewhere and job.stage.precision != "fp32")
    if is_repeatable and not draws_otherwise:
        return None
    samples = [line]
    for number in range(1, _NOISY_SAMPLES):
        start = state.replace(rng=fold_in(state.rng, "trial", number)) if draws_otherwise else state
        samples.append(try_again(start))
    if _is_within(recorded, samples, rounding):
        return Verdict(inexact=cause, is_within_noise_alone=is_beyond_rounding)
    return None


def _is_within(line: Line, samples: list[Line], tolerance: float) -> bool:
    """Returns whether the line's results could be one more of the samples', up to a relative error."""
    results = results_of(line)
    for name, value in results.items():
        values = [results_of(sample).get(name, value) for sample in samples]
        # A policy gradient's loss is a sum that cancels, so its own size is no measure of its error.
        scale = max(abs(value), min(1.0, results.get("grad_norm", 0.0)))
        margin = tolerance * scale + _RANGES * (max(values) - min(values))
        if not abs(value - statistics.fmean(values)) <= margin:  # A NaN is outside too.
            return False
    return True
