"""The VirTex captioner: an image encoder and a text decoder, and for bicaptioning a backward decoder too.

Shapes: B images, S image size, R regions, D feature width. A `visible` mask is False for padding.
"""

import copy

from torch import Tensor, nn

from purestep.models.backbones import ImageEncoder, get_image_features
from purestep.models.region_features import average_over_boxes, extract_grid
from purestep.models.text_decoder import Memory, TextDecoder


class CaptionModel(nn.Module):
    """A model that writes captions for images.

    Args:
        backbone: encodes the pixels. With None, the model reads features that were computed beforehand.
        decoder: predicts each next token.
    """

    def __init__(self, backbone: ImageEncoder | None, decoder: TextDecoder) -> None:
        super().__init__()
        self.backbone = backbone
        self.decoder = decoder

    def regions(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        """Returns the images' regions: their features, float [B, R, D], and `visible`, bool [B, R] or None.

        Args:
            batch: has "pixels", uint8 [B, S, S, 3], or "features" and perhaps "visible". If it has the boxes
                "rois", float [B, R, 4], each region is the mean of the features in one box.
        """
        features = get_image_features(self.backbone, batch)
        if "rois" in batch:
            return average_over_boxes(extract_grid(features), batch["rois"]), batch.get("rois_visible")
        return features, batch.get("visible")

    def encode(self, batch: dict[str, Tensor]) -> list[Memory]:
        """Returns, for each layer of the decoder, the keys and values of the `batch`'s regions."""
        return self.decoder.precompute_cross_attention(*self.regions(batch))


class BicaptionModel(CaptionModel):
    """A caption model with a second decoder, `backward`, which reads captions from their end.

    That decoder starts with a copy of the first one's layers. The two share the visual projection, the
    embeddings and the output layer.
    """

    def __init__(self, backbone: ImageEncoder | None, decoder: TextDecoder) -> None:
        super().__init__(backbone, decoder)
        shared_parts = (
            decoder.visual_projection,
            decoder.words,
            decoder.positions,
            decoder.embedding_norm,
            decoder.output_bias,
        )
        # deepcopy takes what its memo holds as copied already.
        self.backward = copy.deepcopy(decoder, memo={id(part): part for part in shared_parts})
