"""Runs the operators of a call on the device: it checks, counts and records them, and books their results."""

from contextlib import contextmanager
from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.fake_gpu import rules
from tests.fake_gpu.device import list_tensors, storage_of


@cache
def _describe(op):
    """Returns the operator's name, whether it launches a kernel, and whether it draws random numbers."""
    name = op.overloadpacket.__name__
    is_view = op.is_view or torch.Tag.inplace_view in op.tags or name == "_unsafe_view"
    is_allocation = name.startswith(("empty", "new_empty"))
    return name, not (is_view or is_allocation), torch.Tag.nondeterministic_seeded in op.tags


class Kernels(TorchDispatchMode):
    """It is on only within a call on the device, so the host's own work is as fast as ever."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu
        self.is_device_call = False  # If it is, an operator without tensors makes its result on the device.
        self.is_counting = True

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # torch's wrapper for that would take longer than all the rest.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        gpu, kwargs = self._gpu, kwargs or {}
        tensors = list_tensors([*args, *kwargs.values()] if kwargs else args)
        with torch._C.DisableTorchFunction():
            storages = [storage_of(tensor) for tensor in tensors]
            on_host = [
                x for x, storage in zip(tensors, storages, strict=True) if not hasattr(storage, "on_gpu")
            ]
            if len(on_host) == len(tensors) and (tensors or not self.is_device_call):
                return op(*args, **kwargs)

            name, is_kernel, is_random = _describe(op)
            if problem := rules.find_problem(op, name, args, on_host):
                gpu.refuse(problem)
            if is_kernel and rules.makes_host_wait(op, name, args, kwargs, on_host):
                gpu.wait()
            if is_kernel and gpu.capturing:
                gpu.capturing.keep_originals(op, args, kwargs)
            if is_random:
                with drawing_from(gpu.generator):
                    result = op(*args, **kwargs)
            else:
                result = op(*args, **kwargs)

            fresh = [x for x in map(storage_of, list_tensors([result])) if not any(x is y for y in storages)]
            for storage in fresh:
                if not hasattr(storage, "on_gpu") and storage.device.type == "cpu":
                    gpu.allocate(storage)
            if gpu.capturing:
                gpu.capturing.record(op, args, kwargs, result, fresh, is_kernel)
            if is_kernel and self.is_counting:
                self.count(name)
            return result

    def count(self, name):
        for counts in self._gpu.open_counts:
            counts.kernels[name] += 1


@contextmanager
def drawing_from(generator):
    """Lets the CPU's kernels draw from the GPU's generator, and leaves the host's as it is."""
    of_host = torch.default_generator.get_state()
    torch.default_generator.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(of_host)
