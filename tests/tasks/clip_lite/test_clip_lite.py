import math
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

from purestep.core.keys import derive_seed
from purestep.models.contrastive import CosineCritic, MlpCritic, make_prior_discriminator
from purestep.tasks.clip_lite.contrastive_losses import adversarial_prior_loss, info_nce, jsd
from tests import shrunken
from tests.commands import bind, log_lines
from tests.support import cli, first_job, sharded_batch, with_weights


def softplus(x):
    return math.log1p(math.exp(x))


def critic_and_formula(kind):
    torch.manual_seed(0)
    if kind == "mlp":
        critic = MlpCritic(3, 5, 4)
        first = torch.cat([critic.left.weight, critic.right.weight], 1)
        return critic, lambda a, b: critic.output(
            critic.hidden((first @ torch.cat([a, b]) + critic.left.bias).relu()).relu()
        ).item()
    critic = CosineCritic(3, 5, 4).eval()
    return (
        critic,
        lambda a, b: torch.cosine_similarity(critic.first(a[None]), critic.second(b[None])).item() / 0.07,
    )


@pytest.mark.parametrize("kind", ["cosine", "mlp"])
def test_jsd_and_info_nce_follow_their_formulas(kind):
    (critic, value), a, b = critic_and_formula(kind), torch.randn(4, 3), torch.randn(4, 5)
    images = torch.tensor([7, 8, 8, 9])  # Two rows of one image are no negatives of each other.
    differs = images[:, None] != images
    sides = critic.left(a), critic.right(b), critic.tail()
    terms = jsd(*sides, differs)
    assert terms["positive"].value().item() == pytest.approx(
        np.mean([softplus(-value(a[i], b[i])) for i in range(4)]), rel=1e-4
    )
    assert terms["negative"].value().item() == pytest.approx(
        np.mean([softplus(value(a[i], b[(i + 1) % 4])) for i in (0, 2, 3)]), rel=1e-4
    )

    def negative_log_likelihood(i, pair):
        return math.log(sum(math.exp(pair(i, j)) for j in range(4) if j == i or differs[i, j])) - pair(i, i)

    both = [
        negative_log_likelihood(i, pair)
        for i in range(4)
        for pair in (lambda i, j: value(a[i], b[j]), lambda i, j: value(a[j], b[i]))
    ]
    assert info_nce(*sides, differs)["nce"].value().item() == pytest.approx(np.mean(both), rel=1e-4)


def test_the_prior_trains_its_discriminator_and_opposes_it_in_the_encoder():
    discriminator, x = make_prior_discriminator(3), torch.randn(5, 3, requires_grad=True)
    torch.manual_seed(1)
    ours = adversarial_prior_loss(discriminator, x).mean()
    torch.manual_seed(1)
    chance = nn.Sequential(discriminator, nn.Sigmoid())
    formula = -chance(torch.rand(5, 3)).log().mean() - (1 - chance(x)).log().mean()
    (ours_x, ours_weight), (plain_x, plain_weight) = (
        torch.autograd.grad(objective, [x, discriminator[0].weight]) for objective in (ours, formula)
    )
    torch.testing.assert_close((ours, ours_x, ours_weight), (formula, -plain_x, plain_weight))


@pytest.mark.parametrize(("objective", "negatives"), [("jsd", 1), ("info_nce", 7)])
def test_the_terms_are_weighted_and_the_negatives_are_logged(objective, negatives, tmp_path):
    flags = [
        *shrunken.arguments("clip_lite", tmp_path),
        *bind(f"ClipLite.objective='{objective}'", "BATCH_SIZE=8"),
    ]
    job, state = first_job(flags, tmp_path / "run")
    metrics = job.training.train_step(state, sharded_batch(job, 0))[1]
    terms = {name: mean.value().item() for name, mean in metrics.items() if name.startswith("loss_")}
    assert len(terms) == 2 + 3 * (1 + (objective == "jsd"))
    assert metrics["loss"].item() == pytest.approx(
        sum((0.1 if "prior" in name else 0.9) * x for name, x in terms.items())
    )
    assert metrics["negatives"].value() == negatives


def test_info_nce_with_shards_has_the_gradient_of_one_shard(tmp_path):
    """Without what differs between shards by design: BatchNorm, dropout and the priors' noise."""
    settings = bind(
        "ClipLite.objective='info_nce'", "ClipLite.critic='mlp'", "BATCH_SIZE=8", "Text.dropout=0.0"
    )
    settings += bind("ClipLite.image_prior=False", "ClipLite.text_prior=False", "Stage.frozen=['backbone.*']")
    steps = []
    for shards in (1, 4):
        flags = [*shrunken.arguments("clip_lite", tmp_path), *settings, *bind(f"SHARDS={shards}")]
        job, state = first_job(flags, tmp_path / str(shards))
        after, metrics = job.training.train_step(state, sharded_batch(job, 0))
        steps.append((metrics["loss"].float(), metrics["grad_norm"], after.opt_state))
    torch.testing.assert_close(*steps)


def test_partners_come_from_the_anchors_cluster(tmp_path):
    flags = [
        *shrunken.arguments("clip_lite", tmp_path),
        *bind("Data.scenes=(40, 3, 3)", "BATCH_SIZE=40", "STEPS=10"),
    ]
    job, _ = first_job(flags, tmp_path / "run")
    labels = safetensors.numpy.load_file(tmp_path / "run/assets/clusters.safetensors")["labels"]
    for step, count in ((5, 2), (7, 4), (9, 8)):  # 10 · (step - 5) / 5, and at least 2
        anchors, partners = (
            torch.cat([shard["example"] for shard in sharded_batch(job, step).shards]).view(-1, 2).T
        )
        clusters = labels[count - 2]
        has_company = np.bincount(clusters)[clusters[anchors]] > 1
        assert ((clusters[anchors] == clusters[partners]) & (anchors != partners).numpy())[has_company].all()


@pytest.mark.parametrize("critic", ["cosine", "mlp"])
def test_recall_and_zero_shot_agree_with_a_search(critic, tmp_path):
    flags = [
        *shrunken.arguments("clip_lite", tmp_path),
        *bind("Data.scenes=(10, 20, 0)", f"ClipLite.critic='{critic}'"),
    ]
    job, state = first_job(flags, tmp_path / "run")
    model, batch = with_weights(job, state), job.validation.batch(range(20))
    cross_critic, images, texts = (
        model.critics["cross"],
        model.image_vector(batch),
        model.text_vector(batch["text"]),
    )
    left, right = cross_critic.left(images)[:, None], cross_critic.right(texts)
    values = (
        (left * right).sum(2)
        if critic == "cosine"
        else cross_critic.output(cross_critic.hidden((left + right).relu()).relu())[..., 0]
    )
    scores = cli("evaluate", tmp_path / "run", "--json", *bind("Stage.eval_batch_size=20")).json["scores"]
    for k in (1, 5, 10):
        assert scores[f"text_to_image_r{k}"] == pytest.approx(
            np.mean([text // 5 in values[:, text].topk(k).indices for text in range(100)])
        )
        assert scores[f"image_to_text_r{k}"] == pytest.approx(
            np.mean([image in values[image].topk(k).indices // 5 for image in range(20)])
        )
    zero_shot = cli("evaluate", tmp_path / "run", "--json", *bind("ClipLite.zero_shot=True")).json
    assert (zero_shot["examples"], list(zero_shot["scores"])) == (20, ["accuracy"])


def test_late_checkpoints_are_kept_beside_the_others(tmp_path):
    late = (
        "STEPS=10",
        "Experiment.late_from=0.5",
        "Experiment.late_every=2",
        "Experiment.keep_checkpoints=1",
        "EVAL_EVERY=100",
    )
    cli(*shrunken.arguments("clip_lite", tmp_path), *bind(*late), f"--workdir={tmp_path / 'run'}")
    assert {int(path.name) for path in (tmp_path / "run/checkpoints/pretrain").iterdir()} == {0, 6, 8, 10}
    assert cli("replay", tmp_path / "run", "--step=9", "--json").json["steps_recomputed"] == 1
    assert "loss_cross_negative" in log_lines(tmp_path / "run")[0]


@pytest.mark.parametrize(("objective", "critic"), [("jsd", "cosine"), ("info_nce", "mlp")])
def test_validation_gives_the_losses_that_training_would_on_its_fixed_draws(
    objective, critic, tmp_path, monkeypatch
):
    settings = [
        f"ClipLite.objective='{objective}'",
        f"ClipLite.critic='{critic}'",
        "ClipLite.validation_loss=True",
        "ClipLite.whole_batch=False",
    ]
    flags = [
        *shrunken.arguments("clip_lite", tmp_path),
        *bind(*settings, "Data.scenes=(10, 8, 0)", "BATCH_SIZE=8"),
    ]
    job, state = first_job(flags, tmp_path / "run")
    scores = job.evaluate(job.validation, state).scores  # in batches of 2

    task, model, whole = job.stage.task, with_weights(job, state), job.validation.batch(range(8))
    assert (whole["captions"] // 5 == torch.arange(8)[:, None]).all() and whole["captions"].diff().all()
    assert not torch.equal(whole["other_view"]["pixels"], whole["pixels"])
    order = torch.from_numpy(np.random.default_rng(derive_seed("evaluation", "negatives")).permutation(8))
    groups, expected = order.split(8 if objective == "jsd" else 4), Counter()
    for rows in groups:
        text, other = (
            {name: x[chosen] for name, x in whole["text"].items()} for chosen in whole["captions"][rows].T
        )
        noise = [whole["uniform"][name][rows] for name in ("text_prior", "image_prior")]
        monkeypatch.setattr(torch, "rand", lambda *shape, noise=noise, **options: noise.pop())
        views = {
            "pixels": whole["pixels"][rows],
            "other_view": {"pixels": whole["other_view"]["pixels"][rows]},
        }
        loss = task.loss(model, views | {"example": rows, "text": text, "other_text": other})
        for name, mean in loss.terms.items():
            expected[re.sub("_(positive|negative|nce)", "", name)] += mean.value().item() / len(groups)
            expected["loss"] += loss.weights[name] * mean.value().item() / len(groups)
    assert len(expected) == 6

    plain = replace(task, validation_loss=False).evaluation(job.run.setup(job.stage), model, "val")
    recalls = job.evaluate(plain, state).scores
    assert list(scores.items())[: len(recalls)] == list(recalls.items())
    assert scores == pytest.approx(recalls | expected, rel=1e-5)
