"""Passes requests from the event loop to the engines' thread, and their tokens back."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from starlette.exceptions import HTTPException

from pixelvl.data.conversations import Conversation
from pixelvl.engine.constraints import get_byte_tokenizer
from pixelvl.engine.encoder_pool import create_encoder_pool
from pixelvl.engine.prompts import EncodedPrompt
from pixelvl.engine.request import Request, SampledToken
from pixelvl.engine.sampling_params import SamplingParams
from pixelvl.models.chat.response_parser import Response, ResponseStream
from pixelvl.serving.metrics import ServerMetrics
from pixelvl.serving.protocol import ChatRequest
from pixelvl.serving.worker import EngineWorker
from pixelvl_core.errors import InputError

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1  # how often a waiting request checks that its client is connected
_PROMPTS_PER_SLOT = 2  # encoded prompts hold pixels, so only this many exist for each slot


class ChoiceUpdate(NamedTuple):
    """What one of a request's `n` sequences has generated since its last update."""

    choice_index: int
    prompt: EncodedPrompt
    chunk: Response
    tokens: Sequence[SampledToken]
    finish_reason: str | None


@dataclass
class _ChoiceListener:
    """An engine's callback, which runs in its thread. Without `is_streaming` it sends one update, at the end."""

    choice_index: int
    is_streaming: bool
    send: Callable[[ChoiceUpdate | Exception], object]
    stream: ResponseStream
    sent_token_count: int = 0
    first_token_time: float | None = None

    def __call__(self, request: Request) -> None:
        self.first_token_time = self.first_token_time or time.monotonic()
        if request.error is not None:
            self.send(request.error)
        elif self.is_streaming or request.is_finished:
            finish_reason, chunk = request.finish_reason, self.stream.get_chunk(request.parse_response())
            tokens, self.sent_token_count = request.generated[self.sent_token_count :], len(request.generated)
            self.send(ChoiceUpdate(self.choice_index, request.prompt, chunk, tokens, finish_reason))


class RequestScheduler:
    """Runs the requests of one application.

    Args:
        worker: The thread with the models.
        max_backlog: The most requests that wait or run. Further ones get status 429.
    """

    def __init__(self, worker: EngineWorker, max_backlog: int) -> None:
        self.worker, self.metrics, self._max_backlog = worker, ServerMetrics(), max_backlog
        engines = {name: model.engine for name, model in worker.models.items()}
        self._pool = create_encoder_pool(next(iter(engines.values())).model.device)
        self._prompt_permits = {
            name: asyncio.Semaphore(_PROMPTS_PER_SLOT * engine.batch_size) for name, engine in engines.items()
        }
        self._backlog = 0
        self._is_stopped = False
        self.metrics.backlog.set_function(lambda: self._backlog)
        for name, engine in engines.items():
            self.metrics.running.labels(name).set_function(lambda engine=engine: engine.running_count)  # type: ignore[misc]

    def require_capacity(self) -> None:
        """Raise an `HTTPException` with status 429 if the backlog is full."""
        if self._backlog >= self._max_backlog:
            message = f"{self._backlog} requests are waiting or running, which is the limit. Try again later."
            raise HTTPException(429, message, {"Retry-After": "1"})

    def stop_requests(self) -> None:
        """End every unfinished request with status 503."""
        self._is_stopped = True

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self.worker.close()

    async def iter_updates(
        self,
        model_name: str,
        body: ChatRequest,
        conversation: Conversation,
        params: SamplingParams,
        is_disconnected: Callable[[], Awaitable[bool]],
    ) -> AsyncGenerator[ChoiceUpdate]:
        """Yield the updates of the request's sequences. They are aborted when the iteration ends."""
        self.require_capacity()
        engine, loop, start_time = self.worker.models[model_name].engine, asyncio.get_running_loop(), time.monotonic()
        events = asyncio.Queue[ChoiceUpdate | Exception]()
        requests: list[Request] = []

        def send_event(event: ChoiceUpdate | Exception) -> None:
            loop.call_soon_threadsafe(events.put_nowait, event)

        def encode_prompt() -> EncodedPrompt:
            prompt = engine.encode_prompt(conversation, body.chat_template_kwargs)
            if params.grammar or params.logprobs:  # its first call would otherwise block the event loop
                get_byte_tokenizer(prompt.parser.tokenizer, tuple(prompt.parser.stop_token_ids))
            return prompt

        listeners = [_ChoiceListener(index, body.stream, send_event, ResponseStream()) for index in range(body.n)]
        first_seed = secrets.randbits(62) if params.seed is None else params.seed
        self._backlog += 1
        try:
            async with self._prompt_permits[model_name]:
                await self._check_request(is_disconnected)
                prompt = await loop.run_in_executor(self._pool, encode_prompt)
                for index, listener in enumerate(listeners):
                    requests.append(engine.add_request(prompt, replace(params, seed=first_seed + index), listener))
                self.worker.notify()
                unfinished_count = body.n
                while unfinished_count:
                    update = await self._wait_for_update(events, is_disconnected)
                    unfinished_count -= update.finish_reason is not None
                    yield update
            self.metrics.prompt_tokens.labels(model_name).inc(len(prompt.token_ids))
            first_token_time = min(listener.first_token_time or start_time for listener in listeners)
            self.metrics.first_token_seconds.labels(model_name).observe(first_token_time - start_time)
            self.metrics.request_seconds.labels(model_name).observe(time.monotonic() - start_time)
        finally:
            self._backlog -= 1
            for request in requests:
                engine.abort(request)
                self.metrics.generated_tokens.labels(model_name).inc(len(request.generated))

    async def _check_request(self, is_disconnected: Callable[[], Awaitable[bool]]) -> None:
        if self._is_stopped or not self.worker.is_alive:
            raise HTTPException(503, "The server stopped before the answer was complete. Send the request again.")
        if await is_disconnected():
            raise HTTPException(499, "The client closed the connection.")

    async def _wait_for_update(
        self, events: asyncio.Queue[ChoiceUpdate | Exception], is_disconnected: Callable[[], Awaitable[bool]]
    ) -> ChoiceUpdate:
        while True:
            await self._check_request(is_disconnected)
            try:
                event = await asyncio.wait_for(events.get(), _POLL_SECONDS)
            except TimeoutError:
                continue
            if isinstance(event, InputError):
                raise event
            if isinstance(event, Exception):
                logger.error("The model failed on a request.", exc_info=event)
                raise HTTPException(500, "The model failed. See the server's log.")
            return event
