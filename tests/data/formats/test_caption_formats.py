import gzip
import json

import pytest

from purestep import UserError
from purestep.data.dataset import Data
from purestep.data.kinds import CAPTIONS
from purestep.utils.cache import cache_dir
from tests.support import write_coco_data, write_images

CLEAN = {"a.jpg": ["A café, by night", 'The "red" door'], "b.jpg": ["A dog"]}
ROWS = [(image, caption) for image, captions in CLEAN.items() for caption in captions]
CSV = 'image,caption\na.jpg,"A café, by night"\na.jpg,"The ""red"" door"\nb.jpg,A dog\n'
FILES = {
    "coco.json": json.dumps(
        {
            "images": [{"id": ord(name[0]), "file_name": name} for name in CLEAN],
            "annotations": [{"image_id": ord(name[0]), "caption": text} for name, text in ROWS],
        }
    ),
    "karpathy.json": json.dumps(
        {
            "images": [
                {"filename": name, "imgid": name, "sentences": [{"raw": t} for t in texts]}
                for name, texts in CLEAN.items()
            ]
        }
    ),
    "Flickr8k.token.txt": "".join(f"{name}#{n}\t{text}\n" for n, (name, text) in enumerate(ROWS)),
    "resaved.token.txt": 'a.jpg#0\tA café, by night\na.jpg#1\t"The ""red"" door"\n"b.jpg#0"\t"A dog"\n',
    "rows.csv": CSV,
    "rows.tsv": "Image\tCaption\n" + "".join(f"{name}\t{text}\n" for name, text in ROWS),
    "pipes.csv": "My photos\n\nimage_name| comment\n" + "".join(f"{name}| {text}\n" for name, text in ROWS),
    "metadata.jsonl": "".join(json.dumps({"file_name": name, "text": text}) + "\n" for name, text in ROWS),
}
SAVED_AS = {
    "utf-8": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_captions(name, saved_as, tmp_path):
    (tmp_path / name).write_bytes(SAVED_AS[saved_as](FILES[name]))
    assert {entry.file: entry.items for entry in CAPTIONS.read(tmp_path).all_entries()} == CLEAN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("image,caption\na.jpg,A café, by night\n", "line 2: it has 3 fields"),
        ('image,caption\na.jpg,"open\nb.jpg,A dog\n', "line 2: unexpected end"),
        ("photo,words\na.jpg,A dog\n", "Its columns are 'photo', 'words'"),
        ("image,caption,split\na.jpg,A dog,train\na.jpg,A pup,val\n", "line 3: a.jpg is in two splits"),
        (
            '{"image": "a.jpg", "caption": "x"}\n{"image": "b.jpg", "caption": 3}\n',
            "line 2: the caption should be text",
        ),
        ('{"images": [', "line 1: invalid JSON"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_line(content, message, tmp_path):
    (tmp_path / "captions.txt").write_text(content)
    with pytest.raises(UserError, match=message):
        CAPTIONS.read(tmp_path / "captions.txt").all_entries()


def load(path, **settings):
    return Data(**settings).load(CAPTIONS, path, cache_dir())


def sizes(splits):
    return {name: len(split) for name, split in splits.items()}


def test_cocos_layout_gives_its_splits(tmp_path):
    assert sizes(load(write_coco_data(tmp_path))) == {"train": 10, "val": 3}


def test_made_splits_are_by_image_seeded_and_independent_of_row_order(tmp_path):
    rows = [f"{name}\t{text}" for name, texts in write_images(tmp_path, 20).items() for text in texts]

    def names(rows, seed):
        (tmp_path / "captions.tsv").write_text("\n".join(["image\tcaption", *rows]))
        return {name: list(split.names) for name, split in load(tmp_path, split_seed=seed).items()}

    splits = names(rows, 0)
    assert sizes(splits) == {"train": 16, "val": 2, "test": 2}
    assert len({name for split in splits.values() for name in split}) == 20
    assert names(rows[::-1], 0) == splits != names(rows, 1)


def test_a_missing_image_is_not_replaced_by_its_namesake(tmp_path):
    (name,) = write_images(tmp_path / "dogs", 1)
    (tmp_path / "captions.csv").write_text(f"image,caption\ncats/{name},a cat\ndogs/{name},a dog\n")
    with pytest.raises(UserError, match="both lead to"):
        load(tmp_path)


def test_real_files(real_data):
    assert sizes(load(real_data / "flickr8k")) == {"train": 6000, "val": 1000}
    assert sizes(load(real_data / "formats/coco")) == {"train": 80, "val": 79}
    assert len(CAPTIONS.read(real_data / "formats/karpathy_ucm.json").all_entries()) == 100
    kaggle = load(real_data / "formats/kaggle_captions.txt", image_dir=str(real_data / "flickr8k"))
    assert sum(sizes(kaggle).values()) == 200
