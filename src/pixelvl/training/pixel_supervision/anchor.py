"""The anchor: on unlabelled images, the text loss is the KL divergence from the model as it was before the run."""

from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from pixelvl.engine.lockstep import decode_in_lockstep
from pixelvl.models.batches import Batch
from pixelvl.models.losses import LossOutput
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl_core.loss.joint_loss import IGNORE_INDEX
from pixelvl_core.tensor_transfer import select_masked, to_device


class AnchorTargets(NamedTuple):
    """The source model's predictions for a batch."""

    positions: Tensor  # bool [batch, length] on the CPU: the tokens that the source predicts
    logits: Tensor  # [positions, vocabulary]
    is_counted: Tensor  # bool [batch, length]: the positions up to the end of each answer


def get_anchor_mask(batch: Batch) -> Tensor:
    return torch.zeros_like(batch.input_ids, dtype=torch.bool) if batch.anchor_mask is None else batch.anchor_mask


class Anchor:
    """A frozen copy of the model, which answers the prompt of each unlabelled row when its batch comes up.

    Nothing is stored between steps, so a stream, a resumed run and any number of ranks get the same answers.
    """

    def __init__(
        self, model: VisionLanguageModel, device: torch.device, dtype: torch.dtype | None, share_frozen: bool
    ) -> None:
        self.source = model.create_frozen_copy(dtype, share_frozen)
        self.source.model.to(device)
        stop_ids = model.transformers_model.generation_config.eos_token_id or []
        marker_ids = getattr(model.config, "marker_token_ids", None) or []
        self.stop_ids = torch.tensor(stop_ids, dtype=torch.int64, device=device)
        self.suppressed_ids = torch.tensor([*model.pixel_state.placeholder_ids, *marker_ids], device=device)

    @torch.no_grad()
    def compute_targets(self, batch: Batch, include_labelled: bool) -> tuple[Batch, AnchorTargets]:
        """Return the batch with the source's greedy answers in its `anchor_mask`, and the source's logits.

        With `include_labelled`, the targets also cover the answers of the other rows.
        """
        device, anchor_mask = self.source.device, get_anchor_mask(batch)
        if batch.anchor_prompts is not None and anchor_mask.any():
            batch, targets = self._generate_answers(batch, batch.anchor_prompts)
        else:
            vocabulary_size = self.source.pixel_state.lm_head.out_features
            no_logits = torch.empty(0, vocabulary_size, device=device)
            targets = AnchorTargets(anchor_mask, no_logits, to_device(anchor_mask, device))
        is_labelled = pad(batch.require_labels()[:, 1:] != IGNORE_INDEX, (1, 0))
        if not (include_labelled and is_labelled.any()):
            return batch, targets
        positions = targets.positions | is_labelled
        is_predictor = positions.roll(-1, 1)
        columns = is_predictor.any(0).nonzero()[:, 0]
        logits = select_masked(self.source.compute_logits(batch, columns), is_predictor[:, columns])
        return batch, AnchorTargets(positions, logits, targets.is_counted | is_labelled.to(device))

    def _generate_answers(self, batch: Batch, prompts: Batch) -> tuple[Batch, AnchorTargets]:
        device, anchor_mask = self.source.device, get_anchor_mask(batch)
        can_stop_early = anchor_mask.device == device
        max_new_tokens = int(anchor_mask.sum()) // len(prompts.input_ids)
        token_ids, logits, is_in_answer = decode_in_lockstep(
            self.source, prompts, max_new_tokens, self.stop_ids, self.suppressed_ids
        )
        is_written = is_in_answer if can_stop_early else anchor_mask.new_ones(is_in_answer.shape)
        positions = anchor_mask.masked_scatter(anchor_mask, pad(is_written, (0, max_new_tokens - token_ids.shape[1])))
        indices = to_device(positions.flatten().nonzero()[:, 0], device)

        def write_answers(sequences: Tensor, values: Tensor) -> Tensor:
            return sequences.flatten().index_copy(0, indices, select_masked(values, is_written)).view_as(sequences)

        input_ids = write_answers(to_device(batch.input_ids, device), token_ids)
        is_counted = write_answers(torch.zeros_like(input_ids, dtype=torch.bool), is_in_answer)
        targets = AnchorTargets(positions, select_masked(logits, is_written), is_counted)
        return replace(batch, device_input_ids=input_ids), targets


def compute_divergences(output: LossOutput, columns: Tensor, targets: AnchorTargets) -> tuple[Tensor, Tensor]:
    """Return KL(source || model) for each target, and the same without the pixel logits.

    `output` has the logits of these `columns`. The first result is the loss, and the second what `generate` would show.
    """
    is_predictor = targets.positions.roll(-1, 1)[:, columns]
    is_counted = select_masked(targets.is_counted, targets.positions)
    logits = select_masked(cast(Tensor, output.logits), is_predictor).float()
    source_log_probs = targets.logits.float().log_softmax(1)
    text_logsumexp = logits.logsumexp(1)
    drift = (source_log_probs.exp() * (source_log_probs - logits + text_logsumexp[:, None])).sum(1)
    pixel_logsumexp = select_masked(cast(Tensor, output.pixel_logsumexp), is_predictor)
    loss = drift + softplus(pixel_logsumexp - text_logsumexp)
    return loss * is_counted, drift.detach() * is_counted
