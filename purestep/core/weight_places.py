"""Finds a model's weights, the places in which its modules keep them, and the methods that may use them."""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from purestep.core.trees import Params

Place = tuple[dict[str, Any], str]  # a module's table of parameters or of buffers, and a key in it


def get_weights(model: nn.Module) -> Params:
    """Returns the model's parameters and buffers, under the names that `TrainState.weights` has."""
    return dict([*model.named_parameters(), *model.named_buffers()])


def map_places(model: nn.Module) -> dict[str, list[Place]]:
    """Returns the places of each of the `model`'s weights, by its name. A tied weight has several."""
    names = {id(tensor): name for name, tensor in get_weights(model).items()}
    places: dict[str, list[Place]] = defaultdict(list)
    for module in model.modules():
        tables: list[dict[str, Any]] = [module._parameters, module._buffers]
        for table in tables:
            for key, tensor in table.items():
                if tensor is not None:
                    places[names[id(tensor)]].append((table, key))
    return places


def get_placed(places: list[Place]) -> Tensor:
    """Returns the tensor that stands in a weight's `places` now."""
    table, key = places[0]
    return table[key]


def replace_weights_(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Puts `tensors` in the places of the `model`'s weights of the same names. A parameter stays one."""
    places = map_places(model)
    for name, tensor in tensors.items():
        old = get_placed(places[name])
        new = nn.Parameter(tensor, old.requires_grad) if isinstance(old, nn.Parameter) else tensor
        for table, key in places[name]:
            table[key] = new


def list_added_methods(module: nn.Module) -> list[str]:
    """Returns the public methods that the `module`'s class adds to its libraries', such as `encode`."""
    names = set()
    for kind in type(module).__mro__:
        if kind.__module__.split(".")[0] not in ("torch", "transformers"):
            names.update([name for name, member in vars(kind).items() if inspect.isfunction(member)])
    return sorted(name for name in names if not name.startswith("_") and not hasattr(nn.Module, name))
