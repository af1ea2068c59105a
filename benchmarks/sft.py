"""A cross-entropy step of SmolVLM with LoRA on conversations, by purestep's command and by TRL's trainer."""

import json
from pathlib import Path

from PIL import Image

from benchmarks.grpo import (
    RANK,
    RATE,
    STEPS,
    TRL_SETTINGS,
    Clock,
    load_for_trl,
    lora_config,
    model_name,
    time_command,
)
from benchmarks.measure import memory_mb
from benchmarks.workloads import Workload
from tests.commands import bind

CONVERSATIONS = 4
QUESTIONS = ("Describe this image.", "What else do you see?")


def _make_rows(data: Path) -> list[dict]:
    """Returns rows with a system turn, an image and two exchanges, whose answers are the image's captions."""
    rows = []
    for line in (data / "captions.jsonl").read_text().splitlines()[: STEPS * CONVERSATIONS]:
        stored, messages = json.loads(line), [{"role": "system", "content": "Answer briefly."}]
        for question, answer in zip(QUESTIONS, stored["captions"], strict=False):
            messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        rows.append({"messages": messages, "images": [str(data / "images" / stored["image"])]})
    return rows


def with_purestep(work: Workload, data: Path, scratch: Path, quick: bool, cached: bool) -> dict[str, float]:
    rows = [row | {"split": "train"} for row in _make_rows(data)]
    rows.append(rows[0] | {"split": "val", "images": []})
    (scratch / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    settings = bind(
        f"STEPS={STEPS}", f"BATCH_SIZE={CONVERSATIONS}", "SHARDS=1", "CHECKPOINT_EVERY=1.0",
        f"Data.max_images=({len(rows)}, 0, 0)", f"Pretrained.name='{model_name(quick)}'",
        "Vlm.image_options={'do_image_splitting': False}", f"Vlm.cache_features={cached}",
        f"Lora.rank={RANK}", f"adamw.learning_rate={RATE}",
    )  # fmt: skip
    flags = ["--gin_file=experiments/chat.gin", f"--data={scratch}/rows.jsonl", f"--workdir={scratch}/run"]
    return time_command([*flags, *settings])


def with_trl(work: Workload, data: Path, scratch: Path, quick: bool) -> dict[str, float]:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    imports, clock = memory_mb("VmRSS"), Clock()
    rows = [row | {"images": list(map(Image.open, row["images"]))} for row in _make_rows(data)]
    config = SFTConfig(
        str(scratch), **TRL_SETTINGS,
        per_device_train_batch_size=CONVERSATIONS, max_length=None,
    )  # fmt: skip
    model, processor = load_for_trl(quick)
    trainer = SFTTrainer(
        model, config, train_dataset=Dataset.from_list(rows), processing_class=processor, callbacks=[clock],
        peft_config=lora_config(),
    )  # fmt: skip
    trainer.train()
    return {
        "seconds": clock.median_step(),
        "memory": memory_mb("VmHWM") - imports,
        "tokens": trainer.state.log_history[0]["num_tokens"] / len(rows),
    }
