"""What a stage says of itself when it starts."""

from collections import Counter
from dataclasses import dataclass

from purestep.core.state import TrainState
from purestep.driver.job import Job
from purestep.driver.run import Run
from purestep.utils.errors import some


def describe_stage(run: Run, job: Job, state: TrainState) -> str:
    """Returns its length, its processes, the number of its parameters, and the parts in eval mode."""
    sizes, info, group = _count_parameters(job, state), run.info, run.group
    trained = sum(size for (_, note), size in sizes.items() if not note)
    text = (
        f"Stage {job.stage.name}: {job.stage.steps} steps of {job.stage.batch_size} examples in "
        f"{info.shards} shard(s), on {group.size} x {group.device.type} with {info.threads} thread(s). "
        f"It trains {trained:,} of {sizes.total():,} parameters."
    )
    in_eval_mode = {name for name, module in job.model.named_modules() if not module.training}
    if 0 < len(in_eval_mode) < len(list(job.model.modules())):
        outermost = [
            name or "the model itself"
            for name in sorted(in_eval_mode)
            if not name or name.rpartition(".")[0] not in in_eval_mode
        ]
        text += f" These stay in eval mode, as they were given: {some(outermost)}."
    return text


def list_parameters(job: Job, state: TrainState) -> str:
    """Returns a table of the number of parameters in each part of the model."""
    from clu import parameter_overview  # Here, since it brings jax along.

    sizes = _count_parameters(job, state)
    return parameter_overview.make_table(
        [_Row(part, f"{size:,}", note) for (part, note), size in sizes.items()]
    )


def _count_parameters(job: Job, state: TrainState) -> Counter[tuple[str, str]]:
    sizes: Counter[tuple[str, str]] = Counter()
    weights = state.weights()
    for name, _ in job.model.named_parameters():
        if name in weights:
            part = ".".join(name.split(".")[:-1][:2]) or name
            sizes[part, "" if name in state.params else "frozen"] += weights[name].numel()
    return sizes


@dataclass(frozen=True)
class _Row:
    part: str
    parameters: str
    note: str
