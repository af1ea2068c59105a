"""The program in an export's model card, which answers with transformers and peft alone."""

from purestep.data.formats.turns import make_turn
from purestep.models.pretrained.model_specs import DTYPES, auto_class, processor_class
from purestep.tasks.generative.chat_template import Conversation
from purestep.tasks.generative.vlm import Vlm
from purestep.tasks.interface import Setup


def describe_use(vlm: Vlm, setup: Setup, base_arguments: str, is_adapter: bool, new_tokens: int) -> str:
    """Returns Markdown. `base_arguments` are those of `from_pretrained` for the model below any adapter."""
    chat, config = vlm.chat(setup), vlm.base(setup).config
    auto, auto_processor = auto_class(config).__name__, processor_class(config).__name__
    question = "What colour is the door?" if vlm.has_questions() else ""
    turns = vlm.wording().apply([make_turn("user", question, chat.takes_images)])

    lines = ["import torch"]
    if chat.takes_images:
        lines.append("from PIL import Image")
    if is_adapter:
        lines.append("from peft import PeftModel")
    lines += [
        f"from transformers import {auto}, {auto_processor}",
        "",
        f"model = {auto}.from_pretrained({base_arguments}, dtype={DTYPES[vlm.model.dtype]})",
    ]
    if is_adapter:
        lines.append("model = PeftModel.from_pretrained(model, 'THIS_FOLDER')")
    lines.append(f"processor = {auto_processor}.from_pretrained('THIS_FOLDER')")
    if chat.has_template:
        lines.append(f"messages = {chat.template.messages(turns)!r}")
        lines.append(
            "text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)"
        )
    text = chat.template.render(Conversation(turns))
    if not chat.has_template:
        lines.append(f"text = {text!r}")

    options = ", images=[Image.open('photo.jpg')]" if chat.takes_images else ""
    if not chat.adds_special_tokens(text):
        options += ", add_special_tokens=False"
    start = "0" if config.is_encoder_decoder else "inputs['input_ids'].shape[1]"
    lines += [
        f"inputs = processor(text=text{options}, return_tensors='pt')",
        "output = model.generate(",
        f"    **inputs, max_new_tokens={new_tokens}, eos_token_id={chat.ends},",
        "    do_sample=False, repetition_penalty=1.0,",
        ")",
        f"print(processor.decode(output[0, {start}:], skip_special_tokens=True).strip())",
    ]
    return "\n".join(["Without purestep:", "", "```python", *lines, "```"])
