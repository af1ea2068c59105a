"""Notes where a fork comes from, and checks that a later launch means the same origin."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from purestep.driver.refusal import refuse
from purestep.driver.request import Request
from purestep.driver.resume.length_checks import read_stored_stage
from purestep.stage import Experiment
from purestep.store import logs
from purestep.store.checkpoints import Checkpoints, last_trained_stage
from purestep.store.definition import Definition, compare_definitions
from purestep.store.logs import read_lines
from purestep.store.run_folder import FINGERPRINTS, RunFolder, RunInfo
from purestep.utils.errors import UserError, join_some, require
from purestep.utils.hashing import hash_json

log = logging.getLogger("purestep")


def add_origin(
    request: Request, parent: RunFolder, experiment: Experiment, info: RunInfo, definition: Definition
) -> RunInfo:
    """Returns the contents of a fork's run.json: with its origin, and without the stages before that.

    Args:
        request: says which stage and step to fork from.
        parent: the run that is forked.
        experiment: the fork's own experiment.
        info: what run.json would hold for a run that is no fork.
        definition: the fork's own definition.
    """
    checkpoints = last_trained_stage(parent, request.stage)
    stage_name = checkpoints.stage
    step = checkpoints.steps()[-1] if request.step is None else request.step
    checkpoints.require_step(step)
    require(stage_name in info.stages, f"This configuration has no stage {stage_name} to continue.")
    _require_steps_left(request, experiment, checkpoints, step)
    log.info(f"Forking from step {step} of stage {stage_name}. No setting changes what came before.")

    origin: dict[str, Any] = {"run": str(parent.path.resolve()), "stage": stage_name, "step": step}
    # With another batch size, the fork still goes on from its origin's place in the data.
    old_batch_size = read_stored_stage(parent, stage_name).batch_size
    new_batch_size = experiment.stage(stage_name).batch_size
    position_offset = parent.info().position_offset(stage_name) + step * (old_batch_size - new_batch_size)
    if position_offset:
        origin["position_offset"] = position_offset
    changes = compare_definitions(Definition.read(parent, with_sources=False, is_tolerant=True), definition)
    if any("learning_rate" in name for name in changes.settings):
        origin["has_new_rates"] = True
    origin["digest"] = _digest_origin(parent, stage_name, step)
    return replace(info, stages=info.stages[info.stages.index(stage_name) :], origin=origin)


def _require_steps_left(
    request: Request, experiment: Experiment, checkpoints: Checkpoints, step: int
) -> None:
    last_stage = experiment.stages[-1]
    # A length in epochs or examples isn't counted yet, since that takes the data.
    if checkpoints.stage != last_stage.name or isinstance(last_stage.steps, str) or step < last_stage.steps:
        return
    if not request.built:
        advice = "Raise STEPS, or start earlier with --stage and --step."
    elif request.built.function == "fit":
        advice = "Raise steps, or give an earlier fork_step."
    else:
        advice = "Raise steps."
    raise UserError(
        f"A fork from step {step} of {last_stage.name} would have no steps left. {advice} "
        f"That stage has checkpoints at: {join_some(checkpoints.steps(), 20)}."
    )


def require_same_origin(request: Request, folder: RunFolder) -> None:
    """Raises unless the run in `folder` is the fork that the `request` asks for."""
    assert request.fork_from is not None
    origin = folder.info().origin or {}
    requested_origin = {
        "run": str(request.fork_from.expanduser().resolve()),
        "stage": request.stage,
        "step": request.step,
    }
    require(
        all(value in (None, origin.get(name)) for name, value in requested_origin.items()),
        f"{folder.path} holds a run that is not this fork. Choose another workdir, "
        f"or leave out {'fork_from' if request.built else '--from'} to resume it.",
    )
    digest = _digest_origin(RunFolder(Path(origin["run"])), origin["stage"], origin["step"])
    if digest and origin.get("digest") not in (None, digest):
        refuse(request, f"was forked from {origin['run']}, which was trained anew", has_other_start=True)


def _digest_origin(parent: RunFolder, stage: str, step: int) -> str | None:
    """Returns a digest of how `parent` came to that step, or None if its log is damaged.

    The step's fingerprint serves best, since the parent may train on and delete the checkpoint.
    """
    if logs.find_log_fault(parent.path, FINGERPRINTS):
        return None
    manifests = Checkpoints(parent, stage).manifests()
    if manifests and manifests[-1].step == step:  # No step has led to the first checkpoint, which is kept.
        return hash_json(manifests[-1].digests())
    lines = read_lines(parent.path / FINGERPRINTS, stage)
    return hash_json(next((line for line in lines if line["step"] == step), {}))
