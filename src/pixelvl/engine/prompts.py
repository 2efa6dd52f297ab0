"""Turns conversations into model inputs. Pixels are decoded and processed once for conversations that share them."""

import os
import threading
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import xxhash
from cachetools import LRUCache
from jinja2 import TemplateError
from PIL import Image
from torch import Tensor

from pixelvl.data.conversations import Conversation, check_conversation_size
from pixelvl.data.row_sizes import RowReader
from pixelvl.engine.media_budget import decode_within_budget
from pixelvl.models.chat.response_parser import ResponseParser, get_stop_token_ids
from pixelvl.models.chat.template_variables import TemplateValue, copy_with_template_variables
from pixelvl.models.chat.thinking import is_thinking
from pixelvl.models.collation import append_tokens, slice_tokens
from pixelvl.models.families.base import Expansions, extend_position_ids
from pixelvl.models.protocols import Inputs, Processor
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl_core.errors import InputError
from pixelvl_core.media.image_loading import load_image

_MEDIA_CACHE_BYTES = 1 << 28
_MAX_MEDIA_ENTRIES = 64
_LOCK_COUNT = 64


@dataclass(frozen=True, eq=False)
class EncodedPrompt:
    """A conversation up to where the next answer starts.

    Attributes:
        inputs: The processor's outputs, as a batch of one.
        token_ids: Their `input_ids`.
        position_ids: [..., 1, length], or None for a model whose `generate` computes them.
        media_keys: One value for each image and video, which is equal for equal content.
        media_length: The number of tokens up to and including the last placeholder.
        suppressed_token_ids: The ids that the response must not contain.
        parser: Decodes the response.
        is_thinking: Whether the prompt lets the model reason.
    """

    inputs: Inputs
    token_ids: list[int]
    position_ids: Tensor | None
    media_keys: tuple[Hashable, ...]
    media_length: int
    suppressed_token_ids: tuple[int, ...]
    parser: ResponseParser
    is_thinking: bool


class _Template(NamedTuple):
    processor: Processor
    parser: ResponseParser
    is_thinking: bool


class _EncodedMedia(NamedTuple):
    """The first prompt that was encoded with some media, and what another text after that media needs."""

    prompt: EncodedPrompt
    expansions: Expansions
    messages: Conversation  # up to the last image or video, without pixels

    def count_bytes(self) -> int:
        """Small entries count for more than their tensors, which bounds the number of entries too."""
        tensor_bytes = sum(value.nbytes for value in self.prompt.inputs.values() if isinstance(value, Tensor))
        return max(tensor_bytes, _MEDIA_CACHE_BYTES // _MAX_MEDIA_ENTRIES)


class PromptEncoder:
    """Encodes conversations for one model. Several threads may use it at once, beside the model's own.

    Args:
        model: The model and its processor.
        stop_token_ids: Defaults to those of the model and its chat template.
        num_frames: The most frames of a video.
        max_decoded_pixels: If set, a conversation's media are scaled down to this total as they are decoded.
    """

    def __init__(
        self,
        model: VisionLanguageModel,
        stop_token_ids: Sequence[int] | None = None,
        num_frames: int | None = None,
        max_decoded_pixels: int | None = None,
    ) -> None:
        self._model, self._max_decoded_pixels = model, max_decoded_pixels
        self._stop_token_ids = stop_token_ids or get_stop_token_ids(model.processor, model.model.generation_config)
        self.reader = RowReader(model.processor, num_frames)
        self._get_template = lru_cache(maxsize=8)(self._create_template)
        self._media = LRUCache[Hashable, _EncodedMedia](_MEDIA_CACHE_BYTES, _EncodedMedia.count_bytes)
        self._media_lock = threading.Lock()
        self._key_locks = [threading.Lock() for _ in range(_LOCK_COUNT)]

    def encode_conversation(
        self, conversation: Conversation, template_variables: Mapping[str, TemplateValue] | None = None
    ) -> EncodedPrompt:
        """Encode a conversation.

        Args:
            conversation: Messages whose images and videos are paths, bytes or PIL images.
            template_variables: Variables for the chat template, such as `enable_thinking`.

        Returns:
            The prompt.
        """
        check_conversation_size(conversation)
        variables = tuple(sorted((template_variables or {}).items()))
        template = self._get_template(variables)
        head, tail = _split_after_media(conversation)
        parts = [part for message in head for part in message["content"] if part["type"] != "text"]
        media_keys = tuple((_identify_media(part[part["type"]]), part.get("fps")) for part in parts)
        if not media_keys:
            return self._encode_pixels(template, conversation, ())[0]

        key = (variables, media_keys, repr(remove_pixels(head)))
        with self._key_locks[hash(key) % _LOCK_COUNT]:  # another thread may be encoding the same media
            with self._media_lock:
                media = self._media.get(key)
            if media and (prompt := self._encode_text(template, media, tail)):
                return prompt
            if self._max_decoded_pixels:
                conversation = decode_within_budget(self.reader, conversation, self._max_decoded_pixels)
                check_conversation_size(conversation)
            else:
                conversation = self.reader.decode_media(conversation)
            prompt, expansions = self._encode_pixels(template, conversation, media_keys)
            if expansions is not None:
                messages = remove_pixels(_split_after_media(conversation)[0])
                with self._media_lock, suppress(ValueError):  # raised for an entry that exceeds the whole cache
                    self._media[key] = _EncodedMedia(prompt, expansions, messages)
            return prompt

    def _create_template(self, variables: tuple[tuple[str, TemplateValue], ...]) -> _Template:
        processor = copy_with_template_variables(self._model.processor, dict(variables))
        return _Template(processor, ResponseParser(processor, self._stop_token_ids), is_thinking(processor))

    def _encode_pixels(
        self, template: _Template, conversation: Conversation, media_keys: tuple[Hashable, ...]
    ) -> tuple[EncodedPrompt, Expansions | None]:
        model = self._model
        try:
            inputs, expansions, _ = model.family.encode_prompt(template.processor, conversation)
        except TemplateError as error:
            raise InputError(f"The chat template refuses these messages: {error}") from error
        token_ids = inputs["input_ids"][0]
        is_placeholder = torch.isin(token_ids, torch.tensor(model.family.get_placeholder_ids(template.processor)))
        prompt = EncodedPrompt(
            inputs=inputs,
            token_ids=token_ids.tolist(),
            position_ids=model.compute_position_ids(inputs) if model.family.cache_layout else None,
            media_keys=media_keys,
            media_length=max(is_placeholder.nonzero()[:, 0].tolist(), default=-1) + 1,
            suppressed_token_ids=tuple(model.get_suppressed_token_ids(inputs)),
            parser=template.parser,
            is_thinking=template.is_thinking,
        )
        return prompt, expansions

    def _encode_text(self, template: _Template, media: _EncodedMedia, tail: Conversation) -> EncodedPrompt | None:
        """Return `media` followed by `tail`, or None if the template renders the media's turns differently then."""
        *earlier_messages, media_message = media.messages
        joined_message = media_message | {"content": media_message["content"] + tail[0]["content"]}
        conversation = [*earlier_messages, joined_message, *tail[1:]]
        try:
            token_ids = self._model.family.tokenize_prompt(template.processor, conversation, media.expansions)
        except TemplateError:  # which `_encode_pixels` reports
            return None
        first_prompt, media_length = media.prompt, media.prompt.media_length
        if token_ids[:media_length] != first_prompt.token_ids[:media_length]:
            return None
        position_ids = first_prompt.position_ids
        return replace(
            first_prompt,
            inputs=append_tokens(slice_tokens(first_prompt.inputs, slice(media_length)), token_ids[media_length:]),
            token_ids=token_ids,
            position_ids=None if position_ids is None else extend_position_ids(position_ids, len(token_ids)),
        )


def remove_pixels(conversation: Conversation) -> Conversation:
    """Return the messages with each image and video part reduced to its type."""

    def reduce_part(part: dict[str, Any]) -> dict[str, Any]:
        return part if part["type"] == "text" else {"type": part["type"]}

    return [message | {"content": [reduce_part(part) for part in message["content"]]} for message in conversation]


def _split_after_media(conversation: Conversation) -> tuple[Conversation, Conversation]:
    """Split the conversation after its last image or video. Both halves have a part of that message."""
    for turn, message in reversed(list(enumerate(conversation))):
        for index, part in reversed(list(enumerate(message["content"]))):
            if part["type"] != "text":
                head = [*conversation[:turn], message | {"content": message["content"][: index + 1]}]
                return head, [message | {"content": message["content"][index + 1 :]}, *conversation[turn + 1 :]]
    return [], conversation


def _identify_media(source: Any) -> Hashable:
    """Return a value that is equal for equal images or videos. A file is identified by its path, size and mtime."""
    if isinstance(source, list | tuple):
        return tuple(_identify_media(frame) for frame in source)
    if isinstance(source, bytes):
        return xxhash.xxh3_128_digest(source)
    if isinstance(source, str | os.PathLike):
        try:
            status = os.stat(source)
        except (OSError, ValueError):  # a URL, or a missing file, which decoding reports
            return xxhash.xxh3_128_digest(os.fsencode(source))
        return os.path.abspath(source), status.st_size, status.st_mtime_ns
    seconds = source.info.get("seconds") if isinstance(source, Image.Image) else None
    image = load_image(source)
    return image.size, xxhash.xxh3_128_digest(image.tobytes()), seconds
