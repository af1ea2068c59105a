"""A large data set in containers is read once, until one of its files changes."""

import shutil

import pytest

from purestep.data import split_cache
from purestep.data.containers import detection
from purestep.data.images import locations
from purestep.data.images.file_watch import FileWatch
from purestep.utils import archives
from purestep.utils.cache import cache_dir
from tests.data.containers.writers import SAMPLES, WRITERS
from tests.data.tables import load


@pytest.fixture(autouse=True)
def _any_size(monkeypatch, tmp_path):
    monkeypatch.setattr(split_cache, "FEWEST_IMAGES", 1)
    monkeypatch.setenv("PURESTEP_CACHE", str(tmp_path / "cache"))


def contents(splits):
    return {
        name: [
            (
                x.names[i],
                x.id(i),
                x.items(i),
                x.images.open(i, 8).tobytes(),
                x.images.digests(cache_dir())[i],
                x.plan,
            )
            for i in range(len(x))
        ]
        for name, x in splits.items()
    }


@pytest.mark.parametrize("container", ["Parquet", "tar files", "zip"])
def test_a_second_start_reads_no_row_and_gives_the_same(tmp_path, monkeypatch, container):
    path = WRITERS[container](tmp_path / "set", SAMPLES, 3)
    first = contents(load(path))
    with monkeypatch.context() as patch:
        for module, name in ((detection, "_read_rows"), (archives, "read_bytes"), (locations, "read")):
            patch.setattr(module, name, lambda *_: pytest.fail("It was read again."))
        second = load(path)
    assert contents(second) == first
    with monkeypatch.context() as patch:
        patch.setattr(locations, "read", lambda *_: pytest.fail("An unchanged image was read again."))
        watch = FileWatch()
        watch.add(second["train"].images, second["train"].images.digests(cache_dir()))
        watch.require_unchanged()
    assert len(load(path, held_out=0.3)["val"]) == 2

    (entry, *_) = sorted((cache_dir() / "indexes").iterdir(), key=lambda file: file.stat().st_mtime_ns)
    entry.write_bytes(entry.read_bytes().replace(b"shade 3", b"shade 9"))
    assert contents(load(path)) == first
    shutil.rmtree(cache_dir() / "containers", ignore_errors=True)
    assert contents(load(path)) == first

    shutil.rmtree(tmp_path / "set")
    WRITERS[container](tmp_path / "set", [(name, image, text.upper()) for name, image, text in SAMPLES], 3)
    assert load(path)["train"].item(0).startswith("SHADE")


def test_loose_images_are_always_looked_at(tmp_path):
    folder = WRITERS["files"](tmp_path / "set", SAMPLES, 3)
    (folder / "backup.zip").touch()
    load(folder)
    assert not list(cache_dir().glob("indexes/*"))
