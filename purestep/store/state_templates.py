"""Puts stored tensors into a state that a task has built as their template, on every process."""

from collections.abc import Iterable, Mapping
from typing import Any

import optree
import torch
from torch import Tensor

from purestep.core.fsdp.owners import choose_owners, fill_from_owners_
from purestep.core.fsdp.pieces import is_split
from purestep.core.lazy_tensors import materialize
from purestep.core.state import TrainState
from purestep.core.transforms import MISSED
from purestep.core.trees import map_tensors, named_leaves
from purestep.runtime.process_group import ProcessGroup
from purestep.utils.errors import UserError, join_some

# A large tensor is compared in so many parts, so that the device needs no room for a second copy.
_PARTS = 16
_SMALLEST_PART_BYTES = 1 << 16


def restore_into_(
    template: TrainState, leaves: Mapping[str, Tensor] | None, group: ProcessGroup, origin: str
) -> TrainState:
    """Returns a state like `template` that holds rank 0's `leaves`, on every process.

    It takes the template's memory, since a device may have no room for a second state.

    Args:
        template: a state of the right structure, on the right device. It mustn't be used afterwards.
        leaves: on rank 0, the stored tensors by name. None on the other processes, unless the template has
            split tensors. Then each process reads some of the leaves, which should be lazy.
        group: the processes.
        origin: what an error calls the leaves, such as "The checkpoint of step 3".
    """
    untrained = template.buffers | template.frozen
    template = _match_stored_layout(template, group.from_rank_0(lambda: list(leaves or ())))
    if leaves is not None:
        require_fit(named_leaves(template), leaves, origin)
        # A fork may take a leaf from its own template.
        targets = {
            name: leaf
            for name, leaf in named_leaves(template).items()
            if is_split(leaf) and leaves[name] is not leaf
        }
        fill_from_owners_(targets, leaves, choose_owners(targets))
    return _receive_(template, leaves if group.is_rank_0 else None, group, untrained.values())


def take_from_rank_0(state: TrainState, group: ProcessGroup) -> TrainState:
    """Returns rank 0's `state` on every process of the `group`, in the memory of that process's state."""
    if group.size == 1:
        return state
    leaves = named_leaves(map_tensors(Tensor.detach, state)) if group.is_rank_0 else None
    return _receive_(state, leaves, group, state.frozen.values())


def _receive_(
    template: TrainState, leaves: Mapping[str, Tensor] | None, group: ProcessGroup, shared: Iterable[Tensor]
) -> TrainState:
    """Returns the template with rank 0's `leaves` as its values. Its split tensors stay as they are.

    It overwrites what a step would: the params and the optimizer's state. Other tensors may be anybody's.
    The `shared` ones are large, and may lie in a user's own model. Each keeps its memory if it has the right
    bits, and otherwise lets go of it.
    """
    shared_ids = set(map(id, shared))
    used_storages = set()
    tensors = []
    for name, leaf in named_leaves(template).items():
        if is_split(leaf):
            tensors.append(leaf)
            continue
        stored = None if leaves is None else materialize(leaves[name])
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
    """Returns whether every process's leaf equals rank 0's `stored`. It compares them part by part.

    A leaf that isn't contiguous counts as different, since its bytes can't be viewed without a copy.
    """
    if _holds_anywhere(not leaf.is_contiguous(), group):
        return False
    size = max(_SMALLEST_PART_BYTES, leaf.nbytes // _PARTS)
    is_same = True
    stored_bytes = None if stored is None else _as_bytes(stored.contiguous())
    for start in range(0, leaf.nbytes, size):
        part = _as_bytes(leaf)[start : start + size]
        stored_part = None if stored_bytes is None else stored_bytes[start : start + size]
        is_same &= torch.equal(part, _fill_(torch.empty_like(part), stored_part, group))
    return not _holds_anywhere(not is_same, group)


def _holds_anywhere(condition: bool, group: ProcessGroup) -> bool:
    return bool(group.maximum(int(condition)))


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _match_stored_layout(template: TrainState, names: list[str]) -> TrainState:
    """Returns the template with those parts of the stored layout that only steps decide.

    A frozen weight becomes a buffer once a step writes it, and a missed update gives its parameter a counter.
    """
    stored = set(names)
    untrained = template.buffers | template.frozen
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
        path = [str(getattr(level, "field", level.entry)) for level in accessor]
        prefix = "/".join(["opt_state", *path, MISSED, ""])
        counters = {name.removeprefix(prefix): node["count"] for name in names if name.startswith(prefix)}
        return node | {MISSED: counters}

    controls = template.controls
    if controls and "average" in controls:
        averaged = {
            name: tensor for name, tensor in untrained.items() if f"controls/average/buffers/{name}" in stored
        }
        controls = controls | {"average": controls["average"] | {"buffers": averaged}}
    return template.replace(
        buffers=buffers,
        frozen={name: tensor for name, tensor in untrained.items() if is_frozen[name]},
        opt_state=optree.tree_map_with_accessor(with_counters, template.opt_state, is_leaf=has_counters),
        controls=controls,
    )


def require_fit(expected: Mapping[str, Tensor], stored: Mapping[str, Tensor], origin: str) -> None:
    """Raises unless the `stored` tensors have the names, dtypes and shapes of the `expected` ones.

    The message calls the stored tensors by their `origin`, such as "The checkpoint of step 3".
    """

    def describe(tensor: Tensor) -> str:
        return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"

    problems = {
        "it lacks": [name for name in expected if name not in stored],
        "it also has": [name for name in stored if name not in expected],
        "these differ:": [
            f"{name} (stored {describe(stored[name])}, needed {describe(leaf)})"
            for name, leaf in expected.items()
            if name in stored and describe(stored[name]) != describe(leaf)
        ],
    }
    if any(problems.values()):
        details = "; ".join(f"{what} {join_some(names, 3)}" for what, names in problems.items() if names)
        raise UserError(
            f"{origin} doesn't fit this configuration: {details}. Bind the same settings as it had."
        )
