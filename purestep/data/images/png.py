"""Writes pixels as PNG, for the samples that a run shows and the images that it generates."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from purestep.utils.writing import write_atomically


def png_bytes(pixels: np.ndarray) -> bytes:
    """Returns the content of a PNG file of `pixels`, which are uint8 [height, width, 3]."""
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def write_png(path: Path, pixels: np.ndarray) -> None:
    """Writes `pixels`, uint8 [height, width, 3], to a PNG file at `path`."""
    write_atomically(path, png_bytes(pixels))
