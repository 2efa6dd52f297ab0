import json
import re
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import HfApi, ModelCard
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForImageTextToText

import tiny
from isolated_environment import run_script
from local_hub import PART_SIZE_BYTES, READ_TOKEN, WRITE_TOKEN, HubError, Repository
from pixelvl.building import make_uvu
from pixelvl.cli.main import main
from pixelvl.evaluation.run import evaluate_data
from pixelvl.hub import push_to_hub, upload
from pixelvl.loading import load_codebook, load_model, load_processor
from pixelvl.training import PixelSFTConfig, PixelSFTTrainer, train
from pixelvl_core.errors import InputError
from runs import QUIET, create_dataset, load_weights


def read_remote_card(hub, repo, revision="main"):
    return ModelCard(hub.repos[repo].get_files(revision)["README.md"].decode())


def copy_directory(directory, tmp_path):
    return Path(shutil.copytree(directory, tmp_path / "copy é"))


def test_push_uploads_only_artifact_files_in_one_private_commit(hub, tuned_dirs, tmp_path, capsys):
    directory = copy_directory(tuned_dirs[0], tmp_path)
    for name in (".env", "my_script.py", "rows.jsonl", "model-old.safetensors"):
        (directory / name).write_text("secret")
    assert main(["push", str(directory), "ada/tuned", "--dry-run"]) == 0
    listed_sizes = dict(line.split()[:2] for line in capsys.readouterr().out.splitlines()[:-2])
    assert not hub.requests

    assert main(["push", str(directory), "ada/tuned", "--tag", "v1"]) == 0
    repo = hub.repos["ada/tuned"]
    files = repo.get_files("v1")
    assert repo.private and len(repo.commits) == 2 and listed_sizes.keys() == files.keys()
    assert {name for name in files if not name.endswith(".py")} == {
        *("README.md", "config.json", "generation_config.json", "model.safetensors", "recipe.yaml"),
        *("processor_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    }
    for name, content in files.items():
        assert content != b"secret" and str(tuned_dirs[0].parents[1]).encode() not in content, name
        assert name == "README.md" or listed_sizes[name] == f"{len(content):,}"
    assert (
        len(files["model.safetensors"]) > PART_SIZE_BYTES and sum("PUT /lfs" in request for request in hub.requests) > 2
    )
    assert (
        "learning_rate: 0.01" in read_remote_card(hub, "ada/tuned").text
        and "text loss" in read_remote_card(hub, "ada/tuned").text
    )
    loaded = AutoModelForImageTextToText.from_pretrained("ada/tuned", revision="v1")
    torch.testing.assert_close(loaded.state_dict(), load_weights(directory), rtol=0, atol=0)


@pytest.mark.slow
def test_card_examples_run_without_pixelvl_installed(
    hub, uvu_dir, warm_dir, tuned_dirs, codebook_dir, tmp_path, isolated_python
):
    push_to_hub(uvu_dir, "ada/base")
    push_to_hub(tuned_dirs[1], "ada/adapter", base="ada/base", revision="trial")
    push_to_hub(warm_dir, "ada/warm", tag="v1")
    push_to_hub(codebook_dir, "ada/codebook")
    cards = [
        read_remote_card(hub, "ada/adapter", "trial"),
        *(read_remote_card(hub, f"ada/{n}") for n in ("base", "warm", "codebook")),
    ]
    examples = [re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1] for card in cards]
    (image := tiny.create_image()).save(tmp_path / "photo.jpg", "png")
    output_capture = "\nimport json; generated = json.dumps(output[0, -40:].tolist())\n"
    stdout = run_script(
        isolated_python, examples[0] + output_capture + "".join(examples[1:]) + "print(generated)", cwd=tmp_path
    )
    inputs = tiny.encode_conversations(
        load_processor(tuned_dirs[1]), [tiny.create_conversation("What is in this picture?", [image])]
    )
    expected = load_model(tuned_dirs[1]).generate(**inputs, max_new_tokens=40)[0, -40:]
    assert json.loads(stdout.splitlines()[-1]) == expected.tolist()
    assert not hub.repos["ada/adapter"].get_files("main") and (tmp_path / "decoded.png").exists()
    assert "pixelvl export ada/adapter" in cards[0].text and "vLLM" not in cards[1].text
    assert cards[0].data.base_model == "ada/base" and cards[1].data.pipeline_tag == "image-text-to-text"
    assert "codebook.png" in hub.repos["ada/codebook"].get_files() and " dB |" in cards[3].text


def test_push_refuses_adapter_with_local_missing_or_mismatched_base(hub, uvu_dir, tuned_dirs):
    with pytest.raises(InputError, match=r"local directory.*--merge"):
        push_to_hub(tuned_dirs[1], "ada/adapter")
    with pytest.raises(InputError, match="ada/nothing"):
        push_to_hub(tuned_dirs[1], "ada/adapter", base="ada/nothing")
    push_to_hub(tuned_dirs[0], "ada/other")
    with pytest.raises(InputError, match="its base model 'ada/other' has"):
        push_to_hub(tuned_dirs[1], "ada/adapter", base="ada/other")
    push_to_hub(uvu_dir, "ada/base")
    with pytest.raises(InputError, match="is private, so others"):
        push_to_hub(tuned_dirs[1], "ada/adapter", base="ada/base", public=True)
    assert "ada/adapter" not in hub.repos

    push_to_hub(tuned_dirs[1], "ada/adapter", base="ada/base")
    torch.testing.assert_close(load_weights("ada/adapter"), load_weights(tuned_dirs[1]))
    with pytest.raises(InputError, match=r"'ada/base' contains model type 'uvu'"):
        push_to_hub(tuned_dirs[1], "base", base="ada/base")
    push_to_hub(tuned_dirs[1], "ada/merged", merge=True)
    torch.testing.assert_close(load_weights("ada/merged"), load_weights(tuned_dirs[1]))


def test_push_refuses_visibility_change_and_existing_tag(hub, codebook_dir):
    assert push_to_hub(codebook_dir, "codes", tag="v1").repo_id == "ada/codes"
    assert '"ada/codes"' in read_remote_card(hub, "ada/codes").text
    with pytest.raises(InputError, match="tag 'v1' already"):
        push_to_hub(codebook_dir, "ada/codes", tag="v1")
    with pytest.raises(InputError, match="is private"):
        push_to_hub(codebook_dir, "ada/codes", public=True)
    push_to_hub(codebook_dir, "ada/open", public=True)
    assert hub.repos["ada/codes"].private and not hub.repos["ada/open"].private
    with pytest.raises(InputError, match="is public"):
        push_to_hub(codebook_dir, "ada/open")


@pytest.mark.parametrize(
    ("token", "repo", "message"),
    [
        ("", "ada/codes", "no Hugging Face token"),
        ("expired", "ada/codes", "does not accept the token"),
        (READ_TOKEN, "ada/codes", "may not write to 'ada/codes'"),
        (READ_TOKEN, "ada/there", "may not write to 'ada/there'"),
        (READ_TOKEN, "not an id", "is not a valid repository id"),
    ],
)
def test_push_reports_invalid_token_or_repo_id_in_one_line(
    hub, codebook_dir, monkeypatch, capsys, token, repo, message
):
    hub.repos["ada/there"] = Repository(private=True)
    monkeypatch.setenv("HF_TOKEN", token)
    assert main(["push", str(codebook_dir), repo]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not any(repo.get_files() for repo in hub.repos.values())


@pytest.mark.parametrize(
    "faults",
    [
        [("/repos/create", 429), ("/commit/", 429), ("/tag/", 503)],
        [("PUT /lfs", "drop_request"), ("/commit/", "drop_request")],
        [("/commit/", "drop_response"), ("/tag/", "drop_response")],
    ],
)
def test_transient_errors_result_in_one_commit(hub, uvu_dir, faults):
    hub.faults += faults
    commit = push_to_hub(uvu_dir, "ada/uvu", tag="v1").commit
    repo = hub.repos["ada/uvu"]
    assert not hub.faults and len(repo.commits) == 2 and repo.tags == {"v1": commit.oid}
    assert repo.get_files()["model.safetensors"] == (uvu_dir / "model.safetensors").read_bytes()


@pytest.mark.parametrize("fault", ["drop_request", "drop_response", 503])
def test_create_pr_opens_one_pull_request_after_transient_error(hub, codebook_dir, fault):
    assert push_to_hub(codebook_dir, "ada/codes", create_pr=True).commit.pr_num == 1  # with the same title
    hub.faults.append(("/commit/", fault))
    commit = push_to_hub(codebook_dir, "ada/codes", create_pr=True).commit
    repo = hub.repos["ada/codes"]
    assert not hub.faults and len(repo.pull_request_titles) == 2 and not repo.get_files("main")
    assert commit.pr_url == f"{hub.url}/ada/codes/discussions/2" and commit.oid == repo.branches["refs/pr/2"]
    assert "model.safetensors" in repo.get_files("refs/pr/2")


@pytest.mark.parametrize(("fault", "message"), [(429, "rate limit"), ("drop_request", "Cannot reach the Hub")])
def test_persistent_error_is_reported_and_rerun_skips_uploaded_lfs_files(hub, uvu_dir, fault, message):
    hub.faults += [("/commit/", fault)] * 4
    with pytest.raises(InputError, match=message):
        push_to_hub(uvu_dir, "ada/uvu")
    assert not hub.repos["ada/uvu"].get_files()
    hub.requests.clear()
    push_to_hub(uvu_dir, "ada/uvu")
    assert hub.repos["ada/uvu"].get_files() and not any("PUT" in request for request in hub.requests)


@pytest.mark.parametrize("damage", ["missing", "not finite", "cut", "token", "path"])
def test_push_refuses_damaged_weights_and_private_data_before_any_request(hub, uvu_dir, tmp_path, damage):
    directory = copy_directory(uvu_dir, tmp_path)
    tensors, name = load_file(uvu_dir / "model.safetensors"), "model.projector.linear_1.weight"
    if damage == "missing":
        del tensors[name]
    elif damage == "not finite":
        tensors[name] = tensors[name] * torch.nan
    save_file(tensors, directory / "model.safetensors")
    if damage == "cut":
        (directory / "model.safetensors").write_bytes((uvu_dir / "model.safetensors").read_bytes()[:-100])
    (directory / "README.md").write_text(
        {"token": "Use hf_" + "a" * 34, "path": f"Data: {tmp_path}/rows"}.get(damage, "")
    )
    message = {"missing": "copy é' lacks 1 weight", "cut": "weights of .*copy é"}.get(damage, damage)
    with pytest.raises(InputError, match=message):
        push_to_hub(directory, "ada/uvu")
    assert not hub.requests


def test_card_inherits_license_and_base_models_from_sources(hub, tower_dir, llm_dir, tmp_path):
    for name, directory, license_id in (("tower", tower_dir, "mit"), ("llm", llm_dir, "other\nlicense_name: research")):
        files = {file.name: file.read_bytes() for file in directory.iterdir()}
        hub.repos[f"lab/{name}"] = Repository(private=False)
        hub.repos[f"lab/{name}"].commit(
            files | {"README.md": f"---\nlicense: {license_id}\n---\n".encode(), "LICENSE": name.encode()}
        )
    make_uvu(tmp_path / "uvu", vision="lab/tower", llm="lab/llm")
    push_to_hub(tmp_path / "uvu", "ada/uvu")
    train(
        "sft",
        model="ada/uvu",
        data=create_dataset(4),
        output_dir=tmp_path / "tuned",
        **QUIET | {"save_strategy": "epoch"},
    )
    push_to_hub(tmp_path / "tuned" / "checkpoint-1", "ada/tuned")
    data, files = read_remote_card(hub, "ada/tuned").data, hub.repos["ada/tuned"].get_files()
    assert (data.license, data.license_name) == ("other", "research")
    assert data.license_link == "https://huggingface.co/ada/tuned/blob/main/LICENSE-llm"
    assert data.base_model == ["ada/uvu", "lab/tower", "lab/llm"]
    assert (files["LICENSE-vision"], files["LICENSE-llm"]) == (b"tower", b"llm")


def test_card_shows_only_scores_of_uploaded_weights(hub, uvu_dir, haplo_dir, tuned_dirs, tmp_path):
    directory = copy_directory(uvu_dir, tmp_path)
    data = tiny.write_rows(tmp_path / "patients.jsonl", tiny.create_colour_rows(4))
    accuracy = evaluate_data(directory, data, directory / "eval", max_new_tokens=2, instruction="a|<b>")["accuracy"]
    evaluate_data(haplo_dir, data, directory / "other", max_new_tokens=2)
    card = ModelCard(push_to_hub(directory, "ada/uvu", dry_run=True).card)
    assert [result.metric_value for result in card.data.eval_results] == [accuracy]
    assert "jsonl" not in str(card) and r"instruction a\|\<b\> |" in card.text
    with pytest.raises(InputError, match="other weights"):
        push_to_hub(directory, "ada/uvu", results=[directory / "other"])
    push_to_hub(directory, "ada/uvu")
    assert "accuracy (exact)" in push_to_hub(uvu_dir, "ada/uvu").card  # the same weights, without the results
    assert (
        "accuracy" not in push_to_hub(tuned_dirs[0], "ada/uvu").card
        and "scores.json" not in hub.repos["ada/uvu"].get_files()
    )


@pytest.mark.slow
def test_push_to_hub_method_uploads_models_codebooks_and_trainers(hub, uvu_dir, codebook_dir, tmp_path):
    model = AutoModelForImageTextToText.from_pretrained(uvu_dir)
    model.push_to_hub("ada/uvu", tags=["mine"], max_shard_size="100KB")
    assert "mine" in read_remote_card(hub, "ada/uvu").data.tags and len(load_processor("ada/uvu").tokenizer) > 0
    torch.testing.assert_close(load_weights("ada/uvu"), model.state_dict())
    model.save_pretrained(tmp_path / "uvu", push_to_hub=True, repo_id="ada/uvu")
    assert [name for name in hub.repos["ada/uvu"].get_files() if "safetensors" in name] == ["model.safetensors"]
    load_processor(uvu_dir).save_pretrained(tmp_path / "processor", push_to_hub=True)
    assert "processing_uvu.py" in hub.repos["ada/processor"].get_files()
    load_codebook(codebook_dir).push_to_hub("ada/codes")
    assert AutoModel.from_pretrained("ada/codes").fingerprint == load_codebook(codebook_dir).fingerprint

    options = {"lora_parts": ["language_model"], "push_to_hub": True, "hub_model_id": "ada/lora", "max_steps": 1}
    args = PixelSFTConfig(str(tmp_path / "run"), **QUIET | options | {"save_strategy": "steps", "save_steps": 1})
    trainer = PixelSFTTrainer(
        "ada/uvu", args, processing_class=load_processor(uvu_dir), train_dataset=create_dataset(4)
    )
    trainer.train()
    trainer.save_model()
    assert not any(name.endswith((".bin", ".pt")) for name in hub.repos["ada/lora"].get_files())
    torch.testing.assert_close(load_weights("ada/lora"), load_weights(tmp_path / "run"))
    assert all(repo.private for repo in hub.repos.values())


def test_upload_scripts_publish_each_artifact_kind(hub, tuned_dirs, codebook_dir, photos_dir, monkeypatch):
    for script, *arguments in (
        ("push_model", tuned_dirs[0] / "checkpoint-2", "ada/model", "v1"),
        ("push_adapter", tuned_dirs[1], "ada/adapter", "ada/base"),
        ("push_adapter", tuned_dirs[1], "ada/merged"),
        ("push_codebook", codebook_dir, "ada/codes", photos_dir),
    ):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(Path(__file__).parents[3] / "hub_upload" / f"{script}.py"), run_name="__main__")
    assert "optimizer.pt" not in hub.repos["ada/model"].get_files("v1")
    torch.testing.assert_close(load_weights("ada/adapter"), load_weights("ada/merged"))
    assert re.search(r"\| local data \w+ \| 4 \|", read_remote_card(hub, "ada/codes").text)


def test_missing_repository_error_includes_repo_id(capsys):
    assert main(["chat", "ada/nothing", "--prompt", "Hi"]) == 1
    assert "'ada/nothing' is not a " in capsys.readouterr().err


def test_pushed_adapter_pins_base_revision(hub, uvu_dir, tuned_dirs):
    commit = push_to_hub(uvu_dir, "ada/base").commit
    push_to_hub(tuned_dirs[1], "ada/adapter", base="ada/base")
    push_to_hub(tuned_dirs[0], "ada/base")
    assert json.loads(hub.repos["ada/adapter"].get_files()["adapter_config.json"])["revision"] == commit.oid
    inputs = tiny.encode_conversations(load_processor(uvu_dir), tiny.create_conversation(images=[tiny.create_image()]))
    model_class = type(load_model(uvu_dir))
    for load in (load_model, AutoModelForImageTextToText.from_pretrained, model_class.from_pretrained):
        torch.testing.assert_close(load("ada/adapter")(**inputs).logits, load_model(tuned_dirs[1])(**inputs).logits)


def test_adapter_scores_are_omitted_for_different_base(hub, tuned_dirs, tmp_path, data_file):
    directory = copy_directory(tuned_dirs[1], tmp_path)
    evaluate_data(directory, data_file, directory / "eval", max_new_tokens=2)
    card = push_to_hub(directory, "ada/merged", merge=True, dry_run=True).card
    assert "accuracy (exact)" in card and "text loss" in card
    card = push_to_hub(directory, "ada/merged", merge=True, base=tuned_dirs[0], allow_different_base=True).card
    assert "accuracy (exact)" not in card and "text loss" not in card


def test_every_push_to_hub_method_is_private_and_omits_local_paths(hub, uvu_dir, warm_dir, tmp_path):
    push_to_hub(uvu_dir, "ada/base")
    args = PixelSFTConfig(str(tmp_path / "run"), lora_r=2, max_tiles=2, hub_token=WRITE_TOKEN, **QUIET)
    trainer = PixelSFTTrainer(str(uvu_dir), args, train_dataset=create_dataset(4))
    with pytest.raises(InputError, match="local directory"):
        trainer.model.push_to_hub("ada/lora")
    trainer.model.push_to_hub("ada/lora", base="ada/base")
    assert load_processor("ada/lora").image_processor.max_tiles == 2
    load_model("ada/lora").push_to_hub("ada/again")
    processor = load_processor(warm_dir)
    parts = (processor, processor.image_processor, processor.video_processor, load_model(warm_dir).config)
    for number, part in enumerate(parts):
        part.push_to_hub(f"ada/pushed-{number}")
        part.save_pretrained(tmp_path / f"saved-{number}", push_to_hub=True)
    assert len(hub.repos) == 11 and all(repo.private for repo in hub.repos.values())
    uploaded = b"".join(content for repo in hub.repos.values() for content in repo.get_files().values())
    assert str(tmp_path.parent).encode() not in uploaded and WRITE_TOKEN.encode() not in uploaded


def test_retry_follows_rate_limit_header_and_covers_connection_errors(hub, codebook_dir, monkeypatch):
    delays = []
    commit = HfApi.create_commit
    errors = [ConnectionError("Network error")]

    def fail_once(*args, **kwargs):
        if errors:
            raise errors.pop()
        return commit(*args, **kwargs)

    monkeypatch.setattr(upload, "time", SimpleNamespace(sleep=delays.append))
    monkeypatch.setattr(HfApi, "create_commit", fail_once)
    hub.faults.append(("/repos/create", HubError(429, ratelimit='"api";r=0;t=55')))
    push_to_hub(codebook_dir, "ada/codes")
    assert delays == [56, 0.01] and hub.repos["ada/codes"].get_files()
