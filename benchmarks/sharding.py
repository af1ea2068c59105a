"""A Llama of about 100M parameters on several processes: purestep, and plain loops on FSDP2 and on DDP."""

import json
import os
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

import purestep as ps
from benchmarks.measure import memory_mb
from benchmarks.workloads import Workload
from purestep.core.fsdp.sharded_model import shard_model_
from purestep.core.fsdp.units import find_units
from purestep.driver.launch import launch
from purestep.driver.request import Request
from purestep.driver.train import train
from purestep.models.pretrained.model_specs import train_byte_pairs
from purestep.runtime.process_group import ProcessGroup, join_processes
from purestep.runtime.signals import Signals
from purestep.utils import allocator

_VOCABULARY = 16_000
_TOKENS = 128  # of a shard
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
Step = Callable[[torch.Tensor], object]


def build_llama(quick: bool) -> Any:
    """Returns a model of 97M parameters, or for a `quick` run a tiny one."""
    width, layers = (64, 2) if quick else (768, 12)
    config = transformers.LlamaConfig(
        vocab_size=_VOCABULARY, hidden_size=width, intermediate_size=8 * width // 3 // 16 * 16,
        num_hidden_layers=layers, num_attention_heads=width // 64, tie_word_embeddings=True,
        pad_token_id=0, bos_token_id=None, eos_token_id=1, use_cache=False,
    )  # fmt: skip
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


def write_model_and_data(folder: Path, quick: bool) -> None:
    """Writes the model with a tokenizer as `folder/model`, and conversations as `folder/chats.jsonl`."""
    rng = random.Random(0)
    texts = [" ".join(f"word{rng.randrange(50)}" for _ in range(8)) for _ in range(80)]
    rows = [{"question": text, "answer": text[::-1], "split": "train"} for text in texts[:72]]
    rows += [{"question": text, "answer": text[::-1], "split": "val"} for text in texts[72:]]
    folder.mkdir()
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tokenizer = train_byte_pairs([*texts, *(text[::-1] for text in texts)], 400, ["<pad>", "<end>"])
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder / "model")
    build_llama(quick).save_pretrained(folder / "model")


def peak_memory(work: Workload, data: Path, scratch: Path, fsdp: bool, workdir: str) -> dict[str, float]:
    """Launches `chat.gin` for 3 steps. Returns the largest and the smallest peak of any process."""
    # These are otherwise imported on the way, and would count as the run's memory.
    import clu.metrics  # noqa: F401
    import orbax.checkpoint  # noqa: F401
    import torch.distributed.fsdp  # noqa: F401

    import purestep.tasks.catalogue  # noqa: F401

    _ = transformers.LlamaForCausalLM, transformers.AutoTokenizer
    bindings = [
        f"Pretrained.name='{data / 'model'}'", f"Stage.fsdp={fsdp}", "Stage.lora=None", "STEPS=6",
        "BATCH_SIZE=4", "SHARDS=4", "THREADS=1", "CHECKPOINT_EVERY=2", "EVAL_EVERY=3",
        "VlmCrossEntropy.generate=False",
    ]  # fmt: skip
    request = Request(["experiments/chat.gin"], bindings, data=data / "chats.jsonl", workdir=Path(workdir))
    imports = memory_mb("VmRSS")
    with join_processes("cpu") as group, launch(request, group) as run:
        outcome, _ = train(run, Signals(), stop_after=3)
        peaks = group.gather(memory_mb("VmHWM") - imports)
    digest = int(outcome.stages["xe"]["state_digest"][:12], 16)
    return {"largest": max(peaks), "smallest": min(peaks), "imports": imports, "digest": digest}


def step_times(work: Workload, data: Path, scratch: Path, fsdp: bool, quick: bool) -> dict[str, float]:
    """Times a step of purestep and one of the plain loop in turn, with one shard on each process."""
    torch.set_num_threads(1)
    allocator.keep_freed_memory()  # The driver does that, and it helps both sides.
    with join_processes("cpu") as group:
        steps = {"ours": _make_our_step(group, fsdp, quick), "plain": _make_plain_step(fsdp, quick)}
        generator = torch.Generator().manual_seed(int(os.environ["RANK"]))
        seconds: dict[str, list[float]] = {side: [] for side in steps}
        for _ in range(3 if quick else 13):
            tokens = torch.randint(2, _VOCABULARY, (1, _TOKENS), generator=generator)
            for side, step in steps.items():
                dist.barrier()
                started = time.perf_counter()
                step(tokens)
                dist.barrier()
                seconds[side].append(time.perf_counter() - started)
    return {side: statistics.median(times[len(times) // 4 :]) for side, times in seconds.items()}


def _make_our_step(group: ProcessGroup, fsdp: bool, quick: bool) -> Step:
    model = build_llama(quick)
    if fsdp:
        shard_model_(model, find_units(model, None, ()), group.lockstep, group.device)
    optimizer = ps.chain([ps.clip_by_norm(1.0), ps.adamw(1e-4)])

    def loss_fn(model: Any, tokens: torch.Tensor) -> ps.Mean:
        return ps.Mean(model(tokens, labels=tokens).loss, 1)

    train_step = ps.make_train_step(model, loss_fn, optimizer, shards=group.size, reduce=group.reduce(fsdp))
    state = ps.init_state(model, optimizer)

    def step(tokens: torch.Tensor) -> None:
        nonlocal state
        state, _ = train_step.donating(state, ps.Sharded([tokens]))

    return step


def _make_plain_step(fsdp: bool, quick: bool) -> Step:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = build_llama(quick)
    if fsdp:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step(tokens: torch.Tensor) -> None:
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step
