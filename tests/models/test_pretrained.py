"""The shared prompt, against transformers' own forward pass and `generate` for one example at a time."""

import json
import shutil
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from purestep import UserError
from purestep.models.pretrained import answering
from purestep.models.pretrained.answering import Answers, log_probabilities, prepare_for_answers_, sample
from purestep.models.pretrained.chat import Chat, user_turn
from purestep.models.pretrained.sources import Pretrained
from purestep.tasks.generative.images import pixel_reader
from purestep.tasks.generative.settings import prompt_batch, prompts_of
from tests import tiny_vlms

TEXTS = ["what?", "what is to the left of the red circle?", "a square"]
IMAGES = [
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (*size, 3), np.uint8))
    for size in ((40, 40), (16, 64), (24, 16))
]
STAGE = SimpleNamespace(padded_length=lambda longest: longest + 3)


class Pair(NamedTuple):
    ours: object
    theirs: object
    chat: Chat

    def prompts(self, images=IMAGES, texts=TEXTS):
        read = pixel_reader(self.chat, SimpleNamespace(open=lambda index, side: images[index]))
        batch = prompt_batch(self.ours, self.chat, STAGE, list(map(read, range(len(texts)))), texts)
        return prompts_of(self.ours, batch)

    def their_inputs(self, image, text):
        turns = user_turn(text)
        turns[0]["content"][0]["image"] = image
        return self.chat.processor.apply_chat_template(
            turns, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )

    def their_log_probs(self, image, text, answer):
        inputs = dict(self.their_inputs(image, text))
        for name, more in (("input_ids", answer), ("attention_mask", 1), ("mm_token_type_ids", 0)):
            if name in inputs:
                inputs[name] = torch.cat([inputs[name], torch.zeros_like(answer[None]) + more], 1)
        logits = self.theirs(**inputs).logits[0, -len(answer) - 1 : -1]
        return logits.log_softmax(-1).gather(1, answer[:, None])[:, 0]


def load_pair(name, **image_options):
    ours, theirs = (AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32) for _ in range(2))
    prepare_for_answers_(ours)
    return Pair(ours, theirs, Chat(AutoProcessor.from_pretrained(name, **image_options), ours))


@pytest.fixture(scope="module", params=tiny_vlms.FAMILIES)
def pair(request):
    return load_pair(tiny_vlms.shared(request.param))


@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_shared_prompt_has_the_log_probabilities_and_gradient_of_the_unshared(pair, on_gpu, monkeypatch):
    if on_gpu:
        monkeypatch.setattr("purestep.models.layers.host_can_read", lambda tensor: False)
    generator, lengths = torch.Generator().manual_seed(0), torch.tensor([[5, 1], [2, 4], [3, 0]])
    tokens = torch.randint(50, 300, (3, 2, 5), generator=generator)
    scored, weights = torch.arange(5) < lengths[..., None], torch.randn(3, 2, 5, generator=generator)
    prompts = pair.prompts()
    assert len(set(prompts.visible.sum(1).tolist())) == 3
    ours, _ = log_probabilities(pair.ours, prompts, Answers(tokens, scored))
    theirs = torch.zeros(3, 2, 5)
    for row, column in lengths.nonzero().tolist():
        answer = tokens[row, column, : lengths[row, column]]
        theirs[row, column, : len(answer)] = pair.their_log_probs(IMAGES[row], TEXTS[row], answer)
    torch.testing.assert_close(ours, theirs)
    grads = [
        torch.autograd.grad((log_probs * weights).sum(), list(model.parameters()), materialize_grads=True)
        for log_probs, model in ((ours, pair.ours), (theirs, pair.theirs))
    ]
    scale = max(float(grad.abs().max()) for grad in grads[1])
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5 * scale)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_samples_come_from_the_distribution_that_is_differentiated(pair, on_gpu, monkeypatch):
    """Ends are frequent here, so the answers finish at different lengths."""
    for module in ("layers", "pretrained.answering") if on_gpu else ():
        monkeypatch.setattr(f"purestep.models.{module}.host_can_read", lambda tensor: False)
    drawn, draw = {}, answering.draw

    def recording(logits, noise, temperature):
        tokens = draw(logits, noise, temperature)
        log_probs = (logits / temperature).log_softmax(-1).gather(1, tokens[:, None])[:, 0]
        drawn.update(zip(noise.tolist(), log_probs.tolist(), strict=True))
        return tokens

    monkeypatch.setattr(answering, "draw", recording)
    noise, prompts = torch.rand(3, 4, 9, generator=torch.Generator().manual_seed(0)), pair.prompts()
    answers = sample(pair.ours, prompts, range(100, 160), noise, temperature=0.7)
    assert len(set(answers.scored.sum(-1).flatten().tolist())) > 3
    log_probs, _ = log_probabilities(pair.ours, prompts, answers, temperature=0.7)
    sampling = torch.tensor([drawn[each] for each in noise[answers.scored].tolist()])
    torch.testing.assert_close(log_probs[answers.scored], sampling, rtol=0, atol=2e-5)


def greedy_texts_equal_generates(pair, images, texts, length):
    ours = sample(
        pair.ours, pair.prompts(images, texts), pair.chat.ends, torch.zeros(len(texts), 1, length), greedy=1
    )
    found = []
    for image, text, tokens, scored in zip(images, texts, *ours, strict=True):
        inputs = pair.their_inputs(image, text)
        generated = pair.theirs.generate(**inputs, max_new_tokens=length, do_sample=False)
        assert tokens[scored].tolist() == generated[0, inputs["input_ids"].shape[1] :].tolist()
        found.append(pair.chat.decode(tokens[scored]))
    return found


def test_greedy_answers_equal_generates(pair):
    assert len(set(greedy_texts_equal_generates(pair, IMAGES, TEXTS, 10))) > 1


def test_smolvlm_answers_as_generate_does_and_learns_its_templates_tokens(hub, real_data):
    pair = load_pair(hub("HuggingFaceTB/SmolVLM-256M-Instruct"), do_image_splitting=False)
    image = Image.open(min((real_data / "flickr8k/images").iterdir()))
    with torch.no_grad():
        (answer,) = greedy_texts_equal_generates(pair, [image], ["What colour is her dress?"], 12)
    assert "pink" in answer.lower()
    pieces = pair.chat.processor.tokenizer.convert_ids_to_tokens(pair.chat.answer("A dog"))
    assert pieces == ["ĠA", "Ġdog", "<end_of_utterance>"]


def test_an_answer_has_the_tokens_that_it_has_in_the_template(pair):
    tokenizer, text = pair.chat.processor.tokenizer, "a red circle"
    turns = [*user_turn("what?"), {"role": "assistant", "content": [{"type": "text", "text": text}]}]
    whole = tokenizer(pair.chat.processor.apply_chat_template(turns))["input_ids"]
    prompt = pair.chat.prompt("what?", torch.tensor([2])).tolist()
    *words, end = pair.chat.answer(text)
    assert whole[: len(prompt) + len(words)] == prompt + words
    assert (end, pair.chat.decode([*words, end])) == (1, text)


def test_text_that_spells_a_control_token_stays_text_or_is_refused(pair):
    for control in pair.chat.processor.tokenizer.convert_ids_to_tokens([1, 2]):
        assert pair.chat.decode(pair.chat.answer(f"a {control} b")) == f"a {control} b"
        with pytest.raises(UserError, match="control token"):
            pair.prompts(texts=[f"{control} what?"])


def test_a_sampled_image_token_is_an_ordinary_token(pair):
    answers = Answers(torch.full((3, 1, 4), 2), torch.ones(3, 1, 4, dtype=torch.bool))
    assert log_probabilities(pair.ours, pair.prompts(), answers)[0].isfinite().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "llava_next"}, "of the type 'llava_next'.*idefics3, smolvlm, llava"),
        ({"text_config": {"model_type": "gemma2"}}, "language model of the type 'gemma2'"),
        ({"quantization_config": {"quant_method": "awq"}}, "is quantized"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(change, message, tmp_path):
    folder = shutil.copytree(tiny_vlms.shared("llava"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(UserError, match=message):
        Pretrained(str(folder)).describe(list)
