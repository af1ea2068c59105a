"""The tensors in which a batch holds its images: pixels, or the features of regions, padded to one length.

Shapes: B images, S image size, R regions, D feature width, C detector classes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from purestep.data.images.image_files import ImageFiles, Images
from purestep.data.images.regions import Regions, name_regions, read_regions
from purestep.data.order import Visit
from purestep.tasks.interface import Stage
from purestep.utils.errors import UserError

Inputs = dict[str, Tensor]


@dataclass(frozen=True)
class ImageReader:
    """The functions that give a model its images. `Vision.build_reader` makes them.

    Their `Inputs` are `pixels`, uint8 [B, S, S, 3], or `features`, float32 [B, R, D], with `visible`,
    bool [B, R], if R varies. Precomputed regions may bring `boxes` [B, R, 4] and `classes` [B, R, C].

    Attributes:
        read_plain: gives the images with some indices, without augmentation.
        read_augmented: does the work of `read_for_training`, if the images are augmented.
    """

    read_plain: Callable[[Sequence[int]], Inputs]
    read_augmented: Callable[[Sequence[Visit]], tuple[Inputs, list[bool]]] | None = None

    def read_for_training(self, visits: Sequence[Visit]) -> tuple[Inputs, list[bool]]:
        """Returns the inputs for a batch's `visits`, and for each image whether it is mirrored."""
        if self.read_augmented:
            return self.read_augmented(visits)
        return self.read_plain([visit.example for visit in visits]), [False] * len(visits)


def region_files(images: Images) -> Sequence[str]:
    """Returns the location of each image's features, for `images` that stand for precomputed features."""
    assert isinstance(images, ImageFiles)
    return images.paths  # type: ignore[return-value]


def stack_arrays(arrays: Sequence[np.ndarray]) -> Tensor:
    """Returns `arrays` of one shape as a tensor with a new first axis."""
    return torch.from_numpy(np.stack(arrays))


def read_padded_regions(
    files: Sequence[str], width: int, image_size: Sequence[float] | str | None, stage: Stage
) -> Inputs:
    """Reads a batch of precomputed regions, with as many of their arrays as the files have.

    Args:
        files: the location of each image's features.
        width: D, which all of them must have.
        image_size: as in `Precomputed`.
        stage: says to which length R is padded.
    """
    batch = [read_regions(file, image_size) for file in files]
    first_widths = _widths_of(batch[0])
    for file, regions in zip(files, batch, strict=True):
        widths = _widths_of(regions)
        if widths["features"] != width:
            raise UserError(f"{name_regions(file)!r} has features {widths['features']} wide, not {width}.")
        if widths != first_widths:
            raise UserError(
                f"{name_regions(file)!r} has the widths {widths}, but {name_regions(files[0])!r} has "
                f"{first_widths}."
            )
    names = [name for name, array_width in first_widths.items() if array_width]
    return pad_arrays({name: [getattr(regions, name) for regions in batch] for name in names}, stage)


def _widths_of(regions: Regions) -> dict[str, int | None]:
    return {name: None if array is None else array.shape[1] for name, array in regions._asdict().items()}


def pad_arrays(columns: dict[str, list[np.ndarray]], stage: Stage) -> Inputs:
    """Stacks each image's arrays into a batch, with zeros after the last region of a shorter one.

    Args:
        columns: for each name, an array [R, width] for each image.
        stage: says to which length R is padded, if it varies.

    Returns:
        A tensor [B, R, width] for each name. If R varies, also `visible`, bool [B, R], False for padding.
    """
    counts = [len(array) for array in next(iter(columns.values()))]
    varies = min(counts) < max(counts)
    length = stage.padded_length(max(counts)) if varies else counts[0]
    inputs = {}
    for name, arrays in columns.items():
        padded = [np.pad(array, ((0, length - len(array)), (0, 0))) for array in arrays]
        inputs[name] = stack_arrays(padded).contiguous()
    if varies:
        inputs["visible"] = torch.arange(length) < torch.tensor(counts)[:, None]
    return inputs
