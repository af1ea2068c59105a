"""Manages a stage's checkpoints: which exist, which is the best, and which to keep."""

import logging
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from purestep.core.digests import combined_digest, digest_tensors
from purestep.core.scaler import LossScaler
from purestep.core.state import TrainState
from purestep.core.trees import Params, named_leaves
from purestep.runtime.process_group import ProcessGroup
from purestep.store.checkpoint_format import (
    CorruptCheckpoint,
    Manifest,
    find_frozen_folder,
    read_checkpoint,
    read_manifest,
    verify_checkpoint,
    write_checkpoint,
)
from purestep.store.checksums import rename_as_corrupt
from purestep.store.run_folder import FROZEN, RunFolder
from purestep.utils.errors import UserError, join_some, require

log = logging.getLogger("purestep")

Checkpoint = tuple[dict[str, Tensor], Manifest]  # its leaves by name, and its manifest
_BEFORE_EVAL = ".before_eval"


@dataclass(frozen=True)
class Checkpoints:
    """The checkpoints of one stage of a run, in `checkpoints/STAGE/STEP`.

    Attributes:
        run: the run's folder.
        stage: the stage's name.
        readers: processes that all call each method that reads leaves, as `read_checkpoint` describes.
    """

    run: RunFolder
    stage: str
    readers: ProcessGroup | None = None

    @property
    def folder(self) -> Path:
        """The folder that holds the stage's checkpoints."""
        return self.run.path / "checkpoints" / self.stage

    def path(self, step: int, evaluation_due: bool = False) -> Path:
        """Returns the folder of the checkpoint at `step`, which has another name if `evaluation_due`."""
        return self.folder / (f"{step}{_BEFORE_EVAL}" if evaluation_due else str(step))

    def steps(self) -> list[int]:
        """Returns the steps whose state after any evaluation is stored, in ascending order."""
        return sorted(int(path.name) for path in self.folder.glob("*") if re.fullmatch("[0-9]+", path.name))

    def _list_newest_first(self) -> list[Path]:
        paths = [
            path for path in self.folder.glob("*") if re.fullmatch(f"[0-9]+({_BEFORE_EVAL})?", path.name)
        ]
        return sorted(paths, key=lambda path: (int(path.stem), not path.suffix), reverse=True)

    def require_step(self, step: int) -> None:
        """Raises unless there is a checkpoint at `step`."""
        require(
            step in self.steps(),
            f"{self.run.path} has no checkpoint of stage {self.stage} at step {step}. "
            f"It has: {join_some(self.steps(), 20) or 'none'}.",
        )

    def read(self, step: int) -> Checkpoint:
        """Reads and verifies the checkpoint at `step`."""
        self.require_step(step)
        try:
            return read_checkpoint(self.path(step), self.readers)
        except CorruptCheckpoint as error:
            others = join_some([other for other in self.steps() if other != step], 20)
            raise CorruptCheckpoint(
                f"{error} Choose another with --step: {others or 'there is none'}. A resume rebuilds the "
                "best and the latest checkpoint."
            ) from None

    def read_model_state(self, step: int) -> TrainState:
        """Reads the state at `step` without its optimizer, and with any weight average as its weights."""
        leaves, _ = self.read(step)
        return state_from_leaves(leaves).averaged()

    def read_latest(self, up_to: int | None = None, repair: bool = False) -> Checkpoint | None:
        """Reads the latest checkpoint that is intact, if any, and warns of the corrupt ones after it.

        Args:
            up_to: the last step that counts. With it, a checkpoint whose evaluation is due doesn't count.
            repair: whether to rename the corrupt ones, so that they can be written again.
        """
        paths = self._list_newest_first()
        if self.readers:
            repair = repair and self.readers.is_rank_0
            paths = self.readers.from_rank_0(self._list_newest_first)
        if up_to is not None:
            paths = [path for path in paths if int(path.stem) <= up_to and not path.suffix]
        for path in paths:
            try:
                return read_checkpoint(path, self.readers)
            except CorruptCheckpoint as error:
                note = f" It is renamed to {rename_as_corrupt(path).name}." if repair else ""
                log.warning(f"{error}{note} Using the one before.")
        return None

    def first_weights(self) -> Params:
        """Returns the weights of the earliest checkpoint, or none if that can't be read."""
        with suppress(UserError):
            leaves, _ = self.read(min(self.steps(), default=0))
            return state_from_leaves(leaves).weights()
        return {}

    def store_frozen(self, frozen: Params) -> Path | None:
        """Writes the `frozen` weights unless the run has them already.

        Returns:
            Their folder, which is named by their digest, or None if there is nothing to store.
        """
        leaves = {f"frozen/{name}": tensor for name, tensor in frozen.items()}
        if not any(leaf.numel() for leaf in leaves.values()):
            return None
        folder, is_stored = self.prepare_frozen_folder(digest_tensors(leaves))
        if not is_stored:
            write_checkpoint(folder, leaves, Manifest(0))
        return folder

    def prepare_frozen_folder(self, digests: Mapping[str, str]) -> tuple[Path, bool]:
        """Returns the folder for frozen leaves with these `digests`, and whether it holds them.

        If it doesn't, whatever lay there has been deleted.
        """
        folder = self.run.path / FROZEN / combined_digest(digests)[:16]
        if _is_intact(folder):
            return folder, True
        shutil.rmtree(folder, ignore_errors=True)
        return folder, False

    def write(self, state: TrainState, manifest: Manifest, frozen_folder: Path | None) -> Manifest:
        """Writes a checkpoint, and returns its complete manifest.

        Args:
            state: the state to store.
            manifest: what is stored with it, which also gives the step.
            frozen_folder: what `store_frozen` has returned for the state's frozen weights.
        """
        leaves = named_leaves(state.replace(frozen={}) if frozen_folder else state)
        path = self.path(manifest.step, manifest.evaluation_due)
        return write_checkpoint(path, leaves, manifest, frozen_folder)

    def lost_frozen(self) -> Path | None:
        """Returns a folder of frozen weights that the checkpoints need, if one is missing or corrupt."""
        needed = {find_frozen_folder(self.path(0), manifest) for manifest in self.manifests()}
        return next((folder for folder in needed if folder and not _is_intact(folder)), None)

    def is_corrupt(self, step: int) -> bool:
        """Returns whether there is a checkpoint at `step` whose files don't match their checksums."""
        return step in self.steps() and not _is_intact(self.path(step))

    def manifests(self, warn: bool = False) -> list[Manifest]:
        """Returns the manifests that can be read, newest first. With `warn`, it names the others."""
        manifests = []
        for path in self._list_newest_first():
            try:
                manifests.append(read_manifest(path))
            except CorruptCheckpoint as error:
                if warn:
                    log.warning(f"{error} It is left out.")
        return manifests

    def best_step(self) -> int:
        """Returns the step with the best validation score, or the latest if nothing was scored."""
        require(self.steps(), f"{self.run.path} has no checkpoint of stage {self.stage}.")
        best = self.result()["best"]
        return best["step"] if best else self.steps()[-1]

    def untrained_note(self) -> str | None:
        """Returns a sentence for people if the stage has trained, and its best is still step 0."""
        latest = self.steps()[-1]
        if self.best_step() or not latest:
            return None
        return (
            f"Training didn't improve stage {self.stage} of {self.run.path}: no later step beat step 0 on "
            f"validation. So these are the weights from before it trained, not those of step {latest}."
        )

    def result(self) -> dict[str, Any]:
        """Returns the stage's result as of its latest checkpoint. An earlier one may name another best."""
        newest = self._list_newest_first()[0]
        try:
            return read_manifest(newest).result()
        except CorruptCheckpoint as error:
            recorded = self.run.results().get(self.stage, {})
            if recorded.get("step") != int(newest.stem):
                raise CorruptCheckpoint(f"{error} {self.run.checksums.remedy()}") from None
            return {name: recorded[name] for name in ("step", "state_digest", "best")}

    def prune(self, keep: int, is_kept: Callable[[int], bool]) -> None:
        """Deletes the checkpoints that aren't needed any more. The first one always stays.

        Args:
            keep: how many of the latest stay. So do those that were among the best at one of these.
            is_kept: tells by its step whether any other checkpoint stays.
        """
        steps = self.steps()
        manifests = self.manifests()
        latest_steps = steps[-keep:]
        kept = {*steps[:1], *latest_steps, *filter(is_kept, steps)}
        for manifest in manifests:
            if manifest.step in latest_steps:
                kept.update(step for step, _ in manifest.ranking)
        for manifest in manifests[1:]:
            if manifest.evaluation_due or manifest.step not in kept:
                path = self.path(manifest.step, manifest.evaluation_due)
                # Under its own name, a half-deleted checkpoint would look like a corrupt one.
                shutil.rmtree(path.with_name(".deleted"), ignore_errors=True)
                shutil.rmtree(path.rename(path.with_name(".deleted")))
        for leftover in self.folder.glob(".*"):
            shutil.rmtree(leftover, ignore_errors=True)


def _is_intact(folder: Path) -> bool:
    try:
        verify_checkpoint(folder)
    except CorruptCheckpoint:
        return False
    return True


def last_trained_stage(run: RunFolder, stage: str | None = None) -> Checkpoints:
    """Returns the checkpoints of a run's `stage`, or by default of its last stage that has any."""
    trained = [name for name in run.info().stages if Checkpoints(run, name).steps()]
    require(trained, f"{run.path} has no checkpoint yet.")
    require(
        stage in (None, *trained), f"{run.path} has not trained a stage {stage!r}, only {', '.join(trained)}."
    )
    return Checkpoints(run, stage or trained[-1])


def state_from_leaves(leaves: Mapping[str, Tensor]) -> TrainState:
    """Returns the state that a checkpoint's `leaves` make, without the optimizer's.

    It needs no template, so it has nested dictionaries where the stored state had other containers.
    """
    fields: dict[str, Any] = {"params": {}, "buffers": {}, "frozen": {}, "opt_state": ()}
    for name, leaf in leaves.items():
        *parents, last = name.split("/")
        if not name.startswith("opt_state"):
            node = fields
            for parent in parents:
                node = node.setdefault(parent, {})
            node[last] = leaf
    return TrainState(**fields).replace(scaler=LossScaler(**fields["scaler"]))
