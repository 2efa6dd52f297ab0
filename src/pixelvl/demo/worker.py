"""The one thread that runs the model."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

ResultT = TypeVar("ResultT")


class ModelWorker(ThreadPoolExecutor):
    """Runs the requests of all browser tabs in turn.

    All of torch's work belongs in this thread: a second OpenMP team would slow down every small operation.
    """

    def __init__(self) -> None:
        super().__init__(max_workers=1)

    def call(self, function: Callable[..., ResultT], *args: Any, **kwargs: Any) -> ResultT:
        """Run `function` in the thread and return its result."""
        return self.submit(function, *args, **kwargs).result()
