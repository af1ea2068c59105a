"""Scores and rewards of text beyond ASCII, and the signature that `score` prints."""
# ruff: noqa: RUF001 (The texts are in other scripts on purpose.)

import json
import unicodedata

import pytest

from purestep.data.text.tokenizer import Tokenizer, plain_words, train_tokenizer
from purestep.scoring.answers import answer_accuracy, normalise_references
from purestep.scoring.captions import score_captions
from purestep.scoring.ptb_tokenizer import tokenize
from purestep.tasks.common import text_rewards
from purestep.utils.words import UNICODE
from tests.support import cli


def nfd(text):
    return unicodedata.normalize("NFD", text)


def as_completions(*texts):
    return [[{"role": "assistant", "content": text}] for text in texts]


ONE_SPELLING = [
    ("İki kedi", "iki kedi"),
    ("STRASSE", "Straße"),
    ("ΣΚΎΛΟΣ", "σκύλοσ"),
    (nfd("Mèo đen ngủ"), "mèo đen ngủ"),
    (nfd("검은 고양이"), "검은 고양이"),
    ("ＴＶ ５０", "tv 50"),
    ("ｶﾞﾗｽ", "ガラス"),
    ("ﻗﻄﺔ", "قطة"),
    ("l’homme", "l'homme"),
    ("мʼяч", "м'яч"),
    ("می\u200cخوابد", "میخوابد"),
    ("Hunde\u00adleine\u200e", "hundeleine"),
]
PUNCTUATED = [
    ("«un chat»", "un chat"),
    ("¿dónde duerme?", "dónde duerme"),
    ("„ein Hund“", "ein hund"),
    ("قطة،تنام؟", "قطة تنام"),
    ("वह सोता है।", "वह सोता है"),
    ("ድመት፡ተኛች።", "ድመት ተኛች"),
    ("կատուն քնած է։", "կատուն քնած է"),
    ("约翰·史密斯", "约翰史密斯"),
    ("『ねこ』・いぬ", "ねこいぬ"),
    ("ឆ្មា\u200bខ្មៅ។", "ឆ្មាខ្មៅ"),
]


@pytest.mark.parametrize(("written", "plain"), ONE_SPELLING + PUNCTUATED)
def test_spellings_and_punctuation_leave_the_words_alone(written, plain):
    assert tokenize(written) == tokenize(plain) != []
    assert UNICODE.words_to_compare(written) == UNICODE.words_to_compare(plain)
    assert UNICODE.question_words(written) == UNICODE.question_words(plain)


@pytest.mark.parametrize(("written", "plain"), ONE_SPELLING)
def test_answers_match_in_any_spelling(written, plain):
    assert answer_accuracy(written, [plain]) == 1
    assert answer_accuracy(written, [plain] * 2 + ["other"] * 8) == pytest.approx(0.6)
    assert answer_accuracy(f"«{written}»", [plain] * 9 + ["other"]) == 1
    assert text_rewards.exact_match(as_completions(written), [[plain]], ignore_case=True) == [1]


def test_answers_keep_the_official_rule_and_their_spelling():
    assert answer_accuracy(nfd("café"), ["café"] * 5 + [nfd("café")] * 5) == 1
    assert answer_accuracy("Café", ["café"] * 10) == 0
    assert (answer_accuracy("काला।", ["काला"]), answer_accuracy("कील", ["काला"])) == (1, 0)
    assert normalise_references(["Weiß", "ΣΚΎΛΟΣ"]) == ["weiß", "σκύλος"]


@pytest.mark.parametrize(
    "text", ["क्या यह काला है", "பூனை தூங்குகிறது", "قِطَّةٌ صَغِيرَةٌ", "חָתוּל שָׁחוֹר", "ẹ̀kọ́ ọ̀gẹ̀dẹ̀", "ශ්රී ලංකා"]
)
def test_words_keep_their_marks(text):
    words = unicodedata.normalize("NFC", text).split()
    assert tokenize(f"{text}?") == UNICODE.question_words(f"{text}?") == words


def test_a_pattern_sees_whole_words_in_one_spelling():
    assert text_rewards.regex_match(as_completions("यह काला है", "यह कालापन है"), r"\bकाला\b") == [1, 0]
    assert text_rewards.regex_match(as_completions(nfd("café")), "café") == [1]


@pytest.mark.parametrize(
    ("text", "units"),
    [
        ("แมวดำ 2ตัว", "แม ว ดำ 2 ตั ว"),
        ("ແມວສີດຳ", "ແມ ວ ສີ ດຳ"),
        ("ឆ្មាខ្មៅ", "ឆ្ មា ខ្ មៅ"),
        ("ကြောင်နက်။", "ကြော င် န က်"),
        ("ཞི་མི་ནག་པོ།", "ཞི མི ནག པོ"),
        ("人々が", "人 々 が"),
    ],
)
def test_scripts_without_spaces_are_compared_in_small_units(text, units):
    assert tokenize(text) == UNICODE.words_to_compare(text).split() == units.split()


@pytest.mark.parametrize(
    "text",
    ["แมวสีดำ นั่งบนหญ้า", "ཞི་མི་ནག་པོ", "人々がコーヒーを飲む", "می\u200cخوابد", "weißer σκύλος", "col·lecció"],
)
def test_a_caption_comes_back_as_its_language_writes_it(text):
    tokenizer = Tokenizer(train_tokenizer([plain_words(text)], 400))
    assert tokenizer.caption(tokenizer.encode(plain_words(text))) == text


def test_thai_scores_tell_captions_apart():
    things = [animal + colour for colour in ("สีแดง", "สีเขียว", "สีดำ") for animal in ("แมว", "หมา", "นก")]
    references = [[f"{thing}นั่งบนหญ้า"] for thing in things]
    right, close, far = (
        score_captions([form.format(thing) for thing in things], references)["cider"]
        for form in ("{} นั่ง บน หญ้า", "{}นั่งบนพื้น", "รถวิ่งบนถนน")
    )
    assert right == pytest.approx(10)
    assert far < 1 < close < 9


def test_the_tokenizer_learns_from_very_long_texts():
    for text in ("a grey dog sits on " * 900, "แมวสีดำนั่งบนหญ้า" * 5000):
        tokenizer = Tokenizer(train_tokenizer([text], 400))
        assert len(tokenizer.encode(text)) < len(text) / 3


def test_the_signature_covers_the_references_but_not_their_path_or_order(tmp_path):
    def signature(name, references, captions=("a dog", "a cat")):
        rows = [{"image_id": image, "caption": text} for image, text in zip("ab", captions, strict=True)]
        (tmp_path / "p.json").write_text(json.dumps(rows))
        (tmp_path / name).write_text(json.dumps(references))
        return cli("score", tmp_path / "p.json", tmp_path / name, "--json").json["signature"]

    first = signature("r.json", {"a": ["a dog", "un café"], "b": ["a cat", "a pet"]})
    assert "|tokens:ptb+unicode+clusters|" in first
    assert first == signature("s.json", {"b": ["a pet", "a cat"], "a": [nfd("un café"), "a dog"]}, ("x", "y"))
    assert first != signature("r.json", {"b": ["a dog", "un café"], "a": ["a cat", "a pet"]})
    assert first != signature("r.json", {"a": ["a dog", "un thé"], "b": ["a cat", "a pet"]})


def test_the_signature_covers_the_answers(tmp_path):
    (tmp_path / "p.json").write_text(json.dumps([{"question_id": n, "answer": "yes"} for n in (1, 2)]))

    def signature(*rows):
        lines = [f"{number},a.png,is it?,{answer}" for number, answer in rows]
        (tmp_path / "r.csv").write_text("\n".join(["question_id,image,question,answer", *lines]))
        return cli("score", tmp_path / "p.json", tmp_path / "r.csv", "--json").json["signature"]

    assert signature((1, "yes"), (2, "no")) == signature((2, "no"), (1, "yes"))
    assert signature((1, "yes"), (2, "no")) != signature((1, "no"), (2, "yes"))


def test_chinese_is_scored_by_characters():
    predictions, references = ["一只狗在跑。", "猫在睡觉"], [["一只黑狗在跑"], ["一只猫在睡觉\uff0c很香"]]
    by_hand = ["一 只 狗 在 跑", "猫 在 睡 觉"], [["一 只 黑 狗 在 跑"], ["一 只 猫 在 睡 觉 很 香"]]
    assert score_captions(predictions, references) == score_captions(*by_hand, tokenized=True)
