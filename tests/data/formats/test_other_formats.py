import base64
import json

import pytest

from purestep import UserError
from purestep.data import kinds
from purestep.data.dataset import Data
from purestep.data.images.bottom_up_tsv import index_tsv
from purestep.data.images.regions import Precomputed, read_regions
from purestep.utils.cache import cache_dir
from tests import formats
from tests.data.formats.test_caption_formats import SAVED_AS
from tests.support import write_images

TABLES = {
    "labels": (
        kinds.LABELS,
        "Image;Class\na.jpg;café\nb.jpg;3\n",
        {"a.jpg": [["café", True]], "b.jpg": [["3", True]]},
    ),
    "several labels": (
        kinds.LABELS,
        '{"file_name": "a.jpg", "labels": ["x", 3]}\n',
        {"a.jpg": [["x", True], ["3", True]]},
    ),
    "questions": (
        kinds.QUESTIONS,
        'question,answer,image_id\n"qué, y?","a, b",7\n',
        {"7": [{"question": "qué, y?", "answers": ["a, b"]}]},
    ),
    "memes": (
        kinds.MEMES,
        '{"id": 4.0, "img": "i\\\\a.png", "text": "né", "label": true}\n',
        {"i/a.png": [{"text": "né", "tags": [], "label": 1, "id": 4}]},
    ),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("name", TABLES)
def test_tables_of_every_kind(name, saved_as, tmp_path):
    kind, text, expected = TABLES[name]
    (tmp_path / "table.txt").write_bytes(SAVED_AS[saved_as](text))
    assert {entry.file: entry.items for entry in kind.read(tmp_path / "table.txt").all_entries()} == expected


def test_a_class_named_train_is_no_split(tmp_path):
    for name in ("train", "car"):
        write_images(tmp_path / name, 5, name)
    entries = kinds.LABELS.read(tmp_path).all_entries()
    assert {(entry.split, entry.items[0][0]) for entry in entries} == {(None, "train"), (None, "car")}


def test_the_real_files_load(real_data):
    folder = real_data / "formats"
    for name in ("vqa_v2_questions.json", "vqa_v2_annotations.json", ""):
        items = [item for entry in kinds.QUESTIONS.read(folder / name).all_entries() for item in entry.items]
        assert (len(items), {len(item["answers"]) for item in items}) == (1000, {10})
    ((reference, _),) = index_tsv(folder / "bottom_up_36.tsv", cache_dir()).values()
    features, boxes, _ = read_regions(reference)
    assert features.tobytes() == base64.b64decode((folder / "bottom_up_36.tsv").read_text().split()[5])
    assert features.shape == (36, 2048) and 0 <= boxes.min() < boxes.max() <= 1

    instances = Data().load(kinds.LABELS, folder / "coco", cache_dir())
    assert (len(instances["train"]), len(instances["train"].declared_classes)) == (80, 80)
    daquar = Data().load(kinds.QUESTIONS, real_data / "daquar", cache_dir())
    assert sum(split.item_count() for split in daquar.values()) == 12_468
    assert set(daquar["test"].names) <= set((real_data / "daquar/test_images_list.txt").read_text().split())


def test_a_broken_file_of_features_is_named(tmp_path):
    formats.conceptual_captions(tmp_path)
    (tmp_path / "train_frcnn/3.json").write_text(json.dumps({"num_boxes": 2, "boxes": "AAAA"}))
    with pytest.raises(UserError, match=r"Can't read the features .*train_frcnn/3.json"):
        Data().load(kinds.CAPTIONS, tmp_path, cache_dir(), Precomputed())
