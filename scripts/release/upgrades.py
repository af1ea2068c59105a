"""The changelog's upgrade steps, as edits that `check_release` makes to a release's programs."""

import shutil
from pathlib import Path
from typing import NamedTuple


class UpgradeStep(NamedTuple):
    """Replaces the text `old` by `new`. CHANGELOG.md must tell users to do so, in words with `phrase`."""

    old: str
    new: str
    phrase: str


_READERS_IMPORTS = "Import from `utils`, `data.formats` and `data.tables`"
_READERS_CALLS = "Write `group_rows`, `plan.read_text`"
UPGRADE_STEPS = (
    UpgradeStep("setup.visits(", "setup.sample_examples(", "Write `setup.sample_examples`"),
    UpgradeStep(
        "\nsgd.learning_rate", "\nsgd.momentum = 0.9\nsgd.learning_rate", "bind `sgd.momentum = 0.9`"
    ),
    UpgradeStep(
        "return ps.make_train_step(model, loss_fn, optimizer), ",
        "return ps.make_train_step(model, loss_fn, optimizer, skip_nonfinite=True), ",
        "Give `skip_nonfinite=True`",
    ),
    UpgradeStep("purestep.base.", "purestep.utils.", _READERS_IMPORTS),
    UpgradeStep("purestep.data.annotations.", "purestep.data.formats.", _READERS_IMPORTS),
    UpgradeStep("purestep.data.reading.", "purestep.data.tables.", _READERS_IMPORTS),
    UpgradeStep("Annotations, grouped, ", "Annotations, group_rows, ", _READERS_CALLS),
    UpgradeStep("return grouped(", "return group_rows(", _READERS_CALLS),
    UpgradeStep("plan.text(", "plan.read_text(", _READERS_CALLS),
)


def upgrade_text(program: str) -> str:
    """Returns the program as it is once its author has followed the changelog."""
    for step in UPGRADE_STEPS:
        program = program.replace(step.old, step.new)
    return program


def upgrade_folder(folder: Path) -> None:
    """Edits the folder's Python and gin files in place."""
    for file in [*folder.glob("*.py"), *folder.glob("*.gin")]:
        file.write_text(upgrade_text(file.read_text()))


def upgrade_gin_files(tree: Path, copy: Path) -> Path:
    """Copies a release's gin files and examples to the new folder `copy`, edits them, and returns it."""
    for name in ("gin", "experiments", "examples"):
        shutil.copytree(tree / name, copy / name)
    for file in copy.rglob("*.gin"):
        file.write_text(upgrade_text(file.read_text()))
    return copy


def find_missing_phrases(changelog: str) -> list[str]:
    """Returns the phrases of the steps that the changelog doesn't give. Its lines may break anywhere."""
    words = " ".join(changelog.split())
    return [step.phrase for step in UPGRADE_STEPS if step.phrase not in words]
