"""What the driver needs of a task, and what it gives one. An experiment's stages are declared here too."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import nn

from purestep.core.errors import UserError, require, require_choice, require_whole
from purestep.core.gradients import CountFn, LossFn
from purestep.core.keys import derive_seed
from purestep.core.scaler import LossScaler
from purestep.core.schedules import Schedule
from purestep.core.shards import Reduce, shard_rows
from purestep.core.state import TrainState, init_state
from purestep.core.step import EvalStep, Metrics, TrainStep, make_eval_step, make_train_step
from purestep.core.transforms import Transform
from purestep.core.trees import Tree
from purestep.data.order import Visit, visits

T = TypeVar("T")
Record = dict[str, Any]
Scores = dict[str, float]
# For each example's name, a digest of each of its parts, such as {"train/1.jpg": {"image": "9f..."}}.
Sources = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True)
class Training:
    """`batch(step, shard)` is the input of the step that starts from `state.step == step`.

    If a batch is a dictionary with "example", int64 [B], the run records these indices, and
    `example_name` turns one into its name in `Task.sources`. `after_eval` feeds validation scores back.
    """

    init: Callable[[], TrainState]
    batch: Callable[[int, int], Tree]
    train_step: Callable[[TrainState, Tree], tuple[TrainState, Metrics]]
    example_name: Callable[[int], str] = str
    after_eval: Callable[[TrainState, Scores], TrainState] | None = None


class Sample(NamedTuple):
    text: str
    pixels: np.ndarray | None = None  # uint8 [height, width, 3]


@dataclass(frozen=True)
class Evaluation:
    """The driver cuts `range(size)` into fixed chunks, and for each calls `batch`, `eval_step` and `records`.

    `records(indices, outputs)` gives one JSON object per example. `score` gets all of them, in order.
    They are written as the predictions, without the keys that start with "_".
    """

    size: int
    batch: Callable[[range], Tree]
    eval_step: EvalStep
    records: Callable[[range, Tree], list[Record]]
    score: Callable[[list[Record]], Scores] = lambda records: {}
    sample: Callable[[int, Record], Sample] | None = None


class Task(ABC):
    """An objective. Make it a frozen dataclass, and a gin file can set its fields."""

    metric = "loss"  # the validation score that picks the best checkpoint
    maximize = False

    @abstractmethod
    def model(self, setup: "Setup") -> nn.Module:
        """A new model. The driver seeds torch beforehand, and moves the model to the device."""

    @abstractmethod
    def training(self, setup: "Setup", model: Any) -> Training: ...

    def evaluation(self, setup: "Setup", model: Any, split: str) -> Evaluation | None:
        """None if the data has no such split."""
        return None

    def prediction(self, setup: "Setup", model: Any, inputs: Sequence[Path]) -> Evaluation:
        raise UserError(f"{type(self).__name__} doesn't predict for new inputs.")

    def sources(self, setup: "Setup") -> Sources:
        """Digests of the data, by which a resume or a replay notices and names a change."""
        return {}


@dataclass(frozen=True)
class Weights:
    """The best weights of a stage: by default the one before, or the last of another `run`."""

    stage: str | None = None
    run: str | None = None


@dataclass(frozen=True)
class Stage:
    """One task, trained by one optimizer. `eval_every` is in steps, or a share of them as a float."""

    name: str
    task: Task
    optimizer: Transform
    steps: int
    batch_size: int
    schedule: Schedule | None = None
    start_from: Weights | None = None
    frozen: Sequence[str] = ()
    precision: str = "fp32"
    scaler: LossScaler | None = None
    eval_every: float = 0.25
    eval_batch_size: int = 100
    on_nonfinite: str = "stop"
    compile: bool = False
    recompute: Sequence[str] = ()

    def __post_init__(self) -> None:
        require(
            isinstance(self.name, str) and re.fullmatch(r"[\w-]+", self.name),
            f"Stage.name must be letters, digits, '_' and '-', not {self.name!r}.",
        )
        require(isinstance(self.task, Task), "Stage.task must be a task, such as @Captioning().")
        require(
            isinstance(self.optimizer, Transform), "Stage.optimizer must be a transform, such as @adamw()."
        )
        require(isinstance(self.start_from, Weights | None), "Stage.start_from must be @Weights() or None.")
        require(isinstance(self.scaler, LossScaler | None), "Stage.scaler must be @loss_scaler() or None.")
        require(
            self.schedule is None or (callable(self.schedule) and not hasattr(self.schedule, "__wrapped__")),
            "Stage.schedule must be a schedule such as @cosine(), with the brackets, or None.",
        )
        require_whole("STEPS (Stage.steps)", self.steps)
        require_whole("BATCH_SIZE (Stage.batch_size)", self.batch_size)
        require_whole("Stage.eval_batch_size", self.eval_batch_size)
        require_choice("Stage.precision", self.precision, ("fp32", "bf16", "fp16"))
        require_choice("Stage.on_nonfinite", self.on_nonfinite, ("stop", "skip"))


class Assets(Protocol):
    def get(
        self, name: str, build: Callable[[], bytes], with_weights: bool = False, settings: str = ""
    ) -> bytes:
        """A constant of the run: built once, kept in the run folder, and checked against its digest.

        One that belongs `with_weights`, like a tokenizer, goes along to a run that starts from them.
        `settings` says what it was made for. Asking for it with others is an error.
        """


@dataclass(frozen=True)
class Setup:
    """One stage's settings and surroundings. Every process builds its task with the same calls."""

    stage: Stage
    seed: int
    shards: int
    data: Path | None
    assets: Assets
    cache_dir: Path
    device: torch.device
    reduce: Reduce
    barrier: Callable[[], None]
    environment: Mapping[str, str]  # hardware, threads and library versions, for the keys of caches
    memo: dict[str, Any] = field(default_factory=dict)

    def once(self, what: object, compute: Callable[[], T]) -> T:
        """Shares a result among the stages. The `repr` of `what` identifies it."""
        if repr(what) not in self.memo:
            self.memo[repr(what)] = compute()
        return self.memo[repr(what)]

    def visits(self, step: int, shard: int, size: int) -> list[Visit]:
        """One shard's examples out of `size`, each with a generator of its own."""
        rows, first = shard_rows(self.stage.batch_size, shard, self.shards), step * self.stage.batch_size
        return visits(
            derive_seed(self.seed, self.stage.name), size, range(first + rows.start, first + rows.stop)
        )

    def init_state(self, model: nn.Module) -> TrainState:
        stage = self.stage
        seed = derive_seed(self.seed, stage.name)
        return init_state(model, stage.optimizer, seed=seed, frozen=stage.frozen, scaler=stage.scaler)

    def make_train_step(self, model: nn.Module, loss_fn: LossFn, counts: CountFn | None = None) -> TrainStep:
        stage = self.stage
        return make_train_step(
            model, loss_fn, stage.optimizer,
            schedule=stage.schedule, total_steps=stage.steps, precision=stage.precision,
            compile=stage.compile, recompute=stage.recompute,
            shards=self.shards, counts=counts, reduce=self.reduce,
            halt_on_nonfinite=stage.on_nonfinite == "stop",
        )  # fmt: skip

    def make_eval_step(self, model: nn.Module, function: Callable[[Any, Tree], Tree]) -> EvalStep:
        return make_eval_step(model, function, precision=self.stage.precision)
