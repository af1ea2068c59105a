import json
import shutil
from itertools import combinations

import numpy as np
import pytest
import scipy
from sklearn.metrics import average_precision_score, roc_auc_score

from purestep.scoring.answers import answer_accuracy, normalise_answer
from purestep.scoring.bootstrap import bootstrap_intervals, run_paired_test
from purestep.scoring.captions import score_captions
from purestep.scoring.frechet import frechet_distance
from purestep.scoring.ranking import auroc, average_precision
from tests import shrunken
from tests.commands import bind, results
from tests.support import cli


@pytest.mark.parametrize("levels", [1, 3, 1000])
def test_auroc_and_average_precision_match_scikit_learn_with_ties(levels):
    rng = np.random.default_rng(levels)
    values, positive = rng.integers(levels, size=200) / levels, rng.random(200) < 0.3
    assert auroc(values, positive) == pytest.approx(roc_auc_score(positive, values), abs=1e-12)
    assert average_precision(values, positive) == pytest.approx(
        average_precision_score(positive, values), abs=1e-12
    )


def test_the_frechet_distance_follows_the_formula():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(50, 6)), rng.normal(1, 2, size=(70, 6))
    a, b = np.cov(first.T), np.cov(second.T)
    expected = np.square(first.mean(0) - second.mean(0)).sum() + np.trace(
        a + b - 2 * scipy.linalg.sqrtm(a @ b).real
    )
    assert frechet_distance(first, second) == pytest.approx(expected)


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
    each = [
        min(1, 0.3 * sum(x["answer"] == "yes" for x in row["answers"]))
        for row in rows
        if row["answer_type"] == "yes/no"
    ]
    assert scored["scores"]["accuracy_yes_no"] == pytest.approx(np.mean(each))
    assert (
        scored["intervals"]["accuracy"][0] < scored["scores"]["accuracy"] < scored["intervals"]["accuracy"][1]
    )


def test_the_bootstrap_agrees_with_the_t_distribution():
    rng = np.random.default_rng(0)
    first = rng.normal(size=400)
    second = first + rng.normal(0.03, 0.3, size=400)
    ours, theirs = run_paired_test(first, second), scipy.stats.ttest_rel(second, first)
    assert (ours.low, ours.high) == pytest.approx(tuple(theirs.confidence_interval()), abs=0.004)
    assert ours.p == pytest.approx(theirs.pvalue, abs=0.04)
    assert run_paired_test(first, first).p == 1
    expected = scipy.stats.ttest_1samp(first, 0).confidence_interval()
    assert bootstrap_intervals(first[:, None], lambda means: {"x": means[0]})["x"] == pytest.approx(
        tuple(expected), abs=0.015
    )


def test_chinese_is_scored_by_characters():
    predictions, references = ["一只狗在跑。", "猫在睡觉"], [["一只黑狗在跑"], ["一只猫在睡觉\uff0c很香"]]
    by_hand = ["一 只 狗 在 跑", "猫 在 睡 觉"], [["一 只 黑 狗 在 跑"], ["一 只 猫 在 睡 觉 很 香"]]
    assert score_captions(predictions, references) == score_captions(*by_hand, tokenized=True)


@pytest.fixture
def files(tmp_path):
    (tmp_path / "p.json").write_text(json.dumps([{"image_id": 1, "caption": "A dog runs."}]))
    (tmp_path / "r.json").write_text(json.dumps({"1": ["a dog runs"]}))
    return tmp_path / "p.json", tmp_path / "r.json"


def test_without_java_a_score_is_unavailable_and_ends_no_run(files, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    scored = cli("score", *files, "--meteor", "--spice", "--json").json
    assert [scored["scores"][name] for name in ("meteor", "spice", "cider")] == [None] * 3
    assert "one image" in scored["unavailable"]["cider"]
    assert all(
        text in cli("score", *files, "--meteor").out
        for text in ("unavailable: it needs Java", "Signature: images:1")
    )

    (tmp_path / "java").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "java").chmod(0o755)
    flags = [*shrunken.arguments("virtex", tmp_path), *bind("Captioner.java_scores=['meteor']", "STEPS=1")]
    assert "meteor is unavailable: it failed" in cli(*flags, f"--workdir={tmp_path / 'run'}").err
    assert "meteor" not in results(tmp_path / "run")["pretrain"]["best"]["scores"]


@pytest.mark.skipif(not shutil.which("java"), reason="METEOR needs Java")
def test_meteor_of_the_reference_itself_is_one(files):
    assert cli("score", *files, "--meteor", "--json").json["scores"]["meteor"] == 1
