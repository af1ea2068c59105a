"""Decides which of a model's weights are trained, and which are frozen."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor, nn

from purestep.core.adapters import Adapter
from purestep.core.patterns import match_any
from purestep.utils.errors import did_you_mean, require, require_int


def find_frozen_names(
    model: nn.Module,
    frozen: Sequence[str] = (),
    train_last: tuple[str, int] | None = None,
    freeze_untrained_statistics: bool = False,
) -> set[str]:
    """Returns the names of the parameters and buffers that never change in training.

    Everything trains unless one of these rules freezes it. A later rule overrules an earlier one.

    1. A weight that matches a pattern in `frozen` is frozen.
    2. With `freeze_untrained_statistics`, so are the buffers of a layer whose parameters need no gradient.
    3. `train_last` freezes a module's earlier layers, and trains its last ones.
    4. A bottleneck adapter trains.
    5. The buffers of a layer whose parameters are all frozen by now are frozen too.
    6. A parameter with `requires_grad=False` is frozen. That is how LoRA freezes its base model.

    Args:
        model: the model, with its adapters and LoRA layers already added.
        frozen: shell-style patterns of names, such as "backbone.*". Each must match something, unless it
            starts with "maybe:".
        train_last: a module's name and a number of layers, such as ("encoder.layers", 2).
        freeze_untrained_statistics: see rule 2. A stage with LoRA sets it: an adapter's file holds no
            BatchNorm statistics, so those of the base model must stay as they are.

    Returns:
        The names. A tied parameter is listed under each of its names.

    Example:
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2))
        >>> find_frozen_names(model, frozen=["0.*"])
        {'0.weight'}
    """
    tensors: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    tensors.update(model.named_buffers())
    # The keys are ids, so that a rule reaches a tied weight under any of its names.
    is_frozen = {id(tensor): False for tensor in tensors.values()}

    def set_frozen(module: nn.Module, value: bool) -> None:
        for tensor in (*module.parameters(), *module.buffers()):
            is_frozen[id(tensor)] = value

    for name in match_any(frozen, tensors, "frozen"):
        is_frozen[id(tensors[name])] = True

    if freeze_untrained_statistics:
        for buffer in _find_buffers_of_layers(model, lambda param: not param.requires_grad):
            is_frozen[id(buffer)] = True

    if train_last is not None:
        earlier_layers, last_layers = _split_layers(model, train_last)
        for layer in earlier_layers:
            set_frozen(layer, True)
        for layer in last_layers:
            set_frozen(layer, False)

    for module in model.modules():
        if isinstance(module, Adapter):
            set_frozen(module, False)

    for buffer in _find_buffers_of_layers(model, lambda param: is_frozen[id(param)]):
        is_frozen[id(buffer)] = True

    for param in model.parameters():
        if not param.requires_grad:
            is_frozen[id(param)] = True

    return {name for name, tensor in tensors.items() if is_frozen[id(tensor)]}


def _find_buffers_of_layers(model: nn.Module, condition: Callable[[Tensor], bool]) -> Iterator[Tensor]:
    """Yields the buffers of each layer that has parameters of its own, all of which meet `condition`."""
    for layer in model.modules():
        params = list(layer.parameters(recurse=False))
        if params and all(condition(param) for param in params):
            yield from layer.buffers(recurse=False)


def _split_layers(model: nn.Module, train_last: tuple[str, int]) -> tuple[list[nn.Module], list[nn.Module]]:
    """Returns the earlier layers and the last layers of the module that `train_last` names."""
    require(
        isinstance(train_last, list | tuple) and len(train_last) == 2,
        f"train_last must be a module's name and a number of layers, not {train_last!r}.",
    )
    name, count = train_last
    modules = dict(model.named_modules())
    require(name in modules, f"train_last: there is no module {name!r}.{did_you_mean(str(name), modules)}")
    require_int("train_last's number of layers", count, minimum=0)
    layers = [child for child in modules[name].children() if list(child.parameters())]
    require(count <= len(layers), f"train_last asks for {count} layers, but {name} has {len(layers)}.")
    first_trained = len(layers) - count
    return layers[:first_trained], layers[first_trained:]
