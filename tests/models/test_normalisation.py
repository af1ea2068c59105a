"""A backbone's network gets the pixels that its own library would give it."""

import json
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torchvision import models

from purestep import UserError
from purestep.models.backbones import HuggingFace, ImageEncoder, SmallCnn, Torchvision
from tests import shrunken
from tests.commands import bind
from tests.support import cli

PIXELS = torch.randint(256, (2, 8, 8, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
STATISTICS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.2613, 0.2757]}


def network_inputs(backbone):
    """[B, 3, S, S]"""
    description = json.loads(json.dumps(backbone.describe()))
    encoder = ImageEncoder(nn.Identity(), lambda net, images: images, description, None)
    return encoder(PIXELS).transpose(1, 2).unflatten(2, (8, 8))


@pytest.mark.parametrize("name", ["resnet50", "efficientnet_v2_l", "vit_b_16", "googlenet", "inception_v3"])
def test_torchvision_normalises_like_the_weights_transforms(name):
    transforms = models.get_model_weights(name).DEFAULT.transforms(crop_size=8, resize_size=8)
    expected = transforms(PIXELS.permute(0, 3, 1, 2))
    if kind := {"googlenet": models.GoogLeNet, "inception_v3": models.Inception3}.get(name):
        expected = kind._transform_input(mock.Mock(transform_input=True), expected)
    torch.testing.assert_close(network_inputs(Torchvision(name)), expected)


def save_backbone(folder, processor):
    transformers.ViTConfig().save_pretrained(folder)
    processor.save_pretrained(folder)
    return HuggingFace(str(folder))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {}),
        ("ViT", {"image_mean": 0.25, "image_std": 2.0}),
        ("CLIP", {"do_normalize": False}),
        ("ViT", STATISTICS | {"rescale_factor": 1 / 127.5}),
        ("ViT", {"do_rescale": False, "image_mean": [123.7, 116.3, 103.5], "image_std": [58.4, 57.1, 57.4]}),
        ("ViT", {"do_rescale": False, "do_normalize": False}),
        ("EfficientNet", STATISTICS),
        ("EfficientNet", STATISTICS | {"include_top": False}),
        ("EfficientNet", STATISTICS | {"do_normalize": False}),
        ("EfficientNet", STATISTICS | {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("ConvNext", {}),
        ("MobileViT", {}),
    ],
)
def test_hugging_face_normalises_like_the_processor(kind, settings, tmp_path):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    expected = processor(list(PIXELS.numpy()), do_resize=False, do_center_crop=False, return_tensors="pt")
    torch.testing.assert_close(
        network_inputs(save_backbone(tmp_path, processor)), expected["pixel_values"].float()
    )


def test_stated_statistics_keep_every_digit(tmp_path):
    description = save_backbone(tmp_path, transformers.CLIPImageProcessor(**STATISTICS)).describe()
    assert [description["mean"], description["std"]] == list(STATISTICS.values())


def test_a_processor_that_gives_no_image_is_refused(tmp_path):
    with pytest.raises(UserError, match="Siglip2ImageProcessor doesn't give pixels"):
        save_backbone(tmp_path, transformers.Siglip2ImageProcessor()).describe()


def test_a_run_keeps_the_description_that_it_started_with(tmp_path):
    run, first = tmp_path / "run", {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6]}
    with mock.patch.object(SmallCnn, "describe", return_value=first):
        cli(*shrunken.arguments("finetune", tmp_path), f"--workdir={run}", "--stop_after=0")
    cli("export", run, tmp_path / "out", "--step=0")
    assert first.items() <= json.loads((tmp_path / "out/preprocessing.json").read_text()).items()
    for source in (run, tmp_path / "out"):  # It also goes along with the backbone's weights.
        flags = [*shrunken.arguments("finetune", tmp_path), *bind(f"Vision.weights='{source}'")]
        cli(*flags, f"--workdir={source}_again", "--stop_after=0")
        assert json.loads((tmp_path / f"{source.name}_again/assets/backbone.json").read_text()) == first
