"""Lets a run copy its first stage from a run beside it that has computed the same bits."""

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from purestep.config.gin_syntax import Config
from purestep.config.references import find_routes
from purestep.core.digests import digest_leaves
from purestep.driver.job import build_job
from purestep.driver.leaked_examples import record_history
from purestep.driver.run import Run
from purestep.driver.stage_state import build_first_state
from purestep.store import checkpoint_format, logs
from purestep.store.checkpoints import Checkpoints
from purestep.store.definition import Definition, compare_definitions
from purestep.store.metric_writers import Point, add_group_names, open_writers
from purestep.store.run_folder import METRICS, SAMPLED, RunFolder, list_runs
from purestep.utils.errors import UserError
from purestep.utils.hashing import hash_text
from purestep.utils.locks import hold_lock
from purestep.utils.writing import WriteError, replace_atomically, sync

log = logging.getLogger("purestep")


def digest_first_stage(run_config: Config, stage: str) -> str:
    """Returns a digest of all bindings but those that only later stages read.

    Args:
        run_config: the configuration that a run was built with.
        stage: the name of its first stage.
    """
    routes = find_routes(run_config, run_config.bindings)
    bindings = []
    for binding in run_config.bindings:
        reading_stages = {name for name, _ in routes[binding.key]}  # None stands for the experiment itself.
        if stage in reading_stages or None in reading_stages:
            bindings.append(binding)
    return hash_text(Config(run_config.imports, bindings).text(), digits=16)


@contextmanager
def sharing_first_stage(run: Run) -> Iterator[Callable[[], None]]:
    """Waits while another run trains the same first stage as `run`, and then copies that stage if it can.

    Yields:
        A function to call once the first stage is over, so that the next run may go on.
    """
    group, folder = run.group, run.folder
    stage = run.info.stages[0]
    with ExitStack() as turn:
        if len(run.info.stages) > 1:
            digest = digest_first_stage(run.config, stage)
            if not group.from_rank_0(lambda: folder.stored_results().get(stage, {}).get("finished")):
                _wait_for_turn(run, turn, folder.path.parent / ".locks" / digest)
            origins = group.from_rank_0(lambda: [] if folder.has_trained() else _find_origins(run, digest))
            if origins:
                _adopt_first_stage(run, origins)
        yield turn.close


def _wait_for_turn(run: Run, turn: ExitStack, lock_file: Path) -> None:
    """Takes the lock, which `turn` then holds.

    Rank 0 asks again and again, since the other processes' collective would time out on one long wait.
    """

    def try_to_lock() -> bool:
        try:
            turn.enter_context(hold_lock(lock_file, "It is taken."))
        except WriteError:
            raise
        except UserError:
            return False
        return True

    if not run.group.from_rank_0(try_to_lock):
        log.info(f"Waiting for another run, which trains the same stage {run.info.stages[0]}.")
        while not run.group.from_rank_0(try_to_lock):
            pass


def _find_origins(run: Run, digest: str) -> list[RunFolder]:
    """Returns the runs that have finished a first stage with this one's settings, data, code and machine."""
    stage = run.info.stages[0]
    definition = Definition.read(run.folder)
    origins = []
    for other in map(RunFolder, list_runs(run.folder.path.parent)):
        with suppress(UserError):  # Nothing is copied from a run that can't be read.
            is_finished = other.results().get(stage, {}).get("finished")
            if not is_finished or digest_first_stage(other.config(), stage) != digest:
                continue
            changes = compare_definitions(Definition.read(other), definition)
            # The digest covers the settings of the first stage, apart from Python's constants.
            differs = (
                changes.code or changes.files or changes.data or changes.environment or changes.constants
            )
            is_exact = changes.is_code_known and not other.info().exact_until
            if is_exact and not differs and other.info().fixed_checksum() == run.info.fixed_checksum():
                origins.append(other)
    return origins


def _adopt_first_stage(run: Run, origins: list[RunFolder]) -> None:
    """Copies the stage from the first of the `origins` that has this run's first weights and assets."""
    first_stage, *later_stages = run.stages()
    record_history(run)
    # A later stage may build an asset that the first one uses, so all are built, in the order of training.
    for stage in later_stages:
        build_first_state(run, build_job(run, stage), as_template=True)
    state = build_first_state(run, build_job(run, first_stage))
    weight_digests = digest_leaves({"params": state.params, "buffers": state.buffers, "frozen": state.frozen})

    def copy_from_first_match() -> None:
        for origin in origins:
            checkpoints = Checkpoints(origin, first_stage.name)
            if _can_copy(checkpoints, run, weight_digests):
                log.info(
                    f"Copying stage {first_stage.name} from {origin.path}, which has trained the same one."
                )
                _copy_stage(checkpoints, run)
                return

    run.group.from_rank_0(copy_from_first_match)


def _can_copy(checkpoints: Checkpoints, run: Run, weight_digests: dict[str, str]) -> bool:
    """Returns whether another run's stage is intact, and began with these weights and this run's assets."""
    origin = checkpoints.run
    with suppress(UserError):
        manifests = [
            checkpoint_format.verify_checkpoint(checkpoints.path(step)) for step in checkpoints.steps()
        ]
        return (
            bool(manifests)
            and manifests[-1].step == origin.results()[checkpoints.stage]["step"]
            and weight_digests.items() <= manifests[0].digests().items()
            and run.assets.agrees_with(origin.path)
            and not checkpoints.lost_frozen()
            and not any(
                logs.find_log_fault(origin.path, name, size) for name, size in manifests[-1].log_sizes.items()
            )
        )
    return False


def _copy_stage(checkpoints: Checkpoints, run: Run) -> None:
    """Copies another run's stage: its logs, its curves and figures, its checkpoints and its result."""
    origin, stage = checkpoints.run, checkpoints.stage
    folder = run.folder
    manifests = checkpoints.manifests()  # newest first
    for name, size in manifests[0].log_sizes.items():
        with replace_atomically(folder.path / name) as partial, (origin.path / name).open("rb") as log_file:
            partial.write_bytes(log_file.read(size))
    for manifest in reversed(manifests):
        logs.record_checksums(folder.path, manifest.log_sizes)
    _copy_curves_and_samples(origin, run, stage)

    # The checkpoints come last and at once. Without them, the next launch starts the folder anew.
    frozen_folders = {
        checkpoint_format.find_frozen_folder(checkpoints.path(0), manifest) for manifest in manifests
    }
    for frozen in frozen_folders:
        if frozen:
            with replace_atomically(
                folder.path / frozen.parent.name / frozen.name, is_only_writer=True
            ) as partial:
                shutil.copytree(frozen, partial, copy_function=_copy_to_disk)
    with replace_atomically(folder.path / "checkpoints", is_only_writer=True) as partial:
        for step in checkpoints.steps():
            shutil.copytree(checkpoints.path(step), partial / stage / str(step), copy_function=_copy_to_disk)
    folder.write_result(stage, manifests[0].result())


def _copy_curves_and_samples(origin: RunFolder, run: Run, stage: str) -> None:
    """Hands the copied metrics to this run's writers, and copies each logged step's figure and samples."""
    folder = run.folder
    with open_writers(folder, stage, 0, run.experiment.wandb) as writers:
        for line in logs.lines_of(folder.path, METRICS, stage):
            step = line.pop("step")
            values = add_group_names(
                {name: value for name, value in line.items() if isinstance(value, int | float)}
            )
            for writer in writers:
                writer.write(Point(step, values, [], None))
            for name in (f"figures/{stage}_{step}.png", f"{SAMPLED}/{stage}/{step}.json"):
                if (origin.path / name).exists() and not origin.checksums.find_fault(name):
                    folder.checksums.write(name, (origin.path / name).read_bytes())


def _copy_to_disk(path: str, target: str) -> None:
    shutil.copyfile(path, target)
    sync(Path(target))
