"""Other people's models get `.backward()`'s gradient from a pure step. All are tiny and untrained."""

import copy

import peft
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

import purestep as ps
from purestep.core.batch_splitting import split_batch
from purestep.testing import assert_pure

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 30, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 2}
VISION = {**SIZES, "image_size": 8, "patch_size": 4}


def tokens():
    return torch.randint(3, 29, (4, 6))


def language(model):
    return model, {"input_ids": (ids := tokens()), "labels": ids}, lambda model, batch: model(**batch).loss


def classifier(model, *shape):
    batch = torch.randn(4, *shape), torch.randint(3, (4,))
    return model, batch, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER))


def lora():
    return peft.get_peft_model(
        llama(), peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    )


def clip():
    model = hf.CLIPModel(hf.CLIPConfig(text_config=TEXT, vision_config=VISION, projection_dim=8))
    batch = hf.BatchEncoding({"input_ids": tokens(), "pixel_values": torch.randn(4, 3, 8, 8)})
    return model, batch, lambda model, batch: model(**batch, return_loss=True).loss


def llava():
    parts = {"text_config": hf.LlamaConfig(**DECODER), "vision_config": hf.CLIPVisionConfig(**VISION)}
    model, batch, loss = language(
        hf.LlavaForConditionalGeneration(hf.LlavaConfig(**parts, image_token_index=29))
    )
    batch["input_ids"][:, :4] = 29
    return model, batch | {"pixel_values": torch.randn(4, 3, 8, 8)}, loss


def detector():
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 4))
    backbone.out_channels = 8
    anchors = torchvision.models.detection.anchor_utils.AnchorGenerator(((8, 16),), ((1.0,),))
    model = torchvision.models.detection.RetinaNet(backbone, 2, 32, 32, anchor_generator=anchors)
    images = [torch.rand(3, 24 + row, 32) for row in range(4)]
    box = torch.tensor([[2.0, 2, 18, 18], [8, 8, 16, 20]])
    targets = [{"boxes": box[: 1 + row % 2], "labels": torch.ones(1 + row % 2).long()} for row in range(4)]
    return model, (images, targets), lambda model, batch: sum(model(*batch).values())


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.head = kind(5, 6, 2, batch_first=True), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


def classifier_with_norm(norm):
    return classifier(nn.Sequential(norm(nn.Linear(5, 6)), nn.Tanh(), nn.Linear(6, 3)), 5)


def encoder_layer(dropout):
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout, batch_first=True)
    return classifier(nn.Sequential(layer, nn.Flatten()), 3, 8)


ARCHITECTURES = {
    "llama": lambda: language(llama()),
    "qwen2": lambda: language(hf.Qwen2ForCausalLM(hf.Qwen2Config(**DECODER))),
    "gpt2": lambda: language(
        hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=30, n_embd=16, n_layer=1, n_head=2))
    ),
    "mixtral": lambda: language(hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=4))),
    "bert": lambda: language(hf.BertForMaskedLM(hf.BertConfig(**TEXT))),
    "t5": lambda: language(
        hf.T5ForConditionalGeneration(
            hf.T5Config(vocab_size=30, d_model=16, d_ff=16, d_kv=8, num_layers=1, decoder_start_token_id=0)
        )
    ),
    "clip": clip,
    "llava": llava,
    "lora": lambda: language(lora()),
    "timm vit": lambda: classifier(timm.create_model("test_vit", img_size=32, num_classes=3), 3, 32, 32),
    "timm convnext": lambda: classifier(timm.create_model("test_convnext", num_classes=3), 3, 32, 32),
    "torchvision shufflenet": lambda: classifier(
        torchvision.models.shufflenet_v2_x0_5(num_classes=3), 3, 64, 64
    ),
    "torchvision retinanet": detector,
    "lstm": lambda: classifier(Recurrent(nn.LSTM), 3, 5),
    "gru": lambda: classifier(Recurrent(nn.GRU), 3, 5),
    "spectral norm": lambda: classifier_with_norm(nn.utils.parametrizations.spectral_norm),
    "spectral norm by a hook": lambda: classifier_with_norm(nn.utils.spectral_norm),
    # torch.func lays out the dropout mask of a transposed tensor in another order, so the draws would differ.
    "transformer layer": lambda: encoder_layer(dropout=0.0),
}
# An optimizer that leaves the gradient in its state.
KEEP = ps.Transform(
    lambda params: {name: torch.zeros_like(x) for name, x in params.items()},
    lambda params, grads, state, _: [state[name].copy_(grads[name]) for name in params],
)


def check(model, batch, loss_fn, shards=1, precision="fp32", **options):
    """The oracle runs an ordinary copy of the model on each shard, with that shard's seed for the dropout."""
    state, expected = ps.init_state(model, KEEP), {}
    for shard, part in enumerate(split_batch(batch, range(shards), shards)):
        oracle = copy.deepcopy(model).train()
        with ps.seeded(ps.fold_in(state.rng, 0, shard)):
            with torch.autocast("cpu", torch.bfloat16, precision == "bf16"):
                loss = loss_fn(oracle, part) / shards
            loss.backward()
        for name, param in oracle.named_parameters():
            if param.requires_grad:
                expected[name] = expected.get(name, 0) + (param * 0 if param.grad is None else param.grad)
    step = ps.make_train_step(model, loss_fn, KEEP, shards=shards, precision=precision, **options)
    after, _ = step(state, batch)
    assert any(grad.any() for grad in expected.values())
    torch.testing.assert_close(after.opt_state, expected)
    if shards == 1:
        torch.testing.assert_close(after.buffers, {name: oracle.get_buffer(name) for name in after.buffers})
    assert_pure(step, state, batch, model)


@pytest.fixture(autouse=True)
def _fixed_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("shards", "backward"),
    [(1, "autograd"), (1, "func"), (2, "autograd"), pytest.param(2, "func", marks=pytest.mark.long)],
)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_step_is_pure_and_has_backwards_gradient(name, shards, backward):
    check(*ARCHITECTURES[name](), shards, backward=backward, loss_per_shard=name == "clip")


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def with_loss(loss_fn):
    model, batch, _ = classifier(nn.Sequential(nn.Linear(5, 6), nn.Dropout(), nn.Linear(6, 3)), 5)
    return model, batch[0], loss_fn


def with_inference_mode(model, x):
    with torch.inference_mode():
        target = model(x)
    return (model(x) - target.clone().roll(1)).square().mean()


def language_after_calling(model, method):
    getattr(model, method)()
    return language(model)


def against_the_base_model(model, batch):
    with torch.no_grad(), model.disable_adapter():
        reference = model(**batch).logits
    return (model(**batch).logits - reference).square().mean()


ONLY_BY_AUTOGRAD = {
    "gradient checkpointing": lambda: language_after_calling(llama(), "gradient_checkpointing_enable"),
    "torch.utils.checkpoint": lambda: with_loss(lambda m, x: checkpoint(m, x, use_reentrant=False).mean()),
    "disable_adapter": lambda: (*language(lora())[:2], against_the_base_model),
    "enable_input_require_grads": lambda: language_after_calling(lora(), "enable_input_require_grads"),
    "reentrant checkpointing": lambda: with_loss(
        lambda m, x: checkpoint(m[1:], m[0](x), use_reentrant=True).mean()
    ),
    "an old Function": lambda: with_loss(lambda model, x: Doubled.apply(model(x)).mean()),
    "numpy": lambda: with_loss(lambda model, x: model(x).mean() * float(model(x).detach().numpy().max())),
    "inference_mode": lambda: with_loss(with_inference_mode),
    "bf16": lambda: encoder_layer(dropout=0.1),
    "bf16 with attention dropout": lambda: language(
        hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, attention_dropout=0.1))
    ),
}


@pytest.mark.parametrize("name", ONLY_BY_AUTOGRAD)
def test_the_default_runs_what_func_rejects_and_funcs_error_says_so(name):
    precision = "bf16" if name.startswith("bf16") else "fp32"
    check(*ONLY_BY_AUTOGRAD[name](), precision=precision)
    with pytest.raises(RuntimeError, match="backward='autograd'"):
        check(*ONLY_BY_AUTOGRAD[name](), precision=precision, backward="func")


@pytest.mark.parametrize("backward", ["func", "autograd"])
@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_recomputing_refuses_a_key_value_cache_and_is_exact_without_one(name, backward):
    model, batch, loss_fn = ARCHITECTURES[name]()
    options = {"recompute": ["model.layers.*"], "backward": backward}
    with pytest.raises(ps.UserError, match=r"DynamicCache.*use_cache=False"):
        check(model, batch, loss_fn, **options)
    check(model, batch | {"use_cache": False}, loss_fn, **options)


@pytest.mark.parametrize("backward", ["func", "autograd"])
@pytest.mark.parametrize(
    "norm", [nn.utils.parametrizations.spectral_norm, lambda x: nn.Sequential(x, nn.BatchNorm1d(6))]
)
def test_recomputing_moves_buffers_once(norm, backward):
    check(*classifier_with_norm(norm), recompute=["0"], backward=backward)
