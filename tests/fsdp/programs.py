"""Calls of `fit` that the tests make on one process, and on several with and without fsdp.

    torchrun --nproc_per_node=N -m tests.fsdp.programs FOLDER DEVICE MODE/NAME...

MODE is "fsdp" or "replicated". Each leaves its run in FOLDER/MODE/NAME, and in NAME.json beside it what it
has returned or why it was refused. A JSON list of flags in place of MODE/NAME runs that command.
"""

import json
import shutil
import sys
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import purestep as ps
import purestep.main
from purestep.core import gradient_buckets
from purestep.core.fsdp.pieces import get_piece, is_split
from purestep.core.piecewise import add_up_piecewise
from purestep.core.trees import list_tensors
from purestep.driver.job import Job
from purestep.runtime.process_group import ProcessGroup, join_processes
from purestep.utils.errors import UserError

CLIPPED_ADAMW = ps.chain([ps.clip_by_norm(0.05), ps.adamw(1e-2)])


def tokens(count=40):
    return list(torch.randint(1, 101, (count, 7), generator=torch.Generator().manual_seed(count)))


def points(count=40, width=32):
    return list(torch.randn(count, width, generator=torch.Generator().manual_seed(count)))


def llama(dtype=torch.float32):
    """It has tied embeddings, dropout, and a vocabulary that no number of processes divides."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=101, hidden_size=64, intermediate_size=72, num_hidden_layers=2, num_attention_heads=2,
        tie_word_embeddings=True, attention_dropout=0.1, use_cache=False,
    )  # fmt: skip
    return LlamaForCausalLM(config).to(dtype)


def language_loss(model, batch):
    return model(batch, labels=batch).loss


class Block(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.up, self.down = nn.Linear(width, 64), nn.Linear(64, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rare = nn.Linear(32, 32), nn.Linear(32, 32)
        self.layers = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x)
        return x


def mean_square(x):
    return ps.Mean(x.square().sum(), x.numel())


def on_stack(loss_fn, optimizer=CLIPPED_ADAMW, **options):
    return {"model": Stack(), "loss_fn": loss_fn, "optimizer": optimizer, "dataset": points(), **options}


def on_llama(**options):
    defaults = {"model": llama(), "loss_fn": language_loss, "optimizer": CLIPPED_ADAMW, "dataset": tokens()}
    return defaults | options


# These must have the bits of one process.


def language_model(folder):
    """Its validation has fewer chunks than 4 processes, and its 12 shards are no power of two."""
    return on_llama(
        validation=tokens(7), eval_batch_size=3, average=ps.Ema(0.5), layer_statistics=True, shards=12,
        batch_size=12,
    )  # fmt: skip


def lora_in_bf16(folder):
    return on_llama(
        model=llama(torch.bfloat16), lora=ps.Lora(rank=4), precision="bf16", recompute=["model.layers.*"]
    )


def recomputed_by_transformers(folder):
    model = llama()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return on_llama(model=model, precision="bf16")


def recomputed_around_units(folder):
    return on_stack(lambda model, x: mean_square(checkpoint(model, x, use_reentrant=False)))


def cross_attention(folder):
    """Each layer reads the memory twice, so hooks on the layers' inputs would regroup its gradient."""
    layer = nn.TransformerDecoderLayer(32, 2, 64, batch_first=True)
    model = nn.ModuleDict({"encoder": Block(), "decoder": nn.TransformerDecoder(layer, 3)})

    def loss_fn(model, x):
        x = x[:, None].expand(-1, 3, -1).cumsum(1)
        return mean_square(model.decoder(x, model.encoder(x)) - x)

    return on_stack(loss_fn, model=model, validation=points(5))


def vision_transformer(folder):
    import timm

    model = timm.create_model("test_vit", img_size=32, depth=2, num_classes=3, drop_path_rate=0.2)
    optimizer = ps.from_torch(lambda params: torch.optim.NAdam(params, 1e-3))
    return on_stack(
        lambda model, x: mean_square(model(x.view(-1, 3, 32, 32))),
        ps.chain([ps.clip_by_value(1e-3), ps.clip_by_norm(0.01), optimizer, ps.lookahead(2)]),
        model=model,
        dataset=points(width=3072),
        fsdp_units=["blocks.*"],
    )


def uneven_calls(folder):
    """A shard calls the layers as often as its data says, and may leave out one of the root's."""

    def loss_fn(model, x):
        total = 0
        for _ in range(1 + int(x[0, 0] > 0) + int(x[0, 1] > 0)):
            total = total + model(model.rare(x) if x[0, 2] > 0.5 else x).square().sum()
        return ps.Loss({"all": ps.Mean(total, len(x)), "some": mean_square(model.first(x)[x > 0])})

    return on_stack(loss_fn, loss_per_shard=True)


def differentiated_early(folder):
    """Only some shards take their gradient piece by piece, as GRPO's do for long texts."""

    def loss_fn(model, x):
        if x[0, 0] > 0:
            return mean_square(model(x))
        return add_up_piecewise(model, (ps.Loss({"loss": mean_square(model(row))}) for row in x))

    return on_stack(loss_fn, loss_per_shard=True)


def contrastive(folder):
    def compare(outputs):
        return F.cross_entropy(outputs[0] @ outputs[1].T, torch.arange(len(outputs[0])).to(outputs[0].device))

    return on_stack(lambda model, x: ps.WholeBatch((model(x), model(x.flip(1))), compare))


def unfrozen_later(folder):
    def loss_fn(model, x, step):
        model.layers[1].requires_grad_(step >= 2)
        return mean_square(model(x))

    return on_stack(loss_fn, frozen=["layers.0.*"])


def several_threads(folder):
    """The threads cut a piece at other places than the whole, and a kernel treats the ends otherwise."""
    model = nn.Sequential(nn.Linear(32, 1283), nn.Linear(1283, 256), nn.Linear(256, 1031))
    optimizer = ps.chain(
        [ps.rmsprop(1e-4, weight_decay=0.1), ps.adamax(1e-4), ps.adamw(1e-4), ps.sgd(0.1, 0.9)]
    )
    return on_stack(
        lambda model, x: mean_square(model(x)), optimizer, model=model, threads=3, average=ps.Ema(0.7)
    )


def with_callback(folder):
    model = Stack()

    def callback(state, metrics, run):
        outputs = model(points(1)[0].to(state.device()))
        run.log({"output": outputs.sum(), "norm": state.params["layers.1.up.weight"].norm()})

    return on_stack(lambda model, x: mean_square(model(x)), model=model, callback=callback)


def keeping_callback(folder):
    """A copy keeps its step's values. What is only a view of split weights must say that they are gone."""
    kept = []

    def callback(state, metrics, run):
        weight = state.params["first.weight"].detach()
        if kept and int(state.step) % 2 == 0:  # The run stops after two steps.
            copy, view = kept[-1]
            run.log({"drift": (weight.cpu() - copy).norm()})
            with suppress(UserError):
                assert torch.equal(view.cpu(), copy)
        kept.append((weight.to("cpu", copy=True), weight))

    return on_stack(lambda model, x: mean_square(model(x)), callback=callback)


def writing_to_data(folder):
    """These transforms leave no trace in a tensor's version, and the last keeps the gradients themselves."""

    def scale_(params, grads, state, lr_scale):
        for grad in grads.values():
            grad.data.mul_(100)

    def descend_(params, grads, state, lr_scale):
        for name, grad in grads.items():
            params[name].data = params[name].data - 0.5 * grad - 0.25 * state[name]
            state[name] = grad

    def make_zeros(params):
        return {name: torch.zeros_like(param) for name, param in params.items()}

    transforms = [
        ps.Transform(lambda _: {}, scale_),
        ps.clip_by_norm(1.0),
        ps.Transform(make_zeros, descend_),
    ]
    return on_stack(lambda model, x: mean_square(model(model.rare(x))), ps.chain(transforms))


def repaired(folder):
    """The frozen weights and all checkpoints are damaged, so the resume builds the model three times."""
    run = folder / "repaired"
    if _get_rank() == 0 and run.exists():
        shutil.rmtree(run / "frozen_weights")
        for file in (run / "checkpoints/fit").glob("*/**/d/*"):
            file.write_bytes(file.read_bytes()[::-1])
    return on_llama(lora=ps.Lora(rank=4))


def from_meta(folder):
    file = folder.parent / "start.safetensors"
    safetensors.torch.save_file(Stack().state_dict(), folder / f"start_{_get_rank()}.safetensors")
    (folder / f"start_{_get_rank()}.safetensors").replace(file)
    with torch.device("meta"):
        model = Stack()
    return on_stack(lambda model, x: mean_square(model(x)), model=model, start_from=str(file))


def other_weights_on_each_process(folder):
    torch.manual_seed(_get_rank())
    return on_stack(lambda model, x: mean_square(model(x)))


def reentrant_and_shared(folder):
    """The gradient of `first` arrives twice, so it mustn't leave with the first. No unit is recomputed."""

    def loss_fn(model, x):
        return mean_square(checkpoint(model.first, model(x), use_reentrant=True))

    return on_stack(loss_fn)


# With fsdp on several processes, these must be refused.


def different_layers(folder):
    return on_stack(lambda model, x: mean_square(model.layers[int(x[0, 0] > 0)](x)), loss_per_shard=True)


def read_outside_its_unit(folder):
    return on_stack(lambda model, x: model(x).square().mean() + model.layers[0].up.weight.square().mean())


def gradient_penalty(folder):
    def loss_fn(model, x):
        x = x.requires_grad_()
        return mean_square(torch.autograd.grad(model(x).sum(), x, create_graph=True)[0])

    return on_stack(loss_fn)


def reentrant_unit(folder):
    return on_stack(
        lambda model, x: mean_square(checkpoint(model.layers[0], model.first(x), use_reentrant=True))
    )


def written_weight(folder):
    def loss_fn(model, x):
        model.rare.weight.data.lerp_(model.first.weight.data, 0.1)
        return mean_square(model(x))

    return on_stack(loss_fn, frozen=["rare.*"])


def hooked_weight(folder):
    model = Stack()
    model.first.weight.register_hook(lambda grad: grad / grad.norm())
    return on_stack(lambda model, x: mean_square(model(x)), model=model)


# What those messages advise must work.


def different_layers_in_the_root(folder):
    return different_layers(folder) | {"fsdp_units": ["layers.2"]}


def gradient_penalty_without_units(folder):
    return gradient_penalty(folder) | {"fsdp_units": []}


def _get_rank():
    return dist.get_rank() if dist.is_initialized() else 0


@contextmanager
def _watch(notes):
    """Notes the share of the state that this process holds, and the buckets that leave in a backward pass."""
    take_step, start_sum_ = Job.take_step, ProcessGroup.start_sum_

    def take_watched_step(job, state, batch, donate):
        leaves = list_tensors((state.params, state.frozen, state.opt_state, state.controls))
        notes["held"] = sum(get_piece(x).numel() for x in leaves) / sum(x.numel() for x in leaves)
        notes["split"] = sum(map(is_split, leaves))
        notes["early_buckets"] = 0
        return take_step(job, state, batch, donate)

    def start_watched_sum_(group, flat):
        notes["early_buckets"] = notes.get("early_buckets", 0) + (torch._C._current_graph_task_id() >= 0)
        return start_sum_(group, flat)

    with (
        mock.patch.object(Job, "take_step", take_watched_step),
        mock.patch.object(ProcessGroup, "start_sum_", start_watched_sum_),
        mock.patch.object(gradient_buckets, "_BUCKET_BYTES", 4000),
        mock.patch.object(gradient_buckets, "_LARGE_BYTES", 4000),
    ):
        yield


def run_program(name, folder, fsdp, device="cpu"):
    """Stops the run halfway, resumes it, and returns what the tests compare."""
    folder.mkdir(parents=True, exist_ok=True)
    options = {"workdir": folder / name, "steps": 4, "batch_size": 8, "shards": 4, "threads": 1, "seed": 0}
    options |= {"fsdp": fsdp, "device": device, "workers": 0, "log_every": 1, "checkpoint_every": 100}
    notes = {}
    try:
        for stop_after in (2, None):
            torch.manual_seed(0)
            with _watch(notes):
                state = ps.fit(**options | globals()[name](folder), stop_after=stop_after)
    except UserError as error:
        return {"refusal": str(error)}
    return notes | {"digest": ps.tree_digest(state)}


@contextmanager
def join_once(device):
    """Gives the group of all later calls. With "shared", its processes all take one GPU, through gloo."""
    with join_processes("cpu" if device == "shared" else device) as group:
        if device == "shared":
            group = replace(
                group, device=torch.device("cuda", 0), tensor_group=dist.new_group(backend="gloo")
            )
        with (
            mock.patch("purestep.fitting.fit.join_processes", lambda device: nullcontext(group)),
            mock.patch("purestep.runtime.process_group.join_processes", lambda device: nullcontext(group)),
        ):
            yield group


def main(folder, device, *programs):
    with join_once(device) as group:
        for program in programs:
            if program.startswith("["):
                assert purestep.main.main(json.loads(program)) == 0
                continue
            mode, name = program.split("/")
            outcome = run_program(name, Path(folder, mode), mode == "fsdp", group.device.type)
            if group.is_rank_0:
                Path(folder, mode, f"{name}.json").write_text(json.dumps(outcome))


if __name__ == "__main__":
    main(*sys.argv[1:])
