"""The checksum of a state in a step's fingerprint."""

import pytest
import torch

from purestep import adam, init_state
from purestep.store import fingerprints
from purestep.store.fingerprints import state_checksum, states_differ


@pytest.mark.parametrize("index", [0, 40_000, -1])
def test_one_bit_changes_a_states_checksum_on_a_cpu_and_by_the_gpus_method(index):
    state = init_state(torch.nn.Linear(301, 299), adam(0.1))
    weight = state.params["weight"].clone()
    weight.view(-1).view(torch.int32)[index] ^= 1
    other = state.replace(params=state.params | {"weight": weight})
    transposed = state.replace(params=state.params | {"weight": state.params["weight"].T.contiguous().T})
    assert states_differ(state_checksum(state), state_checksum(other))
    assert state_checksum(state) == state_checksum(transposed)
    assert states_differ(*({"params": fingerprints._norms(x.params)} for x in (state, other)))
