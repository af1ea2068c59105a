"""Puts stored tensors into a state that a task has built, on every process."""

from collections.abc import Mapping
from typing import Any

import optree
import torch
from torch import Tensor

from purestep.base.errors import UserError, some
from purestep.core.state import TrainState
from purestep.core.transforms import MISSED
from purestep.core.trees import named_leaves
from purestep.runtime.process_group import ProcessGroup
from purestep.store.checkpoint_format import Manifest
from purestep.store.checkpoints import Loaded


def restored_checkpoint(
    template: TrainState, loaded: Loaded | None, group: ProcessGroup
) -> tuple[TrainState, Manifest]:
    """The checkpoint that rank 0 has `loaded`, on every process, in the template's frozen memory."""
    manifest = group.from_rank_0(lambda: loaded and loaded[1])
    assert manifest is not None
    source = f"The checkpoint of step {manifest.step}"
    return restored(template, loaded and loaded[0], group, source, reuse_frozen=True), manifest


def restored(
    template: TrainState,
    leaves: Mapping[str, Tensor] | None,
    group: ProcessGroup,
    source: str,
    reuse_frozen: bool = False,
) -> TrainState:
    """A state like `template` that holds rank 0's `leaves`, on every process."""
    reusable = template.frozen if reuse_frozen else {}
    template = _as_stored(template, group.from_rank_0(lambda: list(leaves or ())))
    expected = named_leaves(template)
    if leaves is not None:
        require_fit(expected, leaves, source)
    # Memory from torch's own allocator is aligned as in the run that saved it, and kernels depend on that.
    own = [
        leaf.detach()
        if name.startswith("frozen/") and name.removeprefix("frozen/") in reusable and leaf.is_contiguous()
        else torch.empty_like(leaf, memory_format=torch.contiguous_format)
        for name, leaf in expected.items()
    ]
    if leaves is not None:
        for name, leaf in zip(expected, own, strict=True):
            leaf.copy_(leaves[name])
    group.broadcast_(own)
    return optree.tree_unflatten(optree.tree_structure(template), own)  # type: ignore[arg-type,return-value]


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
