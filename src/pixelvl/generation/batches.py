"""Answers to many conversations, from our models or from any stock image-text-to-text model."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import islice
from typing import Any

from pixelvl.data.conversations import Conversation, from_messages
from pixelvl.engine.encoder_pool import create_encoder_pool
from pixelvl.engine.engine import Engine
from pixelvl.engine.prompts import EncodedPrompt
from pixelvl.engine.request import Completion, Request
from pixelvl.engine.sampling_params import SamplingParams
from pixelvl.generation.options import create_sampling_params, pop_stop_token_ids
from pixelvl.models.chat.thinking import copy_with_thinking_mode
from pixelvl.models.protocols import Model, Processor
from pixelvl_core.errors import InputError

_DEFAULT_ANSWER_TOKENS = 64
_MAX_DEFAULT_BATCH_SIZE = 32


def answer_batch(
    model: Model, processor: Processor, conversations: Sequence[Conversation], **options: Any
) -> list[str]:
    """Answer conversations together. An image that several of them share is read once.

    Args:
        model: An image-text-to-text model.
        processor: Its processor.
        conversations: Lists of messages, whose images and videos are paths, bytes or PIL images.
        **options: Those of `iter_responses`, such as `max_new_tokens` or `grammar`.

    Returns:
        The answers, in order and without any reasoning.
    """
    return [completion.answer for completion in generate_responses(model, processor, conversations, **options)]


def generate_responses(
    model: Model, processor: Processor, conversations: Sequence[Conversation], **options: Any
) -> list[Completion]:
    """Answer conversations as `answer_batch` does, and keep the reasoning and the tokens too.

    Args:
        model: An image-text-to-text model.
        processor: Its processor.
        conversations: Lists of messages, whose images and videos are paths, bytes or PIL images.
        **options: Those of `iter_responses`.

    Returns:
        The completions, in order.
    """
    options.setdefault("batch_size", min(max(1, len(conversations)), _MAX_DEFAULT_BATCH_SIZE))
    completions = {}
    for index, result in iter_responses(model, processor, conversations, **options):
        if isinstance(result, InputError):
            raise result
        completions[index] = result
    return [completions[index] for index in range(len(conversations))]


def iter_responses(
    model: Model,
    processor: Processor,
    conversations: Iterable[Conversation | tuple[Conversation, dict[str, Any]]],
    *,
    batch_size: int = 8,
    answer_tokens: int = _DEFAULT_ANSWER_TOKENS,
    thinking: bool | None = None,
    num_frames: int | None = None,
    **options: Any,
) -> Iterator[tuple[int, Completion | InputError]]:
    """Answer a stream of conversations. A new one starts as soon as another ends, and images are processed ahead.

    Args:
        model: An image-text-to-text model.
        processor: Its processor.
        conversations: Lists of messages. An item may also be a pair of messages and their own `options`.
        batch_size: The most conversations that run at once.
        answer_tokens: The token limit without `max_new_tokens`. A response with reasoning then gets 4,096 more.
        thinking: Whether the model reasons before it answers. The default is its chat template's.
        num_frames: The most frames of a video.
        **options: Fields of `SamplingParams`, or arguments of `generate`. Each conversation gets `seed` plus its index.

    Yields:
        Each conversation's index with its completion, or with the error that its content caused, as they end.
    """
    processor = copy_with_thinking_mode(processor, thinking)
    stop_token_ids = pop_stop_token_ids(options)
    engine = Engine(model, processor, batch_size=batch_size, stop_token_ids=stop_token_ids, num_frames=num_frames)
    default_params = create_sampling_params(options, answer_tokens)

    def encode_messages(messages: Conversation) -> EncodedPrompt:
        return engine.encode_prompt(from_messages(messages))

    items = enumerate(conversations)
    upcoming = deque[tuple[int, Future[EncodedPrompt], SamplingParams]]()
    indices: dict[Request, int] = {}
    with create_encoder_pool(engine.model.device) as pool:
        while True:
            for index, item in islice(items, batch_size - len(upcoming)):
                messages, overrides = item if isinstance(item, tuple) else (item, None)
                params = create_sampling_params(options | overrides, answer_tokens) if overrides else default_params
                if params.seed is not None:
                    params = replace(params, seed=params.seed + index)
                upcoming.append((index, pool.submit(encode_messages, messages), params))
            # Waiting for each prompt in order makes the batches, and so the rounding, the same in every run.
            if upcoming and engine.unfinished_count < batch_size:
                index, prompt, params = upcoming.popleft()
                try:
                    indices[engine.add_request(prompt.result(), params)] = index
                except InputError as error:
                    yield index, error
            elif engine.unfinished_count:
                for request in engine.step():
                    is_invalid = isinstance(request.error, InputError)
                    yield indices.pop(request), request.error if is_invalid else request.get_completion()  # type: ignore[misc]
            else:
                return
