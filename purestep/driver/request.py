"""What a command, or a call of `fit` or `tune`, asks to train."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from purestep.config.gin_syntax import Config
from purestep.stage import Experiment
from purestep.store.provenance import Provenance
from purestep.store.run_folder import RunFolder
from purestep.utils.errors import require


@dataclass(frozen=True)
class BuiltExperiment:
    """An experiment that is made of Python objects, and not of gin files.

    Attributes:
        experiment: the experiment.
        description: bindings that describe it, by which a resume compares it.
        provenance: digests of its code and its files.
        ignores_start: whether the user has said that the run goes on, whatever the model's weights are.
        lengths: the settings that differ from the stored ones only by a length in them.
        function: the name of the function that the user has called, for messages.
    """

    experiment: Experiment
    description: Config
    provenance: Provenance
    ignores_start: bool = False
    lengths: frozenset[str] = frozenset()
    function: str = "fit"


@dataclass(frozen=True)
class Request:
    """The arguments of the training command, or else a `built` experiment and its `workdir`.

    Attributes:
        gin_files: the files that configure the experiment. Without any, a stored run's configuration is used.
        bindings: gin bindings that override those.
        data: the path of the data.
        workdir: the run's folder. By default it is named after the first gin file.
        fork_from: the folder of a run to fork.
        stage: the stage to fork from, by default the last that has trained.
        step: the step to fork from, by default that stage's latest checkpoint.
        trust_code: whether to import modules that the user hasn't trained with or installed.
        built: an experiment in place of the gin files.
        config: what `gin_files` held when a sweep read them. Only a sweep's members have it.

    Example:
        >>> from purestep.driver.request import Request
        >>> Request(gin_files=["experiments/scst.gin"]).folder().path.as_posix()
        'runs/scst'
    """

    gin_files: Sequence[str] = ()
    bindings: Sequence[str] = ()
    data: Path | None = None
    workdir: Path | None = None
    fork_from: Path | None = None
    stage: str | None = None
    step: int | None = None
    trust_code: bool = False
    built: BuiltExperiment | None = None
    config: Config | None = None

    def folder(self) -> RunFolder:
        """Returns the folder of the run, which needn't exist yet."""
        if self.workdir is not None:
            return RunFolder(self.workdir.expanduser())
        require(self.fork_from is None, "A fork needs a folder of its own: give --workdir.")
        require(self.gin_files, "Give --gin_file to start a run, or --workdir to resume one.")
        return RunFolder(Path("runs") / Path(self.gin_files[0]).stem)
