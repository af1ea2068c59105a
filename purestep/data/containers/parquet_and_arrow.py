"""Reads Parquet files, and the Arrow files of a saved folder, with the library `datasets`.

Each file is read once, into an index in the cache: its rows as JSON, with each image's place in bytes. A
saved folder stores images as they are, so they stay there. Parquet packs many rows together, so its images
are copied to the start of the index.
"""

import glob
import json
import math
import mmap
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, BinaryIO

from purestep.data.containers.records import EmbeddedImage, Rows, damaged_index_error
from purestep.data.images.locations import place_in_file
from purestep.utils.archives import require_within_limit, require_within_ratio
from purestep.utils.derived_files import DerivedFile
from purestep.utils.errors import UserError, require
from purestep.utils.files import MAX_LINE
from purestep.utils.progress import Progress

_BATCH_ROWS = 64
_IMAGE = "\0image"  # the key under which the index has an image's name, offset and size
_FOOTER = b"%20d%20d"  # where an index's lines start, and how many there are
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_OTHER_MEDIA = ("Audio", "Video", "Pdf", "Nifti")

# From an image's bytes and its column's name to the offset at which a batch can read them.
_StoreImage = Callable[[bytes, str], int]


def read_parquet_or_arrow(path: Path, name: str, cache_dir: Path) -> Rows:
    """Yields a file's rows as they would stand in JSONL, with an `EmbeddedImage` for each image.

    Args:
        path: a Parquet file, or an Arrow file of a saved folder.
        name: what messages about its images call it.
        cache_dir: the cache's folder, which keeps the index.
    """
    try:
        version = metadata.version("datasets")
    except metadata.PackageNotFoundError:
        raise UserError(
            f"Reading {path} needs the library `datasets`. Install it with `pip install 'purestep[parquet]'`."
        ) from None
    is_parquet = path.suffix.lower() == ".parquet"
    index = DerivedFile.for_content(path, cache_dir, "containers", ".rows", version)
    index.create_if_missing(partial(_write_index, path, is_parquet))
    file_with_images = str(index.path if is_parquet else path.absolute())
    number = 0  # of the row that is being decoded

    def decode_image(fields: dict[str, Any]) -> Any:
        if _IMAGE not in fields:
            return fields
        image_name, offset, size = fields[_IMAGE]
        location = place_in_file(file_with_images, offset, size, f"{name}, row {number}")
        return EmbeddedImage(image_name, location)

    decode_row = json.JSONDecoder(object_hook=decode_image).decode
    with index.path.open("rb") as lines:
        try:
            lines.seek(-len(_FOOTER % (0, 0)), os.SEEK_END)
            start, count = map(int, lines.read().split())
            lines.seek(start)
            while number < count:
                number += 1
                yield f"{path}, row {number}", decode_row(lines.readline().decode())
        except (ValueError, OSError):
            raise damaged_index_error(index.path) from None


def _write_index(path: Path, is_parquet: bool, index: BinaryIO) -> None:
    """Writes any images, then a line of JSON for each row, and then the footer."""

    def copy_image(content: bytes, column: str) -> int:
        offset = index.tell()
        index.write(content)
        return offset

    rows = _read_parquet_rows(path, copy_image) if is_parquet else _read_arrow_rows(path)
    count = 0
    # An error here must also close the reader, with its progress bar and its scratch folder.
    with closing(rows), tempfile.TemporaryFile(dir=Path(index.name).parent) as lines:
        for row in rows:
            count += 1
            line = json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace")
            if len(line) > MAX_LINE and len(line.decode()) > MAX_LINE:
                raise UserError(f"{path}, row {count} is longer than the limit of {MAX_LINE:,} characters.")
            lines.write(line + b"\n")
        start = index.tell()
        lines.seek(0)
        shutil.copyfileobj(lines, index)
    index.write(_FOOTER % (start, count))


def _read_parquet_rows(path: Path, store: _StoreImage) -> Generator[dict[str, Any]]:
    import datasets
    import pyarrow.parquet

    # `datasets` takes a path for a pattern or an address, and leaves a lock file for each.
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "rows.parquet")
        link.symlink_to(path.absolute())
        with _explain_damage(path):
            with pyarrow.parquet.ParquetFile(
                path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            ) as file:
                size = file.metadata.num_rows
                features = _find_known_features(file.schema_arrow, path)
                names = file.schema_arrow.names
                _require_sensible_size(file, path)
            dataset = datasets.IterableDataset.from_parquet(
                glob.escape(str(link)), columns=list(features), features=features, batch_size=_BATCH_ROWS,
                cache_dir=scratch,
            )  # fmt: skip
        others = _read_other_columns(path, [name for name in names if name not in features], store)
        for row in _convert_rows(dataset, size, path, store):
            row |= next(others, {})
            yield {name: row[name] for name in names if name in row}


def _read_other_columns(path: Path, names: list[str], store: _StoreImage) -> Iterator[dict[str, Any]]:
    """Yields each row's cells in the columns whose type `datasets` doesn't know, such as maps."""
    import pyarrow.parquet

    if not names:
        return
    with _explain_damage(path), pyarrow.parquet.ParquetFile(path) as file:
        for batch in file.iter_batches(_BATCH_ROWS, columns=names):
            for row in batch.to_pylist(maps_as_pydicts="strict"):
                yield {name: _convert_cell(value, None, name, store) for name, value in row.items()}


def _find_known_features(schema: Any, path: Path) -> Any:
    """Returns what `datasets` makes of each column whose type it knows."""
    import datasets
    import pyarrow

    require(len(set(schema.names)) == len(schema), f"{path} has two columns of one name. Rename one of them.")
    features = datasets.Features()
    for column in schema:
        with suppress(ValueError):  # `_read_other_columns` reads those.
            features.update(datasets.Features.from_arrow_schema(pyarrow.schema([column], schema.metadata)))
    return features


def _require_sensible_size(file: Any, path: Path) -> None:
    """Measures a Parquet file a few rows at a time, since `datasets` unpacks a whole row group at once.

    A repeated value is stored once, so a small file can stand for any amount.
    """
    file_size = path.stat().st_size
    total = 0
    for number in range(file.num_row_groups):
        stored = file.metadata.row_group(number).total_byte_size
        unpacked = 0
        require_within_limit(stored, path, file_size)
        # Any one row may be as long as all that the group stores.
        rows_at_once = max(4, min(256, (1 << 25) // max(1, stored)))
        for batch in file.iter_batches(rows_at_once, [number]):
            unpacked += batch.nbytes
            total += batch.nbytes
            require_within_limit(unpacked, f"a row group of {path}")
            require_within_ratio(total, path, file_size)


def _read_arrow_rows(path: Path) -> Generator[dict[str, Any]]:
    import datasets

    with _explain_damage(path):
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if mapped[-len(_END_OF_STREAM) :] != _END_OF_STREAM:  # `datasets` would take a cut for the end.
            raise ValueError("it doesn't end as an Arrow stream does")
        dataset = datasets.Dataset.from_file(str(path))
    ends: dict[str, int] = defaultdict(int)

    def find_image(content: bytes, column: str) -> int:
        """Returns the image's offset. A column's images follow each other, so it looks there first."""
        offset = mapped.find(content, ends[column])
        if offset < 0:
            offset = mapped.find(content, 0)
        require(offset >= 0, f"{path} is compressed. Write it again with save_to_disk.")
        ends[column] = offset + len(content)
        return offset

    yield from _convert_rows(dataset, len(dataset), path, find_image)


def _convert_rows(dataset: Any, size: int, path: Path, store: _StoreImage) -> Iterator[Any]:
    """Yields the `size` rows of a data set of `datasets`, with `_convert_cell` applied to each cell."""
    features = {
        name: feature
        for name, feature in dataset.features.items()
        if type(feature).__name__ not in _OTHER_MEDIA
    }
    batches = dataset.with_format("arrow").iter(_BATCH_ROWS)
    count = 0
    with Progress(path.name, size, "rows") as progress:
        while count < size:
            with _explain_damage(path):
                batch = next(batches, None)
                if batch is None:
                    raise ValueError("it doesn't have as many rows as it says")
                batch.validate(full=True)
                rows = batch.select(list(features)).to_pylist()
            for row in rows:
                count += 1
                try:
                    yield {
                        name: _convert_cell(row[name], feature, name, store)
                        for name, feature in features.items()
                    }
                except ValueError as error:
                    raise UserError(f"{path}, row {count}: {error}") from None
            progress.advance(len(rows))


def _convert_cell(value: Any, feature: Any, column: str, store: _StoreImage) -> Any:
    """Returns a cell as it would stand in JSONL. `feature` is what `datasets` says of its column."""
    kind = type(feature).__name__
    if value is None:
        return None
    if kind == "Json":
        return json.loads(value)  # The feature's own `decode_example` rounds floats.
    if kind == "ClassLabel":
        require(
            -1 <= value < feature.num_classes, f"there is no class {value} among its {feature.num_classes}."
        )
        return None if value == -1 else feature.int2str(value)
    if isinstance(value, dict):
        if "bytes" in value and value.keys() <= {"bytes", "path"}:
            if value["bytes"] is None:
                return value.get("path")
            return {_IMAGE: [value.get("path") or None, store(value["bytes"], column), len(value["bytes"])]}
        inner = feature if isinstance(feature, dict) else {}
        return {
            key: _convert_cell(item, inner.get(key), f"{column}.{key}", store) for key, item in value.items()
        }
    if isinstance(value, list):
        return [_convert_cell(item, getattr(feature, "feature", None), column, store) for item in value]
    if isinstance(value, bytes):
        is_an_id = str(getattr(feature, "dtype", "")).startswith("fixed")
        if is_an_id:
            return value.hex()
        return {_IMAGE: [None, store(value, column), len(value)]}
    if isinstance(value, float):
        return None if math.isnan(value) else value  # pandas writes a missing value as NaN.
    return value if isinstance(value, str | int) else str(value)


@contextmanager
def _explain_damage(path: Path) -> Iterator[None]:
    """Turns the libraries' errors in the block into a `UserError` that names the file."""
    import pyarrow

    try:
        yield
    except UserError:
        raise
    except PermissionError:
        raise UserError(f"Can't read {path}: permission denied.") from None
    except MemoryError:
        raise UserError(f"A row group of {path} doesn't fit in memory. Store fewer rows in each.") from None
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        cause = str(error).partition("\n")[0].rstrip(". ")
        raise UserError(f"{path} is damaged or cut off ({cause}). Copy or download it again.") from None
