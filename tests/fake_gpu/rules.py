"""What CUDA's operators refuse, and which of them make the host wait. Operators go by their names in aten."""

import torch

from tests.fake_gpu.device import is_on_gpu, list_tensors

_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index_put"}
# Their last tensor holds lengths, which CUDA wants on the host.
_PACKING = {"_pack_padded_sequence"}
# Other operators take a tensor without axes from the host as if it were a number.
_TAKING_NO_HOST_SCALARS = {"cat", "stack", "index_select", "_fused_adam_", "_fused_adamw_", "_fused_sgd_"}
# From the documentation of `torch.use_deterministic_algorithms`.
_NONDETERMINISTIC = {
    "avg_pool3d_backward", "_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward",
    "adaptive_max_pool2d_backward", "upsample_linear1d_backward", "upsample_bicubic2d_backward",
    "_upsample_bicubic2d_aa_backward", "_upsample_bilinear2d_aa_backward", "reflection_pad1d_backward",
    "_ctc_loss_backward", "grid_sampler_2d_backward", "grid_sampler_3d_backward",
}  # fmt: skip


def find_problem(op, name, args, on_host):
    """Returns why CUDA would refuse the call, or None. `on_host` are those of its tensors that are there."""
    if name.startswith("_fused_") and isinstance(args[0], list) and len({x.dtype for x in args[0]}) > 1:
        return f"{name} gets several dtypes"
    is_weighted_count = name == "bincount" and len(list_tensors(args)) > 1
    is_nondeterministic = (
        name in _NONDETERMINISTIC
        or is_weighted_count
        or op is torch.ops.aten.median.dim
        or (name == "nll_loss2d_forward" and args[3])  # with a reduction
    )
    if is_nondeterministic and torch.are_deterministic_algorithms_enabled():
        return f"{name} does not have a deterministic implementation"
    if name in ("mm", "bmm", "addmm") and not args[-1].is_floating_point() and not args[-1].is_complex():
        return f"{name} gets integers"
    if name in _PACKING:
        return None if on_host else f"{name} gets lengths on the device"
    if not on_host or name in ("copy_", "_foreach_copy_", "set_"):
        return None
    if name in _INDEXING:
        if not is_on_gpu(args[0]):
            return "A tensor on the host is indexed by one on the device"
        on_host = [x for x in list_tensors(args[2:]) if not is_on_gpu(x)]
    is_host_written = op._schema.is_mutable and not all(map(is_on_gpu, list_tensors(args[:1])))
    if is_host_written or name in _TAKING_NO_HOST_SCALARS or any(x.ndim for x in on_host):
        return f"{name} gets tensors on two devices"
    return None


def makes_host_wait(op, name, args, kwargs, on_host):
    """Returns whether the call reads values on the host, or copies some from there and waits for that."""
    if name in _INDEXING:
        indices = list_tensors(args[1])
        is_masked_fill = len(indices) == 1 and len(args) > 2 and not args[2].ndim and not is_on_gpu(args[2])
        has_mask = any(index.dtype == torch.bool for index in indices)
        return (has_mask and not is_masked_fill) or not all(map(is_on_gpu, indices))
    if name in ("copy_", "_foreach_copy_"):
        return bool(on_host) and not (args[2:] == (True,) or kwargs.get("non_blocking"))
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
