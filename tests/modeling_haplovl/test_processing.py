import numpy as np
import pytest
import torch
from PIL import Image

import tiny
from modeling_haplovl import HaploVLImageProcessor
from modeling_haplovl.layers.patch_embedding import remove_padding
from modeling_haplovl.tiling import get_grid_pinpoints
from pixelvl_core.errors import InputError


@pytest.mark.parametrize(
    ("size", "canvas", "grid", "tokens"),
    [
        ((100, 100), (336, 336), (24, 24), 600),
        ((480, 640), (672, 672), (36, 48), 1764),
        ((500, 375), (672, 672), (48, 36), 1776),
        ((1000, 1000), (672, 672), (48, 48), 2352),
        ((1080, 1920), (672, 1008), (40, 72), 2920),
    ],
)
def test_canvas_layout_matches_released_models(size, canvas, grid, tokens):
    images = HaploVLImageProcessor(image_grid_pinpoints=get_grid_pinpoints(336, 6), max_grid_patches=6 * 576)
    layout = images.get_layout(size, do_image_splitting=True)
    assert (layout.canvas, layout.grid, layout.tokens_per_view) == (canvas, grid, tokens)


def test_grid_above_max_patches_is_downsampled_bilinearly():
    canvas = torch.arange(16.0).view(4, 4, 1)
    assert remove_padding(canvas, (9, 9), 4)[..., 0].tolist() == [[2.5, 4.5], [10.5, 12.5]]


@pytest.mark.parametrize(
    ("model_directory", "max_grid_patches"),
    [("haplo_dir", None), ("haplo_dir", 20), ("warm_dir", None)],
    indirect=["model_directory"],
)
def test_processor_and_model_token_counts_match_at_any_size(model, processor, max_grid_patches):
    processor.image_processor.max_grid_patches = model.config.pre_config.max_grid_patches = max_grid_patches
    sizes = [(420, 1120), (1, 1), (1, 500), (500, 3), *np.random.default_rng(0).integers(1, 400, (40, 2)).tolist()]
    for height, width in sizes:
        options = {"do_image_splitting": True, "return_pixel_patches": True, "return_tensors": "pt"}
        inputs = processor(tiny.create_image(width, height), "<image>", **options)
        views = model.get_image_features(**inputs).pooler_output
        token_counts = processor._get_num_multimodal_tokens([(height, width)], do_image_splitting=True).num_image_tokens
        assert [sum(map(len, views))] == token_counts == [(inputs["input_ids"] == processor.image_token_id).sum()]
        assert len(inputs["pixel_patches"]) == sum(map(len, model.get_pixel_predictor_indices(**inputs))) > 0


def test_image_files_are_rotated_upright_and_composited_on_white(tmp_path, processor):
    exif, upright = Image.Exif(), tiny.create_image()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "rotated.png", exif=exif)
    Image.new("RGBA", (9, 9), (9, 9, 9, 0)).save(tmp_path / "transparent.png")
    actual = processor([str(tmp_path / "rotated.png"), str(tmp_path / "transparent.png")], "<image><image>")
    expected = processor([upright, Image.new("RGB", (9, 9), "white")], "<image><image>")
    assert torch.equal(actual["pixel_values"], expected["pixel_values"])


def test_every_frame_container_is_processed_as_one_video(tmp_path, processor):
    frames, paths = tiny.create_frames(3), [str(tmp_path / f"{index}.png") for index in range(3)]
    for frame, path in zip(frames, paths, strict=True):
        frame.save(path)
    expected = processor(text="<video>", videos=[frames], num_frames=8)
    assert expected["video_grid_thw"][:, 0].tolist() == [3]
    array = np.stack(frames)
    for videos in (frames, paths, [[paths]], array, array[None], [torch.from_numpy(array).permute(0, 3, 1, 2)]):
        actual = processor(text="<video>", videos=videos)
        assert actual["input_ids"] == expected["input_ids"]
        assert torch.equal(actual["pixel_values_videos"], expected["pixel_values_videos"])
    from_chat = tiny.encode_conversations(processor, tiny.create_conversation(videos=[paths]), num_frames=2)
    first_and_last = processor(text="<video>", videos=frames[::2])
    assert torch.equal(from_chat["pixel_values_videos"], first_and_last["pixel_values_videos"])


def test_markers_in_message_text_are_tokenized_as_plain_text(processor):
    question = "Is <video> like <image>?"
    ids = tiny.encode_conversations(processor, tiny.create_conversation(question))["input_ids"][0].tolist()
    assert not {processor.image_token_id, processor.video_token_id} & set(ids)
    assert question in processor.decode(ids)


def test_processor_rejects_mismatched_or_unsupported_media(processor):
    with pytest.raises(ValueError, match="2 <video> tokens and 1 videos"):
        processor(text="<video><video>", videos=tiny.create_frames(2))
    with pytest.raises(InputError, match="audio"):
        processor(text="Hi", audio=np.zeros(9))
    with pytest.raises(InputError, match=r"Prompt 0 has 2 <video> marker\(s\) for 1 video"):
        processor(text=["<video><video>", "Hi"], videos=[[tiny.create_frames(2)], [tiny.create_frames(1)]])
    for videos in ({"path": "a.mp4"}, []):
        with pytest.raises(InputError, match="as a video"):
            processor.video_processor(videos)


def test_float_array_without_rescaling_matches_pil_image(processor):
    actual = processor.image_processor(np.asarray(tiny.create_image()) / 255, do_rescale=False)
    assert torch.equal(actual["pixel_values"], processor.image_processor(tiny.create_image())["pixel_values"])
