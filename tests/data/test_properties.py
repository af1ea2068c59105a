"""Seeded property tests of the readers and the tokenizer: every run generates the same cases."""

import csv
import io
import json
from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from purestep import UserError
from purestep.data import kinds
from purestep.data.text.tokenizer import Tokenizer, plain_words, train_tokenizer

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
letters = st.characters(exclude_categories=("Cs", "Cc"))
texts = st.text(letters | st.sampled_from(',;|"\t\n \\'), min_size=1, max_size=20).filter(str.strip)
captions = st.dictionaries(
    st.from_regex(r"[a-z0-9é]{1,6}\.jpg", fullmatch=True),
    st.lists(texts, min_size=1, max_size=7),
    min_size=1,
    max_size=4,
)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
keys = [
    "images",
    "annotations",
    "questions",
    "categories",
    "id",
    "image_id",
    "image",
    "caption",
    "question",
    "question_id",
    "answers",
    "label",
    "text",
    "split",
    "url",
    "width",
    "height",
    "sentences",
    "category_id",
]
values = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.floats(0, 1) | st.sampled_from(["", "a.jpg", "train"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(keys), inner, max_size=8),
    max_leaves=25,
)


@seeded
@given(
    captions,
    st.sampled_from([",", ";", "\t", "|", "jsonl", "json"]),
    encodings,
    st.sampled_from(["\n", "\r\n"]),
)
def test_captions_come_back_as_they_were_saved(tmp_path_factory, captions, form, encoding, ending):
    rows = [{"image": name, "caption": text} for name, texts in captions.items() for text in texts]
    if form.startswith("json"):
        text = (
            ending.join(json.dumps(row, ensure_ascii=False) for row in rows)
            if form == "jsonl"
            else json.dumps(rows, indent=1)
        )
    else:
        writer = csv.DictWriter(
            table := io.StringIO(), ["image", "caption"], delimiter=form, lineterminator=ending
        )
        writer.writeheader()
        writer.writerows(rows)
        text = table.getvalue()
    (file := tmp_path_factory.getbasetemp() / "captions.txt").write_bytes(text.encode(encoding))
    try:
        read_back = {entry.file: entry.items for entry in kinds.CAPTIONS.read(file).all_entries()}
    except UserError:  # Such a caption can't be told from rows that were written without quoting.
        assert form in "\t|" and any("\n" in row["caption"] and form in row["caption"] for row in rows)
    else:
        assert read_back == {
            name: [" ".join(text.split()) for text in texts] for name, texts in captions.items()
        }


@seeded
@given(
    values.map(json.dumps).map(str.encode)
    | st.binary(max_size=40).map(b"image,caption,label,question\n".__add__)
)
def test_any_file_is_read_or_refused_with_a_message(tmp_path_factory, content):
    (file := tmp_path_factory.getbasetemp() / "anything.txt").write_bytes(content)
    for kind in (kinds.CAPTIONS, kinds.LABELS, kinds.QUESTIONS, kinds.MEMES, kinds.RELATIONS):
        with suppress(UserError):
            assert all(isinstance(entry.file, str) and entry.file for entry in kind.read(file).entries)


TOKENIZER = Tokenizer(train_tokenizer(["un café près de l'église", "一只 狗 在 跑"], 320))


@seeded
@given(st.text(letters, max_size=30))
def test_the_tokenizer_gives_back_any_text(text):
    text = " ".join(text.split())
    assert TOKENIZER.decode(TOKENIZER.encode(text)) == text


def test_a_small_vocabulary_holds_chinese_captions():
    captions = ["".join(chr(0x4E00 + (7 * n + 3 * k) % 3000) for k in range(9)) for n in range(500)]
    tokenizer = Tokenizer(train_tokenizer(map(plain_words, captions), 400))
    assert [tokenizer.caption(tokenizer.encode(plain_words(text))) for text in captions] == captions
