"""Runs ordinary code on a module whose tensors come from a `TrainState`, in a chosen precision and mode."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from purestep.core.trees import Params, Tree
from purestep.core.vmap_support import is_transformed
from purestep.core.weight_lending import WeightLender
from purestep.core.weight_places import get_weights
from purestep.utils.errors import require_choice

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Caller(nn.Module):
    """A wrapper of a model through which `functional_call` can call any function, and not only `forward`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Tree]) -> Tree:
        """Returns `function()`."""
        return function()


def make_functional(
    model: nn.Module, function: Callable[[Any, Tree], Tree], precision: str
) -> Callable[[Params, Tree], Tree]:
    """Turns `function(model, batch)` into `apply(weights, batch)`.

    `weights` are all the model's tensors, by their names in a state. `apply` may overwrite the buffers among
    them. Only `torch.func` can differentiate it with respect to the weights.

    Args:
        model: gives the structure. Its tensors stay as they are.
        function: any code that uses the model.
        precision: "fp32", or "bf16" or "fp16" under autocast.

    Example:
        >>> import torch
        >>> apply = make_functional(torch.nn.Linear(2, 1, bias=False), lambda model, x: model(x), "fp32")
        >>> apply({"weight": torch.ones(1, 2)}, torch.tensor([2.0, 3.0]))
        tensor([5.])
    """
    require_choice("precision", precision, DTYPES)
    caller = Caller(model)
    lender = WeightLender(model)
    # Ties are looked up once here, where functional_call would search for them on every call.
    names = {f"model.{path}": name for path, name in _map_paths_to_names(model).items()}

    def apply(weights: Params, batch: Tree) -> Tree:
        def call() -> Tree:
            with autocast(next(iter(weights.values())).device, precision):
                return function(model, batch)

        if not is_transformed():
            with lender.lend(weights):
                return lender.detach_module_tensors(call())
        swapped = {path: weights[name] for path, name in names.items()}
        result = torch.func.functional_call(caller, swapped, (call,), tie_weights=False)
        # A module may assign a new tensor to a buffer instead of writing into it.
        weights.update({name: swapped[path] for path, name in names.items() if path == f"model.{name}"})
        return result

    return apply


def _map_paths_to_names(model: nn.Module) -> dict[str, str]:
    """Returns the name that each tensor has in a state, by the path of each attribute that holds it."""
    names_by_id = {id(tensor): name for name, tensor in get_weights(model).items()}
    names = {}
    for prefix, module in model.named_modules():
        for list_members in (module.named_parameters, module.named_buffers):
            for path, tensor in list_members(prefix, recurse=False, remove_duplicate=False):
                names[path] = names_by_id[id(tensor)]
    return names


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    """Returns the context in which a forward pass on `device` runs in `precision`."""
    if precision == "fp32":
        return nullcontext()
    # Autocast's cache would hand a weight that was cast under no_grad to the differentiated pass.
    return torch.autocast(device.type, DTYPES[precision], cache_enabled=False)


@contextmanager
def use_mode(model: nn.Module, training: bool, frozen: Collection[str] = ()) -> Iterator[None]:
    """Puts the model into train or eval mode for the length of the block.

    Args:
        model: the model. Each of its modules gets its earlier mode back afterwards.
        training: True for train mode. A part that the user has put into eval mode then stays there, unless
            the whole model is in eval mode.
        frozen: the names of the frozen weights. A layer whose statistics are among them stays in eval mode.
    """
    modules = list(model.named_modules())
    earlier_modes = [module.training for _, module in modules]
    keeps_users_modes = training and any(earlier_modes)
    try:
        # A class may override `train` to keep some of its layers in eval mode.
        if not keeps_users_modes or any(type(module).train is not nn.Module.train for _, module in modules):
            model.train(training)
        for (name, module), was_training in zip(modules, earlier_modes, strict=True):
            is_frozen = frozen and f"{name}.running_mean".lstrip(".") in frozen
            if module.training and (is_frozen or (keeps_users_modes and not was_training)):
                module.training = False
        yield
    finally:
        for (_, module), was_training in zip(modules, earlier_modes, strict=True):
            if module.training != was_training:
                module.training = was_training
