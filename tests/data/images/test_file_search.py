"""Which file a name leads to, in folders and in zip files."""

import io
import unicodedata
from pathlib import Path

import pytest
from PIL import Image

from purestep.data.formats.entries import Entry
from purestep.data.image_lookup import locate_images
from purestep.data.images.file_search import IMAGE_SUFFIXES, FileFinder, list_input_files
from purestep.data.images.image_files import ImageFiles
from purestep.data.images.locations import name_of
from purestep.data.tables.plan import Plan
from tests.data.containers.writers import write_zip

Image.new("L", (2, 2)).save(_file := io.BytesIO(), "PNG")
PNG = _file.getvalue()


def write(root, files):
    if root.suffix == ".zip":
        return write_zip(root, [(name, PNG) for name in files])
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(PNG)
    return root


def numbered_names(pattern, start=0):
    return [pattern.format(number) for number in range(start, 12)]


@pytest.fixture(params=["set", "set.zip"])
def find_files(tmp_path, request):
    """Writes the files, and gives the one that each name leads to, or None."""

    def find(files, names, plan=None):
        root = write(tmp_path / request.param, files)
        entries = [Entry(name, name, []) for name in names]
        located = locate_images(entries, root, None, tmp_path / "cache", plan)
        assert not located.unreadable and located.missing == sorted(n for n in names if not located.has(n))
        pairs = zip(located.names, located.paths, strict=True)
        paths = {name: Path(name_of(file)).relative_to(root) for name, file in pairs}
        return [paths[name].as_posix() if name in paths else None for name in names]

    return find


@pytest.mark.parametrize("prefix", ["", "images/"])
@pytest.mark.parametrize(("stored", "typed"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_accents_are_one_spelling(find_files, prefix, stored, typed):
    names = ["été/a.png", "forêt/a.png", "été/é.png", "forêt/é.png"]
    if not prefix:
        names.append("é/é/é/é/é.png")
    files = [unicodedata.normalize(stored, prefix + name) for name in names]
    assert find_files(files, [unicodedata.normalize(typed, name) for name in names]) == files


@pytest.mark.parametrize(
    ("images", "others", "names"),
    [
        ("images/{}.jpg", numbered_names("masks/{}.png"), "{}.jpg"),
        ("images/{}.jpg", ["images/0.png"], "{}.jpg"),
        ("{}.jpg", numbered_names("thumbnails/{}.jpg"), "{}.jpg"),
        ("images/{}.jpg", numbered_names("images/small/{}.jpg"), "images/{}.jpg"),
        ("all/train/{}.jpg", ["all/val/0.jpg"], "train/{}.jpg"),
        ("train/{}.jpg", ["val/0.jpg"], "/elsewhere/train/{}.jpg"),
    ],
)
def test_no_namesake_stands_in_for_a_lost_image(find_files, images, others, names):
    assert find_files(numbered_names(images, 1) + others, numbered_names(names)) == [
        None,
        *numbered_names(images, 1),
    ]


@pytest.mark.parametrize(
    ("files", "names", "warning"),
    [
        (numbered_names("images/{}.jpg"), numbered_names("{}"), None),
        (numbered_names("images/{}.JPEG"), numbered_names("{}.jpg"), None),
        (["train/a.jpg", "train/b.png", "val/c.jpg"], ["a.jpg", "b.png", "c.jpg"], None),
        (["images/a.jpg", "images/b.jpg"], ["/elsewhere/photos/a.jpg", "old/b.jpg"], None),
        (numbered_names("images/{}.webp"), numbered_names("{}.jpg"), "count as converted"),
        (["a.jpg", "b.jpg"], ["a.HEIC", "b.jpg"], "a.jpg for a.HEIC"),
        (["old/0.jpg", *numbered_names("images/{}.jpg", 1)], numbered_names("{}.jpg"), "old/0.jpg for 0.jpg"),
    ],
)
def test_what_is_found_by_a_search_and_when_that_is_said(find_files, files, names, warning):
    plan = Plan()
    assert find_files(files, names, plan) == files
    message = "".join(plan.warnings + plan.doubts)
    assert warning in message if warning else not message


def test_a_file_with_an_unusual_suffix_is_tried_if_it_is_named_in_full(find_files):
    files, names = ["images/a.ppm", "b", "c.jpg", "c"], ["a.ppm", "b", "c"]
    assert find_files(files, names) == files[:3]


@pytest.mark.parametrize("suffix", ["", ".zip"])
def test_vl_berts_names_of_members(tmp_path, suffix):
    for split, names in (("train", ["0.jpg"]), ("val", ["0.jpg", "1.jpg"])):
        write(tmp_path / f"{split}_image{suffix}", names)
        write(tmp_path / f"{split}_frcnn{suffix}", ["0.json"])
    images, features = FileFinder(tmp_path, IMAGE_SUFFIXES), FileFinder(tmp_path, (".json",))
    for split in ("train", "val"):
        assert images.find(f"{split}_image.zip@/0.jpg") == f"{tmp_path}/{split}_image{suffix}/0.jpg"
        assert features.find(f"{split}_frcnn.zip@/0.json") == f"{tmp_path}/{split}_frcnn{suffix}/0.json"
    assert images.find("train_image.zip@/1.jpg") is None


def test_images_that_were_never_unpacked_and_a_link_to_a_zip_file(tmp_path):
    archive = write(tmp_path / "set/photos.zip", ["photos/a.jpg"])
    assert FileFinder(archive.parent, IMAGE_SUFFIXES).find("a.jpg") == f"{archive}/photos/a.jpg"
    archive.symlink_to(archive.rename(tmp_path / "blob"))
    assert ImageFiles([FileFinder(archive, IMAGE_SUFFIXES).find("a.jpg")]).open(0, 8).size == (2, 2)


def test_linked_folders_are_expanded_once(tmp_path):
    write(tmp_path, ["photos/a.png", "photos/own/b.png", "elsewhere/c.png"])
    links = {
        "photos/more": "../elsewhere",
        "photos/alias": "own",
        "elsewhere/back": "../photos",
        "photos/x": "x",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(target)
    expected = [f"{tmp_path}/photos/{name}" for name in ("a.png", "own/b.png", "more/c.png")]
    assert list_input_files([tmp_path / "photos"], IMAGE_SUFFIXES) == expected
