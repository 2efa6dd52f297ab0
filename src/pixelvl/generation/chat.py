"""A conversation that encodes each image once, and reads each token once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pixelvl.data.conversations import Conversation
from pixelvl.engine.engine import Engine
from pixelvl.engine.grammar import Grammar
from pixelvl.engine.prompts import remove_pixels
from pixelvl.engine.request import Completion, Request
from pixelvl.generation.compiling import compiled_step
from pixelvl.generation.options import create_sampling_params, pop_stop_token_ids
from pixelvl.models.chat.response_parser import ResponseStream
from pixelvl.models.chat.thinking import copy_with_thinking_mode
from pixelvl.models.messages import REASONING_FIELD
from pixelvl.models.protocols import Model, Processor
from pixelvl_core.errors import InputError
from pixelvl_core.media.image_loading import ImageSource

_DEFAULT_ANSWER_TOKENS = 256

TextCallback = Callable[[str], object]


class Chat:
    """A conversation with one model.

    Args:
        model: An image-text-to-text model.
        processor: Its processor.
        system: A system message.
        num_frames: The most frames of a video. UVU sees them as images.
        compile: Compile the decoding step, which delays the first answer.
        thinking: Whether the model reasons before it answers. The default is its chat template's.
        **options: Fields of `SamplingParams`, such as `grammar`, or arguments of `generate`.

    Attributes:
        messages: The conversation so far, without its pixels.
        reasoning: The reasoning before the last answer, or an empty string.
        cut_short: Whether the last answer reached `max_new_tokens` or the end of the context.
    """

    def __init__(
        self,
        model: Model,
        processor: Processor,
        *,
        system: str | None = None,
        num_frames: int | None = None,
        compile: bool = False,
        thinking: bool | None = None,
        **options: Any,
    ) -> None:
        self.model, self.processor, self._system = model, copy_with_thinking_mode(processor, thinking), system
        compile_config = options.pop("compile_config", compiled_step(model.device) if compile else None)
        self._engine = Engine(
            model,
            self.processor,
            batch_size=1,
            stop_token_ids=pop_stop_token_ids(options),
            num_frames=num_frames,
            compile_config=compile_config,
        )
        if options.get("num_beams", 1) != 1:
            raise InputError("A conversation streams one answer, so it has no beams. Call the model's `generate`.")
        self._params = create_sampling_params(options, _DEFAULT_ANSWER_TOKENS)
        if compile_config and self._params.generate_options:  # `generate` then runs the model, and compiles it
            static_options = {"cache_implementation": "static", "compile_config": compile_config}
            self._params = replace(self._params, generate_options={**self._params.generate_options, **static_options})
        self.clear()

    def clear(self) -> None:
        """Start a new conversation."""
        self._set_conversation([_create_message("system", self._system)] if self._system else [])
        self.reasoning, self.cut_short = "", False
        self._engine.clear_caches()

    def restore(self, conversation: Conversation) -> None:
        """Replace the conversation.

        Args:
            conversation: Messages without the system message, whose images and videos are paths, bytes or PIL images.
        """
        decoded_messages = self._engine.encoder.reader.decode_media(conversation)
        self.clear()
        self._set_conversation([*self._conversation, *decoded_messages])

    def ask(
        self,
        text: str,
        images: Sequence[ImageSource] = (),
        videos: Sequence[Any] = (),
        on_text: TextCallback | None = None,
        on_reasoning: TextCallback | None = None,
        grammar: Grammar | None = None,
    ) -> str:
        """Add a message and answer it. After an exception, also from a callback, the turn is dropped.

        Args:
            text: The message.
            images: Its images.
            videos: Its videos, as files or lists of frames.
            on_text: Gets each chunk of the answer as it is generated.
            on_reasoning: The same for the reasoning.
            grammar: Restricts this answer, in place of the conversation's grammar.

        Returns:
            The answer.
        """
        if not (isinstance(images, list | tuple) and isinstance(videos, list | tuple)):
            raise InputError("images and videos are lists. Put a single one in brackets.")
        if not (text.strip() or images or videos):
            raise InputError("The message is empty. Give some text, an image or a video.")
        media = [{"type": "image", "image": image} for image in images]
        media += [{"type": "video", "video": video} for video in videos]
        # The pixels are kept, since a file may change or disappear before the next turn.
        question = self._engine.encoder.reader.decode_media([_create_message("user", text, media)])
        conversation = [*self._conversation, *question]
        completion = self._generate_completion(conversation, grammar, on_text, on_reasoning)
        message = _create_message("assistant", completion.answer)
        if completion.reasoning:
            message[REASONING_FIELD] = completion.reasoning
        self._set_conversation([*conversation, message])
        self.reasoning, self.cut_short = completion.reasoning, completion.is_cut_short
        return completion.answer

    def _set_conversation(self, conversation: Conversation) -> None:
        self._conversation, self.messages = conversation, remove_pixels(conversation)

    def _generate_completion(
        self,
        conversation: Conversation,
        grammar: Grammar | None,
        on_text: TextCallback | None,
        on_reasoning: TextCallback | None,
    ) -> Completion:
        stream = ResponseStream()

        def send_chunks(request: Request) -> None:
            if request.error is None:
                chunk = stream.get_chunk(request.parse_response())
                if chunk.reasoning and on_reasoning:
                    on_reasoning(chunk.reasoning)
                if chunk.answer and on_text:
                    on_text(chunk.answer)

        params = replace(self._params, grammar=grammar) if grammar else self._params
        prompt = self._engine.encode_prompt(conversation)
        request = self._engine.add_request(prompt, params, send_chunks if on_text or on_reasoning else None)
        try:
            while self._engine.unfinished_count:
                self._engine.step()
        finally:
            self._engine.abort(request)
        return request.get_completion()


def _create_message(role: str, text: str, media: Sequence[dict[str, Any]] = ()) -> dict[str, Any]:
    return {"role": role, "content": [*media, {"type": "text", "text": text}]}
