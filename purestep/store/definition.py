"""What a run is, and how two runs differ. Every command that takes one for another asks `compare`."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from purestep.config import gin_registry
from purestep.config.settings import is_mutable_on_resume, parameter_name
from purestep.runtime import environment
from purestep.store.provenance import Provenance, changed_code
from purestep.store.run_folder import PROVENANCE, RunFolder
from purestep.tasks.interface import Sources
from purestep.utils.private import has_hidden_text

DATA_FILE = "--data"  # It starts the names of `Provenance.inputs` that are files of the data.
# What `fit` knows only by a digest: what a change means, and the settings that would say more precisely.
_DIGESTS = {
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

Pairs = dict[str, tuple[str, str]]  # the old and the new value, by the setting's name


@dataclass(frozen=True)
class Definition:
    """Everything that a run reads: its settings, code, starting weights, environment and data."""

    settings: dict[str, str]  # those that are bound
    provenance: Provenance
    environments: list[dict[str, str]]
    sources: Sources | None = None  # None leaves the data out of a comparison.
    folder: Path | None = None  # of a stored run

    @staticmethod
    def read(folder: RunFolder, with_sources: bool = True, is_tolerant: bool = False) -> "Definition":
        """Reads a run's definition, and imports none of its modules.

        If it `is_tolerant`, a corrupt provenance counts as unknown. The caller must then judge by effect.
        """
        fault = folder.checksums.fault(PROVENANCE) if is_tolerant else None
        if fault:
            logging.getLogger("purestep").warning(f"{fault}, so the code is judged by its results.")
        provenance = Provenance() if fault else Provenance.read(folder)
        sources = folder.sources() if with_sources else None
        return Definition(folder.settings(), provenance, folder.info().environments, sources, folder.path)

    def as_last_launched(self) -> "Definition":
        """Returns it with the latest code alone. Earlier edits were checked when the run went on."""
        return replace(self, provenance=replace(self.provenance, code=self.provenance.code[-1:]))


@dataclass(frozen=True)
class Changes:
    """How one definition differs from another.

    Other `settings`, `files` or `data` make another run. Whether `edits` or another `environment` do, only
    computing a recorded step again can tell.
    """

    settings: Pairs = field(default_factory=dict)
    files: list[str] = field(default_factory=list)  # a phrase for each, such as the starting weights
    data: dict[str, str] = field(default_factory=dict)  # a phrase for each example or file, by its name
    code: list[str] = field(default_factory=list)
    opaque: Pairs = field(default_factory=dict)  # settings of which only a digest or a name is known
    environment: list[str] = field(default_factory=list)
    mutable: Pairs = field(default_factory=dict)  # settings that leave the bits alone
    is_code_known: bool = True

    @property
    def edits(self) -> list[str]:
        """A phrase for each change that is judged by its effect. It shows no value."""
        return [*self.code, *(f"{name} has changed" for name in self.opaque)]


def compare(then: Definition, now: Definition) -> Changes:
    """Returns how `now` differs from `then`, or from any code or environment that `then` has had."""
    before, after = then.provenance, now.provenance
    settings, opaque, mutable = {}, {}, {}
    for name, (old, new) in _changed_values(then, now).items():
        is_listed = name in before.mutable or name in after.mutable
        # The catalogue takes a while to import, so it is asked only if a run's own list doesn't tell.
        imports = [] if before.mutable and after.mutable else [gin_registry.CATALOGUE]
        is_moved_file = name in before.inputs and before.inputs[name] == after.inputs.get(name)
        if is_listed or is_moved_file or is_mutable_on_resume(name, imports):
            mutable[name] = old, new
        elif has_hidden_text(old) or has_hidden_text(new) or _is_name_alone(name, old, new):
            opaque[name] = old, new
        else:
            settings[name] = old, new

    files, data = [], {}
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
        data |= changed_sources(then.sources, now.sources)

    code = [x for old in before.code for new in after.code for x in changed_code(old, new, then.folder)]
    machine = [
        x for old in then.environments for new in now.environments for x in environment.changes(old, new)
    ]
    return Changes(
        settings, files, data, list(dict.fromkeys(code)), opaque, list(dict.fromkeys(machine)), mutable,
        is_code_known=bool(before.code and after.code),
    )  # fmt: skip


def _is_name_alone(setting: str, old: str, new: str) -> bool:
    """Returns whether only a function's or a class's name differs, which says nothing of what it does."""
    if setting == "fit.model":  # The class's name is followed by a digest of the parameters' shapes.
        return old.split()[-1] == new.split()[-1]
    return setting in (
        "fit.loss_fn",
        "fit.counts",
        "fit.collate_fn",
        "fit.metric_fn",
        "fit.score_fn",
        "fit.train_step",
    )


def _is_private_file(setting: str, definition: Definition) -> bool:
    """Returns whether the file is for one of the user's functions, which may keep a key there."""
    bound = [x for name, x in definition.settings.items() if parameter_name(name) == parameter_name(setting)]
    is_function = not parameter_name(setting)[0].isupper()
    return is_function or any(map(has_hidden_text, bound))


def _changed_values(then: Definition, now: Definition) -> Pairs:
    """To bind a parameter to the value that it had by default is no change, and a new default is one."""
    before, after = then.provenance.effective, now.provenance.effective
    shared = before.keys() & after.keys()
    changed = {name: (before[name], after[name]) for name in sorted(shared) if before[name] != after[name]}
    unchanged = set(map(parameter_name, shared)) - set(map(parameter_name, changed))

    bound = {}
    for name in sorted(then.settings | now.settings):
        old, new = then.settings.get(name, "unset"), now.settings.get(name, "unset")
        if old != new and not ("unset" in (old, new) and parameter_name(name) in unchanged):
            bound[name] = old, new
    named = set(map(parameter_name, bound))
    return bound | {name: pair for name, pair in changed.items() if parameter_name(name) not in named}


def list_pairs(pairs: Mapping[str, tuple[str, str]]) -> list[str]:
    """Returns a phrase for each setting, such as "Stage.steps: 8 -> 10"."""
    phrases = []
    for name, (old, new) in pairs.items():
        meaning, prefix = _DIGESTS.get(name, (None, None))
        if "@" in old + new or not prefix:  # In gin, a schedule is a reference.
            phrases.append(f"{name}: {old} -> {new}")
        elif not any(other.startswith(prefix) for other in pairs):
            phrases.append(meaning or f"{name}: {old} -> {new}")
    return phrases


def changed_sources(stored: Sources, current: Sources) -> dict[str, str]:
    """For each example that differs, a phrase that says how."""
    changes = {}
    for name, parts in stored.items():
        if name not in current:
            changes[name] = f"{name} is gone"
        elif current[name] != parts:
            edited = (
                part for part in {**parts, **current[name]} if parts.get(part) != current[name].get(part)
            )
            changes[name] = f"the {' and '.join(edited)} of {name} changed"
    return changes | {name: f"{name} is new" for name in current if name not in stored}


def has_same_examples(stored: Sources, current: Sources) -> bool:
    """Whether the same images lie in the same splits. Examples without an image must be equal throughout."""

    def identities(sources: Sources) -> dict[str, object]:
        return {name: parts.get("image") or dict(parts) for name, parts in sources.items()}

    return bool(stored) and identities(stored) == identities(current)
