"""What the driver needs of a task, and what it gives one."""

import glob
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import nn

from purestep.core.adapters import Adapters, Lora
from purestep.core.averaging import Ema, Swa
from purestep.core.checks.findings import StageChecks
from purestep.core.feedback import EarlyStopping, Plateau
from purestep.core.gradients import CountFn
from purestep.core.keys import derive_seed
from purestep.core.lengths import Length, check_length, intervals
from purestep.core.objective import LossFn
from purestep.core.scaler import LossScaler
from purestep.core.schedules import Schedule, constant, require_schedule
from purestep.core.shards import Reduce, shard_rows
from purestep.core.state import TrainState, init_state, untrained_statistics
from purestep.core.step import EvalStep, Metrics, TrainStep, make_eval_step, make_train_step
from purestep.core.transforms import Transform
from purestep.core.trees import Params, Tree
from purestep.data.images.finding import IMAGE_SUFFIXES
from purestep.data.images.screening import screened
from purestep.data.images.watching import FileWatch
from purestep.data.order import SHUFFLED, Draw, Order, Visit
from purestep.utils.errors import UserError, require, require_choice, require_int
from purestep.utils.watching import unwatched

__all__ = [
    "Evaluation", "ExportFormat", "Order", "Query", "Record", "Sample", "Scores", "Setup", "Sources", "Stage",
    "Task", "Training", "Weights",
]  # fmt: skip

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
    `samples(state, batch)` gives `past_step` the texts that a step draws, if its metrics don't hold them.
    `show_example()` gives `--dry_run` an example as the model gets it. The global generators are seeded for
    `batch`, unless `seeds_batch` is False, which saves a little time if it draws from none.
    """

    init: Callable[[], TrainState]
    batch: Callable[[int, int], Tree]
    train_step: Callable[[TrainState, Tree], tuple[TrainState, Metrics]]
    example_name: Callable[[int], str] = str
    after_eval: Callable[[TrainState, Scores], TrainState] | None = None
    samples: Callable[[TrainState, Tree], list[Record]] | None = None
    show_example: Callable[[], str] | None = None
    seeds_batch: bool = True


class Sample(NamedTuple):
    """One example as people read it: what the model says, to which `prompt`, and what it should say."""

    text: str
    pixels: np.ndarray | None = None  # uint8 [height, width, 3]
    references: Sequence[str] = ()
    prompt: str = ""

    def line(self) -> str:
        """The sample as one line of text."""
        reference = f"(a reference: {self.references[0]})" if self.references else ""
        return "  ".join(filter(None, (self.prompt, self.text, reference)))


@dataclass(frozen=True)
class Evaluation:
    """The driver cuts `range(size)` into fixed chunks, and for each calls `batch`, `eval_step` and `records`.

    `records(indices, outputs)` gives one JSON object per example. `score` gets all of them, in order.
    They are written as the predictions, without the keys that start with "_", in the `file_format`
    "json" or "csv". The rest is for people: `sample` shows one record, `figure` draws uint8
    [height, width, 3] from all, and `example_scores` gives each one's own score, under that score's name.
    Where that is a reward, `usual_scores` gives the score by which a report compares it with other stages.
    If the scores rest on an assumption about the chunks, `check(state, records)` raises unless it holds. It
    is called before `score`, and after a stage's first step without any records.
    If a parent of the run has trained on some examples, the driver lists the others in `scored`, and `score`
    then gets only their records.
    """

    size: int
    batch: Callable[[range], Tree]
    eval_step: EvalStep
    records: Callable[[range, Tree], list[Record]]
    score: Callable[[list[Record]], Scores] = lambda records: {}
    sample: Callable[[int, Record], Sample] | None = None
    example_scores: Callable[[list[Record]], tuple[str, Sequence[float]]] | None = None
    figure: Callable[[list[Record]], np.ndarray] | None = None
    file_format: str = "json"
    usual_scores: Callable[[list[Record]], tuple[str, Sequence[float]]] | None = None
    check: Callable[[TrainState, list[Record]], None] | None = None
    scored: Sequence[int] | None = None

    def scored_examples(self) -> Sequence[int]:
        """Returns the indices of the examples that its scores are of."""
        return range(self.size) if self.scored is None else self.scored


class Query(NamedTuple):
    """What `predict` is given: files or folders, `texts` such as a question, and a `count` of samples."""

    paths: Sequence[Path]
    texts: Sequence[str] = ()
    count: int | None = None  # type: ignore[assignment]  # hides tuple.count
    root: Path | None = None  # where files that go with the inputs lie: by default, beside the first


class ExportFormat(Protocol):
    """Another library's layout for the weights of an export, in place of one `model.safetensors`."""

    def write(self, weights: Params, folder: Path, destination: Path, merge: bool) -> str:
        """Fills `folder`, which then moves to `destination`. Returns Markdown on how to load it."""

    def read(self, folder: Path) -> Params:
        """Every tensor of the model."""


class Task(ABC):
    """A training objective. Make it a frozen dataclass, and a gin file can set its fields.

    It needs `model` and `training`. The class attribute `metric` names the validation score that picks the
    best checkpoint, and `maximize` says whether more is better.
    """

    metric = "loss"  # the validation score that picks the best checkpoint
    maximize = False
    layouts: ClassVar[Sequence[str]] = ()  # "old->new" rules that give other projects' weights our names
    example_query: ClassVar[Sequence[tuple[str, object]]] = ()  # arguments of predict, for a model card
    starts_pretrained: ClassVar[bool] = False  # Its first weights are scored too, as the untuned model.
    predicts_for_text_alone: ClassVar[bool] = False  # A `Query` needs no path.
    scores_batches: ClassVar[bool] = False  # Its `Evaluation` also works on any range of the examples.

    @abstractmethod
    def model(self, setup: "Setup") -> nn.Module:
        """A new model. The driver seeds torch beforehand, and moves the model to the device.

        What it needs to know of the data must come through assets, since predictions run without the data.
        An export holds the assets that this method asks for.
        """

    @abstractmethod
    def training(self, setup: "Setup", model: Any) -> Training:
        """The first state, the batches and the step for the module that `model` has made."""

    def add_lora_(self, setup: "Setup", model: Any, lora: Lora) -> None:
        """Adds the stage's LoRA layers to the module that `model` has made."""
        lora.add_to(model)
        # The scale is no tensor, so weights that were trained with another would load without a word.
        scale = f"Lora.alpha / Lora.rank = {lora.alpha / lora.rank}"
        setup.assets.get("lora_scale.txt", scale.encode, "*.lora_B.*", settings=scale)

    def evaluation(self, setup: "Setup", model: Any, split: str) -> Evaluation | None:
        """How to score the split "train", "val", "test" or "all". None if the data has no such split."""
        return None

    def prediction(self, setup: "Setup", model: Any, query: Query) -> Evaluation:
        """What `purestep predict` runs on new inputs. Its records are the predictions."""
        raise UserError(f"{type(self).__name__} doesn't predict for new inputs.")

    def readable_inputs(self, setup: "Setup", paths: Sequence[Path]) -> tuple[list[Path], dict[str, str]]:
        """The paths for `prediction`, and for each file that is left out the cause.

        If the path in `example_query` is that of an image, these are the images in the files and folders.
        """
        takes_images = str(dict(self.example_query).get("path")).endswith(IMAGE_SUFFIXES)
        return screened(paths, IMAGE_SUFFIXES, setup.cache_dir) if takes_images else (list(paths), {})

    def export_files(self, setup: "Setup", weights: Params) -> dict[str, bytes]:
        """Further files for an export, by name."""
        return {}

    def export_format(self, setup: "Setup", model: Any) -> ExportFormat | None:
        """None for the usual one."""
        return None

    def local_paths(self, setup: "Setup") -> list[str]:
        """Returns the paths that its assets hold though no setting names them. An export shortens them."""
        return []

    def default_metric(self, scores: Scores) -> str:
        """Returns `metric`. Override it if the choice depends on the data."""
        return self.metric

    def examples(self, setup: "Setup") -> int | None:
        """The number of training examples, which make one epoch. Lengths in epochs need it."""
        return None

    def sources(self, setup: "Setup") -> Sources:
        """Digests of the data, by which a resume or a replay notices and names a change.

        By the part named "image", a score is marked if its images were also trained on.
        """
        return {}

    def example_digests(self, setup: "Setup", split: str) -> Sequence[Sequence[str]] | None:
        """For each example of the split's `Evaluation`, digests of its pictures or, without any, of its text.

        An example that shares one with a parent's training data is left out of the scores. With None, it
        is only marked, by `sources`.
        """
        return None


@dataclass(frozen=True)
class Weights:
    """Weights to start from: by default the best of the stage before.

    `path` is another run, of which the best weights of `stage` or of its last stage are taken, an export,
    or a safetensors or PyTorch file. Each name loses a leading "module.", and is renamed by the first
    "old->new" rule whose prefix it has. The patterns in `include` and `exclude` apply to the new names.
    `same_vocabulary` declares that the checkpoint uses this run's token and class ids.
    """

    path: str | None = None
    stage: str | None = None
    rename: Sequence[str] = ()
    include: Sequence[str] = ("*",)
    exclude: Sequence[str] = ()
    same_vocabulary: bool = False

    def __post_init__(self) -> None:
        for name in ("rename", "include", "exclude"):
            if isinstance(getattr(self, name), str):
                object.__setattr__(self, name, (getattr(self, name),))
        for rule in self.rename:
            require(
                str(rule).count("->") == 1, f"Weights.rename takes rules like 'old.->new.', not {rule!r}."
            )


@dataclass(frozen=True)
class Stage:
    """One `task`, trained by one `optimizer` for `steps` steps of `batch_size` examples.

    The section "Stages" of the configuration reference explains the other fields.
    """

    name: str
    task: Task
    optimizer: Transform
    steps: Length
    batch_size: int
    max_steps: int | None = None
    schedule: Schedule | None = None
    lr_batch_size: int | None = None
    start_from: Weights | None = None
    frozen: Sequence[str] = ()
    train_last: tuple[str, int] | None = None
    adapters: Adapters | None = None
    precision: str = "fp32"
    scaler: LossScaler | None = None
    train_on: Sequence[str] = ("train",)
    select_on_trained: bool = False
    score_trained: bool = False
    eval_every: Length = 0.25
    eval_batch_size: int = 100
    metric: str | None = None
    maximize: bool | None = None
    plateau: Plateau | None = None
    early_stopping: EarlyStopping | None = None
    average: Swa | Ema | None = None
    on_nonfinite: str = "stop"
    layer_statistics: bool = False
    compile: bool = False
    recompute: Sequence[str] = ()
    cuda_graphs: bool = False
    pad_to_multiple: int | None = None
    cache_batch_size: int = 16
    backward: str | None = None
    lora: Lora | None = None
    log_val_batch: bool = False
    loss_per_shard: bool = False
    buffer_rules: Mapping[str, str] | None = None
    callback: Callable[..., object] | None = None

    MUTABLE_ON_RESUME = ("layer_statistics", "cuda_graphs", "log_val_batch", "callback")
    CALLED_IN_STEP = UNUSED_IN_PREDICTION = ("callback",)

    def __post_init__(self) -> None:
        if isinstance(self.start_from, str | Path):
            object.__setattr__(self, "start_from", Weights(str(self.start_from)))
        require(
            isinstance(self.name, str) and re.fullmatch(r"[\w-]+", self.name),
            f"Stage.name must be letters, digits, '_' and '-', not {self.name!r}.",
        )
        for name, kind, example in (
            ("task", Task, "a task, such as @Captioning()"),
            ("optimizer", Transform, "a transform, such as @adamw()"),
            ("start_from", Weights | None, "a path, @Weights() or None"),
            ("scaler", LossScaler | None, "@loss_scaler() or None"),
            ("adapters", Adapters | None, "@Adapters() or None"),
            ("lora", Lora | None, "@Lora() or None"),
            ("plateau", Plateau | None, "@Plateau() or None"),
            ("early_stopping", EarlyStopping | None, "@EarlyStopping() or None"),
            ("buffer_rules", Mapping | None, "a dictionary such as {'seen': 'sum'}, or None"),
            ("average", Swa | Ema | None, "@Swa(), @Ema() or None"),
        ):
            require(isinstance(getattr(self, name), kind), f"Stage.{name} must be {example}.")
        require_schedule(self.schedule)
        require(
            self.callback is None or callable(self.callback), "Stage.callback must be a function or None."
        )
        check_length("STEPS (Stage.steps)", self.steps, fraction=False, zero=False)
        for interval in [] if self.eval_every is None else intervals(self.eval_every):
            check_length("EVAL_EVERY", interval, zero=False)
        require_int("BATCH_SIZE (Stage.batch_size)", self.batch_size)
        for name in ("eval_batch_size", "cache_batch_size", "max_steps", "lr_batch_size", "pad_to_multiple"):
            require_int(f"Stage.{name}", 1 if getattr(self, name) is None else getattr(self, name))
        require_choice("Stage.precision", self.precision, ("fp32", "bf16", "fp16"))
        require_choice("Stage.backward", self.backward or "func", ("func", "autograd"))
        require_choice("Stage.on_nonfinite", self.on_nonfinite, ("stop", "skip"))
        require(
            list(self.train_on) in (["train"], ["train", "val"]),
            f"Stage.train_on must be ['train'] or ['train', 'val'], not {self.train_on!r}.",
        )
        require(
            not self.log_val_batch or self.task.scores_batches,
            f"Stage.log_val_batch doesn't work with {type(self.task).__name__}: it scores whole splits.",
        )
        require(
            self.validates() or not (self.plateau or self.early_stopping),
            "Plateau and EarlyStopping would follow scores on data that is trained on. Remove them, or "
            "allow it with Stage.select_on_trained=True.",
        )

    def validates(self) -> bool:
        """Whether the validation split is held out, or may pick the best checkpoint all the same."""
        return "val" not in self.train_on or self.select_on_trained

    def padded_length(self, longest: int, limit: int | None = None) -> int:
        """The length to pad a batch's sequences to. None of the task's is longer than `limit`."""
        if self.compile and limit:
            return limit
        length = max(1, longest + -longest % (self.pad_to_multiple or 1))
        return min(length, limit or length)

    def signed_score(self, scores: dict[str, float], metric: str | None = None) -> float:
        """A score, by default the one that picks the best, signed so that more is better."""
        default = self.task.default_metric(scores)
        selecting = self.metric or default
        metric = metric or selecting
        require(
            metric in scores, f"The metric {metric!r} is not among the validation scores: {list(scores)}."
        )
        maximize = self.task.maximize if metric == default else "loss" not in metric
        if metric == selecting and self.maximize is not None:
            maximize = self.maximize
        return scores[metric] if maximize else -scores[metric]

    def whole_schedule(self) -> Schedule:
        """`schedule`, with SWA's end and the scaling by the batch size."""
        shape = self.schedule or constant()
        shape = self.average.scheduled(shape) if isinstance(self.average, Swa) else shape
        scale = self.batch_size / (self.lr_batch_size or self.batch_size)
        return lambda step, total_steps: scale * shape(step, total_steps)


class Assets(Protocol):
    def get(
        self,
        name: str,
        build: Callable[[], bytes],
        with_weights: str = "",
        settings: str = "",
        is_vocabulary: bool = False,
    ) -> bytes:
        """A constant of the run: built once, kept in the run folder, and checked against its digest.

        It goes along to a run that starts from tensors whose names match a pattern in `with_weights`,
        which separates several by spaces.
        Set `is_vocabulary` if the asset maps tokens or classes to rows of those tensors. They are then not
        loaded from a source that lacks it.
        `settings` says what it was made for. Asking for it with others is an error.
        """

    def text_rules(self, name: str) -> str:
        """Returns the name of the rules that cut text into the words of the vocabulary `name`.

        They are part of the model, and go wherever the asset goes. A new vocabulary has "unicode".
        """


@dataclass(frozen=True)
class Setup:
    """What the driver gives a task. Every process must build its task with the same calls.

    `data` is the path from `--data`. `assets.get(name, build)` returns bytes that rank 0 builds once and the
    run folder keeps, such as a tokenizer.
    """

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
    # Overwrites tensors with another model's, given rules for its names. For use while an asset is built.
    load_weights_: Callable[[Params, Weights, Sequence[str]], None]
    new_weights: bool = True  # False where stored weights will take the place of the model's
    memo: dict[str, Any] = field(default_factory=dict)
    # Those of the run's earliest checkpoint, and then of each run's that it was forked from.
    first_weights: Callable[[], Iterable[Params]] = tuple
    source_splits: Sequence[str] = ("train", "val", "test")  # those that `Task.sources` has to cover
    readings: list[dict[str, Any]] = field(default_factory=list)  # how data was read, for reading.json
    file_watch: FileWatch = field(default_factory=FileWatch)  # Each checkpoint checks the images added here.
    checks: StageChecks = field(default_factory=StageChecks)
    # What a fork with another batch size adds to each position in the data, to go on where its origin was.
    position_offset: int = 0

    def memoize(self, what: object, compute: Callable[[], T]) -> T:
        """Shares a result among the stages. The `repr` of `what` identifies it."""
        with unwatched():
            name = repr(what)
        if name not in self.memo:
            self.memo[name] = compute()
        return self.memo[name]

    def sample_examples(
        self,
        step: int,
        shard: int,
        size: int,
        stream: str = "",
        batch_size: int | None = None,
        order: Order = SHUFFLED,
    ) -> list[Visit]:
        """One shard's examples out of `size`. Each has its index as `example`, and a NumPy generator `rng`.

        To read several data sets in one step, give each a `stream` name, and perhaps its own global
        `batch_size`. Each cycles through its own epochs. Make an `order` once, and not for each call.
        """
        return self.draw(step, shard, stream, batch_size).visits(size, order)

    def draw(self, step: int, shard: int, stream: str = "", batch_size: int | None = None) -> Draw:
        """Returns one shard's positions, for a task that doesn't need a generator for each example."""
        offset, batch_size = 0 if batch_size else self.position_offset, batch_size or self.stage.batch_size
        first, last_shard = step * batch_size + offset, shard + self.checks.joins_shards
        start = first + shard_rows(batch_size, shard, self.shards).start
        stop = first + shard_rows(batch_size, last_shard, self.shards).stop
        seed = derive_seed(self.seed, self.stage.name, *filter(None, [stream]))
        return Draw(seed, range(start, stop), first, batch_size)

    def init_state(
        self, model: nn.Module, optimizer: Transform | None = None, share_frozen: bool = True
    ) -> TrainState:
        """`purestep.init_state` with the stage's seed, frozen weights, loss scaler and optimizer.

        Here the frozen weights are by default the model's own tensors, so that the device holds them once.
        """
        stage = self.stage
        seed = derive_seed(self.seed, stage.name)
        frozen = [stage.frozen] if isinstance(stage.frozen, str) else list(stage.frozen)
        if stage.lora:  # An adapter's file holds no statistics, so those of its base must stay as they are.
            frozen += map(glob.escape, untrained_statistics(model))
        return init_state(
            model, optimizer or stage.optimizer,
            seed=seed, frozen=frozen, train_last=stage.train_last, scaler=stage.scaler,
            share_frozen=share_frozen,
        )  # fmt: skip

    def make_train_step(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        counts: CountFn | None = None,
        optimizer: Transform | None = None,
        loss_per_shard: bool = False,
    ) -> TrainStep:
        """`purestep.make_train_step` with the stage's settings, and the run's shards and processes."""
        stage = self.stage
        return make_train_step(
            model, loss_fn, optimizer or stage.optimizer,
            schedule=stage.whole_schedule(), total_steps=stage.steps, precision=stage.precision,
            compile=stage.compile, recompute=stage.recompute, layer_statistics=stage.layer_statistics,
            cuda_graphs=stage.cuda_graphs, backward=stage.backward or self.checks.findings.backward,
            shards=self.shards, counts=counts, reduce=self.reduce,
            halt_on_nonfinite=stage.on_nonfinite == "stop", skip_nonfinite=True,
            loss_per_shard=loss_per_shard or stage.loss_per_shard, buffer_rules=stage.buffer_rules,
            checks=self.checks.for_next_step(),
        )  # fmt: skip

    def make_eval_step(self, model: nn.Module, function: Callable[[Any, Tree], Tree]) -> EvalStep:
        """`purestep.make_eval_step` with the stage's precision."""
        return make_eval_step(model, function, precision=self.stage.precision)
