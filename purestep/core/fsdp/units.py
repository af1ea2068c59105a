"""Chooses a model's units: the layers whose weights are gathered only while they run.

All other weights form the *root*, which is gathered for the whole of a pass.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from torch import nn

from purestep.core.adapters import find_language_model
from purestep.core.fsdp.pieces import can_split
from purestep.core.patterns import match_any

ROOT = ""
_CONTAINERS = (nn.ModuleList, nn.Sequential)
_NAMES_OF_NESTED_STACKS = ("blocks", "layers")


def find_units(model: nn.Module, patterns: Sequence[str] | None, frozen: Collection[str]) -> list[str]:
    """Returns the names of a model's units, in the model's order. None lies inside another.

    Args:
        model: the model, with any adapters.
        patterns: of the units' names. With None, the units are the repeated layers of the model's lists.
        frozen: the names of the weights that don't train.

    Example:
        >>> encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 2)
        >>> find_units(encoder, None, frozen=())
        ['layers.0', 'layers.1']
    """
    modules = dict(model.named_modules())
    del modules[ROOT]
    if patterns is None:
        names = [name for name in _list_repeated_layers(model, "") if name in modules]
        return _without_trained_towers(model, names, frozen)
    # A list is never called, so a pattern that reaches one means its members.
    called = {
        name: module for name, module in modules.items() if type(module).forward is not nn.Module.forward
    }
    chosen = set(match_any(patterns, called, "fsdp_units"))
    prefixes = tuple(f"{name}." for name in chosen)
    return [name for name in modules if name in chosen and not name.startswith(prefixes)]


def _list_repeated_layers(module: nn.Module, prefix: str) -> Iterator[str]:
    children = {name: child for name, child in module.named_children() if list(child.parameters())}
    counts = Counter(type(child) for child in children.values())
    for name, child in children.items():
        is_only_block = isinstance(module, nn.ModuleList) and bool(list(child.children()))
        is_layer = isinstance(module, _CONTAINERS) and (counts[type(child)] > 1 or is_only_block)
        inner_layers = list(_list_repeated_layers(child, f"{prefix}{name}."))
        if is_layer and not isinstance(child, nn.ModuleList) and not (inner_layers and _is_stage(child)):
            yield f"{prefix}{name}"
        else:
            yield from inner_layers


def _is_stage(module: nn.Module) -> bool:
    """Returns whether a list's member is a stack of blocks itself, as in a ResNet or a Swin Transformer.

    Other lists inside a layer, such as a mixture's experts, aren't called for every input.
    """
    if isinstance(module, nn.Sequential):
        return all(list(child.children()) for child in module.children() if list(child.parameters()))
    return any(isinstance(getattr(module, name, None), _CONTAINERS) for name in _NAMES_OF_NESTED_STACKS)


def _without_trained_towers(model: nn.Module, names: list[str], frozen: Collection[str]) -> list[str]:
    """Leaves a generative model's vision tower in the root if it trains, since a shard may have no image."""
    config = getattr(model, "config", None)
    if not hasattr(model, "get_decoder") or getattr(config, "is_encoder_decoder", False):
        return names
    language_modules = set(find_language_model(model).modules())
    kept = []
    for name in names:
        unit = model.get_submodule(name)
        if unit in language_modules or all(weight in frozen for weight, _ in unit.named_parameters(name)):
            kept.append(name)
    return kept


def assign_weights(model: nn.Module, units: Sequence[str], processes: int) -> dict[str, list[str]]:
    """Returns the names of the parameters that are split, by their unit's name or `ROOT`, which comes first.

    A parameter that a unit shares with another part of the model belongs to the root.

    Args:
        model: the model.
        units: what `find_units` has returned. Those without a split parameter are left out.
        processes: the number of processes.
    """
    units_by_id: dict[int, set[str]] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        unit = next((unit for unit in units if name.startswith(f"{unit}.")), ROOT)
        units_by_id.setdefault(id(param), set()).add(unit)
    names_by_unit: dict[str, list[str]] = {unit: [] for unit in (ROOT, *units)}
    for name, param in model.named_parameters():
        if can_split(param.shape, processes):
            holders = units_by_id[id(param)]
            names_by_unit[min(holders) if len(holders) == 1 else ROOT].append(name)
    return {unit: names for unit, names in names_by_unit.items() if names or unit == ROOT}
