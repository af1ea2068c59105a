"""The chat templates of published models, as TRL ships them, on tiny tokenizers with their special tokens."""

import re
from datetime import date
from importlib.resources import files

import pytest
from transformers import GenerationConfig, LlamaConfig

from purestep import UserError
from purestep.data.formats.turns import parse_turns
from purestep.models.pretrained.model_specs import train_byte_pairs
from purestep.tasks.generative.chat import Chat
from purestep.tasks.generative.chat_template import Conversation, fix_date_
from tests.conversations import turn

# The tokens at which each model's generation config stops.
ENDS = {
    "cohere2": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek_r1_distill": ["<\uff5cend\u2581of\u2581sentence\uff5c>"],
    "gemma3": ["<end_of_turn>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "glm4moe": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "llama3_2": ["<|eot_id|>", "<|eom_id|>"],
    "mistral_medium_3_5": ["</s>"],
    "phi3_5": ["<|end|>", "<|endoftext|>"],
    "qwen2_5": ["<|im_end|>"],
    "qwen3": ["<|im_end|>"],
    "qwen3_5_think": ["<|im_end|>"],
}
THOUGHTFUL = "<think>\nHMM\n</think>\n\nTWO"


def make_chat(name):
    template = (files("trl") / f"chat_templates/{name}.jinja").read_text()
    spelled = re.findall(r"<[|\uff5c]?/?[\w\u2581]+[|\uff5c]?>|\[/?[A-Z_]{4,}\]", template)
    tokenizer = train_byte_pairs(["a"], 300, list(dict.fromkeys(["<pad>", *ENDS[name], "<s>", *spelled])))
    tokenizer.bos_token, tokenizer.chat_template = "<s>", template
    ends = tokenizer.convert_tokens_to_ids(ENDS[name])
    return Chat(tokenizer, LlamaConfig(), GenerationConfig(eos_token_id=ends))


def trained_texts(chat, messages, **arguments):
    """Returns the text of each run of targets, once the inputs have proved to be the template's own."""
    conversation = Conversation(parse_turns(messages), arguments)
    chat.require_readable(conversation)
    prompt = chat.encode_with(conversation, [])
    theirs = chat.tokenizer.apply_chat_template(messages, **arguments)["input_ids"]
    assert prompt.tokens().tolist() == theirs
    runs = []
    for place, target in zip(prompt.places.tolist(), prompt.targets.tolist(), strict=True):
        if place - 1 not in prompt.places:
            runs.append([])
        runs[-1].append(target)
    assert all(run[-1] in chat.ends for run in runs)
    return list(map(chat.tokenizer.decode, runs)), runs


@pytest.mark.parametrize("name", ENDS)
def test_only_answers_are_trained_and_each_decodes_to_its_text(name):
    chat = make_chat(name)
    messages = [turn("user", "ASK"), turn("assistant", "ONE"), turn("user", "MORE"), turn("assistant", "TWO")]
    (first, second), runs = trained_texts(chat, messages)
    assert "ONE" in first and not re.search("ASK|MORE", first + second)
    assert chat.decode(runs[1]) == "TWO"
    (separate,) = chat.encode_answers(Conversation(parse_turns(messages[:-1])), ["TWO"])
    assert chat.tokenizer.decode(separate) == second


@pytest.mark.parametrize(
    "name", ["gemma4", "glm4moe", "gptoss", "llama3_2", "mistral_medium_3_5", "qwen2_5", "qwen3"]
)
def test_a_tool_call_is_trained_up_to_its_end_and_its_result_is_not(name):
    function = {"name": "ADD", "arguments": {"x": "TERM"}}
    call = {"id": "123456789", "type": "function", "function": function}
    messages = [
        turn("user", "ASK"),
        turn("assistant", "", tool_calls=[call]),
        turn("tool", "RESULT", tool_call_id="123456789", name="ADD"),
        turn("assistant", "TWO"),
    ]
    (calling, answering), _ = trained_texts(make_chat(name), messages)
    assert "ADD" in calling and "TERM" in calling and "TWO" in answering
    assert not re.search("ASK|RESULT", (calling + answering).replace("[TOOL_RESULTS]", ""))


@pytest.mark.parametrize("name", ["glm4moe", "qwen3", "qwen3_5_think"])
def test_thoughts_keep_their_tokens_and_are_opened_once(name):
    chat, asking = make_chat(name), [turn("user", "ASK")]
    prompt = chat.tokenizer.apply_chat_template(asking, add_generation_prompt=True)["input_ids"]
    _, (in_turn,) = trained_texts(chat, [*asking, turn("assistant", THOUGHTFUL)])
    (separate,) = chat.encode_answers(Conversation(parse_turns(asking)), [THOUGHTFUL])
    for tokens in (prompt + in_turn, prompt + separate):
        marks = chat.tokenizer.convert_tokens_to_ids(["<think>", "</think>"])
        assert [token for token in tokens if token in marks] == marks
        assert "HMM" in chat.tokenizer.decode(tokens)


def test_a_switch_of_the_template_counts_for_a_separate_answer():
    chat = make_chat("qwen3")
    asking = Conversation(parse_turns([turn("user", "ASK")]), {"enable_thinking": False})
    assert chat.tokenizer.decode(chat.encode_answers(asking, ["TWO"])[0]) == "TWO<|im_end|>"


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("deepseek_r1_distill", turn("assistant", THOUGHTFUL)),
        ("qwen2_5", turn("assistant", "TWO", reasoning_content="HMM")),
    ],
)
def test_thoughts_that_a_template_drops_are_refused(name, answer):
    with pytest.raises(UserError, match="drops the thoughts"):
        trained_texts(make_chat(name), [turn("user", "ASK"), answer])


def test_a_template_sees_the_given_date():
    chat = make_chat("llama3_2")
    fix_date_(chat.processor, date(2001, 2, 3))
    assert "03 Feb 2001" in chat.template.render(Conversation(parse_turns([turn("user", "ASK")])))
