"""The VirTex captioner: an image encoder and a text decoder, and for bicaptioning a backward one."""

import copy

from torch import Tensor, nn

from purestep.models.backbones import ImageEncoder, image_features
from purestep.models.decoder import Memory, TextDecoder


class CaptionModel(nn.Module):
    """Without a backbone, it reads features that were computed beforehand."""

    def __init__(self, backbone: ImageEncoder | None, decoder: TextDecoder) -> None:
        super().__init__()
        self.backbone, self.decoder = backbone, decoder

    def encode(self, batch: dict[str, Tensor]) -> list[Memory]:
        """Reads `pixels`, uint8 [B, S, S, 3], or `features` [B, R, D] and optionally `visible` [B, R]."""
        return self.decoder.remember(image_features(self.backbone, batch), batch.get("visible"))


class BicaptionModel(CaptionModel):
    """The backward decoder starts as a copy of the layers, and shares projection, embedding and output."""

    def __init__(self, backbone: ImageEncoder | None, decoder: TextDecoder) -> None:
        super().__init__(backbone, decoder)
        shared = (
            decoder.visual_projection,
            decoder.words,
            decoder.positions,
            decoder.embedding_norm,
            decoder.output_bias,
        )
        self.backward = copy.deepcopy(decoder, {id(part): part for part in shared})
