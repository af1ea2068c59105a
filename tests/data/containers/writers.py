"""Writes the same captioned images in each container, for the tests and the benchmark."""

import csv
import io
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from pathlib import Path

from PIL import Image

Samples = Iterable[tuple[str, bytes, str]]  # each image's name, bytes and caption


def png(shade):
    """Returns a small grey picture, which is another for each shade."""
    file = io.BytesIO()
    Image.new("L", (4 + shade, 4), shade).save(file, "PNG")
    return file.getvalue()


SAMPLES = [(f"p{shade}.png", png(shade), f"shade {shade}") for shade in range(7)]


def write_tar(path: Path, members: Iterable[tuple[str, bytes]], mode: str = "w") -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, content in members:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return path


def write_zip(path: Path, members: Iterable[tuple[str, bytes]], method: int = zipfile.ZIP_DEFLATED) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members:
            archive.writestr(name, content)
    return path


def _folder_layout(samples: Samples) -> Iterator[tuple[str, bytes]]:
    rows = csv.writer(table := io.StringIO())
    rows.writerow(["image", "caption"])
    for name, content, caption in samples:
        rows.writerow([name, caption])
        yield f"images/{name}", content
    yield "captions.csv", table.getvalue().encode()


def _shards(samples: Samples, size: int) -> Iterator[tuple[int, list[tuple[str, bytes, str]]]]:
    rest = iter(samples)
    return zip(count(), iter(lambda: list(islice(rest, size)), []))


def as_files(folder: Path, samples: Samples, shard_size: int) -> Path:
    (folder / "images").mkdir(parents=True)
    for name, content in _folder_layout(samples):
        (folder / name).write_bytes(content)
    return folder


def as_zip(folder: Path, samples: Samples, shard_size: int) -> Path:
    return write_zip(folder / "photos.zip", _folder_layout(samples))


def as_tar_files(folder: Path, samples: Samples, shard_size: int) -> Path:
    for number, shard in _shards(samples, shard_size):
        pairs = (
            [(name, content), (f"{Path(name).stem}.txt", caption.encode())]
            for name, content, caption in shard
        )
        write_tar(folder / f"{number:05}.tar", (member for pair in pairs for member in pair))
    return folder


def as_parquet(folder: Path, samples: Samples, shard_size: int) -> Path:
    import pyarrow.parquet

    (folder / "data").mkdir(parents=True)
    for number, shard in _shards(samples, shard_size):
        rows = [{"image": {"bytes": content, "path": name}, "text": text} for name, content, text in shard]
        file = folder / f"data/{number:05}.parquet"
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, 100, use_dictionary=False)
    return folder


WRITERS: dict[str, Callable[[Path, Samples, int], Path]] = {
    "files": as_files,
    "Parquet": as_parquet,
    "tar files": as_tar_files,
    "zip": as_zip,
}
