"""A tuned model as peft's adapter folder, or as a folder that transformers loads alone."""

import copy
import logging
import os
import shutil
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from purestep.core.adapters import is_lora, without_lora
from purestep.core.trees import Params, tree_digest
from purestep.models.pretrained.model_specs import (
    ADAPTER_CONFIG,
    DTYPES,
    Origin,
    Pretrained,
    no_progress_bars,
)
from purestep.tasks.generative.base_model import BaseModel, stored_tensors, weights_of
from purestep.tasks.generative.peft_adapters import ADAPTER_WEIGHTS, peft_names
from purestep.tasks.generative.usage import describe_use
from purestep.tasks.generative.vlm import Vlm
from purestep.tasks.interface import Setup
from purestep.utils.errors import require, some
from purestep.utils.files import cache_dir, read_json
from purestep.utils.writing import only_saving_time, write_atomically

log = logging.getLogger("purestep")

_OWN_BASE = "base"


@dataclass(frozen=True)
class TransformersFormat:
    """`model` gives the structure only. `new_tokens` limits a generated text."""

    vlm: Vlm
    setup: Setup
    model: Any
    new_tokens: int

    def write(self, weights: Params, folder: Path, destination: Path, merge: bool) -> str:
        base, has_lora = self.vlm.base(self.setup), self.setup.stage.lora is not None
        require(
            not self.setup.stage.adapters, "transformers has no place for Stage.adapters. Use Stage.lora."
        )
        own, origin, named = base.own_part(weights), base.origin, "'THIS_FOLDER'"
        if not has_lora:
            self._save_whole(base.build(own), folder)
        elif merge:
            self._save_whole(self._merge(base.build(own), weights), folder)
        else:
            named = f"{origin.location!r}, revision={origin.revision!r}"
            if not origin.location or tree_digest(own) != base.digest:
                log.warning(
                    "The adapter doesn't belong to a published model, so the export holds its base too. "
                    f"Load it onto the export's own {_OWN_BASE}/ folder, or export with --merge."
                )
                self._save_whole(base.build(own), folder / _OWN_BASE)
                origin, named = Origin(_OWN_BASE), f"'THIS_FOLDER/{_OWN_BASE}'"
            elif Path(origin.location).is_absolute():
                with only_saving_time():
                    write_atomically(_base_note(base.digest), os.fsencode(origin.location))
                origin = Origin(_relative_path(Path(origin.location), destination))
                named = repr(f"THIS_FOLDER/{origin.location}")
            write_atomically(
                folder / ADAPTER_WEIGHTS, safetensors.torch.save(self._adapter(weights), {"format": "pt"})
            )
            config = self._peft_config()
            config.base_model_name_or_path, config.revision = origin
            config.save_pretrained(str(folder))
        base.processor(self.vlm.image_options).save_pretrained(folder)
        return describe_use(self.vlm, self.setup, named, has_lora and not merge, self.new_tokens)

    def read(self, folder: Path) -> Params:
        base, has_adapter = self.vlm.base(self.setup), (folder / ADAPTER_WEIGHTS).exists()
        if not has_adapter or (folder / _OWN_BASE).exists():
            origin = Origin(str(folder / _OWN_BASE if has_adapter else folder))
            stored = weights_of(Pretrained().load(base.config, origin, DTYPES[base.source.dtype]))
        else:
            stored = _with_local_origin(base, folder).weights(self.setup)
        wanted = stored_tensors(self.model)
        names = {name: name if is_lora(name) else without_lora(name) for name in wanted}
        if has_adapter:
            stored |= safetensors.torch.load_file(folder / ADAPTER_WEIGHTS)
            names |= {name: saved for name, saved in peft_names(self.model).items() if is_lora(name)}
        elif self.setup.stage.lora:  # It is merged into the other weights.
            self._switch_adapter_off()
            stored |= {name: torch.zeros_like(x) for name, x in wanted.items() if is_lora(name)}
        lacking = sorted(set(names.values()) - stored.keys())
        require(not lacking, f"{folder} doesn't fit this configuration: it lacks {some(lacking, 3)}.")
        weights = {name: stored[names[name]].to(tensor.dtype) for name, tensor in wanted.items()}
        return dict(self.model.named_buffers()) | weights

    def _adapter(self, weights: Params) -> Params:
        return {saved: weights[name] for name, saved in peft_names(self.model).items()}

    def _peft_config(self) -> Any:
        config = copy.deepcopy(self.model.peft_config["default"])
        config.inference_mode, config.init_lora_weights = True, True
        if not self.vlm.base(self.setup).adapter:
            config.target_modules = [name for name, x in self.model.named_modules() if hasattr(x, "lora_A")]
        elif isinstance(config.target_modules, set):
            config.target_modules = sorted(config.target_modules)
        return config

    def _switch_adapter_off(self) -> None:
        from peft.tuners.tuners_utils import BaseTunerLayer
        from peft.utils import AuxiliaryTrainingWrapper

        for module in self.model.modules():
            if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
                module.enable_adapters(False)

    def _merge(self, model: Any, weights: Params) -> Any:
        from peft import get_peft_model, set_peft_model_state_dict

        uses = Counter(id(param) for _, param in self.model.named_parameters(remove_duplicate=False))
        for name, param in self.model.named_parameters(remove_duplicate=False):
            require(
                uses[id(param)] == 1 or without_lora(name) == name,
                f"{without_lora(name)} is shared with another layer, so its adapter can't be merged.",
            )
        adapted = get_peft_model(model, self._peft_config())
        set_peft_model_state_dict(adapted, self._adapter(weights))
        return adapted.merge_and_unload()

    def _save_whole(self, model: Any, folder: Path) -> None:
        from transformers import GenerationConfig

        # So that a plain generate() decodes as the evaluation did.
        published = model.generation_config
        model.generation_config = GenerationConfig(
            eos_token_id=self.vlm.chat(self.setup).ends,
            pad_token_id=published.pad_token_id,
            decoder_start_token_id=published.decoder_start_token_id,
            max_new_tokens=self.new_tokens,
        )
        with no_progress_bars():
            model.save_pretrained(folder)
        for file in folder.glob("*.safetensors"):  # Only their owner could read them, whatever the umask.
            shutil.copymode(folder / "config.json", file)


def _relative_path(model: Path, export: Path) -> str:
    """Returns the way from the export to the model's folder, unless that would spell out its whole path."""
    if Path(os.path.commonpath([model, export])) == Path(model.anchor):
        return f"../{model.name}"
    return os.path.relpath(model, export)


def _base_note(digest: str) -> Path:
    """Returns the file in which the cache notes where this user keeps a model, so that an export can move."""
    return cache_dir() / "base_models" / digest


def _with_local_origin(base: BaseModel, export: Path) -> BaseModel:
    """Returns the base with the folder in which it lies now, unless a binding or the Hub has it."""
    if base.origin.revision or not base.origin.location or Path(base.origin.location).is_absolute():
        return base
    places = [export / read_json(export / ADAPTER_CONFIG)["base_model_name_or_path"]]
    if (note := _base_note(base.digest)).exists():
        places.append(Path(os.fsdecode(note.read_bytes())))
    place = next((place for place in places if (place / "config.json").exists()), None)
    require(
        place, f"The adapter's base model isn't at {places[0].resolve()}. Bind Pretrained.name to its folder."
    )
    return replace(base, origin=Origin(str(place)))
