"""A reward that teaches nothing gets a warning."""

import logging
from types import SimpleNamespace

import pytest

from purestep.driver.recording.training_warnings import RewardWatch


@pytest.mark.parametrize(
    ("lines", "warning"),
    [
        ([{"no_signal": 1, "reward": 0}, {"no_signal": 0.95, "reward": 0.003}], "teach nothing"),
        ([{"no_signal": 1, "reward": 0.5}], "each group have had equal rewards"),
        ([{"no_signal": 0.2, "reward": 1e-9}], "reward has stayed at 0"),
        ([{"no_signal": 0, "reward": 1, "reward/a": 1, "reward/b": 0}], "reward/b has stayed at 0"),
        ([{"no_signal": 1, "reward": 0}, {"no_signal": 0.5, "reward": 0.1}], None),
        ([{"loss": 0}], None),
    ],
)
def test_an_idle_reward_gets_one_warning(lines, warning, monkeypatch):
    warnings = []
    monkeypatch.setattr(logging.getLogger("purestep"), "warning", warnings.append)
    watch = RewardWatch(SimpleNamespace(name="rl", batch_size=4, steps=1000), 0)
    for number, values in enumerate(lines * 8, 1):
        watch.observe(10 * number, values)
    assert [warning in text for text in warnings] == [True] * bool(warning)
