"""Opens a run's checkpoint or an export as a model. Opening an export imports neither Orbax nor jax."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from purestep.core.scaler import loss_scaler
from purestep.core.state import TrainState
from purestep.driver.run import build_stored_run, open_run
from purestep.inference.model_check import find_difference_in_export, find_difference_in_run, open_and_check
from purestep.inference.trained_model import TrainedModel, build_trained_model, load_checkpoint
from purestep.runtime.process_group import ProcessGroup, single_process_group
from purestep.store.checkpoints import last_trained_stage
from purestep.store.export_format import verify_export
from purestep.store.run_folder import EXPORT_DESCRIPTION, EXPORTED_WEIGHTS, RunFolder, RunInfo
from purestep.task_setup import Setup
from purestep.utils.errors import require


def open_checkpoint(
    path: Path,
    group: ProcessGroup,
    stage: str | None = None,
    step: int | None = None,
    bindings: Sequence[str] = (),
    trust_code: bool = False,
    data: Path | None = None,
    only_exports: bool = False,
) -> TrainedModel:
    """Opens a checkpoint of a run, and checks that today's code still builds the model that it belongs to.

    Args:
        path: the run folder.
        group: the processes that use the model, and their device.
        stage: the stage's name, by default the last that has trained.
        step: the checkpoint's step, by default the best.
        bindings: gin bindings that override the run's.
        trust_code: lets the run import modules that the user has neither trained with nor installed.
        data: other data than the run's.
        only_exports: lets the weights of a stage with `fsdp` stay in their files, and off the GPU.
    """

    def open_with(bindings: Sequence[str]) -> TrainedModel:
        run = open_run(path, data, group, bindings, trust_code)
        if only_exports and group.device.type != "cpu":
            stage_name = last_trained_stage(run.folder, stage).stage
            if run.experiment.stage(stage_name).fsdp:  # Its model may not fit on one GPU.
                run = open_run(path, data, single_process_group("cpu"), bindings, trust_code)
        return load_checkpoint(replace(run, only_exports=only_exports), stage, step)

    trained = open_and_check(RunFolder.open(path).path, open_with, bindings, find_difference_in_run)
    if step is None:  # The best checkpoint may be the one from before the stage has trained.
        note = trained.run.checkpoints(trained.stage).untrained_note()
        if note:
            logging.getLogger("purestep").warning(f"{note} To take another step, give --step.")
    return trained


def open_model(
    path: Path,
    group: ProcessGroup,
    stage: str | None = None,
    step: int | None = None,
    bindings: Sequence[str] = (),
    trust_code: bool = False,
    data: Path | None = None,
) -> TrainedModel:
    """Opens an export, or else a checkpoint of a run as `open_checkpoint` does.

    Args:
        path: an export, or a run folder.
        group: the processes that use the model, and their device.
        stage: for a run, the stage's name. By default it is the last that has trained.
        step: for a run, the checkpoint's step. By default it is the best.
        bindings: gin bindings that override the stored ones.
        trust_code: lets the folder import modules that the user has neither trained with nor installed.
        data: for a run, other data than its own.
    """
    if not (path / EXPORT_DESCRIPTION).exists():
        require(
            not (path / EXPORTED_WEIGHTS).exists(), f"The export {path} has lost its {EXPORT_DESCRIPTION}."
        )
        return open_checkpoint(path, group, stage, step, bindings, trust_code, data)
    require(stage is None and step is None, "An export holds one model, so --stage and --step don't apply.")
    description = verify_export(path)
    open_with = partial(_open_export, path, description, group, trust_code)
    return open_and_check(path, open_with, bindings, partial(find_difference_in_export, description))


def _open_export(
    path: Path, description: dict[str, Any], group: ProcessGroup, trust_code: bool, bindings: Sequence[str]
) -> TrainedModel:
    info = RunInfo([description["stage"]], shards=1, threads=torch.get_num_threads())
    run = build_stored_run(RunFolder(path), info, group, bindings, trust_code)
    run = replace(run, experiment=replace(run.experiment, workers=0))
    stage = run.experiment.stage(description["stage"])

    def read_state(setup: Setup, model: torch.nn.Module) -> TrainState:
        task_format = None
        if description["weights_layout"] == "task":
            task_format = stage.task.export_format(setup, model)
        if task_format:
            weights = task_format.read(path)
        else:
            weights = safetensors.torch.load_file(path / EXPORTED_WEIGHTS)
        # Nothing trains any more, so all weights count as frozen.
        step, rng = torch.tensor(description["step"]), torch.tensor(description["rng"])
        return TrainState(step, {}, {}, weights, (), loss_scaler(), rng, torch.tensor(0))

    return build_trained_model(run, stage, read_state, origin=str(path))
