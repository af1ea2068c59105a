"""Migrates a stored `config.gin`, and the gin files of a command that goes on with an earlier release's run.

Where a default has changed, a migration binds the value that the run had.
"""

from pathlib import Path
from typing import Any

from purestep.config import gin_registry, gin_syntax
from purestep.config.gin_syntax import Binding, Config, Key, Reference, fill_macros, find_links, map_leaves
from purestep.config.preview import preview_experiment
from purestep.config.setting_values import parameter_name
from purestep.store.migrations.versions import is_outdated

DATA_VERSION = "Experiment.data_version"  # This setting is gone.
_CLIPPING = ("clip_by_norm", "clip_by_value")
_WRAPPERS = ("lookahead", "clip_weights")

# The former defaults of the settings that now follow the data.
_FORMER_DATA_DEFAULTS = {
    "Captioner.max_length": 30,
    "Pythia.max_length": 14,
    "Text.max_length": 30,
    "ExtractiveQa.max_question_length": 64,
    "ExtractiveQa.answer_windows": False,
    "Augmentation.flip": 0.5,
    "VlBert.flip_regions": 0.0,
    "Precomputed.image_size": "extent",
    "Vlm.ceiling": None,
}
# Today's shipped files bind these, or no longer bind them, since their settings follow the data.
_CHANGED_IN_SHIPPED_FILES = {
    *_FORMER_DATA_DEFAULTS,
    "Captioner.min_positions",
    "VlBertPretraining.passage_words",
    "Vision.flip_names",
    "Scst.replacements",
    "VlmPolicyGradient.replacements",
}
# As in a shipped file, a binding from here that a narrower scope overrides is no mistake.
_SHIPPED = str(gin_syntax.CONFIG_ROOT / "gin")


def migrate_config(config: Config, folder: Path) -> Config:
    """Migrates the `config` of a `folder`: its imports, its names, and its former settings and defaults."""
    if not is_outdated(folder):
        return config
    imports = [gin_registry.CATALOGUE if gin_registry.is_built_in(name) else name for name in config.imports]
    imports = list(dict.fromkeys(imports))

    def rename(leaf: Any) -> Any:
        if not isinstance(leaf, Reference):
            return leaf
        *scope, selector = leaf.name.split("/")
        return Reference("/".join([*scope, _migrate_selector(selector, config)]), leaf.called)

    bindings = []
    for binding in config.bindings:
        key = binding.key
        if key.parameter:
            key = key._replace(selector=_migrate_selector(key.selector, config))
        if parameter_name(key) != DATA_VERSION:
            bindings.append(binding._replace(key=key, value=map_leaves(rename, binding.value)))

    names = {parameter_name(binding.key) for binding in bindings}
    if "Experiment.stages" in names and "Experiment.state_checksums" not in names:
        bindings.append(Binding(Key("", "Experiment", "state_checksums"), False, bindings[0].file, 0))
    renamed = Config(imports, bindings)
    former_defaults = [
        *_bind_former_vlm_defaults(renamed),
        *_bind_former_training_defaults(renamed),
        *_bind_former_data_defaults(renamed),
    ]
    return _drop_idle_clipping(Config(imports, [*former_defaults, *bindings]))


def migrate_request(requested: Config, stored: Config, environments: list[dict[str, str]]) -> Config:
    """Migrates the gin files of a command that resumes or forks a run which an earlier release started.

    The command names shipped files that have changed since. Where they have, the run's own values count.

    Args:
        requested: what the command's gin files hold today.
        stored: the run's own configuration, migrated.
        environments: the run's, of which the first tells which release started it.
    """
    if not environments or environments[0].get("arithmetic") != "1":
        return requested

    def has_changed(binding: Binding) -> bool:
        return parameter_name(binding.key) in _CHANGED_IN_SHIPPED_FILES

    def is_shipped(binding: Binding) -> bool:
        folders = ((gin_syntax.CONFIG_ROOT / name).resolve() for name in ("gin", "experiments"))
        return any(map(Path(binding.file).resolve().is_relative_to, folders))

    kept = [binding for binding in requested.bindings if not (has_changed(binding) and is_shipped(binding))]
    former = [binding._replace(file=_SHIPPED) for binding in stored.bindings if has_changed(binding)]
    return Config(requested.imports, [*former, *kept])


def bind_default(config: Config, setting: str, value: object) -> Binding:
    """Returns a binding of a built-in `setting` to `value`, which `config` may override or leave unused."""
    part, _, parameter = setting.partition(".")
    return Binding(Key("", _qualify(part, config), parameter), value, _SHIPPED, 0)


def preview_stages(config: Config) -> list[Any]:
    """Returns a preview of each stage of `config` whose name is bound."""
    stages = getattr(preview_experiment(config), "stages", None)
    if not isinstance(stages, list):
        return []
    return [stage for stage in stages if hasattr(stage, "name")]


def _qualify(part: str, config: Config) -> str:
    """Returns a selector for a built-in part that no namesake among the user's parts can take."""
    return f"purestep.{part}" if config.outside_imports() else part


def _list_references(config: Config) -> list[Reference]:
    return [link for link in find_links(list(config.values().values())) if isinstance(link, Reference)]


def _migrate_selector(selector: str, config: Config) -> str:
    """Returns "purestep.NAME" for a built-in part that is qualified by the module that first had it."""
    module, _, name = selector.rpartition(".")
    is_users = any(f".{outside}".endswith(f".{module}") for outside in config.outside_imports())
    if module and not is_users and name in gin_registry.built_in_parts(config.imports):
        return f"purestep.{name}"
    return selector


def _bind_former_vlm_defaults(config: Config) -> list[Binding]:
    """Returns bindings that keep a pretrained model's limit of 32 tokens, and its choice by accuracy.

    A run's best checkpoints so far were ranked by accuracy, which can't be compared with a loss.
    """
    tasks = [getattr(stage, "task", None) for stage in preview_stages(config)]
    vlms = [task.vlm for task in tasks if task is not None and hasattr(task, "vlm")]
    if not vlms:
        return []
    values = config.values()
    unscoped = {parameter_name(key) for key in values if not key.scope}
    defaults: list[tuple[Key, object]] = []
    if "Vlm.max_new_tokens" not in unscoped and not all(hasattr(vlm, "max_new_tokens") for vlm in vlms):
        defaults.append((Key("", "Vlm", "max_new_tokens"), 32))
    has_questions = any(getattr(vlm, "kind", None) == "questions" for vlm in vlms)
    if has_questions and "Stage.metric" not in unscoped:
        for key, value in values.items():
            is_tuned = isinstance(value, Reference) and value.name.endswith("VlmCrossEntropy")
            metric = key._replace(parameter="metric")
            if is_tuned and metric not in values:
                defaults.append((metric, "accuracy"))
    return [Binding(key, value, config.bindings[0].file, 0) for key, value in defaults]


def _bind_former_training_defaults(config: Config) -> list[Binding]:
    """Returns bindings that keep SGD's momentum, InfoNCE's negatives within each shard, and DAPO's groups."""
    values = config.values()
    defaults: dict[Key, object] = {}
    selectors = {reference.name.rpartition("/")[2] for reference in _list_references(config)}
    if selectors & {"sgd", "purestep.sgd"}:
        defaults[Key("", _qualify("sgd", config), "momentum")] = 0.9
    for key, value in values.items():
        if parameter_name(key) == "ClipLite.objective" and fill_macros(value, values) == "info_nce":
            defaults[key._replace(parameter="whole_batch")] = False
        is_estimator = parameter_name(key) in ("Scst.estimator", "VlmPolicyGradient.estimator")
        if is_estimator and fill_macros(value, values) == "dapo":
            defaults[key._replace(parameter="replacements")] = 0
    bound = {(key.scope, parameter_name(key)) for key in values}
    return [
        Binding(key, value, _SHIPPED, 0)
        for key, value in defaults.items()
        if (key.scope, parameter_name(key)) not in bound
    ]


def _bind_former_data_defaults(config: Config) -> list[Binding]:
    """Returns bindings that keep cutting texts, flipping images and scaling boxes as the run has done."""
    values = config.values()
    parts = {_built_in_name(reference.name, config) for reference in _list_references(config)}
    defaults: dict[str, object] = {
        name: value for name, value in _FORMER_DATA_DEFAULTS.items() if name.partition(".")[0] in parts
    }
    # A `Text` that no binding gives is built without gin, so no binding would reach it.
    bound = {parameter_name(key) for key in values}
    for part in ("ClipLite", "GappedText", "VlBert"):
        if part in parts and f"{part}.text" not in bound:
            defaults[f"{part}.text"] = Reference(_qualify("Text", config), called=True)
            defaults["Text.max_length"] = 30
    unscoped = {parameter_name(key) for key in values if not key.scope}
    return [bind_default(config, name, value) for name, value in defaults.items() if name not in unscoped]


def _built_in_name(reference: str, config: Config) -> str | None:
    """Returns the name of the part that a reference such as "xe/purestep.Text" means, if it is built in."""
    module, _, name = reference.rpartition("/")[2].rpartition(".")
    if module in ("", "purestep") and name in gin_registry.built_in_parts(config.imports):
        return name
    return None


def _drop_idle_clipping(config: Config) -> Config:
    """Removes clipping that follows the optimizer. It did nothing, and today it doesn't build."""
    values = config.values()
    bindings = []
    has_dropped = False
    for binding in config.bindings:
        if parameter_name(binding.key) == "chain.transforms":
            transforms = fill_macros(binding.value, values)
            if isinstance(transforms, list | tuple):
                kept = _without_late_clipping(list(transforms))
                if len(kept) < len(transforms):
                    binding = binding._replace(value=kept)
                    has_dropped = True
        bindings.append(binding)
    if has_dropped:  # As with a shipped file, the bindings that have lost their use are then no mistake.
        bindings = [binding._replace(file=_SHIPPED) for binding in bindings]
    return Config(config.imports, bindings)


def _without_late_clipping(transforms: list[Any]) -> list[Any]:
    """Returns a chain's transforms without any clipping after its last optimizer."""

    def is_one_of(transform: Any, names: tuple[str, ...]) -> bool:
        return isinstance(transform, Reference) and transform.name.endswith(names)

    optimizer_indices = [
        index for index, transform in enumerate(transforms) if not is_one_of(transform, _CLIPPING + _WRAPPERS)
    ]
    if not optimizer_indices:
        return transforms
    last = optimizer_indices[-1]
    return transforms[:last] + [later for later in transforms[last:] if not is_one_of(later, _CLIPPING)]
