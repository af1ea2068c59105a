"""Folders of tiny random models, each with its family's processor and a chat template of its kind."""

import atexit
import inspect
import shutil
import tempfile
from functools import cache, partial
from pathlib import Path

import torch

from purestep.data.scenes import scenes
from purestep.models.pretrained.model_specs import find_model_class, hide_progress_bars, train_byte_pairs

_CHATML = ("<|im_start|>{{ message.role }}\nPARTS<|im_end|>{{ '\\n' }}", "<|im_start|>assistant{{ '\\n' }}")
_GEMMA = (
    "<start_of_turn>{{ 'model' if message.role == 'assistant' else message.role }}\n"
    "PARTS<end_of_turn>{{ '\\n' }}",
    "<start_of_turn>model{{ '\\n' }}",
)
_TOWER = {
    "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2,
    "image_size": 16, "patch_size": 4,
}  # fmt: skip
_SQUARE = {"height": 16, "width": 16}


def _template(turn, prompt, image="", start=""):
    parts = (
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        f"{{{{ '{image}' if part.type == 'image' else part.text }}}}{{% endfor %}}{{% endif %}}"
    )
    turns = f"{{% for message in messages %}}{turn.replace('PARTS', parts)}{{% endfor %}}"
    return f"{start}{turns}{{% if add_generation_prompt %}}{prompt}{{% endif %}}"


def _tokenizer(*specials, start=None, **named):
    """Its tokens are <pad>, the `specials`, of which the first is the end token, and then the others."""
    from tokenizers.processors import TemplateProcessing

    texts = [text for index in range(50) for text in scenes.describe(scenes.make_scene("train", index))]
    tokens = list(dict.fromkeys(["<pad>", *specials, *named.values(), *filter(None, [start])]))
    tokenizer = train_byte_pairs(texts, 330, tokens)
    if named:
        tokenizer._set_model_specific_special_tokens(named)
    if start:
        tokenizer.bos_token = start
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            f"{start} $A", f"{start} $A $B:1", [(start, tokens.index(start))]
        )
    return tokenizer


def _sizes(tokenizer, **further):
    # The usual small weights would give every prompt the same answer.
    return {
        "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
        "num_key_value_heads": 2, "vocab_size": len(tokenizer), "initializer_range": 0.2,
        "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1, **further,
    }  # fmt: skip


def _idefics3(hf, prefix="Idefics3"):
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = _tokenizer(
        "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>", *grid
    )
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    template = _template("{{ message.role }}: PARTS<end_of_utterance>{{ '\\n' }}", "assistant:", "<image>")
    config = getattr(hf, f"{prefix}Config")(
        vision_config=_TOWER, text_config=_sizes(tokenizer, model_type="llama"),
        scale_factor=2, image_token_id=2, pad_token_id=0,
    )  # fmt: skip
    if prefix == "SmolVLM":
        images = hf.SmolVLMImageProcessor(size=images.size, max_image_size=images.max_image_size)
        return config, hf.SmolVLMProcessor(images, tokenizer, hf.SmolVLMVideoProcessor(), 4, template)
    return config, hf.Idefics3Processor(images, tokenizer, 4, template)


def _idefics2(hf):
    tokenizer = _tokenizer("<end_of_utterance>", "<image>", "<fake_token_around_image>")
    images = hf.Idefics2ImageProcessor(size={"longest_edge": 16, "shortest_edge": 8})
    template = _template("{{ message.role }}: PARTS<end_of_utterance>{{ '\\n' }}", "assistant:", "<image>")
    perceiver = {
        "hidden_size": 32, "resampler_n_latents": 4, "resampler_depth": 1, "resampler_n_heads": 2,
        "resampler_head_dim": 8, "num_key_value_heads": 2,
    }  # fmt: skip
    config = hf.Idefics2Config(
        vision_config=_TOWER, perceiver_config=perceiver, image_token_id=2,
        text_config=_sizes(tokenizer, model_type="mistral"),
    )  # fmt: skip
    return config, hf.Idefics2Processor(images, tokenizer, 4, template)


def _llava(hf, prefix="Llava", **further):
    """As in LLaVA 1.5, the tokenizer adds a start token, and the template no end token."""
    tokenizer = _tokenizer("</s>", "<image>", start="<s>")
    sizes = {"size": {"shortest_edge": 16}, "crop_size": _SQUARE}
    is_tiled = prefix == "LlavaNext"
    images = hf.LlavaNextImageProcessor(**sizes, **further) if is_tiled else hf.CLIPImageProcessor(**sizes)
    template = _template("{{ message.role | upper }}: PARTS ", "ASSISTANT:", "<image>\\n")
    config = getattr(hf, f"{prefix}Config")(
        vision_config=_TOWER | {"model_type": "clip_vision_model"},
        text_config=_sizes(tokenizer, model_type="llama"), image_token_index=2, image_seq_length=16,
        **further,
    )  # fmt: skip
    processor = hf.LlavaNextProcessor if is_tiled else hf.LlavaProcessor
    return config, processor(images, tokenizer, 4, "default", template, num_additional_image_tokens=1)


def _llava_onevision(hf):
    tokenizer = _tokenizer("<|im_end|>", "<image>", "<video>", "<|im_start|>")
    tiles = {"image_grid_pinpoints": [[16, 16], [16, 32]]}
    config = hf.LlavaOnevisionConfig(
        vision_config=_TOWER | {"model_type": "siglip_vision_model", "vision_use_head": False},
        text_config=_sizes(tokenizer, model_type="qwen2"), image_token_index=2, video_token_index=3, **tiles,
    )  # fmt: skip
    images, videos = hf.LlavaOnevisionImageProcessor(size=_SQUARE, **tiles), hf.LlavaOnevisionVideoProcessor()
    template = _template(*_CHATML, "<image>")
    return config, hf.LlavaOnevisionProcessor(images, tokenizer, videos, 16, "full", template)


def _qwen(hf, prefix, vision, processor="Qwen3VL", **text):
    """It has two end tokens and tokens for boxes, and its output layer is its embedding."""
    specials = ("<|im_end|>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")
    tokenizer = _tokenizer(*specials, "<|im_start|>", "<|box_start|>", "<|box_end|>")
    images = hf.Qwen2VLImageProcessor(patch_size=4, min_pixels=64, max_pixels=1024)
    template = _template(*_CHATML, "<|vision_start|><|image_pad|><|vision_end|>")
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]} | text.pop("rope", {})
    config = getattr(hf, f"{prefix}Config")(
        vision_config={"depth": 2, "num_heads": 2, "patch_size": 4} | vision,
        text_config=_sizes(tokenizer, rope_parameters=rope, eos_token_id=[0, 1], **text),
        image_token_id=2, video_token_id=3, vision_start_token_id=4, vision_end_token_id=5,
        tie_word_embeddings=True,
    )  # fmt: skip
    videos = hf.Qwen3VLVideoProcessor() if processor == "Qwen3VL" else hf.Qwen2VLVideoProcessor()
    return config, getattr(hf, f"{processor}Processor")(images, tokenizer, videos, chat_template=template)


def _gemma3_processor(hf):
    names = {
        "image_token": "<image_soft_token>",
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
    }
    tokenizer = _tokenizer(
        "<eos>", *names.values(), "<start_of_turn>", "<end_of_turn>", start="<bos>", **names
    )
    template = _template(*_GEMMA, "<start_of_image>", "{{ bos_token }}")
    return hf.Gemma3Processor(hf.Gemma3ImageProcessor(size=_SQUARE), tokenizer, template, 4)


_GEMMA3_TEXT = {"head_dim": 8, "sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA3_IMAGES = {
    "mm_tokens_per_image": 4,
    "image_token_index": 2,
    "boi_token_index": 3,
    "eoi_token_index": 4,
}


def _gemma3(hf):
    """Its template closes a turn with a token that isn't among the config's end tokens."""
    processor = _gemma3_processor(hf)
    text = _sizes(processor.tokenizer, **_GEMMA3_TEXT)
    return hf.Gemma3Config(vision_config=_TOWER, text_config=text, **_GEMMA3_IMAGES), processor


def _t5gemma2(hf):
    processor = _gemma3_processor(hf)
    text = _sizes(processor.tokenizer, **_GEMMA3_TEXT, bos_token_id=7)
    encoder = {"text_config": text, "vision_config": _TOWER, **_GEMMA3_IMAGES}
    processor.chat_template = None
    return hf.T5Gemma2Config(encoder=encoder, decoder=text, image_token_index=2), processor


def _paligemma(hf):
    tokenizer = _tokenizer("<eos>", start="<bos>", image_token="<image>")
    images = hf.SiglipImageProcessor(size=_SQUARE)
    images.image_seq_length = 16
    processor = hf.PaliGemmaProcessor(images, tokenizer)
    config = hf.PaliGemmaConfig(
        vision_config=_TOWER | {"model_type": "siglip_vision_model", "vision_use_head": False},
        text_config=_sizes(tokenizer, model_type="gemma", head_dim=8),
        image_token_index=2, projection_dim=32, hidden_size=32, vocab_size=len(tokenizer),
    )  # fmt: skip
    return config, processor


def _internvl(hf):
    names = {
        "context_image_token": "<IMG_CONTEXT>", "start_image_token": "<img>", "end_image_token": "</img>",
        "video_token": "<video>",
    }  # fmt: skip
    tokenizer = _tokenizer("<|im_end|>", *names.values(), "<|im_start|>", **names)
    config = hf.InternVLConfig(
        vision_config=_TOWER | {"image_size": [16, 16], "patch_size": [4, 4]},
        text_config=_sizes(tokenizer, model_type="qwen2"), image_token_id=2,
    )  # fmt: skip
    images, template = (
        hf.GotOcr2ImageProcessor(size=_SQUARE, max_patches=2),
        _template(*_CHATML, "<IMG_CONTEXT>\\n"),
    )
    return config, hf.InternVLProcessor(images, tokenizer, hf.InternVLVideoProcessor(), 4, template)


def _mistral3(hf):
    tokenizer = _tokenizer("</s>", "[IMG]", "[IMG_BREAK]", "[IMG_END]", "[INST]", "[/INST]", start="<s>")
    turn = "{% if message.role == 'assistant' %}PARTS</s>{% else %}[INST]PARTS[/INST]{% endif %}"
    config = hf.Mistral3Config(
        vision_config=_TOWER | {"model_type": "pixtral", "head_dim": 8},
        text_config=_sizes(tokenizer, model_type="mistral", head_dim=8), image_token_index=2,
    )  # fmt: skip
    images = hf.PixtralImageProcessor(size={"longest_edge": 16}, patch_size={"height": 4, "width": 4})
    return config, hf.PixtralProcessor(
        images, tokenizer, 4, 2, _template(turn, "", "[IMG]", "{{ bos_token }}")
    )


def _mllama(hf):
    """It sees images by cross-attention."""
    tokenizer = _tokenizer("<|im_end|>", "<|image|>", "<|im_start|>", "<|python_tag|>", start="<s>")
    vision = _TOWER | {
        "attention_heads": 2, "num_global_layers": 1, "intermediate_layers_indices": [0],
        "vision_output_dim": 32, "max_num_tiles": 1, "supported_aspect_ratios": [[1, 1]],
    }  # fmt: skip
    del vision["num_attention_heads"]
    text = _sizes(tokenizer, num_hidden_layers=3, cross_attention_layers=[1], bos_token_id=5)
    images, template = (
        hf.MllamaImageProcessor(size=_SQUARE, max_image_tiles=1),
        _template(*_CHATML, "<|image|>", "<s>"),
    )
    config = hf.MllamaConfig(vision_config=vision, text_config=text, image_token_index=2)
    return config, hf.MllamaProcessor(images, tokenizer, template)


def _blip2(hf):
    """It has no chat template, and its processor puts the image's tokens first by itself."""
    tokenizer = _tokenizer("</s>", "<image>", start="<s>")
    bridge = {
        "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2,
        "encoder_hidden_size": 16, "initializer_range": 0.2,
    }  # fmt: skip
    text = _sizes(tokenizer, model_type="opt", ffn_dim=32, word_embed_proj_dim=32, init_std=0.2)
    config = hf.Blip2Config(
        vision_config=_TOWER | {"initializer_range": 0.2}, qformer_config=bridge, text_config=text,
        num_query_tokens=4, image_token_index=2,
    )  # fmt: skip
    return config, hf.Blip2Processor(hf.BlipImageProcessor(size=_SQUARE), tokenizer, 4)


def _git(hf):
    """It has no token for its image, whose features come before the text's."""
    tokenizer = _tokenizer("</s>", start="<s>")
    images = hf.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=_SQUARE)
    return hf.GitConfig(vision_config=_TOWER, **_sizes(tokenizer, bos_token_id=2)), hf.GitProcessor(
        images, tokenizer
    )


# Each is used where a family's config has such a setting.
_SMALL = {
    "head_dim": 8, "ffn_dim": 32, "n_inner": 32, "word_embed_proj_dim": 32, "rotary_dim": 4, "state_size": 4,
    "num_local_experts": 4, "num_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1,
    "topk_group": 1, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16,
    "first_k_dense_replace": 1, "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8, "v_head_dim": 8, "is_decoder": True, "decoder_layers": 2, "decoder_ffn_dim": 32,
    "decoder_attention_heads": 4,
}  # fmt: skip


def language_model(hf, family, has_template=True, **further):
    """Shrinks the default config of any type of causal language model."""
    tokenizer, kind = _tokenizer("<|im_end|>", "<|im_start|>"), hf.CONFIG_MAPPING[family]
    tokenizer.chat_template = _template(*_CHATML) if has_template else None
    known = inspect.signature(kind.__init__).parameters
    sizes = {kind.attribute_map.get(name, name): x for name, x in (_SMALL | _sizes(tokenizer)).items()}
    if "kv_lora_rank" in known:
        sizes["num_key_value_heads"] = 4
    return kind(**{name: x for name, x in sizes.items() if name in known} | further), tokenizer


def _switch_dropout_off(config):
    for name, value in vars(config).items():
        if isinstance(value, float) and ("drop" in name or "jitter" in name):
            setattr(config, name, 0.0)
        elif hasattr(value, "sub_configs"):
            _switch_dropout_off(value)


_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16, "initializer_range": 0.2}
_QWEN3 = {"head_dim": 8, "rope": {"mrope_interleaved": True, "partial_rotary_factor": 1.0}}
_DEEP_STACK = _QWEN3_TOWER | {"deepstack_visual_indexes": [0]}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8,
    "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2,
}  # fmt: skip
VISION_FAMILIES = {
    "idefics3": _idefics3,
    "smolvlm": partial(_idefics3, prefix="SmolVLM"),
    "idefics2": _idefics2,
    "llava": _llava,
    "llava_next": partial(_llava, prefix="LlavaNext", image_grid_pinpoints=[[16, 16], [16, 32]]),
    "llava_onevision": _llava_onevision,
    "qwen2_vl": partial(
        _qwen, prefix="Qwen2VL", vision={"embed_dim": 16, "hidden_size": 32}, processor="Qwen2VL"
    ),
    "qwen2_5_vl": partial(
        _qwen,
        prefix="Qwen2_5_VL",
        vision=_QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
        processor="Qwen2_5_VL",
    ),
    "qwen3_vl": partial(_qwen, prefix="Qwen3VL", vision=_DEEP_STACK, **_QWEN3),
    "qwen3_vl_moe": partial(
        _qwen,
        prefix="Qwen3VLMoe",
        vision=_DEEP_STACK,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
        **_QWEN3,
    ),
    "qwen3_5": partial(_qwen, prefix="Qwen3_5", vision=_QWEN3_TOWER, **_QWEN3, **_LINEAR_ATTENTION),
    "gemma3": _gemma3,
    "paligemma": _paligemma,
    "internvl": _internvl,
    "mistral3": _mistral3,
    "mllama": _mllama,
    "blip-2": _blip2,
    "git": _git,
    "t5gemma2": _t5gemma2,
}
TEXT_FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 150},
    "gemma2": {},
    "cohere": {},
    "gpt2": {"has_template": False, "n_positions": 256},
    "deepseek_v3": {},
    "mamba": {},
}


def write(folder, family, seed=0):
    import transformers

    if family in VISION_FAMILIES:
        config, processor = VISION_FAMILIES[family](transformers)
    else:
        config, processor = language_model(transformers, family, **TEXT_FAMILIES.get(family, {}))
    _switch_dropout_off(config)
    with torch.random.fork_rng([]), torch.no_grad(), hide_progress_bars():
        torch.manual_seed(seed)
        model = find_model_class(config).from_config(config)
        # As a new model has them, these would shut the image out, or hide a buffer that is lost.
        for name, tensor in model.state_dict().items():
            if name.endswith(("mm_input_projection_weight", "_gate", "query_tokens", "correction_bias")):
                tensor.normal_(0, 0.5)
        model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@cache
def shared(family):
    """A folder that outlives any test's own, as a published model does. Leave it as it is."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return write(folder / family, family)
