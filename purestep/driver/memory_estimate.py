"""Estimates what each of some number of processes would hold, from the model's shapes alone."""

import math
import tempfile
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from purestep.core.freezing import find_frozen_names
from purestep.core.fsdp.elementwise import draw_small_params, require_elementwise
from purestep.core.fsdp.pieces import can_split, count_rows
from purestep.core.fsdp.units import ROOT, assign_weights, find_units
from purestep.core.recomputation import find_recomputed_modules
from purestep.core.shards import local_shards
from purestep.core.trees import Params, list_tensors
from purestep.core.weight_places import get_weights
from purestep.driver.launch import launch
from purestep.driver.request import Request
from purestep.driver.run_spec import specify_run
from purestep.runtime import environment
from purestep.runtime.process_group import single_process_group
from purestep.stage import Stage

_MB = 1e6


@dataclass(frozen=True)
class MemoryEstimate:
    """What one process holds in a step of one stage, in MB. The activations of a shard come on top.

    Attributes:
        parameters: the number of the model's parameters.
        weights: the trained and the frozen ones, and any average or reference.
        optimizer: its state.
        gradients: with the sums of this process's earlier shards.
        gathered: with fsdp, the root and the largest unit as whole tensors, and their exchange's buffers.
        casts: the weights in half precision that autocast keeps for the backward pass.
        total: the sum of those five.
        saving: on the host, the copy from which a checkpoint is written.
    """

    parameters: int
    weights: float
    optimizer: float
    gradients: float
    gathered: float
    casts: float
    total: float
    saving: float


def estimate_memory(request: Request, processes: int) -> dict[str, MemoryEstimate]:
    """Returns an estimate for each stage of the run that a `request` would start on so many `processes`."""
    group = single_process_group("cpu")
    stored = request.folder() if request.folder().is_run() and not request.gin_files else None
    experiment, _ = specify_run(request, group, environment.describe(group.device), stored)
    shards = experiment.shards or processes
    estimates = {}
    for stage in experiment.stages:
        rounds = len(local_shards(shards, 0, processes, is_interleaved=stage.fsdp))
        estimates[stage.name] = _estimate_stage(stage, _outline_model(request, stage), processes, rounds)
    return estimates


def _outline_model(request: Request, stage: Stage) -> nn.Module:
    model = stage.task.outline_model()
    if model is None:  # Its shapes depend on the data.
        with (
            tempfile.TemporaryDirectory() as scratch,
            launch(request, single_process_group("cpu"), Path(scratch)) as run,
        ):
            return replace(run, new_weights=False).build_model(run.experiment.stage(stage.name))
    with torch.device("meta"):
        for adapters in (stage.adapters, stage.lora):
            if adapters:
                adapters.add_to(model)
    return model


def _estimate_stage(stage: Stage, model: nn.Module, processes: int, rounds: int) -> MemoryEstimate:
    frozen = find_frozen_names(model, stage.frozen, stage.train_last)
    trained: Params = {name: param for name, param in model.named_parameters() if name not in frozen}
    if stage.fsdp:
        require_elementwise(stage.optimizer, trained)
    holders = processes if stage.fsdp else 1

    def count_held_bytes(params: Params) -> int:
        return sum(_count_piece_bytes(param, holders) for param in params.values())

    trained_bytes = count_held_bytes(trained)
    copies = bool(stage.average) + stage.task.keeps_reference()
    weights = count_held_bytes(dict(model.named_parameters())) + copies * trained_bytes
    weights += sum(buffer.nbytes for buffer in model.buffers())
    small = draw_small_params(trained)
    optimizer = (
        trained_bytes * _count_bytes(list_tensors(stage.optimizer.init(small))) / _count_bytes(small.values())
    )
    gradients = trained_bytes * (1 + math.ceil(math.log2(rounds)))
    gathered = _count_gathered_bytes(stage, model, frozen, holders) if holders > 1 else 0
    casts = _count_cast_bytes(stage, model)
    sizes = [size / _MB for size in (weights, optimizer, gradients, gathered, casts)]
    saving = (1 + copies) * trained_bytes + optimizer
    parameters = sum(param.numel() for param in model.parameters())
    return MemoryEstimate(parameters, *sizes, total=sum(sizes), saving=saving / _MB)  # type: ignore[misc]


def _count_bytes(tensors: Collection[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _count_piece_bytes(param: Tensor, holders: int) -> int:
    if not can_split(param.shape, holders):
        return param.nbytes
    return param.nbytes // len(param) * count_rows(len(param), holders)[0]


def _count_gathered_bytes(stage: Stage, model: nn.Module, frozen: set[str], processes: int) -> int:
    """Returns the bytes of the whole tensors that FSDP2 holds at once.

    A unit's weights lie in the running layer, in the one that is fetched ahead, and in the buffer that they
    arrive in. The root's arrive before the units run. A gradient is sent from one buffer into another.
    """
    weights = get_weights(model)
    sizes = {}
    for unit, names in assign_weights(model, find_units(model, stage.fsdp_units, frozen), processes).items():
        weight_bytes = _count_bytes([weights[name] for name in names])
        gradient_bytes = _count_bytes([weights[name] for name in names if name not in frozen])
        sizes[unit] = (1 if unit == ROOT else 3) * weight_bytes + 2 * gradient_bytes
    return sizes.pop(ROOT) + max(sizes.values(), default=0)


def _count_cast_bytes(stage: Stage, model: nn.Module) -> int:
    """Returns the bytes of the casts of float32 matrices, apart from those that are recomputed."""
    if stage.precision == "fp32":
        return 0
    recomputed = {x for module in find_recomputed_modules(model, stage.recompute) for x in module.modules()}
    return sum(
        param.nbytes // 2
        for module in model.modules()
        if module not in recomputed and not isinstance(module, nn.Embedding)
        for param in module.parameters(recurse=False)
        if param.ndim > 1 and param.dtype == torch.float32
    )
