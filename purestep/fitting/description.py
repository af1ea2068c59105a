"""Describes the arguments of `fit` as gin bindings, by which a resume, `diff` and `report` know them."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from purestep.config.gin_syntax import Binding, Config, Key
from purestep.core.lengths import Steps
from purestep.core.transforms import Transform
from purestep.tasks.interface import Stage

_PROBE_STEPS, _MOST_SAMPLES = 12, 100_000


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
    if is_dataclass(value) and not isinstance(value, type):
        return f"{type(value).__name__}({asdict(value)})"
    return value if isinstance(value, bool | int | float | str | None) else name_of(value)


def name_of(part: Any) -> str:
    part = getattr(part, "func", part)  # of a `partial`
    return getattr(part, "__qualname__", type(part).__qualname__)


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
