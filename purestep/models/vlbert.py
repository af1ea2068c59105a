"""VL-BERT: a Hugging Face BERT that reads a text, then an image's regions, then an end element.

Shapes: B examples, T tokens, R regions, D feature width, H width.
"""

from typing import Any

import torch
from torch import Tensor, nn

from purestep.models.backbones import ImageEncoder, image_features
from purestep.models.linear import Linear, linear
from purestep.models.region_features import RegionSet, box_geometry, cell_boxes, regions_of

_VISUAL_SEGMENT = 2
_IMAGE_WORD, _HIDDEN_IMAGE_WORD, _END_WORD = range(3)


class VlBertModel(nn.Module):
    """`pretrained` is a `BertForPreTraining`. Each task adds its heads, with `add_module`.

    The visual parts join through LayerNorms whose gains start at `visual_gain`. At 0, the model starts
    as the BERT that it was.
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
        self.width, self._frequencies, self._init_std = (
            config.hidden_size,
            frequencies,
            config.initializer_range,
        )
        self.backbone, self.bert, self.transform = (
            backbone,
            pretrained.bert,
            pretrained.cls.predictions.transform,
        )
        self.bert.pooler, self._from_backbone = None, from_backbone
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
        self.text_norm, self.region_norm = (nn.LayerNorm(self.width, config.layer_norm_eps) for _ in range(2))
        for norm in (self.text_norm, self.region_norm):
            nn.init.constant_(norm.weight, visual_gain)
        self.visual_words = nn.Parameter(torch.randn(3, self.width) * self._init_std)
        self.no_image = nn.Parameter(torch.randn(self.width) * self._init_std)
        self.hidden_appearance = nn.Parameter(torch.zeros(feature_width))

    def new_linear(self, outputs: int) -> Linear:
        layer = Linear(self.width, outputs)
        nn.init.normal_(layer.weight, std=self._init_std)
        nn.init.zeros_(layer.bias)
        return layer

    def word_table(self) -> Tensor:
        return self.bert.embeddings.word_embeddings.weight

    def word_logits(self, outputs: Tensor) -> Tensor:
        """BERT's head for masked words, which needs the `word_bias` that pretraining adds."""
        return linear(self.transform(outputs), self.word_table(), self.word_bias)  # type: ignore[arg-type]

    def features(self, batch: dict[str, Tensor]) -> Tensor:
        return image_features(self.backbone, batch)

    def regions(self, features: Tensor, batch: dict[str, Tensor]) -> RegionSet:
        """The whole image, then its regions, as [B, 1 + R, H]. Those in `hidden` [B, R] are masked."""
        appearance, boxes, visible = regions_of(features, batch, is_grid=self._from_backbone)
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
        boxes = torch.cat([cell_boxes(1, boxes.device).expand(len(boxes), 1, 4), boxes], 1)
        projected = self.region_projection(torch.cat([box_geometry(boxes, self._frequencies), appearance], 2))
        return RegionSet(projected, boxes, nn.functional.pad(visible, (1, 0), value=True))

    def forward(
        self, batch: dict[str, Tensor], regions: RegionSet | None, beside_words: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The outputs for the text [B, T, H], and for the regions after the whole image [B, R, H].

        The batch has `tokens`, `segments` and `is_token`, all [B, T]. Each word is joined by the whole
        image, or by `beside_words` [B, T, H].
        """
        tokens, segments, visible = batch["tokens"], batch["segments"], batch["is_token"]
        rows, length = tokens.shape
        if beside_words is None:
            beside_words = self.no_image if regions is None else regions.appearance[:, :1]
        elements = self.bert.embeddings.word_embeddings(tokens) + self.text_norm(beside_words)
        positions = torch.arange(length, device=tokens.device).expand(rows, -1)
        if regions is not None:
            count = regions.visible.shape[1]
            hidden = nn.functional.pad(batch.get("hidden", tokens.new_zeros(rows, count - 1)).bool(), (1, 0))
            words = torch.where(
                hidden[..., None], self.visual_words[_HIDDEN_IMAGE_WORD], self.visual_words[_IMAGE_WORD]
            )
            end = self.visual_words[_END_WORD].expand(rows, 1, -1)
            elements = torch.cat([elements, words + self.region_norm(regions.appearance), end], 1)
            after_text = visible.sum(1, keepdim=True)
            positions = torch.cat([positions, after_text.expand(-1, count), after_text + 1], 1)
            segments = nn.functional.pad(segments, (0, count + 1), value=_VISUAL_SEGMENT)
            visible = torch.cat([visible, regions.visible, visible[:, :1]], 1)
        outputs = self.bert(
            inputs_embeds=elements, attention_mask=visible, token_type_ids=segments, position_ids=positions
        ).last_hidden_state
        return outputs[:, :length], outputs[:, length + 1 : -1]
