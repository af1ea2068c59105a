"""Checks that a resumed run would still start from the weights that it did start from.

A gin run's first weights follow from its seed, its files and its code, so they are compared only after an
edit. Those of `fit` are the user's own, and are compared at each resume.
"""

from pathlib import Path

import torch

from purestep.core.digests import combined_digest, digest_tensors
from purestep.core.lazy_tensors import materialize
from purestep.core.state import TrainState
from purestep.core.trees import Params, named_leaves
from purestep.driver.job import Job
from purestep.driver.run import Run
from purestep.driver.stage_state import build_first_state
from purestep.runtime import environment
from purestep.stage import Stage
from purestep.store.checkpoint_format import Manifest
from purestep.store.checkpoints import Checkpoints
from purestep.utils.errors import UserError, join_some


def build_checked_template(run: Run, job: Job) -> TrainState:
    """Returns a state of `job` to restore into, and refuses `run` if the stage starts from other weights."""
    assert run.request is not None
    stage, built = job.stage, run.request.built
    can_start_again = run.starts_with(stage) and _has_start_weights(stage)
    is_elsewhere = environment.has_other_machine(run.info.environments[:1], run.environment())
    may_have_other_weights = built or (can_start_again and run.changes.code and not is_elsewhere)
    if not may_have_other_weights:
        return build_first_state(run, job, as_template=True)

    state = build_first_state(run, job, as_template=not can_start_again)
    if can_start_again and not (built and built.ignores_start):
        if names := _find_other_weights(run, job, state, is_elsewhere):
            run.refuse(_describe_other_weights(names, is_users_model=bool(built)), has_other_start=True)
    elif can_start_again or not stage.start_from:
        frozen_alone = state.replace(params={}, buffers={})
        if _find_other_weights(run, job, frozen_alone, is_elsewhere):
            run.refuse("was trained with other frozen weights", has_other_start=True)
    return state


def _has_start_weights(stage: Stage) -> bool:
    """Returns False if the stage starts from a file or a run that is gone."""
    if stage.start_from and stage.start_from.path:
        return Path(stage.start_from.path).expanduser().exists()
    return True


def _describe_other_weights(names: list[str], is_users_model: bool) -> str:
    problem = f"started from other weights ({join_some(names, 3)})"
    if not is_users_model:
        return problem
    if all(name.startswith("buffers/") for name in names):
        return f"{problem}. A call of the model in training mode changes BatchNorm's statistics"
    return f"{problem}. If the model starts at random, seed it with torch.manual_seed, or say resume=True"


def _find_other_weights(run: Run, job: Job, state: TrainState, is_elsewhere: bool) -> list[str]:
    """Returns the names of the weights that differ from the first checkpoint's.

    There are none if a later checkpoint has them all, since the user may have loaded that one.
    """
    weights = named_leaves({"params": state.params, "buffers": state.buffers, "frozen": state.frozen})
    digests = digest_tensors(weights)
    with run.group.serve(weights):
        readable = run.group.lockstep.to_lazy(weights) if run.is_sharded(job.stage) else weights
        names = _compare_weights(run, job, readable, digests, is_elsewhere) if run.group.is_rank_0 else []
    return run.group.from_rank_0(lambda: names)


def _compare_weights(
    run: Run, job: Job, weights: Params, digests: dict[str, str], is_elsewhere: bool
) -> list[str]:
    checkpoints = run.checkpoints(job.stage)
    manifests = checkpoints.manifests()
    known_digests = run.findings[job.stage.name].known_weights
    if combined_digest(digests) in known_digests:
        return []
    if any(_holds_weights(manifest, digests) for manifest in manifests):
        known_digests.append(combined_digest(digests))
        return []

    first = manifests[-1]
    if first.step != run.info.first_step(job.stage.name):
        return []  # The first checkpoint is lost. The step that is computed again still uses the model.
    if is_elsewhere and _are_close(checkpoints, first.step, weights):
        return []  # The same seed may give weights that are rounded otherwise.
    stored = _list_digests_in_either_place(first)
    return sorted(name for name, digest in digests.items() if stored.get(name) != digest)


def _holds_weights(manifest: Manifest, digests: dict[str, str]) -> bool:
    """Returns whether a checkpoint has weights with all these digests, as they are or as their average."""
    stored = _list_digests_in_either_place(manifest)
    averaged = {name: stored.get(f"controls/average/{name}", digest) for name, digest in stored.items()}
    return digests.items() <= stored.items() or digests.items() <= averaged.items()


def _are_close(checkpoints: Checkpoints, step: int, weights: Params) -> bool:
    try:
        leaves, _ = checkpoints.read(step)
        for name, weight in weights.items():
            torch.testing.assert_close(materialize(leaves[name]), materialize(weight), check_device=False)
    except (AssertionError, KeyError, UserError):
        return False
    return True


def _list_digests_in_either_place(manifest: Manifest) -> dict[str, str]:
    """Returns a checkpoint's digests. A frozen weight may have become a buffer, so each gets both names."""
    digests = manifest.digests()
    for name, digest in list(digests.items()):
        place, _, weight_name = name.partition("/")
        if place in ("frozen", "buffers"):
            digests[f"frozen/{weight_name}"] = digest
            digests[f"buffers/{weight_name}"] = digest
    return digests
