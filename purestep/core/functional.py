"""Runs ordinary code on a module whose tensors come from a `TrainState`."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from purestep.core.holding import Holder
from purestep.core.trees import Params, Tree, has_list_kernels
from purestep.core.vmapping import is_transformed
from purestep.utils.errors import UserError, require_choice, some

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Caller(nn.Module):
    """`functional_call` only calls `forward`. Through this one it can call any function."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Tree]) -> Tree:
        return function()


def functional(
    model: nn.Module, function: Callable[[Any, Tree], Tree], precision: str
) -> Callable[[Params, Tree], Tree]:
    """Turns `function(model, batch)` into `apply(weights, batch)`, which may overwrite buffers.

    Only `torch.func` can differentiate it with respect to the weights.
    """
    require_choice("precision", precision, DTYPES)
    caller, holder = Caller(model), Holder(model)
    # Ties are looked up once here, where functional_call would search for them on every call.
    sources = {f"model.{path}": name for path, name in _first_names(model).items()}

    def apply(weights: Params, batch: Tree) -> Tree:
        def call() -> Tree:
            with autocast(next(iter(weights.values())).device, precision):
                return function(model, batch)

        if not is_transformed():
            with holder.holding(weights):
                return holder.without_own_tensors(call())
        swapped = {path: weights[name] for path, name in sources.items()}
        result = torch.func.functional_call(caller, swapped, (call,), tie_weights=False)
        # A module may assign a new tensor to a buffer instead of writing into it.
        weights.update({name: swapped[path] for path, name in sources.items() if path == f"model.{name}"})
        return result

    return apply


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    """Returns the context in which a forward pass of that precision runs."""
    if precision == "fp32":
        return nullcontext()
    # Autocast's cache would hand a weight that was cast under no_grad to the differentiated pass.
    return torch.autocast(device.type, DTYPES[precision], cache_enabled=False)


def _first_names(model: nn.Module) -> dict[str, str]:
    """For each attribute that holds a tensor, the name which that tensor has in a state."""
    names = {id(tensor): name for name, tensor in [*model.named_parameters(), *model.named_buffers()]}
    return {
        path: names[id(tensor)]
        for prefix, module in model.named_modules()
        for members in (module.named_parameters, module.named_buffers)
        for path, tensor in members(prefix, recurse=False, remove_duplicate=False)
    }


@contextmanager
def mode(model: nn.Module, training: bool, frozen: Collection[str] = ()) -> Iterator[None]:
    """Sets train or eval mode for a while.

    In training, a part that the user has put into eval mode stays there, unless the whole model is in it.
    So does a layer whose statistics are `frozen`.
    """
    modules = list(model.named_modules())
    before = [module.training for _, module in modules]
    has_own_modes = training and any(before)
    try:
        # A class may override `train` to keep some of its layers in eval mode.
        if not has_own_modes or any(type(module).train is not nn.Module.train for _, module in modules):
            model.train(training)
        for (name, module), was_training in zip(modules, before, strict=True):
            is_frozen = frozen and f"{name}.running_mean".lstrip(".") in frozen
            if module.training and (is_frozen or (has_own_modes and not was_training)):
                module.training = False
        yield
    finally:
        for (_, module), was_training in zip(modules, before, strict=True):
            if module.training != was_training:
                module.training = was_training


@contextmanager
def refusing_writes(weights: Params, why: str) -> Iterator[None]:
    """Raises if the forward pass has overwritten one of `weights`, as `Embedding(max_norm=...)` does."""
    watched = weights if has_list_kernels() else {}
    versions = [tensor._version for tensor in watched.values()]
    yield
    if written := [
        name for (name, x), old in zip(watched.items(), versions, strict=True) if x._version != old
    ]:
        raise UserError(f"The forward pass overwrites the weight {some(written)}. {why}")
