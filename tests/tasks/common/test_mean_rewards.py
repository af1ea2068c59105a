import pytest

from purestep.tasks.common.reward_scores import fill_in_rewards


@pytest.mark.parametrize(("values", "weight"), [([1.0, 0.2], 1), ([-1.0, -1.0], 1), ([0.2, 0.2], -1)])
def test_no_checkpoint_gains_by_a_reward_of_none(values, weight):
    def mean(values):
        results = [{"rewards": {"a": x, "b": 1.0}} for x in values]
        return sum(fill_in_rewards(results, {"a": weight, "b": 1})["reward"]) / len(values)

    assert mean([values[0], None]) <= mean(values) == pytest.approx(1 + weight * sum(values) / 2)
