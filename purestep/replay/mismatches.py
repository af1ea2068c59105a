"""Compares replayed steps with what the run has recorded, and says where and why they first differ."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, pairwise

from purestep.core.digests import digest_leaves, tree_digest
from purestep.core.memory import borrow_state
from purestep.core.state import TrainState
from purestep.driver.job import Job, build_job
from purestep.driver.loop import StepResult
from purestep.driver.run import Run
from purestep.driver.stage_state import restore_state
from purestep.driver.trial_steps import fingerprint_batch, fingerprint_step
from purestep.replay.stored_run import list_recorded_steps
from purestep.replay.tracing.culprit import NO_OPERATOR, Culprit, find_unrepeatable_operator
from purestep.stage import Stage
from purestep.store.checkpoint_format import Manifest
from purestep.store.definition import Changes
from purestep.store.fingerprints import compare_fingerprints, state_checksum, states_differ
from purestep.store.logs import Line, lines_of
from purestep.store.run_folder import FINGERPRINTS, METRICS
from purestep.utils.errors import join_some, require

_REPEATS = 4  # how often a step is taken, to tell whether it gives the same bits each time


@dataclass(frozen=True)
class Mismatch:
    """The first difference between a replay and the run's record.

    Attributes:
        stage: the name of the stage.
        step: the step that differs. It is None if the data has changed, but no recorded step read that part.
        cause: "data", "code", "reward", "environment" or, if none of those has changed, "computation".
        detail: a phrase that says what differs.
        leaves: the names of the state's leaves that differ at the next checkpoint.
        operator: the operator that gives other bits when the step is repeated here, if one does.
        is_repeatable: whether the step gives the same bits each time here, or None if that wasn't tried.
    """

    stage: str
    step: int | None
    cause: str
    detail: str
    leaves: list[str] = field(default_factory=list)
    operator: Culprit | None = None
    is_repeatable: bool | None = None

    def text(self) -> str:
        """Returns the mismatch in sentences, with what the user can do next."""
        if self.step is None:
            return f"The data differs, though no recorded step read it: {self.detail}."
        lines = [f"The {self.cause} first differs at step {self.step} of {self.stage}: {self.detail}."]
        if self.leaves:
            lines.append(f"Leaves that differ: {join_some(self.leaves, 8)}.")
        if self.is_repeatable:
            lines.append(
                "Here the step gives the same bits each time. To find the operator, run replay with "
                f"--stage={self.stage} --step={self.step} --trace=FILE, both here and with the machine and "
                "the code that trained it. Then give the two files to diff."
            )
        elif self.operator:
            lines.append(self.operator.text)
        elif self.is_repeatable is False:
            lines.append(f"The step gives other bits each time. {NO_OPERATOR}")
        return "\n".join(lines)


class StageRecord:
    """What a run has written for one stage, from one checkpoint on.

    Args:
        run: an open run.
        job: the stage that is replayed.
        start: the checkpoint that the replay starts from.
        changes: what has changed since the run was trained, to explain a mismatch.
    """

    def __init__(self, run: Run, job: Job, start: Manifest, changes: Changes) -> None:
        self._run = run
        self._job = job
        self._changes = changes
        folder, stage = run.folder.path, job.stage.name
        # Each with the next, which has a checksum of the state that this step has left.
        self._fingerprints = pairwise(chain(lines_of(folder, FINGERPRINTS, stage, start), [{}]))
        self._log_lines = {line["step"]: line for line in lines_of(folder, METRICS, stage, start)}
        manifests = run.checkpoints(job.stage).manifests()
        self._manifests = {manifest.step: manifest for manifest in manifests if not manifest.evaluation_due}

    def find_mismatch(self, result: StepResult) -> Mismatch | None:
        """Returns how the `result` of the next step differs from its record. Give it every step, in order."""
        stage, step = self._job.stage.name, result.batch.step
        recorded, following = next(self._fingerprints, ({}, {}))
        require(recorded.get("step") == step, f"{FINGERPRINTS} lacks step {step} of {stage}.")
        if following.get("step") != step + 1:  # A corrupt log may have a gap.
            following = {}
        leaves = self.find_other_leaves(result)

        is_in_validation = False
        difference = self._compare_fingerprint(result, recorded)
        if not difference:
            difference = self._compare_scores(result)
            is_in_validation = difference is not None
        if not difference and (leaves or states_differ(following, state_checksum(result.state))):
            difference = "computation", "the state that it leaves differs"
        if not difference:
            return None

        cause, detail = difference
        mismatch = Mismatch(stage, step, cause, detail, leaves)
        if cause != "data" and self._run.group.size == 1:  # A trace is of one process.
            mismatch = self._repeat_step(mismatch, result, is_in_validation)
        return self._add_changes(mismatch)

    def find_other_leaves(self, result: StepResult) -> list[str]:
        """Returns the names of the leaves of a step's `result` that differ from its checkpoint, if any."""
        manifest = self._manifests.get(result.batch.step)
        if manifest is None:
            return []
        stored = manifest.digests()
        return [name for name, digest in digest_leaves(result.state).items() if digest != stored.get(name)]

    def _compare_fingerprint(self, result: StepResult, recorded: Line) -> tuple[str, str] | None:
        """Returns the cause and a phrase, if the step's batch or its results differ."""
        batch = result.batch
        current = fingerprint_step(self._run, self._job, batch, result.metrics)
        if current["examples"] == recorded["examples"]:
            edits = _describe_edited_examples(self._job, current, self._changes.data)
            if edits:
                return "data", join_some(edits)
        if difference := compare_fingerprints(recorded, current):
            cause, detail = difference
            return cause, self._mention_data(detail)
        return None

    def _compare_scores(self, result: StepResult) -> tuple[str, str] | None:
        """Returns the cause and a phrase, if a score of the step's validation differs."""
        if result.validation is None:
            return None
        log_line = self._log_lines.get(result.batch.step, {})
        for name, score in result.validation.scores.items():
            recorded = log_line.get(f"val/{name}")
            if recorded is not None and recorded != score:
                cause = "data" if self._changes.data else "computation"
                return cause, self._mention_data(f"the validation {name} is {recorded!r} against {score!r}")
        return None

    def _mention_data(self, detail: str) -> str:
        if not self._changes.data:
            return detail
        return f"{detail} ({join_some(list(self._changes.data.values()))})"

    def _repeat_step(self, mismatch: Mismatch, result: StepResult, is_in_validation: bool) -> Mismatch:
        """Takes the step a few more times, and adds to the mismatch whether it agrees with itself."""
        with step_back(self._run, self._job, result.state) as state_before:
            take_step = partial(self._job.training.train_step, state_before, result.batch.shards)
            if operator := find_unrepeatable_operator(take_step):
                return replace(mismatch, operator=operator, is_repeatable=False)
            if is_in_validation:
                return mismatch
            digests = {tree_digest(take_step()[0]) for _ in range(_REPEATS)}  # A trace hides some faults.
            return replace(mismatch, is_repeatable=len(digests) == 1)

    def _add_changes(self, mismatch: Mismatch) -> Mismatch:
        """Adds to the mismatch what has changed in the code and the environment, which may be its cause."""
        cause, detail = mismatch.cause, mismatch.detail
        if edits := self._changes.describe_edits():
            detail += f". The code has changed ({'; '.join(edits)})"
            if not (cause == "data" and self._changes.data):
                cause = "code"
        if self._changes.environment:
            detail += f". The environment has changed ({'; '.join(self._changes.environment)})"
            if cause == "computation":
                cause = "environment"
        return replace(mismatch, cause=cause, detail=detail)


@contextmanager
def step_back(run: Run, job: Job, state: TrainState) -> Iterator[TrainState]:
    """Gives the state from before the latest step. It is computed again, so a replay needn't hold two states.

    Args:
        run: an open run.
        job: the stage that is replayed.
        state: the state after the step. The block borrows its memory, and afterwards it is as it was.
    """
    earlier_step = int(state.step) - 1
    with borrow_state(state) as template:
        yield restore_state(run, job, earlier_step, template)


def find_first_use_of_changed_data(run: Run, changed_data: Mapping[str, str]) -> Mismatch:
    """Finds the first step that read changed data, from the fingerprints and without training.

    Args:
        run: an open run.
        changed_data: a phrase for each example that has changed, by the example's name.
    """
    all_changes = join_some(list(changed_data.values()))
    has_other_validation = any(name.startswith("val/") for name in changed_data)
    for stage in run.stages():
        recorded_steps = list_recorded_steps(run, stage)
        if not recorded_steps:
            continue
        job = build_job(run, stage)
        affected_validations = _list_validated_steps(run, stage) if has_other_validation else set()
        for line in lines_of(run.folder.path, FINGERPRINTS, stage.name):
            step = line["step"]
            if step == recorded_steps.start:  # If examples came or went, the whole order is another.
                examples = fingerprint_batch(run, job, job.build_batch(step))["examples"]
                if examples != line["examples"]:
                    return Mismatch(stage.name, step, "data", all_changes)
            if edits := _describe_edited_examples(job, line, changed_data):
                return Mismatch(stage.name, step, "data", join_some(edits))
            if step in affected_validations:
                return Mismatch(stage.name, step, "data", f"in its evaluation, {all_changes}")
    return Mismatch(run.info.stages[-1], None, "data", all_changes)


def _describe_edited_examples(job: Job, line: Line, changed_data: Mapping[str, str]) -> list[str]:
    """Returns a phrase for each example of a fingerprint that has changed."""
    if not changed_data:
        return []
    names = []
    for example in line["examples"]:
        with suppress(IndexError):  # The data may have fewer examples now.
            names.append(job.training.example_name(example))
    return [changed_data[name] for name in dict.fromkeys(names) if name in changed_data]


def _list_validated_steps(run: Run, stage: Stage) -> set[int]:
    steps = set()
    for line in lines_of(run.folder.path, METRICS, stage.name):
        if any(name.startswith("val/") for name in line):
            steps.add(line["step"])
    return steps
