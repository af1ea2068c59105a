"""Turns the arguments of `fit` into an experiment of one stage, and hands that to the driver."""

import dataclasses
import inspect
import logging
import signal
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import default_collate

from purestep.base.errors import require
from purestep.base.exits import Stopped, log_to_standard_error
from purestep.config.experiment import Experiment, Wandb
from purestep.core.gradients import CountFn
from purestep.core.lengths import Length
from purestep.core.objective import LossFn
from purestep.core.snapshots import leaving_unchanged
from purestep.core.transforms import Transform, require_transform
from purestep.core.trees import Tree
from purestep.core.turns import by_part
from purestep.driver.launch import launch, open_built
from purestep.driver.lengthening import read_stored_stage
from purestep.driver.request import Built, Request
from purestep.driver.train import train
from purestep.fitting import description
from purestep.fitting.code_digests import digest_code, digest_model
from purestep.fitting.defaults import choose_seed, find_base, read_setting
from purestep.fitting.habits import require_indexed, require_known_options
from purestep.fitting.own_step import OwnStep
from purestep.fitting.past import look_inside_fit
from purestep.fitting.task import DatasetTask
from purestep.fitting.validation import MetricFn, ScoreFn
from purestep.replay.replay import replay_to_state
from purestep.runtime import environment
from purestep.runtime.process_group import alone, join
from purestep.runtime.signals import Signals
from purestep.store.named_files import digest_named_files
from purestep.store.provenance import Provenance
from purestep.tasks.interface import Order, Stage

_NOT_OPTIONS = {
    "stages", "name", "task", "optimizer", "steps", "batch_size",
    "needs_data", "train_on", "select_on_trained", "pad_to_multiple", "cache_batch_size", "adapters",
}  # fmt: skip
_OWNERS = {
    field.name: owner
    for owner in (Experiment, Stage)
    for field in dataclasses.fields(owner)
    if field.name not in _NOT_OPTIONS
}


def fit(
    model: nn.Module,
    loss_fn: LossFn | None,
    optimizer: Transform | Mapping[str, Transform],
    dataset: Any,
    *,
    workdir: str | Path,
    steps: Length = None,
    batch_size: int | None = None,
    collate_fn: Callable[[list[Any]], Tree] | None = None,
    shuffle: bool = True,
    drop_last: bool = False,
    sample_weights: Sequence[float] | None = None,
    lengths: Sequence[int] | None = None,
    counts: CountFn | None = None,
    train_step: OwnStep | None = None,
    validation: Any = None,
    metric_fn: MetricFn | None = None,
    score_fn: ScoreFn | None = None,
    stop_after: int | None = None,
    device: str | None = None,
    replay: bool = False,
    past_step: int | None = None,
    resume: bool = False,
    fork_from: str | Path | None = None,
    fork_step: int | None = None,
    **options: Any,
) -> Any:
    """Trains with the driver's logs, checkpoints and processes, and returns the latest `TrainState`.

    The same call resumes the run in `workdir`, and with more `steps` trains it on. One with other settings, data
    or first weights, or with code that computes something else, raises a `UserError`. `model` gives the first
    weights, and is left as it is: `state.load_into(model)` gives it the trained ones.

    Args:
        loss_fn: `(model, batch)` to a loss, as for `make_train_step`, which explains `counts`.
        optimizer: one for the whole model, or a dictionary with one for each submodule, by its name.
        dataset: anything with a length and an item for each index. `collate_fn` joins each shard's items, by
            default as a `DataLoader` does.
        steps: a number, or a text such as "3 epochs". It and `batch_size`, which is that of all processes
            together, must be given.
        shuffle: if False, each epoch takes the examples in their own order.
        drop_last: leaves out what doesn't fill an epoch's last batch. Otherwise the next epoch fills it.
        sample_weights: one for each example. They are then drawn with replacement, in proportion to these.
        lengths: one for each example. A batch then holds examples of similar length.
        train_step: a step of your own, `(state, batch, update) -> (state, metrics)`, in place of `loss_fn`.
            `update(state, batch, loss_fn, part)` takes a usual step of one submodule, and returns the same pair.
        validation: another such dataset. Its first score picks the checkpoint that `best_state` reads.
        metric_fn: `(model, batch) -> {name: scalar or Mean}` for validation, in place of the loss. `maximize`
            must be given. With `score_fn` it returns each example's outputs instead.
        score_fn: `outputs -> {name: number}`, called once on the outputs of all examples, as F1 needs.
        stop_after: saves and returns after this many more steps.
        device: "cpu" or "cuda". By default it is CUDA if there is a GPU.
        replay: trains nothing, but recomputes every recorded step, and raises a `UserError` if one differs.
        past_step: trains nothing, but returns that step of the run, as `purestep.past_step` does.
        resume: goes on from the run in `workdir` whatever torch's seed, and even if the model's trainable
            weights are neither its first nor its latest, as those of a script without a seed are.
        fork_from: another run, from whose weights, optimizer state and place in the data a new run goes on.
        fork_step: the checkpoint of that run, by default its latest.
        options: fields of `Experiment` and `Stage`, such as `seed`, `shards`, `workers`, `schedule`,
            `precision`, `frozen`, `eval_every`, `early_stopping` and `callback`. `wandb` may be a project's name.
    """
    require_known_options(options, {*_OWNERS, *inspect.signature(fit).parameters})
    require(
        steps is not None and batch_size is not None,
        "fit needs steps, such as 1000 or '3 epochs', and batch_size.",
    )
    require_indexed(dataset, "dataset")
    if validation is not None:
        require_indexed(validation, "validation")
    require(loss_fn or train_step, "fit needs a loss_fn, or else a train_step.")
    require(validation is None or loss_fn or metric_fn, "Without a loss_fn, validation needs a metric_fn.")
    require(not metric_fn or validation is not None, "metric_fn needs validation data.")
    require(not score_fn or metric_fn, "score_fn needs a metric_fn, which returns each example's outputs.")
    require(not metric_fn or "maximize" in options, "Say with maximize=True or False whether more is better.")
    require(fork_step is None or fork_from, "fork_step goes with fork_from.")
    by_name = optimizer if isinstance(optimizer, Mapping) else {}
    transform = by_part(by_name) if by_name else optimizer
    require_transform(transform)
    assert isinstance(transform, Transform) and batch_size is not None
    if isinstance(project := options.get("wandb"), str | bool):
        options["wandb"] = Wandb(project) if isinstance(project, str) else Wandb() if project else None
    if not logging.getLogger("purestep").hasHandlers():
        log_to_standard_error()
    folder, origin = Path(workdir), Path(fork_from) if fork_from else None
    only_reads = replay or past_step is not None

    with ExitStack() as stack:
        for scope in (
            environment.preserved(),
            leaving_unchanged(
                model
            ),  # The driver moves it to the device, adds adapters, and frees its weights.
            as_python_errors("call fit again with replay=True, or with past_step"),
        ):
            stack.enter_context(scope)
        signals = stack.enter_context(Signals().installed())
        group = alone(device) if only_reads else stack.enter_context(join(device))
        task = DatasetTask(
            model, loss_fn, train_step, by_name, counts, dataset, Order(shuffle, sample_weights, lengths, drop_last),
            collate_fn or default_collate, validation, metric_fn, score_fn, group.broadcast_,
        )  # fmt: skip
        bound, implied = group.from_rank_0(
            partial(_fill_in, options.keys(), folder, origin, not (resume or only_reads))
        )
        options = bound | options
        settings = implied | options
        stage = Stage("fit", task, transform, steps, batch_size, **_options_of(Stage, settings))
        built = _describe(Experiment([stage], **_options_of(Experiment, settings)), task, options, resume)
        if replay:
            return replay_to_state(open_built(folder, built, group))
        if past_step is not None:
            return look_inside_fit(open_built(folder, built, group), model, past_step)
        built = dataclasses.replace(
            built, lengths=group.from_rank_0(partial(_find_lengths, folder, stage, task))
        )
        request = Request(workdir=folder, fork_from=origin, step=fork_step, built=built)
        run = stack.enter_context(launch(request, group))
        with environment.explaining_torch_errors():
            return train(run, signals, stop_after)[1]


def _options_of(owner: type, options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if _OWNERS[name] is owner}


def _fill_in(
    given: Collection[str], workdir: Path, fork_from: Path | None, follows_torch: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the options that the call leaves open: those that the run records as set, and the others."""
    base = find_base(workdir, fork_from)
    is_resumed = base is not None and base.path == workdir.expanduser()
    implied = {"eval_every": read_setting(base, "Stage.eval_every") if base and is_resumed else None}
    if "seed" in given:
        return {}, implied
    is_fork = base is not None and (not is_resumed or base.info().origin is not None)
    seed = {"seed": choose_seed(base, follows_torch and not is_fork)}
    if base and is_resumed and "Experiment.seed" not in base.settings():
        return {}, implied | seed
    return seed, implied


def _find_lengths(workdir: Path, stage: Stage, task: DatasetTask) -> frozenset[str]:
    """Returns the settings whose descriptions differ from the stored run's only through a length."""
    base = find_base(workdir, None)
    if base is None or "fit.model" not in base.settings():
        return frozenset()
    stored, names = read_stored_stage(base, stage.name), set()
    if stage.early_stopping and stored.patience is not None:
        names.add("Stage.early_stopping")
    former = dataclasses.replace(stage, steps=stored.steps, max_steps=stored.max_steps)
    if repr(_digest_schedule(former, task)) == base.settings().get("Stage.schedule"):
        names.add("Stage.schedule")
    return frozenset(names)


def _digest_schedule(stage: Stage, task: DatasetTask) -> str | None:
    return description.schedule_digest(stage, task.order.epoch_size(len(task.dataset), stage.batch_size))


def _describe(experiment: Experiment, task: DatasetTask, options: dict[str, Any], resume: bool) -> Built:
    (stage,), params, order = experiment.stages, dict(task.module.named_parameters()), task.order
    trained = {name: param for name, param in params.items() if param.requires_grad}
    names = ("loss_fn", "train_step", "counts", "collate_fn", "metric_fn", "score_fn")
    functions = {name: getattr(task, name) for name in names}
    values = {
        f"{_OWNERS[name].__name__}.{name}": x
        for name, x in options.items()
        if name not in ("wandb", "callback")
    }
    values |= {f"fit.{name}": function for name, function in functions.items()}
    values |= {
        "Stage.steps": stage.steps,
        "Stage.batch_size": stage.batch_size,
        "Stage.schedule": _digest_schedule(stage, task),
        "fit.model": description.architecture(task.module),
        "fit.learning_rates": list(stage.optimizer.learning_rates.items()),
        "fit.optimizer_signature": description.optimizer_signature(stage.optimizer, trained),
        "fit.examples": len(task.dataset),
        "fit.validation_examples": None if task.validation is None else len(task.validation),
        "fit.shuffle": None if order.shuffle else False,
        "fit.drop_last": order.drop_last or None,
        "fit.sample_weights": order.weights,
        "fit.lengths": order.lengths,
    }
    parts = (*task.module.modules(), task.dataset, task.validation, *functions.values())
    modules = {getattr(getattr(part, "func", part), "__module__", None) for part in parts}
    objects = {name: digest_code(function) for name, function in functions.items() if function}
    objects["model"] = digest_model(task.module)
    effective = {
        f"{type(owner).__name__}.{field}": repr(value)
        for owner in (experiment, stage)
        for field, value in vars(owner).items()
        if isinstance(value, int | float | str) and field not in ("shards", "threads")
    }
    effective |= description.name_settings("optimizer", stage.optimizer.settings)
    if hasattr(stage.schedule, "settings"):
        effective |= description.name_settings("schedule", stage.schedule.settings)  # type: ignore[union-attr]
    start = (
        {"Weights.path": stage.start_from.path, "Weights.stage": stage.start_from.stage}
        if stage.start_from
        else {}
    )
    provenance = Provenance.of(effective, sorted(filter(None, modules)), objects)
    provenance = dataclasses.replace(provenance, inputs=digest_named_files(start))
    return Built(experiment, description.described(values), provenance, ignores_start=resume)


@contextmanager
def as_python_errors(way_to_replay: str) -> Iterator[None]:
    """Turns the driver's stop at a signal or at a NaN into the exception that a program expects."""
    try:
        yield
    except Stopped as stop:
        if stop.status > 128:
            logging.getLogger("purestep").warning(stop)
            if stop.status == 128 + signal.SIGINT:
                raise KeyboardInterrupt from None
            raise SystemExit(stop.status) from None
        problem = str(stop).partition(" To see the cause")[0]
        raise FloatingPointError(f"{problem} To see the cause, {way_to_replay}.") from None
