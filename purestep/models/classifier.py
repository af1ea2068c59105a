"""A linear classifier on pooled image features.

Shapes: B images, S image size, R regions, D feature width, C classes. A `visible` mask is False for padding.
"""

import math

from torch import Tensor, nn

from purestep.models.backbones import ImageEncoder, get_image_features
from purestep.models.linear import Linear


def pool_features(features: Tensor, visible: Tensor | None = None, class_token: bool = False) -> Tensor:
    """Returns the mean over each image's regions, float [B, D].

    Args:
        features: float [B, R, D].
        visible: bool [B, R], or None if there is no padding.
        class_token: whether a first region that stands before a square grid is a class token. That then
            weighs as much as the whole grid.
    """
    if visible is not None:
        return (features * visible[..., None]).sum(1) / visible.sum(1, keepdim=True)
    cells = math.isqrt(features.shape[1]) ** 2
    if class_token and cells < features.shape[1]:
        return (features[:, 0] + features[:, -cells:].mean(1)) / 2
    return features.mean(1)


class PooledImage(nn.Module):
    """The base of the models that see an image as one vector.

    Args:
        backbone: encodes the pixels. With None, the model reads features that were computed beforehand.
        from_backbone: whether the features, cached or not, are a backbone's and not a detector's.
    """

    def __init__(self, backbone: ImageEncoder | None, from_backbone: bool) -> None:
        super().__init__()
        self.backbone = backbone
        self._from_backbone = from_backbone

    def image_vector(self, batch: dict[str, Tensor]) -> Tensor:
        """Returns each image's vector, float [B, D].

        Args:
            batch: has "pixels", uint8 [B, S, S, 3], or "features", float [B, R, D], and perhaps "visible".
        """
        features = get_image_features(self.backbone, batch)
        return pool_features(features, batch.get("visible"), self._from_backbone)


class Classifier(PooledImage):
    """A linear layer on each image's vector.

    Args:
        backbone: as for `PooledImage`.
        from_backbone: as for `PooledImage`.
        width: D.
        classes: C.
        standardize: whether a BatchNorm without parameters stands before the head, which stays linear.
    """

    def __init__(
        self,
        backbone: ImageEncoder | None,
        from_backbone: bool,
        width: int,
        classes: int,
        standardize: bool = False,
    ) -> None:
        super().__init__(backbone, from_backbone)
        self.standardize = nn.BatchNorm1d(width, eps=1e-10, affine=False) if standardize else nn.Identity()
        self.head = Linear(width, classes)
        nn.init.normal_(self.head.weight, std=0.01)
        nn.init.zeros_(self.head.bias)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        """Returns the logits, float32 [B, C], for a `batch` as `image_vector` takes it."""
        return self.head(self.standardize(self.image_vector(batch))).float()
