"""The interface through which trainers, generation and export use a model of any family."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.utils import ModelOutput

from pixelvl.models.batches import Batch, PackedBatch
from pixelvl.models.collation import slice_tokens
from pixelvl.models.families import get_model_family
from pixelvl.models.families.base import EncodedSequence
from pixelvl.models.forward_hooks import ForwardHooks, ForwardRequest
from pixelvl.models.frozen_copy import create_frozen_copy
from pixelvl.models.losses import LossOutput, compute_router_loss, score_targets
from pixelvl.models.messages import Conversation
from pixelvl.models.model_state import PixelState, get_model_state, get_pixel_state, register_model
from pixelvl.models.protocols import Inputs, Model, ModelConfig, Processor, unwrap_adapter
from pixelvl.models.serialization.pixel_head_files import load_pixel_head
from pixelvl.models.serialization.saving import get_default_save_dtype, save_model
from pixelvl.models.tower_cache import TowerCache
from pixelvl_core.attention.segmented_sdpa import disable_cudnn_attention, use_segmented_sdpa
from pixelvl_core.loss.joint_loss import IGNORE_INDEX, compute_log_probs, count_targets
from pixelvl_core.tensor_transfer import to_device

Result = TypeVar("Result")

_GENERATE_ONLY_SETTINGS = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "sequence_bias",
)


class VisionLanguageModel:
    """A Hugging Face model with its processor, its family and an optional pixel head.

    Wrapping is cheap and does not change the model. Wrappers of one model share its pixel head.

    Args:
        model: UVU, HaploVL or a stock image-text-to-text model, or a `PeftModel` around one.
        processor: The model's processor.

    Attributes:
        transformers_model: `model` without its `PeftModel` wrapper.
        family: The model's capabilities, and the code that differs between architectures.
    """

    def __init__(self, model: Model, processor: Processor) -> None:
        self.model, self.processor = model, processor
        self.transformers_model = unwrap_adapter(model)
        self.family = get_model_family(model.config)
        self._hooks = ForwardHooks(model, self.transformers_model.base_model)
        self._tower_cache: TowerCache | None = None

    @property
    def config(self) -> ModelConfig:
        return self.transformers_model.config

    @property
    def device(self) -> torch.device:
        return self.transformers_model.device

    @property
    def pixel_state(self) -> PixelState:
        """The pixel head, the codebook and their settings."""
        return get_pixel_state(self.transformers_model)

    def encode_prompt(self, conversation: Conversation) -> EncodedSequence:
        """Encode a conversation, whose media are decoded, up to where the next answer starts."""
        return self.family.encode_prompt(self.processor, conversation)

    def encode_answers(self, conversation: Conversation) -> list[EncodedSequence]:
        """Encode the sequences that train the answers of a conversation, whose media are decoded."""
        return self.family.encode_answers(self.processor, conversation)

    def compute_position_ids(self, inputs: Inputs) -> Tensor:
        """Return the [..., batch, length] positions of padded inputs. It does not use the device."""
        return self.family.compute_position_ids(self.transformers_model, inputs)

    def compute_loss(
        self,
        batch: Batch,
        *,
        wrapper: nn.Module | None = None,
        text_count: Tensor | int | None = None,
        pixel_count: Tensor | int | None = None,
        logits_to_keep: int | Tensor | None = None,
        with_router_loss: bool = False,
    ) -> LossOutput:
        """Compute the text loss, plus the weighted image loss if the batch has `pixel_labels`.

        Args:
            batch: The sequences and their targets.
            wrapper: The DDP, FSDP or compiled module around `model`, if there is one.
            text_count: The divisor of the summed text loss. Defaults to the batch's number of text targets.
            pixel_count: The same for the image loss.
            logits_to_keep: The columns whose logits to return, or 0 for all.
            with_router_loss: Also compute the load-balancing loss of a mixture of experts.

        Returns:
            The loss and its terms.
        """
        labels = batch.require_labels()

        def apply_heads(output: ModelOutput, base_output: ModelOutput) -> LossOutput:
            if self.family.has_plain_head:
                fields = self.pixel_state.compute_loss_terms(
                    base_output.last_hidden_state, labels, batch.pixel_labels, logits_to_keep, text_count, pixel_count
                )
            else:
                log_probs, is_correct = score_targets(output.logits, labels)
                divisor = torch.as_tensor(count_targets(labels) if text_count is None else text_count)
                loss = -log_probs.sum() / divisor.clamp(min=1)
                fields = {"loss": loss, "text_loss": loss.detach(), "text_correct": is_correct.sum()}
            if with_router_loss and (router_logits := base_output.get("router_logits")):
                mask = batch.inputs.get("attention_mask")
                mask = None if mask is None else to_device(mask, self.device)
                fields["aux_loss"] = compute_router_loss(self.config, router_logits, mask)
            return LossOutput(logits=None if logits_to_keep is None else output.logits, **fields)

        base_inputs = {"output_router_logits": True} if with_router_loss else {}
        return self._run_forward(batch, apply_heads, wrapper, logits_to_keep, base_inputs)

    def compute_token_log_probs(self, batch: Batch, *, wrapper: nn.Module | None = None) -> Tensor:
        """Compute the log-probability of each text target, under the text head alone.

        Args:
            batch: The sequences and their `labels`.
            wrapper: The DDP, FSDP or compiled module around `model`, if there is one.

        Returns:
            Differentiable values with the shape of `labels`, and 0 where there is no target.
        """
        labels = batch.require_labels()
        is_target = torch.nn.functional.pad(labels[:, 1:] != IGNORE_INDEX, (1, 0))

        def apply_heads(output: ModelOutput, base_output: ModelOutput) -> Tensor:
            if self.family.has_plain_head:
                head, softcap = self.pixel_state.lm_head, self.pixel_state.logit_softcap
                log_probs = compute_log_probs(base_output.last_hidden_state, labels, head, softcap)
            else:
                log_probs, _ = score_targets(output.logits, labels)
            indices = to_device(is_target.flatten().nonzero()[:, 0], log_probs.device)
            return log_probs.new_zeros(labels.numel()).index_copy(0, indices, log_probs).view(labels.shape)

        return self._run_forward(batch, apply_heads, wrapper)

    def run_with_heads(
        self,
        batch: Batch,
        apply_heads: Callable[[ModelOutput, ModelOutput], Result],
        *,
        wrapper: nn.Module | None = None,
        base_inputs: Inputs | None = None,
    ) -> Result:
        """Run the model, and compute a result within the same call, where DDP and FSDP expect weights to be used.

        Args:
            batch: The sequences.
            apply_heads: Maps the outputs of the model and of its base model to the result. The former has logits
                only if the family has no plain head.
            wrapper: The DDP, FSDP or compiled module around `model`, if there is one.
            base_inputs: Further arguments for the base model, such as a prepared `attention_mask`.

        Returns:
            The result of `apply_heads`.
        """
        return self._run_forward(batch, apply_heads, wrapper, base_inputs=base_inputs)

    def compute_hidden_states(self, batch: Batch) -> Tensor:
        """Return the [batch, length, hidden_size] inputs of the heads."""
        return self._run_forward(batch, lambda _, base_output: base_output.last_hidden_state)

    def compute_logits(self, batch: Batch, columns: Tensor) -> Tensor:
        """Return the [batch, len(columns), vocabulary] text logits."""
        logits = self._run_forward(batch, lambda output, _: output.logits, logits_to_keep=columns)
        return logits if self.family.has_plain_head else logits[:, columns]

    @torch.no_grad()
    def predict_patch_probabilities(self, batch: Batch) -> Iterator[Tensor]:
        """Yield, in chunks, the distribution over the codes of each patch of the batch's images."""
        pixel_state = self.pixel_state
        pixel_state.require_codebook()
        with self.expose_pixel_head():  # which moves it to the model's device
            hidden_states = self.compute_hidden_states(batch)
        yield from pixel_state.iter_patch_probabilities(
            hidden_states, pixel_state.get_pixel_predictor_indices(**batch.inputs)
        )

    def create_cache(self) -> Cache:
        """Return an empty key-value cache with the layout that the family needs."""
        return self.family.create_cache(self.config)

    def prefill(self, batch: Batch, cache: Cache) -> Tensor:
        """Read left-padded prompts, which have `position_ids`, into `cache`. Return the [batch, vocabulary] logits."""
        return self._run_forward(batch, lambda output, _: output.logits[:, -1], logits_to_keep=1, cache=cache)

    def decode(self, token_ids: Tensor, position_ids: Tensor, attention_mask: Tensor, cache: Cache) -> Tensor:
        """Append one token to each sequence in `cache`.

        Args:
            token_ids: [batch].
            position_ids: [..., batch, 1].
            attention_mask: [batch, length], for the cached tokens and the new one.
            cache: The cache that `prefill` filled.

        Returns:
            The [batch, vocabulary] logits of the next token.
        """
        inputs = {"input_ids": token_ids[:, None], "position_ids": position_ids, "attention_mask": attention_mask}
        return self.prefill(Batch(inputs=inputs), cache)

    def enable_slot_attention(self) -> bool:
        """Let attention take a `SegmentedMask`, and return whether `continue_sequences` then matches `generate`."""
        generation_config = self.transformers_model.generation_config
        if not self.family.cache_layout or any(getattr(generation_config, name) for name in _GENERATE_ONLY_SETTINGS):
            return False
        parts = ("language_model", self.family.tower) if self.family.tower_reads_text else ("language_model",)
        modules = [self.transformers_model.get_submodule(path) for path in self.family.get_paths(*parts)]
        return all(use_segmented_sdpa(module.config) for module in modules)

    def continue_sequences(
        self, inputs: Inputs, cache: Cache, forward: Callable[..., ModelOutput] | None = None
    ) -> Tensor:
        """Read further text tokens into `cache`.

        Args:
            inputs: `input_ids`, `position_ids`, a prepared `attention_mask` and `logits_to_keep`, on the device.
            cache: The state of the earlier tokens.
            forward: A compiled call of the model, if there is one.

        Returns:
            The [batch, kept positions, vocabulary] logits.
        """
        with self._use_tower_cache():  # under which a warm start has skipped its pre-decoder for the earlier tokens
            return (forward or self.model)(**inputs, cache=cache, use_cache=True).logits

    def remove_cached_inputs(self, inputs: Inputs, cache: Cache) -> Inputs:
        """Return one prompt's inputs without the tokens and media in `cache`, for UVU and HaploVL."""
        remaining_inputs = inputs | {"cache": cache}
        input_ids = remaining_inputs["input_ids"]
        self.transformers_model.match_media_to_prompt(input_ids, input_ids.shape[1], remaining_inputs)
        del remaining_inputs["cache"]
        new_tokens = slice(cache.get_seq_length(), None)
        return slice_tokens(remaining_inputs, new_tokens) | {"attention_mask": inputs["attention_mask"]}

    def get_suppressed_token_ids(self, inputs: Inputs) -> list[int]:
        """Return the ids that `generate` never emits after these inputs."""
        model = self.transformers_model
        placeholder_ids = [] if self.family.is_stock else model.get_suppressed_token_ids(inputs)
        return [*placeholder_ids, *(model.generation_config.suppress_tokens or ())]

    def generate(self, inputs: Inputs, **options: Any) -> Tensor:
        """Call the model's `generate` on `inputs`, which may be on the CPU."""
        inputs = self.family.cast_pixel_values(self._move_to_device(inputs), self.transformers_model.dtype)
        with self._use_tower_cache(), disable_cudnn_attention(self.device):
            return self.model.generate(**inputs, **options)

    @contextmanager
    def reuse_tower_features(self, cache: TowerCache) -> Iterator[TowerCache]:
        """Within the block, run the tower once for each view, unless it trains. An outer block keeps its cache."""
        outer_cache = self._tower_cache
        if outer_cache is None and self.family.can_reuse_tower_features(self.transformers_model.base_model, cache):
            self._tower_cache = cache
        try:
            yield outer_cache or cache
        finally:
            self._tower_cache = outer_cache

    @contextmanager
    def expose_pixel_head(self) -> Iterator[None]:
        """Within the block the pixel head is a submodule of the model, so optimizers, DDP and FSDP include it."""
        model, head = self.transformers_model, self.pixel_state.pixel_head
        with ExitStack() as stack:
            stack.enter_context(self._hooks.register_hooks())
            if head is not None and getattr(model, "pixel_head", None) is not head:
                if (device := self.pixel_state.lm_head.weight.device).type != "meta":
                    head.to(device)
                model.add_module("pixel_head", head)
                stack.callback(delattr, model, "pixel_head")
            yield

    def create_frozen_copy(self, dtype: torch.dtype | None, share_frozen: bool) -> Self:
        """Return a copy that training does not change. The arguments are those of `create_frozen_copy`."""
        frozen_model = create_frozen_copy(self.transformers_model, dtype, share_frozen)
        register_model(frozen_model, None)
        return type(self)(frozen_model, self.processor)

    def convert_to_stock(self) -> Self:
        """Return an equal model of a stock class, without a pixel head. This model must not be used afterwards."""
        sources = self.pixel_state.pixel_config.sources
        stock = type(self)(*self.family.to_stock(self.transformers_model, self.processor))
        stock.pixel_state.pixel_head = stock.pixel_state.codebook = None
        stock.pixel_state.pixel_config.sources = sources and sources[-1:]  # the original stock model
        return stock

    def save(self, directory: str | os.PathLike[str], dtype: torch.dtype | None = None, **options: Any) -> None:
        """Save the model or the adapter, the pixel head and the processor.

        Args:
            directory: The output directory.
            dtype: The dtype of a full model's weights. Defaults to a stock model's source's, or to the current one.
            **options: Passed to `save_pretrained`.
        """
        save_model(self.model, directory, dtype=dtype or get_default_save_dtype(self.model), **options)
        self.processor.save_pretrained(directory)

    @contextmanager
    def configure_trainer_saving(self, is_checkpoint: bool) -> Iterator[None]:
        """Within the block `Trainer` saves as `save` does, or with `is_checkpoint` so that it can resume exactly."""
        state = get_model_state(self.model)
        state.save_options = {"is_checkpoint": True} if is_checkpoint else {"dtype": get_default_save_dtype(self.model)}
        try:
            with self.expose_pixel_head():
                yield
        finally:
            state.save_options = {}

    def restore_pixel_head(self, checkpoint: Path) -> None:
        """Load a stock model's pixel head, which is not among the weights that `Trainer` restores."""
        load_pixel_head(self.pixel_state, checkpoint)

    def _run_forward(
        self,
        batch: Batch,
        apply_heads: Callable[[ModelOutput, ModelOutput], Result],
        wrapper: nn.Module | None = None,
        logits_to_keep: int | Tensor | None = None,
        base_inputs: Inputs | None = None,
        cache: Cache | None = None,
    ) -> Result:
        model_inputs, host_inputs = self.family.split_inputs(batch.inputs)
        inputs = self._move_to_device(model_inputs) | {"use_cache": cache is not None}
        if batch.device_input_ids is not None:
            inputs["input_ids"] = batch.device_input_ids
        if cache is not None:
            inputs = self.family.cast_pixel_values(inputs, self.transformers_model.dtype) | {"cache": cache}
        if self.family.has_plain_head:
            # The head is called even for no column, since FSDP gathers its weight only for a call.
            columns = torch.zeros(0, dtype=torch.int64) if logits_to_keep is None else logits_to_keep
            inputs |= self._move_to_device({"logits_to_keep": columns})

        def get_base_inputs() -> Inputs:
            # A compiled model would be traced again for each set of lengths.
            is_packed = isinstance(batch, PackedBatch) and not torch.compiler.is_compiling()
            packing_inputs = self.family.get_packing_inputs(self.config, batch.sequence_lengths) if is_packed else {}  # type: ignore[attr-defined]
            return host_inputs | packing_inputs | (base_inputs or {})

        with self._use_tower_cache(), disable_cudnn_attention(self.device):
            return self._hooks.run_request(wrapper or self.model, inputs, ForwardRequest(get_base_inputs, apply_heads))

    def _move_to_device(self, inputs: Inputs) -> Inputs:
        device = self.device
        return {
            name: to_device(value, device) if isinstance(value, Tensor) else value for name, value in inputs.items()
        }

    def _use_tower_cache(self) -> AbstractContextManager[object]:
        if self._tower_cache is None:
            return nullcontext()
        return self.family.reuse_tower_features(self.transformers_model.base_model, self._tower_cache)
