"""Turns image features into regions with boxes.

Shapes: B images, R regions, D feature width, G cells on a grid's side. A box is x0, y0, x1, y1 in fractions
of the image's sides. A `visible` mask is False for padding.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from purestep.utils.errors import require

_ROI_SAMPLES = 14  # points on each side of a box


class RegionSet(NamedTuple):
    """The regions of a batch's images.

    Attributes:
        appearance: their features, float [B, R, D].
        boxes: float [B, R, 4].
        visible: bool [B, R].
    """

    appearance: Tensor
    boxes: Tensor
    visible: Tensor


def extract_grid(features: Tensor) -> Tensor:
    """Returns the square grid, float [B, G, G, D], with which a backbone's `features` [B, R, D] end."""
    side = math.isqrt(features.shape[1])
    return features[:, -side * side :].unflatten(1, (side, side))


def average_over_boxes(grid: Tensor, boxes: Tensor) -> Tensor:
    """Returns the mean of the `grid` [B, G, G, D] in each of the `boxes` [B, R, 4], as float [B, R, D].

    The result is that of RoIAlign to 14 x 14 and then the mean. Both are linear and work on each axis alone,
    so together they are one product. Unlike torchvision's kernel, that works under `torch.func` and has a
    deterministic backward pass.
    """
    side = grid.shape[1]
    steps = (torch.arange(_ROI_SAMPLES, device=boxes.device) + 0.5) / _ROI_SAMPLES
    points = (boxes[..., :2, None] + (boxes[..., 2:, None] - boxes[..., :2, None]) * steps) * side - 0.5
    distances = points.clamp(0, side - 1)[..., None] - torch.arange(side, device=boxes.device)
    across, down = (1 - distances.abs()).relu().mean(3).unbind(2)  # each column's and row's weight, [B, R, G]
    return (down[..., None] * across[..., None, :]).flatten(2).to(grid.dtype) @ grid.flatten(1, 2)


def make_cell_boxes(side: int, device: torch.device) -> Tensor:
    """Returns the boxes of a grid's cells row by row, float32 [G · G, 4] on `device`, where G is `side`."""
    indices = torch.arange(side, device=device)
    corners = torch.cartesian_prod(indices, indices).flip(1)
    return torch.cat([corners, corners + 1], 1) / side


def compute_cell_coverage(boxes: Tensor, side: int) -> Tensor:
    """Returns each cell's share inside each of the `boxes` [B, R, 4], float [B, R, G · G]. G is `side`."""
    cells = make_cell_boxes(side, boxes.device)
    boxes = boxes[..., None, :]
    overlap = torch.minimum(boxes[..., 2:], cells[:, 2:]) - torch.maximum(boxes[..., :2], cells[:, :2])
    return (overlap.relu() * side).prod(-1)


def make_regions(features: Tensor, batch: dict[str, Tensor], is_grid: bool) -> RegionSet:
    """Returns the features as regions, each with a box.

    Args:
        features: float [B, R, D].
        batch: may have "rois" with "rois_visible", the boxes over which a grid of features is averaged, or
            "boxes" with "visible", which belong to the features as they are.
        is_grid: whether the features end with a square grid. Without boxes in the batch, they then get the
            boxes of its cells.
    """
    visible = batch.get("visible")
    if "rois" in batch:
        require(
            "boxes" not in batch and visible is None,
            "Pooling over boxes needs a backbone's grid of features.",
        )
        boxes, visible = batch["rois"], batch.get("rois_visible")
        features = average_over_boxes(extract_grid(features), boxes)
    elif "boxes" in batch:
        boxes = batch["boxes"]
    else:
        side = math.isqrt(features.shape[1]) if is_grid else 0
        # A class token, or a region that came without a box, stands for the whole image.
        whole = make_cell_boxes(1, features.device).expand(features.shape[1] - side * side, -1)
        boxes = torch.cat([whole, make_cell_boxes(side, features.device)]).expand(len(features), -1, -1)
    if visible is None:
        visible = boxes.new_ones(boxes.shape[:2], dtype=torch.bool)
    return RegionSet(features, boxes, visible)


def encode_box_geometry(boxes: Tensor, frequencies: int) -> Tensor:
    """Returns sines and cosines, float [B, R, 8 · `frequencies`], of the `boxes`' centres and sizes.

    The boxes are float [B, R, 4]. As in VL-BERT, the angles count hundredths of the image's sides.
    """
    measures = 100 * torch.cat([(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]], -1)
    angles = measures[..., None] / 1000 ** (torch.arange(frequencies, device=boxes.device) / frequencies)
    return torch.cat([angles.sin(), angles.cos()], -1).flatten(2)
