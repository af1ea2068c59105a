"""Combines the buffers that the shards of a step leave, such as BatchNorm's statistics or a counter.

Each buffer is combined by a rule: "mean", "sum", "max" or "min". Buffers of one rule and dtype form a group,
which travels as one float64 vector under a name such as "mean torch.float32".
"""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from purestep.core.foreach_kernels import has_list_kernels, host_can_read
from purestep.core.patterns import match_names
from purestep.core.trees import Params, clone
from purestep.utils.errors import UserError, join_some, require_choice

_RULES = ("mean", "sum", "max", "min")
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_EQUAL = "equal"  # the rule of a buffer that has none: all shards must leave the same value


def resolve_buffer_rules(model: nn.Module, rules_by_pattern: Mapping[str, str]) -> dict[str, str]:
    """Returns the rule of each buffer that has one, by the buffer's name.

    Args:
        model: has the buffers. A normalisation layer's statistics have the rule "mean" by default.
        rules_by_pattern: the user's rules. The first pattern that matches a buffer counts.
    """
    names = [name for name, _ in model.named_buffers()]
    rules = {name: "mean" for name in names if name.endswith(_STATISTICS)}
    for pattern, rule in reversed(list(rules_by_pattern.items())):
        require_choice(f"buffer_rules[{pattern!r}]", rule, _RULES)
        rules |= dict.fromkeys(match_names(pattern, names, "buffer_rules"), rule)
    return rules


def describe_missing_rules(names: list[str]) -> str:
    """Returns the message that refuses the buffers of these names, which differ by shard and have no rule."""
    return (
        f"Each shard updates the buffer {join_some(names)} from its own examples. Say how to combine them, "
        f"as in buffer_rules={{{names[0]!r}: 'sum'}} (in gin, Stage.buffer_rules), with 'sum' for a counter, "
        "'max', 'min' or 'mean'. Or use one shard."
    )


def _group_names(buffers: Params, rules: Mapping[str, str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in sorted(buffers):
        groups[f"{rules.get(name, _EQUAL)} {buffers[name].dtype}"].append(name)
    return groups


def _join(buffers: Params, names: list[str]) -> Tensor:
    return torch.cat([buffers[name].reshape(-1) for name in names]).double()


def flatten_buffers(buffers: Params, old: Params, rules: Mapping[str, str]) -> Params:
    """Returns one float64 vector for each group, so that adding the shards' buffers takes few kernels.

    In float64, the mean of equal values is that value, so constants and counters stay exact.

    Args:
        buffers: the buffers as one shard has left them.
        old: the buffers before the step, whose dtypes decide the groups.
        rules: the result of `resolve_buffer_rules`.
    """
    return {group: _join(buffers, names) for group, names in _group_names(old, rules).items()}


def make_addable(vectors: Params, shard: int, shards: int) -> Params:
    """Returns one shard's vectors in a form whose sum over the shards loses nothing.

    Processes can only add. So a vector for a maximum or a minimum becomes one row of float64 [shards, N],
    whose other rows are 0.

    Args:
        vectors: the result of `flatten_buffers`.
        shard: the shard's index in the global batch.
        shards: the number of shards in the global batch.
    """
    addable = dict(vectors)
    for group, vector in vectors.items():
        if group.startswith(("max", "min")):
            addable[group] = vector.new_zeros(shards, len(vector))
            addable[group][shard] = vector
    return addable


def copy_vectors_without_rule(vectors: Params) -> Params:
    """Returns a copy of those of one shard's vectors that must be equal in all shards."""
    return clone({group: vector for group, vector in vectors.items() if group.startswith(_EQUAL)})


def combine_buffers(
    sums: Params, one_shard: Params, old: Params, rules: Mapping[str, str], shards: int
) -> Params:
    """Returns the buffers after a step of several shards.

    Args:
        sums: the sum over all shards of what `make_addable` has returned.
        one_shard: the result of `copy_vectors_without_rule` for any one shard.
        old: the buffers before the step.
        rules: the result of `resolve_buffer_rules`.
        shards: the number of shards in the global batch.

    Raises:
        UserError: if a buffer without a rule differs between shards.
    """
    flat_buffers: Params = {}
    for group, names in _group_names(old, rules).items():
        vector = sums[group]
        if group.startswith("sum"):
            vector = vector - (shards - 1) * _join(old, names)  # Every shard has started from the old value.
        elif group.startswith("max"):
            vector = vector.amax(0)
        elif group.startswith("min"):
            vector = vector.amin(0)
        else:
            vector = vector / shards
        sizes = [old[name].numel() for name in names]
        if group in one_shard:
            _require_equal(vector, one_shard[group], names, sizes)
        flat_buffers.update(zip(names, vector.to(old[names[0]].dtype).split(sizes), strict=True))
    return clone({name: flat_buffers[name].view(buffer.shape) for name, buffer in old.items()})


def _require_equal(mean: Tensor, one_shard: Tensor, names: list[str], sizes: list[int]) -> None:
    """Raises unless one shard's vector equals the mean of all shards' vectors.

    On a GPU this is an assertion on the device, which ends the process without making the host wait.
    """
    if not has_list_kernels():
        return
    differs = (mean - one_shard).abs() > 1e-12 * mean.abs()  # A NaN is for the step to report.
    if not host_can_read(differs):
        torch._assert_async(~differs.any(), "A buffer differs between shards. Give it one of buffer_rules.")
    elif differs.any():
        differing = [name for name, part in zip(names, differs.split(sizes), strict=True) if part.any()]
        raise UserError(describe_missing_rules(differing))
