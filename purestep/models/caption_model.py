"""The VirTex captioner: an image encoder and a text decoder, and for bicaptioning a backward one."""

import copy

from torch import Tensor, nn

from purestep.models.backbones import ImageEncoder, image_features
from purestep.models.region_features import grid_of, roi_means
from purestep.models.text_decoder import Memory, TextDecoder


class CaptionModel(nn.Module):
    """Without a backbone, it reads features that were computed beforehand."""

    def __init__(self, backbone: ImageEncoder | None, decoder: TextDecoder) -> None:
        super().__init__()
        self.backbone, self.decoder = backbone, decoder

    def regions(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        """Features [B, R, D] and perhaps `visible` [B, R]: the batch's, pooled over any `rois`."""
        features = image_features(self.backbone, batch)
        if "rois" in batch:
            return roi_means(grid_of(features), batch["rois"]), batch.get("rois_visible")
        return features, batch.get("visible")

    def encode(self, batch: dict[str, Tensor]) -> list[Memory]:
        return self.decoder.precompute_cross_attention(*self.regions(batch))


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
