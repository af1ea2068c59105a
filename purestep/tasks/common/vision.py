"""How a task sees images: as pixels for its own backbone, or as features that are computed beforehand.

Shapes: B images, S image size, R regions, D feature width, C detector classes.
"""

import io
import json
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from purestep.core.keys import key, seeded
from purestep.core.trees import Params, raw_bytes
from purestep.data.images.augmentation import Augmentation, centre_crop
from purestep.data.images.finding import IMAGE_SUFFIXES, expand
from purestep.data.images.loading import ImageFiles, Images, verified
from purestep.data.images.regions import EXTENT, REGION_SUFFIXES, Precomputed, read_regions
from purestep.data.order import Visit
from purestep.models.backbones import Backbone, Description, ImageEncoder
from purestep.models.first_weights import mark_as_encoder_
from purestep.models.layouts import BACKBONE_LAYOUTS, for_torchvision
from purestep.tasks.common.caching import filled_cache, serialized
from purestep.tasks.interface import Setup, Stage, Weights
from purestep.utils.errors import UserError, require, require_int
from purestep.utils.files import read_json

Inputs = dict[str, Tensor]


@dataclass(frozen=True)
class Reader:
    """Gives `pixels`, uint8 [B, S, S, 3], or `features` [B, R, D] with `visible` [B, R] if R varies.

    Precomputed regions may bring `boxes` [B, R, 4] and `classes` [B, R, C].
    """

    plain: Callable[[Sequence[int]], Inputs]
    augmented: Callable[[Sequence[Visit]], tuple[Inputs, list[bool]]] | None = None

    def for_training(self, visits: Sequence[Visit]) -> tuple[Inputs, list[bool]]:
        """The inputs, and for each image whether it is mirrored."""
        if self.augmented:
            return self.augmented(visits)
        return self.plain([visit.example for visit in visits]), [False] * len(visits)


@dataclass(frozen=True)
class Vision:
    """The image encoder and its preprocessing.

    With `cache_features` the backbone is frozen, and runs once per image instead of in every step.

    `weights` starts the backbone from a run, an export or a file, given as a path or as `Weights`.
    `crop` is the fraction of the short side that the central square covers. None stretches the whole image.
    `boxes` gives a detector's boxes, over which the backbone's features are pooled into regions.
    `role` tells apart the stored weights of two backbones in one task.

    `flip_names` is how a recipe knows the data set that it is for, whose examples stay true in a mirror. It
    is a regular expression that matches the names of all training images, or that of an annotation file.
    """

    backbone: Backbone | Precomputed
    image_size: int = 224
    crop: float | None = 1.0
    cache_features: bool = False
    augmentation: Augmentation | None = None
    weights: Weights | str | None = None
    boxes: Precomputed | None = None
    role: str = "backbone"
    flip_names: str | None = None

    def __post_init__(self) -> None:
        require(
            isinstance(self.backbone, Backbone | Precomputed), "Vision.backbone must be like @SmallCnn()."
        )
        require_int("Vision.image_size", self.image_size)
        require(
            self.crop is None or 0 < self.crop <= 1, "Vision.crop must be above 0 and at most 1, or None."
        )
        require(
            self.augmentation is None or self.reads_pixels(),
            "Features that are computed once can't be augmented. Bind Vision.augmentation=None, or "
            "freeze the backbone inside the step with Stage.frozen=['backbone.*'].",
        )
        require(
            self.weights is None or isinstance(self.weights, str) or getattr(self.weights, "path", None),
            "Vision.weights must be a path in quotes, or @Weights() with a path.",
        )
        require(isinstance(self.boxes, Precomputed | None), "Vision.boxes must be @Precomputed() or None.")
        require(
            not (self.precomputed() and (self.weights or self.boxes)),
            "Vision.weights and Vision.boxes need a backbone, not precomputed features.",
        )
        if self.boxes:
            self.require_whole_image("Vision.boxes")
        try:
            re.compile(self.flip_names or "")
        except re.error as error:
            raise UserError(f"Vision.flip_names is no regular expression: {error}.") from None

    def with_default_flip(self, probability: float) -> "Vision":
        """Returns it with this `Augmentation.flip`, unless that is bound."""
        if self.augmentation is None or self.augmentation.flip is not None:
            return self
        return replace(self, augmentation=replace(self.augmentation, flip=probability))

    def require_whole_image(self, reason: str) -> None:
        require(
            self.crop is None and (self.augmentation is None or self.augmentation.min_area == 1),
            f"{reason}: boxes only fit an image that isn't cropped. Bind Vision.crop=None and, with an "
            "augmentation, Augmentation.min_area=1.0.",
        )

    def require_no_boxes(self, task: str) -> None:
        require(not self.boxes, f"{task} doesn't pool over a detector's boxes: unbind Vision.boxes.")

    def reads_pixels(self) -> bool:
        return isinstance(self.backbone, Backbone) and not self.cache_features

    def precomputed(self) -> Precomputed | None:
        return self.backbone if isinstance(self.backbone, Precomputed) else None

    def new_inputs(self, paths: Sequence[Path]) -> ImageFiles:
        return ImageFiles(expand(paths, REGION_SUFFIXES if self.precomputed() else IMAGE_SUFFIXES))

    def build(self, setup: Setup, training_images: Callable[[], Images]) -> tuple[ImageEncoder | None, int]:
        """The part of the model that sees pixels, if there is one, and the width D."""
        self._require_the_same_backbone(setup)
        if self.reads_pixels():
            encoder = self.encoder(setup)
            return encoder, encoder.feature_width(self.image_size)

        if not self.precomputed():
            self._weights(setup)
        return None, self._width(setup, training_images)

    def _width(self, setup: Setup, images: Callable[[], Images]) -> int:
        def measure() -> bytes:
            if not self.precomputed():
                return b"%d" % self.encoder(setup).feature_width(self.image_size)
            file = region_files(images())[0]
            width = read_regions(file).features.shape[1]
            require(width, f"{file} has boxes but no features. Use it as Vision.boxes, with a backbone.")
            return b"%d" % width

        return int(setup.assets.get(f"{self.role}_width.txt", measure))

    def _require_the_same_backbone(self, setup: Setup) -> None:
        """A cached backbone lies outside the model, so `Stage.start_from` can't carry one in or out."""
        own = "trained" if self.reads_pixels() else "loaded" if self.weights else "fixed"
        first = setup.assets.get(f"{self.role}_use.txt", own.encode, with_weights="*").decode()
        require(
            self.weights or not setup.stage.start_from or first in (own, "fixed"),
            f"The weights that stage {setup.stage.name} starts from need their own backbone, and with this "
            "Vision.cache_features it doesn't come along. Bind Vision.weights to where that backbone is.",
        )

    def _goes_with(self) -> str:
        """A backbone outside the model belongs with all weights that were trained on its features."""
        return f"{self.role}.*" if self.reads_pixels() else "*"

    def _description(self, setup: Setup) -> bytes:
        backbone = self.backbone
        assert isinstance(backbone, Backbone)
        settings = f"{type(backbone).__name__} {getattr(backbone, 'name', '')}".strip()

        def describe() -> bytes:
            description, source = backbone.describe(), getattr(self.weights, "path", self.weights)
            # Weights from a run or an export need the pixels that they were trained on.
            if source and (file := Path(str(source)).expanduser() / "assets/backbone.json").is_file():
                description.pop("bgr", None)
                description |= _normalisation(read_json(file))
            return json.dumps(description).encode()

        return setup.assets.get(f"{self.role}.json", describe, self._goes_with(), settings)

    def _weights(self, setup: Setup) -> bytes:
        """The run keeps the backbone's first weights, so that it needs no download or other run again."""
        backbone, description = self.backbone, json.loads(self._description(setup))
        assert isinstance(backbone, Backbone)
        source = Weights(self.weights) if isinstance(self.weights, str) else self.weights

        def first_weights() -> bytes:
            with seeded(key(setup.seed)):
                encoder = backbone.build(description, self.image_size, backbone.pretrained and not source)
            if source:
                setup.load_weights_(encoder.net.state_dict(), source, BACKBONE_LAYOUTS)
            return serialized(encoder)

        settings = f"Vision.weights={source and source.path!r}"
        return setup.assets.get(f"{self.role}.safetensors", first_weights, self._goes_with(), settings)

    def encoder(self, setup: Setup) -> ImageEncoder:
        assert isinstance(self.backbone, Backbone)
        with seeded(key(setup.seed)):
            encoder = self.backbone.build(json.loads(self._description(setup)), self.image_size)
        if self.cache_features or (setup.new_weights and (self.backbone.pretrained or self.weights)):
            encoder.load_state_dict(safetensors.torch.load(self._weights(setup)))
        mark_as_encoder_(encoder, is_pretrained=bool(self.backbone.pretrained or self.weights))
        return encoder

    def reader(self, setup: Setup, images: Images, title: str, reads_boxes: bool = False) -> Reader:
        """Returns what gives the model its images. Only if it `reads_boxes` must their scale be known."""
        if isinstance(self.backbone, Precomputed):
            width, files = self._width(setup, lambda: images), region_files(images)
            size = self.backbone.image_size if reads_boxes else EXTENT
            return Reader(
                lambda indices: padded_regions([files[index] for index in indices], width, size, setup.stage)
            )
        if self.cache_features:
            return self._cached_reader(setup, images, title)

        def augmented(visits: Sequence[Visit]) -> tuple[Inputs, list[bool]]:
            assert self.augmentation is not None
            views = [self.augmentation(images, i, self.image_size, rng, self.crop) for i, rng in visits]
            return {"pixels": _stacked([pixels for pixels, _ in views])}, [mirrored for _, mirrored in views]

        return Reader(
            lambda indices: {"pixels": self._pixels(images, indices)},
            augmented if self.augmentation else None,
        )

    def _cached_reader(self, setup: Setup, images: Images, title: str) -> Reader:
        encoder, probe = setup.memoize((self, "encoder"), lambda: self._probed_encoder(setup))
        conditions = repr((self.image_size, self.crop, images.bits)).encode()
        digests = images.digests(setup.cache_dir)
        verified_images = verified(images, digests)

        def encode(indices: range) -> Tensor:
            with ThreadPoolExecutor() as pool:  # One thread can't decode as fast as a GPU encodes.
                return encoder(self._pixels(verified_images, indices, pool.map).to(setup.device))

        identity = (self._weights(setup), self._description(setup), conditions, probe)
        encoder.to(setup.device)
        cache = filled_cache(setup, identity, digests, encode, title)
        encoder.cpu()  # Training needs the device's memory.
        return Reader(lambda indices: {"features": _stacked([cache[index] for index in indices])})

    def _probed_encoder(self, setup: Setup) -> tuple[ImageEncoder, bytes]:
        """Returns the frozen encoder on the host, and its features for one image of noise.

        Those tell apart networks with equal weights: another activation, stride or grid, or edited code.
        They are computed on the CPU, which repeats them even if the run isn't deterministic.
        """
        encoder = self.encoder(setup).eval()
        noise = np.random.default_rng(0).integers(256, size=(1, self.image_size, self.image_size, 3))
        with torch.no_grad(), seeded(key(0)):
            probe = raw_bytes(encoder(torch.from_numpy(noise.astype(np.uint8)))).tobytes()
        return encoder, probe

    def _pixels(self, images: Images, indices: Sequence[int], mapped: Callable[..., Any] = map) -> Tensor:
        return _stacked(list(mapped(lambda i: centre_crop(images, i, self.image_size, self.crop), indices)))

    def export_files(self, setup: Setup, weights: Params) -> dict[str, bytes]:
        """The preprocessing, and a ResNet in torchvision's layout."""
        if not isinstance(self.backbone, Backbone):
            return {}
        description = json.loads(self._description(setup))
        steps = {
            "orientation": "upright by EXIF, in RGB, with transparency on white",
            "crop": self.crop,
            "image_size": self.image_size,
            "resampling": "bicubic",
            "scale": 1 / 255,
            **_normalisation(description),
        }
        files = {"preprocessing.json": json.dumps(steps, indent=1).encode()}
        if self.cache_features:
            weights = {f"{self.role}.{n}": x for n, x in safetensors.torch.load(self._weights(setup)).items()}
        if resnet := for_torchvision(getattr(self.backbone, "name", ""), weights, f"{self.role}.net."):
            torch.save(resnet, file := io.BytesIO())
            files["backbone.pt"] = file.getvalue()
        return files

    def picture(self, images: Images, index: int) -> np.ndarray | None:
        return None if self.precomputed() else centre_crop(images, index, self.image_size, self.crop)


def _normalisation(description: Description) -> Description:
    return {name: description[name] for name in ("mean", "std", "bgr") if name in description}


def region_files(images: Images) -> Sequence[str]:
    assert isinstance(images, ImageFiles)
    return images.paths  # type: ignore[return-value]


def _stacked(arrays: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(arrays))


def padded_regions(
    files: Sequence[str], width: int, image_size: Sequence[float] | str | None, stage: Stage
) -> Inputs:
    each = [read_regions(file, image_size) for file in files]
    layouts = [
        {n: None if x is None else x.shape[1] for n, x in regions._asdict().items()} for regions in each
    ]
    for file, layout in zip(files, layouts, strict=True):
        require(layout["features"] == width, f"{file!r} has features {layout['features']} wide, not {width}.")
        require(layout == layouts[0], f"{file!r} has the widths {layout}, but {files[0]!r} has {layouts[0]}.")
    return padded_arrays(
        {name: [getattr(r, name) for r in each] for name, size in layouts[0].items() if size}, stage
    )


def padded_arrays(columns: dict[str, list[np.ndarray]], stage: Stage) -> Inputs:
    """Each column's [R, ...] as [B, R, ...], with `visible` [B, R] if R varies."""
    counts = [len(array) for array in next(iter(columns.values()))]
    varies = min(counts) < max(counts)
    length = stage.padded_length(max(counts)) if varies else counts[0]
    padded = {
        name: _stacked([np.pad(x, ((0, length - len(x)), (0, 0))) for x in arrays]).contiguous()
        for name, arrays in columns.items()
    }
    return padded | ({"visible": torch.arange(length) < torch.tensor(counts)[:, None]} if varies else {})
