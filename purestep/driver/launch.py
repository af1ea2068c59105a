"""Turns a command line into a run: a new one, a resumed one, or a fork."""

import hashlib
import json
import logging
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import torch

from purestep.base.errors import UserError, require, some
from purestep.base.writing import WriteError
from purestep.config import config, gin_syntax
from purestep.config.experiment import Experiment
from purestep.core.shards import local_shards
from purestep.driver import repair
from purestep.driver.run import Run, provenance_of
from purestep.driver.starts import copy_assets, require_start_weights
from purestep.runtime import allocator, environment
from purestep.runtime.process_group import ProcessGroup
from purestep.store.assets import AssetStore
from purestep.store.checkpoints import Checkpoints, last_trained_stage
from purestep.store.provenance import Provenance, changed_code
from purestep.store.run_folder import PROVENANCE, RunFolder, RunInfo
from purestep.store.sources import changed_sources
from purestep.tasks.interface import Sources

log = logging.getLogger("purestep")


@dataclass(frozen=True)
class Built:
    """An experiment that is made of Python objects, with bindings that describe it and its code's modules."""

    experiment: Experiment
    description: gin_syntax.Config
    modules: Sequence[str]
    objects: Mapping[str, str]  # as for `Provenance.of`

    def provenance(self) -> Provenance:
        owners = {"Experiment": self.experiment, "Stage": self.experiment.stages[0]}
        effective = {
            f"{name}.{field}": repr(value)
            for name, owner in owners.items()
            for field, value in vars(owner).items()
            if isinstance(value, int | float | str) and field not in ("shards", "threads")
        }
        return Provenance.of(effective, self.modules, self.objects)


@dataclass(frozen=True)
class Request:
    """The arguments of the training command, or else a `built` experiment and its `workdir`."""

    gin_files: Sequence[str] = ()
    bindings: Sequence[str] = ()
    data: Path | None = None
    workdir: Path | None = None
    fork_from: Path | None = None
    stage: str | None = None
    step: int | None = None
    built: Built | None = None

    def folder(self) -> RunFolder:
        if self.workdir is not None:
            return RunFolder(self.workdir.expanduser())
        require(self.fork_from is None, "A fork needs a folder of its own: give --workdir.")
        require(self.gin_files, "Give --gin_file to start a run, or --workdir to resume one.")
        return RunFolder(Path("runs") / Path(self.gin_files[0]).stem)


@dataclass(frozen=True)
class _Plan:
    config: gin_syntax.Config
    info: RunInfo
    provenance: Provenance
    is_new: bool


@dataclass(frozen=True)
class Preview:
    """What a request would train as a new run."""

    experiment: Experiment
    config: gin_syntax.Config
    provenance: Provenance
    data: Path | None
    processes: int

    def is_held_by(self, folder: RunFolder, as_new: bool = False) -> bool:
        """Whether that run has this path to its data, and settings with which the request may resume it.

        `as_new`, it must have all those that a new run would get here.
        """
        info, own = folder.info(), self.experiment
        shards, threads = (self.processes, torch.get_num_threads()) if as_new else (info.shards, info.threads)
        wanted = replace(info, shards=own.shards or shards, threads=own.threads or threads)
        changes = _changed_settings(folder, self.config, wanted, self.provenance)
        if info.origin or any(as_new or not config.is_mutable_on_resume(name) for name in changes):
            return False
        return replace(info, data=None).with_data(self.data).data == info.data


def preview(request: Request, group: ProcessGroup) -> Preview:
    """It reads no data, and touches no folder."""
    experiment, used, _ = _requested(request, None, group.device, is_resumed=False)
    return Preview(experiment, used, provenance_of(used), request.data, group.size)


@contextmanager
def launch(request: Request, group: ProcessGroup, into: Path | None = None) -> Iterator[Run]:
    """Holds the run's folder. With `into`, the run starts anew there, and its own folder is left alone."""
    folder = request.folder() if into is None else RunFolder(into)
    with ExitStack() as stack:
        plan = group.from_rank_0(lambda: _plan(request, folder, group, stack))
        built, paths = request.built, plan.info.import_paths
        experiment = built.experiment if built else config.build(plan.config, paths, not plan.is_new)[0]
        environment.prepare(plan.info.threads, experiment.deterministic)
        if group.device.type == "cpu":
            allocator.keep_freed_memory()
        run = Run(folder, experiment, plan.info, group, AssetStore(folder.path, group, writable=True))
        sources = run.sources()
        _compare_machines(group, sources)
        if group.is_rank_0:
            if plan.is_new:
                folder.write_sources(sources)
                copy_assets(run)
            else:
                repair.rebuild_sources(folder, sources)
                if changes := changed_sources(folder.sources(), sources):
                    _refuse(request, folder, f"was trained on other data: {some(list(changes.values()))}")
                repair.set_aside_corrupt_files(folder)
                folder.write_config(plan.config)
                folder.write_info(plan.info)
            plan.provenance.write(folder)
            folder.write_readings(run.readings)
        del sources
        try:
            yield run
        except WriteError as error:
            raise WriteError(
                f"{error} Earlier checkpoints are intact, and the same command resumes."
            ) from None


def open_built(path: Path, built: Built, group: ProcessGroup) -> Run:
    """Opens a stored run to read it, with the objects that it was trained with."""
    folder = RunFolder.existing(path)
    info, provenance = folder.info(), built.provenance()
    _require_same_settings(Request(workdir=path, built=built), folder, built.description, info, provenance)
    environment.prepare(info.threads, built.experiment.deterministic)
    assets = AssetStore(folder.path, group, writable=False)
    return Run(folder, built.experiment, info, group, assets, provenance=provenance)


def _compare_machines(group: ProcessGroup, sources: Sources) -> None:
    if group.size == 1:
        return
    digest = hashlib.sha256(json.dumps(sources, sort_keys=True).encode()).digest()
    (own_digest, own), *others = group.gather((digest, environment.describe(group.device)))
    for rank, (other_digest, other) in enumerate(others, 1):
        require(
            other_digest == own_digest, f"Process {rank} sees other data than process 0. Make them equal."
        )
        if changed := environment.changes(own, other):
            log.warning(f"Process {rank} runs elsewhere, so a replay may differ: {'; '.join(changed)}.")


def _plan(request: Request, folder: RunFolder, group: ProcessGroup, stack: ExitStack) -> _Plan:
    """Checks all that it can before it touches the folder."""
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
    experiment, used, import_paths = _requested(
        request, base, group.device, is_resumed=folder.is_run() and folder.has_trained()
    )
    provenance = request.built.provenance() if request.built else provenance_of(used)

    inherited = base.info() if base else None
    info = RunInfo(
        stages=[stage.name for stage in experiment.stages],
        shards=experiment.shards or (inherited.shards if inherited else group.size),
        threads=experiment.threads or (inherited.threads if inherited else torch.get_num_threads()),
        data=inherited.data if inherited else None,
        import_paths=import_paths,
        environments=[environment.describe(group.device)],
    ).with_data(request.data)
    _check_fit(experiment, info, group)

    if not (parent or (folder.is_run() and folder.has_trained())):
        require_start_weights(experiment)

    stack.enter_context(folder.locked())
    if folder.is_run() and folder.has_trained():
        info = _resumed(request, folder, used, info, provenance)
        return _Plan(used, info, _continued(folder, provenance), is_new=False)
    if parent:
        info = _forked(request, parent, experiment, info)
    elif inherited and inherited.origin:  # A fork that was killed before its first checkpoint.
        info = replace(info, stages=inherited.stages, origin=inherited.origin)
    folder.start(info, used)
    return _Plan(used, info, provenance, is_new=True)


def _requested(
    request: Request, base: RunFolder | None, device: torch.device, is_resumed: bool
) -> tuple[Experiment, gin_syntax.Config, list[str]]:
    """The experiment, the bindings that it uses, and the folders in which to look for its modules."""
    if request.built:
        return request.built.experiment, request.built.description, []
    if request.gin_files or not base:
        requested = _with_new_defaults(gin_syntax.read(request.gin_files), base, device)
        import_paths = [str(gin_syntax.find(file).resolve().parent) for file in request.gin_files]
    else:
        requested, import_paths = base.config(), base.info().import_paths
    return *config.build(requested.overridden(request.bindings), import_paths, is_resumed), import_paths


def _with_new_defaults(
    requested: gin_syntax.Config, base: RunFolder | None, device: torch.device
) -> gin_syntax.Config:
    """Puts the defaults of new runs before the bindings. A run that goes on from `base` keeps its own."""
    names = ["new_run", "gpu"] if base or device.type == "cuda" else ["new_run"]
    defaults = gin_syntax.read([gin_syntax.CONFIG_ROOT / f"gin/{name}.gin" for name in names]).bindings
    if base:
        stored = base.config().values()
        defaults = [each._replace(value=stored[each.key]) for each in defaults if each.key in stored]
    return gin_syntax.Config(requested.imports, [*defaults, *requested.bindings])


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


def _resumed(
    request: Request, folder: RunFolder, used: gin_syntax.Config, wanted: RunInfo, provenance: Provenance
) -> RunInfo:
    stored = folder.info()
    for stage, result in ({} if folder.result_fault() else folder.results()).items():
        require(
            any(Checkpoints(folder, stage).folder.glob("[0-9]*")) or not result["step"],
            f"The checkpoints of stage {stage} are gone from {folder.path}, and training again would "
            "overwrite its logs. Restore them, or choose another --workdir.",
        )
    _require_same_settings(request, folder, used, wanted, provenance)
    if request.fork_from:
        origin = stored.origin or {}
        asked = {
            "run": str(request.fork_from.expanduser().resolve()),
            "stage": request.stage,
            "step": request.step,
        }
        require(
            all(value in (None, origin.get(name)) for name, value in asked.items()),
            f"{folder.path} holds a run that is not this fork. Choose another --workdir, "
            f"or drop --from to resume it.",
        )
    environments = stored.environments
    if wanted.environments[-1] != environments[-1]:
        if changed := environment.changes(environments[-1], wanted.environments[-1]):
            log.warning(
                f"The environment has changed, so bits may differ from an unbroken run's: "
                f"{'; '.join(changed)}."
            )
        environments = environments + wanted.environments
    return replace(stored, data=wanted.data, import_paths=wanted.import_paths, environments=environments)


def _require_same_settings(
    request: Request, folder: RunFolder, used: gin_syntax.Config, wanted: RunInfo, provenance: Provenance
) -> None:
    listed = [
        f"{name}: {old} -> {new}"
        for name, (old, new) in _changed_settings(folder, used, wanted, provenance).items()
        if not config.is_mutable_on_resume(name)
    ]
    if listed:
        _refuse(request, folder, f"holds a different experiment ({some(listed, 8)})")


def _changed_settings(
    folder: RunFolder, used: gin_syntax.Config, wanted: RunInfo, provenance: Provenance
) -> dict[str, tuple[str, str]]:
    changes = config.differences(folder.settings(), config.settings(used, wanted.shards, wanted.threads))
    stored = _stored_provenance(folder)
    return (
        config.effective_differences(changes, stored.effective, provenance.effective) if stored else changes
    )


def _stored_provenance(folder: RunFolder) -> Provenance | None:
    if fault := folder.checksums.fault(PROVENANCE):
        log.warning(f"{fault}. It starts anew, so a change to the code or to a default may go unnoticed.")
        return None
    return Provenance.read(folder)


def _continued(folder: RunFolder, now: Provenance) -> Provenance:
    """An edit may be the very fix that lets the run go on. So it is recorded, and not refused."""
    stored = _stored_provenance(folder)
    if stored and (edits := changed_code(stored.code[-1], now.code[-1])):
        log.warning(f"The code has changed, so bits may differ from an unbroken run's: {'; '.join(edits)}.")
    return stored.continued_by(now) if stored else now


def _refuse(request: Request, folder: RunFolder, problem: str) -> NoReturn:
    require(not request.built, f"{folder.path} {problem}. Nothing was changed. Choose another workdir.")
    flags = [
        *(f"--gin_file={file}" for file in request.gin_files),
        *(f"--gin_bindings={binding}" for binding in request.bindings),
        *([f"--data={request.data}"] if request.data else []),
        f"--from={folder.path}",
        f"--workdir={folder.path}_fork",
    ]
    raise UserError(
        f"{folder.path} {problem}. Nothing was changed. Choose another --workdir to start afresh. Or fork "
        "the run with its optimizer state, from its latest checkpoint or from a --stage and --step:\n"
        f"  purestep {shlex.join(flags)}"
    )


def _forked(request: Request, parent: RunFolder, experiment: Experiment, info: RunInfo) -> RunInfo:
    checkpoints = last_trained_stage(parent, request.stage)
    step = checkpoints.steps()[-1] if request.step is None else request.step
    checkpoints.require_step(step)
    require(
        checkpoints.stage in info.stages, f"This configuration has no stage {checkpoints.stage} to continue."
    )
    last = experiment.stages[-1]
    require(
        checkpoints.stage != last.name or isinstance(last.steps, str) or step < last.steps,
        f"A fork from step {step} of {last.name} would have no steps left. Raise STEPS, or start earlier "
        f"with --stage and --step. That stage has checkpoints at: {some(checkpoints.steps(), 20)}.",
    )
    log.info(f"Forking from step {step} of stage {checkpoints.stage}. No setting changes what came before.")
    origin = {"run": str(parent.path.resolve()), "stage": checkpoints.stage, "step": step}
    return replace(info, stages=info.stages[info.stages.index(checkpoints.stage) :], origin=origin)
