import json
import math

import numpy as np
import pytest
from transformers import AutoProcessor

import tiny
from pixelvl.cli.main import main
from pixelvl.loading import load_for_inference, load_processor
from pixelvl_core.errors import InputError
from pixelvl_core.processing.view_layout import Tiling, compute_square_layout


def count_views(processor, size=(192, 128)):
    conversation = tiny.create_conversation(images=[tiny.create_image(*size)])
    return len(tiny.encode_conversations(processor, [conversation])["image_grid_thw"])


@pytest.mark.parametrize("architecture", ["uvu", "haplovl"])
def test_init_from_vlm_matches_source_tokens_by_default(tmp_path, capsys, vlm_dir, architecture):
    assert main(["init", architecture, "--from-vlm", str(vlm_dir), "--output_dir", str(tmp_path)]) == 0
    assert "640 x 480 pixels gets 10 views and 40 tokens" in capsys.readouterr().out
    conversations = [tiny.create_conversation(images=[tiny.create_image(192, 128)])]
    expected, actual = (
        tiny.encode_conversations(AutoProcessor.from_pretrained(directory), conversations)["input_ids"]
        for directory in (vlm_dir, tmp_path)
    )
    assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize("architecture", ["uvu", "haplovl"])
@pytest.mark.parametrize(
    ("flags", "large_view_count", "small_view_count"),
    [(["--no-image-splitting"], 1, 1), (["--max-tiles", "4"], 5, 3), (["--no-upscaling"], 7, 3), ([], 7, 7)],
)
def test_saved_processor_keeps_image_options(
    tmp_path, vlm_dir, architecture, flags, large_view_count, small_view_count
):
    """Tiles are 64 pixels, and the source scales the longer side to 192."""
    assert main(["init", architecture, "--from-vlm", str(vlm_dir), "--out", str(tmp_path), *flags]) == 0
    processor = load_processor(tmp_path)
    assert (count_views(processor), count_views(processor, (100, 50))) == (large_view_count, small_view_count)


def test_tile_count_never_exceeds_max_tiles():
    rng = np.random.default_rng(0)
    for _ in range(300):
        size, max_tiles = tuple(rng.integers(1, 4000, 2).tolist()), int(rng.integers(1, 20))
        unlimited, limited = (
            compute_square_layout(size, 8, 64, 2048, Tiling(limit, True)) for limit in (None, max_tiles)
        )
        assert math.prod(limited.tiles) <= max_tiles
        assert limited == unlimited or math.prod(unlimited.tiles) > max_tiles


def test_max_tiles_limits_haplovl_canvas(haplo_dir):
    _, processor = load_for_inference(haplo_dir, max_tiles=2)
    assert processor.image_processor.get_layout((200, 800)).canvas == (64, 128)  # and not four in a row


def test_train_eval_and_chat_apply_and_report_image_options(tmp_path, capsys, warm_dir):
    row = tiny.create_colour_rows(1)[0] | {"images": [tiny.create_image(192, 128)]}
    data, run = str(tiny.write_rows(tmp_path / "rows.jsonl", [row])), str(tmp_path / "run")
    assert main(["train", "lora", "--model", str(warm_dir), "--data", data, "--out", run, "--max-tiles", "4"]) == 0
    assert "Images: each gets 5 views and 20 tokens" in capsys.readouterr().err
    assert count_views(load_processor(run)) == 5
    for name, flags, text in (("saved", [], "5 views and 20"), ("one", ["--no-image-splitting"], "1 view and 4")):
        assert main(["eval", run, "--data", data, "--output_dir", str(tmp_path / name), *flags]) == 0
        assert f"An image got {text} tokens." in capsys.readouterr().out
    assert json.loads((tmp_path / "saved/results.json").read_text())["settings"]["max_tiles"] == 4
    assert main(["chat", run, "--prompt", "Hi", "--no-image-splitting", "--max-tiles", "2"]) == 1
    assert "max_tiles requires image splitting" in capsys.readouterr().err


def test_stock_processor_rejects_unsupported_option(vlm_dir):
    assert not load_for_inference(vlm_dir, do_image_splitting=False)[1].image_processor.do_image_splitting
    with pytest.raises(InputError, match="has no do_upscale"):
        load_for_inference(vlm_dir, do_upscale=False)
