"""Loads starting weights into a model: from a run, an export, safetensors or a PyTorch file."""

import logging
import pickle
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from zipfile import is_zipfile

import safetensors.torch
import torch
from torch import Tensor, nn

from purestep.core.adapters import ADAPTER, is_lora, name_without_lora
from purestep.core.lazy_tensors import as_lazy, is_lazy, materialize
from purestep.core.patterns import outline_names
from purestep.core.trees import Params
from purestep.runtime.process_group import ProcessGroup
from purestep.stage import Weights
from purestep.store.checkpoints import last_trained_stage
from purestep.store.export_format import verify_export
from purestep.store.run_folder import EXPORT_DESCRIPTION, EXPORTED_WEIGHTS, RunFolder
from purestep.utils.errors import UserError, join_some, require

log = logging.getLogger("purestep")

_ROW = re.compile(r"\[\d+\]$")  # A new name such as "table[2]" stands for one row of a tensor.
# These have an entry for each position of a text, so their length follows the data.
_POSITION_TABLES = ("decoder.positions.weight", "*embeddings.position_embeddings.weight")
_POSITION_BUFFERS = ("*embeddings.position_ids", "*embeddings.token_type_ids")
# Parts of names that may stay new in an encoder whose other tensors are loaded.
_OPTIONAL = {ADAPTER, "pooler", "mask_token"}


def read_weights(wanted: Weights, readers: ProcessGroup | None = None) -> tuple[Params, str]:
    """Reads the weights at `wanted.path`. Of a run, those are the best of `wanted.stage`.

    If there are `readers`, all of them must make the call, and a run's weights are lazy.

    Returns:
        The tensors on the CPU under their stored names, and their origin in words for a message.
    """
    path = Path(str(wanted.path)).expanduser()
    require(path.exists(), f"There are no weights at {path}: it doesn't exist.")
    is_for_transformers = any(
        (path / name).exists() for name in ("adapter_config.json", "generation_config.json")
    )
    require(
        not (is_for_transformers and (path / EXPORT_DESCRIPTION).exists()),
        f"{path} is an export for transformers. To start from it, give Weights.path its run, or give "
        "Pretrained.name the export.",
    )
    if path.is_dir() and not (path / EXPORTED_WEIGHTS).exists():
        checkpoints = last_trained_stage(RunFolder.open(path), wanted.stage)
        step = checkpoints.best_step()
        if note := checkpoints.untrained_note():
            log.warning(note)
        weights = replace(checkpoints, readers=readers).read_model_state(step).weights()
        return weights, f"{path} (stage {checkpoints.stage}, step {step})"
    require(wanted.stage is None, f"Weights.stage needs a run folder, and {path} is none.")
    if (path / EXPORT_DESCRIPTION).exists():
        verify_export(path)
    return _read_file(path / EXPORTED_WEIGHTS if path.is_dir() else path), str(path)


def _read_file(path: Path) -> Params:
    """Returns the tensors of a safetensors file or of a PyTorch file, and unpickles nothing else."""
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        if is_safetensors:
            return safetensors.torch.load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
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


def map_names(names: Iterable[str], wanted: Weights, layouts: Sequence[str] = ()) -> dict[str, str]:
    """Returns the model's name for each stored name that is included.

    Args:
        names: the names of the stored tensors.
        wanted: the user's rules and patterns.
        layouts: the task's own "old->new" rules, which come after the user's.

    Example:
        >>> wanted = Weights(rename=["visual.->backbone."], exclude=["head.*"])
        >>> map_names(["module.visual.weight", "head.weight"], wanted)
        {'module.visual.weight': 'backbone.weight'}
    """
    rules = [[part.strip() for part in rule.split("->")] for rule in (*wanted.rename, *layouts)]
    chosen = {}
    for stored in names:
        name = stored.removeprefix("module.")
        for old, new in rules:
            if name.startswith(old):
                name = new + name.removeprefix(old)
                break
        if _is_chosen(name, wanted):
            chosen[stored] = name
    return chosen


def _is_chosen(name: str, wanted: Weights) -> bool:
    return _matches(name, wanted.include) and not _matches(name, wanted.exclude)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(_ROW.sub("", name), pattern) for pattern in patterns)


def _split_into_rows(targets: Params, names: Collection[str]) -> Params:
    """Returns `targets`, with views of a tensor's rows in its place if `names` has one of these rows."""
    split = {_ROW.sub("", name) for name in names if _ROW.search(name)}
    places: Params = {}
    for name, tensor in targets.items():
        if name in split and tensor.ndim:
            require(name not in names, f"Weights.rename maps tensors both to {name} and to one of its rows.")
            tensor = targets[name] = materialize(tensor)
            places |= {f"{name}[{row}]": tensor[row] for row in range(len(tensor))}
        else:
            places[name] = tensor
    return places


def load_into_(
    targets: Params,
    stored: Params,
    origin: str,
    wanted: Weights,
    layouts: Sequence[str] = (),
    other_vocabularies: Collection[str] = (),
) -> set[str]:
    """Overwrites the tensors of a model that `stored` has, and logs what was loaded, left new and unused.

    Args:
        targets: the model's tensors, by name. A lazy one is replaced in this dictionary instead.
        stored: the tensors from `read_weights`, under their stored names.
        origin: where they are from, for messages.
        wanted: the user's rules and patterns.
        layouts: the task's own "old->new" rules, which come after the user's.
        other_vocabularies: patterns of the tensors whose rows `stored` may number otherwise than this run.

    Returns:
        The names of the targets that have been loaded whole.

    Raises:
        UserError: if nothing matches, a shape differs, or a rule or a pattern has no effect.
    """
    _require_effect(wanted, stored, targets, layouts, origin)
    renamed = map_names(stored, wanted, layouts)
    whole_targets = targets
    targets = _split_into_rows(targets, renamed.values())
    # A layer's own weights fit whether or not LoRA has wrapped it.
    by_plain_name = {name_without_lora(name): name for name in targets}
    pairs = {
        old: by_plain_name[name_without_lora(new)]
        for old, new in renamed.items()
        if name_without_lora(new) in by_plain_name
    }
    _require_place_for_lora(renamed, pairs, origin)
    require(
        pairs,
        f"Nothing in {origin} matches the model. It has {outline_names(stored)}, and the model has "
        f"{outline_names(targets)}. Give rules such as Weights.rename=['old.->new.'].",
    )
    twice = [name for name, count in Counter(pairs.values()).items() if count > 1]
    require(not twice, f"Weights.rename maps several tensors of {origin} to {join_some(twice)}.")
    numbered = [_ROW.sub("", name) for name in pairs.values() if _matches(name, other_vocabularies)]
    require(
        wanted.same_vocabulary or not numbered,
        f"{origin} may have another vocabulary than this run, and then the rows of {join_some(numbered)} "
        f"would stand for the wrong words or classes. Leave them out with Weights.exclude={numbered[:5]}, "
        "or, if you know that it is the same, bind Weights.same_vocabulary=True.",
    )
    _copy_pairs_(targets, stored, pairs, origin)
    whole_targets |= {name: tensor for name, tensor in targets.items() if name in whole_targets}
    _log_loading(targets, stored, pairs, origin)
    return {new for old, new in pairs.items() if stored[old].numel() >= targets[new].numel()}


def _require_place_for_lora(renamed: dict[str, str], pairs: dict[str, str], origin: str) -> None:
    """Refuses to load a layer that LoRA had wrapped into a plain one, which would lose what LoRA learned.

    Both dictionaries go by the stored names. `renamed` has the new names, and `pairs` the model's.
    """
    unwrapped = {renamed[old].rsplit(".", 2)[0] for old, new in pairs.items() if len(new) < len(renamed[old])}
    lost = [name for name in renamed.values() if is_lora(name) and name.rsplit(".", 3)[0] in unwrapped]
    require(
        not lost,
        f"{origin} has LoRA weights that this model has no place for: {join_some(lost, 2)}. Bind the same "
        "Stage.lora, or leave them out with Weights.exclude=['*.lora_*'].",
    )


def _copy_pairs_(targets: Params, stored: Params, pairs: dict[str, str], origin: str) -> None:
    """Copies each stored tensor into the target that `pairs` names, or none if a shape doesn't fit."""
    parts = {new: _common_positions(new, stored[old], targets[new]) for old, new in pairs.items()}
    misfits = [
        f"{new} (stored {list(stored[old].shape)}, needed {list(targets[new].shape)})"
        for old, new in pairs.items()
        # A table of one row is a vector.
        if not parts[new] and stored[old].shape not in (targets[new].shape, (1, *targets[new].shape))
    ]
    require(
        not misfits,
        f"{origin} has other shapes: {join_some(misfits, 3)}. Bind the sizes that it was trained with, or "
        "leave these out with Weights.exclude.",
    )
    for old, new in pairs.items():
        if part := parts[new]:
            targets[new] = materialize(targets[new])
            targets[new][part].copy_(stored[old][part])
        elif is_lazy(targets[new]):
            targets[new] = as_lazy(stored[old].reshape(targets[new].shape), targets[new].dtype)
        else:
            targets[new].copy_(stored[old].reshape(targets[new].shape))


def _log_loading(targets: Params, stored: Params, pairs: dict[str, str], origin: str) -> None:
    loaded = set(pairs.values())
    report = {
        "loaded": list(pairs.values()),
        "left new": [name for name in targets if name not in loaded],
        "unused": [name for name in stored if name not in pairs],
    }
    lines = (
        f"\n  {what}: {len(names)} tensors ({outline_names(names)})"
        for what, names in report.items()
        if names
    )
    log.info(f"Weights from {origin}:{''.join(lines)}")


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
    """Overwrites the tensors of a backbone, and refuses if one stays new that the user hasn't left out.

    Args:
        backbone: its tensors, by name.
        wanted: the weights to load, with the user's rules and patterns.
        layouts: the task's own "old->new" rules, which come after the user's.
    """
    stored, origin = read_weights(wanted)
    load_into_(backbone, stored, origin, wanted, layouts)
    _require_whole(_needed_names(backbone, wanted), stored, origin, wanted, layouts)


def require_whole_encoders(model: nn.Module, wanted: Weights, layouts: Sequence[str]) -> None:
    """Refuses weights that lack a tensor of one of the model's backbones or text encoders.

    An encoder that is pretrained may be left out as a whole. So may a user's own `backbone` or `encoder`,
    since there is no telling whether it is.

    Args:
        model: the model that is to start from the weights.
        wanted: the weights, with the user's rules and patterns.
        layouts: the task's own "old->new" rules, which come after the user's.
    """
    encoders = {
        prefix: module for prefix, module in model.named_modules() if hasattr(module, "is_pretrained_encoder")
    }
    if not encoders:
        encoders = {name: child for name, child in model.named_children() if name in ("backbone", "encoder")}
    if not encoders:
        return
    stored, origin = read_weights(wanted)
    loaded = set(map(name_without_lora, map_names(stored, wanted, layouts).values()))
    for prefix, encoder in encoders.items():
        needed = _needed_names(encoder.state_dict(prefix=f"{prefix}." if prefix else ""), wanted)
        if not (getattr(encoder, "is_pretrained_encoder", True) and loaded.isdisjoint(needed)):
            _require_whole(needed, stored, origin, wanted, layouts)


def _needed_names(encoder: Params, wanted: Weights) -> list[str]:
    """Returns the names of the tensors that have to be loaded. Integers are counters or indices."""
    return [
        name_without_lora(name)
        for name, tensor in encoder.items()
        if tensor.is_floating_point()
        and not is_lora(name)
        and _OPTIONAL.isdisjoint(name.split("."))
        and _is_chosen(name, wanted)
        and _is_chosen(name_without_lora(name), wanted)
    ]


def _require_whole(
    needed: list[str], stored: Params, origin: str, wanted: Weights, layouts: Sequence[str]
) -> None:
    loaded = {name_without_lora(_ROW.sub("", name)) for name in map_names(stored, wanted, layouts).values()}
    missing = [name for name in needed if name not in loaded]
    if not missing:
        return
    patterns = dict.fromkeys(_widest_pattern(name, loaded) for name in missing)
    raise UserError(
        f"{origin} lacks {len(missing)} of the {len(needed)} tensors of an encoder, which would stay new: "
        f"{join_some(missing, 3)}. It has {outline_names(stored)}. If it names them otherwise, bind "
        "@Weights() with Weights.path and rules such as Weights.rename=['old.->new.']. If they are meant "
        f"to stay new, bind it with Weights.exclude={[*wanted.exclude, *patterns]}."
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
    wanted: Weights, stored: Params, targets: Params, layouts: Sequence[str], origin: str
) -> None:
    """Refuses a rule or a pattern that matches nothing, which is nearly always a typing mistake."""
    for rule in wanted.rename:
        prefix = rule.partition("->")[0].strip()
        require(
            any(name.removeprefix("module.").startswith(prefix) for name in stored),
            f"The rule {rule!r} renames nothing in {origin}, which has {outline_names(stored)}.",
        )
    names = map_names(stored, Weights(rename=wanted.rename), layouts).values()
    for pattern in (*wanted.include, *wanted.exclude):
        # An exclusion may also name the model's tensors that are meant to stay new.
        candidates = (
            [*names, *targets, *map(name_without_lora, targets)] if pattern in wanted.exclude else names
        )
        require(
            any(_matches(name, [pattern]) for name in candidates),
            f"The pattern {pattern!r} matches nothing in {origin}, which has {outline_names(names)}.",
        )
