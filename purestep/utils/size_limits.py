"""The largest value of each of purestep's settings that is a size.

A few zeros too many would otherwise hang a run or exhaust its memory before any message.
"""

from dataclasses import is_dataclass

from purestep.utils.errors import UserError

_SETTINGS_BY_LIMIT = {
    100_000_000: ("Data.scenes",),
    10_000_000: (
        "Captioner.vocabulary_size", "Text.vocabulary_size", "RandomVlm.vocabulary_size", "RocStar.history",
    ),
    2_000_000: (
        "Stage.batch_size", "Stage.eval_batch_size", "Stage.cache_batch_size",
        "VlBertPretraining.text_batch_size",
    ),
    1_000_000: (
        "Stage.pad_to_multiple", "Captioner.max_length", "Captioner.min_positions",
        "Text.max_length", "Pythia.max_length",
        "Vlm.max_new_tokens", "Swa.refresh_batches", "Clusters.most",
        "VlmPolicyGradient.top_k", "Scoring.top_k",
    ),
    200_000: (
        "Decoder.width", "Decoder.mlp_width", "Text.width", "Text.mlp_width", "ClipLite.width",
        "SmallCnn.widths", "RandomVlm.width", "Adapters.width", "Lora.rank", "VlBert.frequencies",
        "GanSizes.width", "GanSizes.noise_width", "GanSizes.channels",
        "PythiaSizes.embedding_width", "PythiaSizes.lstm_width", "PythiaSizes.attention_width",
        "PythiaSizes.joint_width", "PythiaSizes.text_head_width",
    ),
    100_000: ("Experiment.shards",),
    20_000: ("Vision.image_size", "GanSizes.image_size", "RandomVlm.image_size"),
    10_000: (
        "Decoding.beams", "Scst.samples", "VlmPolicyGradient.samples", "Wgan.critic_steps", "GappedText.gaps",
        "Captioning.captions_per_image", "Bicaptioning.captions_per_image",
        "VlmCrossEntropy.answers_per_prompt", "Scoring.samples",
        "Scst.updates", "VlmPolicyGradient.updates", "Scst.replacements", "VlmPolicyGradient.replacements",
    ),
    4_096: ("Experiment.threads", "Experiment.workers"),
    2_000: (
        "Decoder.layers", "Text.layers", "RandomVlm.layers",
        "SmallCnn.grid", "Torchvision.grid", "Timm.grid", "HuggingFace.grid",
    ),
}  # fmt: skip
LIMITS = {setting: limit for limit, settings in _SETTINGS_BY_LIMIT.items() for setting in settings}
_MACROS = {
    "Stage.batch_size": "BATCH_SIZE",
    "Experiment.shards": "SHARDS",
    "Experiment.threads": "THREADS",
    "Experiment.workers": "WORKERS",
}


def require_sensible_sizes(*parts: object) -> None:
    """Raises a `UserError` if a size is above its limit.

    Args:
        parts: dataclasses of settings. Those that their fields hold are checked too.
    """
    waiting = list(parts)
    seen_ids = set()
    while waiting:
        part = waiting.pop()
        if id(part) in seen_ids or not is_dataclass(part) or isinstance(part, type):
            continue
        seen_ids.add(id(part))
        # A user's class may extend one of purestep's, or only have its name.
        class_names = [cls.__name__ for cls in type(part).__mro__ if cls.__module__.startswith("purestep.")]
        for field, value in getattr(part, "__dict__", {}).items():
            waiting.append(value)
            for class_name in class_names:
                _require_within_limit(f"{class_name}.{field}", value)


def _require_within_limit(setting: str, value: object) -> None:
    if setting not in LIMITS:
        return
    name = f"{_MACROS[setting]} ({setting})" if setting in _MACROS else setting
    sizes = value if isinstance(value, list | tuple) else [value]
    for size in sizes:
        if isinstance(size, int) and size > LIMITS[setting]:
            raise UserError(f"{name}: {size:,} is above the limit of {LIMITS[setting]:,}.")
