import csv
import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from torch import nn

from purestep import Loss, Mean, past_step
from purestep.models.pythia import Lstm
from purestep.models.region_features import average_over_boxes, compute_cell_coverage, encode_box_geometry
from purestep.tasks.vlbert.roc_star import RocStar, estimate_margin
from tests import formats, shrunken
from tests.commands import bind, log_lines, results
from tests.support import cli, first_job, refused, sharded_batch, with_weights, write_csv_data


def test_with_no_regions_the_text_path_is_hugging_faces_bert(hub, tmp_path):
    from transformers import AutoTokenizer, BertForPreTraining

    name = hub("google/bert_uncased_L-2_H-128_A-2")
    job, state = first_job(
        [*shrunken.arguments("vlbert_captions", tmp_path), *bind(f"Text.name='{name}'")], tmp_path / "run"
    )
    texts, model = ["A naïve zebra's stripes, unbelievably!", "Two"], with_weights(job, state)
    inputs = AutoTokenizer.from_pretrained(name)(texts, ["is it?", "no"], padding=True, return_tensors="pt")
    expected = BertForPreTraining.from_pretrained(name)(**inputs, output_hidden_states=True)
    real = inputs["attention_mask"].bool()
    words, _ = model(
        {"tokens": inputs["input_ids"], "segments": inputs["token_type_ids"], "is_token": real}, None
    )
    torch.testing.assert_close(words[real], expected.hidden_states[-1][real])
    torch.testing.assert_close(
        model.word_logits(words)[real], expected.prediction_logits[real], atol=1e-4, rtol=1e-4
    )
    vocabulary = job.stage.task.vlbert.text.vocabulary(job.run.setup(job.stage), list)
    assert vocabulary.sentence(texts[0], 30) == AutoTokenizer.from_pretrained(name)(texts[0])["input_ids"]
    assert vocabulary.mask not in vocabulary.pieces("a [MASK] in a user's text")


def test_pooling_over_boxes_is_torchvisions_roi_align():
    grid, corners = torch.randn(2, 5, 5, 3), torch.rand(2, 4, 2) * 0.6
    boxes = torch.cat([corners, corners + 0.4 * torch.rand(2, 4, 2)], 2)
    expected = torchvision.ops.roi_align(
        grid.permute(0, 3, 1, 2), list(boxes), 14, 5.0, sampling_ratio=1, aligned=True
    )
    torch.testing.assert_close(average_over_boxes(grid, boxes), expected.mean((2, 3)).view(2, 4, 3))


def test_masks_and_geometry_keep_x_and_y_apart():
    box = torch.tensor([[[0.5, 0.0, 1.0, 0.25]]])
    assert compute_cell_coverage(box, 2).flatten().tolist() == [0, 0.5, 0, 0]
    expected = [f(p / 1000 ** (j / 2)) for p in (75, 12.5, 50, 25) for f in (np.sin, np.cos) for j in (0, 1)]
    assert encode_box_geometry(box, 2).flatten().tolist() == pytest.approx(expected, abs=1e-5)


def test_pretraining_follows_the_formulas(tmp_path):
    settings = (
        "BATCH_SIZE=60",
        "SHARDS=1",
        "VlBertPretraining.relationship=True",
        "Text.max_length=12",
        "VlBert.visual_gain=1.0",
    )
    job, state = first_job(
        [*shrunken.arguments("vlbert_captions", tmp_path), *bind(*settings)], tmp_path / "run"
    )
    model, batch = with_weights(job, state), job.training.batch(0, 0)
    mismatched, text = batch["fits"] == 0, batch["text_only"]
    assert (
        mismatched.any()
        and not batch["chosen"][mismatched].any()
        and (batch["targets"][mismatched] < 0).all()
    )
    assert (batch["is_token"].sum(1) + 1 + batch["visible"].sum(1)).max() == 12
    assert not (batch["chosen"] & ~batch["visible"]).any()

    def word_loss(outputs, inputs):
        log_p = model.word_logits(outputs).log_softmax(2)
        return -torch.stack(
            [
                log_p[row, inputs["places"][row, n], inputs["targets"][row, n]]
                for row, n in (inputs["targets"] >= 0).nonzero()
            ]
        ).mean()

    words, regions = model(batch, model.regions(batch["features"], batch))
    expected = {
        "loss_words": word_loss(words, batch),
        "loss_regions": nn.functional.cross_entropy(
            model.region_classes(regions)[batch["chosen"]], batch["classes"][batch["chosen"]]
        ),
        "loss_relationship": nn.functional.cross_entropy(model.relationship(words), batch["fits"]),
        "loss_text_only": word_loss(model(text, None)[0], text),
    }
    torch.testing.assert_close(
        {name: x.value() for name, x in job.stage.task.loss(model, batch).terms.items()}, expected
    )
    unseen = (batch["hidden"] | ~batch["visible"])[..., None]
    changed = batch | {"features": batch["features"].masked_fill(unseen, 9.0)}
    torch.testing.assert_close(model(changed, model.regions(changed["features"], changed))[0], words)


def test_fine_tuning_starts_from_pretraining_with_rows_from_its_words(tmp_path):
    cli(*shrunken.arguments("vlbert", tmp_path), f"--workdir={tmp_path / 'pre'}")
    flags = [
        *shrunken.arguments("spatial", tmp_path),
        *bind(f"Stage.start_from='{tmp_path / 'pre'}'", "VlBert.rows_from_words=True"),
    ]
    job, state = first_job(flags, tmp_path / "run")
    step, before, batch = past_step(tmp_path / "pre", results(tmp_path / "pre")["pretrain"]["best"]["step"])
    table = step(before, batch)[0].params["bert.embeddings.word_embeddings.weight"]
    pieces = job.stage.task.vlbert.text.vocabulary(job.run.setup(job.stage), list).pieces("to the left of")
    assert torch.equal(state.params["predicates.weight"][6], table[pieces].mean(0))

    cli(f"--workdir={tmp_path / 'run'}")
    cli("export", tmp_path / "run", tmp_path / "tuned", "--step=6")
    _, again = first_job([*flags, *bind(f"Stage.start_from='{tmp_path / 'tuned'}'")], tmp_path / "again")
    tuned = safetensors.torch.load_file(tmp_path / "tuned/model.safetensors")
    assert torch.equal(again.params["predicates.weight"], tuned["predicates.weight"])


def test_a_mirrored_statement_swaps_its_words_and_its_boxes(tmp_path):
    job, _ = first_job(
        [
            *shrunken.arguments("spatial_spatialsense", tmp_path),
            *bind("BATCH_SIZE=20", "Augmentation.flip=0.5"),
        ],
        tmp_path / "run",
    )
    batch, stored = job.training.batch(0, 0), json.loads((tmp_path / "data/annotations.json").read_text())
    assert set(batch["predicate"].tolist()) == {6, 7}
    vocabulary = job.stage.task.vlbert.text.vocabulary(job.run.setup(job.stage), list)
    for row, example in enumerate(batch["example"]):
        y0, y1, x0, x1 = (edge / 48 for edge in stored[example]["annotations"][0]["subject"]["bbox"])
        side, box = (
            ("left", [x0, y0, x1, y1])
            if batch["predicate"][row] == 6
            else ("right", [1 - x1, y0, 1 - x0, y1])
        )
        assert batch["rois"][row, 0].tolist() == pytest.approx(box)
        assert batch["tokens"][row][batch["phrase"][row] == 2].tolist() == vocabulary.pieces(
            f"to the {side} of"
        )


def test_roc_star_follows_the_formula():
    rng = np.random.default_rng(0)
    values, labels = rng.random(12), [-1, -1, *rng.integers(2, size=10)]
    values[np.array(labels) == 1] += 0.5
    logits, batch_labels = torch.tensor([2.0, -1.0, 0.3]), [1, 0, 1]
    history = {"values": torch.tensor(values), "labels": torch.tensor(labels), "margin": torch.tensor(0.3)}
    batch = {
        "label": torch.tensor(batch_labels),
        "roc_star": history | {"has_started": True, "first_row": 0, "batch_size": 3},
    }
    loss = RocStar(history=6, bce_weight=0.1).loss(Loss({"loss": Mean(torch.tensor(1.0), 3)}), logits, batch)
    pairs = list(
        product(
            zip(logits.sigmoid().tolist(), batch_labels, strict=True),
            zip(values[6:], labels[6:], strict=True),
        )
    )
    for name, label, sign in (("loss_positives", 1, 1), ("loss_negatives", 0, -1)):
        expected = [
            max(0, 0.3 - sign * (s - t)) ** 2 for (s, y), (t, z) in pairs if (y, z) == (label, 1 - label)
        ]
        assert loss.terms[name].value().item() == pytest.approx(np.mean(expected))
    assert loss.weights == pytest.approx({"loss_bce": 0.1, "loss_positives": 0.9, "loss_negatives": 0.9})

    gaps = [
        s - t for (s, y), (t, z) in product(zip(values, labels, strict=True), repeat=2) if (y, z) == (1, 0)
    ]
    ordered, fallback = sorted(gap for gap in gaps if gap > 0), torch.tensor(7.0)
    assert (
        estimate_margin(history["values"], history["labels"], fallback)
        == ordered[min(2 * (len(gaps) - len(ordered)), len(ordered) - 1)]
    )
    assert estimate_margin(torch.tensor([0.1, 0.9]), torch.tensor([1, 0]), fallback) == 7


def test_the_history_holds_each_shards_examples_in_order(tmp_path):
    job, state = first_job(shrunken.arguments("memes", tmp_path), tmp_path / "run")
    for step in range(2):
        state, _ = job.training.train_step(state, sharded_batch(job, step))
    seen = [
        label
        for step in range(2)
        for shard in sharded_batch(job, step).shards
        for label in shard["label"].tolist()
    ]
    assert state.extras["labels"].tolist() == [-1] * 4 + seen


def test_splits_without_labels_give_the_submission_files(tmp_path):
    for name in ("memes_hateful", "vqa_v2"):
        cli(
            *shrunken.arguments(name, tmp_path / name),
            *bind("STEPS=1"),
            f"--workdir={tmp_path / name / 'run'}",
        )
    memes, vqa = (
        cli("evaluate", tmp_path / name / "run", "--json").json for name in ("memes_hateful", "vqa_v2")
    )
    assert memes["scores"] == vqa["scores"] == {}
    with Path(memes["predictions"]).open(newline="") as table, Path(vqa["predictions"]).open() as answers:
        header, *rows = csv.reader(table)
        assert (header, [row[0] for row in rows]) == (["id", "proba", "label"], ["300", "301", "302"])
        assert [(row["question_id"], list(row)) for row in json.load(answers)] == [
            (1000 * n, ["question_id", "answer"]) for n in (300, 301, 302)
        ]
    on_val = cli("evaluate", tmp_path / "vqa_v2/run", "--split=val", "--json").json
    scored = cli("score", on_val["predictions"], tmp_path / "vqa_v2/data", "--json").json["scores"]
    assert scored == {name: score for name, score in on_val["scores"].items() if name != "loss"}


def test_regions_without_classes_cannot_be_masked_but_can_be_captioned(tmp_path):
    flags = shrunken.arguments("vlbert_captions", tmp_path)
    formats.write_tsv(tmp_path / "features.tsv", [*range(10), 100, 101, 102])
    features = bind(f"Precomputed.path='{tmp_path / 'features.tsv'}'")
    assert "masked_regions=False" in refused(*flags, *features, f"--workdir={tmp_path / 'a'}")
    captioner = [flag for flag in shrunken.arguments("scst", tmp_path) if "SmallCnn" not in flag]
    cli(
        *captioner,
        *features,
        *bind("Vision.backbone=@Precomputed()", "Vision.augmentation=None"),
        flags[-1],
        f"--workdir={tmp_path / 'b'}",
        "--stop_after=3",
    )
    assert "val/cider" in log_lines(tmp_path / "b")[-1]


def test_a_backbone_pools_over_a_detectors_boxes(tmp_path):
    settings = (
        "Vision.backbone=@SmallCnn()",
        "SmallCnn.widths=(4, 8)",
        "Vision.image_size=16",
        "Vision.boxes=@Precomputed()",
    )
    job, state = first_job(
        [*shrunken.arguments("memes_hateful", tmp_path), *bind(*settings, "VlBert.visual_gain=1.0")],
        tmp_path / "run",
    )
    boxes = formats.random_regions(200)["boxes"]
    np.testing.assert_allclose(job.validation.batch(range(1))["rois"][0], boxes / 48, rtol=1e-6)
    after, _ = job.training.train_step(state.replace(step=torch.tensor(2)), sharded_batch(job, 0))
    assert not torch.equal(*(snapshot.params["backbone.net.0.weight"] for snapshot in (state, after)))


def test_the_captioner_pools_over_boxes_too(tmp_path):
    flags = [flag for flag in shrunken.arguments("virtex", tmp_path, write_csv_data) if "scenes" not in flag]
    for seed, image in enumerate(sorted(tmp_path.glob("data/images/*"))):
        np.savez(image.with_suffix(".npz"), **formats.random_regions(seed))
    job, state = first_job(
        [*flags, *bind("Vision.boxes=@Precomputed()", "Vision.crop=None")], tmp_path / "run"
    )
    batch = job.training.batch(0, 0)
    assert with_weights(job, state).encode(batch)[0].keys.shape[2] == batch["rois"].shape[1] < 36


def test_the_lstm_is_torchs():
    ours, theirs, inputs = Lstm(3, 4), nn.LSTM(3, 4, batch_first=True), torch.randn(2, 5, 3)
    theirs.load_state_dict({f"{name}_l0": x for name, x in ours.state_dict().items()})
    torch.testing.assert_close(ours.read_sequence(inputs), theirs(inputs)[0])


def test_pythia_has_soft_targets_glove_rows_and_two_streams(tmp_path):
    (tmp_path / "glove.txt").write_text(
        "".join(
            f"{word} {' '.join([str(n)] * 8)}\n" for n, word in enumerate(("zebra", "what", ". . .", "is"))
        )
    )
    job, state = first_job(
        [*shrunken.arguments("vqa_v2", tmp_path), *bind(f"Pythia.glove='{tmp_path / 'glove.txt'}'")],
        tmp_path / "run",
    )
    setup, task, model = job.run.setup(job.stage), job.stage.task, with_weights(job, state)
    assert model.words.weight[task.word_ids(setup)["is"]].tolist() == [3] * 8
    batch = job.validation.batch(range(3))
    assert (batch["features"].shape[2], batch["second_features"].shape[1:]) == (8, (4, 6))
    assert batch["targets"][0, task.answers(setup).index("2")].item() == pytest.approx(0.6)  # "Two." and "2"
    chances, targets = model(batch).sigmoid(), batch["targets"]
    expected = -(targets * chances.log() + (1 - targets) * (1 - chances).log()).sum(1).mean()
    torch.testing.assert_close(task.loss(model, batch).terms["loss"].value(), expected)
    assert not torch.equal(model(batch | {"second_features": batch["second_features"] + 1}), model(batch))
