"""Flipped regions, the softmax over answers, and the spatial branch's further layer."""

import numpy as np
import pytest
import torch
from torch import nn

from purestep.models.vlbert import SpatialBranch
from tests import formats, shrunken
from tests.commands import bind
from tests.support import cli, first_job, refused, sharded_batch, with_weights

# Each has ten votes. Both answers of the third earn a full score, and the fourth's aren't in the list.
VOTES = [["left"] * 10, ["right"] * 7 + ["red"] * 3, ["left"] * 4 + ["red"] * 6, ["owl"] * 5 + ["bat"] * 5]
ANSWERS = ["left", "right", "red"]


def sided_questions(folder):
    """VQA v2's files, in which each question names a side."""
    formats.vqa_v2(folder)
    for first, split in ((100, "train"), (200, "val")):
        numbers = range(first, first + formats.SIZES[split])
        ids = [{"image_id": number, "question_id": 1000 * number} for number in numbers]
        questions = [id_fields | {"question": "left of a circle"} for id_fields in ids]
        votes = [
            id_fields | {"answers": [{"answer": x} for x in VOTES[n % 4]]} for n, id_fields in enumerate(ids)
        ]
        formats.write_json(
            folder / f"v2_OpenEnded_mscoco_{split}2014_questions.json", {"questions": questions}
        )
        formats.write_json(folder / f"v2_mscoco_{split}2014_annotations.json", {"annotations": votes})
    (folder / "answers.txt").write_text("\n".join(ANSWERS))
    return folder


def vqa_job(name, folder, *bindings):
    task = {"vlbert_vqa_v2": "VlBertVqa", "vqa_v2": "Pythia"}[name]
    common = ("Stage.train_on=['train']", f"{task}.answer_file='{folder / 'data/answers.txt'}'")
    return first_job(
        [*shrunken.arguments(name, folder, sided_questions), *bind(*common, *bindings)], folder / "run"
    )


def is_mirrored(boxes, stored):
    """For a row of a batch, which must hold the `stored` boxes, in pixels, as they are or mirrored."""
    x0, y0, x1, y1 = (stored / 48).T
    actual = boxes[: len(stored)].numpy()
    mirrored = not np.allclose(actual[:, 0], x0)
    expected = [1 - x1, y0, 1 - x0, y1] if mirrored else [x0, y0, x1, y1]
    np.testing.assert_allclose(actual, np.stack(expected, 1), atol=1e-6)
    assert not boxes[len(stored) :].any()
    return mirrored


def test_the_vqa_recipe_flips_boxes_questions_and_answers_together(tmp_path):
    job, _ = vqa_job("vlbert_vqa_v2", tmp_path, "BATCH_SIZE=80", "SHARDS=1")
    vocabulary = job.stage.task.vlbert.text.vocabulary(job.run.setup(job.stage), list)
    assert vocabulary.pieces("left") != vocabulary.pieces("right")
    batch, flips = job.training.batch(0, 0), []
    for row, example in enumerate(batch["example"].tolist()):
        stored = formats.random_regions(100 + example)
        flips.append(is_mirrored(batch["boxes"][row], stored["boxes"]))
        assert np.array_equal(batch["features"][row, : stored["num_boxes"]], stored["features"])
        assert batch["tokens"][row, 1:2].tolist() == vocabulary.pieces("right" if flips[-1] else "left")
        left, right, red = ([1, 0, 0], [0, 1, 0.9], [1, 0, 1], [0, 0, 0])[example % 4]
        expected = [right, left, red] if flips[-1] else [left, right, red]
        assert batch["targets"][row].tolist() == pytest.approx(expected)
    assert 25 < sum(flips) < 55
    held_out = job.validation.batch(range(3))["boxes"]
    assert not any(is_mirrored(held_out[n], formats.random_regions(200 + n)["boxes"]) for n in range(3))


def test_the_pretraining_recipe_flips_boxes(tmp_path):
    flags = [*shrunken.arguments("vlbert_captions", tmp_path), *bind("BATCH_SIZE=80", "SHARDS=1")]
    index = tmp_path / "data/train_frcnn.json"
    index.write_text(index.read_text().replace("train_image/", "train_image/0000000"))  # the data set's names
    batch, flips = first_job(flags, tmp_path / "run")[0].training.batch(0, 0), []
    for boxes, example in zip(batch["boxes"], batch["example"].tolist(), strict=True):
        stored = formats.random_regions(example)
        flips.append(is_mirrored(boxes, stored["boxes"][np.argsort(-stored["classes"].max(1))]))
    assert 25 < sum(flips) < 55


def test_where_no_box_could_show_a_flip_the_text_stays(tmp_path):
    settings = ("Precomputed.path='grid'", "VlBert.flip_regions=1.0", "BATCH_SIZE=10", "SHARDS=1")
    job, _ = vqa_job("vlbert_vqa_v2", tmp_path, *settings)
    vocabulary = job.stage.task.vlbert.text.vocabulary(job.run.setup(job.stage), list)
    assert job.training.batch(0, 0)["tokens"][:, 1].unique().tolist() == vocabulary.pieces("left")
    assert "no boxes to mirror" in cli(f"--workdir={tmp_path / 'run'}", "--stop_after=0").err
    flags = [*shrunken.arguments("memes", tmp_path), *bind("VlBert.flip_regions=0.5"), "--stop_after=0"]
    assert "no effect with a backbone" in cli(*flags, f"--workdir={tmp_path / 'pixels'}").err


@pytest.mark.parametrize(
    ("name", "bindings"),
    [
        ("vlbert_vqa_v2", ("VlBertVqa.answer_loss='softmax'", "VlBert.flip_regions=0.0")),
        ("vqa_v2", ("Pythia.answer_loss='softmax'",)),
    ],
)
def test_the_softmax_loss_is_torchs_over_the_questions_with_a_known_answer(name, bindings, tmp_path):
    no_dropout = ("VlBert.head_dropout=0.0", "Text.dropout=0.0") if name == "vlbert_vqa_v2" else ()
    job, state = vqa_job(name, tmp_path, "BATCH_SIZE=10", *bindings, *no_dropout)
    batch = sharded_batch(job, 0)
    after, metrics = job.training.train_step(state, batch)
    model, classes = with_weights(job, state), torch.tensor([0, 1, 2, -100])
    logits = torch.cat([job.stage.task.logits(model, shard) for shard in batch.shards])
    targets = classes[torch.cat([shard["example"] for shard in batch.shards]) % 4]
    assert float(metrics["loss"]) == pytest.approx(nn.functional.cross_entropy(logits, targets).item())
    assert metrics["accuracy"].count == 10

    held_out = job.stage.task.logits(with_weights(job, after), job.validation.batch(range(3)))
    expected = nn.functional.cross_entropy(held_out, classes[:3]).item()
    assert job.evaluate(job.validation, after).scores["loss"] == pytest.approx(expected, rel=1e-5)


def test_one_more_layer_comes_between_the_dropout_and_the_last_layer():
    torch.manual_seed(0)
    branch, usual = SpatialBranch(6, 0.5, one_more_layer=True), SpatialBranch(6, 0.5)
    missing, unexpected = branch.load_state_dict(usual.state_dict(), strict=False)
    assert (missing, unexpected) == (["fusion.extra.0.weight", "fusion.extra.0.bias"], [])
    plain = nn.Sequential(
        nn.Linear(12, 6), nn.ReLU(), nn.Dropout(0.5), nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 6)
    )
    for index, layer in ((0, usual.fusion[0]), (3, branch.fusion.extra[0]), (5, usual.fusion[3])):
        plain[index].load_state_dict(layer.state_dict())
    output, subject, other = torch.randn(5, 6), torch.rand(5, 4), torch.rand(5, 4)
    boxes = usual.both(usual.subject(subject) + usual.object(other))
    torch.manual_seed(1)
    expected = plain(torch.cat([output, boxes], 1))
    torch.manual_seed(1)
    torch.testing.assert_close(branch(output, subject, other), expected)


def test_the_spatial_task_trains_one_more_layer(tmp_path):
    flags = [*shrunken.arguments("spatial", tmp_path), *bind("SpatialRelations.one_more_layer=True")]
    job, state = first_job(flags, tmp_path / "run")
    after, _ = job.training.train_step(state.replace(step=torch.tensor(2)), sharded_batch(job, 0))
    assert (
        after.params["spatial_branch.fusion.extra.0.bias"]
        .sub(state.params["spatial_branch.fusion.extra.0.bias"])
        .abs()
        .max()
        > 1e-4
    )  # more than the weight decay


@pytest.mark.parametrize(
    ("name", "bindings", "message"),
    [
        ("vlbert_vqa", ["VlBert.flip_regions=2"], "from 0 to 1"),
        ("vlbert_vqa", ["VlBertVqa.answer_loss='hinge'"], "one of 'binary', 'softmax'"),
        (
            "spatial",
            ["SpatialRelations.one_more_layer=True", "SpatialRelations.spatial_branch=False"],
            "part of the spatial branch",
        ),
    ],
)
def test_a_bad_setting_is_named(name, bindings, message, tmp_path):
    assert message in refused(
        *shrunken.arguments(name, tmp_path), *bind(*bindings), f"--workdir={tmp_path / 'run'}"
    )
