import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText

import tiny
from modeling_uvu import UVUForConditionalGeneration
from pixelvl.building import merge_adapter
from pixelvl.cli.main import main
from pixelvl.loading import load_for_inference, load_model, load_processor
from pixelvl.training import PixelSFTConfig, PixelSFTTrainer, train
from pixelvl_core.errors import InputError
from pixelvl_core.storage.adapter_records import compute_weights_fingerprint
from runs import QUIET, create_dataset, load_weights

TOP_MODULES = ["model", "lm_head", "pixel_head", "codebook"]


@pytest.fixture
def base_and_adapter(tmp_path, monkeypatch, uvu_dir, data_file):
    """Create `first/base`, and `first/adapter` on it, in the working directory."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(uvu_dir, "first/base")
    train("lora", model="first/base", data=data_file, output_dir="first/adapter", learning_rate=0.01, max_steps=2)
    tiny.create_image().save("photo.png")


def list_adapter_commands(adapter):
    return [
        ["chat", adapter, "--prompt", "Hi", "--max-new-tokens", "1"],
        ["eval", adapter, "--data", "rows.jsonl", "--limit", "1", "--max-new-tokens", "1", "--out", "eval"],
        ["merge", adapter, "--out", "merged"],
        ["push", adapter, "ada/merged", "--merge", "--dry-run"],
        ["reconstruct", adapter, "photo.png", "--out", "reconstruction.png"],
        ["train", "lora", "--model", adapter, "--data", "rows.jsonl", "--max_steps", "1", "--out", "further"],
    ]


@pytest.mark.slow
def test_replaced_base_is_rejected_unless_allow_different_base(base_and_adapter, tuned_dirs, capsys):
    shutil.copy(tuned_dirs[0] / "model.safetensors", "first/base")
    for command in list_adapter_commands("first/adapter"):
        assert main(command) == 1
        assert "was trained on weights with the fingerprint" in capsys.readouterr().err
        assert main([*command, "--allow-different-base"]) == 0
    for loader in (AutoModelForImageTextToText, UVUForConditionalGeneration):
        for adapter in ("first/adapter", "first/adapter/checkpoint-2"):
            with pytest.raises(InputError, match="first/base' has"):
                loader.from_pretrained(adapter)
        assert loader.from_pretrained("first/adapter", allow_different_base=True).peft_config
    with pytest.raises(InputError, match="fingerprint"):
        load_model("first/base").load_adapter("first/adapter")


def test_moved_base_is_found_beside_adapter_by_fingerprint(base_and_adapter, tuned_dirs):
    expected = load_weights("first/adapter")
    os.rename("first", "second")
    torch.testing.assert_close(load_weights("second/adapter/checkpoint-2"), expected)
    os.rename("second/base", "second/renamed")
    shutil.copytree(tuned_dirs[0], "second/base")
    torch.testing.assert_close(load_weights("second/adapter"), expected)


def test_base_without_fingerprint_is_found_by_name_or_relative_path(base_and_adapter):
    expected, config = load_weights("first/adapter"), Path("second/adapter/adapter_config.json")
    os.rename("first", "second")
    os.remove("second/adapter/base_record.json")
    torch.testing.assert_close(load_weights("second/adapter"), expected)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "../base"}))
    torch.testing.assert_close(load_weights("second/adapter"), expected)


@pytest.mark.slow
def test_every_command_accepts_base_option(base_and_adapter, capsys, codebook_dir):
    os.renames("first/base", "far/away/model")
    attach = ["codebook", "attach", str(codebook_dir), "first/adapter", "--out", "attached"]
    for command in [
        *list_adapter_commands("first/adapter"),
        attach,
        ["data", "check", "rows.jsonl", "--model", "first/adapter"],
    ]:
        assert main(command) == 1
        assert "nor beside the adapter. Name it with --base" in capsys.readouterr().err
        assert main([*command, "--base", "far/away/model"]) == 0
    assert load_model("further").name_or_path == os.path.abspath("far/away/model")


def test_weight_file_mode_follows_umask(base_and_adapter, model):
    model.save_pretrained("saved")
    modes = {file.stat().st_mode for file in Path().rglob("*.safetensors")}
    assert modes == {Path("first/adapter/recipe.yaml").stat().st_mode}


def test_fingerprint_ignores_sharding_and_detects_changed_row(tmp_path):
    tensors = {
        "embed_tokens.weight": torch.randn(5000, 64),
        "mlp.weight": torch.randn(700, 300),
        "scale": torch.ones(()),
    }

    def compute_fingerprint(*shards):
        for index, shard in enumerate(shards):
            save_file(shard, tmp_path / str(index))
        return compute_weights_fingerprint([tmp_path / str(index) for index in range(len(shards))])

    fingerprints = {
        compute_fingerprint(tensors),
        compute_fingerprint(*({name: tensors[name]} for name in reversed(tensors))),
    }
    tensors["embed_tokens.weight"][1234] += 1e-3
    fingerprints.add(compute_fingerprint(tensors))
    tensors["mlp.weight"] += 1e-5
    assert len(fingerprints | {compute_fingerprint(tensors)}) == 3


def perturb_trainable_weights(model):
    torch.manual_seed(0)
    for weight in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        weight.data += 0.1 * torch.randn_like(weight)
    return model.eval()


@pytest.mark.parametrize("name", ["uvu_dir", "haplo_dir", "warm_dir"])
@pytest.mark.parametrize(
    ("added_token_count", "options"),
    [
        (0, {"target_modules": ["embed_tokens", "q_proj"]}),
        (0, {"target_modules": ["embed_tokens", "lm_head"]}),
        (0, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        (0, {"modules_to_save": ["embed_tokens"]}),
        (0, {"trainable_token_indices": [5, 110]}),
        (3, {}),
        (3, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (3, {"trainable_token_indices": [5, -1]}),
    ],
)
@pytest.mark.slow
def test_embedding_adapter_preserves_logits_when_loaded_and_merged(tmp_path, request, name, added_token_count, options):
    model_directory = request.getfixturevalue(name)
    model = load_model(model_directory)
    conversation = tiny.create_conversation(images=[tiny.create_image()])
    inputs = tiny.encode_conversations(load_processor(model_directory), conversation)
    vocabulary_size = model.resize_token_embeddings(model.config.vocab_size + added_token_count).num_embeddings
    options = {"target_modules": ["q_proj"], **options}
    if "trainable_token_indices" in options:
        options["trainable_token_indices"] = [index % vocabulary_size for index in options["trainable_token_indices"]]
    model = perturb_trainable_weights(get_peft_model(model, LoraConfig(**options)))
    model.save_pretrained(tmp_path / "adapter")
    merge_adapter(tmp_path / "adapter", tmp_path / "merged")
    auto_models = [AutoModelForImageTextToText.from_pretrained(tmp_path / output) for output in ("adapter", "merged")]
    for loaded_model in (*auto_models, load_model(tmp_path / "adapter"), load_for_inference(tmp_path / "adapter")[0]):
        torch.testing.assert_close(loaded_model(**inputs).logits, model(**inputs).logits, atol=2e-4, rtol=1e-4)


def test_merge_that_changes_logits_is_rejected(tmp_path, monkeypatch, tuned_dirs):
    monkeypatch.setattr(PeftModel, "merge_and_unload", lambda self: self.unload(), raising=False)
    with pytest.raises(InputError, match="would change its logits"):
        merge_adapter(tuned_dirs[1], tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


def test_trainable_token_indices_update_only_those_rows(tmp_path, uvu_dir, processor):
    token = processor.tokenizer.encode("red")[0]
    config = LoraConfig(target_modules=["q_proj"], trainable_token_indices=[token])
    args = PixelSFTConfig(tmp_path, learning_rate=0.01, **QUIET)
    trainer = PixelSFTTrainer(str(uvu_dir), args, train_dataset=create_dataset(4), peft_config=config)
    trainer.train()
    trainer.save_model()
    changed = (load_weights(tmp_path)["lm_head.weight"] != load_weights(uvu_dir)["lm_head.weight"]).any(1)
    assert changed.nonzero().flatten().tolist() == [token]


@pytest.mark.parametrize(
    ("name", "offloaded"),
    [
        ("warm_dir", ["lm_head"]),
        ("uvu_dir", ["pixel_head"]),
        *((name, TOP_MODULES) for name in ("haplo_dir", "warm_dir")),
    ],
)
def test_offloaded_weights_give_the_same_loss_and_codes(tmp_path, request, name, offloaded):
    model_directory = request.getfixturevalue(name)
    devices = dict.fromkeys(TOP_MODULES, "cpu") | dict.fromkeys(offloaded, "disk")
    inputs = tiny.encode_conversations(
        load_processor(model_directory),
        tiny.create_conversation(images=[tiny.create_image()]),
        return_pixel_patches=True,
    )
    patches, results = inputs.pop("pixel_patches"), []
    for model in (
        load_model(model_directory),
        load_model(model_directory, device_map=devices, offload_folder=tmp_path),
    ):
        labels = {"labels": inputs["input_ids"], "pixel_labels": model.pixel_labels(**inputs, pixel_patches=patches)}
        results.append([model(**inputs, **labels).loss, model.predict_codes(**inputs)])
    torch.testing.assert_close(*results)


def test_adapter_on_model_trained_in_memory_records_that_base(tmp_path, uvu_dir):
    args = PixelSFTConfig(tmp_path / "full", learning_rate=0.01, **QUIET)
    first = PixelSFTTrainer(str(uvu_dir), args, train_dataset=create_dataset(4))
    first.train()
    first.save_model()
    second = PixelSFTTrainer(
        first.model, PixelSFTConfig(tmp_path / "lora", lora_r=2, **QUIET), train_dataset=create_dataset(4)
    )
    second.save_model()
    assert load_model(tmp_path / "lora").name_or_path == str(tmp_path / "full")
    with pytest.raises(InputError, match="fingerprint"):
        load_model(tmp_path / "lora", base=uvu_dir)


def test_adapter_with_wrong_rank_is_rejected_with_both_shapes(tmp_path, tuned_dirs):
    config_file = shutil.copytree(tuned_dirs[1], tmp_path / "adapter") / "adapter_config.json"
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | {"r": 3}))
    with pytest.raises(InputError, match=r"lora_A.* is \[16, \d+\], and the model expects \[3, "):
        load_model(config_file.parent)


def test_adapter_round_trips_through_pickle(tuned_dirs):
    model = load_model(tuned_dirs[1])
    copy = pickle.loads(pickle.dumps(model))
    assert type(copy) is type(model)
    torch.testing.assert_close(copy.state_dict(), model.state_dict())
