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
from torch import Tensor, nn

from purestep.core.adapters import ADAPTER, is_lora, without_lora
from purestep.core.patterns import outline
from purestep.core.trees import Params
from purestep.store.checkpoints import last_trained_stage, state_in
from purestep.store.export_format import verified_description
from purestep.store.run_folder import EXPORT_DESCRIPTION, EXPORTED_WEIGHTS, RunFolder
from purestep.tasks.interface import Weights
from purestep.utils.errors import UserError, require, some

log = logging.getLogger("purestep")

_ROW = re.compile(r"\[\d+\]$")  # A new name such as "table[2]" stands for one row of a tensor.
# These have an entry for each position of a text, so their length follows the data.
_POSITION_TABLES = ("decoder.positions.weight", "*embeddings.position_embeddings.weight")
_POSITION_BUFFERS = ("*embeddings.position_ids", "*embeddings.token_type_ids")
# Parts of names that may stay new in an encoder whose other tensors are loaded.
_OPTIONAL = {ADAPTER, "pooler", "mask_token"}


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
        if _is_chosen(name, wanted):
            chosen[stored] = name
    return chosen


def _is_chosen(name: str, wanted: Weights) -> bool:
    return _matches(name, wanted.include) and not _matches(name, wanted.exclude)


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
    _require_effect(wanted, stored, own, layouts, source)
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
    parts = {new: _common_positions(new, stored[old], own[new]) for old, new in pairs.items()}
    misfits = [
        f"{new} (stored {list(stored[old].shape)}, needed {list(own[new].shape)})"
        for old, new in pairs.items()
        # A table of one row is a vector.
        if not parts[new] and stored[old].shape not in (own[new].shape, (1, *own[new].shape))
    ]
    require(
        not misfits,
        f"{source} has other shapes: {some(misfits, 3)}. Bind the sizes that it was trained with, or leave "
        "these out with Weights.exclude.",
    )
    for old, new in pairs.items():
        if part := parts[new]:
            own[new][part].copy_(stored[old][part])
        else:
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


def _common_positions(name: str, stored: Tensor, needed: Tensor) -> tuple[slice, ...] | None:
    """Returns the index of the positions that both have, if the tensors differ only in a text's length."""
    if "backbone" in name or not stored.ndim == needed.ndim == 2:
        return None
    if _matches(name, _POSITION_TABLES) and stored.shape[1] == needed.shape[1]:
        return (slice(min(len(stored), len(needed))),)
    if _matches(name, _POSITION_BUFFERS):
        return slice(1), slice(min(stored.shape[1], needed.shape[1]))
    return None


def load_backbone_(backbone: Params, wanted: Weights, layouts: Sequence[str]) -> None:
    """Overwrites the tensors of a backbone, and refuses if one stays new that `wanted` doesn't leave out."""
    stored, source = read_weights(wanted)
    load_into_(backbone, stored, source, wanted, layouts)
    _require_whole(_needed_names(backbone, wanted), stored, source, wanted, layouts)


def require_whole_encoders(model: nn.Module, wanted: Weights, layouts: Sequence[str]) -> None:
    """Refuses weights that lack a tensor of one of the model's backbones or text encoders.

    An encoder that is pretrained may be left out as a whole. So may a user's own `backbone` or `encoder`,
    since there is no telling whether it is.
    """
    encoders = {
        prefix: module for prefix, module in model.named_modules() if hasattr(module, "is_pretrained_encoder")
    }
    if not encoders:
        encoders = {name: child for name, child in model.named_children() if name in ("backbone", "encoder")}
    if not encoders:
        return
    stored, source = read_weights(wanted)
    loaded = set(map(without_lora, new_names(stored, wanted, layouts).values()))
    for prefix, encoder in encoders.items():
        needed = _needed_names(encoder.state_dict(prefix=f"{prefix}." if prefix else ""), wanted)
        if not (getattr(encoder, "is_pretrained_encoder", True) and loaded.isdisjoint(needed)):
            _require_whole(needed, stored, source, wanted, layouts)


def _needed_names(encoder: Params, wanted: Weights) -> list[str]:
    """Returns the names of the tensors that have to be loaded. Integers are counters or indices."""
    return [
        without_lora(name)
        for name, tensor in encoder.items()
        if tensor.is_floating_point()
        and not is_lora(name)
        and _OPTIONAL.isdisjoint(name.split("."))
        and _is_chosen(name, wanted)
        and _is_chosen(without_lora(name), wanted)
    ]


def _require_whole(
    needed: list[str], stored: Params, source: str, wanted: Weights, layouts: Sequence[str]
) -> None:
    loaded = {without_lora(_ROW.sub("", name)) for name in new_names(stored, wanted, layouts).values()}
    missing = [name for name in needed if name not in loaded]
    if not missing:
        return
    patterns = dict.fromkeys(_widest_pattern(name, loaded) for name in missing)
    raise UserError(
        f"{source} lacks {len(missing)} of the {len(needed)} tensors of an encoder, which would stay new: "
        f"{some(missing, 3)}. It has {outline(stored)}. If it names them otherwise, bind @Weights() with "
        f"Weights.path and rules such as Weights.rename=['old.->new.']. If they are meant to stay new, bind "
        f"it with Weights.exclude={[*wanted.exclude, *patterns]}."
    )


def _widest_pattern(name: str, loaded: Collection[str]) -> str:
    """Returns a pattern for the outermost module around the tensor `name` of which nothing is loaded."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        prefix = ".".join(parts[:depth]) + "."
        if not any(other.startswith(prefix) for other in loaded):
            return f"{prefix}*"
    return name


def _require_effect(
    wanted: Weights, stored: Params, own: Params, layouts: Sequence[str], source: str
) -> None:
    """A rule or a pattern that matches nothing is nearly always a typing mistake."""
    for rule in wanted.rename:
        prefix = rule.partition("->")[0].strip()
        require(
            any(name.removeprefix("module.").startswith(prefix) for name in stored),
            f"The rule {rule!r} renames nothing in {source}, which has {outline(stored)}.",
        )
    names = new_names(stored, Weights(rename=wanted.rename), layouts).values()
    for pattern in (*wanted.include, *wanted.exclude):
        # An exclusion may also name the model's tensors that are meant to stay new.
        candidates = [*names, *own, *map(without_lora, own)] if pattern in wanted.exclude else names
        require(
            any(_matches(name, [pattern]) for name in candidates),
            f"The pattern {pattern!r} matches nothing in {source}, which has {outline(names)}.",
        )
