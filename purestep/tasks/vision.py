"""How a task sees images: as pixels for its own backbone, or as features that are computed beforehand.

Shapes: B images, S image size, R regions, D feature width.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from purestep.core.errors import require, require_whole
from purestep.core.keys import key, seeded
from purestep.data.augmentation import Augmentation, centre_crop
from purestep.data.features import FeatureCache, Precomputed, read_features
from purestep.data.images import FEATURE_SUFFIXES, IMAGE_SUFFIXES, ImageFiles, Images, expand
from purestep.data.order import Visit
from purestep.models.backbones import Backbone, ImageEncoder
from purestep.tasks.interface import Setup

Inputs = dict[str, Tensor]


@dataclass(frozen=True)
class Reader:
    """Gives `pixels`, uint8 [B, S, S, 3], or `features` [B, R, D] with `visible` [B, R] if R varies."""

    plain: Callable[[Sequence[int]], Inputs]
    augmented: Callable[[Sequence[Visit]], tuple[Inputs, list[bool]]] | None = None

    def for_training(self, visits: Sequence[Visit]) -> tuple[Inputs, list[bool]]:
        """The inputs, and for each image whether it is mirrored."""
        if self.augmented:
            return self.augmented(visits)
        return self.plain([visit.example for visit in visits]), [False] * len(visits)


@dataclass(frozen=True)
class Vision:
    """With `cache_features` the backbone is frozen, and runs once per image instead of in every step."""

    backbone: Backbone | Precomputed
    image_size: int = 224
    cache_features: bool = False
    augmentation: Augmentation | None = None

    def __post_init__(self) -> None:
        require(
            isinstance(self.backbone, Backbone | Precomputed), "Vision.backbone must be like @SmallCnn()."
        )
        require_whole("Vision.image_size", self.image_size)
        require(
            self.augmentation is None or self._reads_pixels(),
            "Features that are computed once can't be augmented. Bind Vision.augmentation=None, or "
            "freeze the backbone inside the step with Stage.frozen=['backbone.*'].",
        )

    def _reads_pixels(self) -> bool:
        return isinstance(self.backbone, Backbone) and not self.cache_features

    def feature_dir(self) -> Path | None:
        return Path(self.backbone.folder).expanduser() if isinstance(self.backbone, Precomputed) else None

    def new_inputs(self, paths: Sequence[Path]) -> ImageFiles:
        return ImageFiles(expand(paths, FEATURE_SUFFIXES if self.feature_dir() else IMAGE_SUFFIXES))

    def build(self, setup: Setup, training_images: Callable[[], Images]) -> tuple[ImageEncoder | None, int]:
        """The part of the model that sees pixels, if there is one, and the width D."""
        if self._reads_pixels():
            encoder = self._encoder(setup)
            return encoder, encoder.feature_width(self.image_size)

        def measure() -> bytes:
            if isinstance(self.backbone, Precomputed):
                return b"%d" % read_features(_paths(training_images())[0]).shape[1]
            return b"%d" % self._encoder(setup).feature_width(self.image_size)

        if isinstance(self.backbone, Backbone):
            self._weights(setup)
        return None, int(setup.assets.get("feature_width.txt", measure, with_weights=True))

    def _description(self, setup: Setup) -> bytes:
        backbone = self.backbone
        assert isinstance(backbone, Backbone)
        settings = f"{type(backbone).__name__} {getattr(backbone, 'name', '')}".strip()
        return setup.assets.get(
            "backbone.json", lambda: json.dumps(backbone.describe()).encode(), True, settings
        )

    def _weights(self, setup: Setup) -> bytes:
        """The run keeps the backbone's first weights, so that it needs no download again."""
        backbone, description = self.backbone, json.loads(self._description(setup))
        assert isinstance(backbone, Backbone)

        def first_weights() -> bytes:
            with seeded(key(setup.seed)):
                encoder = backbone.build(description, self.image_size, download=backbone.pretrained)
            return safetensors.torch.save(
                {n: t.contiguous().clone() for n, t in encoder.state_dict().items()}
            )

        return setup.assets.get("backbone.safetensors", first_weights, with_weights=True)

    def _encoder(self, setup: Setup) -> ImageEncoder:
        assert isinstance(self.backbone, Backbone)
        with seeded(key(setup.seed)):
            encoder = self.backbone.build(json.loads(self._description(setup)), self.image_size)
        if self.backbone.pretrained or self.cache_features:
            encoder.load_state_dict(safetensors.torch.load(self._weights(setup)))
        return encoder

    def reader(self, setup: Setup, images: Images, title: str) -> Reader:
        if isinstance(self.backbone, Precomputed):
            return Reader(lambda indices: _padded_features([_paths(images)[index] for index in indices]))
        if self.cache_features:
            cache = self._filled_cache(setup, images, title)
            return Reader(lambda indices: {"features": _stacked([cache[index] for index in indices])})

        def augmented(visits: Sequence[Visit]) -> tuple[Inputs, list[bool]]:
            assert self.augmentation is not None
            views = [self.augmentation(images, index, self.image_size, rng) for index, rng in visits]
            return {"pixels": _stacked([pixels for pixels, _ in views])}, [mirrored for _, mirrored in views]

        return Reader(
            lambda indices: {"pixels": self._pixels(images, indices)},
            augmented if self.augmentation else None,
        )

    def _pixels(self, images: Images, indices: Sequence[int]) -> Tensor:
        return _stacked([centre_crop(images, index, self.image_size) for index in indices])

    def picture(self, images: Images, index: int) -> np.ndarray | None:
        return None if self.feature_dir() else centre_crop(images, index, self.image_size)

    def _filled_cache(self, setup: Setup, images: Images, title: str) -> FeatureCache:
        assert isinstance(self.backbone, Backbone)
        device = setup.device
        # Whatever changes the bits is in the key, so that a replay finds the same features or remakes them.
        conditions = (self.image_size, self.backbone.grid, sorted(setup.environment.items()))
        digest = hashlib.sha256(self._weights(setup))
        digest.update(self._description(setup) + repr(conditions).encode())
        cache = FeatureCache(
            setup.cache_dir / "features" / digest.hexdigest()[:32], images.digests(setup.cache_dir)
        )
        encoder = self._encoder(setup).to(device).eval()

        @torch.inference_mode()
        def encode(indices: range) -> np.ndarray:
            return encoder(self._pixels(images, indices).to(device)).contiguous().cpu().numpy()

        cache.fill(encode, f"{title} features", setup.reduce.rank, setup.reduce.processes)
        setup.barrier()
        cache.fill(encode, f"{title} features")  # Machines may not share their cache folder.
        return cache


def _paths(images: Images) -> Sequence[str]:
    assert isinstance(images, ImageFiles)
    return images.paths  # type: ignore[return-value]


def _stacked(arrays: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(arrays))


def _padded_features(paths: Sequence[str]) -> Inputs:
    features = [torch.from_numpy(read_features(path)) for path in paths]
    for path, each in zip(paths, features, strict=True):
        width = features[0].shape[1]
        require(each.shape[1] == width, f"{path} has features {each.shape[1]} wide, but {paths[0]} {width}.")
    regions = torch.tensor([len(each) for each in features])
    padded = torch.nn.utils.rnn.pad_sequence(features, batch_first=True)
    if regions.min() == regions.max():
        return {"features": padded}
    return {"features": padded, "visible": torch.arange(padded.shape[1]) < regions[:, None]}
