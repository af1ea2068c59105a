"""Describes the arguments of `fit` as gin bindings, by which a resume, `diff` and `report` know them."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from purestep.config.experiment import Experiment
from purestep.config.gin_syntax import Binding, Config, Key
from purestep.core.lengths import Steps
from purestep.core.transforms import Transform
from purestep.driver.lengthening import read_stored_stage
from purestep.driver.request import Built
from purestep.fitting.code_digests import digest_code, digest_model, name_of
from purestep.fitting.dataset_task import DatasetTask
from purestep.fitting.defaults import find_base
from purestep.store.named_files import digest_named_files
from purestep.store.provenance import Provenance
from purestep.tasks.interface import Stage

_PROBE_STEPS, _MOST_SAMPLES = 12, 100_000


_NOT_OPTIONS = {
    "stages", "name", "task", "optimizer", "steps", "batch_size",
    "needs_data", "train_on", "select_on_trained", "score_trained",
    "pad_to_multiple", "cache_batch_size", "adapters",
}  # fmt: skip
OWNERS = {
    field.name: owner
    for owner in (Experiment, Stage)
    for field in dataclasses.fields(owner)
    if field.name not in _NOT_OPTIONS
}


def find_changed_lengths(workdir: Path, stage: Stage, task: DatasetTask) -> frozenset[str]:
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
    return schedule_digest(stage, task.order.epoch_size(len(task.dataset), stage.batch_size))


def describe_call(experiment: Experiment, task: DatasetTask, options: dict[str, Any], resume: bool) -> Built:
    """Returns the experiment with its description. `options` are those that the run records as set."""
    (stage,), params, order = experiment.stages, dict(task.module.named_parameters()), task.order
    trained = {name: param for name, param in params.items() if param.requires_grad}
    names = ("loss_fn", "train_step", "counts", "collate_fn", "metric_fn", "score_fn")
    functions = {name: getattr(task, name) for name in names}
    values = {
        f"{OWNERS[name].__name__}.{name}": x
        for name, x in options.items()
        if name not in ("wandb", "callback")
    }
    values |= {f"fit.{name}": function for name, function in functions.items()}
    values |= {
        "Stage.steps": stage.steps,
        "Stage.batch_size": stage.batch_size,
        "Stage.schedule": _digest_schedule(stage, task),
        "fit.model": architecture(task.module),
        "fit.learning_rates": list(stage.optimizer.learning_rates.items()),
        "fit.optimizer_signature": optimizer_signature(stage.optimizer, trained),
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
    effective |= name_settings("optimizer", stage.optimizer.settings)
    if hasattr(stage.schedule, "settings"):
        effective |= name_settings("schedule", stage.schedule.settings)  # type: ignore[union-attr]
    start = (
        {"Weights.path": stage.start_from.path, "Weights.stage": stage.start_from.stage}
        if stage.start_from
        else {}
    )
    provenance = Provenance.of(effective, sorted(filter(None, modules)), objects)
    provenance = dataclasses.replace(provenance, inputs=digest_named_files(start))
    return Built(experiment, described(values), provenance, ignores_start=resume)


def described(values: Mapping[str, Any]) -> Config:
    """`values` are by names such as "Stage.steps". Those that are None are left out."""
    keys = {Key("", *name.split(".")): _literal(value) for name, value in values.items() if value is not None}
    return Config([], [Binding(key, value, "fit", 0) for key, value in keys.items()])


def _literal(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).hexdigest()[:8]
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [_literal(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return f"{type(value).__name__}({dataclasses.asdict(value)})"
    return value if isinstance(value, bool | int | float | str | None) else name_of(value)


def architecture(model: nn.Module) -> str:
    """Its class, and a digest of its parameters' names, shapes and whether they train."""
    layout = [(name, list(x.shape), x.requires_grad) for name, x in model.named_parameters()]
    return f"{name_of(model)} {hashlib.sha256(repr(layout).encode()).hexdigest()[:8]}"


def schedule_digest(stage: Stage, examples: int) -> str | None:
    """A schedule is a function, so only its values can be compared."""
    if stage.schedule is None:
        return None
    total = Steps.of(stage.steps, stage.batch_size, examples, stage.max_steps)
    factors = (f"{stage.schedule(step, total):.5g}" for step in range(0, total, 1 + total // _MOST_SAMPLES))
    return hashlib.sha256(" ".join(factors).encode()).hexdigest()[:8]


def name_settings(role: str, settings: Mapping[str, str]) -> dict[str, str]:
    """Returns the arguments of an optimizer or a schedule, and the names of its parts, under its `role`."""
    parts = dict.fromkeys(name.rpartition(".")[0] for name in settings)
    return {f"{role}/{name}": value for name, value in settings.items()} | {
        f"{role}/kind": " + ".join(parts) or "another"
    }


def optimizer_signature(optimizer: Transform, params: Mapping[str, torch.Tensor]) -> str | None:
    """How far it moves tiny weights of the same names, which tells apart its other settings too."""
    with suppress(Exception):  # A user's own may need the real shapes.
        start = {name: torch.full((2,) * x.ndim, 1e3, dtype=torch.float64) for name, x in params.items()}
        weights, state = start, optimizer.init(start)
        for step in range(_PROBE_STEPS):
            grads = {name: torch.full_like(x, (-10.0) ** (step % 6 - 3)) for name, x in start.items()}
            weights, state = optimizer.update(weights, grads, state)
        return f"{sum(float((weights[name] - start[name]).abs().sum()) for name in start):.7g}"
    return None
