"""Draws the chart in docs/performance.md from the table in benchmarks/README.md: `make docs`."""

from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parent.parent
_MODELS = {"resnet": "ResNet-50", "features": "stored features"}


def read_speedups() -> dict[str, dict[str, float]]:
    """Returns for each model and each peer how many times as fast purestep's step is."""
    ratios: dict[str, dict[str, float]] = {model: {} for model in _MODELS}
    first_table = (ROOT / "benchmarks/README.md").read_text().partition("\n## ")[0]
    for line in first_table.splitlines():
        if line.startswith(("| SCST step", "| Cross-entropy step")) and "Stage.compile" not in line:
            work, _, peer, _, ratio = line.strip("| ").split(" | ")
            ratios[work.partition(", ")[2]][peer] = float(ratio.split()[0])
    return ratios


def main() -> None:
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    for offset, (model, ratios) in zip((-0.2, 0.2), read_speedups().items(), strict=True):
        rows = [row + offset for row in range(len(ratios))]
        axes.bar_label(
            axes.barh(rows, list(ratios.values()), 0.38, label=_MODELS[model]), fmt="%.1f", padding=3
        )
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.invert_yaxis()
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    axes.set_xlabel("How many times as fast purestep's step is, on 2 CPU cores")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(ROOT / "docs/images/benchmark.png", dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    main()
