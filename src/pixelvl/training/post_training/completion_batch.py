"""Arranges prompts and their completions as the inputs of one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

from pixelvl.models.batches import Batch
from pixelvl.models.collation import append_tokens, collate_inputs, get_pad_token_id
from pixelvl.models.families.base import extend_position_ids
from pixelvl.models.protocols import Inputs
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl.training.post_training.shared_prompt_mask import GroupLayout, SharedPromptMask
from pixelvl_core.attention.segmented_sdpa import use_segmented_sdpa


class PromptCompletion(NamedTuple):
    """A completion's token ids, and its prompt's inputs. Completions of one prompt share one `prompt` object."""

    prompt: Inputs
    token_ids: tuple[int, ...]


@dataclass(frozen=True)
class CompletionBatch:
    """The inputs of a forward pass, and the positions that predict each completion.

    Attributes:
        batch: The model's inputs.
        attention_mask: Replaces the batch's mask if prompts are shared.
        predictor_indices: For each token of each completion, the index in the flattened batch that predicts it.
        completions: The completions, in the caller's order.
    """

    batch: Batch
    attention_mask: SharedPromptMask | None
    predictor_indices: list[list[int]]
    completions: Sequence[PromptCompletion]


def enable_shared_prompts(vlm: VisionLanguageModel) -> bool:
    """Let attention take a `SharedPromptMask`, and return whether it can. A tower that reads text has its own masks."""
    family = vlm.family
    if not family.supports_packing or family.tower_reads_text:
        return False
    return use_segmented_sdpa(family.get_language_model(vlm.transformers_model).config)


def build_shared_batch(vlm: VisionLanguageModel, completions: Sequence[PromptCompletion]) -> CompletionBatch:
    """Pack each prompt once, followed by its distinct completions. A completion's last token predicts nothing."""
    prompts = {id(completion.prompt): completion.prompt for completion in completions}
    rows, layouts, start = [], [], 0
    indices_by_completion: dict[tuple[int, tuple[int, ...]], list[int]] = {}
    for prompt_id, prompt in prompts.items():
        distinct_ids = dict.fromkeys(item.token_ids for item in completions if item.prompt is prompt)
        sorted_ids = sorted(distinct_ids, key=len, reverse=True)
        prompt_length, segments = prompt["input_ids"].shape[1], [token_ids[:-1] for token_ids in sorted_ids]
        segment_starts = accumulate(map(len, segments), initial=start + prompt_length)
        for token_ids, segment_start in zip(sorted_ids, segment_starts, strict=False):
            indices = [start + prompt_length - 1, *range(segment_start, segment_start + len(token_ids) - 1)]
            indices_by_completion[prompt_id, token_ids] = indices[: len(token_ids)]

        positions = extend_position_ids(vlm.compute_position_ids(prompt), prompt_length + len(segments[0]))
        segment_positions = [positions[..., prompt_length : prompt_length + len(segment)] for segment in segments]
        position_ids = torch.cat([positions[..., :prompt_length], *segment_positions], -1)
        rows.append(append_tokens(prompt, list(chain(*segments))) | {"position_ids": position_ids})
        layouts.append(GroupLayout(prompt_length, [len(segment) for segment in segments if segment]))
        start += layouts[-1].length

    batch = Batch(inputs=collate_inputs(rows, get_pad_token_id(vlm.processor.tokenizer))).pack()
    predictor_indices = [indices_by_completion[id(prompt), token_ids] for prompt, token_ids in completions]
    return CompletionBatch(batch, SharedPromptMask(layouts), predictor_indices, completions)


def build_separate_batch(
    vlm: VisionLanguageModel, completions: Sequence[PromptCompletion], *, packing: bool
) -> CompletionBatch:
    """Give each completion its own copy of the prompt, in a packed or a padded batch."""
    rows = [append_tokens(prompt, token_ids) for prompt, token_ids in completions]
    inputs = collate_inputs(rows, get_pad_token_id(vlm.processor.tokenizer))
    lengths: list[int] = [inputs["input_ids"].shape[1]] * len(rows)
    batch = Batch(inputs=inputs)
    if packing:
        position_ids: Tensor = vlm.compute_position_ids(inputs)
        batch = Batch(inputs=inputs | {"position_ids": position_ids}).pack()
        lengths = batch.sequence_lengths
    predictor_indices = []
    for (prompt, token_ids), start in zip(completions, accumulate(lengths, initial=0), strict=False):
        first_index = start + prompt["input_ids"].shape[1] - 1
        predictor_indices.append(list(range(first_index, first_index + len(token_ids))))
    return CompletionBatch(batch, None, predictor_indices, completions)
