"""The settings that a run gets if it is first launched on a GPU. Its own bindings override them."""

import math

import torch

from purestep.config import gin_syntax
from purestep.config.experiment import Experiment
from purestep.config.gin_syntax import Config
from purestep.store.run_folder import RunFolder

_FILE = "gin/gpu.gin"
# Without a gradient an example takes a fraction of the memory, and beyond this size a GPU gains little.
_SHARDS_IN_AN_EVALUATION_BATCH, _LARGEST_EVALUATION_BATCH = 4, 256


def choose_eval_batch_size(batch_size: int, shards: int) -> int:
    """Returns how many examples to evaluate at once, given how many a training step holds at once."""
    return min(_LARGEST_EVALUATION_BATCH, _SHARDS_IN_AN_EVALUATION_BATCH * math.ceil(batch_size / shards))


def with_gpu_defaults(requested: Config, base: RunFolder | None, device: torch.device) -> Config:
    """Puts a GPU's defaults before the bindings. A run that goes on from `base` keeps its own instead."""
    if not base and device.type != "cuda":
        return requested
    defaults = gin_syntax.read([gin_syntax.CONFIG_ROOT / _FILE]).bindings
    if base:
        stored = base.config().values()
        defaults = [
            binding._replace(value=stored[binding.key]) for binding in defaults if binding.key in stored
        ]
    return Config(requested.imports, [*defaults, *requested.bindings])


def with_fitting_evaluation(requested: Config, experiment: Experiment, shards: int) -> Config:
    """Lowers the `eval_batch_size` that `with_gpu_defaults` has put first to one that suits every stage."""
    size = min(choose_eval_batch_size(stage.batch_size, shards) for stage in experiment.stages)
    bindings = list(requested.bindings)
    index = [binding.key.parameter for binding in bindings].index("eval_batch_size")
    bindings[index] = bindings[index]._replace(value=size)
    return Config(requested.imports, bindings)
