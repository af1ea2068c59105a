"""The distribution that is sampled and trained is that of transformers' own warpers."""

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from purestep.models.linear import make_packed_linear
from purestep.models.sampling import Sampling


@pytest.mark.parametrize("spread", [0.5, 5.0])  # With the first, a nucleus has over 256 tokens.
@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1.0), (20, 1.0), (None, 0.8), (20, 0.8), (5000, 0.01)])
def test_the_distribution_is_that_of_transformers(top_k, top_p, spread):
    logits = spread * torch.randn(6, 1000)
    expected = TemperatureLogitsWarper(0.7)(None, logits)
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 1000)(None, expected)).softmax(-1)
    torch.testing.assert_close(Sampling(0.7, top_k, top_p).adjust(logits).softmax(-1), expected)


@pytest.mark.parametrize("rows", [1, 10, 13])
def test_a_packed_weight_takes_any_number_of_rows(rows):
    layer, inputs = torch.nn.Linear(300, 400).requires_grad_(False), torch.randn(1, rows, 300)
    torch.testing.assert_close(make_packed_linear(layer.weight, layer.bias, 10)(inputs), layer(inputs))
