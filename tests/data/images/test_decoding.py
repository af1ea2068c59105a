"""Any image that Pillow reads becomes RGB, and any other file is named for what it is."""

import pytest
from PIL import Image

from purestep import UserError
from purestep.data.images.image_files import ImageFiles


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("L", 100, "PNG", (100, 100, 100)),
        ("I;16", 25700, "png", (100, 100, 100)),
        ("RGBA", (0, 0, 0, 0), "png", (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "tif", (255, 0, 0)),
    ],
)
def test_any_colour_mode_becomes_rgb(mode, colour, suffix, expected, tmp_path):
    Image.new(mode, (8, 8), colour).save(tmp_path / f"a.{suffix}")
    assert ImageFiles([str(tmp_path / f"a.{suffix}")]).open(0, 8).getpixel((3, 3)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC.*Convert it to JPEG"),
        (b"\0\0\0\x0cJXL \r\n\x87\n", "JPEG XL.*Convert"),
        (bytes(128) + b"DICM", "DICOM"),
        (b"<?xml version='1.0'?>\n<svg>", "SVG"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><svg>", "web page"),
        (b"", "empty"),
        (b"neither", "no known format"),
    ],
)
def test_an_unreadable_format_is_named(tmp_path, content, message):
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(UserError, match=f"a.jpg: .*{message}"):
        ImageFiles([str(tmp_path / "a.jpg")]).digests(tmp_path)
