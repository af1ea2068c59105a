"""Makes one step of the turns that the critic and the generator take."""

from typing import Any

import optree
import torch

from purestep.core.gating import assign_if_
from purestep.core.shards import pairwise_sum
from purestep.core.state import TrainState
from purestep.core.step import Metrics
from purestep.core.trees import clone


def copied(state: TrainState) -> TrainState:
    """With a copy of all that an update overwrites."""
    return state.replace(params=clone(state.params), opt_state=clone(state.opt_state))


def all_or_nothing(
    old: TrainState, new: TrainState, critics: list[Any], generators: Any
) -> tuple[TrainState, Metrics]:
    """If any update wasn't finite, none counts. The critic's metrics are means over its updates."""
    skipped = torch.stack([metrics["skipped"] for metrics in (*critics, generators)]).any()
    trees: Any = [(state.params, state.buffers, state.opt_state) for state in (new, old)]
    assign_if_(skipped, *map(optree.tree_leaves, trees))
    names = [name for name in critics[0] if name.startswith("loss_")]
    means = pairwise_sum({name: metrics[name] for name in names} for metrics in critics)
    norms = {"critic_grad_norm": torch.stack([metrics["grad_norm"] for metrics in critics]).mean()}
    metrics = {**critics[-1], **generators, **means, **norms, "skipped": skipped}
    metrics["loss"] = torch.stack([each["loss"] for each in critics]).mean()
    return new.replace(step=old.step + 1), metrics
