"""Where a launch takes up a stage: at its latest checkpoint, or at its start."""

from dataclasses import dataclass
from pathlib import Path

from purestep.config.experiment import Experiment
from purestep.core.state import TrainState
from purestep.driver.job import Job
from purestep.driver.recompute import is_evaluated_first, starting_state
from purestep.driver.run import Run
from purestep.store import weights
from purestep.store.checkpoint_format import Manifest, read_manifest
from purestep.store.checkpoints import Checkpoints, Loaded
from purestep.store.run_folder import FINGERPRINTS, METRICS, RunFolder
from purestep.tasks.interface import Stage
from purestep.utils.errors import require


@dataclass(frozen=True)
class Start:
    """Where a stage starts or resumes. The first state of a stage or of a fork isn't saved yet."""

    manifest: Manifest
    is_saved: bool


def latest_checkpoint(run: Run) -> tuple[int, Loaded | None]:
    """Returns the stage index and the latest valid checkpoint, renaming corrupt checkpoints.

    Call it on rank 0 only.
    """
    for index, stage in reversed(list(enumerate(run.stages()))):
        if loaded := run.checkpoints(stage).read_latest(repair=True):
            return index, loaded
    return 0, None


def align_result(folder: RunFolder, stage: str, manifest: Manifest, has_ended: bool) -> None:
    """Brings result.json in line with the checkpoint that a stage resumes from. Call it on rank 0 only."""
    earlier, result = folder.stored_results().get(stage, {}), manifest.result()
    folder.write_result(stage, earlier if has_ended and result.items() <= earlier.items() else result)


def first_state(run: Run, job: Job) -> tuple[TrainState, Start]:
    """For a stage that has no checkpoint."""
    state, sizes = starting_state(run, job), run.group.from_rank_0(lambda: _log_sizes_before(run, job.stage))
    run.group.from_rank_0(lambda: _require_whole_encoders(run, job))
    has_learned = run.group.from_rank_0(lambda: _has_origin_learned(run, job.stage))
    manifest = Manifest(int(state.step), is_evaluated_first(run, job), None, sizes, has_learned=has_learned)
    return state, Start(manifest, is_saved=False)


def _require_whole_encoders(run: Run, job: Job) -> None:
    is_forked = run.info.origin and job.stage.name == run.info.stages[0]
    if (wanted := job.stage.start_from) and wanted.path and not is_forked:
        weights.require_whole_encoders(job.model, wanted, job.stage.task.layouts)


def _has_origin_learned(run: Run, stage: Stage) -> bool:
    """Returns whether this is a fork whose stage had learned something before."""
    if not (origin := run.info.origin) or stage.name != run.info.stages[0]:
        return False
    checkpoints = Checkpoints(RunFolder(Path(origin["run"])), stage.name)
    return bool(origin["step"]) and read_manifest(checkpoints.path(origin["step"])).has_learned


def _log_sizes_before(run: Run, stage: Stage) -> dict[str, int]:
    """Where the logs stood when the stage before ended."""
    index = run.info.stages.index(stage.name)
    if not index:
        return {METRICS: 0, FINGERPRINTS: 0}
    return Checkpoints(run.folder, run.info.stages[index - 1]).manifests()[0].log_sizes


def require_start_weights(experiment: Experiment) -> None:
    """A later stage shouldn't find out only when its turn comes."""
    for stage in experiment.stages:
        if path := stage.start_from and stage.start_from.path:
            require(
                Path(path).expanduser().exists(),
                f"Stage {stage.name} starts from {path}, which doesn't exist. For an earlier stage of this "
                "run, bind Stage.start_from=@Weights() and Weights.stage.",
            )


def copy_assets(run: Run) -> None:
    """Weights only make sense with the tokenizer, and the like, that they were trained with."""
    stages = run.stages()
    if run.info.origin:  # The fork's state takes the place of its first stage's weights.
        run.assets.copy_from(RunFolder.existing(run.info.origin["run"]).path, None)
        del stages[0]
    for wanted in (stage.start_from for stage in stages):
        if wanted and wanted.path and (folder := Path(wanted.path).expanduser()).is_dir():
            run.assets.copy_from(folder, weights.new_names(weights.read_weights(wanted)[0], wanted))
