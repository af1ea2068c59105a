"""What a run trains: an experiment, its stages, and the weights that a stage starts from."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from purestep.core.adapters import Adapters, Lora
from purestep.core.averaging import Ema, Swa
from purestep.core.run_lengths import Length, Steps, check_length, is_due, list_intervals, to_steps
from purestep.core.scaler import LossScaler
from purestep.core.schedules import Schedule, constant, require_schedule
from purestep.core.transforms import Transform
from purestep.core.validation_controls import EarlyStopping, Plateau
from purestep.scoring.text_scoring import Scoring
from purestep.task import Task
from purestep.utils.errors import UserError, require, require_choice, require_int
from purestep.utils.size_limits import require_sensible_sizes

# A stage without `eval_every` is validated about this often, within these bounds.
_STEPS_PER_EVALUATION = 25
_FEWEST_EVALUATIONS = 4
_MOST_EVALUATIONS = 20


@dataclass(frozen=True)
class Weights:
    """Weights to start from: by default the best of the stage before.

    Attributes:
        path: another run, an export, or a safetensors or PyTorch file. Of a run, the best weights are taken.
        stage: the stage to take them from. By default it is the last stage of the run at `path` or, without a
            path, the stage before this one.
        rename: "old->new" rules. Each name loses a leading "module.", and is then renamed by the first rule
            whose prefix it has.
        include: patterns of the new names that are loaded.
        exclude: patterns of the new names that are left out.
        same_vocabulary: declares that the checkpoint uses this run's token and class ids.

    Example:
        >>> from purestep.tasks.interface import Weights
        >>> Weights("runs/pretraining", include="backbone.*").include
        ('backbone.*',)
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
    """One task, trained by one optimizer.

    A `Length` is a number of steps, a fraction of the stage, or a text such as "3 epochs" or
    "50000 examples". The section "Stages" of the configuration reference says more about each field.

    Attributes:
        name: names the stage's checkpoints and logs. It has only letters, digits, "_" and "-".
        task: the model, the data and the loss.
        optimizer: a transform, such as `adamw(1e-3)`.
        steps: the stage's length, which can't be a fraction.
        batch_size: the number of examples in a step, over all shards and processes.
        max_steps: caps the number of steps, for a length in epochs or examples.
        schedule: scales the learning rates from step to step. None keeps them constant.
        lr_batch_size: the batch size that the learning rates are given for. They grow in proportion to
            `batch_size`.
        start_from: the weights to start from, or their path. None takes those of the new model.
        frozen: patterns of the weights that don't train, such as "backbone.*".
        train_last: a module's name and a number. So many of its last layers train, and its others don't.
        adapters: small layers that are added after some linear layers, and are never frozen.
        precision: "fp32", "bf16" or "fp16".
        scaler: scales the loss, for fp16.
        train_on: the splits to train on, ["train"] or ["train", "val"].
        select_on_trained: whether "val" picks the best checkpoint even if it is trained on.
        score_trained: whether the scores also count the examples that a parent run has trained on.
        eval_every: the interval between validations, or a list of intervals. None chooses one.
        eval_batch_size: the size of the chunks that an evaluation is cut into.
        metric: the validation score that picks the best checkpoint, if not the task's.
        maximize: whether more of that score is better. By default the task says so for its own score, and
            another is minimised if it has "loss" in its name.
        plateau: lowers the learning rates when a validation score stops improving.
        early_stopping: ends the stage when the validation score stops improving.
        average: keeps an average of the weights, which evaluations and exports then use.
        on_nonfinite: what a NaN or infinite loss or gradient does, "stop" or "skip".
        layer_statistics: whether to log the norms of each layer's weights and gradient.
        compile: whether to compile the loss and its gradient.
        recompute: patterns of the modules whose activations are computed again in the backward pass.
        cuda_graphs: whether a GPU runs the step as CUDA graphs.
        pad_to_multiple: pads the lengths of sequences to a multiple of this, so that fewer shapes occur.
        cache_batch_size: the number of examples whose features are computed at once for a cache.
        backward: how the gradient is taken, "autograd" or "func". None leaves the choice to the step.
        lora: low-rank adapters, with everything else frozen.
        log_val_batch: whether each log line also scores one batch of validation examples.
        loss_per_shard: accepts a loss whose value depends on how the batch is cut into shards.
        buffer_rules: how the shards' changes to a buffer are combined, such as {"seen": "sum"}.
        callback: a function `callback(state, metrics, run)` that is called after each step.
        scoring: has each evaluation sample its texts, or reward them with other functions than the task's.
        leave_out: the names of training examples that no step may use, as `replay --shares` gives them. Other
            examples take their places.
        fsdp: whether several processes each hold only a part of the weights, the gradients and the
            optimizer's state. It doesn't change the bits.
        fsdp_units: with `fsdp`, patterns of the layers whose weights are gathered only while they run. None
            takes the model's repeated layers.

    Example:
        >>> import purestep as ps
        >>> from purestep.tasks.interface import Stage, Task
        >>> class Mine(Task):
        ...     def model(self, setup): ...
        ...     def training(self, setup, model): ...
        >>> stage = Stage("main", Mine(), ps.adamw(1e-3), steps="2 epochs", batch_size=8, pad_to_multiple=8)
        >>> stage.padded_length(13)
        16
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
    scoring: Scoring | None = None
    leave_out: Sequence[str | int] = ()
    fsdp: bool = False
    fsdp_units: Sequence[str] | None = None

    MUTABLE_ON_RESUME = ("layer_statistics", "cuda_graphs", "log_val_batch", "callback", "fsdp", "fsdp_units")
    CALLED_IN_STEP = ("callback",)
    UNUSED_IN_PREDICTION = ("callback", "scoring", "leave_out", "fsdp", "fsdp_units")

    def __post_init__(self) -> None:
        if isinstance(self.start_from, str | Path):
            object.__setattr__(self, "start_from", Weights(str(self.start_from)))
        self._check_types()
        self._check_values()
        self._check_fsdp()

    def _check_types(self) -> None:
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
            ("scoring", Scoring | None, "@Scoring() or None"),
            ("fsdp", bool, "True or False"),
            ("fsdp_units", list | tuple | str | None, "a list of patterns, such as ['layers.*'], or None"),
            ("leave_out", list | tuple, "a list of names, such as ['train/1.jpg']"),
        ):
            require(isinstance(getattr(self, name), kind), f"Stage.{name} must be {example}.")
        require_schedule(self.schedule)
        require(
            self.callback is None or callable(self.callback), "Stage.callback must be a function or None."
        )

    def _check_values(self) -> None:
        check_length("STEPS (Stage.steps)", self.steps, fraction=False, zero=False)
        if self.eval_every is not None:
            for interval in list_intervals(self.eval_every):
                check_length("EVAL_EVERY", interval, zero=False)
        require_int("BATCH_SIZE (Stage.batch_size)", self.batch_size)
        for name in ("eval_batch_size", "cache_batch_size", "max_steps", "lr_batch_size", "pad_to_multiple"):
            if getattr(self, name) is not None:
                require_int(f"Stage.{name}", getattr(self, name))
        require_choice("Stage.precision", self.precision, ("fp32", "bf16", "fp16"))
        if self.backward:
            require_choice("Stage.backward", self.backward, ("func", "autograd"))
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
            self.scoring is None or self.task.follows_scoring,
            f"{type(self.task).__name__} writes no texts, so there are none to sample or to reward.",
        )
        require(
            self.validates() or not (self.plateau or self.early_stopping),
            "Plateau and EarlyStopping would follow scores on data that is trained on. Remove them, or "
            "allow it with Stage.select_on_trained=True.",
        )

    def _check_fsdp(self) -> None:
        conflicts = {
            "Stage.compile, which needs torch.func": self.compile,
            "Stage.backward='func': FSDP2 needs backward()": self.backward == "func",
            "Stage.cuda_graphs, since the processes agree on each exchange on the host": self.cuda_graphs,
            "Stage.precision='fp16'. Take 'bf16'": self.precision == "fp16",
        }
        for conflict, is_present in conflicts.items():
            require(not (self.fsdp and is_present), f"Stage.fsdp doesn't work with {conflict}.")

    def validates(self) -> bool:
        """Returns whether the validation split is held out, or may pick the best checkpoint all the same."""
        return "val" not in self.train_on or self.select_on_trained

    def padded_length(self, longest: int, limit: int | None = None) -> int:
        """Returns the length to pad a batch's sequences to.

        Args:
            longest: the length of the batch's longest sequence.
            limit: a length that none of the task's sequences exceeds. A compiled stage always pads to it.
        """
        if self.compile and limit:
            return limit
        multiple = self.pad_to_multiple or 1
        length = max(1, longest + -longest % multiple)
        return min(length, limit) if limit else length

    def signed_score(self, scores: dict[str, float], metric: str | None = None) -> float:
        """Returns one of the scores, with its sign flipped if need be so that more is better.

        Args:
            scores: a validation's scores, by name.
            metric: the name of the score. By default it is the one that picks the best checkpoint.
        """
        task_metric = self.task.default_metric(scores)
        picking_metric = self.metric or task_metric
        metric = metric or picking_metric
        require(
            metric in scores, f"The metric {metric!r} is not among the validation scores: {list(scores)}."
        )
        if metric == picking_metric and self.maximize is not None:
            maximize = self.maximize
        elif metric == task_metric:
            maximize = self.task.maximize
        else:
            maximize = "loss" not in metric
        return scores[metric] if maximize else -scores[metric]

    def whole_schedule(self) -> Schedule:
        """Returns `schedule`, with SWA's constant end and with the scaling by the batch size."""
        shape = self.schedule or constant()
        if isinstance(self.average, Swa):
            shape = self.average.wrap_schedule(shape)
        scale = self.batch_size / (self.lr_batch_size or self.batch_size)
        return lambda step, total_steps: scale * shape(step, total_steps)


@dataclass(frozen=True)
class ResolvedStage(Stage):
    """A stage whose length has been counted in steps, which takes its data. `resolve_stage` makes one.

    A `Stage` keeps its fields as the user has written them. The driver trains only resolved stages.

    Attributes:
        steps: the number of steps.
        eval_every: the interval between validations, which is never None.
    """

    steps: Steps


def resolve_stage(stage: Stage, epoch: int | None, position_offset: int = 0) -> ResolvedStage:
    """Counts a stage's length in steps, and chooses an interval for its validations if it has none.

    Args:
        stage: the stage as it is configured.
        epoch: the number of training examples, if the task gives it.
        position_offset: how many examples a fork has seen beyond its steps times its batch size.
    """
    steps = Steps.of(stage.steps, stage.batch_size, epoch, stage.max_steps, position_offset)
    values = {field.name: getattr(stage, field.name) for field in fields(stage)}
    values["steps"] = steps
    if stage.eval_every is None:
        values["eval_every"] = _choose_eval_interval(stage, steps, epoch)
    return ResolvedStage(**values)


def _choose_eval_interval(stage: Stage, steps: int, epoch: int | None) -> Length:
    # A control counts from one evaluation to the next, so with epochs a longer run has the same beginning.
    has_control = stage.plateau or stage.early_stopping
    if has_control and epoch and steps * stage.batch_size >= _FEWEST_EVALUATIONS * epoch:
        return "1 epoch"
    evaluations = min(max(steps // _STEPS_PER_EVALUATION, _FEWEST_EVALUATIONS), _MOST_EVALUATIONS)
    return 1 / evaluations


@dataclass(frozen=True)
class Wandb:
    """The settings for logging to one Weights & Biases run, whose id the run folder keeps.

    Attributes:
        project: the project that the run belongs to.
        entity: the user or team that owns the project.
        name: the run's name in that project.
        mode: "online", "offline" or "disabled". It defaults to WANDB_MODE.

    Example:
        >>> from purestep.stage import Wandb
        >>> Wandb(project="captions", mode="offline").mode
        'offline'
    """

    project: str = "purestep"
    entity: str | None = None
    name: str | None = None
    mode: str | None = None

    MUTABLE_ON_RESUME = ("project", "entity", "name", "mode")

    def __post_init__(self) -> None:
        if self.mode:
            require_choice("Wandb.mode", self.mode, ("online", "offline", "disabled"))


@dataclass(frozen=True)
class Experiment:
    """Stages that run one after another. It is the root of every gin file.

    Attributes:
        stages: the stages, in order. Each has a name of its own.
        seed: what all randomness is derived from.
        shards: the number of parts that each batch is cut into. It defaults to the number of processes of the
            first launch.
        threads: the number of torch's threads in each process. It defaults to that of the first launch.
        deterministic: whether every step must repeat bit for bit.
        needs_data: whether the experiment has no built-in data, and so needs `--data`.
        workers: the number of processes that build batches for each training process. It defaults to none on
            a CPU, and on a GPU to the cores that are to spare.
        log_every: the interval between log lines, or a list of intervals.
        checkpoint_every: the interval between checkpoints, or a list of intervals.
        keep_checkpoints: how many of a stage's latest checkpoints are kept.
        keep_best: how many of a stage's best checkpoints are kept.
        late_from: the point of a stage after which `late_every` applies.
        late_every: the interval between further checkpoints late in a stage. All of those are kept.
        wandb: also logs to Weights & Biases.
        state_checksums: whether each step's fingerprint has a checksum of the state.
        prefetch_mb: the workers build as many batches ahead as fit into this for each process, and at least
            one.

    Example:
        >>> import purestep as ps
        >>> from purestep.stage import Experiment
        >>> from purestep.tasks.interface import Stage, Task
        >>> class Mine(Task):
        ...     def model(self, setup): ...
        ...     def training(self, setup, model): ...
        >>> experiment = Experiment([Stage("main", Mine(), ps.adamw(1e-3), steps=100, batch_size=8)])
        >>> experiment.stage("main").steps
        100
    """

    stages: Sequence[Stage]
    seed: int = 0
    shards: int | None = None
    threads: int | None = None
    deterministic: bool = True
    needs_data: bool = False
    workers: int | None = None
    log_every: Length = 50
    checkpoint_every: Length = 0.25
    keep_checkpoints: int = 3
    keep_best: int = 1
    late_from: Length = 0.8
    late_every: Length = None
    wandb: Wandb | None = None
    state_checksums: bool = True
    prefetch_mb: int = 2000

    # A run may change these when it resumes, since they leave the bits alone.
    MUTABLE_ON_RESUME = (
        "workers", "log_every", "checkpoint_every", "keep_checkpoints", "keep_best", "late_from",
        "late_every", "wandb", "state_checksums", "prefetch_mb",
    )  # fmt: skip

    def __post_init__(self) -> None:
        require(
            isinstance(self.stages, list | tuple) and {type(stage) for stage in self.stages} == {Stage},
            "Experiment.stages must be a list of stages, such as [@xe/Stage()].",
        )
        names = [stage.name for stage in self.stages]
        require(len(set(names)) == len(names), f"Each stage needs a name of its own, not {names}.")
        require(isinstance(self.wandb, Wandb | None), "Experiment.wandb must be @Wandb() or None.")
        require_int("SEED", self.seed, minimum=0)
        if self.shards is not None:
            require_int("SHARDS", self.shards)
        if self.threads is not None:
            require_int("THREADS", self.threads)
        if self.workers is not None:
            require_int("WORKERS", self.workers, minimum=0)
        require_int("Experiment.prefetch_mb", self.prefetch_mb)
        require_sensible_sizes(self, *self.stages)
        require_int("Experiment.keep_checkpoints", self.keep_checkpoints)
        require_int("Experiment.keep_best", self.keep_best)
        self._check_intervals()
        self._check_order_of_stages()

    def _check_intervals(self) -> None:
        check_length("Experiment.late_from", self.late_from)
        settings = {"LOG_EVERY": self.log_every, "CHECKPOINT_EVERY": self.checkpoint_every}
        if self.late_every is not None:
            settings["Experiment.late_every"] = self.late_every
        for name, setting in settings.items():
            for interval in list_intervals(setting):
                check_length(name, interval, zero=False)

    def _check_order_of_stages(self) -> None:
        earlier_names: list[str] = []
        for stage in self.stages:
            if stage.start_from and stage.start_from.path is None:
                require(
                    earlier_names and stage.start_from.stage in (None, *earlier_names),
                    f"Stage {stage.name} starts from a stage that doesn't come before it. "
                    "To take the weights of another run or of a file, bind Weights.path.",
                )
            earlier_names.append(stage.name)

    def saves_at(self, step: int, stage: ResolvedStage) -> bool:
        """Returns whether a checkpoint is due after that `step` of the `stage`."""
        return is_due(step, self.checkpoint_every, stage.steps) or self.is_late_checkpoint(step, stage)

    def is_late_checkpoint(self, step: int, stage: ResolvedStage) -> bool:
        """Returns whether `late_every` asks for a checkpoint after that `step` of the `stage`."""
        is_late = self.late_every is not None and step > to_steps(self.late_from, stage.steps)
        return is_late and is_due(step, self.late_every, stage.steps)

    def stage(self, name: str) -> Stage:
        """Returns the stage with that `name`, or raises a `UserError` that lists the stages."""
        for stage in self.stages:
            if stage.name == name:
                return stage
        names = ", ".join(stage.name for stage in self.stages)
        raise UserError(f"There is no stage {name!r}. The stages: {names}.")
