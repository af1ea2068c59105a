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
from purestep.config.gin_syntax import Config, render
from purestep.config.idle_bindings import list_command_line_bindings
from purestep.config.references import trim_for_prediction
from purestep.core.checks.model_calls import Call, keep_repeatable_calls
from purestep.driver.recording.call_recorder import has_custom_model, note_evaluation_calls
from purestep.inference.model_card import make_model_card
from purestep.inference.path_scrubbing import find_local_paths, shorten_asset, shorten_config
from purestep.inference.trained_model import TrainedModel
from purestep.store import checkpoint_format, lineage, logs
from purestep.store.assets import AssetStore
from purestep.store.export_format import write_description
from purestep.store.provenance import make_provenance
from purestep.store.run_folder import EXPORTED_WEIGHTS, METRICS, RunFolder
from purestep.utils.errors import UserError, require
from purestep.utils.writing import replace_atomically, warn_if_write_fails, write_atomically


def write_export(
    trained: TrainedModel, out: Path, merge: bool = False, with_trained_on: bool = False
) -> dict[str, Any]:
    """Writes an export atomically, and returns its description, which is the content of its export.json.

    Args:
        trained: the checkpoint to export.
        out: a folder that is new or empty.
        merge: adds a pretrained model's LoRA adapter into its weights.
        with_trained_on: includes a digest of each training image. Otherwise only this user's cache gets them.
    """
    run, stage, model, state = trained
    require(
        not os.path.lexists(out) or (out.is_dir() and not any(out.iterdir())),
        f"{out} exists already, and an export overwrites nothing. Choose another folder.",
    )
    weights = {name: tensor.cpu().contiguous() for name, tensor in state.weights().items()}
    task_format = stage.task.export_format(run.setup(stage), model)
    require(
        task_format or not merge,
        f"--merge is for pretrained models, and not for {type(stage.task).__name__}.",
    )
    files = stage.task.export_files(run.setup(stage), weights)
    needed_config = trim_for_prediction(run.config)
    short_names = find_local_paths(needed_config, stage.task.local_paths(run.setup(stage)))
    exported_config = shorten_config(needed_config, short_names)
    description = _describe_export(trained, exported_config, "task" if task_format else "state")
    trained_on = {stage.name: lineage.shorten_lineage_paths(lineage.lineages_of(run.folder)[stage.name])}

    with replace_atomically(out.resolve(), "the export ") as folder:
        folder.mkdir()
        further_usage = ""
        if task_format:
            further_usage = task_format.write(weights, folder, out.resolve(), merge)
        else:
            files = {EXPORTED_WEIGHTS: safetensors.torch.save(weights), **files}
        for name, content in files.items():
            write_atomically(folder / name, content)
        RunFolder(folder).write_config(exported_config)
        run.assets.copy_requested(folder, partial(shorten_asset, short_names))
        if with_trained_on:
            lineage.write_lineages(folder, trained_on)
        description = write_description(folder, description)
        # The README comes after the checksums, since people add to it.
        model_card = make_model_card(trained, description, folder, further_usage)
        write_atomically(folder / "README.md", model_card.encode())
    with warn_if_write_fails():
        lineage.write_lineages(lineage.cached_lineage_folder(out), trained_on)
    return description


def _describe_export(trained: TrainedModel, exported_config: Config, weights_layout: str) -> dict[str, Any]:
    """Returns the fields of export.json, apart from the files' checksums."""
    run, stage, _, state = trained
    step = int(state.step)
    result = run.folder.results().get(stage.name, {})
    evaluations = {"val": result.get("best") or {}, "test": result.get("test", {})}
    scores = _collect_scores(run.folder, stage.name, step, evaluations)
    marks = lineage.marks_of(run.folder).get(stage.name, {})
    bindings = list_command_line_bindings(exported_config)
    return {
        "weights_layout": weights_layout,
        "purestep": __version__,
        "task": type(stage.task).__name__,
        "stage": stage.name,
        "step": step,
        "rng": int(state.rng),
        "scores": scores,
        "bindings": [f"{binding.key} = {render(binding.value)}" for binding in bindings],
        "untrained": step == 0 and run.checkpoints(stage).steps()[-1] > 0,
        # By these three, loading tells whether today's code still is this model.
        "code": make_provenance({}, exported_config.imports).code[0],
        "calls": _record_calls(trained),
        "environment": {"device": run.group.device.type},
        "not_held_out": {
            split: lineage.shorten_mark_paths(marks[split], split) for split in scores if split in marks
        },
        "examples": {
            split: evaluations[split]["examples"] for split in scores if "examples" in evaluations[split]
        },
    }


def _record_calls(trained: TrainedModel) -> list[Call]:
    """Returns what a user's own model gives on noise. The calls are the checkpoint's, if it has any."""
    run, stage, model, state = trained
    if not has_custom_model(run):
        return []
    calls = checkpoint_format.read_manifest(run.checkpoints(stage).path(int(state.step))).calls
    if not calls:
        # The assets that this evaluation asks for mustn't end up in the export.
        run = replace(run, assets=AssetStore(run.folder.path, run.group, writable=False), memo={})
        with suppress(UserError, OSError):  # The data may be gone.
            validation = stage.task.evaluation(run.setup(stage), model, "val")
            if validation:
                calls = note_evaluation_calls(model, validation, state)
    return keep_repeatable_calls(model, state, stage.precision, calls)


def _collect_scores(
    run: RunFolder, stage: str, step: int, evaluations: dict[str, dict[str, Any]]
) -> dict[str, dict[str, float]]:
    """Returns each split's scores of this very step: from the best checkpoint's `evaluations`, or the log."""
    scores_by_split = {}
    for split, evaluation in evaluations.items():
        if evaluation.get("step") == step:
            scores_by_split[split] = evaluation["scores"]
        elif split == "val":
            scores_by_split[split] = _read_logged_val_scores(run, stage, step)
    return {split: scores for split, scores in scores_by_split.items() if scores}


def _read_logged_val_scores(run: RunFolder, stage: str, step: int) -> dict[str, float]:
    fault = logs.find_log_fault(run.path, METRICS)
    if fault:
        logging.getLogger("purestep").warning(f"{fault}, so the export gives no validation scores.")
        return {}
    line = next((line for line in logs.lines_of(run.path, METRICS, stage) if line["step"] == step), {})
    return {
        name.removeprefix("val/"): value
        for name, value in line.items()
        if name.startswith("val/") and value is not None
    }
