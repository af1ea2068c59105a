"""Conversations in each layout and container, as they are read for a pretrained model."""

import csv
import io
import json
from functools import partial

import numpy as np
import openpyxl
import pytest

from purestep import UserError
from purestep.data import kinds
from purestep.data.dataset import Data
from purestep.data.formats.turns import is_trained
from tests.conversations import CODE, IMAGE, chat_rows, noise, turn, write_rows
from tests.data.containers.writers import write_tar, write_zip
from tests.support import cli, refused, write_images


def outline(item):
    """Each turn as one text, with # for an image, and with ! for the role of a trained turn."""
    return [
        ("!" if is_trained(x) else x["role"], "".join(part.get("text", "#") for part in x["content"]))
        for x in item["turns"]
    ]


def load(path, cache, **settings):
    kind = kinds.CONVERSATIONS._replace(with_columns=True)
    return Data(**settings).load(kind, path, cache, whole=True)["all"]


def read_one(folder, row):
    """Writes the row twice, and returns its item and the names of its images."""
    write_images(folder, 2)
    (folder / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    split = load(folder / "rows.jsonl", folder / "cache")
    return split.item(0), [name[6] for name in split.image_names]


FIRST, SECOND = "files00.png", "files01.png"


@pytest.mark.parametrize(
    ("row", "expected", "images"),
    [
        (
            {
                "image": FIRST,
                "conversations": [
                    {"from": "human", "value": "<image>\nWho?"},
                    {"from": "gpt", "value": CODE},
                ],
            },
            [("user", "#\nWho?"), ("!", CODE)],
            "0",
        ),
        (
            {
                "system": "Be brief.",
                "conversations": [
                    {"from": "human", "value": "What is the <image> tag?"},
                    {"from": "gpt", "value": "no", "weight": 0},
                ],
            },
            [("system", "Be brief."), ("user", "What is the <image> tag?"), ("assistant", "no")],
            "",
        ),
        (
            {
                "images": [FIRST, SECOND],
                "messages": [turn("user", "Is <image 2> like <image 1>?"), turn("assistant", "no")],
            },
            [("user", "Is # like #?"), ("!", "no")],
            "10",
        ),
        (
            {
                "messages": [
                    turn("user", "See ", {"type": "image_url", "image_url": {"url": SECOND}}, "<image>")
                ]
            },
            [("user", "See #<image>")],
            "1",
        ),
        (
            {
                "image": FIRST,
                "prompt": [turn("system", "Use [ ]."), turn("user", "How many?")],
                "answer": "[3]",
            },
            [("system", "Use [ ]."), ("user", "#How many?")],
            "0",
        ),
        (
            {
                "images": [FIRST],
                "completion": [turn("assistant", *["re", "d"])],
                "prompt": [turn("user", "Hi"), turn("assistant", "Hello"), turn("user", IMAGE, "Colour?")],
            },
            [("user", "Hi"), ("assistant", "Hello"), ("user", "#Colour?"), ("!", "red")],
            "0",
        ),
        (
            {"id": 7, "prompt": "The sky is", "completion": " blue."},
            [("user", "The sky is"), ("!", " blue.")],
            "",
        ),
        (
            {"prompt": "Hi", "messages": [turn("user", "Hi"), turn("assistant", "Ho")]},
            [("user", "Hi"), ("!", "Ho")],
            "",
        ),
        ({"image": FIRST, "question": "<image1>", "answer": "4"}, [("user", "#")], "0"),
        ({"question": "2 + 2?", "answer": "4"}, [("user", "2 + 2?")], ""),
        (
            {"messages": [turn("developer", "HTML."), turn("user", "<img>x</img>?"), turn("chatgpt", "no")]},
            [("system", "HTML."), ("user", "<img>x</img>?"), ("!", "no")],
            "",
        ),
        ({"messages": [turn("user", f"See <img>{SECOND}</img>.")]}, [("user", "See #.")], "1"),
        (
            {"images": [FIRST, SECOND], "question": "Like <image 1>?", "options": ["<image 2>", "none"]},
            [("user", "Like #?\nA. #\nB. none")],
            "01",
        ),
    ],
)
def test_each_layout_gives_its_turns_and_images(row, expected, images, tmp_path):
    item, names = read_one(tmp_path, row)
    assert (outline(item), "".join(names)) == (expected, images)
    assert cli("inspect", tmp_path / "rows.jsonl", "--json").json["items"] == 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"images": [FIRST], "messages": [turn("user", "<image><image>?")]}, "1 image.*places for 2"),
        ({"messages": [turn("user", "<image>\nWho?")]}, "0 image.*places for 1"),
        ({"messages": [turn("user", {"type": "video"})]}, "of the type 'video'"),
        ({"video": "a.mp4", "messages": [turn("user", "<video>Who?")]}, "it has a 'video'"),
        ({"prompt": "Who?", "completion": "a", "kto_tag": "poor"}, "true or false, not poor"),
        ({"prompt": "Who?", "completion": "a", "label": "no"}, "could mark which answers are good"),
        ({"audios": ["a.wav"], "question": "Who?", "answer": "a"}, "it has a 'audios'"),
        (
            {"messages": [turn("user", {"type": "image_url", "image_url": "data:image/png;base64,AA"})]},
            "data: URL",
        ),
        ({"question": "Which?", "options": ["B", "A"], "answer": "A"}, "as texts or as letters"),
        ({"question": "Which?", "options": ["1", "0"], "answer": 0}, "as texts or as numbers from 0"),
        (
            {"messages": [turn("user", "?"), turn("assistant", "a", weight=0.5)]},
            "should be true, false, 1 or 0",
        ),
        ({"prompt": [turn("user", "?"), turn("assistant", "It is")]}, "ends with a turn of the assistant"),
        (
            {"img_path": FIRST, "question": "Who?", "answer": "a"},
            "--columns=image=img_path or --columns=image=",
        ),
        ({"id": "files00", "question": "Who?", "answer": "a"}, "--columns=image=id or"),
    ],
)
def test_what_would_lose_something_is_refused(row, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_one(tmp_path, row)


def png(image):
    image.save(content := io.BytesIO(), "png")
    return content.getvalue()


def as_csv(folder, rows, spell=json.dumps):
    stored = map(json.loads, write_rows(folder, rows).read_text().splitlines())
    with (folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["images", "messages"], *([spell(x["images"]), spell(x["messages"])] for x in stored)]
        )
    return folder / "rows.csv"


def as_zip(folder, rows):
    files = write_rows(folder / "files", rows).parent.iterdir()
    return write_zip(folder / "rows.zip", [(file.name, file.read_bytes()) for file in files])


def as_tar(folder, rows):
    members = []
    for number, row in enumerate(rows):
        members += [(f"{number}.{index}.png", png(image)) for index, image in enumerate(row["images"])]
        members.append((f"{number}.json", json.dumps({"messages": row["messages"]}).encode()))
    return write_tar(folder / "0.tar", members)


def as_dataset(rows):
    import datasets

    features = datasets.Features(
        images=datasets.List(datasets.Image()), messages=datasets.List(datasets.Json())
    )
    return datasets.Dataset.from_list(rows, features)


def as_parquet(folder, rows):
    as_dataset(rows).to_parquet(folder / "rows.parquet")
    return folder / "rows.parquet"


def as_saved_dataset(folder, rows):
    as_dataset(rows).save_to_disk(folder / "saved")
    return folder / "saved"


def as_csv_of_datasets(folder, rows):
    """It prints arrays as NumPy does."""

    def as_array(value):
        if isinstance(value, dict):
            return {key: as_array(item) for key, item in value.items()}
        return np.array(list(map(as_array, value)), object) if isinstance(value, list) else value

    return as_csv(folder, rows, lambda value: str(as_array(value)))


def as_workbook(folder, rows):
    with as_csv(folder, rows, partial(json.dumps, indent=1)).open(newline="") as file:
        return write_sheet(folder / "rows.xlsx", csv.reader(file))


def write_sheet(path, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)
    return path


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.mark.parametrize(
    "write",
    [
        as_csv,
        lambda *x: as_csv(*x, spell=repr),
        as_csv_of_datasets,
        as_workbook,
        as_zip,
        as_tar,
        as_parquet,
        as_saved_dataset,
    ],
)
def test_every_container_gives_the_same_conversations(write, tmp_path):
    def contents(path):
        split = load(path, tmp_path / "cache")
        return sorted(
            (outline(item), [split.images.open(image, 999).tobytes() for image in split.image_indices(index)])
            for index in range(len(split))
            for item in split.items(index)
        )

    (tmp_path / "other").mkdir()
    expected = contents(write_rows(tmp_path / "plain", chat_rows()))
    assert sorted(len(images) for _, images in expected) == [0, 0, 1, 1, 2]
    assert contents(write(tmp_path / "other", chat_rows())) == expected


@pytest.mark.parametrize(("write", "name"), [(write_csv, "rows.csv"), (write_sheet, "rows.xlsx")])
def test_a_cell_keeps_its_lines_and_a_completion_its_spaces(write, name, tmp_path):
    def read(header, rows):
        items = load(write(tmp_path / name, [header, *rows]), tmp_path / "cache").all_items()
        return sorted([item["question"], *item["answers"]] for item in items)

    rows = [["Q0", f"  {CODE}"], ["Q1", "[10, 20, 110, 220]"]]
    assert read(["question", "answer"], [*rows, ["Q2", " red "]]) == [*rows, ["Q2", "red"]]
    rows += [["The sky is", " blue"], ["x = ", "1 "]]
    assert read(["prompt", "completion"], rows) == rows
    assert read(["prompt", " completion"], [["Typed", " by hand"]]) == [["Typed", "by hand"]]


@pytest.mark.parametrize(
    ("row", "question", "answer"),
    [
        (
            {"choices": {"text": ["ring", "star"], "label": ["1", "2"]}, "answer": "2"},
            "\nA. ring\nB. star",
            "B",
        ),
        (
            {"choices": [{"text": "x", "label": "A"}, {"text": "y", "label": "B"}], "answer": "B"},
            "\nA. x\nB. y",
            "B",
        ),
        ({"options": ["(A) ring", "(B) star"], "answer": "B"}, "\nA. ring\nB. star", "B"),
        ({"options": ["T", "A"], "answer": "(B)"}, "\nA. T\nB. A", "(B)"),
        ({"options": ["T", "G", "A"], "answer": 3}, "\nA. T\nB. G\nC. A", "C"),
        ({"options": ["1", "2", "3"], "answer": "2"}, "\nA. 1\nB. 2\nC. 3", "2"),
        ({"A": "ring", "B": "star", "answer": "B"}, "\nA. ring\nB. star", "B"),
        ({"a": 4, "b": 5, "answer": 9}, "", "9"),
        ({"answer": {"box": [1, 2]}}, "", '{"box": [1, 2]}'),
    ],
)
def test_options_in_each_layout_and_what_only_looks_like_them(row, question, answer, tmp_path):
    item, _ = read_one(tmp_path, {"question": "Which?"} | row)
    assert (item["question"], item["answers"]) == (f"Which?{question}", [answer])


def test_a_function_call_of_sharegpt_is_a_tool_call(tmp_path):
    call = {"name": "add", "arguments": {"a": 1}}
    turns = [{"from": "human", "value": "?"}, {"from": "function_call", "value": json.dumps(call)}]
    item, _ = read_one(tmp_path, {"conversations": turns})
    assert item["turns"][1]["tool_calls"] == [{"type": "function", "function": call}]


def test_data_that_is_stated_to_be_text_alone_has_no_placeholders(tmp_path):
    row = {
        "path": "a.html",
        "video": "a.mp4",
        "messages": [turn("user", "<image> is?"), turn("assistant", "SVG")],
    }
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    item = load(tmp_path / "rows.jsonl", tmp_path / "cache", columns={"image": ""}).item(0)
    assert outline(item) == [("user", "<image> is?"), ("!", "SVG")]


def test_inspect_names_the_cause_if_every_conversation_is_broken(tmp_path):
    data = write_rows(tmp_path, [{"messages": [turn("narrator", "Once")]}] * 2)
    assert "the role 'narrator'" in cli("inspect", data).out


def test_rows_that_differ_only_in_their_options_are_no_copies(tmp_path):
    rows = [{"question": "Which is odd?", "options": [f"n{i}", "x"], "answer": "A"} for i in range(20)]
    loaded = Data().load(kinds.CONVERSATIONS, write_rows(tmp_path, rows), tmp_path / "cache")
    assert [split.item_count() for split in loaded.values()] == [16, 2, 2]


def test_captions_and_options_become_conversations(tmp_path):
    item, _ = read_one(tmp_path, {"image": FIRST, "captions": ["a  dog", "a\ncat"]})
    assert (item["question"], item["answers"]) == (
        "Describe this image in one short sentence.",
        ["a  dog", "a\ncat"] * 2,
    )
    item, _ = read_one(
        tmp_path, {"image": FIRST, "question": "Which?", "options": ["ring", "star"], "answer": "B"}
    )
    assert (item["question"], item["answers"]) == ("Which?\nA. ring\nB. star", ["B"])


@pytest.mark.parametrize("kind", [kinds.CONVERSATIONS, kinds.QUESTIONS])
def test_bad_answers_are_never_targets(kind, tmp_path):
    def write(marks):
        pairs = zip(("good", "bad"), marks, strict=True)
        rows = [{"images": [noise(0)], "prompt": "Who?", "completion": text, "label": x} for text, x in pairs]
        corrected = [
            turn("user", "?"),
            turn("assistant", "bad", loss=False),
            turn("user", "?"),
            turn("assistant", "fine"),
        ]
        rows.append(
            {"images": [noise(1)], "prompt": corrected[:1], "completion": corrected[1:], "label": marks[0]}
        )
        return write_rows(tmp_path, rows)

    split = Data().load(kind, write((True, False)), tmp_path / "cache", whole=True)["all"]
    assert [item["answers"] for item in split.all_items()] == [["good"], ["fine"]]
    assert "--columns=desirable=label or --columns=desirable=" in refused("inspect", write((1, 0)))
    counts = (
        cli("inspect", tmp_path, f"--columns=desirable={x}", "--json").json["items"] for x in ("label", "")
    )
    assert list(counts) == [2, 3]


@pytest.mark.parametrize(("column", "marks"), [("Label", (True, False)), ("kto_tag", (1.0, 0.0))])
def test_marks_as_a_spreadsheet_or_pandas_writes_them(column, marks, tmp_path):
    rows = [["prompt", "completion", column], ["Who?", "good", marks[0]], ["Who?", "bad", marks[1]]]
    split = load(write_csv(tmp_path / "rows.csv", rows), tmp_path / "cache")
    assert [item["answers"] for item in split.all_items()] == [["good"]]


def test_copies_of_a_text_share_a_split_wherever_they_stand(tmp_path):
    rows = [{"prompt": f"Say {index % 20}.", "completion": "no"} for index in range(40)]

    def splits(order):
        loaded = Data().load(kinds.CONVERSATIONS, write_rows(tmp_path, order), tmp_path / "cache")
        return {
            name: sorted(item["question"] for item in split.all_items()) for name, split in loaded.items()
        }

    assert splits(rows) == splits(rows[::-1])
    assert [len(set(questions)) for questions in splits(rows).values()] == [16, 2, 2]
