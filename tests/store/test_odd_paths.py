"""A run or a saved state may lie in a path with any characters."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import purestep as ps
from tests.support import TOY, assert_same_run, cli


@pytest.mark.parametrize("name", ["lr[0.1]", "a\\b", "what? *#%41 é"])
def test_any_path_holds_a_run_or_a_saved_state(name, unbroken, tmp_path):
    run = tmp_path / name / name
    cli(TOY, f"--workdir={run}", "--stop_after=3")
    assert "Resuming" in cli(TOY, f"--workdir={run}").err
    assert_same_run(run, unbroken)
    cli("evaluate", run)
    state = ps.init_state(torch.nn.Linear(2, 2), ps.adam(0.1))
    ps.save(state, tmp_path / name / "saved")
    assert ps.tree_digest(ps.restore(state, tmp_path / name / "saved")) == ps.tree_digest(state)
    assert (tmp_path / name / "saved/state/manifest.ocdbt").exists()


def test_a_checkpoint_that_does_not_open_is_not_committed(tmp_path):
    with mock.patch("purestep.store.orbax_arrays._plain_path", nullcontext), pytest.raises(ps.UserError):
        ps.save(ps.init_state(torch.nn.Linear(2, 2), ps.adam(0.1)), tmp_path / "lr[0.1]/saved")
    assert not list((tmp_path / "lr[0.1]").iterdir())
