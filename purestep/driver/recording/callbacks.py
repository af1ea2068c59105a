"""Calls the user's `Stage.callback` after each step."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from purestep.core.attributes import setting_attributes_aside
from purestep.core.functional import mode
from purestep.core.holding import Holder
from purestep.core.keys import fold_in, seeded_with_python_and_numpy
from purestep.core.losses import Mean
from purestep.core.memory import explaining_lack_of_memory
from purestep.core.state import TrainState, clone_sharing_frozen
from purestep.core.step import Metrics
from purestep.core.trees import clone
from purestep.driver.job import Job
from purestep.driver.run import Run
from purestep.tasks.interface import Scores
from purestep.utils.errors import UserError, require, some


@dataclass
class Logged:
    """The third argument of a callback, through which it logs and stops the run."""

    numbers: dict[str, float] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    images: dict[str, np.ndarray] = field(default_factory=dict)  # uint8 [height, width, 3]
    is_stopped: bool = False

    def log(self, values: Mapping[str, Any]) -> None:
        """Logs numbers, texts and images by name, at this step.

        An image is a PIL image, or a tensor or an array [H, W], [C, H, W] or [H, W, C] with 1, 3 or 4
        channels, in uint8 or as floats from 0 to 1.
        """
        require(isinstance(values, Mapping), "log takes a dictionary, as in run.log({'name': value}).")
        for name, value in values.items():
            require(
                isinstance(name, str) and name not in ("", "stage", "step"),
                f"Can't log under the name {name!r}.",
            )
            if isinstance(value, str):
                self.texts[name] = value
            elif isinstance(value, Real) or getattr(value, "ndim", None) == 0:
                self.numbers[name] = float(value.detach() if isinstance(value, Tensor) else value)
            else:
                self.images[name] = _as_pixels(name, value)

    def stop(self) -> None:
        """Ends the launch after this step, with a checkpoint. The same call resumes the run."""
        self.is_stopped = True

    def has_content(self) -> bool:
        return bool(self.numbers or self.texts or self.images)


def _as_pixels(name: str, image: Any) -> np.ndarray:
    if isinstance(image, Tensor):
        image = image.detach().cpu()
        image = (image.float() if image.is_floating_point() else image).numpy()
    if isinstance(image, np.ndarray):
        if image.ndim == 3 and image.shape[0] in (1, 3, 4) and image.shape[2] not in (1, 3, 4):
            image = image.transpose(1, 2, 0)
        image = image[..., 0] if image.ndim == 3 and image.shape[2] == 1 else image
        if image.ndim == 2 or (image.ndim == 3 and image.shape[2] in (3, 4)):
            if image.dtype != np.uint8:
                image = (np.nan_to_num(image.astype(np.float32)).clip(0, 1) * 255).round().astype(np.uint8)
            image = Image.fromarray(image)
    if not isinstance(image, Image.Image):
        kind = f"of shape {list(image.shape)}" if hasattr(image, "shape") else f"a {type(image).__name__}"
        raise UserError(f"The value that is logged as {name!r} is {kind}, and no number, text or image.")
    return np.array(image.convert("RGB"))


class Callback:
    """Calls `callback(state, metrics, run)` on rank 0. Every process takes part."""

    def __init__(self, run: Run, job: Job) -> None:
        self._group, self._model, self._function = run.group, job.model, job.stage.callback
        if self._function:
            self._holder, self._modules = Holder(job.model), list(job.model.modules())
            parameters = inspect.signature(self._function).parameters.values()
            self._takes_run = len([x for x in parameters if x.default is x.empty]) != 2

    def __call__(self, state: TrainState, metrics: Metrics, scores: Scores | None) -> Logged:
        if self._function is None:
            return Logged()
        advice = "It gets a copy of the state. Leave it out, which a resume allows."
        with explaining_lack_of_memory("the callback", advice):
            return self._group.from_rank_0(lambda: self._call(state, metrics, scores or {}))

    def _call(self, state: TrainState, metrics: Metrics, scores: Scores) -> Logged:
        assert self._function is not None
        values: dict[str, Any] = {
            name: value
            if isinstance(value, list)
            else float(value.value() if isinstance(value, Mean) else value)
            for name, value in metrics.items()
        }
        values |= {f"val/{name}": score for name, score in scores.items()}
        # The next step overwrites the run's own state, and the callback may keep the one that it gets.
        copy, logged = clone_sharing_frozen(state), Logged()
        weights = copy.weights() | clone(copy.buffers)
        with (
            setting_attributes_aside(self._model, self._modules),
            mode(self._model, False),
            self._holder.holding(weights),
            seeded_with_python_and_numpy(fold_in(state.rng, "callback", int(state.step)), state.device()),
        ):
            self._function(copy, values, *[logged] * self._takes_run)
        changed = [
            name
            for name, param in state.params.items()
            if not (torch.equal(param, copy.params[name]) and torch.equal(param, weights[name]))
            and not param.isnan().any()
        ]
        require(
            not changed,
            f"The callback has changed the weight {some(changed)}, which has no effect on the run. Do that "
            "in the loss, or in a Transform such as clip_weights, where a replay repeats it.",
        )
        return logged
