"""RVL-BERT's two additions for spatial relations. Shapes: B examples, G cells a side, D and H widths."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from purestep.models.linear import Linear


def _normalised_layer(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(Linear(inputs, width), nn.BatchNorm1d(width), nn.ReLU())


class SpatialBranch(nn.Module):
    """Mixes the coordinates of two boxes into the encoder's output.

    `one_more_layer` puts a linear layer and a ReLU between the fusion's dropout and its last layer.
    """

    def __init__(self, width: int, dropout: float, one_more_layer: bool = False) -> None:
        super().__init__()
        self.subject, self.object = _normalised_layer(4, width), _normalised_layer(4, width)
        self.both = nn.Sequential(*_normalised_layer(width, width), Linear(width, width))
        # The last layer keeps its name, so that weights from a model without the extra one load in place.
        layers = {"0": Linear(2 * width, width), "1": nn.ReLU(), "2": nn.Dropout(dropout)}
        if one_more_layer:
            layers["extra"] = nn.Sequential(Linear(width, width), nn.ReLU())
        self.fusion = nn.Sequential(OrderedDict(layers | {"3": Linear(width, width)}))

    def forward(self, output: Tensor, subject: Tensor, object: Tensor) -> Tensor:
        """[B, H] and two boxes [B, 4] to [B, H]."""
        return self.fusion(torch.cat([output, self.both(self.subject(subject) + self.object(object))], 1))


class MaskAttention(nn.Module):
    """Finds where in the image each of three phrases lies."""

    def __init__(self, feature_width: int, width: int) -> None:
        super().__init__()
        self.reduce = nn.Sequential(Linear(feature_width, width), nn.BatchNorm1d(width))
        self.per_phrase = nn.ModuleList(Linear(width, width) for _ in range(3))
        self.to_mask = Linear(width, 1)

    def forward(self, grid: Tensor, phrases: Tensor) -> tuple[Tensor, Tensor]:
        """From [B, G, G, D] and phrases [B, 3, H]: what each sees [B, 3, H], and masks [B, 3, G · G]."""
        cells = self.reduce(grid.flatten(0, 2)).unflatten(0, (len(grid), -1))
        each = [layer(cells + phrases[:, index, None]).relu() for index, layer in enumerate(self.per_phrase)]
        masks = self.to_mask(torch.stack(each, 1))[..., 0].float()
        lowest, highest = masks.amin(2, keepdim=True), masks.amax(2, keepdim=True)
        masks = (masks - lowest) / (highest - lowest + 1e-6)
        return masks.to(cells.dtype) @ cells / cells.shape[1], masks
