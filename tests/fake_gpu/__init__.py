"""A stand-in for one GPU: real CPU tensors that claim to be on CUDA, and are held to its rules.

    with pretend_gpu() as gpu:
        cli("--gin_file=experiments/scst.gin", ...)
    print(gpu.steps[-1].operators, gpu.steps[-1].waits, gpu.memory.peak)

The values are real, so the whole driver runs, and nothing in purestep is replaced. What CUDA would refuse
raises a RuntimeError. Since a caller may swallow that, the block also fails at its end if there was one.

| File | Stands in for |
|---|---|
| `device.py` | The GPU's books: which memory is on it, and what was counted |
| `calls.py` | torch's Python functions: where a tensor is, how it moves, and autocast |
| `kernels.py` | torch's operators, also those of a backward pass |
| `rules.py` | What CUDA's operators refuse, and which make the host wait |
| `graphs.py` | `torch.cuda.CUDAGraph` |
| `cuda_module.py` | The rest of `torch.cuda`, and NCCL |

It can't see a kernel's rounding, speed or workspace, the order of streams, or what other threads do.
A backward pass must stay on one side: it doesn't follow a copy between the host and the device.
"""

from contextlib import contextmanager
from unittest import mock

import torch

from purestep.core.step import TrainStep
from tests.fake_gpu.calls import Calls
from tests.fake_gpu.cuda_module import NAME, replacing_cuda
from tests.fake_gpu.device import Gpu


@contextmanager
def pretend_gpu(capacity=None, count=1):
    """Gives a `Gpu`, on which everything for the device "cuda" runs meanwhile.

    Args:
        capacity: the bytes beyond which it raises `torch.OutOfMemoryError`.
        count: the number of GPUs that the machine claims. A process may use only its current one.
    """
    gpu = Gpu(capacity, count)
    calls = Calls(gpu)
    with (
        replacing_cuda(gpu, calls),
        mock.patch.object(TrainStep, "__call__", _counting(gpu, TrainStep.__call__)),
        mock.patch.object(TrainStep, "donating", _counting(gpu, TrainStep.donating)),
        calls,
    ):
        yield gpu
    assert not gpu.faults, f"On a GPU this would have failed: {sorted(set(gpu.faults))}"


def is_pretending():
    """Returns whether the device "cuda" is the stand-in."""
    return torch.cuda.is_available() and torch.cuda.get_device_name() == NAME


def _counting(gpu, take_step):
    """Returns the method, which now adds its `Counts` to `gpu.steps` unless another step has called it."""

    def counted_step(train_step, state, batch):
        if gpu.is_in_step:
            return take_step(train_step, state, batch)
        gpu.is_in_step = True
        try:
            with gpu.counting() as counts:
                gpu.steps.append(counts)
                return take_step(train_step, state, batch)
        finally:
            gpu.is_in_step = False

    return counted_step
