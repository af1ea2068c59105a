"""Image encoders from torchvision, timm and Hugging Face, and a small CNN, behind one interface.

Shapes: B images, S image size, R regions, D feature width.
"""

import math
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from purestep.models.linear import Linear
from purestep.models.published_weights import fetching, load_published
from purestep.models.resizing import DeterministicBicubic
from purestep.utils.errors import UserError, did_you_mean, require

_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}

# The JSON that rebuilds a backbone without a network: "mean" and "std" of red, green and blue from 0 to 1,
# "bgr" if the network takes the channels in reverse, and what its library needs.
Description = dict[str, Any]
# Normalised pixels [B, 3, S, S] to a map [B, D, h, w], or to tokens [B, R, D] that end with a square grid.
Extract = Callable[[Any, Tensor], Tensor]


class ImageEncoder(nn.Module):
    """Pixels, uint8 [B, S, S, 3], to features [B, R, D]: any class tokens, then the grid row by row."""

    def __init__(self, net: nn.Module, extract: Extract, description: Description, grid: int | None) -> None:
        super().__init__()
        self.net, self._extract, self._grid = net, extract, grid
        for module in net.modules():
            if type(module) is nn.Linear:  # The same parameters and function, faster on a CPU.
                module.__class__ = Linear
        self._shift_and_scale = [
            (-mean / std, 1 / (255 * std))
            for mean, std in zip(description["mean"], description["std"], strict=True)
        ]
        self._is_bgr = description.get("bgr", False)

    def forward(self, pixels: Tensor) -> Tensor:
        channels = [
            channel * scale + shift
            for channel, (shift, scale) in zip(pixels.unbind(3), self._shift_and_scale, strict=True)
        ]
        if self._is_bgr:
            channels.reverse()
        # The permutation leaves the pixels channels-last, the layout in which convolutions are fastest.
        features = self._extract(self.net, torch.stack(channels, 3).permute(0, 3, 1, 2))
        tokens = features.flatten(2).transpose(1, 2) if features.ndim == 4 else features
        return tokens if self._grid is None else _pool(tokens, self._grid)

    def feature_width(self, image_size: int) -> int:
        was_training = self.training
        with torch.no_grad():
            width = self.eval()(torch.zeros(1, image_size, image_size, 3, dtype=torch.uint8)).shape[2]
        self.train(was_training)
        return width


def image_features(backbone: ImageEncoder | None, batch: dict[str, Tensor], prefix: str = "") -> Tensor:
    """The batch's `features` [B, R, D], or those of its `pixels`."""
    if backbone is None or f"{prefix}features" in batch:
        return batch[f"{prefix}features"]
    return backbone(batch[f"{prefix}pixels"])


def _pool(tokens: Tensor, grid: int) -> Tensor:
    """Adaptive average pooling, as a product: its own backward pass isn't deterministic on CUDA."""
    side = math.isqrt(tokens.shape[1])
    along_one_axis = F.adaptive_avg_pool1d(torch.eye(side, device=tokens.device), grid).T.contiguous()
    leading = tokens.shape[1] - side * side
    pooled = torch.kron(along_one_axis, along_one_axis).to(tokens.dtype) @ tokens[:, leading:]
    return torch.cat([tokens[:, :leading], pooled], 1)


class Backbone(ABC):
    """A choice of image encoder. `grid` pools its output to that many cells a side."""

    pretrained: bool
    grid: int | None

    def describe(self) -> Description:
        return dict(_IMAGENET)

    @abstractmethod
    def network(self, description: Description, image_size: int, download: bool) -> tuple[nn.Module, Extract]:
        """The network, with its published weights if `download`, and how to get features from it."""

    def build(self, description: Description, image_size: int, download: bool = False) -> ImageEncoder:
        return ImageEncoder(*self.network(description, image_size, download), description, self.grid).train()


@dataclass(frozen=True)
class SmallCnn(Backbone):
    """Stride-2 convolutions with BatchNorm, then a learned position for each cell of the grid."""

    widths: Sequence[int] = (24, 48, 96)
    grid: int | None = None
    pretrained = False

    def network(self, description: Description, image_size: int, download: bool) -> tuple[nn.Module, Extract]:
        layers: list[nn.Module] = []
        shapes = [(before, after, 2) for before, after in zip([3, *self.widths], self.widths, strict=False)]
        for before, after, stride in [*shapes, (self.widths[-1], self.widths[-1], 1)]:
            layers += [nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
        side = math.ceil(image_size / 2 ** len(self.widths))
        return nn.Sequential(*layers, _Positions(self.widths[-1], side)), _call


class _Positions(nn.Module):
    def __init__(self, width: int, side: int) -> None:
        super().__init__()
        self.rows = nn.Parameter(torch.randn(width, side, 1) * 0.3)
        self.columns = nn.Parameter(torch.randn(width, 1, side) * 0.3)

    def forward(self, features: Tensor) -> Tensor:
        return features + (self.rows + self.columns)


@dataclass(frozen=True)
class Torchvision(Backbone):
    """A torchvision classifier without its pooling and head, such as "resnet50" or "vit_b_16"."""

    name: str = "resnet50"
    pretrained: bool = False
    grid: int | None = None

    def describe(self) -> Description:
        models = self._library()
        # After the transforms, their forward() moves the inputs to [-1, 1]. The trunk leaves that step out.
        if self.name in ("googlenet", "inception_v3"):
            return {"mean": [0.5] * 3, "std": [0.5] * 3}
        transforms = models.get_model_weights(self.name).DEFAULT.transforms()
        return {"mean": list(transforms.mean), "std": list(transforms.std)}

    def _library(self) -> Any:
        """`torchvision.models`, which must have this classifier."""
        from torchvision import models

        known = models.list_models(models)
        require(
            self.name in known, f"torchvision has no model {self.name!r}.{did_you_mean(self.name, known)}"
        )
        return models

    def network(self, description: Description, image_size: int, download: bool) -> tuple[nn.Module, Extract]:
        models = self._library()
        options: dict[str, Any] = {}
        if self.name.startswith(("resnet", "resnext", "wide_resnet")):
            options["zero_init_residual"] = True
        elif self.name.startswith("vit_"):
            options["image_size"] = image_size
        elif self.name in ("googlenet", "inception_v3"):
            options["init_weights"] = False
        with fetching(self.name):
            model = models.get_model(self.name, weights="DEFAULT" if download else None, **options)
        if isinstance(model, models.VisionTransformer):
            del model.heads
            return model, _torchvision_vit
        trunk = nn.Sequential(OrderedDict(_trunk(model)))
        if isinstance(model, models.DenseNet):  # Its forward() applies this ReLU as a function.
            trunk.add_module("relu", nn.ReLU())
        return trunk, _call


def _trunk(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in model.named_children():
        if name in ("avgpool", "classifier", "fc"):
            return
        if not name.lower().startswith("aux"):
            yield name, nn.Sequential(*child) if isinstance(child, nn.ModuleList) else child


def _torchvision_vit(net: Any, images: Tensor) -> Tensor:
    patches = net.conv_proj(images).flatten(2).transpose(1, 2)
    return net.encoder(torch.cat([net.class_token.expand(len(images), -1, -1), patches], 1))


@dataclass(frozen=True)
class Timm(Backbone):
    """A timm model, such as "resnet18.a1_in1k"."""

    name: str
    pretrained: bool = False
    grid: int | None = None

    def describe(self) -> Description:
        import timm

        name = self.name.removeprefix("timm/")
        require(timm.is_model(name), f"timm has no model {name!r}.{did_you_mean(name, timm.list_models())}")
        with fetching(name):
            config = timm.get_pretrained_cfg(name)
        if config is None:
            return super().describe() | {"fixed_size": False}
        return {"mean": list(config.mean), "std": list(config.std), "fixed_size": config.fixed_input_size}

    def network(self, description: Description, image_size: int, download: bool) -> tuple[nn.Module, Extract]:
        import timm

        options = {"img_size": image_size} if description["fixed_size"] else {}
        with fetching(self.name):
            name = self.name.removeprefix("timm/")
            return timm.create_model(name, pretrained=download, num_classes=0, **options), _timm_features


def _timm_features(net: Any, images: Tensor) -> Tensor:
    features = net.forward_features(images)
    return features.permute(0, 3, 1, 2) if getattr(net, "output_fmt", None) == "NHWC" else features


@dataclass(frozen=True)
class HuggingFace(Backbone):
    """A Hugging Face vision encoder, by name or folder. Of a model like CLIP, the vision half is used."""

    name: str = "facebook/dinov2-small"
    pretrained: bool = True
    grid: int | None = None

    def describe(self) -> Description:
        from transformers import AutoConfig, AutoImageProcessor

        with fetching(self.name):
            config = AutoConfig.from_pretrained(self.name)
            processor = AutoImageProcessor.from_pretrained(self.name, trust_remote_code=False)
        return _normalisation(processor, self.name) | {
            "config": getattr(config, "vision_config", config).to_dict()
        }

    def network(self, description: Description, image_size: int, download: bool) -> tuple[nn.Module, Extract]:
        from transformers import AutoConfig, AutoModel

        config = AutoConfig.for_model(**description["config"])
        if download:
            remedy = "Load its file with Vision.weights=@Weights(), and Weights.rename or Weights.exclude."
            model = load_published(AutoModel, self.name, remedy, config=config)
        else:
            with fetching(self.name):
                model = AutoModel.from_config(config, dtype=torch.float32)
        require(model.main_input_name == "pixel_values", f"{self.name} is not a vision encoder.")
        return model, _last_hidden_state


def _normalisation(processor: Any, model: str) -> Description:
    """What an image processor does to a colour, measured on images of one colour each.

    Its `image_mean` and `image_std` don't tell: `do_normalize`, the rescale settings and those of single
    classes, such as EfficientNet's `include_top`, have a say too.
    """
    colours = np.array([[0, 0, 0], [255, 255, 255], [255, 102, 0]], np.uint8)
    images = [Image.new("RGB", (224, 224), tuple(colour)) for colour in colours.tolist()]
    with fetching(model):
        pixels = processor(images, return_tensors="pt").get("pixel_values", torch.empty(0))
    refusal = f"{model} can't be a backbone, so choose another: its {type(processor).__name__}"
    require(
        pixels.ndim == 4 and pixels.shape[:2] == (3, 3),
        f"{refusal} doesn't give pixels as [images, 3, height, width].",
    )
    centres = pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2].double().numpy()
    for (black, white, orange), order in ((centres, {}), (centres[:, ::-1], {"bgr": True})):
        if np.allclose((orange - black) / (white - black), colours[2] / 255, atol=1e-4):
            found = {"mean": black / (black - white), "std": 1 / (white - black)}
            for name, values in found.items():
                stated = np.array(getattr(processor, f"image_{name}", None))
                if stated.shape == (3,) and np.allclose(values, stated, rtol=1e-6, atol=0):
                    found[name] = stated  # These are free of float32's rounding.
            return {name: values.tolist() for name, values in found.items()} | order
    raise UserError(f"{refusal} does more to a colour than to shift and scale it.")


def _last_hidden_state(net: nn.Module, images: Tensor) -> Tensor:
    is_trained_on_gpu = torch.is_grad_enabled() and not images.is_cpu
    with DeterministicBicubic() if is_trained_on_gpu else nullcontext():
        return net(pixel_values=images).last_hidden_state


def _call(net: nn.Module, images: Tensor) -> Tensor:
    return net(images)
