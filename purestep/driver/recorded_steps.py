"""Reads the fingerprints that a stage has recorded, in its log and in its checkpoints' trials."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from purestep.driver.job import Job
from purestep.driver.run import Run
from purestep.driver.trial_steps import LEAVES, has_finite_results
from purestep.store import checkpoint_format, logs
from purestep.store.checkpoint_format import Manifest
from purestep.store.fingerprints import state_entry
from purestep.store.logs import Line, read_lines
from purestep.store.run_folder import FINGERPRINTS
from purestep.utils.errors import UserError


class RecordedStep(NamedTuple):
    """A recorded step that starts from a checkpoint, and so can be computed again at once.

    Attributes:
        checkpoint: the manifest of that checkpoint.
        line: the step's fingerprint.
        is_kept: False for a step after the latest checkpoint, which a resume discards.
    """

    checkpoint: Manifest
    line: Line
    is_kept: bool


def find_recorded_steps(run: Run, job: Job) -> Iterator[RecordedStep]:
    """Yields the steps of `job` in `run` that can be computed again from a checkpoint, the latest first.

    A step that wasn't finite is left out. It tells nothing, and may be what an edit is meant to mend.
    """
    checkpoints = run.checkpoints(job.stage)
    manifests = checkpoints.manifests()
    for manifest in manifests:
        trial = checkpoint_format.read_trial(checkpoints.path(manifest.step, manifest.evaluation_due))
        if trial and has_finite_results(trial):
            yield RecordedStep(manifest, trial, is_kept=True)
        if manifest.evaluation_due:
            continue
        logged = read_step_after(run, job, manifest, manifest.step)
        if logged and has_finite_results(logged):
            yield RecordedStep(manifest, logged, is_kept=manifest.step < manifests[0].step)


def read_steps_after(run: Run, job: Job, checkpoint: Manifest, step: int) -> Iterator[Line]:
    """Yields the logged fingerprints of the steps after one, or none if the log is corrupt.

    Args:
        run: an open run.
        job: one of its stages.
        checkpoint: the log is read from where it stood at this checkpoint.
        step: the last step to leave out.
    """
    if logs.find_log_fault(run.folder.path, FINGERPRINTS):
        return
    offset = checkpoint.log_sizes.get(FINGERPRINTS, 0)
    with suppress(UserError):  # The lines after the latest checkpoint have no checksum.
        for line in read_lines(run.folder.path / FINGERPRINTS, job.stage.name, offset):
            if line["step"] > step:
                yield line


def read_step_after(run: Run, job: Job, checkpoint: Manifest, step: int) -> Line | None:
    """Returns the logged fingerprint of the next step in the form of a trial's, or None if the log lacks it.

    Args:
        run: an open run.
        job: one of its stages.
        checkpoint: the log is read from where it stood at this checkpoint.
        step: the step before the wanted one.
    """
    lines = list(islice(read_steps_after(run, job, checkpoint, step), 2))
    if not lines or lines[0]["step"] != step + 1:
        return None
    # The next line has the state that the step leaves, unless a validation has fed back in between.
    if len(lines) == 2 and not job.validates_at(step + 1):
        return lines[0] | {LEAVES: state_entry(lines[1])}
    return lines[0] | {LEAVES: {}}
