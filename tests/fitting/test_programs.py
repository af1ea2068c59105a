"""Ordinary programs are neither refused nor changed: under `fit`, each ends on its plain loop's weights."""

import copy

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.utils.data import default_collate

import purestep as ps
from purestep.core.keys import seed_all_generators
from purestep.testing import assert_trees_equal
from tests.commands import log_lines
from tests.plain_loop import SGD, in_order, plain_sgd, train_plainly, weights_of

STEPS, BATCH_SIZE = 4, 8
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def images():
    return list(zip(torch.rand(32, 3, 8, 8), torch.randint(3, (32,)), strict=True))


def convolutions(*last):
    return nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), *last)


def vae():
    model = nn.ModuleDict({"encoder": nn.Linear(192, 4), "decoder": nn.Linear(2, 192)})

    def loss_fn(model, batch):
        x = batch[0].flatten(1)
        mean, log_variance = model.encoder(x).chunk(2, 1)
        decoded = model.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp()).sigmoid()
        divergence = -0.5 * torch.sum(1 + log_variance - mean.pow(2) - log_variance.exp())
        return (F.binary_cross_entropy(decoded, x, reduction="sum") + divergence) * 0.01

    return model, loss_fn, images(), default_collate


def mixup():
    def loss_fn(model, batch):
        (x, y), share = batch, np.random.beta(1, 1)
        others = torch.randperm(len(x))
        logits = model(share * x + (1 - share) * x[others])
        return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y[others])

    return convolutions(nn.Linear(36, 3)), loss_fn, images(), default_collate


def diffusion():
    model = nn.ModuleDict({"time": nn.Embedding(100, 3), "net": nn.Conv2d(3, 3, 3, padding=1)})
    model.register_buffer("signal", torch.linspace(0.99, 0.9, 100).cumprod(0))

    def loss_fn(model, batch):
        x = batch[0]
        times, noise = torch.randint(0, 100, (len(x),)), torch.randn_like(x)
        signal = model.signal[times].view(-1, 1, 1, 1)
        noisy = signal.sqrt() * x + (1 - signal).sqrt() * noise
        return F.mse_loss(model.net(noisy + model.time(times)[..., None, None]), noise)

    return model, loss_fn, images(), default_collate


def distillation():
    teacher = timm.create_model("test_vit", img_size=8, patch_size=4, num_classes=3, drop_path_rate=0.5)
    student = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
    model = nn.ModuleDict({"student": student, "teacher": teacher.eval().requires_grad_(False)})

    def loss_fn(model, batch):
        with torch.no_grad():
            targets = model.teacher(batch[0]).mul(20).softmax(1)
        logits = model.student(batch[0])
        soft = F.kl_div(logits.log_softmax(1), targets, reduction="batchmean")
        return 0.7 * soft + 0.3 * F.cross_entropy(logits, batch[1])

    return model, loss_fn, images(), default_collate


class MoCo(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = convolutions(nn.Linear(36, 5))
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(5, 24), dim=0))
        self.register_buffer("pointer", torch.zeros(1, dtype=torch.long))

    def forward(self, x):
        queries = F.normalize(self.query(x))
        with torch.no_grad():
            for query, key in zip(self.query.parameters(), self.key.parameters(), strict=True):
                key.data = key.data * 0.9 + query.data * 0.1
            keys = F.normalize(self.key(x.flip(3)))
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ self.queue.clone().detach()], 1)
        start = int(self.pointer)
        self.queue[:, start : start + len(x)] = keys.T
        self.pointer[0] = (start + len(x)) % 24
        return F.cross_entropy(logits / 0.2, torch.zeros(len(x), dtype=torch.long))


def momentum_encoder():
    return MoCo(), lambda model, batch: model(batch[0]), images(), default_collate


def sentences():
    return [torch.randint(3, 20, (int(length),)) for length in torch.randint(2, 12, (32,))]


def pad(rows):
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


def lstm():
    model = nn.ModuleDict({"embed": nn.Embedding(20, 8), "lstm": nn.LSTM(8, 8, 2, batch_first=True)})
    model["head"] = nn.Linear(8, 20)
    model.head.weight = model.embed.weight

    def loss_fn(model, ids):
        model.lstm.flatten_parameters()
        logits = model.head(model.lstm(model.embed(ids[:, :-1]))[0])
        return F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), ignore_index=0)

    return model, loss_fn, sentences(), pad


class Experts(nn.Module):
    """An expert that gets no token isn't called. The balancing loss is kept in an attribute."""

    def __init__(self):
        super().__init__()
        self.embed, self.router, self.head = nn.Embedding(20, 8), nn.Linear(8, 12), nn.Linear(8, 20)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(12))

    def forward(self, ids):
        hidden = self.embed(ids).flatten(0, 1)
        chances = self.router(hidden).softmax(1)
        (weights, chosen), mixed = chances.max(1), torch.zeros_like(hidden)
        for index in chosen.unique().tolist():
            rows = chosen == index
            mixed[rows] = weights[rows, None] * self.experts[index](hidden[rows])
        self.balance = 12 * (F.one_hot(chosen, 12).float().mean(0) * chances.mean(0)).sum()
        return self.head(hidden + mixed)


def mixture_of_experts():
    def loss_fn(model, ids):
        return (
            F.cross_entropy(model(ids[:, :-1]), ids[:, 1:].flatten(), ignore_index=0) + 0.01 * model.balance
        )

    return Experts(), loss_fn, sentences(), pad


def tokenizer():
    words = ["[PAD]", "[UNK]", "[MASK]", *map(str, range(3, 20))]
    plain = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    plain.pre_tokenizer = pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=plain, pad_token="[PAD]", mask_token="[MASK]")


def with_its_collator(model, masks=False):
    rows = [{"input_ids": ids.tolist()} for ids in sentences()]
    collator = hf.DataCollatorForLanguageModeling(tokenizer(), mlm=masks, mlm_probability=0.5)
    return model, lambda model, batch: model(**batch).loss, rows, collator


def transformers_model():
    return with_its_collator(hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, vocab_size=20)))


def mixtral():
    config = hf.MixtralConfig(**SIZES, num_key_value_heads=2, vocab_size=20, output_router_logits=True)
    return with_its_collator(hf.MixtralForCausalLM(config))


def masked_language_model():
    return with_its_collator(hf.BertForMaskedLM(hf.BertConfig(**SIZES, vocab_size=20)), masks=True)


def build(program):
    torch.manual_seed(0)
    return program()


def fit(program, run, **options):
    model, loss_fn, rows, collate_fn = build(program)
    options |= {"workdir": run, "steps": STEPS, "batch_size": BATCH_SIZE, "shuffle": False}
    options |= {"collate_fn": collate_fn, "validation": rows[:20], "eval_batch_size": 8, "eval_every": 2}
    return ps.fit(model, loss_fn, SGD, rows, **options)


def train_oracle(program, state):
    model, loss_fn, rows, collate_fn = build(program)
    return train_plainly(model, loss_fn, plain_sgd, in_order(rows, BATCH_SIZE, STEPS, collate_fn), state.rng)


WITHOUT_RANDOMNESS = [distillation, lstm, transformers_model]


@pytest.mark.parametrize(
    "program", [vae, mixup, diffusion, momentum_encoder, mixture_of_experts, mixtral, *WITHOUT_RANDOMNESS]
)
def test_a_program_ends_on_its_plain_loops_weights_across_a_resume(program, run):
    fit(program, run, stop_after=2)
    state = fit(program, run)
    torch.testing.assert_close(state.weights(), weights_of(train_oracle(program, state)))


@pytest.mark.parametrize("program", WITHOUT_RANDOMNESS)
def test_with_shards_too_and_its_validation_loss_is_that_of_one_batch(program, run):
    state = fit(program, run, shards=4)
    oracle, (_, loss_fn, rows, collate_fn) = train_oracle(program, state), build(program)
    torch.testing.assert_close(state.weights(), weights_of(oracle))
    expected = loss_fn(oracle.eval(), collate_fn(rows[:20])).item()
    assert log_lines(run)[-1]["val/loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("program", [vae, mixup, diffusion, masked_language_model])
def test_a_random_loss_with_shards_is_let_through_at_the_whole_batchs_scale(program, tmp_path):
    losses = []
    for shards in (1, 2):
        fit(program, tmp_path / str(shards), shards=shards, stop_after=1)
        losses.append(float.fromhex(log_lines(tmp_path / str(shards), "fingerprints.jsonl")[0]["loss"]))
    assert losses[1] == pytest.approx(losses[0], rel=0.25)  # A sum that is taken for a mean would be halved.


def dcgan():
    generator = nn.Sequential(
        nn.ConvTranspose2d(4, 4, 4),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.ConvTranspose2d(4, 3, 4, 2, 1),
        nn.Tanh(),
    )
    return nn.ModuleDict({"generator": generator, "critic": convolutions(nn.Linear(36, 1))})


def verdict_loss(logits, target):
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, target))


def critic_loss(model, batch):
    fake = model.generator(torch.randn(len(batch[0]), 4, 1, 1)).detach()
    return verdict_loss(model.critic(batch[0]), 1.0) + verdict_loss(model.critic(fake), 0.0)


def generator_loss(model, batch):
    return verdict_loss(model.critic(model.generator(torch.randn(len(batch[0]), 4, 1, 1))), 1.0)


def gan_step(state, batch, update):
    state, critic = update(state, batch, critic_loss, "critic")
    state, generator = update(state, batch, generator_loss, "generator")
    return state, {"gap": generator["loss"] - critic["loss"]}


def fit_gan(run, rows=None, **options):
    model, rows = build(dcgan), rows or build(images)
    optimizers = {"critic": SGD, "generator": ps.sgd(0.2, 0.0)}
    options |= {"workdir": run, "steps": STEPS, "batch_size": BATCH_SIZE, "shuffle": False}
    return ps.fit(model, None, optimizers, rows, train_step=gan_step, **options)


def test_dcgan_with_two_optimizers_ends_on_its_plain_loops_weights(run):
    fit_gan(run, stop_after=2)
    state, model = fit_gan(run), build(dcgan)
    turns = [
        ("critic", critic_loss, plain_sgd(model.critic.parameters())),
        ("generator", generator_loss, torch.optim.SGD(model.generator.parameters(), 0.2)),
    ]
    for step, batch in enumerate(in_order(build(images), BATCH_SIZE, STEPS)):
        for turn, (part, loss_fn, optimizer) in enumerate(turns):
            with seed_all_generators(ps.fold_in(ps.fold_in(state.rng, part, turn), step, 0)):
                optimizer.zero_grad()
                loss_fn(model, batch).backward()
            optimizer.step()
    torch.testing.assert_close(state.weights(), weights_of(model))
    assert_trees_equal(fit_gan(run, replay=True), state)
    assert {"gap", "critic/loss", "generator/loss", "loss"} <= log_lines(run)[-1].keys()


def test_a_nan_in_one_of_its_updates_undoes_the_whole_step(run, tmp_path):
    rows = build(images)
    rows[18][0][0] = torch.nan
    with pytest.raises(FloatingPointError, match=r"step 3 .*example\(s\) 18\."):
        fit_gan(run, rows, shards=2)
    before = fit_gan(tmp_path / "clean", shards=2, stop_after=2)
    assert_trees_equal(ps.best_state(run).weights(), before.weights())
