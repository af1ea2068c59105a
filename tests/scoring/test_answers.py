"""VQA's accuracy, and its rules for spelling an answer."""

import json
from itertools import combinations

import numpy as np
import pytest

from purestep.scoring.answers import answer_accuracy, normalise_answer
from tests.support import cli


@pytest.mark.parametrize("matches", range(11))
def test_vqa_accuracy_leaves_each_annotator_out(matches):
    references = ["cat"] * matches + ["dog"] * (10 - matches)
    expected = np.mean([min(1, others.count("cat") / 3) for others in combinations(references, 9)])
    assert answer_accuracy("cat", references) == pytest.approx(expected)


def test_answers_are_normalised_only_where_the_references_differ():
    expected = {
        "The Two dogs.": "2 dogs",
        "1,000": "1000",
        "t-shirt": "t shirt",
        "1.5": "1.5",
        "dont": "don't",
        "red, blue": "red blue",
    }
    assert {answer: normalise_answer(answer) for answer in expected} == expected
    assert (answer_accuracy("Two", ["2"] * 10), answer_accuracy("Two", ["2"] * 9 + ["3"])) == (0, 1)


def test_score_reads_vqa_v2(real_data, tmp_path):
    annotations = real_data / "formats/vqa_v2_annotations.json"
    rows = json.loads(annotations.read_text())["annotations"]
    (tmp_path / "yes.json").write_text(
        json.dumps([{"question_id": row["question_id"], "answer": "yes"} for row in rows])
    )
    scored = cli("score", tmp_path / "yes.json", annotations, "--json").json
    accuracies = [
        min(1, 0.3 * sum(x["answer"] == "yes" for x in row["answers"]))
        for row in rows
        if row["answer_type"] == "yes/no"
    ]
    assert scored["scores"]["accuracy_yes_no"] == pytest.approx(np.mean(accuracies))
    assert (
        scored["intervals"]["accuracy"][0] < scored["scores"]["accuracy"] < scored["intervals"]["accuracy"][1]
    )
