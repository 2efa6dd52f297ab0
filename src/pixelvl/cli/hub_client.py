"""An HTTP client for the Hub that fails fast when the Hub is unreachable."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import httpx2
from huggingface_hub import constants, get_session, set_client_factory
from huggingface_hub.errors import OfflineModeIsEnabled


@dataclass
class _HubStatus:
    is_reachable: bool | None = None  # None until the first request to the Hub ends


class _FailFastClient(httpx2.Client):
    """Raises `OfflineModeIsEnabled` for every request to the Hub if the first one could not connect.

    `huggingface_hub` then reads its cache at once. After any other error, it retries each missing file for 20 seconds.
    """

    def __init__(self, status: _HubStatus, **options: Any) -> None:
        super().__init__(**options)
        self.status = status

    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        if self.status.is_reachable or not str(request.url).startswith(constants.ENDPOINT):
            return super().send(request, **options)
        if self.status.is_reachable is None:
            try:
                response = super().send(request, **options)
            except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError):
                self.status.is_reachable = False
                print("The Hub cannot be reached, so only cached files will load.", file=sys.stderr)
            else:
                self.status.is_reachable = True
                return response
        raise OfflineModeIsEnabled(f"Cannot connect to {constants.ENDPOINT}. Check the network.")


@contextmanager
def use_cache_if_hub_unreachable() -> Iterator[None]:
    """Install `_FailFastClient` as the Hub's client within the block."""
    client = get_session()
    options: dict[str, Any] = {
        "event_hooks": client.event_hooks,
        "follow_redirects": client.follow_redirects,
        "timeout": client.timeout,
    }
    set_client_factory(partial(_FailFastClient, _HubStatus(), **options))
    try:
        yield
    finally:
        set_client_factory(partial(httpx2.Client, **options))
