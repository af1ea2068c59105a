"""Opens a run for training: a new one, a resumed one, or a fork."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from purestep.config import trust
from purestep.config.build import build_experiment
from purestep.core.shards import local_shards
from purestep.driver.forks import add_origin
from purestep.driver.launch_record import add_first_launch, record_first_launch
from purestep.driver.request import BuiltExperiment, Request
from purestep.driver.resume.resume import compare_data_and_code, require_resumable, require_same_settings
from purestep.driver.run import Run
from purestep.driver.run_spec import RunSpec, specify_run
from purestep.runtime import environment
from purestep.runtime.process_group import ProcessGroup
from purestep.stage import Experiment
from purestep.store.assets import AssetStore
from purestep.store.definition import Changes
from purestep.store.run_folder import RunFolder, RunInfo, read_findings
from purestep.task import Sources
from purestep.utils import allocator
from purestep.utils.errors import join_some, require
from purestep.utils.hashing import hash_json
from purestep.utils.writing import WriteError


@contextmanager
def launch(request: Request, group: ProcessGroup, into: Path | None = None) -> Iterator[Run]:
    """Locks a run's folder, builds its experiment and reads its data. Give the run to `train`.

    A stored run with other settings or data is refused here. Edits to its code are judged later, by
    `resume_run`, and until then its stored definition stays as it is.

    Args:
        request: what the user has asked for.
        group: the processes that train. Each must make this call.
        into: a folder where the run starts anew, as for a dry run. The request's own is then left alone.
    """
    folder = request.folder() if into is None else RunFolder(into)
    machine = _describe_machines(group)
    with ExitStack() as lock:
        spec = group.from_rank_0(lambda: _claim_folder(request, folder, group, machine, lock))
        experiment = (
            request.built.experiment if request.built else build_experiment(spec.config, spec.search_paths)[0]
        )
        environment.prepare(spec.info.threads, experiment.deterministic)
        if group.device.type == "cpu":
            allocator.keep_freed_memory()
        assets = AssetStore(folder.path, group, writable=True)
        run = Run(
            folder, experiment, spec.info, group, assets, spec.config, spec.definition, request, spec.is_new
        )
        _require_shared_folder(run)
        run = _read_data(run)
        try:
            yield run
        except WriteError as error:
            raise WriteError(
                f"{error} Earlier checkpoints are intact, and the same command resumes."
            ) from None


def open_built_run(path: Path, built: BuiltExperiment, group: ProcessGroup) -> Run:
    """Opens a stored run of `fit` to read it. No configuration can build such a run.

    Args:
        path: the run's folder.
        built: the objects that it was trained with.
        group: the processes that take part.
    """
    folder = RunFolder.open(path)
    request = Request(workdir=path, built=built)
    experiment, spec = specify_run(request, group, environment.describe(group.device), folder)
    require_same_settings(request, spec.definition, may_be_longer=False)
    environment.prepare(spec.info.threads, experiment.deterministic)
    assets = AssetStore(folder.path, group, writable=False)
    findings = read_findings(folder)
    return Run(
        folder, experiment, folder.info(), group, assets, spec.config, spec.definition, findings=findings
    )


def _describe_machines(group: ProcessGroup) -> dict[str, str]:
    """Returns rank 0's environment, with how those of the other processes differ from it."""
    first, *others = group.gather(environment.describe(group.device))
    differences = sorted(
        {change for other in others for change in environment.list_differences(first, other)}
    )
    if differences:
        return first | {environment.OTHER_PROCESSES: "; ".join(differences)}
    return first


def _claim_folder(
    request: Request, folder: RunFolder, group: ProcessGroup, machine: dict[str, str], lock: ExitStack
) -> RunSpec:
    """Locks the folder until `lock` closes, and starts it if the run is new. It first checks all it can."""
    parent = _open_parent(request, folder)
    base = _choose_base(request, folder, parent)
    experiment, spec = specify_run(request, group, machine, base)
    base_info = base.info() if base else None
    _require_launchable(experiment, spec.info, group)
    if not parent and not _has_trained(folder):
        _require_start_weights(experiment)
    trust.trust_files(map(Path, spec.definition.provenance.files.values()))

    lock.enter_context(folder.lock())
    if _has_trained(folder):
        require_resumable(request, folder, spec.definition)
        info = replace(folder.info(), data=spec.info.data, import_paths=spec.info.import_paths)
        return replace(spec, info=info, is_new=False)

    info = spec.info
    if parent:
        info = add_origin(request, parent, experiment, info, spec.definition)
    elif base_info and base_info.origin:  # A fork that was killed before its first checkpoint.
        info = replace(info, stages=base_info.stages, origin=base_info.origin)
    info = add_first_launch(info, machine)
    folder.start(info, spec.config)
    return replace(spec, info=info)


def _has_trained(folder: RunFolder) -> bool:
    return folder.is_run() and folder.has_trained()


def _open_parent(request: Request, folder: RunFolder) -> RunFolder | None:
    """Returns the run that the request forks, if it forks one."""
    if not request.fork_from:
        require(request.stage is None and request.step is None, "--stage and --step go with --from.")
        return None
    parent = RunFolder.open(request.fork_from)
    require(parent.path.resolve() != folder.path.resolve(), "A fork needs another --workdir than its origin.")
    return parent


def _choose_base(request: Request, folder: RunFolder, parent: RunFolder | None) -> RunFolder | None:
    """Returns the stored run that gives what the request leaves open, if there is one."""
    if _has_trained(folder):
        return folder
    if request.gin_files or request.built:
        return parent
    # The request has no configuration, so it needs a stored one.
    return parent or RunFolder.open(request.folder().path)


def _require_launchable(experiment: Experiment, info: RunInfo, group: ProcessGroup) -> None:
    """Raises unless the shards fit the processes and the batches, and the data is there."""
    for stage in experiment.stages:
        local_shards(info.shards, group.rank, group.size, is_interleaved=stage.fsdp)
    require(info.data or not experiment.needs_data, "This experiment has no built-in data: give --data=PATH.")
    require(
        info.data is None or Path(info.data).exists(),
        f"The run's data, {info.data}, is no longer there. Give its new path with --data.",
    )
    for stage in experiment.stages:
        require(
            stage.batch_size >= info.shards,
            f"Stage {stage.name} has a batch of {stage.batch_size}, "
            f"too few examples for SHARDS={info.shards}.",
        )


def _require_start_weights(experiment: Experiment) -> None:
    """Raises if a stage's weights are missing, which a later stage would find out only in its turn."""
    for stage in experiment.stages:
        if stage.start_from and stage.start_from.path:
            path = stage.start_from.path
            require(
                Path(path).expanduser().exists(),
                f"Stage {stage.name} starts from {path}, which doesn't exist. For an earlier stage of this "
                "run, bind Stage.start_from=@Weights() and Weights.stage.",
            )


def _require_shared_folder(run: Run) -> None:
    if any(map(run.is_sharded, run.stages())):
        blind = [rank for rank, sees in enumerate(run.group.gather(run.folder.is_run())) if not sees]
        require(
            not blind,
            f"With fsdp every process writes a part of each checkpoint, but process {join_some(blind)} can't "
            f"see {run.folder.path}. Put it on a file system that all machines share.",
        )


def _read_data(run: Run) -> Run:
    """Records the data's digests for a new run, or compares them for a stored one. Returns the whole run."""
    group = run.group
    sources = run.collect_sources()
    _require_same_data_everywhere(group, sources)
    if run.is_new:
        provenance = group.from_rank_0(lambda: record_first_launch(run, sources))
        changes = Changes()
    else:
        provenance, changes = group.from_rank_0(lambda: compare_data_and_code(run, sources))
        run.findings.update(
            group.from_rank_0(lambda: read_findings(run.folder, is_edited=bool(changes.code)))
        )
    definition = replace(run.definition, provenance=provenance)
    return replace(run, definition=definition, changes=changes, has_sources=bool(sources))


def _require_same_data_everywhere(group: ProcessGroup, sources: Sources) -> None:
    if group.size == 1:
        return
    first_digest, *other_digests = group.gather(hash_json(sources))
    for rank, digest in enumerate(other_digests, 1):
        require(digest == first_digest, f"Process {rank} sees other data than process 0. Make them equal.")
