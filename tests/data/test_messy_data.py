import gzip
import json
import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from purestep import UserError
from purestep.data.images.image_files import ImageFiles
from purestep.data.kinds import CAPTIONS
from tests import formats, shrunken
from tests.commands import bind
from tests.data.formats.test_caption_formats import load
from tests.support import cli, refused, write_coco_data, write_csv_data, write_images


def captions_by_file(path):
    split = load(path)
    pairs = ((part.images.paths[i], part.items(i)) for part in split.values() for i in range(len(part)))
    return {"/".join(file.split("/")[-2:]): items for file, items in pairs}


def test_names_with_or_without_folder_extension_or_padding(tmp_path):
    (tmp_path / "pics").mkdir()
    for width, name in enumerate(("a.JPG", "b.webp", "000000000139.png", "COCO_val2014_000000000007.png"), 4):
        Image.new("RGB", (width, 4)).save(tmp_path / "pics" / name)
    rows = [("pics\\a.JPG", "one"), ("b", ["two", "three"]), ("b.webp", "four"), (139, "five"), ("7", "six")]
    formats.write_lines(
        tmp_path / "captions.jsonl", [{"Image_ID": name, "Comment": text} for name, text in rows]
    )
    assert {name: sorted(texts) for name, texts in captions_by_file(tmp_path).items()} == {
        "pics/a.JPG": ["one"],
        "pics/b.webp": ["four", "three", "two"],
        "pics/000000000139.png": ["five"],
        "pics/COCO_val2014_000000000007.png": ["six"],
    }


@pytest.mark.parametrize("layout", ["beside", "metadata"])
def test_text_files_beside_the_images_and_hugging_faces_folders(layout, tmp_path):
    for split in ("train", "validation"):
        made = write_images(tmp_path / split, 2, "same")
        if split == "train":
            for name in made:  # other pictures under the same names
                Image.open(tmp_path / split / name).rotate(90).save(tmp_path / split / name)
        if layout == "metadata":
            formats.write_lines(
                tmp_path / split / "metadata.jsonl",
                [{"file_name": name, "text": f"{split} {name}"} for name in made],
            )
        if layout == "beside":
            for name in made:
                (tmp_path / split / name).with_suffix(".txt").write_text(
                    f"{split} {name}\r\n\r\n", encoding="utf-16"
                )
    assert captions_by_file(tmp_path) == {
        f"{split}/{name}": [f"{split} {name}"] for split in ("train", "validation") for name in made
    }
    assert list(load(tmp_path)["val"].names) == [f"validation/{name}" for name in made]


def test_palette_and_rotated_images_come_out_upright(tmp_path):
    upright = Image.fromarray(np.arange(2 * 3 * 3, dtype=np.uint8).reshape(2, 3, 3) * 14)
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.webp", exif=exif, lossless=True)
    upright.quantize().save(tmp_path / "palette.GIF")
    for name in ("turned.webp", "palette.GIF"):
        assert ImageFiles([str(tmp_path / name)]).open(0, 2).tobytes() == upright.tobytes()


def test_input_past_a_limit_is_refused(tmp_path, monkeypatch):
    Image.new("1", (1, 1)).save(tmp_path / "vast.png")
    content = bytearray((tmp_path / "vast.png").read_bytes())
    content[16:24] = struct.pack(">II", 13_000, 13_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "vast.png").write_bytes(content)
    with pytest.raises(UserError, match="past the limit of 150,000,000"):
        ImageFiles([str(tmp_path / "vast.png")]).open(0, 8)

    monkeypatch.setattr("purestep.utils.archives.MAX_UNPACKED_BYTES", 1000)
    for content, message in (
        (b"image,caption\na.jpg," + b"x" * 1_000_001, "line 2 is longer than the limit"),
        (b"[" * 100_000, "nested too deeply"),
        (gzip.compress(b" " * 2000), "unpacks to more than"),
    ):
        (tmp_path / "captions.txt").write_bytes(content)
        with pytest.raises(UserError, match=message):
            CAPTIONS.read(tmp_path / "captions.txt")


@pytest.fixture
def messy(tmp_path):
    data = write_csv_data(tmp_path / "data")
    with (data / "captions.csv").open("a") as file:
        file.write(
            "train00.png,a cat, asleep,train\ngone.png,a dog,train\ntrain01.png,,train\nval00.png\n"
            + "train02.png,twice,train\n" * 2
        )
    (data / "images/train03.png").write_bytes((data / "images/train03.png").read_bytes()[:80])
    shutil.copy(data / "images/train04.png", data / "images/train05.png")
    shutil.copy(data / "images/train06.png", data / "images/test00.png")
    return data


def test_inspect_lists_what_is_wrong(messy):
    report = cli("inspect", messy, "--json", "--max_length=9").json
    assert (report["format"], report["images"], report["captions"]) == ("csv", 17, 83)
    assert report["splits"] == {"train": 9, "val": 3, "test": 3}
    assert 0 < report["lengths"]["cut_share"] < 1
    problems = {problem["kind"]: problem["examples"] for problem in report["problems"]}
    assert [message.split(": ")[0][-7:] for message in problems.pop("broken rows")] == ["line 82", "line 85"]
    assert "train03.png" in problems.pop("unreadable images")[0]
    assert problems == {
        "blank captions": ["train01.png"],
        "missing images": ["gone.png"],
        "repeated captions": ['train02.png: "twice"'],
        "duplicate images": ["train04.png (train) = train05.png (train)"],
        "images shared between splits": ["test00.png (test) = train06.png (train)"],
    }
    assert "Missing images: 1." in cli("inspect", messy).out


def test_a_run_refuses_or_skips_what_is_broken_and_still_replays(messy, tmp_path):
    flags = [flag for flag in shrunken.arguments("virtex", tmp_path) if "scenes" not in flag]
    flags += [f"--data={messy}", f"--workdir={tmp_path / 'run'}", *bind("Data.max_missing=0.1")]
    assert all(text in refused(*flags) for text in ("line 85", "Data.skip_broken=['train', 'val']"))
    assert "line 85" in refused(*flags, *bind("Data.skip_broken=True"))
    assert all(text in refused(*flags, *bind("Data.skip_broken=['val']")) for text in ("line 82", "2 row(s)"))
    log = cli(*flags, *bind("Data.skip_broken=['train', 'val']")).err
    assert all(text in log for text in ("line 82", "gone.png", "train03.png"))
    cli("replay", tmp_path / "run", "--all")
    write_images(messy / "images", 4, "train")
    assert "train/train03.png is new" in refused(f"--workdir={tmp_path / 'run'}")


def test_inspect_finds_an_id_in_two_splits(tmp_path):
    file = write_coco_data(tmp_path) / "annotations/captions_val2017.json"
    file.write_text(json.dumps(json.loads(file.read_text().replace("1000", "3"))))
    (problem,) = cli("inspect", tmp_path, "--json").json["problems"]
    assert (problem["kind"], problem["examples"]) == (
        "ids shared between splits",
        ["train201703.png (train) = val201700.png (val)"],
    )


@pytest.mark.parametrize(
    ("write", "format"),
    [
        (formats.class_folders, "class folders"),
        (formats.inaturalist, "inaturalist"),
        (formats.voc, "voc"),
        (formats.coco_with_instances, "coco"),
        (formats.question_table, "jsonl"),
        (formats.hateful_memes, "hateful memes"),
        (formats.spatialsense, "spatialsense"),
        (formats.generated_epochs, "generated epochs"),
    ],
)
def test_inspect_tells_the_format(write, format, tmp_path):
    report = cli("inspect", write(tmp_path / "data"), "--json").json
    assert (report["format"], report["splits"]["val"], report["problems"]) == (format, 3, [])


def test_inspect_finds_flickr8ks_known_faults(real_data):
    report = cli("inspect", real_data / "flickr8k", "--json").json
    assert report["splits"] == {"train": 6000, "val": 1000}
    counts = {problem["kind"]: problem["count"] for problem in report["problems"]}
    assert (counts["missing images"], counts["duplicate images"]) == (1, 1)
