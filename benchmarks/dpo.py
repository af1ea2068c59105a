"""A DPO step of SmolVLM with LoRA, by purestep's command and by TRL's trainer, with the same settings.

Each pair is new to both, so both also run the reference.
"""

import json
import statistics
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.grpo import (
    PROMPT,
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
from benchmarks.workloads import Workload, make_captions
from tests.commands import bind

PAIRS, SENTENCES = 4, 3


def _make_rows(data: Path) -> list[dict[str, Any]]:
    lines = (data / "captions.jsonl").read_text().splitlines()
    images = list(dict.fromkeys(json.loads(line)["image"] for line in lines))[: STEPS * PAIRS]
    texts = [" ".join(captions[:SENTENCES]) for captions in make_captions(2 * len(images))]
    return [
        {
            "image": str(data / "images" / image),
            "prompt": [{"role": "user", "content": PROMPT}],
            "chosen": [{"role": "assistant", "content": texts[2 * index]}],
            "rejected": [{"role": "assistant", "content": texts[2 * index + 1]}],
        }
        for index, image in enumerate(images)
    ]


def with_purestep(work: Workload, data: Path, scratch: Path, quick: bool) -> dict[str, float]:
    file = scratch / "pairs.jsonl"
    file.write_text("\n".join(json.dumps(row | {"split": "train"}) for row in _make_rows(data)))
    settings = [
        f"STEPS={STEPS}", f"BATCH_SIZE={PAIRS}", "SHARDS=1", "CHECKPOINT_EVERY=1.0", "LOG_EVERY=1",
        "Stage.train_on=['train', 'val']", f"Pretrained.name='{model_name(quick)}'", f"Lora.rank={RANK}",
        "Vlm.image_options={'do_image_splitting': False}", f"adamw.learning_rate={RATE}",
    ]  # fmt: skip
    flags = ["--gin_file=experiments/dpo.gin", f"--data={file}", f"--workdir={scratch / 'run'}"]
    return time_command([*flags, *bind(*settings)])


def with_trl(work: Workload, data: Path, scratch: Path, quick: bool) -> dict[str, float]:
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    imports, clock = memory_mb("VmRSS"), Clock()
    rows = _make_rows(data)
    config = DPOConfig(
        str(scratch), **TRL_SETTINGS,
        per_device_train_batch_size=PAIRS, max_length=None,
    )  # fmt: skip
    model, processor = load_for_trl(quick)
    dataset = Dataset.from_list([row | {"image": Image.open(row["image"])} for row in rows])
    DPOTrainer(
        model, args=config, train_dataset=dataset, processing_class=processor, callbacks=[clock],
        peft_config=lora_config(),
    ).train()  # fmt: skip
    answers = [row[side][0]["content"] for row in rows for side in ("chosen", "rejected")]
    return {
        "seconds": clock.median_step(),
        "memory": memory_mb("VmHWM") - imports,
        "tokens": statistics.fmean(len(processor.tokenizer.encode(answer)) for answer in answers),
    }
