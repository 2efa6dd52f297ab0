"""Starts and stops the server, on uvicorn."""

import asyncio
import ipaddress
import socket
import sys
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from typing import Any

import uvicorn
from fastapi import FastAPI
from starlette.middleware.trustedhost import TrustedHostMiddleware

from pixelvl.serving.app import create_app
from pixelvl.serving.scheduling import RequestScheduler
from pixelvl.serving.served_models import load_served_models
from pixelvl.serving.worker import EngineWorker
from pixelvl.utils.names import get_public_name
from pixelvl_core.errors import InputError, require_positive_integers
from pixelvl_core.pretrained.loading import Location

_ERROR_DELIVERY_SECONDS = 5


class DrainingServer(uvicorn.Server):
    """On SIGTERM or Ctrl-C it accepts no more requests. Those unfinished after `drain_seconds` get a JSON error."""

    def __init__(self, app: FastAPI, scheduler: RequestScheduler, drain_seconds: int) -> None:
        timeout_seconds = drain_seconds + _ERROR_DELIVERY_SECONDS
        super().__init__(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=timeout_seconds))
        self._scheduler, self._drain_seconds = scheduler, drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._drain_seconds, self._scheduler.stop_requests)
        await super().shutdown(sockets)


def serve(
    model: Location,
    *,
    adapters: Mapping[str, Location] | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    served_name: str | None = None,
    batch_size: int = 8,
    max_cache_tokens: int | None = None,
    max_backlog: int = 256,
    max_new_tokens: int | None = None,
    max_request_mb: int = 32,
    drain_seconds: int = 20,
    allow_urls: bool = False,
    **loading_options: Any,
) -> None:
    """Serve a model with OpenAI's chat API, until SIGTERM or Ctrl-C.

    Args:
        model: A model or an adapter.
        adapters: Further adapters of `model`, by the names that requests give as their `model`.
        host: The address to listen on. Any but loopback requires `api_key`.
        port: The port, or 0 for a free one.
        api_key: The bearer token that clients must send.
        served_name: The name of `model` in requests. Defaults to its directory's name or its Hub id.
        batch_size: The most sequences that each model runs at once.
        max_cache_tokens: Each model's budget of cached tokens, as in `Engine`.
        max_backlog: The most requests that wait or run. Further ones get status 429.
        max_new_tokens: The limit of a request that names none.
        max_request_mb: The size limit of a request.
        drain_seconds: How long running requests may continue after the signal.
        allow_urls: Whether to fetch images and videos by HTTP URL.
        **loading_options: For `load_for_inference`.
    """
    engine_options = {"batch_size": batch_size, "max_cache_tokens": max_cache_tokens}
    limits = {"max_backlog": max_backlog, "max_new_tokens": max_new_tokens, "max_request_mb": max_request_mb}
    require_positive_integers(**engine_options, **limits, drain_seconds=drain_seconds)
    name = served_name or get_public_name(model)
    with _open_listener(host, port, has_api_key=bool(api_key)) as listener:  # before the model loads
        worker = EngineWorker(
            partial(load_served_models, model, name, adapters or {}, loading_options, **engine_options)
        )
        with closing(RequestScheduler(worker, max_backlog)) as scheduler:
            app = create_app(scheduler, api_key, max_new_tokens, max_request_mb << 20, allow_urls)
            if not api_key:  # or a web page could reach it under a name of its own
                app.add_middleware(TrustedHostMiddleware, allowed_hosts=[host, "localhost", "127.0.0.1", "[::1]"])
            sys.stderr.write(f"Serving {name!r} at http://{host}:{listener.getsockname()[1]}/v1. Ctrl-C stops it.\n")
            sys.stderr.flush()
            DrainingServer(app, scheduler, drain_seconds).run([listener])


def _open_listener(host: str, port: int, has_api_key: bool) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (has_api_key or ipaddress.ip_address(address[0]).is_loopback):
            raise InputError(f"On {host} other machines can reach the model. Set PIXELVL_API_KEY, or add --api-key.")
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}, port {port} ({error}). Choose another --port or --host.") from error
    # Accepted connections inherit it. asyncio sets it only on sockets that it created, and a reply would wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
