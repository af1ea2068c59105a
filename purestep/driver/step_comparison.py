"""Computes a recorded step again, and says whether today's code, data and machine still give that step."""

import statistics
from typing import NamedTuple

from purestep.core.keys import fold_in
from purestep.core.state import TrainState
from purestep.driver.job import Job
from purestep.driver.run import Run
from purestep.driver.trials import LEAVES, build_batch, fingerprint_batch, try_step
from purestep.runtime import environment
from purestep.store.fingerprints import Line, compare, has_other_rewards_alone, results_of, states_differ

_UNDESCRIBED_ROUNDING = 1e-5  # Two machines may round otherwise though they call themselves the same.
_LEAST_ROUNDING = 1e-3  # A gradient's norm gathers more error than a model's outputs do.
_NOISY_SAMPLES = 5
_RANGES = 4  # A sixth draw from a normal distribution lies further from the mean once in 1,000 times.


class Verdict(NamedTuple):
    """With neither a `difference` nor `inexact`, the step has repeated bit for bit."""

    difference: str | None = None  # what differs by more than rounding or the step's own noise
    inexact: str | None = None  # or else, why the bits differ
    has_same_batch: bool = True
    is_within_noise_alone: bool = False  # Beyond rounding, so it may have started from another state.


def judge_step(run: Run, job: Job, state: TrainState, recorded: Line, is_edited: bool) -> Verdict:
    """Computes the `recorded` step from `state`: once if it repeats, and otherwise a few times.

    Args:
        is_edited: whether the user's code is known to have changed. On the same machine, an edit must then
            keep every bit of a step that is repeatable.
    """
    step = recorded["step"]
    batch = build_batch(job, step)
    if fingerprint_batch(run, job, batch)["examples"] != recorded["examples"]:
        return Verdict("the batch holds other examples", has_same_batch=False)
    line = try_step(run, job, state, batch)
    if not (difference := _describe_difference(recorded, line)):
        return Verdict()
    has_same_batch = line["batch"] == recorded["batch"]
    differs = Verdict(difference, None, has_same_batch)

    olds, new = run.info.environments_of(job.stage.name, step), run.environment()
    is_elsewhere = any(environment.changes(old, new) for old in olds)
    rounding = max(_LEAST_ROUNDING, environment.rounding_error(job.stage.precision, [*olds, new]))
    again = try_step(run, job, state, build_batch(job, step))
    is_repeatable = again == line
    if not has_same_batch and again["batch"] == line["batch"] and not is_elsewhere:
        return differs
    if not is_edited and has_other_rewards_alone(recorded, line, rounding if is_elsewhere else 0):
        return Verdict(None, "a reward isn't repeatable", has_same_batch)
    is_beyond_rounding = not _is_within(recorded, [line], rounding)
    if not is_edited and not _is_within(line, [again], rounding):
        return Verdict(None, "its steps aren't repeatable", has_same_batch, is_beyond_rounding)

    is_exact = is_repeatable and run.experiment.deterministic
    if is_edited and is_repeatable and not is_exact and state.device().type == "cpu":
        # Most steps repeat on a CPU anyway. A GPU may choose other kernels in each process.
        is_exact = all(
            try_step(run, job, state, build_batch(job, step)) == line for _ in range(_NOISY_SAMPLES)
        )
    if is_edited and is_exact and not is_elsewhere:
        return differs
    # An edit to the optimizer shows in the state alone, and no tolerance applies to a checksum.
    if (
        is_edited
        and is_exact
        and not compare(recorded, line)
        and not environment.has_other_machine(olds, new)
    ):
        return differs
    cause = "its steps round otherwise" if is_repeatable else "its steps aren't repeatable"
    if _is_within(recorded, [line], _UNDESCRIBED_ROUNDING if is_exact and not is_elsewhere else rounding):
        return Verdict(None, cause, has_same_batch)

    # Another device draws other random numbers, and in half precision rounding alone picks other samples.
    draws_otherwise = environment.differs_in(olds, new, "device", "cuda", "torch") or (
        is_elsewhere and job.stage.precision != "fp32"
    )
    if is_repeatable and not draws_otherwise:
        return differs
    samples = [line]
    for number in range(1, _NOISY_SAMPLES):
        start = state.replace(rng=fold_in(state.rng, "trial", number)) if draws_otherwise else state
        samples.append(try_step(run, job, start, build_batch(job, step)))
    if _is_within(recorded, samples, rounding):
        return Verdict(None, cause, has_same_batch, is_beyond_rounding)
    return differs


def _describe_difference(recorded: Line, line: Line) -> str | None:
    if difference := compare(recorded, line):
        return difference[1]
    return "it leaves another state" if states_differ(recorded[LEAVES], line[LEAVES]) else None


def _is_within(line: Line, samples: list[Line], tolerance: float) -> bool:
    """Returns whether the line's results could be one more of the samples', up to a relative error."""
    results = results_of(line)
    for name, value in results.items():
        values = [results_of(sample).get(name, value) for sample in samples]
        # A policy gradient's loss is a sum that cancels, so its own size is no measure of its error.
        scale = max(abs(value), min(1.0, results.get("grad_norm", 0.0)))
        margin = tolerance * scale + _RANGES * (max(values) - min(values))
        if not abs(value - statistics.fmean(values)) <= margin:
            return False
    return True
