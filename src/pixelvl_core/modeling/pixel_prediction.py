"""Next-patch prediction from a decoder's hidden states: the codebook, the pixel head and the joint loss."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from pixelvl_core.errors import InputError
from pixelvl_core.loss.codebook_protocol import Codebook
from pixelvl_core.loss.joint_loss import IGNORE_INDEX, compute_joint_loss
from pixelvl_core.loss.pixel_head import AnyPixelHead, PixelHead
from pixelvl_core.loss.structured_head import StructuredPixelHead

PIXEL_HEADS: dict[str, type[AnyPixelHead]] = {"structured": StructuredPixelHead, "free": PixelHead}
_PROBABILITY_CHUNK_SIZE = 256  # patches


class PixelPredictionMixin:
    """Holds a codebook and a pixel head beside a text head.

    UVU and HaploVL inherit it. For a stock model, a separate object does.

    Attributes:
        pixel_config: The object with the pixel head's settings.
        pixel_head_dtype: The dtype of a new pixel head. None means that of the text head.
    """

    codebook_class: type[PreTrainedModel]
    config: PreTrainedConfig
    pixel_config: PreTrainedConfig
    pixel_head: AnyPixelHead | None
    pixel_head_dtype: torch.dtype | None = None
    codebook: PreTrainedModel
    lm_head: Any  # a subclass may provide these two as properties
    name_or_path: Any

    @property
    def placeholder_ids(self) -> list[int]:
        """The ids of the image and video tokens, which are never text targets."""
        token_ids = (getattr(self.config, f"{modality}_token_id", None) for modality in ("image", "video"))
        return [token_id for token_id in token_ids if token_id is not None]

    @property
    def logit_softcap(self) -> float | None:
        return getattr(self.config.get_text_config(), "final_logit_softcapping", None)

    def get_pixel_predictor_indices(self, input_ids: Tensor, **inputs: Any) -> list[Tensor]:
        """Find the position that predicts each patch.

        Args:
            input_ids: [batch, length].
            **inputs: The processor's other outputs.

        Returns:
            For each view, one index into the flattened batch per patch, or -1 if no position predicts the patch.
        """
        raise NotImplementedError

    def set_codebook(self, codebook: Codebook, *, new_head: bool = False, head_type: str | None = None) -> None:
        """Attach a copy of `codebook`, and create or extend the pixel head.

        Args:
            codebook: The codebook. An existing pixel head keeps its learned weights, so this must then be an update
                of the model's current codebook.
            new_head: Discard any existing pixel head, which allows an unrelated codebook.
            head_type: `"structured"` or `"free"`. Defaults to the existing head's type, or to `"structured"`.
        """
        text_weight = self.lm_head.weight
        old_head = None if new_head or self.codebook is None else self.pixel_head
        head_type = head_type or ("structured" if old_head is None else self.pixel_config.pixel_head_type)
        if head_type not in PIXEL_HEADS:
            raise InputError(f"There is no pixel head of the type {head_type!r}. Use structured or free.")
        fingerprint = codebook.fingerprint
        if old_head is not None:
            old_type = self.pixel_config.pixel_head_type
            if head_type != old_type or not codebook.is_descendant_of(self.codebook):
                raise InputError(
                    f"The model's {old_type} pixel head belongs to codebook {self.codebook.fingerprint}, and cannot "
                    f"become a {head_type} head for codebook {fingerprint}. Use an update of the model's codebook and "
                    "the same head type, or discard the head with new_head=True."
                )
        dtype = self.pixel_head_dtype or text_weight.dtype
        codebook_size = len(codebook.codewords)
        head: Any = PIXEL_HEADS[head_type](text_weight.shape[1], codebook_size).to(text_weight.device, dtype)
        if head_type == "structured":
            head.initialize_weights(codebook, old_head)
        elif old_head is None:
            head.initialize_weights(text_weight, codebook.frequencies, codebook.compute_features())
        else:
            parents = self.codebook.encode_patches(codebook.codewords[len(self.codebook.codewords) :])
            head.initialize_from_head(old_head, parents, codebook.frequencies)
        self.pixel_config.pixel_head_type = head_type
        self.pixel_config.codebook_size = codebook_size
        self.pixel_config.codebook_fingerprint = fingerprint
        self.codebook = self.codebook_class.from_codewords(codebook.codewords, codebook.counts).to(text_weight.device)
        self.pixel_head = head

    def require_codebook(self) -> PreTrainedModel:
        """Return the model's `PixelCodebook`, or raise `InputError` if it has none."""
        if self.codebook is None:
            raise InputError(
                f"Model {self.name_or_path!r} has no codebook, so it cannot predict pixels. "
                "Train it with pixel supervision, or call `set_codebook`."
            )
        return self.codebook

    def pixel_labels(self, input_ids: Tensor, codebook: Codebook | None = None, **inputs: Any) -> Tensor:
        """Build the `pixel_labels` argument of `forward`.

        Args:
            input_ids: [batch, length].
            codebook: A copy of the model's codebook, for example on another device. Defaults to the model's.
            **inputs: The processor's other outputs, created with `return_pixel_patches=True`.

        Returns:
            [batch, length] labels with each patch's code just after the position that predicts it, and -100 elsewhere.
        """
        codebook = codebook or self.require_codebook()
        labels = torch.full_like(input_ids, IGNORE_INDEX)
        view_predictors = self.get_pixel_predictor_indices(input_ids, **inputs)
        if not view_predictors:
            return labels
        patches = [inputs[key] for key in ("pixel_patches", "pixel_patches_videos") if key in inputs]
        if not patches:
            raise InputError("The inputs have no pixel_patches. Call the processor with return_pixel_patches=True.")
        predictors = torch.cat(view_predictors)
        codes = codebook.encode_patches(torch.cat(patches)).to(labels.device)
        is_predicted = predictors >= 0
        return labels.flatten().index_copy(0, predictors[is_predicted] + 1, codes[is_predicted]).view_as(labels)

    def require_pixel_head(self) -> AnyPixelHead:
        """Return the pixel head, or raise `InputError` if the model has no codebook."""
        self.require_codebook()
        return self.pixel_head  # type: ignore[return-value]

    @torch.no_grad()
    def iter_patch_probabilities(self, hidden_states: Tensor, predictors: list[Tensor]) -> Iterator[Tensor]:
        """Yield the [chunk_size, K] code distributions at `predictors`. An index of -1 gets the code frequencies."""
        frequencies, pixel_head = self.require_codebook().frequencies, self.require_pixel_head()
        hidden_states = hidden_states.flatten(0, 1)
        for indices in torch.cat(predictors).split(_PROBABILITY_CHUNK_SIZE):
            probabilities = pixel_head(hidden_states[indices.to(hidden_states.device)]).float().softmax(1)
            is_predicted = (indices >= 0)[:, None].to(probabilities.device)
            yield probabilities.where(is_predicted, frequencies.to(probabilities))

    def compute_loss_terms(
        self,
        hidden_states: Tensor,
        labels: Tensor,
        pixel_labels: Tensor | None,
        logits_to_keep: int | Tensor | None,
        text_count: Tensor | int | None,
        pixel_count: Tensor | int | None,
    ) -> dict[str, Tensor]:
        """Return the loss fields of `PixelCausalLMOutput`. The arguments are those of a model's `forward`."""
        terms = {}
        if pixel_labels is not None:
            pixel_head = self.require_pixel_head()
            if isinstance(logits_to_keep, Tensor):
                states = hidden_states[:, logits_to_keep]
                no_targets = torch.full((states.shape[0] * states.shape[1],), IGNORE_INDEX)
                logsumexp, _ = pixel_head(states.flatten(0, 1), no_targets)
                terms["pixel_logsumexp"] = logsumexp.view(states.shape[:2]).clone()
        labels = labels.masked_fill(torch.isin(labels, labels.new_tensor(self.placeholder_ids)), IGNORE_INDEX)
        heads = (self.lm_head, pixel_labels, self.pixel_head)
        loss = compute_joint_loss(hidden_states, labels, *heads, text_count, pixel_count, self.logit_softcap)
        return terms | {
            "loss": loss.text + self.pixel_config.image_loss_weight * loss.image,
            "text_loss": loss.text.detach(),
            "image_loss": loss.image.detach(),
            "text_correct": loss.text_correct,
        }
