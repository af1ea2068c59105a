"""Turns the arguments of `fit` into an experiment of one stage, and hands that to the driver."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import IterableDataset, default_collate

from purestep.base.errors import did_you_mean, require
from purestep.base.exits import Stopped, log_to_standard_error
from purestep.config.experiment import Experiment
from purestep.core.backward import LossFn
from purestep.core.gradients import CountFn
from purestep.core.lengths import Length
from purestep.core.state import TrainState
from purestep.core.transforms import Transform
from purestep.core.trees import Tree
from purestep.driver.launch import launch, open_built
from purestep.driver.request import Built, Request
from purestep.driver.train import train
from purestep.fitting import description
from purestep.fitting.code_digests import digest_code, digest_model
from purestep.fitting.task import DatasetTask, MetricFn
from purestep.replay.replay import replay_to_state
from purestep.runtime import environment
from purestep.runtime.process_group import alone, join
from purestep.runtime.signals import Signals
from purestep.store.named_files import digest_named_files
from purestep.store.provenance import Provenance
from purestep.tasks.interface import Stage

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
    loss_fn: LossFn,
    optimizer: Transform,
    dataset: Any,
    *,
    workdir: str | Path,
    steps: Length,
    batch_size: int,
    collate_fn: Callable[[list[Any]], Tree] = default_collate,
    counts: CountFn | None = None,
    validation: Any = None,
    metric_fn: MetricFn | None = None,
    stop_after: int | None = None,
    device: str | None = None,
    replay: bool = False,
    resume: bool = False,
    fork_from: str | Path | None = None,
    **options: Any,
) -> TrainState:
    """Trains with the driver's logs, checkpoints and processes, and returns the latest state.

    The same call resumes the run in `workdir`. One with other settings, data or first weights, or with code
    that computes something else, raises a `UserError`. `model` gives the first weights, and is left as it is:
    `state.load_into(model)` gives it the trained ones.

    Args:
        loss_fn: `(model, batch) -> scalar, Mean or Loss`, as for `make_train_step`, which explains `counts`.
        dataset: anything with a length and an item for each index. `collate_fn` joins each shard's items.
        steps: a number, or a text such as "3 epochs". `batch_size` is that of all processes together.
        validation: another such dataset. Its scores pick the best checkpoint.
        metric_fn: `(model, batch) -> {name: scalar or Mean}` for validation, in place of the loss. A scalar
            counts as a mean over its batch. The first is the one that picks, and `maximize` must be given.
        stop_after: saves and returns after this many more steps.
        device: "cpu" or "cuda". By default it is CUDA if there is a GPU.
        replay: trains nothing, but recomputes every recorded step, and raises a `UserError` if one differs.
        resume: goes on from the run in `workdir` even if the model's trainable weights are neither its first
            nor its latest, as those of a script without a seed are.
        fork_from: another run, whose latest weights, optimizer state and step count a new run starts from.
        options: fields of `Experiment` and `Stage`, such as `seed`, `shards`, `workers`, `schedule`,
            `precision`, `backward`, `frozen`, `eval_every` and `early_stopping`.
    """
    for name in options:
        require(name in _OWNERS, f"fit has no option {name}.{did_you_mean(name, _OWNERS)}")
    require(
        isinstance(optimizer, Transform), "Give an optimizer such as purestep.adamw(...) or from_torch(...)."
    )
    for data in (dataset, validation):
        is_indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
        require(
            data is None or (is_indexed and not isinstance(data, IterableDataset) and len(data)),
            f"fit needs a dataset with a length above 0 and an index, unlike this {type(data).__name__}.",
        )
    require(not metric_fn or validation is not None, "metric_fn needs validation data.")
    require(not metric_fn or "maximize" in options, "Say with maximize=True or False whether more is better.")
    if not logging.getLogger("purestep").hasHandlers():
        log_to_standard_error()

    def of(owner: type) -> dict[str, Any]:
        return {name: value for name, value in options.items() if _OWNERS[name] is owner}

    with ExitStack() as stack:
        for scope in (
            environment.preserved(),
            _unchanged(model),
            as_python_errors("call fit again with replay=True"),
        ):
            stack.enter_context(scope)
        signals = stack.enter_context(Signals().installed())
        group = alone(device) if replay else stack.enter_context(join(device))
        task = DatasetTask(
            model, loss_fn, counts, dataset, collate_fn, validation, metric_fn, group.broadcast_
        )
        stage = Stage("fit", task, optimizer, steps, batch_size, **of(Stage))
        built = _describe(Experiment([stage], **of(Experiment)), task, options, resume)
        if replay:
            return replay_to_state(open_built(Path(workdir), built, group))
        request = Request(
            workdir=Path(workdir), fork_from=Path(fork_from) if fork_from else None, built=built
        )
        run = stack.enter_context(launch(request, group))
        with environment.explaining_torch_errors():
            return train(run, signals, stop_after)[1]


def _describe(experiment: Experiment, task: DatasetTask, options: dict[str, Any], resume: bool) -> Built:
    (stage,), params = experiment.stages, dict(task.module.named_parameters())
    trained = {name: param for name, param in params.items() if param.requires_grad}
    functions = {name: getattr(task, name) for name in ("loss_fn", "counts", "collate_fn", "metric_fn")}
    values = {f"{_OWNERS[name].__name__}.{name}": value for name, value in options.items() if name != "wandb"}
    values |= {f"fit.{name}": function for name, function in functions.items()}
    values |= {
        "Stage.steps": stage.steps,
        "Stage.batch_size": stage.batch_size,
        "Stage.schedule": description.schedule_digest(stage, len(task.dataset)),
        "fit.model": description.architecture(task.module),
        "fit.learning_rates": list(stage.optimizer.learning_rates.items()),
        "fit.optimizer_signature": description.optimizer_signature(stage.optimizer, trained),
        "fit.examples": len(task.dataset),
        "fit.validation_examples": None if task.validation is None else len(task.validation),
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
    start = (
        {"Weights.path": stage.start_from.path, "Weights.stage": stage.start_from.stage}
        if stage.start_from
        else {}
    )
    provenance = Provenance.of(effective, sorted(filter(None, modules)), objects)
    provenance = dataclasses.replace(provenance, inputs=digest_named_files(start))
    return Built(experiment, description.described(values), provenance, ignores_start=resume)


@contextmanager
def _unchanged(model: nn.Module) -> Iterator[None]:
    """The driver moves a model to the device, and frees its weights once they are in the state."""
    params = [(param, param.data) for param in model.parameters()]
    buffers = [(module, dict(module._buffers)) for module in model.modules()]
    params += [(buffer, buffer.data) for buffer in model.buffers()]  # type: ignore[misc]
    try:
        yield
    finally:
        for param, data in params:
            param.data = data
        for module, own in buffers:
            module._buffers.update(own)


@contextmanager
def as_python_errors(way_to_replay: str) -> Iterator[None]:
    """Turns the driver's stop at a signal or at a NaN into the exception that a program expects."""
    try:
        yield
    except Stopped as stop:
        if stop.status > 128:
            logging.getLogger("purestep").warning(stop)
            raise SystemExit(stop.status) from None
        problem = str(stop).partition(" To see the cause")[0]
        raise FloatingPointError(f"{problem} To see the cause, {way_to_replay}.") from None
