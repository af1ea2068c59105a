"""Moved."""

from purestep.tasks.common.image_dataset import Dataset as Dataset  # SHIM
from purestep.tasks.common.image_dataset import list_class_names
from purestep.tasks.common.image_examples import Examples as Examples  # SHIM
from purestep.tasks.common.image_task import ImageTask as ImageTask  # SHIM
from purestep.tasks.common.task_splits import TaskSplits
from purestep.tasks.common.task_splits import text_digest as text_digest  # SHIM

Splits = TaskSplits  # SHIM
class_names = list_class_names  # SHIM
