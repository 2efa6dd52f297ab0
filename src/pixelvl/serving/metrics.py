"""The server's Prometheus metrics."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_LATENCY_BUCKETS_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)


class ServerMetrics:
    """One registry for each application, so that several can live in one process."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        options: dict[str, Any] = {"labelnames": ["model"], "namespace": "pixelvl", "registry": registry}
        self.prompt_tokens = Counter("prompt_tokens", "Tokens of the answered prompts.", **options)
        self.generated_tokens = Counter("generated_tokens", "Tokens of the responses.", **options)
        self.running = Gauge("running_sequences", "Sequences that occupy a slot.", **options)
        latency_options: dict[str, Any] = options | {"buckets": _LATENCY_BUCKETS_SECONDS}
        self.first_token_seconds = Histogram("first_token_seconds", "Time to the first token.", **latency_options)
        self.request_seconds = Histogram("request_seconds", "Time to the last token.", **latency_options)
        self.backlog = Gauge("pixelvl_backlog", "Requests that are waiting or running.", registry=registry)
        self.errors = Counter("pixelvl_errors", "Requests that got an error.", ["status"], registry=registry)
