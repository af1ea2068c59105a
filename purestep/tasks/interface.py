"""The names with which a task is written. This is their public import path."""

from purestep.data.order import Order
from purestep.stage import Stage, Weights
from purestep.task import Evaluation, ExportFormat, Query, Record, Sample, Scores, Sources, Task, Training
from purestep.task_setup import Setup

__all__ = [
    "Evaluation", "ExportFormat", "Order", "Query", "Record", "Sample", "Scores", "Setup", "Sources", "Stage",
    "Task", "Training", "Weights",
]  # fmt: skip
