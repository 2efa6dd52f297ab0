"""Collects the measurements that a card shows."""

import json
import os
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pixelvl.codebooks.report_page import make_codeword_grid
from pixelvl.hub.artifact import SCORES_FILE
from pixelvl.models.image_options import IMAGE_OPTIONS
from pixelvl.models.serialization.fingerprints import TRAIN_RESULTS_NAME, compute_sampled_fingerprint
from pixelvl.models.serialization.locations import ModelLocation
from pixelvl.utils.photographs import HELD_OUT_PHOTOGRAPHS
from pixelvl.visualization.image_grid import draw_panels
from pixelvl_core.errors import InputError
from pixelvl_core.storage.adapter_records import read_record
from pixelvl_core.storage.formats import read_json
from tokenization_pixel import PixelCodebook
from tokenization_pixel.metrics import CodebookMetrics

CODEBOOK_IMAGE_FILE = "codebook.png"
_DISPLAYED_SETTINGS = ("split", "limit", "dtype", *IMAGE_OPTIONS, "max_new_tokens", "instruction")

Record = dict[str, Any]
ResultPaths = Sequence[str | os.PathLike[str]]  # result files, or the directories that contain them
FingerprintGetter = Callable[[], dict[str, str]]  # returns the `weights_fingerprints` of the published model


def collect_evaluation_scores(
    directory: Path, result_paths: ResultPaths, get_fingerprints: FingerprintGetter
) -> list[Record]:
    """Return the scores of the `pixelvl eval` runs on these weights, from `result_paths` and inside `directory`."""

    def matches_weights(results: Record) -> bool:
        return get_fingerprints().items() <= results["settings"].items()

    runs = _load_matching_records(directory, result_paths, "results.json", "settings", matches_weights)
    return [score for results in runs for score in _extract_scores(results)]


def write_scores(
    staging_directory: Path, get_fingerprints: FingerprintGetter, scores: list[Record], remote_content: bytes
) -> list[Record]:
    """Save and return `scores`, plus those in the remote scores.json if they are for the same weights."""
    remote_record = json.loads(remote_content or "{}")
    if remote_record and get_fingerprints().items() <= remote_record.items():
        scores = [*remote_record["scores"], *scores]
    latest_scores = {(score["data"], score["metric"], score["settings"]): score for score in scores}
    scores = list(latest_scores.values())
    if scores:
        content = json.dumps({**get_fingerprints(), "scores": scores}, indent=2)
        (staging_directory / SCORES_FILE).write_text(content, encoding="utf-8")
    return scores


def _anonymize_data_name(data_name: str) -> str:
    """Keep a Hub dataset id. Replace a local file name, which may be private, with a short hash."""
    return data_name if "/" in data_name else f"local data {zlib.crc32(ascii(data_name).encode()) >> 16:04x}"


def _extract_scores(results: Record) -> list[Record]:
    settings = results["settings"]
    displayed_settings = [f"{name} {settings[name]}" for name in _DISPLAYED_SETTINGS if settings.get(name) is not None]
    common_fields = {"limited": settings["limit"] is not None, "settings": ", ".join(displayed_settings)}
    if "tasks" in results:
        return [
            {"data": task, "metric": metric, "value": value, "rows": task_results["rows"], **common_fields}
            for task, task_results in results["tasks"].items()
            for metric, value in task_results["metrics"].items()
        ]
    score = {
        "data": _anonymize_data_name(settings["data"]),
        "metric": f"accuracy ({results['scorer']})",
        "value": results["accuracy"],
        "interval": results["confidence_interval"],
        "rows": results["rows"],
    }
    task_scores = [
        score | {"metric": name, "value": results[name], "interval": interval}
        for name, interval in results.get("intervals", {}).items()
    ]
    return [entry | common_fields for entry in (*task_scores, score)]


def collect_codebook_reports(codebook: PixelCodebook, directory: Path, result_paths: ResultPaths) -> list[Record]:
    """Return the `pixelvl codebook report` results for `codebook`, or else measure it on a few public photographs."""
    fingerprint = codebook.fingerprint
    reports = _load_matching_records(
        directory, result_paths, "report.json", "psnr", lambda report: report.get("fingerprint") == fingerprint
    )
    if reports:
        return [report | {"source": _anonymize_data_name(report["source"])} for report in reports]
    metrics = CodebookMetrics(codebook)
    for photograph in HELD_OUT_PHOTOGRAPHS:
        metrics.add(np.array(photograph.load()))
    photograph_names = ", ".join(photograph.name for photograph in HELD_OUT_PHOTOGRAPHS)
    return [{"source": f"scikit-image's {photograph_names}", **metrics.summarize()}]


def render_codebook_image(codebook: PixelCodebook) -> Image.Image:
    """Draw a photograph beside its reconstruction, above a grid of codewords."""
    photograph = HELD_OUT_PHOTOGRAPHS[0].load()
    comparison = draw_panels({"Image": photograph, "Codebook": codebook.decode(codebook.encode(photograph))})
    grid, _ = make_codeword_grid(codebook, codebook.counts)
    image = Image.new("RGB", (max(comparison.width, grid.width), comparison.height + grid.height), "white")
    image.paste(comparison)
    image.paste(grid, ((image.width - grid.width) // 2, comparison.height))
    return image


def read_final_losses(source: ModelLocation) -> dict[str, float]:
    """Return a training run's last held-out losses, if `source` still contains that run's weights."""
    results = read_record(source.name, TRAIN_RESULTS_NAME)
    if not results or results.get("weights") != compute_sampled_fingerprint(source):
        return {}
    names = [name for name in ("text_loss", "image_loss", "frequency_loss") if f"eval_{name}" in results]
    return {name.replace("_", " "): results[f"eval_{name}"] for name in names}


def _load_matching_records(
    directory: Path,
    result_paths: ResultPaths,
    file_name: str,
    required_key: str,
    matches_weights: Callable[[Record], bool],
) -> list[Record]:
    """Read the `file_name` files in `result_paths` and up to two levels below `directory`.

    An invalid file, or one for other weights, is an error in `result_paths` and is skipped elsewhere.
    """
    requested_files = [Path(path) if os.path.isfile(path) else Path(path, file_name) for path in result_paths]
    discovered_files = sorted([*directory.glob(f"*/{file_name}"), *directory.glob(f"*/*/{file_name}")])
    records = {}
    for file in [*requested_files, *discovered_files]:
        record = _read_record_with_key(file, required_key)
        if record is not None and matches_weights(record):
            records[file.resolve()] = record
        elif file in requested_files and record is None:
            raise InputError(f"{str(file)!r} is not a PixelVL {file_name}. Pass the --out directory of a finished run.")
        elif file in requested_files:
            raise InputError(f"{str(file)!r} was measured on other weights than {str(directory)!r}. Evaluate it again.")
    return list(records.values())


def _read_record_with_key(file: Path, required_key: str) -> Record | None:
    try:
        record = read_json(file)
    except (OSError, ValueError):
        return None
    return record if isinstance(record, dict) and required_key in record else None
