"""Writes a trained model as a folder of its own, which holds what prediction needs and nothing private."""

import logging
import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch

from purestep import __version__
from purestep.config import config
from purestep.config.gin_syntax import COMMAND_LINE, Config, render
from purestep.core.checks.model_calls import Call, keep_repeatable_calls
from purestep.driver.model_calls import has_own_model, note_evaluation_calls
from purestep.inference.local_paths import find_local_paths, shorten_asset, shorten_config
from purestep.inference.model_card import model_card
from purestep.inference.trained_model import Trained
from purestep.store import checkpoint_format, lineage, logs
from purestep.store.assets import AssetStore
from purestep.store.export_format import write_description
from purestep.store.provenance import Provenance
from purestep.store.run_folder import EXPORTED_WEIGHTS, METRICS, RunFolder
from purestep.utils.errors import UserError, require
from purestep.utils.writing import atomic, only_saving_time, write_atomically


def export(source: Trained, out: Path, merge: bool = False, with_trained_on: bool = False) -> dict[str, Any]:
    """Writes the folder `out` atomically, and returns its description.

    Args:
        merge: adds a pretrained model's LoRA adapter into its weights.
        with_trained_on: includes a digest of each training image. Otherwise only this user's cache gets them.
    """
    run, stage, model, state = source
    require(
        not os.path.lexists(out) or (out.is_dir() and not any(out.iterdir())),
        f"{out} exists already, and an export overwrites nothing. Choose another folder.",
    )
    weights = {name: tensor.cpu().contiguous() for name, tensor in state.weights().items()}
    own_format = stage.task.export_format(run.setup(stage), model)
    require(
        own_format or not merge, f"--merge is for pretrained models, and not for {type(stage.task).__name__}."
    )
    files = stage.task.export_files(run.setup(stage), weights)
    needed = config.for_prediction(run.config)
    local_paths = find_local_paths(needed, stage.task.local_paths(run.setup(stage)))
    exported = shorten_config(needed, local_paths)
    checkpoints = run.checkpoints(stage)
    description: dict[str, Any] = {
        "weights_layout": "task" if own_format else "state",
        "purestep": __version__,
        "task": type(stage.task).__name__,
        "stage": stage.name,
        "step": int(state.step),
        "rng": int(state.rng),
        "scores": _scores(run.folder, stage.name, int(state.step)),
        "bindings": _given_bindings(exported),
        "untrained": not int(state.step) and checkpoints.steps()[-1] > 0,
        # By these three, loading tells whether today's code still is this model.
        "code": Provenance.of({}, exported.imports).code[0],
        "calls": _record_calls(source),
        "environment": {"device": run.group.device.type},
    }
    trained_on = lineage.without_paths(lineage.lineages_of(run.folder)[stage.name])
    marks = lineage.marks_of(run.folder).get(stage.name, {})
    description["not_held_out"] = {
        split: lineage.mark_without_paths(marks[split], split)
        for split in description["scores"]
        if split in marks
    }
    result = run.folder.results().get(stage.name, {})
    recorded = {"val": result.get("best") or {}, "test": result.get("test", {})}
    description["examples"] = {
        split: recorded[split]["examples"] for split in description["scores"] if "examples" in recorded[split]
    }
    with atomic(out.resolve(), "the export ") as folder:
        folder.mkdir()
        if own_format:
            use = own_format.write(weights, folder, out.resolve(), merge)
        else:
            use, files = "", {EXPORTED_WEIGHTS: safetensors.torch.save(weights), **files}
        for name, content in files.items():
            write_atomically(folder / name, content)
        RunFolder(folder).write_config(exported)
        run.assets.copy_requested(folder, partial(shorten_asset, local_paths))
        if with_trained_on:
            lineage.write_lineages(folder, {stage.name: trained_on})
        description = write_description(folder, description)
        # It has no checksum, since people add to it.
        write_atomically(folder / "README.md", model_card(source, description, folder, use).encode())
    with only_saving_time():
        lineage.write_lineages(lineage.cached_lineage_folder(out), {stage.name: trained_on})
    return description


def _given_bindings(exported: Config) -> list[str]:
    """Returns those from the command line that the export has kept."""
    return [f"{x.key} = {render(x.value)}" for x in exported.bindings if x.file == COMMAND_LINE]


def _record_calls(source: Trained) -> list[Call]:
    """Returns what a user's own model gives on noise. The calls are the checkpoint's, if it has any."""
    run, stage, model, state = source
    if not has_own_model(run):
        return []
    calls = checkpoint_format.read_manifest(run.checkpoints(stage).path(int(state.step))).calls
    if not calls:
        run = replace(run, assets=AssetStore(run.folder.path, run.group, writable=False), memo={})
        with suppress(UserError, OSError):  # The data may be gone.
            if validation := stage.task.evaluation(run.setup(stage), model, "val"):
                calls = note_evaluation_calls(model, validation, state)
    return keep_repeatable_calls(model, state, stage.precision, calls)


def _scores(run: RunFolder, stage: str, step: int) -> dict[str, dict[str, float]]:
    """Those that the run has recorded for this very step."""
    result = run.results().get(stage, {})
    best, test = result.get("best") or {}, result.get("test", {})
    scores = {
        "val": best["scores"] if best.get("step") == step else _logged_scores(run, stage, step),
        "test": test["scores"] if test.get("step") == step else {},
    }
    return {split: own for split, own in scores.items() if own}


def _logged_scores(run: RunFolder, stage: str, step: int) -> dict[str, float]:
    if fault := logs.fault(run.path, METRICS):
        logging.getLogger("purestep").warning(f"{fault}, so the export gives no validation scores.")
        return {}
    line = next((line for line in logs.lines_of(run.path, METRICS, stage) if line["step"] == step), {})
    return {name[4:]: value for name, value in line.items() if name.startswith("val/") and value is not None}
