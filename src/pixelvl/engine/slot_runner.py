"""Runs requests in the slots of one cache, one batched forward pass a step."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import cast

import torch
from torch import Tensor
from transformers import CompileConfig

from pixelvl.engine.kv_cache import SlotCache
from pixelvl.engine.prefill import STEP_TOKEN_BUDGET, Prefiller
from pixelvl.engine.prefix_cache import CachedSequence
from pixelvl.engine.request import Request
from pixelvl.engine.sampler import sample_next_tokens
from pixelvl.engine.slot_mask import SlotMask, TokenRun
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl_core.tensor_transfer import to_device

_CAPACITY_STEP = 256  # in tokens
_MIN_COMPILED_CAPACITY = 512


class SlotRunner:
    """Prefills requests into free slots, and decodes all running ones together.

    Args:
        model: The model.
        max_slots: The most requests that run at once.
        prefix_cache_tokens: The size of the prefix cache.
        compile_config: If set, steps with one token for each request are compiled with these settings.

    Attributes:
        running: The request in each occupied slot.
    """

    def __init__(
        self, model: VisionLanguageModel, max_slots: int, prefix_cache_tokens: int, compile_config: CompileConfig | None
    ) -> None:
        self._model, self._max_slots = model, max_slots
        self.prefiller = Prefiller(model, prefix_cache_tokens)
        self.running: list[Request] = []
        self._cache = SlotCache()
        self._compiled_forward = compile_config and torch.compile(model.model.__call__, **compile_config.to_dict())

    def start_requests(self, requests: Sequence[Request]) -> None:
        """Read the requests' prompts into slots. Those whose whole prompt was read get their first token."""
        results = self.prefiller.read_prompts(requests)
        self._reserve_cache([*self.running, *requests])
        for index, (request, result) in enumerate(zip(requests, results, strict=True)):
            self._cache.load_state(len(self.running) + index, result.state, result.length)
            request.cached_length = result.length
        self.running += requests
        pairs = zip(requests, results, strict=True)
        if logits_by_request := {request: result.logits for request, result in pairs if result.logits is not None}:
            sample_next_tokens(list(logits_by_request), torch.stack(list(logits_by_request.values())))

    def decode_step(self) -> None:
        """Read the unread tokens of every running request, and give a new token to each that has none left."""
        self._reserve_cache(self.running)
        token_counts = self._count_step_tokens()
        logits = self._run_model(token_counts)
        for request, token_count in zip(self.running, token_counts, strict=True):
            request.cached_length += token_count
        slots = [slot for slot, request in enumerate(self.running) if request.cached_length == len(request.token_ids)]
        if slots:
            ready_logits = logits if len(slots) == len(logits) else logits[slots]
            sample_next_tokens([self.running[slot] for slot in slots], ready_logits)

    def release_finished(self) -> list[Request]:
        """Free the slots of the requests that have ended, and return those requests."""
        finished = []
        for slot in reversed(range(len(self.running))):
            request = self.running[slot]
            if not request.is_finished:
                continue
            if self.prefiller.reuses_prefixes and request.finish_reason in ("stop", "length"):
                with suppress(RuntimeError):  # out of memory. The copy would only have saved time.
                    self._cache_sequence(slot, request)
            last_request = self.running.pop()
            if last_request is not request:
                self._cache.move_slot(len(self.running), slot)
                self.running[slot] = last_request
            finished.append(request)
        if finished and not (self.running or self._compiled_forward):
            self._cache = SlotCache()
        return finished

    def _cache_sequence(self, slot: int, request: Request) -> None:
        prompt, length = request.prompt, request.cached_length
        state = self._cache.copy_state(slot, length)
        sequence = CachedSequence(request.token_ids[:length], prompt.media_keys, prompt.media_length, state)
        self.prefiller.prefix_cache.add_sequence(sequence)

    def _reserve_cache(self, requests: Sequence[Request]) -> None:
        """If the buffers are too small, reallocate both dimensions for these requests, so that memory follows use."""
        length = max(len(request.token_ids) for request in requests)
        if len(requests) <= self._cache.slot_capacity and length <= self._cache.token_capacity:
            return
        if self._compiled_forward:  # each size compiles again
            token_capacity = max(_MIN_COMPILED_CAPACITY, _round_up_to_power_of_two(length))
        else:
            token_capacity = math.ceil(length / _CAPACITY_STEP) * _CAPACITY_STEP
        self._cache.resize(min(self._max_slots, _round_up_to_power_of_two(len(requests))), token_capacity)

    def _count_step_tokens(self) -> list[int]:
        """Every request reads one token. Further unread ones share a budget, unless the model is recurrent."""
        budget = STEP_TOKEN_BUDGET if self._model.family.cache_layout == "key_value" else 0
        token_counts = []
        for request in self.running:
            extra_count = min(budget, len(request.token_ids) - request.cached_length - 1)
            budget -= extra_count
            token_counts.append(1 + extra_count)
        return token_counts

    def _run_model(self, token_counts: list[int]) -> Tensor:
        """Return the [slots, vocabulary] logits after each request's tokens of this step."""
        requests, slot_count = self.running, len(self.running)
        lengths = [request.cached_length + count for request, count in zip(requests, token_counts, strict=True)]
        slots, indices, runs = list(range(slot_count)), [length - 1 for length in lengths], []
        for slot, (request, count) in enumerate(zip(requests, token_counts, strict=True)):
            if count > 1:
                runs.append(TokenRun(slot, len(slots), len(slots) + count - 1, lengths[slot] - 1))
                slots += [slot] * (count - 1)
                indices += range(request.cached_length, lengths[slot] - 1)
        token_ids = [requests[slot].token_ids[index] for slot, index in zip(slots, indices, strict=True)]
        shape = (1, -1) if runs else (-1, 1)
        position_offsets = torch.cat([_get_position_offset(request) for request in requests], -1)
        position_ids = (position_offsets[..., slots] + torch.tensor(indices)).unflatten(-1, shape)

        device = self._model.device
        token_tensor, slot_tensor, index_tensor = to_device(torch.tensor([token_ids, slots, indices]), device)
        forward = None if runs else self._compiled_forward
        key_length = self._cache.token_capacity if forward else max(lengths)
        self._cache.begin_step(slot_tensor, index_tensor, slot_count, key_length)
        if forward and device.type == "cuda":  # or CUDA graphs would copy them at every step
            for buffer in self._cache.get_buffers():
                torch._dynamo.mark_static_address(buffer)
        inputs = {
            "input_ids": token_tensor.view(shape),
            "position_ids": to_device(position_ids, device),
            "attention_mask": SlotMask(
                index_tensor, slot_count, key_length, runs, min(lengths) == key_length and not forward
            ),
            "logits_to_keep": torch.arange(slot_count, device=device) if runs else 1,
        }
        return self._model.continue_sequences(inputs, self._cache, forward).flatten(0, 1)


def _get_position_offset(request: Request) -> Tensor:
    """Return position minus index for the text after the prompt's media, as [..., 1]. It is 0 except under M-RoPE."""
    position_ids = cast(Tensor, request.prompt.position_ids)
    return position_ids[..., 0, -1:] - (position_ids.shape[-1] - 1)


def _round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()
