"""Takes out what makes an example's result depend on its batch by design: randomness, and BatchNorm."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch.overrides import TorchFunctionMode


class BatchIndependentMode(TorchFunctionMode):
    """A mode in which dropout is off, random draws are constant, and BatchNorm uses its running statistics.

    A loss on a whole batch can then be compared with the losses on its parts.

    Example:
        >>> import torch
        >>> with BatchIndependentMode():
        ...     torch.nn.functional.dropout(torch.rand(3))
        tensor([0.5000, 0.5000, 0.5000])
    """

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        args = list(args)
        kwargs = dict(kwargs or {})
        if "dropout" in name:
            return args[0] if args else kwargs["input"]
        if func is F.batch_norm:
            inputs, running_mean = args[:2]
            if running_mean is None:
                args[1:3] = inputs.new_zeros(inputs.shape[1]), inputs.new_ones(inputs.shape[1])
            kwargs["training"] = False
        elif func is F.multi_head_attention_forward:
            kwargs["training"] = False
        elif func is F.scaled_dot_product_attention:
            kwargs.pop("dropout_p", None)
            if len(args) > 4:  # The fifth argument is dropout_p.
                args[4] = 0.0
        elif name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            args = [0.0 if isinstance(x, float) else x for x in args]  # The only float is the dropout's rate.
        result = func(*args, **kwargs)
        _overwrite_draw_(result, name, args, kwargs)
        return result


def _overwrite_draw_(result: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Overwrites the result of a random function, given by its `name`, with a value that it could draw."""
    if name in ("rand", "rand_like", "randn", "randn_like", "uniform_", "normal_"):
        result.detach().fill_(0.5)
    elif name in ("bernoulli", "bernoulli_", "exponential_"):
        result.detach().fill_(1)
    elif name == "random_":
        has_positive_start = len(args) > 2 and args[1] > 0
        result.fill_(args[1] if has_positive_start else 0)
    elif name in ("randint", "randint_like"):
        bounds = [x for x in (*args, kwargs.get("high")) if isinstance(x, int)]
        result.fill_(bounds[-1] - 1)
    elif name == "randperm":
        result.copy_(result.sort().values)
