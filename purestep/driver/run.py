"""An open run: its folder, its experiment and its processes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from purestep.base import files
from purestep.config import config
from purestep.config.experiment import Experiment
from purestep.config.gin_syntax import Config
from purestep.config.isolation import Isolation
from purestep.config.overrides import Overrides
from purestep.core.keys import fold_in, key, seeded
from purestep.core.shards import local_shards
from purestep.core.state import TrainState
from purestep.core.trees import Params
from purestep.driver.evaluation import Evaluated, evaluate
from purestep.runtime import environment
from purestep.runtime.prefetching import Prefetcher
from purestep.runtime.process_group import ProcessGroup, alone
from purestep.store import weights
from purestep.store.assets import AssetStore
from purestep.store.checkpoints import Checkpoints
from purestep.store.provenance import Provenance
from purestep.store.run_folder import RunFolder, RunInfo
from purestep.tasks.interface import Evaluation, Setup, Sources, Stage, Weights


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    experiment: Experiment
    info: RunInfo
    group: ProcessGroup
    assets: AssetStore
    cache_dir: Path = field(default_factory=files.cache_dir)
    new_weights: bool = True
    provenance: Provenance | None = None  # as it is now, which may not be as the folder has it
    memo: dict[str, Any] = field(default_factory=dict)
    overrides: Overrides = field(default_factory=Overrides)  # of the stored configuration
    readings: list[dict[str, Any]] = field(default_factory=list)

    def setup(self, stage: Stage) -> Setup:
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
            load_weights_=_load_weights_,
            new_weights=self.new_weights,
            memo=self.memo,
            first_weights=partial(_first_weights, self.folder, self.info),
            data_version=self.experiment.data_version,
            readings=self.readings,
        )

    def model(self, stage: Stage) -> nn.Module:
        with seeded(fold_in(key(self.experiment.seed), "model", stage.name), self.group.device):
            model = stage.task.model(self.setup(stage))
            if stage.adapters:
                stage.adapters.add_to(model)
            if stage.lora:
                stage.lora.add_to(model)
                # The scale is no tensor, so weights that were trained with another would load without a word.
                scale = f"Lora.alpha / Lora.rank = {stage.lora.alpha / stage.lora.rank}"
                self.assets.get("lora_scale.txt", scale.encode, "*.lora_B.*", settings=scale)
        return model.to(self.group.device)

    def stages(self) -> list[Stage]:
        """The stages that this run trains. A fork skips those before its origin."""
        return [self.experiment.stage(name) for name in self.info.stages]

    def sources(self) -> Sources:
        each = (stage.task.sources(self.setup(stage)) for stage in self.stages())
        return {name: dict(parts) for sources in each for name, parts in sources.items()}

    def checkpoints(self, stage: Stage) -> Checkpoints:
        return Checkpoints(self.folder, stage.name)

    def local_shards(self) -> range:
        return local_shards(self.info.shards, self.group.rank, self.group.size)

    def prefetcher(self) -> Prefetcher:
        return Prefetcher(self.group, self.experiment.workers)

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


def _load_weights_(own: Params, wanted: Weights, layouts: Sequence[str]) -> None:
    weights.load_into_(own, *weights.read_weights(wanted), wanted, layouts)


def open_run(
    path: str | Path,
    data: Path | None = None,
    group: ProcessGroup | None = None,
    bindings: Sequence[str] = (),
) -> Run:
    """Opens a stored run to read it, and gives torch that run's threads and algorithms."""
    folder, group = RunFolder.existing(path), group or alone()
    info = folder.info().with_data(data)
    experiment, used = config.build(folder.config().overridden(bindings), info.import_paths, is_stored=True)
    environment.prepare(info.threads, experiment.deterministic)
    assets = AssetStore(folder.path, group, writable=False)
    return Run(
        folder, experiment, info, group, assets, provenance=provenance_of(used), overrides=Overrides(used)
    )


def provenance_of(built: Config) -> Provenance:
    effective = config.effective_values(built)
    mutable = filter(config.is_mutable_on_resume, {**effective, **config.settings(built, 1, 1)})
    return replace(Provenance.of(effective, built.imports), mutable=sorted(mutable))


class Scope:
    """Within a user's program, a stored run's code runs under `active`, with the run's own settings."""

    def __init__(self, path: Path) -> None:
        folder, folders = RunFolder(path), []
        if folder.is_run():  # and not an export
            provenance = Provenance.read(folder)
            folders = [*(provenance.folders() if provenance else []), *folder.info().import_paths]
        self._isolation = Isolation(folders)

    @contextmanager
    def active(self, run: Run | None = None) -> Iterator[None]:
        """With the threads and algorithms of `run`, once that is open."""
        with self._isolation.active(), environment.preserved():
            if run:
                environment.prepare(run.info.threads, run.experiment.deterministic)
            yield
