"""The routes, on FastAPI. transformers' own server cannot load our classes."""

import secrets
import time
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, Response, StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from pixelvl.data.conversations import Conversation
from pixelvl.engine.sampling_params import SamplingParams
from pixelvl.serving.messages import convert_messages
from pixelvl.serving.protocol import ChatRequest
from pixelvl.serving.responses import ResponseWriter, format_error
from pixelvl.serving.scheduling import RequestScheduler
from pixelvl_core.errors import InputError

Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def create_app(
    scheduler: RequestScheduler,
    api_key: str | None = None,
    max_new_tokens: int | None = None,
    max_bytes: int = 32 << 20,
    allow_urls: bool = False,
) -> FastAPI:
    """Create the application.

    Args:
        scheduler: Runs the requests.
        api_key: If set, every route but /health requires it.
        max_new_tokens: The limit of a request that names none.
        max_bytes: The size limit of a request's body.
        allow_urls: Whether to fetch images and videos by HTTP URL.

    Returns:
        The application.
    """
    models, creation_time = scheduler.worker.models, int(time.time())

    def require_api_key(credentials: Credentials) -> None:
        if api_key and not (credentials and secrets.compare_digest(credentials.credentials.encode(), api_key.encode())):
            raise HTTPException(401, "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")

    def resolve_model_name(name: str | None) -> str:
        if name is not None and name not in models:
            raise HTTPException(
                404, f"There is no model {name[:100]!r}. This server has {', '.join(map(repr, models))}."
            )
        return name or next(iter(models))

    def record_error(error: Exception) -> tuple[int, dict[str, Any]]:
        status, body = format_error(error)
        scheduler.metrics.errors.labels(status).inc()
        return status, body

    def handle_error(_: Request, error: Exception) -> JSONResponse:
        status, body = record_error(error)
        return JSONResponse(body, status, getattr(error, "headers", None))

    def prepare_request(body: ChatRequest, model_name: str) -> tuple[Conversation, SamplingParams]:
        conversation, task = models[model_name].match_task(convert_messages(body.messages, allow_urls, max_bytes))
        return conversation, body.create_sampling_params(max_new_tokens, task)

    app, router = FastAPI(openapi_url=None), APIRouter(dependencies=[Depends(require_api_key)])
    for error_type in (HTTPException, ValidationError, InputError, Exception):
        app.add_exception_handler(error_type, handle_error)

    @app.get("/health")
    async def get_health() -> Any:
        if not scheduler.worker.is_alive:
            raise HTTPException(503, "The model's thread has ended. Restart the server.")
        return {"status": "ok"}

    @router.get("/metrics")
    async def get_metrics() -> Response:
        return Response(generate_latest(scheduler.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @router.get("/v1/models")
    async def list_models() -> Any:
        return {"object": "list", "data": [await get_model(name) for name in models]}

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Any:
        return {"id": resolve_model_name(name), "object": "model", "created": creation_time, "owned_by": "pixelvl"}

    @router.post("/v1/chat/completions")
    async def create_completion(request: Request) -> Response:
        scheduler.require_capacity()
        body = ChatRequest.model_validate_json(await _read_body(request, max_bytes))
        model_name = resolve_model_name(body.model)
        conversation, params = await run_in_threadpool(prepare_request, body, model_name)
        updates = scheduler.iter_updates(model_name, body, conversation, params, request.is_disconnected)
        writer = ResponseWriter(model_name, body)
        if not body.stream:
            return JSONResponse(writer.format_completion([update async for update in updates]))
        first_update = await anext(updates)  # so that a bad request gets its status, also in a stream
        events = writer.iter_events(first_update, updates, lambda error: record_error(error)[1])
        return StreamingResponse(events, media_type="text/event-stream")

    app.include_router(router)
    return app


async def _read_body(request: Request, max_bytes: int) -> bytearray:
    """FastAPI would read all of it before checking the key, and Starlette's own limit answers in plain text."""
    if not request.headers.get("content-type", "").startswith("application/json"):  # which a web page cannot forge
        raise HTTPException(415, "Send the request with `Content-Type: application/json`.")
    body, chunks = bytearray(), request.stream()
    while max(len(body), int(request.headers.get("content-length", 0))) <= max_bytes:
        if (chunk := await anext(chunks, None)) is None:
            return body
        body += chunk
    message = f"The request has over {max_bytes:,} bytes. Send smaller images, or raise --max-request-mb."
    raise HTTPException(413, message)
