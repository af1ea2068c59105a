"""Describes the arguments of `fit` as gin bindings, by which a resume, `diff` and `report` know them.

A function stands in the bindings as its name, and `code_digests.py` tells whether it was edited.
"""

import dataclasses
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from purestep.config.gin_syntax import Binding, Config, Key
from purestep.core.run_lengths import Steps
from purestep.core.transforms import Transform
from purestep.driver.request import BuiltExperiment
from purestep.driver.resume.length_checks import read_stored_stage
from purestep.fitting.code_digests import digest_code, digest_model, get_name
from purestep.fitting.dataset_task import DatasetTask
from purestep.fitting.defaults import find_base_run
from purestep.stage import Experiment, Stage
from purestep.store.named_files import digest_named_files
from purestep.store.provenance import Provenance, make_provenance
from purestep.utils.hashing import hash_bytes, hash_text

_PROBE_STEPS = 12  # of an optimizer
_MOST_SAMPLES = 100_000  # of a schedule
_FUNCTIONS = ("loss_fn", "train_step", "counts", "collate_fn", "metric_fn", "score_fn")

# `fit` sets these fields itself, or has no use for them.
_NOT_OPTIONS = {
    "stages", "name", "task", "optimizer", "steps", "batch_size",
    "needs_data", "train_on", "select_on_trained", "score_trained",
    "pad_to_multiple", "cache_batch_size", "adapters",
}  # fmt: skip
# Each of the `**options` of `fit` is a field of one of these two classes.
CLASS_BY_OPTION = {
    field.name: option_class
    for option_class in (Experiment, Stage)
    for field in dataclasses.fields(option_class)
    if field.name not in _NOT_OPTIONS
}


def describe_call(
    experiment: Experiment, task: DatasetTask, options: dict[str, Any], resume: bool
) -> BuiltExperiment:
    """Returns the experiment together with what its run folder records about it.

    Args:
        experiment: the experiment of one stage that `fit` has made.
        task: that stage's task.
        options: those that the run records as set.
        resume: whether the run goes on whatever the model's weights.
    """
    (stage,) = experiment.stages
    bindings = _make_bindings(stage, task, options)
    return BuiltExperiment(experiment, bindings, _describe_provenance(experiment, task), ignores_start=resume)


def find_changed_lengths(workdir: Path, stage: Stage, task: DatasetTask) -> frozenset[str]:
    """Returns the settings whose descriptions differ from the stored run's only through a length.

    With more steps, for example, the same schedule has another digest.

    Args:
        workdir: the call's run folder.
        stage: the stage that `fit` has made.
        task: that stage's task.
    """
    stored_run = find_base_run(workdir, None)
    if stored_run is None or "fit.model" not in stored_run.settings():
        return frozenset()
    stored_stage = read_stored_stage(stored_run, stage.name)
    names = set()
    if stage.early_stopping and stored_stage.patience is not None:
        names.add("Stage.early_stopping")
    with_stored_length = dataclasses.replace(
        stage, steps=stored_stage.steps, max_steps=stored_stage.max_steps
    )
    if repr(_digest_schedule(with_stored_length, task)) == stored_run.settings().get("Stage.schedule"):
        names.add("Stage.schedule")
    return frozenset(names)


def _make_bindings(stage: Stage, task: DatasetTask, options: dict[str, Any]) -> Config:
    values = {}
    for name, value in options.items():
        if name not in ("wandb", "callback"):  # These only watch the run.
            values[f"{CLASS_BY_OPTION[name].__name__}.{name}"] = value
    for name in _FUNCTIONS:
        values[f"fit.{name}"] = getattr(task, name)
    trained_params = {name: param for name, param in task.module.named_parameters() if param.requires_grad}
    values |= {
        "Stage.steps": stage.steps,
        "Stage.batch_size": stage.batch_size,
        "Stage.schedule": _digest_schedule(stage, task),
        "fit.model": _describe_architecture(task.module),
        "fit.learning_rates": list(stage.optimizer.learning_rates.items()),
        "fit.optimizer_signature": _probe_optimizer(stage.optimizer, trained_params),
        "fit.examples": len(task.dataset),
        "fit.validation_examples": None if task.validation is None else len(task.validation),
        # None leaves a setting out, so these two are bound only where they aren't the default.
        "fit.shuffle": None if task.order.shuffle else False,
        "fit.drop_last": task.order.drop_last or None,
        "fit.sample_weights": task.order.weights,
        "fit.lengths": task.order.lengths,
    }
    bindings = [
        Binding(Key("", *name.split(".")), _as_literal(value), "fit", 0)
        for name, value in values.items()
        if value is not None
    ]
    return Config([], bindings)


def _describe_provenance(experiment: Experiment, task: DatasetTask) -> Provenance:
    """Returns the record of the defaults in force, the user's code, and the weights that the run loads."""
    (stage,) = experiment.stages
    functions = {name: getattr(task, name) for name in _FUNCTIONS}
    digests = {name: digest_code(function) for name, function in functions.items() if function}
    digests["model"] = digest_model(task.module)
    modules = set()
    for part in (*task.module.modules(), task.dataset, task.validation, *functions.values()):
        module = getattr(getattr(part, "func", part), "__module__", None)
        if module:
            modules.add(module)

    effective = {}
    for holder in (experiment, stage):
        for field, value in vars(holder).items():
            if isinstance(value, int | float | str) and field not in ("shards", "threads"):
                effective[f"{type(holder).__name__}.{field}"] = repr(value)
    effective |= _prefix_settings("optimizer", stage.optimizer.settings)
    schedule_settings = getattr(stage.schedule, "settings", None)  # A plain function has none.
    if schedule_settings is not None:
        effective |= _prefix_settings("schedule", schedule_settings)

    start = {}
    if stage.start_from:
        start = {"Weights.path": stage.start_from.path, "Weights.stage": stage.start_from.stage}
    provenance = make_provenance(effective, sorted(modules), digests)
    return dataclasses.replace(provenance, inputs=digest_named_files(start))


def _as_literal(value: Any) -> Any:
    """Returns what stands for the value in a gin file: itself, a digest or a name."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, np.ndarray):
        return hash_bytes(value.tobytes(), digits=8)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [_as_literal(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return f"{type(value).__name__}({dataclasses.asdict(value)})"
    return get_name(value)


def _describe_architecture(model: nn.Module) -> str:
    """Returns the model's class, and a digest of its parameters' names, shapes and whether they train."""
    layout = [(name, list(param.shape), param.requires_grad) for name, param in model.named_parameters()]
    return f"{get_name(model)} {hash_text(repr(layout), digits=8)}"


def _digest_schedule(stage: Stage, task: DatasetTask) -> str | None:
    """Returns a digest of the schedule's values, which are all that can be compared of a function."""
    examples = task.order.epoch_size(len(task.dataset), stage.batch_size)
    if stage.schedule is None:
        return None
    total = Steps.of(stage.steps, stage.batch_size, examples, stage.max_steps)
    factors = [f"{stage.schedule(step, total):.5g}" for step in range(0, total, 1 + total // _MOST_SAMPLES)]
    return hash_text(" ".join(factors), digits=8)


def _prefix_settings(role: str, settings: Mapping[str, str]) -> dict[str, str]:
    """Returns the arguments of an optimizer or a schedule, and the names of its parts, under its `role`."""
    prefixed = {f"{role}/{name}": value for name, value in settings.items()}
    parts = dict.fromkeys(name.rpartition(".")[0] for name in settings)
    prefixed[f"{role}/kind"] = " + ".join(parts) or "another"
    return prefixed


def _probe_optimizer(optimizer: Transform, params: Mapping[str, torch.Tensor]) -> str | None:
    """Returns how far the optimizer moves tiny weights of the same names. Its settings change that."""
    with suppress(Exception):  # An optimizer that the user has written may need the real shapes.
        start = {
            name: torch.full((2,) * param.ndim, 1e3, dtype=torch.float64) for name, param in params.items()
        }
        weights = start
        opt_state = optimizer.init(start)
        for step in range(_PROBE_STEPS):
            gradient = (-10.0) ** (step % 6 - 3)
            grads = {name: torch.full_like(weight, gradient) for name, weight in start.items()}
            weights, opt_state = optimizer.update(weights, grads, opt_state)
        distance = sum(float((weights[name] - start[name]).abs().sum()) for name in start)
        return f"{distance:.7g}"
    return None
