"""Works out what a request would train, without reading any data or writing anything."""

from dataclasses import dataclass

import torch

from purestep.config import gin_syntax
from purestep.config.build import build_experiment
from purestep.config.gin_syntax import Config
from purestep.driver.gpu_defaults import add_gpu_defaults, lower_eval_batch_size
from purestep.driver.request import Request
from purestep.driver.run import find_trusted_search_paths
from purestep.runtime import environment
from purestep.runtime.process_group import ProcessGroup
from purestep.stage import Experiment
from purestep.store import migrations
from purestep.store.definition import Definition, define_config
from purestep.store.run_folder import RunFolder, RunInfo


@dataclass(frozen=True)
class RunSpec:
    """What a request would train, in a form that rank 0 can send to the other processes.

    Attributes:
        config: the bindings that the experiment uses.
        info: what run.json would hold. For a resume it is the stored run's, with the request's paths.
        definition: the settings, the code and the machine, without the data.
        search_paths: the folders where the configuration's modules may lie.
        is_new: False if the request resumes a run that has trained.
    """

    config: Config
    info: RunInfo
    definition: Definition
    search_paths: list[str]
    is_new: bool = True


def specify_run(
    request: Request, group: ProcessGroup, machine: dict[str, str], base: RunFolder | None = None
) -> tuple[Experiment, RunSpec]:
    """Builds a request's experiment, and returns it with what its run would be.

    Args:
        request: what the user has asked for.
        group: the processes that would train it.
        machine: the description of their environment.
        base: the run that is resumed or forked, if any. It gives what the request leaves open.
    """
    import_paths: list[str] = []
    search_paths: list[str] = []
    if request.built:
        experiment, config = request.built.experiment, request.built.description
    else:
        if request.gin_files or not base:
            requested = _read_gin_files(request, base, group.device)
            import_paths = [str(gin_syntax.find(file).resolve().parent) for file in request.gin_files]
            search_paths = import_paths
        else:
            requested = base.config()
            import_paths = base.info().import_paths
            search_paths = find_trusted_search_paths(base, request.trust_code)
        experiment, config = _build_experiment(request, requested, search_paths, group, base)
    machine = machine | environment.describe_rounding(group.device)  # The user's modules are imported by now.

    base_info = base.info() if base else None
    default_shards = base_info.shards if base_info else group.size
    default_threads = base_info.threads if base_info else torch.get_num_threads()
    info = RunInfo(
        stages=[stage.name for stage in experiment.stages],
        shards=experiment.shards or default_shards,
        threads=experiment.threads or default_threads,
        data=base_info.data if base_info else None,
        import_paths=import_paths,
        environments=[machine],
    ).with_data(request.data)
    provenance = request.built.provenance if request.built else None
    definition = define_config(
        config, info.shards, info.threads, machine, with_inputs=True, provenance=provenance
    )
    return experiment, RunSpec(config, info, definition, search_paths)


def _read_gin_files(request: Request, base: RunFolder | None, device: torch.device) -> Config:
    """Returns the bindings of the request's gin files, with the defaults that the device or `base` gives."""
    requested = request.config or gin_syntax.read(request.gin_files)
    requested = add_gpu_defaults(requested, base, device)
    if base:
        return migrations.migrate_request(requested, base.config(), base.info().environments)
    return requested


def _build_experiment(
    request: Request, requested: Config, search_paths: list[str], group: ProcessGroup, base: RunFolder | None
) -> tuple[Experiment, Config]:
    """Returns the experiment, and those of the `requested` bindings and the request's own that it uses."""
    if base:
        data = base.info().with_data(request.data).data
        requested = migrations.with_implied_encoding(requested, base.path, data)
    experiment, used = build_experiment(requested.with_bindings(request.bindings), search_paths)
    if base or group.device.type != "cuda":
        return experiment, used
    # A GPU's default for evaluations follows from the stages, which are known only now.
    requested = lower_eval_batch_size(requested, experiment, experiment.shards or group.size)
    return build_experiment(requested.with_bindings(request.bindings), search_paths)
