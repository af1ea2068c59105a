"""The VirTex captioner: an image encoder and a text decoder."""

from torch import Tensor, nn

from purestep.models.backbones import ImageEncoder
from purestep.models.decoder import Memory, TextDecoder


class CaptionModel(nn.Module):
    """Without a backbone, it reads features that were computed beforehand."""

    def __init__(self, backbone: ImageEncoder | None, decoder: TextDecoder) -> None:
        super().__init__()
        self.backbone, self.decoder = backbone, decoder

    def encode(self, batch: dict[str, Tensor]) -> list[Memory]:
        """Reads `pixels`, uint8 [B, S, S, 3], or `features` [B, R, D] and optionally `visible` [B, R]."""
        features = batch["features"] if self.backbone is None else self.backbone(batch["pixels"])
        return self.decoder.remember(features, batch.get("visible"))
