"""The one thread that runs the models."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from pixelvl.serving.served_models import ServedModel

ModelLoader = Callable[[], dict[str, ServedModel]]


class EngineWorker:
    """Steps each model's engine in turn while it has requests.

    Args:
        load_models: Returns the models by name. It runs in the thread too, since a second OpenMP team would slow a CPU.

    Attributes:
        models: The models by name. The first is the default.
    """

    def __init__(self, load_models: ModelLoader) -> None:
        self._has_work, self._is_closing = threading.Event(), False
        loaded = Future[dict[str, ServedModel]]()
        self._thread = threading.Thread(target=self._run_engines, args=(load_models, loaded), daemon=True)
        self._thread.start()
        self.models = loaded.result()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def notify(self) -> None:
        """Wake the thread after a request was added to an engine."""
        self._has_work.set()

    def close(self) -> None:
        """Stop the thread after its current step."""
        self._is_closing = True
        self.notify()
        self._thread.join()

    def _run_engines(self, load_models: ModelLoader, loaded: Future[dict[str, ServedModel]]) -> None:
        try:
            models = load_models()
        except BaseException as error:
            return loaded.set_exception(error)
        loaded.set_result(models)
        while not self._is_closing:
            self._has_work.clear()
            busy_engines = [model.engine for model in models.values() if model.engine.unfinished_count]
            for engine in busy_engines:
                engine.step()
            if not (busy_engines or self._is_closing):
                self._has_work.wait()
