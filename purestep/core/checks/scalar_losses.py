"""Finds out what a scalar loss is a mean or a sum of, by watching the calls of torch that make it.

`model(**batch).loss` is a mean over tokens, and a VAE's loss may be a sum. Only with that knowledge can the
losses of shards be combined into that of the whole batch. What is seen here is a guess, which
`shard_equivalence.py` checks.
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

from purestep.core.vmap_support import is_transformed

Number = Tensor | float

_LOSSES = tuple(
    name for name, x in vars(F).items() if inspect.isfunction(x) and "reduction" in x.__code__.co_varnames
)
_CLASS_LOSSES = ("cross_entropy", "nll_loss")
_COPIES = ("float", "double", "half", "bfloat16", "to", "type_as", "cpu", "clone", "detach", "squeeze")
_CURVES = ("sqrt", "rsqrt", "log", "log10", "log2", "log1p", "exp", "square", "pow")


class Term(NamedTuple):
    """One summand of a scalar, `weight * total / count`. Each number is a float or a tensor [].

    Attributes:
        origin: "mean", "sum", "curved" for a root or the like of those, "stated" for a user's `Mean`, or
            "other" if it isn't known. Inside the tracer, "clamped" marks a count such as `n.clamp(min=1)`.
        total: the sum.
        count: what the sum is divided by.
        weight: the factor that the loss gives the term.
    """

    origin: str
    total: Number
    count: Number = 1  # type: ignore[assignment]  # hides tuple.count
    weight: Number = 1.0


def signature_of(terms: Sequence[Term]) -> str:
    """Returns the terms' origins, as in "mean+sum". They are the same while a loss takes one branch."""
    return "+".join(term.origin for term in terms)


def as_one_term(scalar: Number) -> list[Term]:
    """Returns the terms of a scalar whose origin isn't known."""
    return [Term("other", _copy_as_float64(scalar))]


class TermTracer(TorchFunctionMode):
    """A mode that follows every scalar from its reduction through sums and products.

    Example:
        >>> import torch
        >>> errors = torch.tensor([1.0, 3.0])
        >>> with TermTracer() as tracer:
        ...     loss = errors.mean() + 0.1 * errors.sum()
        >>> [(term.origin, term.count, term.weight) for term in tracer.terms_of(loss)]
        [('mean', 2, 1.0), ('sum', 1, 0.1)]
    """

    def __init__(self) -> None:
        super().__init__()
        self._scalars: list[tuple[Tensor, bool, list[Term]]] = []  # each with its `requires_grad` and terms
        self._stacks: list[tuple[Tensor, list[Term]]] = []  # vectors of means, with all their terms
        self._numbers: list[tuple[float, list[Term]]] = []  # those that `item` has taken out of a scalar

    def terms_of(self, scalar: Number) -> list[Term]:
        """Returns the terms that add up to `scalar`, which was computed while the mode was active."""
        if not isinstance(scalar, Tensor):
            for number, terms in reversed(self._numbers):
                if number is scalar:
                    return terms
            return as_one_term(scalar)
        terms = self._look_up(scalar)
        if not terms or terms[0].origin == "clamped":
            return as_one_term(scalar)
        return terms

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.stack and args and all(self._has_mean(scalar) for scalar in args[0]):
            stacked = func(*args, **kwargs)
            self._stacks.append((stacked, [term for scalar in args[0] for term in self._look_up(scalar)]))
            return stacked
        if not args or not isinstance(args[0], Tensor) or _get_name(func) == "__get__":
            return func(*args, **kwargs)

        is_arithmetic = args[0].ndim == 0
        terms: list[Term] = []
        if is_arithmetic:  # This comes before the call, since `loss += x` overwrites its operand.
            with _hide_from_recomputation():
                terms = self._trace_arithmetic(func, args, kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, int | float) and terms:
            self._numbers.append((result, terms))
        elif isinstance(result, Tensor) and result.ndim == 0:
            if not is_arithmetic:
                with _hide_from_recomputation():
                    terms = self._trace_sum_of_stack(func, args[0])
                    if not terms:
                        terms = _trace_reduction(func, args, kwargs, result)
            elif not result.requires_grad:
                terms = [Term(x.origin, _detach(x.total), x.count, _detach(x.weight)) for x in terms]
            if terms or _is_in_place(func):
                self._scalars.append((result, result.requires_grad, terms))
        return result

    def _look_up(self, value: Any) -> list[Term]:
        """Returns the terms that have been recorded for a scalar, or none."""
        if isinstance(value, Tensor) and value.ndim == 0:
            for scalar, requires_grad, terms in reversed(self._scalars):
                if scalar is value:
                    # An `autograd.Function` attaches another gradient to what was computed inside it.
                    return terms if requires_grad == value.requires_grad else []
        return []

    def _has_mean(self, value: Any) -> bool:
        return any(term.origin == "mean" for term in self._look_up(value))

    def _trace_sum_of_stack(self, func: Any, vector: Tensor) -> list[Term]:
        """Returns the terms of `torch.stack(losses).sum()`, or none for any other reduction."""
        if _get_name(func) != "sum":
            return []
        for stacked, terms in self._stacks:
            if stacked is vector:
                return terms
        return []

    def _trace_arithmetic(self, func: Any, args: Sequence[Any], kwargs: Any) -> list[Term]:
        """Returns the terms of an operation on a scalar, or none if they can't be followed through it."""
        name = _get_name(func).strip("_")
        terms = self._look_up(args[0])
        if name in (*_COPIES, "mean", "sum", "item", "int"):
            return terms
        if name in _CURVES and not _is_in_place(func) and any(x.origin in ("mean", "sum") for x in terms):
            return [Term("curved", func(args[0].double(), *args[1:], **kwargs))]
        if name == "neg":
            return _scale_terms(terms, -1.0)
        if name in ("clamp", "clamp_min") and signature_of(terms) == "sum" and not args[0].requires_grad:
            return [terms[0]._replace(origin="clamped")]  # It is the count in `total / count.clamp(min=1)`.
        if name == "nan_to_num" and signature_of(terms) == "mean":  # A mean of nothing already counts as 0.
            return terms
        if len(args) != 2 or kwargs or not _is_scalar(args[1]):
            return []
        return _trace_binary_operation(name, args[0], terms, args[1], self._look_up(args[1]))


def _trace_binary_operation(
    name: str, left: Tensor, left_terms: list[Term], right: Number, right_terms: list[Term]
) -> list[Term]:
    """Returns the terms of the operation `name` on two scalars, or none if it isn't linear in their terms."""
    if name in ("div", "truediv", "itruediv", "true_divide"):
        return _divide_terms(left_terms, right, right_terms)
    if "clamped" in signature_of(left_terms + right_terms) or not (left_terms or right_terms):
        return []
    if name in ("mul", "rmul", "imul"):
        if left_terms and right_terms:
            return []
        return _scale_terms(left_terms, right) if left_terms else _scale_terms(right_terms, left)
    if name not in ("add", "radd", "iadd", "sub", "isub", "rsub"):
        return []
    if not left_terms:
        left_terms = as_one_term(left)
    if not right_terms and (isinstance(right, Tensor) or right != 0):  # Python's `sum` starts from 0.
        right_terms = as_one_term(right)
    if name == "rsub":
        return _scale_terms(left_terms, -1.0) + right_terms
    if name in ("sub", "isub"):
        return left_terms + _scale_terms(right_terms, -1.0)
    return left_terms + right_terms


def _hide_from_recomputation() -> AbstractContextManager[object]:
    """Returns a block whose saved tensors `torch.utils.checkpoint` doesn't see.

    A checkpointed module runs again without the tracer, and must then save the same tensors as before.
    """
    return nullcontext() if is_transformed() else saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def _trace_reduction(func: Any, args: Sequence[Any], kwargs: Any, result: Tensor) -> list[Term]:
    """Returns the one term of a mean, a sum or one of torch's losses, or none for any other function."""
    name = _get_name(func)
    count: Number | None = None
    if name == "mean":
        count = args[0].numel()
    elif name == "nanmean":
        count = (~args[0].isnan()).sum()
    elif name in ("mse_loss", "l1_loss") and _is_weighted_mean(kwargs):
        total = func(*args, **{**kwargs, "reduction": "sum"}).double()
        return [Term("mean", total, kwargs["weight"].detach().double().sum())]
    elif name in _LOSSES and func is getattr(F, name):
        count = _find_divisor_of_loss(func, args, kwargs)
    elif name != "sum":
        return []
    value = result.to(torch.float64, copy=True)
    if count is None:
        return [Term("sum", value)]
    # A mean of nothing is NaN. A compiled pass can't branch on a size that depends on the data.
    if not isinstance(count, Tensor) and (torch.compiler.is_compiling() or not count):
        count = torch.full((), count, device=value.device)
    if isinstance(count, Tensor):
        return [Term("mean", torch.where(count > 0, value, 0) * count, count)]
    return [Term("mean", value * count, count)]


def _is_weighted_mean(kwargs: Any) -> bool:
    return kwargs.get("weight") is not None and kwargs.get("reduction", "mean") == "mean"


def _find_divisor_of_loss(func: Callable[..., Tensor], args: Sequence[Any], kwargs: Any) -> Number | None:
    """Returns what one of torch's losses has divided by, or None if it is a sum."""
    reduction = kwargs.get("reduction", "mean")
    if reduction == "sum" or kwargs.get("size_average") is False:
        return None
    if reduction == "batchmean":
        return len(args[0])
    if _get_name(func) not in _CLASS_LOSSES:
        with torch.no_grad():
            return func(*args, **{**kwargs, "reduction": "none"}).numel()
    targets = args[1] if len(args) > 1 else kwargs["target"]
    weights = args[2] if len(args) > 2 else kwargs.get("weight")
    if targets.is_floating_point():  # They are probabilities.
        return targets.numel() // targets.shape[min(1, targets.ndim - 1)]
    is_counted = targets != kwargs.get("ignore_index", -100)
    if weights is None:
        return is_counted.sum()
    # An ignored target is no valid index. So it looks up class 0, and the mask then drops that weight.
    return (weights.detach().double()[targets * is_counted] * is_counted).sum()


def _divide_terms(terms: list[Term], divisor: Number, divisor_terms: list[Term]) -> list[Term]:
    """Returns the terms of a quotient. Sums over a constant make a mean, with that constant as its count."""
    is_constant = not (isinstance(divisor, Tensor) and divisor.requires_grad)
    if terms and is_constant and all(term.origin == "sum" for term in terms):
        if signature_of(divisor_terms) == "clamped":
            divisor = divisor_terms[0].total * divisor_terms[0].weight
        count = _copy_as_float64(divisor)
        return [Term("mean", sum(term.weight * term.total for term in terms), count)]
    is_zero = not isinstance(divisor, Tensor) and divisor == 0
    if divisor_terms or "clamped" in signature_of(terms) or is_zero:
        return []
    return _scale_terms(terms, 1 / divisor)


def _scale_terms(terms: list[Term], factor: Number) -> list[Term]:
    return [Term(x.origin, x.total, x.count, x.weight * factor) for x in terms if x.origin != "clamped"]


def _copy_as_float64(value: Number) -> Number:
    return value.to(torch.float64, copy=True) if isinstance(value, Tensor) else value


def _detach(value: Number) -> Number:
    return value.detach() if isinstance(value, Tensor) else value


def _is_scalar(value: Any) -> bool:
    return value.ndim == 0 if isinstance(value, Tensor) else isinstance(value, int | float)


def _is_in_place(func: Any) -> bool:
    name = _get_name(func)
    return name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))


def _get_name(func: Any) -> str:
    return getattr(func, "__name__", "")


def let_tracer_compile() -> None:
    """Lets `torch.compile` follow a loss that runs under `TermTracer`.

    This isn't done on import, since it imports the compiler.
    """
    torch.compiler.assume_constant_result(_get_name)
