"""Folders and cells as people and their tools really leave them."""

import unicodedata

import pytest
from PIL import Image

from purestep import UserError
from purestep.data import kinds
from purestep.data.images.file_search import IMAGE_SUFFIXES
from purestep.scoring.ptb_tokenizer import tokenize
from tests.support import cli, refused

HEAD = "image,caption\n"


def folder_of(files, folder):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(IMAGE_SUFFIXES):
            Image.new("L", (len(name), 4), sum(name.encode()) % 256).save(folder / name)
        else:
            (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (HEAD + "a.jpg,\"['a dog', 'it\\'s']\"", ["a dog", "it's"]),
        (HEAD + "a.jpg,['a dog' 'a cat']", ["a dog", "a cat"]),
        (HEAD + "a.jpg,[unclear] a dog", ["[unclear] a dog"]),
        ("image,caption1,Caption 2,caption_3\na.jpg,one,,three", ["one", "three"]),
        ('image\tcaption\na.jpg\t"stop" sign\na.jpg\t"a ""big"" dog"', ['"stop" sign', 'a "big" dog']),
        (f"{HEAD}a.jpg#0,one\n\ufeff{HEAD}a.jpg#1,two", ["one", "two"]),
        ("[Draft] my captions\na.jpg#0\tone", ["one"]),
        ('{"a.jpg": "one", "a.jpg": "two"}', ["one", "two"]),
        ((HEAD + "a.jpg,café “CAFÉ” sign").encode("utf-16-be"), ["café “CAFÉ” sign"]),
    ],
)
def test_cells(text, expected, tmp_path):
    (entry,) = kinds.CAPTIONS.read(folder_of({"captions.txt": text}, tmp_path)).all_entries()
    assert (entry.file, entry.items) == ("a.jpg", expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + 'a.jpg,"a dog\nb.jpg,a tv of 32"\n', "line 2: a quoted text runs on"),
        ((HEAD + "a.jpg,一只狗在跑").encode("gbk"), "line 2: this isn't valid utf-8. Save it as UTF-8"),
        ((HEAD + "a.jpg,kočka").encode("cp1250"), "line 2: .*--encoding=cp1252 is Excel's usual"),
    ],
)
def test_what_would_be_garbled_is_refused(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        kinds.CAPTIONS.read(folder_of({"captions.csv": text}, tmp_path)).plan.require_settled()


@pytest.mark.parametrize(
    ("kind", "files", "expected"),
    [
        (
            kinds.LABELS,
            {
                "train.csv": "image,label\n1.jpg,2.0",
                "test.csv": "image,label\n1.jpg,2",
                "train/1.jpg": "",
                "test/1.jpg": "",
                "dataset_info.json": "{}",
            },
            [("train/1.jpg", "train", [["2", True]]), ("test/1.jpg", "test", [["2", True]])],
        ),
        (
            kinds.LABELS,
            {"all/training_set/cat/a.jpg": "", "all/test_set/dog/b.jpg": "", "labels.txt": "cat\ndog"},
            [
                ("all/test_set/dog/b.jpg", "test", [["dog", True]]),
                ("all/training_set/cat/a.jpg", "train", [["cat", True]]),
            ],
        ),
        (
            kinds.CAPTIONS,
            {
                "captions.csv": HEAD + "pics/a.jpg,one\npics/b.jpg,two",
                "train.txt": "a.jpg",
                "test.txt": "b",
                "pics/a.jpg": "",
                "pics/a.txt": "0 0.5",
            },
            [("pics/a.jpg", "train", ["one"]), ("pics/b.jpg", "test", ["two"])],
        ),
        (
            kinds.CAPTIONS,
            {"captions_train.csv": HEAD + "a.jpg,one", "val.csv": HEAD + "b.jpg,two", "notes_test.csv": "x"},
            [("a.jpg", "train", ["one"]), ("b.jpg", "val", ["two"])],
        ),
        (
            kinds.CAPTIONS,
            {"images/val/a.jpg": "", "images/val/a.txt": "one"},
            [("images/val/a.jpg", "val", ["one"])],
        ),
    ],
)
def test_folders(kind, files, expected, tmp_path):
    assert [
        (e.file, e.split, e.items) for e in kind.read(folder_of(files, tmp_path)).all_entries()
    ] == expected


def test_a_namesake_or_a_dead_link_is_missing_and_a_mac_name_is_found(tmp_path):
    rows = "".join(f"{name},a picture\n" for name in ("cats/1.jpg", "cats/2.jpg", "café.jpg", "link.jpg"))
    folder_of(
        {
            "captions.csv": HEAD + rows,
            "cats/1.jpg": "",
            "dogs/2.jpg": "",
            unicodedata.normalize("NFD", "café.jpg"): "",
        },
        tmp_path,
    )
    (tmp_path / "link.jpg").symlink_to("nowhere")
    (problem,) = cli("inspect", tmp_path, "--json").json["problems"]
    assert (problem["kind"], problem["examples"]) == ("missing images", ["cats/2.jpg", "link.jpg"])
    folder_of({"p.json": '{"dogs/1.jpg": "a dog"}'}, tmp_path)
    assert "1 extra" in refused("score", tmp_path / "p.json", tmp_path / "captions.csv", "--subset")


def test_inspect_lists_unlabelled_examples_and_32_bit_images(tmp_path):
    folder_of(
        {
            "labels.csv": "image,label\na.jpg,x\nbb.jpg,\nc.tif,y\nddd.jpg,y",
            "a.jpg": "",
            "bb.jpg": "",
            "ddd.jpg": "",
        },
        tmp_path,
    )
    Image.new("F", (4, 4), 0.5).save(tmp_path / "c.tif")
    problems = {
        problem["kind"]: problem["examples"]
        for problem in cli("inspect", tmp_path, "--json").json["problems"]
    }
    assert "no known range" in problems.pop("unreadable images")[0]
    assert list(problems) == ["examples without a label"] and problems["examples without a label"] == [
        "bb.jpg"
    ]


def test_vowel_signs_stay_in_their_words():
    assert tokenize("एक कुत्ता दौड़ रहा है।") == ["एक", "कुत्ता", "दौड़", "रहा", "है"]
