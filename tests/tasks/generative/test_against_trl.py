"""A step's loss and gradient, against TRL's trainers on the same samples and the same reward functions."""

import copy
import math
from functools import cache
from typing import NamedTuple

import pytest
import torch

from purestep.core.adapters import is_lora
from purestep.models.pretrained.model_specs import find_model_class, find_processor_class
from tests import conversations, tiny_vlms
from tests.commands import bind
from tests.support import first_job, sharded_batch
from tests.tasks.generative import rewards

LENGTH, SAMPLES, PROMPTS, RATE = 7, 3, 4, 1.0
TRL = {
    "grpo": {"loss_type": "grpo"},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "gspo": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "epsilon": 3e-4,
        "epsilon_high": 4e-4,
    },
    "rloo": {},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Of a model for which a fifth of the tokens are end tokens, so that some answers end and some don't."""
    from transformers import GenerationConfig

    @cache
    def written(family):
        path = tiny_vlms.write(tmp_path_factory.mktemp(family), family)
        GenerationConfig(eos_token_id=[1, *range(250, 300)], pad_token_id=0).save_pretrained(path)
        return path

    return written


class Step(NamedTuple):
    job: object
    examples: object
    indices: list
    weights: list
    samples: list
    candidates: object
    metrics: dict
    grads: dict


def our_step(model, estimator, kl_weight, mask_truncated, workdir, **settings):
    """In two shards, from an adapter that has moved away from the reference.

    With `updates=2` it is the second update, after the adapter has moved again.
    """
    flags = bind(
        "import tests.tasks.generative.rewards", "Experiment.stages=[@rl/Stage()]",
        "rl/Stage.start_from=None", "Vlm.model=@Pretrained()", f"Pretrained.name='{model}'",
        "Vlm.kind='questions'", "Data.scenes=(4, 0, 0)",
        f"BATCH_SIZE={PROMPTS}", "SHARDS=2", "THREADS=1", f"Vlm.max_new_tokens={LENGTH}", "Lora.rank=2",
        "Stage.optimizer=@sgd()", f"sgd.learning_rate={RATE}", "sgd.momentum=0.0", "Stage.schedule=None",
        *(f"VlmPolicyGradient.{name}={value!r}" for name, value in {
            "estimator": estimator, "kl_weight": kl_weight, "mask_truncated": mask_truncated,
            "samples": SAMPLES, "temperature": 0.8, "reward_weights": [1.0, 0.5], "replacements": 0,
            **settings,
        }.items()),
        "VlmPolicyGradient.rewards=[@token_sum, @sometimes]",
    )  # fmt: skip
    job, state = first_job(["--gin_file=experiments/vlm.gin", *flags], workdir)
    generator = torch.Generator().manual_seed(0)
    weights = [move(state.params, 0.02, generator)]
    batch = sharded_batch(job, 0)
    after, metrics = job.training.train_step(state.replace(params=weights[0]), batch)
    samples = [sample for group in metrics["samples"] for sample in group["completions"]]
    candidates = None
    if "updates" in settings:
        candidates = after.extras["transient"].get("candidates")
        weights.append(move(weights[0], 0.02, generator))
        after, metrics = job.training.train_step(after.replace(params=weights[1]), sharded_batch(job, 1))
    grads = {name: (weights[-1][name] - x) / RATE for name, x in after.params.items()}
    indices = [index for shard in batch.shards for index in shard["example"].tolist()]
    examples = job.stage.task.vlm.get_training_examples(job.run.setup(job.stage))
    return Step(job, examples, indices, weights, samples, candidates, metrics, grads)


def move(params, scale, generator):
    return {name: x + scale * torch.randn(x.shape, generator=generator) for name, x in params.items()}


def set_adapter(trainer, weights):
    """Returns TRL's parameters, in the order of `weights`."""
    params = {
        n.removeprefix("base_model.model."): x for n, x in trainer.model.named_parameters() if is_lora(n)
    }
    with torch.no_grad():
        for name, tensor in weights.items():
            params[name].copy_(tensor)
    return [params[name] for name in weights]


def assert_same_step(metrics, grads, loss, params):
    their_grads = dict(zip(grads, torch.autograd.grad(loss, params), strict=True))
    assert float(metrics["loss"]) == pytest.approx(loss.item(), abs=2e-6, rel=1e-4)
    scale = max(float(grad.abs().max()) for grad in their_grads.values())
    assert scale > 1e-2
    torch.testing.assert_close(grads, their_grads, rtol=1e-4, atol=1e-4 * scale)


def compare_with_trl(model, estimator, kl_weight, mask_truncated, ours, out):
    """Returns TRL's trainer, which has taken the same step."""
    import trl
    from datasets import Dataset
    from transformers import AutoModelForImageTextToText, AutoProcessor

    job, examples, indices, weights = ours[:4]
    tokens = [list(map(int, sample["logged"]["ids"].split())) for sample in ours.samples]
    masks = None
    if ours.candidates is not None:
        masks = [
            [[token for token in allowed if token >= 0] for allowed in text[: len(text_tokens)]]
            for text, text_tokens in zip(ours.candidates.flatten(0, 1).tolist(), tokens, strict=True)
        ]
    kind = "RLOO" if estimator == "rloo" else "GRPO"
    config = getattr(trl, f"{kind}Config")(
        out, use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False, beta=kl_weight,
        per_device_train_batch_size=PROMPTS * SAMPLES, num_generations=SAMPLES, max_completion_length=LENGTH,
        temperature=0.8, reward_weights=[1.0, 0.5], mask_truncated_completions=mask_truncated,
        num_iterations=len(weights), **TRL[estimator],
    )  # fmt: skip
    rows = [
        {
            "prompt": [{"role": "user", "content": examples[index].get_question()}],
            "image": examples.split.images.open(examples.find_entry(index), 1),
        }
        for index in indices
    ]
    # With a processor that pads on the right, TRL gives Qwen's shorter prompts the wrong positions.
    layers = sorted({name.partition(".lora_")[0] for name in weights[0]})
    trainer = getattr(trl, f"{kind}Trainer")(
        AutoModelForImageTextToText.from_pretrained(model), [rewards.token_sum, rewards.sometimes], config,
        Dataset.from_list(rows), processing_class=AutoProcessor.from_pretrained(model, padding_side="left"),
        peft_config=job.stage.lora.peft_config(layers),
    )  # fmt: skip
    set_adapter(trainer, weights[0])
    trainer._generate_single_turn = lambda *_, **__: tokens if kind == "RLOO" else (tokens, None, masks)
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    inputs = trainer._generate_and_score_completions([copy.deepcopy(r) for r in rows for _ in range(SAMPLES)])
    params = set_adapter(trainer, {name: weights[-1][name] for name in ours.grads})
    assert_same_step(ours.metrics, ours.grads, trainer._compute_loss(trainer.model, inputs), params)
    return trainer


@pytest.mark.parametrize(
    ("family", "estimator", "kl_weight", "mask_truncated"),
    [
        ("llava", "rloo", 0.0, False),
        *(("qwen2_5_vl", estimator, 0.3, estimator != "grpo") for estimator in TRL if estimator != "gspo"),
        ("qwen3_vl", "dapo", 0.3, False),  # It has no packing.
        *(
            pytest.param("llava", estimator, 0.0, False, marks=pytest.mark.long)
            for estimator in ("grpo", "dr_grpo", "dapo")
        ),
        pytest.param("idefics3", "grpo", 0.3, True, marks=pytest.mark.long),
    ],
)
def test_the_loss_and_the_gradient_are_trls(family, estimator, kl_weight, mask_truncated, folder, tmp_path):
    settings = (folder(family), estimator, kl_weight, mask_truncated)
    ours = our_step(*settings, tmp_path / "run")
    metrics, samples = ours.metrics, ours.samples
    assert 0 < metrics["unfinished"].value() < 1
    assert 0 < sum(sample["reward"] is None for sample in samples) < len(samples) / 2
    assert metrics["sampler_gap"].count > 0 and metrics["sampler_gap"].value() < 1e-5

    trainer = compare_with_trl(*settings, ours, tmp_path / "trl")
    for name in ("token_sum", "sometimes"):
        values = [math.nan if x["rewards"][name] is None else x["rewards"][name] for x in samples]
        assert values == pytest.approx(list(trainer._logs["rewards"][name]), nan_ok=True)
    logged = trainer._metrics["train"]
    assert float(metrics["reward/sometimes"].value()) == pytest.approx(logged["rewards/sometimes/mean"][0])
    if not mask_truncated:
        assert float(metrics["entropy"].value()) == pytest.approx(logged["entropy"][0], rel=1e-5)


@pytest.mark.parametrize(
    ("family", "estimator", "kl_weight", "mask_truncated", "sampling"),
    [
        ("qwen2_5_vl", "grpo", 0.3, False, {"top_k": 100, "top_p": 0.9}),
        ("qwen2_5_vl", "gspo", 0.3, True, {}),
        ("qwen2_5_vl", "dapo", 0.0, False, {}),
        ("qwen2_5_vl", "rloo", 0.3, False, {}),
        pytest.param("qwen2_5_vl", "dr_grpo", 0.3, True, {}, marks=pytest.mark.long),
        pytest.param("qwen3_vl", "gspo", 0.0, False, {"top_k": 100}, marks=pytest.mark.long),
    ],
)
def test_a_second_update_is_clipped_as_by_trl(
    family, estimator, kl_weight, mask_truncated, sampling, folder, tmp_path, monkeypatch
):
    """As with long texts, each prompt is differentiated by itself."""
    monkeypatch.setattr("purestep.tasks.common.reward_training._TOKENS_IN_A_PIECE", 1)
    settings = (folder(family), estimator, kl_weight, mask_truncated)
    ours = our_step(*settings, tmp_path / "run", updates=2, **sampling)
    clipped = float(ours.metrics["clipped"].value())
    assert 0.05 < clipped < 0.95
    trainer = compare_with_trl(*settings, ours, tmp_path / "trl")
    assert clipped == pytest.approx(trainer._metrics["train"]["clip_ratio/region_mean"][0])


def pair_rows(family):
    """With images, several turns, and answers of different lengths."""
    rows = []
    for index, (chosen, rejected) in enumerate([("a red circle", "no"), ("two", "a small blue square")] * 2):
        prompt = [conversations.turn("user", f"What is number {index}?")]
        if index == 1:
            prompt += [conversations.turn("assistant", "a cross"), conversations.turn("user", "Sure?")]
        row = {"prompt": prompt, "chosen": [conversations.turn("assistant", chosen)]}
        row["rejected"] = [conversations.turn("assistant", rejected)]
        if family == "gpt2":
            row = {"prompt": f"Number {index} is", "chosen": f" {chosen}", "rejected": f" {rejected}"}
        if family in tiny_vlms.VISION_FAMILIES:
            row["images"] = [conversations.noise(index)]
        rows.append(row)
    return rows


@pytest.mark.parametrize(
    ("family", "loss"),
    [
        ("idefics3", "sigmoid"),
        ("llama", "ipo"),
        ("gpt2", "sigmoid"),
        pytest.param("qwen3_vl", "ipo", marks=pytest.mark.long),
    ],
)
def test_dpo_is_trls_on_the_same_rows(family, loss, tmp_path):
    import trl
    from datasets import Dataset

    model, rows = tiny_vlms.shared(family), pair_rows(family)
    data = conversations.write_rows(tmp_path / "data", [row | {"split": "train"} for row in rows])
    flags = bind(
        f"Pretrained.name='{model}'", "BATCH_SIZE=4", "STEPS=2", "THREADS=1", "Lora.rank=2",
        "Stage.train_on=['train', 'val']", f"VlmPreferences.loss='{loss}'", "VlmPreferences.beta=0.3",
        "Stage.optimizer=@sgd()", f"sgd.learning_rate={RATE}", "sgd.momentum=0.0", "Stage.schedule=None",
    )  # fmt: skip
    job, state = first_job(["--gin_file=experiments/dpo.gin", f"--data={data}", *flags], tmp_path / "run")
    layers = sorted({name.partition(".lora_")[0] for name in state.params})
    config = job.model.config
    trainer = trl.DPOTrainer(
        find_model_class(config).from_pretrained(model),
        args=trl.DPOConfig(
            tmp_path / "trl", use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False,
            loss_type=[loss], beta=0.3, max_length=None,
        ),
        train_dataset=Dataset.from_list(rows),
        processing_class=find_processor_class(config).from_pretrained(model),
        peft_config=job.stage.lora.peft_config(layers),
    )  # fmt: skip
    trainer.model.train()
    inputs = trainer.data_collator(list(trainer.train_dataset))

    generator = torch.Generator().manual_seed(0)
    for step in range(2):  # The second takes the reference's results from the state.
        weights = move(state.extras["reference"]["params"], 0.02, generator)
        state, metrics = job.training.train_step(state.replace(params=weights), sharded_batch(job, step))
        grads = {name: (weights[name] - x) / RATE for name, x in state.params.items()}
        params = set_adapter(trainer, {name: weights[name] for name in grads})
        assert_same_step(metrics, grads, trainer._compute_loss(trainer.model, dict(inputs), False), params)
        margin = trainer._metrics["train"]["rewards/margins"][-1]
        assert float(metrics["margin"].value()) == pytest.approx(margin, abs=1e-5)
