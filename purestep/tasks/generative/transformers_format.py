"""Exports a tuned model as peft's adapter folder, or as a folder that transformers loads alone."""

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

from purestep.core.adapters import is_lora, name_without_lora
from purestep.core.digests import tree_digest
from purestep.core.lazy_tensors import materialize
from purestep.core.trees import Params
from purestep.data.formats.turns import make_turn
from purestep.models.pretrained.lazy_models import merge_lazily, save_file_by_file
from purestep.models.pretrained.model_specs import (
    ADAPTER_CONFIG,
    DTYPES,
    Origin,
    Pretrained,
    find_model_class,
    find_processor_class,
    hide_progress_bars,
)
from purestep.tasks.generative.base_model import BaseModel, get_checkpoint_tensors, get_checkpoint_weights
from purestep.tasks.generative.chat_template import Conversation
from purestep.tasks.generative.peft_adapters import ADAPTER_WEIGHTS, get_peft_names
from purestep.tasks.generative.vlm import Vlm
from purestep.tasks.interface import Setup
from purestep.utils.cache import cache_dir
from purestep.utils.errors import UserError, join_some, require
from purestep.utils.files import read_json
from purestep.utils.writing import warn_if_write_fails, write_atomically

log = logging.getLogger("purestep")

_BASE_FOLDER = "base"  # within an export whose adapter belongs to no published model


@dataclass(frozen=True)
class TransformersFormat:
    """The `ExportFormat` of a pretrained model.

    Attributes:
        vlm: the model's settings.
        setup: that of the stage which is exported.
        model: the stage's module. Only its structure is used.
        new_tokens: the most tokens of a generated text.
    """

    vlm: Vlm
    setup: Setup
    model: Any
    new_tokens: int

    def write(self, weights: Params, folder: Path, destination: Path, merge: bool) -> str:
        """Writes the export, and returns Markdown on how to use it without purestep.

        Args:
            weights: all those of the stage's model.
            folder: the folder to fill.
            destination: where that folder will move. An adapter names a local base model from there.
            merge: whether a LoRA adapter is merged into the model's weights.
        """
        base = self.vlm.get_base_model(self.setup)
        require(
            not self.setup.stage.adapters, "transformers has no place for Stage.adapters. Use Stage.lora."
        )
        base_weights = base.select_base_weights(weights)
        has_lora = self.setup.stage.lora is not None
        is_lazy = self.setup.lazy_weights
        base_arguments = "'THIS_FOLDER'"
        if not has_lora:
            self._save_whole(base.build(base_weights, is_lazy), folder)
        elif merge:
            self._save_whole(self._merge(base.build(base_weights, is_lazy), weights), folder)
        else:
            origin, base_arguments = self._place_base(base, base_weights, folder, destination)
            self._save_adapter(weights, origin, folder)
        base.load_processor(self.vlm.image_options).save_pretrained(folder)
        return self._describe_usage(base_arguments, is_adapter=has_lora and not merge)

    def read(self, folder: Path) -> Params:
        """Returns every tensor of the stage's model, from the export in this `folder`."""
        has_adapter = (folder / ADAPTER_WEIGHTS).exists()
        stored = self._read_base_weights(folder, has_adapter)
        wanted = get_checkpoint_tensors(self.model)
        stored_names = {name: name if is_lora(name) else name_without_lora(name) for name in wanted}
        if has_adapter:
            stored |= safetensors.torch.load_file(folder / ADAPTER_WEIGHTS)
            stored_names |= {
                name: saved for name, saved in get_peft_names(self.model).items() if is_lora(name)
            }
        elif self.setup.stage.lora:  # The adapter is merged into the other weights.
            self._switch_adapter_off()
            stored |= {name: torch.zeros_like(x) for name, x in wanted.items() if is_lora(name)}
        lacking = sorted(set(stored_names.values()) - stored.keys())
        require(not lacking, f"{folder} doesn't fit this configuration: it lacks {join_some(lacking, 3)}.")
        weights = {name: stored[stored_names[name]].to(tensor.dtype) for name, tensor in wanted.items()}
        return dict(self.model.named_buffers()) | weights

    def _read_base_weights(self, folder: Path, has_adapter: bool) -> Params:
        """Returns an export's weights without any adapter's, under the names that transformers has."""
        base = self.vlm.get_base_model(self.setup)
        if has_adapter and not (folder / _BASE_FOLDER).exists():
            return _with_local_origin(base, folder).load_weights(self.setup)
        origin = Origin(str(folder / _BASE_FOLDER if has_adapter else folder))
        return get_checkpoint_weights(Pretrained().load(base.config, origin, DTYPES[base.spec.dtype]))

    def _place_base(
        self, base: BaseModel, base_weights: Params, folder: Path, destination: Path
    ) -> tuple[Origin, str]:
        """Makes sure that the model below an adapter can be found, and saves it if it lies nowhere else.

        Returns:
            The origin that the adapter's config is to name, and the same as arguments of `from_pretrained`.
        """
        location = base.origin.location
        if not location or tree_digest(base_weights) != base.digest:
            log.warning(
                "The adapter doesn't belong to a published model, so the export holds its base too. "
                f"Load it onto the export's own {_BASE_FOLDER}/ folder, or export with --merge."
            )
            self._save_whole(base.build(base_weights, self.setup.lazy_weights), folder / _BASE_FOLDER)
            return Origin(_BASE_FOLDER), f"'THIS_FOLDER/{_BASE_FOLDER}'"
        if Path(location).is_absolute():
            with warn_if_write_fails():
                write_atomically(_get_location_note(base.digest), os.fsencode(location))
            relative = _find_relative_path(Path(location), destination)
            return Origin(relative), repr(f"THIS_FOLDER/{relative}")
        return base.origin, f"{location!r}, revision={base.origin.revision!r}"

    def _save_adapter(self, weights: Params, base_origin: Origin, folder: Path) -> None:
        content = safetensors.torch.save(self._select_adapter_weights(weights), {"format": "pt"})
        write_atomically(folder / ADAPTER_WEIGHTS, content)
        config = self._make_peft_config()
        config.base_model_name_or_path = base_origin.location
        config.revision = base_origin.revision
        config.save_pretrained(str(folder))

    def _select_adapter_weights(self, weights: Params) -> Params:
        return {saved: materialize(weights[name]) for name, saved in get_peft_names(self.model).items()}

    def _make_peft_config(self) -> Any:
        config = copy.deepcopy(self.model.peft_config["default"])
        config.inference_mode = True
        config.init_lora_weights = True
        if not self.vlm.get_base_model(self.setup).adapter:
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
        """Returns the base `model` with the adapter of the stage's `weights` added into its matrices."""
        from peft import get_peft_model, set_peft_model_state_dict

        uses = Counter(id(param) for _, param in self.model.named_parameters(remove_duplicate=False))
        for name, param in self.model.named_parameters(remove_duplicate=False):
            require(
                uses[id(param)] == 1 or name_without_lora(name) == name,
                f"{name_without_lora(name)} is shared with another layer, so its adapter can't be merged.",
            )
        adapted = get_peft_model(model, self._make_peft_config())
        set_peft_model_state_dict(adapted, self._select_adapter_weights(weights))
        return merge_lazily(adapted) if self.setup.lazy_weights else adapted.merge_and_unload()

    def _save_whole(self, model: Any, folder: Path) -> None:
        from transformers import GenerationConfig

        # So that a plain generate() decodes as the evaluation did.
        published = model.generation_config
        model.generation_config = GenerationConfig(
            eos_token_id=self.vlm.get_chat(self.setup).ends,
            pad_token_id=published.pad_token_id,
            decoder_start_token_id=published.decoder_start_token_id,
            max_new_tokens=self.new_tokens,
        )
        if self.setup.lazy_weights:
            save_file_by_file(model, get_checkpoint_weights(model), folder)
        else:
            with hide_progress_bars():
                model.save_pretrained(folder)
        for file in folder.glob("*.safetensors"):  # Only their owner could read them, whatever the umask.
            shutil.copymode(folder / "config.json", file)

    def _describe_usage(self, base_arguments: str, is_adapter: bool) -> str:
        """Returns the model card's program, which answers with transformers and peft alone, as Markdown.

        `base_arguments` are those of `from_pretrained` for the model below any adapter.
        """
        vlm = self.vlm
        chat = vlm.get_chat(self.setup)
        config = vlm.get_base_model(self.setup).config
        model_class = find_model_class(config).__name__
        processor_class = find_processor_class(config).__name__
        question = "What colour is the door?" if vlm.has_questions() else ""
        turns = vlm.get_wording().apply([make_turn("user", question, 1 if chat.takes_images else 0)])
        text = chat.template.render(Conversation(turns))

        lines = ["import torch"]
        if chat.takes_images:
            lines.append("from PIL import Image")
        if is_adapter:
            lines.append("from peft import PeftModel")
        lines += [
            f"from transformers import {model_class}, {processor_class}",
            "",
            f"model = {model_class}.from_pretrained({base_arguments}, dtype={DTYPES[vlm.model.dtype]})",
        ]
        if is_adapter:
            lines.append("model = PeftModel.from_pretrained(model, 'THIS_FOLDER')")
        lines.append(f"processor = {processor_class}.from_pretrained('THIS_FOLDER')")
        if chat.has_template:
            lines += [
                f"messages = {chat.template.make_messages(turns)!r}",
                "text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)",
            ]
        else:
            lines.append(f"text = {text!r}")

        options = ", images=[Image.open('photo.jpg')]" if chat.takes_images else ""
        if not chat.adds_special_tokens(text):
            options += ", add_special_tokens=False"
        start = "0" if config.is_encoder_decoder else "inputs['input_ids'].shape[1]"
        lines += [
            f"inputs = processor(text=text{options}, return_tensors='pt')",
            "output = model.generate(",
            f"    **inputs, max_new_tokens={self.new_tokens}, eos_token_id={chat.ends},",
            "    do_sample=False, repetition_penalty=1.0,",
            ")",
            f"print(processor.decode(output[0, {start}:], skip_special_tokens=True).strip())",
        ]
        return "\n".join(["Without purestep:", "", "```python", *lines, "```"])


def _find_relative_path(model: Path, export: Path) -> str:
    """Returns the way from the export to the model's folder, unless that would spell out its whole path."""
    if Path(os.path.commonpath([model, export])) == Path(model.anchor):
        return f"../{model.name}"
    return os.path.relpath(model, export)


def _get_location_note(digest: str) -> Path:
    """Returns the file in which the cache notes where this user keeps a model, so that an export can move."""
    return cache_dir() / "base_models" / digest


def _with_local_origin(base: BaseModel, export: Path) -> BaseModel:
    """Returns the base with the folder in which it lies now, unless a binding or the Hub has it."""
    if base.origin.revision or not base.origin.location or Path(base.origin.location).is_absolute():
        return base
    folders = [export / read_json(export / ADAPTER_CONFIG)["base_model_name_or_path"]]
    note = _get_location_note(base.digest)
    if note.exists():
        folders.append(Path(os.fsdecode(note.read_bytes())))
    for folder in folders:
        if (folder / "config.json").exists():
            return replace(base, origin=Origin(str(folder)))
    raise UserError(
        f"The adapter's base model isn't at {folders[0].resolve()}. Bind Pretrained.name to its folder."
    )
