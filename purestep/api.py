"""What `from purestep import ...` offers. None of it imports gin, jax or the driver."""

from purestep.core.adapters import Lora
from purestep.core.averaging import Ema, Swa, averaging, new_average
from purestep.core.digests import tree_digest
from purestep.core.keys import fold_in, key, seeded, split
from purestep.core.lora_files import save_lora
from purestep.core.losses import Loss, Mean, WholeBatch
from purestep.core.optimizers import (
    adam,
    adamax,
    adamw,
    clip_by_norm,
    clip_by_value,
    clip_weights,
    lookahead,
    rmsprop,
    sgd,
)
from purestep.core.scaler import loss_scaler
from purestep.core.schedules import constant, cosine, linear, multistep
from purestep.core.shards import Reduce, Sharded
from purestep.core.state import TrainState, init_state
from purestep.core.step import TrainStep, make_eval_step, make_train_step
from purestep.core.torch_optimizers import from_torch
from purestep.core.transforms import Transform, chain
from purestep.core.validation_controls import EarlyStopping, Plateau
from purestep.utils.errors import UserError

__all__ = [
    "EarlyStopping",
    "Ema",
    "Lora",
    "Loss",
    "Mean",
    "Plateau",
    "Reduce",
    "Sharded",
    "Swa",
    "TrainState",
    "TrainStep",
    "Transform",
    "UserError",
    "WholeBatch",
    "adam",
    "adamax",
    "adamw",
    "averaging",
    "chain",
    "clip_by_norm",
    "clip_by_value",
    "clip_weights",
    "constant",
    "cosine",
    "fold_in",
    "from_torch",
    "init_state",
    "key",
    "linear",
    "lookahead",
    "loss_scaler",
    "make_eval_step",
    "make_train_step",
    "multistep",
    "new_average",
    "rmsprop",
    "save_lora",
    "seeded",
    "sgd",
    "split",
    "tree_digest",
]  # fmt: skip
