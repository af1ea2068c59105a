"""Checks and times decoding at the depth of Qwen2.5-VL-3B, with random weights and a LoRA adapter."""

import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import purestep as ps
from purestep.core.functional import autocast
from purestep.core.graphs import graphed
from purestep.core.graphs.capture import record_host_waits
from purestep.core.graphs.loops import LoopGraphs
from purestep.models.pretrained.answering import prepare_model_, sample_answers
from purestep.models.pretrained.fast_paths import FastPaths
from purestep.models.pretrained.lora_layers import speed_up_lora_
from purestep.models.pretrained.prompts import Prompt
from purestep.runtime import environment
from scripts.gpu_checks import Checks
from tests.fake_gpu import is_pretending

PATHS = FastPaths(answer_logits=True, batching=True, key_value_cache=True, packing=True, fused_norms=True)
_LAYERS, _VOCABULARY, _PROMPTS, _ANSWERS = 36, 1000, 2, 8


def build_deep_qwen(head_width: int) -> Any:
    """Returns Qwen2.5-VL on the device, as `vlm_coco.gin` has it, but with 16 heads of this width."""
    from transformers import AutoModelForImageTextToText, Qwen2_5_VLConfig

    section = head_width // 8
    text = {
        "hidden_size": 16 * head_width, "intermediate_size": 32 * head_width, "num_hidden_layers": _LAYERS,
        "num_attention_heads": 16, "num_key_value_heads": 2, "vocab_size": _VOCABULARY, "bos_token_id": None,
        "eos_token_id": 1,
        "rope_parameters": {"rope_type": "default", "mrope_section": [2 * section, section, section]},
    }  # fmt: skip
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
    config = Qwen2_5_VLConfig(text_config=text, vision_config=vision | {"out_hidden_size": 16})
    with ps.seeded(ps.key(0)):
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
        prepare_model_(model, PATHS, pad_token=0)
        ps.Lora(rank=8).add_to(model)
        for name, param in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(param, std=0.02)
    speed_up_lora_(model)
    return model.cuda().eval()


def decode(model: Any, tokens: int, graphs: LoopGraphs | None = None) -> Tensor:
    """Returns the same samples for each call, int64 [prompts, answers, tokens]. None ends early."""
    generator, nothing = torch.Generator().manual_seed(0), torch.zeros(0, dtype=torch.int64, device="cuda")
    texts = [torch.randint(2, _VOCABULARY, (1, 5 + index), generator=generator) for index in range(_PROMPTS)]
    prompts = [Prompt({"input_ids": text.cuda()}, nothing, nothing) for text in texts]
    noise = torch.rand(_PROMPTS, _ANSWERS, tokens, generator=generator).cuda()
    with autocast(noise.device, "bf16"):
        return sample_answers(model, PATHS, prompts, [_VOCABULARY], noise, graphs=graphs).tokens


def check_decoding(folder: Path) -> Checks:
    environment.prepare(threads=1, deterministic=True)
    model, tokens = (build_deep_qwen(8), 9) if is_pretending() else (build_deep_qwen(32), 65)

    def has_same_tokens_with_graphs() -> None:
        results, milliseconds = [], []
        decode(model, 2)  # Libraries set themselves up.
        with mock.patch.object(graphed, "log") as log:
            for is_on in (False, True):
                started = time.perf_counter()
                results.append(decode(model, tokens, LoopGraphs("Decoding", is_on)).tolist())
                milliseconds.append(1000 * (time.perf_counter() - started) / tokens)
        log.warning.assert_not_called()
        assert results[0] == results[1]
        if not is_pretending():  # Other cases run beside it, so this is only a rough figure.
            print("         a token takes {:.1f} ms, and {:.1f} with its graph".format(*milliseconds))

    def seldom_waits() -> None:
        with record_host_waits() as short:
            decode(model, 1)
        with record_host_waits() as long:
            decode(model, tokens)
        assert len(long) - len(short) == tokens // 8, long

    yield "gives the same tokens with a graph", has_same_tokens_with_graphs
    yield "makes the host wait once in 8 tokens", seldom_waits
