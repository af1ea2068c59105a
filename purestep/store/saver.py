"""Saves a stage's checkpoints in the background."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import optree
import torch
from torch import Tensor

from purestep.core.state import TrainState
from purestep.core.trees import Params
from purestep.store import logs
from purestep.store.checkpoint_format import Manifest
from purestep.store.checkpoints import Checkpoints
from purestep.utils import allocator


class Saver:
    """Writes one checkpoint at a time in a thread. `check_data` raises if the state mustn't be kept."""

    def __init__(
        self,
        checkpoints: Checkpoints,
        keep: int,
        is_kept: Callable[[int], bool] = lambda step: False,
        check_data: Callable[[], object] = lambda: None,
    ) -> None:
        self._checkpoints, self._keep, self._is_kept = checkpoints, keep, is_kept
        self._check_data = check_data
        self._thread = ThreadPoolExecutor(1, "saver")
        self._pending: Future[None] | None = None
        self._postponed: tuple[TrainState, Manifest] | None = None
        self._staging: list[Tensor] = []
        self._frozen: Params = {}
        self._frozen_folder: Path | None = None

    def save(self, state: TrainState, manifest: Manifest, copy: bool = False) -> None:
        """Without a `copy`, nothing may overwrite the tensors of `state` until `wait` has returned."""
        self.wait()
        self._pending = self._thread.submit(self._write, self._staged(state) if copy else state, manifest)

    def save_later(self, state: TrainState, manifest: Manifest) -> None:
        """Takes a copy, which the next `wait` or `save` writes, unless an error comes first."""
        self.wait()
        self._postponed = self._staged(state), manifest

    def _staged(self, state: TrainState) -> TrainState:
        """A copy in the same host memory as last time. Fresh memory costs a page fault for each 4 KB."""
        changing: Any = state.replace(frozen={})  # No step writes to the frozen weights.
        leaves, structure = optree.tree_flatten(changing)
        if [(x.shape, x.dtype) for x in leaves] != [(x.shape, x.dtype) for x in self._staging]:
            self._staging = [
                torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=x.is_cuda) for x in leaves
            ]
        for buffer, leaf in zip(self._staging, leaves, strict=True):
            buffer.copy_(leaf.detach(), non_blocking=True)
        for device in {leaf.device for leaf in leaves if leaf.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        staged: Any = optree.tree_unflatten(structure, self._staging)
        return staged.replace(frozen=state.frozen)

    def _write(self, state: TrainState, manifest: Manifest) -> None:
        checkpoints, frozen = self._checkpoints, state.frozen
        self._check_data()
        allocator.release_freed_memory()
        logs.record_checksums(checkpoints.run.path, manifest.log_sizes)
        if frozen.keys() != self._frozen.keys() or any(x is not self._frozen[n] for n, x in frozen.items()):
            self._frozen, self._frozen_folder = frozen, checkpoints.store_frozen(frozen)
        manifest = checkpoints.write(state, manifest, self._frozen_folder)
        checkpoints.run.write_result(checkpoints.stage, manifest.result())
        checkpoints.prune(self._keep, self._is_kept)
        allocator.release_freed_memory()

    def check(self) -> None:
        """Raises if the last save has failed."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def wait(self) -> None:
        if self._postponed:
            self._pending, self._postponed = self._thread.submit(self._write, *self._postponed), None
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, *exception: object) -> None:
        self._postponed = None
        self._thread.shutdown()
        self.wait()
