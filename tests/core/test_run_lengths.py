"""Lengths in epochs and examples become steps."""

import pytest

import purestep as ps
from purestep.core.run_lengths import Steps, is_due, to_steps


def test_lengths_in_epochs_and_examples():
    total = Steps.of("2.5 epochs", batch_size=8, epoch=100)
    assert (total, to_steps("1 epoch", total), to_steps("40 examples", total)) == (32, 13, 5)
    assert [step for step in range(1, 33) if is_due(step, "1 epoch", total)] == [13, 25, 32]
    assert [step for step in range(1, 33) if is_due(step, ["1 epoch", "120 examples"], total)] == [
        13,
        15,
        25,
        30,
        32,
    ]
    assert Steps.of("9 epochs", 8, 100, cap=20) == 20
    assert ps.constant(warmup="40 examples")(1, total) == 0.2
    with pytest.raises(ps.UserError, match="number of training examples"):
        Steps.of("1 epoch", 8, None)
