"""Puts stored tensors into a state that a task has built, on every process."""

from collections.abc import Iterable, Mapping
from typing import Any

import optree
import torch
from torch import Tensor

from purestep.core.state import TrainState
from purestep.core.transforms import MISSED
from purestep.core.trees import map_tensors, named_leaves
from purestep.runtime.process_group import ProcessGroup
from purestep.utils.errors import UserError, some

_PARTS, _SMALLEST_PART_BYTES = 16, 1 << 16


def restore_into_(
    template: TrainState, leaves: Mapping[str, Tensor] | None, group: ProcessGroup, source: str
) -> TrainState:
    """Returns a state like `template` that holds rank 0's `leaves`, on every process.

    It takes the template's memory, since a device may have no room for a second state.

    Args:
        source: what an error calls the leaves, such as "The checkpoint of step 3".
    """
    untrained = template.buffers | template.frozen
    template = _as_stored(template, group.from_rank_0(lambda: list(leaves or ())))
    if leaves is not None:
        require_fit(named_leaves(template), leaves, source)
    return _receive_(template, leaves, group, untrained.values())


def take_from_rank_0(state: TrainState, group: ProcessGroup) -> TrainState:
    """Returns rank 0's state on every process, in the memory of each one's own."""
    if group.size == 1:
        return state
    leaves = named_leaves(map_tensors(Tensor.detach, state)) if group.is_rank_0 else None
    return _receive_(state, leaves, group, state.frozen.values())


def _receive_(
    template: TrainState, leaves: Mapping[str, Tensor] | None, group: ProcessGroup, shared: Iterable[Tensor]
) -> TrainState:
    """Returns the template with rank 0's `leaves` as its values.

    It overwrites what a step would: the params and the optimizer's state. Other tensors may be anybody's.
    The `shared` ones are large, and may lie in a user's own model. Each keeps its memory if it has the right
    bits, and otherwise lets go of it.
    """
    shared_ids, used_storages, tensors = set(map(id, shared)), set(), []
    for name, leaf in named_leaves(template).items():
        stored = None if leaves is None else leaves[name]
        is_overwritten = name.startswith(("params/", "opt_state")) and leaf.is_contiguous()
        if id(leaf) in shared_ids:
            shared_ids.remove(id(leaf))
            if not _has_same_bits(leaf, stored, group):
                shape = leaf.shape
                leaf.data = leaf.new_empty(0)
                leaf.data = _fill_(leaf.new_empty(shape), stored, group)
            tensors.append(leaf)
        elif is_overwritten and leaf.untyped_storage() not in used_storages:
            used_storages.add(leaf.untyped_storage())
            tensors.append(_fill_(leaf.detach(), stored, group))
        else:  # Memory from torch's own allocator is aligned as in the run that saved it, as kernels need.
            tensors.append(_fill_(leaf.new_empty(leaf.shape), stored, group))
    return optree.tree_unflatten(optree.tree_structure(template), tensors)  # type: ignore[arg-type,return-value]


def _fill_(target: Tensor, stored: Tensor | None, group: ProcessGroup) -> Tensor:
    """Overwrites `target` with the tensor that rank 0 has `stored`, and returns it."""
    if stored is not None:
        target.copy_(stored)
    group.broadcast_([target])
    return target


def _has_same_bits(leaf: Tensor, stored: Tensor | None, group: ProcessGroup) -> bool:
    """Returns whether every process's leaf equals rank 0's `stored`. It compares them part by part."""
    if group.maximum(int(not leaf.is_contiguous())):
        return False
    size, is_same = max(_SMALLEST_PART_BYTES, leaf.nbytes // _PARTS), True
    stored_bytes = None if stored is None else _as_bytes(stored.contiguous())
    for start in range(0, leaf.nbytes, size):
        part = _as_bytes(leaf)[start : start + size]
        stored_part = None if stored_bytes is None else stored_bytes[start : start + size]
        is_same &= torch.equal(part, _fill_(torch.empty_like(part), stored_part, group))
    return not group.maximum(int(not is_same))


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _as_stored(template: TrainState, names: list[str]) -> TrainState:
    """Returns the template with those parts of the stored layout that only steps decide.

    A frozen weight becomes a buffer once a step writes it, and a missed update gives its parameter a counter.
    """
    stored, untrained = set(names), template.buffers | template.frozen
    is_frozen = {
        name: f"frozen/{name}" in stored or (name in template.frozen and f"buffers/{name}" not in stored)
        for name in untrained
    }
    buffers = {name: tensor for name, tensor in untrained.items() if not is_frozen[name]}

    def has_counters(node: Any) -> bool:
        return isinstance(node, dict) and isinstance(node.get(MISSED), dict)

    def with_counters(accessor: optree.PyTreeAccessor, node: Any) -> Any:
        if not has_counters(node):
            return node
        prefix = "/".join(["opt_state", *(str(getattr(x, "field", x.entry)) for x in accessor), MISSED, ""])
        return node | {MISSED: {x.removeprefix(prefix): node["count"] for x in names if x.startswith(prefix)}}

    controls = template.controls
    if controls and "average" in controls:
        averaged = {name: x for name, x in untrained.items() if f"controls/average/buffers/{name}" in stored}
        controls = controls | {"average": controls["average"] | {"buffers": averaged}}
    return template.replace(
        buffers=buffers,
        frozen={name: tensor for name, tensor in untrained.items() if is_frozen[name]},
        opt_state=optree.tree_map_with_accessor(with_counters, template.opt_state, is_leaf=has_counters),
        controls=controls,
    )


def require_fit(expected: Mapping[str, Tensor], stored: Mapping[str, Tensor], source: str) -> None:
    def kind(tensor: Tensor) -> str:
        return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"

    problems = {
        "it lacks": [name for name in expected if name not in stored],
        "it also has": [name for name in stored if name not in expected],
        "these differ:": [
            f"{name} (stored {kind(stored[name])}, needed {kind(leaf)})"
            for name, leaf in expected.items()
            if name in stored and kind(stored[name]) != kind(leaf)
        ],
    }
    if any(problems.values()):
        details = "; ".join(f"{what} {some(names, 3)}" for what, names in problems.items() if names)
        raise UserError(
            f"{source} doesn't fit this configuration: {details}. Bind the same settings as it had."
        )
