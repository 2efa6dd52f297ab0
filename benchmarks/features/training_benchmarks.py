"""The comparison table's rows for codebooks, model creation, training, export and uploads."""

import os
import shutil
from pathlib import Path
from unittest import mock

import faiss
from PIL import Image

import conversion
import stock
import stock_report
import stock_trl
import super_kmeans
from inputs import SMOLVLM, write_crops, write_image
from local_hub import WRITE_TOKEN, LocalHub
from pixelvl.loading import load_codebook
from timing import PIXELVL, PYTHON, Measurement, measure_call, measure_command, print_comparison

STOCK_COMMAND = [*PYTHON, stock.__file__]
CODEBOOK_SIZE = 1024
# (recipe, model directory, suffix of the row's name)
TRAINING_RUNS = [
    ("lora", "stock", ", stock"),
    ("sft", "uvu", ", UVU"),
    ("lora", "warm", ", HaploVL"),
    ("haplovl-distill", "start", ""),
    ("haplovl-align", "start", ""),
]
UPLOAD_SCRIPT = """
import sys, huggingface_hub
huggingface_hub.create_repo("ada/baseline", exist_ok=True)
huggingface_hub.upload_folder(repo_id="ada/baseline", folder_path=sys.argv[1])
"""


def benchmark_codebook(work_directory: Path) -> None:
    sources = [write_crops(work_directory, count) for count in (60, 600)]
    codebook, centres_path = work_directory / "codebook", work_directory / "centres.npy"

    def compare_subcommand(
        arguments: list[object], options: list[object], name: str, baselines: list[Measurement]
    ) -> None:
        subcommand = arguments[0]
        results = [
            measure_command(*PIXELVL, "codebook", *arguments, source, *options, "--out", f"{source}-{subcommand}")
            for source in sources
        ]
        print_comparison(f"`pixelvl codebook {subcommand}`", "60, 600 images", results, name, baselines)

    baselines = [
        measure_command(*PYTHON, super_kmeans.__file__, source, CODEBOOK_SIZE, centres_path) for source in sources
    ]
    compare_subcommand(["fit"], ["--size", CODEBOOK_SIZE], "`faiss.SuperKmeans`", baselines)
    compare_subcommand(["update", codebook], ["--refine"], "`faiss.SuperKmeans`", baselines)
    baselines = [measure_command(*PYTHON, stock_report.__file__, codebook, source) for source in sources]
    compare_subcommand(["report", codebook], ["--max-images", 600], "Faiss flat, scikit-image's SSIM", baselines)
    _benchmark_encoding(work_directory, f"{sources[1]}-fit")


def _benchmark_encoding(work_directory: Path, codebook_directory: str) -> None:
    codebook = load_codebook(codebook_directory)
    paths, input_sizes = [write_image(work_directory, side) for side in (1504, 4768)], "2.3, 23 megapixels"
    index = faiss.IndexFlatL2(3072)
    index.add(codebook.codewords.flatten(1).float().numpy())

    def encode_with_faiss(path: Path) -> None:
        index.search(super_kmeans.extract_grid_patches(Image.open(path)), 1)

    baselines = [measure_call(encode_with_faiss, path) for path in paths]
    results = [measure_call(codebook.encode, path) for path in paths]
    print_comparison("`codebook.encode`", input_sizes, results, "Faiss flat", baselines)

    code_grids = [codebook.encode(path) for path in paths]
    results = [measure_call(codebook.decode, codes) for codes in code_grids]
    baselines = [measure_call(codebook.codewords.__getitem__, codes) for codes in code_grids]
    print_comparison("`codebook.decode`", input_sizes, results, "Indexing only", baselines)


def benchmark_init(work_directory: Path) -> None:
    output_directory = work_directory / "initialized"
    baseline = measure_command(*STOCK_COMMAND, "resave", SMOLVLM, output_directory)
    shutil.rmtree(output_directory)
    for architecture in ("uvu", "haplovl"):
        result = measure_command(*PIXELVL, "init", architecture, "--from-vlm", SMOLVLM, "--out", output_directory)
        shutil.rmtree(output_directory)
        print_comparison(f"`pixelvl init {architecture}`", "256M", [result], "Load and save", [baseline])

    source, copy_directory = work_directory / "released", work_directory / "copy"
    results, baselines, sizes = [], [], []
    for layer_count, hidden_size in ((2, 896), (8, 3584)):
        source.mkdir()
        conversion.write_checkpoint(source, layer_count, hidden_size)
        sizes.append(f"{sum(path.stat().st_size for path in source.iterdir()) / 1e9:.2g}")
        results.append(
            measure_command(*PIXELVL, "init", "haplovl", "--from-official", source, "--out", output_directory)
        )
        baselines.append(measure_call(shutil.copytree, source, copy_directory, repeat_count=1))
        for directory in (source, output_directory, copy_directory):
            shutil.rmtree(directory)
    print_comparison("Convert a released HaploVL", f"{', '.join(sizes)} GB", results, "Copying only", baselines)


def benchmark_training(work_directory: Path) -> None:
    data_paths = [write_crops(work_directory, count).with_suffix(".jsonl") for count in (4, 40)]
    baselines = {
        method: [
            measure_command(*PYTHON, stock_trl.__file__, SMOLVLM, path, work_directory / f"stock-{method}", 1, method)
            for path in data_paths
        ]
        for method in ("lora", "full")
    }
    (work_directory / "stock").symlink_to(SMOLVLM)
    for recipe, model_name, name_suffix in TRAINING_RUNS:
        output_directory = work_directory / f"{recipe}-{model_name}"
        command = [*PIXELVL, "train", recipe, "--model", work_directory / model_name, "--output_dir", output_directory]
        command += ["--num_train_epochs", 1, "--save_strategy", "no"]
        if model_name == "stock":
            command.append("--no-image-splitting")
        results = []
        for path in data_paths:
            shutil.rmtree(output_directory, ignore_errors=True)
            results.append(measure_command(*command, "--data", path))
        method, baseline_name = ("lora", "Stock TRL, LoRA") if recipe == "lora" else ("full", "Stock TRL, full")
        feature = f"`pixelvl train {recipe}`{name_suffix}"
        print_comparison(feature, "4, 40 rows", results, baseline_name, baselines[method])

    baseline = measure_command(*STOCK_COMMAND, "merge", work_directory / "stock-lora", work_directory / "stock-merged")
    for name in ("merge", "export"):
        result = measure_command(*PIXELVL, name, work_directory / "lora-stock", "--out", work_directory / name)
        print_comparison(f"`pixelvl {name}`", "256M", [result], "PEFT's merge", [baseline])


def benchmark_push(work_directory: Path) -> None:
    results, baselines = [], []
    with LocalHub(chunk=16 << 20) as hub:
        environment = {"HF_ENDPOINT": hub.url, "HF_TOKEN": WRITE_TOKEN, "HF_HUB_DISABLE_XET": "1"}

        def measure_upload(*command: object) -> Measurement:
            with mock.patch.dict(os.environ, environment):
                measurement = measure_command(*command)
            hub.repos.clear()
            hub.objects.clear()
            return measurement

        for source in (work_directory / "codebook", work_directory / "uvu"):
            results.append(measure_upload(*PIXELVL, "push", source, "ada/model"))
            baselines.append(measure_upload(*PYTHON, "-c", UPLOAD_SCRIPT, source))
        hub.shutdown()
    print_comparison("`pixelvl push`, to loopback", "3 MB, 1 GB", results, "`upload_folder` only", baselines)
