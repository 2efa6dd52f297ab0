"""The interface that each model family implements."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import Cache, DynamicCache

from pixelvl.models.messages import Conversation
from pixelvl.models.protocols import Inputs, Model, ModelConfig, Processor
from pixelvl.models.tower_cache import TowerCache
from pixelvl_core.errors import InputError
from pixelvl_core.processing.view_layout import Size
from pixelvl_core.video.loading import DEFAULT_FRAME_COUNT, load_frames


class Expansions(NamedTuple):
    """The text that replaces the marker of each of a conversation's images and videos."""

    images: list[str]
    videos: list[str]


class EncodedSequence(NamedTuple):
    """One encoded sequence.

    Attributes:
        inputs: The processor's outputs, as a batch of one.
        expansions: The expansions of its media markers, or None if the processor does not report them.
        answer_mask: [length], whether each token belongs to a trained answer. None for a prompt.
    """

    inputs: Inputs
    expansions: Expansions | None
    answer_mask: Tensor | None = None


class TowerSize(NamedTuple):
    """The dimensions of a vision tower, from which its activation memory is estimated."""

    layer_count: int
    hidden_size: int
    intermediate_size: int
    patches_per_token: int


class Family(ABC):
    """The capabilities of a group of architectures, and the code that differs between them.

    An optimization is enabled only for a family whose tests show that it changes no result. In the conversations that
    these methods take, an image is a PIL image and a video is a list of frames.

    Attributes:
        model_types: The family's values of `config.model_type`.
        processor_classes: The names of its processor classes.
        paths: The part, such as "projector", of each module path. The longest matching path applies.
        tower: The part that encodes images.
        single_view_options: Processor options that give an image one view.
        is_stock: Whether the model class is defined in transformers.
        needs_remote_code: Whether a checkpoint loads only with `trust_remote_code=True` or with PixelVL.
        has_plain_head: Whether the logits are `lm_head` of the last hidden state, followed at most by a softcap.
        stores_pixel_head_separately: Whether the pixel head is saved outside the model's weights.
        accepts_any_chat_template: Whether the processor works with a template that PixelVL did not generate.
        keeps_source_settings: Whether a trained model keeps its source's configuration and generation settings.
        tower_reads_text: Whether the tower's features can depend on the text.
        supports_pixel_targets: Whether the pixels that each image token covers are known.
        supports_packing: Whether several sequences can share one row without affecting each other.
        cache_layout: The state that the engine stores for a sequence: only keys and values, or also a recurrent
            state. None if the engine must use the model's own cache.
        supports_prefix_reuse_with_media: Whether a cached prefix can be continued with further images or videos.
        supports_tower_cache: Whether the tower's features can be cached for each view.
    """

    model_types: tuple[str, ...] = ()
    processor_classes: tuple[str, ...] = ()
    paths: dict[str, str]
    tower = "vision_tower"
    single_view_options: dict[str, Any] = {}
    is_stock = False
    needs_remote_code = True
    has_plain_head = True
    stores_pixel_head_separately = False
    accepts_any_chat_template = False
    keeps_source_settings = False
    tower_reads_text = False
    supports_pixel_targets = True
    supports_packing = True
    cache_layout: Literal["key_value", "recurrent"] | None = "key_value"
    supports_prefix_reuse_with_media = False
    supports_tower_cache = True

    def matches_config(self, config: ModelConfig) -> bool:
        """Whether a model with `config` belongs to this family."""
        return config.model_type in self.model_types

    # The model

    @property
    def parts(self) -> tuple[str, ...]:
        """The names of the parts that can be trained separately."""
        return tuple(dict.fromkeys(self.paths.values()))

    def get_part(self, name: str) -> str | None:
        """Find the part that contains a module or a parameter.

        Args:
            name: Its name in the model, or in a `PeftModel` around the model.

        Returns:
            The part, or None for a module of no part, such as `lm_head` or an audio tower.
        """
        name = name.removeprefix("base_model.model.") + "."
        matching_paths = [path for path in self.paths if name.startswith(f"{path}.")]
        return self.paths[max(matching_paths, key=len)] if matching_paths else None

    def get_paths(self, *parts: str) -> list[str]:
        """Return the paths of the modules that make up `parts`."""
        return [path for path, part in self.paths.items() if part in parts]

    def get_unquantized_module_pattern(self) -> str:
        """Return a regular expression for each module outside the language model, including those of no part."""
        language_model_paths = "|".join(re.escape(path) for path in self.get_paths("language_model"))
        return rf"(?!(?:{language_model_paths})(?:\.|$)).+"

    def get_language_model(self, model: Model) -> Any:
        """Return the text decoder of `model`, without `lm_head`."""
        return model.get_submodule(self.get_paths("language_model")[0])

    def get_sharded_blocks(self, model: Model) -> list[nn.Module]:
        """Return one block of each class that FSDP should wrap.

        The tower's blocks are excluded, since each rank may run them a different number of times.
        """
        module_lists = [
            module for module in self.get_language_model(model).modules() if isinstance(module, nn.ModuleList)
        ]
        decoder_layers = max(module_lists, key=len)
        return [decoder_layers[0]]

    def has_pixel_skip(self, config: ModelConfig) -> bool:
        """Whether the model has a pixel skip connection."""
        return False

    def has_fusion_gates(self, config: ModelConfig) -> bool:
        """Whether the model has fusion gates."""
        return False

    def get_box_format_name(self, config: ModelConfig) -> str:
        """Return the name of the `BoxFormat` that the model was pre-trained with."""
        return "fractions"

    @abstractmethod
    def get_recipe_sections(self, config: ModelConfig) -> list[str]:
        """Return the sections of a recipe that apply. A later section overrides an earlier one."""

    @abstractmethod
    def get_tower_size(self, config: ModelConfig) -> TowerSize:
        """Return the dimensions of the tower."""

    def require_trainable(self, config: ModelConfig, pixel_supervision: bool) -> None:  # noqa: B027
        """Raise `InputError` if the trainer does not support the model, with or without `pixel_supervision`."""

    def require_exportable(self, config: ModelConfig, processor: Processor) -> None:  # noqa: B027
        """Raise `InputError` if `config` or `processor` has no stock equivalent. It needs no weights."""

    @abstractmethod
    def to_stock(self, model: Model, processor: Processor) -> tuple[Model, Processor]:
        """Return an equivalent model of a stock class, and its processor. It may modify `model`."""

    def compute_position_ids(self, model: Model, inputs: Inputs) -> Tensor:
        """Compute the positions of a padded batch.

        Args:
            model: The model, or a `PeftModel` around it.
            inputs: The processor's outputs, with `attention_mask`.

        Returns:
            [..., batch, length]. If positions have several dimensions, the first one counts the tokens.
        """
        return (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)

    def create_cache(self, config: ModelConfig) -> Cache:
        """Return an empty cache. By default it keeps every token, even under a sliding window, so it can be cropped."""
        return DynamicCache()

    def split_inputs(self, inputs: Inputs) -> tuple[Inputs, Inputs]:
        """Return the inputs to copy to the device, and those that the base model takes on the CPU."""
        return {name: value for name, value in inputs.items() if name not in ("patch_views", "pixel_patches")}, {}

    def get_packing_inputs(self, config: ModelConfig, sequence_lengths: list[int]) -> Inputs:
        """Return the base model's arguments that keep packed sequences apart without a dense mask."""
        return {}

    def cast_pixel_values(self, inputs: Inputs, dtype: torch.dtype) -> Inputs:
        """Return `inputs` with the pixels in `dtype`, if the tower does not cast them itself."""
        return inputs

    def select_attention(self, config: ModelConfig, implementation: str) -> str | dict[str, str]:
        """Return the `attn_implementation` argument. Some towers refuse flex attention, and none would gain from it."""
        is_text_only = implementation == "flex_attention" and hasattr(config, "vision_config")
        return {"text_config": implementation} if is_text_only else implementation

    @abstractmethod
    def has_frozen_tower(self, base_model: Model) -> bool:
        """Whether no parameter that affects the tower's features requires a gradient."""

    def can_reuse_tower_features(self, base_model: Model, cache: TowerCache) -> bool:
        """Whether each view's features are currently constant, and depend only on that view."""
        is_constant = not (torch.is_grad_enabled() or self.tower_reads_text) or self.has_frozen_tower(base_model)
        # A warm-started HaploVL is faster even with the cache disabled: text skips a pre-decoder whose gates are 0.
        return self.supports_tower_cache and is_constant and (cache.is_enabled or not self.is_stock)

    @abstractmethod
    def reuse_tower_features(self, base_model: Model, cache: TowerCache) -> AbstractContextManager[TowerCache]:
        """Return a context manager within which the tower runs only for the views that `cache` lacks."""

    # The processor

    @abstractmethod
    def encode_prompt(
        self, processor: Processor, conversation: Conversation, *, pixel_patches: bool = False, **options: Any
    ) -> EncodedSequence:
        """Encode a conversation for generation.

        Args:
            processor: The model's processor.
            conversation: The messages.
            pixel_patches: Also return the pixels that each image token covers.
            **options: Passed to the processor.

        Returns:
            The sequence up to where the next answer starts.
        """

    @abstractmethod
    def encode_answers(
        self, processor: Processor, conversation: Conversation, *, pixel_patches: bool = False
    ) -> list[EncodedSequence]:
        """Encode a conversation for training.

        Args:
            processor: The model's processor.
            conversation: The messages.
            pixel_patches: Also return, in the last sequence, the pixels that each image token covers.

        Returns:
            The sequences that train the conversation's answers, each with its `answer_mask`.
        """

    @abstractmethod
    def tokenize_prompt(self, processor: Processor, conversation: Conversation, expansions: Expansions) -> list[int]:
        """Return the ids that `encode_prompt` would give, without processing any pixels."""

    @abstractmethod
    def count_training_tokens(
        self, processor: Processor, conversation: Conversation, expansions: Expansions
    ) -> int | None:
        """Return the total length of the sequences of `encode_answers`, or None if that needs the pixels."""

    def compute_expansions(
        self, processor: Processor, image_sizes: Sequence[Size], frame_counts: Sequence[int]
    ) -> Expansions | None:
        """Compute the expansions of media markers without processing any pixels.

        Args:
            processor: The model's processor.
            image_sizes: The (height, width) of each image.
            frame_counts: The number of frames of each video.

        Returns:
            The expansions, or None if only encoding the media gives them.
        """
        return None

    @abstractmethod
    def get_target_views(self, processor: Processor, image: Image.Image) -> tuple[Inputs, list[Tensor]]:
        """Return the inputs for `image` alone, and each view's patches as uint8 [rows, columns, 32, 32, 3]."""

    def get_tile_grid(self, processor: Processor, size: Size) -> Size:
        """Return the (rows, columns) of tiles that are the first views of an image of `size`, or (0, 0)."""
        return 0, 0

    def get_placeholder_ids(self, processor: Processor) -> list[int]:
        """Return the ids of the tokens that media features replace: the image's, and then any others."""
        vocabulary = processor.tokenizer.added_tokens_encoder
        return [vocabulary[token] for token in processor.all_special_multimodal_tokens if token in vocabulary]

    def load_video(self, processor: Processor, video: Any, num_frames: int | None) -> list[Image.Image]:
        """Decode a video and sample its frames.

        Args:
            processor: The model's processor.
            video: Any source that `load_frames` takes.
            num_frames: The maximum number of frames. Defaults to the processor's.

        Returns:
            The sampled frames.
        """
        video_processor = getattr(processor, "video_processor", None)
        return load_frames(video, num_frames or getattr(video_processor, "num_frames", None) or DEFAULT_FRAME_COUNT)

    def set_num_frames(self, processor: Processor, num_frames: int) -> None:
        """Store the maximum number of frames in the processor, if it takes videos."""
        if hasattr(processor, "video_processor"):
            processor.video_processor.num_frames = num_frames

    def set_image_option(self, processor: Processor, name: str, value: Any) -> None:
        """Store an image option in the processor. Raise `InputError` if it has no equivalent setting."""
        image_processor = processor.image_processor
        if name not in image_processor.valid_kwargs.__annotations__:
            raise InputError(f"{type(image_processor).__name__} has no {name}. Drop the option.")
        setattr(image_processor, name, value)

    def get_media_token_limits(self, processor: Processor) -> dict[str, int]:
        """Return the token limit of an "image" and a "video", for a family whose tokens grow with the resolution."""
        return {}

    def set_max_video_tokens(self, processor: Processor, token_count: int) -> None:
        """Make the processor scale a video down to `token_count` tokens. Raise `InputError` if it cannot."""
        raise InputError(f"{type(processor).__name__} has no max_video_tokens. Use --num_frames to shorten a video.")

    def count_views_and_tokens(self, processor: Processor, sizes: Sequence[Size]) -> list[tuple[int, int]]:
        """Return `(view_count, token_count)` for each (height, width), from the hook that inference engines call."""
        counts = processor._get_num_multimodal_tokens(image_sizes=[list(size) for size in sizes])
        return [
            (int(view_count), int(token_count))
            for view_count, token_count in zip(counts.num_image_patches, counts.num_image_tokens, strict=True)
        ]


def extend_position_ids(position_ids: Tensor, length: int) -> Tensor:
    """Crop or extend [..., batch, tokens] positions to `length` tokens. Any added tokens must be text."""
    added_count = max(0, length - position_ids.shape[-1])
    offsets = torch.arange(1, added_count + 1, device=position_ids.device)
    return torch.cat([position_ids[..., :length], position_ids[..., -1:] + offsets], -1)
