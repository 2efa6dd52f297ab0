"""Both models' additions to `generate`."""

from collections.abc import Mapping
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    GenerationMixin,
    LogitsProcessorList,
    MaxLengthCriteria,
    PreTrainedConfig,
    StoppingCriteriaList,
    SuppressTokensLogitsProcessor,
)
from transformers.generation.utils import GenerateOutput
from transformers.utils.deprecation import deprecate_kwarg

from pixelvl_core.errors import InputError

# For each modality: the name of its pixel input, then of its grid input, then of any other input with a row per view.
_MEDIA_INPUT_NAMES = {
    "image": ("pixel_values", "image_grid_thw", "image_sizes"),
    "video": ("pixel_values_videos", "video_grid_thw"),
}


def check_context_length(token_count: int, config: PreTrainedConfig) -> None:
    """Raise `InputError` if a prompt fills the context. The model would otherwise run on untrained positions."""
    context_length = config.get_text_config().max_position_embeddings
    if token_count >= context_length:
        raise InputError(
            f"The prompt has {token_count:,} tokens, and the model's context holds {context_length:,} with the answer. "
            "Use less text, or fewer images, tiles or frames."
        )


def get_input_modalities(inputs: Mapping[str, Any]) -> list[str]:
    """Return which of "image" and "video" are in the model's `inputs`, as pixels or as encoder outputs."""
    encoder_outputs = inputs.get("mm_encoder_outputs") or {}
    return [
        modality
        for modality, (pixels_name, *_) in _MEDIA_INPUT_NAMES.items()
        if inputs.get(pixels_name) is not None or encoder_outputs.get(modality)
    ]


# `generate` keeps one processor or criterion per class. These two are subclasses so as not to replace the caller's.
class SuppressPlaceholdersLogitsProcessor(SuppressTokensLogitsProcessor):
    """Sets the scores of placeholder and marker tokens to -inf."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        # The base class searches the entire vocabulary, which takes a tenth of a small model's decoding step.
        self.suppress_tokens: Tensor = self.suppress_tokens.to(scores.device, torch.int64)
        return scores.index_fill(-1, self.suppress_tokens, -torch.inf)


class ContextLengthCriteria(MaxLengthCriteria):
    """Stops generation at the model's context length."""


class PixelGenerationMixin(GenerationMixin):
    """Restricts `generate` to text tokens and to the context length, and skips media that is already in the cache."""

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        logits_processor: LogitsProcessorList | None = None,
        stopping_criteria: StoppingCriteriaList | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> GenerateOutput | Tensor:
        """Generate text. The arguments and the result are those of `transformers.GenerationMixin.generate`."""
        input_ids = kwargs.get("input_ids") if inputs is None else inputs
        prompt = kwargs.get("inputs_embeds") if input_ids is None else input_ids
        # The mask covers all tokens, whereas the prompt may contain only those that follow the cached ones.
        attention_mask = kwargs.get("attention_mask")
        total_length = next((tensor.shape[1] for tensor in (attention_mask, prompt) if tensor is not None), 1)
        check_context_length(total_length, self.config)
        if input_ids is not None:
            self.match_media_to_prompt(input_ids, total_length, kwargs)
        remaining_length = self.config.text_config.max_position_embeddings - total_length
        if kwargs.get("max_new_tokens"):  # a static cache is preallocated for `max_new_tokens`
            kwargs["max_new_tokens"] = min(kwargs["max_new_tokens"], remaining_length)
        processors = LogitsProcessorList([SuppressPlaceholdersLogitsProcessor(self.get_suppressed_token_ids(kwargs))])
        processors += logits_processor or []
        max_length = remaining_length + (0 if input_ids is None else input_ids.shape[1])
        criteria = [*(stopping_criteria or []), ContextLengthCriteria(max_length)]
        return super().generate(inputs, generation_config, processors, criteria, *args, **kwargs)

    def count_placeholders(self, modality: str, inputs: Mapping[str, Any]) -> list[int]:
        """Return the number of placeholder tokens of each view, or each video, in the processor's `inputs`."""
        raise NotImplementedError

    def get_suppressed_token_ids(self, inputs: Mapping[str, Any]) -> list[int]:
        """Return the ids that `generate` must not emit for these `inputs`."""
        return [*self.placeholder_ids, *(self.config.marker_token_ids or [])]

    def match_media_to_prompt(self, input_ids: Tensor, total_length: int, inputs: dict[str, Any]) -> None:
        """Remove cached media from `inputs`, and check that no uncached placeholder lacks its media."""
        cached_length = 0 if inputs.get("cache") is None else int(inputs["cache"].get_seq_length())
        encoder_outputs = inputs.get("mm_encoder_outputs") or {}
        for modality in _MEDIA_INPUT_NAMES.keys() & self.input_modalities:
            is_placeholder = input_ids == getattr(self.config, f"{modality}_token_id")
            positions = is_placeholder.nonzero()[:, 1] + total_length - input_ids.shape[1]
            if all(inputs.get(name) is not None for name in _MEDIA_INPUT_NAMES[modality][:2]):
                self._drop_cached_media(modality, inputs, positions < cached_length)
            elif (positions >= cached_length).any() and not encoder_outputs.get(modality):
                raise InputError(
                    f"The text has {len(positions)} {modality} tokens, but no {modality}s were passed. "
                    "Pass all of the processor's outputs."
                )

    def _drop_cached_media(self, modality: str, inputs: dict[str, Any], is_cached: Tensor) -> None:
        """Remove the fully cached views from `inputs`. `is_cached` has one entry per placeholder."""
        if not is_cached.any():
            return
        placeholder_counts = self.count_placeholders(modality, inputs)
        if sum(placeholder_counts) != len(is_cached):  # the caller has already removed the cached media
            return
        is_uncached_view = [not view.all() for view in is_cached.split(placeholder_counts)]
        pixels_name, grid_name, *_ = _MEDIA_INPUT_NAMES[modality]
        media_inputs = {name: inputs.pop(name) for name in _MEDIA_INPUT_NAMES[modality] if name in inputs}
        if any(is_uncached_view):
            views = media_inputs.pop(pixels_name).split(media_inputs[grid_name].prod(1).tolist())
            inputs[pixels_name] = torch.cat(list(compress(views, is_uncached_view)))
            inputs |= {name: torch.as_tensor(rows)[is_uncached_view] for name, rows in media_inputs.items()}
