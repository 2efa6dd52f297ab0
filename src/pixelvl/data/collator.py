"""Collates rows into a padded batch with labels."""

from dataclasses import dataclass, field
from typing import Any

import torch

from pixelvl.data.anchor_prompts import add_anchor_prompt
from pixelvl.data.conversations import Conversation, is_unlabelled, to_conversation
from pixelvl.data.media import MediaFinder
from pixelvl.data.row_sizes import RowReader
from pixelvl.models.chat.thinking import require_trainable_reasoning
from pixelvl.models.collation import collate_inputs, get_pad_token_id
from pixelvl.models.families.base import EncodedSequence
from pixelvl.models.protocols import Inputs, Processor
from pixelvl_core.errors import InputError
from pixelvl_core.loss.joint_loss import IGNORE_INDEX


@dataclass
class ConversationCollator:
    """Encodes rows of any schema, and pads them into one batch.

    Args:
        processor: The model's processor.
        max_length: A longer sequence raises `InputError`.
        assistant_only_loss: Whether only the assistant's tokens are targets.
        return_pixel_patches: Whether to include the raw patches, from which pixel targets are computed.
        num_frames: The number of frames to sample from a video.
        frames_as_images: Whether a video becomes a list of images.
        finder: Resolves media paths.
        pad_to_multiple_of: The batch's length is rounded up to a multiple of this.
        anchor_tokens: If positive, a row may be images alone, and `anchor_mask` marks this many answer positions.
        seed: With `epoch`, selects the prompt of such a row.
        epoch: The current epoch.
    """

    processor: Processor
    max_length: int | None
    assistant_only_loss: bool = True
    return_pixel_patches: bool = False
    num_frames: int | None = None
    frames_as_images: bool = False
    finder: MediaFinder = field(default_factory=MediaFinder)
    pad_to_multiple_of: int | None = None
    anchor_tokens: int = 0
    seed: int = 0
    epoch: int = 0

    @property
    def reader(self) -> RowReader:
        return RowReader(self.processor, self.num_frames, self.frames_as_images)

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        """Collate the rows' sequences. With unlabelled rows, `anchor_prompts` holds their left-padded prompts."""
        sequences, prompts = [], []
        for row in rows:
            conversation = to_conversation(row, self.finder, unlabelled=self.anchor_tokens > 0)
            if is_unlabelled(conversation):
                prompt = self._encode_anchor_prompt(conversation)
                sequences.append(self._reserve_answer_positions(prompt))
                prompts.append({name: value for name, value in prompt.items() if "patch" not in name})
            else:
                sequences += self._encode_answers(conversation)
        batch = collate_inputs(sequences, self._pad_token_id, multiple=self.pad_to_multiple_of or 1)
        if prompts:
            batch["anchor_prompts"] = collate_inputs(prompts, self._pad_token_id, "left")
        return batch

    @property
    def _pad_token_id(self) -> int:
        return get_pad_token_id(self.processor.tokenizer)

    def _encode_anchor_prompt(self, conversation: Conversation) -> Inputs:
        reader = self.reader
        conversation = reader.decode_media(add_anchor_prompt(conversation, self.seed, self.epoch)[:1])
        encoded = reader.family.encode_prompt(self.processor, conversation, pixel_patches=self.return_pixel_patches)
        self._require_max_length(encoded)
        return encoded.inputs

    def _encode_answers(self, conversation: Conversation) -> list[Inputs]:
        require_trainable_reasoning(self.processor, conversation)
        reader = self.reader
        sequences = reader.family.encode_answers(
            self.processor, reader.decode_media(conversation), pixel_patches=self.return_pixel_patches
        )
        placeholder_ids = torch.tensor(reader.family.get_placeholder_ids(self.processor))
        labelled = []
        for sequence in sequences:
            self._require_max_length(sequence)
            input_ids = sequence.inputs["input_ids"]
            is_target = ~torch.isin(input_ids, placeholder_ids)
            # Prompts are trained only in the last sequence, which has all of them.
            if sequence.answer_mask is not None and (self.assistant_only_loss or sequence is not sequences[-1]):
                is_target &= sequence.answer_mask
            labelled.append(sequence.inputs | {"labels": input_ids.masked_fill(~is_target, IGNORE_INDEX)})
        return labelled

    def _require_max_length(self, sequence: EncodedSequence) -> None:
        length = sequence.inputs["input_ids"].shape[1]
        if self.max_length and length > self.max_length:
            raise InputError(f"A row has {length} tokens, over max_length {self.max_length}. Shorten or drop it.")

    def _reserve_answer_positions(self, prompt: Inputs) -> Inputs:
        length = prompt["input_ids"].shape[1]
        inputs = collate_inputs([prompt], self._pad_token_id, multiple=length + self.anchor_tokens)
        return inputs | {
            "attention_mask": torch.ones_like(inputs["attention_mask"]),
            "labels": torch.full_like(inputs["input_ids"], IGNORE_INDEX),
            "anchor_mask": ~inputs["attention_mask"].bool(),
        }
