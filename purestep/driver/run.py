"""An open run: its folder, its experiment and its processes. A stored run is opened here to be read."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar
from weakref import WeakSet

import torch
from torch import nn

from purestep.config import trust
from purestep.config.build import build_experiment
from purestep.config.gin_syntax import Config
from purestep.config.isolation import Isolation
from purestep.core.checks.findings import StageChecks, StageFindings
from purestep.core.freezing import find_frozen_names
from purestep.core.fsdp.sharded_model import shard_model_
from purestep.core.fsdp.units import find_units
from purestep.core.keys import fold_in, key, seeded
from purestep.core.lazy_tensors import make_lazy, materialize
from purestep.core.memory import explain_lack_of_memory
from purestep.core.state import TrainState
from purestep.core.trees import Params
from purestep.core.weight_places import get_weights, replace_weights_
from purestep.data.images.file_watch import FileWatch
from purestep.driver.evaluation import EvaluationResult, evaluate
from purestep.driver.refusal import refuse
from purestep.driver.request import Request
from purestep.runtime import environment
from purestep.runtime.prefetcher import Prefetcher
from purestep.runtime.process_group import ProcessGroup, single_process_group
from purestep.stage import Experiment, ResolvedStage, Stage, resolve_stage
from purestep.store import migrations, weights
from purestep.store.assets import AssetStore
from purestep.store.checkpoints import Checkpoints
from purestep.store.definition import Changes, Definition, define_config
from purestep.store.provenance import Provenance
from purestep.store.run_folder import RunFolder, RunInfo, read_findings
from purestep.task import Evaluation, Sources
from purestep.task_setup import DriverInternals, Setup
from purestep.utils.cache import cache_dir
from purestep.utils.errors import UserError
from purestep.utils.user_code import is_library

T = TypeVar("T")

FEWER_WEIGHTS = (
    "Split them among several processes with Stage.fsdp=True, or train fewer, with Stage.lora or "
    "Stage.frozen. "
    "Pretrained.dtype='bf16' halves a pretrained model's frozen weights."
)
_MODELS_ON_A_GPU: WeakSet[nn.Module] = WeakSet()


@dataclass(frozen=True)
class Run:
    """A run that `launch` has opened to train it, or `open_run` to read it.

    Attributes:
        folder: the run's folder.
        experiment: the stages and the settings, built.
        info: the contents of run.json.
        group: the processes that take part, and this one's device.
        assets: the run's constants, such as its tokenizer.
        config: the bindings that the experiment uses.
        definition: the settings, the code and the machine as they are now, which may not be as the folder
            has them.
        request: what the launch was asked for. It is None for a run that is only read.
        is_new: whether that launch has started the folder.
        changes: what has changed since the launch before.
        has_sources: whether the tasks give digests of their data.
        cache_dir: the folder for what can be computed again.
        new_weights: False if stored weights will replace those of any model that is built.
        memo: the results of `Setup.memoize`.
        readings: the plan by which each data set was read.
        file_watch: the images that each checkpoint checks for changes.
        findings: what each stage's checks have found, by the stage's name.
        only_exports: whether the model is only written out, and so needn't be in memory.
        weights_on_meta: the names of the weights that each stage's model has been built without.
    """

    folder: RunFolder
    experiment: Experiment
    info: RunInfo
    group: ProcessGroup
    assets: AssetStore
    config: Config
    definition: Definition
    request: Request | None = None
    is_new: bool = True
    changes: Changes = field(default_factory=Changes)
    has_sources: bool = True
    cache_dir: Path = field(default_factory=cache_dir)
    new_weights: bool = True
    memo: dict[str, Any] = field(default_factory=dict)
    readings: list[dict[str, Any]] = field(default_factory=list)
    file_watch: FileWatch = field(default_factory=FileWatch)
    findings: dict[str, StageFindings] = field(default_factory=dict)
    only_exports: bool = False
    weights_on_meta: dict[str, set[str]] = field(default_factory=dict)

    def stages(self) -> list[Stage]:
        """Returns the stages that this run trains. A fork skips those before its origin."""
        return [self.experiment.stage(name) for name in self.info.stages]

    def stages_before(self, stage: Stage) -> list[Stage]:
        """Returns the stages that this run trains before `stage`."""
        return self.stages()[: self.info.stages.index(stage.name)]

    def stages_after(self, stage: Stage) -> list[Stage]:
        """Returns the stages that this run trains after `stage`."""
        return self.stages()[self.info.stages.index(stage.name) + 1 :]

    def origin_of(self, stage: Stage) -> dict[str, Any] | None:
        """Returns the "run" and the "step" that `stage` goes on from, if it is the first stage of a fork."""
        return self.info.origin if stage.name == self.info.stages[0] else None

    def starts_with(self, stage: Stage) -> bool:
        """Returns whether `stage` is the first stage of a run that is no fork."""
        return stage.name == self.info.stages[0] and not self.info.origin

    def starts_untuned(self, stage: Stage) -> bool:
        """Returns whether step 0 of `stage` is a published model as it stands."""
        return self.starts_with(stage) and stage.task.starts_pretrained and not stage.start_from

    def is_sharded(self, stage: Stage) -> bool:
        """Returns whether the state of `stage` is split, which takes `fsdp` and several processes."""
        return stage.fsdp and self.group.size > 1

    def resolve(self, stage: Stage) -> ResolvedStage:
        """Returns `stage` with its length counted in steps, for which its task may read the data."""
        epoch = stage.task.examples(self.setup(stage))
        return resolve_stage(stage, epoch, self.info.position_offset(stage.name))

    def setup(self, stage: Stage) -> Setup:
        """Returns what the task of `stage` is given."""
        findings = self.findings.setdefault(stage.name, StageFindings())
        internals = DriverInternals(
            file_watch=self.file_watch,
            checks=StageChecks(findings, self.experiment.deterministic),
            position_offset=self.info.position_offset(stage.name),
        )
        return Setup(
            stage=stage,
            seed=self.experiment.seed,
            shards=self.info.shards,
            data=None if self.info.data is None else Path(self.info.data),
            assets=self.assets,
            cache_dir=self.cache_dir,
            device=self.group.device,
            reduce=self.group.reduce(stage.fsdp),
            barrier=self.group.barrier,
            environment=environment.cache_key(self.group.device),
            load_weights_=weights.load_backbone_,
            new_weights=self.new_weights,
            first_weights=partial(_read_first_weights, self.folder, self.info),
            memo=self.memo,
            readings=self.readings,
            internals=internals,
            lazy_weights=self.is_sharded(stage) or (stage.fsdp and self.only_exports),
        )

    def build_model(self, stage: Stage) -> nn.Module:
        """Returns a new model for `stage` from the run's seed, with any adapters, on the device."""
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
        with explain_lack_of_memory(f"the weights of stage {stage.name}", FEWER_WEIGHTS):
            self._move_to_device_(model, stage)
        return model

    def _move_to_device_(self, model: nn.Module, stage: Stage) -> None:
        on_meta = {name: weight for name, weight in get_weights(model).items() if weight.is_meta}
        self.weights_on_meta[stage.name] = set(on_meta)
        zeros = {
            name: make_lazy(partial(torch.zeros, x.shape), x.shape, x.dtype) for name, x in on_meta.items()
        }
        if self.is_sharded(stage):
            replace_weights_(model, zeros)
            frozen = find_frozen_names(model, stage.frozen, stage.train_last)
            units = find_units(model, stage.fsdp_units, frozen)
            shard_model_(model, units, self.group.lockstep, self.group.device)
        else:
            replace_weights_(model, {name: materialize(weight) for name, weight in zeros.items()})
            model.to(self.group.device)

    def collect_sources(self) -> Sources:
        """Reads the data, and returns the digests that the tasks of all stages give of it."""
        sources = {}
        for stage in self.stages():
            for name, parts in stage.task.sources(self.setup(stage)).items():
                sources[name] = dict(parts)
        return sources

    def define_with(self, sources: Sources) -> Definition:
        """Returns the definition with its data: these `sources` or, if there are none, the data's files."""
        return self.definition.with_data(sources, self.info.data, self.folder.path)

    def environment(self) -> dict[str, str]:
        """Returns the description of the machine and the libraries that compute now."""
        return self.definition.environments[-1]

    def checkpoints(self, stage: Stage) -> Checkpoints:
        """Returns the checkpoints of `stage`."""
        return Checkpoints(self.folder, stage.name)

    def readers(self, stage: Stage) -> ProcessGroup | None:
        """Returns the processes if they read the tensors for `stage` together, or None if rank 0 does."""
        return self.group if self.is_sharded(stage) else None

    def local_shards(self, stage: Stage) -> range:
        """Returns the shards of each batch of `stage` that this process takes."""
        return self.group.reduce(stage.fsdp).local_shards(self.info.shards)

    def gather_by_shard(self, stage: Stage, local_items: Sequence[T]) -> list[T]:
        """Returns an item for each shard of a batch of `stage`, from the `local_items` of every process."""
        return self.group.reduce(stage.fsdp).order_by_shard(self.group.gather(local_items))

    def prefetcher(self) -> Prefetcher:
        """Returns what builds this process's batches ahead."""
        return Prefetcher(self.group, self.experiment.workers, self.experiment.prefetch_mb)

    def evaluate(
        self,
        stage: Stage,
        evaluation: Evaluation,
        state: TrainState,
        should_stop: Callable[[], object] | None = None,
    ) -> EvaluationResult:
        """Evaluates a state, with the same result on every process.

        Args:
            stage: gives the size of the chunks.
            evaluation: the task's functions for the split.
            state: the state to evaluate.
            should_stop: is asked before each chunk. If it says so, `EvaluationInterrupted` is raised.
        """
        return evaluate(self.prefetcher(), stage.eval_batch_size, evaluation, state, should_stop)

    def refuse(self, problem: str, has_other_start: bool = False, is_longer: bool = False) -> NoReturn:
        """Calls `refusal.refuse` for this launch with the `problem`, `has_other_start` and `is_longer`."""
        assert self.request is not None
        refuse(self.request, problem, has_other_start, is_longer)


def _read_first_weights(folder: RunFolder, info: RunInfo) -> Iterator[Params]:
    """Yields the weights of a run's earliest checkpoint, then those of its origin's, and so on."""
    seen_paths = set()  # A fork may have been moved to where its origin was.
    while folder.path.resolve() not in seen_paths:
        seen_paths.add(folder.path.resolve())
        yield Checkpoints(folder, info.stages[0]).first_weights()
        if not info.origin:
            return
        folder = RunFolder(Path(info.origin["run"]))
        if not folder.is_run():
            return
        info = folder.info()


def open_run(
    path: str | Path,
    data: Path | None = None,
    group: ProcessGroup | None = None,
    bindings: Sequence[str] = (),
    trust_code: bool = False,
) -> Run:
    """Opens a stored run to read it, and gives torch that run's threads and algorithms.

    Args:
        path: the run's folder.
        data: where the data lies, if not where the run had it.
        group: the processes that take part. By default this one is alone, on a GPU if there is one.
        bindings: gin bindings that override the stored ones.
        trust_code: whether to import modules that the user hasn't trained with or installed.
    """
    folder = RunFolder.open(path)
    run = build_stored_run(
        folder, folder.info().with_data(data), group or single_process_group(), bindings, trust_code
    )
    environment.prepare(run.info.threads, run.experiment.deterministic)
    return run


def build_stored_run(
    folder: RunFolder, info: RunInfo, group: ProcessGroup, bindings: Sequence[str], trust_code: bool
) -> Run:
    """Builds the stored configuration of a run or of an export, and leaves torch's settings alone.

    Args:
        folder: the folder of the run or the export.
        info: its stages, shards, threads and data.
        group: the processes that take part.
        bindings: gin bindings that override the stored ones.
        trust_code: whether to import modules that the user hasn't trained with or installed.
    """
    search_paths = find_trusted_search_paths(folder, trust_code)
    stored = migrations.with_implied_encoding(folder.config(), folder.path, info.data)
    experiment, used = build_experiment(stored.with_bindings(bindings), search_paths)
    definition = define_config(used, info.shards, info.threads, environment.describe(group.device))
    assets = AssetStore(folder.path, group, writable=False)
    findings = read_findings(folder) if folder.is_run() else {}
    return Run(folder, experiment, info, group, assets, used, definition, findings=findings)


def find_trusted_search_paths(folder: RunFolder, trust_code: bool) -> list[str]:
    """Returns the folders where a stored configuration's modules may lie.

    Args:
        folder: the folder of a run or an export.
        trust_code: whether the user trusts any module.

    Raises:
        UserError: if a module isn't trusted, since the user hasn't trained with it or installed it.
    """
    paths = _list_module_folders(folder)
    if not trust_code:
        training_folders = migrations.find_training_folders(folder.path, paths)
        trust.require_trusted(folder.config().outside_imports(), paths, folder.path, training_folders)
    return paths


def _list_module_folders(folder: RunFolder) -> list[str]:
    if not folder.is_run() or all(map(is_library, folder.config().outside_imports())):
        return []
    imported_from = []
    with suppress(UserError):
        imported_from = Provenance.read(folder).folders()
    return list(dict.fromkeys([*imported_from, *folder.info().import_paths]))


class RunScope:
    """Keeps a stored run's modules and settings apart from those of the user's program that opens it.

    Args:
        path: the folder of the run or the export.
    """

    def __init__(self, path: Path) -> None:
        self._isolation = Isolation(_list_module_folders(RunFolder(path)))

    @contextmanager
    def active(self, run: Run | None = None) -> Iterator[None]:
        """Gives a block for the run's code. Once the `run` is open, its threads and algorithms apply too."""
        with self._isolation.activate(), environment.preserve_torch_settings():
            if run:
                environment.prepare(run.info.threads, run.experiment.deterministic)
            yield
