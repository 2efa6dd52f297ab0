"""HaploVL's attention mask: causal, bidirectional within one image or frame, and blocked between packed samples."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.nn.functional import pad
from transformers import Cache, PreTrainedConfig
from transformers.masking_utils import create_causal_mask

from modeling_haplovl.layers.banded_attention import MAX_BAND_SIZE, BandedMask
from pixelvl_core.attention.packing import find_sequence_starts, infer_packed_mask
from pixelvl_core.attention.segmented_sdpa import SEGMENTED_SDPA, SegmentedMask, use_segmented_sdpa
from pixelvl_core.errors import InputError

SUPPORTED_BACKENDS = ("sdpa", "eager", "flex_attention")
AttentionMask = Tensor | BlockMask | SegmentedMask | None


def get_last_visible_positions(media_indices: Tensor, block_sizes: list[int], shape: torch.Size) -> Tensor:
    """Compute the last position that each position attends to.

    Args:
        media_indices: The indices of the image and video tokens in the flattened batch.
        block_sizes: The lengths of the consecutive blocks of `media_indices` within which attention is bidirectional.
        shape: The batch's (batch_size, length).

    Returns:
        [batch_size, length] positions: the end of the block for a media token, and the position itself for text.
    """
    batch_size, length = shape
    sizes = media_indices.new_tensor(block_sizes)
    first_indices = media_indices[sizes.cumsum(0) - sizes]
    last_indices = media_indices[sizes.cumsum(0) - 1]
    if ((last_indices - first_indices != sizes - 1) | (last_indices // length != first_indices // length)).any():
        raise InputError(
            "The placeholder tokens of an image or a frame are not contiguous. "
            "Create input_ids and the pixel values in one processor call, and do not reorder them."
        )
    positions = torch.arange(length, device=media_indices.device).repeat(batch_size, 1)
    block_ends = (last_indices % length).repeat_interleave(sizes)
    return positions.flatten().index_copy(0, media_indices, block_ends).view_as(positions)


def create_mixed_mask(
    config: PreTrainedConfig,
    inputs_embeds: Tensor,
    attention_mask: Tensor | None,
    cache: Cache | None,
    position_ids: Tensor | None,
    last_visible: Tensor | None,
    host_mask: Tensor | None = None,
) -> AttentionMask:
    """Create the attention mask of one half of the model.

    Args:
        config: The configuration of the pre-decoder or the post-decoder.
        inputs_embeds: [batch, length, hidden_size].
        attention_mask: A 2-D padding mask, or a prepared mask if there are no images.
        cache: The KV cache.
        position_ids: [batch, length]. A restart from 0 begins a packed sample.
        last_visible: The result of `get_last_visible_positions`, or `None` for a causal mask.
        host_mask: A CPU copy of `attention_mask`.

    Returns:
        The mask, in the format of the attention implementation in `config`.
    """
    backend = config._attn_implementation
    if backend not in (*SUPPORTED_BACKENDS, SEGMENTED_SDPA):
        raise InputError(
            f"{backend} attention cannot express HaploVL's mask. Use one of: {', '.join(SUPPORTED_BACKENDS)}."
        )
    if attention_mask is not None and len(attention_mask.shape) != 2:
        if last_visible is not None:
            raise InputError("A 4-D attention_mask would replace the mask inside images. Pass the 2-D padding mask.")
        return attention_mask
    batch_size, length = inputs_embeds.shape[:2]
    if cache is None and batch_size == 1 and (packed := infer_packed_mask(config, attention_mask, position_ids)):
        return create_causal_mask(config, inputs_embeds, packed, None, block_sequence_ids=last_visible)

    sample_starts = find_sequence_starts(
        position_ids, attention_mask if host_mask is None else host_mask, inputs_embeds
    )
    # With gradients enabled, every band's mask would be saved for the backward pass.
    use_bands = length > MAX_BAND_SIZE and not (torch.is_grad_enabled() or torch.compiler.is_compiling())
    is_causal = sample_starts is None and last_visible is None
    if is_causal and (not use_bands or _can_use_causal_kernel(attention_mask, cache)):
        return create_causal_mask(config, inputs_embeds, attention_mask, cache)
    cached_length = 0 if cache is None else int(cache.get_query_offset(0))
    if use_bands and sample_starts is None and use_segmented_sdpa(config):
        if last_visible is None:
            last_visible = torch.arange(length, device=inputs_embeds.device).repeat(batch_size, 1)
        padding_mask = None if attention_mask is None else attention_mask.to(inputs_embeds.device, torch.bool)
        return BandedMask(last_visible + cached_length, padding_mask, cached_length + length)

    # Both overlays are indexed by absolute position. The tokens of one image share a value of `last_visible`.
    block_ids = None if last_visible is None else pad(last_visible, (cached_length, 0), value=-1)
    packing_function = None if sample_starts is None else _create_packing_function(sample_starts, cached_length)
    return create_causal_mask(
        config, inputs_embeds, attention_mask, cache, and_mask_function=packing_function, block_sequence_ids=block_ids
    )


def _create_packing_function(sample_starts: Tensor, cached_length: int) -> Callable[..., Tensor]:
    """Return a mask function that hides the keys before each query's packed sample."""
    first_keys = pad(torch.where(sample_starts < 0, 0, sample_starts + cached_length), (cached_length, 0))
    return lambda batch_index, head_index, query_index, key_index: key_index >= first_keys[batch_index, query_index]


def _can_use_causal_kernel(attention_mask: Tensor | None, cache: Cache | None) -> bool:
    """Return whether SDPA's `is_causal` suffices: there is no padding, no cached prefix and no static cache."""
    has_extra_keys = cache is not None and (cache.is_compileable or cache.get_seq_length())
    return not has_extra_keys and (attention_mask is None or bool(attention_mask.all()))
