"""Keeps the module paths of release d4ec304 importable, since stored gin files and users' tasks name them."""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each released module that has moved, and where it is now.
MOVED = {
    "purestep.core.errors": "purestep.base.errors",
    "purestep.core.spacing": "purestep.base.spacing",
    "purestep.data.augmentation": "purestep.data.images.augmentation",
    "purestep.data.caption_formats": "purestep.data.annotations.caption_formats",
    "purestep.data.clusters": "purestep.data.text.clusters",
    "purestep.data.coco": "purestep.data.annotations.coco",
    "purestep.data.entries": "purestep.data.annotations.entries",
    "purestep.data.features": "purestep.data.images.features",
    "purestep.data.files": "purestep.base.files",
    "purestep.data.gaps": "purestep.data.text.gaps",
    "purestep.data.glove": "purestep.data.text.glove",
    "purestep.data.images": "purestep.data.images.loading",
    "purestep.data.judgement_formats": "purestep.data.annotations.binary_formats",
    "purestep.data.label_formats": "purestep.data.annotations.label_formats",
    "purestep.data.locating": "purestep.data.annotations.locating",
    "purestep.data.markup": "purestep.base.markup",
    "purestep.data.masking": "purestep.data.text.masking",
    "purestep.data.progress": "purestep.base.progress",
    "purestep.data.question_formats": "purestep.data.annotations.question_formats",
    "purestep.data.regions": "purestep.data.images.regions",
    "purestep.data.results": "purestep.data.annotations.results",
    "purestep.data.scene_items": "purestep.data.scenes.scene_items",
    "purestep.data.scenes": "purestep.data.scenes.scenes",
    "purestep.data.strings": "purestep.base.strings",
    "purestep.data.tables": "purestep.data.reading.tables",
    "purestep.data.tokenizer": "purestep.data.text.tokenizer",
    "purestep.data.vocabulary": "purestep.data.text.vocabulary",
    "purestep.driver.allocator": "purestep.runtime.allocator",
    "purestep.driver.assets": "purestep.store.assets",
    "purestep.driver.checkpoint_format": "purestep.store.checkpoint_format",
    "purestep.driver.checkpoints": "purestep.store.checkpoints",
    "purestep.driver.config": "purestep.config.config",
    "purestep.driver.details": "purestep.store.details",
    "purestep.driver.diagnose": "purestep.replay.diagnose",
    "purestep.driver.diff": "purestep.reports.diff",
    "purestep.driver.environment": "purestep.runtime.environment",
    "purestep.driver.experiment": "purestep.config.experiment",
    "purestep.driver.exports": "purestep.inference.exports",
    "purestep.driver.fingerprints": "purestep.store.fingerprints",
    "purestep.driver.gin_registry": "purestep.config.gin_registry",
    "purestep.driver.gin_syntax": "purestep.config.gin_syntax",
    "purestep.driver.group": "purestep.runtime.process_group",
    "purestep.driver.inference": "purestep.inference.trained",
    "purestep.driver.journal": "purestep.driver.metrics_logger",
    "purestep.driver.model_card": "purestep.inference.model_card",
    "purestep.driver.replay": "purestep.replay.replay",
    "purestep.driver.run_folder": "purestep.store.run_folder",
    "purestep.driver.signals": "purestep.runtime.signals",
    "purestep.driver.sources": "purestep.store.sources",
    "purestep.driver.weights": "purestep.store.weights",
    "purestep.driver.writers": "purestep.store.writers",
    "purestep.exits": "purestep.base.exits",
    "purestep.tasks.adversaries": "purestep.tasks.wgan.adversaries",
    "purestep.tasks.caching": "purestep.tasks.common.caching",
    "purestep.tasks.captioner": "purestep.tasks.captioning.captioner",
    "purestep.tasks.captioning": "purestep.tasks.captioning.cross_entropy",
    "purestep.tasks.clip_lite": "purestep.tasks.clip_lite.objective",
    "purestep.tasks.dataset": "purestep.tasks.common.dataset",
    "purestep.tasks.dual_encoder": "purestep.tasks.clip_lite.dual_encoder",
    "purestep.tasks.judgement": "purestep.tasks.vlbert.binary_classification",
    "purestep.tasks.memes": "purestep.tasks.vlbert.memes",
    "purestep.tasks.negatives": "purestep.tasks.clip_lite.negatives",
    "purestep.tasks.questions": "purestep.tasks.common.questions",
    "purestep.tasks.roc_star": "purestep.tasks.vlbert.roc_star",
    "purestep.tasks.scst": "purestep.tasks.captioning.scst",
    "purestep.tasks.spatial": "purestep.tasks.vlbert.spatial",
    "purestep.tasks.stage": "purestep.tasks.interface",
    "purestep.tasks.supervised": "purestep.tasks.common.supervised",
    "purestep.tasks.terms": "purestep.tasks.common.terms",
    "purestep.tasks.text": "purestep.tasks.common.text",
    "purestep.tasks.virtex": "purestep.tasks.captioning.virtex",
    "purestep.tasks.vision": "purestep.tasks.common.vision",
    "purestep.tasks.vlbert": "purestep.tasks.vlbert.settings",
    "purestep.tasks.vlbert_pretraining": "purestep.tasks.vlbert.pretraining",
    "purestep.tasks.vlbert_vqa": "purestep.tasks.vlbert.vqa",
    "purestep.tasks.wgan": "purestep.tasks.wgan.objective",
}
# Released names that the module at the new path has under another name, or that lie elsewhere.
_RENAMED = {
    "purestep.core.errors.require_whole": "purestep.base.errors.require_int",
    "purestep.data.files.write_atomically": "purestep.base.writing.write_atomically",
    "purestep.data.files.write_json": "purestep.base.writing.write_json",
    "purestep.data.tables.csv_text": "purestep.base.tables.csv_text",
    "purestep.data.tables.unquoted": "purestep.data.reading.delimited.unquoted",
    "purestep.driver.checkpoints.Saver": "purestep.store.saver.Saver",
    "purestep.driver.inference.Scored": "purestep.inference.evaluating.Scored",
    "purestep.driver.inference.score_checkpoint": "purestep.inference.evaluating.score_checkpoint",
    "purestep.driver.replay.PastStep": "purestep.replay.past.PastStep",
    "purestep.driver.replay.open_for_replay": "purestep.replay.record.open_for_replay",
    "purestep.driver.replay.past_step": "purestep.replay.past.past_step",
    "purestep.driver.writers.Wandb": "purestep.config.experiment.Wandb",
    "purestep.tasks.captioner.surprisal": "purestep.tasks.captioning.captioner.negative_log_likelihood",
    "purestep.tasks.judgement.Judgement": "purestep.tasks.vlbert.binary_classification.BinaryClassification",
}


def forwarding(released: str) -> Callable[[str], Any]:
    """A module's `__getattr__` that finds the names of a `released` module at their new path."""

    def find(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(f"module {released!r} has no attribute {name!r}")
        module, _, name = _RENAMED.get(f"{released}.{name}", f"{MOVED[released]}.{name}").rpartition(".")
        return getattr(importlib.import_module(module), name)

    return find


class _Finder:
    """Python asks it last. So a released module whose name is now a package's must forward by itself."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = forwarding(module.__name__)


def install() -> None:
    sys.meta_path.append(_Finder())
