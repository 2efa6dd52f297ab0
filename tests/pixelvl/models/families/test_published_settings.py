"""The settings with which real checkpoints are published, through the commands."""

import json
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor, GenerationConfig

import tiny
from pixelvl.cli.main import main
from pixelvl.evaluation.prediction import predict
from pixelvl.evaluation.run import evaluate_data
from pixelvl.generation.batches import answer_batch
from pixelvl.generation.chat import Chat
from pixelvl.loading import load_for_inference, load_processor, locate_vlm
from pixelvl.models.families import get_processor_family
from pixelvl.training import train
from pixelvl_core.errors import InputError
from runs import QUIET, create_dataset

BOX = "<|object_ref_start|>cup<|object_ref_end|><|box_start|>(1,2)<|box_end|>"
REASONING = "It is not green, not blue and not white, so it is red."  # longer than a default limit for "Red."
OVERFITTING = {"learning_rate": 0.01, "max_steps": 50, "warmup_steps": 0, "max_image_tokens": 4, **QUIET}


def write_conversation(directory, *texts):
    roles = ("user", "assistant") * (len(texts) // 2)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    return tiny.write_rows(directory / "rows.jsonl", [{"messages": messages, "images": [tiny.create_image()]}])


def render_prompt(directory):
    return AutoProcessor.from_pretrained(directory).apply_chat_template(
        tiny.create_conversation(), add_generation_prompt=True
    )


@pytest.fixture(scope="module")
def reasoning_run(tmp_path_factory, stock_dir):
    """A Qwen3.5 that has memorised one row with inline reasoning, and that row's file."""
    directory = tmp_path_factory.mktemp("reasoning")
    data = write_conversation(directory, "Colour?", f"<think>{REASONING}</think>Red.")
    train("sft", model=stock_dir("qwen3_5"), data=data, output_dir=directory / "run", **OVERFITTING)
    return directory / "run", write_conversation(directory, "Colour?", "Red.")


@pytest.mark.slow
def test_thinking_model_repeats_each_memorised_turn_without_reasoning(tmp_path, stock_dir, capsys):
    data, run = write_conversation(tmp_path, "Colour?", "Red.", "Shape?", BOX), tmp_path / "run"
    train("sft", model=stock_dir("qwen3_5"), data=data, output_dir=run, **OVERFITTING)
    assert "Thinking: off" in capsys.readouterr().err
    assert render_prompt(run).endswith("<think>\n\n</think>\n\n")
    chat = Chat(*load_for_inference(run))
    assert chat.ask("Colour?", [tiny.create_image()]) == "Red."
    assert (chat.ask("Shape?"), chat.reasoning, chat.cut_short) == (BOX, "", False)
    results = evaluate_data(run, data, tmp_path / "scores", scorer="exact")
    assert (results["accuracy"], results["cut_short"]) == (1, 0)
    tokenizer = chat.processor.tokenizer
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in GenerationConfig.from_pretrained(run).eos_token_id


@pytest.mark.slow
def test_reasoning_is_separate_from_answer_in_chat_eval_and_predict(tmp_path, reasoning_run, capsys):
    run, data = reasoning_run
    assert render_prompt(run).endswith("<think>\n")
    assert main(["chat", str(run), "--image", str(data.with_name("rows-0-0.png")), "--prompt", "Colour?"]) == 0
    captured = capsys.readouterr()
    assert captured.out == "Red.\n" and f"(Reasoning: {REASONING})" in captured.err

    assert evaluate_data(run, data, tmp_path / "scores")["accuracy"] == 1
    sample = json.loads((tmp_path / "scores/samples.jsonl").read_text())
    assert (sample["prediction"], sample["reasoning"]) == ("Red.", REASONING)
    predict(run, data, tmp_path / "out.jsonl")
    row = json.loads((tmp_path / "out.jsonl").read_text())
    assert (row["prediction"], row["prediction_reasoning"]) == ("Red.", REASONING)

    results = evaluate_data(run, data, tmp_path / "unfinished", max_new_tokens=8)
    assert (results["accuracy"], results["cut_short"]) == (0, 1)
    assert json.loads((tmp_path / "unfinished/samples.jsonl").read_text())["prediction"] == ""
    assert not evaluate_data(run, data, tmp_path / "off", thinking=False, max_new_tokens=2)["settings"]["thinking"]


@pytest.mark.slow
def test_eval_extends_its_limit_for_a_model_that_opens_reasoning_itself(tmp_path, stock_dir):
    data = write_conversation(tmp_path, "Colour?", f"<think>{REASONING}</think>Red.")
    train("sft", model=stock_dir("qwen2_5_vl"), data=data, output_dir=tmp_path / "run", **OVERFITTING)
    evaluate_data(tmp_path / "run", write_conversation(tmp_path, "Colour?", "Red."), tmp_path / "scores")
    sample = json.loads((tmp_path / "scores/samples.jsonl").read_text())
    assert (sample["prediction"], sample["reasoning"]) == ("Red.", REASONING)


def test_no_thinking_refuses_rows_with_reasoning(tmp_path, stock_dir):
    data = write_conversation(tmp_path, "Colour?", "<think>Hm.</think>Red.")
    with pytest.raises(InputError, match="thinking is off"):
        train("lora", model=stock_dir("qwen3_5"), data=data, output_dir=tmp_path / "run", thinking=False)


def test_dtype_in_text_config_is_the_stored_dtype(tmp_path, stock_dir):
    source = stock_dir("qwen3_vl", torch.bfloat16)
    assert "dtype" not in json.loads((source / "config.json").read_text())
    assert locate_vlm(source).config.dtype == torch.bfloat16
    assert main(["export", str(source), "--out", str(tmp_path)]) == 0
    assert {tensor.dtype for tensor in load_file(tmp_path / "model.safetensors").values()} == {torch.bfloat16}


def test_generation_stops_at_the_templates_end_token(stock_dir):
    model = AutoModelForImageTextToText.from_pretrained(stock_dir("qwen3_5"))
    processor = AutoProcessor.from_pretrained(stock_dir("qwen3_5"))
    end_id = processor.tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert model.generation_config.eos_token_id != end_id
    steps = []

    def force_end_token(input_ids, scores):
        steps.append(len(input_ids))
        return scores.index_fill(1, torch.tensor(end_id), torch.inf)

    answer_batch(model, processor, [tiny.create_conversation()], logits_processor=[force_end_token])
    Chat(model, processor, logits_processor=[force_end_token]).ask("Hi")
    assert steps == [1, 1]


def test_published_sampling_defaults_change_no_answer(tmp_path, stock_dir):
    source = shutil.copytree(stock_dir("qwen2_5_vl"), tmp_path / "model")
    GenerationConfig.from_pretrained(source, repetition_penalty=50.0, top_k=1).save_pretrained(source)
    model, processor = load_for_inference(source)
    inputs = tiny.encode_conversations(processor, tiny.create_conversation())
    expected_ids = model.generate(**inputs, do_sample=False, repetition_penalty=1.0, max_new_tokens=20)
    expected = processor.decode(expected_ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()
    assert Chat(model, processor, max_new_tokens=20).ask("What colour is it?") == expected
    assert answer_batch(model, processor, [tiny.create_conversation()], max_new_tokens=20) == [expected]
    torch.manual_seed(0)
    options = {"max_new_tokens": 4, "do_sample": True, "temperature": 2.0}
    assert len({Chat(model, processor, **options).ask("Hi") for _ in range(3)}) == 3


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen2_5_vl"])
def test_result_keeps_the_default_token_limits(tmp_path, stock_dir, model_type, capsys):
    train("lora", model=stock_dir(model_type), data=create_dataset(1), output_dir=tmp_path, max_steps=1, **QUIET)
    assert "at most 4,096 tokens" in capsys.readouterr().err
    processor = load_processor(tmp_path)
    media = {"image": [Image.new("RGB", (4000, 3000))], "video": [[Image.new("RGB", (1920, 1080))] * 16]}
    for medium, items in media.items():
        conversation = tiny.create_conversation(**{f"{medium}s": items})
        input_ids = get_processor_family(processor).encode_prompt(processor, conversation).inputs["input_ids"]
        assert 3600 < (input_ids == getattr(processor, f"{medium}_token_id")).sum() <= 4096
