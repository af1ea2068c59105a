"""`fit` turns its arguments into an experiment of one stage, and hands that to the driver."""

import dataclasses
import inspect
import logging
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import optree
from torch import nn
from torch.utils.data import default_collate

from purestep.core.fsdp.pieces import has_split_tensors, is_split
from purestep.core.fsdp.sharded_model import forget_sharded_model
from purestep.core.gradients import CountFn
from purestep.core.lazy_tensors import make_lazy
from purestep.core.memory import back_up_on_host
from purestep.core.model_parts import combine_part_optimizers
from purestep.core.run_lengths import Length
from purestep.core.shard_loss import LossFn
from purestep.core.snapshots import Snapshot, copy_structure, restore_afterwards
from purestep.core.state import TrainState
from purestep.core.transforms import Transform, require_transform
from purestep.core.trees import Tree, map_tensors, named_leaves
from purestep.data.order import Order
from purestep.driver.failures import StoppedAtNan
from purestep.driver.launch import launch, open_built_run
from purestep.driver.request import Request
from purestep.driver.run import Run
from purestep.driver.train import train
from purestep.fitting.argument_checks import require_indexed, require_known_options, require_loss_fn
from purestep.fitting.custom_step import CustomStep
from purestep.fitting.dataset_task import DatasetTask
from purestep.fitting.defaults import fill_in_eval_batch_size, fill_in_options
from purestep.fitting.description import CLASS_BY_OPTION, describe_call, find_changed_lengths
from purestep.fitting.validation import MetricFn, ScoreFn
from purestep.replay.past_step import PastStep, look_inside
from purestep.replay.replay import replay_to_state
from purestep.runtime import environment
from purestep.runtime.process_group import join_processes, single_process_group
from purestep.runtime.signals import Signals
from purestep.stage import Experiment, Stage, Wandb
from purestep.store.checkpoints import Checkpoints
from purestep.utils.console import log_to_standard_error
from purestep.utils.errors import Stopped, UserError, require

_HOOK_ATTRIBUTES = [name for name in vars(nn.Module()) if name.startswith(("_forward", "_backward"))]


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
    train_step: CustomStep | None = None,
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
    """Trains a model on a dataset, with logs, checkpoints and any number of processes.

    The same call resumes the run in `workdir`, and with more `steps` trains it on.

    Args:
        model: gives the first weights, and is left as it is: `state.load_into(model)` gives it the trained
            ones. On a GPU the state shares its frozen weights with a model that is there already. It
            may be on `meta`, as far as `start_from` gives its weights.
        loss_fn: a function from `(model, batch)` to a loss, as for `make_train_step`. It may be None if
            there is a `train_step`.
        optimizer: one for the whole model, or a dictionary with one for each submodule, by its name.
        dataset: anything with a length and an item for each index.
        workdir: the run folder, which gets the checkpoints and the logs.
        steps: a number, or a text such as "3 epochs". It must be given.
        batch_size: the examples in a step, of all processes together. It must be given.
        collate_fn: joins the items of each shard of a batch, by default as a `DataLoader` does.
        shuffle: if False, each epoch takes the examples in the dataset's order.
        drop_last: leaves out what doesn't fill an epoch's last batch. Otherwise the next epoch fills it.
        sample_weights: one for each example. Examples are then drawn with replacement, in proportion.
        lengths: one for each example. A batch then holds examples of similar length.
        counts: a function from a batch to what the loss's terms divide by, as for `make_train_step`.
        train_step: a step of your own, `(state, batch, update) -> (state, metrics)`, in place of `loss_fn`.
            `update(state, batch, loss_fn, part)` takes a usual step of one submodule, and returns the same
            pair.
        validation: a second dataset. Its first score picks the checkpoint that `best_state` reads.
        metric_fn: `(model, batch) -> {name: scalar or Mean}` for validation, in place of the loss. `maximize`
            must be given. With `score_fn` it returns each example's outputs instead.
        score_fn: `outputs -> {name: number}`, called once on the outputs of all examples, as F1 needs.
        stop_after: saves and returns after this many more steps.
        device: "cpu" or "cuda". By default it is CUDA if there is a GPU.
        replay: trains nothing, but computes every recorded step again, and raises if one differs.
        past_step: trains nothing, but returns that step of the run, as `purestep.past_step` does.
        resume: goes on from the run in `workdir` whatever torch's seed, and even if the model's trainable
            weights are neither its first nor its latest, as those of a script without a seed are.
        fork_from: another run, from whose weights, optimizer state and place in the data a new run goes on.
        fork_step: the checkpoint of that run, by default its latest.
        **options: fields of `Experiment` and `Stage`, such as `seed`, `shards`, `workers`, `schedule`,
            `precision`, `frozen`, `fsdp`, `eval_every`, `early_stopping` and `callback`. `wandb` may be a
            project's name.

    Returns:
        The latest `TrainState`, or with `past_step` that step. With `fsdp` on several processes, the state's
        tensors are read from its checkpoint when they are used.

    Raises:
        UserError: if `workdir` holds a run with other settings, data or first weights, or with code that
            computes something else.
        FloatingPointError: if a step isn't finite. The state from before that step is saved.

    Example:
        >>> import tempfile
        >>> import torch
        >>> import purestep
        >>> def loss_fn(model, batch):
        ...     x, y = batch
        ...     return torch.nn.functional.mse_loss(model(x), y)
        >>> x = torch.linspace(-1, 1, 8)[:, None]
        >>> dataset = torch.utils.data.TensorDataset(x, 3 * x)
        >>> model = torch.nn.Linear(1, 1)
        >>> optimizer = purestep.sgd(0.5, momentum=0)
        >>> with tempfile.TemporaryDirectory() as workdir:
        ...     state = purestep.fit(
        ...         model, loss_fn, optimizer, dataset, workdir=workdir, steps=20, batch_size=8
        ...     )
        >>> int(state.step), round(state.params["weight"].item(), 2)
        (20, 3.0)
    """
    require_known_options(options, {*CLASS_BY_OPTION, *inspect.signature(fit).parameters})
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
    require(
        not (train_step and options.get("fsdp")),
        "fsdp doesn't work with a train_step of your own, which would get only pieces of the weights.",
    )
    require(fork_step is None or fork_from, "fork_step goes with fork_from.")
    optimizers_by_part = optimizer if isinstance(optimizer, Mapping) else {}
    transform = combine_part_optimizers(optimizers_by_part) if optimizers_by_part else optimizer
    require_transform(transform)
    assert isinstance(transform, Transform) and batch_size is not None
    if "wandb" in options:
        options["wandb"] = _as_wandb(options["wandb"])
    folder = Path(workdir)
    origin = Path(fork_from) if fork_from else None
    only_reads = replay or past_step is not None

    with ExitStack() as stack:
        stack.enter_context(environment.preserve_torch_settings())
        # The driver moves the model to the device, adds adapters to it, and frees its weights.
        stack.enter_context(restore_afterwards(model))
        stack.callback(forget_sharded_model, model)
        stack.enter_context(reporting_to_program("call fit again with replay=True, or with past_step"))
        signals = stack.enter_context(Signals().install())
        is_alone = past_step is not None or (replay and not options.get("fsdp"))
        group = single_process_group(device) if is_alone else stack.enter_context(join_processes(device))
        # The state shares the frozen ones of these, and a loss that writes to one is stopped only afterwards.
        # `.data` stays with the user's memory, while the run points the model's tensors elsewhere.
        on_gpu = [tensor.data for tensor in (*model.parameters(), *model.buffers()) if tensor.is_cuda]
        stack.enter_context(back_up_on_host(on_gpu))
        task = DatasetTask(
            module=model,
            loss_fn=loss_fn,
            train_step=train_step,
            optimizers=optimizers_by_part,
            counts=counts,
            dataset=dataset,
            order=Order(shuffle, sample_weights, lengths, drop_last),
            collate_fn=collate_fn or default_collate,
            validation=validation,
            metric_fn=metric_fn,
            score_fn=score_fn,
            group=group,
        )

        follows_torch = not (resume or only_reads)
        defaults = group.from_rank_0(partial(fill_in_options, options.keys(), folder, origin, follows_torch))
        recorded_options = defaults.recorded | options
        all_options = defaults.implied | recorded_options
        if "eval_batch_size" not in options:
            shards = options.get("shards") or group.size
            all_options |= group.from_rank_0(
                partial(fill_in_eval_batch_size, folder, origin, batch_size, shards, group.device)
            )
        # The user has chosen the validation set, so examples that it shares with training are only marked.
        stage = Stage(
            "fit", task, transform, steps, batch_size, score_trained=True, **_options_of(Stage, all_options)
        )
        experiment = Experiment([stage], **_options_of(Experiment, all_options))
        built = describe_call(experiment, task, recorded_options, resume)

        if replay:
            run = open_built_run(folder, built, group)
            return _without_split_tensors(run, replay_to_state(run))
        if past_step is not None:
            return _open_past_step(open_built_run(folder, built, group), model, past_step)
        changed_lengths = group.from_rank_0(partial(find_changed_lengths, folder, stage, task))
        built = dataclasses.replace(built, lengths=changed_lengths)
        request = Request(workdir=folder, fork_from=origin, step=fork_step, built=built)
        run = stack.enter_context(launch(request, group))
        with environment.explain_torch_errors():
            return _without_split_tensors(run, train(run, signals, stop_after)[1])


def _without_split_tensors(run: Run, state: TrainState) -> TrainState:
    """Returns a split state as lazy tensors from its checkpoint, since the processes are about to part."""
    if not has_split_tensors(state):
        return state
    (stage,) = run.stages()
    checkpoints = Checkpoints(run.folder, stage.name, run.group)
    step = int(state.step)
    if step not in checkpoints.steps():  # A replay goes on to the last step that a killed run has logged.

        def refuse_to_read() -> NoReturn:
            raise UserError(f"Step {step} has no checkpoint with this split tensor. Resume the run first.")

        return map_tensors(lambda x: make_lazy(refuse_to_read, x.shape, x.dtype) if is_split(x) else x, state)
    leaves, _ = checkpoints.read(step)
    tree: Any = state
    return optree.tree_unflatten(optree.tree_structure(tree), [leaves[name] for name in named_leaves(state)])  # type: ignore[return-value]


@contextmanager
def reporting_to_program(way_to_replay: str) -> Iterator[None]:
    """Reports as a Python program expects: shows the log, and turns the driver's stops into usual exceptions.

    Args:
        way_to_replay: what the user can do to see the cause of a NaN, such as "call fit again with ...".
    """
    log = logging.getLogger("purestep")
    if not log.hasHandlers():
        log_to_standard_error()
    try:
        yield
    except StoppedAtNan as stop:
        raise FloatingPointError(f"{stop.problem} To see the cause, {way_to_replay}.") from None
    except Stopped as stop:
        if stop.status <= 128:  # It is no signal, but for example a lost contact with another process.
            raise RuntimeError(str(stop)) from None
        log.warning(stop)
        if stop.status == 128 + signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(stop.status) from None


def _as_wandb(option: Any) -> Any:
    """Returns the option `wandb` as `Experiment` takes it. It may be a project's name, True or False."""
    if isinstance(option, str):
        return Wandb(option)
    if isinstance(option, bool):
        return Wandb() if option else None
    return option


def _options_of(option_class: type, options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if CLASS_BY_OPTION[name] is option_class}


def _open_past_step(run: Run, model: nn.Module, step: int) -> PastStep:
    """Returns what `past_step` does, for a step that runs on the user's model and leaves that as it was.

    The result's `model` is a copy, and the step calls the hooks that the user registers on that copy too.
    """
    copies: list[nn.Module] = []

    def copy_model(model: nn.Module) -> nn.Module:
        copies.append(copy_structure(model))
        return copies[0]

    @contextmanager
    def model_as_in_run() -> Iterator[None]:
        with environment.preserve_torch_settings(), restore_afterwards(model):
            environment.prepare(run.info.threads, run.experiment.deterministic)
            snapshot_in_run.restore()
            for copy in copies:
                _add_hooks_(model, copy)
            yield

    past = look_inside(run, None, step, model_as_in_run, copy_model)
    snapshot_in_run = Snapshot(model)  # Building the step has given the model the run's device and adapters.
    return past


def _add_hooks_(model: nn.Module, copy: nn.Module) -> None:
    """Gives each of the model's modules the hooks that its copy has got since."""
    for module, copied_module in zip(model.modules(), copy.modules(), strict=True):
        for attribute in _HOOK_ATTRIBUTES:
            hooks = getattr(module, attribute)
            for key, hook in getattr(copied_module, attribute).items():
                hooks.setdefault(key, hook)
