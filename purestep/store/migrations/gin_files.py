"""Brings what earlier releases have stored into today's form. No other module knows an earlier layout.

Each function takes something as it was read from a run or an export, and returns it as today's purestep would
have written it. Commands that only read do so in memory. A resume writes the results, with `run.json` last,
so each function must also accept what it has returned before.

| Release | Commit  | run.json | Checkpoints | export.json |
|---------|---------|----------|-------------|-------------|
| 0.1.0   | d4ec304 | 1        | 1           | 1           |
| 0.1.0   | ac4c443 | 1        | 1 or 2      | 1 or 2      |
| 0.2.0   |         | 3        | 3           | 3           |

A file that the first release lacks, such as `checksums.jsonl`, reads as one without entries.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from purestep.config import gin_registry, gin_syntax, settings
from purestep.config.config import fill_macros
from purestep.config.gin_syntax import Binding, Config, Key, Reference
from purestep.config.outline import outline, walk_fields
from purestep.data.images.finding import files_below
from purestep.utils import archives
from purestep.utils.errors import UserError
from purestep.utils.files import read_json, read_text
from purestep.utils.private import find_quoted_texts, hide_text

FORMAT_VERSION = 3
_DATA_VERSION = "Experiment.data_version"
_CLIPPING = ("clip_by_norm", "clip_by_value")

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
}
# As in a shipped file, a binding from here that a narrower scope overrides is no mistake.
_SHIPPED = str(gin_syntax.CONFIG_ROOT / "gin")

Fields = dict[str, Any]


def is_outdated(folder: Path) -> bool:
    """Returns whether the folder is a run or an export in an earlier format."""
    for name in ("run.json", "export.json"):
        with suppress(OSError, ValueError, LookupError, TypeError):  # The file's own reader reports these.
            return json.loads((folder / name).read_bytes())["format_version"] < FORMAT_VERSION
    return False


def migrate_info(fields: Fields, version: int) -> Fields:
    """Migrates `run.json`. Both earlier releases had one arithmetic, and recorded no launches."""
    if version == FORMAT_VERSION:
        return fields
    environments = [environment | {"arithmetic": "1"} for environment in fields.get("environments", [])]
    return fields | {"environments": environments}


def migrate_config(config: Config, folder: Path) -> Config:
    """Migrates `config.gin`: its imports, its names, and the settings that are gone or have a new default."""
    if not is_outdated(folder):
        return config
    imports = [gin_registry.CATALOGUE if gin_registry.is_built_in(name) else name for name in config.imports]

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
        if settings.parameter_name(str(key)) != _DATA_VERSION:
            bindings.append(binding._replace(key=key, value=gin_syntax.map_leaves(rename, binding.value)))

    names = {settings.parameter_name(str(binding.key)) for binding in bindings}
    if "Experiment.stages" in names and "Experiment.state_checksums" not in names:
        bindings.append(Binding(Key("", "Experiment", "state_checksums"), False, bindings[0].file, 0))
    migrated = Config(list(dict.fromkeys(imports)), bindings)
    former = [*_former_defaults(migrated), *_former_training(migrated), *_former_data_defaults(migrated)]
    return _drop_idle_clipping(Config(migrated.imports, [*former, *bindings]))


def _former_data_defaults(config: Config) -> list[Binding]:
    """Returns bindings that keep cutting texts, flipping images and scaling boxes as the run has done."""
    values = config.values()
    references = [link for value in values.values() for link in gin_syntax.links(value)]
    parts = {_built_in_name(x.name, config) for x in references if isinstance(x, Reference)}
    bound = {settings.parameter_name(str(key)) for key in values if not key.scope}
    prefix = "purestep." if config.outside_imports() else ""

    defaults: dict[str, object] = {
        name: value for name, value in _FORMER_DATA_DEFAULTS.items() if name.partition(".")[0] in parts
    }
    # A `Text` that no binding gives is built without gin, so no binding would reach it.
    given = {settings.parameter_name(str(key)) for key in values}
    for part in ("ClipLite", "GappedText", "VlBert"):
        if part in parts and f"{part}.text" not in given:
            defaults |= {f"{part}.text": Reference(f"{prefix}Text", called=True), "Text.max_length": 30}
    return [
        Binding(Key("", prefix + name.partition(".")[0], name.partition(".")[2]), value, _SHIPPED, 0)
        for name, value in defaults.items()
        if name not in bound
    ]


def _built_in_name(reference: str, config: Config) -> str | None:
    """Returns the name of the part that a reference such as "xe/purestep.Text" means, if it is built in."""
    module, _, name = reference.rpartition("/")[2].rpartition(".")
    return (
        name if module in ("", "purestep") and name in gin_registry.built_in_parts(config.imports) else None
    )


def migrate_request(requested: Config, stored: Config, environments: list[dict[str, str]]) -> Config:
    """Migrates the gin files of a command that resumes or forks a run which an earlier release started.

    The command names shipped files that have changed since. Where they have, the run's own values count.
    """
    if not environments or environments[0].get("arithmetic") != "1":
        return requested

    def has_changed(binding: Binding) -> bool:
        return settings.parameter_name(str(binding.key)) in _CHANGED_IN_SHIPPED_FILES

    def is_shipped(binding: Binding) -> bool:
        folders = ((gin_syntax.CONFIG_ROOT / name).resolve() for name in ("gin", "experiments"))
        return any(map(Path(binding.file).resolve().is_relative_to, folders))

    kept = [binding for binding in requested.bindings if not (has_changed(binding) and is_shipped(binding))]
    former = [binding._replace(file=_SHIPPED) for binding in stored.bindings if has_changed(binding)]
    return Config(requested.imports, [*former, *kept])


def _former_defaults(config: Config) -> list[Binding]:
    """Returns bindings that keep a pretrained model's limit of 32 tokens, and its choice by accuracy.

    A run's best checkpoints so far were ranked by accuracy, which can't be compared with a loss.
    """
    bound = {settings.parameter_name(str(key)): key for key in config.values() if not key.scope}
    stages = [stage for stage in _outline_stages(config) if hasattr(getattr(stage, "task", None), "vlm")]
    if not stages:
        return []
    defaults: list[tuple[Key, object]] = []
    if "Vlm.max_new_tokens" not in bound and not all(hasattr(x.task.vlm, "max_new_tokens") for x in stages):
        defaults.append((Key("", "Vlm", "max_new_tokens"), 32))
    asks = any(getattr(stage.task.vlm, "kind", None) == "questions" for stage in stages)
    for key, value in config.values().items():
        is_tuned = isinstance(value, Reference) and value.name.endswith("VlmCrossEntropy")
        metric = key._replace(parameter="metric")
        if asks and is_tuned and "Stage.metric" not in bound and metric not in config.values():
            defaults.append((metric, "accuracy"))
    return [Binding(key, value, config.bindings[0].file, 0) for key, value in defaults]


def _former_training(config: Config) -> list[Binding]:
    """Returns bindings that keep SGD's momentum of 0.9, and InfoNCE's negatives within each shard."""
    values, defaults = config.values(), dict[Key, object]()
    references = [link for value in values.values() for link in gin_syntax.links(value)]
    if any(
        isinstance(x, Reference) and x.name.rpartition("/")[2] in ("sgd", "purestep.sgd") for x in references
    ):
        defaults[Key("", "purestep.sgd" if config.outside_imports() else "sgd", "momentum")] = 0.9
    for key, value in values.items():
        if (
            settings.parameter_name(str(key)) == "ClipLite.objective"
            and fill_macros(value, values) == "info_nce"
        ):
            defaults[key._replace(parameter="whole_batch")] = False
    bound = {(key.scope, settings.parameter_name(str(key))) for key in values}
    return [
        Binding(key, value, _SHIPPED, 0)
        for key, value in defaults.items()
        if (key.scope, settings.parameter_name(str(key))) not in bound
    ]


def with_implied_encoding(config: Config, folder: Path, data: str | None) -> Config:
    """Binds Windows-1252 for a run whose data was read so. Earlier releases fell back on it unasked.

    `data` is the path that is read now. Other data than the run's own gets no such guess.
    """
    if not (data and (folder / "run.json").exists() and is_outdated(folder)):
        return config
    is_own_path = data == read_json(folder / "run.json").get("data")
    was_guessed = is_own_path  # Not every reading was recorded.
    with suppress(UserError, LookupError, TypeError):
        was_guessed = any("cp1252" in plan["encodings"] for plan in read_json(folder / "reading.json"))
    if not (was_guessed and _needs_code_page(Path(data))):
        return config
    key = Key("", "purestep.Data" if config.outside_imports() else "Data", "encoding")
    binding = Binding(key, "cp1252", str(gin_syntax.CONFIG_ROOT / "gin"), 0)
    return Config(config.imports, [binding, *config.bindings])


def _needs_code_page(data: Path) -> bool:
    """Returns whether some of the data's text files aren't Unicode, and the others are plain ASCII."""
    suffixes: tuple[str, ...] = (".csv", ".tsv", ".txt", ".token", ".caption", ".json", ".jsonl")
    suffixes += tuple(f"{suffix}.gz" for suffix in suffixes)
    files = files_below(data, suffixes, 3) if archives.is_dir(data) else [str(data)]
    needs_one = False
    for file in (Path(file) for file in files if file.lower().endswith(suffixes)):
        try:
            if not read_text(file).isascii():
                return False
        except UserError:
            needs_one = True
    return needs_one


def implied_checks(folder: Path, stages: Iterable[str]) -> Fields:
    """Returns `checks.json` for a run without one. Earlier releases differentiated with `torch.func`."""
    return {stage: {"backward": "func"} for stage in stages} if is_outdated(folder) else {}


def _outline_stages(config: Config) -> list[Any]:
    listed = getattr(outline(config), "stages", None)
    return [stage for stage in listed if hasattr(stage, "name")] if isinstance(listed, list) else []


def _migrate_selector(selector: str, config: Config) -> str:
    """A built-in part's name could be qualified by the module in which it was first released."""
    module, _, name = selector.rpartition(".")
    is_users = any(f".{outside}".endswith(f".{module}") for outside in config.outside_imports())
    if module and not is_users and name in gin_registry.built_in_parts(config.imports):
        return f"purestep.{name}"
    return selector


def _drop_idle_clipping(config: Config) -> Config:
    """The first release let clipping follow the optimizer, where it did nothing. Today that doesn't build."""

    def is_clipping(transform: Any) -> bool:
        return isinstance(transform, Reference) and transform.name.endswith(_CLIPPING)

    def is_optimizer(transform: Any) -> bool:
        is_wrapper = isinstance(transform, Reference) and transform.name.endswith(
            ("lookahead", "clip_weights")
        )
        return not (is_clipping(transform) or is_wrapper)

    values, bindings, has_dropped = config.values(), [], False
    for binding in config.bindings:
        is_chain = settings.parameter_name(str(binding.key)) == "chain.transforms"
        transforms = fill_macros(binding.value, values) if is_chain else None
        if isinstance(transforms, list | tuple) and any(map(is_optimizer, transforms)):
            last = max(index for index, transform in enumerate(transforms) if is_optimizer(transform))
            kept = [*transforms[:last], *(x for x in transforms[last:] if not is_clipping(x))]
            if len(kept) < len(transforms):
                binding, has_dropped = binding._replace(value=kept), True
        bindings.append(binding)
    if has_dropped:  # As with a shipped file, the bindings that have lost their use are then no mistake.
        bindings = [binding._replace(file=_SHIPPED) for binding in bindings]
    return Config(config.imports, bindings)


def migrate_provenance(fields: Fields | None, config: Config, folder: Path) -> Fields | None:
    """Migrates `provenance.json`, which held users' texts as they were. The first release wrote none."""
    if not is_outdated(folder):
        return fields
    if fields is None:
        return {"effective": {}, "code": [] if config.outside_imports() else [{}], "files": {}}
    effective = {}
    for name, value in fields["effective"].items():
        part, _, parameter = settings.parameter_name(name).partition(".")
        is_built_in = name[0] != "%" and settings.is_built_in_parameter(part, parameter, config.imports)
        # `_former_defaults` may have bound the metric. It is then compared as a binding.
        # `implied_checks` keeps the former default of `backward`.
        is_former_default = (part, parameter, value) in (
            ("Stage", "metric", "None"),
            ("Stage", "backward", "'func'"),
        )
        if name != _DATA_VERSION and not is_former_default:
            effective[name] = value if is_built_in else hide_text(value)
    return fields | {"effective": effective}


def migrate_details(details: Fields, config: Config, folder: Path) -> Fields:
    """Migrates a file in `details/`, whose score's name held the texts that were bound to a reward."""
    if not is_outdated(folder) or not details.get("score"):
        return details
    score, values = details["score"], config.values()
    for key in settings.find_private_keys(config):
        for text in find_quoted_texts(gin_syntax.render(fill_macros(values[key], values))):
            score = score.replace(text, hide_text(text))
    return details | {"score": score}


def implied_asset(name: str) -> bytes | None:
    """Returns the content of an asset that a release computed with but didn't store, or else None."""
    if name != "fast_paths.json":
        return None
    # There was no probe, and the few families of pretrained models all took every path.
    paths = ("tower_once", "answer_logits", "batching", "key_value_cache", "packing")
    return json.dumps(dict.fromkeys(paths, True) | {"squashing": [1.0, None]}, indent=1).encode()


def migrate_asset_index(index: Fields, folder: Path) -> Fields:
    """Migrates `assets/index.json`. A setting of the run used to choose how a vocabulary's text is cut."""
    if not index or not is_outdated(folder):
        return index
    values = gin_syntax.parse(read_text(folder / "config.gin"), str(folder / "config.gin")).values()
    versions = [x for key, x in values.items() if settings.parameter_name(str(key)) == _DATA_VERSION]
    rules = "unicode" if versions and fill_macros(versions[-1], values) == 2 else "spaces"
    return {
        name: {"text_rules": rules} | entry if entry["is_vocabulary"] else entry
        for name, entry in index.items()
    }


def migrate_export_description(fields: Fields) -> Fields:
    """Migrates `export.json`. Its version used to tell how the weights are laid out."""
    if fields["format_version"] == FORMAT_VERSION:
        return fields
    # The first release listed its weights alone.
    files = fields.get("files") or {"model.safetensors": fields.get("sha256")}
    layout = "state" if fields["format_version"] == 1 else "task"
    return fields | {"files": files, "weights_layout": layout, "code": None, "calls": [], "environment": {}}


def read_unmerged_arrays(state_folder: Path, names: Iterable[str]) -> dict[str, np.ndarray] | None:
    """Reads a checkpoint that was written under a path with square brackets. None for any other.

    Orbax then left out the index of the whole, though that of its only process is complete.
    """
    part = state_folder / "ocdbt.process_0"
    if (state_folder / "manifest.ocdbt").exists() or not (part / "manifest.ocdbt").exists():
        return None
    import tensorstore

    base = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{part}/"}}
    keys = set(tensorstore.KvStore.open(base).result().list().result())
    return {
        name: tensorstore.open({"driver": "zarr", "kvstore": base | {"path": name}}).result().read().result()
        for name in names
        if f"{name}/.zarray".encode() in keys
    }


def find_training_folders(folder: Path, recorded: Iterable[str]) -> list[Path]:
    """Returns the folders whose modules count as trained with, since earlier releases kept no note of those.

    `recorded` are the absolute paths that the run has stored. A stranger's modules arrive at other paths.
    """
    if not is_outdated(folder):
        return []
    return [path for path in map(Path, recorded) if not path.is_relative_to(folder.resolve())]


def reconstruct_history(
    config: Config, trained: list[str], sources: dict[str, dict[str, str]], folder: Path
) -> tuple[list[Any], dict[str, dict[str, dict[str, str]]]]:
    """Returns what `lineage.history` needs for a folder without `trained_on.json`.

    Those are the outlines of the experiment's stages, and the sources of each stage in `trained`.
    """
    stages = _outline_stages(config)
    stages += [SimpleNamespace(name=name) for name in trained if all(name != stage.name for stage in stages)]
    for stage in stages:
        for owner, field, path in _find_relative_paths(stage, folder):
            setattr(owner, field, path)

    on_val = {stage.name for stage in stages if "val" in getattr(stage, "train_on", ())}
    # The sources join those of all stages, so "train" also lists the val images that only some train on.
    apart = {
        name: parts
        for name, parts in sources.items()
        if not (on_val and name.startswith("train/") and f"val/{name.removeprefix('train/')}" in sources)
    }
    return stages, {name: sources if name in on_val else apart for name in trained}


def _find_relative_paths(stage: Any, folder: Path) -> Iterator[tuple[Any, str, str]]:
    """The folder that a relative path counted from wasn't stored. It is usually one that holds the run."""
    for owner, field in walk_fields(stage):
        value = getattr(owner, field)
        if field in ("path", "weights", "start_from") and isinstance(value, str):
            places = (base / Path(value).expanduser() for base in folder.resolve().parents)
            yield owner, field, str(next(filter(Path.exists, places), value))
