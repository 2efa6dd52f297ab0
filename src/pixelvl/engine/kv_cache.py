"""A key-value cache with one slot for each running request."""

from typing import Any, NamedTuple

from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import LinearAttentionCacheLayerMixin


class StateKey(NamedTuple):
    """Names one tensor of a cache. `kind` is "keys", "values", "conv" or "recurrent"."""

    kind: str
    layer_index: int

    @property
    def has_token_axis(self) -> bool:
        return self.kind in ("keys", "values")


# One sequence's part of a cache. Keys and values are [heads, tokens, width].
SequenceState = dict[StateKey, Tensor]


def copy_sequence_state(cache: Cache, row: int, length: int) -> SequenceState:
    """Copy the last `length` tokens of one row of a transformers cache that holds left-padded sequences."""
    state = SequenceState()
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, LinearAttentionCacheLayerMixin):
            state[StateKey("conv", index)] = layer.conv_states[0][row].clone()
            state[StateKey("recurrent", index)] = layer.recurrent_states[0][row].clone()
        elif layer.get_seq_length():
            state[StateKey("keys", index)] = layer.keys[row, :, -length:].clone()
            state[StateKey("values", index)] = layer.values[row, :, -length:].clone()
    return state


def create_dynamic_cache(state: SequenceState, length: int) -> Cache:
    """Return a transformers cache with the first `length` tokens of `state`, which has only keys and values."""
    cache = DynamicCache()
    for index in sorted({key.layer_index for key in state}):
        keys, values = (state[StateKey(kind, index)][None, :, :length] for kind in ("keys", "values"))
        cache.update(keys, values, index)
    return cache


def _allocate_buffer(key: StateKey, example: Tensor, slot_capacity: int, token_capacity: int) -> Tensor:
    shape = (example.shape[0], token_capacity, example.shape[2]) if key.has_token_axis else example.shape
    return example.new_zeros(slot_capacity, *shape)


class SlotCache(Cache):
    """Preallocated [slots, heads, capacity, width] buffers. The running requests occupy the first slots.

    `begin_step` states where the tokens of the next forward pass go. Each layer then writes them in place, and reads a
    view of all running slots.
    """

    def __init__(self) -> None:
        super().__init__(layers=[])
        self._buffers: dict[StateKey, Tensor] = {}
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}  # the keys and values among them
        self.slot_capacity = self.token_capacity = 0

    def resize(self, slot_capacity: int, token_capacity: int) -> None:
        """Reallocate the buffers one at a time, and keep the contents that fit."""
        # If memory runs out midway, every buffer still has at least these capacities.
        self.slot_capacity = min(self.slot_capacity, slot_capacity)
        self.token_capacity = min(self.token_capacity, token_capacity)
        self._layers = {}
        for key, old_buffer in self._buffers.items():
            buffer = _allocate_buffer(key, old_buffer[0], slot_capacity, token_capacity)
            overlap = tuple(slice(min(sizes)) for sizes in zip(buffer.shape, old_buffer.shape, strict=True))
            buffer[overlap] = old_buffer[overlap]
            self._buffers[key] = buffer
        self.slot_capacity, self.token_capacity = slot_capacity, token_capacity

    def load_state(self, slot: int, state: SequenceState, length: int) -> None:
        """Fill `slot` with the first `length` tokens of `state`."""
        for key, tensor in state.items():
            if key not in self._buffers:
                self._buffers[key] = _allocate_buffer(key, tensor, self.slot_capacity, self.token_capacity)
            buffer = self._buffers[key]
            if key.has_token_axis:
                buffer[slot, :, :length] = tensor[:, :length]
                buffer[slot, :, length:] = 0  # a masked NaN from an earlier request would still spread
            else:
                buffer[slot] = tensor

    def copy_state(self, slot: int, length: int) -> SequenceState:
        """Copy the keys and values of the first `length` tokens in `slot`."""
        return {key: buffer[slot, :, :length].clone() for key, buffer in self._buffers.items() if key.has_token_axis}

    def move_slot(self, source_slot: int, target_slot: int) -> None:
        for buffer in self._buffers.values():
            buffer[target_slot] = buffer[source_slot]

    def begin_step(self, slot_indices: Tensor, token_indices: Tensor, slot_count: int, key_length: int) -> None:
        """Set the slot and the index of each token in the next forward pass, and the size of the views."""
        self._slot_indices, self._token_indices = slot_indices, token_indices
        self._slot_count, self._key_length = slot_count, key_length
        if not self._layers:
            self._layers = {
                key.layer_index: (buffer, self._buffers[StateKey("values", key.layer_index)])
                for key, buffer in self._buffers.items()
                if key.kind == "keys"
            }

    def get_buffers(self) -> list[Tensor]:
        return list(self._buffers.values())

    # The methods that a transformers model calls.

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = self._layers[layer_idx]
        for buffer, states in ((keys, key_states), (values, value_states)):
            buffer[self._slot_indices, :, self._token_indices] = states.transpose(1, 2).flatten(0, 1)
        return keys[: self._slot_count, :, : self._key_length], values[: self._slot_count, :, : self._key_length]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._key_length - 1

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._key_length, 0

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor:
        return self._buffers[StateKey("conv", layer_idx)][: self._slot_count]

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor:
        return self._buffers[StateKey("recurrent", layer_idx)][: self._slot_count]

    def update_recurrent_state(self, recurrent_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Tensor:
        return self.get_recurrent_state(layer_idx).copy_(recurrent_states)

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """The requests count their own tokens."""
