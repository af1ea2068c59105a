"""Says what a file is that Pillow can't open, from its first bytes, and what to do about it."""

import re

_CONVERT = "Convert it to JPEG or PNG, for example with {}, and move the original away"
_MAGICK = _CONVERT.format("`magick mogrify -format jpg FILE`")
_KNOWN = (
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


def why_unreadable(content: bytes) -> str:
    found = (cause for pattern, cause in _KNOWN if re.match(pattern, content[:1024], re.DOTALL))
    return next(found, "it is in no known format")
