"""VL-BERT, and the two modules that RVL-BERT adds to it for spatial relations.

VL-BERT is a Hugging Face BERT that reads a text, then an image's regions, then an end element.

Shapes: B examples, T tokens, S image size, R regions, G cells on a grid's side, D feature width, H width,
V vocabulary. The masks "visible" and "is_token" are False for padding. The mask "hidden" is True for the
regions that the model must guess.
"""

from collections import OrderedDict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from purestep.models.backbones import ImageEncoder, get_image_features
from purestep.models.linear import Linear, linear
from purestep.models.region_features import RegionSet, encode_box_geometry, make_cell_boxes, make_regions

_VISUAL_SEGMENT = 2
_IMAGE_WORD, _HIDDEN_IMAGE_WORD, _END_WORD = range(3)  # the rows of `visual_words`


class VlBertModel(nn.Module):
    """VL-BERT's encoder. Each task adds its own heads, with `add_module`.

    Args:
        backbone: encodes the pixels. With None, the model reads features that were computed beforehand.
        feature_width: D.
        from_backbone: whether the features, cached or not, are a backbone's and not a detector's.
        pretrained: a `BertForPreTraining`, whose modules this model takes over.
        frequencies: the number of sines that encode each measure of a box.
        visual_gain: the first gain of the LayerNorms through which the visual parts join. At 0, the model
            starts as the BERT that it was.
    """

    def __init__(
        self,
        backbone: ImageEncoder | None,
        feature_width: int,
        from_backbone: bool,
        pretrained: Any,
        frequencies: int,
        visual_gain: float,
    ) -> None:
        super().__init__()
        config = pretrained.config
        self.width = config.hidden_size
        self._frequencies = frequencies
        self._init_std = config.initializer_range
        self._from_backbone = from_backbone
        self.backbone = backbone
        self.bert = pretrained.bert
        self.transform = pretrained.cls.predictions.transform
        self.bert.pooler = None
        segments = self.bert.embeddings.token_type_embeddings.weight.detach()
        # The regions' segment starts as a copy of the second text's.
        self.bert.embeddings.token_type_embeddings = nn.Embedding.from_pretrained(
            segments[[0, -1, -1]].clone(), freeze=False
        )
        self.region_projection = nn.Sequential(
            nn.Dropout(config.hidden_dropout_prob),
            Linear(8 * frequencies + feature_width, self.width),
            nn.ReLU(),
        )
        self.text_norm = nn.LayerNorm(self.width, config.layer_norm_eps)
        self.region_norm = nn.LayerNorm(self.width, config.layer_norm_eps)
        for norm in (self.text_norm, self.region_norm):
            nn.init.constant_(norm.weight, visual_gain)
        self.visual_words = nn.Parameter(torch.randn(3, self.width) * self._init_std)
        self.no_image = nn.Parameter(torch.randn(self.width) * self._init_std)
        self.hidden_appearance = nn.Parameter(torch.zeros(feature_width))

    def new_linear(self, outputs: int) -> Linear:
        """Returns a new layer from H to `outputs` for a head, initialised as BERT's layers are."""
        layer = Linear(self.width, outputs)
        nn.init.normal_(layer.weight, std=self._init_std)
        nn.init.zeros_(layer.bias)
        return layer

    def word_table(self) -> Tensor:
        """Returns the word embeddings, float [V, H]."""
        return self.bert.embeddings.word_embeddings.weight

    def word_logits(self, outputs: Tensor) -> Tensor:
        """Returns the logits of masked words, float [..., V], for the text's `outputs`, float [..., H].

        The model must have the parameter `word_bias`, which the task of pretraining adds.
        """
        return linear(self.transform(outputs), self.word_table(), self.word_bias)  # type: ignore[arg-type]

    def features(self, batch: dict[str, Tensor]) -> Tensor:
        """Returns the `batch`'s "features", float [B, R, D], or those of its "pixels", uint8 [B, S, S, 3]."""
        return get_image_features(self.backbone, batch)

    def regions(self, features: Tensor, batch: dict[str, Tensor]) -> RegionSet:
        """Returns the regions as `forward` takes them: the whole image and then its R regions, at width H.

        Args:
            features: what the method `features` has returned.
            batch: may have boxes, as `make_regions` takes them, and "hidden", bool [B, R].
        """
        appearance, boxes, visible = make_regions(features, batch, is_grid=self._from_backbone)
        hidden = batch.get("hidden", torch.zeros_like(visible))
        # Hidden regions are blacked out of pixels. Features that were computed beforehand still show them.
        if "rois" in batch and ("pixels" in batch or "hidden" not in batch):
            whole = features.mean(1)
        else:
            shown = visible & ~hidden
            whole = (appearance * shown[..., None]).sum(1) / shown.sum(1, keepdim=True).clamp(min=1)
        appearance = torch.cat(
            [whole[:, None], torch.where(hidden[..., None], self.hidden_appearance, appearance)], 1
        )
        boxes = torch.cat([make_cell_boxes(1, boxes.device).expand(len(boxes), 1, 4), boxes], 1)
        geometry = encode_box_geometry(boxes, self._frequencies)
        projected = self.region_projection(torch.cat([geometry, appearance], 2))
        return RegionSet(projected, boxes, F.pad(visible, (1, 0), value=True))

    def forward(
        self, batch: dict[str, Tensor], regions: RegionSet | None, beside_words: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the outputs for the text, float [B, T, H], and for the regions, float [B, R, H].

        Args:
            batch: has "tokens" and "segments", int64 [B, T], "is_token", bool [B, T], and perhaps "hidden",
                bool [B, R].
            regions: what the method `regions` has returned, or None for a text without an image. The whole
                image's output isn't returned.
            beside_words: float [B, T, H], the visual part of each word. By default it is the whole image.
        """
        tokens, segments, visible = batch["tokens"], batch["segments"], batch["is_token"]
        rows, length = tokens.shape
        if beside_words is None:
            beside_words = self.no_image if regions is None else regions.appearance[:, :1]
        elements = self.bert.embeddings.word_embeddings(tokens) + self.text_norm(beside_words)
        positions = torch.arange(length, device=tokens.device).expand(rows, -1)
        if regions is not None:
            count = regions.visible.shape[1]
            hidden = F.pad(batch.get("hidden", tokens.new_zeros(rows, count - 1)).bool(), (1, 0))
            words = torch.where(
                hidden[..., None], self.visual_words[_HIDDEN_IMAGE_WORD], self.visual_words[_IMAGE_WORD]
            )
            end = self.visual_words[_END_WORD].expand(rows, 1, -1)
            elements = torch.cat([elements, words + self.region_norm(regions.appearance), end], 1)
            # Regions have no order, so all of them share the position after the text.
            after_text = visible.sum(1, keepdim=True)
            positions = torch.cat([positions, after_text.expand(-1, count), after_text + 1], 1)
            segments = F.pad(segments, (0, count + 1), value=_VISUAL_SEGMENT)
            visible = torch.cat([visible, regions.visible, visible[:, :1]], 1)
        outputs = self.bert(
            inputs_embeds=elements, attention_mask=visible, token_type_ids=segments, position_ids=positions
        ).last_hidden_state
        return outputs[:, :length], outputs[:, length + 1 : -1]


def _make_batch_norm_layer(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(Linear(inputs, width), nn.BatchNorm1d(width), nn.ReLU())


class SpatialBranch(nn.Module):
    """RVL-BERT's module that mixes the coordinates of two boxes into the encoder's output.

    Args:
        width: H.
        dropout: the rate within the layers that fuse the two.
        one_more_layer: whether a linear layer and a ReLU stand between that dropout and the last layer.
    """

    def __init__(self, width: int, dropout: float, one_more_layer: bool = False) -> None:
        super().__init__()
        self.subject = _make_batch_norm_layer(4, width)
        self.object = _make_batch_norm_layer(4, width)
        self.both = nn.Sequential(*_make_batch_norm_layer(width, width), Linear(width, width))
        # The last layer keeps its name, so that weights from a model without the extra one load in place.
        layers = {"0": Linear(2 * width, width), "1": nn.ReLU(), "2": nn.Dropout(dropout)}
        if one_more_layer:
            layers["extra"] = nn.Sequential(Linear(width, width), nn.ReLU())
        layers["3"] = Linear(width, width)
        self.fusion = nn.Sequential(OrderedDict(layers))

    def forward(self, output: Tensor, subject: Tensor, object: Tensor) -> Tensor:
        """Returns float [B, H] for an `output` [B, H] and the boxes `subject` and `object` [B, 4]."""
        return self.fusion(torch.cat([output, self.both(self.subject(subject) + self.object(object))], 1))


class MaskAttention(nn.Module):
    """RVL-BERT's module that finds where in the image each of three phrases lies.

    Args:
        feature_width: D.
        width: H.
    """

    def __init__(self, feature_width: int, width: int) -> None:
        super().__init__()
        self.reduce = nn.Sequential(Linear(feature_width, width), nn.BatchNorm1d(width))
        self.per_phrase = nn.ModuleList(Linear(width, width) for _ in range(3))
        self.to_mask = Linear(width, 1)

    def forward(self, grid: Tensor, phrases: Tensor) -> tuple[Tensor, Tensor]:
        """Returns what each phrase sees, float [B, 3, H], and its mask, float32 [B, 3, G · G] from 0 to 1.

        Args:
            grid: the image's features, float [B, G, G, D].
            phrases: the embeddings of the subject, the predicate and the object, float [B, 3, H].
        """
        cells = self.reduce(grid.flatten(0, 2)).unflatten(0, (len(grid), -1))
        joint = [layer(cells + phrases[:, index, None]).relu() for index, layer in enumerate(self.per_phrase)]
        masks = self.to_mask(torch.stack(joint, 1))[..., 0].float()
        lowest, highest = masks.amin(2, keepdim=True), masks.amax(2, keepdim=True)
        masks = (masks - lowest) / (highest - lowest + 1e-6)
        return masks.to(cells.dtype) @ cells / cells.shape[1], masks
