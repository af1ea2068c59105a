"""Stores the rows and the model that `tune` is given, so that the run reads files as any other does."""

import copy
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from purestep.core.adapters import is_lora, without_lora
from purestep.core.trees import Params
from purestep.data.formats.writing import write_rows
from purestep.models.pretrained.sources import ADAPTER_CONFIG, auto_class, no_progress_bars, processor_class
from purestep.utils.errors import require

_ROWS = "rows.jsonl"


def store_rows(rows: Any, validation: Any, folder: Path) -> Path:
    """Returns the path of the data, which it writes below `folder` unless `rows` is a path already."""
    if isinstance(rows, str | os.PathLike):
        require(
            validation is None, "With a path for the rows, the data itself says which are for validation."
        )
        return Path(rows).expanduser()

    def rows_with_splits() -> Iterator[Any]:
        splits = rows if isinstance(rows, Mapping) else {"train": rows}  # such as a `DatasetDict`
        if validation is not None:
            splits = {**splits, "val": validation}
        for name, members in splits.items():
            split = name.partition("_")[0]  # such as "train_sft"
            for row in members:
                yield {**row, "split": split} if len(splits) > 1 and isinstance(row, Mapping) else row

    return _store(folder, "data", lambda target: write_rows(rows_with_splits(), target / _ROWS)) / _ROWS


def store_model(model: Any, processor: Any, folder: Path) -> dict[str, str]:
    """Returns the settings of `Pretrained` for a name, a transformers model or a peft model."""
    if isinstance(model, str | os.PathLike):
        require(processor is None, "A model's name brings its processor along. To use another, give a model.")
        return {"name": os.fspath(model)}
    require(
        hasattr(model, "save_pretrained"),
        f"tune takes a model's name, or a model of transformers or peft, and not a {type(model).__name__}.",
    )
    if not hasattr(model, "peft_config"):
        return {"name": _store_base(model, model.state_dict(), processor, folder)}

    require(
        not any(getattr(module, "merged", False) for module in model.modules()),
        "This model's adapter is merged into its weights, so it would count twice. Call unmerge_adapter() "
        "or merge_and_unload() first.",
    )

    def write_adapter(target: Path) -> None:
        model.save_pretrained(target)
        require((target / ADAPTER_CONFIG).exists(), "tune takes a model with one adapter, named 'default'.")
        config = json.loads((target / ADAPTER_CONFIG).read_bytes())
        config["init_lora_weights"] = True  # PiSSA and its like have changed the base already.
        if isinstance(config["target_modules"], list):  # peft writes a set, in another order each time.
            config["target_modules"].sort()
        (target / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True))
        (target / "README.md").unlink(missing_ok=True)

    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    weights = {without_lora(name): x for name, x in base.state_dict().items() if not is_lora(name)}
    return {
        "name": str(_store(folder, "adapter", write_adapter)),
        "base": _store_base(base, weights, processor, folder),
    }


def _store_base(model: Any, weights: Params, processor: Any, folder: Path) -> str:
    """Returns the name that the model was loaded from if it still is that model, and otherwise a copy's."""
    from transformers.initialization import no_init_weights

    usual = auto_class(model.config)._model_mapping.get(type(model.config), None)
    require(
        type(model) is usual,
        f"{auto_class(model.config).__name__} wouldn't build this {type(model).__name__} from its config. "
        "Give tune the model's name, or train it with purestep.fit.",
    )
    name = model.name_or_path
    if processor is None:
        require(
            name, "This model wasn't loaded by a name, so give its processor or its tokenizer as `processor`."
        )
        if _is_unchanged(model, weights):
            return name
        processor = processor_class(model.config).from_pretrained(name)

    def write(target: Path) -> None:
        with no_init_weights():  # The model itself may have an adapter's layers.
            plain = auto_class(model.config).from_config(copy.deepcopy(model.config))
        plain.load_state_dict(weights, assign=True)
        plain.tie_weights()
        with no_progress_bars():
            plain.save_pretrained(target)
        model.generation_config.to_json_file(target / "generation_config.json")
        processor.save_pretrained(target)

    return str(_store(folder, "model", write))


def _is_unchanged(model: Any, weights: Params) -> bool:
    from transformers import AutoConfig

    with suppress(OSError, ValueError), no_progress_bars():
        if type(AutoConfig.from_pretrained(model.name_or_path)) is not type(model.config):
            return False  # It is one part of that model, such as its language model.
        published = auto_class(model.config).from_pretrained(model.name_or_path, dtype=model.dtype)
        theirs = published.state_dict()
        return (
            _settings(published.config) == _settings(model.config)
            and theirs.keys() == weights.keys()
            and all(theirs[name].equal(tensor.cpu()) for name, tensor in weights.items())
        )
    return False


def _settings(config: Any) -> str:
    """Returns the config without what only says how the model is run."""
    return re.sub(r'"(dtype|use_cache)": [^,\n]*', "", config.to_json_string(use_diff=False))


def _store(folder: Path, kind: str, write: Callable[[Path], None]) -> Path:
    """Returns a folder that `write` has filled, named by its content so that none is overwritten."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        (partial := Path(scratch, kind)).mkdir()
        write(partial)
        digest = hashlib.sha256()
        for file in sorted(path for path in partial.rglob("*") if path.is_file()):
            with file.open("rb") as opened:
                digest.update(file.name.encode() + hashlib.file_digest(opened, "sha256").digest())
        target = folder.resolve() / f"{kind}-{digest.hexdigest()[:12]}"
        if not target.exists():
            partial.rename(target)
    return target
