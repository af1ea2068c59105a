"""An open run, and its stages built into models, steps and states."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import optree
import torch
from torch import Tensor, nn

from purestep.core.errors import UserError, require, some
from purestep.core.keys import fold_in, key, seeded
from purestep.core.lengths import Steps
from purestep.core.shards import own_shards
from purestep.core.state import TrainState
from purestep.core.trees import Params, named_leaves
from purestep.data import files
from purestep.driver import config, environment, weights
from purestep.driver.assets import AssetStore
from purestep.driver.checkpoints import Checkpoints
from purestep.driver.controls import controlled
from purestep.driver.experiment import Experiment
from purestep.driver.group import Group, alone
from purestep.driver.run_folder import RunFolder, RunInfo
from purestep.tasks.interface import Evaluation, Setup, Sources, Stage, Training, Weights


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    experiment: Experiment
    info: RunInfo
    group: Group
    assets: AssetStore
    cache_dir: Path = field(default_factory=files.cache_dir)
    new_weights: bool = True
    memo: dict[str, Any] = field(default_factory=dict)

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
        )

    def model(self, stage: Stage) -> nn.Module:
        with seeded(fold_in(key(self.experiment.seed), "model", stage.name), self.group.device):
            model = stage.task.model(self.setup(stage))
            if stage.adapters:
                stage.adapters.add_to(model)
        return model.to(self.group.device)

    def stages(self) -> list[Stage]:
        """The stages that this run trains. A fork skips those before its origin."""
        return [self.experiment.stage(name) for name in self.info.stages]

    def sources(self) -> Sources:
        each = (stage.task.sources(self.setup(stage)) for stage in self.stages())
        return {name: dict(parts) for sources in each for name, parts in sources.items()}

    def checkpoints(self, stage: Stage) -> Checkpoints:
        return Checkpoints(self.folder, stage.name)

    def own_shards(self) -> range:
        return own_shards(self.info.shards, self.group.rank, self.group.size)


def _load_weights_(own: Params, wanted: Weights, layouts: Sequence[str]) -> None:
    weights.load_into_(own, *weights.read_weights(wanted), wanted, layouts)


def open_run(
    path: str | Path, data: Path | None = None, group: Group | None = None, bindings: Sequence[str] = ()
) -> Run:
    """Opens a stored run to read it, and gives torch that run's threads and algorithms."""
    folder, group = RunFolder.existing(path), group or alone()
    info = folder.info().with_data(data)
    experiment, _ = config.build(folder.config().overridden(bindings), info.import_paths)
    environment.prepare(info.threads, experiment.deterministic)
    return Run(folder, experiment, info, group, AssetStore(folder.path, group, writable=False))


@dataclass(frozen=True)
class Job:
    """One stage, ready to step. Its length is in steps by now."""

    run: Run
    stage: Stage
    model: nn.Module
    training: Training
    validation: Evaluation | None

    def evaluation(self, split: str) -> Evaluation | None:
        return self.stage.task.evaluation(self.run.setup(self.stage), self.model, split)


def build_job(run: Run, stage: Stage) -> tuple[Job, TrainState]:
    """The job, and its state at step 0 with new weights."""
    epoch = stage.task.examples(run.setup(stage))
    stage = replace(stage, steps=Steps.of(stage.steps, stage.batch_size, epoch, stage.max_steps))
    setup, model = run.setup(stage), run.model(stage)
    training = controlled(stage.task.training(setup, model), stage)
    validation = stage.task.evaluation(setup, model, "val") if stage.validates() else None
    require(
        validation or not (stage.plateau or stage.early_stopping),
        f"Stage {stage.name} has no validation data for its Plateau or EarlyStopping to follow.",
    )
    job = Job(run, stage, model, training, validation)
    return job, initial_state(job)


def initial_state(job: Job) -> TrainState:
    """Moves the model's weights into a new state."""
    with seeded(fold_in(key(job.run.experiment.seed), "state", job.stage.name), job.run.group.device):
        state = job.training.init()
    odd = [name for name, leaf in named_leaves(state).items() if not isinstance(leaf, Tensor)]
    require(not odd, f"Every leaf of a TrainState must be a tensor, unlike {some(odd)}.")
    _release_weights(job.model, state)
    return state


def _release_weights(model: nn.Module, state: TrainState) -> None:
    """The state has its own copy. NaN in their place makes a step that reads the module's fail loudly."""
    for name, param in model.named_parameters():
        if name in state.params and param.data_ptr() != state.params[name].data_ptr():
            param.data = param.new_full((), math.nan).expand(param.shape)


def restored(
    template: TrainState, leaves: Mapping[str, Tensor] | None, group: Group, source: str
) -> TrainState:
    """A state like `template` that holds the lead's `leaves`, on every process."""
    expected = named_leaves(template)
    if leaves is not None:
        require_fit(expected, leaves, source)
    # Memory from torch's own allocator is aligned as in the run that saved it, and kernels depend on that.
    own = [torch.empty_like(leaf, memory_format=torch.contiguous_format) for leaf in expected.values()]
    if leaves is not None:
        for name, leaf in zip(expected, own, strict=True):
            leaf.copy_(leaves[name])
    group.broadcast_(own)
    return optree.tree_unflatten(optree.tree_structure(template), own)  # type: ignore[arg-type,return-value]


def require_fit(expected: Mapping[str, Tensor], stored: Mapping[str, Tensor], source: str) -> None:
    def kind(tensor: Tensor) -> str:
        return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"

    problems = {
        "it lacks": [name for name in expected if name not in stored],
        "it also has": [name for name in stored if name not in expected],
        "these differ:": [
            f"{name} (stored {kind(stored[name])}, needed {kind(leaf)})"
            for name, leaf in expected.items()
            if name in stored and kind(stored[name]) != kind(leaf)
        ],
    }
    if any(problems.values()):
        details = "; ".join(f"{what} {some(names, 3)}" for what, names in problems.items() if names)
        raise UserError(
            f"{source} doesn't fit this configuration: {details}. Bind the same settings as it had."
        )
