"""Trains eight seeds at once, by vmap over the step: python examples/many_seeds.py

The seeds share `step` and `rng`, so the model can have no dropout. They agree with single runs to rounding.
"""

import optree
import torch
from spirals import loss_fn, network, spirals

import purestep as ps

optimizer, batch = ps.adam(0.02), spirals("train")
train_step = ps.make_train_step(network(), loss_fn, optimizer)


def first_state(seed: int) -> ps.TrainState:
    with ps.seeded(ps.key(seed)):
        return ps.init_state(network(), optimizer)


def step_and_loss(state: ps.TrainState) -> tuple[ps.TrainState, torch.Tensor]:
    state, metrics = train_step(state, batch)
    return state, metrics["loss"]


first_states = [first_state(seed) for seed in range(8)]
states = optree.tree_map(lambda *leaves: torch.stack(leaves), *first_states).replace(
    step=first_states[0].step, rng=first_states[0].rng
)
axes = optree.tree_map(lambda leaf: 0, first_states[0]).replace(step=None, rng=None)
step_all = torch.func.vmap(step_and_loss, in_dims=(axes,), out_dims=(axes, 0))

for _ in range(60):
    states, losses = step_all(states)
print("losses:", " ".join(f"{loss:.4f}" for loss in losses))
