"""What a stage tells the terminal: its size when it starts, and its latest values as it goes."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from purestep.core.state import TrainState
from purestep.driver.controls import has_ended
from purestep.driver.job import Job
from purestep.driver.run import Run
from purestep.utils.errors import join_some

log = logging.getLogger("purestep")

# A narrow terminal shows only the first few.
_FIRST_IN_PROGRESS_LINE = ("reward", "loss", "val_batch/loss")
_NOT_IN_PROGRESS_LINE = (
    "lr", "val/", "val_batch/", "skipped", "data_wait", "peak_memory", "examples_per",
    "grad_norm/", "weight_norm/",
)  # fmt: skip


@dataclass(frozen=True)
class _Row:
    """A row of the table of parameters. clu makes the headings from these names."""

    part: str
    parameters: str
    note: str


def announce_stage(run: Run, job: Job, state: TrainState, last_step: int) -> None:
    """Logs a stage's length, processes, parameters and parts in eval mode, if it is going to take a step.

    Args:
        run: the run that is training.
        job: the stage that is about to train.
        state: the state that it starts from.
        last_step: the step at which this launch means to leave it.
    """
    if int(state.step) >= last_step or has_ended(job.stage, state):
        return
    sizes = _count_parameters(job, state)
    trained_size = sum(size for (_, is_trained), size in sizes.items() if is_trained)
    stage, info, group = job.stage, run.info, run.group
    text = (
        f"Stage {stage.name}: {stage.steps} steps of {stage.batch_size} examples in "
        f"{info.shards} shard(s), on {group.size} x {group.device.type} with {info.threads} thread(s). "
        f"It trains {trained_size:,} of {sizes.total():,} parameters."
    )
    if names := _list_parts_in_eval_mode(job.model):
        text += f" These stay in eval mode, as they were given: {join_some(names)}."
    log.info(text)


def _list_parts_in_eval_mode(model: nn.Module) -> list[str]:
    """Returns the outermost modules in eval mode, or none if all are: a step then trains the whole model."""
    names = {name for name, module in model.named_modules() if not module.training}
    if len(names) == len(list(model.modules())):
        return []
    outermost = []
    for name in sorted(names):
        parent_name, _, _ = name.rpartition(".")
        if name == "":
            outermost.append("the model itself")
        elif parent_name not in names:
            outermost.append(name)
    return outermost


def tabulate_parameters(job: Job, state: TrainState) -> str:
    """Returns a table of how many parameters each part of the model of `job` has in `state`."""
    from clu import parameter_overview  # Imported here, since it brings jax along.

    rows = []
    for (part, is_trained), size in _count_parameters(job, state).items():
        rows.append(_Row(part, f"{size:,}", "" if is_trained else "frozen"))
    return parameter_overview.make_table(rows)


def _count_parameters(job: Job, state: TrainState) -> Counter[tuple[str, bool]]:
    """Returns the number of parameters by the model's part, two levels deep, and by whether they train."""
    sizes: Counter[tuple[str, bool]] = Counter()
    weights = state.weights()
    for name, _ in job.model.named_parameters():
        if name in weights:
            module_path = name.split(".")[:-1]
            part = ".".join(module_path[:2]) if module_path else name
            sizes[part, name in state.params] += weights[name].numel()
    return sizes


def format_progress(values: Mapping[str, float]) -> str:
    """Returns those of a log line's `values` that the progress bar shows, the most telling first.

    Example:
        >>> from purestep.driver.recording.overview import format_progress
        >>> format_progress({"grad_norm": 2.0, "loss": 0.25, "lr": 0.1})
        'loss 0.25  grad_norm 2'
    """
    names = [name for name in _FIRST_IN_PROGRESS_LINE if name in values]
    for name in values:
        if name not in names and not name.startswith(_NOT_IN_PROGRESS_LINE):
            names.append(name)
    return "  ".join(f"{name} {values[name]:.4g}" for name in names)
