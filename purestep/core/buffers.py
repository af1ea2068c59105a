"""Combines the buffers that the shards of a step leave, such as BatchNorm's statistics or a counter."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from purestep.core.patterns import matching
from purestep.core.trees import Params, clone, has_list_kernels, host_can_read
from purestep.utils.errors import UserError, require_choice, some

_RULES = ("mean", "sum", "max", "min")
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_EQUAL = "equal"  # the rule of a buffer that has none: all shards must leave the same value


def buffer_rules_of(model: nn.Module, given: Mapping[str, str]) -> dict[str, str]:
    """Returns the rule of each buffer that has one. Of the `given` patterns, the first match counts."""
    names = [name for name, _ in model.named_buffers()]
    rules = {name: "mean" for name in names if name.endswith(_STATISTICS)}
    for pattern, rule in reversed(list(given.items())):
        require_choice(f"buffer_rules[{pattern!r}]", rule, _RULES)
        rules |= dict.fromkeys(matching(pattern, names, "buffer_rules"), rule)
    return rules


def describe_unruled(names: list[str]) -> str:
    """Returns the refusal of buffers that depend on how the batch is cut."""
    return (
        f"Each shard updates the buffer {some(names)} from its own examples. Say how to combine them, as in "
        f"buffer_rules={{{names[0]!r}: 'sum'}} (in gin, Stage.buffer_rules), with 'sum' for a counter, "
        "'max', 'min' or 'mean'. Or use one shard."
    )


def _groups(buffers: Params, rules: Mapping[str, str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in sorted(buffers):
        groups[f"{rules.get(name, _EQUAL)} {buffers[name].dtype}"].append(name)
    return groups


def flatten_buffers(buffers: Params, like: Params, rules: Mapping[str, str]) -> Params:
    """Returns one vector for each rule and dtype, so that adding the shards' buffers takes few kernels.

    In float64, the mean of equal values is that value, so constants and counters stay exact.
    """
    return {
        group: torch.cat([buffers[name].reshape(-1) for name in names]).double()
        for group, names in _groups(like, rules).items()
    }


def make_addable(vectors: Params, shard: int, shards: int) -> Params:
    """Processes can only add. So for a maximum or a minimum, each shard gets a row of its own."""
    addable = dict(vectors)
    for group, vector in vectors.items():
        if group.startswith(("max", "min")):
            addable[group] = vector.new_zeros(shards, len(vector))
            addable[group][shard] = vector
    return addable


def keep_unruled(vectors: Params) -> Params:
    """Returns a copy of one shard's vectors without a rule, for `combine_buffers` to compare."""
    return clone({group: vector for group, vector in vectors.items() if group.startswith(_EQUAL)})


def combine_buffers(
    sums: Params, one_shard: Params, old: Params, rules: Mapping[str, str], shards: int
) -> Params:
    """Returns the new buffers, from the sums of all shards' vectors and the buffers before the step."""
    parts: Params = {}
    for group, names in _groups(old, rules).items():
        sizes, vector = [old[name].numel() for name in names], sums[group]
        if group.startswith("sum"):
            vector = vector - (shards - 1) * torch.cat([old[name].reshape(-1) for name in names]).double()
        elif group.startswith(("max", "min")):
            vector = vector.amax(0) if group.startswith("max") else vector.amin(0)
        else:
            vector = vector / shards
        if group in one_shard:
            _require_equal(vector, one_shard[group], names, sizes)
        parts.update(zip(names, vector.to(old[names[0]].dtype).split(sizes), strict=True))
    return clone({name: parts[name].view(buffer.shape) for name, buffer in old.items()})


def _require_equal(mean: Tensor, one_shard: Tensor, names: list[str], sizes: list[int]) -> None:
    """On a GPU this is an assertion on the device, which ends the process without making the host wait."""
    if not has_list_kernels():
        return
    differs = (mean - one_shard).abs() > 1e-12 * mean.abs()  # A NaN is for the step to report.
    if not host_can_read(differs):
        torch._assert_async(~differs.any(), "A buffer differs between shards. Give it one of buffer_rules.")
    elif differs.any():
        raise UserError(
            describe_unruled([x for x, own in zip(names, differs.split(sizes), strict=True) if own.any()])
        )
