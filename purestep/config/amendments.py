"""What the shipped experiments have gained since the first release, which a run of that release goes without.

The command that started a run must resume it, though it now finds the amended file.
"""

from pathlib import Path
from typing import Any

from purestep.config.gin_syntax import CONFIG_ROOT, Binding, Config

_UNBOUND = object()
_FROZEN = {"Stage.frozen": _UNBOUND}
_FLIP = {"VlBert.flip_regions": _UNBOUND}

# For each file, the bindings that have changed, with what the release had in their place.
_AS_RELEASED: dict[str, dict[str, Any]] = {
    "gin/models/clip_lite.gin": {"ClipLite.validation_loss": _UNBOUND},
    "experiments/gapped_text_prose.gin": _FROZEN,
    "experiments/gapped_text_roberta.gin": _FROZEN,
    "experiments/memes.gin": _FROZEN,
    "experiments/memes_hateful.gin": _FROZEN,
    "experiments/spatial.gin": _FROZEN,
    "experiments/spatial_spatialsense.gin": {
        "Stage.frozen": ["backbone.*", "bert.*", "region_*", "text_norm.*", "visual_words"],
        "VlBert.rows_from_words": _UNBOUND,
    },
    "experiments/vlbert_captions.gin": _FLIP,
    "experiments/vlbert_vqa.gin": _FROZEN,
    "experiments/vlbert_vqa_v2.gin": _FROZEN | _FLIP,
}


def for_its_release(config: Config) -> Config:
    """`config` without the amendments, if it is that of a run of the first release or of a fork of one.

    Only those lack `Experiment.data_version`, which gin/new_run.gin gives every later run.
    """
    if any(f".{key}".endswith(".Experiment.data_version") for key in config.values()):
        return config
    by_path = {(CONFIG_ROOT / file).resolve(): values for file, values in _AS_RELEASED.items()}

    def as_released(binding: Binding) -> Binding:
        released = by_path.get(Path(binding.file).resolve(), {})
        return binding._replace(value=released.get(str(binding.key), binding.value))

    bindings = map(as_released, config.bindings)
    return Config(config.imports, [binding for binding in bindings if binding.value is not _UNBOUND])
