"""Reads the prompts of newly admitted requests, with the model's own forward pass."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from torch import Tensor

from pixelvl.engine.kv_cache import SequenceState, copy_sequence_state, create_dynamic_cache
from pixelvl.engine.prefix_cache import CachedSequence, PrefixCache, PrefixMatch, find_longest_prefix
from pixelvl.engine.request import Request
from pixelvl.models.batches import Batch
from pixelvl.models.collation import append_tokens, collate_inputs, get_pad_token_id, slice_tokens
from pixelvl.models.families.base import extend_position_ids
from pixelvl.models.protocols import Inputs
from pixelvl.models.vision_language_model import VisionLanguageModel

# The tokens that one step reads for new requests, so that a long prompt does not stall the running ones. A prompt's
# media, and any prompt of a recurrent model, are never split and may exceed it.
STEP_TOKEN_BUDGET = 2048


class PrefillResult(NamedTuple):
    """The state of a request's first `length` tokens, and the logits after them if those are all of its tokens."""

    state: SequenceState
    length: int
    logits: Tensor | None = None


class Prefiller:
    """Reads each distinct prefix once: from the prefix cache, from another new request, or in one padded batch."""

    def __init__(self, model: VisionLanguageModel, prefix_cache_tokens: int) -> None:
        self._model = model
        self.prefix_cache = PrefixCache(prefix_cache_tokens)
        self.reuses_prefixes = model.family.cache_layout == "key_value"

    def count_prefill_tokens(self, request: Request) -> int:
        """Return the number of tokens that a prefill reads. Decoding steps read the remaining text."""
        if not self.reuses_prefixes:
            return len(request.token_ids)
        return min(len(request.token_ids), max(request.prompt.media_length + 1, STEP_TOKEN_BUDGET))

    def read_prompts(self, requests: Sequence[Request]) -> list[PrefillResult]:
        """Return one result for each request."""
        results: dict[Request, PrefillResult] = {}
        leaders: dict[CachedSequence, Request] = {}  # those whose prompts are read now. Their states follow below.
        followers: dict[Request, PrefixMatch] = {}
        for request in requests:
            match = self._find_prefix(request, list(leaders))
            if match is None:
                leaders[self._describe_sequence(request, {})] = request
            elif match.sequence.media_keys != request.prompt.media_keys:
                results[request] = self._extend_with_media(request, match)
            else:
                followers[request] = match
        if leaders:
            results |= zip(leaders.values(), self._read_batch(list(leaders.values())), strict=True)
        for sequence, request in leaders.items():
            sequence.state = results[request].state
        for request, (sequence, length) in followers.items():
            is_identical = length == len(request.token_ids)
            results[request] = results[leaders[sequence]] if is_identical else PrefillResult(sequence.state, length)
        if self.reuses_prefixes:
            for sequence in (*leaders, *(match.sequence for match in followers.values())):
                self.prefix_cache.add_sequence(sequence)
        return [results[request] for request in requests]

    def _find_prefix(self, request: Request, new_sequences: list[CachedSequence]) -> PrefixMatch | None:
        for sequence in new_sequences:
            if (sequence.token_ids, sequence.media_keys) == (request.token_ids, request.prompt.media_keys):
                return PrefixMatch(sequence, len(request.token_ids))
        if not self.reuses_prefixes:
            return None
        cached_sequences = self.prefix_cache.sequences
        match = find_longest_prefix([*cached_sequences, *new_sequences], request, allows_more_media=False)
        if match is None and self._model.family.supports_prefix_reuse_with_media:
            return find_longest_prefix(cached_sequences, request, allows_more_media=True)
        return match

    def _describe_sequence(self, request: Request, state: SequenceState) -> CachedSequence:
        token_ids = request.token_ids[: self.count_prefill_tokens(request)]
        return CachedSequence(token_ids, request.prompt.media_keys, request.prompt.media_length, state)

    def _get_inputs(self, request: Request, length: int) -> Inputs:
        """Return the inputs of the request's first `length` tokens, which may include forced ones."""
        inputs = append_tokens(request.prompt.inputs, request.generated_ids)
        position_ids = extend_position_ids(cast(Tensor, request.prompt.position_ids), length)
        return slice_tokens(inputs, slice(length)) | {"position_ids": position_ids}

    def _read_batch(self, requests: list[Request]) -> list[PrefillResult]:
        lengths = [self.count_prefill_tokens(request) for request in requests]
        rows = [self._get_inputs(request, length) for request, length in zip(requests, lengths, strict=True)]
        inputs = collate_inputs(rows, get_pad_token_id(self._model.processor.tokenizer), "left")
        cache = self._model.create_cache()
        logits = self._model.prefill(Batch(inputs=inputs), cache)
        return [
            PrefillResult(
                copy_sequence_state(cache, row, length),
                length,
                logits[row] if length == len(request.token_ids) else None,
            )
            for row, (request, length) in enumerate(zip(requests, lengths, strict=True))
        ]

    def _extend_with_media(self, request: Request, match: PrefixMatch) -> PrefillResult:
        """Continue a cached sequence with a turn that has new images or videos."""
        length = max(self.count_prefill_tokens(request), match.length + 1)
        cache = create_dynamic_cache(match.sequence.state, match.length)
        inputs = self._model.remove_cached_inputs(self._get_inputs(request, length), cache)
        logits = self._model.prefill(Batch(inputs=inputs), cache)[0]
        state = copy_sequence_state(cache, 0, length)
        return PrefillResult(state, length, logits if length == len(request.token_ids) else None)
