"""Writes down what a launch trains, and where: the run's definition, and an entry in its list of launches.

Only rank 0 calls these functions.
"""

from dataclasses import replace
from pathlib import Path

from purestep import ARITHMETIC_VERSION
from purestep.driver.run import Run
from purestep.runtime import environment
from purestep.store import migrations, weights
from purestep.store.provenance import Provenance
from purestep.store.run_folder import RunFolder, RunInfo, write_findings
from purestep.task import Sources


def add_first_launch(info: RunInfo, machine: dict[str, str]) -> RunInfo:
    """Returns a new run's `info` with the entry of its first launch, in the environment `machine`."""
    stage = info.stages[0]
    cause = None
    if differences := machine.get(environment.OTHER_PROCESSES):
        cause = f"its processes run on unlike machines ({differences})"
    return _add_launch(info, stage, info.first_step(stage), cause)


def record_first_launch(run: Run, sources: Sources) -> Provenance:
    """Writes the rest of a new `run`'s definition, with the `sources` of its data. Returns its provenance."""
    provenance = run.define_with(sources).provenance
    run.folder.write_sources(sources)
    _copy_assets(run)
    _write_code_and_plans(run, provenance)
    return provenance


def record_later_launch(run: Run, stage: str, step: int | None, inexact: str | None = None) -> None:
    """Writes a stored run's definition as it is now, in today's format.

    Args:
        run: the run that goes on.
        stage: the name of the stage that it goes on with.
        step: the step that it goes on from, or None if nothing is left to train.
        inexact: why its bits may from now on differ from an unbroken run's, if they may.
    """
    folder, info, machine = run.folder, run.info, run.environment()
    if step is not None:
        if differences := environment.list_differences(info.environments[-1], machine):
            inexact = f"its environment changed ({'; '.join(differences)})"
        if machine != info.environments[-1]:
            info = replace(info, environments=[*info.environments, machine])
        info = _add_launch(info, stage, step, inexact)

    # These two are migrated by the stored configuration, so they come before it.
    if migrations.is_outdated(folder.path):
        run.assets.rewrite_index()
        for file in folder.path.glob("details/*.json"):
            if not folder.checksums.find_fault(folder.name_of(file)):
                folder.write_json(folder.name_of(file), folder.read_details(file), indent=None)
    write_findings(folder, run.findings)
    folder.write_config(run.config)
    _write_code_and_plans(run, run.definition.provenance)
    folder.write_info(info)


def _add_launch(info: RunInfo, stage: str, step: int, inexact: str | None) -> RunInfo:
    """Returns `info` with a launch in its latest environment. The first inexact one sets `exact_until`."""
    start = {"stage": stage, "step": step}
    if inexact and not info.exact_until:
        info = replace(info, exact_until=start | {"cause": inexact})
    launch = start | {"arithmetic": ARITHMETIC_VERSION, "environment": len(info.environments) - 1}
    return replace(info, launches=[*info.launches, launch])


def _write_code_and_plans(run: Run, provenance: Provenance) -> None:
    provenance.copy_code(run.folder, run.config.imports)
    provenance.write(run.folder)
    run.folder.write_readings(run.readings)


def _copy_assets(run: Run) -> None:
    """Copies the tokenizers and the like that the starting weights were trained with, and need."""
    for stage in run.stages():
        if origin := run.origin_of(stage):  # The origin's state takes the place of any `start_from`.
            run.assets.copy_from(RunFolder.open(origin["run"]).path, None)
        elif stage.start_from and stage.start_from.path:
            path = Path(stage.start_from.path).expanduser()
            if path.is_dir():
                names = weights.map_names(weights.read_weights(stage.start_from)[0], stage.start_from)
                run.assets.copy_from(path, names)
