"""The GPU's books: which memory is on it, and what was counted."""

import os
import sys
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor

_SKIPPED_FOLDERS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent}/")


class Memory:
    """The bytes that are alive, and the most that ever were."""

    def __init__(self):
        self.alive = self.peak = 0

    def reset_peak(self):
        self.peak = self.alive


class _Allocation:
    """It hangs on a storage, and so ends with it."""

    def __init__(self, memory, size):
        self._memory, self._size = memory, size
        memory.alive += size
        memory.peak = max(memory.peak, memory.alive)

    def __del__(self):
        self._memory.alive -= self._size


@dataclass
class Counts:
    """`kernels` are the operators that would launch one, by name. `waits` are files with lines."""

    kernels: Counter = field(default_factory=Counter)
    waits: list = field(default_factory=list)
    replays: int = 0

    @property
    def operators(self):
        return self.kernels.total()


class Gpu:
    def __init__(self, capacity, count):
        self.capacity, self.count, self.index = capacity, count, 0
        self.memory, self.pinned = Memory(), Memory()
        self.generator = torch.Generator()
        self.steps, self.is_in_step = [], False  # the `Counts` of each call of a `TrainStep`
        self.graphs, self.capturing = [], None
        self.faults = []
        self.open_counts = []
        self.sync_debug_mode = 0
        self._process = os.getpid()

    @contextmanager
    def counting(self):
        """Gives the `Counts` of the block."""
        self.open_counts.append(Counts())
        try:
            yield self.open_counts[-1]
        finally:
            self.open_counts.pop()

    def allocate(self, storage):
        """Puts the storage on the device."""
        if self.capacity is not None and self.memory.alive + storage.nbytes() > self.capacity:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {storage.nbytes()} bytes.")
        storage.on_gpu = _Allocation(self.memory, storage.nbytes())

    def pin(self, tensor):
        self.require_own_process()
        storage_of(tensor).pinned = _Allocation(self.pinned, storage_of(tensor).nbytes())
        return tensor

    def refuse(self, problem):
        self.faults.append(f"{problem}, at {':'.join(map(str, find_caller()))}")
        raise RuntimeError(self.faults[-1])

    def require_own_process(self):
        if os.getpid() != self._process:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")

    def wait(self, is_reported=True):
        """Notes that the host waits for the device. torch's debug mode sees it if it `is_reported`."""
        if self.capturing:
            self.capturing.is_invalid = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        file, line = find_caller()
        for counts in self.open_counts:
            counts.waits.append(f"{file}:{line}")
        if self.sync_debug_mode and is_reported:
            warnings.warn_explicit("called a synchronizing CUDA operation", UserWarning, file, line)


def find_caller():
    """Returns the file and the line of the innermost call from outside torch and the stand-in."""
    frame = sys._getframe(1)
    while (
        frame.f_code.co_filename.startswith(_SKIPPED_FOLDERS) or frame.f_code.co_name == "__torch_function__"
    ):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def storage_of(tensor):
    while is_functorch_wrapped_tensor(tensor):
        tensor = get_unwrapped(tensor)
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def is_on_gpu(tensor):
    return hasattr(storage_of(tensor), "on_gpu")


def list_tensors(values):
    """Returns the tensors among the values, and in their lists and tuples."""
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += list_tensors(value)
    return tensors
