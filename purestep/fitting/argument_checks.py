"""Refuses arguments of `fit` that other trainers would take, and names purestep's counterpart."""

from collections.abc import Collection, Iterable
from typing import Any

import torch.nn.functional as F
from torch.utils.data import DataLoader, IterableDataset

from purestep.utils.errors import UserError, did_you_mean, require

_INSTEAD_OF_SAMPLERS = (
    "A step's examples must be a function of the seed and the step, so fit takes no sampler. Give "
    "sample_weights=[...] for a WeightedRandomSampler, lengths=[...] for batches of similar length, "
    "shuffle=False for a SequentialSampler, or a Subset as the dataset. Processes need no DistributedSampler."
)
_COUNTERPARTS = {
    ("gradient_accumulation_steps", "accumulate_grad_batches", "grad_accum"): (
        "Give shards=N, and as batch_size that of the whole update, which is N times that of one pass."
    ),
    ("sampler", "batch_sampler", "group_by_length"): _INSTEAD_OF_SAMPLERS,
    ("scheduler", "lr_scheduler", "lr_scheduler_type", "warmup_steps", "warmup_ratio"): (
        "Give schedule=purestep.cosine(warmup), linear(warmup), constant(warmup) or multistep(milestones), "
        "or a function of (step, total_steps) that returns a factor. For ReduceLROnPlateau, give "
        "plateau=purestep.Plateau(factor, patience)."
    ),
    ("epochs", "num_epochs", "max_epochs", "num_train_epochs"): "Give steps='3 epochs'.",
    ("per_device_train_batch_size",): "Give batch_size, which is that of all processes together.",
    ("num_workers", "dataloader_num_workers"): "Give workers.",
    ("lr", "learning_rate", "weight_decay"): "Give it to the optimizer, as in purestep.adamw(1e-3).",
    ("max_grad_norm", "gradient_clip_val"): "Give purestep.chain([purestep.clip_by_norm(1.0), optimizer]).",
    ("bf16", "fp16", "mixed_precision"): "Give precision='bf16' or 'fp16'.",
    ("gradient_checkpointing",): "Give recompute=[patterns], or turn on the model's own checkpointing.",
    ("data_collator",): "Give collate_fn.",
    ("eval_dataset", "val_dataset", "val_dataloaders"): "Give validation.",
    ("compute_metrics",): "Give metric_fn for each example's outputs, and score_fn to score them all.",
    ("callbacks",): "Give callback, a function of (state, metrics, run).",
    ("report_to", "logger"): "Give wandb='PROJECT'. TensorBoard's events are always written.",
    ("load_best_model_at_end",): "Call purestep.best_state(workdir) afterwards.",
    ("resume_from_checkpoint", "ckpt_path"): "The same call resumes. Or give fork_from and fork_step.",
    ("output_dir",): "Give workdir.",
}  # fmt: skip


def require_known_options(keywords: Iterable[str], known: Collection[str]) -> None:
    """Raises for one of the `keywords` that is not `known` to `fit`, and names what takes its place."""
    for keyword in keywords:
        if keyword in known:
            continue
        for foreign_names, advice in _COUNTERPARTS.items():
            if keyword in foreign_names:
                raise UserError(f"fit has no option {keyword}. {advice}")
        raise UserError(f"fit has no option {keyword}.{did_you_mean(keyword, known)}")


def require_loss_fn(loss_fn: object) -> None:
    """Raises if `loss_fn` is one of torch's criteria, which take outputs and targets."""
    is_criterion = type(loss_fn).__module__.startswith("torch.nn.")
    is_functional = getattr(loss_fn, "__module__", "") == F.__name__
    require(
        not (is_criterion or is_functional),
        "loss_fn gets the model and a batch, as in lambda model, batch: criterion(model(batch[0]), "
        "batch[1]).",
    )


def require_indexed(data: Any, role: str) -> None:
    """Raises unless a dataset has a length above 0 and an item for each index.

    Args:
        data: what the user has given.
        role: the name of its argument, "dataset" or "validation".
    """
    require(
        not isinstance(data, DataLoader),
        f"fit makes the batches itself. As {role}, give the loader's .dataset, and give its batch_size, "
        "collate_fn, shuffle and drop_last to fit.",
    )
    is_pair = isinstance(data, tuple) and len(data) == 2
    require(
        not (is_pair and all(getattr(item, "ndim", 0) for item in data)),
        f"The {role} must have an item for each example. For a pair of tensors, give TensorDataset(x, y).",
    )
    is_indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    require(
        not isinstance(data, IterableDataset) and (is_indexed or not isinstance(data, Iterable)),
        f"The {role} is a {type(data).__name__}, which can only be read from its start. To resume or replay "
        "a step, fit must build any step's batch directly, so it needs a length and an index. Store the "
        "examples first, with list(dataset), or on disk with datasets.Dataset.from_generator. For endless "
        "random data, draw in __getitem__, which is seeded anew for each use.",
    )
    require(
        is_indexed and len(data),
        f"fit needs a {role} with a length above 0 and an index, unlike this {type(data).__name__}.",
    )
