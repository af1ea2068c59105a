"""A fork goes on from its origin's optimizer state and place in the data."""

from collections import Counter

import numpy as np
import pytest
import torch

import purestep as ps
from purestep.testing import assert_trees_equal
from tests.commands import log_lines
from tests.fitting.points import SORTED_BY_CLASS, examples_of, fit, network


def test_a_fork_keeps_the_optimizers_state_and_the_place_in_the_data(run, tmp_path):
    whole, order = fit(run, checkpoint_every=4), [index for batch in examples_of(run) for index in batch]
    origin = {"fork_from": run, "fork_step": 4}
    model = network()
    torch.manual_seed(7)  # A fork has its origin's seed.
    assert_trees_equal(fit(tmp_path / "same", model, **origin), whole)

    start = fit(tmp_path / "other", optimizer=ps.adamw(0.001), batch_size=9, stop_after=0, **origin)
    assert_trees_equal(start.opt_state, ps.restore(whole, run / "checkpoints/fit/4").opt_state)
    fit(tmp_path / "other", optimizer=ps.adamw(0.001), batch_size=9, stop_after=5, **origin)
    assert [index for batch in examples_of(tmp_path / "other") for index in batch] == order[24:69]
    assert log_lines(run)[-1]["lr"] == 0.05
    with pytest.raises(ps.UserError, match=r"no checkpoint .* at step 5. It has: 0, 4, 8, 12"):
        fit(tmp_path / "none", fork_from=run, fork_step=5)


def test_a_forks_epochs_go_on_from_its_place_in_the_data(run, tmp_path):
    fit(run, steps="2 epochs")
    fit(tmp_path / "fork", fork_from=run, steps="5 epochs", batch_size=20)
    assert Counter(np.ravel(examples_of(tmp_path / "fork"))) == dict.fromkeys(range(60), 3)


def test_a_fork_may_add_clipping_and_its_new_rate_counts_as_given(run, tmp_path):
    options = {"validation": SORTED_BY_CLASS, "eval_every": 3, "plateau": ps.Plateau(0.5, 0, threshold=0.9)}
    state = fit(run, **options)
    options |= {"fork_from": run, "steps": 13}
    for rate, expected in ((0.05, 0.05 / 8), (0.02, 0.02)):
        optimizer, fork = ps.chain([ps.clip_by_norm(1.0), ps.adamw(rate)]), tmp_path / str(rate)
        assert_trees_equal(
            fit(fork, optimizer=optimizer, stop_after=0, **options).opt_state[1], state.opt_state
        )
        fit(fork, optimizer=optimizer, **options)
        assert log_lines(fork)[-1]["lr"] == expected
