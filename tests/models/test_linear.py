import pytest
import torch
import torch.nn.functional as F

from purestep.models.linear import _HAS_ONEDNN, DecodingLinear, linear


@pytest.mark.skipif(not _HAS_ONEDNN, reason="this torch has no oneDNN")
@pytest.mark.parametrize("rows", [(130,), (5, 26)])
def test_values_and_gradients_equal_torchs(rows, monkeypatch):
    monkeypatch.setattr("purestep.models.linear._PREFERS_ONEDNN", True)
    torch.manual_seed(0)
    x, weights, bias = torch.randn(*rows, 256), torch.randn(600, 256) / 16, torch.randn(600)

    def results(product):
        def value(x, weights, bias):
            return product(x, weights[300:], bias[300:]).sin().mean()

        def gradient_norm(*arguments):
            return torch.func.grad(value)(*arguments).norm()

        first, second = (
            torch.func.grad(function, (0, 1, 2))(x, weights, bias) for function in (value, gradient_norm)
        )
        return product(x, weights, bias), [grad / grad.std() for grad in (*first, *second)]

    torch.testing.assert_close(results(linear), results(F.linear), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rows", [(1,), (1, 10), (2, 5), (100,)])
@pytest.mark.parametrize("bias", [True, False])
def test_a_decoding_layer_equals_torchs(rows, bias):
    torch.manual_seed(0)
    layer, x = DecodingLinear(256, 600, bias), torch.randn(256, *rows).movedim(0, -1)
    expected = F.linear(x, layer.weight, layer.bias)
    with torch.no_grad():
        torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(layer(x), expected)
    assert torch.equal(layer(x), linear(x, layer.weight, layer.bias)) and layer(x).requires_grad
