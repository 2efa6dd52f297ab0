import json
import subprocess
import sys
from dataclasses import fields

import pytest
import torch
import yaml
from peft import LoraConfig
from transformers import AutoModelForImageTextToText
from trl import SFTConfig

import tiny
from pixelvl.cli.main import main
from pixelvl.loading import load_model, load_processor, locate_vlm
from pixelvl.models.serialization.locations import locate_model
from pixelvl.training import PixelSFTConfig, PixelSFTTrainer, train
from pixelvl.training.model_setup import load_for_training
from pixelvl.training.options.recipes import resolve_recipe
from pixelvl.training.sft.supported_options import SUPPORTED_OPTIONS, UNSUPPORTED_OPTIONS
from pixelvl_core import progress_bars
from pixelvl_core.errors import InputError
from runs import QUIET, create_dataset, get_changed_parts, load_weights

TAGGED_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}Q:{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<image>' }}{% endfor %} A:{% else %}"
    "{% generation %}{{ m.content[0].text }}<pad>{% endgeneration %}{% endif %}{% endfor %}"
)
TEXT_ONLY_TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<pad>{% endfor %}"
TEXT_ONLY_TEMPLATE += "{% if add_generation_prompt %}[assistant]{% endif %}"


def create_trainer(tmp_path, model_dir, **options):
    return PixelSFTTrainer(
        str(model_dir), PixelSFTConfig(tmp_path, **QUIET, **options), train_dataset=create_dataset(1)
    )


def decode_first_batch(trainer):
    """Return the first batch's text, the text of its labels, and the batch."""
    batch = next(iter(trainer.get_train_dataloader()))
    decode, labels = trainer.processing_class.decode, batch["labels"]
    return decode(batch["input_ids"][0]), decode(labels[labels >= 0]), batch


@pytest.mark.parametrize("name", [field.name for field in fields(SFTConfig) if field.init])
def test_every_sft_config_field_is_supported_or_rejected(tmp_path, name):
    assert (name in SUPPORTED_OPTIONS) != (name in UNSUPPORTED_OPTIONS), "Classify the option in supported_options.py."
    if name in UNSUPPORTED_OPTIONS:
        allowed_value = UNSUPPORTED_OPTIONS[name][0][0]
        with pytest.raises(InputError, match=f"{name}=.* is not supported"):
            PixelSFTConfig(tmp_path, **{name: not allowed_value if isinstance(allowed_value, bool) else "other"})


def test_option_tables_contain_only_existing_fields():
    assert SUPPORTED_OPTIONS | UNSUPPORTED_OPTIONS.keys() <= {field.name for field in fields(SFTConfig)}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('use_dora: "no"', False),
        ('packing: "false"', False),
        ("save_strategy: no", "no"),
        ('lora_r: "8"', 8),
        ("per_device_train_batch_size: 4.0", 4),
        ("learning_rate: 2e-5", 2e-5),
        ("train_parts: projector", ["projector"]),
        ("lr_scheduler_kwargs: {num_cycles: 2}", {"num_cycles": 2}),
        ("lr_scheduler_kwargs: {min_lr: 1e-6}", {"min_lr": 1e-6}),
        ("resume_from_checkpoint: false", False),
        ("report_to: [none]", ["none"]),
        ("run_name: 2024", "2024"),
    ],
)
def test_resolve_recipe_parses_values_like_flags(tmp_path, uvu_dir, line, expected):
    (tmp_path / "r.yaml").write_text(line)
    (value,) = resolve_recipe(tmp_path / "r.yaml", {}, locate_vlm(uvu_dir).config).values()
    assert value == expected and type(value) is type(expected)


@pytest.mark.parametrize(
    "line",
    [
        *("learning_rate:", "learning_rate: -1", "learning_rate: .nan", "lora_r: 2.5", "packing: maybe"),
        *("max_steps: true", "save_strategy: often", "lora_dropout: 2", "seed: [1, 2]", "num_train_epochs: 0"),
        *("image_loss_weight: 1", "gate_learning_rate: 1", "connector_learning_rate: 1", "pad_to_multiple_of: 8"),
        *(
            "vision_tower_learning_rate: 1\ntrain_parts: projector",
            "teacher: some/vit",
            "attn_implementation: flash",
            "lr_scheduler_type: cosine_with_min_lr",
            "metric_for_best_model: accuracy",
            "packing_strategy: wrapped",
        ),
    ],
)
def test_invalid_or_unused_option_error_starts_with_its_name(tmp_path, uvu_dir, data_file, line):
    (tmp_path / "r.yaml").write_text(line)
    with pytest.raises(InputError, match=f"^{line.partition(':')[0]}"):
        train(tmp_path / "r.yaml", model=uvu_dir, data=data_file, output_dir=tmp_path / "out")


def test_resolve_recipe_omits_option_disabled_by_override(tmp_path, uvu_dir):
    (tmp_path / "r.yaml").write_text("pixel_supervision: true\nimage_loss_weight: 2")
    settings = resolve_recipe(tmp_path / "r.yaml", {"pixel_supervision": False}, locate_vlm(uvu_dir).config)
    assert settings == {"pixel_supervision": False}


@pytest.mark.parametrize("recipe", ["sft", "r.yaml"])
@pytest.mark.slow
def test_lora_option_enables_lora(tmp_path, monkeypatch, uvu_dir, recipe):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "r.yaml").write_text("lora_r: 4")
    train(
        recipe,
        model=uvu_dir,
        data=create_dataset(8),
        output_dir="out",
        **QUIET,
        **{"lora_r": 4} if recipe == "sft" else {},
    )
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["r"] == 4
    assert get_changed_parts(load_weights(uvu_dir), load_weights("out")) == {"language_model", "projector"}


def test_train_parts_override_removes_part_from_lora_parts(uvu_dir):
    settings = resolve_recipe("lora", {"train_parts": ["projector"]}, locate_vlm(uvu_dir).config)
    assert (settings["lora_parts"], settings["train_parts"]) == (["language_model"], ["projector"])


def test_options_conflicting_with_loaded_model_or_adapter_are_rejected(tmp_path, model, tuned_dirs):
    for options, trainer_options in (
        ({"lora_r": 4}, {"peft_config": LoraConfig()}),
        ({"model_init_kwargs": {"dtype": 1}}, {}),
    ):
        with pytest.raises(InputError, match=r"peft_config conflicts|model_init_kwargs applies on loading"):
            PixelSFTTrainer(
                model, PixelSFTConfig(tmp_path, **options), train_dataset=create_dataset(1), **trainer_options
            )
    with pytest.raises(InputError, match="The adapter has lora_parts"):
        train(
            "lora",
            model=tuned_dirs[1],
            data=create_dataset(1),
            output_dir=tmp_path / "out",
            lora_parts=["vision_tower"],
        )


@pytest.mark.parametrize(
    ("template", "start"), [(TAGGED_TEMPLATE, "Q:<image_start>"), (TEXT_ONLY_TEMPLATE, "[user]<image_start>")]
)
def test_chat_template_path_sets_labels_saved_template_and_stop_token(tmp_path, uvu_dir, template, start):
    (tmp_path / "t.jinja").write_text(template)
    trainer = create_trainer(tmp_path / "out", uvu_dir, chat_template_path=str(tmp_path / "t.jinja"), lora_r=2)
    text, label_text, _ = decode_first_batch(trainer)
    assert text.startswith(start) and label_text == "red<pad>"
    trainer.save_model()
    processor = load_processor(tmp_path / "out")
    assert processor.apply_chat_template(tiny.create_conversation(answer="red")).endswith("red<pad>")
    stop_token_ids = AutoModelForImageTextToText.from_pretrained(tmp_path / "out").generation_config.eos_token_id
    assert processor.tokenizer.convert_tokens_to_ids("<pad>") in stop_token_ids


def test_eos_token_terminates_answers(tmp_path, uvu_dir, vlm_dir):
    assert decode_first_batch(create_trainer(tmp_path, uvu_dir, eos_token="<pad>"))[1] == "red<pad>"
    with pytest.raises(InputError, match="eos_token is '<none>'"):
        create_trainer(tmp_path, uvu_dir, eos_token="<none>")
    with pytest.raises(InputError, match="uses '<end_of_utterance>', which is not in the model's vocabulary"):
        create_trainer(tmp_path, uvu_dir, chat_template_path=str(vlm_dir))


def test_loss_padding_and_shuffle_options_change_batches(tmp_path, uvu_dir):
    assert decode_first_batch(create_trainer(tmp_path, uvu_dir, completion_only_loss=True))[1] == "red<|im_end|>"
    assert "What colour" in decode_first_batch(create_trainer(tmp_path, uvu_dir, completion_only_loss=False))[1]
    padded = decode_first_batch(create_trainer(tmp_path, uvu_dir, packing=False, pad_to_multiple_of=128))[2]
    assert padded["input_ids"].shape == (1, 128)
    mixture = PixelSFTConfig(tmp_path, shuffle_dataset=False).create_mixture(
        create_trainer(tmp_path, uvu_dir).mixture.sources * 9
    )
    assert [pack[0][0] for pack in mixture.iterate_packs(0)] == list(range(9))


@pytest.mark.parametrize(("bf16", "precision"), [(False, "no"), (None, "bf16")])
def test_bf16_overrides_launcher_precision(tmp_path, monkeypatch, bf16, precision):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    args = PixelSFTConfig(tmp_path, bf16=bf16)
    assert (args.mixed_precision, args.bf16) == (precision, precision == "bf16")


@pytest.mark.slow
def test_short_run_logs_every_step_and_saved_recipe_reproduces_it(tmp_path, capsys, monkeypatch, uvu_dir, data_file):
    monkeypatch.setattr(progress_bars, "LOG_SECONDS", 1e-9)
    train("sft", model=uvu_dir, data=data_file, output_dir=tmp_path / "a", max_steps=16, learning_rate=0.01)
    log = capsys.readouterr().err
    assert "\nTraining:  50% 8/16" in log and "\nStep 16: loss " in log
    entries = map(json.loads, (tmp_path / "a/metrics.jsonl").read_text().splitlines())
    curve = [entry for entry in entries if "loss" in entry]
    assert len(curve) == 16 and all(entry["loss"] == entry["text_loss"] for entry in curve)
    recipe = yaml.safe_load((tmp_path / "a/recipe.yaml").read_text())
    assert (recipe["model"], recipe["data"]) == (str(uvu_dir), [str(data_file)])
    assert main(["train", str(tmp_path / "a/recipe.yaml"), "--out", str(tmp_path / "b")]) == 0
    torch.testing.assert_close(load_weights(tmp_path / "a"), load_weights(tmp_path / "b"))


def test_help_fits_terminal_and_help_all_lists_trl_options(capsys):
    for flag, fits in (("--help", True), ("--help-all", False)):
        with pytest.raises(SystemExit):
            main(["train", flag])
        lines = capsys.readouterr().out.splitlines()
        assert (len(lines) <= 24 and max(map(len, lines)) <= 80) == fits
    assert any("--adam_epsilon" in line for line in lines)


@pytest.mark.slow
def test_lora_run_prints_only_summary_and_metrics(tmp_path, uvu_dir, data_file):
    command = ["train", "lora", "--model", uvu_dir, "--data", data_file, "--out", tmp_path / "out", "--max_steps", "2"]
    process = subprocess.run([sys.executable, "-m", "pixelvl", *command], capture_output=True, text=True, check=True)
    source_summary = [f"{data_file}:", "Schema:", "Read:", "Rows:"]
    expected = [*source_summary, "Model:", "Data:", "Images:", "Steps:", "Step"]
    assert list(dict.fromkeys(line.split()[0] for line in process.stderr.splitlines())) == expected


def test_flex_attention_applies_only_to_language_model(tmp_path, uvu_dir, stock_dir):
    args = PixelSFTConfig(tmp_path, attn_implementation="flex_attention", **QUIET)
    locations = [locate_model(directory) for directory in (uvu_dir, stock_dir("idefics3"))]
    models = [load_for_training(location, args, load_processor(location)) for location in locations]
    for model in (*models, load_model(uvu_dir, attn_implementation="flex_attention")):
        configs = (model.config.text_config, model.config.vision_config)
        assert [config._attn_implementation for config in configs] == ["flex_attention", "sdpa"]
