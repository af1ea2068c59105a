"""Says what defines a run, and how two runs differ.

A `Definition` is everything that a run reads. `Definition.read` gives that of a stored run, `define_config`
that of a configuration as it is now, and `compare_definitions` how they differ. Resume, fork, replay,
evaluate, diff, report and sweep all ask that one function.

A resume compares the folder's definition with that of the command, in six parts:

| `Changes`     | What is compared                                       | If it differs, a resume          |
|---------------|--------------------------------------------------------|----------------------------------|
| `settings`    | Each parameter's value, bound or by default, the gin   | is refused. Only a change of the |
|               | constants, and the numbers of shards and threads       | run's length may go on           |
| `files`       | The digest of each file, run or export that a setting  | is refused                       |
|               | names, such as the starting weights                    |                                  |
| `data`        | Each example's digests from `Task.sources` or, if the  | is refused                       |
|               | task has none, those of the files under `--data`       |                                  |
| `code` and    | The digest of each of the user's modules, and the      | computes a recorded step again,  |
| `opaque`      | settings of which only a digest or a name is stored    | and goes on if that is the same  |
| `environment` | The hardware, the libraries' versions, the switches    | goes on if a step differs only   |
|               | for rounding, and purestep's `ARITHMETIC_VERSION`      | by rounding, and records that    |
| `mutable`     | The settings that a class lists in MUTABLE_ON_RESUME,  | goes on                          |
|               | and the path of a named file whose content is the same |                                  |

It doesn't compare the gin files' text, their names or their macros, but only the values that result. Nor
does it compare the paths of the run and of the data, the number of processes, or purestep's own version.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

from purestep.config import gin_registry
from purestep.config.gin_syntax import Config
from purestep.config.references import list_arguments
from purestep.config.setting_values import (
    is_mutable_on_resume,
    list_bound_values,
    list_effective_values,
    parameter_name,
    short_name,
)
from purestep.runtime.environment import list_differences
from purestep.store.named_files import DATA_FILE, digest_data_files, digest_named_files
from purestep.store.provenance import Provenance, list_code_changes, make_provenance
from purestep.store.run_folder import PROVENANCE, RunFolder
from purestep.task import Sources
from purestep.utils.hashing import hash_parts
from purestep.utils.reprs import has_hidden_text

log = logging.getLogger("purestep")

Pairs = dict[str, tuple[str, str]]  # the old and the new value, by the setting's name

_UNSET = "unset"
# The settings that `fit` knows only by a digest. For each: what a change means, and the start of the names
# of the settings that would say more precisely what has changed.
_DIGEST_SETTINGS = {
    "fit.optimizer_signature": ("the optimizer or one of its settings differs", "optimizer/"),
    "fit.learning_rates": (None, "optimizer/"),
    "Stage.schedule": ("the schedule gives other learning rates", "schedule/"),
    "fit.model": (
        "the model's parameters have other names or shapes, or other ones are trained",
        "fit.model/",
    ),
    "fit.sample_weights": ("sample_weights differ", "fit.sample_weights/"),
    "fit.lengths": ("lengths differ", "fit.lengths/"),
}
# The settings whose value is only a function's name.
_FUNCTION_SETTINGS = (
    "fit.loss_fn", "fit.counts", "fit.collate_fn", "fit.metric_fn", "fit.score_fn", "fit.train_step",
)  # fmt: skip


@dataclass(frozen=True)
class Definition:
    """Everything that a run reads: its settings, code, starting weights, environment and data.

    Attributes:
        settings: the value of each parameter that is bound, as text.
        provenance: the defaults, and the digests of the user's code and of the files that settings name.
        environments: a description of each machine that the run has had, oldest first.
        sources: the digests of each example. None leaves the examples out of a comparison.
        folder: the folder of a stored run.
    """

    settings: dict[str, str]
    provenance: Provenance
    environments: list[dict[str, str]]
    sources: Sources | None = None
    folder: Path | None = None

    @staticmethod
    def read(folder: RunFolder, with_sources: bool = True, is_tolerant: bool = False) -> "Definition":
        """Reads a stored run's definition, and imports none of its modules.

        Args:
            folder: the run.
            with_sources: whether to read the digests of the examples too.
            is_tolerant: whether a corrupt provenance counts as unknown. The caller must then judge the code
                by its effect.
        """
        fault = folder.checksums.find_fault(PROVENANCE) if is_tolerant else None
        if fault:
            log.warning(f"{fault}, so the code is judged by its results.")
        provenance = Provenance() if fault else Provenance.read(folder)
        sources = folder.sources() if with_sources else None
        return Definition(folder.settings(), provenance, folder.info().environments, sources, folder.path)

    def with_latest_code(self) -> "Definition":
        """Returns a copy with the last launch's code alone. Earlier edits were checked when they came."""
        return replace(self, provenance=replace(self.provenance, code=self.provenance.code[-1:]))

    def with_data(self, sources: Sources, data: str | None, run: Path) -> "Definition":
        """Returns a copy that covers the data too.

        Args:
            sources: what the tasks' `sources` give. If that is nothing, the files of `data` are digested.
            data: the path from `--data`, if any.
            run: the run's folder.
        """
        provenance = self.provenance
        if not sources and data:
            provenance = replace(provenance, inputs=provenance.inputs | digest_data_files(Path(data), run))
        return replace(self, provenance=provenance, sources=sources)

    def value_of(self, name: str) -> str:
        """Returns the value of the setting `name`, also if it is a default or is bound in another scope."""
        effective = self.provenance.effective
        if name in self.settings:
            return self.settings[name]
        if name in effective:
            return effective[name]
        values = {value for other, value in effective.items() if other.endswith(f"/{name}")}
        return values.pop() if len(values) == 1 else _UNSET

    def digest_splits(self) -> dict[str, str]:
        """Returns a digest of each split's content and order, by the split's name.

        It leaves out the examples' names, so the same data gives the same digests under other names.
        """
        examples_by_split = defaultdict(list)
        for name, parts in (self.sources or {}).items():
            examples_by_split[name.partition("/")[0]].append(parts)
        if examples_by_split:
            return {
                split: hash_parts(json.dumps(parts, sort_keys=True).encode() for parts in examples)
                for split, examples in examples_by_split.items()
            }
        files = sorted(
            digest for name, digest in self.provenance.inputs.items() if name.startswith(DATA_FILE)
        )
        return dict.fromkeys(("train", "val", "test"), " ".join(files)) if files else {}


def define_config(
    built: Config,
    shards: int,
    threads: int,
    environment: dict[str, str],
    with_inputs: bool = False,
    provenance: Provenance | None = None,
) -> Definition:
    """Returns the definition of a configuration as it is now. `Definition.with_data` adds the data.

    Args:
        built: the configuration that `build_experiment` has returned, or the one that describes a `fit`.
        shards: the number of shards in force.
        threads: the number of threads in force.
        environment: the description of the machine and the libraries.
        with_inputs: whether to digest the files that settings name, which reads any that are new.
        provenance: that of a `fit`, whose Python objects no configuration describes.

    Example:
        >>> from purestep.config import gin_syntax
        >>> from purestep.config.build import build_experiment
        >>> def define(*bindings):
        ...     _, built = build_experiment(gin_syntax.read(["experiments/scst.gin"]).with_bindings(bindings))
        ...     return define_config(built, shards=1, threads=1, environment={})
        >>> changes = compare_definitions(define("SEED=1", "WORKERS=0"), define("SEED=2", "WORKERS=4"))
        >>> changes.settings, changes.mutable
        ({'Experiment.seed': ('1', '2')}, {'Experiment.workers': ('0', '4')})
    """
    if provenance is None:
        provenance = make_config_provenance(built, with_inputs)
    return Definition(list_bound_values(built, shards, threads), provenance, [environment])


def make_config_provenance(built: Config, with_inputs: bool = False) -> Provenance:
    """Returns the defaults and the code of a `built` configuration and, `with_inputs`, its named files."""
    effective = list_effective_values(built)
    names = effective.keys() | list_bound_values(built, shards=1, threads=1).keys()
    mutable = sorted(name for name in names if is_mutable_on_resume(name))
    inputs = {}
    if with_inputs:
        inputs = digest_named_files({short_name(key): value for key, value in list_arguments(built).items()})
    return replace(make_provenance(effective, built.imports), mutable=mutable, inputs=inputs)


@dataclass(frozen=True)
class Changes:
    """How one definition differs from another.

    Other `settings`, `files` or `data` make another run. Whether `edits` or another `environment` do, only
    computing a recorded step again can tell.

    Attributes:
        settings: the settings that change the experiment.
        files: a phrase for each changed file that a setting names, such as the starting weights.
        data: a phrase for each changed example or data file, by its name.
        code: a phrase for each of the user's modules that was edited, is new or is gone.
        opaque: the settings of which only a digest or a name is known.
        environment: a phrase for each difference of the machines or the libraries that can change bits.
        mutable: the settings that leave the bits alone.
        is_code_known: whether both definitions have digests of their code.
    """

    settings: Pairs = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    data: dict[str, str] = field(default_factory=dict)
    code: list[str] = field(default_factory=list)
    opaque: Pairs = field(default_factory=dict)
    environment: list[str] = field(default_factory=list)
    mutable: Pairs = field(default_factory=dict)
    is_code_known: bool = True

    @property
    def edits(self) -> list[str]:
        """A phrase for each change that is judged by its effect. None shows a value."""
        return [*self.code, *(f"{name} has changed" for name in self.opaque)]

    @property
    def constants(self) -> list[str]:
        """The names of the gin constants and environment variables that differ, such as "%rates.PEAK"."""
        return [name for name in (*self.settings, *self.opaque) if name.startswith("%")]

    @property
    def is_same_run(self) -> bool:
        """Whether the digests alone show that nothing differs but the environment and `mutable` settings."""
        return self.is_code_known and not (self.settings or self.files or self.data or self.edits)

    def describe_edits(self) -> list[str]:
        """Returns a phrase for each change of a setting, a default, a constant or the user's code."""
        return [*describe_settings(self.settings), *self.edits]


def compare_definitions(then: Definition, now: Definition) -> Changes:
    """Returns how `now` differs from `then`, or from any code or environment that `then` has had."""
    before, after = then.provenance, now.provenance
    settings: Pairs = {}
    opaque: Pairs = {}
    mutable: Pairs = {}
    for name, (old, new) in _find_changed_values(then, now).items():
        if _leaves_bits_alone(name, before, after):
            mutable[name] = old, new
        elif has_hidden_text(old) or has_hidden_text(new) or _is_name_alone(name, old, new):
            opaque[name] = old, new
        else:
            settings[name] = old, new

    files = []
    data = {}
    for name in sorted(before.inputs.keys() & after.inputs.keys()):
        if before.inputs[name] == after.inputs[name] or name in settings:
            continue
        if name.startswith(DATA_FILE):
            data[name] = f"{name.removeprefix(DATA_FILE).lstrip('/') or 'the data file'} changed"
        elif _is_private_file(name, now):
            opaque[name] = before.inputs[name], after.inputs[name]
        else:
            files.append(f"what {name} names has changed")
    if then.sources is not None and now.sources is not None:
        data |= _compare_sources(then.sources, now.sources)

    code = []
    for old_code, new_code in product(before.code, after.code):
        code += list_code_changes(old_code, new_code, then.folder)
    environment = []
    for old_environment, new_environment in product(then.environments, now.environments):
        environment += list_differences(old_environment, new_environment)
    return Changes(
        settings=settings,
        files=files,
        data=data,
        code=list(dict.fromkeys(code)),
        opaque=opaque,
        environment=list(dict.fromkeys(environment)),
        mutable=mutable,
        is_code_known=bool(before.code and after.code),
    )


def _find_changed_values(then: Definition, now: Definition) -> Pairs:
    """Returns the settings whose values differ.

    To bind a parameter to the value that it had by default is no change, and a new default is one.
    """
    before, after = then.provenance.effective, now.provenance.effective
    common = before.keys() & after.keys()
    effective = {name: (before[name], after[name]) for name in sorted(common) if before[name] != after[name]}
    unchanged_parameters = set(map(parameter_name, common)) - set(map(parameter_name, effective))

    bound = {}
    for name in sorted(then.settings | now.settings):
        old = then.settings.get(name, _UNSET)
        new = now.settings.get(name, _UNSET)
        restates_default = _UNSET in (old, new) and parameter_name(name) in unchanged_parameters
        if old != new and not restates_default:
            bound[name] = old, new
    # A changed binding also changes the effective value, and is listed once, under the name that was written.
    bound_parameters = set(map(parameter_name, bound))
    return bound | {
        name: pair for name, pair in effective.items() if parameter_name(name) not in bound_parameters
    }


def _leaves_bits_alone(setting: str, before: Provenance, after: Provenance) -> bool:
    """Returns whether the setting may change on resume, or names a file that has only been moved."""
    if setting in before.mutable or setting in after.mutable:
        return True
    if setting in before.inputs and before.inputs[setting] == after.inputs.get(setting):
        return True
    # The catalogue takes a while to import, so it is asked only if a run's own list doesn't tell.
    imports = [] if before.mutable and after.mutable else [gin_registry.CATALOGUE]
    return is_mutable_on_resume(setting, imports)


def _is_name_alone(setting: str, old: str, new: str) -> bool:
    """Returns whether only a function's or a class's name differs, which says nothing of what it does."""
    if setting == "fit.model":  # The class's name is followed by a digest of the parameters' shapes.
        return old.split()[-1] == new.split()[-1]
    return setting in _FUNCTION_SETTINGS


def _is_private_file(setting: str, definition: Definition) -> bool:
    """Returns whether the file is for one of the user's functions, which may keep a key there."""
    parameter = parameter_name(setting)
    is_function = not parameter[0].isupper()
    values = [value for name, value in definition.settings.items() if parameter_name(name) == parameter]
    return is_function or any(map(has_hidden_text, values))


def _compare_sources(stored: Sources, current: Sources) -> dict[str, str]:
    """Returns a phrase for each example that differs, by the example's name."""
    changes = {}
    for name, parts in stored.items():
        if name not in current:
            changes[name] = f"{name} is gone"
        elif current[name] != parts:
            all_parts = {**parts, **current[name]}
            edited = (part for part in all_parts if parts.get(part) != current[name].get(part))
            changes[name] = f"the {' and '.join(edited)} of {name} changed"
    return changes | {name: f"{name} is new" for name in current if name not in stored}


def describe_settings(pairs: Mapping[str, tuple[str, str]]) -> list[str]:
    """Returns a phrase for each setting in `pairs` of old and new values, such as "Stage.steps: 8 -> 10"."""
    phrases = []
    for name, (old, new) in pairs.items():
        meaning, prefix = _DIGEST_SETTINGS.get(name, (None, None))
        if "@" in old + new or not prefix:  # In gin, a schedule is a reference.
            phrases.append(f"{name}: {old} -> {new}")
        elif not any(other.startswith(prefix) for other in pairs):
            phrases.append(meaning or f"{name}: {old} -> {new}")
    return phrases


def has_same_examples(stored: Sources, current: Sources) -> bool:
    """Returns whether `stored` and `current` have the same images in the same splits.

    An example without an image must be equal in all its parts.
    """

    def identify(sources: Sources) -> dict[str, object]:
        return {name: parts.get("image") or dict(parts) for name, parts in sources.items()}

    return bool(stored) and identify(stored) == identify(current)
