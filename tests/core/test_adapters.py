"""LoRA on layers that their parent doesn't simply call."""

import copy

import pytest
import torch
from torch import nn

import purestep as ps
from purestep.models.contrastive import MlpCritic, compare


def adapted_and_merged(model, patterns):
    """The oracle is a plain copy with W + 2 BA in each adapted layer."""
    merged = copy.deepcopy(model)
    ps.Lora(patterns, rank=2, alpha=4).add_to(model)
    with torch.no_grad():
        for name, layer in model.named_modules():
            if hasattr(layer, "lora_B"):
                up, down = layer.lora_B.default.weight.normal_(), layer.lora_A.default.weight
                merged.get_submodule(name).weight += 2 * up @ down
    return model, merged


@pytest.mark.parametrize("padded", [False, True])
def test_torchs_fused_encoder_does_not_pass_over_the_adapter(padded):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    models = adapted_and_merged(encoder, ["*linear1", "*linear2"])
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False] * 3, [False, False, True]])
    with torch.no_grad():
        outputs = [model.eval()(x, src_key_padding_mask=padding if padded else None) for model in models]
    torch.testing.assert_close(*(output[~padding] for output in outputs))


def test_the_mlp_critic_reads_its_weights_with_the_adapter():
    critics, left, right = adapted_and_merged(MlpCritic(4, 4, 8), ["*"]), *torch.randn(2, 5, 8)
    ours, theirs = (compare(left, right, critic.tail()) for critic in critics)
    torch.testing.assert_close(ours, theirs)
    assert torch.autograd.grad(ours.sum(), critics[0].hidden.lora_B.default.weight)[0].any()
