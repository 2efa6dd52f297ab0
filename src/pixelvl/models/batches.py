"""The batches that `VisionLanguageModel` takes: padded, or packed end to end."""

from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from pixelvl.models.collation import PER_TOKEN_INPUTS
from pixelvl.models.protocols import Inputs
from pixelvl_core.loss.joint_loss import IGNORE_INDEX


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Padded sequences with their targets.

    The tensors stay on the CPU, and the model copies what its forward pass needs. Every shape is computed from the
    originals, so a step never waits for the device.

    Attributes:
        inputs: The processor's outputs.
        labels: [batch, length] text targets, aligned with `input_ids`.
        pixel_labels: [batch, length] pixel codes, aligned in the same way.
        anchor_mask: [batch, length], the positions reserved for the answers to unlabelled images.
        anchor_prompts: The left-padded prompts of those images.
        device_input_ids: `input_ids` on the device, with those answers written in. It replaces `input_ids`.
    """

    inputs: Inputs
    labels: Tensor | None = None
    pixel_labels: Tensor | None = None
    anchor_mask: Tensor | None = None
    anchor_prompts: "Batch | None" = None
    device_input_ids: Tensor | None = field(default=None, repr=False)

    @classmethod
    def from_dict(cls, values: Inputs) -> Self:
        """Split a collator's output into inputs and targets."""
        inputs = dict(values)
        targets = {name: inputs.pop(name, None) for name in ("labels", "pixel_labels", "anchor_mask")}
        prompts = inputs.pop("anchor_prompts", None)
        return cls(inputs=inputs, anchor_prompts=prompts and Batch(inputs=prompts), **targets)

    @property
    def input_ids(self) -> Tensor:
        return self.inputs["input_ids"]

    def require_labels(self) -> Tensor:
        """Return `labels`, or labels without a target if the batch has none."""
        return torch.full_like(self.input_ids, IGNORE_INDEX) if self.labels is None else self.labels

    def count_tokens(self) -> int:
        """Count the tokens that are not padding."""
        attention_mask = self.inputs.get("attention_mask")
        return self.input_ids.numel() if attention_mask is None else int(attention_mask.sum())

    def pack(self, *, predicts_next_token: bool = True) -> "PackedBatch":
        """Remove the padding, and join the sequences into one row.

        With `predicts_next_token`, a sequence's first token is no target, since another's last would predict it.
        """
        inputs = dict(self.inputs)
        is_token = inputs.pop("attention_mask").bool()
        positions = is_token.cumsum(1) - 1
        inputs.setdefault("position_ids", positions)
        labels = self.labels
        if labels is not None and predicts_next_token:
            labels = labels.masked_fill(positions == 0, IGNORE_INDEX)

        def remove_padding(values: Tensor | None) -> Tensor | None:
            return None if values is None else values[..., is_token].unsqueeze(-2)

        return PackedBatch(
            inputs={
                name: remove_padding(value) if name in PER_TOKEN_INPUTS else value for name, value in inputs.items()
            },
            labels=remove_padding(labels),
            pixel_labels=remove_padding(self.pixel_labels),
            anchor_mask=remove_padding(self.anchor_mask),
            anchor_prompts=self.anchor_prompts,
            cu_seqlens=torch.nn.functional.pad(is_token.sum(1).cumsum(0), (1, 0)).int(),
        )


@dataclass(frozen=True, kw_only=True)
class PackedBatch(Batch):
    """Sequences end to end in one row. None attends to another, and `position_ids` restart for each.

    Attributes:
        cu_seqlens: int32 [sequences + 1], the offset at which each sequence starts, and then the total length.
    """

    cu_seqlens: Tensor

    @property
    def sequence_lengths(self) -> list[int]:
        return self.cu_seqlens.diff().tolist()
