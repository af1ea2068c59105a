"""Finds out what a scalar loss is a mean or a sum of, by watching the calls of torch that make it.

`model(**batch).loss` is a mean over tokens, and a VAE's loss may be a sum. Only with that knowledge can the
losses of shards be combined into that of the whole batch. What is seen here is a guess, which `splitting.py`
checks.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from purestep.core.vmapping import is_transformed

Number = Tensor | float

_LOSSES = tuple(
    name for name, x in vars(F).items() if inspect.isfunction(x) and "reduction" in x.__code__.co_varnames
)
_CLASS_LOSSES = ("cross_entropy", "nll_loss")
_COPIES = ("float", "double", "half", "bfloat16", "to", "type_as", "cpu", "clone", "detach", "squeeze")
_CURVES = ("sqrt", "rsqrt", "log", "log10", "log2", "log1p", "exp", "square", "pow")


class Term(NamedTuple):
    """One summand of a scalar, `weight * total / count`.

    Its `origin` is "mean", "sum", "curved" for a root or the like of those, "stated" for a user's `Mean`, or
    "other" if it isn't known.
    """

    origin: str
    total: Number
    count: Number = 1  # type: ignore[assignment]  # hides tuple.count
    weight: Number = 1.0


def signature_of(terms: Sequence[Term]) -> str:
    """Returns a text such as "mean+sum", which is the same whenever the loss takes the same branches."""
    return "+".join(term.origin for term in terms)


def as_one_term(scalar: Number) -> list[Term]:
    """Returns the terms of a scalar whose origin isn't known."""
    return [Term("other", scalar.to(torch.float64, copy=True) if isinstance(scalar, Tensor) else scalar)]


class TermTracer(TorchFunctionMode):
    """While it is active, it follows every scalar from its reduction through sums and products."""

    def __init__(self) -> None:
        super().__init__()
        self._scalars: list[tuple[Tensor, bool, list[Term]]] = []  # each with its `requires_grad`
        self._stacks: list[tuple[Tensor, list[Term]]] = []  # vectors of means, with all their terms
        self._numbers: list[tuple[float, list[Term]]] = []  # those that `item` has taken out of a scalar

    def terms_of(self, scalar: Number) -> list[Term]:
        """Returns the terms that add up to `scalar`."""
        if not isinstance(scalar, Tensor):
            return next((terms for x, terms in reversed(self._numbers) if x is scalar), as_one_term(scalar))
        terms = self._traced(scalar)
        return terms if terms and terms[0].origin != "clamped" else as_one_term(scalar)

    def _traced(self, value: Any) -> list[Term]:
        if isinstance(value, Tensor) and value.ndim == 0:
            for scalar, requires_grad, terms in reversed(self._scalars):
                if scalar is value:
                    # An `autograd.Function` attaches its own gradient to what was computed inside it.
                    return terms if requires_grad == value.requires_grad else []
        return []

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.stack and args and all(self._is_mean(x) for x in args[0]):
            stacked = func(*args, **kwargs)
            self._stacks.append((stacked, [term for scalar in args[0] for term in self._traced(scalar)]))
            return stacked
        if not args or not isinstance(args[0], Tensor) or _name_of(func) == "__get__":
            return func(*args, **kwargs)
        is_arithmetic = args[0].ndim == 0
        # This comes first, since `loss += x` overwrites its operand.
        terms: list[Term] = []
        if is_arithmetic:
            with _unseen_by_checkpointing():
                terms = self._combine(func, args, kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, int | float) and terms:
            self._numbers.append((result, terms))
        elif isinstance(result, Tensor) and result.ndim == 0:
            if not is_arithmetic:
                with _unseen_by_checkpointing():
                    terms = self._sum_of_stack(func, args[0]) or _reduction_terms(func, args, kwargs, result)
            elif not result.requires_grad:
                terms = [Term(x.origin, _detached(x.total), x.count, _detached(x.weight)) for x in terms]
            if terms or _is_in_place(func):
                self._scalars.append((result, result.requires_grad, terms))
        return result

    def _is_mean(self, value: Any) -> bool:
        return any(term.origin == "mean" for term in self._traced(value))

    def _sum_of_stack(self, func: Any, vector: Tensor) -> list[Term]:
        """Returns the terms of `torch.stack(losses).sum()`, or none for any other reduction."""
        if _name_of(func) != "sum":
            return []
        for stacked, terms in self._stacks:
            if stacked is vector:
                return terms
        return []

    def _combine(self, func: Any, args: Sequence[Any], kwargs: Any) -> list[Term]:
        """Returns the terms of an operation on a scalar, or none if it isn't linear in them."""
        name, first = _name_of(func).strip("_"), self._traced(args[0])
        if name in (*_COPIES, "mean", "sum", "item", "int"):
            return first
        if (
            name in _CURVES
            and not _is_in_place(func)
            and any(term.origin in ("mean", "sum") for term in first)
        ):
            return [Term("curved", func(args[0].double(), *args[1:], **kwargs))]
        if name == "neg":
            return _scaled(first, -1.0)
        if name in ("clamp", "clamp_min") and signature_of(first) == "sum" and not args[0].requires_grad:
            return [first[0]._replace(origin="clamped")]  # It is the count in `total / count.clamp(min=1)`.
        if name == "nan_to_num" and signature_of(first) == "mean":  # A mean of nothing already counts as 0.
            return first
        if len(args) != 2 or kwargs or not _is_scalar(args[1]):
            return []
        other, second = args[1], self._traced(args[1])
        if name in ("div", "truediv", "itruediv", "true_divide"):
            return _divided(first, other, second)
        if "clamped" in signature_of(first + second) or not (first or second):
            return []
        if name in ("mul", "rmul", "imul") and not (first and second):
            return _scaled(first, other) if first else _scaled(second, args[0])
        if name in ("add", "radd", "iadd", "sub", "isub", "rsub"):
            first = first or as_one_term(args[0])
            if isinstance(other, Tensor) or other != 0:  # Python's `sum` starts from 0.
                second = second or as_one_term(other)
            if name == "rsub":
                return _scaled(first, -1.0) + second
            return first + (_scaled(second, -1.0) if name in ("sub", "isub") else second)
        return []


def _unseen_by_checkpointing() -> AbstractContextManager[object]:
    """A checkpointed block runs again without the tracer, and must then save the same tensors as before."""
    return nullcontext() if is_transformed() else saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def _reduction_terms(func: Any, args: Sequence[Any], kwargs: Any, result: Tensor) -> list[Term]:
    name = _name_of(func)
    count: Number | None = None
    if name == "mean":
        count = args[0].numel()
    elif name == "nanmean":
        count = (~args[0].isnan()).sum()
    elif name in ("mse_loss", "l1_loss") and _is_weighted_mean(kwargs):
        total = func(*args, **{**kwargs, "reduction": "sum"}).double()
        return [Term("mean", total, kwargs["weight"].detach().double().sum())]
    elif name in _LOSSES and func is getattr(F, name):
        count = _loss_count(func, args, kwargs)
    elif name != "sum":
        return []
    total = result.to(torch.float64, copy=True)
    if count is None:
        return [Term("sum", total)]
    # A mean of nothing is NaN. A compiled pass can't branch on a size that depends on the data.
    if not isinstance(count, Tensor) and (torch.compiler.is_compiling() or not count):
        count = torch.full((), count, device=total.device)
    if isinstance(count, Tensor):
        return [Term("mean", torch.where(count > 0, total, 0) * count, count)]
    return [Term("mean", total * count, count)]


def _is_weighted_mean(kwargs: Any) -> bool:
    return kwargs.get("weight") is not None and kwargs.get("reduction", "mean") == "mean"


def _loss_count(func: Callable[..., Tensor], args: Sequence[Any], kwargs: Any) -> Number | None:
    """Returns what one of torch's losses has divided by, or None if it is a sum."""
    reduction = kwargs.get("reduction", "mean")
    if reduction == "sum" or kwargs.get("size_average") is False:
        return None
    if reduction == "batchmean":
        return len(args[0])
    if _name_of(func) not in _CLASS_LOSSES:
        with torch.no_grad():
            return func(*args, **{**kwargs, "reduction": "none"}).numel()
    targets = args[1] if len(args) > 1 else kwargs["target"]
    weights = args[2] if len(args) > 2 else kwargs.get("weight")
    if targets.is_floating_point():  # They are probabilities.
        return targets.numel() // targets.shape[min(1, targets.ndim - 1)]
    is_counted = targets != kwargs.get("ignore_index", -100)
    if weights is None:
        return is_counted.sum()
    return (weights.detach().double()[targets * is_counted] * is_counted).sum()


def _divided(terms: list[Term], divisor: Number, divisor_terms: list[Term]) -> list[Term]:
    """Sums that are divided by a number make a mean, which has that number as its count."""
    is_constant = not (isinstance(divisor, Tensor) and divisor.requires_grad)
    if terms and is_constant and all(term.origin == "sum" for term in terms):
        if signature_of(divisor_terms) == "clamped":
            divisor = divisor_terms[0].total * divisor_terms[0].weight
        count = divisor.to(torch.float64, copy=True) if isinstance(divisor, Tensor) else divisor
        return [Term("mean", sum(term.weight * term.total for term in terms), count)]
    if (
        divisor_terms
        or "clamped" in signature_of(terms)
        or (not isinstance(divisor, Tensor) and divisor == 0)
    ):
        return []
    return _scaled(terms, 1 / divisor)


def _scaled(terms: list[Term], factor: Number) -> list[Term]:
    return [Term(x.origin, x.total, x.count, x.weight * factor) for x in terms if x.origin != "clamped"]


def _detached(value: Number) -> Number:
    return value.detach() if isinstance(value, Tensor) else value


def _is_scalar(value: Any) -> bool:
    return value.ndim == 0 if isinstance(value, Tensor) else isinstance(value, int | float)


def _is_in_place(func: Any) -> bool:
    name = _name_of(func)
    return name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))


def _name_of(func: Any) -> str:
    return getattr(func, "__name__", "")


def let_tracer_compile() -> None:
    """Lets `torch.compile` follow the tracer. It isn't done on import, since it imports the compiler."""
    torch.compiler.assume_constant_result(_name_of)
