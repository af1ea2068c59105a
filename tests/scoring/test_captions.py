import json
import random
import shutil

import numpy as np
import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

from purestep.scoring import ngrams, ptb_tokenizer
from purestep.scoring.captions import score_captions
from purestep.scoring.ptb_tokenizer import tokenize
from tests.support import cli, refused


@pytest.mark.parametrize("seed", range(5))
def test_scores_equal_pycocoevalcaps(seed):
    rng = random.Random(seed)

    def sentence():
        return " ".join(rng.choices("abcdef", k=rng.randint(1, 12)))

    candidates = [sentence() for _ in range(30)]
    references = [[sentence() for _ in range(rng.randint(1, 6))] for _ in candidates]
    pair = dict(enumerate(references)), {image: [text] for image, text in enumerate(candidates)}
    expected = [
        Cider().compute_score(*pair)[0],
        *Bleu().compute_score(*pair, verbose=0)[0],
        Rouge().compute_score(*pair)[0],
    ]
    assert list(score_captions(candidates, references).values()) == pytest.approx(expected, abs=1e-9)


def test_the_published_scores(real_data):
    predictions, references = (
        real_data / f"scoring/fakecap_{name}.json" for name in ("predictions", "references_tokenized")
    )
    published = {
        "cider": 0.59979052, "bleu1": 0.57939958, "bleu2": 0.40439130, "bleu3": 0.27853639,
        "bleu4": 0.19082904, "rouge_l": 0.39625269,
    }  # fmt: skip
    assert cli("score", predictions, references, "--tokenized", "--json").json["scores"] == pytest.approx(
        published, abs=1e-6
    )


@pytest.mark.skipif(not shutil.which("java"), reason="pycocoevalcap's tokeniser needs Java")
def test_the_tokeniser_agrees_with_stanfords_on_coco(real_data):
    rows = json.loads((real_data / "scoring/captions_val2017.json").read_text())["annotations"]
    expected = PTBTokenizer().tokenize({number: [row] for number, row in enumerate(rows)})
    differing = [
        row["caption"] for n, row in enumerate(rows) if " ".join(tokenize(row["caption"])) != expected[n][0]
    ]
    assert len(rows) == 25_014
    assert len(differing) <= 25, differing


def test_tokenising_by_example():
    expected = "the dog 's owner does n't see 2.5 well-fed cats -lrb- st. john -rrb-"
    assert tokenize("The dog's owner doesn't see 2.5 \"well-fed\" cats (St. John).") == expected.split()


def test_the_shortcut_for_a_word_with_punctuation_agrees_with_the_rules():
    words = ["dog", "a", "I", "cannot", "www", "Gonna", "n", *ptb_tokenizer._ABBREVIATIONS]
    for chunk in (form(word) + mark for word in words for form in (str, str.upper) for mark in ".,"):
        assert ptb_tokenizer._split_chunk(chunk) == ptb_tokenizer._split_by_rules(chunk), chunk


@pytest.mark.parametrize("scale", [1, 2**53, 2**54, 2**60])
def test_ngram_keys_of_any_size_are_sorted_stably(scale):
    keys = np.random.default_rng(0).integers(8, size=100) * scale
    assert np.array_equal(ngrams._stable_argsort(keys), np.argsort(keys, kind="stable"))


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1], "1 missing: 2"),
        ([1, 2, 3], "1 extra, with no reference: 3"),
        ([1, 2, 2], "1 repeated: 2"),
        ([3, 2, 2], "1 missing: 1\n  1 extra, with no reference: 3\n  1 repeated: 2"),
    ],
)
def test_score_never_quietly_scores_the_overlap(ids, message, tmp_path):
    (tmp_path / "p.json").write_text(json.dumps([{"image_id": image, "caption": "a cat"} for image in ids]))
    (tmp_path / "r.json").write_text(json.dumps({"1": ["a cat"], "2": ["a dog"]}))
    assert message in refused("score", tmp_path / "p.json", tmp_path / "r.json")
