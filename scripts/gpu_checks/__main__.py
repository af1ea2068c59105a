"""Runs cases of `check_gpu` in this process: python -m scripts.gpu_checks DEVICE CASE..."""

import sys

from scripts.gpu_checks.cases import run_case

sys.exit(bool(sum(run_case(name, is_rehearsal=sys.argv[1] == "cpu") for name in sys.argv[2:])))
