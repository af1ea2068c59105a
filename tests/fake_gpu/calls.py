"""Answers for torch's Python functions: where a tensor is, how it moves, and what autocast does to it."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.fake_gpu.device import is_on_gpu, list_tensors, storage_of
from tests.fake_gpu.kernels import Kernels

_CPU = torch.device("cpu")
# These touch no values. Passing them straight on saves most of the time.
_PLAIN = {
    "__set__", "size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "is_complex",
    "__len__", "__hash__", "data_ptr", "untyped_storage", "storage_offset", "requires_grad_", "detach",
    "view", "expand", "transpose", "permute", "unsqueeze", "squeeze", "unflatten", "unbind", "view_as",
    "expand_as", "device", "_parse_to", "_has_compatible_shallow_copy_type", "_set_grad_enabled",
}  # fmt: skip
_FROM_PYTHON_VALUES = {"tensor", "as_tensor", "asarray", "new_tensor"}
# CUDA's autocast runs these in float32, and the CPU's doesn't. They are from ATen's autocast_mode.h.
_IN_FLOAT32 = {
    "exp", "expm1", "log", "log1p", "log2", "reciprocal", "rsqrt", "pow", "__pow__", "softplus", "layer_norm",
    "rms_norm", "group_norm", "cosine_similarity", "logsumexp", "interpolate", "prod", "softmax",
    "log_softmax", "cumprod", "cumsum", "linalg_vector_norm", "norm", "normalize", "sum",
}  # fmt: skip
# CUDA has one kernel for each of these, where the CPU may call several operators.
_FUSED = {"scaled_dot_product_attention", "rms_norm", "dropout", "lstm", "gru"}


class Calls(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu, self._kernels = gpu, Kernels(gpu)
        self._depth = 0  # of calls on the device. A backward pass may run Python, which makes further ones.

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            return self._read_attribute(func, args[0])
        if name in _PLAIN:
            return func(*args, **kwargs)
        if special := _SPECIAL.get(name):
            return special(self, *args, **kwargs)
        if kwargs.get("pin_memory"):
            return self._gpu.pin(func(*args, **kwargs | {"pin_memory": False}))

        has_device_tensors = any(map(is_on_gpu, list_tensors([*args, *kwargs.values()] if kwargs else args)))
        if kwargs.get("device") is not None or name in _FROM_PYTHON_VALUES:
            return self._make(func, name, args, kwargs, has_device_tensors)
        if not has_device_tensors:
            return self._run(False, func, args, kwargs)

        if name in ("numpy", "__array__"):
            self._gpu.refuse("A tensor on the device can't be converted to NumPy")
        if name == "tolist":
            self._gpu.wait()
        if name in ("binary_cross_entropy", *_IN_FLOAT32) and torch.is_autocast_enabled("cpu"):
            args, kwargs = self._cast_for_autocast(name, args, kwargs)
        if name in _FUSED:
            return self._run_fused(func, name, args, kwargs)
        result = self._run(True, func, args, kwargs)
        if name in ("_pack_padded_sequence", "_pad_packed_sequence"):
            return result[0], result[1].clone()  # The sizes and lengths stay on the host.
        return result

    def _run(self, is_on_device, func, args, kwargs):
        kernels, was_on_device = self._kernels, self._kernels.is_device_call
        if not (is_on_device or self._depth):
            return func(*args, **kwargs)
        self._gpu.require_own_process()
        if not self._depth:
            torch._C._push_on_torch_dispatch_stack(kernels)
        kernels.is_device_call, self._depth = is_on_device, self._depth + 1
        try:
            return func(*args, **kwargs)
        finally:
            kernels.is_device_call, self._depth = was_on_device, self._depth - 1
            if not self._depth:
                torch._C._pop_torch_dispatch_stack(None)

    def _run_fused(self, func, name, args, kwargs):
        self._kernels.is_counting = False
        try:
            result = self._run(True, func, args, kwargs)
        finally:
            self._kernels.is_counting = True
        if result is not args[0]:
            self._kernels.count(name)
        return result

    def _read_attribute(self, getter, tensor):
        attribute = getattr(getter.__self__, "__name__", "")
        if attribute in ("device", "is_cuda", "is_cpu") and is_on_gpu(tensor):
            return torch.device("cuda", self._gpu.index) if attribute == "device" else attribute == "is_cuda"
        return getter(tensor)

    def _cast_for_autocast(self, name, args, kwargs):
        if name == "binary_cross_entropy":
            self._gpu.refuse("binary_cross_entropy is unsafe to autocast")

        def cast(value):
            is_cast = _is_half(value) and not kwargs.get("dtype")
            return self._run(True, Tensor.float, (value,), {}) if is_cast else value

        return [cast(x) for x in args], {name: cast(x) for name, x in kwargs.items()}

    def _is_gpu(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type == "cuda" and device.index not in (None, self._gpu.index):
            self._gpu.refuse(f"{device} is used, but the current device is cuda:{self._gpu.index}")
        return device.type == "cuda"

    def _make(self, func, name, args, kwargs, has_device_tensors):
        """Runs a call that says where its result goes."""
        device = kwargs.get("device")
        is_wanted_on_gpu = has_device_tensors if device is None else self._is_gpu(device)
        kwargs = kwargs | {"device": _CPU} if is_wanted_on_gpu else kwargs
        if name not in _FROM_PYTHON_VALUES and (is_wanted_on_gpu, has_device_tensors) != (False, True):
            if is_wanted_on_gpu and list_tensors(args) and not has_device_tensors:
                return self._copy_across(self._run(False, func, args, kwargs), True)
            return self._run(is_wanted_on_gpu, func, args, kwargs)
        data = args[-1] if args else None
        if name in _FROM_PYTHON_VALUES and isinstance(data, Tensor) and is_on_gpu(data):
            result = self._run(True, func, args, kwargs)
        else:
            with torch._C._DisableTorchDispatch():
                result = func(*args, **kwargs)
        return result if result.is_meta else self._move(result, is_wanted_on_gpu, non_blocking=False)

    def _move(self, tensor, is_wanted_on_gpu, non_blocking):
        if is_on_gpu(tensor) == is_wanted_on_gpu:
            return tensor
        if not non_blocking:
            self._gpu.wait()
        return self._copy_across(tensor, is_wanted_on_gpu)

    def _copy_across(self, tensor, is_wanted_on_gpu):
        self._gpu.require_own_process()
        with torch._C._DisableTorchDispatch():
            copy = tensor.clone()
        if copy.grad_fn is not None and tensor.grad_fn is not None:
            copy.register_hook(
                lambda grad: self._gpu.refuse("The stand-in can't differentiate a copy across")
            )
        if is_wanted_on_gpu:
            self._gpu.allocate(storage_of(copy))
        return copy

    def to(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            device = torch.device("cuda") if is_on_gpu(args[0]) else args[0].device
            args = (device, args[0].dtype, *args[1:])
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        is_there = is_on_gpu(tensor)
        is_wanted_on_gpu = is_there if device is None else self._is_gpu(device)
        options = {
            "device": _CPU if is_wanted_on_gpu else device,
            "dtype": dtype,
            "copy": copy and is_there == is_wanted_on_gpu,
            "memory_format": layout or torch.preserve_format,
        }
        result = self._run(is_there, Tensor.to, (tensor,), options)
        return result if result.is_meta else self._move(result, is_wanted_on_gpu, non_blocking)

    def histc(self, tensor, *args, **kwargs):
        """Only CUDA's takes integers, and only for those is it deterministic."""
        if not is_on_gpu(tensor):
            return torch.histc(tensor, *args, **kwargs)
        if tensor.is_floating_point() and torch.are_deterministic_algorithms_enabled():
            self._gpu.refuse("histc does not have a deterministic implementation")
        return self._run(True, lambda: torch.histc(tensor.float(), *args, **kwargs).to(tensor.dtype), (), {})

    def flatten_rnn_weights(self, weights, *sizes):
        """As cuDNN does, it moves the weights into one new buffer, in place."""
        flat = self._run(True, torch.cat, ([weight.flatten() for weight in weights],), {})
        for weight, part in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
            weight.set_(part.view_as(weight))
        return flat


def _is_half(value):
    return isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16)


_SPECIAL = {
    "to": Calls.to,
    "type_as": Calls.to,
    "cpu": lambda calls, tensor, **options: calls.to(tensor, "cpu", **options),
    "cuda": lambda calls, tensor, device=None, **options: calls.to(tensor, device or "cuda", **options),
    "is_pinned": lambda calls, tensor: hasattr(storage_of(tensor), "pinned"),
    "histc": Calls.histc,
    "_cudnn_rnn_flatten_weight": Calls.flatten_rnn_weights,
}
