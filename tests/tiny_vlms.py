"""Folders of tiny random vision-language models, each with its family's processor and chat template."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

import torch

from purestep.data.scenes import scenes
from purestep.models.pretrained.sources import no_progress_bars, train_byte_pairs

FAMILIES = ("idefics3", "smolvlm", "llava", "qwen2_5_vl")


def _template(turn, prompt, image, start=""):
    parts = (
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        f"{{{{ '{image}' if part.type == 'image' else part.text }}}}{{% endfor %}}{{% endif %}}"
    )
    turns = f"{{% for message in messages %}}{turn.replace('PARTS', parts)}{{% endfor %}}"
    return f"{start}{turns}{{% if add_generation_prompt %}}{prompt}{{% endif %}}"


def _tokenizer(*specials):
    texts = [text for index in range(50) for text in scenes.describe(scenes.make_scene("train", index))]
    return train_byte_pairs(texts, 330, ["<pad>", *specials])


def _sizes(tokenizer, **further):
    # The usual small weights would give every prompt the same answer.
    return {
        "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
        "num_key_value_heads": 2, "vocab_size": len(tokenizer), "initializer_range": 0.2,
        "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1, **further,
    }  # fmt: skip


_TOWER = {
    "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2,
    "image_size": 16, "patch_size": 4,
}  # fmt: skip


def _idefics3(prefix="Idefics3"):
    import transformers

    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = _tokenizer(
        "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>", *grid
    )
    images = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
    )
    template = _template("{{ message.role }}: PARTS<end_of_utterance>{{ '\\n' }}", "assistant:", "<image>")
    config = getattr(transformers, f"{prefix}Config")(
        vision_config=_TOWER, text_config=_sizes(tokenizer, model_type="llama"),
        scale_factor=2, image_token_id=2, pad_token_id=0,
    )  # fmt: skip
    return config, transformers.Idefics3Processor(images, tokenizer, 4, template)


def _llava():
    """As in LLaVA 1.5, the tokenizer adds a start token, and the template no end token."""
    from tokenizers.processors import TemplateProcessing
    from transformers import CLIPImageProcessor, LlavaConfig, LlavaProcessor

    tokenizer = _tokenizer("</s>", "<image>", "<s>")
    tokenizer.bos_token = "<s>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 3)])
    images = CLIPImageProcessor(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    template = _template("{{ message.role | upper }}: PARTS ", "ASSISTANT:", "<image>\\n")
    config = LlavaConfig(
        vision_config=_TOWER | {"model_type": "clip_vision_model"},
        text_config=_sizes(tokenizer, model_type="llama"), image_token_index=2, image_seq_length=16,
    )  # fmt: skip
    return config, LlavaProcessor(images, tokenizer, 4, "default", template, num_additional_image_tokens=1)


def _qwen2_5_vl():
    """It has two end tokens, and its output layer is its embedding."""
    import transformers

    specials = ("<|im_end|>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")
    tokenizer = _tokenizer(*specials, "<|im_start|>")
    images = transformers.Qwen2VLImageProcessor(patch_size=4, min_pixels=64, max_pixels=1024)
    template = _template(
        "<|im_start|>{{ message.role }}\nPARTS<|im_end|>{{ '\\n' }}",
        "<|im_start|>assistant{{ '\\n' }}",
        "<|vision_start|><|image_pad|><|vision_end|>",
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    config = transformers.Qwen2_5_VLConfig(
        vision_config={
            "depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32,
            "patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1],
        },
        text_config=_sizes(tokenizer, rope_parameters=rope, eos_token_id=[0, 1]),
        image_token_id=2, video_token_id=3, vision_start_token_id=4, vision_end_token_id=5,
        tie_word_embeddings=True,
    )  # fmt: skip
    videos = transformers.Qwen2VLVideoProcessor()
    return config, transformers.Qwen2_5_VLProcessor(images, tokenizer, videos, chat_template=template)


def write(folder, family, seed=0):
    from transformers import AutoModelForImageTextToText

    makers = {"idefics3": _idefics3, "smolvlm": lambda: _idefics3("SmolVLM"), "llava": _llava}
    config, processor = makers.get(family, _qwen2_5_vl)()
    with torch.random.fork_rng([]), no_progress_bars():
        torch.manual_seed(seed)
        AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@cache
def shared(family):
    """A folder that outlives any test's own, as a published model does. Leave it as it is."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return write(folder / family, family)
