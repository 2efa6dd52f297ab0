"""The output heads of both models: the text head, and the pixel head if the model has a codebook."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutputWithPooling, MultimodalCausalLMOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import ModelOutput

from pixelvl_core.loss.joint_loss import IGNORE_INDEX
from pixelvl_core.loss.pixel_head import AnyPixelHead
from pixelvl_core.modeling.generation import PixelGenerationMixin
from pixelvl_core.modeling.pixel_prediction import PIXEL_HEADS, PixelPredictionMixin


@dataclass
class PixelCausalLMOutput(MultimodalCausalLMOutputWithPast):
    """The output of a model with a pixel head. It adds these fields to `MultimodalCausalLMOutputWithPast`.

    Args:
        text_loss (`torch.Tensor`, *optional*, returned with labels):
            The text term of `loss`, detached.
        image_loss (`torch.Tensor`, *optional*, returned with labels):
            The image term of `loss` before `image_loss_weight` is applied, detached.
        text_correct (`torch.Tensor`, *optional*, returned with labels):
            The number of text targets that have the highest text logit.
        pixel_logsumexp (`torch.Tensor` of shape `(batch_size, len(logits_to_keep))`, *optional*):
            The logsumexp of the pixel logits. Returned with `pixel_labels` if `logits_to_keep` is a tensor.
    """

    text_loss: Tensor | None = None
    image_loss: Tensor | None = None
    text_correct: Tensor | None = None
    pixel_logsumexp: Tensor | None = None


class PixelCausalLM(PixelGenerationMixin, PixelPredictionMixin):
    """Adds the text head, the pixel head and the codebook to a base model. The codebook is saved with the weights."""

    _tied_weights_keys = {"lm_head.weight": "model.language_model.embed_tokens.weight"}

    @property
    def pixel_config(self) -> PreTrainedConfig:
        return self.config

    def _add_heads(self) -> None:
        hidden_size = self.config.text_config.hidden_size
        self.lm_head = nn.Linear(hidden_size, self.config.text_config.vocab_size, bias=False)
        self.pixel_head: AnyPixelHead | None = None
        self.codebook: PreTrainedModel = None
        if codebook_size := self.config.codebook_size:
            self.pixel_head = PIXEL_HEADS[self.config.pixel_head_type](hidden_size, codebook_size)
            self.codebook = self.codebook_class(self.codebook_class.config_class(codebook_size=codebook_size))

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, AnyPixelHead):
            for tensor in (*module.parameters(), *module.buffers()):
                init.zeros_(tensor)

    def get_image_features(self, *args: Any, **kwargs: Any) -> BaseModelOutputWithPooling:
        """Call the base model's `get_image_features`."""
        return self.model.get_image_features(*args, **kwargs)

    @torch.no_grad()
    def predict_codes(self, input_ids: Tensor, **inputs: Any) -> Tensor:
        """Predict the code of every patch in the batch.

        Args:
            input_ids: [batch, length].
            **inputs: The processor's other outputs.

        Returns:
            [patches], the most probable codes. A patch that no position predicts gets the most frequent code.
        """
        return torch.cat([chunk.argmax(1) for chunk in self.iter_code_probabilities(input_ids, **inputs)])

    @torch.no_grad()
    def iter_code_probabilities(self, input_ids: Tensor, **inputs: Any) -> Iterator[Tensor]:
        """Compute the distribution over codes of every patch in the batch, in chunks.

        Args:
            input_ids: [batch, length].
            **inputs: The processor's other outputs.

        Yields:
            [chunk_size, K] probabilities. A patch that no position predicts gets the code frequencies.
        """
        self.require_codebook()
        hidden_states = self.model(input_ids=input_ids, use_cache=False, **inputs).last_hidden_state
        yield from self.iter_patch_probabilities(hidden_states, self.get_pixel_predictor_indices(input_ids, **inputs))

    def _apply_heads(
        self,
        outputs: ModelOutput,
        labels: Tensor | None,
        pixel_labels: Tensor | None,
        logits_to_keep: int | Tensor | None,
        text_count: Tensor | int | None = None,
        pixel_count: Tensor | int | None = None,
    ) -> PixelCausalLMOutput:
        """Compute the logits and the loss from the base model's `outputs`."""
        hidden_states = outputs.last_hidden_state
        fields = {key: outputs[key] for key in outputs if key in PixelCausalLMOutput.__dataclass_fields__}
        if labels is None and pixel_labels is not None:
            labels = torch.full_like(pixel_labels, IGNORE_INDEX)
        # The loss reads `lm_head.weight` directly. FSDP keeps it unsharded only from a forward call of the head until
        # that call's backward pass, so both branches call the head exactly once.
        if labels is None or logits_to_keep is not None:
            states = slice_logits_to_keep(hidden_states, 0 if logits_to_keep is None else logits_to_keep)
            fields["logits"] = self.lm_head(states)
        else:
            self.lm_head(hidden_states[:, :0])
        if labels is not None:
            counts = (text_count, pixel_count)
            fields |= self.compute_loss_terms(hidden_states, labels, pixel_labels, logits_to_keep, *counts)
        return PixelCausalLMOutput(**fields)
