"""Turns image features into regions with boxes.

Shapes: B images, R regions, D feature width, G cells on a grid's side. A box is x0, y0, x1, y1 in fractions
of the image's sides.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from purestep.utils.errors import require

_ROI_SAMPLES = 14


class RegionSet(NamedTuple):
    appearance: Tensor  # [B, R, D]
    boxes: Tensor  # [B, R, 4]
    visible: Tensor  # bool [B, R], False for padding


def grid_of(features: Tensor) -> Tensor:
    """[B, G, G, D]: the square grid with which a backbone's features end."""
    side = math.isqrt(features.shape[1])
    return features[:, -side * side :].unflatten(1, (side, side))


def roi_means(grid: Tensor, boxes: Tensor) -> Tensor:
    """RoIAlign to 14 x 14 and then the mean, [B, R, D].

    Both are linear and work on each axis alone, so together they are one product. Unlike torchvision's
    kernel, that works under `torch.func` and has a deterministic backward pass.
    """
    side = grid.shape[1]
    steps = (torch.arange(_ROI_SAMPLES, device=boxes.device) + 0.5) / _ROI_SAMPLES
    points = (boxes[..., :2, None] + (boxes[..., 2:, None] - boxes[..., :2, None]) * steps) * side - 0.5
    distances = points.clamp(0, side - 1)[..., None] - torch.arange(side, device=boxes.device)
    across, down = (1 - distances.abs()).relu().mean(3).unbind(2)
    return (down[..., None] * across[..., None, :]).flatten(2).to(grid.dtype) @ grid.flatten(1, 2)


def cell_boxes(side: int, device: torch.device) -> Tensor:
    """[G · G, 4], row by row."""
    corners = torch.cartesian_prod(*[torch.arange(side, device=device)] * 2).flip(1)
    return torch.cat([corners, corners + 1], 1) / side


def coverage(boxes: Tensor, side: int) -> Tensor:
    """[B, R, G · G]: the fraction of each cell that lies inside each box."""
    cells, boxes = cell_boxes(side, boxes.device), boxes[..., None, :]
    overlap = torch.minimum(boxes[..., 2:], cells[:, 2:]) - torch.maximum(boxes[..., :2], cells[:, :2])
    return (overlap.relu() * side).prod(-1)


def regions_of(features: Tensor, batch: dict[str, Tensor], is_grid: bool) -> RegionSet:
    """Pools over the batch's `rois`, or takes its `boxes` as they are, or else those of a grid's cells."""
    visible = batch.get("visible")
    if "rois" in batch:
        require(
            "boxes" not in batch and visible is None,
            "Pooling over boxes needs a backbone's grid of features.",
        )
        boxes, visible = batch["rois"], batch.get("rois_visible")
        features = roi_means(grid_of(features), boxes)
    elif "boxes" in batch:
        boxes = batch["boxes"]
    else:
        side = math.isqrt(features.shape[1]) if is_grid else 0
        # A class token, or a region that came without a box, stands for the whole image.
        whole = cell_boxes(1, features.device).expand(features.shape[1] - side * side, -1)
        boxes = torch.cat([whole, cell_boxes(side, features.device)]).expand(len(features), -1, -1)
    return RegionSet(
        features, boxes, boxes.new_ones(boxes.shape[:2], dtype=torch.bool) if visible is None else visible
    )


def box_geometry(boxes: Tensor, frequencies: int) -> Tensor:
    """[B, R, 8 · frequencies]: sines and cosines of each box's centre and size, in hundredths."""
    measures = 100 * torch.cat([(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]], -1)
    angles = measures[..., None] / 1000 ** (torch.arange(frequencies, device=boxes.device) / frequencies)
    return torch.cat([angles.sin(), angles.cos()], -1).flatten(2)
