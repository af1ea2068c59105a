"""Turns a request into a run: a new one, a resumed one, or a fork."""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from purestep import ARITHMETIC_VERSION
from purestep.config import config, gin_syntax, trust
from purestep.config.experiment import Experiment
from purestep.config.settings import bound_values, parameter_name
from purestep.core.shards import local_shards
from purestep.driver import repair
from purestep.driver.forks import require_same_origin, with_origin
from purestep.driver.gpu_defaults import with_fitting_evaluation, with_gpu_defaults
from purestep.driver.lengthening import LENGTHS
from purestep.driver.request import Built, Request, refuse
from purestep.driver.run import Run, provenance_of, trusted_search_paths
from purestep.driver.starts import copy_assets, require_start_weights
from purestep.runtime import environment
from purestep.runtime.process_group import ProcessGroup
from purestep.store import migrations
from purestep.store.assets import AssetStore
from purestep.store.checkpoints import Checkpoints
from purestep.store.definition import Changes, Definition, compare, list_pairs
from purestep.store.findings import read_findings
from purestep.store.provenance import Provenance
from purestep.store.run_folder import RunFolder, RunInfo
from purestep.tasks.interface import Sources
from purestep.utils import allocator
from purestep.utils.errors import require, some
from purestep.utils.writing import WriteError

log = logging.getLogger("purestep")

# A fork takes its origin's state, so these would have no effect on it, or make the state unfit.
_STARTS = {
    "Experiment.seed",
    "Stage.start_from",
    "Weights.path",
    "Vision.weights",
    "Stage.optimizer",
    "Stage.frozen",
    "fit.model",
}


@dataclass(frozen=True)
class Plan:
    """What a request would train. `info` is a stored run's, with the request's paths, if it resumes one."""

    config: gin_syntax.Config
    info: RunInfo
    definition: Definition
    search_paths: list[str]
    is_new: bool = True


def plan_run(
    request: Request, group: ProcessGroup, machine: dict[str, str], base: RunFolder | None = None
) -> tuple[Experiment, Plan]:
    """Builds the request's experiment. It reads no data, and writes nothing.

    Args:
        machine: the description of the environment.
        base: the run that is resumed or forked, if any. It gives what the request leaves open.
    """
    import_paths: list[str] = []
    search_paths: list[str] = []
    if request.built:
        experiment, used = request.built.experiment, request.built.description
    else:
        if request.gin_files or not base:
            requested = request.config or gin_syntax.read(request.gin_files)
            requested = with_gpu_defaults(requested, base, group.device)
            if base:
                requested = migrations.migrate_request(requested, base.config(), base.info().environments)
            search_paths = [str(gin_syntax.find(file).resolve().parent) for file in request.gin_files]
            import_paths = search_paths
        else:
            requested, import_paths = base.config(), base.info().import_paths
            search_paths = trusted_search_paths(base, request.trust_code)
        if base:
            requested = migrations.with_implied_encoding(
                requested, base.path, base.info().with_data(request.data).data
            )
        experiment, used = config.build(requested.overridden(request.bindings), search_paths)
        if not base and group.device.type == "cuda":
            requested = with_fitting_evaluation(requested, experiment, experiment.shards or group.size)
            experiment, used = config.build(requested.overridden(request.bindings), search_paths)
    machine = machine | environment.describe_rounding(group.device)  # The user's modules are imported by now.

    inherited = base.info() if base else None
    info = RunInfo(
        stages=[stage.name for stage in experiment.stages],
        shards=experiment.shards or (inherited.shards if inherited else group.size),
        threads=experiment.threads or (inherited.threads if inherited else torch.get_num_threads()),
        data=inherited.data if inherited else None,
        import_paths=import_paths,
        environments=[machine],
    ).with_data(request.data)
    provenance = request.built.provenance if request.built else provenance_of(used, with_inputs=True)
    definition = Definition(bound_values(used, info.shards, info.threads), provenance, [machine])
    return experiment, Plan(used, info, definition, search_paths)


@contextmanager
def launch(request: Request, group: ProcessGroup, into: Path | None = None) -> Iterator[Run]:
    """Holds the run's folder. With `into`, the run starts anew there, and its own folder is left alone.

    A run with other settings or data is refused here. Edits are judged later, by `resuming.resume`, and
    until then a stored run's definition stays as it is.
    """
    folder = request.folder() if into is None else RunFolder(into)
    machine = _describe_machines(group)
    with ExitStack() as stack:
        plan = group.from_rank_0(lambda: _claim_folder(request, folder, group, machine, stack))
        built = request.built
        experiment = built.experiment if built else config.build(plan.config, plan.search_paths)[0]
        environment.prepare(plan.info.threads, experiment.deterministic)
        if group.device.type == "cpu":
            allocator.keep_freed_memory()
        assets = AssetStore(folder.path, group, writable=True)
        run = Run(folder, experiment, plan.info, group, assets, plan.config, plan.definition, request=request)
        sources = run.sources()
        _require_same_data_everywhere(group, sources)
        if plan.is_new:
            provenance, changes = group.from_rank_0(partial(_start_folder, run, sources)), Changes()
        else:
            provenance, changes = group.from_rank_0(partial(_compare_with_folder, run, request, sources))
        definition = replace(plan.definition, provenance=provenance)
        if not plan.is_new:
            run.findings.update(
                group.from_rank_0(lambda: read_findings(folder, is_edited=bool(changes.code)))
            )
        run = replace(
            run, definition=definition, is_new=plan.is_new, changes=changes, has_sources=bool(sources)
        )
        del sources
        try:
            yield run
        except WriteError as error:
            raise WriteError(
                f"{error} Earlier checkpoints are intact, and the same command resumes."
            ) from None


def _start_folder(run: Run, sources: Sources) -> Provenance:
    provenance = run.define_with(sources).provenance
    run.folder.write_sources(sources)
    copy_assets(run)
    provenance.copy_code(run.folder, run.config.imports)
    provenance.write(run.folder)
    run.folder.write_readings(run.readings)
    return provenance


def _compare_with_folder(run: Run, request: Request, sources: Sources) -> tuple[Provenance, Changes]:
    """Returns the provenance that the run will have if it goes on, and what has changed."""
    repair.rebuild_sources(run.folder, sources)
    stored, now = Definition.read(run.folder, is_tolerant=True), run.define_with(sources)
    changes = compare(stored.as_last_launched(), now)
    if changes.data:
        refuse(request, f"was trained on other data: {some(list(changes.data.values()))}")
    repair.set_aside_corrupt_files(run.folder)
    return stored.provenance.continued_by(now.provenance), changes


def open_built(path: Path, built: Built, group: ProcessGroup) -> Run:
    """Opens a stored run to read it, with the objects that it was trained with."""
    folder, request = RunFolder.existing(path), Request(workdir=path, built=built)
    experiment, plan = plan_run(request, group, environment.describe(group.device), folder)
    _require_same_settings(request, plan.definition, may_be_longer=False)
    environment.prepare(plan.info.threads, experiment.deterministic)
    assets = AssetStore(folder.path, group, writable=False)
    return Run(
        folder,
        experiment,
        folder.info(),
        group,
        assets,
        plan.config,
        plan.definition,
        findings=read_findings(folder),
    )


def _describe_machines(group: ProcessGroup) -> dict[str, str]:
    """Returns rank 0's environment, with how those of the other processes differ from it."""
    first, *others = group.gather(environment.describe(group.device))
    unlike = sorted({change for other in others for change in environment.changes(first, other)})
    return first | ({environment.OTHER_PROCESSES: "; ".join(unlike)} if unlike else {})


def _require_same_data_everywhere(group: ProcessGroup, sources: Sources) -> None:
    if group.size == 1:
        return
    first, *others = group.gather(hashlib.sha256(json.dumps(sources, sort_keys=True).encode()).digest())
    for rank, digest in enumerate(others, 1):
        require(digest == first, f"Process {rank} sees other data than process 0. Make them equal.")


def _claim_folder(
    request: Request, folder: RunFolder, group: ProcessGroup, machine: dict[str, str], stack: ExitStack
) -> Plan:
    """Locks the folder, and starts it if the run is new. It checks all that it can before that."""
    require(
        request.fork_from or (request.stage, request.step) == (None, None),
        "--stage and --step go with --from.",
    )
    parent = RunFolder.existing(request.fork_from) if request.fork_from else None
    require(
        not parent or parent.path.resolve() != folder.path.resolve(),
        "A fork needs another --workdir than its origin.",
    )
    base = folder if folder.is_run() and (folder.has_trained() or not parent) else parent
    if request.gin_files or request.built:
        base = base if base and base.has_trained() else parent
    else:
        base = RunFolder.existing((base or request.folder()).path)
    experiment, plan = plan_run(request, group, machine, base)
    info, inherited = plan.info, base.info() if base else None
    _check_fit(experiment, info, group)
    if not (parent or (folder.is_run() and folder.has_trained())):
        require_start_weights(experiment)
    trust.trust_files(map(Path, plan.definition.provenance.files.values()))

    stack.enter_context(folder.locked())
    if folder.is_run() and folder.has_trained():
        _require_resumable(request, folder, plan.definition)
        info = replace(folder.info(), data=info.data, import_paths=info.import_paths)
        return replace(plan, info=info, is_new=False)
    if parent:
        info = with_origin(request, parent, experiment, info, plan.definition)
    elif inherited and inherited.origin:  # A fork that was killed before its first checkpoint.
        info = replace(info, stages=inherited.stages, origin=inherited.origin)
    start = {"stage": info.stages[0], "step": info.first_step(info.stages[0])}
    info = replace(info, launches=[start | {"arithmetic": ARITHMETIC_VERSION, "environment": 0}])
    if unlike := machine.get(environment.OTHER_PROCESSES):
        info = replace(
            info, exact_until=start | {"cause": f"its processes run on unlike machines ({unlike})"}
        )
    folder.start(info, plan.config)
    return replace(plan, info=info)


def _check_fit(experiment: Experiment, info: RunInfo, group: ProcessGroup) -> None:
    local_shards(info.shards, group.rank, group.size)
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


def _require_resumable(request: Request, folder: RunFolder, now: Definition) -> None:
    for stage, result in ({} if folder.result_fault() else folder.results()).items():
        require(
            any(Checkpoints(folder, stage).folder.glob("[0-9]*")) or not result["step"],
            f"The checkpoints of stage {stage} are gone from {folder.path}, and training again would "
            "overwrite its logs. Restore them, or choose another --workdir.",
        )
    _require_same_settings(request, now, may_be_longer=True)
    if request.fork_from:
        require_same_origin(request, folder)


def _require_same_settings(request: Request, now: Definition, may_be_longer: bool) -> None:
    """This comes before the data is read, which other settings may do otherwise. `resume` judges lengths."""
    changes = compare(Definition.read(request.folder(), with_sources=False, is_tolerant=True), now)
    names = set(map(parameter_name, changes.settings))
    lengths = LENGTHS | (request.built.lengths if request.built else set())
    if names - lengths or (names and (request.config or not may_be_longer)):
        problem = f"holds a different experiment ({some(list_pairs(changes.settings), 8)})"
        if request.built and "Experiment.seed" in names:
            problem += ". Unless it is given, the seed is that of torch.manual_seed"
            if request.built.function == "fit":
                problem += ". To keep the run's, say resume=True"
        is_longer = bool(names & {*lengths, "Experiment.stages"})
        refuse(request, problem, has_other_start=bool(names & _STARTS), is_longer=is_longer)
    if changes.files:
        refuse(request, f"was started from other files: {some(changes.files)}", has_other_start=True)
