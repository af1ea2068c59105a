"""Indexes the TSV files of bottom-up attention, which have a line of region features for each image."""

import json
from pathlib import Path

from purestep.data.images.known_digests import content_digest, remember_digests
from purestep.data.images.locations import place_in_file
from purestep.utils.derived_files import DerivedFile
from purestep.utils.errors import require
from purestep.utils.files import file_stamp
from purestep.utils.progress import Progress

TSV_FIELDS = ("image_id", "image_w", "image_h", "num_boxes", "boxes", "features")
_FLOAT_BYTES = 4


def find_tsv_files(root: Path) -> list[Path]:
    """Returns the bottom-up files that `root` is or holds. A file's parts are named like train.tsv.0."""
    candidates = sorted(root.glob("*.tsv*")) if root.is_dir() else [root]
    return [file for file in candidates if _is_bottom_up(file)]


def _is_bottom_up(file: Path) -> bool:
    with file.open("rb") as lines:
        cells = lines.readline(1000).split(b"\t")
    return len(cells) >= 5 and all(cell.replace(b".", b"").isdigit() for cell in cells[1:4])


def index_tsv(file: Path, cache_dir: Path) -> dict[str, tuple[str, str]]:
    """Returns, for each image id, the location of its line for `read_regions`, and that line's digest.

    Args:
        file: a bottom-up file.
        cache_dir: the cache's folder. It keeps the index, so only the first call reads the file through.
    """
    path = str(file.resolve())
    stamp = file_stamp(path)
    index = DerivedFile.for_content(file, cache_dir, "indexes", ".json")
    lines = index.read(json.load)
    if lines is None:
        lines = _scan_lines(file)
        index.save_json(lines)
    by_id = {
        image_id: (place_in_file(path, offset, size), digest)
        for image_id, (offset, size, digest) in lines.items()
    }
    remember_digests((location, stamp, digest) for location, digest in by_id.values())
    return by_id


def _scan_lines(file: Path) -> dict[str, tuple[int, int, str]]:
    """Returns the offset, size and digest of each image's line, without the white space around it."""
    places = {}
    offset = 0
    width = 0
    with (
        file.open("rb") as lines,
        Progress(f"indexing {file.name}", file.stat().st_size, "bytes") as progress,
    ):
        for number, line in enumerate(lines, 1):
            if cells := line.split():
                regions = int(cells[3]) if len(cells) >= len(TSV_FIELDS) and cells[3].isdigit() else 0
                feature_bytes = len(cells[5].rstrip(b"=")) * 3 // 4 if regions else 0  # They are in base64.
                if not width:
                    width = feature_bytes // max(1, _FLOAT_BYTES * regions)
                require(
                    regions and len(cells[5]) % 4 == 0 and feature_bytes == _FLOAT_BYTES * regions * width,
                    f"{file}, line {number}: expected {', '.join(TSV_FIELDS)}, as wide as in line 1. "
                    f"Is the file cut off?",
                )
                image_id = cells[0].decode("utf-8-sig", "replace")
                content = line.strip()
                indent = len(line) - len(line.lstrip())
                places[image_id] = (offset + indent, len(content), content_digest(content))
            offset += len(line)
            progress.advance(len(line))
    return places
