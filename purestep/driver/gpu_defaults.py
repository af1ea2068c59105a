"""The settings that a run gets if it is first launched on a GPU. Its own bindings override them."""

import math

import torch

from purestep.config import gin_syntax
from purestep.config.gin_syntax import Config
from purestep.stage import Experiment
from purestep.store.run_folder import RunFolder

_FILE = "gin/gpu.gin"
_SHARDS_IN_AN_EVALUATION_BATCH = 4  # Without a gradient an example takes a fraction of the memory.
_LARGEST_EVALUATION_BATCH = 256  # Beyond this size a GPU gains little.


def choose_eval_batch_size(batch_size: int, shards: int) -> int:
    """Returns how many examples to evaluate at once, for training steps of `batch_size` in so many `shards`.

    Example:
        >>> from purestep.driver.gpu_defaults import choose_eval_batch_size
        >>> choose_eval_batch_size(batch_size=64, shards=4)
        64
    """
    return min(_LARGEST_EVALUATION_BATCH, _SHARDS_IN_AN_EVALUATION_BATCH * math.ceil(batch_size / shards))


def add_gpu_defaults(requested: Config, base: RunFolder | None, device: torch.device) -> Config:
    """Returns the bindings with a GPU's defaults before them, if the run is new and on a GPU.

    Args:
        requested: the bindings of the gin files.
        base: the run that is resumed or forked, if any. Its own values take the place of those defaults, on
            any device.
        device: the device that the run is launched on.
    """
    if not base and device.type != "cuda":
        return requested
    defaults = gin_syntax.read([gin_syntax.CONFIG_ROOT / _FILE]).bindings
    if base:
        stored = base.config().values()
        defaults = [
            binding._replace(value=stored[binding.key]) for binding in defaults if binding.key in stored
        ]
    return Config(requested.imports, [*defaults, *requested.bindings])


def lower_eval_batch_size(requested: Config, experiment: Experiment, shards: int) -> Config:
    """Returns the bindings with the GPU's default `eval_batch_size` lowered to one that suits every stage.

    Args:
        requested: the result of `add_gpu_defaults`.
        experiment: what those bindings build.
        shards: the number of shards in a batch.
    """
    size = min(choose_eval_batch_size(stage.batch_size, shards) for stage in experiment.stages)
    bindings = list(requested.bindings)
    index = [binding.key.parameter for binding in bindings].index("eval_batch_size")
    bindings[index] = bindings[index]._replace(value=size)
    return Config(requested.imports, bindings)
