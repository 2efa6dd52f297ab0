"""The keys and values of recent sequences, which a later prompt with the same start continues."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pixelvl.engine.kv_cache import SequenceState
from pixelvl.engine.request import Request

_MAX_ENTRIES = 64
_USEFUL_PREFIX_TOKENS = 256


@dataclass(eq=False)
class CachedSequence:
    """The tokens that the model has read, with the `media_keys` and the `media_length` of their prompt."""

    token_ids: list[int]
    media_keys: tuple[Hashable, ...]
    media_length: int
    state: SequenceState


class PrefixMatch(NamedTuple):
    """A cached sequence, and the number of its tokens that a request can use."""

    sequence: CachedSequence
    length: int


def find_longest_prefix(
    sequences: Iterable[CachedSequence], request: Request, allows_more_media: bool
) -> PrefixMatch | None:
    """Find the sequence that saves the request the most tokens.

    Different images have equal tokens, so a match covers all of the sequence's media, and their keys are equal.

    Args:
        sequences: The candidates.
        request: The request, whose last token is never part of a match since its logits are needed.
        allows_more_media: Whether the request may have further images or videos after the match.

    Returns:
        The best match. None if it has no media and few tokens, since a prefill is then quicker.
    """
    media_keys, matches = request.prompt.media_keys, []
    min_text_length = max(1, min(len(request.token_ids) // 2, _USEFUL_PREFIX_TOKENS))
    for sequence in sequences:
        if sequence.media_keys == (media_keys[: len(sequence.media_keys)] if allows_more_media else media_keys):
            length = _count_shared_tokens(sequence.token_ids, request.token_ids[:-1])
            if length >= (sequence.media_length or min_text_length):
                matches.append(PrefixMatch(sequence, length))
    return max(matches, key=lambda match: match.length, default=None)


def _count_shared_tokens(first_ids: Sequence[int], second_ids: Sequence[int]) -> int:
    for index, (first_id, second_id) in enumerate(zip(first_ids, second_ids, strict=False)):
        if first_id != second_id:
            return index
    return min(len(first_ids), len(second_ids))


class PrefixCache:
    """Holds the most recently used sequences up to `max_tokens`, and always the latest one.

    Attributes:
        sequences: The least recently used comes first.
    """

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self.sequences: list[CachedSequence] = []

    def add_sequence(self, new_sequence: CachedSequence) -> None:
        """Make `new_sequence` the most recently used, and drop those that it extends."""

        def is_extended(sequence: CachedSequence) -> bool:
            has_same_start = new_sequence.token_ids[: len(sequence.token_ids)] == sequence.token_ids
            return has_same_start and sequence.media_keys == new_sequence.media_keys

        self.sequences = [sequence for sequence in self.sequences if not is_extended(sequence)][-_MAX_ENTRIES:]
        self.sequences.append(new_sequence)
        token_count = sum(len(sequence.token_ids) for sequence in self.sequences)
        while token_count > self._max_tokens and len(self.sequences) > 1:
            token_count -= len(self.sequences.pop(0).token_ids)
