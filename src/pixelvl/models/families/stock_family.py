"""The base class of the families whose models are defined in transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers.utils import ModelOutput

from pixelvl.models.chat.rendering import ChatRenderer
from pixelvl.models.chat.training_sequences import TrainingSequence, build_training_sequences, create_answer_mask
from pixelvl.models.collation import append_tokens
from pixelvl.models.families.base import EncodedSequence, Expansions, Family, TowerSize
from pixelvl.models.families.stock_processing import run_processor, tokenize_expanded_text
from pixelvl.models.families.stock_tower import replace_tower, run_square_view_tower
from pixelvl.models.families.stock_video import sample_frames, set_max_frames
from pixelvl.models.families.views import PIXEL_VALUE_NAMES, PlaceholderViews, View, create_pixel_targets
from pixelvl.models.messages import Conversation, count_media
from pixelvl.models.protocols import Inputs, Model, ModelConfig, Processor
from pixelvl.models.tower_cache import TowerCache
from pixelvl_core.attention.packing import create_packed_mask
from pixelvl_core.errors import InputError


class StockFamily(Family):
    """A family of transformers models. A subclass lists its modules in `paths` and implements `extract_views`.

    Attributes:
        needs_fixed_frame_count: Whether all videos of a batch must have the same number of frames.
        tiles_only_single_images: Whether the processor tiles an image only if it is the conversation's only one.
        normalizes_last_tower_layer: Whether `vision_feature_layer=-1` means the tower's output after its final norm.
    """

    is_stock = True
    needs_remote_code = False
    stores_pixel_head_separately = True
    accepts_any_chat_template = True
    keeps_source_settings = True
    paths = {
        "model.language_model": "language_model",
        "model.multi_modal_projector": "projector",
        "model.vision_tower": "vision_tower",
    }
    needs_fixed_frame_count = False
    tiles_only_single_images = False
    normalizes_last_tower_layer = False

    # The model

    def get_recipe_sections(self, config: ModelConfig) -> list[str]:
        return ["stock"]

    def get_tower_size(self, config: ModelConfig) -> TowerSize:
        tower = config.vision_config
        patches_per_token = self.get_patches_per_token(config)
        return TowerSize(tower.num_hidden_layers, tower.hidden_size, tower.intermediate_size, patches_per_token)

    def get_patches_per_token(self, config: ModelConfig) -> int:
        """Return the number of the tower's patches that the projector merges into one token."""
        return 1

    def require_trainable(self, config: ModelConfig, pixel_supervision: bool) -> None:
        if config.is_encoder_decoder:
            raise InputError(f"{config.model_type} is an encoder-decoder model. Only decoder-only models can train.")
        if pixel_supervision and not self.supports_pixel_targets:
            raise InputError(
                f"Pixel supervision does not support this {config.model_type} model: the pixels that each image token "
                "covers are unknown. Use the lora or sft recipe, or a family that docs/families.md lists."
            )

    def to_stock(self, model: Model, processor: Processor) -> tuple[Model, Processor]:
        return model, processor

    def get_packing_inputs(self, config: ModelConfig, sequence_lengths: list[int]) -> Inputs:
        if not self.supports_packing and len(sequence_lengths) > 1:
            raise InputError(f"Sequences cannot be packed for a {config.model_type} model. Pass a padded batch.")
        mask = create_packed_mask(config.get_text_config(), sequence_lengths)
        return {} if mask is None else {"attention_mask": mask}

    def cast_pixel_values(self, inputs: Inputs, dtype: torch.dtype) -> Inputs:
        return inputs | {name: value.to(dtype) for name, value in inputs.items() if name.startswith("pixel_values")}

    def has_frozen_tower(self, base_model: Model) -> bool:
        parameters = base_model.named_parameters(prefix="model")
        trained_parts = (self.get_part(name) for name, parameter in parameters if parameter.requires_grad)
        return self.supports_tower_cache and self.tower not in trained_parts

    @contextmanager
    def reuse_tower_features(self, base_model: Model, cache: TowerCache) -> Iterator[TowerCache]:
        path = self.get_paths(self.tower)[0].removeprefix("model.")
        run_cached = partial(self.run_cached_tower, base_model, base_model.get_submodule(path), cache)
        with replace_tower(base_model, path, run_cached):
            yield cache

    def run_cached_tower(
        self, base_model: Model, tower: nn.Module, cache: TowerCache, /, *args: Any, **kwargs: Any
    ) -> ModelOutput:
        """Replace a call of the tower.

        Args:
            base_model: The model that calls the tower.
            tower: The original tower.
            cache: The features of earlier views.
            *args: The call's positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            The fields of the tower's output that `base_model` reads.
        """
        feature_layer = getattr(base_model.config, "vision_feature_layer", [])
        layers = [feature_layer] if isinstance(feature_layer, int) else feature_layer
        if feature_layer == -1 and self.normalizes_last_tower_layer:
            layers = []
        return run_square_view_tower(tower, cache, layers, *args, **kwargs)

    # The processor

    def extract_views(self, processor: Processor, inputs: Inputs, kind: str) -> list[View]:
        """Recover the pixels that the placeholders of one conversation cover.

        Args:
            processor: The model's processor.
            inputs: Its outputs for that conversation.
            kind: "image" or "video".

        Returns:
            The views, in the order of their placeholders.
        """
        raise NotImplementedError

    def require_supported_media(self, conversation: Conversation) -> None:
        """Raise `InputError` if the processor cannot encode this combination of images and videos."""

    @property
    def reports_expansions(self) -> bool:
        """Whether the processor's reported expansions are complete, which is tested for each known family."""
        return self.supports_pixel_targets

    def encode_prompt(
        self, processor: Processor, conversation: Conversation, *, pixel_patches: bool = False, **options: Any
    ) -> EncodedSequence:
        renderer = ChatRenderer(processor)
        messages = renderer.normalize_conversation(conversation)
        text = renderer.render_messages(messages, add_generation_prompt=True)
        return self._encode_text(renderer, text, messages, pixel_patches, **options)

    def encode_answers(
        self, processor: Processor, conversation: Conversation, *, pixel_patches: bool = False
    ) -> list[EncodedSequence]:
        renderer = ChatRenderer(processor)
        sequences = self._build_sequences(renderer, conversation)
        encoded = []
        for sequence in sequences:
            has_patches = pixel_patches and sequence is sequences[-1]  # which has every image
            inputs, expansions, _ = self._encode_text(renderer, sequence.text, sequence.messages, has_patches)
            inputs = append_tokens(inputs, sequence.appended_ids)
            encoded.append(
                EncodedSequence(inputs, expansions, create_answer_mask(renderer, sequence, inputs["input_ids"][0]))
            )
        return encoded

    def tokenize_prompt(self, processor: Processor, conversation: Conversation, expansions: Expansions) -> list[int]:
        renderer = ChatRenderer(processor)
        text = renderer.render_messages(renderer.normalize_conversation(conversation), add_generation_prompt=True)
        return tokenize_expanded_text(renderer, text, expansions)

    def count_training_tokens(
        self, processor: Processor, conversation: Conversation, expansions: Expansions
    ) -> int | None:
        renderer = ChatRenderer(processor)
        token_count = 0
        for sequence in self._build_sequences(renderer, conversation):
            image_count, video_count = count_media(sequence.messages, "image"), count_media(sequence.messages, "video")
            if self.tiles_only_single_images and image_count < len(expansions.images):
                return None
            used_expansions = Expansions(expansions.images[:image_count], expansions.videos[:video_count])
            token_count += len(tokenize_expanded_text(renderer, sequence.text, used_expansions))
            token_count += len(sequence.appended_ids)
        return token_count

    def get_target_views(self, processor: Processor, image: Image.Image) -> tuple[Inputs, list[Tensor]]:
        conversation = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": ""}]}]
        inputs = self.encode_prompt(processor, conversation, pixel_patches=True).inputs
        del inputs["pixel_patches"]
        views = self.extract_views(processor, inputs, "image")
        return inputs, [view.extract_patches(processor.image_processor) for view in views]

    def load_video(self, processor: Processor, video: Any, num_frames: int | None) -> list[Image.Image]:
        return sample_frames(processor, video, num_frames, repeat_to_max=self.needs_fixed_frame_count)

    def set_num_frames(self, processor: Processor, num_frames: int) -> None:
        set_max_frames(processor, num_frames)

    def _build_sequences(self, renderer: ChatRenderer, conversation: Conversation) -> list[TrainingSequence]:
        return build_training_sequences(renderer, conversation, splits_at_images=self.tiles_only_single_images)

    def _encode_text(
        self, renderer: ChatRenderer, text: str, conversation: Conversation, pixel_patches: bool, **options: Any
    ) -> EncodedSequence:
        self.require_supported_media(conversation)
        encoded = run_processor(renderer, text, conversation, options, with_expansions=self.reports_expansions)
        if pixel_patches:
            encoded.inputs.update(self._create_pixel_targets(renderer.processor, encoded.inputs))
        return encoded

    def _create_pixel_targets(self, processor: Processor, inputs: Inputs) -> dict[str, Tensor]:
        token_ids = dict(zip(("image", "video"), self.get_placeholder_ids(processor), strict=False))
        placeholder_views = []
        for kind, input_name in PIXEL_VALUE_NAMES.items():
            if input_name in inputs:
                views = self.extract_views(processor, inputs, kind)
                media_processor = getattr(processor, f"{kind}_processor")
                placeholder_views.append(PlaceholderViews(token_ids[kind], views, media_processor))
        return create_pixel_targets(inputs["input_ids"][0], placeholder_views)
