"""Classification, extraction and detection. A task defines the prompt, the answer's format, and the metrics."""

from pixelvl.tasks.base import Task
from pixelvl.tasks.box_formats import BoxFormat
from pixelvl.tasks.classification import ClassificationTask
from pixelvl.tasks.detection import DetectionTask
from pixelvl.tasks.extraction import ExtractionTask
from pixelvl.tasks.storage import load_box_format, load_task

__all__ = [
    "BoxFormat",
    "ClassificationTask",
    "DetectionTask",
    "ExtractionTask",
    "Task",
    "load_box_format",
    "load_task",
]
