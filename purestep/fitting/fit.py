"""Turns the arguments of `fit` into an experiment of one stage, and hands that to the driver."""

import dataclasses
import inspect
import logging
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import default_collate

from purestep.config.experiment import Experiment, Wandb
from purestep.core.gradients import CountFn
from purestep.core.lengths import Length
from purestep.core.memory import keeping_values_on_host
from purestep.core.objective import LossFn
from purestep.core.snapshots import leaving_unchanged
from purestep.core.transforms import Transform, require_transform
from purestep.core.trees import Tree
from purestep.core.turns import by_part
from purestep.driver.launch import launch, open_built
from purestep.driver.request import Request
from purestep.driver.train import train
from purestep.fitting.argument_checks import require_indexed, require_known_options, require_loss_fn
from purestep.fitting.custom_step import OwnStep
from purestep.fitting.dataset_task import DatasetTask
from purestep.fitting.defaults import fill_in_eval_batch_size, fill_in_options
from purestep.fitting.description import OWNERS, describe_call, find_changed_lengths
from purestep.fitting.past import look_inside_fit
from purestep.fitting.validation import MetricFn, ScoreFn
from purestep.replay.replay import replay_to_state
from purestep.runtime import environment
from purestep.runtime.process_group import alone, join
from purestep.runtime.signals import Signals
from purestep.tasks.interface import Order, Stage
from purestep.utils.errors import require
from purestep.utils.exits import Stopped, log_to_standard_error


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

    The same call resumes the run in `workdir`, and with more `steps` trains it on. One with other settings,
    data or first weights, or with code that computes something else, raises a `UserError`. `model` gives the
    first weights, and is left as it is: `state.load_into(model)` gives it the trained ones. On a GPU the
    state shares its frozen weights with a model that is there already.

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
            `update(state, batch, loss_fn, part)` takes a usual step of one submodule, and returns the same
            pair.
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
            `precision`, `frozen`, `eval_every`, `early_stopping` and `callback`. `wandb` may be a project's
            name.
    """
    require_known_options(options, {*OWNERS, *inspect.signature(fit).parameters})
    require(
        steps is not None and batch_size is not None,
        "fit needs steps, such as 1000 or '3 epochs', and batch_size.",
    )
    require_loss_fn(loss_fn)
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
        # The state shares the frozen ones of these, and a loss that writes to one is stopped only afterwards.
        # `.data` stays with the user's memory, while the run points the model's tensors elsewhere.
        on_gpu = [x.data for x in (*model.parameters(), *model.buffers()) if x.is_cuda]
        stack.enter_context(keeping_values_on_host(on_gpu))
        order = Order(shuffle, sample_weights, lengths, drop_last)
        task = DatasetTask(
            model, loss_fn, train_step, by_name, counts, dataset, order,
            collate_fn or default_collate, validation, metric_fn, score_fn, group,
        )  # fmt: skip
        bound, implied = group.from_rank_0(
            partial(fill_in_options, options.keys(), folder, origin, not (resume or only_reads))
        )
        options = bound | options
        settings = implied | options
        if "eval_batch_size" not in options:
            shards = options.get("shards") or group.size
            settings |= group.from_rank_0(
                partial(fill_in_eval_batch_size, folder, origin, batch_size, shards, group.device)
            )
        # The validation set is the user's own, as in their loop, so what it shares is only marked.
        stage = Stage(
            "fit", task, transform, steps, batch_size, score_trained=True, **_options_of(Stage, settings)
        )
        built = describe_call(Experiment([stage], **_options_of(Experiment, settings)), task, options, resume)
        if replay:
            return replay_to_state(open_built(folder, built, group))
        if past_step is not None:
            return look_inside_fit(open_built(folder, built, group), model, past_step)
        built = dataclasses.replace(
            built, lengths=group.from_rank_0(partial(find_changed_lengths, folder, stage, task))
        )
        request = Request(workdir=folder, fork_from=origin, step=fork_step, built=built)
        run = stack.enter_context(launch(request, group))
        with environment.explaining_torch_errors():
            return train(run, signals, stop_after)[1]


def _options_of(owner: type, options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if OWNERS[name] is owner}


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
