"""Turns an image file's bytes into upright RGB pixels, or explains why that can't be done."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from purestep.data.images import locations
from purestep.utils.errors import UserError
from purestep.utils.hashing import hash_parts

MAX_PIXELS = 150_000_000
FULL_SIZE = 1 << 16  # a `short_side` at which no image is scaled down

_CONVERT = "Convert it to JPEG or PNG, for example with {}, and move the original away"
_MAGICK = _CONVERT.format("`magick mogrify -format jpg FILE`")
# The first bytes of files that Pillow can't open, each with what to tell the user.
_UNREADABLE_FORMATS = (
    (rb"\Z", "it is empty. Copy or download it again"),
    (rb"....ftypavi[fs]", "it is AVIF, and either damaged or in need of Pillow 11.3 or later"),
    (rb"....ftyp(he[iv][cxms]|m[is]f1)", f"it is HEIC (HEIF), which Pillow can't read. {_MAGICK}"),
    (rb"\xff\x0a|\0\0\0\x0cJXL ", f"it is JPEG XL, which Pillow can't read. {_MAGICK}"),
    (
        rb"....ftypcrx |II\*\0....CR|II(RO|RS|U\0)|FUJIFILMCCD-RAW",
        f"it is a camera's RAW file. {_CONVERT.format('darktable')}",
    ),
    (rb".{128}DICM", f"it is DICOM, which Pillow can't read. {_CONVERT.format('dcm2img')}"),
    (rb"\x76\x2f\x31\x01|#\?RADIANCE", f"it is OpenEXR or Radiance HDR, which Pillow can't read. {_MAGICK}"),
    (rb"%PDF-", f"it is a PDF document. {_CONVERT.format('pdftoppm')}"),
    (
        rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI ",
        "it is a video. Save a frame as JPEG, for example with ffmpeg",
    ),
    (rb"version https://git-lfs", "it is a Git LFS pointer. Fetch the image with `git lfs pull`"),
    (rb"(?i:\s*<(!doctype html|html))", "it is a web page, as a failed download leaves. Download it again"),
    (rb".*<svg\b", f"it is an SVG drawing. {_CONVERT.format('rsvg-convert')}"),
)

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS takes its place.


def read_image(location: str) -> bytes:
    """Returns the bytes of the image at `location`, or raises a `UserError` that names it."""
    try:
        return locations.read(location)
    except OSError as error:
        raise UserError(f"Can't read the image {locations.name_of(location)}: {error}.") from None


def decode_image(content: bytes, location: str, short_side: int, bits: int | None = None) -> Image.Image:
    """Returns an image upright and in RGB, with any transparency on white.

    Args:
        content: the bytes of the image's file.
        location: where they are from, for messages.
        short_side: the image may be scaled down, which is quicker, but not below this many pixels.
        bits: how many of a 16-bit image's bits make white. By default all do.

    Example:
        >>> import io
        >>> from PIL import Image
        >>> file = io.BytesIO()
        >>> Image.new("L", (8, 6), 100).save(file, "PNG")
        >>> decode_image(file.getvalue(), "grey.png", FULL_SIZE).getpixel((0, 0))
        (100, 100, 100)
    """
    with _open_upright(content, location, short_side) as (image, has_16_bits):
        if has_16_bits and bits not in (None, 16) and not image.mode.startswith("I"):
            raise ValueError(
                "Pillow keeps only the upper 8 of 16 bits in a colour image. Save it with 8 bits"
            )
        return _convert_to_rgb(image, bits or 16)


def describe_pixels(content: bytes, location: str) -> tuple[str, int]:
    """Decodes `content`, the bytes of the image at `location`, to tell what it shows.

    Returns:
        A digest that is the same however the picture is stored, and the bits that its largest value needs.
        The bits are 0 unless the image has 16.
    """
    with _open_upright(content, location, FULL_SIZE) as (image, has_16_bits):
        is_deep_grey = image.mode.startswith("I;16")
        pixels = np.asarray(image).astype("<u2") if is_deep_grey else np.asarray(_convert_to_rgb(image, 16))
        digest = hash_parts([repr(pixels.shape).encode(), np.ascontiguousarray(pixels).data], digits=16)
        if not has_16_bits:
            return digest, 0
        dropped_bits = 0 if is_deep_grey else 8  # Pillow keeps only the upper half of a colour's bits.
        return digest, max(1, int(pixels.max()).bit_length() + dropped_bits)


@contextmanager
def _open_upright(content: bytes, location: str, short_side: int) -> Iterator[tuple[Image.Image, bool]]:
    """Yields the upright image, and whether the file has 16 bits for a value.

    A `ValueError` in the block also becomes a `UserError` that names the image.
    """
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
        cause = _explain_unknown_format(content)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = str(error).rstrip(".")
    raise UserError(f"Can't read the image {locations.name_of(location)}: {cause}.")


def _explain_unknown_format(content: bytes) -> str:
    for pattern, cause in _UNREADABLE_FORMATS:
        if re.match(pattern, content[:1024], re.DOTALL):
            return cause
    return "it is in no known format"


def _convert_to_rgb(image: Image.Image, bits: int) -> Image.Image:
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
