"""The calls to `torch.cuda` that capture a graph."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

import torch

NO_ROOM = "its graphs don't fit in the GPU's memory beside an eager step"


class Uncapturable(Exception):
    """Its message completes the sentence "It runs without CUDA graphs, because ..."."""


class Capturer:
    """Captures graphs that share one memory pool. Each method may raise `Uncapturable`."""

    _stream: torch.cuda.Stream

    def __init__(self, device: torch.device) -> None:
        # torch hands out its streams in turn, and destroying a graph frees its stream's cuBLAS workspace.
        taken = {other._stream for other in _LIVE}
        streams = [torch.cuda.Stream(device) for _ in range(len(taken) + 1)]
        if not (free := [stream for stream in streams if stream not in taken]):
            raise Uncapturable("other steps' graphs have taken all of torch's streams")
        self._device, self._stream = device, free[0]
        self._pool, self._pool_bytes = torch.cuda.graph_pool_handle(), 0
        _LIVE.add(self)

    def require_room(self) -> None:
        """Raises unless an eager step fits beside the pool."""
        # Short of memory, cuDNN would silently choose other algorithms, and those give other bits.
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info(self._device)[0] < self._pool_bytes:
            raise Uncapturable(NO_ROOM)

    def warm_up(self, function: Callable[[], object]) -> None:
        """Runs `function`, so that libraries set themselves up before the capture."""
        # A host wait would abort a capture, which is hard to recover from. Here it does no harm.
        with self._side_stream(), host_waits() as waits:
            function()
        if waits:
            raise Uncapturable(f"it makes the host wait for the GPU at {waits[0]}")

    def capture(self, function: Callable[[], object]) -> Callable[[], object]:
        """Records the kernels of `function` without running them. Returns what replays them."""
        graph = torch.cuda.CUDAGraph()
        with self._side_stream(), _no_garbage_collection():
            reserved = torch.cuda.memory_reserved()
            try:
                # Other threads may use the GPU meanwhile: they pin batches and write checkpoints.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    function()
                finally:
                    self._end(graph)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                cause = str(error.__context__ or error).partition("\n")[0].rstrip(".")
                raise Uncapturable(f"the capture failed: {cause}") from None
            self._pool_bytes += torch.cuda.memory_reserved() - reserved
        return graph.replay

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # Before 2.12, torch leaves its allocator in capture mode after an aborted capture.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
                torch._C._cuda_releasePool(self._device.index, self._pool)
            _ABORTED.append(graph)
            # The generator leaves that mode only at the end of a capture that succeeds.
            trivial = torch.cuda.CUDAGraph()
            trivial.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self._device)
            trivial.capture_end()
            raise

    @contextmanager
    def _side_stream(self) -> Iterator[None]:
        """Memory that is cached for one stream or pool is of no use to another, so it is freed first."""
        with torch.cuda.device(self._device):
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            try:
                with torch.cuda.stream(self._stream):
                    yield
            finally:
                torch.cuda.synchronize()


_LIVE: WeakSet[Capturer] = WeakSet()
# torch's allocator for pinned memory may still point to these graphs, so they must stay alive.
_ABORTED: list[torch.cuda.CUDAGraph] = []


@contextmanager
def host_waits() -> Iterator[list[str]]:
    """Collects the file and line of each call in which this thread waits for a GPU."""
    waits: list[str] = []
    thread, mode = threading.get_ident(), torch.cuda.get_sync_debug_mode()

    def note(message: Warning | str, category: Any, filename: str, lineno: int, *rest: Any) -> None:
        if threading.get_ident() == thread and "called a synchronizing" in str(message):
            waits.append(f"{filename}:{lineno}")

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = note  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(mode)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Destroying an old graph would abort the capture of a new one."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
