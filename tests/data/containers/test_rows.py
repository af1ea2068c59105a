"""The rows of each container, against what was written, and by `datasets` itself where it can write them."""

import datetime
import json
import multiprocessing
import os
import shutil
import tarfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from hashlib import sha256

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from purestep.data.containers import detection, parquet_and_arrow, tar_files
from purestep.data.containers.records import EmbeddedImage
from purestep.data.images import image_checks, locations
from purestep.utils.errors import UserError
from tests.data.containers.writers import SAMPLES, WRITERS, png, write_tar, write_zip


@pytest.fixture
def rows(tmp_path):
    """All rows at a path, with each image as its name and its bytes."""

    def read_images(value):
        if isinstance(value, EmbeddedImage):
            return value.name, locations.read(value.location)
        if isinstance(value, dict):
            return {key: read_images(item) for key, item in value.items()}
        return list(map(read_images, value)) if isinstance(value, list) else value

    def read(path):
        parts = detection.find_container(path, tmp_path / "cache").parts
        return [read_images(row) for part in parts for _, row in part.rows()]

    return read


@pytest.mark.parametrize("form", ["parquet", "saved", "saved by split"])
def test_what_datasets_writes(tmp_path, rows, form):
    datasets = pytest.importorskip("datasets")
    label, folder = datasets.ClassLabel(names=["cat", "dog"]), tmp_path / "set"
    features = {
        "image": datasets.Image(),
        "views": [datasets.Image()],
        "label": label,
        "tags": [{"is": label}],
    }
    columns = {
        "image": [{"bytes": png(0), "path": "a.png"}, {"bytes": png(1), "path": None}, None],
        "views": [[], [{"bytes": png(2), "path": None}, {"bytes": png(3), "path": "b.png"}], None],
        "label": [1, -1, 0],
        "tags": [[{"is": 0}, {"is": 1}], [], None],
    }
    data = datasets.Dataset.from_dict(columns, datasets.Features(features))
    if form == "parquet":
        data.to_parquet(folder / "en/train-00000-of-00001.parquet")
    elif form == "saved":
        data.save_to_disk(folder, num_shards=2)
        shutil.copy(folder / "data-00000-of-00002.arrow", folder / "cache-1234.arrow")
    else:
        datasets.DatasetDict(train=data.select([0, 1]), test=data.select([2])).save_to_disk(folder)
        names = [part.name for part in detection.find_container(folder, tmp_path).parts]
        assert names == ["train/data-00000-of-00001.arrow", "test/data-00000-of-00001.arrow"]
    assert rows(folder) == [
        {"image": ("a.png", png(0)), "views": [], "label": "dog", "tags": [{"is": "cat"}, {"is": "dog"}]},
        {"image": (None, png(1)), "views": [(None, png(2)), ("b.png", png(3))], "label": None, "tags": []},
        {"image": None, "views": None, "label": "cat", "tags": None},
    ]
    copies = [file for file in (tmp_path / "cache").rglob("*.rows") if png(0) in file.read_bytes()]
    assert bool(copies) == (form == "parquet")
    if form == "saved":
        part = folder / "data-00001-of-00002.arrow"
        part.write_bytes(part.read_bytes()[:-8])
        with pytest.raises(UserError, match=r"00001-of-00002\.arrow is damaged or cut off"):
            rows(folder)
        part.unlink()
        with pytest.raises(UserError, match=r"00001-of-00002\.arrow doesn't exist"):
            rows(folder)


@pytest.mark.parametrize(
    "kind",
    [pa.binary(), pa.large_binary(), pa.binary_view(), pa.dictionary(pa.int32(), pa.binary())],
    ids=str,
)
def test_binary_columns_across_batches_and_row_groups(tmp_path, rows, monkeypatch, kind):
    monkeypatch.setattr(parquet_and_arrow, "_BATCH_ROWS", 2)
    images = [png(0), None, png(1), png(0), png(2), png(3), png(4)]
    pq.write_table(pa.table({"jpg": pa.array(images, kind)}), tmp_path / "a.parquet", row_group_size=5)
    assert rows(tmp_path / "a.parquet") == [{"jpg": image and (None, image)} for image in images]
    (part,) = detection.find_container(tmp_path / "a.parquet", tmp_path / "cache").parts
    assert [where for where, _ in part.rows()] == [f"{part.path}, row {n}" for n in range(1, 8)]


def test_other_columns_become_json(tmp_path, rows):
    columns = {
        "image": pa.array(
            [{"bytes": None, "path": "a.png"}], pa.struct({"bytes": pa.binary(), "path": pa.string()})
        ),
        "day": [datetime.date(2020, 1, 2)],
        "score": [float("nan")],
        "kind": pa.array(["cat"]).dictionary_encode(),
        "box": pa.array([[1, 2]], pa.list_(pa.int8(), 2)),
        "votes": pa.array([[("yes", 3)]], pa.map_(pa.string(), pa.int8())),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert rows(tmp_path / "a.parquet") == [
        {
            "image": "a.png",
            "day": "2020-01-02",
            "score": None,
            "kind": "cat",
            "box": [1, 2],
            "votes": {"yes": 3},
        }
    ]
    pq.write_table(pa.table({"file": ["a.png"]}), tmp_path / "a.parquet")
    assert rows(tmp_path / "a.parquet") == [{"file": "a.png"}]


def test_the_members_of_a_sample(tmp_path, rows):
    long = "é" * 120
    members = {
        f"./v1.0/{long}.txt": b"caf\xe9", "b.JPG": png(1), f"./v1.0/{long}.png": png(0), "._b.JPG": b"",
        "b.cls": b"7\n", "b.mask.png": png(2), "b.json": b'{"label": "x", "width": 3}', "README.txt": b"",
        "c.mask.png": png(3), "c.caption": b"lost",
    }  # fmt: skip
    assert rows(write_tar(tmp_path / "a.tar", members.items())) == [
        {"image": (f"v1.0/{long}.png", png(0)), "text": b"caf\xe9"},
        {
            "image": ("b.JPG", png(1)),
            "mask.png": ("b.mask.png", png(2)),
            "label": 7,
            "json.label": "x",
            "width": 3,
        },
        {"mask.png": ("c.mask.png", png(3)), "text": b"lost"},
    ]
    twins = write_tar(tmp_path / "b.tar", [("a.jpg", png(0)), ("a.png", png(1)), ("b.png", png(2))])
    assert [list(row) for row in rows(twins)] == [["jpg", "png"], ["png"]]
    repeated = write_tar(tmp_path / "c.tar", [("a.png", png(0)), ("a.txt", b"0"), ("a.png", png(1))])
    assert [row["image"][1] for row in rows(repeated)] == [png(0), png(1)]
    with pytest.raises(UserError, match=r"d\.tar, a\.json"):
        rows(write_tar(tmp_path / "d.tar", [("a.png", png(0)), ("a.json", b"{")]))


def test_a_hard_link_in_a_tar_file_is_its_image(tmp_path, rows):
    (tmp_path / "a.png").write_bytes(png(0))
    os.link(tmp_path / "a.png", tmp_path / "b.png")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name in ("a.png", "b.png"):
            archive.add(tmp_path / name, name)
    assert [row["image"] for row in rows(tmp_path / "a.tar")] == [("a.png", png(0)), ("b.png", png(0))]


@pytest.mark.parametrize("container", ["Parquet", "tar files"])
def test_a_part_that_is_cut_anywhere_is_named(tmp_path, rows, container):
    folder = WRITERS[container](tmp_path / "set", SAMPLES[:4], 2)
    part = detection.find_container(folder, tmp_path).parts[1].path
    whole = part.read_bytes()
    for length in range(0, min(len(whole), 4 * 1024 + 1), 128):  # These include every member's boundary.
        part.write_bytes(whole[:length])
        with pytest.raises(UserError, match=f"{part.name} is damaged or cut off"):
            rows(folder)


def test_tar_files_that_cannot_be_read_by_index(tmp_path, rows, monkeypatch):
    members = [("a.png", png(0)), ("b.png", png(1))]
    for name, mode in (("a.tar.gz", "w:gz"), ("b.tar", "w:gz"), ("c.tar.xz", "w:xz")):
        with pytest.raises(UserError, match=f"{name} is compressed.*Decompress"):
            rows(write_tar(tmp_path / name, members, mode))
    whole = write_tar(tmp_path / "d.tar", members).read_bytes()
    with pytest.raises(UserError, match="Unpack the zip file"):
        rows(write_zip(tmp_path / "a.zip", [("d.tar", whole)]))
    (tmp_path / "e.tar").write_bytes(whole.replace(b"b.png", b"c.png"))  # The header's checksum then fails.
    with pytest.raises(UserError, match=r"e\.tar is damaged"):
        rows(tmp_path / "e.tar")
    monkeypatch.setattr("purestep.utils.archives.MAX_UNPACKED_BYTES", 10)
    with pytest.raises(UserError, match=r"d\.tar/a\.png: it unpacks to more than"):
        rows(tmp_path / "d.tar")


@pytest.mark.parametrize("container", ["Parquet", "tar files"])
def test_a_second_start_reuses_the_index_until_the_file_changes(tmp_path, rows, monkeypatch, container):
    def digests():
        parts = detection.find_container(folder, tmp_path / "cache").parts
        image_locations = [row["image"].location for part in parts for _, row in part.rows()]
        return image_checks.digests_or_causes(image_locations, tmp_path / "cache")

    folder = WRITERS[container](tmp_path / "set", SAMPLES, 10)
    assert (first := digests()) == [sha256(content).hexdigest()[:16] for _, content, _ in SAMPLES]
    with monkeypatch.context() as patch:
        for module, name in (
            (tar_files, "_scan_members"),
            (parquet_and_arrow, "_write_index"),
            (image_checks, "_check_image"),
        ):
            patch.setattr(module, name, lambda *_: pytest.fail("It was read again."))
        assert digests() == first
    shutil.rmtree(folder)
    WRITERS[container](folder, SAMPLES[::-1], 10)
    assert digests() == first[::-1]


def test_what_a_folder_holds(tmp_path, rows, monkeypatch):
    folder = WRITERS["files"](tmp_path / "files", SAMPLES, 1)
    assert detection.find_container(folder, tmp_path) is None
    assert detection.find_container(folder / "captions.csv", tmp_path) is None
    for name in ("00000.tar", "00000.tar.gz", "00000.parquet"):
        (folder / name).touch()
    container = detection.find_container(folder, tmp_path)
    assert (container.format, [part.name for part in container.parts]) == ("webdataset", ["00000.tar"])

    (tmp_path / "few").mkdir()
    (tmp_path / "few/train-00001-of-00003.parquet").touch()

    def absent(name):
        raise parquet_and_arrow.metadata.PackageNotFoundError

    monkeypatch.setattr(parquet_and_arrow.metadata, "version", absent)
    with pytest.raises(UserError, match=r"needs the library `datasets`.*purestep\[parquet\]"):
        rows(tmp_path / "few")


def test_a_class_that_the_file_does_not_name(tmp_path, rows):
    described = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["cat"]}}}}
    table = pa.table({"label": [0, -2]}, metadata={"huggingface": json.dumps(described)})
    pq.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(UserError, match=r"a\.parquet, row 2: there is no class -2"):
        rows(tmp_path / "a.parquet")


def test_threads_and_new_processes_read_by_location_alone(tmp_path):
    archive = WRITERS["zip"](tmp_path, SAMPLES, 1)
    image_locations = [locations.resolve_zip_path(f"{archive}/images/{name}") for name, _, _ in SAMPLES]
    for name in ("Parquet", "tar files"):
        parts = detection.find_container(WRITERS[name](tmp_path / name, SAMPLES, 3), tmp_path / "cache").parts
        image_locations += [row["image"].location for part in parts for _, row in part.rows()]
    for pool in (ThreadPoolExecutor(4), ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))):
        with pool:
            assert (
                list(pool.map(locations.read, image_locations * 5))
                == [content for _, content, _ in SAMPLES] * 15
            )
