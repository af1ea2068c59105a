"""An ordinary PyTorch loop, as the oracle for a step and for `fit`."""

import copy

import torch
from torch.utils.data import default_collate

import purestep as ps
from purestep.core.keys import seed_all_generators
from purestep.core.snapshots import restore_afterwards
from purestep.core.trees import map_tensors


def train_plainly(model, loss_fn, make_optimizer, batches, rng=None):
    """Trains `model` itself. With the `rng` of a state, each step draws the numbers of purestep's."""
    optimizer = make_optimizer([param for param in model.parameters() if param.requires_grad])
    for step, batch in enumerate(batches):
        with seed_all_generators(ps.fold_in(ps.key(0) if rng is None else rng, step, 0)):
            optimizer.zero_grad()
            loss_fn(model, copy.deepcopy(batch)).backward()
        optimizer.step()
    return model


def weights_of(model):
    return {name: tensor.detach() for name, tensor in (*model.named_parameters(), *model.named_buffers())}


def in_order(rows, batch_size, steps, collate_fn=default_collate):
    """The batches of `fit` with `shuffle=False`."""
    starts = range(0, steps * batch_size, batch_size)
    return [collate_fn([rows[(start + row) % len(rows)] for row in range(batch_size)]) for start in starts]


def train_by_steps(model, loss_fn, optimizer, batches, device="cpu", **options):
    """Trains on the `device`, and returns the state on the host. The model stays there."""
    if device != "cpu":
        batches = map_tensors(lambda x: x.to(device), list(batches))
        with restore_afterwards(model):
            state = train_by_steps(model.to(device), loss_fn, optimizer, batches, **options)
        return map_tensors(torch.Tensor.cpu, state)
    step, state = ps.make_train_step(model, loss_fn, optimizer, **options), ps.init_state(model, optimizer)
    for batch in batches:
        state, _ = step(state, batch)
    return state


def plain_sgd(params):
    return torch.optim.SGD(params, 0.1, momentum=0.5, weight_decay=0.01)


SGD = ps.sgd(0.1, 0.5, weight_decay=0.01)
