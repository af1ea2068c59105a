"""Makes the calls to `torch.cuda` that capture a graph, and recovers from a capture that fails."""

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
    """A reason to run eagerly. Its message completes "The step runs without CUDA graphs, because ..."."""


class Capturer:
    """A stream and a memory pool that several graphs share. Each method may raise `Uncapturable`."""

    _stream: torch.cuda.Stream

    def __init__(self, device: torch.device) -> None:
        # torch hands out its streams in turn, and destroying a graph frees its stream's cuBLAS workspace.
        taken = {other._stream for other in _LIVE_CAPTURERS}
        streams = [torch.cuda.Stream(device) for _ in range(len(taken) + 1)]
        free = [stream for stream in streams if stream not in taken]
        if not free:
            raise Uncapturable("other steps' graphs have taken all of torch's streams")
        self._device = device
        self._stream = free[0]
        self._pool = torch.cuda.graph_pool_handle()
        self._pool_bytes = 0
        _LIVE_CAPTURERS.add(self)

    def require_room(self) -> None:
        """Raises unless an eager step fits beside the pool."""
        # Short of memory, cuDNN would silently choose other algorithms, and those give other bits.
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info(self._device)[0] < self._pool_bytes:
            raise Uncapturable(NO_ROOM)

    def warm_up(self, function: Callable[[], object]) -> None:
        """Runs `function`, so that libraries set themselves up before the capture."""
        # A host wait would abort a capture, which is hard to recover from. Here it does no harm.
        with self._use_side_stream(), record_host_waits() as waits:
            function()
        if waits:
            raise Uncapturable(f"it makes the host wait for the GPU at {waits[0]}")

    def capture(self, function: Callable[[], object]) -> Callable[[], object]:
        """Records the kernels of `function` without running them, and returns what replays them."""
        graph = torch.cuda.CUDAGraph()
        with self._use_side_stream(), _pause_garbage_collection():
            reserved = torch.cuda.memory_reserved()
            try:
                # Other threads may use the GPU meanwhile: they pin batches and write checkpoints.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    function()
                finally:
                    self._end_capture(graph)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                cause = str(error.__context__ or error).partition("\n")[0].rstrip(".")
                raise Uncapturable(f"the capture failed: {cause}") from None
            self._pool_bytes += torch.cuda.memory_reserved() - reserved
        return graph.replay

    def _end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # Before 2.12, torch leaves its allocator in capture mode after an aborted capture.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
                torch._C._cuda_releasePool(self._device.index, self._pool)
            _ABORTED_GRAPHS.append(graph)
            # The generator leaves that mode only at the end of a capture that succeeds.
            trivial = torch.cuda.CUDAGraph()
            trivial.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self._device)
            trivial.capture_end()
            raise

    @contextmanager
    def _use_side_stream(self) -> Iterator[None]:
        """Runs the block on this capturer's stream, after all earlier work and before all later work."""
        with torch.cuda.device(self._device):
            torch.cuda.synchronize()
            # Memory that is cached for one stream or pool is of no use to another.
            torch.cuda.empty_cache()
            try:
                with torch.cuda.stream(self._stream):
                    yield
            finally:
                torch.cuda.synchronize()


_LIVE_CAPTURERS: WeakSet[Capturer] = WeakSet()
# torch's allocator for pinned memory may still point to these graphs, so they must stay alive.
_ABORTED_GRAPHS: list[torch.cuda.CUDAGraph] = []


@contextmanager
def record_host_waits() -> Iterator[list[str]]:
    """Yields a list that gets the file and line of each call of the block that waits for a GPU."""
    waits: list[str] = []
    thread = threading.get_ident()
    earlier_mode = torch.cuda.get_sync_debug_mode()

    def record_wait(message: Warning | str, category: Any, filename: str, lineno: int, *rest: Any) -> None:
        if threading.get_ident() == thread and "called a synchronizing" in str(message):
            waits.append(f"{filename}:{lineno}")

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = record_wait  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(earlier_mode)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Turns the garbage collector off for the block: destroying an old graph would abort a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
