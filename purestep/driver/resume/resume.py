"""Takes up a stored run, once it has checked that going on continues that run and no other."""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from purestep import ARITHMETIC_VERSION
from purestep.core.state import TrainState
from purestep.core.trees import combined_digest, leaf_digest, named_leaves
from purestep.driver.controls import has_ended
from purestep.driver.job import Job, build_job
from purestep.driver.job_states import initial_state, restore_checkpoint_
from purestep.driver.lengthening import require_same_earlier_stages, require_same_past, require_same_points
from purestep.driver.rechecking import check_stage, has_edits
from purestep.driver.recompute import starting_state
from purestep.driver.request import refuse
from purestep.driver.run import Run
from purestep.runtime import environment
from purestep.store import migrations
from purestep.store.checkpoint_format import Manifest
from purestep.store.checkpoints import Loaded
from purestep.store.findings import write_findings
from purestep.tasks.interface import Stage
from purestep.utils.errors import UserError, some

log = logging.getLogger("purestep")


def resume(run: Run, stage: Stage, loaded: Loaded | None) -> tuple[Job, TrainState, Manifest]:
    """Returns the stage's job and its state, from the checkpoint that rank 0 has `loaded`.

    It computes the latest recorded step again. After an edit it does so for each stage, and also repeats the
    first steps and the best validation. It refuses if a result differs, and otherwise records the launch.
    """
    step = run.group.from_rank_0(lambda: loaded[1].step if loaded else 0)
    earlier = run.stages()[: run.info.stages.index(stage.name)]
    require_same_earlier_stages(run, earlier)
    if not has_edits(run):  # An edit that left no trace still shows in the latest stage that has trained.
        earlier = earlier[-1:] if step == run.info.first_step(stage.name) else []
    causes = [_check_earlier_stage(run, other) for other in earlier]

    job = build_job(run, stage)
    state, manifest = restore_checkpoint_(run, job, _checked_template(run, job), loaded)
    require_same_past(run, job, state)
    causes.append(check_stage(run, job, state, manifest))
    require_same_points(run, job, step)
    is_finished = stage.name == run.info.stages[-1] and has_ended(job.stage, state)
    if run.group.is_rank_0:
        record_launch(run, stage.name, None if is_finished else step, next(filter(None, causes), None))
    if is_finished and step < job.stage.steps:
        log.info(f"Nothing was trained: {run.folder.path} has stopped early. To go on, raise the patience.")
    elif is_finished:
        log.info(f"Nothing was trained: {run.folder.path} has taken all its steps.")
    else:
        log.info(f"Resuming {run.folder.path} at step {step} of stage {stage.name}.")
    return job, state, manifest


def _check_earlier_stage(run: Run, stage: Stage) -> str | None:
    loaded = run.checkpoints(stage).read_latest() if run.group.is_rank_0 else None
    if run.group.from_rank_0(lambda: loaded is None):
        return None
    job = build_job(run, stage)
    return check_stage(run, job, *restore_checkpoint_(run, job, _checked_template(run, job), loaded))


def _checked_template(run: Run, job: Job) -> TrainState:
    """Returns a state to restore into, once it has checked that the run would still start from the same.

    A gin run's first weights follow from its seed, its files and its code. Those of `fit` are the user's.
    """
    assert run.request is not None
    stage, built = job.stage, run.request.built
    has_source = not stage.start_from or Path(stage.start_from.path or "").expanduser().exists()
    is_start = stage.name == run.info.stages[0] and not run.info.origin and has_source
    is_elsewhere = environment.has_other_machine(run.info.environments[:1], run.environment())
    if not built and not (is_start and run.changes.code and not is_elsewhere):
        return initial_state(run, job)

    template = starting_state(run, job) if is_start else initial_state(run, job)
    if is_start and not (built and built.ignores_start):
        if names := run.group.from_rank_0(lambda: _find_other_weights(run, job, template, is_elsewhere)):
            problem = f"started from other weights ({some(names, 3)})"
            if built and all(name.startswith("buffers/") for name in names):
                problem += ". A call of the model in training mode changes BatchNorm's statistics"
            elif built:
                problem += (
                    ". If the model starts at random, seed it with torch.manual_seed, or say resume=True"
                )
            refuse(run.request, problem, has_other_start=True)
    elif is_start or not stage.start_from:
        frozen = template.replace(params={}, buffers={})
        if run.group.from_rank_0(lambda: _find_other_weights(run, job, frozen, is_elsewhere)):
            refuse(run.request, "was trained with other frozen weights", has_other_start=True)
    return template


def _find_other_weights(run: Run, job: Job, state: TrainState, is_elsewhere: bool) -> list[str]:
    """Returns the names of the weights that differ from the first checkpoint's.

    There are none if a later checkpoint has them all, since the user may have loaded that one.
    """
    weights = named_leaves({"params": state.params, "buffers": state.buffers, "frozen": state.frozen})
    digests = {name: leaf_digest(tensor) for name, tensor in weights.items()}
    checkpoints = run.checkpoints(job.stage)
    manifests, known = checkpoints.manifests(), run.findings[job.stage.name].known_weights
    if combined_digest(digests) in known:
        return []
    for stored in map(_digests_in_either_place, manifests):
        averaged = {name: stored.get(f"controls/average/{name}", digest) for name, digest in stored.items()}
        if digests.items() <= stored.items() or digests.items() <= averaged.items():
            known.append(combined_digest(digests))
            return []
    first = manifests[-1]
    if first.step != run.info.first_step(job.stage.name):
        return []  # Its checkpoint is lost. The step that is computed again still uses the model.
    names = sorted(name for name, _ in digests.items() - _digests_in_either_place(first).items())
    if not is_elsewhere:
        return names
    try:  # The same seed may give weights that are rounded otherwise.
        leaves = checkpoints.read(first.step)[0]
        torch.testing.assert_close({name: leaves[name] for name in weights}, weights, check_device=False)
    except (AssertionError, KeyError, UserError):
        return names
    return []


def _digests_in_either_place(manifest: Manifest) -> dict[str, str]:
    """A frozen weight may be a buffer in a checkpoint, or the other way round. Each gets both names."""
    digests = manifest.digests()
    for name, digest in list(digests.items()):
        place, _, rest = name.partition("/")
        if place in ("frozen", "buffers"):
            digests[f"frozen/{rest}"] = digests[f"buffers/{rest}"] = digest
    return digests


def record_launch(run: Run, stage: str, step: int | None, inexact: str | None) -> None:
    """Writes the run's definition as it is now, in today's format. `step` is None if nothing is to train."""
    folder, info, machine = run.folder, run.info, run.environment()
    if step is not None:
        start = {"stage": stage, "step": step}
        if changed := environment.changes(info.environments[-1], machine):
            inexact = f"its environment changed ({'; '.join(changed)})"
        if inexact and not info.exact_until:
            info = replace(info, exact_until=start | {"cause": inexact})
        if machine != info.environments[-1]:
            info = replace(info, environments=[*info.environments, machine])
        launch = start | {"arithmetic": ARITHMETIC_VERSION, "environment": len(info.environments) - 1}
        info = replace(info, launches=[*info.launches, launch])

    # These two are migrated by the stored configuration, so they come before it.
    if migrations.is_outdated(folder.path):
        run.assets.rewrite_index()
        for file in folder.path.glob("details/*.json"):
            if not folder.checksums.fault(folder.name_of(file)):
                folder.write_json(folder.name_of(file), folder.read_details(file), indent=None)
    write_findings(folder, run.findings)
    folder.write_config(run.config)
    run.definition.provenance.copy_code(folder, run.config.imports)
    run.definition.provenance.write(folder)
    folder.write_readings(run.readings)
    folder.write_info(info)
