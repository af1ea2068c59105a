"""Features that were computed beforehand: bottom-up TSV, VL-BERT's JSON, and .npy or .npz per image.

Shapes: R regions, D feature width, C detector classes. A box is x0, y0, x1, y1 in fractions of the sides.
"""

import base64
import hashlib
import json
import mmap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from purestep.data.images.stamps import remember_readings
from purestep.utils.derived_files import DerivedFile
from purestep.utils.errors import UserError, require
from purestep.utils.files import file_stamp
from purestep.utils.progress import Progress

REGION_SUFFIXES = (".npy", ".npz", ".json")
EXTENT = "extent"
_TSV_FIELDS = ("image_id", "image_w", "image_h", "num_boxes", "boxes", "features")
_ROW = "\0"  # Separates a TSV file's path from the byte range of one row.


@dataclass(frozen=True)
class Precomputed:
    """Features instead of a backbone: a bottom-up TSV, or a folder of those or of one file per image.

    `path` may count from the data's folder, which is also the default.
    `image_size` is for files with boxes in pixels that don't state their image's size: the (width, height)
    of all images, or "extent" to take the farthest edges of an image's boxes for its own.
    """

    path: str = "."
    image_size: Sequence[float] | str | None = None

    MUTABLE_ON_RESUME = ("path",)  # A run may change it when it resumes: digests guard the content.

    def __post_init__(self) -> None:
        size = self.image_size
        is_pair = isinstance(size, list | tuple) and len(size) == 2
        require(
            size in (None, EXTENT)
            or (is_pair and all(isinstance(x, int | float) and x > 0 for x in size or ())),
            f"Precomputed.image_size must be like (640, 480), {EXTENT!r} or None, not {size!r}.",
        )

    def root(self, data_folder: Path) -> Path:
        path = Path(self.path).expanduser()
        root = data_folder / path if (data_folder / path).exists() else path
        require(root.exists(), f"Precomputed.path: there is no {path}, here or in {data_folder}.")
        return root


class Regions(NamedTuple):
    features: np.ndarray  # float32 [R, D], where D is 0 in a file of boxes alone
    boxes: np.ndarray | None = None  # float32 [R, 4]
    classes: np.ndarray | None = None  # float32 [R, C], the detector's probabilities


# Regions with their boxes as the file has them, and the image's width and height if the file has those.
_Stored = tuple[Regions, np.ndarray | None]


def read_regions(
    reference: str,
    image_size: Sequence[float] | str | None = EXTENT,
    measure_image: Callable[[], tuple[int, int]] | None = None,
) -> Regions:
    """Reads the regions in a file, or in a row from `tsv_rows`.

    Args:
        image_size: as in `Precomputed`. The default is for callers that don't use the boxes.
        measure_image: gives the image's width and height, where the run has the image.
    """
    (features, boxes, classes), sides = _read_as_stored(reference)
    if boxes is None:
        return Regions(features, None, classes)
    if image_size == EXTENT:
        sides = np.maximum(boxes[:, 2:].max(0), 1) if sides is None else sides
    elif boxes.max() < 2:  # They are fractions, which a detector may let pass the edge a little.
        sides = np.ones(2)
    elif sides is None and image_size:
        sides = np.array(image_size, float)
    elif sides is None and measure_image:
        sides = np.array(measure_image(), float)
    elif sides is None:
        raise UserError(
            f"{reference} has boxes in pixels, but not the image's size. Save image_w and image_h with them, "
            "or save them as fractions of the sides. If all images have one size, bind it, as in "
            f"Precomputed.image_size=(640, 480). With Precomputed.image_size={EXTENT!r}, the boxes' own "
            "extent stands in for it."
        )
    return Regions(features, (boxes / np.tile(sides, 2)).astype(np.float32), classes)


def _read_as_stored(reference: str) -> _Stored:
    path, _, span = reference.partition(_ROW)
    try:
        if span:
            start, stop = map(int, span.split())
            cells = _mapped(path, file_stamp(path))[start:stop].split()
            return _decoded(dict(zip(_TSV_FIELDS, cells, strict=False)))
        if path.lower().endswith(".json"):
            return _decoded(json.loads(Path(path).read_bytes()))
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return _checked({"features": loaded})
        with loaded:
            return _checked(dict(loaded) if len(loaded.files) > 1 else {"features": loaded[loaded.files[0]]})
    except Exception as error:  # numpy passes on whatever zipfile, zlib or its own parser raises.
        where = f"{path} at byte {span.split()[0]}" if span else path
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UserError(f"Can't read the features {where}: {cause}.") from None


def _decoded(fields: dict[str, Any]) -> _Stored:
    for name in fields.keys() & {"boxes", "features", "classes"}:
        values = np.frombuffer(base64.b64decode(fields[name]), "<f4")
        fields[name] = values.reshape(int(fields["num_boxes"]), -1)
    # An index for end-to-end training has boxes and classes alone.
    return _checked({"features": np.zeros((int(fields["num_boxes"]), 0))} | fields)


def _checked(fields: Mapping[str, Any]) -> _Stored:
    features = _as_rows(np.atleast_2d(fields["feat" if "feat" in fields else "features"])).astype(np.float32)
    require(len(features), f"their shape is {features.shape}, not [regions, width]")
    boxes, classes = fields.get("boxes", fields.get("bbox")), fields.get("classes")
    sides = None
    if boxes is not None:
        require(boxes.shape == (len(features), 4), f"the boxes' shape is {boxes.shape}, not [regions, 4]")
        require(boxes.dtype.kind in "fiu", "the boxes aren't numbers")
        if "image_w" in fields:
            sides = np.array([float(fields["image_w"]), float(fields["image_h"])])
    if classes is not None:
        require(classes.ndim == 2 and len(classes) == len(features), "the classes aren't [regions, classes]")
        classes = classes.astype(np.float32)
    return Regions(features, boxes, classes), sides


def _as_rows(features: np.ndarray) -> np.ndarray:
    """[R, D], also from a grid [rows, columns, D], row by row, and from a batch of one image."""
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


@lru_cache(maxsize=64)
def _mapped(path: str, stamp: str) -> mmap.mmap:
    with Path(path).open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def tsv_files(root: Path) -> list[Path]:
    """The bottom-up files that `root` is or holds. Their parts are named like train.tsv.0."""
    return [
        file for file in (sorted(root.glob("*.tsv*")) if root.is_dir() else [root]) if _is_bottom_up(file)
    ]


def _is_bottom_up(file: Path) -> bool:
    with file.open("rb") as lines:
        cells = lines.readline(1000).split(b"\t")
    return len(cells) >= 5 and all(cell.replace(b".", b"").isdigit() for cell in cells[1:4])


def tsv_rows(file: Path, cache_dir: Path) -> dict[str, tuple[str, str]]:
    """For each image id, its row's reference and digest. Only the first call reads the file through."""
    path = str(file.resolve())
    stamp = file_stamp(path)
    index = DerivedFile.for_content(file, cache_dir, "indexes", ".json")
    rows = index.read(json.load)
    if rows is None:
        rows = _index(file)
        index.save_json(rows)
    located = {name: (f"{path}{_ROW}{start} {stop}", digest) for name, (start, stop, digest) in rows.items()}
    remember_readings((reference, stamp, digest) for reference, digest in located.values())
    return located


def is_row(reference: str) -> bool:
    """Tells a row from `tsv_rows` from a file's path, and from an image's place in a container."""
    return reference.count(_ROW) == 1


def read_row_digest(reference: str) -> str:
    """Returns the digest of what now stands where `tsv_rows` has found a row."""
    path, _, span = reference.partition(_ROW)
    start, stop = map(int, span.split())
    with Path(path).open("rb") as file:
        file.seek(start)
        return _row_digest(file.read(stop - start))


def _row_digest(line: bytes) -> str:
    return hashlib.sha256(line.strip()).hexdigest()[:16]


def _index(file: Path) -> dict[str, tuple[int, int, str]]:
    rows, start, width = {}, 0, 0
    with (
        file.open("rb") as lines,
        Progress(f"indexing {file.name}", file.stat().st_size, "bytes") as progress,
    ):
        for number, line in enumerate(lines, 1):
            if cells := line.split():
                count = int(cells[3]) if len(cells) >= 6 and cells[3].isdigit() else 0
                feature_bytes = len(cells[5].rstrip(b"=")) * 3 // 4 if count else 0
                width = width or feature_bytes // max(1, 4 * count)
                require(
                    count and len(cells[5]) % 4 == 0 and feature_bytes == 4 * count * width,
                    f"{file}, line {number}: expected {', '.join(_TSV_FIELDS)}, as wide as in line 1. "
                    f"Is the file cut off?",
                )
                name = cells[0].decode("utf-8-sig", "replace")
                rows[name] = (start, start + len(line), _row_digest(line))
            start += len(line)
            progress.advance(len(line))
    return rows
