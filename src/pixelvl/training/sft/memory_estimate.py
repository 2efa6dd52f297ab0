"""Estimates the memory of a run's tensors from a model on the meta device."""

import re
from typing import NamedTuple

import numpy as np

from pixelvl.models.families import get_model_family
from pixelvl.models.protocols import Model
from pixelvl.training.sft.config import PixelSFTConfig
from pixelvl_core.loss.blockwise_softmax import MAX_BLOCK_LOGITS, MAX_BLOCK_ROWS

_PIXEL_COPIES = 4  # the batch, the next one, and the copies from removing padding and from casting
_NF4_BYTES = 0.52  # for one element, with its quantization constants


class _BlockStack(NamedTuple):
    """Transformer blocks that the backward pass traverses."""

    layer_count: int
    hidden_size: int
    intermediate_size: int
    position_count: int

    def compute_block_bytes(self, element_bytes: int) -> int:
        """Return what one block saves for backward: its norms' values in float32, and the attention's and MLP's."""
        attention_and_mlp_bytes = element_bytes * (7 * self.hidden_size + 4 * self.intermediate_size)
        return self.position_count * (16 * self.hidden_size + attention_and_mlp_bytes)


def estimate_weight_bytes(model: Model, args: PixelSFTConfig, in_bfloat16: bool, has_anchor: bool) -> dict[str, float]:
    """Estimate one rank's memory for the weights, the gradients, AdamW's state and the anchor's copy.

    Args:
        model: The model, with its frozen parameters marked.
        args: The run's options.
        in_bfloat16: Whether the model is loaded in bfloat16.
        has_anchor: Whether the run has unlabelled images.

    Returns:
        The bytes of each category.
    """
    family, uses_autocast = get_model_family(model.config), args.bf16 or args.fp16
    shard_count = args.world_size if args.is_sharded else 1
    weight_bytes = trainable_count = 0.0
    for name, parameter in model.named_parameters():
        is_frozen = not parameter.requires_grad
        is_frozen_linear = is_frozen and parameter.ndim == 2 and bool(re.search(r"\.(layers?|blocks)\.", name))
        is_quantized = is_frozen_linear and args.load_in_4bit and family.get_part(name) == "language_model"
        is_bfloat16 = (is_frozen_linear and args.has_bfloat16_frozen_weights) or (is_frozen and in_bfloat16)
        weight_bytes += parameter.numel() * (_NF4_BYTES if is_quantized else 2 if is_bfloat16 else 4)
        trainable_count += 0 if is_frozen else parameter.numel()
    autocast_bytes = 2 * trainable_count if uses_autocast and not args.is_sharded else 0
    byte_counts = {
        "weights": weight_bytes / shard_count + autocast_bytes,
        "gradients_and_optimizer": 12 * trainable_count / shard_count,
    }
    if has_anchor:
        copied_count = (
            sum(parameter.numel() for parameter in model.parameters()) if args.is_sharded else trainable_count
        )
        byte_counts["anchor"] = copied_count * (2 if uses_autocast else 4)
    return byte_counts


def estimate_activation_bytes(model: Model, token_count: int, media_token_count: int, args: PixelSFTConfig) -> float:
    """Estimate the peak memory of one batch's activations.

    Args:
        model: The model, with its frozen parameters marked.
        token_count: The tokens in the batch.
        media_token_count: The image and video tokens among them.
        args: The run's options.

    Returns:
        The number of bytes.
    """
    family, text_config = get_model_family(model.config), model.config.get_text_config()
    element_bytes = 2 if args.bf16 or args.fp16 else 4
    layer_count, hidden_size, intermediate_size, patches_per_token = family.get_tower_size(model.config)
    tower_positions = media_token_count * patches_per_token
    if family.tower_reads_text:
        tower_positions += token_count - media_token_count
    tower = _BlockStack(layer_count, hidden_size, intermediate_size, tower_positions)

    text_intermediate_size = getattr(text_config, "intermediate_size", 4 * text_config.hidden_size)
    stacks = [_BlockStack(text_config.num_hidden_layers, text_config.hidden_size, text_intermediate_size, token_count)]
    trained_parts = {family.get_part(name) for name, parameter in model.named_parameters() if parameter.requires_grad}
    if args.distill:  # each row is joined to another
        stacks = [tower._replace(position_count=2 * tower_positions)]
    elif family.tower in trained_parts:
        stacks.append(tower)
    if args.activation_checkpointing:  # each block saves its float32 input, and one block is recomputed at a time
        input_bytes = sum(4 * stack.layer_count * stack.position_count * stack.hidden_size for stack in stacks)
        saved_bytes = input_bytes + 2 * max(stack.compute_block_bytes(element_bytes) for stack in stacks)
    else:
        saved_bytes = sum(stack.layer_count * stack.compute_block_bytes(element_bytes) for stack in stacks)

    logit_count = min(MAX_BLOCK_LOGITS, token_count * min(MAX_BLOCK_ROWS, text_config.vocab_size))
    if not family.has_plain_head:  # all logits, their float32 copy, and the gradients of both
        logit_count = 2 * token_count * text_config.vocab_size
    # A frozen tower needs one block's values, for all views at once.
    frozen_tower_bytes = tower_positions * (12 * hidden_size + 2 * element_bytes * intermediate_size)
    tower_config = getattr(model.config, "vision_config", None) or getattr(model.config, "pre_config", None)
    patch_size = int(np.ravel(getattr(tower_config, "patch_size", 16))[0])
    pixel_bytes = _PIXEL_COPIES * 4 * 3 * tower_positions * patch_size**2
    return max(saved_bytes + 8 * logit_count, frozen_tower_bytes) + pixel_bytes
