"""Measures how far a saved merge or export is from the model that was tuned, as a KL divergence on answer tokens."""

import gc
import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText, AutoProcessor

from pixelvl.data.conversations import Conversation
from pixelvl.data.row_sizes import RowReader
from pixelvl.export.run_sample import RunSample, build_photograph_sample
from pixelvl.loading import create_probe_inputs, load_model
from pixelvl.models.adapters import merge_adapter_weights
from pixelvl.models.batches import Batch
from pixelvl.models.protocols import Model, Processor
from pixelvl.models.serialization.locations import ModelLocation
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.loading import load_preprocessor, load_pretrained

logger = logging.getLogger(__name__)

# In nats per token. A result above the target gets a warning, and one above the maximum is refused.
TARGET_DIVERGENCE, MAX_DIVERGENCE = 1e-3, 1e-2
MAX_FLOAT32_DIVERGENCE = 1e-5
_MAX_TOKENS_PER_ROW = 64


@dataclass(frozen=True)
class RowPrediction:
    """A model's next-token distributions at the `positions` of one conversation that precede answer tokens."""

    conversation: Conversation
    input_ids: Tensor  # [1, length]
    positions: Tensor  # [token]
    logits: Tensor  # [token, vocabulary]


@dataclass(frozen=True)
class Reference:
    """The predictions that a saved model must reproduce, and the sample that they are for."""

    sample: RunSample
    predictions: list[RowPrediction]


class Divergence(float):
    """KL(original || saved) in nats per answer token. `rows_description` names the rows that it was measured on."""

    rows_description: str

    def format_summary(self) -> str:
        return f"KL divergence from the original: {self:.2g} nats per token, on {self.rows_description}."


def load_with_reference(
    location: ModelLocation, processor: Processor, sample: RunSample
) -> tuple[VisionLanguageModel, Reference]:
    """Return the float32 model with any adapter merged, and its predictions on `sample` from before the merge."""
    model = load_model(location, processor=processor, dtype="float32").eval()
    predictions = _predict_sample(model, processor, sample)
    if not predictions:
        sample = build_photograph_sample(f"the processor rejects all {sample.description}")
        predictions = _predict_sample(model, processor, sample)
    if not predictions:
        raise InputError(f"The processor of {str(location)!r} cannot encode an image with a question and an answer.")
    if location.base is not None:
        model = merge_adapter_weights(model, create_probe_inputs(processor).to(model.device))
    skipped_count = len(sample.conversations) - len(predictions)
    if skipped_count:
        sample = replace(sample, description=f"{sample.description}, less {skipped_count} that the processor rejects")
    return VisionLanguageModel(model, processor), Reference(sample, predictions)


def check_saved_model(directory: Path, reference: Reference, dtype: torch.dtype) -> Divergence:
    """Load the weights and the processor saved in `directory`, and compare their predictions with `reference`.

    The computation is in float32, so the divergence is that of the stored values. `dtype` is their stored dtype.
    """
    gc.collect()  # the merged model has reference cycles
    model = load_pretrained(AutoModelForImageTextToText, directory, dtype="float32")
    processor = load_preprocessor(AutoProcessor, directory)
    token_divergences = []
    for expected in reference.predictions:
        inputs, _ = _encode_conversation(processor, expected.conversation, reference.sample.num_frames)
        if not inputs["input_ids"].equal(expected.input_ids):
            raise InputError("The saved processor gives different input_ids from the original processor.")
        actual_logits = _compute_logits(model, processor, inputs, expected.positions)
        token_divergences.append(_compute_kl_divergence(expected.logits, actual_logits))
    divergence = Divergence(torch.cat(token_divergences).mean().clamp(min=0))
    divergence.rows_description = reference.sample.description
    _require_small_divergence(divergence, dtype)
    return divergence


def _require_small_divergence(divergence: Divergence, dtype: torch.dtype) -> None:
    is_rounded = dtype.itemsize < torch.float32.itemsize
    limit = MAX_DIVERGENCE if is_rounded else MAX_FLOAT32_DIVERGENCE
    advice = " Pass --dtype float32 to `pixelvl merge` or `pixelvl export`." if is_rounded else ""
    finding = f"Saved in {dtype}, the model has a KL divergence of {divergence:.3g} from the original"
    if math.isnan(divergence) or divergence > limit:
        raise InputError(f"{finding} on {divergence.rows_description}. The limit is {limit:g}.{advice}")
    if divergence > TARGET_DIVERGENCE:
        logger.warning("%s, above the target of %g.%s", finding, TARGET_DIVERGENCE, advice)


def _predict_sample(model: Model, processor: Processor, sample: RunSample) -> list[RowPrediction]:
    predictions = []
    for conversation in sample.conversations:
        try:
            inputs, positions = _encode_conversation(processor, conversation, sample.num_frames)
        except InputError:  # training skipped this row too
            continue
        logits = _compute_logits(model, processor, inputs, positions)
        predictions.append(RowPrediction(conversation, inputs["input_ids"], positions, logits))
    return predictions


def _encode_conversation(
    processor: Processor, conversation: Conversation, num_frames: int | None
) -> tuple[dict[str, Any], Tensor]:
    """Return the model inputs as in training, and the positions that predict answer tokens."""
    reader = RowReader(processor, num_frames)
    inputs, _, answer_mask = reader.family.encode_answers(processor, reader.decode_media(conversation))[-1]
    is_target = cast(Tensor, answer_mask)[1:]
    return inputs, is_target.nonzero()[:_MAX_TOKENS_PER_ROW, 0]


@torch.no_grad()
def _compute_logits(model: Model, processor: Processor, inputs: dict[str, Any], positions: Tensor) -> Tensor:
    return VisionLanguageModel(model, processor).compute_logits(Batch(inputs=inputs), positions)[0]


def _compute_kl_divergence(expected_logits: Tensor, actual_logits: Tensor) -> Tensor:
    """Return KL(expected || actual) for each token, in float64."""
    expected = expected_logits.double().log_softmax(-1)
    actual = actual_logits.double().log_softmax(-1)
    return (expected.exp() * (expected - actual)).sum(-1)
