"""Trains runs of `fit` whose steps must tell the other processes more than a gradient. For torchrun."""

import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch

import purestep as ps
from purestep.runtime.process_group import join_processes
from tests.core import test_faithful, test_splitting
from tests.fitting import points, test_programs


def main(folder):
    def fit(name, model, loss_fn, rows, **options):
        options |= {"workdir": folder / name, "steps": 6, "shards": 4, "threads": 1, "seed": 0}
        ps.fit(model, loss_fn, ps.adam(0.05, weight_decay=0.1), rows, **{"batch_size": 7} | options)

    def stop(state, metrics, run):
        run.log({"mine": metrics["loss"]})
        if state.step == 5:
            run.stop()

    def loss_fn(model, batch):
        return test_splitting.loss_added_in_place(model[0], batch) + test_splitting.squares(model[1], batch)

    rows, network = test_splitting.ROWS, test_splitting.network
    fit("whole batch", network(), test_splitting.over_the_whole_batch, rows)
    model = torch.nn.ModuleList([network(), test_splitting.Tracking(["seen", "peak"])])
    fit(
        "counts",
        model,
        loss_fn,
        rows,
        buffer_rules={"*seen": "sum", "*peak": "max"},
        validation=rows,
        eval_batch_size=5,
    )
    options = points.BY_F1 | {"metric_fn": lambda model, batch: points.outputs_fn(model.main, batch)}
    fit("unreached", *test_faithful.with_heads(), test_faithful.ROWS, callback=stop, **options)
    test_programs.fit_gan(folder / "gan", shards=2, threads=1)


if __name__ == "__main__":
    # The processes meet once, for all the runs.
    with (
        join_processes() as group,
        mock.patch("purestep.fitting.fit.join_processes", lambda device: nullcontext(group)),
    ):
        main(Path(sys.argv[1]))
