"""Runs an ordinary module on split weights, and gives it the gradient that plain `backward()` would.

Each split parameter of the module is replaced by a lazy *placeholder*. While a unit runs, the gathered
weights stand in those places.

FSDP2 learns where a unit's backward pass begins and ends from hooks on the unit's outputs and inputs. On the
real tensors, those hooks would regroup the sums of their gradients, and would miss whatever a layer gets or
returns in another way. So they go on *tokens*: a scalar that is made before the unit runs, and its copy that
is made afterwards. Autograd works from the newest node to the oldest, and so reaches the copy just before the
unit's own nodes, and the token just after them.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from purestep.core.fsdp.lockstep import Lockstep
from purestep.core.fsdp.owners import choose_owners, fill_from_owners_
from purestep.core.fsdp.pieces import count_rows, get_piece, wrap_piece
from purestep.core.fsdp.units import ROOT, assign_weights
from purestep.core.fsdp.weight_groups import WeightGroup, apply_fsdp_
from purestep.core.lazy_tensors import is_lazy, make_lazy, materialize
from purestep.core.trees import Params, list_tensors
from purestep.core.vmap_support import is_transformed
from purestep.core.weight_places import get_placed, get_weights, list_added_methods, map_places
from purestep.utils.errors import UserError, join_some, require

T = TypeVar("T")

_OTHER_UNITS = "Name other units in Stage.fsdp_units (for fit, fsdp_units), or with [] none."
_SHARDED_MODELS: "WeakKeyDictionary[nn.Module, ShardedModel]" = WeakKeyDictionary()


def shard_model_(model: nn.Module, units: Sequence[str], lockstep: Lockstep, device: torch.device) -> None:
    """Prepares a model for split weights. Its small weights and its buffers move to the device.

    Args:
        model: its weights may be on the host, or lazy.
        units: what `find_units` has returned.
        lockstep: the processes' agreement.
        device: this process's.
    """
    if earlier := find_sharded_model(model):  # `fit` has one model for all jobs, and an earlier may go on.
        earlier.take_first_weights_(get_weights(model))
        return
    sharded = ShardedModel(model, units, lockstep, device)
    if sharded.names:  # A tiny model has nothing to split, and runs as it is.
        _SHARDED_MODELS[model] = sharded


def find_sharded_model(model: nn.Module) -> "ShardedModel | None":
    """Returns what `shard_model_` has made for this `model`, if it was called."""
    return _SHARDED_MODELS.get(model)


def overwrite_first_weight_(model: nn.Module, name: str, values: Tensor) -> None:
    """Gives the parameter `name` of a `model` other `values` for its first state, also if it is split."""
    sharded = find_sharded_model(model)
    if sharded and name in sharded.names:
        sharded.first_weights[name] = values
    else:
        model.get_parameter(name).detach().copy_(values)


def forget_sharded_model(model: nn.Module) -> None:
    """Lets go of the state that was last lent to a `model`, whose own parameters have been put back."""
    _SHARDED_MODELS.pop(model, None)


@dataclass
class _Loan:
    """What is known while the model computes with one set of weights.

    Attributes:
        weights: the split ones, by name.
        trained: the names of those that get a gradient.
        seed: the leaf that all tokens come from.
        tokens: the copies that no backward pass has started from yet.
        waiting: the groups that have such a copy, in the order of their first calls.
        differentiated: the groups that `differentiate_early` has gone through, in that order too.
        running: the groups whose call is under way.
        reached: the names of the weights that this process has given a gradient.
        backward: the kind of backward pass that is under way: "final", "early" or None.
    """

    weights: Params
    trained: Collection[str]
    seed: Tensor
    tokens: list[Tensor] = field(default_factory=list)
    waiting: list[WeightGroup] = field(default_factory=list)
    differentiated: list[WeightGroup] = field(default_factory=list)
    running: set[WeightGroup] = field(default_factory=set)
    reached: set[str] = field(default_factory=set)
    backward: str | None = None


class ShardedModel:
    """The FSDP2 modules of one model. `shard_model_` describes the arguments.

    Attributes:
        lockstep: the processes' agreement.
        first_weights: the values of the split weights before any state has them, by name.
        names: the names of the split weights.
    """

    def __init__(
        self, model: nn.Module, units: Sequence[str], lockstep: Lockstep, device: torch.device
    ) -> None:
        self.lockstep = lockstep
        self._device = device
        self._places = map_places(model)
        self._loan: _Loan | None = None
        # FSDP2 keeps these objects, and only frees their memory.
        self._gathered: dict[str, nn.Parameter] = {}
        self._gradients: tuple[Params, set[str]] = {}, set()

        weights = get_weights(model)
        names_by_unit = assign_weights(model, units, lockstep.mesh.size())
        self.names = {name for names in names_by_unit.values() for name in names}
        hooked = [name for name in sorted(self.names) if _has_gradient_hooks(weights[name])]
        require(
            not hooked, f"With fsdp, no process has the whole gradient for the hook of {join_some(hooked)}."
        )
        self._placeholders = {name: self._make_placeholder(name, weights[name]) for name in self.names}
        self.take_first_weights_(weights)

        self._modules = {unit: model.get_submodule(unit) for unit in names_by_unit if unit != ROOT}
        self._groups: dict[str, Any] = {
            unit: WeightGroup(unit, {name: weights[name] for name in names_by_unit[unit]})
            for unit in self._modules
        }
        root_weights = {name: weights[name] for name in names_by_unit[ROOT]}
        self._root: Any = WeightGroup("the layers outside the units", root_weights, [*self._groups.values()])
        for place, group in enumerate(self._groups.values(), 1):
            apply_fsdp_(group, place, lockstep, is_root=False)
        apply_fsdp_(self._root, 0, lockstep, is_root=True)

    # The first state

    def take_first_weights_(self, weights: Params) -> None:
        """Puts placeholders where the model has the split ones of its `weights`, and moves the others."""
        self.first_weights = {name: weight.detach() for name, weight in weights.items() if name in self.names}
        self._put(self._placeholders)
        self._put({name: _move(x, self._device) for name, x in weights.items() if name not in self.names})

    def split_weights(self, weights: Mapping[str, Tensor]) -> Params:
        """Returns split copies of those `weights` that this model splits. Every process must make the call.

        A lazy weight is read by one process. Any other is rank 0's, as with DDP.
        """
        mesh = self.lockstep.mesh
        split = {}
        for name, weight in weights.items():
            if name in self.names:
                rows = count_rows(len(weight), mesh.size())[mesh.get_local_rank()]
                piece = torch.empty(rows, *weight.shape[1:], dtype=weight.dtype, device=self._device)
                split[name] = wrap_piece(piece, weight.shape, mesh)
        owners = {name: rank if is_lazy(weights[name]) else 0 for name, rank in choose_owners(split).items()}
        fill_from_owners_(split, weights, owners)
        return split

    def release_first_weights(self) -> None:
        """Frees the first weights. With NaN in their place, reading a weight outside a step shows."""
        for name, weight in self.first_weights.items():
            nans = partial(torch.full, weight.shape, math.nan)
            self.first_weights[name] = make_lazy(nans, weight.shape, weight.dtype)

    def _make_placeholder(self, name: str, weight: Tensor) -> Tensor:
        lazy = make_lazy(partial(self._read, name), weight.shape, weight.dtype, self._device)
        placeholder = nn.Parameter(lazy, weight.is_floating_point())
        if placeholder.requires_grad:
            placeholder.register_hook(partial(_refuse_stray_gradient, name))
        return placeholder.requires_grad_(weight.requires_grad)

    def _read(self, name: str) -> Tensor:
        """Returns the values of a placeholder."""
        if self._loan:
            return self.lockstep.gather(self._loan.weights[name])
        return materialize(self.first_weights[name])

    def _put(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            for table, key in self._places[name]:
                table[key] = tensor

    # Passes

    @contextmanager
    def lend(self, weights: Params, trained: Collection[str]) -> Iterator[None]:
        """Makes the model compute with the split ones among some `weights`, for the length of the block.

        Unless the lockstep is serving those, every process must enter the block.

        Args:
            weights: all the model's tensors, by name.
            trained: the names of the parameters that get a gradient.
        """
        require(self._loan is None, "With fsdp, one pass of the model can't run inside another.")
        split = {name: weight for name, weight in weights.items() if name in self.names}
        groups = [self._root, *self._groups.values()]
        with ExitStack() as stack:
            if not self.lockstep.is_serving(list(split.values())):
                stack.enter_context(self.lockstep.serve(split))
            if [group for group in groups if group.take_weights(split)]:
                self._root.load_state_dict({}, strict=False)  # FSDP2's hook then looks its parameters up.
            flags = {name: placeholder.requires_grad for name, placeholder in self._placeholders.items()}
            stack.callback(self._end_loan, flags)
            for name, placeholder in self._placeholders.items():
                placeholder.requires_grad_(name in trained)
            self._loan = _Loan(split, trained, torch.zeros((), device=self._device, requires_grad=True))
            for unit, module in self._modules.items():
                stack.enter_context(_wrap_calls(module, partial(self._call, self._groups[unit])))
            with torch.no_grad():
                self._call(self._root, lambda: None)
            with _refuse_writes({name: self._gathered[name] for name in self._root.keys}):
                yield

    def _end_loan(self, flags: Mapping[str, bool]) -> None:
        self._loan = None
        self._put(self._placeholders)
        for name, placeholder in self._placeholders.items():
            placeholder.requires_grad_(flags[name])
        for group in (self._root, *self._groups.values()):
            group.reshard()

    def list_gathered(self) -> list[Tensor]:
        """Returns the parameters that stand in the model while a unit runs, of the units that have run."""
        return list(self._gathered.values())

    def run_forward(self, function: Callable[[], T]) -> T:
        """Returns `function()`, which is the forward pass that `run_backward` will differentiate."""
        return self._call(self._root, function)

    def _call(self, group: Any, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Calls the function while the group's weights stand in the model."""
        loan = self._loan
        assert loan is not None
        if group in loan.running:
            return function(*args, **kwargs)
        require(
            not is_transformed(),
            f"The loss calls {group.title} under torch.func, which FSDP2 can't follow. {_OTHER_UNITS}",
        )
        result: Any = None
        errors: list[BaseException] = []

        def run_between_tokens(token: Tensor | None) -> Tensor | None:
            nonlocal result
            try:
                with self._hold(group, loan), torch._C._EnableTorchFunction():
                    result = function(*args, **kwargs)
                return self._close_token(group, loan, token, result)
            except BaseException as error:  # It may be caught, so FSDP2 must come to the end of its call.
                errors.append(error)
                return None

        wants_token = torch.is_grad_enabled() and not loan.backward
        with torch._C.DisableTorchFunction():  # The modes of the step's checks are about the user's code.
            for name, param in group.split_params.items():
                param.requires_grad_(name in loan.trained)
            group(run_between_tokens, loan.seed if wants_token else None)
        if errors:
            raise errors.pop()
        return result

    @contextmanager
    def _hold(self, group: WeightGroup, loan: _Loan) -> Iterator[None]:
        """Puts a group's gathered weights into the model. The root's stay there until the loan ends."""
        gathered = group.get_params()
        self._gathered |= gathered
        earlier = {name: get_placed(self._places[name]) for name in gathered}
        for name, param in gathered.items():
            param.requires_grad_(earlier[name].requires_grad)  # The loss may have frozen it for this step.
            require(
                name in loan.trained or not param.requires_grad,
                f"The loss unfreezes {name}, but no optimizer has it. Leave it trainable at the start.",
            )
        self._put(gathered)
        loan.running.add(group)
        try:
            with _refuse_writes(gathered):
                yield
        finally:
            loan.running.remove(group)
            if group is not self._root:
                self._put(earlier)

    def _close_token(
        self, group: WeightGroup, loan: _Loan, token: Tensor | None, result: Any
    ) -> Tensor | None:
        """Returns the copy of a call's token, or None if the backward pass has no need of the group."""
        outputs = [] if group is self._root else [x for x in list_tensors(result) if x.requires_grad]
        if token is None:
            require(
                not (loan.backward and outputs) or group in loan.waiting,
                f"With fsdp, {group.title} can't run under a reentrant checkpoint. Say use_reentrant=False.",
            )
            return None
        if not (outputs or group is self._root or any(name in loan.trained for name in group.keys)):
            return None
        for output in outputs:
            if not output.is_leaf:
                output.register_hook(partial(_require_own_backward, group.title, loan))
        token.register_hook(partial(self._prepare_sum, group, loan, group not in loan.waiting))
        if group not in loan.waiting:
            loan.waiting.append(group)
        loan.tokens.append(token.clone())
        return loan.tokens[-1]

    def _prepare_sum(self, group: Any, loan: _Loan, is_first_call: bool, _: Tensor) -> None:
        """Lets FSDP2 add up a group's gradient just once, when the backward pass leaves its first call."""
        is_complete = is_first_call and loan.backward == "final"
        group.set_requires_gradient_sync(is_complete, recurse=False)
        if not is_complete:
            return
        trained = {name: self._gathered[name] for name in group.keys if name in loan.trained}
        require(
            len({param.dtype for param in trained.values()}) <= 1,
            f"With fsdp, the trained weights of {group.title} need one dtype. {_OTHER_UNITS}",
        )
        for name, param in trained.items():
            if param.grad is None:  # Every process must send the same tensors, as for a shard without images.
                param.grad = torch.zeros((), dtype=param.dtype, device=param.device).expand(param.shape)
            else:
                param.grad = param.grad.to_dense()
                loan.reached.add(name)

    def run_backward(self, totals: list[Tensor], factors: list[Tensor]) -> None:
        """Calls `torch.autograd.backward(totals, factors)`. Every process must make the call."""
        loan = self._loan
        assert loan is not None
        loan.backward = "final"
        torch.autograd.backward([*totals, *loan.tokens], [*factors, *[None] * len(loan.tokens)])
        pieces = {}
        for group in (self._root, *self._groups.values()):
            for name, param in group.split_params.items():
                if param.grad is not None:
                    pieces[name] = get_piece(param.grad)
                    param.grad = None
        self._gradients = pieces, loan.reached

    def pop_gradients(self) -> tuple[Params, set[str]]:
        """Returns this process's pieces of the latest summed gradients, and the names that it reached."""
        gradients = self._gradients
        self._gradients = {}, set()
        return gradients

    def differentiate_early(self, total: Tensor, params: list[Tensor]) -> Sequence[Tensor | None]:
        """Returns this process's own, whole gradients of `total` by the `params`, during a forward pass."""
        loan = self._loan
        assert loan is not None
        loan.backward = "early"
        try:
            grads = torch.autograd.grad([total, *loan.tokens], [*params, loan.seed], allow_unused=True)
        finally:
            loan.backward = None
        loan.differentiated += [group for group in loan.waiting if group not in loan.differentiated]
        loan.tokens.clear()
        loan.waiting.clear()
        return grads[:-1]

    def expect_gradients(self) -> None:
        """Gives tokens to the units that were differentiated early, whose gradients the final pass brings."""
        assert self._loan is not None
        for group in self._loan.differentiated:
            self._call(group, lambda: None)


@contextmanager
def _wrap_calls(module: nn.Module, call: Callable[..., Any]) -> Iterator[None]:
    """Sends the calls of a module, with its hooks, and those of its own public methods through `call`."""
    names = [name for name in ("_call_impl", *list_added_methods(module)) if name not in vars(module)]
    for name in names:
        vars(module)[name] = partial(call, getattr(module, name))
    try:
        yield
    finally:
        for name in names:
            del vars(module)[name]


@contextmanager
def _refuse_writes(gathered: Mapping[str, Tensor]) -> Iterator[None]:
    versions = {name: param._version for name, param in gathered.items()}
    yield
    written = [name for name, param in gathered.items() if param._version != versions[name]]
    require(not written, f"The forward pass overwrites {join_some(written)}, which with fsdp is only a copy.")


def _move(weight: Tensor, device: torch.device) -> Tensor:
    """Returns an ordinary tensor or parameter on the device. It is the same object unless that is lazy."""
    if not is_lazy(weight):
        weight.data = weight.data.to(device)
        return weight
    values = materialize(weight).to(device)
    return nn.Parameter(values, weight.requires_grad) if isinstance(weight, nn.Parameter) else values


def _has_gradient_hooks(param: Tensor) -> bool:
    return bool(param._backward_hooks or param._post_accumulate_grad_hooks)


def _refuse_stray_gradient(name: str, _: Tensor) -> NoReturn:
    raise UserError(
        f"The loss reads {name} outside a call of its unit, where with fsdp it can get no gradient. "
        f"{_OTHER_UNITS}"
    )


def _require_own_backward(title: str, loan: _Loan, _: Tensor) -> None:
    require(
        loan.backward,
        f"The loss itself differentiates {title}, as a gradient penalty does, but with fsdp that unit's "
        f"weights are gone by then. {_OTHER_UNITS}",
    )
