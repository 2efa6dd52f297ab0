import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from safetensors.torch import load_file, save_file

import tiny
from pixelvl.cli.main import main
from pixelvl.loading import load_codebook, load_for_inference, load_model
from pixelvl.visualization.reconstruction import reconstruct


def run_command(*argv):
    return main([str(value) for value in argv])


def test_help_imports_no_large_library():
    code = "import sys, pixelvl.cli.main; sys.exit(bool({'torch', 'transformers', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
def test_uvu_commands_run_end_to_end(tmp_path, capsys, photos_dir, vlm_dir, data_file):
    codebook, uvu, checkpoint, adapter = (tmp_path / "my runs" / name for name in ("a", "b", "c", "d"))
    assert run_command("codebook", "fit", photos_dir, "--size", 16, "--out", codebook) == 0
    assert run_command("init", "uvu", "--from-vlm", vlm_dir, "--codebook", codebook, "--out", uvu) == 0
    capsys.readouterr()
    data = ["--data", data_file, "--eval_data", data_file]
    assert (
        run_command("train", "uvu-pretrain", "--model", uvu, *data, "--output_dir", checkpoint, "--hub_token", "secret")
        == 0
    )
    assert json.loads(capsys.readouterr().out)["eval_image_loss"] > 0
    assert "secret" not in (checkpoint / "recipe.yaml").read_text()

    (tmp_path / "mine.yaml").write_text("lora_parts: language_model\nlearning_rate: 2e-5\nlora_r: 4\n")
    flags = ["--output_dir", adapter, "--lora_r", 2]
    assert run_command("train", tmp_path / "mine.yaml", "--model", checkpoint, "--data", data_file, *flags) == 0
    saved = yaml.safe_load((adapter / "recipe.yaml").read_text())
    assert (saved.pop("model"), saved.pop("data")) == (str(checkpoint), [str(data_file)])
    assert saved == {"lora_parts": ["language_model"], "learning_rate": 2e-5, "lora_r": 2}
    assert load_model(adapter).peft_config["default"].r == 2

    assert run_command("reconstruct", adapter, photos_dir / "0.PNG", "--out", tmp_path / "out.png") == 0
    assert Image.open(tmp_path / "out.png").width > 3 * 512


@pytest.mark.slow
def test_haplovl_commands_run_end_to_end(tmp_path, capsys, photos_dir, vit_dir, llm_dir, codebook_dir, data_file):
    model = tmp_path / "my runs" / "start"
    assert (
        run_command(
            "init", "haplovl", "--vision", vit_dir, "--llm", llm_dir, "--codebook", codebook_dir, "--out", model
        )
        == 0
    )
    for recipe in ("haplovl-distill", "haplovl-align", "uvu-pretrain", "lora"):
        capsys.readouterr()
        data, out = ["--data", data_file, "--eval_data", data_file], model.parent / recipe
        assert run_command("train", recipe, "--model", model, *data, "--output_dir", out) == 0
        assert json.loads(capsys.readouterr().out)["eval_loss"] > 0
        model = out
    assert run_command("reconstruct", model, photos_dir / "0.PNG", "--out", tmp_path / "out.png") == 0
    assert "of 16 codes" in capsys.readouterr().out


def test_reconstruct_matches_reference_mean_patch_and_psnr(model, processor):
    model.pixel_head.weight.data.zero_()  # every code is then as likely as any other
    result, colours = (
        reconstruct(model, processor, model.codebook.decode([[0] * 3] * 2)),
        np.array([*tiny.COLOURS.values()]),
    )
    assert np.abs(np.array(result.from_model) - colours.mean(0)).max() <= 0.5
    error = np.square(colours.mean(0) - colours[0]).mean()
    assert (
        result.model_psnr == pytest.approx(10 * np.log10(255**2 / error), abs=0.05) and result.codebook_psnr == np.inf
    )


def test_reconstruct_assembles_tiles(warm_dir):
    model, processor = load_for_inference(warm_dir, do_image_splitting=True)
    codes = np.random.default_rng(0).integers(4, size=(4, 6))
    result = reconstruct(model, processor, model.codebook.decode(codes), likeliest=True)
    assert result.codes.tolist() == codes.tolist()
    assert np.array_equal(result.from_model, model.codebook.decode(result.predicted_codes))


def test_reconstruct_returns_target_and_predicted_codes(model, processor):
    codes = np.array([[0, 1, 2], [3, 2, 1]])
    image = model.codebook.decode(codes)
    model.pixel_head.bias.data[2] += 100
    result = reconstruct(model, processor, image)
    assert np.array_equal(result.from_codebook, image)
    assert result.from_model.getcolors() == [(96 * 64, tiny.COLOURS["blue"])]
    corners = [result.side_by_side().getpixel((20 + 520 * panel, 50)) for panel in range(3)]
    assert corners == [tiny.COLOURS[name] for name in ("red", "red", "blue")]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("codebook fit {tmp}/none --size 4 --out {out}", "none' does not exist"),
        ("codebook fit {photos} --size 9000 --out {out}", "at least 9,000 patches"),
        ("codebook fit {photos} --size 0 --out {out}", "size is 0"),
        ("codebook fit {photos} --out {out}", "Add --size K"),
        ("codebook fit {photos} --size 4000000000 --out {out}/deep/er", "GB are free"),
        ("codebook fit {photos} --recipe nope --out {out}", "one of: paper"),
        ("codebook fit {uvu}/model.safetensors --size 4 --out {out}", "safetensors' (not an image file)"),
        ("codebook fit {data} --size 4 --column picture --out {out}", "image=picture"),
        ("codebook fit {photos} --size 4 --split test --out {out}", "holds image files"),
        ("codebook update {codebook} {photos} --grow 0 --out {out}", "grow is 0"),
        ("codebook update {uvu} {photos} --out {out}", "pixelvl codebook fit"),
        ("codebook update {codebook} {photos} --grow 9000 --out {out}", "at least 9,000 patches"),
        ("codebook report {codebook} {llm} --out {out}", "holds no images"),
        ("codebook report {codebook} {photos} --out {photos}", "not an empty directory"),
        ("codebook attach {codebook} {llm} --out {out}", "reads images and text"),
        ("codebook fit {photos} --size 4 --out {photos}", "not an empty directory"),
        ("codebook fit {photos} --size 4 --out {data}/sub", "not a writable directory"),
        ("init uvu --vision {llm} --llm {llm} --out {out}", "is a qwen2 model"),
        ("init uvu --from-vlm {llm} --out {out}", "is a qwen2 model"),
        ("init uvu --from-vlm {tmp}/none --out {out}", "is not a directory"),
        ("init uvu --from-vlm {photos} --out {out}", "has no config.json"),
        ("init uvu --vision {llm} --out {out}", "--llm"),
        ("init uvu --from-vlm {llm} --codebook {uvu} --out {out}", "pixelvl codebook fit"),
        ("init haplovl --from-vlm {llm} --from-official {llm} --out {out}", "Give one of"),
        ("init haplovl --from-vlm {llm} --llm {llm} --out {out}/deep", "Give one of"),
        ("init haplovl --from-vlm {llm} --out {out}", "is a qwen2 model"),
        ("init haplovl --vision {llm} --llm {llm} --out {out}", "must be a CLIP"),
        ("init haplovl --vision {llm} --llm {llm} --max-tiles 0 --out {out}", "max_tiles is 0"),
        ("init haplovl --from-official {llm} --out {out}", "of the type haplo"),
        ("init haplovl --from-official {tmp}/none --out {out}", "is not a directory"),
        ("train nope --model {uvu} --data {data} --output_dir {out}", "lora, sft, uvu-pretrain"),
        ("train sft --model {llm} --data {data} --output_dir {out}", "reads images and text"),
        ("train sft --model {uvu} --data {tmp}/none.jsonl --output_dir {out}", "none.jsonl' does not exist"),
        ("train sft --model {uvu} --data {data} --output_dir {out} --max_length 8", "over --max_length 8"),
        ("train sft --model {uvu} --data {data} --output_dir {out} --padding_free", "padding_free=True"),
        ("train lora --model {uvu} --data {data} --output_dir {out} --lora_parts llm", "no part 'llm'"),
        ("train sft --model {uvu} --data {data} --output_dir {photos}", "not an empty directory"),
        ("reconstruct {uvu} {data} --out {out}.png", "not an image file"),
        ("reconstruct {uvu} {photos}/0.PNG --out {photos}/1.PNG", "already exists"),
        ("quickstart --out {photos}", "not an empty directory"),
    ],
)
@pytest.mark.slow
def test_invalid_input_gives_short_error_and_no_output(
    tmp_path, capsys, photos_dir, data_file, uvu_dir, llm_dir, codebook_dir, command, message
):
    names = {"tmp": tmp_path, "photos": photos_dir, "data": data_file, "uvu": uvu_dir, "llm": llm_dir}
    names["codebook"] = codebook_dir
    before = set(tmp_path.rglob("*"))
    assert run_command(*(word.format(**names, out=tmp_path / "out") for word in command.split())) == 1
    out, err = capsys.readouterr()
    error = err[err.index("error: ") :]
    assert message in error and len(error.splitlines()) <= 2 and not out
    assert set(tmp_path.rglob("*")) == before


def test_damaged_image_is_reported_and_counted(tmp_path, capsys, caplog, photos_dir):
    (photos_dir / "half.png").write_bytes((photos_dir / "0.PNG").read_bytes()[:200])
    assert run_command("codebook", "fit", photos_dir, "--size", 4, "--out", tmp_path / "out") == 0
    assert "half.png" in caplog.text and "1 unreadable" in capsys.readouterr().out


def test_reconstruct_without_codebook_reports_fix(tmp_path, capsys, imported_dir, photos_dir):
    assert run_command("reconstruct", imported_dir, photos_dir / "0.PNG", "--out", tmp_path / "out.png")
    assert "train uvu-pretrain" in capsys.readouterr().err


def test_checkpoint_with_missing_weights_is_refused(tmp_path, capsys, uvu_dir, photos_dir):
    file = shutil.copytree(uvu_dir, tmp_path / "uvu") / "model.safetensors"
    save_file({k: v.clone() for k, v in load_file(file).items() if "projector" not in k}, file, {"format": "pt"})
    assert run_command("reconstruct", file.parent, photos_dir / "0.PNG", "--out", tmp_path / "out.png") == 1
    assert "lacks 4 weight(s)" in capsys.readouterr().err


@pytest.mark.slow
def test_example_scripts_run(tmp_path, monkeypatch, photos_dir, uvu_dir, vit_dir, llm_dir, data_file):
    scripts = {
        "fit_codebook.py": (photos_dir, 8, tmp_path / "codebook"),
        "pretrain_uvu.py": (uvu_dir, data_file, tmp_path / "checkpoint"),
        "lora_sft.py": (tmp_path / "checkpoint", data_file, tmp_path / "adapter"),
        "haplovl_stages.py": (vit_dir, llm_dir, data_file, data_file, tmp_path / "stages"),
    }
    for name, arguments in scripts.items():
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(Path(__file__).parents[3] / "training" / name), run_name="__main__")
    assert load_model(tmp_path / "stages" / "sft").config.model_type == "haplovl"
    assert len(load_codebook(tmp_path / "codebook").codewords) == 8
    assert load_model(tmp_path / "adapter").peft_config["default"].base_model_name_or_path == str(
        tmp_path / "checkpoint"
    )
