import json
import math

import pytest
import torch
from sklearn.metrics import average_precision_score, top_k_accuracy_score
from torch import nn

from purestep.data.text.tokenizer import END, MASK, PAD, SPECIALS, START
from tests import formats, shrunken
from tests.commands import bind, log_lines
from tests.support import cli, first_job, refused, sharded_batch, with_weights


def reference_logits(decoder, layers, features, tokens, causal=True):
    """One caption through torch's own decoder layer."""
    layer = nn.TransformerDecoderLayer(16, 2, 16, 0.0, "gelu", batch_first=True, norm_first=True).eval()
    layer.load_state_dict(layers.layers[0].state_dict())
    x = decoder.embedding_norm(decoder.words(torch.tensor(tokens)) + decoder.positions.weight[: len(tokens)])
    mask = nn.Transformer.generate_square_subsequent_mask(len(tokens)) if causal else None
    outputs = layers.final_norm(layer(x[None], decoder.visual_projection(features)[None], mask))[0]
    return outputs @ decoder.words.weight.T + decoder.output_bias


def flags_for(task, experiment, folder):
    """Without the bindings of the parts that the task lacks."""
    lacking = []
    if "Classification" in task:
        lacking.append("Decoder")
    if "Instance" in task:
        lacking.append("Captioner")
    return [
        flag
        for flag in shrunken.arguments(experiment, folder)
        if not any(f"={part}." in flag for part in lacking)
    ]


def built(tmp_path, *bindings):
    flags = flags_for(bindings[0], "virtex", tmp_path)
    job, state = first_job([*flags, *bind(*bindings)], tmp_path / "run")
    for _ in range(2):  # So that the two directions differ.
        state, _ = job.training.train_step(state.replace(step=torch.tensor(2)), sharded_batch(job, 0))
    return job.stage.task, with_weights(job, state), job.training.batch(0, 0), state


def test_bicaptioning_follows_the_formula_and_shares_its_weights(tmp_path):
    task, model, batch, state = built(tmp_path, "Captioner.max_length=20")
    expected = {"loss_forward": [], "loss_backward": []}
    for features, captions in zip(model.backbone(batch["pixels"]), batch["targets"].tolist(), strict=True):
        for caption in captions:
            whole = [START, *(token for token in caption if token != PAD)]
            for name, layers, tokens in zip(
                expected, (model.decoder, model.backward), (whole, whole[::-1]), strict=True
            ):
                log_p = reference_logits(model.decoder, layers, features, tokens[:-1]).log_softmax(1)
                expected[name] += [-log_p[place, token].item() for place, token in enumerate(tokens[1:])]
    for name, term in task.loss(model, batch).terms.items():
        assert term.value().item() == pytest.approx(sum(expected[name]) / len(expected[name]), rel=1e-5)
    assert {name.split(".")[1] for name in state.params if name.startswith("backward.")} == {
        "layers",
        "final_norm",
    }
    assert not torch.equal(
        *(state.params[f"{side}.layers.0.linear1.weight"] for side in ("decoder", "backward"))
    )


def test_masked_captioning_follows_the_formula(tmp_path):
    task, model, batch, _ = built(
        tmp_path, "Stage.task=@MaskedCaptioning()", "Captioner.max_length=20", "BATCH_SIZE=20"
    )
    expected, shown = [], []
    for row, features in enumerate(model.backbone(batch["pixels"])):
        tokens = [token for token in batch["tokens"][row].tolist() if token != PAD]
        chosen = [(p, t) for p, t in zip(batch["places"][row], batch["targets"][row], strict=True) if t >= 0]
        assert (tokens[0], tokens[-1], len(chosen)) == (START, END, math.ceil(0.15 * (len(tokens) - 2)))
        log_p = reference_logits(model.decoder, model.decoder, features, tokens, causal=False).log_softmax(1)
        expected += [-log_p[place, target].item() for place, target in chosen]
        shown += [tokens[place] for place, _ in chosen]
    assert shown.count(MASK) > len(shown) / 2
    assert task.loss(model, batch).terms["loss"].value().item() == pytest.approx(
        sum(expected) / len(expected), rel=1e-5
    )


@pytest.mark.parametrize(
    ("task", "key"), [("TokenClassification", "present"), ("InstanceClassification", "labels")]
)
def test_classifying_a_set_follows_the_formula(task, key, tmp_path):
    task, model, batch, _ = built(tmp_path, f"Stage.task=@{task}()")
    log_p = (model.backbone(batch["pixels"]).mean(1) @ model.head.weight.T + model.head.bias).log_softmax(1)
    expected = torch.stack([-row[present > 0].mean() for row, present in zip(log_p, batch[key], strict=True)])
    assert (batch[key].sum(1) > 1).all()
    assert key == "labels" or not batch[key][:, :SPECIALS].any()
    torch.testing.assert_close(task.loss(model, batch).terms["loss"].value(), expected.mean())


@pytest.mark.parametrize(
    "task",
    ["Bicaptioning", "Captioning", "MaskedCaptioning", "TokenClassification", "InstanceClassification"],
)
def test_each_objective_is_one_binding_away_in_the_recipe(task, tmp_path):
    flags = flags_for(task, "virtex_coco", tmp_path)
    cli(*flags, *bind(f"Stage.task=@{task}()", "STEPS=2"), f"--workdir={tmp_path / 'run'}")
    parts = ["loss_forward", "loss_backward"] if task == "Bicaptioning" else ["loss"]
    assert log_lines(tmp_path / "run")[-1].keys() >= {*parts, *(f"val/{part}" for part in parts)}


def test_voc_is_multi_label_and_ignores_difficult_objects(tmp_path):
    flags = [flag for flag in shrunken.arguments("probe", tmp_path, formats.voc) if "scenes" not in flag]
    job, state = first_job([*flags, *bind("Stage.metric='map'")], tmp_path / "run")
    model, batch = with_weights(job, state), job.evaluation("train").batch(range(10))
    logits, labels = model(batch).detach(), batch["labels"]
    assert labels[:3].tolist() == [[0, -1, 1], [-1, 1, 0], [1, 0, -1]]
    losses = -torch.where(labels == 1, logits.sigmoid(), 1 - logits.sigmoid()).log() * (labels >= 0)
    precisions = [
        average_precision_score(y[y >= 0], x[y >= 0]) for x, y in zip(logits.T, labels.T, strict=True)
    ]
    scores = cli("evaluate", tmp_path / "run", "--split=train", "--json").json["scores"]
    assert (scores["loss"], scores["map"]) == pytest.approx(
        (losses.sum(1).mean().item(), sum(precisions) / 3)
    )


def test_a_classifier_takes_its_classes_from_the_data(tmp_path):
    flags = shrunken.arguments("finetune_inaturalist", tmp_path)
    job, state = first_job(flags, tmp_path / "run")
    model, batch = with_weights(job, state), job.validation.batch(range(3))
    log_p = model(batch).log_softmax(1)
    assert log_p.shape == (3, 4)
    scores = cli("evaluate", tmp_path / "run", "--json").json["scores"]
    assert scores["loss"] == pytest.approx(-log_p[range(3), [0, 1, 2]].mean().item())
    assert scores["accuracy"] == (log_p.argmax(1) == torch.arange(3)).sum().item() / 3
    predicted = cli(
        "predict", tmp_path / "run", tmp_path / "data/train_val2018/Plantae/val00.png", "--json"
    ).json
    assert predicted["predictions"][0]["label"] == str(log_p[0].argmax().item())

    other = shrunken.arguments("probe_imagenet", tmp_path / "other")
    start = f"Weights.path='{tmp_path / 'run'}'", "Stage.start_from=@Weights()"
    assert "Weights.exclude=['head.*']" in refused(*other, *bind(*start), f"--workdir={tmp_path / 'a'}")
    cli(*other, *bind(*start, "Weights.exclude=['head.*']"), f"--workdir={tmp_path / 'a'}", "--stop_after=1")
    assert json.loads((tmp_path / "a/assets/labels.json").read_text())["classes"] == ["n00", "n01", "n02"]


def test_top5_matches_scikit_learn(tmp_path):
    flags = [*shrunken.arguments("probe", tmp_path), *bind("Data.scenes=(200, 40, 3)")]
    job, state = first_job(flags, tmp_path / "run")
    batch = job.validation.batch(range(40))
    logits = with_weights(job, state)(batch).detach()
    expected = top_k_accuracy_score(batch["label"], logits, k=5, labels=range(logits.shape[1]))
    scores = cli("evaluate", tmp_path / "run", "--split=val", "--json").json["scores"]
    assert scores["accuracy"] < expected < 1
    assert scores["top5"] == pytest.approx(expected)
