import pytest
import torch

import purestep as ps
from purestep.models.backbones import SmallCnn, Timm, Torchvision


def build(backbone, size=64):
    return backbone.build(backbone.describe(), size)


@pytest.mark.parametrize(
    ("backbone", "shape"),
    [
        (SmallCnn(), (64, 96)),
        (Torchvision("resnet18"), (4, 512)),
        (Torchvision("mobilenet_v3_small", grid=1), (1, 576)),
        (Timm("resnet10t"), (4, 512)),
        (Timm("vit_tiny_patch16_224", grid=2), (5, 192)),
    ],
)
def test_a_backbone_gives_regions_and_trains_in_a_pure_step(backbone, shape):
    encoder, pixels = build(backbone), torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)
    assert encoder(pixels).shape[1:] == shape
    step = ps.make_train_step(encoder, lambda model, x: ps.Mean(model(x).square().sum(), 2), ps.sgd(0.1, 0.9))
    assert step(ps.init_state(encoder, ps.sgd(0.1, 0.9)), pixels)[1]["grad_norm"] > 0


def test_features_equal_torchvisions_own():
    from torchvision import models, transforms

    encoder, pixels = (
        build(Torchvision("resnet18", grid=1)).eval(),
        torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8),
    )
    plain = models.resnet18().eval()
    plain.fc = torch.nn.Identity()
    plain.load_state_dict(encoder.net.state_dict())
    normalised = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])(
        pixels.permute(0, 3, 1, 2) / 255
    )
    torch.testing.assert_close(encoder(pixels)[:, 0], plain(normalised))


@pytest.mark.parametrize("backbone", [Torchvision("resnet_18"), Timm("resnet_18")])
def test_an_unknown_name_gets_a_suggestion(backbone):
    with pytest.raises(ps.UserError, match="Did you mean resnet18"):
        build(backbone)
