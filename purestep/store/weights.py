"""The one loader of other weights: from a run, an export, safetensors or a PyTorch file."""

import logging
import pickle
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from purestep.base.errors import UserError, require, some
from purestep.core.adapters import is_lora, without_lora
from purestep.core.patterns import outline
from purestep.core.trees import Params
from purestep.store.checkpoints import last_trained_stage, state_in
from purestep.store.export_format import verified_description
from purestep.store.run_folder import EXPORT_DESCRIPTION, EXPORTED_WEIGHTS, RunFolder
from purestep.tasks.interface import Weights

log = logging.getLogger("purestep")

_ROW = re.compile(r"\[\d+\]$")  # A new name such as "table[2]" stands for one row of a tensor.


def read_weights(wanted: Weights) -> tuple[Params, str]:
    """The tensors under their stored names, and where they are from."""
    path = Path(str(wanted.path)).expanduser()
    require(path.exists(), f"There are no weights at {path}: it doesn't exist.")
    require(
        not any((path / name).exists() for name in ("adapter_config.json", "generation_config.json"))
        or not (path / "export.json").exists(),
        f"{path} is an export for transformers. To start from it, give Weights.path its run, or give "
        "Pretrained.name the export.",
    )
    if path.is_dir() and not (path / EXPORTED_WEIGHTS).exists():
        checkpoints = last_trained_stage(RunFolder.existing(path), wanted.stage)
        step = checkpoints.best_step()
        if note := checkpoints.untrained_note():
            log.warning(note)
        weights = state_in(checkpoints.read(step)[0]).averaged().weights()
        return weights, f"{path} (stage {checkpoints.stage}, step {step})"
    require(wanted.stage is None, f"Weights.stage needs a run folder, and {path} is none.")
    if (path / EXPORT_DESCRIPTION).exists():
        verified_description(path)
    return read_file(path / EXPORTED_WEIGHTS if path.is_dir() else path), str(path)


def read_file(path: Path) -> Params:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        if is_safetensors:
            return safetensors.torch.load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} is not a file of tensors alone, and loading other Python objects could run any code. "
            "If it is a checkpoint that you trust, save its state_dict to a file of its own."
        ) from None
    except Exception as error:  # torch passes on whatever zipfile or its own reader raises.
        raise UserError(f"Can't read {path} as safetensors or as a PyTorch file: {error}") from None
    while isinstance(content, Mapping) and (inner := _state_dict_key(content)):
        content = content[inner]
    items = content.items() if isinstance(content, Mapping) else ()
    tensors = {str(name): value for name, value in items if isinstance(value, Tensor)}
    require(tensors, f"{path} holds no state_dict, on its own or under 'model' or 'state_dict'.")
    return tensors


def _state_dict_key(content: Mapping[str, object]) -> str | None:
    keys = ("model", "state_dict", "model_state_dict")
    return next((key for key in keys if isinstance(content.get(key), Mapping)), None)


def new_names(names: Iterable[str], wanted: Weights, layouts: Sequence[str] = ()) -> dict[str, str]:
    """For each stored name that is included, its new one. The task's `layouts` follow the user's rules."""
    rules = [[part.strip() for part in rule.split("->")] for rule in (*wanted.rename, *layouts)]
    chosen = {}
    for stored in names:
        name = stored.removeprefix("module.")
        name = next((new + name.removeprefix(old) for old, new in rules if name.startswith(old)), name)
        if _matches(name, wanted.include) and not _matches(name, wanted.exclude):
            chosen[stored] = name
    return chosen


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(_ROW.sub("", name), pattern) for pattern in patterns)


def _with_rows(own: Params, names: Collection[str]) -> Params:
    """`own`, with views of a tensor's rows in its place if `names` has one of these rows."""
    split = {_ROW.sub("", name) for name in names if _ROW.search(name)}
    places: Params = {}
    for name, tensor in own.items():
        if name in split and tensor.ndim:
            require(name not in names, f"Weights.rename maps tensors both to {name} and to one of its rows.")
            places |= {f"{name}[{row}]": tensor[row] for row in range(len(tensor))}
        else:
            places[name] = tensor
    return places


def load_into_(
    own: Params,
    stored: Params,
    source: str,
    wanted: Weights,
    layouts: Sequence[str] = (),
    other_vocabularies: Collection[str] = (),
) -> None:
    """Overwrites the tensors of `own` that `stored` has, and logs what was loaded, left new and unused.

    `other_vocabularies` are patterns of tensors whose rows the source may number otherwise than this run.
    """
    _require_effect(wanted, stored, layouts, source)
    named = new_names(stored, wanted, layouts)
    own = _with_rows(own, named.values())
    plain = {without_lora(name): name for name in own}
    # A layer's own weights fit whether or not LoRA has wrapped it.
    pairs = {old: plain[without_lora(new)] for old, new in named.items() if without_lora(new) in plain}
    unwrapped = {named[old].rsplit(".", 2)[0] for old, new in pairs.items() if len(new) < len(named[old])}
    lost = [name for name in named.values() if is_lora(name) and name.rsplit(".", 3)[0] in unwrapped]
    require(
        not lost,
        f"{source} has LoRA weights that this model has no place for: {some(lost, 2)}. Bind the same "
        "Stage.lora, or leave them out with Weights.exclude=['*.lora_*'].",
    )
    require(
        pairs,
        f"Nothing in {source} matches the model. It has {outline(stored)}, and the model has {outline(own)}. "
        "Give rules such as Weights.rename=['old.->new.'].",
    )
    twice = [name for name, count in Counter(pairs.values()).items() if count > 1]
    require(not twice, f"Weights.rename maps several tensors of {source} to {some(twice)}.")
    numbered = [_ROW.sub("", name) for name in pairs.values() if _matches(name, other_vocabularies)]
    require(
        wanted.same_vocabulary or not numbered,
        f"{source} may have another vocabulary than this run, and then the rows of {some(numbered)} would "
        f"stand for the wrong words or classes. Leave them out with Weights.exclude={numbered[:5]}, or, if "
        "you know that it is the same, bind Weights.same_vocabulary=True.",
    )
    misfits = [
        f"{new} (stored {list(stored[old].shape)}, needed {list(own[new].shape)})"
        for old, new in pairs.items()
        if stored[old].shape not in (own[new].shape, (1, *own[new].shape))  # A table of one row is a vector.
    ]
    require(
        not misfits,
        f"{source} has other shapes: {some(misfits, 3)}. Bind the sizes that it was trained with, or leave "
        "these out with Weights.exclude.",
    )
    for old, new in pairs.items():
        own[new].copy_(stored[old].reshape(own[new].shape))
    loaded = set(pairs.values())
    report = {
        "loaded": list(pairs.values()),
        "left new": [name for name in own if name not in loaded],
        "unused": [name for name in stored if name not in pairs],
    }
    lines = (
        f"\n  {what}: {len(names)} tensors ({outline(names)})" for what, names in report.items() if names
    )
    log.info(f"Weights from {source}:{''.join(lines)}")


def _require_effect(wanted: Weights, stored: Params, layouts: Sequence[str], source: str) -> None:
    """A rule or a pattern that matches nothing is nearly always a typing mistake."""
    for rule in wanted.rename:
        prefix = rule.partition("->")[0].strip()
        require(
            any(name.removeprefix("module.").startswith(prefix) for name in stored),
            f"The rule {rule!r} renames nothing in {source}, which has {outline(stored)}.",
        )
    names = new_names(stored, Weights(rename=wanted.rename), layouts).values()
    for pattern in (*wanted.include, *wanted.exclude):
        require(
            any(_matches(name, [pattern]) for name in names),
            f"The pattern {pattern!r} matches nothing in {source}, which has {outline(names)}.",
        )
