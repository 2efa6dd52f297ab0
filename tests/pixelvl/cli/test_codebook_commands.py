import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

import tiny
from fork_server import get_forking_python
from pixelvl.cli.main import main
from pixelvl.loading import load_codebook, load_model
from pixelvl.training.run import train
from pixelvl.utils.recipe_files import read_recipe
from pixelvl_core.errors import InputError
from tokenization_pixel import FitSettings, PixelCodebook


def run_codebook_command(*argv):
    return main(["codebook", *map(str, argv)])


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


@pytest.mark.slow
def test_killed_fit_resumes_to_identical_files_and_leaves_no_workers(tmp_path, caplog, photos_dir):
    options = ["fit", photos_dir, "--size", 16, "--rounds", 3, "--memory-gb", 0.001, "--out"]
    command = [sys.executable, "-m", "pixelvl", "codebook", *map(str, options), tmp_path / "killed"]
    with subprocess.Popen(command) as process:
        while not (tmp_path / "killed/.partial-fit/checkpoint.safetensors").exists():
            assert process.poll() is None
            time.sleep(0.01)
        workers = psutil.Process(process.pid).children()
        process.kill()
    assert process.returncode == -signal.SIGKILL

    assert run_codebook_command(*options, tmp_path / "killed") == 0 and "Resuming" in caplog.text
    assert run_codebook_command(*options, tmp_path / "uninterrupted") == 0
    assert read_files(tmp_path / "killed") == read_files(tmp_path / "uninterrupted")
    assert workers and all(not worker.is_running() or worker.status() == "zombie" for worker in workers)


def test_failed_save_keeps_checkpoint_for_retry(tmp_path, monkeypatch, capsys, caplog, photos_dir):
    replace, output_directory = Path.replace, tmp_path / "out"

    def replace_with_full_disk(path, target):
        if target.name == "config.json":  # the other files have already been moved
            raise OSError(28, "No space left on device")
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_with_full_disk)
        assert run_codebook_command("fit", photos_dir, "--size", 4, "--out", output_directory) == 1
    assert "disk or its quota is full" in capsys.readouterr().err
    assert run_codebook_command("fit", photos_dir, "--size", 5, "--out", output_directory) == 1
    assert "whose size is 4, and not 5" in capsys.readouterr().err
    assert (
        run_codebook_command("fit", photos_dir, "--size", 4, "--out", output_directory) == 0
        and "after round 2" in caplog.text
    )
    assert len(load_codebook(output_directory).codewords) == 4 and not list(output_directory.glob(".*"))


@pytest.mark.slow
def test_two_process_fit_matches_single_process_fit(tmp_path, photos_dir):
    (photos_dir / "1-damaged.png").write_bytes(b"not an image")
    tiny.create_image(500, 300).save(photos_dir / "large.jpg")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = ["fit", photos_dir, "--size", 200, "--out"]
    launcher_args = [
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes=2",
        f"--main_process_port={port}",
    ]
    command = [get_forking_python(), *launcher_args, "-m", "pixelvl", "codebook", *map(str, options), tmp_path / "two"]
    result = subprocess.run([*command, "--device=cpu"], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Saved 200 codewords from 5 images (1 unreadable skipped)") == 1
    assert result.stderr.count("1-damaged.png") == 1
    assert run_codebook_command(*options, tmp_path / "one", "--device=cpu") == 0
    assert read_files(tmp_path / "two") == read_files(tmp_path / "one")


def test_flags_override_recipe_options(tmp_path, data_file):
    (tmp_path / "mine.yaml").write_text("size: 8\ncache-size: 1e3\ntolerance: 1e-5\nrounds: 5\nmax_images: 6\n")
    assert (
        run_codebook_command(
            "fit", data_file, "--recipe", tmp_path / "mine.yaml", "--rounds", 1, "--out", tmp_path / "out"
        )
        == 0
    )
    fit_record = load_codebook(tmp_path / "out").config.fit
    assert [fit_record[name] for name in ("cache_size", "tolerance", "rounds", "images")] == [1000, 1e-5, 1, 6]


def test_paper_recipe_matches_published_settings():
    recipe = read_recipe("paper", "codebook")
    assert (recipe.pop("size"), recipe.pop("max_images")) == (200_000, 10**6)
    assert FitSettings(**recipe) == FitSettings(2 * 10**8, 2 * 10**7, 10**8, 50, rounds=50, tolerance=1e-4)


def test_attach_accepts_updated_codebook_and_rejects_unrelated_one(tmp_path, capsys, photos_dir, uvu_dir, codebook_dir):
    grown, refined, unrelated = tmp_path / "grown", tmp_path / "refined", tmp_path / "other"
    assert run_codebook_command("update", codebook_dir, photos_dir, "--grow", 6, "--out", grown) == 0
    assert run_codebook_command("update", grown, photos_dir, "--out", refined) == 0
    assert run_codebook_command("attach", refined, uvu_dir, "--out", tmp_path / "uvu") == 0
    before, after = load_model(uvu_dir).state_dict(), load_model(tmp_path / "uvu")
    assert after.config.codebook_fingerprint == load_codebook(refined).fingerprint == after.codebook.fingerprint
    assert len(after.pixel_head.weight) == after.config.codebook_size == 10
    for name in before.keys() - {"codebook.codewords", "codebook.counts"}:
        assert torch.equal(after.state_dict()[name][: len(before[name])], before[name]), name

    assert run_codebook_command("fit", photos_dir, "--size", 10, "--out", unrelated) == 0
    assert run_codebook_command("attach", unrelated, tmp_path / "uvu", "--out", tmp_path / "refused") == 1
    error = capsys.readouterr().err
    assert after.codebook.fingerprint in error and "--new-head" in error and not (tmp_path / "refused").exists()
    assert (
        run_codebook_command("attach", unrelated, tmp_path / "uvu", "--new-head", "--out", tmp_path / "restarted") == 0
    )
    assert load_model(tmp_path / "restarted").codebook.fingerprint == load_codebook(unrelated).fingerprint


@pytest.mark.slow
def test_attach_grows_adapter_pixel_head_and_adapter_rejects_other_codebook(
    tmp_path, uvu_dir, codebook_dir, data_file, photos_dir
):
    base, adapter = shutil.copytree(uvu_dir, tmp_path / "base"), tmp_path / "adapter"
    train("uvu-pretrain", model=base, data=data_file, output_dir=adapter, lora_parts=["language_model"], max_steps=2)
    assert run_codebook_command("update", codebook_dir, photos_dir, "--grow", 2, "--out", tmp_path / "grown") == 0
    assert run_codebook_command("attach", tmp_path / "grown", adapter, "--out", tmp_path / "merged") == 0
    (trained,) = (v for k, v in load_file(adapter / "adapter_model.safetensors").items() if k.endswith("head.weight"))
    assert torch.equal(load_model(tmp_path / "merged").pixel_head.weight[:4], trained)
    train("uvu-pretrain", model=tmp_path / "merged", data=data_file, output_dir=tmp_path / "more", max_steps=1)

    model = load_model(uvu_dir)
    model.set_codebook(PixelCodebook.from_codewords(model.codebook.codewords.flip(0)), new_head=True)
    model.save_pretrained(base)
    with pytest.raises(InputError, match="was trained with codebook"):
        load_model(adapter, allow_different_base=True)


def test_report_is_self_contained_and_escapes_file_names(tmp_path, capsys, caplog, codebook_dir, photos_dir):
    load_codebook(codebook_dir).decode([[0, 0, 3]]).save(photos_dir / "<script>{{7*7}}.png")
    (photos_dir / "half.png").write_bytes((photos_dir / "0.PNG").read_bytes()[:200])
    assert run_codebook_command("report", codebook_dir, photos_dir, "--out", tmp_path / "out") == 0
    assert "5 images (1 unreadable skipped)" in capsys.readouterr().out and "half.png" in caplog.text
    text, page = ((tmp_path / "out" / name).read_text(encoding="utf-8") for name in ("report.json", "report.html"))
    report = json.loads(text)
    assert (report["patches"], report["skipped_images"], report["source"]) == (4 * 20 + 3, 1, photos_dir.name)
    assert f"{report['psnr']:.2f} dB" in page and f"{report['ssim']:.3f}" in page
    assert "<b>Best:</b> &lt;script&gt;{{7*7}}.png, exact" in page and "<script" not in page
    links = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(links) >= 10 and all(link.startswith("data:") for link in links)
    assert str(tmp_path.parent) not in text + page


def test_checkpoints_without_fingerprints_can_be_updated_and_attached(tmp_path, uvu_dir, codebook_dir, photos_dir):
    for source, name, key in ((uvu_dir, "uvu", "codebook_fingerprint"), (codebook_dir, "codebook", "ancestors")):
        file = shutil.copytree(source, tmp_path / name) / "config.json"
        file.write_text(json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != key}))
    assert run_codebook_command("update", tmp_path / "codebook", photos_dir, "--out", tmp_path / "refined") == 0
    assert run_codebook_command("attach", tmp_path / "refined", tmp_path / "uvu", "--out", tmp_path / "out") == 0
    assert torch.equal(load_model(tmp_path / "out").pixel_head.weight, load_model(uvu_dir).pixel_head.weight)
