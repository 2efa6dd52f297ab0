"""The student of stage 1, and its losses."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity
from transformers import AutoModelForImageTextToText, GenerationConfig
from transformers.utils import cached_file

from modeling_haplovl import HaploVLModel
from modeling_haplovl.layers.patch_indices import get_patch_indices
from pixelvl.adapter_files import read_adapter_config
from pixelvl.models.batches import Batch
from pixelvl.models.families import get_model_family
from pixelvl.models.protocols import ModelConfig
from pixelvl.utils.names import resolve_location
from pixelvl.utils.rounding import round_stochastically
from pixelvl_core.errors import InputError
from pixelvl_core.loss.blockwise_softmax import compute_blockwise_logits
from pixelvl_core.loss.joint_loss import IGNORE_INDEX
from pixelvl_core.pretrained.loading import Location, load_config, load_pretrained
from pixelvl_core.pretrained.shards import StoredTensors, save_in_shards
from pixelvl_core.tensor_transfer import select_masked, to_device

_HEADS_FILE_NAME = "distillation_heads.safetensors"
_MAX_SHARD_BYTES = 5 * 10**9


class DistillationHeads(nn.Module):
    """The vision head and the temperature. The text head is the model's connector, so stage 2 starts from it."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.vision = nn.Linear(hidden_size, hidden_size, bias=False)
        nn.init.eye_(self.vision.weight)
        self.log_temperature = nn.Parameter(torch.zeros(()))


class Student(nn.Module):
    """HaploVL's pre-decoder, connector and frozen embedding table, with the distillation heads.

    Args:
        model: The base model, without language model blocks.
        location: The source model, from which the heads of an earlier run and the untrained weights are read.
    """

    def __init__(self, model: HaploVLModel, location: Location) -> None:
        super().__init__()
        self.model, self.location, self.config = model, location, model.config
        model.language_model.requires_grad_(False)
        self.heads = DistillationHeads(model.config.pre_config.hidden_size).to(model.dtype)
        if file := cached_file(location, _HEADS_FILE_NAME, _raise_exceptions_for_missing_entries=False):
            self.heads.load_state_dict(load_file(file))

    def activation_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        self.model.activation_checkpointing_enable(*args, **kwargs)

    def get_input_embeddings(self) -> nn.Module:
        return self.model.get_input_embeddings()

    def find_patch_indices(self, inputs: dict[str, Any]) -> Tensor:
        """Return the indices of all patches in the flattened batch."""
        views = get_patch_indices(self.config, **inputs)
        return torch.cat([inputs["input_ids"][0, :0], *(view.flatten() for view in views)])

    def forward(self, batch: Batch, teacher_features: Tensor) -> dict[str, Tensor]:
        """Compute the loss terms.

        Args:
            batch: Its `labels` are the text tokens at their own positions.
            teacher_features: [patches, hidden_size].

        Returns:
            The three losses and the number of correct tokens, each summed over the batch.
        """
        device, labels = self.model.device, batch.require_labels()
        device_inputs, host_inputs = get_model_family(self.config).split_inputs(batch.inputs)
        device_inputs = {name: to_device(value, device) for name, value in device_inputs.items()}
        states = self.model(**device_inputs, **host_inputs, use_cache=False).pre_decoder_state
        patch_states = self.heads.vision(states.flatten(0, 1)[to_device(self.find_patch_indices(batch.inputs), device)])
        is_text = labels != IGNORE_INDEX
        text_states = self.model.connector.proj(select_masked(states, is_text))
        tokens = to_device(labels[is_text], device)
        embeddings = self.model.get_input_embeddings().weight
        token_losses, correct = compute_current_token_loss(text_states, tokens, embeddings, self.heads.log_temperature)
        return {
            "vision_loss": compute_vision_loss(patch_states, teacher_features).sum(),
            "feature_loss": compute_feature_loss(text_states, embeddings[tokens]).sum(),
            "current_token_loss": token_losses.sum(),
            "current_token_accuracy": correct.sum(),
        }

    def save_full_model(self, directory: Path) -> None:
        """Save a complete HaploVL in the source's dtypes, with its other weights copied, and the heads beside it."""
        stored, trained = StoredTensors(self.location), self.state_dict()
        trained = {name: tensor for name, tensor in trained.items() if ".language_model." not in name}
        with torch.device("meta"):
            full_model = AutoModelForImageTextToText.from_config(load_config(self.location))
        full_model.generation_config = GenerationConfig.from_pretrained(self.location)
        tensors = (
            (name, round_stochastically(trained[name], stored[name].dtype, name) if name in trained else stored[name])
            for name in stored.shapes
        )
        save_file(self.heads.state_dict(), directory / _HEADS_FILE_NAME)
        save_in_shards(full_model, tensors, directory, _MAX_SHARD_BYTES)


def require_distillable(config: ModelConfig | None, location: Location) -> None:
    """Raise `InputError` unless `config` is that of a HaploVL built from a ViT and a language model."""
    if config is None or config.model_type != "haplovl" or config.pre_config.gated_fusion or not config.text_projector:
        raise InputError(
            "Distillation is for a model from `pixelvl init haplovl --vision ID --llm ID`, and "
            f"{str(location)!r} is not one. Train it with sft or lora."
        )


def load_student(location: Location, **kwargs: Any) -> Student:
    """Load a HaploVL without reading its language model's blocks.

    Args:
        location: The model's directory or Hub id.
        **kwargs: Passed to `from_pretrained`.

    Returns:
        The student.
    """
    config: Any = None if read_adapter_config(location) else load_config(location)
    require_distillable(config, location)
    config.text_config.num_hidden_layers = 0
    if hasattr(config.text_config, "layer_types"):
        config.text_config.layer_types = []
    return Student(
        load_pretrained(HaploVLModel, resolve_location(location), config=config, **kwargs), resolve_location(location)
    )


def compute_vision_loss(states: Tensor, targets: Tensor) -> Tensor:
    """L_v = 1 - cos(Hv, Tv), for each position. H is the student's state after a head, and T its target."""
    return 1 - cosine_similarity(states.float(), targets.float())


def compute_feature_loss(states: Tensor, targets: Tensor) -> Tensor:
    """L_feat = 1 + ||Ht - Tt|| - cos(Ht, Tt). The norm is not squared."""
    return compute_vision_loss(states, targets) + (states.float() - targets.float()).norm(dim=1)


def compute_current_token_loss(
    states: Tensor, tokens: Tensor, embeddings: Tensor, log_temperature: Tensor
) -> tuple[Tensor, Tensor]:
    """L_ctp, the cross-entropy of Ht W^T / tau against the position's own token, and whether that is the argmax."""
    scaled_states = states / log_temperature.exp().to(states.dtype)
    logsumexp, target_logits, is_correct = compute_blockwise_logits(scaled_states, tokens, embeddings)
    return logsumexp - target_logits, is_correct
