"""How a task sees images: as pixels for its own backbone, or as features that are computed beforehand.

Shapes: S image size, D feature width.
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
from purestep.core.tensor_bytes import raw_bytes
from purestep.core.trees import Params
from purestep.data.images.augmentation import Augmentation, centre_crop
from purestep.data.images.file_search import IMAGE_SUFFIXES, list_input_files
from purestep.data.images.image_files import ImageFiles, Images, verify_on_open
from purestep.data.images.regions import EXTENT, REGION_SUFFIXES, Precomputed, name_regions, read_regions
from purestep.data.order import Visit
from purestep.models.backbones import Backbone, Description, ImageEncoder
from purestep.models.checkpoint_layouts import BACKBONE_LAYOUTS, convert_to_torchvision
from purestep.models.published_weights import mark_as_encoder_
from purestep.tasks.common.feature_cache import cache_features, serialize_weights
from purestep.tasks.common.image_inputs import (
    ImageReader,
    Inputs,
    read_padded_regions,
    region_files,
    stack_arrays,
)
from purestep.tasks.interface import Setup, Weights
from purestep.utils.errors import UserError, require, require_int
from purestep.utils.files import read_json


@dataclass(frozen=True)
class Vision:
    """The image encoder and its preprocessing.

    Attributes:
        backbone: the network that sees the pixels, or features that were computed beforehand.
        image_size: the side, in pixels, of the square that the backbone gets.
        crop: the fraction of the short side that the central square covers. None stretches the whole image.
        cache_features: freezes the backbone, and runs it once per image instead of in every step.
        augmentation: how training images are changed at random, if at all.
        weights: starts the backbone from a run, an export or a file, given as a path or as `Weights`.
        boxes: a detector's boxes, over which the backbone's features are pooled into regions.
        role: tells apart the stored weights of two backbones in one task.
        flip_names: how a recipe knows the data set that it is for, whose examples stay true in a mirror. It
            is a regular expression that matches the names of all training images, or that of an annotation
            file.

    Example:
        >>> from purestep.tasks.catalogue import SmallCnn, Vision
        >>> Vision(SmallCnn(), image_size=48).reads_pixels()
        True
        >>> Vision(SmallCnn(), image_size=48, cache_features=True).reads_pixels()
        False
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
            not (self.precomputed_features() and (self.weights or self.boxes)),
            "Vision.weights and Vision.boxes need a backbone, not precomputed features.",
        )
        if self.boxes:
            self.require_whole_image("Vision.boxes")
        try:
            re.compile(self.flip_names or "")
        except re.error as error:
            raise UserError(f"Vision.flip_names is no regular expression: {error}.") from None

    def with_default_flip(self, probability: float) -> "Vision":
        """Returns these settings with `probability` as `Augmentation.flip`, unless that is bound."""
        if self.augmentation is None or self.augmentation.flip is not None:
            return self
        return replace(self, augmentation=replace(self.augmentation, flip=probability))

    def require_whole_image(self, reason: str) -> None:
        """Refuses any crop, which boxes wouldn't fit. `reason` names what uses the boxes."""
        require(
            self.crop is None and (self.augmentation is None or self.augmentation.min_area == 1),
            f"{reason}: boxes only fit an image that isn't cropped. Bind Vision.crop=None and, with an "
            "augmentation, Augmentation.min_area=1.0.",
        )

    def require_no_boxes(self, task: str) -> None:
        """Refuses `Vision.boxes` for the named `task`, which would ignore them."""
        require(not self.boxes, f"{task} doesn't pool over a detector's boxes: unbind Vision.boxes.")

    def reads_pixels(self) -> bool:
        """Returns whether the backbone is part of the model, so that batches hold pixels."""
        return isinstance(self.backbone, Backbone) and not self.cache_features

    def precomputed_features(self) -> Precomputed | None:
        """Returns the features that stand in for a backbone, or None if there is a backbone."""
        return self.backbone if isinstance(self.backbone, Precomputed) else None

    def find_inputs(self, paths: Sequence[Path]) -> ImageFiles:
        """Returns the images, or the files of features, at the `paths` that are given for a prediction."""
        suffixes = REGION_SUFFIXES if self.precomputed_features() else IMAGE_SUFFIXES
        return ImageFiles(list_input_files(paths, suffixes))

    def build(self, setup: Setup, training_images: Callable[[], Images]) -> tuple[ImageEncoder | None, int]:
        """Builds the part of the model that sees pixels.

        Args:
            setup: the stage's setup.
            training_images: gives the training images. It is only called to measure precomputed features.

        Returns:
            The encoder, or None if batches hold features, and the width D.
        """
        self._require_the_same_backbone(setup)
        if self.reads_pixels():
            encoder = self.build_encoder(setup)
            return encoder, encoder.feature_width(self.image_size)
        if not self.precomputed_features():
            self._first_weights(setup)  # The model lacks the cached backbone, so the run must keep it.
        return None, self._feature_width(setup, training_images)

    def build_encoder(self, setup: Setup) -> ImageEncoder:
        """Builds the backbone from the assets in `setup`, with its first weights wherever they are needed."""
        assert isinstance(self.backbone, Backbone)
        with seeded(key(setup.seed)):
            encoder = self.backbone.build(json.loads(self._backbone_json(setup)), self.image_size)
        is_pretrained = bool(self.backbone.pretrained or self.weights)
        if self.cache_features or (setup.new_weights and is_pretrained):
            encoder.load_state_dict(safetensors.torch.load(self._first_weights(setup)))
        mark_as_encoder_(encoder, is_pretrained=is_pretrained)
        return encoder

    def build_reader(
        self, setup: Setup, images: Images, title: str, reads_boxes: bool = False
    ) -> ImageReader:
        """Returns what gives the model its images. With `cache_features`, it fills the cache first.

        Args:
            setup: the stage's setup.
            images: a split's images.
            title: what the progress bar calls them, such as "train".
            reads_boxes: whether the model uses precomputed boxes. Only then must their scale be known.
        """
        if isinstance(self.backbone, Precomputed):
            width = self._feature_width(setup, lambda: images)
            files = region_files(images)
            size = self.backbone.image_size if reads_boxes else EXTENT
            return ImageReader(
                lambda indices: read_padded_regions([files[i] for i in indices], width, size, setup.stage)
            )
        if self.cache_features:
            return self._build_cached_reader(setup, images, title)

        def read_plain(indices: Sequence[int]) -> Inputs:
            return {"pixels": self._read_pixels(images, indices)}

        def read_augmented(visits: Sequence[Visit]) -> tuple[Inputs, list[bool]]:
            assert self.augmentation is not None
            views = [self.augmentation(images, i, self.image_size, rng, self.crop) for i, rng in visits]
            inputs = {"pixels": stack_arrays([pixels for pixels, _ in views])}
            return inputs, [is_mirrored for _, is_mirrored in views]

        return ImageReader(read_plain, read_augmented if self.augmentation else None)

    def export_files(self, setup: Setup, weights: Params) -> dict[str, bytes]:
        """Returns an export's files by name: the preprocessing, and a ResNet in torchvision's layout.

        Args:
            setup: the stage's setup.
            weights: the model's trained weights.
        """
        if not isinstance(self.backbone, Backbone):
            return {}
        description = json.loads(self._backbone_json(setup))
        steps = {
            "orientation": "upright by EXIF, in RGB, with transparency on white",
            "crop": self.crop,
            "image_size": self.image_size,
            "resampling": "bicubic",
            "scale": 1 / 255,
            **_normalisation_of(description),
        }
        files = {"preprocessing.json": json.dumps(steps, indent=1).encode()}
        if self.cache_features:
            frozen = safetensors.torch.load(self._first_weights(setup))
            weights = {f"{self.role}.{name}": tensor for name, tensor in frozen.items()}
        if resnet := convert_to_torchvision(getattr(self.backbone, "name", ""), weights, f"{self.role}.net."):
            file = io.BytesIO()
            torch.save(resnet, file)
            files["backbone.pt"] = file.getvalue()
        return files

    def picture(self, images: Images, index: int) -> np.ndarray | None:
        """Returns the image at `index` of `images` as uint8 [S, S, 3], or None if there are only features."""
        if self.precomputed_features():
            return None
        return centre_crop(images, index, self.image_size, self.crop)

    def _feature_width(self, setup: Setup, images: Callable[[], Images]) -> int:
        """Returns D for features from outside the model. The run keeps it, so it is measured only once."""

        def measure() -> bytes:
            if not self.precomputed_features():
                return b"%d" % self.build_encoder(setup).feature_width(self.image_size)
            file = region_files(images())[0]
            width = read_regions(file).features.shape[1]
            require(
                width,
                f"{name_regions(file)!r} has boxes but no features. Use it as Vision.boxes, with a backbone.",
            )
            return b"%d" % width

        return int(setup.assets.get(f"{self.role}_width.txt", measure))

    def _require_the_same_backbone(self, setup: Setup) -> None:
        """Refuses a `Stage.start_from` that would have to carry a cached backbone in or out of the model."""
        if self.reads_pixels():
            use = "trained"
        elif self.weights:
            use = "loaded"
        else:
            use = "fixed"
        first_use = setup.assets.get(f"{self.role}_use.txt", use.encode, with_weights="*").decode()
        require(
            self.weights or not setup.stage.start_from or first_use in (use, "fixed"),
            f"The weights that stage {setup.stage.name} starts from need their own backbone, and with this "
            "Vision.cache_features it doesn't come along. Bind Vision.weights to where that backbone is.",
        )

    def _dependent_weights(self) -> str:
        """Returns the pattern of the weights that only fit this backbone: its own, or all if it is cached."""
        return f"{self.role}.*" if self.reads_pixels() else "*"

    def _backbone_json(self, setup: Setup) -> bytes:
        """Returns the JSON from which the backbone is built, which the run keeps.

        It has the normalisation of pixels with which any `weights` from a run or an export were trained.
        """
        backbone = self.backbone
        assert isinstance(backbone, Backbone)
        settings = f"{type(backbone).__name__} {getattr(backbone, 'name', '')}".strip()

        def describe() -> bytes:
            description = backbone.describe()
            # Weights from a run or an export need the pixels that they were trained on.
            if weights_path := getattr(self.weights, "path", self.weights):
                file = Path(str(weights_path)).expanduser() / "assets/backbone.json"
                if file.is_file():
                    description.pop("bgr", None)
                    description |= _normalisation_of(read_json(file))
            return json.dumps(description).encode()

        return setup.assets.get(f"{self.role}.json", describe, self._dependent_weights(), settings)

    def _first_weights(self, setup: Setup) -> bytes:
        """Returns the backbone's first weights. The run keeps them, and so needn't fetch them again."""
        backbone = self.backbone
        assert isinstance(backbone, Backbone)
        description = json.loads(self._backbone_json(setup))
        origin = Weights(self.weights) if isinstance(self.weights, str) else self.weights

        def make_weights() -> bytes:
            with seeded(key(setup.seed)):
                encoder = backbone.build(description, self.image_size, backbone.pretrained and not origin)
            if origin:
                setup.load_weights_(encoder.net.state_dict(), origin, BACKBONE_LAYOUTS)
            return serialize_weights(encoder)

        settings = f"Vision.weights={origin.path if origin else None!r}"
        return setup.assets.get(f"{self.role}.safetensors", make_weights, self._dependent_weights(), settings)

    def _build_cached_reader(self, setup: Setup, images: Images, title: str) -> ImageReader:
        encoder, probe = setup.memoize((self, "encoder"), lambda: self._build_and_probe_encoder(setup))
        preprocessing = repr((self.image_size, self.crop, images.bits)).encode()
        digests = images.digests(setup.cache_dir)
        verified_images = verify_on_open(images, digests)

        def encode(indices: range) -> Tensor:
            with ThreadPoolExecutor() as pool:  # One thread can't decode as fast as a GPU encodes.
                return encoder(self._read_pixels(verified_images, indices, pool.map).to(setup.device))

        identity = (self._first_weights(setup), self._backbone_json(setup), preprocessing, probe)
        encoder.to(setup.device)
        features = cache_features(setup, identity, digests, encode, title)
        encoder.cpu()  # Training needs the device's memory.
        return ImageReader(lambda indices: {"features": stack_arrays([features[i] for i in indices])})

    def _build_and_probe_encoder(self, setup: Setup) -> tuple[ImageEncoder, bytes]:
        """Returns the frozen encoder on the host, and its features for one image of noise.

        Those tell apart networks with equal weights: another activation, stride or grid, or edited code.
        They are computed on the CPU, which repeats them even if the run isn't deterministic.
        """
        encoder = self.build_encoder(setup).eval()
        noise = np.random.default_rng(0).integers(256, size=(1, self.image_size, self.image_size, 3))
        with torch.no_grad(), seeded(key(0)):
            probe = raw_bytes(encoder(torch.from_numpy(noise.astype(np.uint8)))).tobytes()
        return encoder, probe

    def _read_pixels(
        self, images: Images, indices: Sequence[int], map_fn: Callable[..., Any] = map
    ) -> Tensor:
        crops = map_fn(lambda index: centre_crop(images, index, self.image_size, self.crop), indices)
        return stack_arrays(list(crops))


def _normalisation_of(description: Description) -> Description:
    return {name: description[name] for name in ("mean", "std", "bgr") if name in description}
