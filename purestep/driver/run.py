"""An open run: its folder, its experiment and its processes."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

from torch import nn

from purestep.config import config, settings, trust
from purestep.config.experiment import Experiment
from purestep.config.gin_syntax import Config
from purestep.config.isolation import Isolation
from purestep.config.overrides import Overrides
from purestep.core.checks.findings import StageChecks, StageFindings
from purestep.core.keys import fold_in, key, seeded
from purestep.core.memory import explaining_lack_of_memory
from purestep.core.shards import local_shards
from purestep.core.state import TrainState
from purestep.core.trees import Params
from purestep.data.images.watching import FileWatch
from purestep.driver.evaluation import Evaluated, evaluate
from purestep.driver.request import Request
from purestep.runtime import environment
from purestep.runtime.prefetching import Prefetcher
from purestep.runtime.process_group import ProcessGroup, alone
from purestep.store import migrations, weights
from purestep.store.assets import AssetStore
from purestep.store.checkpoints import Checkpoints
from purestep.store.definition import Changes, Definition
from purestep.store.findings import read_findings
from purestep.store.named_files import digest_data_files, digest_named_files
from purestep.store.provenance import Provenance
from purestep.store.run_folder import RunFolder, RunInfo
from purestep.task_setup import DriverInternals
from purestep.tasks.interface import Evaluation, Setup, Sources, Stage
from purestep.utils import files
from purestep.utils.errors import UserError
from purestep.utils.user_code import is_library

FEWER_WEIGHTS = (
    "Each process holds all of them. Train fewer, with Stage.lora or Stage.frozen, or take a smaller model. "
    "Pretrained.dtype='bf16' halves a pretrained model's frozen weights."
)
_MODELS_ON_A_GPU: WeakSet[nn.Module] = WeakSet()


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    experiment: Experiment
    info: RunInfo
    group: ProcessGroup
    assets: AssetStore
    config: Config  # the bindings that the experiment uses
    definition: Definition  # as it is now, which may not be as the folder has it
    request: Request | None = None  # of a launch
    is_new: bool = True  # whether that launch has started the folder
    changes: Changes = field(default_factory=Changes)  # since the last launch
    has_sources: bool = True  # whether the tasks give digests of their data
    cache_dir: Path = field(default_factory=files.cache_dir)
    new_weights: bool = True
    memo: dict[str, Any] = field(default_factory=dict)
    overrides: Overrides = field(default_factory=Overrides)  # of the stored configuration
    readings: list[dict[str, Any]] = field(default_factory=list)
    file_watch: FileWatch = field(default_factory=FileWatch)
    findings: dict[str, StageFindings] = field(default_factory=dict)  # of each stage's checks

    def setup(self, stage: Stage) -> Setup:
        checks = StageChecks(
            self.findings.setdefault(stage.name, StageFindings()), self.experiment.deterministic
        )
        return Setup(
            stage=stage,
            seed=self.experiment.seed,
            shards=self.info.shards,
            data=None if self.info.data is None else Path(self.info.data),
            assets=self.assets,
            cache_dir=self.cache_dir,
            device=self.group.device,
            reduce=self.group.reduce(),
            barrier=self.group.barrier,
            environment=environment.cache_key(self.group.device),
            load_weights_=weights.load_backbone_,
            new_weights=self.new_weights,
            first_weights=partial(_first_weights, self.folder, self.info),
            internals=DriverInternals(
                self.memo, self.readings, self.file_watch, checks, self.info.position_offset(stage.name)
            ),
            checks=checks,  # TEMP
        )

    def model(self, stage: Stage) -> nn.Module:
        with seeded(fold_in(key(self.experiment.seed), "model", stage.name), self.group.device):
            model = stage.task.model(self.setup(stage))
            is_in_eval_mode = not any(module.training for module in model.modules())
            if stage.adapters:
                stage.adapters.add_to(model)
            if stage.lora:
                stage.task.add_lora_(self.setup(stage), model, stage.lora)
        if is_in_eval_mode:  # With new layers in training mode, a step would keep the others in eval mode.
            model.eval()
        if self.group.device.type == "cuda":
            if any(earlier is not model for earlier in _MODELS_ON_A_GPU):
                gc.collect()  # A model that is done with has cycles, and would stay beside this one.
            _MODELS_ON_A_GPU.add(model)
        with explaining_lack_of_memory(f"the weights of stage {stage.name}", FEWER_WEIGHTS):
            return model.to(self.group.device)

    def stages(self) -> list[Stage]:
        """The stages that this run trains. A fork skips those before its origin."""
        return [self.experiment.stage(name) for name in self.info.stages]

    def sources(self) -> Sources:
        each = (stage.task.sources(self.setup(stage)) for stage in self.stages())
        return {name: dict(parts) for sources in each for name, parts in sources.items()}

    def define_with(self, sources: Sources) -> Definition:
        """Returns the definition with its data: these `sources` or, if there are none, the data's files."""
        provenance = self.definition.provenance
        if not sources and self.info.data:
            inputs = provenance.inputs | digest_data_files(Path(self.info.data), self.folder.path)
            provenance = replace(provenance, inputs=inputs)
        return replace(self.definition, provenance=provenance, sources=sources)

    def environment(self) -> dict[str, str]:
        """Returns the description of the machine and the libraries that compute now."""
        return self.definition.environments[-1]

    def checkpoints(self, stage: Stage) -> Checkpoints:
        return Checkpoints(self.folder, stage.name)

    def local_shards(self) -> range:
        return local_shards(self.info.shards, self.group.rank, self.group.size)

    def prefetcher(self) -> Prefetcher:
        return Prefetcher(self.group, self.experiment.workers, self.experiment.prefetch_mb)

    def evaluate(
        self,
        stage: Stage,
        evaluation: Evaluation,
        state: TrainState,
        should_stop: Callable[[], object] = bool,
    ) -> Evaluated:
        return evaluate(self.prefetcher(), stage.eval_batch_size, evaluation, state, should_stop)


def _first_weights(folder: RunFolder, info: RunInfo) -> Iterator[Params]:
    seen = set()  # A fork may have been moved to where its origin was.
    while folder.path.resolve() not in seen:
        seen.add(folder.path.resolve())
        yield Checkpoints(folder, info.stages[0]).first_weights()
        if not (info.origin and (folder := RunFolder(Path(info.origin["run"]))).is_run()):
            return
        info = folder.info()


def open_run(
    path: str | Path,
    data: Path | None = None,
    group: ProcessGroup | None = None,
    bindings: Sequence[str] = (),
    trust_code: bool = False,
) -> Run:
    """Opens a stored run to read it, and gives torch that run's threads and algorithms."""
    folder = RunFolder.existing(path)
    run = build_stored(folder, folder.info().with_data(data), group or alone(), bindings, trust_code)
    environment.prepare(run.info.threads, run.experiment.deterministic)
    return run


def build_stored(
    folder: RunFolder, info: RunInfo, group: ProcessGroup, bindings: Sequence[str], trust_code: bool
) -> Run:
    """Builds the configuration of a run or an export, with `bindings` from the command line."""
    search_paths = trusted_search_paths(folder, trust_code)
    stored = migrations.with_implied_encoding(folder.config(), folder.path, info.data)
    experiment, used = config.build(stored.overridden(bindings), search_paths)
    bound = settings.bound_values(used, info.shards, info.threads)
    definition = Definition(bound, provenance_of(used), [environment.describe(group.device)])
    assets = AssetStore(folder.path, group, writable=False)
    findings = read_findings(folder) if folder.is_run() else {}
    return Run(
        folder,
        experiment,
        info,
        group,
        assets,
        used,
        definition,
        overrides=Overrides(used),
        findings=findings,
    )


def trusted_search_paths(folder: RunFolder, trust_code: bool) -> list[str]:
    """Returns where a stored configuration's modules may lie. It raises unless they may be imported."""
    paths = _module_folders(folder)
    if not trust_code:
        own_folders = migrations.find_training_folders(folder.path, paths)
        trust.require_trusted(folder.config().outside_imports(), paths, folder.path, own_folders)
    return paths


def _module_folders(folder: RunFolder) -> list[str]:
    if not folder.is_run() or all(map(is_library, folder.config().outside_imports())):
        return []
    imported_from = []
    with suppress(UserError):
        imported_from = Provenance.read(folder).folders()
    return list(dict.fromkeys([*imported_from, *folder.info().import_paths]))


def provenance_of(built: Config, with_inputs: bool = False) -> Provenance:
    """Returns the defaults and the code of a built configuration, and perhaps the files that it names."""
    effective = settings.effective_values(built)
    mutable = filter(settings.is_mutable_on_resume, {**effective, **settings.bound_values(built, 1, 1)})
    arguments = config.arguments_in_force(built) if with_inputs else {}
    inputs = digest_named_files({settings.short_name(key): value for key, value in arguments.items()})
    return replace(Provenance.of(effective, built.imports), mutable=sorted(mutable), inputs=inputs)


class Scope:
    """Within a user's program, a stored run's code runs under `active`, with the run's own settings."""

    def __init__(self, path: Path) -> None:
        self._isolation = Isolation(_module_folders(RunFolder(path)))

    @contextmanager
    def active(self, run: Run | None = None) -> Iterator[None]:
        """With the threads and algorithms of `run`, once that is open."""
        with self._isolation.active(), environment.preserved():
            if run:
                environment.prepare(run.info.threads, run.experiment.deterministic)
            yield
