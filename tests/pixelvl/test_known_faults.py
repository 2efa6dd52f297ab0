"""Regression tests for bugs that are common in similar tools, on UVU and both forms of HaploVL."""

import json
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from transformers import DynamicCache

import tiny
from isolated_environment import run_script
from pixelvl.generation.batches import answer_batch
from pixelvl.generation.chat import Chat
from pixelvl.kernels.cpu import linear as cpu_linear
from pixelvl.loading import load_for_inference, load_model, load_processor
from pixelvl.training import PixelSFTConfig, PixelSFTTrainer, train
from pixelvl.training.checkpointing.saving import TimedCheckpointCallback
from pixelvl_core.errors import InputError
from runs import QUIET, create_dataset

FIXED_LENGTH = {"max_new_tokens": 5, "min_new_tokens": 5}


@pytest.fixture(params=["uvu_dir", "haplo_dir", "warm_dir"])
def model_directory(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def model_and_processor(model_directory):
    return load_for_inference(model_directory, device="cpu")


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
@pytest.mark.parametrize(("batch_size", "has_mask"), [(1, False), (1, True), (2, False)])
def test_packed_sequences_do_not_attend_to_each_other(model_directory, backend, batch_size, has_mask):
    model, input_ids = (
        load_model(model_directory, attn_implementation=backend),
        torch.arange(50, 60).repeat(batch_size, 1),
    )
    mask = torch.ones_like(input_ids) if has_mask else None
    packed = model(input_ids, attention_mask=mask, position_ids=torch.arange(10).repeat(batch_size, 1) % 5).logits
    torch.testing.assert_close(packed[:, 5:], model(input_ids[:, 5:]).logits, atol=1e-5, rtol=1e-5)


def test_image_does_not_attend_to_later_image(model_and_processor):
    model, processor = model_and_processor
    first_image = tiny.create_image()
    input_ids = tiny.encode_conversations(processor, [tiny.create_conversation(images=[first_image])]).input_ids[0]
    first_image_end = int((input_ids == processor.image_token_id).nonzero()[-1]) + 1

    def compute_logits(seed):
        conversation = tiny.create_conversation(images=[first_image, tiny.create_image(seed=seed)])
        return model(**tiny.encode_conversations(processor, [conversation])).logits[0]

    logits, other_logits = compute_logits(1), compute_logits(2)
    torch.testing.assert_close(logits[:first_image_end], other_logits[:first_image_end], atol=1e-5, rtol=1e-5)
    assert not torch.allclose(logits[-1], other_logits[-1], atol=1e-5)


def test_generate_with_cache_and_only_new_tokens_reads_new_image(model_and_processor):
    model, processor = model_and_processor
    prefix = tiny.encode_conversations(processor, [tiny.create_conversation("word " * 30)], prompt=False)
    conversation = tiny.create_conversation("word " * 30, answer="red")
    conversation += tiny.create_conversation(images=[tiny.create_image()])
    inputs = tiny.encode_conversations(processor, [conversation])
    cache = DynamicCache(config=model.config)
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**inputs, **options).logits[0]
    model(**prefix, cache=cache)
    inputs["input_ids"] = inputs["input_ids"][:, prefix["input_ids"].shape[1] :]
    torch.testing.assert_close(
        model.generate(**inputs, cache=cache, **options).logits[0], expected, atol=1e-5, rtol=1e-5
    )


def test_earlier_truncation_setting_does_not_truncate_prompt(model_and_processor):
    expected = Chat(*model_and_processor, **FIXED_LENGTH).ask("word " * 20)
    _, processor = model_and_processor
    processor(text="word " * 20, truncation=True, max_length=4)
    assert Chat(*model_and_processor, **FIXED_LENGTH).ask("word " * 20) == expected


def test_batching_unequal_videos_and_long_prompt_preserves_answers(model_and_processor, monkeypatch):
    model, processor = model_and_processor
    conversations = [tiny.create_conversation(videos=[tiny.create_frames(frame_count)]) for frame_count in (1, 3)]
    conversations.append([{"role": "user", "content": "word " * 100}])
    max_prompt_length = tiny.encode_conversations(processor, conversations[2:]).input_ids.shape[1]
    model.config.text_config.max_position_embeddings = max_prompt_length + 2
    expected = [
        answer_batch(*model_and_processor, [conversation], max_new_tokens=5)[0] for conversation in conversations
    ]
    monkeypatch.setattr(cpu_linear, "_MIN_WEIGHT_ELEMENTS", 0)  # so that these small layers use the kernel
    assert answer_batch(*model_and_processor, conversations[:2], max_new_tokens=5) == expected[:2]
    assert answer_batch(*model_and_processor, conversations, max_new_tokens=5) == expected


def test_rope_frequencies_stay_float32_in_bfloat16_model(model_directory):
    def load_frequencies(dtype):
        return {
            name: buffer for name, buffer in load_model(model_directory, dtype=dtype).named_buffers() if "freq" in name
        }

    expected = load_frequencies("float32")
    assert expected
    torch.testing.assert_close(load_frequencies("bfloat16"), expected, atol=0, rtol=0)


def test_control_tokens_in_answer_are_escaped(model_directory):
    processor = load_processor(model_directory)
    special_ids = processor.tokenizer.get_added_vocab().values()

    def find_special_ids(answer):
        inputs = tiny.encode_conversations(processor, [tiny.create_conversation(answer=answer)], prompt=False)
        return [token_id for token_id in inputs.input_ids[0].tolist() if token_id in special_ids]

    assert find_special_ids(f"<image>{processor.tokenizer.eos_token}<video>") == find_special_ids("a")


@pytest.mark.parametrize(
    ("mode", "name"), [("CMYK", "a.tif"), ("I;16", "a.png"), ("P", "a.gif"), ("RGB", "rotated.png")]
)
def test_image_modes_and_exif_rotation_are_normalized_to_rgb(model_directory, tmp_path, mode, name):
    rgb_image = tiny.create_image().convert("L").convert("RGB")
    stored_image, exif = rgb_image.convert(mode) if mode in ("CMYK", "RGB") else rgb_image.convert("L"), Image.Exif()
    if mode == "I;16":
        stored_image = Image.fromarray(np.array(stored_image).astype("uint16") * 257)
    if mode == "RGB":
        stored_image, exif[ExifTags.Base.Orientation] = stored_image.rotate(90, expand=True), 6
    stored_image.save(tmp_path / name, **({"exif": exif} if exif else {}))
    results = [
        load_processor(model_directory)(images=[source], text="<image>", return_tensors="pt")
        for source in (rgb_image, tmp_path / name)
    ]
    assert torch.equal(results[0]["pixel_values"], results[1]["pixel_values"])


@pytest.mark.slow
def test_truncated_jpeg_and_long_row_are_reported_and_skipped_in_deterministic_mode(model_directory, tmp_path, caplog):
    rows = tiny.create_colour_rows(8)
    rows[4]["images"] *= 80
    file = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    truncated_file = tmp_path / "rows-2-0.png"
    tiny.create_image(200, 200).save(truncated_file, "jpeg")
    truncated_file.write_bytes(truncated_file.read_bytes()[: truncated_file.stat().st_size // 2])
    options = {"model": model_directory, "data": file, "output_dir": tmp_path / "out", "max_length": 300, **QUIET}
    with pytest.raises(InputError, match=r"(?s)line 3: Cannot read image.*2 of 8 rows"):
        train("uvu-pretrain", **options)
    torch.use_deterministic_algorithms(True)
    try:
        train("uvu-pretrain", **options, max_bad_share=0.3)
    finally:
        torch.use_deterministic_algorithms(False)
    assert "line 5: It has" in caplog.text and "Skipped 2 of 8" in caplog.text


@pytest.mark.slow
def test_adapter_checkpoint_matches_training_logits_without_package(
    uvu_dir, warm_dir, tmp_path, isolated_python, monkeypatch
):
    expected = []
    for name, model_directory, trained_part in (("uvu", uvu_dir, "projector"), ("warm", warm_dir, "connector")):
        processor = load_processor(model_directory)
        parts = {"lora_parts": ["language_model"], "train_parts": [trained_part], "pixel_supervision": True}
        args = PixelSFTConfig(
            str(tmp_path / name), **parts, learning_rate=0.01, max_steps=3, save_steps=2, use_cpu=True
        )
        trainer = PixelSFTTrainer(model_directory, args, processing_class=processor, train_dataset=create_dataset(8))

        def record_logits(self, args, state, control, model, processor=processor, **kwargs):
            if state.global_step == 2:
                inputs = processor(images=tiny.create_image(), text="<image>hello", return_tensors="pt")
                output = model.eval()(**inputs, output_hidden_states=True)
                expected.append(
                    [*output.logits[0, -1].tolist(), *model.pixel_head(output.hidden_states[-1][0, -1]).tolist()]
                )

        monkeypatch.setattr(TimedCheckpointCallback, "on_save", record_logits)
        trainer.train()
    script = """
import sys
from transformers import AutoModelForImageTextToText, AutoProcessor
for directory in sys.argv[1:]:
    model = AutoModelForImageTextToText.from_pretrained(directory, trust_remote_code=True)
    processor = AutoProcessor.from_pretrained(directory, trust_remote_code=True)
    output = model(**processor(images="a.png", text="<image>hello", return_tensors="pt"), output_hidden_states=True)
    print([*output.logits[0, -1].tolist(), *model.pixel_head(output.hidden_states[-1][0, -1]).tolist()])
"""
    tiny.create_image().save(tmp_path / "a.png")
    stdout = run_script(
        isolated_python, script, "uvu/checkpoint-2", "warm/checkpoint-2", cwd=tmp_path, HF_HUB_OFFLINE="1"
    )
    assert [json.loads(line) for line in stdout.splitlines()] == [
        pytest.approx(logits, abs=1e-4) for logits in expected
    ]


def test_adapter_stays_unmerged_in_bfloat16(tuned_dirs):
    model, _ = load_for_inference(tuned_dirs[1], "bfloat16", "cpu")
    unmerged_model = load_model(tuned_dirs[1], dtype="bfloat16")
    input_ids = torch.arange(50, 60)[None]
    assert torch.equal(model(input_ids).logits, unmerged_model(input_ids).logits)


@pytest.mark.slow
def test_unreachable_hub_is_reported(tmp_path, monkeypatch):
    with socket.socket() as unused_socket:  # bound, and not listening
        unused_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{unused_socket.getsockname()[1]}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        process = subprocess.run(
            [sys.executable, "-m", "pixelvl", "chat", "ada/uvu"], capture_output=True, text=True, input=""
        )
    first, second = process.stderr.splitlines()
    assert process.returncode == 1 and "cannot be reached" in first and "'ada/uvu' is not a directory" in second
