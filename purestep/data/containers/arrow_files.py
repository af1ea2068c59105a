"""Parquet files, and the Arrow files of a saved `datasets` folder.

Arrow stores an image's bytes as they are, so they are read in place. Parquet compresses many rows together,
so a file with images is converted once to an Arrow file in the cache.
"""

import json
import mmap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from purestep.base.errors import UserError, require
from purestep.base.progress import Progress
from purestep.data.containers.arrow_values import Place, holds_bytes, plain_values
from purestep.data.containers.caching import derived
from purestep.data.containers.records import Rows
from purestep.data.images.locations import span

_BATCH_BYTES, _BATCH_ROWS = 1 << 23, 256
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_OTHER_MEDIA = ("Audio", "Video", "Pdf", "Nifti")


def parquet_rows(path: Path, name: str, cache_dir: Path) -> Rows:
    with _explained(path), _open(path) as file:
        schema = file.schema_arrow
        if not any(holds_bytes(schema.field(column).type) for column in _columns(schema)):
            yield from _rows(_batches(path), schema, path, None)
            return
    yield from arrow_rows(derived(path, ".arrow", cache_dir, partial(_convert, path)), path, name)


def arrow_rows(file: Path, source: Path, name: str) -> Rows:
    """`source` is the user's file, of which `file` may be the copy."""
    with _explained(file, "Copy or download it again" if file == source else "Delete this cached copy"):
        with file.open("rb") as opened:
            mapped = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
        if mapped[-len(_END_OF_STREAM) :] != _END_OF_STREAM:  # pyarrow would take a cut for the end.
            raise ValueError("it doesn't end as an Arrow stream does")
        whole, absolute = pa.py_buffer(mapped), str(file.absolute())

        def locate(address: int, size: int, row: int) -> str:
            offset = address - whole.address if size else 0
            if not 0 <= offset <= whole.size:
                raise UserError(f"{file} is compressed. Write it again with save_to_disk.")
            return span(absolute, offset, size, f"{name}, row {row}")

        reader = pa.ipc.open_stream(whole)
        yield from _rows(_released(reader, mapped), reader.schema, source, locate)


def _released(batches: Iterable[Any], mapped: mmap.mmap) -> Iterator[Any]:
    """The system maps the images around each page that is read. They shouldn't add up in this process."""
    for batch in batches:
        batch.validate(full=True)
        yield batch
        if hasattr(mapped, "madvise"):
            mapped.madvise(mmap.MADV_DONTNEED)


def _rows(
    batches: Iterable[Any], schema: Any, source: Path, locate: Callable[[int, int, int], str] | None
) -> Rows:
    features, columns, first = _features(schema), _columns(schema), 1
    for batch in batches:
        numbers = range(first, first := first + batch.num_rows)
        values = [
            plain_values(batch[column], features.get(column), Place(source, numbers, locate))
            for column in columns
        ]
        for number, *row in zip(numbers, *values, strict=True):
            yield f"{source}, row {number}", dict(zip(columns, row, strict=True))


def _features(schema: Any) -> dict[str, Any]:
    """What `datasets` says of each column, such as the names of its classes."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return described.get("info", {}).get("features") or {}


def _columns(schema: Any) -> list[str]:
    features = _features(schema)
    kinds = {name: feature.get("_type") for name, feature in features.items() if isinstance(feature, dict)}
    return [name for name in schema.names if kinds.get(name) not in _OTHER_MEDIA]


def _open(path: Path) -> Any:
    # Without these settings, pyarrow holds a whole row group or more in memory.
    file = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    names = file.schema_arrow.names
    require(len(set(names)) == len(names), f"{path} has two columns of one name. Rename one of them.")
    return file


def _batches(path: Path) -> Iterator[Any]:
    with _explained(path), _open(path) as file, Progress(path.name, file.metadata.num_rows, "rows") as bar:
        left = file.metadata.num_rows
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size))
            for batch in file.iter_batches(rows, [index], use_threads=False):
                yield batch
                bar.advance(batch.num_rows)
                left -= batch.num_rows
        if left:
            raise ValueError("it doesn't have as many rows as it says")


def _convert(path: Path, copy: BinaryIO) -> None:
    with _explained(path), _open(path) as file:
        schema = file.schema_arrow
    with pa.ipc.new_stream(copy, schema) as writer:
        for batch in _batches(path):
            writer.write_batch(batch)


@contextmanager
def _explained(path: Path, remedy: str = "Copy or download it again") -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except PermissionError:
        raise UserError(f"Can't read {path}: permission denied.") from None
    except (pa.ArrowException, OSError, ValueError) as error:
        cause = str(error).partition("\n")[0].rstrip(". ")
        raise UserError(f"{path} is damaged or cut off ({cause}). {remedy}.") from None
