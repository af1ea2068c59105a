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

from purestep.core.attributes import set_attributes_aside
from purestep.core.fsdp.pieces import has_split_tensors, is_split
from purestep.core.functional import use_mode
from purestep.core.keys import fold_in, seed_all_generators
from purestep.core.losses import Mean
from purestep.core.memory import explain_lack_of_memory
from purestep.core.state import TrainState, clone_sharing_frozen
from purestep.core.step import Metrics
from purestep.core.trees import Params, clone, map_tensors
from purestep.core.weight_lending import WeightLender
from purestep.driver.job import Job
from purestep.driver.run import Run
from purestep.task import Scores
from purestep.utils.errors import UserError, join_some, require

_CHANNEL_COUNTS = (1, 3, 4)


@dataclass
class CallbackLog:
    """The third argument of a callback, through which it logs and stops the run.

    Attributes:
        numbers: the numbers that were logged at this step, by name.
        texts: the texts that were logged.
        images: the images that were logged, each uint8 [height, width, 3].
        is_stopped: whether `stop` was called.

    Example:
        >>> from purestep.driver.recording.callbacks import CallbackLog
        >>> run = CallbackLog()
        >>> run.log({"accuracy": 0.5, "note": "halfway"})
        >>> run.numbers, run.texts
        ({'accuracy': 0.5}, {'note': 'halfway'})
    """

    numbers: dict[str, float] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    images: dict[str, np.ndarray] = field(default_factory=dict)
    is_stopped: bool = False

    def log(self, values: Mapping[str, Any]) -> None:
        """Logs numbers, texts and images at this step.

        Args:
            values: the values by name. An image is a PIL image, or a tensor or an array [H, W], [C, H, W] or
                [H, W, C] with 1, 3 or 4 channels, in uint8 or as floats from 0 to 1.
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
                self.images[name] = _convert_to_pixels(name, value)

    def stop(self) -> None:
        """Ends the launch after this step, with a checkpoint. The same call resumes the run."""
        self.is_stopped = True

    def has_content(self) -> bool:
        """Returns whether anything was logged."""
        return bool(self.numbers or self.texts or self.images)


def _convert_to_pixels(name: str, image: Any) -> np.ndarray:
    """Returns any kind of image that `log` takes as uint8 [height, width, 3]."""
    if isinstance(image, Tensor):
        image = image.detach().cpu()
        if image.is_floating_point():
            image = image.float()
        image = image.numpy()
    if isinstance(image, np.ndarray):
        if image.ndim == 3 and image.shape[0] in _CHANNEL_COUNTS and image.shape[2] not in _CHANNEL_COUNTS:
            image = image.transpose(1, 2, 0)
        if image.ndim == 3 and image.shape[2] == 1:
            image = image[..., 0]
        if image.ndim == 2 or (image.ndim == 3 and image.shape[2] in _CHANNEL_COUNTS):
            if image.dtype != np.uint8:
                image = (np.nan_to_num(image.astype(np.float32)).clip(0, 1) * 255).round().astype(np.uint8)
            image = Image.fromarray(image)
    if not isinstance(image, Image.Image):
        kind = f"of shape {list(image.shape)}" if hasattr(image, "shape") else f"a {type(image).__name__}"
        raise UserError(f"The value that is logged as {name!r} is {kind}, and no number, text or image.")
    return np.array(image.convert("RGB"))


class Callback:
    """The caller of a stage's `callback(state, metrics, run)`, if it has one.

    Every process calls it, and the user's function runs on rank 0.

    Args:
        run: the run that is training.
        job: the stage that is training.
    """

    def __init__(self, run: Run, job: Job) -> None:
        self._group = run.group
        self._model = job.model
        self._function = job.stage.callback
        if self._function:
            self._lender = WeightLender(job.model)
            self._modules = list(job.model.modules())
            parameters = inspect.signature(self._function).parameters.values()
            required = [parameter for parameter in parameters if parameter.default is parameter.empty]
            self._takes_log = len(required) != 2

    def __call__(self, state: TrainState, metrics: Metrics, scores: Scores) -> CallbackLog:
        """Calls the function with a step's `state`, `metrics` and `scores`, and returns what it logged."""
        if self._function is None:
            return CallbackLog()
        advice = "It gets a copy of the state. Leave it out, which a resume allows."
        callback_log = CallbackLog()
        with explain_lack_of_memory("the callback", advice), self._group.serve(state):
            if self._group.is_rank_0:
                callback_log = self._call(state, metrics, scores)
        return self._group.from_rank_0(lambda: callback_log)

    def _call(self, state: TrainState, metrics: Metrics, scores: Scores) -> CallbackLog:
        assert self._function is not None
        values = {name: _convert_to_python(value) for name, value in metrics.items()}
        values |= {f"val/{name}": score for name, score in scores.items()}
        # The next step overwrites the run's own state, and the callback may keep the one that it gets.
        if has_split_tensors(state):  # Rank 0 has no room for those, and gathers each one that is read.
            copy = self._group.lockstep.to_lazy(map_tensors(lambda x: x if is_split(x) else x.clone(), state))
        else:
            copy = clone_sharing_frozen(state)
        model_weights = copy.weights() | clone(copy.buffers)
        callback_log = CallbackLog()
        with (
            set_attributes_aside(self._model, self._modules),
            use_mode(self._model, False),
            self._lender.lend(model_weights),
            seed_all_generators(fold_in(state.rng, "callback", int(state.step)), state.device()),
        ):
            if self._takes_log:
                self._function(copy, values, callback_log)
            else:
                self._function(copy, values)
        _require_unchanged(state.params, copy.params, model_weights)
        return callback_log


def _convert_to_python(metric: Any) -> Any:
    """Returns a metric as a float, unless it is a list of samples."""
    if isinstance(metric, list):
        return metric
    return float(metric.value() if isinstance(metric, Mean) else metric)


def _require_unchanged(params: Params, copied_params: Params, model_weights: Params) -> None:
    """Raises if the callback has written to a weight, in the state that it got or through the model."""
    changed_names = []
    for name, param in params.items():
        if is_split(param):  # Its lazy copy refuses a write.
            continue
        is_same = torch.equal(param, copied_params[name]) and torch.equal(param, model_weights[name])
        if not is_same and not param.isnan().any():
            changed_names.append(name)
    require(
        not changed_names,
        f"The callback has changed the weight {join_some(changed_names)}, which has no effect on the run. Do "
        "that in the loss, or in a Transform such as clip_weights, where a replay repeats it.",
    )
