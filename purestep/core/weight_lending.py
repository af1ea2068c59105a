"""Puts a state's tensors into a module's own parameters and buffers, for the length of a `with` block.

The parameters stay the same objects, and only their memory changes. So `backward()` works on the module as in
any loop, and so does a list of its parameters that was made beforehand.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from purestep.core.trees import Params, Tree, map_tensors, tensors_in

_shares_memory: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]

Place = tuple[dict[str, Any], str]  # a module's table of parameters or of buffers, and a key in it


class Holder:
    """Knows where `model` keeps each tensor of a state. A tied weight has several places."""

    def __init__(self, model: nn.Module) -> None:
        names = {id(tensor): name for name, tensor in [*model.named_parameters(), *model.named_buffers()]}
        self._recurrent_layers = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
        self._places: dict[str, list[Place]] = defaultdict(list)
        for module in model.modules():
            tables: list[dict[str, Any]] = [module._parameters, module._buffers]
            for table in tables:
                for key, tensor in table.items():
                    if tensor is not None:
                        self._places[names[id(tensor)]].append((table, key))

    def tensor(self, name: str) -> Tensor:
        """Returns the module's parameter or buffer of that name, as it is now."""
        table, key = self._places[name][0]
        return table[key]

    def without_own_tensors(self, result: Tree) -> Tree:
        """Returns `result` with aliases in place of the module's own tensors, which `holding` takes back."""
        own_ids = {id(self.tensor(name)) for name in self._places}
        if own_ids.isdisjoint(map(id, tensors_in(result))):
            return result
        return map_tensors(lambda tensor: tensor.detach() if id(tensor) in own_ids else tensor, result)

    @contextmanager
    def holding(self, weights: Params, trained: Collection[str] = ()) -> Iterator[None]:
        """Within the block the module computes with `weights`, of which the `trained` get a `.grad`.

        What the block writes in place reaches `weights`, and raises that tensor's version. Where it gives
        the module another tensor instead, that one takes its place in the dictionary.
        """
        loans = []
        # On CUDA this method moves the weights into new memory, which would count as overwriting them.
        silenced = [layer for layer in self._recurrent_layers if "flatten_parameters" not in vars(layer)]
        try:
            for layer in silenced:
                vars(layer)["flatten_parameters"] = _do_nothing
            for name, places in self._places.items():
                original, weight = self.tensor(name), weights[name]
                lent = original
                if original.is_meta != weight.is_meta:  # torch can't give such a tensor other memory.
                    lent = (
                        nn.Parameter(weight, False) if isinstance(original, nn.Parameter) else weight.detach()
                    )
                    for table, key in places:
                        table[key] = lent
                loans.append((name, original, lent, lent.data, lent.grad, lent.requires_grad, lent._version))
                lent.grad, lent.data = None, weight
                if lent.requires_grad != (name in trained):
                    lent.requires_grad = name in trained
            yield
        finally:
            for layer in silenced:
                vars(layer).pop("flatten_parameters", None)
            for name, original, lent, data, grad, requires_grad, version in loans:
                latest = self.tensor(name)
                if lent._version != version:
                    torch.autograd.graph.increment_version(weights[name])
                if latest is not lent or not _shares_memory(lent, weights[name]):
                    weights[name] = latest.detach()
                lent.grad = None
                lent.data = data
                lent.grad = grad
                if lent.requires_grad != requires_grad:
                    lent.requires_grad = requires_grad
                for table, key in self._places[name]:
                    table[key] = original


def _do_nothing() -> None:
    pass
