"""Stores the rows and the model that `tune` is given, so that the run reads files as any other does."""

import copy
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from purestep.core.adapters import is_lora, name_without_lora
from purestep.core.trees import Params
from purestep.data.formats.row_files import write_rows
from purestep.models.pretrained.model_specs import (
    ADAPTER_CONFIG,
    find_model_class,
    find_processor_class,
    hide_progress_bars,
)
from purestep.utils.errors import require
from purestep.utils.hashing import hash_file, hash_parts

_ROWS_FILE = "rows.jsonl"


def store_rows(rows: Any, validation: Any, folder: Path) -> Path:
    """Writes the rows to a file, unless they are a path already, and returns the data's path.

    Args:
        rows: a path, some rows, or a dictionary of rows by split, such as a `DatasetDict`.
        validation: further rows for validation, or None.
        folder: the folder below which the file is written.
    """
    if isinstance(rows, str | os.PathLike):
        require(
            validation is None, "With a path for the rows, the data itself says which are for validation."
        )
        return Path(rows).expanduser()

    def write(target: Path) -> None:
        write_rows(_label_with_splits(rows, validation), target / _ROWS_FILE)

    return _store_by_content(folder, "data", write) / _ROWS_FILE


def store_model(model: Any, processor: Any, folder: Path) -> dict[str, str]:
    """Writes what can't be loaded again by a name, and returns the settings of `Pretrained` that load it.

    Args:
        model: a model's name or folder, or a model of transformers or peft.
        processor: the model's processor or tokenizer, or None for the one of the model's name.
        folder: the folder below which the copies are written.
    """
    if isinstance(model, str | os.PathLike):
        require(processor is None, "A model's name brings its processor along. To use another, give a model.")
        return {"name": os.fspath(model)}
    require(
        hasattr(model, "save_pretrained"),
        f"tune takes a model's name, or a model of transformers or peft, and not a {type(model).__name__}.",
    )
    if not hasattr(model, "peft_config"):
        return {"name": _store_base_model(model, model.state_dict(), processor, folder)}

    require(
        not any(getattr(module, "merged", False) for module in model.modules()),
        "This model's adapter is merged into its weights, so it would count twice. Call unmerge_adapter() "
        "or merge_and_unload() first.",
    )
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    weights = {
        name_without_lora(name): tensor for name, tensor in base.state_dict().items() if not is_lora(name)
    }
    return {
        "name": str(_store_by_content(folder, "adapter", partial(_write_adapter, model))),
        "base": _store_base_model(base, weights, processor, folder),
    }


def _label_with_splits(rows: Any, validation: Any) -> Iterator[Any]:
    """Yields all rows. If there are several splits, each row gets the column "split"."""
    rows_by_split = rows if isinstance(rows, Mapping) else {"train": rows}
    if validation is not None:
        rows_by_split = {**rows_by_split, "val": validation}
    for name, split_rows in rows_by_split.items():
        split = name.partition("_")[0]  # A name may be "train_sft", for example.
        for row in split_rows:
            if len(rows_by_split) > 1 and isinstance(row, Mapping):
                yield {**row, "split": split}
            else:
                yield row


def _write_adapter(model: Any, target: Path) -> None:
    """Saves a peft model's adapter, so that the same adapter always gives the same files."""
    model.save_pretrained(target)
    require((target / ADAPTER_CONFIG).exists(), "tune takes a model with one adapter, named 'default'.")
    config = json.loads((target / ADAPTER_CONFIG).read_bytes())
    config["init_lora_weights"] = True  # PiSSA and its like have changed the base already.
    if isinstance(config["target_modules"], list):  # peft writes a set, in another order each time.
        config["target_modules"].sort()
    (target / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True))
    (target / "README.md").unlink(missing_ok=True)


def _store_base_model(model: Any, weights: Params, processor: Any, folder: Path) -> str:
    """Returns the name that the model was loaded from if it still is that model, and otherwise a copy's."""
    from transformers.initialization import no_init_weights

    usual_class = find_model_class(model.config)._model_mapping.get(type(model.config), None)
    require(
        type(model) is usual_class,
        f"{find_model_class(model.config).__name__} wouldn't build this {type(model).__name__} from its "
        "config. Give tune the model's name, or train it with purestep.fit.",
    )
    name = model.name_or_path
    if processor is None:
        require(
            name, "This model wasn't loaded by a name, so give its processor or its tokenizer as `processor`."
        )
        if _equals_published_model(model, weights):
            return name
        processor = find_processor_class(model.config).from_pretrained(name)

    def write(target: Path) -> None:
        with no_init_weights():  # The model itself may have an adapter's layers.
            plain_model = find_model_class(model.config).from_config(copy.deepcopy(model.config))
        plain_model.load_state_dict(weights, assign=True)
        plain_model.tie_weights()
        with hide_progress_bars():
            plain_model.save_pretrained(target)
        model.generation_config.to_json_file(target / "generation_config.json")
        processor.save_pretrained(target)

    return str(_store_by_content(folder, "model", write))


def _equals_published_model(model: Any, weights: Params) -> bool:
    """Returns whether loading the model's name again gives the same configuration and these weights."""
    from transformers import AutoConfig

    with suppress(OSError, ValueError), hide_progress_bars():
        if type(AutoConfig.from_pretrained(model.name_or_path)) is not type(model.config):
            return False  # The model is one part of the published one, such as its language model.
        published = find_model_class(model.config).from_pretrained(model.name_or_path, dtype=model.dtype)
        published_weights = published.state_dict()
        return (
            _describe_config(published.config) == _describe_config(model.config)
            and published_weights.keys() == weights.keys()
            and all(published_weights[name].equal(tensor.cpu()) for name, tensor in weights.items())
        )
    return False


def _describe_config(config: Any) -> str:
    """Returns the config as text, without what only says how the model is run."""
    return re.sub(r'"(dtype|use_cache)": [^,\n]*', "", config.to_json_string(use_diff=False))


def _store_by_content(folder: Path, kind: str, write: Callable[[Path], None]) -> Path:
    """Returns a folder that `write` has filled. It is named by its content, so that none is overwritten."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, kind)
        draft.mkdir()
        write(draft)
        files = sorted(path for path in draft.rglob("*") if path.is_file())
        digest = hash_parts(
            (file.name.encode() + bytes.fromhex(hash_file(file)) for file in files), digits=12
        )
        target = folder.resolve() / f"{kind}-{digest}"
        if not target.exists():
            draft.rename(target)
    return target
