"""Holds a tiny model of one family to the laws, through `chat.gin`, against transformers and peft."""

import json

import pytest
import torch

import purestep
from purestep.models.pretrained.fast_paths import FastPaths
from purestep.models.pretrained.model_specs import find_model_class, find_processor_class, hide_progress_bars
from purestep.testing import assert_pure
from tests import conversations
from tests.commands import bind, log_lines
from tests.support import cli

NEW_TOKENS = 4


def check_family(model_folder, folder):
    """Raises if a law is broken, and returns the names of the fast paths that the run took."""
    from peft import PeftModel
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(model_folder)
    processor = find_processor_class(config).from_pretrained(model_folder)
    images = hasattr(processor, "image_processor")
    rows = (
        conversations.chat_rows(2 * images) if processor.chat_template else conversations.plain_rows(images)
    )
    data = conversations.write_rows(folder / "data", rows)
    settings = bind(
        f"Pretrained.name='{model_folder}'", "STEPS=2", f"BATCH_SIZE={len(rows)}", "SHARDS=2", "THREADS=1",
        "LOG_EVERY=1", "CHECKPOINT_EVERY=1", "Lora.rank=2", "adamw.learning_rate=0.01", "Stage.schedule=None",
        f"Vlm.max_new_tokens={NEW_TOKENS}", "Stage.train_on=['train', 'val']",
    )  # fmt: skip
    data.write_text(data.read_text().replace('{"images"', '{"split": "val", "images"'))
    run, export = folder / "run", folder / "export"
    cli("--gin_file=experiments/chat.gin", f"--data={data}", f"--workdir={run}", *settings, "--stop_after=1")
    cli("export", run, export)
    cli(f"--workdir={run}")
    assert cli("replay", run, "--all", "--json").json["identical"]
    assert_pure(*purestep.past_step(run, 2))

    with hide_progress_bars():
        base = find_model_class(config).from_pretrained(model_folder)
    theirs = PeftModel.from_pretrained(base, export, is_trainable=True, strict_adapter_check="error")
    assert any(param.any() for name, param in theirs.named_parameters() if "lora_B" in name)
    ends = json.loads(
        (export / "README.md").read_text().partition("eos_token_id=")[2].partition("]")[0] + "]"
    )
    totals, counts = zip(
        *(conversations.summed_loss(theirs, processor, row, ends) for row in rows), strict=True
    )
    loss = sum(totals) / sum(counts)
    loss.backward()
    norm = torch.stack([x.grad.norm() for x in theirs.parameters() if x.grad is not None]).norm()
    second_step = log_lines(run)[-1]
    assert second_step["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert second_step["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)

    answers = [record["answer"] for record in purestep.load(export).predict(data)]
    paths = FastPaths.from_json((run / "assets/fast_paths.json").read_bytes())
    assert answers == [_generate(theirs.eval(), processor, row, ends, paths.key_value_cache) for row in rows]
    return paths.names()


def _generate(model, processor, row, ends, by_generate):
    """Where the probe finds that `generate` differs from `forward`, the latter is the reference."""
    if "messages" in row:
        inputs = conversations.apply_template(processor, row["messages"][:-1], row["images"], ask=True)
    else:
        inputs = conversations.plain_prompt(processor, row)
    inputs.pop("labels", None)
    if by_generate:
        output = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=ends)
    else:
        output = inputs["input_ids"]
        for _ in range(NEW_TOKENS):
            longer = inputs | {"input_ids": output, "attention_mask": torch.ones_like(output)}
            output = torch.cat([output, model(**longer, use_cache=False).logits[:, -1:].argmax(-1)], 1)
            if int(output[0, -1]) in ends:
                break
    tokens = output[0, 1:] if model.config.is_encoder_decoder else output[0, inputs["input_ids"].shape[1] :]
    tokenizer = getattr(processor, "tokenizer", processor)
    controls = list(tokenizer.added_tokens_decoder)
    for_answers = [
        index
        for index in controls
        if tokenizer.convert_ids_to_tokens(index).startswith(("<|box", "<loc", "<seg", "<|python"))
    ]
    return tokenizer.decode([x for x in tokens.tolist() if x not in controls or x in for_answers]).strip()
