"""A linear classifier on pooled image features. Shapes: B images, R regions, D feature width, C classes."""

import math

from torch import Tensor, nn

from purestep.models.backbones import ImageEncoder, image_features
from purestep.models.linear import Linear


def pooled(features: Tensor, visible: Tensor | None = None, class_token: bool = False) -> Tensor:
    """The mean of features [B, R, D]. A `class_token` before a square grid weighs as much as the grid."""
    if visible is not None:
        return (features * visible[..., None]).sum(1) / visible.sum(1, keepdim=True)
    cells = math.isqrt(features.shape[1]) ** 2
    if class_token and cells < features.shape[1]:
        return (features[:, 0] + features[:, -cells:].mean(1)) / 2
    return features.mean(1)


class PooledImage(nn.Module):
    """The base of models that see an image as one vector. Without a backbone they read features."""

    def __init__(self, backbone: ImageEncoder | None, from_backbone: bool) -> None:
        super().__init__()
        self.backbone, self._from_backbone = backbone, from_backbone

    def image_vector(self, batch: dict[str, Tensor]) -> Tensor:
        """[B, D]."""
        return pooled(image_features(self.backbone, batch), batch.get("visible"), self._from_backbone)


class Classifier(PooledImage):
    """To `standardize` is to put a BatchNorm without parameters before the head, which stays linear."""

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
        """Logits, float32 [B, C]."""
        return self.head(self.standardize(self.image_vector(batch))).float()
