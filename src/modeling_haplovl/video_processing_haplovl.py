"""HaploVL's video processor."""

from typing import Any

import torch
from torchvision.transforms.v2.functional import pil_to_tensor
from transformers import BaseVideoProcessor, BatchFeature
from transformers.processing_utils import VideosKwargs
from transformers.video_utils import VideoInput

from modeling_haplovl.image_processing_haplovl import HaploVLBaseImageProcessor
from pixelvl_core.processing.view_layout import Size, ViewLayout
from pixelvl_core.storage.bundling import PrivateHubMixin
from pixelvl_core.video.loading import DEFAULT_FRAME_COUNT, flatten_videos, load_frames


class HaploVLVideoProcessorKwargs(VideosKwargs, total=False):  # type: ignore[call-arg]
    """The settings of `HaploVLVideoProcessor`. The first four must match the model's `pre_config`.

    Args:
        patch_size (`int`, *optional*, defaults to 14):
            The side of a patch, in pixels.
        merge_size (`int`, *optional*, defaults to 1):
            The side of a token, in patches.
        tile_size (`int`, *optional*, defaults to 336):
            The side to which each frame is resized, in pixels.
        image_newline (`bool`, *optional*, defaults to `True`):
            Whether a newline token follows each video.
        return_pixel_patches (`bool`, *optional*, defaults to `False`):
            Whether to also return `pixel_patches_videos`, for a codebook to encode.
    """

    patch_size: int
    merge_size: int
    tile_size: int
    image_newline: bool
    return_pixel_patches: bool


class HaploVLVideoProcessor(PrivateHubMixin, BaseVideoProcessor, HaploVLBaseImageProcessor):
    """Converts videos to `pixel_values_videos` and `video_grid_thw`, with one tile per frame.

    `num_frames` is an upper bound, so the videos in a batch may differ in length. `fps` also limits a file's frames.

    Args:
        **kwargs: The settings in `HaploVLVideoProcessorKwargs`. A call can override each of them.
    """

    valid_kwargs = HaploVLVideoProcessorKwargs
    model_input_names = ["pixel_values_videos", "video_grid_thw"]

    do_sample_frames = True
    num_frames = DEFAULT_FRAME_COUNT

    def get_layout(self, size: Size, /, **kwargs: Any) -> ViewLayout:
        return self._compute_square_layout(size, self._merge_and_standardize_kwargs(**kwargs), tiling=None)

    def preprocess(self, videos: VideoInput, **kwargs: Any) -> BatchFeature:
        """Sample, resize and normalize the frames of `videos`, and return the model's video inputs."""
        settings = self._merge_and_standardize_kwargs(**kwargs)
        max_frames, fps = (settings["num_frames"], settings["fps"]) if settings["do_sample_frames"] else (None, None)
        clips = []
        for video in flatten_videos(videos) or [videos]:
            frames = map(pil_to_tensor, load_frames(video, max_frames, fps))
            frames_with_layouts = [
                (frame, self.get_layout((frame.shape[1], frame.shape[2]), **kwargs)) for frame in frames
            ]
            clips.append(self._build_model_inputs(frames_with_layouts, settings))
        pixel_keys = [key for key in ("pixel_values", "pixel_patches") if key in clips[0]]
        data = {f"{key}_videos": torch.cat([clip[key] for clip in clips]) for key in pixel_keys}
        grids = [clip["image_grid_thw"].tolist() for clip in clips]
        data["video_grid_thw"] = torch.tensor([(len(frame_grids), *frame_grids[0][1:]) for frame_grids in grids])
        return BatchFeature(data, tensor_type=settings["return_tensors"])
