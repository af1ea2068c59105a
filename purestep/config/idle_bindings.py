"""Tells which bindings from the command line can't affect an evaluation or a prediction.

A bound value reaches the code through a chain of parameters, such as `Stage.optimizer` and then adamw's
`learning_rate`. The binding is *idle* if each such chain belongs to another stage, or passes through a
parameter that only training reads. The tables here name those of purestep's parts. A user's class may list
its own in the class attribute ONLY_FOR_TRAINING. A subclass doesn't inherit either list, since its methods
may read anything. Whatever isn't listed counts as read.
"""

from purestep.config import gin_registry
from purestep.config.gin_syntax import COMMAND_LINE, Binding, Config, Key
from purestep.config.references import STAGE, Route, find_routes
from purestep.stage import Stage

_POLICY_GRADIENT = (
    "samples", "baseline", "temperature", "estimator", "kl_weight", "mask_truncated", "clip_low", "clip_high",
    "replacements",
)  # fmt: skip
# Neither an evaluation nor a prediction reads these.
ONLY_FOR_TRAINING = {
    "Experiment": (
        "shards", "threads", "needs_data", "log_every", "checkpoint_every", "keep_checkpoints", "keep_best",
        "late_from", "late_every", "wandb", "state_checksums",
    ),
    "Stage": (
        "optimizer", "schedule", "lr_batch_size", "scaler", "eval_every", "metric", "maximize", "plateau",
        "early_stopping", "average", "on_nonfinite", "layer_statistics", "recompute", "backward",
        "log_val_batch", "loss_per_shard", "buffer_rules", "callback", "leave_out",
    ),
    "Bicaptioning": ("captions_per_image",),
    "Captioning": ("captions_per_image",),
    "ClipLite": ("clusters",),
    "ExtractiveQa": ("answer_windows",),
    "Memes": ("roc_star",),
    "Scst": _POLICY_GRADIENT,
    "VlBert": ("rows_from_words",),
    "VlBertPretraining": ("text_batch_size",),
    "VlmCrossEntropy": ("answers_per_prompt",),
    "VlmPolicyGradient": (*_POLICY_GRADIENT, "top_k", "top_p"),
    "Wgan": ("critic_steps", "clip"),
}  # fmt: skip
# An evaluation reads these, and a prediction doesn't.
ONLY_FOR_SCORES = {
    "Captioner": ("java_scores",),
    "ClipLite": ("zero_shot", "objective", "prior_weight", "validation_loss"),
    "ExtractiveQa": ("data",),
    "GappedText": ("data", "passage_words"),
    "Scst": ("reward_weights", "updates"),
    "Stage": ("scoring",),
    "VlmCrossEntropy": ("generate",),
    "VlmPolicyGradient": ("rewards", "reward_weights", "updates"),
    "VlmPreferences": ("loss", "beta"),
    "Wgan": ("judge",),
}
# A task sees its whole stage, so a user's task may well read these. Of purestep's tasks, only the ones
# that are named here do, and only to evaluate.
STAGE_FIELD_READERS = {
    "steps": ("VlmPolicyGradient",),
    "max_steps": ("VlmPolicyGradient",),
    "batch_size": ("VlmPolicyGradient", "ClipLite"),  # A contrastive loss is over groups of that size.
    # Cached features need a frozen tower.
    "frozen": ("VlmCrossEntropy", "VlmPolicyGradient", "VlmPreferences"),
    "train_last": ("VlmCrossEntropy", "VlmPolicyGradient", "VlmPreferences"),
}

# A reward may ask for the stage's length, so a task that is given `rewards` reads these too.
_READ_FOR_REWARDS = ("steps", "max_steps", "batch_size")


def list_command_line_bindings(built: Config) -> list[Binding]:
    """Returns the bindings of a `built` configuration that come from `--gin_bindings`."""
    return [binding for binding in built.bindings if binding.file == COMMAND_LINE]


def find_idle_bindings(built: Config, stage: Stage, is_prediction: bool) -> list[str]:
    """Returns the names of the bindings from the command line that have no effect on the use of a stage.

    Args:
        built: the configuration that `build_experiment` has returned.
        stage: the stage whose checkpoint is used.
        is_prediction: whether it predicts for new inputs, or else is evaluated on a split.

    Example:
        >>> from purestep.config import gin_syntax
        >>> from purestep.config.build import build_experiment
        >>> bindings = ["xe/adamw.learning_rate=0.5", "Decoding.temperature=0.5"]
        >>> config = gin_syntax.read(["experiments/scst.gin"]).with_bindings(bindings)
        >>> experiment, built = build_experiment(config)
        >>> find_idle_bindings(built, experiment.stage("xe"), is_prediction=True)
        ['xe/adamw.learning_rate']
    """
    bindings = list_command_line_bindings(built)
    if not bindings:
        return []
    return [
        str(key)
        for key, routes in find_routes(built, bindings).items()
        if all(_is_idle_route(route, stage, is_prediction) for route in routes)
    ]


def _is_idle_route(route: Route, stage: Stage, is_prediction: bool) -> bool:
    if route.stage not in (None, stage.name):
        return True
    for key in route.keys:
        if not key.parameter:  # A macro only passes its value on.
            continue
        if not gin_registry.is_built_in(key.selector):
            # The user's part may read any field of what it is given, so the rest of the chain can't tell.
            part = gin_registry.registered.get(key.selector)
            return key.parameter in getattr(part, "__dict__", {}).get("ONLY_FOR_TRAINING", ())
        if _is_unread(key, stage, is_prediction):
            return True
    return False


def _is_unread(key: Key, stage: Stage, is_prediction: bool) -> bool:
    """Returns whether the use of `stage` never reads this parameter of one of purestep's parts."""
    part_name = key.selector.rpartition(".")[2]
    if key.parameter in ONLY_FOR_TRAINING.get(part_name, ()):
        return True
    task_class = type(stage.task)
    if not gin_registry.is_built_in(task_class.__module__):
        return False
    if key.selector == STAGE and key.parameter in STAGE_FIELD_READERS:
        if is_prediction:
            return True
        if key.parameter in _READ_FOR_REWARDS and (stage.scoring or getattr(stage.task, "rewards", None)):
            return False
        return task_class.__name__ not in STAGE_FIELD_READERS[key.parameter]
    return is_prediction and key.parameter in ONLY_FOR_SCORES.get(part_name, ())
