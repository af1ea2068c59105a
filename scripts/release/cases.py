"""Lists the releases, and the cases that `check_release` tries for each. It imports no torch."""

from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# These cases aren't among a release's experiments.
OWN_TASK = "own_task"  # a run of a task that lies in the user's own module
FIT = "fit"  # a run that `purestep.fit` started
MANUAL = "manual"  # the programs in the latest release's manual and examples

# Settings that no shrunken experiment has: the experiment, and further bindings.
VARIANTS = {
    "scst_fp16_ema": ("scst", ["Stage.precision='fp16'", "Stage.average=@Ema()"]),
    "virtex_3_shards": ("virtex", ["SHARDS=3", "BATCH_SIZE=6", "Stage.precision='bf16'"]),
    "vlbert_1_shard": ("vlbert", ["SHARDS=1", "Stage.layer_statistics=True"]),
    "dinov2_trained": ("scst_photos", ["Vision.cache_features=False", "Vision.image_size=24"]),
    "spatialsense_with_gains": ("spatial_spatialsense", ["VlBert.visual_gain=1.0"]),
    "idle_adapters": ("clip_lite_coco", ["Stage.adapters=@Adapters()", "Adapters.after=['critics.cross.*']"]),
}
_COMMON_CASES = ("scst_fp16_ema", "virtex_3_shards", "vlbert_1_shard", "dinov2_trained", OWN_TASK)


@dataclass(frozen=True)
class Release:
    """A released commit, and what is special about its cases.

    Attributes:
        arithmetic: its `purestep.ARITHMETIC_VERSION`, or 1 if it has none.
        further_cases: those beside its experiments. A variant is one of `VARIANTS`, or of its shrunken.py.
        known_bugs: the cases that it trained wrongly, each with words from today's refusal to train on.
        not_on_cuda: the cases that it refused on CUDA, or whose bits it didn't repeat there.
    """

    commit: str
    arithmetic: int
    further_cases: tuple[str, ...]
    known_bugs: dict[str, str] = field(default_factory=dict)
    not_on_cuda: tuple[str, ...] = ()


# The latest comes last.
RELEASES = (
    Release(
        "d4ec304",
        arithmetic=1,
        further_cases=(*_COMMON_CASES, "spatialsense_with_gains", "idle_adapters"),
        known_bugs={"spatial_spatialsense": "ignores the images", "idle_adapters": "would never run"},
        not_on_cuda=("wgan", "wgan_images", "dinov2_trained"),
    ),
    Release(
        "ac4c443",
        arithmetic=1,
        further_cases=(*_COMMON_CASES, "scst_bf16", "scst_fp16", "scst_lengths", "vlm_bf16", FIT),
    ),
)
LATEST = RELEASES[-1]


@dataclass(frozen=True)
class Workspace:
    """The folder that holds one release, and all that it has stored."""

    release: Release
    path: Path

    @property
    def tree(self) -> Path:
        """The release's own files."""
        return self.path / "tree"

    def case_folder(self, case: str) -> Path:
        return self.path / "cases" / case

    def record_file(self, case: str) -> Path:
        """Returns the file with the release's account of a case. It is written once the case is whole."""
        return self.case_folder(case) / "record.json"

    def list_runs(self, device: str) -> list[str]:
        """Returns the names of the cases in which the release trains."""
        experiments = sorted(file.stem for file in self.tree.glob("experiments/*.gin"))
        cases = [*experiments, *self.release.further_cases]
        if device == "cuda":
            return [case for case in cases if case not in self.release.not_on_cuda]
        return cases
