"""Reads features that were computed beforehand: bottom-up TSV, VL-BERT's JSON, and .npy or .npz per image.

Shapes: R regions, D feature width, C detector classes. A box is x0, y0, x1, y1 in fractions of the sides.
"""

import base64
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from purestep.data.images import locations
from purestep.data.images.bottom_up_tsv import TSV_FIELDS
from purestep.utils.errors import UserError, require

REGION_SUFFIXES = (".npy", ".npz", ".json")
EXTENT = "extent"


@dataclass(frozen=True)
class Precomputed:
    """Features that were computed beforehand, for `Vision` to read instead of running a backbone.

    Attributes:
        path: a bottom-up TSV file, or a folder of those or of one file per image. It may count from the
            data's folder, which is also the default.
        image_size: for files with boxes in pixels that don't state their image's size. It is the
            (width, height) of all images, or "extent" to take the farthest edges of an image's boxes for
            the image's own.

    Example:
        >>> from purestep.tasks.catalogue import Precomputed
        >>> Precomputed("features/trainval.tsv", image_size=(640, 480)).image_size
        (640, 480)
    """

    path: str = "."
    image_size: Sequence[float] | str | None = None

    MUTABLE_ON_RESUME = ("path",)  # A run may change it when it resumes: digests guard the content.

    def __post_init__(self) -> None:
        size = self.image_size
        require(
            size in (None, EXTENT) or _is_width_and_height(size),
            f"Precomputed.image_size must be like (640, 480), {EXTENT!r} or None, not {size!r}.",
        )

    def root(self, data_folder: Path) -> Path:
        """Returns the features' file or folder, which is looked for in `data_folder` first."""
        path = Path(self.path).expanduser()
        root = data_folder / path if (data_folder / path).exists() else path
        require(root.exists(), f"Precomputed.path: there is no {path}, here or in {data_folder}.")
        return root


def _is_width_and_height(size: object) -> bool:
    if not isinstance(size, list | tuple) or len(size) != 2:
        return False
    return all(isinstance(side, int | float) and side > 0 for side in size)


class Regions(NamedTuple):
    """The regions of one image.

    Attributes:
        features: float32 [R, D], where D is 0 in a file of boxes alone.
        boxes: float32 [R, 4], if the file has them.
        classes: float32 [R, C], the detector's probabilities, if the file has them.
    """

    features: np.ndarray
    boxes: np.ndarray | None = None
    classes: np.ndarray | None = None


# Regions with their boxes as the file has them, and the image's width and height if the file has those.
_StoredRegions = tuple[Regions, np.ndarray | None]


def read_regions(
    location: str,
    image_size: Sequence[float] | str | None = EXTENT,
    measure_image: Callable[[], tuple[int, int]] | None = None,
) -> Regions:
    """Reads the regions of one image, with their boxes in fractions of the sides.

    Args:
        location: the path of a file, or a line's location from `index_tsv`.
        image_size: as in `Precomputed`. The default is for callers that don't use the boxes.
        measure_image: gives the image's width and height, where the run has the image.

    Example:
        >>> import tempfile
        >>> import numpy as np
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.savez(f"{folder}/a.npz", features=np.ones((1, 8)), boxes=[[0, 0, 320, 120]])
        ...     read_regions(f"{folder}/a.npz", image_size=(640, 480)).boxes.tolist()
        [[0.0, 0.0, 0.5, 0.25]]
    """
    (features, boxes, classes), sides = _read_as_stored(location)
    if boxes is None:
        return Regions(features, None, classes)
    if image_size == EXTENT:
        if sides is None:
            sides = np.maximum(boxes[:, 2:].max(0), 1)
    elif boxes.max() < 2:  # They are fractions, which a detector may let pass the edge a little.
        sides = np.ones(2)
    elif sides is None and image_size:
        sides = np.array(image_size, float)
    elif sides is None and measure_image:
        sides = np.array(measure_image(), float)
    elif sides is None:
        raise UserError(
            f"{location} has boxes in pixels, but not the image's size. Save image_w and image_h with them, "
            "or save them as fractions of the sides. If all images have one size, bind it, as in "
            f"Precomputed.image_size=(640, 480). With Precomputed.image_size={EXTENT!r}, the boxes' own "
            "extent stands in for it."
        )
    return Regions(features, (boxes / np.tile(sides, 2)).astype(np.float32), classes)


def name_regions(location: str) -> str:
    """Returns what messages call the regions at `location`: a file, or a byte in a TSV file."""
    if table := locations.container_of(location):
        return f"{table} at byte {locations.offset_of(location)}"
    return location


def _read_as_stored(location: str) -> _StoredRegions:
    try:
        if locations.container_of(location):
            cells = locations.read(location).split()
            return _decode_base64(dict(zip(TSV_FIELDS, cells, strict=False)))
        if location.lower().endswith(".json"):
            return _decode_base64(json.loads(Path(location).read_bytes()))
        loaded = np.load(location, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return _regions_from({"features": loaded})
        with loaded:
            if len(loaded.files) > 1:
                return _regions_from(dict(loaded))
            return _regions_from({"features": loaded[loaded.files[0]]})
    except Exception as error:  # numpy passes on whatever zipfile, zlib or its own parser raises.
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).removesuffix(".")
        raise UserError(f"Can't read the features {name_regions(location)}: {cause}.") from None


def _decode_base64(fields: dict[str, Any]) -> _StoredRegions:
    for name in fields.keys() & {"boxes", "features", "classes"}:
        values = np.frombuffer(base64.b64decode(fields[name]), "<f4")
        fields[name] = values.reshape(int(fields["num_boxes"]), -1)
    # An index for end-to-end training has boxes and classes alone.
    return _regions_from({"features": np.zeros((int(fields["num_boxes"]), 0))} | fields)


def _regions_from(fields: Mapping[str, Any]) -> _StoredRegions:
    """Takes the arrays from a file's fields, under any of their usual names, and checks their shapes."""
    stored_features = fields["feat"] if "feat" in fields else fields["features"]
    features = _flatten_grid(np.atleast_2d(stored_features)).astype(np.float32)
    require(len(features), f"their shape is {features.shape}, not [regions, width]")
    boxes = fields.get("boxes", fields.get("bbox"))
    sides = None
    if boxes is not None:
        require(boxes.shape == (len(features), 4), f"the boxes' shape is {boxes.shape}, not [regions, 4]")
        require(boxes.dtype.kind in "fiu", "the boxes aren't numbers")
        if "image_w" in fields:
            sides = np.array([float(fields["image_w"]), float(fields["image_h"])])
    classes = fields.get("classes")
    if classes is not None:
        require(classes.ndim == 2 and len(classes) == len(features), "the classes aren't [regions, classes]")
        classes = classes.astype(np.float32)
    return Regions(features, boxes, classes), sides


def _flatten_grid(features: np.ndarray) -> np.ndarray:
    """Returns [R, D], also from a grid [rows, columns, D], row by row, and from a batch of one image."""
    if features.ndim == 2:
        return features
    *batch, rows, columns, width = features.shape
    require(
        all(size == 1 for size in batch),
        f"their shape is {features.shape}, which holds several grids. Save one image in each file, with one "
        "vector for each region",
    )
    # A file doesn't name its axes. Channels outnumber a grid's sides, or else differ from two equal ones.
    require(
        width > max(rows, columns) or rows == columns != width or (rows == 1 and not batch),
        f"their shape is {features.shape}, so the channels may come first. Save them as [regions, width], "
        "with the channels last",
    )
    return features.reshape(rows * columns, width)
