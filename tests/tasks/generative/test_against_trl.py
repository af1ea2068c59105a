"""A step's loss and gradient, against TRL's trainers on the same samples and the same reward functions."""

import copy
import math
from functools import cache

import pytest
import torch

from purestep.core.adapters import is_lora
from tests import tiny_vlms
from tests.commands import bind
from tests.support import first_job, sharded_batch
from tests.tasks.generative import rewards

LENGTH, SAMPLES, PROMPTS, RATE = 7, 3, 4, 1.0
TRL = {
    "grpo": {"loss_type": "grpo"},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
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


def our_step(model, estimator, kl_weight, mask_truncated, workdir):
    """In two shards, from an adapter that has moved away from the reference."""
    flags = bind(
        "import tests.tasks.generative.rewards", "Experiment.stages=[@rl/Stage()]",
        "rl/Stage.start_from=None", "Vlm.model=@Pretrained()", f"Pretrained.name='{model}'",
        "Vlm.kind='questions'", "Data.scenes=(4, 0, 0)",
        f"BATCH_SIZE={PROMPTS}", "SHARDS=2", "THREADS=1", f"Vlm.max_new_tokens={LENGTH}", "Lora.rank=2",
        "Stage.optimizer=@sgd()", f"sgd.learning_rate={RATE}", "sgd.momentum=0.0", "Stage.schedule=None",
        *(f"VlmPolicyGradient.{name}={value!r}" for name, value in {
            "estimator": estimator, "kl_weight": kl_weight, "mask_truncated": mask_truncated,
            "samples": SAMPLES, "temperature": 0.8, "reward_weights": [1.0, 0.5],
        }.items()),
        "VlmPolicyGradient.rewards=[@token_sum, @sometimes]",
    )  # fmt: skip
    job, state = first_job(["--gin_file=experiments/vlm.gin", *flags], workdir)
    generator = torch.Generator().manual_seed(0)
    moved = {name: x + 0.02 * torch.randn(x.shape, generator=generator) for name, x in state.params.items()}
    batch = sharded_batch(job, 0)
    after, metrics = job.training.train_step(state.replace(params=moved), batch)
    grads = {name: (moved[name] - x) / RATE for name, x in after.params.items()}
    indices = [index for shard in batch.shards for index in shard["example"].tolist()]
    return (
        job,
        job.stage.task.vlm.get_training_examples(job.run.setup(job.stage)),
        indices,
        moved,
        metrics,
        grads,
    )


def their_step(model, estimator, kl_weight, mask_truncated, job, examples, indices, moved, tokens, out):
    import trl
    from datasets import Dataset
    from transformers import AutoModelForImageTextToText, AutoProcessor

    kind = "RLOO" if estimator == "rloo" else "GRPO"
    config = getattr(trl, f"{kind}Config")(
        out, use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False, beta=kl_weight,
        per_device_train_batch_size=PROMPTS * SAMPLES, num_generations=SAMPLES, max_completion_length=LENGTH,
        temperature=0.8, reward_weights=[1.0, 0.5], mask_truncated_completions=mask_truncated,
        **TRL[estimator],
    )  # fmt: skip
    rows = [
        {
            "prompt": [{"role": "user", "content": examples[index].get_question()}],
            "image": examples.split.images.open(examples.find_entry(index), 1),
        }
        for index in indices
    ]
    # With a processor that pads on the right, TRL gives Qwen's shorter prompts the wrong positions.
    layers = sorted({name.partition(".lora_")[0] for name in moved})
    trainer = getattr(trl, f"{kind}Trainer")(
        AutoModelForImageTextToText.from_pretrained(model), [rewards.token_sum, rewards.sometimes], config,
        Dataset.from_list(rows), processing_class=AutoProcessor.from_pretrained(model, padding_side="left"),
        peft_config=job.stage.lora.peft_config(layers),
    )  # fmt: skip
    params = {
        n.removeprefix("base_model.model."): x for n, x in trainer.model.named_parameters() if is_lora(n)
    }
    with torch.no_grad():
        for name, tensor in moved.items():
            params[name].copy_(tensor)
    trainer._generate_single_turn = lambda *_, **__: tokens if kind == "RLOO" else (tokens, None, None)
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    inputs = trainer._generate_and_score_completions([copy.deepcopy(r) for r in rows for _ in range(SAMPLES)])
    loss = trainer._compute_loss(trainer.model, inputs)
    grads = torch.autograd.grad(loss, [params[name] for name in moved])
    return loss.item(), dict(zip(moved, grads, strict=True)), trainer


@pytest.mark.parametrize(
    ("family", "estimator", "kl_weight", "mask_truncated"),
    [
        ("llava", "rloo", 0.0, False),
        *(("qwen2_5_vl", estimator, 0.3, estimator != "grpo") for estimator in TRL),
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
    *ours, metrics, grads = our_step(*settings, tmp_path / "run")
    samples = [sample for group in metrics["samples"] for sample in group["completions"]]
    assert 0 < metrics["unfinished"].value() < 1
    assert 0 < sum(sample["reward"] is None for sample in samples) < len(samples) / 2
    tokens = [list(map(int, sample["logged"]["ids"].split())) for sample in samples]

    loss, their_grads, trainer = their_step(*settings, *ours, tokens, tmp_path / "trl")
    assert float(metrics["loss"]) == pytest.approx(loss, abs=2e-6, rel=1e-4)
    scale = max(float(grad.abs().max()) for grad in their_grads.values())
    assert scale > 1e-2
    torch.testing.assert_close(grads, their_grads, rtol=1e-4, atol=1e-4 * scale)
    for name in ("token_sum", "sometimes"):
        values = [math.nan if x["rewards"][name] is None else x["rewards"][name] for x in samples]
        assert values == pytest.approx(list(trainer._logs["rewards"][name]), nan_ok=True)
    logged = trainer._metrics["train"]
    assert float(metrics["reward/sometimes"].value()) == pytest.approx(logged["rewards/sometimes/mean"][0])
    if not mask_truncated:
        assert float(metrics["entropy"].value()) == pytest.approx(logged["entropy"][0], rel=1e-5)
