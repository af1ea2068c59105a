"""A recorder of operators in place of `torch.cuda.CUDAGraph`."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.fake_gpu.device import is_on_gpu, list_tensors, storage_of
from tests.fake_gpu.kernels import drawing_from


@dataclass
class GraphUse:
    """What `Gpu.graphs` keeps of a graph, whose memory must be able to go."""

    operators: int
    replays: int = 0


class RecordedGraph:
    """As with a CUDA graph, the capture computes nothing, and a replay runs no Python and uses fixed memory.

    It keeps every intermediate result, so the memory of a graph is overstated.
    """

    _gpu = None  # Each stand-in has a subclass.

    def __init__(self):
        self._calls = []
        self._pool = set()  # the storages that were allocated during the capture
        self._originals = {}  # of the others that it has written
        self.is_invalid = False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._gpu.capturing, self._generator_state = self, self._gpu.generator.get_state()

    def capture_end(self):
        self._gpu.capturing = None
        self._gpu.generator.set_state(self._generator_state)
        with torch._C.DisableTorchFunction():
            for storage, original in self._originals.items():
                storage.copy_(original)
            self._spoil()
        self._originals = {}
        if self.is_invalid:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self._use = GraphUse(len(self._calls))
        self._gpu.graphs.append(self._use)

    def keep_originals(self, op, args, kwargs):
        """Saves what the operator is about to overwrite, for `capture_end` to put back."""
        names = [argument.name for argument in op._schema.arguments]
        arguments_by_name = dict(zip(names, args, strict=False)) | kwargs
        written = [
            arguments_by_name.get(x.name)
            for x in op._schema.arguments
            if x.alias_info and x.alias_info.is_write
        ]
        for storage in map(storage_of, list_tensors(written)):
            if storage not in self._pool and storage not in self._originals:
                self._originals[storage] = storage.clone()

    def record(self, op, args, kwargs, result, fresh_storages, is_kernel):
        def freeze(tensor):
            # A value on the host is part of the graph. An alias keeps its shape, whatever a later call does.
            return torch.ops.aten.alias(tensor) if is_on_gpu(tensor) else tensor.clone()

        self._pool.update(fresh_storages)
        if is_kernel:
            args, kwargs, result = tree_map_only(Tensor, freeze, (args, kwargs, result))
            self._calls.append((op, args, kwargs, tree_leaves(result)))

    def replay(self):
        self._use.replays += 1
        for counts in self._gpu.open_counts:
            counts.replays += 1
        with (
            torch._C.DisableTorchFunction(),
            torch._C._DisableAutocast(),
            torch.no_grad(),
            drawing_from(self._gpu.generator),
        ):
            for op, args, kwargs, targets in self._calls:
                for target, result in zip(targets, tree_leaves(op(*args, **kwargs)), strict=True):
                    if isinstance(target, Tensor) and target.data_ptr() != result.data_ptr():
                        target.copy_(result)
            self._spoil()

    def _spoil(self):
        """Another graph may use the pool next, so nothing in it stays valid."""
        for storage in self._pool:
            storage.fill_(0xFF)
