"""A stage's checkpoints: which exist, which is the best, and which to keep."""

import logging
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from purestep.core.scaler import LossScaler
from purestep.core.state import TrainState
from purestep.core.trees import Params, combined_digest, leaf_digest, named_leaves
from purestep.store import checkpoint_format
from purestep.store.checkpoint_format import CorruptCheckpoint, Manifest
from purestep.store.checksums import renamed_as_corrupt
from purestep.store.run_folder import FROZEN, RunFolder
from purestep.utils.errors import UserError, require, some

log = logging.getLogger("purestep")

Loaded = tuple[dict[str, Tensor], Manifest]
_BEFORE_EVAL = ".before_eval"


@dataclass(frozen=True)
class Checkpoints:
    run: RunFolder
    stage: str

    @property
    def folder(self) -> Path:
        return self.run.path / "checkpoints" / self.stage

    def path(self, step: int, evaluation_due: bool = False) -> Path:
        return self.folder / f"{step}{_BEFORE_EVAL * evaluation_due}"

    def steps(self) -> list[int]:
        """The steps whose state, after any evaluation, is stored. Ascending."""
        return sorted(int(path.name) for path in self.folder.glob("*") if re.fullmatch("[0-9]+", path.name))

    def _newest_first(self) -> list[Path]:
        paths = [
            path for path in self.folder.glob("*") if re.fullmatch(f"[0-9]+({_BEFORE_EVAL})?", path.name)
        ]
        return sorted(paths, key=lambda path: (int(path.stem), not path.suffix), reverse=True)

    def require_step(self, step: int) -> None:
        require(
            step in self.steps(),
            f"{self.run.path} has no checkpoint of stage {self.stage} at step {step}. "
            f"It has: {some(self.steps(), 20) or 'none'}.",
        )

    def read(self, step: int) -> Loaded:
        self.require_step(step)
        try:
            return checkpoint_format.read(self.path(step))
        except CorruptCheckpoint as error:
            others = some([other for other in self.steps() if other != step], 20)
            raise CorruptCheckpoint(
                f"{error} Choose another with --step: {others or 'there is none'}. A resume rebuilds the "
                "best and the latest checkpoint."
            ) from None

    def read_latest(self, up_to: int | None = None, repair: bool = False) -> Loaded | None:
        """The latest valid checkpoint. With `repair`, the corrupt ones after it are renamed."""
        paths = self._newest_first()
        if up_to is not None:
            paths = [path for path in paths if int(path.stem) <= up_to and not path.suffix]
        for path in paths:
            try:
                return checkpoint_format.read(path)
            except CorruptCheckpoint as error:
                note = f" It is renamed to {renamed_as_corrupt(path).name}." if repair else ""
                log.warning(f"{error}{note} Using the one before.")
        return None

    def first_weights(self) -> Params:
        """Those of the earliest checkpoint, or none if it can't be read."""
        with suppress(UserError):
            return state_in(self.read(min(self.steps(), default=0))[0]).weights()
        return {}

    def store_frozen(self, frozen: Params) -> Path | None:
        """Writes the weights unless the run has them already. Their folder is named by their digest."""
        leaves = {f"frozen/{name}": tensor for name, tensor in frozen.items()}
        if not any(leaf.numel() for leaf in leaves.values()):
            return None
        digest = combined_digest({name: leaf_digest(leaf) for name, leaf in leaves.items()})
        folder = self.run.path / FROZEN / digest[:16]
        if not _is_intact(folder):
            shutil.rmtree(folder, ignore_errors=True)
            checkpoint_format.write(folder, leaves, Manifest(0))
        return folder

    def write(self, state: TrainState, manifest: Manifest, frozen_folder: Path | None) -> Manifest:
        leaves = named_leaves(state.replace(frozen={}) if frozen_folder else state)
        path = self.path(manifest.step, manifest.evaluation_due)
        return checkpoint_format.write(path, leaves, manifest, frozen_folder)

    def lost_frozen(self) -> Path | None:
        """The folder of frozen weights that the checkpoints need, if it is missing or corrupt."""
        needed = {checkpoint_format.shared_folder(self.path(0), each) for each in self.manifests()}
        return next((folder for folder in needed if folder and not _is_intact(folder)), None)

    def is_corrupt(self, step: int) -> bool:
        return step in self.steps() and not _is_intact(self.path(step))

    def manifests(self, warn: bool = False) -> list[Manifest]:
        """Those that can be read, newest first."""
        found = []
        for path in self._newest_first():
            try:
                found.append(checkpoint_format.read_manifest(path))
            except CorruptCheckpoint as error:
                if warn:
                    log.warning(f"{error} It is left out.")
        return found

    def best_step(self) -> int:
        """The step with the best validation score, or the latest if nothing was scored."""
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
        """As of the latest checkpoint. An earlier one would name another best step."""
        newest = self._newest_first()[0]
        try:
            return checkpoint_format.read_manifest(newest).result()
        except CorruptCheckpoint as error:
            recorded = self.run.results().get(self.stage, {})
            if recorded.get("step") != int(newest.stem):
                raise CorruptCheckpoint(f"{error} {self.run.checksums.remedy()}") from None
            return {name: recorded[name] for name in ("step", "state_digest", "best")}

    def prune(self, keep: int, is_kept: Callable[[int], bool]) -> None:
        """Also keeps the first, the latest `keep`, and those that were the best at one of these."""
        steps, manifests = self.steps(), self.manifests()
        kept = {*steps[:1], *steps[-keep:], *filter(is_kept, steps)}
        kept |= {
            step for manifest in manifests if manifest.step in steps[-keep:] for step, _ in manifest.ranking
        }
        for manifest in manifests[1:]:
            if manifest.evaluation_due or manifest.step not in kept:
                path = self.path(manifest.step, manifest.evaluation_due)
                # Under its own name, a half-deleted checkpoint would look like a corrupt one.
                shutil.rmtree(path.with_name(".deleted"), ignore_errors=True)
                shutil.rmtree(path.rename(path.with_name(".deleted")))
        for leftover in self.folder.glob(".*"):
            shutil.rmtree(leftover, ignore_errors=True)


def _is_intact(folder: Path) -> bool:
    with suppress(CorruptCheckpoint):
        return bool(checkpoint_format.verified_manifest(folder))
    return False


def last_trained_stage(run: RunFolder, stage: str | None = None) -> Checkpoints:
    """The checkpoints of `stage`, or by default of the last stage that has any."""
    trained = [name for name in run.info().stages if Checkpoints(run, name).steps()]
    require(trained, f"{run.path} has no checkpoint yet.")
    require(
        stage in (None, *trained), f"{run.path} has not trained a stage {stage!r}, only {', '.join(trained)}."
    )
    return Checkpoints(run, stage or trained[-1])


def state_in(leaves: Mapping[str, Tensor]) -> TrainState:
    """A checkpoint's state without its optimizer, in nested dictionaries where it had other containers."""
    fields: dict[str, Any] = {"params": {}, "buffers": {}, "frozen": {}, "opt_state": ()}
    for name, leaf in leaves.items():
        *parents, last = name.split("/")
        if not name.startswith("opt_state"):
            node = fields
            for parent in parents:
                node = node.setdefault(parent, {})
            node[last] = leaf
    return TrainState(**fields).replace(scaler=LossScaler(**fields["scaler"]))
