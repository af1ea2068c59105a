"""Lends a state's tensors to a module's parameters and buffers, for the length of a `with` block.

The parameters stay the same objects, and only their memory changes. So `backward()` works on the module as in
any loop, and so does a list of its parameters that was made beforehand.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from purestep.core.fsdp.pieces import is_split
from purestep.core.fsdp.sharded_model import find_sharded_model
from purestep.core.lazy_tensors import is_lazy
from purestep.core.trees import Params, Tree, list_tensors, map_tensors
from purestep.core.weight_places import map_places

_shares_memory: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]


class WeightLender:
    """A map of the places in which a model keeps each tensor of a state. A tied weight has several.

    Attributes:
        sharded: with fsdp on several processes, what runs the model on split weights. Otherwise None.

    Example:
        >>> import torch
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> with WeightLender(model).lend({"weight": torch.ones(1, 2)}):
        ...     model(torch.tensor([2.0, 3.0]))
        tensor([5.])
    """

    def __init__(self, model: nn.Module) -> None:
        self._recurrent_layers = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
        self._places = map_places(model)
        self.sharded = find_sharded_model(model)

    def get_tensor(self, name: str) -> Tensor:
        """Returns the module's parameter or buffer of that name, as it is now."""
        table, key = self._places[name][0]
        return table[key]

    def detach_module_tensors(self, result: Tree) -> Tree:
        """Returns `result` with aliases in place of the module's tensors, whose memory `lend` takes back."""
        module_ids = {id(self.get_tensor(name)) for name in self._places}
        if module_ids.isdisjoint(map(id, list_tensors(result))):
            return result
        return map_tensors(lambda tensor: tensor.detach() if id(tensor) in module_ids else tensor, result)

    @contextmanager
    def lend(self, weights: Params, trained: Collection[str] = ()) -> Iterator[None]:
        """Makes the module compute with `weights` for the length of the block.

        Args:
            weights: all the model's tensors, by name. What the block writes in place reaches them, and raises
                their version. If it gives the module another tensor, that replaces the dictionary's entry.
            trained: the names of the parameters that get a `.grad`.
        """
        loans = []
        sharded = self.sharded if self.sharded and any(map(is_split, weights.values())) else None
        # On CUDA this method moves the weights into new memory, which would count as overwriting them.
        silenced = [layer for layer in self._recurrent_layers if "flatten_parameters" not in vars(layer)]
        try:
            for layer in silenced:
                vars(layer)["flatten_parameters"] = _do_nothing
            for name, places in self._places.items():
                if sharded and name in sharded.names:
                    continue
                original = lent = self.get_tensor(name)
                weight = weights[name]
                # torch can't give such a tensor other memory.
                if original.is_meta != weight.is_meta or is_lazy(original) or is_lazy(weight):
                    is_parameter = isinstance(original, nn.Parameter)
                    lent = nn.Parameter(weight, requires_grad=False) if is_parameter else weight.detach()
                    for table, key in places:
                        table[key] = lent
                loans.append((name, original, lent, lent.data, lent.grad, lent.requires_grad, lent._version))
                lent.grad = None
                lent.data = weight
                if lent.requires_grad != (name in trained):
                    lent.requires_grad = name in trained
            with sharded.lend(weights, trained) if sharded else nullcontext():
                yield
        finally:
            for layer in silenced:
                vars(layer).pop("flatten_parameters", None)
            for name, original, lent, data, grad, requires_grad, version in loans:
                latest = self.get_tensor(name)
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
