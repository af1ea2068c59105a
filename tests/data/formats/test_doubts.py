"""A reading is taken only if it is the one plausible reading. Otherwise one of the offered flags is right."""

import json
import shutil
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from purestep import UserError
from purestep.data import kinds
from tests.data.tables import (
    NAMES,
    SPLITS,
    items_by_file,
    load,
    offered_flags,
    sizes,
    split_rows,
    write_pictures,
    write_table,
)
from tests.support import cli, refused


def readings(path, *flags):
    """What `inspect` finds with each flag that its doubt offers."""
    offered = offered_flags(refused("inspect", path, *flags))
    return {flag: cli("inspect", path, *flags, flag, "--json").json for flag in offered}


def first_row(reading):
    return reading["rows"][0]["image"], reading["rows"][0]["items"]


@pytest.mark.parametrize("numbers", ["id", "image_id"])
@pytest.mark.parametrize("column", ["filepath", "imgname", "image_url", "source"])
def test_a_row_number_isnt_taken_for_the_image(tmp_path, numbers, column):
    names = [f"{(index + 7) % 20}.png" for index in range(20)]
    rows = [{numbers: i, column: name, "caption": f"shows {name}"} for i, name in enumerate(names)]
    write_table(write_pictures(tmp_path, names) / "rows.csv", rows)
    by_flag = readings(tmp_path)
    assert list(by_flag) == [f"--columns=image={column}", f"--columns=image={numbers}"]
    assert first_row(by_flag[f"--columns=image={column}"]) == ("0.png", ["shows 0.png"])


@pytest.mark.parametrize(
    "row",
    [
        lambda i: {"id": i, "url": f"https://example.org/{i}.png"},
        lambda i: {"id": i, "url": f"https://example.org/x{i}.jpg", "image_width": 3},
        lambda i: {"image": f"{i}.png", "mask_path": f"masks/{i}.png"},
    ],
)
def test_columns_that_lead_nowhere_else_are_no_rivals(tmp_path, row):
    write_pictures(tmp_path, [f"{i}.png" for i in range(20)])
    if "mask_path" in row(0):
        write_pictures(tmp_path, [row(i)["mask_path"] for i in range(20)])
    write_table(tmp_path / "rows.csv", [row(i) | {"caption": f"shows {i}"} for i in range(20)])
    assert items_by_file(load(tmp_path), tmp_path) == {f"{i}.png": [f"shows {i}"] for i in range(20)}


def test_score_doesnt_pair_by_a_row_number_either(tmp_path):
    rows = [{"id": i, "filepath": f"{(i + 1) % 3}.png", "caption": f"door {i}"} for i in range(3)]
    predictions = write_table(
        tmp_path / "said.json", [{"image_id": x["filepath"], "caption": x["caption"]} for x in rows]
    )
    arguments = "score", predictions, write_table(tmp_path / "rows.csv", rows)
    assert cli(*arguments, offered_flags(refused(*arguments))[0], "--json").json["scores"]["rouge_l"] == 1


@pytest.mark.parametrize("place", [0, 3])
def test_a_row_without_an_image_doesnt_fall_back_on_its_id(tmp_path, place):
    write_pictures(tmp_path, [f"{index}.png" for index in range(40)])
    rows = [{"id": i, "image": f"{i + 20}.png", "question": "Colour?", "answer": "red"} for i in range(20)]
    del rows[place]["image"]
    reading = cli("inspect", write_table(tmp_path / "rows.jsonl", rows), "--json").json
    (problem,) = reading["problems"]
    assert reading["images"] == 19 and f"line {place + 1}: it has no image" in problem["examples"][0]


def test_keys_that_number_the_questions_arent_images(tmp_path):
    rows = {
        str(500 + i): {"imageId": x[:-4], "question": "Open?", "answer": "no"} for i, x in enumerate(NAMES)
    }
    write_table(write_pictures(tmp_path) / "questions.json", rows)
    reading = readings(tmp_path)["--columns=image=imageId,question_id=key"]
    assert (reading["images"], reading["problems"], reading["rows"][0]["items"][0]["id"]) == (20, [], "500")


def test_images_of_one_name_are_found_in_the_folders_that_columns_name(tmp_path):
    write_pictures(tmp_path, [f"images/{split}/{i}/image.png" for i, split in enumerate(SPLITS)])
    rows = {
        str(i): {"image": "image.png", "question": f"Is it {i}?", "answer": i % 2, "split": x}
        for i, x in enumerate(SPLITS)
    }
    splits = load(write_table(tmp_path / "problems.json", rows), kinds.QUESTIONS)
    assert sizes(splits) == {"train": 12, "val": 4, "test": 4}
    asked = {file: items[0]["question"] for file, items in items_by_file(splits, tmp_path).items()}
    assert asked == {f"images/{split}/{i}/image.png": f"Is it {i}?" for i, split in enumerate(SPLITS)}


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize(
    ("pattern", "path"),
    [("{Book}/page{page:03}.png", "b{0}/page{1:03}.png"), ("scans/{book}-{page}", "scans/b{0}-{1}.png")],
)
def test_a_pattern_makes_paths_of_columns(tmp_path, suffix, pattern, path):
    places = [divmod(index, 5) for index in range(20)]
    write_pictures(tmp_path, [path.format(*place) for place in places])
    rows = [
        {"book": f"b{book}", "page": page, "caption": [f"{book} {page}", "a page"]} for book, page in places
    ]
    write_table(tmp_path / f"rows.{suffix}", rows)
    expected = {path.format(*place): ["{} {}".format(*place), "a page"] for place in places}
    assert items_by_file(load(tmp_path, image_path=pattern), tmp_path) == expected
    assert "has no column shelf" in refused(
        "inspect", tmp_path, "--kind=captions", "--image_path={shelf}/{page}"
    )


def test_a_pattern_says_where_an_id_lies_and_nothing_stands_in(tmp_path):
    write_pictures(tmp_path, [f"{folder}/x{i:04}.png" for folder in ("rgb", "depth") for i in range(20)])
    (tmp_path / "rgb/x0003.png").unlink()
    write_table(tmp_path / "rows.csv", [{"image_id": i, "caption": str(i)} for i in range(20)])
    file_items = items_by_file(load(tmp_path, image_path="rgb/x{image:04}.png", max_missing=0.1), tmp_path)
    assert file_items == {f"rgb/x{i:04}.png": [str(i)] for i in range(20) if i != 3}


@pytest.mark.parametrize(("first", "second"), [("csv", "jsonl"), ("json", "csv"), ("csv", "csv")])
def test_two_tables_are_joined_by_a_key(tmp_path, first, second):
    write_pictures(tmp_path)
    photos = [{"id": i, "file": name, "split": SPLITS[i]} for i, name in enumerate(NAMES)]
    write_table(tmp_path / f"photos.{second}", photos[::-1])
    rows = [{"id": 19 - i, "photo": i, "caption": f"{word} {i}"} for i in range(20) for word in ("a", "the")]
    write_table(tmp_path / f"texts.{first}", rows)
    assert "--join=FILE:KEY" in refused("inspect", tmp_path)
    splits = load(tmp_path, join=f"photos.{second}:photo=id")
    assert items_by_file(splits, tmp_path) == {name: [f"a {i}", f"the {i}"] for i, name in enumerate(NAMES)}
    assert list(splits["test"].names) == NAMES[16:]
    assert "has no column 'nothing'" in refused("inspect", tmp_path, f"--join=photos.{second}:nothing")
    write_table(tmp_path / f"texts.{first}", rows[:-2])
    with pytest.raises(UserError, match="no row has the key '19'"):
        load(tmp_path, join=f"photos.{second}:photo=id")
    write_table(tmp_path / f"texts.{first}", [*rows, rows[0] | {"photo": 77}])
    with pytest.raises(UserError, match="has no row whose id is '77'"):
        load(tmp_path, join=f"photos.{second}:photo=id")


@pytest.mark.parametrize("keeps_prefix", [True, False])
def test_label_studios_export(tmp_path, keeps_prefix):
    uploads = [f"{index:08x}-{name}" for index, name in enumerate(NAMES)]
    write_pictures(tmp_path, uploads if keeps_prefix else NAMES)
    captions = [json.dumps({"text": ["one", "two"]}), *["three"] * 19]
    rows = [
        {"id": 900 + i, "captioning": f"/data/upload/1/{x}", "caption": captions[i]}
        for i, x in enumerate(uploads)
    ]
    write_table(tmp_path / "project.csv", rows)
    reading = readings(tmp_path)["--columns=image=captioning"]
    assert (reading["items"], first_row(reading)[1]) == (21, ["one", "two"])
    assert not reading["problems"]


@pytest.mark.parametrize(
    "row",
    [{"query": "Count the bars", "label": ["2"]}, {"question_id": 1, "text": "Is it a kite?", "label": "2"}],
)
def test_questions_arent_taken_for_labels_or_captions(tmp_path, row):
    write_table(write_pictures(tmp_path) / "rows.jsonl", [{"image": name} | row for name in NAMES])
    (reading,) = (x for x in readings(tmp_path).values() if x["kind"] == "questions")
    assert (reading["items"], first_row(reading)[1][0]["answers"]) == (20, ["2"])
    if "text" in row:
        with pytest.raises(UserError, match="--columns=question=text,answer=label"):
            load(tmp_path, kinds.CONVERSATIONS)


def test_a_table_without_a_header_isnt_passed_over(tmp_path):
    (write_pictures(tmp_path) / "qa.txt").write_text(
        "".join(f"{x[:-4]}|organ|what is it?|lung\n" for x in NAMES)
    )
    reading = readings(tmp_path)["--columns=image=1,question=3,answer=4"]
    assert first_row(reading) == ("p00", [{"question": "what is it?", "answers": ["lung"]}])


@pytest.mark.parametrize("kind", [kinds.QUESTIONS, kinds.CONVERSATIONS])
def test_options_are_part_of_the_question_and_a_letter_may_be_text(tmp_path, kind):
    rows = [
        {"image": x, "question": "Which?", "choices": ["fig", "yam"], "answers": ["fig", "a fruit"]}
        for x in NAMES
    ]
    rows[0] |= {"choices": ["b", "k"], "answers": ["b", "vitamin b"]}
    item = load(write_table(write_pictures(tmp_path) / "rows.jsonl", rows), kind, whole=True)["all"].item(0)
    assert " ".join(item["question"].split()) == "Which? A. b B. k"
    assert item["answers"] == ["b", "vitamin b"]


def test_one_image_with_two_labels_doesnt_make_the_task_multi_label(tmp_path):
    rows = split_rows(label=["cat", "dog"] * 10)
    write_table(write_pictures(tmp_path) / "rows.csv", [*rows, rows[0] | {"label": "dog"}])
    by_flag = readings(tmp_path)
    assert first_row(by_flag["--labels_per_image=several"]) == ("p00.png", ["cat", "dog"])
    assert (
        "p00.png has the labels cat, dog" in by_flag["--labels_per_image=one"]["problems"][0]["examples"][0]
    )
    write_table(tmp_path / "rows.csv", [*rows, *(row | {"label": "pet"} for row in rows[::2])])
    assert load(tmp_path, kinds.LABELS)["train"].items(0) == [["cat", True], ["pet", True]]


@pytest.mark.parametrize("layout", ["table", "folders"])
def test_classes_that_differ_in_case(tmp_path, layout):
    labels = ["Cat", *["cat", "dog"] * 9, "dog"]
    if layout == "table":
        write_table(write_pictures(tmp_path) / "rows.csv", split_rows(label=labels))
    else:
        write_pictures(
            tmp_path, [f"{split}/{x}/{name}" for x, name, split in zip(labels, NAMES, SPLITS, strict=True)]
        )
    classes_and_items = {flag: (x["classes"], first_row(x)[1]) for flag, x in readings(tmp_path).items()}
    assert {flag: classes for flag, (classes, _) in classes_and_items.items()} == {
        "--label_case=ignore": 2,
        "--label_case=keep": 3,
    }
    assert {name for name, _ in load(tmp_path, kinds.LABELS, label_case="ignore")["train"].all_items()} == {
        "cat",
        "dog",
    }


def test_captions_with_several_tags(tmp_path):
    lines = (f"{name}#{tag}#0\t{text}\n" for name in NAMES for tag, text in (("de", "Tür"), ("en", "door")))
    (write_pictures(tmp_path) / "captions.token").write_text("".join(lines), encoding="utf-8")
    assert [first_row(x)[1] for x in readings(tmp_path).values()] == [["Tür"], ["door"], ["Tür", "door"]]


def test_an_image_that_lies_apart_from_all_others(tmp_path):
    write_pictures(tmp_path, [f"old/{NAMES[0]}", *(f"images/{name}" for name in NAMES[1:])])
    write_table(tmp_path / "rows.csv", [{"image": name, "caption": name} for name in NAMES])
    problems = {
        flag: [x["examples"] for x in reading["problems"]] for flag, reading in readings(tmp_path).items()
    }
    assert problems == {"--image_path=images/{image}": [["p00.png"]], "--image_path=**/{image}": []}


def write_deep_images(folder, brightest):
    for index, name in enumerate(NAMES):
        Image.fromarray(np.array([[brightest, index]], np.uint16)).save(folder / name)
    return write_table(folder / "rows.csv", split_rows(caption=NAMES))


@pytest.mark.parametrize("bits", [8, 12])
def test_16_bit_images_that_use_fewer_bits(tmp_path, bits):
    write_deep_images(tmp_path, 2**bits - 1)
    with pytest.raises(UserError, match=f"--image_bits={bits} or --image_bits=16"):
        load(tmp_path)
    assert "--image_bits" in refused("inspect", tmp_path)
    for stated, white in ((bits, 255), (16, 2**bits - 1 >> 8)):
        splits = load(tmp_path, image_bits=stated)
        assert splits["val"].images.open(0, 8).getpixel((0, 0)) == (white,) * 3 and len(splits["train"]) == 12
    write_deep_images(tmp_path, 40_000)
    assert load(tmp_path)["val"].images.open(0, 8).getpixel((0, 0)) == (40_000 >> 8,) * 3
    with pytest.raises(UserError, match="use 16 bits"):
        load(tmp_path, image_bits=bits)


def test_dark_colour_images_of_16_bits_are_noticed_too(tmp_path):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    parts = (
        b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"\0" + b"\x0f\xff" * 3),
        b"IEND",
    )
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts)))
    with pytest.raises(UserError, match="use only 12 bits"):
        load(tmp_path, kinds.IMAGES, whole=True)


@pytest.mark.parametrize(
    ("mark", "prices"), [("point", [1234, 5]), ("comma", [1.234, 5.0]), ("none", ["1,234", "5"])]
)
def test_a_number_with_a_comma(tmp_path, mark, prices):
    rows = [
        {"image": name, "caption": "a tag", "price": price}
        for name, price in zip(NAMES, ["1,234", "5"], strict=False)
    ]
    file, kind = (
        write_table(write_pictures(tmp_path) / "rows.csv", rows),
        kinds.CAPTIONS._replace(with_columns=True),
    )
    assert load(file, kind, whole=True)["all"].unclear_columns == {"price": "1,234"}
    split = load(file, kind, whole=True, decimal_mark=mark)["all"]
    assert [split.columns(index)["price"] for index in (0, 1)] == prices and not split.unclear_columns


@pytest.mark.parametrize("form", ["parquet", "saved"])
def test_what_datasets_has_stored_as_json_reads_as_from_jsonl(tmp_path, form):
    datasets = pytest.importorskip("datasets")
    asking = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "How wide?"}]}
    rows = [
        {"image": x, "messages": [asking, {"role": "assistant", "content": x}], "more": [0.1 + 0.2, "a"]}
        for x in NAMES
    ]
    plain = write_table(write_pictures(tmp_path / "plain") / "rows.jsonl", rows)
    folder = shutil.copytree(plain.parent, tmp_path / "[set]::1", ignore=shutil.ignore_patterns("*.jsonl"))
    stored = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    assert "Json" in repr(stored.features)
    stored.to_parquet(tmp_path / "rows.parquet") if form == "parquet" else stored.save_to_disk(
        tmp_path / "rows"
    )
    path = next(tmp_path.glob("rows*"))
    path = path.rename(folder / path.name)
    first, second = (
        load(x, kinds.CONVERSATIONS, image_dir=str(folder), whole=True)["all"] for x in (plain, path)
    )
    assert [item["turns"] for item in first.all_items()] == [item["turns"] for item in second.all_items()]
    assert second.item(0)["answers"] == [NAMES[0]]


def test_a_join_spans_several_files_and_follows_the_stated_split(tmp_path):
    photos = [{"id": i, "file": name, "fold": SPLITS[i]} for i, name in enumerate(NAMES)]
    pq.write_table(pa.Table.from_pylist(photos), write_pictures(tmp_path) / "photos.parquet")
    rows = [{"id": i, "caption": str(i)} for i in range(20)]
    write_table(tmp_path / "a.csv", rows[:17])
    write_table(tmp_path / "b.csv", rows[17:])
    settings = {"join": "photos.parquet:id", "columns": {"split": "fold"}}
    assert sizes(load(tmp_path, files=["*.csv"], **settings)) == {"train": 12, "val": 4, "test": 4}
    with pytest.raises(UserError, match="no row has the key '17'"):
        load(tmp_path, files=["a.csv"], **settings)


def test_a_files_name_gives_a_pattern_its_split(tmp_path):
    for split in ("train", "val"):
        write_pictures(tmp_path, [f"{split}/{index}.png" for index in range(4)])
        write_table(tmp_path / f"{split}.csv", [{"id": i, "caption": f"{split}/{i}.png"} for i in range(4)])
    file_items = items_by_file(load(tmp_path, image_path="{split}/{image}"), tmp_path)
    assert len(file_items) == 8 and all(items == [file] for file, items in file_items.items())


def test_splits_in_a_column_of_another_name_arent_replaced(tmp_path):
    rows = [{"image": x, "caption": x, "subset": split} for x, split in zip(NAMES, SPLITS, strict=True)]
    write_table(write_pictures(tmp_path) / "rows.csv", rows)
    assert readings(tmp_path)["--columns=split=subset"]["splits"] == {"train": 12, "val": 4, "test": 4}


def test_class_folders_follow_the_lists_of_their_splits(tmp_path):
    names = [f"{'ab'[index % 2]}/{name}" for index, name in enumerate(NAMES)]
    write_pictures(tmp_path / "images", names)
    (tmp_path / "meta").mkdir()
    for split, listed in (("train", names[:15]), ("test", names[15:])):
        (tmp_path / f"meta/{split}.txt").write_text("".join(f"{name[:-4]}\n" for name in listed))
    assert sorted(load(tmp_path, kinds.LABELS)["test"].names) == sorted(f"images/{x}" for x in names[15:])


def test_two_labels_from_two_files_are_a_doubt_too(tmp_path):
    rows = split_rows(label=["cat", "dog"] * 10)
    write_table(write_pictures(tmp_path) / "a.csv", rows)
    write_table(tmp_path / "b.csv", [rows[0] | {"label": "dog"}])
    assert "--labels_per_image=one" in refused("inspect", tmp_path, "--files=*.csv")


def test_withheld_test_labels_are_no_class(tmp_path):
    write_table(write_pictures(tmp_path) / "rows.csv", split_rows(label=[0, 1] * 8 + [-1] * 4))
    test = load(tmp_path, kinds.LABELS)["test"]
    assert (len(test), test.item_count()) == (4, 0)


@pytest.mark.parametrize(
    ("options", "answers", "expected"),
    [
        ({str(n): f"word{n}" for n in range(1, 12)}, ["B"] * 20, "word2"),
        (["A: fig", "B: yam"], ["B"] * 20, "yam"),
        (["fig", "yam"], [0, 1] * 9 + [0, -1], None),
        ("fig|yam", ["B"] * 20, None),
    ],
)
def test_an_answer_points_to_the_right_option_or_is_refused(tmp_path, options, answers, expected):
    rows = [row | {"question": "Which?", "options": options} for row in split_rows(answer=answers)]
    write_table(write_pictures(tmp_path) / "rows.jsonl", rows)
    if expected:
        assert load(tmp_path, kinds.QUESTIONS)["train"].item(0)["answers"] == [expected]
    else:
        assert "--columns=options=" in refused("inspect", tmp_path)
