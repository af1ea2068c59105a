"""Notes where a fork comes from, and checks that a later launch means the same origin."""

import hashlib
import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from purestep.config.experiment import Experiment
from purestep.driver.lengthening import read_stored_stage
from purestep.driver.request import Request, refuse
from purestep.store import logs
from purestep.store.checkpoints import Checkpoints, last_trained_stage
from purestep.store.definition import Definition, compare
from purestep.store.fingerprints import read_lines
from purestep.store.run_folder import FINGERPRINTS, RunFolder, RunInfo
from purestep.utils.errors import require, some

log = logging.getLogger("purestep")


def with_origin(
    request: Request, parent: RunFolder, experiment: Experiment, info: RunInfo, definition: Definition
) -> RunInfo:
    """Returns `info` for a fork of `parent`: with its origin, and without the stages before that."""
    checkpoints = last_trained_stage(parent, request.stage)
    step = checkpoints.steps()[-1] if request.step is None else request.step
    checkpoints.require_step(step)
    require(
        checkpoints.stage in info.stages, f"This configuration has no stage {checkpoints.stage} to continue."
    )
    last = experiment.stages[-1]
    advice = "Raise STEPS, or start earlier with --stage and --step."
    if request.built:
        advice = "Raise steps" + (
            ", or give an earlier fork_step." if request.built.function == "fit" else "."
        )
    advice += f" That stage has checkpoints at: {some(checkpoints.steps(), 20)}."
    require(
        checkpoints.stage != last.name or isinstance(last.steps, str) or step < last.steps,
        f"A fork from step {step} of {last.name} would have no steps left. {advice}",
    )
    log.info(f"Forking from step {step} of stage {checkpoints.stage}. No setting changes what came before.")
    origin: dict[str, Any] = {"run": str(parent.path.resolve()), "stage": checkpoints.stage, "step": step}
    # With another batch size, the fork still goes on from its origin's place in the data.
    batch_sizes = (
        read_stored_stage(parent, checkpoints.stage).batch_size,
        experiment.stage(checkpoints.stage).batch_size,
    )
    if offset := parent.info().position_offset(checkpoints.stage) + step * (batch_sizes[0] - batch_sizes[1]):
        origin["position_offset"] = offset
    changed = compare(Definition.read(parent, with_sources=False, is_tolerant=True), definition).settings
    if any("learning_rate" in name for name in changed):
        origin["has_new_rates"] = True
    origin["digest"] = _digest_origin(parent, checkpoints.stage, step)
    return replace(info, stages=info.stages[info.stages.index(checkpoints.stage) :], origin=origin)


def require_same_origin(request: Request, folder: RunFolder) -> None:
    """Raises unless the run in `folder` is the fork that the request asks for."""
    assert request.fork_from is not None
    origin = folder.info().origin or {}
    asked = {
        "run": str(request.fork_from.expanduser().resolve()),
        "stage": request.stage,
        "step": request.step,
    }
    require(
        all(value in (None, origin.get(name)) for name, value in asked.items()),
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
    if logs.fault(parent.path, FINGERPRINTS):
        return None
    manifests = Checkpoints(parent, stage).manifests()
    if manifests and manifests[-1].step == step:  # No step has led to the first checkpoint, which is kept.
        record = manifests[-1].digests()
    else:
        lines = read_lines(parent.path / FINGERPRINTS, stage)
        record = next((line for line in lines if line["step"] == step), {})
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()
