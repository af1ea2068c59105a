"""Turns an image file's bytes into upright RGB pixels."""

import hashlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from purestep.data.images import locations
from purestep.data.images.signatures import why_unreadable
from purestep.utils.errors import UserError

MAX_PIXELS = 150_000_000
FULL_SIZE = 1 << 16  # a `short_side` at which no image is scaled down

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS takes its place.


def read_image(location: str) -> bytes:
    try:
        return locations.read(location)
    except OSError as error:
        raise UserError(f"Can't read the image {locations.name_of(location)}: {error}.") from None


def decode_image(content: bytes, location: str, short_side: int, bits: int | None = None) -> Image.Image:
    """Returns the image, which may be scaled down, but not below `short_side`.

    `bits` says how many of a 16-bit image's bits make white. `location` is for messages.
    """
    with _opened(content, location, short_side) as (image, has_16_bits):
        if has_16_bits and bits not in (None, 16) and not image.mode.startswith("I"):
            raise ValueError(
                "Pillow keeps only the upper 8 of 16 bits in a colour image. Save it with 8 bits"
            )
        return _as_rgb(image, bits or 16)


def describe_pixels(content: bytes, location: str) -> tuple[str, int]:
    """Returns a digest that is the same however the picture is stored, and the bits that it needs.

    The bits are 0 unless the image has 16.
    """
    with _opened(content, location, FULL_SIZE) as (image, has_16_bits):
        is_grey = image.mode.startswith("I;16")
        pixels = np.asarray(image).astype("<u2") if is_grey else np.asarray(_as_rgb(image, 16))
        digest = hashlib.sha256(repr(pixels.shape).encode())
        digest.update(np.ascontiguousarray(pixels).data)
        bits = max(1, int(pixels.max()).bit_length() + (0 if is_grey else 8)) if has_16_bits else 0
        return digest.hexdigest()[:16], bits


@contextmanager
def _opened(content: bytes, location: str, short_side: int) -> Iterator[tuple[Image.Image, bool]]:
    """Yields the upright image, and whether the file has 16 bits for a value."""
    try:
        with Image.open(io.BytesIO(content)) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"{file.width} x {file.height} pixels are past the limit of {MAX_PIXELS:,}")
            is_deep_colour = file.format in ("PNG", "TIFF") and any(";16" in str(x.args) for x in file.tile)
            file.draft(None, (short_side, short_side))  # A large JPEG then decodes at 1/2, 1/4 or 1/8.
            file.load()
            ImageOps.exif_transpose(file, in_place=True)
            yield file, is_deep_colour or file.mode.startswith("I;16")
            return
    except UnidentifiedImageError:
        cause = why_unreadable(content)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = str(error).rstrip(".")
    raise UserError(f"Can't read the image {locations.name_of(location)}: {cause}.")


def _as_rgb(image: Image.Image, bits: int) -> Image.Image:
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no known range. Save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16 bits, which convert() would clip instead of scale.
        values = np.asarray(image)
        if int(values.max()) >> bits:
            raise ValueError(
                f"it has the value {values.max()}, which is more than {bits} bits (Data.image_bits)"
            )
        image = Image.fromarray((values >> (bits - 8)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
