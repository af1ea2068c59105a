import json

from purestep.data import kinds
from purestep.data.dataset import Data
from tests.support import write_images


def columns(folder, name, text, kind):
    write_images(folder, 2)
    (folder / name).write_text(text)
    split = Data().load(kind._replace(with_columns=True), folder / name, folder / "cache", whole=True)["all"]
    return [(split.item(index), split.columns(index)) for index in range(split.item_count())]


def test_a_csvs_columns_get_their_types_and_stay_with_their_rows(tmp_path):
    text = "image,caption,Count,share,ok,zip,mixed\n"
    text += "files01.png,b,-3,1,TRUE,01234,1\nfiles00.png,,9,9,true,9,9\nfiles00.png,a,,2.5e-1,false,5,x\n"
    first, second = ({"image": f"files0{index}.png", "caption": "ab"[index]} for index in range(2))
    assert columns(tmp_path, "captions.csv", text, kinds.CAPTIONS) == [
        ("a", first | {"Count": None, "share": 0.25, "ok": False, "zip": "5", "mixed": "x"}),
        ("b", second | {"Count": -3, "share": 1.0, "ok": True, "zip": "01234", "mixed": "1"}),
    ]


def test_a_decimal_comma_stays_text_for_a_reward_that_doesnt_name_it(tmp_path):
    text = "image;prompt;limit;share\nfiles00.png;a;3;0,25\nfiles01.png;b;4;1\n"
    items_and_columns = columns(tmp_path, "data.csv", text, kinds.QUESTIONS)
    assert [(row_columns["limit"], row_columns["share"]) for _, row_columns in items_and_columns] == [
        (3, "0,25"),
        (4, "1"),
    ]


def test_json_values_stay_as_they_are(tmp_path):
    rows = [
        {"image": "files00.png", "prompt": "where?", "solution": "4", "box": [1.0, 2]},
        {"image": "files01.png", "prompt": "what?"},
    ]
    items_and_columns = columns(tmp_path, "data.jsonl", "\n".join(map(json.dumps, rows)), kinds.QUESTIONS)
    assert [(item["question"], row_columns) for item, row_columns in items_and_columns] == [
        ("where?", rows[0]),
        ("what?", rows[1] | {"solution": None, "box": None}),
    ]
