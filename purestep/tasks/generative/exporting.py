"""A tuned model as peft's adapter folder, or as a folder that transformers loads alone."""

import logging
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from purestep.base.errors import require, some
from purestep.base.files import cache_dir, read_json
from purestep.base.writing import only_saving_time, write_atomically
from purestep.core.adapters import is_lora, without_lora
from purestep.core.trees import Params, tree_digest
from purestep.models.pretrained.chat import user_turn
from purestep.models.pretrained.sources import DTYPES, Origin, Pretrained, no_progress_bars
from purestep.tasks.generative.base_model import BaseModel, parameters
from purestep.tasks.generative.settings import Vlm
from purestep.tasks.interface import Setup

log = logging.getLogger("purestep")

_ADAPTER, _OWN_BASE = "adapter_model.safetensors", "base"
_USE = """\
Without purestep:

```python
import torch
from PIL import Image
{imports}from transformers import AutoModelForImageTextToText, AutoProcessor

model = AutoModelForImageTextToText.from_pretrained({base}, dtype={dtype})
{adapter}processor = AutoProcessor.from_pretrained('THIS_FOLDER')
messages = {messages!r}
text = processor.apply_chat_template(messages, add_generation_prompt=True)
inputs = processor(text=text, images=[Image.open('photo.jpg')], return_tensors='pt')
output = model.generate(**inputs, max_new_tokens={length}, do_sample=False, repetition_penalty=1.0)
print(processor.decode(output[0, inputs['input_ids'].shape[1]:], skip_special_tokens=True).strip())
```"""


@dataclass(frozen=True)
class TransformersFormat:
    """`model` gives the structure only."""

    vlm: Vlm
    setup: Setup
    model: Any

    def write(self, weights: Params, folder: Path, destination: Path, merge: bool) -> str:
        base, lora = self.vlm.base(self.setup), self.setup.stage.lora
        require(
            not self.setup.stage.adapters, "transformers has no place for Stage.adapters. Use Stage.lora."
        )
        own, origin, named = base.own_part(weights), base.origin, "'THIS_FOLDER'"
        is_adapter = lora is not None and not merge
        if lora is None or merge:
            self._save_whole(self._merged(own, weights) if lora else own, folder)
        else:
            named = f"{origin.location!r}, revision={origin.revision!r}"
            if not origin.location or tree_digest(own) != base.digest:
                log.warning(
                    "The adapter doesn't belong to a published model, so the export holds its base too. "
                    f"Load it onto the export's own {_OWN_BASE}/ folder, or export with --merge."
                )
                self._save_whole(own, folder / _OWN_BASE)
                origin, named = Origin(_OWN_BASE), f"'THIS_FOLDER/{_OWN_BASE}'"
            elif Path(origin.location).is_absolute():
                with only_saving_time():
                    write_atomically(_base_note(base.digest), os.fsencode(origin.location))
                origin = Origin(_relative_path(Path(origin.location), destination))
                named = repr(f"THIS_FOLDER/{origin.location}")
            adapter = {_peft_name(name): x for name, x in weights.items() if is_lora(name)}
            write_atomically(folder / _ADAPTER, safetensors.torch.save(adapter, {"format": "pt"}))
            config = lora.peft_config(
                self._adapted_layers(), base_model_name_or_path=origin.location, revision=origin.revision
            )
            config.inference_mode, config.target_modules = True, self._adapted_layers()  # in a fixed order
            config.save_pretrained(str(folder))
        self.vlm.chat(self.setup, self.model).processor.save_pretrained(folder)
        return _USE.format(
            imports="from peft import PeftModel\n" * is_adapter,
            base=named,
            dtype=DTYPES[base.source.dtype],
            adapter="model = PeftModel.from_pretrained(model, 'THIS_FOLDER')\n" * is_adapter,
            messages=user_turn(self.vlm.asking("What colour is the door?"), self.vlm.system),
            length=self.vlm.max_new_tokens,
        )

    def read(self, folder: Path) -> Params:
        base, wanted = self.vlm.base(self.setup), dict(self.model.named_parameters())
        adapter = safetensors.torch.load_file(folder / _ADAPTER) if (folder / _ADAPTER).exists() else None
        if adapter is None or (folder / _OWN_BASE).exists():
            origin = Origin(str(folder if adapter is None else folder / _OWN_BASE))
            own = parameters(Pretrained().load(base.config, origin, DTYPES[base.source.dtype]))
        else:
            own = _with_local_origin(base, folder).weights(self.setup)
        stored = own | (adapter or {})
        if adapter is None:  # It is merged into the other weights.
            stored |= {_peft_name(n): torch.zeros_like(x) for n, x in wanted.items() if is_lora(n)}
        names = {name: _peft_name(name) if is_lora(name) else without_lora(name) for name in wanted}
        odd = sorted(stored.keys() ^ set(names.values()))
        require(not odd, f"{folder} doesn't fit this configuration: only one of them has {some(odd, 3)}.")
        weights = {name: stored[names[name]].to(param.dtype) for name, param in wanted.items()}
        return weights | dict(self.model.named_buffers())

    def _adapted_layers(self) -> list[str]:
        return [name for name, module in self.model.named_modules() if hasattr(module, "lora_A")]

    def _merged(self, own: Params, weights: Params) -> Params:
        lora = self.setup.stage.lora
        assert lora is not None
        for layer in self._adapted_layers():
            down, up = (weights[f"{layer}.lora_{letter}.default.weight"].flatten(1) for letter in "AB")
            name = f"{layer}.weight"
            require(
                name in own, f"{layer} shares its weight with another layer, so its adapter can't be merged."
            )
            own[name] = own[name].float() + (up @ down * (lora.alpha / lora.rank)).view_as(own[name])
        return own

    def _save_whole(self, weights: Params, folder: Path) -> None:
        from transformers import GenerationConfig

        model = self.vlm.base(self.setup).build(weights)
        # So that a plain generate() decodes as the evaluation did.
        model.generation_config = GenerationConfig(
            eos_token_id=self.vlm.chat(self.setup, self.model).ends,
            pad_token_id=model.generation_config.pad_token_id,
            max_new_tokens=self.vlm.max_new_tokens,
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
    places = [export / read_json(export / "adapter_config.json")["base_model_name_or_path"]]
    if (note := _base_note(base.digest)).exists():
        places.append(Path(os.fsdecode(note.read_bytes())))
    place = next((place for place in places if (place / "config.json").exists()), None)
    require(
        place, f"The adapter's base model isn't at {places[0].resolve()}. Bind Pretrained.name to its folder."
    )
    return replace(base, origin=Origin(str(place)))


def _peft_name(name: str) -> str:
    return f"base_model.model.{name.removesuffix('.default.weight')}.weight"
