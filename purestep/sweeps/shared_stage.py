"""Lets a run copy its first stage from a run beside it that has computed the same bits."""

import hashlib
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from purestep.config import config
from purestep.config.gin_syntax import Config
from purestep.core.trees import leaf_digest
from purestep.driver.held_out import record_history
from purestep.driver.job import build_job
from purestep.driver.job_states import initial_state
from purestep.driver.recompute import starting_state
from purestep.driver.run import Run
from purestep.store import checkpoint_format, logs
from purestep.store.checkpoints import Checkpoints
from purestep.store.definition import Definition, compare
from purestep.store.run_folder import METRICS, SAMPLED, RunFolder, runs_in
from purestep.store.writers import Point, grouped, open_writers
from purestep.utils.errors import UserError
from purestep.utils.locks import locked
from purestep.utils.writing import WriteError, atomic, sync

log = logging.getLogger("purestep")


def first_stage_key(built: Config, stage: str) -> str:
    """A digest of all bindings but those that only later stages read."""
    routes = config.routes(built, built.bindings)
    read = [each for each in built.bindings if any(name in (stage, None) for name, _ in routes[each.key])]
    return hashlib.sha256(Config(built.imports, read).text().encode()).hexdigest()[:16]


@contextmanager
def sharing_first_stage(run: Run) -> Iterator[Callable[[], None]]:
    """Waits while another run trains the same first stage, and then copies it if it can.

    Call what it yields once that stage is over, so that the next run may go on.
    """
    group, folder, stage = run.group, run.folder, run.info.stages[0]
    with ExitStack() as turn:
        if len(run.info.stages) > 1:
            key = first_stage_key(run.config, stage)
            if not group.from_rank_0(lambda: folder.stored_results().get(stage, {}).get("finished")):
                _wait_for_turn(run, turn, folder.path.parent / ".locks" / key)
            sources = group.from_rank_0(lambda: [] if folder.has_trained() else _alike(run, key))
            if sources:
                _adopt(run, sources)
        yield turn.close


def _wait_for_turn(run: Run, turn: ExitStack, file: Path) -> None:
    """Rank 0 asks again and again, since the other processes' collective would time out on one long wait."""

    def take() -> bool:
        try:
            turn.enter_context(locked(file, "It is taken."))
        except WriteError:
            raise
        except UserError:
            return False
        return True

    if not run.group.from_rank_0(take):
        log.info(f"Waiting for another run, which trains the same stage {run.info.stages[0]}.")
        while not run.group.from_rank_0(take):
            pass


def _alike(run: Run, key: str) -> list[RunFolder]:
    """The runs that have finished a first stage with this one's settings, data, code and environment."""
    own, stage, alike = run.folder, run.info.stages[0], []
    definition = Definition.read(own)
    for other in map(RunFolder, runs_in(own.path.parent)):
        with suppress(UserError):  # A run that can't be read is no source.
            if (
                not other.results().get(stage, {}).get("finished")
                or first_stage_key(other.config(), stage) != key
            ):
                continue
            changes = compare(Definition.read(other), definition)
            # The key covers the settings of the first stage, apart from Python's constants.
            constants = [name for name in (*changes.settings, *changes.opaque) if name.startswith("%")]
            differences = (changes.code, changes.files, changes.data, changes.environment, constants)
            is_exact = changes.is_code_known and not other.info().exact_until
            if is_exact and not any(differences) and other.info().definition() == run.info.definition():
                alike.append(other)
    return alike


def _adopt(run: Run, sources: list[RunFolder]) -> None:
    """A later stage may build an asset that the first one uses. So those are compared, as is the start."""
    first, *later = run.stages()
    record_history(run)
    for stage in later:  # in the order in which training builds them
        initial_state(run, build_job(run, stage))
    state = starting_state(run, build_job(run, first))
    weights = {
        f"{field}/{name}": leaf_digest(tensor)
        for field in ("params", "buffers", "frozen")
        for name, tensor in getattr(state, field).items()
    }

    def copy_from_first_fit() -> None:
        for source in sources:
            checkpoints = Checkpoints(source, first.name)
            if _fits(run, checkpoints, weights):
                log.info(f"Copying stage {first.name} from {source.path}, which has trained the same one.")
                return _copy(checkpoints, run)
        return None

    run.group.from_rank_0(copy_from_first_fit)


def _fits(run: Run, source: Checkpoints, weights: dict[str, str]) -> bool:
    with suppress(UserError):
        manifests = [checkpoint_format.verified_manifest(source.path(step)) for step in source.steps()]
        return (
            bool(manifests)
            and manifests[-1].step == source.run.results()[source.stage]["step"]
            and weights.items() <= manifests[0].digests().items()
            and run.assets.agrees_with(source.run.path)
            and not source.lost_frozen()
            and not any(logs.fault(source.run.path, *each) for each in manifests[-1].log_sizes.items())
        )
    return False


def _copy(source: Checkpoints, run: Run) -> None:
    """The checkpoints come last and at once. Without them, the next launch starts the folder anew."""
    origin, folder, stage, manifests = source.run, run.folder, source.stage, source.manifests()
    for name, size in manifests[0].log_sizes.items():
        with atomic(folder.path / name) as partial, (origin.path / name).open("rb") as lines:
            partial.write_bytes(lines.read(size))
    for manifest in reversed(manifests):
        logs.record_checksums(folder.path, manifest.log_sizes)

    with open_writers(folder, stage, 0, run.experiment.wandb) as writers:
        for line in logs.lines_of(folder.path, METRICS, stage):
            step = line.pop("step")
            values = grouped({name: x for name, x in line.items() if isinstance(x, int | float)})
            for writer in writers:
                writer.write(Point(step, values, [], None))
            for name in (f"figures/{stage}_{step}.png", f"{SAMPLED}/{stage}/{step}.json"):
                if (origin.path / name).exists() and not origin.checksums.fault(name):
                    folder.checksums.write(name, (origin.path / name).read_bytes())

    for shared in {checkpoint_format.shared_folder(source.path(0), each) for each in manifests}:
        if shared:
            with atomic(folder.path / shared.parent.name / shared.name, is_only_writer=True) as partial:
                shutil.copytree(shared, partial, copy_function=_copy_to_disk)
    with atomic(folder.path / "checkpoints", is_only_writer=True) as partial:
        for step in source.steps():
            shutil.copytree(source.path(step), partial / stage / str(step), copy_function=_copy_to_disk)
    folder.write_result(stage, manifests[0].result())


def _copy_to_disk(source: str, target: str) -> None:
    shutil.copyfile(source, target)
    sync(Path(target))
