"""`FileWatch` notices other content wherever an image lies, and nothing else."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from purestep import UserError
from purestep.data import kinds
from purestep.data.dataset import Data
from purestep.data.formats.entries import Entry
from purestep.data.image_lookup import locate_images
from purestep.data.images import locations
from purestep.data.images.file_watch import FileWatch
from purestep.data.images.regions import Precomputed
from purestep.data.scenes import scenes
from tests import formats
from tests.data.containers.writers import SAMPLES, WRITERS, png


def load_images(kind, tmp_path):
    """Returns images of that kind, and the file that holds the first."""
    if kind == "tsv":
        formats.write_tsv(tmp_path / "features.tsv", range(3))
        entries = [Entry(number, str(number), []) for number in range(3)]
        located = locate_images(entries, tmp_path, Precomputed("features.tsv"), tmp_path / "cache")
        images = located.files(located.names)
    else:
        path = WRITERS[kind](tmp_path / "data", SAMPLES, 10)
        images = Data().load(kinds.CAPTIONS, path, tmp_path / "cache", whole=True)["all"].images
    return images, tmp_path / locations.file_of(images.paths[0])


def watch_images(images, tmp_path):
    watch = FileWatch()
    watch.add(images, images.digests(tmp_path / "cache"))
    return watch


def require_unchanged_without_reading(watch):
    with mock.patch.object(locations, "read", side_effect=AssertionError):
        watch.require_unchanged()


@pytest.mark.parametrize("kind", [*WRITERS, "tsv"])
def test_only_other_content_or_a_lost_file_is_refused(kind, tmp_path):
    images, file = load_images(kind, tmp_path)
    watch = watch_images(images, tmp_path)
    require_unchanged_without_reading(watch)

    file.chmod(0o600)
    os.utime(file, (1, 1))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(watch.require_unchanged).result()
    require_unchanged_without_reading(watch)

    file.write_bytes(file.read_bytes()[::-1] + b"\0")
    name = "00000.parquet" if kind == "Parquet" else file.name
    for _ in range(2):
        with pytest.raises(UserError, match=re.escape(name)):
            watch.require_unchanged()
    file.unlink()
    with pytest.raises(UserError, match=f"{re.escape(file.name)}.* is gone"):
        watch.require_unchanged()


def test_a_rewrite_between_the_digest_and_the_watch_is_noticed(tmp_path):
    images, file = load_images("files", tmp_path)
    file.write_bytes(png(50))
    with pytest.raises(UserError, match=rf"run:\n  {re.escape(str(file))} was rewritten\nPut"):
        watch_images(images, tmp_path).require_unchanged()


def test_images_that_are_no_files_are_ignored(tmp_path):
    watch_images(scenes.SceneImages([scenes.make_scene("train", 0)]), tmp_path).require_unchanged()
