"""Decoding a pretrained model beside a GPU: few operators, few waits, and one graph for all its tokens."""

from dataclasses import replace

import pytest
import torch

import purestep as ps
from purestep.core.functional import autocast
from purestep.core.graphs import graphed
from purestep.core.graphs.loops import LoopGraphs
from purestep.models.pretrained import host_overhead
from purestep.models.pretrained.answering import encode_images, sample_answers
from purestep.models.pretrained.fast_paths import FastPaths
from purestep.models.pretrained.logits import pick_log_probs
from purestep.models.pretrained.lora_layers import speed_up_lora_
from purestep.models.pretrained.merged_weights import use_merged_weights
from purestep.models.pretrained.model_specs import find_processor_class
from purestep.models.sampling import Sampling
from purestep.tasks.generative.fast_path_probe import probe_model
from scripts.gpu_checks import decoding
from tests import conversations, tiny_vlms
from tests.commands import bind
from tests.fake_gpu import pretend_gpu
from tests.models.test_pretrained import ALL, load_pair
from tests.support import cli


def test_at_qwens_depth_a_token_takes_under_2000_operators_and_with_a_graph_a_few_dozen(gpu):
    model = decoding.build_deep_qwen(8)

    def count(tokens, graphs=None):
        with gpu.counting() as counts:
            decoding.decode(model, tokens, graphs)
        return counts

    token = count(3).kernels - count(2).kernels
    assert 36 * 18 < token.total() < 2000
    assert token["_to_copy"] < 10

    short, long = (count(tokens, LoopGraphs("Decoding", True)) for tokens in (2, 5))
    assert (short.replays, long.replays, len(gpu.graphs)) == (1, 4, 2)
    assert (long.operators - short.operators) / 3 < 50


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gpt2"])
@pytest.mark.parametrize(
    "options", [{}, {"use_dora": True}, {"use_rslora": True}, {"lora_bias": True}], ids=str
)
def test_an_adapter_decodes_as_peft_computes_it(family, options):
    from peft import LoraConfig, inject_adapter_in_model

    pair = load_pair(tiny_vlms.shared(family), ALL)
    targets = ["c_attn", "c_fc"] if family == "gpt2" else ["q_proj", "v_proj", "o_proj", "down_proj"]
    config = LoraConfig(r=2, lora_alpha=6, target_modules=targets, fan_in_fan_out=family == "gpt2", **options)
    inject_adapter_in_model(config, pair.ours).eval()
    for name, param in pair.ours.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(param, std=0.3)
    tokens = torch.randint(50, 300, (2, 5))
    with torch.no_grad():
        expected = pair.ours(input_ids=tokens).logits
        with host_overhead.use_fewer_kernels(pair.ours, fuses_norms=True):
            torch.testing.assert_close(pair.ours(input_ids=tokens).logits, expected, atol=1e-4, rtol=1e-4)
            with use_merged_weights(pair.ours.modules(), rows=2):
                torch.testing.assert_close(pair.ours(input_ids=tokens).logits, expected, atol=1e-4, rtol=1e-4)
        speed_up_lora_(pair.ours)
        torch.testing.assert_close(pair.ours(input_ids=tokens).logits, expected, atol=1e-4, rtol=1e-4)
        assert not torch.allclose(pair.theirs(input_ids=tokens).logits, expected, atol=0.01)
    assert not any("forward" in vars(module) for module in pair.ours.modules())


def test_the_probe_keeps_only_norms_that_compute_what_llamas_does(monkeypatch):
    def probe():
        pair = load_pair(tiny_vlms.shared("llama"), FastPaths())
        return probe_model(pair.ours, pair.chat, torch.device("cpu"))

    assert probe().fused_norms
    monkeypatch.setattr(
        host_overhead, "_apply_fused_norm", lambda layer, x: 1.01 * type(layer).forward(layer, x)
    )
    assert probe().packing and not probe().fused_norms


def test_the_waits_for_an_image_do_not_grow_with_the_towers_depth(gpu):
    pair = load_pair(tiny_vlms.shared("qwen2_5_vl"), FastPaths())
    paths = probe_model(pair.ours, pair.chat, torch.device("cuda"))
    assert paths.window_lengths_once

    def count_waits(paths, repeats):
        pair = load_pair(tiny_vlms.shared("qwen2_5_vl"), paths)
        tower = pair.ours.cuda().model.visual
        tower.blocks = torch.nn.ModuleList([*tower.blocks] * repeats)
        prompts = pair.prompts()[:1]
        with gpu.counting() as counts:
            encode_images(pair.ours, paths, prompts)
        return len(counts.waits)

    assert count_waits(paths, 16) == count_waits(paths, 1) < 15
    assert count_waits(ALL, 16) > 96


def test_a_tower_that_needs_its_lengths_on_the_device_keeps_them_there(gpu):
    pair = load_pair(tiny_vlms.shared("qwen2_5_vl"), FastPaths())
    attention = pair.ours.model.visual.blocks[0].attn
    attention.register_forward_hook(
        lambda _, args, kwargs, y: y + 0 * kwargs["cu_seqlens"][:1], with_kwargs=True
    )
    paths = probe_model(pair.ours, pair.chat, torch.device("cuda"))
    assert paths.packing and not paths.window_lengths_once
    gpu.faults.clear()  # The probe has tried it.


def test_a_model_that_makes_the_host_wait_is_told_once_and_decodes_eagerly(gpu, monkeypatch):
    warnings, pair = [], load_pair(tiny_vlms.shared("llama"))
    monkeypatch.setattr(graphed.log, "warning", warnings.append)
    pair.ours.cuda().model.norm.register_forward_hook(lambda layer, args, y: y if y.any() else None)
    noise, graphs = torch.rand(3, 2, 5).cuda(), LoopGraphs("Decoding", True)
    results = [
        sample_answers(pair.ours, ALL, pair.prompts(), [1], noise, graphs=x).tokens
        for x in (None, graphs, graphs)
    ]
    assert results[0].tolist() == results[1].tolist() == results[2].tolist()
    (warning,) = warnings
    assert warning.startswith(
        f"Decoding runs without CUDA graphs, because it makes the host wait for the GPU at {__file__}"
    )


def test_without_pefts_casts_the_gradient_keeps_its_bits(gpu):
    results = []
    for skips in (False, True):
        pair = load_pair(tiny_vlms.shared("llama"))
        with ps.seeded(ps.key(0)):
            ps.Lora(rank=2).add_to(pair.ours.bfloat16())
        model = pair.ours.cuda()
        if skips:
            speed_up_lora_(model)
        with gpu.counting() as counts, autocast(model.device, "bf16"):
            loss = model(input_ids=torch.arange(50, 60)[None].cuda()).logits.float().square().sum()
        grads = torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad])
        assert model(input_ids=torch.arange(50, 60)[None].cuda()).logits.isfinite().all()  # without autocast
        results.append((ps.tree_digest(grads), counts.kernels["_to_copy"]))
    assert results[0][0] == results[1][0]
    assert results[0][1] - results[1][1] == 2 * 7 * 2  # there and back, for each projection of two layers


def test_the_entropy_is_not_rounded_by_autocast():
    logits = torch.randn(3, 5000)
    with torch.autocast("cpu", torch.bfloat16):
        _, entropy = pick_log_probs(
            logits, torch.zeros(3, dtype=torch.int64), None, Sampling(), with_entropy=True
        )
    torch.testing.assert_close(entropy, torch.distributions.Categorical(logits=logits).entropy())


@pytest.mark.long
@pytest.mark.parametrize("family", [*tiny_vlms.VISION_FAMILIES, *tiny_vlms.TEXT_FAMILIES])
def test_each_family_trains_and_decodes_on_a_gpu_with_the_fast_paths_of_a_cpu(family, tmp_path):
    from transformers import AutoConfig

    folder = tiny_vlms.shared(family)
    processor = find_processor_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder)
    images = hasattr(processor, "image_processor")
    rows = (
        conversations.chat_rows(2 * images) if processor.chat_template else conversations.plain_rows(images)
    )
    data = conversations.write_rows(tmp_path / "data", [row | {"split": "val"} for row in rows])
    flags = [
        "--gin_file=experiments/chat.gin", f"--data={data}",
        *bind(f"Pretrained.name='{folder}'", "STEPS=1", f"BATCH_SIZE={len(rows)}", "SHARDS=1", "WORKERS=0"),
        *bind("Stage.train_on=['train', 'val']", "Stage.select_on_trained=True", "Vlm.max_new_tokens=4"),
        *bind("Lora.rank=2", "Stage.cuda_graphs=True"),
    ]  # fmt: skip
    paths, answers = {}, {}
    for device in ("cpu", "cuda"):
        with pretend_gpu():
            cli(*flags, f"--workdir={tmp_path / device}", f"--device={device}")
        paths[device] = FastPaths.from_json((tmp_path / device / "assets/fast_paths.json").read_bytes())
        (answers[device],) = (
            file.read_text() for file in (tmp_path / device).glob("predictions/*_0_val.json")
        )
    assert replace(paths["cuda"], window_lengths_once=False) == replace(paths["cpu"], joined_layers=False)
    assert answers["cuda"] == answers["cpu"]
