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
from purestep.runtime.process_group import ProcessGroup
from purestep.store import checkpoint_parts, logs
from purestep.store.checkpoint_format import Manifest
from purestep.store.checkpoints import Checkpoints
from purestep.utils import allocator


class Saver:
    """A thread that writes one checkpoint at a time. Use it in a `with` block, which waits for the last.

    Args:
        checkpoints: those of the stage.
        keep: how many of the latest checkpoints stay.
        is_kept: tells by its step whether any other checkpoint stays.
        check_data: is called before each write, and raises if the state mustn't be kept.
    """

    def __init__(
        self,
        checkpoints: Checkpoints,
        keep: int,
        is_kept: Callable[[int], bool] = lambda step: False,
        check_data: Callable[[], object] = lambda: None,
    ) -> None:
        self._checkpoints = checkpoints
        self._keep = keep
        self._is_kept = is_kept
        self._check_data = check_data
        self._thread = ThreadPoolExecutor(1, "saver")
        self._pending: Future[None] | None = None
        self._postponed: tuple[Any, Manifest] | None = None
        self._staging: list[Tensor] = []
        self._frozen: Params = {}
        self._frozen_folder: Path | None = None

    def save(self, state: TrainState, manifest: Manifest, copy: bool = False) -> None:
        """Waits for the checkpoint before, and starts to write this one.

        Args:
            state: the state to store.
            manifest: what is stored with it.
            copy: whether to copy the state first. Without that, nothing may overwrite its tensors until
                `wait` has returned.
        """
        self.wait()
        self._pending = self._thread.submit(
            self._write, self._copy_to_host(state) if copy else state, manifest
        )

    def save_later(self, state: TrainState, manifest: Manifest) -> None:
        """Copies `state`. The next `wait` or `save` writes it with `manifest`, unless an error comes."""
        self.wait()
        self._postponed = self._copy_to_host(state), manifest

    def _copy_to_host(self, state: TrainState) -> Any:
        """Returns a copy in the same host memory as last time. Fresh memory costs a page fault per 4 KB."""
        changing: Any = state.replace(frozen={})  # No step writes to the frozen weights.
        leaves, structure = optree.tree_flatten(changing)
        layout = [(leaf.shape, leaf.dtype) for leaf in leaves]
        if layout != [(buffer.shape, buffer.dtype) for buffer in self._staging]:
            self._staging = [
                torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu", pin_memory=leaf.is_cuda)
                for leaf in leaves
            ]
        for buffer, leaf in zip(self._staging, leaves, strict=True):
            buffer.copy_(leaf.detach(), non_blocking=True)
        for device in {leaf.device for leaf in leaves if leaf.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        staged: Any = optree.tree_unflatten(structure, self._staging)
        return staged.replace(frozen=state.frozen)

    def _write(self, state: Any, manifest: Manifest) -> None:
        checkpoints = self._checkpoints
        self._check_data()
        allocator.release_freed_memory()
        logs.record_checksums(checkpoints.run.path, manifest.log_sizes)
        if not self._has_stored(state.frozen):
            self._frozen_folder = checkpoints.store_frozen(state.frozen)
            self._frozen = state.frozen
        manifest = checkpoints.write(state, manifest, self._frozen_folder)
        checkpoints.run.write_result(checkpoints.stage, manifest.result())
        checkpoints.prune(self._keep, self._is_kept)
        allocator.release_freed_memory()

    def _has_stored(self, frozen: Params) -> bool:
        """Returns whether these are the very tensors that were stored last, and so need no digest."""
        if frozen.keys() != self._frozen.keys():
            return False
        return all(tensor is self._frozen[name] for name, tensor in frozen.items())

    def check(self) -> None:
        """Raises if the last save has failed."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Waits until every checkpoint so far is written, and raises if that has failed."""
        if self._postponed:
            self._pending = self._thread.submit(self._write, *self._postponed)
            self._postponed = None
        pending = self._pending
        self._pending = None
        if pending is not None:
            pending.result()

    def free_copy(self) -> None:
        """Waits for the last checkpoint, and frees the memory that was kept for the next one's copy."""
        self.wait()
        self._staging = []
        allocator.release_freed_memory()

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, *exception: object) -> None:
        self._postponed = None
        self._thread.shutdown()
        self.wait()


class PartsSaver(Saver):
    """The `Saver` of a stage with `fsdp`. Every process has one, makes the same calls, and writes its parts.

    Args:
        group: the processes.
        *arguments: those of a `Saver`.
    """

    def __init__(self, group: ProcessGroup, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._group = group

    def save(self, state: TrainState, manifest: Manifest, copy: bool = True) -> None:
        """Starts to write `state` with its `manifest`. Gathering makes a copy, whatever `copy` says."""
        super().save(state, manifest, copy=True)

    def _copy_to_host(self, state: TrainState) -> Any:
        """Gathers this process's parts. The thread can't, since the next step overwrites the pieces."""
        allocator.release_freed_memory()
        frozen_parts = None
        if not self._has_stored(state.frozen):
            frozen_parts = checkpoint_parts.gather_frozen_parts(state.frozen, self._group)
            self._frozen = state.frozen
        return checkpoint_parts.gather_changing_parts(state, self._group), frozen_parts

    def _write(self, state: Any, manifest: Manifest) -> None:
        checkpoints, group = self._checkpoints, self._group.for_background()
        parts, frozen_parts = state
        if group.is_rank_0:
            self._check_data()
            logs.record_checksums(checkpoints.run.path, manifest.log_sizes)
        if frozen_parts:
            self._frozen_folder = checkpoint_parts.store_frozen_parts(checkpoints, frozen_parts, group)
        manifest = checkpoint_parts.write_parts(checkpoints, parts, manifest, self._frozen_folder, group)
        if group.is_rank_0:
            checkpoints.run.write_result(checkpoints.stage, manifest.result())
            checkpoints.prune(self._keep, self._is_kept)
        group.barrier()  # Each process may go on to read the checkpoints.
        allocator.release_freed_memory()
