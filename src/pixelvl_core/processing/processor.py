"""The base class of the processors, which convert text and images to a model's inputs."""

import os
from collections.abc import Sequence
from typing import Any

from transformers import BatchFeature, ProcessorMixin
from transformers.image_utils import ImageInput, make_flat_list_of_images
from transformers.processing_utils import MultiModalData

from pixelvl_core.errors import InputError
from pixelvl_core.media.limits import check_prompt_size
from pixelvl_core.processing.view_layout import Size, ViewLayout
from pixelvl_core.storage.bundling import PrivateHubMixin, build_auto_map, bundle_code

Prompts = str | Sequence[str]


class ViewProcessor(PrivateHubMixin, ProcessorMixin):
    """Expands each `<image>` to `image_start`, one placeholder per image token, and `image_end`.

    In a split image, `tile_start` precedes each tile, with `{row}` and `{col}` counted from 1. Each row of tiles ends
    with a newline, and another newline precedes the view of the entire image.
    """

    image_token = "<image>"
    image_start: str
    image_end: str
    tile_start: str

    def __call__(self, images: ImageInput | None = None, text: Prompts | None = None, **kwargs: Any) -> BatchFeature:
        """Tokenize the text and preprocess the images.

        Args:
            images: An image, a flat list of images, or one list per prompt.
            text: A prompt or a list of prompts, with one `<image>` per image.
            **kwargs: Tokenizer and image processor arguments.

        Returns:
            The keyword arguments of the model's `forward`.
        """
        prompts = text if isinstance(text, list | tuple) else [text]
        for prompt in prompts:
            if isinstance(prompt, str):
                check_prompt_size(len(prompt), prompt.count(self.image_token))
        first_prompt = prompts[0] if prompts else None
        bos_token = self.tokenizer.bos_token
        starts_with_bos = bos_token and isinstance(first_prompt, str) and first_prompt.startswith(bos_token)
        if starts_with_bos and "add_special_tokens" not in kwargs.get("text_kwargs", {}):
            kwargs.setdefault("add_special_tokens", False)  # a rendered chat template already contains BOS
        if isinstance(images, list | tuple) and all(isinstance(row, list | tuple) and not row for row in images):
            images = None
        return super().__call__(images=images, text=text, **kwargs)

    def validate_inputs(self, images: ImageInput | None = None, text: Prompts | None = None, **kwargs: Any) -> None:
        """Also check each prompt's `<image>` count, if `images` has one list per prompt."""
        super().validate_inputs(images=images, text=text, **kwargs)
        if text and isinstance(images, list) and len(images) == len(text) and isinstance(images[0], list):
            self._check_marker_counts(text, [len(prompt_images) for prompt_images in images], "image")

    def _check_marker_counts(self, prompts: Sequence[str], media_counts: list[int], modality: str) -> None:
        for index, (prompt, media_count) in enumerate(zip(prompts, media_counts, strict=True)):
            marker_count = prompt.count(f"<{modality}>")
            if marker_count != media_count:
                raise InputError(
                    f"Prompt {index} has {marker_count} <{modality}> marker(s) for {media_count} {modality}(s)."
                )

    def expand_image_token(self, layout: ViewLayout) -> str:
        """Return the text that replaces the `<image>` of an image with this `layout`."""
        placeholders = self.image_token * layout.tokens_per_view
        rows, cols = layout.tiles
        text = ""
        for row in range(1, rows + 1):
            for col in range(1, cols + 1):
                text += self.tile_start.format(row=row, col=col) + placeholders
            text += "\n"
        if rows:
            text += "\n"
        return text + self.image_start + placeholders + self.image_end

    def _process_images(self, images: ImageInput, **kwargs: Any) -> tuple[BatchFeature, list[str]]:
        images = make_flat_list_of_images(images)
        layouts = [self.image_processor.get_layout((image.height, image.width), **kwargs) for image in images]
        return self.image_processor(images, **kwargs), [self.expand_image_token(layout) for layout in layouts]

    def _get_num_multimodal_tokens(self, image_sizes: Sequence[Size] | None = None, **kwargs: Any) -> MultiModalData:
        layouts = [self.image_processor.get_layout(size, **kwargs) for size in image_sizes or []]
        return MultiModalData(
            num_image_tokens=[self.expand_image_token(layout).count(self.image_token) for layout in layouts],
            num_image_patches=[layout.view_count for layout in layouts],
        )

    def save_code(self, directory: str | os.PathLike[str]) -> None:
        """Write the processor's code to `directory`, and point `auto_map` at it."""
        raise NotImplementedError

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> list[str]:
        """Save the processor together with its code."""
        self.save_code(save_directory)
        return super().save_pretrained(save_directory, *args, **kwargs)

    def _bundle_classes(
        self, processor_class: type, image_processor_class: type, directory: str | os.PathLike[str]
    ) -> None:
        self.auto_map = build_auto_map(AutoProcessor=processor_class)
        self.image_processor.auto_map = build_auto_map(AutoImageProcessor=image_processor_class)
        bundle_code(processor_class, directory)
