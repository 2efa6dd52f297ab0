"""Runs each page's examples in order, with tiny models in place of the named ones."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

import tiny
from pixelvl.cli.main import main
from pixelvl.loading import load_model, load_processor
from post_training import create_preference_rows

ROOT = Path(__file__).parents[1]
PAGES = sorted(ROOT.glob("docs/*.md"))
# These commands need a network, several processes, a large input or user interaction, and have their own tests.
SKIPPED_COMMAND = re.compile(r"--from-official|--tasks|owner/dataset|^pixelvl (demo|serve|data grounding)|^(?!pixelvl)")
REDUCED_SIZES = {"4096": "8", "1024": "2"}
# The path or Hub id in the docs -> the fixture that replaces it
MODEL_FIXTURES = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": "vlm_dir",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llm_dir",
    "google/siglip-base-patch16-224": "vit_dir",
    "my/uvu": "uvu_dir",
    "my/checkpoint": "uvu_dir",
    "my/warm": "warm_dir",
    "my/start": "haplo_dir",
    "my/codebook": "codebook_dir",
}
STOCK_MODELS = {"Qwen/Qwen3-VL-2B-Instruct": "qwen3_vl", "HuggingFaceTB/SmolVLM2-500M-Video-Instruct": "smolvlm"}


def read_code_blocks(page):
    return re.findall(r"^```(bash|python)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def read_heading_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def run_documented_command(line):
    arguments = [REDUCED_SIZES.get(argument, argument) for argument in shlex.split(line, comments=True)[1:]]
    for flag in {"--out", "--output_dir"}.intersection(arguments):  # several examples may write the same directory
        shutil.rmtree(arguments[arguments.index(flag) + 1], ignore_errors=True)
    if arguments[0] == "push":
        arguments.append("--dry-run")
    return main(arguments)


@pytest.fixture
def example_files(request, tmp_path, monkeypatch, photos_dir, stock_dir, tuned_dirs):
    """Fill the working directory with the data and the models that the examples name."""
    models = {path: request.getfixturevalue(fixture_name) for path, fixture_name in MODEL_FIXTURES.items()}
    models |= {path: stock_dir(model_type) for path, model_type in STOCK_MODELS.items()}
    models["my/adapter"] = tuned_dirs[1]
    monkeypatch.chdir(tmp_path)
    for path, source_directory in models.items():
        shutil.copytree(source_directory, path)
    tiny.create_image().save("photo.jpg")
    tiny.write_video(Path("clip.mp4"), 3)
    for name in ("my/rows", "captions", "task", "held_out", "instructions"):
        tiny.write_rows(Path(f"{name}.jsonl"), tiny.create_colour_rows(4))
    tiny.write_rows(Path("pairs.jsonl"), create_preference_rows(4))
    for name in ("my_photos", "my_scans", "held_out_photos", "other_photos"):
        shutil.copytree(photos_dir, name)
    for name in ("train/animal", "train/food", "test/animal", "test/food"):
        shutil.copytree(photos_dir, f"subjects/{name}")
    task_rows = {
        "labels": {"answer": {"city": "Oslo"}},
        "shapes": {"detections": [{"label": "a", "box": [0, 0, 9, 9]}]},
    }
    for name, row in task_rows.items():
        Path(name, "images").mkdir(parents=True)
        tiny.create_image().save(f"{name}/images/1.png")
        for split in ("train", "test"):
            Path(name, f"{split}.jsonl").write_text(json.dumps({"image": "images/1.png"} | row))


@pytest.mark.parametrize("page", [page for page in PAGES if read_code_blocks(page)], ids=lambda page: page.name)
@pytest.mark.slow
@pytest.mark.usefixtures("example_files")
def test_documented_examples_succeed(page):
    model = load_model("my/uvu" if page.name == "uvu.md" else "my/warm")
    namespace = {
        "model": model,
        "processor": load_processor(model.name_or_path),
        "path": "my/codebook",
        "chat": tiny.create_conversation(images=[tiny.create_image()]),
        "image": tiny.create_image(),
        "images": tiny.create_frames(20),
        "patches": tiny.create_flat_patches([(1, 2, 3)]),
    }
    for language, code in read_code_blocks(page):
        if language == "python":
            exec(re.sub(r"\b4096\b", "8", code), namespace)
            continue
        for line in code.replace("\\\n", "").splitlines():
            needs_published_base = " push " in line and "--base" in line
            if not (SKIPPED_COMMAND.search(line) or needs_published_base):
                assert run_documented_command(line) == 0, line


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("*.md"))], ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in read_heading_anchors(target), (path, anchor)
