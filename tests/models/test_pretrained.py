"""Scoring and sampling by each set of fast paths, against transformers' own forward pass and `generate`."""

import json
import shutil
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoProcessor

import purestep as ps
from purestep.core.snapshots import restore_afterwards
from purestep.core.trees import map_tensors
from purestep.data.formats.turns import make_turn
from purestep.models.pretrained import answering, logits, merged_weights
from purestep.models.pretrained.answering import compute_log_probs, prepare_model_, sample_answers
from purestep.models.pretrained.fast_paths import FastPaths
from purestep.models.pretrained.lora_layers import speed_up_lora_
from purestep.models.pretrained.model_specs import Pretrained
from purestep.models.pretrained.prompts import Answers
from purestep.models.sampling import Sampling
from purestep.tasks.generative.chat import Chat
from purestep.tasks.generative.chat_template import Conversation
from purestep.tasks.generative.fast_path_probe import probe_model
from tests import tiny_vlms
from tests.conversations import apply_template, noise, turn
from tests.fake_gpu import pretend_gpu

TEXTS = ["what?", "what is to the left of the red circle?", "a square"]
IMAGES = [noise(0, size) for size in ((40, 40), (16, 64), (24, 16))]
ALL = FastPaths(tower_once=True, answer_logits=True, batching=True, key_value_cache=True, packing=True)
PATHS = {"all": ALL, "unpacked": replace(ALL, packing=False), "none": FastPaths()}


class Pair(NamedTuple):
    ours: object
    theirs: object
    chat: Chat
    paths: FastPaths

    def prompts(self, images=IMAGES, texts=TEXTS):
        count = int(self.chat.takes_images)
        pairs = zip(images, texts, strict=True)
        asked = [(Conversation([make_turn("user", text, count)]), [image] * count) for image, text in pairs]
        return self.beside_ours([self.chat.encode_with(*question) for question in asked])

    def beside_ours(self, tree):
        return map_tensors(lambda x: x.to(self.ours.device), tree)

    def their_inputs(self, image, text):
        return apply_template(self.chat.processor, [turn("user", text)], [image], ask=True)

    def their_log_probs(self, image, text, answer):
        inputs = self.their_inputs(image, text)
        for name, more in (("input_ids", answer), ("attention_mask", 1), ("mm_token_type_ids", 0)):
            if name in inputs:
                inputs[name] = torch.cat([inputs[name], torch.zeros_like(answer[None]) + more], 1)
        scores = self.theirs(**inputs).logits[0, -len(answer) - 1 : -1]
        return scores.log_softmax(-1).gather(1, answer[:, None])[:, 0]


@contextmanager
def move_our_model(pair, on_gpu):
    """Within the block our model is on the stand-in, if it is to be `on_gpu`."""
    with pretend_gpu() if on_gpu else nullcontext(), restore_afterwards(pair.ours):
        pair.ours.to("cuda" if on_gpu else "cpu")
        yield


def load_pair(name, paths=ALL, **image_options):
    source = Pretrained(str(name))
    config, _, origin = source.describe(list)
    ours, theirs = (source.load(config, origin, torch.float32) for _ in range(2))
    chat = Chat(AutoProcessor.from_pretrained(name, **image_options), config, theirs.generation_config)
    prepare_model_(ours, paths, chat.pad_token)
    return Pair(ours, theirs, chat, paths)


@pytest.fixture(
    scope="module",
    params=["idefics3 all", "llava all", "qwen2_5_vl all", "llama all", "qwen3_vl unpacked", "llava none"],
)
def pair(request):
    family, paths = request.param.split()
    return load_pair(tiny_vlms.shared(family), PATHS[paths])


def assert_scored_as_by_forward(pair, texts=TEXTS):
    generator, lengths = torch.Generator().manual_seed(0), torch.tensor([[5, 1], [2, 4], [3, 0]])
    tokens = torch.randint(50, 300, (3, 2, 5), generator=generator)
    scored, weights = torch.arange(5) < lengths[..., None], torch.randn(3, 2, 5, generator=generator)
    ours = compute_log_probs(
        pair.ours, pair.paths, pair.prompts(texts=texts), pair.beside_ours(Answers(tokens, scored))
    ).answers
    theirs = torch.zeros(3, 2, 5)
    for row, column in lengths.nonzero().tolist():
        answer = tokens[row, column, : lengths[row, column]]
        theirs[row, column, : len(answer)] = pair.their_log_probs(IMAGES[row], texts[row], answer)
    torch.testing.assert_close(ours.cpu(), theirs)
    grads = [
        torch.autograd.grad(
            (log_probs * weights.to(model.device)).sum(), list(model.parameters()), materialize_grads=True
        )
        for log_probs, model in ((ours, pair.ours), (theirs, pair.theirs))
    ]
    grads[0] = [grad.cpu() for grad in grads[0]]
    scale = max(float(grad.abs().max()) for grad in grads[1])
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5 * scale)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_log_probabilities_and_the_gradient_are_those_of_forward(pair, on_gpu, monkeypatch):
    if on_gpu:
        monkeypatch.setattr(logits, "LOGITS_IN_A_CHUNK", 1000)
    with move_our_model(pair, on_gpu):
        assert_scored_as_by_forward(pair)


def test_a_text_past_the_sliding_window_leaves_the_packed_path():
    pair, long_text = load_pair(tiny_vlms.shared("mistral")), "z" * 200
    assert len(pair.prompts(texts=[long_text] * 3)[0].tokens()) > pair.ours.config.sliding_window
    assert_scored_as_by_forward(pair, [long_text, *TEXTS[1:]])


def test_a_long_text_does_not_rescale_the_positions_of_its_batch(tmp_path):
    folder = shutil.copytree(tiny_vlms.shared("llama"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"] |= {
        "rope_type": "longrope", "original_max_position_embeddings": 150, "factor": 4.0,
        "short_factor": [1.0] * 4, "long_factor": [4.0] * 4,
    }  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config))
    assert_scored_as_by_forward(load_pair(folder), ["z" * 200, *TEXTS[1:]])


@pytest.mark.parametrize("backward", ["func", "autograd"])
@pytest.mark.parametrize("trains_head", [True, False])
@pytest.mark.parametrize("paths", ["all", "unpacked"])
def test_the_whole_logits_are_never_alive(trains_head, paths, backward, monkeypatch):
    pair, rows, alive = load_pair(tiny_vlms.shared("llama"), PATHS[paths]), 16, []
    vocabulary = pair.ours.config.vocab_size
    answers = Answers(torch.randint(50, 300, (3, 1, 100)), torch.ones(3, 1, 100, dtype=torch.bool))

    class Watching(TorchDispatchMode):
        most = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[1:] == (vocabulary,) and len(result) != 32:
                alive.append(
                    (torch.multiprocessing.reductions.StorageWeakRef(result.untyped_storage()), len(result))
                )
            self.most = max(
                self.most, sum({x.cdata: count for x, count in alive if not x.expired()}.values())
            )
            return result

    def loss(model, prompts):
        return -compute_log_probs(model, pair.paths, prompts, answers).answers.mean()

    pair.ours.get_output_embeddings().requires_grad_(trains_head)
    optimizer = ps.sgd(1.0, momentum=0.0)
    step, state = (
        ps.make_train_step(pair.ours, loss, optimizer, backward=backward),
        ps.init_state(pair.ours, optimizer),
    )
    whole = step(state, pair.prompts())[0].params
    monkeypatch.setattr(logits, "LOGITS_IN_A_CHUNK", rows * vocabulary)
    with Watching() as watching:
        chunked = step(state, pair.prompts())[0].params
    assert rows <= watching.most <= 5 * rows
    torch.testing.assert_close(chunked, whole)


@pytest.mark.parametrize(
    ("on_gpu", "sampling"),
    [(False, Sampling(0.7)), (True, Sampling(0.7, 40, 0.9)), (False, Sampling(1.3, top_p=0.8))],
)
def test_samples_come_from_the_distribution_that_is_differentiated(pair, on_gpu, sampling, monkeypatch):
    """Ends are frequent here, so the answers finish at different lengths."""
    drawn, draw = {}, answering.draw_tokens

    def recording(scores, uniform):
        tokens = draw(scores, uniform)
        log_probs = scores.log_softmax(-1).gather(1, tokens[:, None])[:, 0]
        drawn.update(zip(uniform.tolist(), log_probs.tolist(), strict=True))
        return tokens

    monkeypatch.setattr(answering, "draw_tokens", recording)
    monkeypatch.setattr(merged_weights, "_FEWEST_TOKENS_LEFT", 1)
    uniform = torch.rand(3, 4, 9, generator=torch.Generator().manual_seed(0))
    with move_our_model(pair, on_gpu):
        prompts, stops = pair.prompts(), [*pair.chat.media, *range(100, 160)]
        answers = sample_answers(pair.ours, pair.paths, prompts, stops, pair.beside_ours(uniform), sampling)
        log_probs = compute_log_probs(pair.ours, pair.paths, prompts, answers, sampling).answers
        answers, log_probs = map_tensors(torch.Tensor.cpu, (answers, log_probs))
    assert len(set(answers.scored.sum(-1).flatten().tolist())) > 3
    expected = torch.tensor([drawn[number] for number in uniform[answers.scored].tolist()])
    torch.testing.assert_close(log_probs[answers.scored], expected, rtol=0, atol=2e-5)
    assert torch.equal(answers.log_probs[answers.scored], expected)


def greedy_texts_equal_generates(pair, images, texts, length):
    prompts = pair.prompts(images, texts)
    ours = sample_answers(
        pair.ours, pair.paths, prompts, pair.chat.ends, torch.zeros(len(texts), 1, length), greedy=1
    )
    answers = []
    for image, text, tokens, scored in zip(images, texts, ours.tokens, ours.scored, strict=True):
        inputs = pair.their_inputs(image, text)
        generated = pair.theirs.generate(**inputs, max_new_tokens=length, do_sample=False)
        assert tokens[scored].tolist() == generated[0, inputs["input_ids"].shape[1] :].tolist()
        answers.append(pair.chat.decode(tokens[scored].tolist()))
    return answers


def test_greedy_answers_equal_generates(pair):
    assert len(set(greedy_texts_equal_generates(pair, IMAGES, TEXTS, 10))) > 1


@pytest.mark.parametrize("paths", ["all", "unpacked"])
def test_an_answer_ends_at_the_last_position_and_leaves_the_others_whole(paths):
    pair = load_pair(tiny_vlms.shared("gpt2"), replace(PATHS[paths], tower_once=False))
    prompts = pair.prompts(IMAGES[:2], ["z" * 250, "what?"])
    answers = sample_answers(pair.ours, pair.paths, prompts, [1], torch.zeros(2, 1, 20), greedy=1)
    assert answers.scored.sum((1, 2)).tolist() == [7, 20]
    assert compute_log_probs(pair.ours, pair.paths, prompts, answers).answers.isfinite().all()


@pytest.mark.parametrize(
    "name", ["SmolVLM-256M-Instruct", pytest.param("SmolVLM2-256M-Video-Instruct", marks=pytest.mark.long)]
)
def test_smolvlm_answers_as_generate_does_and_learns_its_templates_tokens(name, hub, real_data):
    pair = load_pair(hub(f"HuggingFaceTB/{name}"), do_image_splitting=False)
    image = Image.open(min((real_data / "flickr8k/images").iterdir()))
    with torch.no_grad():
        (answer,) = greedy_texts_equal_generates(pair, [image], ["What colour is her dress?"], 12)
    assert "pink" in answer.lower()
    (tokens,) = pair.chat.encode_answers(Conversation([make_turn("user", "?")]), ["A dog"])
    assert pair.chat.tokenizer.convert_ids_to_tokens(tokens) == ["ĠA", "Ġdog", "<end_of_utterance>"]


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "gpt2"])
def test_long_answers_from_merged_weights_have_the_adapted_models_probabilities(family):
    pair = load_pair(tiny_vlms.shared(family), FastPaths())
    for param in pair.ours.parameters():  # Gains of 1 and biases of 0 would hide a mistake.
        if param.ndim == 1:
            param.data += 0.2 * torch.randn_like(param)
    weights = pair.ours.state_dict()
    paths = probe_model(pair.ours, pair.chat, torch.device("cpu"))
    assert paths.joined_layers == (family != "gpt2")

    pair = load_pair(tiny_vlms.shared(family), paths)
    pair.ours.load_state_dict(weights)
    ps.Lora(rank=2).add_to(pair.ours)
    speed_up_lora_(pair.ours.eval())
    for name, param in pair.ours.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(param, std=0.02)
    prompts, stops = pair.prompts(), [*pair.chat.media, *range(100, 110)]
    answers = sample_answers(pair.ours, paths, prompts, stops, torch.rand(3, 4, 20))
    assert answers.scored[..., -1].any() and not answers.scored[..., 8].all()
    expected = compute_log_probs(pair.ours, replace(paths, packing=False), prompts, answers).answers
    torch.testing.assert_close(answers.log_probs, expected, rtol=0, atol=5e-5)
