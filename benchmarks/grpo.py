"""A GRPO step of SmolVLM with LoRA, by purestep's command and by TRL's trainer, with the same settings.

No sample may end before the limit on its tokens, so that both sides do the same work.
"""

import json
import statistics
import time
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

import peft
import torch
import torch._dynamo  # torch.func would import it later, and imports don't count as memory.
import transformers
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import purestep.driver.train  # noqa: F401 (likewise)
from benchmarks.measure import memory_mb
from benchmarks.workloads import Workload
from purestep.driver.recording.recorder import StageRecorder
from purestep.main import main
from purestep.models.pretrained.answering import sample_answers
from tests import tiny_vlms
from tests.commands import bind, log_lines

IMAGES, SAMPLES, RANK, RATE = 2, 5, 16, 1e-6
STEPS = 4  # The first is not timed.
PROMPT = "Describe this image."
TRL_SETTINGS = {
    "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "save_strategy": "no",
    "max_steps": STEPS, "logging_steps": STEPS, "learning_rate": RATE, "disable_tqdm": True,
}  # fmt: skip


def variety(completions: list[list[dict[str, str]]], **kwargs: object) -> list[float]:
    return [len(set(completion[0]["content"])) for completion in completions]


def model_name(quick: bool) -> str:
    return str(tiny_vlms.shared("idefics3")) if quick else "HuggingFaceTB/SmolVLM-256M-Instruct"


def load_for_trl(quick: bool, **processor_options: str) -> tuple[Any, Any]:
    """Returns the model in float32, and its processor, which makes one tile of an image."""
    name = model_name(quick)
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    return model, AutoProcessor.from_pretrained(name, do_image_splitting=False, **processor_options)


class Clock(transformers.TrainerCallback):
    """Notes when each step ends."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *arguments: object, **keywords: object) -> None:
        self.ends.append(time.perf_counter())

    def median_step(self) -> float:
        return statistics.median(later - earlier for earlier, later in pairwise(self.ends))


def time_command(flags: list[str]) -> dict[str, float]:
    """Trains with purestep's command, and returns a step's seconds and the peak memory."""
    imports, clock, log_step = memory_mb("VmRSS"), Clock(), StageRecorder._log_step

    def log_and_clock(*arguments: Any) -> Any:
        values = log_step(*arguments)
        clock.on_step_end()
        return values

    with mock.patch.object(StageRecorder, "_log_step", log_and_clock):
        assert main(flags) == 0
    return {"seconds": clock.median_step(), "memory": memory_mb("VmHWM") - imports}


def lora_config() -> peft.LoraConfig:
    return peft.LoraConfig(r=RANK, lora_alpha=32, target_modules=r"model\.text_model\..*_proj")


def _size_mb(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6


def _sample_without_stops(model: Any, paths: Any, prompts: Any, stops: list[int], *rest: Any) -> Any:
    return sample_answers(model, paths, prompts, [-1], *rest)


def with_purestep(
    work: Workload, data: Path, scratch: Path, quick: bool, tokens: int, cached: bool
) -> dict[str, float]:
    run = scratch / "run"
    settings = [
        "import benchmarks.grpo", "Experiment.stages=[@rl/Stage()]", "rl/Stage.start_from=None",
        f"STEPS={STEPS}", f"BATCH_SIZE={IMAGES}", "CHECKPOINT_EVERY=1.0",
        f"Data.max_images=({STEPS * IMAGES}, 0, 0)",
        f"Pretrained.name='{model_name(quick)}'", f"Vlm.prompt='{PROMPT}'", f"Vlm.max_new_tokens={tokens}",
        f"Vlm.cache_features={cached}", f"Lora.rank={RANK}", f"rl/adamw.learning_rate={RATE}",
        f"VlmPolicyGradient.samples={SAMPLES}", "VlmPolicyGradient.temperature=1.0",
        "VlmPolicyGradient.estimator='grpo'", "VlmPolicyGradient.rewards=[@variety]",
    ]  # fmt: skip
    flags = ["--gin_file=experiments/vlm_photos.gin", f"--data={data}/captions.jsonl", f"--workdir={run}"]
    with mock.patch("purestep.tasks.generative.vlm_policy_gradient.sample_answers", _sample_without_stops):
        measured = time_command([*flags, *bind(*settings)])
    return measured | {
        "tokens": statistics.fmean(line["tokens"] for line in log_lines(run)),
        "checkpoint": _size_mb(run / f"checkpoints/rl/{STEPS}"),
        "frozen": _size_mb(run / "frozen_weights"),
    }


def with_trl(work: Workload, data: Path, scratch: Path, quick: bool, tokens: int) -> dict[str, float]:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    imports, clock = memory_mb("VmRSS"), Clock()
    rows = [json.loads(line) for line in (data / "captions.jsonl").read_text().splitlines()[: STEPS * IMAGES]]
    prompt = [{"role": "user", "content": PROMPT}]
    dataset = Dataset.from_list(
        [{"prompt": prompt, "image": Image.open(data / "images" / x["image"])} for x in rows]
    )

    config = GRPOConfig(
        str(scratch), **TRL_SETTINGS,
        per_device_train_batch_size=IMAGES * SAMPLES,
        num_generations=SAMPLES, max_completion_length=tokens, loss_type="grpo",
        generation_kwargs={"min_new_tokens": tokens},
    )  # fmt: skip
    model, processor = load_for_trl(quick, padding_side="left")
    trainer = GRPOTrainer(
        model, variety, config, dataset, processing_class=processor, callbacks=[clock],
        peft_config=lora_config(),
    )  # fmt: skip
    trainer.train()
    return {
        "seconds": clock.median_step(),
        "memory": memory_mb("VmHWM") - imports,
        "tokens": trainer.state.log_history[0]["completions/mean_length"],
    }
