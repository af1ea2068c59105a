"""Each estimator's gradient is that of the equation in its docstring, written out with loops."""

import statistics

import pytest
import torch

from purestep.tasks.common.estimators import ESTIMATORS, EstimatorInputs

MAX_LENGTH = 4
REWARDS = [[1.0, 0.25, 3.0], [0.0, 2.0, 0.5]]
LENGTHS = [[1, 4, 2], [3, 3, 1]]


def token_weight(estimator, rewards, index, length):
    """Returns the loss's derivative by the negative log-likelihood of one token of the text at `index`."""
    text_count = sum(map(len, LENGTHS))
    token_count = sum(map(sum, LENGTHS))
    over_others = rewards[index] - statistics.mean(rewards[:index] + rewards[index + 1 :])
    over_mean = rewards[index] - statistics.mean(rewards)
    standardized = over_mean / (statistics.stdev(rewards) + 1e-4)
    return {
        "scst": over_others / token_count,
        "rloo": over_others / text_count,
        "grpo": standardized / length / text_count,
        "gspo": standardized / length / text_count,
        "dr_grpo": over_mean / (text_count * MAX_LENGTH),
        "dapo": standardized / token_count,
    }[estimator]


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_the_gradient_follows_the_equation(estimator):
    scored = torch.arange(MAX_LENGTH) < torch.tensor(LENGTHS)[..., None]
    nll = torch.rand(scored.shape, requires_grad=True)
    inputs = EstimatorInputs(nll * scored, scored, torch.tensor(REWARDS), None, MAX_LENGTH)
    (gradient,) = torch.autograd.grad(ESTIMATORS[estimator](inputs).loss.value(), nll)

    expected = torch.zeros(scored.shape)
    for prompt, (rewards, lengths) in enumerate(zip(REWARDS, LENGTHS, strict=True)):
        for index, length in enumerate(lengths):
            expected[prompt, index, :length] = token_weight(estimator, rewards, index, length)
    torch.testing.assert_close(gradient, expected)
