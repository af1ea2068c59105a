"""Builds the pure training and evaluation steps."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from purestep.core.attributes import set_attributes_aside
from purestep.core.checks.findings import Checks
from purestep.core.checks.weight_writes import FrozenWatch, get_known_writes, refuse_writes
from purestep.core.conditional_updates import assign_if_
from purestep.core.foreach_kernels import host_can_read
from purestep.core.fsdp.norms import compute_norms
from purestep.core.fsdp.pieces import is_split, to_pieces, wrap_like_params
from purestep.core.functional import make_functional, use_mode
from purestep.core.gradients import CountFn, GradientFn
from purestep.core.keys import fold_in, seed_all_generators
from purestep.core.losses import Mean
from purestep.core.nonfinite import NonfiniteAlarm, decide_update
from purestep.core.schedules import Schedule, require_schedule
from purestep.core.shard_loss import LossFn
from purestep.core.shards import Reduce
from purestep.core.state import TrainState
from purestep.core.transforms import Transform, apply_if_, global_norm, require_transform
from purestep.core.trees import Params, Tree, clone
from purestep.core.vmap_support import unfuse_if_vmapped
from purestep.utils.errors import UserError

# Under the key SAMPLES, a step that samples texts may return a list of JSON objects.
Metrics = dict[str, Mean | Tensor | float | list[dict[str, Any]]]
SAMPLES = "samples"
StepFn = Callable[[TrainState, Tree], tuple[TrainState, Metrics]]
EvalStep = Callable[[TrainState, Tree], Tree]
_READ_ONLY = "An evaluation must leave the state as it is."


@dataclass(frozen=True)
class TrainStep:
    """A pure function `train_step(state, batch) -> (state, metrics)`, which changes neither argument.

    `make_train_step` returns one. To write another, wrap a function `(state, batch, donate)`, which may
    overwrite the state if `donate` is True.

    Attributes:
        is_checked: whether the step checks by itself that it repeats, so that the driver needn't take it
            twice.

    Example:
        >>> import torch, purestep
        >>> def count(state, batch, donate):
        ...     return state.replace(step=state.step + 1), {"examples": len(batch)}
        >>> state = purestep.init_state(torch.nn.Linear(2, 1), purestep.adam(1e-3))
        >>> state, metrics = purestep.TrainStep(count)(state, torch.ones(4, 2))
        >>> int(state.step), metrics
        (1, {'examples': 4})
    """

    _step: Callable[[TrainState, Tree, bool], tuple[TrainState, Metrics]]
    is_checked: bool = False
    _gradient_fn: GradientFn | None = field(default=None, repr=False)

    def __call__(self, state: TrainState, batch: Tree) -> tuple[TrainState, Metrics]:
        """Takes a step from `state` on `batch`, and returns the next state and the metrics."""
        with unfuse_if_vmapped():
            return self._step(state, batch, False)

    def donating(self, state: TrainState, batch: Tree) -> tuple[TrainState, Metrics]:
        """Takes the same step on `batch` without a copy. It overwrites `state`, so don't read that again."""
        return self._step(state, batch, True)


def choose_step(train_step: StepFn, *, donate: bool) -> StepFn:
    """Returns `train_step.donating` if `donate` is set and the step has that, and otherwise `train_step`."""
    if donate:
        return getattr(train_step, "donating", train_step)
    return train_step


def get_gradient_fn(train_step: StepFn) -> GradientFn:
    """Returns the first half of a `train_step` from `make_train_step`, and raises for any other step."""
    gradient_fn = getattr(train_step, "_gradient_fn", None)
    if gradient_fn is None:
        raise UserError(
            "This step is made of other steps or of your own code, so it has no one gradient to split."
        )
    return gradient_fn


def make_train_step(
    model: nn.Module,
    loss_fn: LossFn,
    optimizer: Transform,
    *,
    schedule: Schedule | None = None,
    total_steps: int | None = None,
    precision: str = "fp32",
    shards: int = 1,
    counts: CountFn | None = None,
    reduce: Reduce | None = None,
    skip_nonfinite: bool = False,
    halt_on_nonfinite: bool = False,
    compile: bool = False,
    recompute: Sequence[str] = (),
    layer_statistics: bool = False,
    cuda_graphs: bool = False,
    backward: str | None = None,
    loss_per_shard: bool = False,
    buffer_rules: Mapping[str, str] | None = None,
    checks: Checks | None = None,
) -> TrainStep:
    """Builds the usual step: differentiate, add up the shards, update.

    `train_step(state, batch)` returns the next state and a dictionary of metrics, such as "loss".
    `train_step.donating(state, batch)` gives the same bits without a copy, and overwrites `state`.
    The first call tries the loss a few more times, and raises a `UserError` if a step would compute something
    else than a plain loop. A NaN or infinite loss or gradient raises a `FloatingPointError`.

    Args:
        model: gives the structure and each module's mode. Its tensors come from the state.
        loss_fn: `(model, shard) -> scalar, Mean, Loss or WholeBatch`, written as for an ordinary module. If
            it has a parameter `step`, that gets the number of steps taken.
        optimizer: the one that `init_state` was given.
        schedule: multiplies every learning rate.
        total_steps: the run's length, which most schedules need.
        precision: "fp32", or "bf16" or "fp16" under autocast. fp16 uses the state's loss scaler.
        shards: the number of parts that a batch is cut into, along the first dimension of its tensors. On one
            process, this is gradient accumulation.
        counts: `shard -> {term: count}`. It saves a forward pass, if a loss has several terms whose counts
            differ between shards.
        reduce: adds tensors across processes.
        skip_nonfinite: skips the update of a NaN or infinite step, instead of raising.
        halt_on_nonfinite: skips that update and every later one, instead of raising.
        compile: runs the forward and backward pass under `torch.compile`, with static shapes.
        recompute: patterns of modules that run again in the backward pass instead of keeping activations.
        layer_statistics: adds the norms of each layer's weights and gradient to the metrics.
        cuda_graphs: replays each shard's forward and backward pass as a CUDA graph, with the same bits.
        backward: "autograd" calls `backward()`, and "func" differentiates with `torch.func`. By default the
            latter is used where it is needed, which is for `compile` and under vmap. Their bits may differ.
        loss_per_shard: allows a loss that depends on how the batch is cut. A scalar then counts as a mean
            over its shard's examples.
        buffer_rules: how to combine a buffer that each shard updates, by pattern: "sum", "max", "min" or
            "mean".
        checks: for the driver, which stores what the first call finds.

    Returns:
        The step. Its metrics have "loss" as float64 [], "grad_norm" as float [], "skipped" as bool [], the
        learning rate "lr", and a `Mean` for each other term and metric of the loss.

    Example:
        >>> import torch, purestep
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = purestep.sgd(0.1, momentum=0)
        >>> def loss_fn(model, batch):
        ...     return torch.nn.functional.mse_loss(model(batch["x"]), batch["y"])
        >>> train_step = purestep.make_train_step(model, loss_fn, optimizer)
        >>> state = purestep.init_state(model, optimizer)
        >>> batch = {"x": torch.ones(4, 2), "y": torch.full((4, 1), 5.0)}
        >>> state, first = train_step(state, batch)
        >>> state, second = train_step(state, batch)
        >>> int(state.step), bool(second["loss"] < first["loss"])
        (2, True)
    """
    require_transform(optimizer)
    require_schedule(schedule)
    reduce = reduce or Reduce()
    gradient_fn = GradientFn(
        model, loss_fn,
        counts=counts, shards=shards, reduce=reduce, precision=precision,
        compile=compile, recompute=recompute, cuda_graphs=cuda_graphs, backward=backward,
        loss_per_shard=loss_per_shard, buffer_rules=buffer_rules or {}, checks=checks or Checks(),
    )  # fmt: skip
    alarm = None if skip_nonfinite or halt_on_nonfinite else NonfiniteAlarm()
    halts = halt_on_nonfinite or not skip_nonfinite
    uses_scaler = precision == "fp16"

    def step(state: TrainState, batch: Tree, donate: bool) -> tuple[TrainState, Metrics]:
        if alarm:
            alarm.check_earlier_steps(state)
        if not donate:  # The copy comes before the forward pass, since that may write to the weights too.
            state = state.replace(params=clone(state.params))
        with reduce.serve(state):
            state = gradient_fn.prepare(state, batch)
            loss, grads, buffers, means = gradient_fn(state, batch)
        grad_norm = global_norm(grads) if grads else loss.new_zeros((), dtype=torch.float32)
        lr_scale = schedule(int(state.step), total_steps) if schedule else 1.0
        if "plateau" in (state.controls or {}):
            lr_scale *= float(state.controls["plateau"]["lr_factor"])
        norms = _compute_layer_norms(grad_norm=grads, weight_norm=state.params) if layer_statistics else {}
        applied, new_state = decide_update(state, loss, grad_norm, uses_scaler, halts)
        if alarm:
            alarm.check_new_state(new_state)

        params = dict(state.params)
        opt_state = state.opt_state if donate else clone(state.opt_state)
        if grads and reduce.lockstep:
            opt_state = _update_pieces_(applied, optimizer, params, grads, opt_state, lr_scale)
        elif grads:
            apply_if_(applied, optimizer, params, grads, opt_state, lr_scale)
        if not (host_can_read(applied) and applied):  # A skipped step leaves the buffers as they were.
            latest = [buffers[name].to(old.dtype) for name, old in state.buffers.items()]
            buffers = clone(state.buffers)
            assign_if_(applied, list(buffers.values()), latest)
        new_state = new_state.replace(
            step=state.step + 1, params=params, buffers=buffers, opt_state=opt_state
        )

        metrics: Metrics = {**means, **norms, "loss": loss, "grad_norm": grad_norm, "skipped": ~applied}
        for pattern, rate in optimizer.learning_rates.items():
            metrics["lr" if pattern == "*" else f"lr/{pattern}"] = rate * lr_scale
        if uses_scaler:
            metrics["loss_scale"] = state.scaler.scale
        return new_state, metrics

    return TrainStep(step, is_checked=True, _gradient_fn=gradient_fn)


def _update_pieces_(
    applied: Tensor, optimizer: Transform, params: Params, grads: Params, opt_state: Tree, lr_scale: float
) -> Tree:
    """Calls `apply_if_` on this process's pieces, and returns the optimizer's state with split tensors."""
    param_pieces, state_pieces = to_pieces((params, opt_state))
    apply_if_(applied, optimizer, param_pieces, grads, state_pieces, lr_scale)
    params |= wrap_like_params(param_pieces, params, earlier=params)  # A transform may replace its tensors.
    return wrap_like_params(state_pieces, params, earlier=opt_state)


def _compute_layer_norms(**tensors_by_kind: Params) -> dict[str, Tensor]:
    """Returns the L2 norm of each layer's tensors, under names such as "grad_norm/encoder.0"."""
    norms_by_layer: dict[str, list[Tensor]] = defaultdict(list)
    for kind, tensors in tensors_by_kind.items():
        names = sorted(tensors)
        for name, norm in zip(names, compute_norms(tensors), strict=True):
            layer = name.rpartition(".")[0] or name
            norms_by_layer[f"{kind}/{layer}"].append(norm)
    return {name: torch.stack(norms).norm() for name, norms in norms_by_layer.items()}


def make_eval_step(
    model: nn.Module, function: Callable[[Any, Tree], Tree], *, precision: str = "fp32"
) -> EvalStep:
    """Builds a pure `eval_step(state, batch)`, which returns `function(model, batch)` on the state's weights.

    The function runs in eval mode and without a gradient. Its random numbers come from the state's key.

    Args:
        model: gives the structure. Its tensors come from the state.
        function: `(model, batch) -> anything`, written as for an ordinary module.
        precision: "fp32", or "bf16" or "fp16" under autocast.

    Example:
        >>> import torch, purestep
        >>> model = torch.nn.Linear(2, 3)
        >>> state = purestep.init_state(model, purestep.adam(1e-3))
        >>> predict = purestep.make_eval_step(model, lambda model, x: model(x).argmax(1))
        >>> predict(state, torch.ones(4, 2)).shape
        torch.Size([4])
    """
    apply = make_functional(model, function, precision)
    renormalised = _find_renormalised_embeddings(model)
    modules = list(model.modules())
    written_in_training = get_known_writes(model)

    def eval_step(state: TrainState, batch: Tree) -> Tree:
        weights = state.weights()
        written = weights.keys() & (renormalised | written_in_training)
        writable = clone(state.buffers | {name: weights[name] for name in written})
        # These are aliases, so that code which sets `requires_grad` doesn't reach the state.
        read_only = {
            name: tensor if is_split(tensor) else tensor.detach()
            for name, tensor in weights.items()
            if name not in writable
        }
        with (
            FrozenWatch().refuse_changes(read_only, _READ_ONLY),
            refuse_writes(read_only, _READ_ONLY),
            torch.no_grad(),
            set_attributes_aside(model, modules),
            use_mode(model, False),
            seed_all_generators(fold_in(state.rng, "eval"), state.device()),
        ):
            return apply(read_only | writable, batch)

    return eval_step


def _find_renormalised_embeddings(model: nn.Module) -> set[str]:
    """Returns the names of the embedding tables with a `max_norm`, which every forward pass writes to."""
    table_ids = {
        id(module.weight)
        for module in model.modules()
        if getattr(module, "max_norm", None) and isinstance(module, nn.Embedding | nn.EmbeddingBag)
    }
    return {name for name, param in model.named_parameters() if id(param) in table_ids}
