"""A whole step runs under `torch.func.vmap`."""

import optree
import pytest
import torch

import purestep as ps
from tests.core.small_models import batch, loss_fn, network


@pytest.mark.parametrize(
    "optimizer",
    [
        ps.chain([ps.clip_by_norm(0.5), ps.sgd(0.1, 0.9, weight_decay=0.1, nesterov=True), ps.lookahead(2)]),
        ps.chain([ps.clip_by_value(0.1), ps.sgd(0.1, momentum=0)]),
        *(make(0.01, eps=1e-3, weight_decay=0.1) for make in (ps.adam, ps.adamw, ps.adamax, ps.rmsprop)),
    ],
)
def test_vmap_over_the_step_trains_like_separate_runs(optimizer):
    train_step = ps.make_train_step(network(), loss_fn, optimizer, shards=2, skip_nonfinite=True)
    first = ps.init_state(network(), optimizer)
    separate_states = [
        first.replace(params={name: x * scale for name, x in first.params.items()})
        for scale in (1, 0.5, torch.nan)
    ]

    def stack_states(states):
        return optree.tree_map(lambda *x: torch.stack(x), *states).replace(step=states[0].step, rng=first.rng)

    axes, states = (
        optree.tree_map(lambda leaf: 0, first).replace(step=None, rng=None),
        stack_states(separate_states),
    )
    for step in range(3):
        states = torch.func.vmap(lambda state, x: train_step(state, x)[0], (axes, None), axes)(
            states, batch(step)
        )
        separate_states = [train_step(state, batch(step))[0] for state in separate_states]
    torch.testing.assert_close(
        *(optree.tree_leaves(x) for x in (states, stack_states(separate_states))), equal_nan=True
    )
