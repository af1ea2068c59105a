"""Checkpoints with the names and shapes of the original VL-BERT, checked against its equations."""

import pytest
import torch
import torch.nn.functional as F

from purestep import UserError
from purestep.models.checkpoint_layouts import VLBERT_LAYOUTS
from purestep.store.weights import load_into_
from purestep.tasks.interface import Weights
from tests import shrunken
from tests.commands import bind
from tests.support import first_job, refused, with_weights

WIDTH, HEADS, FREQUENCIES = 16, 2, 2
SIZES = bind(
    "Text.name=None", f"Text.width={WIDTH}", f"Text.heads={HEADS}", "Text.layers=1", "Text.mlp_width=24",
    f"VlBert.frequencies={FREQUENCIES}",
)  # fmt: skip


def original_weights(words, features, classes=None, answers=None):
    """Those of pretraining with the detector's `classes`, or of VQA with `answers`."""
    square, layer = (WIDTH, WIDTH), "vlbert.encoder.layer.0"
    tables = {
        "vlbert.word_embeddings": (words, WIDTH),
        "vlbert.position_embeddings": (512, WIDTH),
        "vlbert.token_type_embeddings": (3, WIDTH),
        "vlbert.end_embedding": (1, WIDTH),
        "object_linguistic_embeddings": (1, WIDTH),
    }
    with_bias = {
        "image_feature_extractor.obj_downsample.1": (WIDTH, 8 * FREQUENCIES + features),
        **{
            f"vlbert.{name}": (WIDTH,)
            for name in ("embedding_LayerNorm", "visual_ln_text", "visual_ln_object")
        },
        **{f"{layer}.attention.{name}": square for name in ("self.query", "self.key", "self.value")},
        f"{layer}.attention.output.dense": square,
        f"{layer}.attention.output.LayerNorm": (WIDTH,),
        f"{layer}.intermediate.dense": (24, WIDTH),
        f"{layer}.output.dense": (WIDTH, 24),
        f"{layer}.output.LayerNorm": (WIDTH,),
    }
    if answers:
        with_bias |= {"final_mlp.0.dense": square, "final_mlp.0.LayerNorm": (WIDTH,)}
        with_bias["final_mlp.2"] = (answers, WIDTH)
    else:
        tables |= {
            "object_mask_word_embedding": (1, WIDTH),
            "object_mask_visual_embedding": (1, features),
            "aux_text_visual_embedding": (1, WIDTH),
        }
        with_bias |= {
            "vlbert.mlm_head.predictions.transform.dense": square,
            "vlbert.mlm_head.predictions.transform.LayerNorm": (WIDTH,),
            "vlbert.mvrc_head.transform.dense": square,
            "vlbert.mvrc_head.region_cls_pred": (classes, WIDTH),
            "vlbert.pooler.dense": square,
            "vlbert.relationsip_head.caption_image_relationship": (2, WIDTH),
        }
    torch.manual_seed(0)
    weights = {f"{name}.weight": torch.randn(shape) / 2 for name, shape in (tables | with_bias).items()}
    weights |= {f"{name}.bias": torch.randn(shape[0]) / 2 for name, shape in with_bias.items()}
    if not answers:
        weights["vlbert.mlm_head.predictions.bias"] = torch.randn(words)
        weights["vlbert.mlm_head.predictions.decoder.weight"] = weights["vlbert.word_embeddings.weight"]
    return weights


class Equations:
    """VL-BERT on one example without padding."""

    def __init__(self, weights):
        self.weights = weights

    def table(self, name):
        return self.weights[f"{name}.weight"]

    def dense(self, name, x):
        return x @ self.table(name).T + self.weights[f"{name}.bias"]

    def norm(self, name, x):
        return F.layer_norm(x, (WIDTH,), self.table(name), self.weights[f"{name}.bias"], 1e-12)

    def transform(self, name, x):
        return self.norm(f"{name}.LayerNorm", F.gelu(self.dense(f"{name}.dense", x)))

    def encode(self, tokens, segments, features=None, boxes=None, hidden=None):
        """The outputs for the text, the whole image, each region and the end."""
        positions = list(range(len(tokens)))
        if features is None:
            beside_words, visual = self.table("aux_text_visual_embedding"), []
        else:
            rows, words = [features[~hidden].mean(0)], [self.table("object_linguistic_embeddings")[0]]
            for row, is_hidden in zip(features, hidden, strict=True):
                rows.append(self.table("object_mask_visual_embedding")[0] if is_hidden else row)
                words.append(self.table("object_mask_word_embedding")[0] if is_hidden else words[0])
            x0, y0, x1, y1 = 100 * torch.cat([torch.tensor([[0.0, 0, 1, 1]]), boxes]).T
            periods = 1000 ** (torch.arange(FREQUENCIES) / FREQUENCIES)
            measures = ((x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0)
            waves = [
                wave(measure[:, None] / periods) for measure in measures for wave in (torch.sin, torch.cos)
            ]
            joined = torch.cat([*waves, torch.stack(rows)], 1)
            regions = self.dense("image_feature_extractor.obj_downsample.1", joined).relu()
            beside_words = regions[0]
            visual = [
                torch.stack(words) + self.norm("vlbert.visual_ln_object", regions),
                self.table("vlbert.end_embedding"),
            ]
            positions += [len(tokens)] * len(rows) + [len(tokens) + 1]
            segments = [*segments, *[2] * (len(rows) + 1)]
        text = self.table("vlbert.word_embeddings")[tokens] + self.norm("vlbert.visual_ln_text", beside_words)
        x = torch.cat([text, *visual]) + self.table("vlbert.position_embeddings")[positions]
        x = self.norm("vlbert.embedding_LayerNorm", x + self.table("vlbert.token_type_embeddings")[segments])
        layer = "vlbert.encoder.layer.0"
        query, key, value = (
            self.dense(f"{layer}.attention.self.{name}", x).view(len(x), HEADS, -1).transpose(0, 1)
            for name in ("query", "key", "value")
        )
        seen = ((query @ key.mT / (WIDTH / HEADS) ** 0.5).softmax(2) @ value).transpose(0, 1).flatten(1)
        x = x + self.dense(f"{layer}.attention.output.dense", seen)
        x = self.norm(f"{layer}.attention.output.LayerNorm", x)
        x = x + self.dense(f"{layer}.output.dense", F.gelu(self.dense(f"{layer}.intermediate.dense", x)))
        return self.norm(f"{layer}.output.LayerNorm", x)


def one_example(features, hidden):
    """As the arguments of `Equations.encode`, and as a batch."""
    example = {
        "tokens": [2, 7, 9, 3, 4, 3],
        "segments": [0, 0, 0, 0, 1, 1],
        "features": torch.randn(3, features),
        "boxes": torch.tensor([[0.1, 0.2, 0.5, 0.9], [0.3, 0.0, 1.0, 0.4], [0.6, 0.5, 0.7, 0.8]]),
        "hidden": torch.tensor(hidden),
    }
    batch = {name: torch.as_tensor(value)[None] for name, value in example.items()}
    return example, batch | {"is_token": torch.ones(1, 6, dtype=torch.bool)}


def starting_from(weights, file):
    torch.save({"state_dict": {f"module.{name}": x for name, x in weights.items()}, "optimizer": {}}, file)
    return bind("Stage.start_from=@Weights()", f"Weights.path='{file}'")


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_a_pretrained_checkpoint_gives_the_originals_outputs(tmp_path):
    flags = [*shrunken.arguments("vlbert_captions", tmp_path), *SIZES]
    flags += bind("VlBertPretraining.relationship=True")
    new = with_weights(*first_job(flags, tmp_path / "new"))
    features = len(new.hidden_appearance)
    weights = original_weights(len(new.word_table()), features, classes=new.region_classes[2].out_features)
    flags += starting_from(weights, tmp_path / "vl-bert.model")
    assert "Weights.same_vocabulary=True" in refused(*flags, f"--workdir={tmp_path / 'refused'}")
    model = with_weights(*first_job([*flags, *bind("Weights.same_vocabulary=True")], tmp_path / "run"))

    original, (example, batch) = Equations(weights), one_example(features, [False, True, False])
    expected, head = original.encode(**example), "vlbert.mlm_head.predictions"
    words, regions = model(batch, model.regions(batch["features"], batch))
    word_logits = original.transform(f"{head}.transform", expected[:6]) @ weights[f"{head}.decoder.weight"].T
    assert_close(model.word_logits(words)[0], word_logits + weights[f"{head}.bias"])
    transformed = F.gelu(original.dense("vlbert.mvrc_head.transform.dense", expected[7:10]))
    assert_close(
        model.region_classes(regions)[0], original.dense("vlbert.mvrc_head.region_cls_pred", transformed)
    )
    pooled = original.dense("vlbert.pooler.dense", expected[0]).tanh()
    fits = original.dense("vlbert.relationsip_head.caption_image_relationship", pooled)
    assert_close(model.relationship(words)[0], fits)
    assert_close(model(batch, None)[0][0], original.encode(example["tokens"], example["segments"]))


def test_a_checkpoint_for_vqa_gives_the_originals_answers(tmp_path):
    flags = [*shrunken.arguments("vlbert_vqa_v2", tmp_path), *SIZES]
    new = with_weights(*first_job(flags, tmp_path / "new"))
    features = len(new.hidden_appearance)
    weights = original_weights(len(new.word_table()), features, answers=new.answers.out_features)
    flags += [*starting_from(weights, tmp_path / "vqa.model"), *bind("Weights.same_vocabulary=True")]
    job, state = first_job(flags, tmp_path / "run")
    model = with_weights(job, state)

    original, (example, batch) = Equations(weights), one_example(features, [False] * 3)
    expected = original.dense("final_mlp.2", original.transform("final_mlp.0", original.encode(**example)[4]))
    assert_close(job.stage.task.logits(model, batch)[0], expected)
    assert torch.equal(model.visual_words[1], new.visual_words[1])  # VQA has no masked regions.


def test_patterns_and_shapes_apply_to_the_rows_of_a_stacked_tensor():
    model_weights = {"visual_words": torch.zeros(3, 2), "no_image": torch.zeros(2)}
    stored = {
        "vlbert.end_embedding.weight": torch.ones(1, 2),
        "aux_text_visual_embedding.weight": torch.ones(1, 2),
    }
    load_into_(model_weights, stored, "it", Weights(exclude=["visual_words"]), VLBERT_LAYOUTS)
    assert (model_weights["visual_words"].sum(), model_weights["no_image"].sum()) == (0, 2)
    load_into_(model_weights, stored, "it", Weights(include=["visual_words"]), VLBERT_LAYOUTS)
    assert model_weights["visual_words"].tolist() == [[0, 0], [0, 0], [1, 1]]
    with pytest.raises(UserError, match=r"visual_words\[0\] \(stored \[81, 2\], needed \[2\]"):
        load_into_(
            model_weights,
            {"object_linguistic_embeddings.weight": torch.ones(81, 2)},
            "it",
            Weights(),
            VLBERT_LAYOUTS,
        )
    with pytest.raises(UserError, match="both to visual_words and to one of its rows"):
        load_into_(model_weights, stored | model_weights, "it", Weights(), VLBERT_LAYOUTS)
