"""Completions and errors in OpenAI's format."""

import json
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException

from pixelvl.engine.constraints import get_byte_tokenizer
from pixelvl.models.messages import REASONING_FIELD
from pixelvl.serving.protocol import ChatRequest
from pixelvl.serving.scheduling import ChoiceUpdate
from pixelvl_core.errors import InputError

_ERROR_CODES = {401: "invalid_api_key", 404: "not_found", 413: "request_too_large", 429: "rate_limit_exceeded"}
_SPECIAL_TOKEN_MARKER = b"\xff"  # llguidance puts it before the text of a special token


class ResponseWriter:
    """Formats the updates of one request."""

    def __init__(self, model_name: str, body: ChatRequest) -> None:
        self._body = body
        self._header = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model_name}
        self._prompt_tokens = self._completion_tokens = 0

    def format_completion(self, updates: Sequence[ChoiceUpdate]) -> dict[str, Any]:
        """Return the body of a request without streaming, which has one update for each choice."""
        updates = sorted(updates, key=lambda update: update.choice_index)
        choices = [self._format_choice(update, "message", has_role=True) for update in updates]
        return self._header | {"object": "chat.completion", "choices": choices, "usage": self._format_usage()}

    async def iter_events(
        self,
        first_update: ChoiceUpdate,
        updates: AsyncGenerator[ChoiceUpdate],
        format_error: Callable[[Exception], dict[str, Any]],
    ) -> AsyncIterator[str]:
        """Yield the server-sent events of a streaming request. An error after the first one becomes an event too."""
        started_choices: set[int] = set()

        def format_chunk(update: ChoiceUpdate) -> str:
            choice = self._format_choice(update, "delta", has_role=update.choice_index not in started_choices)
            started_choices.add(update.choice_index)
            return _format_event(self._header | {"object": "chat.completion.chunk", "choices": [choice]})

        try:
            async with aclosing(updates):
                yield format_chunk(first_update)
                async for update in updates:
                    yield format_chunk(update)
            if self._body.stream_options.include_usage:
                usage = {"object": "chat.completion.chunk", "choices": [], "usage": self._format_usage()}
                yield _format_event(self._header | usage)
        except (HTTPException, InputError) as error:
            yield _format_event(format_error(error))
        yield "data: [DONE]\n\n"

    def _format_choice(self, update: ChoiceUpdate, message_key: str, has_role: bool) -> dict[str, Any]:
        self._prompt_tokens = len(update.prompt.token_ids)
        self._completion_tokens += len(update.tokens)
        message = {"role": "assistant"} if has_role else {}
        message["content"] = update.chunk.answer
        if update.chunk.reasoning:
            message[REASONING_FIELD] = update.chunk.reasoning
        return {
            "index": update.choice_index,
            message_key: message,
            "logprobs": {"content": _format_log_probs(update)} if self._body.logprobs else None,
            "finish_reason": update.finish_reason,
        }

    def _format_usage(self) -> dict[str, int]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }


def format_error(error: Exception) -> tuple[int, dict[str, Any]]:
    """Return `(status_code, body)` for `error` in OpenAI's format. The body omits an unexpected error's text."""
    status, message, parameter = 500, "The server failed. See its log.", None
    if isinstance(error, ValidationError):
        detail = max(error.errors(), key=lambda detail: len(detail["loc"]))
        parameter = ".".join(str(name)[:40] for name in detail["loc"] if "[" not in str(name))
        is_unsupported = detail["type"] in ("extra_forbidden", "union_tag_invalid")
        cause = "is not supported by this server" if is_unsupported else f"is invalid: {detail['msg'][:200]}"
        status, message = 400, f"{parameter or 'The body'} {cause}."
    elif isinstance(error, InputError):
        status, message = 400, str(error)
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    error_type = "server_error" if status >= 500 else "invalid_request_error"
    return status, {
        "error": {"message": message, "type": error_type, "param": parameter, "code": _ERROR_CODES.get(status)}
    }


def _format_log_probs(update: ChoiceUpdate) -> list[dict[str, Any]]:
    parser = update.prompt.parser
    byte_tokenizer = get_byte_tokenizer(parser.tokenizer, tuple(parser.stop_token_ids))

    def format_token(token_id: int, log_prob: float) -> dict[str, Any]:
        is_known = token_id < byte_tokenizer.vocab_size  # a model's head may be padded
        token_bytes = byte_tokenizer.decode_bytes([token_id]).removeprefix(_SPECIAL_TOKEN_MARKER) if is_known else b""
        return {"token": token_bytes.decode(errors="replace"), "logprob": log_prob, "bytes": list(token_bytes)}

    return [
        format_token(token.token_id, token.log_prob)
        | {"top_logprobs": [format_token(*alternative) for alternative in token.alternatives]}
        for token in update.tokens
        if token.token_id not in parser.stop_token_ids
    ]


def _format_event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body)}\n\n"
