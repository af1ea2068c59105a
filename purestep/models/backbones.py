"""Image encoders from torchvision, timm and Hugging Face, and a small CNN, behind one interface.

Shapes: B images, S image size, R regions, D feature width, C channels, H and W a map's height and width,
h and w those after resizing.
"""

import math
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from purestep.models.linear import Linear
from purestep.models.published_weights import explain_loading_errors, load_published
from purestep.utils.errors import UserError, did_you_mean, require

_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}

# The JSON that rebuilds a backbone without a download: "mean" and "std" of red, green and blue from 0 to 1,
# "bgr" if the network takes the channels in reverse, and whatever the network's library needs.
Description = dict[str, Any]
# Runs a network on normalised pixels, float [B, 3, S, S]. The result is either a map [B, D, H, W], or
# tokens [B, R, D] that end with a square grid.
Extract = Callable[[Any, Tensor], Tensor]


class ImageEncoder(nn.Module):
    """A network that turns pixels into features, with the normalisation that it expects.

    Args:
        net: the network of a library, such as a ResNet without its head.
        extract: runs `net` on normalised pixels.
        description: gives the normalisation.
        grid: the number of cells on a side to which the features are pooled, or None to keep them all.
    """

    def __init__(self, net: nn.Module, extract: Extract, description: Description, grid: int | None) -> None:
        super().__init__()
        self.net = net
        self._extract = extract
        self._grid = grid
        for module in net.modules():
            if type(module) is nn.Linear:  # The same parameters and function, faster on a CPU.
                module.__class__ = Linear
        self._shift_and_scale = [
            (-mean / std, 1 / (255 * std))
            for mean, std in zip(description["mean"], description["std"], strict=True)
        ]
        self._is_bgr = description.get("bgr", False)

    def forward(self, pixels: Tensor) -> Tensor:
        """Returns float [B, R, D] for `pixels`, uint8 [B, S, S, 3].

        The regions are any class tokens, and then the cells of the grid row by row.
        """
        channels = [
            channel * scale + shift
            for channel, (shift, scale) in zip(pixels.unbind(3), self._shift_and_scale, strict=True)
        ]
        if self._is_bgr:
            channels.reverse()
        # The permutation leaves the pixels channels-last, the layout in which convolutions are fastest.
        features = self._extract(self.net, torch.stack(channels, 3).permute(0, 3, 1, 2))
        tokens = features.flatten(2).transpose(1, 2) if features.ndim == 4 else features
        return tokens if self._grid is None else _pool_grid(tokens, self._grid)

    def feature_width(self, image_size: int) -> int:
        """Returns D, which it measures on a black image of `image_size` pixels a side."""
        was_training = self.training
        with torch.no_grad():
            width = self.eval()(torch.zeros(1, image_size, image_size, 3, dtype=torch.uint8)).shape[2]
        self.train(was_training)
        return width


def get_image_features(backbone: ImageEncoder | None, batch: dict[str, Tensor], prefix: str = "") -> Tensor:
    """Returns a batch's features, float [B, R, D], which it computes unless the batch holds them.

    Args:
        backbone: computes the features. It may be None if the batch holds them.
        batch: has "features", or "pixels" as uint8 [B, S, S, 3].
        prefix: stands before those keys, such as "second_" for a second stream of images.
    """
    if backbone is None or f"{prefix}features" in batch:
        return batch[f"{prefix}features"]
    return backbone(batch[f"{prefix}pixels"])


def _pool_grid(tokens: Tensor, grid: int) -> Tensor:
    """Averages the grid at the end of `tokens` [B, R, D] to `grid` cells a side, and keeps class tokens.

    It uses a matrix product, because the backward pass of adaptive pooling isn't deterministic on CUDA.
    """
    side = math.isqrt(tokens.shape[1])
    along_one_axis = F.adaptive_avg_pool1d(torch.eye(side, device=tokens.device), grid).T.contiguous()
    class_tokens = tokens.shape[1] - side * side
    pooled = torch.kron(along_one_axis, along_one_axis).to(tokens.dtype) @ tokens[:, class_tokens:]
    return torch.cat([tokens[:, :class_tokens], pooled], 1)


class Backbone(ABC):
    """A choice of image encoder, which can build that encoder.

    Attributes:
        pretrained: whether a new run starts from the published weights.
        grid: the number of cells on a side to which the features are pooled, or None to keep them all.
    """

    pretrained: bool
    grid: int | None

    def describe(self) -> Description:
        """Returns what a run must store to build the same encoder later, without a download."""
        return dict(_IMAGENET)

    @abstractmethod
    def make_network(
        self, description: Description, image_size: int, download: bool
    ) -> tuple[nn.Module, Extract]:
        """Returns the network and the function that gets features from it. `build` has the arguments."""

    def build(self, description: Description, image_size: int, download: bool = False) -> ImageEncoder:
        """Returns a new encoder, in training mode.

        Args:
            description: what `describe` has returned.
            image_size: the side of the square images, in pixels.
            download: whether to load the published weights. Otherwise the weights are random.
        """
        network, extract = self.make_network(description, image_size, download)
        return ImageEncoder(network, extract, description, self.grid).train()


@dataclass(frozen=True)
class SmallCnn(Backbone):
    """A small CNN: stride-2 convolutions with BatchNorm, then a learned position for each cell of the grid.

    Attributes:
        widths: the channels after each convolution that halves the image. The last is the features' width.
        grid: the number of cells on a side to which the features are pooled, or None to keep them all.

    Example:
        >>> import torch
        >>> from purestep.tasks.catalogue import SmallCnn
        >>> backbone = SmallCnn(widths=(8, 16))
        >>> encoder = backbone.build(backbone.describe(), image_size=32)
        >>> encoder(torch.zeros(2, 32, 32, 3, dtype=torch.uint8)).shape
        torch.Size([2, 64, 16])
    """

    widths: Sequence[int] = (24, 48, 96)
    grid: int | None = None
    pretrained = False

    def make_network(
        self, description: Description, image_size: int, download: bool
    ) -> tuple[nn.Module, Extract]:
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise([3, *self.widths]):
            layers += _make_convolution_block(inputs, outputs, stride=2)
        layers += _make_convolution_block(self.widths[-1], self.widths[-1], stride=1)
        side = math.ceil(image_size / 2 ** len(self.widths))
        return nn.Sequential(*layers, _Positions(self.widths[-1], side)), _call_network


def _make_convolution_block(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]


class _Positions(nn.Module):
    """A learned vector for each row of a grid, and one for each column."""

    def __init__(self, width: int, side: int) -> None:
        super().__init__()
        self.rows = nn.Parameter(torch.randn(width, side, 1) * 0.3)
        self.columns = nn.Parameter(torch.randn(width, 1, side) * 0.3)

    def forward(self, features: Tensor) -> Tensor:
        """Returns `features`, float [B, D, H, W], plus each cell's position."""
        return features + (self.rows + self.columns)


def _call_network(net: nn.Module, images: Tensor) -> Tensor:
    return net(images)


@dataclass(frozen=True)
class Torchvision(Backbone):
    """A torchvision classifier without its pooling and head.

    Attributes:
        name: the model's name in torchvision, such as "resnet50" or "vit_b_16".
        pretrained: whether a new run downloads torchvision's default weights, and starts from them.
        grid: the number of cells on a side to which the features are pooled, or None to keep them all.

    Example:
        >>> from purestep.tasks.catalogue import Torchvision, Vision
        >>> vision = Vision(backbone=Torchvision("resnet18", pretrained=True))
    """

    name: str = "resnet50"
    pretrained: bool = False
    grid: int | None = None

    def describe(self) -> Description:
        models = self._import_library()
        # After the transforms, their forward() moves the inputs to [-1, 1]. The trunk leaves that step out.
        if self.name in ("googlenet", "inception_v3"):
            return {"mean": [0.5] * 3, "std": [0.5] * 3}
        transforms = models.get_model_weights(self.name).DEFAULT.transforms()
        return {"mean": list(transforms.mean), "std": list(transforms.std)}

    def _import_library(self) -> Any:
        """Returns `torchvision.models`, and raises if that lacks this classifier."""
        from torchvision import models

        known = models.list_models(models)
        require(
            self.name in known, f"torchvision has no model {self.name!r}.{did_you_mean(self.name, known)}"
        )
        return models

    def make_network(
        self, description: Description, image_size: int, download: bool
    ) -> tuple[nn.Module, Extract]:
        models = self._import_library()
        options: dict[str, Any] = {}
        if self.name.startswith(("resnet", "resnext", "wide_resnet")):
            options["zero_init_residual"] = True
        elif self.name.startswith("vit_"):
            options["image_size"] = image_size
        elif self.name in ("googlenet", "inception_v3"):
            options["init_weights"] = False
        with explain_loading_errors(self.name):
            model = models.get_model(self.name, weights="DEFAULT" if download else None, **options)
        if isinstance(model, models.VisionTransformer):
            del model.heads
            return model, _extract_torchvision_vit
        trunk = nn.Sequential(OrderedDict(_list_trunk_layers(model)))
        if isinstance(model, models.DenseNet):  # Its forward() applies this ReLU as a function.
            trunk.add_module("relu", nn.ReLU())
        return trunk, _call_network


def _list_trunk_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yields a classifier's named children up to its pooling, without any auxiliary heads."""
    for name, child in model.named_children():
        if name in ("avgpool", "classifier", "fc"):
            return
        if not name.lower().startswith("aux"):
            yield name, nn.Sequential(*child) if isinstance(child, nn.ModuleList) else child


def _extract_torchvision_vit(net: Any, images: Tensor) -> Tensor:
    patches = net.conv_proj(images).flatten(2).transpose(1, 2)
    return net.encoder(torch.cat([net.class_token.expand(len(images), -1, -1), patches], 1))


@dataclass(frozen=True)
class Timm(Backbone):
    """A timm model without its head.

    Attributes:
        name: the model's name in timm, such as "resnet18.a1_in1k". It may start with "timm/".
        pretrained: whether a new run downloads the published weights, and starts from them.
        grid: the number of cells on a side to which the features are pooled, or None to keep them all.

    Example:
        >>> from purestep.tasks.catalogue import Timm, Vision
        >>> vision = Vision(backbone=Timm("resnet18.a1_in1k", pretrained=True, grid=4))
    """

    name: str
    pretrained: bool = False
    grid: int | None = None

    def describe(self) -> Description:
        import timm

        name = self.name.removeprefix("timm/")
        require(timm.is_model(name), f"timm has no model {name!r}.{did_you_mean(name, timm.list_models())}")
        with explain_loading_errors(name):
            config = timm.get_pretrained_cfg(name)
        if config is None:
            return super().describe() | {"fixed_size": False}
        return {"mean": list(config.mean), "std": list(config.std), "fixed_size": config.fixed_input_size}

    def make_network(
        self, description: Description, image_size: int, download: bool
    ) -> tuple[nn.Module, Extract]:
        import timm

        name = self.name.removeprefix("timm/")
        options = {"img_size": image_size} if description["fixed_size"] else {}
        with explain_loading_errors(self.name):
            return timm.create_model(name, pretrained=download, num_classes=0, **options), _extract_timm


def _extract_timm(net: Any, images: Tensor) -> Tensor:
    features = net.forward_features(images)
    return features.permute(0, 3, 1, 2) if getattr(net, "output_fmt", None) == "NHWC" else features


@dataclass(frozen=True)
class HuggingFace(Backbone):
    """A Hugging Face vision encoder. Of a model like CLIP, the vision half is used.

    Attributes:
        name: the model's name on the Hub, or its folder.
        pretrained: whether a new run starts from the published weights. Otherwise it takes only the config.
        grid: the number of cells on a side to which the features are pooled, or None to keep them all.

    Example:
        >>> from purestep.tasks.catalogue import HuggingFace, Vision
        >>> vision = Vision(backbone=HuggingFace("facebook/dinov2-small", grid=4))
    """

    name: str = "facebook/dinov2-small"
    pretrained: bool = True
    grid: int | None = None

    def describe(self) -> Description:
        from transformers import AutoConfig, AutoImageProcessor

        with explain_loading_errors(self.name):
            config = AutoConfig.from_pretrained(self.name)
            processor = AutoImageProcessor.from_pretrained(self.name, trust_remote_code=False)
        vision_config = getattr(config, "vision_config", config)
        return _measure_normalisation(processor, self.name) | {"config": vision_config.to_dict()}

    def make_network(
        self, description: Description, image_size: int, download: bool
    ) -> tuple[nn.Module, Extract]:
        from transformers import AutoConfig, AutoModel

        config = AutoConfig.for_model(**description["config"])
        if download:
            remedy = "Load its file with Vision.weights=@Weights(), and Weights.rename or Weights.exclude."
            model = load_published(AutoModel, self.name, remedy, config=config)
        else:
            with explain_loading_errors(self.name):
                model = AutoModel.from_config(config, dtype=torch.float32)
        require(model.main_input_name == "pixel_values", f"{self.name} is not a vision encoder.")
        return model, _last_hidden_state


def _measure_normalisation(processor: Any, model_name: str) -> Description:
    """Returns what an image processor does to a colour, measured on images of one colour each.

    The processor's `image_mean` and `image_std` don't tell: `do_normalize`, the rescale settings and those of
    single classes, such as EfficientNet's `include_top`, have a say too.
    """
    colours = np.array([[0, 0, 0], [255, 255, 255], [255, 102, 0]], np.uint8)
    images = [Image.new("RGB", (224, 224), tuple(colour)) for colour in colours.tolist()]
    with explain_loading_errors(model_name):
        pixels = processor(images, return_tensors="pt").get("pixel_values", torch.empty(0))
    refusal = f"{model_name} can't be a backbone, so choose another: its {type(processor).__name__}"
    require(
        pixels.ndim == 4 and pixels.shape[:2] == (3, 3),
        f"{refusal} doesn't give pixels as [images, 3, height, width].",
    )
    centres = pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2].double().numpy()
    for is_bgr in (False, True):
        black, white, orange = centres[:, ::-1] if is_bgr else centres
        if np.allclose((orange - black) / (white - black), colours[2] / 255, atol=1e-4):
            description: Description = {
                "mean": _prefer_stated(black / (black - white), getattr(processor, "image_mean", None)),
                "std": _prefer_stated(1 / (white - black), getattr(processor, "image_std", None)),
            }
            if is_bgr:
                description["bgr"] = True
            return description
    raise UserError(f"{refusal} does more to a colour than to shift and scale it.")


def _prefer_stated(measured: np.ndarray, stated: object) -> list[float]:
    """Returns a processor's `stated` values, which are free of rounding, if they are the `measured` ones."""
    exact = np.array(stated)
    if exact.shape == (3,) and np.allclose(measured, exact, rtol=1e-6, atol=0):
        return exact.tolist()
    return measured.tolist()


def _last_hidden_state(net: nn.Module, images: Tensor) -> Tensor:
    is_trained_on_gpu = torch.is_grad_enabled() and not images.is_cpu
    with DeterministicBicubic() if is_trained_on_gpu else nullcontext():
        return net(pixel_values=images).last_hidden_state


class DeterministicBicubic(TorchFunctionMode):
    """A scope in which bicubic `F.interpolate` keeps its values, and takes its gradient from matrix products.

    DINOv2 resizes its position embeddings in that way. torch's backward pass for it adds atomically on CUDA,
    so torch's deterministic mode refuses it.
    """

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.interpolate and kwargs.get("mode") == "bicubic":
            return _resize_by_products(args[0], lambda x: func(x, *args[1:], **kwargs))
        return func(*args, **kwargs)


def _resize_by_products(x: Tensor, resize: Callable[[Tensor], Tensor]) -> Tensor:
    """Returns `resize(x)`, float [B, C, h, w] for [B, C, H, W], with the gradient of two matrix products."""
    height, width = x.shape[2:]
    # Resizing is linear in each axis, so unit vectors reveal its matrices.
    rows, columns = (torch.eye(size, dtype=x.dtype, device=x.device) for size in (height, width))
    down = resize(rows[None, :, :, None].expand(-1, -1, -1, width))[0, :, :, 0]  # [H, h]
    across = resize(columns[None, :, None, :].expand(-1, -1, height, -1))[0, :, 0]  # [W, w]
    product = (down.T.double() @ x.double() @ across.double()).to(x.dtype)  # Autocast leaves float64 alone.
    return resize(x.detach()) + (product - product.detach())
