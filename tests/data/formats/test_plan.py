"""A reading is shown and can be stated, and a second plausible one is never taken in silence."""

import csv
import io
import json
import re
import shlex
import unicodedata

import openpyxl
import pytest

from purestep.data import kinds
from purestep.data.tables.reading_settings import ReadingSettings
from purestep.main import main
from tests.commands import bind
from tests.support import ROOT, cli, refused, write_images

NAMES = [f"files{index:02}.png" for index in range(6)]
ANIMALS = ["fox", "owl", "elk"] * 2
TEXTS = [f"the {animal} number {index} rests" for index, animal in enumerate(ANIMALS)]
SPLITS = ["train"] * 4 + ["val", "test"]
SHORT = [f"--gin_file={ROOT}/experiments/virtex.gin", *bind("STEPS=2", "BATCH_SIZE=2")]


@pytest.fixture
def data(tmp_path):
    write_images(tmp_path / "data/images", 6)
    return tmp_path / "data"


def table(path, encoding="utf-8", **columns):
    text = io.StringIO()
    csv.writer(text).writerows([list(columns), *zip(*columns.values(), strict=True)])
    path.write_bytes(text.getvalue().encode(encoding))


def items(kind, path, **stated):
    source = kind.read(path, ReadingSettings(**stated))
    source.plan.require_settled()
    return [entry.items for entry in source.all_entries()]


def labels(path, **stated):
    return [[name for name, _ in image_items] for image_items in items(kinds.LABELS, path, **stated)]


def first_items(*arguments):
    return cli("inspect", *arguments, "--json").json["rows"][0]["items"]


def read_with_offered_flags(*arguments):
    """What each flag in the refusal reads."""
    flags = re.search(r"Give (--.*?)(, or several.*)?\.$", refused("inspect", *arguments), re.MULTILINE)[1]
    return [first_items(*arguments, flag) for flag in shlex.split(flags) if flag != "or"]


def test_inspect_shows_what_it_read_and_what_it_passed_over(data):
    table(data / "metadata.csv", image=NAMES, caption=TEXTS, camera=range(6))
    table(data / "final.csv", image=NAMES, caption=ANIMALS)
    shown = cli("inspect", data).out
    for line in (
        "files: +metadata.csv", "encoding: +utf-8", "columns: +image=image,caption=caption",
        "passed over: +the column 'camera', final.csv", f'{NAMES[0]} .* "{TEXTS[0]}"',
    ):  # fmt: skip
        assert re.search(line, shown), shown
    assert first_items(data, "--files=final.csv") == ["fox"]


def test_each_plausible_reading_is_offered_by_a_flag_that_gives_it(data):
    table(data / "a.csv", image=NAMES, description=TEXTS, comment=["ok"] * 6)
    assert read_with_offered_flags(data) == [["ok"], TEXTS[:1]]
    table(data / "a.csv", image=NAMES, category=ANIMALS, comment=["ok"] * 6)
    assert read_with_offered_flags(data) == [["fox"], ["ok"]]
    table(data / "a.csv", image=NAMES, labels=["fox owl", "fox", "owl", "elk", "owl elk", "elk"])
    assert read_with_offered_flags(data) == [["fox", "owl"], ["fox owl"]]
    table(data / "a.csv", image=NAMES, prompt=TEXTS)
    assert read_with_offered_flags(data) == [[{"question": TEXTS[0], "answers": []}], TEXTS[:1]]
    table(data / "a.csv", image=NAMES, caption=TEXTS)
    table(data / "b.csv", image=NAMES, caption=ANIMALS)
    assert read_with_offered_flags(data) == [TEXTS[:1], ["fox"]]


def test_a_class_of_two_words_stays_whole(data):
    names = ["red circle", "red square", "blue circle", "blue square", "green circle", "green square"]
    table(data / "labels.csv", image=NAMES, label=names)
    assert labels(data) == [[name] for name in names]


def test_a_run_refuses_a_doubt_and_stores_the_stated_plan(data, tmp_path):
    table(data / "captions.csv", photo=NAMES, text=TEXTS, description=ANIMALS, split=SPLITS)
    flags = [*SHORT, f"--data={data}", f"--workdir={tmp_path}/run"]
    assert "Its columns are 'photo', 'text'" in refused(*flags)
    assert "--columns=caption=description" in refused(*flags, "--columns=image=photo")
    assert "image=photo,split=split,caption=text" in cli(*flags, "--columns=image=photo,caption=text").err
    (plan,) = json.loads((tmp_path / "run/reading.json").read_text())
    assert plan["columns"] == {"image": ["photo"], "split": ["split"], "caption": ["text"]}
    assert cli("evaluate", tmp_path / "run", "--json").json["split"] == "test"


@pytest.mark.parametrize(
    "flag", ["--columns=caption=nothing", "--sheet=one", "--format=voc", "--encoding=rot13"]
)
def test_what_is_stated_in_vain_is_refused(data, flag):
    table(data / "captions.csv", image=NAMES, caption=TEXTS)
    assert flag.partition("=")[0] in refused("inspect", data, flag)


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1250", "żółw łoś źrebię"), ("koi8_r", "лиса сова лось"), ("big5", "狐 鴞 鹿"),
        ("euc_kr", "여우 올빼미 사슴"), ("cp1252", "élan hérisson chèvre"),
    ],
)  # fmt: skip
def test_text_that_isnt_unicode_is_never_read_in_silence(data, encoding, words, capsys):
    table(data / "labels.csv", encoding, image=NAMES, label=words.split() * 2)
    main(["inspect", str(data)])
    output = "".join(capsys.readouterr())
    assert "--encoding" in output and "No problems" not in output
    assert labels(data, encoding=encoding) == [[word] for word in words.split() * 2]
    assert "No problems" in cli("inspect", data, f"--encoding={encoding}").out


@pytest.mark.parametrize("classes", [("fox", "owl", "elk"), ("label_1", "label_2", "label_3")])
def test_a_one_hot_table_gives_the_columns_names(data, classes):
    columns = {name: [int(row % 3 == place) for row in range(6)] for place, name in enumerate(classes)}
    table(data / "labels.csv", image=NAMES, **columns)
    assert labels(data) == [[name] for name in classes * 2]
    assert cli("inspect", data, "--json").json["classes"] == 3


@pytest.mark.parametrize("cell", ["n/a", "0.9", "2"])
def test_an_odd_cell_doesnt_turn_a_one_hot_table_into_the_classes_0_and_1(data, cell):
    table(data / "labels.csv", image=NAMES, class_0=[cell, 0, 1, 0, 1, 0], class_1=[0, 1] * 3)
    assert f"but it also has '{cell}'" in refused("inspect", data)


@pytest.mark.parametrize("answers", ["ABCABC", "abcabc", "012012", "123123"])
def test_an_answer_that_points_to_an_option_becomes_its_text(data, answers):
    table(data / "q.csv", image=NAMES, question=["who?"] * 6, choices=[ANIMALS[:3]] * 6, answer=answers)
    assert [image_items[0]["answers"] for image_items in items(kinds.QUESTIONS, data)] == [
        [name] for name in ANIMALS
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"image": NAMES[0], "conversations": [
            {"from": "human", "value": "<image>\nwho?"}, {"from": "gpt", "value": "fox"},
        ]},
        {"images": NAMES[:1], "messages": [
            {"role": "system", "content": "be brief"}, {"role": "user", "content": "who?<image>"},
            {"role": "assistant", "content": "fox"},
        ]},
        {"messages": [
            {"role": "user", "content": [
                {"type": "image", "image": NAMES[0]}, {"type": "text", "text": "who?"},
            ]},
            {"role": "assistant", "content": [{"type": "text", "text": "fox"}]},
        ]},
    ],
)  # fmt: skip
def test_a_conversation_gives_questions(data, row):
    (data / "data.json").write_text(json.dumps([row]))
    assert items(kinds.QUESTIONS, data) == [[{"question": "who?", "answers": ["fox"]}]]


def test_a_workbook_is_a_table_and_its_sheets_may_be_splits(data):
    def save(*titles):
        book = openpyxl.Workbook()
        for place, title in enumerate(titles):
            sheet = book.create_sheet(title)
            for row in [("image", "label"), *list(zip(NAMES, ANIMALS, strict=True))[place::2]]:
                sheet.append(row)
        book.save(data / "labels.xlsx")

    save("train", "validation")
    assert cli("inspect", data, "--json").json["splits"] == {"train": 3, "val": 3}
    save("draft", "final")
    assert read_with_offered_flags(data) == [["fox"], ["owl"]]


def test_json_may_be_keyed_by_split_or_by_image(data):
    rows = [{"image": name, "caption": text} for name, text in zip(NAMES, TEXTS, strict=True)]
    (data / "a.json").write_text(json.dumps({"train": rows[:3], "dev": rows[3:5], "test": rows[5:]}))
    assert cli("inspect", data, "--json").json["splits"] == {"train": 3, "val": 2, "test": 1}
    (data / "a.json").write_text(
        json.dumps({name: [{"question": "who?", "answer": "fox"}] for name in NAMES})
    )
    assert items(kinds.QUESTIONS, data) == [[{"question": "who?", "answers": ["fox"]}]] * 6


def test_a_folder_that_is_named_like_flickr8ks_text_uses_its_own_images(tmp_path):
    for folder in ("alt_text", "other"):
        write_images(tmp_path / folder / "images", 6)
    table(tmp_path / "alt_text/captions.csv", image=NAMES, caption=TEXTS)
    assert cli("inspect", tmp_path / "alt_text", "--json").json["problems"] == []


def test_folders_named_like_sets_are_splits(tmp_path):
    for folder in ("training_set/fox", "training_set/owl", "val_set/fox"):
        write_images(tmp_path / folder, 2, folder.replace("/", ""))
    report = cli("inspect", tmp_path, "--json").json
    assert (report["classes"], report["splits"]) == (2, {"train": 4, "val": 2})


def test_an_accent_has_one_spelling_in_labels_and_paths(tmp_path):
    decomposed = unicodedata.normalize("NFD", "zoë")
    write_images(tmp_path / decomposed, 2)
    write_images(tmp_path / "other", 2)
    names = [f"{folder}/{name}" for folder in ("zoë", "other") for name in NAMES[:2]]
    table(tmp_path / "labels.csv", image=names, label=["zoë", decomposed, "x", "x"])
    report = cli("inspect", tmp_path, "--json").json
    assert report["classes"] == 2 and "missing images" not in str(report["problems"])


def test_an_image_without_captions_is_listed_and_left_out(data):
    for name, text in zip(NAMES[1:], TEXTS, strict=False):
        (data / "images" / name).with_suffix(".caption").write_text(text)
    report = cli("inspect", data, "--json").json
    assert (report["captions"], report["problems"][0]["examples"]) == (5, [f"images/{NAMES[0]}"])


def test_questions_may_be_split_by_row(data):
    table(data / "q.csv", image=NAMES[:4] + NAMES[:2], question=TEXTS, answer=ANIMALS, split=SPLITS)
    assert "--split_by=row" in refused("inspect", data)
    report = cli("inspect", data, "--split_by=row", "--json").json
    assert report["splits"] == {"train": 4, "val": 1, "test": 1}
    assert report["plan"]["notes"] == ["2 image(s) are shared between splits."]


def test_tagged_tokens_and_lists_named_after_the_data_set(data):
    (data / "zoo.caption.txt").write_text(
        "".join(f"{n}#de#0\xa0{x}\n" for n, x in zip(NAMES, TEXTS, strict=True))
    )
    for split in set(SPLITS):
        (data / f"zoo{split}.txt").write_text(
            "\n".join(n for n, x in zip(NAMES, SPLITS, strict=True) if x == split)
        )
    report = cli("inspect", data, "--json").json
    assert (report["splits"], report["problems"]) == ({"train": 4, "val": 1, "test": 1}, [])


def test_rejected_references_are_left_out_and_counted(data):
    rows = [{"image_id": 0, "caption": text, "is_rejected": text == "spam"} for text in ("a fox", "spam")]
    (data / "a.json").write_text(
        json.dumps({"images": [{"id": 0, "file_name": NAMES[0]}], "annotations": rows})
    )
    assert items(kinds.CAPTIONS, data) == [["a fox"]]
    assert "1 caption(s) of a.json are left out" in cli("inspect", data).out


def test_score_reads_what_evaluate_writes(data, tmp_path):
    """Its CSV guards a leading minus sign, and its ids for questions without any end with #0."""
    table(data / "q.csv", image=NAMES, question=["how cold?"] * 6, answer=["-5"] * 6, split=SPLITS)
    run, out = tmp_path / "run", tmp_path / "answers.csv"
    cli(f"--gin_file={ROOT}/experiments/vqa.gin", *SHORT[1:], f"--data={data}", f"--workdir={run}")
    assert cli("evaluate", run, f"--out={out}", "--json").json["scores"]["accuracy"] == 1
    assert cli("score", out, data, "--json").json["scores"]["accuracy"] == 1


def test_a_coco_file_without_captions_gets_predictions_with_its_ids(data, tmp_path):
    table(data / "captions.csv", image=NAMES, caption=TEXTS, split=SPLITS)
    cli(*SHORT, f"--data={data}", f"--workdir={tmp_path}/run")
    info, out = data / "image_info_test2017.json", tmp_path / "out.json"
    info.write_text(json.dumps({"images": [{"id": 70 + i, "file_name": x} for i, x in enumerate(NAMES)]}))
    assert cli("evaluate", tmp_path / "run", f"--data={info}", f"--out={out}", "--json").json["scores"] == {}
    assert [record["image_id"] for record in json.loads(out.read_text())] == list(range(70, 76))
