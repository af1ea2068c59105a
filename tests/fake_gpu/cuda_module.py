"""Puts the stand-in's answers into `torch.cuda`, and into the parts of torch that take a device's type."""

import importlib
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.utils.checkpoint

from tests.fake_gpu.graphs import RecordedGraph

NAME = "A stand-in"
_MEMORY_BUS = {"memory_clock_rate": 2_619_000, "memory_bus_width": 5120}  # transformers asks for these.
_MEMORY_WITHOUT_LIMIT = 1 << 40


class _Stream:
    """The stand-in runs each call at once, so there is nothing to order."""

    def __init__(self, device=None):
        pass

    def synchronize(self):
        self._gpu.wait()

    def is_capturing(self):
        return self._gpu.capturing is not None

    def wait_stream(self, other):
        pass

    def record_event(self):
        return SimpleNamespace(query=lambda: True)


class _DeviceScope(nullcontext):
    """torch needs a class here."""


def _list_cuda_functions(gpu):
    def set_device(device):
        gpu.index = device if isinstance(device, int) else torch.device(device).index

    def set_sync_debug_mode(mode):
        gpu.sync_debug_mode = {"default": 0, "warn": 1}.get(mode, mode)

    def mem_get_info(device=None):
        total = gpu.capacity or _MEMORY_WITHOUT_LIMIT
        return total - gpu.memory.alive, total

    stream_class = type("Stream", (_Stream,), {"_gpu": gpu})
    return {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "init": gpu.require_own_process,
        "device_count": lambda: gpu.count,
        "current_device": lambda: gpu.index,
        "set_device": set_device,
        "device": _DeviceScope,
        "device_of": _DeviceScope,
        "get_device_name": lambda device=None: NAME,
        "get_device_capability": lambda device=None: (9, 0),
        "get_device_properties": lambda device: SimpleNamespace(uuid=device.index, **_MEMORY_BUS),
        "is_bf16_supported": lambda including_emulation=True: True,
        "default_generators": (gpu.generator,) * gpu.count,
        "get_rng_state": lambda device="cuda": gpu.generator.get_state(),
        "set_rng_state": lambda state, device="cuda": gpu.generator.set_state(state),
        "manual_seed": gpu.generator.manual_seed,
        "manual_seed_all": gpu.generator.manual_seed,
        "Stream": stream_class,
        "current_stream": stream_class,
        "stream": nullcontext,
        "synchronize": lambda device=None: gpu.wait(is_reported=False),
        "get_sync_debug_mode": lambda: gpu.sync_debug_mode,
        "set_sync_debug_mode": set_sync_debug_mode,
        "empty_cache": lambda: None,
        "mem_get_info": mem_get_info,
        "memory_allocated": lambda device=None: gpu.memory.alive,
        "memory_reserved": lambda device=None: gpu.memory.alive,
        "max_memory_allocated": lambda device=None: gpu.memory.peak,
        "reset_peak_memory_stats": lambda device=None: gpu.memory.reset_peak(),
        "CUDAGraph": type("CUDAGraph", (RecordedGraph,), {"_gpu": gpu}),
        "graph_pool_handle": lambda: (0, 0),
        "is_current_stream_capturing": lambda: gpu.capturing is not None,
    }


def _on_cpu(function, position):
    """Returns the function, which now takes "cuda" for "cpu" as its argument at that position."""

    def with_cpu(*args, **kwargs):
        device_type = args[position] if len(args) > position else kwargs.pop("device_type", "cuda")
        device_type = "cpu" if device_type == "cuda" else device_type
        return function(*args[:position], device_type, *args[position + 1 :], **kwargs)

    return with_cpu


@contextmanager
def replacing_cuda(gpu, calls):
    # These keep what they find in `torch.cuda` at their first use, which would outlast the stand-in.
    importlib.import_module("torch._dynamo")
    importlib.import_module("transformers.utils").is_torch_cuda_available()
    run_backward, new_group = torch.autograd.graph._engine_run_backward, dist.new_group

    def run_backward_with_calls(*args, **kwargs):
        """torch switches a mode off within a call that it handles, but a backward pass may run Python."""
        with calls:
            return run_backward(*args, **kwargs)

    def pin_memory(tensor):
        """It replaces the method itself, since a `DataLoader` calls that in a thread of its own."""
        is_expanded = any(
            size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        if tensor.is_cuda or is_expanded:
            gpu.refuse("Only a tensor on the host that isn't expanded can be pinned")
        return gpu.pin(tensor.clone())

    replacements = [
        *((torch.cuda, name, value) for name, value in _list_cuda_functions(gpu).items()),
        (torch.accelerator, "current_device_index", lambda: gpu.index),
        (torch.accelerator, "set_device_index", lambda index: None),
        (torch.accelerator, "current_stream", lambda device=None: torch.cuda.current_stream()),
        (torch.Tensor, "pin_memory", pin_memory),
        (torch._C, "_cuda_endAllocateToPool", lambda device, pool: None),
        (torch._C, "_cuda_releasePool", lambda device, pool: None),
        (torch.backends.cudnn, "version", lambda: 0),
        (torch.backends.cudnn, "is_acceptable", lambda tensor: tensor.is_cuda),
        (torch.backends.mkldnn, "enabled", False),  # Without AVX-512 it refuses some layers in bf16.
        (torch.Tensor, "record_stream", lambda tensor, stream: None),
        (torch, "_use_cudnn_rnn_flatten_weight", lambda: True),
        (torch.autocast, "__init__", _on_cpu(torch.autocast.__init__, 1)),
        (torch, "is_autocast_enabled", _on_cpu(torch.is_autocast_enabled, 0)),
        (torch, "get_autocast_dtype", _on_cpu(torch.get_autocast_dtype, 0)),
        # It would compare devices, of which it sees the true one in the first pass alone.
        (torch.utils.checkpoint, "_allowed_determinism_checks_to_fns", {"default": lambda x: x.shape}),
        (torch.autograd, "_engine_run_backward", run_backward_with_calls),
        (dist, "new_group", lambda backend, **options: new_group(backend="gloo", **options)),
    ]
    with ExitStack() as stack:
        for owner, name, value in replacements:
            stack.callback(setattr, owner, name, getattr(owner, name, None))
            setattr(owner, name, value)
        yield
