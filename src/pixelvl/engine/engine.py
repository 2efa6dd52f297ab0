"""The scheduler: it admits waiting requests at each step, within a budget of cached tokens."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence

import torch
from transformers import CompileConfig

from pixelvl.data.conversations import Conversation
from pixelvl.engine.prefill import STEP_TOKEN_BUDGET
from pixelvl.engine.prompts import EncodedPrompt, PromptEncoder
from pixelvl.engine.request import Request
from pixelvl.engine.sampling_params import SamplingParams
from pixelvl.engine.slot_runner import SlotRunner
from pixelvl.engine.static_runner import run_static_batch
from pixelvl.loading import get_context_length
from pixelvl.models.chat.template_variables import TemplateValue
from pixelvl.models.protocols import Model, Processor
from pixelvl.models.tower_cache import TowerCache
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl_core.errors import InputError, require_positive_integers
from pixelvl_core.modeling.generation import check_context_length

_CACHE_TOKENS_PER_SLOT = 8192
_PREFIX_CACHE_FRACTION = 0.25
_TOWER_CACHE_BYTES = 1 << 29


class Engine:
    """Answers requests in one running batch. In float32, each gets the tokens that it would get alone.

    One thread calls `step`, and any thread may add and abort requests.

    Args:
        model: An image-text-to-text model in evaluation mode, or a `PeftModel` around one.
        processor: Its processor.
        batch_size: The most requests that run at once.
        max_cache_tokens: The limit on running requests times the longest prompt and response among them. A longer
            request runs alone. It defaults to 8,192 times `batch_size`, and cached prefixes take a quarter more.
        stop_token_ids: Defaults to those of the model and its chat template.
        num_frames: The most frames of a video.
        max_decoded_pixels: If set, a conversation's media are scaled down to this total as they are decoded.
        compile_config: If set, the decoding step is compiled with these settings.
    """

    def __init__(
        self,
        model: Model,
        processor: Processor,
        *,
        batch_size: int = 8,
        max_cache_tokens: int | None = None,
        stop_token_ids: Sequence[int] | None = None,
        num_frames: int | None = None,
        max_decoded_pixels: int | None = None,
        compile_config: CompileConfig | None = None,
    ) -> None:
        require_positive_integers(batch_size=batch_size, max_cache_tokens=max_cache_tokens)
        self.model, self.batch_size = VisionLanguageModel(model, processor), batch_size
        self.encoder = PromptEncoder(self.model, stop_token_ids, num_frames, max_decoded_pixels)
        self._max_cache_tokens = max_cache_tokens or batch_size * _CACHE_TOKENS_PER_SLOT
        self._has_slots = self.model.enable_slot_attention()
        if compile_config and not (self._has_slots and self.model.family.cache_layout == "key_value"):
            raise InputError(
                f"The decoding step of this {model.config.model_type} model cannot be compiled. Drop compile."
            )
        prefix_cache_tokens = int(self._max_cache_tokens * _PREFIX_CACHE_FRACTION)
        self._slots = SlotRunner(self.model, batch_size, prefix_cache_tokens, compile_config)
        self._tower_cache = TowerCache(_TOWER_CACHE_BYTES, evicts=True)
        self._waiting = deque[Request]()

    @property
    def running_count(self) -> int:
        return len(self._slots.running)

    @property
    def unfinished_count(self) -> int:
        """The number of requests that `step` has not returned yet."""
        return len(self._waiting) + self.running_count

    def encode_prompt(
        self, conversation: Conversation, template_variables: Mapping[str, TemplateValue] | None = None
    ) -> EncodedPrompt:
        """Decode and process a conversation's media, and tokenize its text. It does not run the model.

        Args:
            conversation: Messages whose images and videos are paths, bytes or PIL images.
            template_variables: Variables for the chat template, such as `enable_thinking`.

        Returns:
            A prompt for any number of requests.

        Raises:
            InputError: If a file cannot be read, or the prompt fills the model's context.
        """
        prompt = self.encoder.encode_conversation(conversation, template_variables)
        if len(prompt.token_ids) >= get_context_length(self.model.config):
            check_context_length(len(prompt.token_ids), self.model.config)
        return prompt

    def add_request(
        self, prompt: EncodedPrompt, params: SamplingParams, on_update: Callable[[Request], object] | None = None
    ) -> Request:
        """Queue a request. Requests with one prompt share its prefill.

        Args:
            prompt: From `encode_prompt`.
            params: How the tokens are chosen.
            on_update: Called during `step` when the request has new tokens, or has ended other than by `abort`.

        Returns:
            The request, whose `get_completion` gives the result once it has ended.
        """
        vocabulary_size = self.model.config.get_text_config().vocab_size
        if invalid_ids := [token_id for token_id in params.logit_bias if not 0 <= token_id < vocabulary_size]:
            raise InputError(f"logit_bias has the token id {invalid_ids[0]}. Use ids from 0 to {vocabulary_size - 1}.")
        request = Request(prompt, params, get_context_length(self.model.config) - len(prompt.token_ids), on_update)
        self._waiting.append(request)
        return request

    def abort(self, request: Request) -> None:
        """End a request. The next step frees its slot."""
        request.finish("abort")

    def clear_caches(self) -> None:
        """Drop the cached features and prefixes. Call it between steps, after the model's weights have changed."""
        self._tower_cache = TowerCache(_TOWER_CACHE_BYTES, evicts=True)
        self._slots.prefiller.prefix_cache.sequences.clear()

    @torch.inference_mode()
    def step(self) -> list[Request]:
        """Admit the waiting requests that fit, and give every running request its next token.

        An exception ends the requests that caused it, and is stored in their `error`.

        Returns:
            The requests that have ended since the last call.
        """
        finished = self._slots.release_finished()
        with self.model.reuse_tower_features(self._tower_cache):
            admitted = self._admit_requests()
            try:
                self._start_with_isolation(admitted)
                finished += [request for request in admitted if request not in self._slots.running]
                finished += self._slots.release_finished()
                self._decode_running()
            except BaseException:  # an interrupted forward pass leaves recurrent states half updated
                for request in (*admitted, *self._slots.running):
                    self.abort(request)
                raise
        return finished + self._slots.release_finished()

    def _uses_slots(self, request: Request) -> bool:
        return self._has_slots and not request.params.generate_options

    def _admit_requests(self) -> list[Request]:
        """Take waiting requests in their order of arrival, so that none starves."""
        admitted: list[Request] = []
        aborted: list[Request] = []
        while self._waiting:
            candidate = self._waiting[0]
            if candidate.is_finished:
                aborted.append(self._waiting.popleft())
            elif self._fits_in_cache([*self._slots.running, *admitted, candidate]) and (
                not admitted or self._can_start_together(admitted, candidate)
            ):
                admitted.append(self._waiting.popleft())
            else:
                break
        return admitted + aborted

    def _fits_in_cache(self, requests: list[Request]) -> bool:
        longest = max(len(request.prompt.token_ids) + request.expected_token_limit for request in requests)
        return len(requests) == 1 or len(requests) <= min(self.batch_size, self._max_cache_tokens // longest)

    def _can_start_together(self, admitted: list[Request], candidate: Request) -> bool:
        if candidate.params.generate_options != admitted[0].params.generate_options:
            return False
        requests = [*admitted, candidate]
        padded_length = max(len(request.prompt.token_ids) for request in requests)
        if self._uses_slots(candidate):
            prompt_count = len({request.prompt for request in requests})
            return prompt_count == 1 or prompt_count * padded_length <= STEP_TOKEN_BUDGET
        # `generate` counts the padding against the context.
        return padded_length + max(request.token_limit for request in requests) <= get_context_length(self.model.config)

    def _start_requests(self, requests: Sequence[Request]) -> None:
        for request in requests:
            request.append_tokens(())  # those that its grammar forces at the start
        if not (requests := [request for request in requests if not request.is_finished]):
            return
        if self._uses_slots(requests[0]):
            self._slots.start_requests(requests)
        else:
            run_static_batch(self.model, requests)

    def _start_with_isolation(self, requests: Sequence[Request]) -> None:
        """If the batch fails before its first token, start each request alone, so that only the bad one fails."""
        try:
            self._start_requests(requests)
        except Exception as error:
            for request in requests:
                if len(requests) == 1 or request.has_sampled_token or request in self._slots.running:
                    request.finish("error", error)
                else:
                    self._start_with_isolation([request])

    def _decode_running(self) -> None:
        try:
            if self._slots.running:
                self._slots.decode_step()
        except Exception as error:
            for request in self._slots.running:
                request.finish("error", error)
