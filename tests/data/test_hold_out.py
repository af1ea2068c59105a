"""Val and test share nothing with train, and lose no example unasked."""

import json
import shutil

import pytest
from PIL import Image

from purestep import UserError
from purestep.data import kinds
from purestep.data.corpus import read_corpus
from purestep.data.dataset import Data
from purestep.data.passages import read_passages
from purestep.data.text.spans import Question
from tests.data.containers.writers import WRITERS, write_tar, write_zip
from tests.data.tables import NAMES, SPLITS, load, picture, sizes, split_rows, write_pictures, write_table

CAPTIONS = [f"door number {index}" for index in range(20)]
WHOLE = {"train": 12, "val": 4, "test": 4}


@pytest.fixture
def data(tmp_path):
    write_table(tmp_path / "rows.csv", split_rows(caption=CAPTIONS))
    return write_pictures(tmp_path)


def pixels(split):
    return {split.images.open(index, 100).tobytes() for index in range(len(split.images))}


def assert_apart(splits):
    train, val, test = (pixels(splits[name]) for name in ("train", "val", "test"))
    assert not (train & val or train & test or val & test)


@pytest.mark.parametrize("seed", range(3))
def test_our_own_split_keeps_equal_pictures_together(tmp_path, seed):
    names = [
        f"{prefix}{index}.{suffix}" for index in range(20) for prefix, suffix in (["a", "png"], ("b", "bmp"))
    ]
    for name in names:
        picture(name[1:-4]).save(tmp_path / name)
    write_table(tmp_path / "rows.csv", [{"image": name, "caption": "a door"} for name in names])
    splits = load(tmp_path, split_seed=seed)
    assert sizes(splits) == {"train": 32, "val": 4, "test": 4}
    assert_apart(splits)


def test_conversations_that_share_one_of_their_images_stay_together(tmp_path):
    write_pictures(tmp_path, [f"{index}.png" for index in range(60)])
    pairs = [(first + step, first + step + 1) for first in range(0, 60, 3) for step in (0, 1)]
    rows = [{"images": [f"{x}.png" for x in pair], "question": "Alike?", "answer": "no"} for pair in pairs]
    write_table(tmp_path / "rows.jsonl", rows)
    assert_apart(load(tmp_path, kinds.CONVERSATIONS))


def test_a_placeholder_picture_doesnt_make_up_a_split(tmp_path):
    names = [f"{index}.png" for index in range(40)]
    for index, name in enumerate(names):
        picture(max(index, 25)).save(tmp_path / name)
    write_table(tmp_path / "rows.csv", [{"image": name, "caption": "a door"} for name in names])
    assert sizes(load(tmp_path)) == {"train": 32, "val": 4, "test": 4}


def test_copies_of_held_out_pictures_leave_training(data, caplog):
    shutil.copy(data / NAMES[12], data / NAMES[0])
    Image.open(data / NAMES[19]).save(data / NAMES[1], compress_level=0)
    assert (data / NAMES[1]).read_bytes() != (data / NAMES[19]).read_bytes()
    splits = load(data)
    assert sizes(splits) == WHOLE | {"train": 10} and list(splits["train"].names) == NAMES[2:12]
    assert "p00.png, p01.png" in caplog.text
    assert sizes(load(data, split_by="row")) == WHOLE


def test_a_jpeg_that_was_saved_again_without_loss_is_a_copy(data):
    picture(0).resize((64, 64)).save(data / NAMES[19], "JPEG")
    Image.open(data / NAMES[19]).save(data / NAMES[0])
    assert NAMES[0] not in list(load(data)["train"].names)


def test_training_on_val_leaves_out_its_copies_of_test(data):
    shutil.copy(data / NAMES[19], data / NAMES[12])
    assert sizes(load(data, train_on=("train", "val"))) == WHOLE | {"train": 15}


def test_a_copy_of_a_text_leaves_training(tmp_path):
    def rows(numbers):
        return [{"prompt": f"{number} + 1?", "completion": str(number + 1)} for number in numbers]

    write_table(tmp_path / "train.jsonl", rows(range(6)))
    write_table(tmp_path / "val.jsonl", rows(range(4, 8)))
    splits = load(tmp_path, kinds.CONVERSATIONS)
    assert sorted(item["question"][0] for item in splits["train"].all_items()) == list("0123")
    assert len(splits["val"]) == 4


def passage_rows(numbers):
    return [{"context": f"Room {n} is red.", "question": "What colour?", "answer": "red"} for n in numbers]


def test_questions_on_passages_that_dev_shares_leave_training(tmp_path):
    write_table(tmp_path / "train.jsonl", passage_rows(range(4)))
    write_table(tmp_path / "dev.jsonl", passage_rows(range(2, 5)))
    splits = read_passages(tmp_path, Data()).splits
    assert [Question.unpack(x).context[5] for x in splits["train"][0]] == ["0", "1"]
    assert len(splits["val"][0]) == 3
    write_table(tmp_path / "dev.jsonl", passage_rows(range(4)))
    with pytest.raises(UserError, match="No other is left"):
        read_passages(tmp_path, Data())


def test_a_passage_that_dev_shares_leaves_training(tmp_path):
    (tmp_path / "train.txt").write_text("a b c d e f")
    (tmp_path / "dev.txt").write_text("c d g h")
    assert list(read_corpus(tmp_path, 2, Data())["train"]) == ["a b", "e f"]


def remove_image(data, index):
    (data / NAMES[index]).unlink()


def cut_image(data, index):
    (data / NAMES[index]).write_bytes((data / NAMES[index]).read_bytes()[:50])


def blank_caption(data, index):
    write_table(data / "rows.csv", split_rows(caption=[*CAPTIONS[:index], "", *CAPTIONS[index + 1 :]]))


def break_row(data, index):
    text = (data / "rows.csv").read_text()
    (data / "rows.csv").write_text(text.replace(f"number {index},", f"number {index}, shut,"))


@pytest.mark.parametrize("damage", [remove_image, cut_image, blank_caption, break_row])
@pytest.mark.parametrize(("index", "split"), [(13, "val"), (19, "test")])
def test_no_held_out_example_is_dropped_unasked(data, damage, index, split):
    damage(data, index)
    with pytest.raises(UserError, match=rf"Data.skip_broken=\['train', '{split}'\]"):
        load(data, skip_broken=True, max_missing=0.5)
    assert sizes(load(data, skip_broken=[split])) == WHOLE | {split: 3}


@pytest.mark.parametrize("damage", [remove_image, cut_image, blank_caption, break_row])
def test_a_training_example_may_be_dropped_but_not_from_data_that_is_scored_whole(data, damage):
    damage(data, 3)
    assert sizes(load(data, skip_broken=True, max_missing=0.1)) == WHOLE | {"train": 11}
    with pytest.raises(UserError, match="wouldn't be of the whole split"):
        load(data, skip_broken=True, max_missing=0.1, whole=True)


def test_the_allowance_for_missing_images_is_a_share_of_train(data):
    remove_image(data, 3)
    with pytest.raises(UserError, match=r"raise Data\.max_missing"):
        load(data, max_missing=0.06)


def test_a_row_whose_split_cant_be_read_may_be_held_out(tmp_path):
    file = write_table(write_pictures(tmp_path) / "rows.jsonl", split_rows(caption=CAPTIONS))
    file.write_text(file.read_text()[:-20])
    with pytest.raises(UserError, match="may be in val or test"):
        load(tmp_path, skip_broken=True)
    file.unlink()
    for split in ("train", "val"):
        write_table(
            tmp_path / f"{split}.jsonl",
            [x | {"split": ""} for x in split_rows(caption=CAPTIONS) if x["split"] == split],
        )
    (tmp_path / "train.jsonl").write_text((tmp_path / "train.jsonl").read_text()[:-20])
    assert sizes(load(tmp_path, skip_broken=True)) == {"train": 11, "val": 4}


@pytest.mark.parametrize(("kind", "field"), [(kinds.LABELS, "label"), (kinds.QUESTIONS, "answer")])
def test_a_split_that_is_only_partly_labelled_is_refused(tmp_path, kind, field):
    def write(labelled):
        values = [*(["yes", "no"] * 10)[:labelled], *[""] * (20 - labelled)]
        write_table(tmp_path / "rows.csv", [x | {"question": "Open?"} for x in split_rows(**{field: values})])

    write_pictures(tmp_path)
    write(17)
    with pytest.raises(UserError, match=r"(?s)3 example.* no label or answer.*p17\.png"):
        load(tmp_path, kind)
    assert sizes(load(tmp_path, kind, skip_broken=["test"])) == WHOLE | {"test": 1}
    write(16)
    assert sizes(load(tmp_path, kind)) == WHOLE  # It is for predictions.


def test_an_image_without_any_class_is_labelled_where_several_are_possible(tmp_path):
    labels = [["cat", "dog"], ["cat"], [], ["dog"]] * 5
    write_table(write_pictures(tmp_path) / "rows.jsonl", split_rows(label=labels))
    assert sizes(load(tmp_path, kinds.LABELS)) == WHOLE


def test_our_own_split_holds_out_only_what_has_answers(tmp_path):
    rows = [{"image": x, "question": "Open?", "answer": "" if i % 4 else "yes"} for i, x in enumerate(NAMES)]
    splits = load(write_table(write_pictures(tmp_path) / "rows.csv", rows), kinds.QUESTIONS)
    assert [x["answers"] for name in ("val", "test") for x in splits[name].all_items()] == [["yes"]] * 4


@pytest.mark.parametrize(("kind", "field"), [(kinds.CAPTIONS, "caption"), (kinds.QUESTIONS, "answer")])
def test_a_listed_test_image_needs_its_annotation(tmp_path, kind, field):
    for split in WHOLE:
        (tmp_path / f"{split}.txt").write_text(
            "\n".join(x for x, y in zip(NAMES, SPLITS, strict=True) if y == split)
        )
    rows = [{"image": name, "question": "Open?", field: "yes"} for name in NAMES]
    file = write_table(write_pictures(tmp_path) / "rows.csv", rows[1:])
    assert sizes(load(file, kind)) == WHOLE | {"train": 11}
    with pytest.raises(UserError, match="lacks p19, which the test list names"):
        load(write_table(file, rows[:-1]), kind)


@pytest.mark.parametrize("container", ["Parquet", "tar files"])
@pytest.mark.parametrize(
    ("names", "missing"),
    [
        (["train-00000-of-00001", "test-00000-of-00004", "test-00001-of-00004"], "test-00002-of-00004"),
        (["000000", "000001", "000003"], "000002"),
        (["train-0000", "val-0000", "val-0002"], "val-0001"),
        (["train-00001-of-00002", "train-00002-of-00002", "val-00001-of-00001"], None),
        (["train-0000", "train-0001", "val-0002"], None),
        (["2024-04", "2024-05", "2024-07"], None),
        ([f"part-0000{n}-{'0a1b2c3d-' * 4}c000.snappy" for n in (0, 1, 3)], "part-00002"),
        (["train2014", "train2017", "val2017"], None),
    ],
)
def test_a_numbered_set_must_be_whole(tmp_path, container, names, missing):
    write_pictures(tmp_path / "loose")
    samples = [(name, (tmp_path / "loose" / name).read_bytes(), "a door") for name in NAMES[:18]]
    folder = WRITERS[container](tmp_path / "set", samples, 6)
    for file, name in zip(sorted(folder.rglob("*.*")), names, strict=True):
        file.rename(file.with_stem(name))
    if missing:
        with pytest.raises(UserError, match=rf"such as \S*{missing}\..*--files="):
            load(folder)
    assert sum(sizes(load(folder, files=[f"*{file.suffix}"] if missing else [])).values()) == 18


def test_a_sample_that_isnt_unicode_names_the_encoding(tmp_path):
    write_pictures(tmp_path, ["a.png"])
    shard = write_tar(
        tmp_path / "a.tar", [("a.png", (tmp_path / "a.png").read_bytes()), ("a.txt", b"caf\xe9")]
    )
    with pytest.raises(UserError, match="--encoding=cp1252"):
        load(shard, whole=True)
    assert load(shard, whole=True, encoding="cp1252")["all"].items(0) == ["café"]


def test_questions_on_passages_are_all_labelled_and_told_apart(tmp_path):
    write_table(tmp_path / "train.jsonl", passage_rows(range(4)))
    write_table(tmp_path / "test.jsonl", [*passage_rows([5]), {"context": "Room 6.", "question": "Where?"}])
    with pytest.raises(UserError, match="no field for answers, unlike the others"):
        read_passages(tmp_path, Data())
    write_table(tmp_path / "test.jsonl", [row | {"id": 1} for row in passage_rows([5, 6])])
    with pytest.raises(UserError, match="have one id"):
        read_passages(tmp_path, Data())
    (test,) = read_passages(tmp_path, Data(columns={"question_id": ""})).splits["test"]
    assert [json.loads(question)[-1] for question in test] == [None, None]


def test_a_prompt_is_held_out_however_it_is_stored_or_answered(tmp_path):
    def chat(*texts):
        return {
            "messages": [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]
        }

    greetings = [chat("Hello", "Hi", f"Spell {n}.", str(n)) for n in range(30)]
    write_table(
        tmp_path / "train.jsonl", [*greetings, chat("1 + 1?", "Two."), chat("2 + 2?", "4", "Sure?", "Yes")]
    )
    write_table(tmp_path / "val.jsonl", [chat("Hello", "Hi", "Spell x.", "x")])
    write_table(tmp_path / "test.jsonl", [{"question": f"{n} + {n}?", "answer": str(2 * n)} for n in (1, 2)])
    assert sizes(load(tmp_path, kinds.CONVERSATIONS)) == {"train": 30, "val": 1, "test": 2}


def test_a_caption_file_that_has_lost_its_image_counts(tmp_path):
    for name, split in zip(NAMES, SPLITS, strict=True):
        (write_pictures(tmp_path / split, [name]) / name).with_suffix(".txt").write_text("a door")
    (tmp_path / "test/notes.txt").write_text("Taken in May.")
    assert sizes(load(tmp_path)) == WHOLE
    (tmp_path / "test" / NAMES[19]).unlink()
    with pytest.raises(UserError, match="test/p19"):
        load(tmp_path)


def test_an_image_without_objects_in_cocos_val_is_no_fault(tmp_path):
    write_pictures(tmp_path)
    for split, ids in (("train", range(4)), ("val", range(4, 8))):
        objects = [{"image_id": i, "category_id": i % 2, "bbox": [0, 0, 1, 1]} for i in ids[1:]]
        images = [{"id": i, "file_name": NAMES[i]} for i in ids]
        write_table(tmp_path / f"instances_{split}.json", {"images": images, "annotations": objects})
    assert sizes(load(tmp_path, kinds.INSTANCES)) == {"train": 3, "val": 3}


@pytest.mark.parametrize("form", ["zip", "saved"])
def test_questions_on_passages_in_a_container(tmp_path, form):
    rows = {"train": passage_rows(range(4)), "validation": passage_rows([5, 6])}
    if form == "zip":
        path = write_zip(tmp_path / "a.zip", [(f"set/{x}.json", json.dumps(rows[x])) for x in rows])
    else:
        datasets, path = pytest.importorskip("datasets"), tmp_path
        datasets.DatasetDict({x: datasets.Dataset.from_list(rows[x]) for x in rows}).save_to_disk(path)
    splits = read_passages(path, Data()).splits
    assert {name: len(questions) for name, (questions,) in splits.items()} == {"train": 4, "val": 2}


def test_an_annotated_val_question_must_be_among_the_questions(tmp_path):
    write_pictures(tmp_path)
    for split, ids in (("train", range(4)), ("val", range(4, 8))):
        questions = [{"question_id": i, "image_id": NAMES[i], "question": "Open?"} for i in ids[1:]]
        annotations = [{"question_id": i, "answers": [{"answer": "yes"}]} for i in ids]
        write_table(tmp_path / f"{split}_questions.json", {"questions": questions})
        write_table(tmp_path / f"{split}_annotations.json", {"annotations": annotations})
    with pytest.raises(UserError, match="lacks question 4"):
        load(tmp_path, kinds.QUESTIONS)
    assert sizes(load(tmp_path, kinds.QUESTIONS, skip_broken=["val"])) == {"train": 3, "val": 3}
