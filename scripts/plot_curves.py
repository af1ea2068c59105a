"""Draws a captioning run's curves for the docs: python scripts/plot_curves.py RUN OUT.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

PANELS = (
    ("Cross-entropy per token", ["xe"], {"loss": "training", "val/loss": "validation"}),
    ("Validation CIDEr", ["xe", "scst"], {"val/cider": None}),
    ("SCST reward of the samples", ["scst"], {"reward": "training"}),
)


def main(run: Path, out: Path) -> None:
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    offsets = {"xe": 0, "scst": max(line["step"] for line in lines if line["stage"] == "xe")}
    figure = Figure(figsize=(11, 3), layout="constrained")
    for axes, (title, stages, curves) in zip(figure.subplots(1, 3), PANELS, strict=True):
        for stage in stages:
            for name, label in curves.items():
                points = [
                    (offsets[stage] + x["step"], x[name]) for x in lines if x["stage"] == stage and name in x
                ]
                axes.plot(*zip(*points, strict=True), ".-", label=label or stage)
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(out, dpi=100)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
