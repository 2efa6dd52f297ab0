"""The base class of the UVU and HaploVL families, which delegates to their model and processor classes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from pixelvl.models.chat.training_sequences import is_trained
from pixelvl.models.families.base import EncodedSequence, Expansions, Family
from pixelvl.models.messages import Conversation, get_media
from pixelvl.models.protocols import Inputs, Model, Processor
from pixelvl.models.tower_cache import TowerCache
from pixelvl_core.pretrained.chat_format import encode_text
from pixelvl_core.processing.view_layout import Size

_GRID_INPUTS = ("image_grid_thw", "image_sizes", "video_grid_thw")
_LAYOUT_INPUTS = ("input_ids", "attention_mask", "position_ids")


class NativeFamily(Family):
    single_view_options = {"do_image_splitting": False}
    supports_prefix_reuse_with_media = True

    def split_inputs(self, inputs: Inputs) -> tuple[Inputs, Inputs]:
        """The models compute every shape from the grids and from `host_inputs`."""
        grids = {name: inputs[name] for name in _GRID_INPUTS if name in inputs}
        host_inputs = {name: inputs[name] for name in _LAYOUT_INPUTS if name in inputs}
        device_inputs = {name: value for name, value in inputs.items() if name not in grids and "patches" not in name}
        return device_inputs, grids | {"host_inputs": host_inputs}

    def has_frozen_tower(self, base_model: Model) -> bool:
        return base_model.has_frozen_tower

    def reuse_tower_features(self, base_model: Model, cache: TowerCache) -> AbstractContextManager[TowerCache]:
        return base_model.reuse_tower_features(cache)

    def encode_prompt(
        self, processor: Processor, conversation: Conversation, *, pixel_patches: bool = False, **options: Any
    ) -> EncodedSequence:
        return self._encode_conversation(
            processor, conversation, is_prompt=True, pixel_patches=pixel_patches, **options
        )

    def encode_answers(
        self, processor: Processor, conversation: Conversation, *, pixel_patches: bool = False
    ) -> list[EncodedSequence]:
        return [self._encode_conversation(processor, conversation, is_prompt=False, pixel_patches=pixel_patches)]

    def tokenize_prompt(self, processor: Processor, conversation: Conversation, expansions: Expansions) -> list[int]:
        return self._tokenize_conversation(processor, conversation, expansions, is_prompt=True)

    def count_training_tokens(self, processor: Processor, conversation: Conversation, expansions: Expansions) -> int:
        return len(self._tokenize_conversation(processor, conversation, expansions, is_prompt=False))

    def _encode_conversation(
        self, processor: Processor, conversation: Conversation, *, is_prompt: bool, pixel_patches: bool, **options: Any
    ) -> EncodedSequence:
        options |= {"add_special_tokens": False, "return_pixel_patches": pixel_patches}
        if videos := get_media(conversation, "video"):
            options["do_sample_frames"] = False  # `load_video` has sampled them
        inputs = processor.apply_chat_template(
            [conversation],
            add_generation_prompt=is_prompt,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            return_assistant_tokens_mask=not is_prompt,
            processor_kwargs=options,
        )
        sizes = [(image.height, image.width) for image in get_media(conversation, "image")]
        expansions = self.compute_expansions(processor, sizes, [len(frames) for frames in videos])
        if is_prompt:
            return EncodedSequence(dict(inputs), expansions)
        answer_mask = inputs.pop("assistant_masks")[0].bool()
        is_answer_trained = [is_trained(message) for message in conversation if message["role"] == "assistant"]
        if not all(is_answer_trained):
            is_answer_start = answer_mask & ~answer_mask.roll(1)
            answer_numbers = is_answer_start.cumsum(0) * answer_mask  # from 1, and 0 outside the answers
            answer_mask = torch.tensor([False, *is_answer_trained])[answer_numbers]
        return EncodedSequence(dict(inputs), expansions, answer_mask)

    def _tokenize_conversation(
        self, processor: Processor, conversation: Conversation, expansions: Expansions, *, is_prompt: bool
    ) -> list[int]:
        text = processor.apply_chat_template(conversation, add_generation_prompt=is_prompt)
        return encode_text(processor.tokenizer, processor.get_text_with_replacements([text], *expansions)[0][0])

    def compute_expansions(
        self, processor: Processor, image_sizes: Sequence[Size], frame_counts: Sequence[int]
    ) -> Expansions:
        images = [processor.expand_image_token(processor.image_processor.get_layout(size)) for size in image_sizes]
        return Expansions(images, [processor.expand_video_token(count) for count in frame_counts])

    def get_target_views(self, processor: Processor, image: Image.Image) -> tuple[Inputs, list[Tensor]]:
        conversation = [{"role": "user", "content": [{"type": "image", "image": image}]}]
        inputs = self.encode_prompt(processor, conversation, pixel_patches=True).inputs
        grid = processor.image_processor.get_layout(image.size[::-1]).grid
        return inputs, list(inputs.pop("pixel_patches").unflatten(0, (-1, *grid)))

    def get_tile_grid(self, processor: Processor, size: Size) -> Size:
        return processor.image_processor.get_layout(size).tiles
