"""The longer checks and the benchmarks still run, in their short forms. Nothing is timed."""

import subprocess
import sys

import pytest

from benchmarks import gpu
from benchmarks.run import Bench
from benchmarks.workloads import write_data
from tests.support import ROOT

pytestmark = pytest.mark.long


def output(*arguments):
    return subprocess.check_output([sys.executable, *arguments], cwd=ROOT, text=True)


def test_the_benchmarks_run():
    table = output("-m", "benchmarks.run", "--quick")
    assert all(peer in table for peer in ("classic SCST", "Lightning", "torch.save", "1 process", "worker"))


def test_the_gpu_benchmark_runs_on_a_cpu(tmp_path, capsys, monkeypatch):
    comparisons = [*gpu.COMPARISONS["resnet", 256], *gpu.COMPARISONS["resnet", 40]]
    monkeypatch.setattr(gpu, "COMPARISONS", {("features", 8): comparisons})
    write_data(tmp_path / "data", 100, vocabulary=500, side=24)
    assert gpu.print_table(Bench(tmp_path, True, None), "cpu") == 0
    assert capsys.readouterr().out.count("times as fast") == 3
